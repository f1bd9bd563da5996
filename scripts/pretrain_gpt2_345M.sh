#!/usr/bin/env bash
# GPT-2 345M on the 8 GPUs of a host, through torchrun. Run again, it resumes.
#
#   MEGALM_CORPORA=/corpora bash scripts/pretrain_gpt2_345M.sh [FLAG ...]
#
# Flags of `megalm pretrain-gpt2` override those below. These variables are read:
#   MEGALM_CORPORA    the folder with the corpus `wikipedia`
#   CHECKPOINT_PATH   default: checkpoints/gpt2_345m
#   GPUS_PER_NODE, NNODES, NODE_RANK, MASTER_ADDR, MASTER_PORT, PYTHON
set -euo pipefail

scripts=$(dirname "${BASH_SOURCE[0]}")
python=$("${PYTHON:-python3}" "$scripts/find_python.py")
: "${CHECKPOINT_PATH:=checkpoints/gpt2_345m}"

exec "$python" -m torch.distributed.run --nproc-per-node "${GPUS_PER_NODE:-8}" --nnodes "${NNODES:-1}" \
  --node-rank "${NODE_RANK:-0}" --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-6000}" \
  -- "$scripts/pretrain_gpt2.py" \
  --num-layers 24 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024 --max-position-embeddings 1024 \
  --batch-size 8 --train-iters 320000 --lr 1.5e-4 --lr-decay-style cosine --checkpoint-activations --fp16 \
  --train-data wikipedia --tokenizer-type GPT2BPETokenizer --split 949,50,1 \
  --save "$CHECKPOINT_PATH" --load "$CHECKPOINT_PATH" "$@"
