"""The `evals` section, and the names of the metrics that it gives."""

import re
from pathlib import Path
from typing import Self

from pydantic import model_validator

from megalm.config.values import Count, ListOf, Section, Size, Text

EVALS_PREFIX = "evals/"

_JSON_SUFFIX = re.compile(r"\.(jsonl?|ndjson)(\.\w+)?$", re.IGNORECASE)
_LOWER_IS_BETTER = re.compile(r"loss|perplexity|bits_per_byte|brier|(^|_)(bpb|ppl|nll|ter|wer|cer)($|_)")


class EvalsConfig(Section):
    """[Downstream evaluation](evaluation.md) on the live weights. None of these keys changes the losses."""

    tasks: ListOf[Text] = []
    """Tasks, groups or tags of lm-evaluation-harness, and paths of multiple-choice files in JSON lines."""
    every: Size = 1000
    """Score the tasks every this many steps, and after the last step."""
    num_fewshot: Count | None = None
    """The number of solved examples before each question. By default each task has its own, and a file has none."""
    limit: Size | None = None
    """Score only this many examples from the start of each task. By default all are scored."""
    batch: Size = 16
    """The most sequences that one data-parallel rank scores or generates at once."""
    include_path: Text | None = None
    """A folder of your own task YAMLs for lm-evaluation-harness. They can run code, so this key is never taken from a
    checkpoint or a run folder."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        seen: dict[str, str] = {}
        for task in self.tasks:
            if Path(task).suffix.lower() in (".yaml", ".yml"):
                raise ValueError(
                    f"evals.tasks has the file {task}. Give the name of its task there, and its folder as "
                    "evals.include_path"
                )
            if (name := _task_name(task)) in seen:
                raise ValueError(
                    f"evals.tasks has {seen[name]} and {task}, which would both be logged as {EVALS_PREFIX}{name}. "
                    "Remove or rename one"
                )
            seen[name] = task
        return self

    @property
    def files(self) -> dict[str, Path]:
        """The multiple-choice files among `tasks`, by the name under which each is logged."""
        return {_task_name(task): Path(task).expanduser() for task in self.tasks if _is_file(task)}

    @property
    def harness_tasks(self) -> list[str]:
        return [task for task in self.tasks if not _is_file(task)]


def _is_file(task: str) -> bool:
    return "/" in task or bool(_JSON_SUFFIX.search(task))


def _task_name(task: str) -> str:
    return _JSON_SUFFIX.sub("", Path(task).name) if _is_file(task) else task


def lower_is_better(metric: str) -> bool:
    """Tell by a metric's name, such as valid_bpb/SOURCE or evals/TASK/perplexity,FILTER."""
    parts = metric.split("/")
    name = parts[-1].partition(",")[0] if metric.startswith(EVALS_PREFIX) else parts[0]
    return bool(_LOWER_IS_BETTER.search(name))
