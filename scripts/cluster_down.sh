#!/usr/bin/env bash
# Usage: cluster_down.sh [--now] CLUSTER.yaml
#
# Lets the requests under way finish (unless --now), stops every deployment, and takes the
# cluster down. Cloud instances are terminated. On listed hosts, where `ray down` would stop
# only the head, every Ray process of the ssh user is ended. Safe to repeat.
#
# Exit codes: 0 all is down, 2 bad arguments or cluster file, 3 `ray down` failed,
# 4 a host could not be reached or still has processes.
set -euo pipefail
# shellcheck source=scripts/ops/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/ops/common.sh"

now='' files=()
for argument; do
    case $argument in
    --now) now=yes ;;
    -h | --help) manual && exit ;;
    -*) usage ;;
    *) files+=("$argument") ;;
    esac
done
((${#files[@]} == 1)) || usage
read_cluster_file "${files[0]}"

if [[ -z $now ]] && on_head running &>/dev/null; then
    on_head run python .shardwell/release/head.py stop-deployments >&2 ||
        say "The deployments did not stop in good order. Going on."
fi

stop_host() {
    ssh_to "$1" "[ ! -f $host_script ] || bash $host_script stop" </dev/null && return
    say "$1 may still have processes."
    return 1
}

code=0 pending=()
if [[ -n $head_host ]]; then
    stop_host "$head_host" || code=4 # first, since its autoscaler would restart the workers
    for host in "${worker_hosts[@]}"; do
        stop_host "$host" &
        pending+=($!)
    done
fi
ray down --yes "$cluster_file" >&2 </dev/null || code=3
for job in "${pending[@]}"; do
    wait "$job" || code=4
done
((code == 0)) || die "$code" "The cluster is not wholly down. Run this again when its hosts answer."
say "The cluster is down."
