#!/usr/bin/env bash
# Usage: cluster_up.sh [--wheel FILE] [--restart] [--timeout SECONDS] CLUSTER.yaml DEPLOYMENT.yaml
#
# Runs `ray up`, waits for every host, deploys, and prints the endpoint. A cluster that is up
# already is left running, so the same command rolls out a changed deployment file.
#
#   --wheel FILE   install this, not a wheel built from the checkout
#   --restart      run `ray up` even so, to install new code; that ends every deployment
#   --timeout      how long hosts get to install and join (1800)
#
# Exit codes: 0 serving, 2 bad arguments or cluster file, 3 no head, or `ray up` failed,
# 4 a host did not join, 5 the deployment failed (an update has been rolled back).
set -euo pipefail
# shellcheck source=scripts/ops/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/ops/common.sh"

wheel='' restart='' timeout=1800 files=()
while (($#)); do
    case $1 in
    --wheel) wheel=${2:-} && shift ;;
    --timeout) timeout=${2:-} && shift ;;
    --restart) restart=yes ;;
    -h | --help) manual && exit ;;
    -*) usage ;;
    *) files+=("$1") ;;
    esac
    shift || usage
done
[[ ${#files[@]} == 2 && $timeout =~ ^[0-9]+$ ]] || usage
deployment=${files[1]}
[[ -f $deployment ]] || die 2 "There is no file $deployment."
[[ -z $wheel || -f $wheel ]] || die 2 "There is no file $wheel."
read_cluster_file "${files[0]}"

# `ray up` ends every deployment, so a head that merely did not answer must not pass for down.
is_up() {
    local code=0
    on_head running &>/dev/null || code=$?
    ((code)) || return 0
    if [[ -n $head_host ]]; then
        ((code == 1 || code == 127)) || die 3 "The head, $head_host, does not answer ssh."
    elif ray get-head-ip "$cluster_file" &>/dev/null </dev/null; then
        die 3 "The head exists, but does not say that Ray runs. Try again, or add --restart."
    fi
    return 1
}

if [[ -z $restart ]] && is_up; then
    [[ -z $wheel ]] || die 2 "The cluster is up. Add --restart to install $wheel on it."
    say "The cluster is up already, and keeps the code that it has."
else
    "$scripts/make_release.sh" ${wheel:+"$wheel"} || exit 3
    ray up --yes --no-config-cache --disable-usage-stats "$cluster_file" >&2 </dev/null ||
        die 3 "ray up failed; its output is above."
fi
on_head run python .shardwell/release/head.py wait "$timeout" >&2 || exit 4

name=$(basename "$deployment")
copy=.shardwell/${name%.*}.yaml
copy_to_head "$deployment" "$copy" >&2 || die 5 "$deployment could not be copied to the head."
answer=$(run_shardwell deploy "$copy") || die 5 "$deployment was not deployed. $answer"
say "$answer"
endpoint=$(grep -o 'http://[^ ]*/v1$' <<<"$answer" | tail -n 1)
if [[ $endpoint == http://127.* ]]; then
    say "That is the head's own loopback. To serve others, set host: 0.0.0.0 and an api_key."
fi
echo "$endpoint"
