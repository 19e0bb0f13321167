#!/usr/bin/env bash
# Usage: drain.sh [--cluster CLUSTER.yaml] NAME [--replica N] [--undo] [--address HOST:PORT]
#
# Takes a deployment, or one replica, out of service and returns when it is idle; --undo puts it
# back. It acts on this machine, or over ssh on the head of the cluster that the file describes.
#
# Exit codes: 0 done, 1 it failed (requests may still be running), 2 bad arguments,
# 3 there is no such deployment or cluster.
set -euo pipefail
# shellcheck source=scripts/ops/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/ops/common.sh"

operate drain "$@"
