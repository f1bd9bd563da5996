#!/usr/bin/env bash
# Transformer-XL 2.9B on 8 hosts of 8 GPUs, with DeepSpeed's launcher and ZeRO-2. Run again, it resumes.
#
#   HOSTFILE=hosts MEGALM_CORPORA=/corpora TOKENIZER=chinese.model bash scripts/ds_pretrain_gpt_2.9B.sh [FLAG ...]
#
# Flags of `megalm pretrain-gpt2` override those below. These variables are read:
#   HOSTFILE           lines of `host slots=8`
#   MEGALM_CORPORA     the folder with the corpora zhihu, baike and zhidao
#   TOKENIZER          the SentencePiece model of 50,000 pieces
#   CHECKPOINT_PATH    default: checkpoints
#   DEEPSPEED_CONFIG   default: configs/deepspeed_2.9B.json, which sets the batch and the rate
#   and those of scripts/deepspeed_launch.sh
set -euo pipefail

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
: "${CHECKPOINT_PATH:=checkpoints}"

exec bash "$scripts/deepspeed_launch.sh" "${HOSTFILE:?must name a hostfile}" pretrain-gpt2 \
  --experiment-name txl-2.9b --transformer-xl --num-layers 32 --hidden-size 2560 --num-attention-heads 32 \
  --seq-length 512 --mem-length 256 --train-iters 300000 --lr-decay-style cosine --fp16 \
  --checkpoint-activations --deepspeed-activation-checkpointing \
  --deepspeed --deepspeed_config "${DEEPSPEED_CONFIG:-$scripts/../configs/deepspeed_2.9B.json}" \
  --train-data zhihu baike zhidao --corpus-dir "${MEGALM_CORPORA:-.}" --split 949,50,1 \
  --tokenizer-type ChineseSPTokenizer ${TOKENIZER:+--tokenizer-path "$TOKENIZER"} \
  --save "$CHECKPOINT_PATH" --load "$CHECKPOINT_PATH" --save-interval 2000 "$@"
