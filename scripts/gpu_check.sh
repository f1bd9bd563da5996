#!/usr/bin/env bash
# Checks one GPU in under 10 minutes: the most important GPU tests, `megalm doctor`, and megalm's rows of the benchmark.
#
#   bash scripts/gpu_check.sh                               # a short form of all three
#   bash scripts/gpu_check.sh tests|doctor|benchmark [ARG]  # one of them in full, with any further arguments
#   bash scripts/gpu_check.sh overlap [ARG]                 # the hidden share of each collective, on two GPUs or more
#
# It runs the checkout with the Python on the PATH, or with $PYTHON, and installs nothing. Each part has a time limit,
# and the next runs even if it fails. The logs go to $OUT, or else to runs/gpu_check.
set -uo pipefail

part=${1:-all}
case $part in
  all | tests | doctor | benchmark | overlap) shift $(($# > 0)) ;;
  *) echo "Usage: bash scripts/gpu_check.sh [tests|doctor|benchmark|overlap [ARG ...]]" >&2; exit 2 ;;
esac

mkdir -p "${OUT:=$(dirname "$0")/../runs/gpu_check}" && out=$(cd "$OUT" && pwd) || exit 2
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 WANDB_MODE=offline

# Without a GPU the tests would all be skipped, which pytest counts as success.
"$python" - <<'PYTHON' 2>&1 | tee "$out/summary.txt" || exit 2
import importlib.util
import sys

needed = ["torch", "numpy", "safetensors", "filelock", "tensorboardX", "pydantic", "yaml", "typer", "rich"]
if missing := [name for name in needed if not importlib.util.find_spec(name)]:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Set PYTHON, or add a folder with them to PYTHONPATH.")

import torch

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no GPU.")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Python {sys.version.split()[0]}")
PYTHON

failed=0

# run NAME SECONDS ARGUMENT...: runs Python with the arguments, and notes how it ended.
run() {
  local name=$1 limit=$2 began=$SECONDS status verdict
  shift 2
  echo "== $name, for at most $limit s"
  # An interrupt lets pytest report what it has run. A file, unlike a pipe, does not wait for stray processes.
  timeout --signal=INT --kill-after=10 "$limit" "$python" "$@" >"$out/$name.log" 2>&1
  status=$?
  case $status in
    0) verdict="passed" ;;
    124 | 137) verdict="ran out of time or was killed" ;;
    *) verdict="failed with status $status" ;;
  esac
  ((status == 0)) || failed=1
  tail -n 45 "$out/$name.log" | cut -c 1-200
  echo "$name $verdict after $((SECONDS - began)) s." >>"$out/summary.txt"
}

pytest=(-m pytest -m gpu -v --tb=short --durations=10 -p no:cacheprovider)
if "$python" -c "import xdist" 2>/dev/null; then
  pytest+=(-n 4)  # The tests' models are tiny, and compiling them takes most of the time.
fi
benchmark=(benchmarks/gpu.py --output "$out/benchmark")
# The kernels, host waits, and on one rank the self-check in bf16 and fp8 and a compiled resume.
important="kernel or never_waits or bf16_passes_the_check or (bit_for_bit and 1-1-True-bf16)"
important+=" or (self_check and (bf16-1- or fp8-1-))"

case $part in
  tests) run tests 560 "${pytest[@]}" "$@" ;;
  doctor) run doctor 560 -m megalm doctor "$@" ;;
  benchmark) run benchmark 560 "${benchmark[@]}" "$@" ;;
  overlap) run overlap 560 benchmarks/gpu_overlap.py --output "$out/overlap" "$@" ;;
  all)
    run tests 170 "${pytest[@]}" -k "$important"
    run doctor 145 -m megalm doctor
    run benchmark 255 "${benchmark[@]}" --frameworks megalm --seconds 240
    echo "overlap was not run. It needs two GPUs, and a call of its own." >>"$out/summary.txt"
    ;;
esac

echo "== The logs are in $out"
cat "$out/summary.txt"
exit $failed
