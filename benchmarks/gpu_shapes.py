"""The models of the GPU benchmark, and megalm's config for each."""

import argparse
from typing import Any, NamedTuple

from measuring import TEXT

from megalm.config import Config, config_from_dict


class Shape(NamedTuple):
    """A GPT-2, or with `llama` a Llama. With `experts` too it is a Qwen3-MoE, and `ffn` is each expert's size.

    A step has `micro_batches` of `micro_batch` sequences of `seq` tokens.
    """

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
    experts: int = 0
    top_k: int = 0

    @property
    def tokens_per_step(self) -> int:
        return self.seq * self.micro_batch * self.micro_batches

    def config(self, **train: Any) -> Config:
        """Which tokens occur changes no FLOPs, so the text is read as bytes, which need no download."""
        model: dict[str, Any] = {
            "layers": self.layers,
            "hidden": self.hidden,
            "heads": self.heads,
            "ffn_hidden": self.ffn,
            "vocab_size": self.vocab,
            "max_positions": self.seq,
            "dropout": 0,
        }
        if self.llama:
            model |= {"arch": "llama", "kv_heads": self.kv}
        if self.experts:
            model |= {"arch": "qwen3_moe", "experts": self.experts, "top_k": self.top_k}
            model |= {"expert_hidden": self.ffn, "head_size": self.hidden // self.heads}
        batch = {"micro_batch": self.micro_batch, "global_batch": self.micro_batch * self.micro_batches}
        return config_from_dict(
            {
                "run": {"dir": "run"},
                "model": model,
                "data": {"train": TEXT, "tokenizer": "byte", "seq_len": self.seq},
                "train": {"steps": 10**6, "eval_every": 0, "save_every": 0, **batch, **train},
                "optim": {"schedule": "constant"},
            }
        )


SHAPES = {
    "gpt2_124m": Shape(False, 12, 768, 12, 12, 3072, 50257, 1024, micro_batch=32, micro_batches=8),
    "llama_1b": Shape(True, 22, 2048, 32, 8, 5632, 49152, 2048, micro_batch=4, micro_batches=8),
    "llama3_8b_6_layers": Shape(True, 6, 4096, 32, 8, 14336, 128256, 8192, micro_batch=1, micro_batches=8),
    "moe_2b": Shape(
        True, 6, 2048, 16, 4, 768, 49152, 4096, micro_batch=2, micro_batches=8, experts=64, top_k=8
    ),
}


def add_shape_arguments(parser: argparse.ArgumentParser, *, with_experts: bool = False) -> None:
    names = [name for name, shape in SHAPES.items() if with_experts or not shape.experts]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    add_size_arguments(parser)


def add_size_arguments(parser: argparse.ArgumentParser) -> None:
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


def sized_shape(name: str, args: argparse.Namespace) -> Shape:
    shape = SHAPES[name]
    if args.shape:
        layers, heads, hidden, seq, micro_batch = args.shape
        kv = heads // 2 if shape.llama and heads % 2 == 0 else heads
        experts = {"experts": shape.experts // 8, "top_k": shape.top_k // 4}
        ffn = hidden if shape.experts else 4 * hidden
        shape = Shape(shape.llama, layers, hidden, heads, kv, ffn, 512, seq, micro_batch, 2, **experts)
    return shape._replace(micro_batches=args.micro_batches or shape.micro_batches)


def chosen_shapes(args: argparse.Namespace) -> dict[str, Shape]:
    return {name: sized_shape(name, args) for name in args.models}
