"""Tokens a second and peak memory of `megalm train`, beside transformers' GPT-2 with fused AdamW.

    python benchmarks/train_speed.py [--shape S] [--precision fp32] [--dropout 0] [KEY=VALUE ...]

The two take turns, each in a fresh process, on the same batches. megalm's rate is the `tokens_per_s` of
its metrics, data included; transformers gets its batches ready-made. Memory is the process's peak
resident size, or on a GPU the allocator's peak. It prints the medians as JSON; that of the speed ratio is
taken over pairs of neighbouring turns, which meet the same load from outside.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from measuring import TEXT, in_fresh_process

from megalm.config import Config, config_from_dict, dump_config
from megalm.corpora import DataPosition, choose_tokenizer, open_corpora
from megalm.engine import read_metrics
from megalm.hardware import peak_memory

# Layers, heads, width, context, batch.
SHAPES = {"S": (4, 4, 256, 256, 8), "M": (12, 12, 768, 512, 2), "124M": (12, 12, 768, 1024, 16)}
WARM_UP_STEPS = 3


def make_config(args: argparse.Namespace) -> Config:
    layers, heads, hidden, seq_len, batch = SHAPES[args.shape]
    shape = {"layers": layers, "heads": heads, "hidden": hidden, "vocab_size": 50257}
    loop = {"steps": WARM_UP_STEPS + args.steps, "eval_every": 0, "save_every": 0}
    return config_from_dict(
        {
            "run": {"dir": "run"},
            "model": {**shape, "dropout": args.dropout},
            "data": {"train": TEXT, "tokenizer": args.tokenizer, "seq_len": seq_len},
            "train": {**loop, "global_batch": batch, "precision": args.precision},
            "optim": {"schedule": "constant"},
        }
    )


def time_megalm(config: Config, overrides: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(dump_config(config.replace("run", dir=f"{folder}/run")))
        command = [sys.executable, "-m", "megalm", "train", f"{folder}/config.yaml", *overrides]
        subprocess.run(command, check=True, stdout=sys.stderr)
        rows = list(read_metrics(Path(folder, "run", "metrics.jsonl")))[WARM_UP_STEPS - 1 :]
    tokens = [row["tokens"] - before["tokens"] for before, row in pairwise(rows)]
    return statistics.harmonic_mean([row["tokens_per_s"] for row in rows[1:]], tokens), rows[-1][
        "peak_memory_mib"
    ]


def time_transformers(config: Config) -> tuple[float, float]:
    from transformers import GPT2Config, GPT2LMHeadModel

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shape, batch, steps = config.model, config.global_batch, config.train.steps or 0
    blend = DataPosition(config, open_corpora(config, choose_tokenizer(config.data))).blend
    batches = torch.from_numpy(blend.read(range(steps * batch))["tokens"]).to(device).split(batch)
    sizes = {"n_layer": shape.layers, "n_head": shape.heads, "n_embd": shape.hidden}
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), shape.dropout)
    model = GPT2LMHeadModel(GPT2Config(n_positions=config.data.seq_len, use_cache=False, **sizes, **rates))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), config.optim.lr, fused=True)
    for step, tokens in enumerate(batches):
        if step == WARM_UP_STEPS:
            began = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=config.train.precision == "bf16"):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    rate = (steps - WARM_UP_STEPS) * batches[0].numel() / (time.perf_counter() - began)
    return rate, peak_memory(device) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="for megalm, such as train.compile=true")
    parser.add_argument("--shape", choices=SHAPES, default="S")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="byte needs no download")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    config = make_config(args)
    turns = [
        (*time_megalm(config, args.overrides), *in_fresh_process(time_transformers, config))
        for _ in range(args.repeats)
    ]
    rate, memory, their_rate, their_memory = map(statistics.median, zip(*turns, strict=True))
    result = {
        "shape": args.shape,
        "megalm": {"tokens_per_s": round(rate), "peak_mib": round(memory)},
        "transformers": {"tokens_per_s": round(their_rate), "peak_mib": round(their_memory)},
        "speed_ratio": round(statistics.median(turn[0] / turn[2] for turn in turns), 2),
        "speed_ratios": [round(turn[0] / turn[2], 2) for turn in turns],
        "memory_ratio": round(memory / their_memory, 2),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
