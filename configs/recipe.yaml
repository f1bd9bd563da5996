# From raw text to a chat model, in about five minutes on two cores: megalm train recipe
# docs/tutorial.md explains it, and gives the overrides for eight GPUs.
run: {dir: runs/recipe}
model: {arch: qwen3, layers: 4, hidden: 128, heads: 4, kv_heads: 2, head_size: 32, ffn_hidden: 384, rotary_base: 1e4}
data:
  train:  # megalm writes these files from the text that ships with Python.
    - {name: reference, path: runs/python_text/reference.jsonl, weight: 1}
    - {name: source, path: runs/python_text/source.jsonl, weight: 4}
  split: [98, 2]
  train_tokenizer: 2048
  seq_len: 128
train:
  global_batch: 32
  precision: auto
  log_every: 10
  eval_every: 100
  eval_samples: 64
  save_every: 100
  layer_stats_every: 50
loss: {z_loss: 1e-4}
optim: {name: muon, lr: 4e-3, schedule: constant, warmup_steps: 30}
evals: {tasks: [runs/python_text/quiz.jsonl], every: 200}

phases:
  - {name: ramp, tokens: 2e5, ramp_from: 8}
  - {name: main, tokens: 1.3e6}
  - name: anneal  # A longer context and more prose, while the learning rate falls to 0.
    tokens: 5e5
    model: {rotary_base: 5e4}
    data:
      train:
        - {name: reference, path: runs/python_text/reference.jsonl, weight: 1}
        - {name: source, path: runs/python_text/source.jsonl, weight: 1}
      seq_len: 512
    train: {global_batch: 8}
    optim: {schedule: linear}
  - name: chat
    steps: 120
    data: {train: [runs/python_text/chat.jsonl]}
    optim: {lr: 2e-3, schedule: linear, warmup_steps: 10}
