# Qwen3 0.6B, for 100 billion tokens on 8 GPUs of 80 GB. Its size is 0.6B with Qwen's vocabulary of 151,936.
#   megalm train qwen3_0.6b data.train=corpus --nproc 8
run: {dir: runs/qwen3_0.6b}
model: {arch: qwen3, layers: 28, hidden: 1024, heads: 16, kv_heads: 8, head_size: 128, ffn_hidden: 3072, tie_embeddings: true}
data: {train: [corpus], split: [999, 1], tokenizer: Qwen/Qwen3-0.6B, seq_len: 4096}
train: {tokens: 1e11, global_batch: 256, micro_batch: 4, precision: bf16, log_every: 10, eval_samples: 1024}
optim: {lr: 1e-3, warmup_steps: 2000, schedule: wsd}
