#!/usr/bin/env bash
# Tests and measures dgcn on a machine with one GPU, in under nine minutes and without a network.
#
#     scripts/gpu.sh [--dry] [FOLDER]
#
# FOLDER (runs/gpu) gets a log for each part, and figures.md. A part that fails or passes its deadline does not stop the
# others. --dry takes the same steps on the CPU, with one tiny graph. dgcn need not be installed, but its dependencies,
# pytest, pytest-timeout, pytest-xdist and hypothesis must be. PYTHON chooses the interpreter.
set -uo pipefail

dry=false
if [[ ${1:-} == --dry ]]; then
    dry=true
    shift
fi
if (($# > 1)) || [[ ${1:-} == -* ]]; then
    echo "usage: scripts/gpu.sh [--dry] [FOLDER]" >&2
    exit 2
fi
checkout=$(realpath "$(dirname "$0")/..")
out=$(realpath -m -- "${1:-$checkout/runs/gpu}")
mkdir -p "$out" && cd "$checkout" || exit
python=${PYTHON:-python3}
export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

# Seconds from the start by which each stage must end, so a stage inherits the time that earlier ones have left.
built_by=60 tested_by=230 compared_by=440 swept_by=525
peers=("$python" -m scripts.bench.peers --kernels torch triton --dropout 0.5 --repeat --no-floor)
if $dry; then
    export CUDA_VISIBLE_DEVICES='' TRITON_INTERPRET=1
    cases=(reddit-16) tests=(tests/train/test_gpu.py) sweep=(--dry)
    peers+=(--device cpu --threads 1 --data "$out/data" --scale 0.0002 --epochs 2)
else
    "$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch sees no CUDA device")' || exit
    unset TRITON_INTERPRET
    cases=(reddit-256 products arxiv gat) tests=(-n 6 --continue-on-collection-errors) sweep=()
    peers+=(--device cuda --data data/gpu --limit 40)
fi

declare -A running=()
results=() failures=0
trap 'kill "${running[@]}" 2> /dev/null' EXIT

# start NAME DEADLINE COMMAND...: in the background. An interrupt lets pytest report the tests that have run.
start() {
    local name=$1 seconds=$(($2 - SECONDS))
    shift 2
    timeout --signal=INT --kill-after=5 $((seconds > 1 ? seconds : 1)) "$@" > "$out/$name.txt" 2> "$out/$name.log" &
    running[$name]=$!
}

# compare NAME DEADLINE CASE FLAGS...
compare() {
    local others=("PyG, torch CSR" "Hand-tuned torch")
    [[ $3 == gat ]] && others=("PyG, edge_index")
    start "$1" "$2" "${peers[@]}" --peers "${others[@]}" --cases "${@:3}"
}

# Waits for all that have been started.
finish() {
    local name status verdict
    for name in "${!running[@]}"; do
        wait "${running[$name]}"
        status=$?
        case $status in
            0) verdict=passed ;;
            124 | 137) verdict="stopped at its deadline" ;;
            *) verdict="failed with status $status" ;;
        esac
        ((failures += status != 0))
        results+=("| $name | $verdict | $SECONDS |")
        echo "$name: $verdict"
    done
    running=()
}

if ! "$python" -c 'from dgcn.partition.native import library; raise SystemExit(library() is None)'; then
    start build $built_by "$python" setup.py build_ext --inplace
    finish
fi

# The tests measure nothing, so the graphs are drawn and stored meanwhile.
start tests $tested_by "$python" -m pytest -m gpu "${tests[@]}" -v --durations=10 -p no:cacheprovider
for case in "${cases[@]}"; do
    compare "store-$case" $tested_by "$case" --prepare
done
finish

for case in "${cases[@]}"; do
    compare "peers-$case" $compared_by "$case"
    finish
done

# The case that is under way after --seconds still has to end.
start kernels $swept_by "$python" -m scripts.bench.gpu_kernels "${sweep[@]}" --seconds $((swept_by - SECONDS - 30))
finish

{
    if $dry; then
        echo "A dry run on the CPU. Its times mean nothing."
    else
        nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
    fi
    "$python" -c 'from importlib.metadata import version as v; print("torch", v("torch"), "and Triton", v("triton"))'
    printf '%s\n' "" "| Part | Result | Ended by second |" "|---|---|---|" "${results[@]}" ""
    tail -n 1 "$out/tests.txt"
    for name in "${cases[@]/#/peers-}" kernels; do
        printf '\n## %s\n\n' "$name"
        # A part that ended before its tables has logged each figure as it came.
        if grep -q '^|' "$out/$name.txt"; then cat "$out/$name.txt"; else sed 's/^/    /' "$out/$name.log"; fi
    done
} | tee "$out/figures.md"
((failures == 0))
