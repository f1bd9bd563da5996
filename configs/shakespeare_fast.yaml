# Tiny Shakespeare by character, to the loss of nanoGPT's CPU recipe in a few seconds.
#   megalm train shakespeare_fast data.train=input.txt
run: {dir: runs/shakespeare_fast}
model: {layers: 2, hidden: 64, heads: 2, ffn_hidden: 128, activation: swiglu, positions: rotary, rotary_base: 100,
        scale_attention: false, bias: false, tie_embeddings: false, init_std: 0.03, dropout: 0}
data: {train: [input.txt], split: [90, 10], tokenizer: char, seq_len: 64}
train: {steps: 190, global_batch: 24, log_every: 50, precision: auto}
optim: {name: muon, lr: 2.4e-2, momentum: 0.85, betas: [0.9, 0.99], weight_decay: 0,
        schedule: wsd, warmup_steps: 12, cooldown_steps: 113}
