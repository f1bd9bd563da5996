"""When the ranks are checked, and what follows from a check."""

import logging
import socket
import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from megalm.training.callbacks.guard import Diverged
from megalm.training.loop import Callback, Loop
from megalm.training.rank_check.known_matmul import KnownMatmul, MatmulResult
from megalm.training.rank_check.rehearsal import Passes, Rehearsal
from megalm.training.rank_check.sketches import elect
from megalm.training.rank_check.verdict import SLOW, Finding, Suspects, slow_ranks, wrong_ranks
from megalm.training.step import StepResult

_log = logging.getLogger(__name__)

_PASSES = 4  # In a check whose first pass has shown something.
_SPIKE_WINDOW = 20
_LOSS_SPIKE, _NORM_SPIKE = 1.25, 4  # As multiples of the recent median.
_TIMER_NOISE = 1e-3  # In seconds.


class BadRanks(Diverged):
    """Nothing that was computed after `clean_step` can be trusted."""

    def __init__(self, step: int, clean_step: int, suspects: Suspects, result: StepResult | None) -> None:
        super().__init__(step, f"{suspects} keeps computing wrongly: {suspects.symptom}", result=result)
        self.clean_step, self.ranks = clean_step, suspects.ranks
        self.stop_is_wanted = False

    def __str__(self) -> str:
        return f"At step {self.step}, {self.cause}."


@dataclass
class RankHistory:
    """What a job's checks have found so far. It outlasts rollbacks and phases, but the next job may have other GPUs.

    `is_distrusted` asks for a thorough check after the next step.
    """

    were_wrong: set[int] = field(default_factory=set)
    were_slow: set[int] = field(default_factory=set)
    is_distrusted: bool = False


