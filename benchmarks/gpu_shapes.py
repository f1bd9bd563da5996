"""The three models of the GPU benchmark, and megalm's config for each."""

import argparse
from typing import Any, NamedTuple

from measuring import TEXT

from megalm.config import Config, config_from_dict


class Shape(NamedTuple):
    """A GPT-2, or with `llama` a Llama. A step has `micro_batches` of `micro_batch` sequences of `seq` tokens."""

    llama: bool
    layers: int
    hidden: int
    heads: int
    kv: int  # The key and value heads of GQA.
    ffn: int
    vocab: int
    seq: int
    micro_batch: int
    micro_batches: int

    @property
    def tokens_per_step(self) -> int:
        return self.seq * self.micro_batch * self.micro_batches

    def config(self, **train: Any) -> Config:
        """Which tokens occur changes no cost, so the text is read as bytes, which need no download."""
        model = {
            "layers": self.layers,
            "hidden": self.hidden,
            "heads": self.heads,
            "ffn_hidden": self.ffn,
            "vocab_size": self.vocab,
            "max_positions": self.seq,
            "dropout": 0,
        }
        batch = {"micro_batch": self.micro_batch, "global_batch": self.micro_batch * self.micro_batches}
        return config_from_dict(
            {
                "run": {"dir": "run"},
                "model": {**model, "arch": "llama", "kv_heads": self.kv} if self.llama else model,
                "data": {"train": TEXT, "tokenizer": "byte", "seq_len": self.seq},
                "train": {"steps": 10**6, "eval_every": 0, "save_every": 0, **batch, **train},
                "optim": {"schedule": "constant"},
            }
        )


SHAPES = {
    "gpt2_124m": Shape(False, 12, 768, 12, 12, 3072, 50257, 1024, micro_batch=32, micro_batches=8),
    "llama_1b": Shape(True, 22, 2048, 32, 8, 5632, 49152, 2048, micro_batch=4, micro_batches=8),
    "llama3_8b_6_layers": Shape(True, 6, 4096, 32, 8, 14336, 128256, 8192, micro_batch=1, micro_batches=8),
}


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--micro-batches", type=positive, metavar="N", help="in a step; by default 8")
    parser.add_argument(
        "--shape",
        type=positive,
        nargs=5,
        metavar="N",
        help="layers, heads, width, context and micro-batch, with a small vocabulary, to try the script out",
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def chosen_shapes(args: argparse.Namespace) -> dict[str, Shape]:
    shapes = {}
    for name in args.models:
        shape = SHAPES[name]
        if args.shape:
            layers, heads, hidden, seq, micro_batch = args.shape
            kv = heads // 2 if shape.llama and heads % 2 == 0 else heads
            shape = Shape(shape.llama, layers, hidden, heads, kv, 4 * hidden, 512, seq, micro_batch, 2)
        shapes[name] = shape._replace(micro_batches=args.micro_batches or shape.micro_batches)
    return shapes
