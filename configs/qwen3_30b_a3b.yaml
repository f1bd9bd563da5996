# Qwen3 30B-A3B, an MoE with 3.3B active parameters, for 200 billion tokens on 64 GPUs of 80 GB.
#   megalm train qwen3_30b_a3b data.train=corpus --hostfile hosts
run: {dir: runs/qwen3_30b_a3b}
model: {arch: qwen3_moe, layers: 48, hidden: 2048, heads: 32, kv_heads: 4, head_size: 128, experts: 128, top_k: 8, expert_hidden: 768}
data: {train: [corpus], split: [999, 1], tokenizer: Qwen/Qwen3-30B-A3B, seq_len: 4096}
train: {tokens: 2e11, global_batch: 1024, micro_batch: 2, recompute: selective, precision: bf16, log_every: 10, eval_samples: 1024}
optim: {lr: 3e-4, warmup_steps: 2000, schedule: wsd}
parallel: {backend: fsdp, expert: 8}
