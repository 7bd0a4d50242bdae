#!/usr/bin/env bash
# Sets up, then runs the tests in parallel. Further arguments go to pytest: --quick runs a sample of every file,
# and -n 0 runs serially.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test,lint
PATH=$PWD/.venv/bin:$PATH exec .venv/bin/python -m pytest -n auto "$@"
