"""The values of the single-process reference run, and the comparison of each rank's shards with them."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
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
RESUMED_ALONE = ", resumed in one process"  # It follows the subjects of that comparison.
# A gradient that is 0 in theory, such as that of a key bias, is pure rounding noise. So an error is relative to at
# least this fraction of the norm that a typical tensor of the same size has.
_NOISE_FLOOR = 0.1
_NORM_TOLERANCE = 2e-5
_RESOLUTION = 2e-7  # The relative rounding error of a squared norm in fp32.


@dataclass(frozen=True)
class Difference:
    """The first tensor or number that differs from the single-process run. `subject` is its kind, such as gradients."""

    subject: str
    name: str
    detail: str

    def __str__(self) -> str:
        return f"The first difference is in the {self.subject}, at {self.name}: {self.detail}"


@dataclass(frozen=True)
class Verdict:
    """The result of a verification, true if nothing differs. `agreed` has each matching subject's largest error."""

    agreed: dict[str, float] = field(default_factory=dict)
    difference: Difference | None = None

    def __bool__(self) -> bool:
        return self.difference is None

    def __str__(self) -> str:
        return "The run matches a single-process run." if self else str(self.difference)

    def followed_by(self, later: "Verdict", suffix: str) -> "Verdict":
        """Add the verdict of a `later` comparison, with `suffix` after each of its subjects."""
        agreed = self.agreed | {subject + suffix: error for subject, error in later.agreed.items()}
        found = later.difference
        return Verdict(agreed, found and replace(found, subject=found.subject + suffix))

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Verdict":
        return cls(values["agreed"], values["difference"] and Difference(**values["difference"]))


class Differs(RunFailed):
    """Raised on all ranks at once, at the first difference."""

    def __init__(self, difference: Difference) -> None:
        super().__init__(str(difference))
        self.difference = difference


class Record:
    """The reference values in `folder`. It saves what it is given while `writing`, and otherwise compares with them."""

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
        """Save or compare named scalars. Every rank's values are compared, in the order in which they were saved."""
        if self.writing:
            self._write(subject, values)
            return
        seen, worst = self._world.gather(values), 0.0
        for name, expected in self._read(subject).items():
            for value in (own[name] for own in seen if name in own):
                error = abs(value - expected) / (abs(expected) or 1)
                if not error <= TOLERANCE:
                    detail = f"{value:.7g} against {expected:.7g}. {hint}".strip()
                    raise Differs(Difference(subject, name, detail))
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
        """Save or compare tensors, times `scale`. Every replica is compared, in the order in which they were saved."""
        if self.writing:
            tensors = {shard.box.name: (shard.tensor * scale).cpu().contiguous() for shard in shards}
            if self._world.rank == 0:
                save_file(tensors, self._path(subject, "safetensors"))
            self._write(subject, {name: [_norm(values), values.numel()] for name, values in tensors.items()})
            return
        sizes = self._read(subject)  # Each tensor's norm and element count.
        total_count = sum(count for _, count in sizes.values())
        rms = math.sqrt(sum(norm**2 for norm, _ in sizes.values()) / max(1, total_count))
        errors: dict[str, float] = {}
        faults: dict[str, str] = {}
        with safe_open(self._path(subject, "safetensors"), "pt") as file:
            for shard in shards:
                if (name := shard.box.name) not in sizes:
                    continue
                expected, (norm, count) = file.get_tensor(name), sizes[name]
                if (shape := tuple(expected.shape)) != shard.box.shape:
                    fault = f"its shape is {shard.box.shape} against {shape}, and no mpu layer shards it."
                    faults[name] = fault
                    continue
                gap = _norm(shard.tensor.cpu() * scale - shard.box.of_whole(expected))
                error = gap / (max(norm, _NOISE_FLOOR * rms * count**0.5) or 1)
                errors[name] = max(error, errors.get(name, 0))
                if not error <= (0 if exact else TOLERANCE):  # NaN fails too.
                    fault = f"rank {self._world.rank}'s shard is off by {error:.2g} of its norm. {hint}"
                    faults[name] = fault.strip()
                self._world.tick()
        all_errors, all_faults = zip(*self._world.gather([errors, faults]), strict=True)
        for name in sizes:
            if details := [found[name] for found in all_faults if name in found]:
                raise Differs(Difference(subject, name, self._identical_shards(name, shards) or details[0]))
            if not any(name in found for found in all_errors):
                raise Differs(Difference(subject, name, "no rank has it."))
        self.agreed[subject] = max((error for found in all_errors for error in found.values()), default=0.0)

    def _identical_shards(self, name: str, shards: Sequence[Shard]) -> str | None:
        """Return a diagnosis if different shards of a tensor hold the same values, as when all ranks use one seed."""
        own = [[s.box.offset, _norm(s.tensor)] for s in shards if s.box.name == name and s.tensor.any()]
        parts = {tuple(offset): norm for found in self._world.gather(own) for offset, norm in found}
        alike = len(parts) > 1 and len(set(parts.values())) == 1
        return "all ranks have the same values in their different shards of it." if alike else None

    def gradient_norm(self, norm: float, gradients: str) -> None:
        """Save or compare the gradient norm. The subject `gradients` already agrees, so an error is in the sum."""
        subject = "gradient norm"
        if self.writing:
            self._write(subject, {"norm": norm})
            return
        expected = self._read(subject)["norm"]
        for actual in self._world.gather(norm):
            error = abs(actual - expected) / (expected or 1)
            if not error <= _NORM_TOLERANCE:
                excess = actual**2 - expected**2
                name, cause = _find_miscounted(self._read(gradients), excess, _RESOLUTION * expected**2)
                detail = f"{actual:.7g} against {expected:.7g}, though the gradients agree. {cause}"
                raise Differs(Difference(subject, name, detail))
            self.agreed[subject] = error


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def _find_miscounted(sizes: Mapping[str, Any], excess: float, resolution: float) -> tuple[str, str]:
    """Name the tensors that would explain an `excess` in the squared norm if miscounted, and describe how."""
    tolerance = 4 * resolution + 1e-4 * abs(excess)
    for times in (2, 0, 4, 8, 3):  # The likelier counts come first.
        misses = {name: abs(excess - (times - 1) * norm**2) for name, (norm, _) in sizes.items()}
        if names := [name for name in sorted(misses, key=misses.__getitem__) if misses[name] <= tolerance]:
            return " or ".join(names[:3]), f"The gap is what counting it {times} time(s) would make."
    return "several tensors", "Some are counted more or less than once."
