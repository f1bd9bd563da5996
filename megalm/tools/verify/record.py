"""What one process saw, by subject and name, and how the ranks compare their parts with it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from megalm.contracts import Shard
from megalm.runtime.errors import RunFailed
from megalm.runtime.world import World

TOLERANCE = 1e-4
# A gradient that is 0 in theory, as a key's bias has, is all rounding. It is measured against the others.
_NOISE_FLOOR = 0.1
_NORM_TOLERANCE = 2e-5
_RESOLUTION = 2e-7  # Of a squared norm in fp32.


@dataclass(frozen=True)
class Difference:
    """The first thing that is not as in one process: the `name` of a tensor or a number, within a `subject`."""

    subject: str
    name: str
    detail: str

    def __str__(self) -> str:
        return f"The first difference is in the {self.subject}, at {self.name}: {self.detail}"


@dataclass(frozen=True)
class Verdict:
    """It is true if nothing differs. `agreed` has each subject that did not, with its largest relative error."""

    agreed: dict[str, float] = field(default_factory=dict)
    difference: Difference | None = None

    def __bool__(self) -> bool:
        return self.difference is None

    def __str__(self) -> str:
        return "The run is that of one process." if self else str(self.difference)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Verdict":
        return cls(values["agreed"], values["difference"] and Difference(**values["difference"]))


class Differs(RunFailed):
    """Raised on all ranks at once."""

    def __init__(self, difference: Difference) -> None:
        super().__init__(str(difference))
        self.difference = difference


class Record:
    """In `folder`. While `writing` it keeps what it is shown. Otherwise it compares that, and raises `Differs`."""

    def __init__(self, folder: Path, world: World, *, writing: bool) -> None:
        self._folder, self._world, self.writing = folder, world, writing
        self.agreed: dict[str, float] = {}

    def _path(self, subject: str, suffix: str) -> Path:
        return self._folder / f"{subject.replace(' ', '_')}.{suffix}"

    def _write(self, subject: str, values: Mapping[str, Any]) -> None:
        if self._world.rank == 0:
            self._path(subject, "json").write_text(json.dumps(values))

    def _read(self, subject: str) -> dict[str, Any]:
        return self._world.first(lambda: json.loads(self._path(subject, "json").read_text()))

    def numbers(self, subject: str, values: Mapping[str, float], hint: str = "") -> None:
        """Any rank's count, in the order of the record."""
        if self.writing:
            self._write(subject, values)
            return
        seen, worst = self._world.gather(values), 0.0
        for name, expected in self._read(subject).items():
            for value in (own[name] for own in seen if name in own):
                error = abs(value - expected) / (abs(expected) or 1)
                if not error <= TOLERANCE:
                    raise Differs(
                        Difference(subject, name, f"{value:.7g} against {expected:.7g}. {hint}".strip())
                    )
                worst = max(worst, error)
        self.agreed[subject] = worst

    def tensors(
        self,
        subject: str,
        shards: Sequence[Shard],
        *,
        scale: float = 1.0,
        exact: bool = False,
        hint: str = "",
    ) -> None:
        """Every copy is compared, times `scale`. The first that differs is the first in the order of the record."""
        if self.writing:
            whole = {shard.box.name: (shard.tensor * scale).cpu().contiguous() for shard in shards}
            if self._world.rank == 0:
                save_file(whole, self._path(subject, "safetensors"))
            self._write(subject, {name: [_norm(values), values.numel()] for name, values in whole.items()})
            return
        sizes, faults = self._read(subject), {}
        errors: dict[str, float] = {}
        typical = math.sqrt(
            sum(norm**2 for norm, _ in sizes.values()) / max(1, sum(n for _, n in sizes.values()))
        )
        with safe_open(self._path(subject, "safetensors"), "pt") as file:
            for shard in shards:
                if shard.box.name in sizes:
                    name, (norm, count) = shard.box.name, sizes[shard.box.name]
                    if (shape := tuple((whole := file.get_tensor(name)).shape)) != shard.box.shape:
                        faults[name] = (
                            f"its shape is {shard.box.shape} against {shape}, and no mpu layer tells its split."
                        )
                        continue
                    gap = _norm(shard.tensor.cpu() * scale - shard.box.of_whole(whole))
                    errors[name] = max(
                        error := gap / (max(norm, _NOISE_FLOOR * typical * count**0.5) or 1),
                        errors.get(name, 0),
                    )
                    if not error <= (0 if exact else TOLERANCE):
                        faults[name] = (
                            f"rank {self._world.rank}'s part is off by {error:.2g} of its norm. {hint}".strip()
                        )
                    self._world.tick()
        reports = self._world.gather([errors, faults])
        for name in sizes:
            for detail in (own[name] for _, own in reports if name in own):
                raise Differs(Difference(subject, name, self._alike(name, shards) or detail))
            if not any(name in own for own, _ in reports):
                raise Differs(Difference(subject, name, "no rank has it."))
        self.agreed[subject] = max((error for own, _ in reports for error in own.values()), default=0.0)

    def _alike(self, name: str, shards: Sequence[Shard]) -> str | None:
        own = [[s.box.offset, _norm(s.tensor)] for s in shards if s.box.name == name and s.tensor.any()]
        parts = {tuple(offset): norm for found in self._world.gather(own) for offset, norm in found}
        alike = len(parts) > 1 and len(set(parts.values())) == 1
        return "all ranks have the same values in their different shards of it." if alike else None

    def gradient_norm(self, norm: float, gradients: str) -> None:
        """After the subject `gradients` has agreed. So any error comes from how they were added up."""
        subject = "gradient norm"
        if self.writing:
            self._write(subject, {"norm": norm})
            return
        expected = self._read(subject)["norm"]
        for own in self._world.gather(norm):
            if not (error := abs(own - expected) / (expected or 1)) <= _NORM_TOLERANCE:
                name, times = _miscounted(
                    self._read(gradients), own**2 - expected**2, _RESOLUTION * expected**2
                )
                cause = (
                    f"The gap is what counting it {times} time(s) would make."
                    if times is not None
                    else "Some count more or less than once."
                )
                raise Differs(
                    Difference(
                        subject,
                        name,
                        f"{own:.7g} against {expected:.7g}, though the gradients agree. {cause}",
                    )
                )
            self.agreed[subject] = error


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def _miscounted(sizes: Mapping[str, Any], excess: float, resolution: float) -> tuple[str, int | None]:
    """The tensors whose squared norm would explain `excess`, and how often. The likelier counts are tried first."""
    for times in (2, 0, 4, 8, 3):
        misses = {name: abs(excess - (times - 1) * norm**2) for name, (norm, _) in sizes.items()}
        if names := [
            name
            for name in sorted(misses, key=misses.__getitem__)
            if misses[name] <= 4 * resolution + 1e-4 * abs(excess)
        ]:
            return " or ".join(names[:3]), times
    return "several tensors", None
