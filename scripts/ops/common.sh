# shellcheck shell=bash
# Shared by the scripts that an operator runs: messages, and reaching a cluster's hosts.

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
host_script=.shardwell/release/host.sh # under a host's home, where ssh starts
cluster_file='' head_host='' through_head='' ssh_user='' ssh_key='' ssh_proxy='' ray_address=''
# shellcheck disable=SC2034 # for the scripts that source this
worker_hosts=()

export RAY_USAGE_STATS_ENABLED=${RAY_USAGE_STATS_ENABLED:-0}
export RAY_USAGE_STATS_REPORT_URL=${RAY_USAGE_STATS_REPORT_URL:-http://127.0.0.1:9}
export RAY_UP_enable_autoscaler_v2=0 # v2 never starts on-premises workers, yet `ray up` exits 0

say() { echo "$*" >&2; }

die() { # CODE MESSAGE...
    say "Error: ${*:2}"
    exit "$1"
}

manual() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; } # the comment at the top of the script

usage() {
    manual >&2
    exit 2
}

# The Python that the operator's `ray` and `shardwell` belong to.
operator_python() {
    local ray
    ray=$(command -v ray) || die 2 "ray is not on the PATH. Activate Shardwell's environment."
    if [[ -x ${ray%/*}/python ]]; then "${ray%/*}/python" "$@"; else python3 "$@"; fi
}

read_cluster_file() {
    local assignments
    cluster_file=$1
    assignments=$(operator_python "$scripts/ops/cluster_file.py" "$1") || exit 2
    eval "$assignments"
}

# Listed hosts are reached directly. `ray exec` knows them only by a file in this machine's /tmp.
ssh_to() { # HOST COMMAND
    local proxy=$ssh_proxy options=(
        -l "$ssh_user" ${ssh_key:+-i "$ssh_key"} -o BatchMode=yes -o LogLevel=ERROR
        -o StrictHostKeyChecking=accept-new -o ConnectTimeout=10 -o ServerAliveInterval=10
    )
    if [[ $1 != "$head_host" && -n $through_head && -z $proxy ]]; then
        proxy="ssh $(printf '%q ' "${options[@]}") -W %h:%p $head_host"
    fi
    # shellcheck disable=SC2029 # the command is meant to be put together here
    ssh "${options[@]}" ${proxy:+-o "ProxyCommand=$proxy"} "$1" "$2"
}

on_head() { # an action of host.sh, and its arguments
    local command
    command="bash $host_script $(printf '%q ' "$@")"
    if [[ -n $head_host ]]; then
        ssh_to "$head_host" "$command" </dev/null
    else
        ray exec "$cluster_file" "$command" </dev/null | tr -d '\r'
    fi
}

copy_to_head() { # FILE, and its path under the head's home
    if [[ -n $head_host ]]; then
        ssh_to "$head_host" "umask 077 && cat >$(printf %q "$2")" <"$1"
    else
        ray rsync-up "$cluster_file" "$1" "$2"
    fi
}

# On the cluster that was read, if one was; else on this machine.
run_shardwell() {
    local command=(shardwell "$@" ${ray_address:+--address "$ray_address"})
    if [[ -n $cluster_file ]]; then on_head run "${command[@]}"; else "${command[@]}"; fi
}

operate() { # a shardwell command, then the script's own arguments
    local verb=$1 options=() code=0
    deployment_name=''
    shift
    while (($#)); do
        case $1 in
        -h | --help) manual && exit ;;
        --cluster | --address | --replica | --rank)
            (($# > 1)) || usage
            case $1 in
            --cluster) read_cluster_file "$2" ;;
            --address) ray_address=$2 ;;
            *) options+=("$1" "$2") ;;
            esac
            shift
            ;;
        -*) options+=("$1") ;;
        *)
            [[ -z $deployment_name ]] || usage
            deployment_name=$1
            ;;
        esac
        shift
    done
    [[ -n $deployment_name ]] || usage
    run_shardwell "$verb" "$deployment_name" "${options[@]}" || code=$?
    ((code != 2)) || exit 2
    if ((code)); then
        deployment_state &>/dev/null || exit 3
        exit 1
    fi
}

deployment_state() {
    local status
    status=$(run_shardwell status "$deployment_name" --json) || return
    [[ $status =~ \"state\":\"([a-z]+)\" ]] && echo "${BASH_REMATCH[1]}" # the first is the whole's
}
