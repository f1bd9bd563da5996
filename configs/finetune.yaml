# Supervised fine-tuning on JSON lines of {"prompt": ..., "text": ...}. The prompt carries no loss.
#   megalm train finetune data.train=pairs.jsonl model.init_from=openai-community/gpt2
run: {dir: runs/finetune}
model: {init_from: HuggingFaceTB/SmolLM2-135M}
data: {train: [pairs.jsonl], split: [95, 5], split_by: documents, samples: document, seq_len: 512}
train: {epochs: 2, global_batch: 16, micro_batch: 4, eval_every: 100, save_every: 100, precision: auto}
optim: {lr: 5e-5, schedule: linear, warmup_steps: 10, weight_decay: 0}
