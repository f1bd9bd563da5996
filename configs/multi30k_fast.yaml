# Multi30k to a high BLEU, within 20 minutes of two cores. transformers' mBART has no rotary positions, so it has no export.
run: {dir: runs/multi30k_fast}
model: {arch: mbart, layers: 4, hidden: 128, heads: 4, ffn_hidden: 256, scale_embedding: true, max_positions: 128,
        positions: rotary, bias: false, dropout: 0.2, attention_dropout: 0, activation_dropout: 0}
data:
  parallel: [{from: en, to: de, source: train.en, target: train.de}]
  valid_parallel: [{from: en, to: de, source: val.en, target: val.de}]
  tokenizer: tokenizer
  seq_len: 128
  order: sorted
translate: {beam: 5, bleu_tokenizer: none}
train: {steps: 2100, global_tokens: 2048, label_smoothing: 0.1, log_every: 100, eval_every: 0, precision: auto}
optim: {name: muon, lr: 6e-3, schedule: wsd, warmup_steps: 150, cooldown_steps: 1400, weight_decay: 0.1}
