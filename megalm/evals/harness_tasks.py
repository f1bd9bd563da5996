"""Tasks of lm-evaluation-harness. The harness builds their requests once, and scores each round of answers."""

import difflib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache, partial
from importlib.metadata import version
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from megalm.config import EVALS_PREFIX, EvalsConfig
from megalm.evals.suite import FEWSHOT_SEED, Request
from megalm.runtime import generators
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.extras import check_extra, import_extra, install_hint

# An older datasets runs a data set's own loading script if a task allows it.
_OLDEST_VERSIONS = {"lm_eval": "0.4.13", "datasets": "4"}
_HARNESS_SEED, _HARNESS_OTHER_SEED = (
    0,
    1234,
)  # Its defaults for Python's generator, and for NumPy's and torch's.
_PLACEHOLDERS = {"loglikelihood": (-1.0, False), "loglikelihood_rolling": -1.0, "generate_until": "answer"}


def check_harness(config: EvalsConfig) -> None:
    """Raise the errors that need no import of the harness, which takes seconds."""
    check_extra(
        "lm_eval", f"The task {config.harness_tasks[0]} of evals.tasks is no path of a JSON file, so it"
    )
    from packaging.version import Version

    for package, oldest in _OLDEST_VERSIONS.items():
        if Version(found := version(package)) < Version(oldest):
            raise UserError(
                f"evals.tasks needs {package} {oldest} or later, and this is {found}: {install_hint('lm_eval')}"
            )
    if config.include_path and not Path(config.include_path).expanduser().is_dir():
        raise UserError(
            f"evals.include_path is {config.include_path}, which is not a folder. Check the path."
        )


class HarnessTasks:
    """A `Suite` of all harness tasks of a config.

    It scores placeholder answers at once. That builds the requests, tries the tasks' own code, and names the metrics.
    """

    def __init__(self, config: EvalsConfig) -> None:
        self._limit = config.limit
        self._evaluate = import_extra("lm_eval.evaluator", "evals.tasks").evaluate
        self.requests: list[Request] = []
        with _harness_code(UserError, f"evals.tasks cannot load {', '.join(config.harness_tasks)}"):
            self._loaded = _task_manager(config).load(config.harness_tasks)
            for name, task in self._loaded["tasks"].items():
                _prepare(name, task, config.num_fewshot)
            results = self._run(self._record)
        for task in self._loaded["tasks"].values():
            task.build_all_requests = lambda **_: None  # Building them again would keep every rank waiting.
        self.lower_is_better: dict[str, bool | None] = {}
        for name, task, metric, _ in _metrics(results):
            higher = results["higher_is_better"].get(task, {}).get(metric)
            self.lower_is_better[name] = None if higher is None else not higher

    def scores(self, answers: Sequence[Any]) -> dict[str, float]:
        by_kind = defaultdict(list)
        for request, answer in zip(self.requests, answers, strict=True):
            by_kind[request.kind].append(tuple(answer) if isinstance(answer, list) else answer)
        for task in self._loaded["tasks"].values():
            for instance in task.instances:
                instance.resps, instance.filtered_resps = [], {}
        with _harness_code(RunFailed, "lm-evaluation-harness cannot score the answers"):
            results = self._run(lambda kind, _: by_kind[kind])
        return {name: value for name, _, _, value in _metrics(results)}

    def _record(self, kind: str, instances: Sequence[Any]) -> list[Any]:
        for instance in instances:
            texts = instance.args[:1] if kind == "generate_until" else instance.args
            for value in (value for value in texts if not isinstance(value, str)):
                raise UserError(
                    f"The task {instance.task_name} of evals.tasks asks the model about {value!a:.60}, which is not "
                    "text. Check its doc_to_text and doc_to_target."
                )
            self.requests.append(Request(instance.task_name, kind, instance.args))
        return [_PLACEHOLDERS[kind]] * len(instances)

    def _run(self, answer: Callable[[str, Sequence[Any]], list[Any]]) -> Any:
        """Run the harness on a model whose methods are `answer(kind, instances)`. It calls each at most once."""
        model = SimpleNamespace(
            rank=0, world_size=1, **{kind: partial(answer, kind) for kind in _PLACEHOLDERS}
        )
        return self._evaluate(model, self._loaded, limit=self._limit, bootstrap_iters=0, log_samples=False)


@contextmanager
def _harness_code(failure: type[Exception], what: str) -> Iterator[None]:
    """Seed the global generators as the harness's command does, and restore them. Any error becomes `failure`."""
    with generators.preserved(), redirect_stdout(sys.stderr):
        generators.seed_host(_HARNESS_SEED)
        np.random.seed(_HARNESS_OTHER_SEED)
        torch.default_generator.manual_seed(_HARNESS_OTHER_SEED)
        try:
            yield
        except UserError:
            raise
        except (
            Exception
        ) as error:  # A task is code of its own, and a data set may fail to download in many ways.
            cause = " ".join(str(error).split()).removesuffix(".")
            raise failure(f"{what}: {type(error).__name__}: {cause:.500}.") from error


def _task_manager(config: EvalsConfig) -> Any:
    """Index the harness's thousands of own tasks only if they are needed. A group may include them."""
    from lm_eval.tasks import TaskManager

    folder = config.include_path and str(Path(config.include_path).expanduser().resolve())
    own = TaskManager(include_path=folder, include_defaults=False)
    if set(config.harness_tasks) <= set(own.all_subtasks):
        return own
    manager = _with_default_tasks(folder)
    for name in config.harness_tasks:
        if name not in manager.all_tasks:
            near = difflib.get_close_matches(name, manager.all_tasks, n=1, cutoff=0.8)
            guess = f"Did you mean {near[0]}?" if near else "`lm_eval ls tasks` lists them."
            own_tasks = (
                "A task of your own needs evals.include_path, also when you resume a run by its folder."
            )
            if folder:
                own_tasks = (
                    f"The valid YAML files of {folder} define {', '.join(own.all_tasks[:12]) or 'none'}."
                )
            raise UserError(
                f"evals.tasks has {name}, which is neither a .jsonl file nor a task of lm-evaluation-harness. {guess} "
                + own_tasks
            )
    return manager


@cache
def _with_default_tasks(folder: str | None) -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=folder)


def _prepare(name: str, task: Any, num_fewshot: int | None) -> None:
    if getattr(task, "UNSAFE_CODE", False):
        raise UserError(
            f"The task {name} of evals.tasks runs code from its data set or from the model, which a training job "
            "never does. Remove it, and score a checkpoint with `python -m megalm.harness`."
        )
    own = task.get_config("num_fewshot")
    # As in the harness, a task that states 0 examples keeps that.
    task.set_config("num_fewshot", (own or 0) if num_fewshot is None or own == 0 else num_fewshot)
    task.set_fewshot_seed(FEWSHOT_SEED)


def _metrics(results: Any) -> Iterator[tuple[str, str, str, float]]:
    """Yield (name in the log, task, metric, value). The harness's keys are "METRIC,FILTER"."""
    for task, values in results["results"].items():
        for key, value in values.items():
            metric, comma, _ = key.partition(",")
            if comma and isinstance(value, Real) and not metric.endswith("_stderr"):
                yield f"{EVALS_PREFIX}{task}/{key.removesuffix(',none')}", task, metric, float(value)
