"""The planner's speeds against those that other frameworks have published for H100s. megalm itself is not measured.

The figures come without their layouts, so each is compared with the planner's first layout on 8 or 64 GPUs. With
`--fit`, it searches for the `Efficiency` with the least squared error in the logarithm of the speed. It then also gives
each row's error under a fit to the other models alone.
"""

import argparse
import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from megalm.config import load_config
from megalm.training.run import with_whole_shape
from megalm.training.run.planner import Efficiency, Hardware, Job, estimate, plan


class Model(NamedTuple):
    """A shipped config with overrides, and the number of GPUs to plan it for."""

    config: str
    overrides: list[str]
    devices: int


class Figure(NamedTuple):
    """A published speed of one H100, in tokens per second or as MFU."""

    model: str
    framework: str
    precision: str
    tokens: float | None = None
    utilization: float | None = None


MODELS = {
    "GPT-2 124M": Model("gpt2_124m", ["model.vocab_size=50257"], 8),
    "nanochat, depth 24": Model(
        "llama_1b",
        [
            "model={layers: 24, hidden: 1536, heads: 12, kv_heads: 12, ffn_hidden: 6144, vocab_size: 32768}",
            *("model.activation=relu2", "optim.name=muon", "train.global_batch=512"),
        ],
        8,
    ),
    "OLMo 2 1B": Model(
        "llama_1b",
        [
            "model={arch: olmo2, layers: 16, heads: 16, kv_heads: 16, ffn_hidden: 8192, vocab_size: 100352}",
            *("data.seq_len=4096", "train.global_batch=512"),
        ],
        8,
    ),
    "Llama 3 8B": Model("llama3_8b", ["model.vocab_size=128256"], 64),
    "Qwen3 30B-A3B": Model("qwen3_30b_a3b", ["model.vocab_size=151936"], 64),
    "1 to 2B": Model("llama_1b", ["model.vocab_size=49152"], 8),
}
FITTED = [
    Figure("GPT-2 124M", "llm.c", "bf16", 468_000),
    Figure("nanochat, depth 24", "nanochat", "bf16", utilization=0.5),
    Figure("OLMo 2 1B", "OLMo-core", "bf16", 55_000),
    Figure("OLMo 2 1B", "OLMo-core", "fp8", 65_000),
    Figure("Llama 3 8B", "torchtitan", "bf16", 6_667),
    Figure("Llama 3 8B", "OLMo-core", "bf16", 9_500),
    Figure("Llama 3 8B", "torchtitan", "fp8", 8_532),
    Figure("Llama 3 8B", "OLMo-core", "fp8", 12_500),
    Figure("Llama 3 8B", "Megatron-Bridge", "fp8", 14_451),
    Figure("Qwen3 30B-A3B", "NeMo Automodel", "bf16", 12_040),
]
# These name no model, so the shipped llama_1b stands in for it, and the fit leaves them out.
UNFITTED = [
    Figure("1 to 2B", "Megatron-LM", "bf16", utilization=0.41),
    Figure("1 to 2B", "picotron", "bf16", utilization=0.5),
]
GRID = [
    Efficiency(matmul / 100, speedup / 10, accesses)
    for matmul, speedup, accesses in itertools.product(range(40, 81, 2), range(12, 21), range(1, 9))
]


class Planned:
    """A model on the planner's first layout."""

    def __init__(self, name: str, precision: str) -> None:
        model, hardware = MODELS[name], Hardware()
        config = load_config(model.config, [*model.overrides, f"train.precision={precision}"])
        self._job = Job(with_whole_shape(config))
        self._layout = plan(self._job, model.devices, 80 * 2**30, hardware)[0].layout
        self.tokens_at_peak = hardware.tflops * 1e12 / self._job.flops_per_token

    def tokens(self, efficiency: Efficiency) -> float:
        """Return the estimated tokens per second of one GPU."""
        hardware = replace(Hardware(), efficiency=efficiency)
        return estimate(self._job, self._layout, hardware).utilization * self.tokens_at_peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true")
    efficiencies = GRID if parser.parse_args().fit else [Efficiency()]
    figures = FITTED + UNFITTED
    planned = {key: Planned(*key) for key in {(own.model, own.precision) for own in figures}}
    speeds = {key: [own.tokens(efficiency) for efficiency in efficiencies] for key, own in planned.items()}
    peaks = np.array([planned[own.model, own.precision].tokens_at_peak for own in figures])
    published = np.array(
        [own.tokens or own.utilization * peak for own, peak in zip(figures, peaks, strict=True)]
    )
    ratios = np.array([speeds[own.model, own.precision] for own in figures]) / published[:, None]

    def best(without: str | None = None) -> int:
        rows = [number for number, own in enumerate(FITTED) if own.model != without]
        return int((np.log(ratios[rows]) ** 2).sum(0).argmin())

    header = ["Model", "Framework", "Precision", "Published tokens/s (MFU)", "Planned", "Error"]
    header += ["Error if left out of the fit"] * (len(efficiencies) > 1)
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for figure, speed, peak, own in zip(figures, published, peaks, ratios, strict=True):
        cells = [f"{tokens:,.0f} ({tokens / peak:.0%})" for tokens in (speed, speed * own[best()])]
        errors = [f"{own[column] - 1:+.0%}" for column in (best(), best(figure.model))]
        print(f"| {' | '.join([*figure[:3], *cells, *errors][: len(header)])} |")
    typical = np.sqrt(np.mean((ratios[: len(FITTED), best()] - 1) ** 2))
    print(f"\n{efficiencies[best()]} has a root-mean-square error of {typical:.0%} on the fitted rows.")


if __name__ == "__main__":
    main()
