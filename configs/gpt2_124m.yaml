# GPT-2 124M, for 10 billion tokens.
#   megalm train gpt2_124m data.train=corpus --nproc 8
run: {dir: runs/gpt2_124m}
model: {arch: gpt2, layers: 12, hidden: 768, heads: 12, dropout: 0}
data: {train: [corpus], split: [999, 1], tokenizer: openai-community/gpt2, seq_len: 1024}
train: {tokens: 1e10, global_batch: 512, micro_batch: 16, precision: bf16, log_every: 10, eval_samples: 2048}
optim: {lr: 6e-4, warmup_steps: 700}
