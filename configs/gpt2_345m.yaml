# GPT-2 345M (355 million parameters by count), for 30 billion tokens.
#   megalm train gpt2_345m data.train=corpus --nproc 8
run: {dir: runs/gpt2_345m}
model: {arch: gpt2, layers: 24, hidden: 1024, heads: 16, dropout: 0}
data: {train: [corpus], split: [999, 1], tokenizer: openai-community/gpt2, seq_len: 1024}
train: {tokens: 3e10, global_batch: 512, micro_batch: 16, precision: bf16, log_every: 10, eval_samples: 2048}
optim: {lr: 3e-4, warmup_steps: 700}
