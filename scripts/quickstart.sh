#!/usr/bin/env bash
# Sets everything up and serves a small chat model at http://127.0.0.1:8000/v1.
# Arguments go to `shardwell serve`, for example: --port 8080
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"

gpus=$("$root/.venv/bin/python" -c 'import torch; print(torch.cuda.device_count())')
case $gpus in
0) placement=(--device cpu --tensor-parallel-size 2) ;;
1) placement=(--device cuda --tensor-parallel-size 1) ;;
*) placement=(--device cuda --tensor-parallel-size 2) ;;
esac
exec "$root/.venv/bin/shardwell" serve HuggingFaceTB/SmolLM2-135M-Instruct "${placement[@]}" "$@"
