"""Scoring a config's tasks: rank 0 loads them, the data-parallel ranks answer their requests, and rank 0 scores."""

import difflib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import mpu
from data_utils.errors import DataError
from data_utils.tokenization import Tokenizer
from megalm.config import EVALS_PREFIX, Config, lower_is_better
from megalm.contracts import RunModel
from megalm.convert import Usage
from megalm.evals.choice_file import ChoiceFile
from megalm.evals.harness_tasks import HarnessTasks, check_harness
from megalm.evals.live_module import LiveModule
from megalm.evals.suite import Request, Suite
from megalm.inference import LanguageModel
from megalm.runtime import generators
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.world import World

_log = logging.getLogger(__name__)


class _Batch(NamedTuple):
    """Requests of one task and kind, with the index of each among all requests."""

    task: str
    kind: str
    indices: list[int]
    args: list[Any]


class _ReachedTheModel(Exception):
    """A batch has passed the checks that come before its first forward pass."""


class _NoModule:
    def __init__(self, config: Config) -> None:
        self.config = config.model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise _ReachedTheModel


class _Model(LanguageModel):
    """Logs its progress through a whole evaluation, and not through each call."""

    def _log_progress(self, done: int, total: int) -> None:
        pass

    def log_batches_done(self, done: int, total: int) -> None:
        super()._log_progress(done, total)


def check_evals(config: Config) -> None:
    """Raise the errors of the `evals` section that need neither the harness's tasks nor a model."""
    evals = config.evals
    if evals.tasks and config.model.has_encoder:
        raise UserError(f"evals.tasks needs a decoder, and model.arch is {config.model.arch}. Remove it.")
    files = [ChoiceFile(name, path, evals) for name, path in evals.files.items()]
    if evals.harness_tasks:
        check_harness(evals)
    elif files:
        _check_best_by(config, files)


def _check_best_by(config: Config, suites: Sequence[Suite]) -> None:
    if not (metric := config.checkpoint.best_by or "").startswith(EVALS_PREFIX):
        return
    directions = {name: lower for suite in suites for name, lower in suite.lower_is_better.items()}
    if metric not in directions:
        nearest = ", ".join(difflib.get_close_matches(metric, directions, n=6, cutoff=0))
        raise UserError(
            f"checkpoint.best_by follows {metric}, but evals.tasks gives metrics such as {nearest}."
        )
    if directions[metric] not in (None, lower_is_better(metric)):
        raise UserError(
            f"checkpoint.best_by follows {metric}, whose task says that {'lower' if directions[metric] else 'higher'} "
            "is better. megalm tells that by a metric's name, and would rank it the other way. Choose another metric."
        )


class Evaluator:
    """The tasks of `config.evals`, loaded and checked. Every rank must build it, and call `scores`."""

    def __init__(self, config: Config, tokenizer: Tokenizer, usage: Usage, world: World) -> None:
        self._config, self._tokenizer, self._usage, self._world = config, tokenizer, usage, world
        self._suites: list[Suite] = []
        with world.taking_its_time():
            batches = world.first(self._load)
            share = batches[mpu.get_data_parallel_rank() :: mpu.get_data_parallel_world_size()]
            self._batches = [_Batch(*batch) for batch in share]
            world.each(self._check_requests)

    def _load(self) -> list[_Batch]:
        evals = self._config.evals
        _log.info("Loading %s for evaluation.", ", ".join(evals.tasks))
        self._suites = [ChoiceFile(name, path, evals) for name, path in evals.files.items()]
        if evals.harness_tasks:
            self._suites.append(harness := HarnessTasks(evals))
            for name in sorted(evals.files.keys() & {request.task for request in harness.requests}):
                raise UserError(
                    f"{evals.files[name]} has the name of another task of evals.tasks. Rename it."
                )
        _check_best_by(self._config, self._suites)
        return list(
            _in_batches([request for suite in self._suites for request in suite.requests], evals.batch)
        )

    def _check_requests(self) -> None:
        """Find what the model would refuse, such as a continuation that is longer than its context."""
        model = self._language_model(_NoModule(self._config))
        with generators.preserved():
            for batch in self._batches:
                with suppress(_ReachedTheModel):
                    _answer(model, batch)

    def _language_model(self, module: Any) -> _Model:
        options: Any = {"config": self._config.model, "device": self._world.device}
        return _Model(module, self._tokenizer, self._usage, **options)

    def scores(self, run: RunModel) -> dict[str, float]:
        """Return the metrics, which are the same on all ranks. If a model cannot be scored, it only warns."""
        world = self._world
        try:
            with generators.preserved():
                answers = world.each(lambda: run({}, lambda model, _: self._answer_share(model)))
            reports = mpu.get_model_parallel_rank() == 0 == mpu.get_pipeline_parallel_rank()
            with world.taking_its_time():
                shares = world.gather_on_first(answers if reports else [])
                return world.first(lambda: self._score(dict(pair for share in shares for pair in share)))
        except (UserError, DataError, RunFailed) as error:
            _log.warning("evals.tasks has no scores at this step. %s", error)
            return {}

    def _answer_share(self, lent: Callable[..., Any]) -> list[tuple[int, Any]]:
        module, answers = LiveModule(lent, self._config.model, self._world), []
        model = self._language_model(module)
        try:
            for done, batch in enumerate(self._batches, start=1):
                answers += list(zip(batch.indices, _answer(model, batch), strict=True))
                model.log_batches_done(done, len(self._batches))
        except (UserError, RunFailed):
            module.keep_in_step()  # The other ranks must finish before they can hear of the error.
            raise
        module.keep_in_step()
        return answers

    def _score(self, by_index: dict[int, Any]) -> dict[str, float]:
        totals = (answer[0] if isinstance(answer, list | tuple) else answer for answer in by_index.values())
        if any(isinstance(total, float) and math.isnan(total) for total in totals):
            raise RunFailed("The model's logits are not finite.")
        answers, scores = (by_index[index] for index in range(len(by_index))), {}
        for suite in self._suites:
            own = list(islice(answers, len(suite.requests)))
            try:
                scores.update(suite.scores(own))
            except RunFailed as error:
                _log.warning("%s", error)
        return {name: value for name, value in scores.items() if math.isfinite(value)}


def _in_batches(requests: Sequence[Request], size: int) -> Iterator[_Batch]:
    """Group requests of similar length. The batches do not depend on the layout, so neither do sampled texts."""
    groups = defaultdict(list)
    for index, (task, kind, args) in enumerate(requests):
        groups[task, kind, repr(args[1]) if kind == "generate_until" else ""].append(index)
    for (task, kind, _), indices in groups.items():
        indices.sort(key=lambda index: -sum(len(arg) for arg in requests[index].args))
        for start in range(0, len(indices), size):
            own = indices[start : start + size]
            yield _Batch(task, kind, own, [requests[index].args for index in own])


def _answer(model: LanguageModel, batch: _Batch) -> list[Any]:
    try:
        if batch.kind == "loglikelihood":  # The only kind that files have, and they need no harness.
            return model.score(batch.args)
        from megalm.harness import MegalmLM

        generators.seed_host(
            batch.indices[0]
        )  # The adapter draws its seed for sampling from Python's generator.
        answer = getattr(MegalmLM(model, batch_size=len(batch.args)), batch.kind)
        return answer([SimpleNamespace(args=args) for args in batch.args])
    except (UserError, DataError) as error:
        raise UserError(f"In the task {batch.task} of evals.tasks: {error}") from None
