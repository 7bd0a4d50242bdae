#!/usr/bin/env bash
# Installs this checkout into .venv with known-good versions. Does nothing when that is up to date.
# Usage: scripts/setup.sh [EXTRAS], such as test,lint. PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

extras=${1:-}
stamp=.venv/installed-${extras:-plain}
inputs=$(find pyproject.toml setup.py scripts/constraints.txt kernels -type f | sort | xargs cat | cksum)
if [[ -f $stamp && $(cat "$stamp") == "$inputs $PWD" ]]; then
    exit 0
fi

echo "Installing dgcn into $PWD/.venv" >&2
[[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
install=(.venv/bin/python -m pip install --quiet --disable-pip-version-check --constraint scripts/constraints.txt)
"${install[@]}" "$(grep '^torch==' scripts/constraints.txt)"
"${install[@]}" --editable ".${extras:+[$extras]}"
rm -f .venv/installed-*
echo "$inputs $PWD" | tee .venv/installed-plain > "$stamp"
