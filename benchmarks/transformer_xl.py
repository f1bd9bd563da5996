"""Tokens a second of Transformer-XL in `megalm train`, beside the tests' naive implementation with full logits.

    python benchmarks/transformer_xl.py [--shape S] [--memory 256]

The method is that of train_speed.py. Both have dropout 0, clipping and fused AdamW.
"""

import argparse
import json
import runpy
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from measuring import in_fresh_process, summarize
from train_speed import SHAPES, WARM_UP_STEPS, make_config, time_megalm

from megalm.config import Config
from megalm.corpora import DataPosition, choose_tokenizer, open_corpora
from megalm.models import Decoder


def time_naive(config: Config) -> float:
    naive_xl = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "naive_xl.py"))["naive_xl"]
    shape, batch, steps = config.model, config.global_batch, config.train.steps or 0
    blend = DataPosition(config, open_corpora(config, choose_tokenizer(config.data))).blend
    with torch.device("meta"):
        shapes = Decoder(shape).shapes
    weights = {
        name: (torch.randn(size) * 0.02 + name.endswith("norm.weight")).requires_grad_()
        for name, size in shapes.items()
    }
    optimizer = torch.optim.AdamW(weights.values(), config.optim.lr, fused=True)
    memory = [torch.zeros(batch, 0, shape.hidden)] * shape.layers
    for step in range(steps):
        if step == WARM_UP_STEPS:
            began = time.perf_counter()
        rows = blend.read(range(step * batch, (step + 1) * batch))
        tokens, labels = (torch.from_numpy(rows[key]) for key in ("tokens", "labels"))
        logits, inputs = naive_xl(weights, shape.heads, config.data.seq_len, tokens, memory)
        memory = [states[:, -(shape.memory or 0) :] for states in inputs]
        F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return (steps - WARM_UP_STEPS) * tokens.numel() / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="S")
    parser.add_argument("--memory", type=int, default=256)
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="byte needs no download")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    parser.set_defaults(dropout=0.0, precision="fp32")
    args = parser.parse_args()

    config = make_config(args)
    config = config.replace(
        "model", arch="transformer_xl", memory=args.memory, max_positions=config.data.seq_len
    )
    turns = [(time_megalm(config, [])[0], in_fresh_process(time_naive, config)) for _ in range(args.repeats)]
    ours, naive = map(list, zip(*turns, strict=True))
    print(json.dumps({"shape": args.shape, "memory": args.memory, **summarize(megalm=ours, naive=naive)}))


if __name__ == "__main__":
    main()
