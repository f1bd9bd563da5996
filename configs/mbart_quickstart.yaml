# A small mBART that learns to fill in masked words, in minutes on two cores.
# megalm writes its two "languages": the prose and the code that ship with Python.
run: {dir: runs/mbart_quickstart}
model: {arch: mbart, layers: 2, hidden: 96, heads: 4, ffn_hidden: 256, dropout: 0, positions: rotary, encoder_positions: learned}
data:
  mono: {en: runs/python_text/lines_en.txt, py: runs/python_text/lines_py.txt}
  split: [99, 1]
  split_by: documents
  tokenizer: byte
  seq_len: 64
  order: sorted
noise: {ratio: 0.3, span_mean: 1.5}
train: {steps: 400, global_tokens: 1024, log_every: 20, eval_every: 100, save_every: 200, precision: auto}
optim: {name: muon, lr: 6e-3, warmup_steps: 20}
