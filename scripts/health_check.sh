#!/usr/bin/env bash
# Usage: health_check.sh [--verbose] [URL]
#
# Checks an endpoint (http://127.0.0.1:8000) for cron or a Nagios-style monitor. It needs only
# curl and no API key, and prints nothing while all is well.
#
# Exit codes: 0 all replicas are ready, 1 it serves but below full strength,
# 2 it cannot serve or does not answer, 3 bad arguments.
set -euo pipefail

finish() { # CODE MESSAGE
    if (($1)) || [[ -n $verbose ]]; then echo "$2"; fi
    exit "$1"
}

url=http://127.0.0.1:8000 verbose=''
for argument; do
    case $argument in
    -v | --verbose) verbose=yes ;;
    -h | --help) sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" && exit ;;
    http://* | https://*) url=${argument%/} ;;
    *) finish 3 "UNKNOWN: $argument is neither an option nor an http(s) URL." ;;
    esac
done
url=${url%/v1} # as `deploy` prints it
command -v curl >/dev/null || finish 3 "UNKNOWN: curl is not installed."

get() { curl --silent --max-time 10 "$@"; }
code_of() { get --output /dev/null --write-out '%{http_code}' "$url$1" || true; }

health=$(code_of /health)
case $health in
200) ;;
000) finish 2 "CRITICAL: $url does not answer." ;;
503)
    [[ $(code_of /live) == 200 ]] || finish 2 "CRITICAL: $url has given up. Deploy it again."
    finish 2 "CRITICAL: $url makes no tokens now: it is starting, recovering or drained."
    ;;
*) finish 2 "CRITICAL: $url/health answers $health." ;;
esac

states=$(get --fail "$url/metrics" |
    sed -n 's/^shardwell:replica_state{.*replica="\([0-9]*\)",state="\([a-z]*\)"} 1.*/replica \1 is \2/p') || true
[[ -n $states ]] || finish 1 "WARNING: $url serves, but its controller does not answer."
if unready=$(grep -v ' ready$' <<<"$states"); then
    finish 1 "WARNING: $url serves, but ${unready//$'\n'/, }."
fi
finish 0 "OK: $url serves, and every replica is ready."
