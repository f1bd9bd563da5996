#!/usr/bin/env bash
# Fine-tunes the model of ds_pretrain_gpt_2.9B.sh, whose variables it reads too. Run again, it resumes.
#
#   HOSTFILE=hosts TOKENIZER=chinese.model bash scripts/ds_finetune_gpt_2.9B.sh MODEL DATA [FLAG ...]
#
# MODEL is a run, a checkpoint or a folder of mp_rank files. DATA is JSON lines of `prompt` and `text`.
set -euo pipefail

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export DEEPSPEED_CONFIG=${DEEPSPEED_CONFIG:-$scripts/../configs/deepspeed_2.9B_finetune.json}

exec bash "$scripts/ds_pretrain_gpt_2.9B.sh" --experiment-name txl-2.9b-finetune --finetune --no-load-optim \
  --load "${1:?give the model}" --train-data "${2:?give the data}" --xl-dataset \
  --train-iters 10000 --warmup 0.1 --lr-decay-ratio 0.05 "${@:3}"
