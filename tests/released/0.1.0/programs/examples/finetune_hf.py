"""Fine-tune a Hugging Face language model: python examples/finetune_hf.py MODEL TEXT_FILE OUTPUT_FOLDER"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from megalm import Trainer

name, text, output = sys.argv[1:4]
trainer = Trainer(
    env_type="pytorch",  # Or, with num_gpus=2, "pytorchDDP", "deepspeed" or "bmtrain".
    experiment_name="finetune",
    batch_size=4,
    gradient_accumulation_steps=2,
    epochs=1,
    lr=1e-4,
    log_interval=10,
    save_dir=f"{output}/training",
    tensorboard_dir=f"{output}/tensorboard",
)
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def collate(lines):
    batch = tokenizer(lines, padding=True, truncation=True, max_length=64, return_tensors="pt")
    return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


lines = [line for line in Path(text).read_text(encoding="utf-8").splitlines() if line.strip()]
cut = len(lines) * 9 // 10
trainer.train(model, train_dataset=lines[:cut], valid_dataset=lines[cut:], collate_fn=collate)
if trainer.rank == 0:
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)
