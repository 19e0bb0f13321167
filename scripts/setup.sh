#!/usr/bin/env bash
# Makes .venv in the checkout and installs Shardwell there, at the tested versions.
# Usage: setup.sh [EXTRA]. Set PYTHON to choose the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

supported() {
    "$1" -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null
}

if ! supported .venv/bin/python || [[ ! -x .venv/bin/pip ]]; then
    for python in ${PYTHON:-python3 python3.12 python3.11} ""; do
        if supported "$python"; then break; fi
    done
    if [[ -z $python ]]; then
        echo "Shardwell needs Python 3.11 or 3.12. Install one, or name it in PYTHON." >&2
        exit 1
    fi
    "$python" -m venv --clear .venv
fi

extra=${1:-}
stamp=".venv/installed-$extra"
wanted=$(cat pyproject.toml constraints.txt <(pwd) | cksum)
if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
    echo "Installing into .venv. The first time takes a few minutes." >&2
    # Byte-compiling everything is half of the time. Python does the modules in use, if it may.
    [[ -n ${PYTHONDONTWRITEBYTECODE:-} ]] && compile=--compile || compile=--no-compile
    .venv/bin/python -m pip install --quiet "$compile" --constraint constraints.txt \
        --editable ".${extra:+[$extra]}"
    echo "$wanted" >"$stamp"
fi
