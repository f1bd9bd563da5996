#!/usr/bin/env bash
# Pretrains GPT-2 on two tensor-parallel ranks, or on all GPUs. Run again, it resumes.
#
#   bash scripts/pretrain_gpt2_distributed.sh [KEY=VALUE ...] [--max-restarts N]
#   bash scripts/pretrain_gpt2_distributed.sh --num-layers 4 --train-iters 500 ...
#
# Arguments go to `megalm train`, or to `megalm pretrain-gpt2` if they are its flags. These variables are read:
#   DATA      a file, folder, glob or prepared corpus to train on
#   CONFIG    a YAML file, or a shipped config's name (default: quickstart)
#   RUN_DIR   the run folder (default: the config's, or one named after DATA)
#   NPROC     ranks on this host (default: one for each GPU, or else 2)
#   TENSOR    the tensor-parallel size (default: CONFIG's, or else 2 where that divides NPROC)
#   PYTHON    the interpreter (default: python3)
# For several hosts, run it on each with NNODES, NODE_RANK, MASTER_ADDR and, if not 6000, MASTER_PORT.
set -euo pipefail

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ ${1:-} == -h || ${1:-} == --help ]]; then
  sed -n '2,/^set/s/^# \{0,1\}//p' "${BASH_SOURCE[0]}"
  exit
fi
python=$("${PYTHON:-python3}" "$scripts/find_python.py")

if [[ -z ${NPROC:-} ]]; then
  NPROC=$("$python" -c 'import torch; print(torch.cuda.device_count() or 2)')
fi
if [[ ! $NPROC =~ ^[1-9][0-9]*$ || ! ${NNODES:=1} =~ ^[1-9][0-9]*$ ]]; then
  echo "NPROC and NNODES must be whole numbers above 0." >&2
  exit 2
fi
arguments=("$@")
given() { printf '%s\n' "${arguments[@]}" | grep -qE "^--($1)(=|$)"; }
data_flags='train-data|test-data|test-data-path|use-npy-data-loader'
flags=$(printf '%s\n' "$@" | grep -E '^--' | grep -vE '^--(max-restarts|dry-run|profile)(=|$)' || true)
if [[ -n $flags && -n ${CONFIG:-}${QUICK_START:-} ]]; then
  echo "A config takes KEY=VALUE overrides, and not ${flags%%$'\n'*}." >&2
  exit 2
fi
if [[ -z ${CONFIG:-} ]]; then
  CONFIG=$scripts/../configs/${QUICK_START:-quickstart}.yaml
  : "${TENSOR:=$((2 - NPROC % 2))}"
  if [[ -n ${DATA:-} ]]; then
    name=$(basename -- "$DATA")
    : "${RUN_DIR:=runs/gpt2-${name//[^[:alnum:]._-]/_}}"
  elif [[ -n $flags ]] && ! given "$data_flags"; then
    "$python" -m megalm.config.sample_text
  fi
fi

# Values are YAML, so paths are quoted to stay text.
quoted() { printf "'%s'" "${1//\'/\'\'}"; }
train=(-m megalm train "$CONFIG")
[[ -z ${TENSOR:-} ]] || train+=("parallel.tensor=$TENSOR")
[[ -z ${DATA:-} ]] || train+=("data.train=$(quoted "$DATA")")
[[ -z ${RUN_DIR:-} ]] || train+=("run.dir=$(quoted "$RUN_DIR")")

if [[ -n $flags ]]; then  # The quick start's sizes come first, so that the user's flags win.
  train=(-m megalm pretrain-gpt2 --model-parallel-size "$TENSOR" --batch-size 24 --train-iters 800 --lr 3e-3)
  train+=(--seq-length 64 --log-interval 20 --eval-interval 200 --eval-iters 10)
  if ! given finetune && { given save || ! given load; }; then  # Or else a loaded model has its own.
    train+=(--num-layers 3 --hidden-size 128 --num-attention-heads 4 --tokenizer-type CharacterLevelTokenizer)
  fi
  given "$data_flags" || train+=(--train-data "${DATA:-runs/python_text/source.jsonl}")
  given 'save|load' || train+=(--save "${RUN_DIR:-checkpoints}" --load "${RUN_DIR:-checkpoints}")
fi

if ((NNODES == 1)); then
  if [[ -n $flags${QUICK_START:-} || $CONFIG != "$scripts"/* ]] || given dry-run; then
    exec "$python" "${train[@]}" --nproc "$NPROC" "$@"
  fi
  # In the background, with signals passed on, since the shell must outlive it to print a sample.
  result=$(mktemp)
  trap 'rm -f "$result"' EXIT
  "$python" "${train[@]}" --nproc "$NPROC" "$@" >"$result" &
  for signal in INT TERM HUP USR1; do trap "kill -${signal/INT/TERM} $! 2>/dev/null" "$signal"; done
  while wait $! && status=0 || status=$?; kill -0 $! 2>/dev/null; do :; done
  cat "$result"
  ((status == 0)) || exit "$status"
  run=$("$python" -c 'import json, sys; print(json.load(sys.stdin)["run"])' <"$result")
  if compgen -G "$run/checkpoints/step_*" >/dev/null; then
    echo "A sample:" >&2
    "$python" -m megalm generate --prompt "The " --max-new-tokens 300 --temperature 0.7 --seed 1 -- "$run" >&2
  fi
  exit
fi
exec "$python" -m torch.distributed.run --nnodes "$NNODES" --nproc-per-node "$NPROC" \
  --node-rank "${NODE_RANK:?must number this host, from 0}" \
  --master-addr "${MASTER_ADDR:?must name the host whose NODE_RANK is 0}" \
  --master-port "${MASTER_PORT:-6000}" "${train[@]}" "$@"
