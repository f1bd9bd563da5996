"""The tables of the GPU benchmark."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gpu_contestants import KINDS

# On an H100: the model FLOP utilisation in bf16, and the speed in fp8 over that in bf16.
_MFU_AIMS = {"gpt2_124m": 0.45, "llama_1b": 0.55, "llama3_8b_6_layers": 0.58}
_FP8_AIMS = {"llama3_8b_6_layers": 1.15}


@dataclass
class Result:
    """`rates` has the tokens a second of each turn. `problem` says why the row is empty or incomplete."""

    model: str
    framework: str
    precision: str
    flops_per_token: int
    tokens_per_step: int
    rates: list[float] = field(default_factory=list)
    peak_mib: float = 0.0
    seconds: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)
    problem: str | None = "It has not run."

    @property
    def name(self) -> str:
        return f"{self.model}, {self.framework}, {self.precision}"

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _speed(result: Result, peak_flops: float) -> list[str]:
    if not result.rates:
        return [result.name, *[""] * 5]
    flops = result.rate * result.flops_per_token
    return [
        result.name,
        f"{result.rate:,.0f}",
        f"{min(result.rates):,.0f} to {max(result.rates):,.0f}",
        f"{flops / 1e12:.3g}",
        f"{flops / peak_flops:.1%}",
        f"{result.peak_mib / 1024:.1f}",
    ]


def _kernel_times(result: Result) -> list[str]:
    kinds, step_ms = result.details["kinds_ms"], 1000 * result.tokens_per_step / result.rate
    return [result.name, *(f"{ms:,.1f}" for ms in (*kinds.values(), sum(kinds.values()), step_ms))]


def _aims(results: list[Result], peak_flops: float) -> Iterator[list[str]]:
    def row(name: str, value: float, aim: float, style: str) -> list[str]:
        return [name, f"{value:{style}}", f"≥ {aim:{style}}{'' if value >= aim else ', missed'}"]

    measured = {(own.model, own.framework, own.precision): own for own in results if own.rates}
    for (model, framework, precision), own in measured.items():
        if framework != "megalm":
            if ours := measured.get((model, "megalm", precision)):
                yield row(f"{model}, {precision}, against {framework}", ours.rate / own.rate, 1, ".2f")
        elif precision == "bf16" and model in _MFU_AIMS:
            yield row(
                f"{model}, bf16, MFU", own.rate * own.flops_per_token / peak_flops, _MFU_AIMS[model], ".1%"
            )
        elif model in _FP8_AIMS and (bf16 := measured.get((model, "megalm", "bf16"))):
            yield row(f"{model}, fp8 against bf16", own.rate / bf16.rate, _FP8_AIMS[model], ".2f")


def _notes(results: list[Result]) -> Iterator[str]:
    for result in results:
        if "on" in result.details:
            on, off = (", ".join(result.details[key]) or "none" for key in ("on", "off"))
            yield f"- {result.name}. Fast paths on: {on}. Off: {off}."
        if result.problem:
            yield f"- {result.name}. {result.problem}"


def report(heading: str, results: list[Result], peak_flops: float) -> str:
    profiled = [result for result in results if result.details]
    parts = [
        heading,
        table(
            ["Run", "Tokens/s", "Range", "TFLOP/s", "MFU", "Peak GiB"],
            (_speed(result, peak_flops) for result in results),
        ),
        table(["megalm", "Result", "Aim on an H100"], _aims(results, peak_flops)),
        table(["Milliseconds a step", *KINDS, "All kernels", "Timed step"], map(_kernel_times, profiled)),
        "\n".join(_notes(results)),
    ]
    return "\n\n".join(parts).rstrip() + "\n"
