# A Llama of 6.9B parameters, for a trillion tokens.
#   megalm train llama_7b data.train=corpus --nproc 8
run: {dir: runs/llama_7b}
model: {arch: llama, layers: 32, hidden: 4096, heads: 32}
data: {train: [corpus], split: [999, 1], tokenizer: HuggingFaceTB/SmolLM2-135M, seq_len: 4096}
train: {tokens: 1e12, global_batch: 1024, micro_batch: 2, recompute: true, precision: bf16, log_every: 10, eval_samples: 2048}
optim: {lr: 3e-4, warmup_steps: 2000}
parallel: {backend: fsdp}
