data:
  seq_len: 16
  split:
  - 19
  - 1
  tokenizer: null
  train: corpus/notes
model:
  dropout: 0.1
  ffn_hidden: 32
  heads: 2
  hidden: 16
  init_from: models/gpt2
  layers: 2
  max_positions: 48
optim:
  lr: 0.001
  warmup_steps: 2
run:
  dir: tuned/gpt2
train:
  clip_grad: 0.5
  eval_every: 4
  global_batch: 4
  peak_tflops: 1
  steps: 20
