# A small GPT-2 that trains in about two minutes on two cores: bash scripts/pretrain_gpt2_distributed.sh
run: {dir: runs/quickstart}
model: {arch: gpt2, layers: 3, hidden: 128, heads: 4, dropout: 0}
data:
  train:  # megalm writes these from the text that ships with Python.
    - {name: reference, path: runs/python_text/reference.jsonl, weight: 1}
    - {name: source, path: runs/python_text/source.jsonl, weight: 1}
  split: [98, 2]
  tokenizer: byte
  seq_len: 64
train: {steps: 800, global_batch: 24, log_every: 20, eval_every: 200, eval_samples: 240, save_every: 200, precision: auto}
optim: {lr: 3e-3, warmup_steps: 50}
