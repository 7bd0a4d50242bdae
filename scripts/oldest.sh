#!/usr/bin/env bash
# Tests a copy of this checkout against the oldest version of each dependency that pyproject.toml allows.
# Usage: [PYTHON=python3.10] scripts/oldest.sh FOLDER [pytest's arguments, by default --quick]
# FOLDER keeps the environment for the next time, and needs about 8 GB.
set -euo pipefail
folder=$(realpath -m "${1:?name a folder}")
shift
cd "$(dirname "$0")/.."

[[ -x $folder/venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$folder/venv"
sed -n '/^dependencies/,/^test/p' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' | sed 's/>=/==/' > "$folder/oldest.txt"
# A copy, since the compiled kernels would otherwise replace those of the checkout.
rm -rf "$folder/checkout" && mkdir "$folder/checkout"
git ls-files -z | tar --null --files-from - --create | tar --extract --directory "$folder/checkout"
cd "$folder/checkout"
export PATH=$folder/venv/bin:$PATH
python -m pip install --quiet --disable-pip-version-check --constraint ../oldest.txt --editable '.[test]'
exec python -m pytest -n auto "${@:---quick}"
