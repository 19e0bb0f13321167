#!/usr/bin/env bash
# Usage: make_release.sh [WHEEL]
#
# Puts what the cluster files send to every host into ~/.cache/shardwell/release: a wheel (the
# one given, else one built from this checkout), the pinned versions and the hosts' scripts.
# cluster_up.sh runs it. Run it yourself before a bare `ray up`.
#
# SHARDWELL_CONSTRAINTS names another file of pinned versions.
set -euo pipefail
# shellcheck source=scripts/ops/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/ops/common.sh"

[[ ${1:-} == -h || ${1:-} == --help ]] && manual && exit
(($# <= 1)) || usage
checkout=$(dirname "$scripts")
release=$HOME/.cache/shardwell/release
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/release"

if (($#)); then
    [[ -f $1 && $1 == *.whl ]] || die 2 "$1 is not a wheel."
    cp "$1" "$work/release"
else
    # From a copy: setuptools would pack files that are long deleted from an old build/ folder.
    mkdir "$work/source"
    cp -RL "$checkout"/{pyproject.toml,README.md,LICENSE,shardwell} "$work/source"
    operator_python -m pip wheel --quiet --disable-pip-version-check --no-deps \
        --wheel-dir "$work/release" "$work/source" >&2 ||
        die 1 "The wheel could not be built. That needs pip; or build one yourself and name it."
fi
(cd "$work/release" && echo ./*.whl >WHEEL) # hosts keep the wheels of earlier releases too
cp "${SHARDWELL_CONSTRAINTS:-$checkout/constraints.txt}" "$work/release/constraints.txt"
cp "$scripts"/ops/{host.sh,head.py,monitor.py} "$work/release"
mkdir -p "$(dirname "$release")"
rm -rf "$release"
mv "$work/release" "$release"
say "The release is in $release."
