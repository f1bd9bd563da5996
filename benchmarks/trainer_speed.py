"""Trainer against a hand-written loop and transformers' Trainer, on a BERT classifier with a step of about 50 ms.

All three use fused AdamW, clipping and a schedule, and read the same list of examples. They take turns, and
each turn times the steps after the first few.
"""

import argparse
import json
import statistics
import tempfile
import time

import torch
import transformers
from measuring import summarize

import megalm

BATCH, WARM = 8, 5


class Timed(transformers.BertForSequenceClassification):
    """It notes when each step begins, so that no contestant is timed by its own hooks."""

    def forward(self, input_ids, labels):
        self.began.append(time.perf_counter())
        return super().forward(input_ids=input_ids, labels=labels)


def by_hand(model, data):
    optimizer = torch.optim.AdamW(
        megalm.get_optimizer_param_groups(model), 1e-4, weight_decay=0.1, fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(data) // BATCH)
    for batch in torch.utils.data.DataLoader(data, BATCH, shuffle=True):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def by_megalm(model, data):
    with tempfile.TemporaryDirectory() as folder:
        trainer = megalm.Trainer(batch_size=BATCH, epochs=1, lr=1e-4, save_dir=folder, tensorboard_dir=folder)
        trainer.train(model, train_dataset=data)


def by_transformers(model, data):
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            num_train_epochs=1,
            learning_rate=1e-4,
            weight_decay=0.1,
            optim="adamw_torch_fused",
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument(
        "--length", type=int, default=64, help="tokens of an example, which sets the step's time"
    )
    options = parser.parse_args()
    sizes = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 512}
    data = [
        {"input_ids": torch.randint(2000, (options.length,)), "labels": torch.tensor(number % 2)}
        for number in range(BATCH * options.steps)
    ]
    contestants = {"hand": by_hand, "megalm": by_megalm, "transformers": by_transformers}
    rates = {name: [] for name in contestants}
    for _ in range(options.repeats):
        for name, train in contestants.items():
            model = Timed(transformers.BertConfig(vocab_size=2000, **sizes))
            model.began = []
            train(model, data)
            rates[name].append((len(model.began) - 1 - WARM) / (model.began[-1] - model.began[WARM]))
    found = {
        f"against_{peer}": summarize(megalm=rates["megalm"], **{peer: rates[peer]})
        for peer in ("hand", "transformers")
    }
    print(json.dumps({"step_ms": round(1000 / statistics.median(rates["hand"]), 1), **found}))


if __name__ == "__main__":
    main()
