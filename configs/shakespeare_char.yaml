# nanoGPT's published CPU recipe for Tiny Shakespeare, by character.
#   megalm train shakespeare_char data.train=input.txt parallel.tensor=2 --nproc 2
run: {dir: runs/shakespeare_char}
model: {arch: gpt2, layers: 4, hidden: 128, heads: 4, dropout: 0, bias: false}
data: {train: [input.txt], split: [90, 10], tokenizer: char, seq_len: 64}
train: {steps: 2000, global_batch: 12, log_every: 10, eval_every: 500, save_every: 500, precision: auto}
optim: {lr: 1e-3, min_lr: 1e-4, warmup_steps: 100, betas: [0.9, 0.99], weight_decay: 0.1}
