#!/usr/bin/env bash
# Sets up, then runs the tests. Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test,lint
PATH=$PWD/.venv/bin:$PATH exec .venv/bin/python -m pytest "$@"
