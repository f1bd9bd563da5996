# A Llama of 1.2B parameters with grouped-query attention, for 100 billion tokens.
#   megalm train llama_1b data.train=corpus --nproc 8
run: {dir: runs/llama_1b}
model: {arch: llama, layers: 22, hidden: 2048, heads: 32, kv_heads: 8}
data: {train: [corpus], split: [999, 1], tokenizer: HuggingFaceTB/SmolLM2-135M, seq_len: 2048}
train: {tokens: 1e11, global_batch: 1024, micro_batch: 4, precision: bf16, log_every: 10, eval_samples: 2048}
optim: {lr: 4e-4, warmup_steps: 2000}
