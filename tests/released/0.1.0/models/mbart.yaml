data:
  mono:
    en: text/pairs.en
  parallel:
  - from: en
    source: text/pairs.en
    target: text/pairs.de
    to: de
  seq_len: 40
  split:
  - 19
  - 1
  tokenizer: null
  train: []
model:
  arch: mbart
  dropout: 0.1
  ffn_hidden: 32
  heads: 2
  hidden: 16
  init_from: models/mbart
  layers: 1
  max_positions: 48
optim:
  lr: 0.001
  warmup_steps: 2
run:
  dir: tuned/mbart
train:
  clip_grad: 0.5
  global_batch: null
  global_tokens: 120
  label_smoothing: 0.1
  peak_tflops: 1
  steps: 20
translate:
  metrics: false