class RankCheck(Callback):
    """Checks the ranks at an interval and after a spike. It must follow the callbacks that read gradients.

    The step of the last clean check goes into checkpoints, so that pruning keeps one that is no later.
    """

    def __init__(self, every: int, rehearsal: Rehearsal, dtype: torch.dtype, history: RankHistory) -> None:
        self._every, self._rehearsal, self._dtype, self._history = every, rehearsal, dtype, history
        self._clean_step: int | None = None
        self._next_spike_check = 0
        self._losses: deque[float] = deque(maxlen=_SPIKE_WINDOW)
        self._norms: deque[float] = deque(maxlen=_SPIKE_WINDOW)

    def start(self, loop: Loop) -> None:
        self._device = loop.world.device
        if self._clean_step is None:
            self._clean_step = loop.progress.step
        self._due_at = (self._clean_step // self._every + 1) * self._every

    @cached_property
    def _matmul(self) -> KnownMatmul:
        return KnownMatmul(self._device, self._dtype)

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if result.skipped in ("no_targets", "skip_steps"):
            return
        step = loop.progress.step
        # A run's last steps are checked too, unless they are so few that the check would be a large part of them.
        is_due = step >= self._due_at or (step == loop.last_step and 2 * (self._due_at - step) <= self._every)
        if is_due or self._history.is_distrusted:
            self._due_at = (step // self._every + 1) * self._every
            self.check(loop, result)
        elif step >= self._next_spike_check and self._is_spike(result):
            self._next_spike_check = step + self._every
            self.check(loop, result, after_spike=True)
        if result.skipped is None:
            self._losses.append(result.loss)
            self._norms.append(result.grad_norm)

    def _is_spike(self, result: StepResult) -> bool:
        if result.skipped == "overflow":  # While fp16 can lower its loss scale, an overflow is routine.
            return result.at_lowest_scale
        return len(self._losses) == _SPIKE_WINDOW and (
            result.loss > _LOSS_SPIKE * statistics.median(self._losses)
            or result.grad_norm > _NORM_SPIKE * statistics.median(self._norms)
        )

    def check(self, loop: Loop, result: StepResult | None, *, after_spike: bool = False) -> None:
        """Raise BadRanks if a rank is wrong twice: in this check, or once now and once before. All ranks call it.

        A check `after_spike` does not count as clean, since a passing fault may have caused the spike.
        """
        step = loop.progress.step
        with loop.timers.phase("rank_check"):
            findings = self._examine(loop, thorough=self._history.is_distrusted)
        self._history.is_distrusted = False
        for slow in slow_ranks(findings) if findings else ():
            if not self._history.were_slow.issuperset(slow.ranks):
                _log.warning("At step %d, %s is slow: %s. All ranks wait for it.", step, slow, slow.symptom)
                self._history.were_slow.update(slow.ranks)
        wrong = wrong_ranks(findings, _PASSES)
        if wrong is None and all(finding.is_repeatable for finding in findings):
            self._clean_step = self._clean_step if after_spike else step
        elif wrong is None:
            _log.warning(
                "At step %d, the replicas repeated a micro-batch, and no result came out in even half of the tries. "
                "Either the step magnifies rounding errors, or a layer is random, or faulty hardware affects most "
                "replicas.",
                step,
            )
        elif wrong.times > 1 or not self._history.were_wrong.isdisjoint(wrong.ranks):
            self._history.were_wrong.update(wrong.ranks)
            self._history.is_distrusted = True
            bad = BadRanks(step, self._clean_step or 0, wrong, result)
            bad.stop_is_wanted = loop.stop_is_wanted()
            raise bad
        else:
            self._history.were_wrong.update(wrong.ranks)
            _log.warning(
                "At step %d, %s computed wrongly: %s. If it does so again, the job will roll back.",
                step,
                wrong,
                wrong.symptom,
            )

    def _examine(self, loop: Loop, *, thorough: bool) -> list[Finding]:
        """Return the findings of all ranks, or none if a first pass shows nothing new."""
        rehearsal, world = self._rehearsal, loop.world
        batch = rehearsal.shared_batch(loop) if rehearsal.replicas > 1 else None
        passes = None if batch is None else rehearsal.run(loop, batch)
        matmuls = [self._matmul.run()]
        usual_seconds = world.sum({"all": matmuls[0].seconds})["all"] / world.size
        looks_slow = matmuls[0].seconds > (1 + SLOW) / 2 * usual_seconds or self._slowness(passes) > SLOW
        looks_wrong = not matmuls[0].is_right or self._differs_from_first_replica(passes)
        if not world.any(
            thorough or looks_wrong or (looks_slow and world.rank not in self._history.were_slow)
        ):
            return []
        for _ in range(_PASSES - 1):
            if passes is not None and batch is not None:
                passes = passes.extended(rehearsal.run(loop, batch))
            matmuls.append(self._matmul.run())
            world.tick()
        return [Finding(*fields) for fields in world.gather(self._finding(world.rank, passes, matmuls))]

    def _differs_from_first_replica(self, passes: Passes | None) -> bool:
        if passes is None:
            return False
        own, first = passes.sketches[self._rehearsal.replica], passes.sketches[0, 0]
        return bool(self._rehearsal.limits(passes).exceeded(own, first).any())

    def _slowness(self, passes: Passes | None) -> float:
        """This rank's fastest pass over the others' usual one, so that a passing delay does not count."""
        if passes is None:
            return 1.0
        others = passes.seconds.tolist()
        own = min(others.pop(self._rehearsal.replica))
        return own / (statistics.median(seconds for other in others for seconds in other) + _TIMER_NOISE)

    def _finding(self, rank: int, passes: Passes | None, matmuls: list[MatmulResult]) -> Finding:
        rehearsal, wrong_passes, first, elected = self._rehearsal, 0, None, []
        if passes is not None and (elected := elect(passes.sketches, limits := rehearsal.limits(passes))):
            own, traces = passes.sketches[rehearsal.replica], rehearsal.limits(passes, tracing=True)
            wrong_passes = max(int(limits.exceeded(own, result).any(1).sum()) for result in elected)
            first = rehearsal.first_of(torch.cat([traces.exceeded(own, result) for result in elected]).any(0))
        return Finding(
            rank,
            socket.gethostname(),
            rehearsal.replica,
            passes is None or bool(elected),
            wrong_passes,
            first and (first.order, first.description),
            self._slowness(passes),
            sum(not matmul.is_right for matmul in matmuls),
            min(matmul.seconds for matmul in matmuls),
        )

    def state_dict(self) -> dict[str, Any]:
        if self._clean_step is None:
            return {}
        return {"clean_step": self._clean_step, "losses": list(self._losses), "norms": list(self._norms)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._clean_step = state["clean_step"]
        self._losses.extend(state.get("losses", ()))
        self._norms.extend(state.get("norms", ()))
