"""Tokens a second of Transformer-XL, beside the tests' naive implementation with full logits.

    python benchmarks/transformer_xl.py [--shape S] [--memory 256]

The method is that of speed.py. Both have dropout 0, clipping and fused AdamW.
"""

import argparse
import json
import runpy
from pathlib import Path

import loops
import torch
import torch.nn.functional as F
from measuring import summarize
from racing import Runner, Stepped, race
from works import SHAPES, gpt2_config

from megalm.config import Config
from megalm.models import Decoder


def naive(stepped: Stepped, config: Config) -> None:
    naive_xl = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "naive_xl.py"))["naive_xl"]
    shape = config.model
    with torch.device("meta"):
        shapes = Decoder(shape).shapes
    weights = {
        name: (torch.randn(size) * 0.02 + name.endswith("norm.weight")).requires_grad_()
        for name, size in shapes.items()
    }
    memory = [torch.zeros(config.global_batch, 0, shape.hidden)] * shape.layers

    def loss_of(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        logits, inputs = naive_xl(weights, shape.heads, config.data.seq_len, batch["tokens"], memory)
        memory[:] = [states[:, -(shape.memory or 0) :] for states in inputs]
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    loops.plain_loop(stepped, config.replace("model", memory=0), weights.values(), loss_of)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="S")
    parser.add_argument("--memory", type=int, default=256)
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()

    config = gpt2_config(SHAPES[args.shape]).replace("model", arch="transformer_xl", memory=args.memory)
    records = race(
        {"megalm": Runner(loops.megalm, [config]), "naive": Runner(naive, [config])}, args.turns, 1
    )
    rates = {name: record.rates for name, record in records.items()}
    print(json.dumps({"shape": args.shape, "memory": args.memory, **summarize(**rates)}))


if __name__ == "__main__":
    main()
