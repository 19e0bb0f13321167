#!/usr/bin/env bash
# Usage: restart.sh [--cluster CLUSTER.yaml] NAME [--replica N] [--rank N] [--address HOST:PORT]
#
# Replaces a deployment's replicas one at a time, or one worker, and checks the outcome.
# It acts on this machine, or over ssh on the head of the cluster that the file describes.
#
# Exit codes: 0 restarted and ready, 1 the restart failed, 2 bad arguments,
# 3 there is no such deployment or cluster, 4 restarted but not wholly ready.
set -euo pipefail
# shellcheck source=scripts/ops/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/ops/common.sh"

operate restart "$@"
state=$(deployment_state) || exit 3
[[ $state == ready ]] || die 4 "The deployment is $state. See shardwell status."
