# Tiny Shakespeare by character, to the loss of nanoGPT's CPU recipe in a few seconds.
#   megalm train shakespeare_fast data.train=input.txt
run: {dir: runs/shakespeare_fast}
model: {arch: llama, layers: 2, hidden: 64, heads: 2, ffn_hidden: 192, activation: relu2, init: xavier}
data: {train: [input.txt], split: [90, 10], tokenizer: char, seq_len: 64}
train: {steps: 250, global_batch: 24, log_every: 50}
optim: {name: muon, lr: 2e-2, momentum: 0.85, schedule: wsd, warmup_steps: 5, cooldown_steps: 150, weight_decay: 0}
