# Llama 3 8B, for 200 billion tokens on 64 GPUs of 80 GB. The vocabulary is that of your tokenizer.
#   megalm train llama3_8b data.train=corpus data.tokenizer=TOKENIZER --hostfile hosts
run: {dir: runs/llama3_8b}
model: {arch: llama, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, ffn_hidden: 14336, rotary_base: 500000}
data: {train: [corpus], split: [999, 1], tokenizer: HuggingFaceTB/SmolLM2-135M, seq_len: 8192}
train: {tokens: 2e11, global_batch: 512, micro_batch: 2, recompute: selective, precision: bf16, log_every: 10, eval_samples: 512}
optim: {lr: 3e-4, warmup_steps: 2000, schedule: wsd}
parallel: {backend: fsdp}
