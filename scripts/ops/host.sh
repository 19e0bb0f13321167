#!/usr/bin/env bash
# What runs on each host of a cluster. make_release.sh ships it to ~/.shardwell/release.
#
#   host.sh install [PACKAGE...]   install the release, and these, into ~/.shardwell/venv
#   host.sh start-head | start-worker | stop
#   host.sh running                succeed if Ray's head runs here
#   host.sh run COMMAND...         run a command in the environment that Ray has
#
# A host's own settings go in ~/.shardwell/env, as NAME=value lines.
set -euo pipefail

release=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$HOME/.shardwell/venv

export RAY_USAGE_STATS_ENABLED=0
export RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 # Ray sends one report even when told not to
export RAY_memory_monitor_refresh_ms=0               # it would kill workers that are large by design
export RAY_worker_niceness=0                         # at Ray's 15, any other process starves a rank
export RAY_enable_autoscaler_v2=0                    # v2 never starts on-premises workers
if [[ -f $HOME/.shardwell/env ]]; then
    set -a
    # shellcheck source=/dev/null
    source "$HOME/.shardwell/env"
    set +a
fi
export PATH=$venv/bin:$PATH

# Ray would take the default route's address. The one that ssh came in by is known to work.
read -r _ _ address _ <<<"${SSH_CONNECTION:-}"
address=${SHARDWELL_NODE_IP:-$address}

make_venv() {
    local python
    for python in ${SHARDWELL_PYTHON:-python3.12 python3.11 python3}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            "$python" -m venv --clear "$venv"
            return
        fi
    done
    echo "$HOSTNAME has no Python 3.11 or newer. Install one with its venv module," \
        "or set SHARDWELL_PYTHON in ~/.shardwell/env." >&2
    return 1
}

install() {
    local wheel pip=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check)
    wheel=$release/$(<"$release/WHEEL")
    [[ -x $venv/bin/pip ]] || make_venv
    # pip passes over a wheel whose version it has, even if the code in it differs.
    "${pip[@]}" --force-reinstall --no-deps "$wheel"
    "${pip[@]}" --constraint "$release/constraints.txt" "$wheel" "$@"
    # `ray down`, `ray exec` and `ray attach` look for `ray` on an interactive shell's PATH.
    grep -qsF .shardwell/venv/bin ~/.bashrc || printf '\nexport PATH=~/.shardwell/venv/bin:%s\n' "\$PATH" >>~/.bashrc
}

ray_processes() {
    local scripts='ray/(_private|autoscaler|dashboard)/|release/monitor.py'
    pgrep "$@" -u "$UID" -f "^ray::|^[^ ]*/ray/core/|^[^ ]*python[^ ]* (-u )?[^ ]*/($scripts)"
}

stop() {
    local try
    ray_processes >/dev/null || return 0
    ray stop --force >/dev/null
    for ((try = 0; try < 300; try++)); do # a large GPU takes seconds to unmap
        ray_processes >/dev/null || return 0
        sleep 0.2
    done
    echo "These processes on $HOSTNAME will not end:" >&2
    ray_processes --list-full >&2
    return 1
}

start() {
    local options
    stop
    read -ra options <<<"${SHARDWELL_RAY_OPTIONS:-}"
    ulimit -n "$(ulimit -Hn)" || true # each client and each worker takes a descriptor
    # Tokens and tensors bypass the object store, which would claim 30% of the memory.
    ray start "$@" ${address:+--node-ip-address "$address"} --object-store-memory 200000000 \
        --disable-usage-stats "${options[@]}"
}

start_autoscaler() {
    local logs=${RAY_TMPDIR:-${TMPDIR:-/tmp}}/ray/session_latest/logs
    trap '' HUP # ssh hangs up as soon as this script ends
    setsid python -u "$release/monitor.py" --gcs-address "${address:-127.0.0.1}:6379" \
        --autoscaling-config ~/ray_bootstrap_config.yaml --logs-dir "$logs" \
        </dev/null &>"$logs/monitor.out" &
}

action=${1:-}
shift || true
case $action in
install) install "$@" ;;
start-head)
    start --head --port 6379 --include-dashboard false --no-monitor "$@"
    start_autoscaler
    ;;
start-worker) start --address "${RAY_HEAD_IP:?}:6379" "$@" ;;
stop) stop ;;
running) pgrep -u "$UID" -f '/gcs_server .*--gcs_server_port=6379( |$)' >/dev/null ;;
run) exec "$@" ;;
*)
    echo "Usage: host.sh install | start-head | start-worker | stop | running | run COMMAND..." >&2
    exit 2
    ;;
esac
