#!/usr/bin/env bash
# Runs the GPU tests, then the benchmark against the peers, with the torch that is already installed.
# Needs `pip install ".[test]"`. Further arguments go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
"$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch sees no CUDA device")'
"$python" -m pytest -m gpu
"$python" -m scripts.bench.peers --device cuda "$@"
