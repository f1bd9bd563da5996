# GPT-2 1.5B, for 60 billion tokens. Its 25 heads allow a tensor size of 5 or 25, so it shards with FSDP.
#   megalm train gpt2_1.5b data.train=corpus --nproc 8
run: {dir: runs/gpt2_1.5b}
model: {arch: gpt2, layers: 48, hidden: 1600, heads: 25, dropout: 0}
data: {train: [corpus], split: [999, 1], tokenizer: openai-community/gpt2, seq_len: 1024}
train: {tokens: 6e10, global_batch: 1024, micro_batch: 8, precision: bf16, log_every: 10, eval_samples: 2048}
optim: {lr: 2e-4, warmup_steps: 700}
parallel: {backend: fsdp}
