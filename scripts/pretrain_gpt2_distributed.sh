#!/usr/bin/env bash
# Pretrains GPT-2 on two tensor-parallel ranks, or on all GPUs. Run again, it resumes.
#
#   bash scripts/pretrain_gpt2_distributed.sh [KEY=VALUE ...] [--max-restarts N]
#
# Arguments go to `megalm train`. These variables are read:
#   DATA      a file, folder, glob or prepared corpus to train on
#   CONFIG    a YAML file (default: configs/quickstart.yaml)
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
if [[ -z ${CONFIG:-} ]]; then
  CONFIG=$scripts/../configs/quickstart.yaml
  : "${TENSOR:=$((2 - NPROC % 2))}"
  if [[ -n ${DATA:-} ]]; then
    name=$(basename -- "$DATA")
    : "${RUN_DIR:=runs/gpt2-${name//[^[:alnum:]._-]/_}}"
  else
    "$python" "$scripts/python_corpus.py"
  fi
fi

# Values are YAML, so paths are quoted to stay text.
quoted() { printf "'%s'" "${1//\'/\'\'}"; }
train=(-m megalm train "$CONFIG")
[[ -z ${TENSOR:-} ]] || train+=("parallel.tensor=$TENSOR")
[[ -z ${DATA:-} ]] || train+=("data.train=$(quoted "$DATA")")
[[ -z ${RUN_DIR:-} ]] || train+=("run.dir=$(quoted "$RUN_DIR")")

if ((NNODES == 1)); then
  exec "$python" "${train[@]}" --nproc "$NPROC" "$@"
fi
exec "$python" -m torch.distributed.run --nnodes "$NNODES" --nproc-per-node "$NPROC" \
  --node-rank "${NODE_RANK:?must number this host, from 0}" \
  --master-addr "${MASTER_ADDR:?must name the host whose NODE_RANK is 0}" \
  --master-port "${MASTER_PORT:-6000}" "${train[@]}" "$@"
