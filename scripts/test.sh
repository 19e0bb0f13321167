#!/usr/bin/env bash
# Sets everything up, then runs the linter, the type checker and the tests.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test
export PATH="$PWD/.venv/bin:$PATH"

ruff check .
ruff format --check .
mypy -p shardwell
pytest "$@"
