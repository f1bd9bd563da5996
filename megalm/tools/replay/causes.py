"""How a replay's conditions differ from the run's, and what else than the hardware could make it depart."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_utils.preparation import find_inputs
from data_utils.readers import file_format
from megalm.config import Config
from megalm.corpora.inputs import source_options
from megalm.tools.replay.history import History
from megalm.tools.replay.records import Job, Row, job_of


@dataclass(frozen=True)
class Conditions:
    """`own_jobs` are the records of the replay's jobs, and `configs` are their resolved configs."""

    history: History
    own_jobs: Sequence[Job]
    configs: Sequence[Config]
    rounding_is_overridden: bool

    @property
    def recorded_precisions(self) -> list[str]:
        return sorted({job.precision for job in self.history.jobs})

    @property
    def precisions(self) -> list[str]:
        return sorted({job.precision for job in self.own_jobs})

    @property
    def routes_tokens(self) -> bool:
        model = self.configs[-1].model
        return bool(model.experts or model.adaptor_experts or model.is_wrapped)

    @property
    def same_setting(self) -> bool:
        """Whether each step has the run's layout, micro-batch, kind of device, kernels and software."""
        jobs = self.history.jobs
        firsts = [max(job.step, self.history.start) + 1 for job in (*jobs, *self.own_jobs)]
        same = all(job_of(jobs, step).setting == job_of(self.own_jobs, step).setting for step in firsts)
        return same and not self.rounding_is_overridden

    @property
    def is_deterministic(self) -> bool:
        return all(job.setting.get("deterministic") for job in (*self.history.jobs, *self.own_jobs))

    @property
    def repeats_exactly(self) -> bool:
        return self.same_setting and self.is_deterministic


def other_causes(conditions: Conditions, replayed: Mapping[int, Row], step: int) -> list[str]:
    """The known reasons, other than the hardware, for which the replay may depart from the record at `step`."""
    pairs = [
        (row, replayed[row.step])
        for row in conditions.history.rows
        if row.step <= step and row.step in replayed
    ]
    return [*_changes(conditions, pairs), *_other_rounding(conditions, pairs)]


def _changes(conditions: Conditions, pairs: Sequence[tuple[Row, Row]]) -> Iterator[str]:
    """What may have changed since the run: its software, its config, its data and the weights that it loads."""
    history, config = conditions.history, conditions.configs[-1]
    jobs, software = history.jobs, conditions.own_jobs[-1].setting["software"]
    if not all(job.job for job in jobs):
        yield (
            "The run has no job-history.jsonl for these steps, so its config, its data or its version of megalm may "
            "have been another."
        )
    elif others := {job.setting.get("software") for job in jobs} - {software}:
        yield f"The run had {others.pop()}, and this is {software}."
    for then, now in pairs:
        if then.lr is not None and not math.isclose(then.lr, now.lr or 0, rel_tol=1e-6):
            yield f"The learning rate of step {then.step:,} was {then.lr:g}, and is {now.lr:g}."
            break
    if callbacks := [name for job in jobs for name in job.config.get("run", {}).get("callbacks") or ()]:
        yield f"The run had the callback {callbacks[0]}, which may have changed it. A replay runs no callbacks."
    resumes = history.checkpoint or len(jobs) > 1
    if resumes and any(
        "optimizer" in job.config.get("checkpoint", {}).get("skip_saving", ()) for job in jobs
    ):
        yield "The run's checkpoints lack the optimizer's state (checkpoint.skip_saving), so the updates differ."
    if config.model.has_registered_parts or config.loss.terms or config.optim.is_registered:
        yield "The run has parts of your own, whose code may have changed or may depend on the layout."
    for path in (path for own in conditions.configs for path in _token_files(own)):
        if path.stat().st_mtime > jobs[0].time:
            yield f"{path} was written after the job began. If it is a mere copy, copy it with its times."
            break
    first_weights = None if history.checkpoint else config.run.resume_from or config.model.init_from
    if (loaded := config.loss.parent or first_weights) and len(pairs) == 1:
        yield f"No step comes back, so {loaded} may no longer hold the weights that the run loaded."


def _token_files(config: Config) -> Iterator[Path]:
    """The local files of token ids. Opening one checks only a sample of it, whereas text is hashed in full."""
    for source in config.data.train:
        for item in find_inputs(source.path):
            if item.prepared or file_format(item.path, source_options(source, config.data)) in (
                "npy",
                "tokens",
            ):
                yield from (path for path in item.files() if isinstance(path, Path))


def _other_rounding(conditions: Conditions, pairs: Sequence[tuple[Row, Row]]) -> Iterator[str]:
    """The cases in which another layout, device or precision does more than change the last digits."""
    if conditions.repeats_exactly:
        return
    config, (_, last) = conditions.configs[-1], pairs[-1]
    if conditions.precisions != conditions.recorded_precisions:
        then, now = (" and ".join(names) for names in (conditions.recorded_precisions, conditions.precisions))
        yield f"The run was in {then}, and the replay is in {now}."
    if not math.isfinite(last.loss):
        yield "It is the replay whose loss is not finite."
    has_dropout = any(own.model.attention_dropout_p for own in conditions.configs)
    if has_dropout and not (conditions.same_setting or conditions.is_deterministic):
        yield (
            "Without train.exact, a GPU's attention dropout depends on the layout and the kernels. Only the run's "
            "own layout and devices repeat it, with train.compile=true if the run was compiled."
        )
    other_overflows = any((then.skipped == "overflow") != (now.skipped == "overflow") for then, now in pairs)
    some_are_unlogged = len(pairs) < last.step - conditions.history.start
    if "fp16" in conditions.recorded_precisions and (other_overflows or some_are_unlogged):
        yield "In fp16, rounding decides which steps overflow and are skipped, and they may have been others."
    if config.optim.name == "adamw_8bit":
        yield "8-bit AdamW magnifies the rounding of another layout or device."
    if config.model.is_wrapped:
        yield "transformers' modules may draw from torch's generators, which depend on the layout."
