#!/usr/bin/env bash
# Sets up, then trains the embedded graph on a 2×2 grid. Further arguments go to dgcn.train.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
"$checkout/scripts/setup.sh"
exec "$checkout/.venv/bin/python" -m dgcn.train --graph synthetic --nproc 4 --grid 2x2 --device cpu "$@"
