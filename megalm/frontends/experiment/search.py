"""Hyperparameter search on Optuna. Workers share a stored study, and take up the trials of killed ones."""

import logging
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, Literal

import torch

import mpu
from megalm.checkpoint import Lock
from megalm.config import Count, Positive, Section, Size, nested
from megalm.frontends.experiment.callbacks import Callback, Evaluation
from megalm.frontends.experiment.config import variables
from megalm.frontends.experiment.data import digest
from megalm.frontends.experiment.folder import Folder
from megalm.frontends.experiment.registry import ConfigError, Registrable, under, validated
from megalm.frontends.experiment.secrets import restore_secrets
from megalm.frontends.experiment.settings import METRICS
from megalm.frontends.experiment.setup import Setup
from megalm.frontends.experiment.training import TrainingJob
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.extras import import_extra
from megalm.runtime.files import write_json
from megalm.runtime.memory import is_out_of_memory
from megalm.training import Diverged, Loop

_log = logging.getLogger(__name__)

_MODEL_PREFIX = "MHSP"
_JOURNAL_SECONDS = 600


class HPSearchSpace(Registrable):
    """`get_search_space` gives {"model": ..., "trainer": ...}. Each leaf is a list of choices, an object with
    `low`, `high` and perhaps `log` or `step`, or a distribution of Optuna's.
    """

    default_implementation = "ranges"

    def __init__(
        self,
        metric: str = "seq_acc",
        direction: Literal["maximize", "minimize"] | None = None,
        n_trials: Size = 20,
        prune_after_trials: Count | None = 3,
    ) -> None:
        self.metric = metric.removeprefix("eval_")
        if self.metric not in METRICS:
            raise ConfigError(("metric",), f"must be one of {', '.join(METRICS)}")
        self.direction = direction or ("minimize" if self.metric == "loss" else "maximize")
        self.n_trials, self.prune_after_trials = n_trials, prune_after_trials

    def get_search_space(self) -> Mapping[str, Any]:
        """Return the ranges to search, nested as in the config under "model" and "trainer"."""
        raise NotImplementedError


@HPSearchSpace.register("ranges")
class Ranges(HPSearchSpace):
    def __init__(
        self, model: dict[str, Any] | None = None, trainer: dict[str, Any] | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self._space = {"model": model or {}, "trainer": trainer or {}}

    def get_search_space(self) -> Mapping[str, Any]:
        return self._space


@HPSearchSpace.register("hf_default")
class TransformersDefault(HPSearchSpace):
    def get_search_space(self) -> Mapping[str, Any]:
        trainer = {
            "learning_rate": {"low": 1e-6, "high": 1e-4, "log": True},
            "num_train_epochs": {"low": 1, "high": 5},
            "seed": {"low": 1, "high": 40},
            "per_device_train_batch_size": [4, 8, 16, 32, 64],
        }
        return {"trainer": trainer}


class _Range(Section):
    """Of whole numbers if both ends are whole, unless `float` is set. Jsonnet writes 1.0 as 1."""

    low: int | float
    high: int | float
    log: bool = False
    step: Positive | None = None
    float: bool = False


def trial_resources() -> dict[str, int]:
    found = {}
    for kind, least in (("cpu", 1), ("gpu", 0)):
        text = os.environ.get(name := f"APP_HPT_RES_PER_TRIAL_{kind.upper()}", "1").strip()
        if not text.isdecimal() or int(text) < least:
            raise UserError(f"{name} is {text!r}, but it must be a whole number of {least} or more.")
        found[kind] = int(text)
    return found


def _distributions(optuna: Any, ranges: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    kinds, name = optuna.distributions, "/".join(path)
    if isinstance(ranges, kinds.BaseDistribution):
        yield name, ranges
    elif isinstance(ranges, Mapping) and not {"low", "high"} & ranges.keys():
        for key, inner in ranges.items():
            with under(key):
                yield from _distributions(optuna, inner, (*path, key))
    elif isinstance(ranges, Mapping):
        own = validated(_Range, ranges)
        whole = not own.float and not any(number % 1 for number in (own.low, own.high, own.step or 1))
        try:
            if whole:
                yield name, kinds.IntDistribution(int(own.low), int(own.high), own.log, int(own.step or 1))
            else:
                yield name, kinds.FloatDistribution(own.low, own.high, own.log, own.step)
        except ValueError as error:
            raise ConfigError((), f"is no range: {error}") from None
    elif (
        isinstance(ranges, list | tuple)
        and ranges
        and not any(isinstance(own, list | Mapping) for own in ranges)
    ):
        yield name, kinds.CategoricalDistribution(ranges)
    else:
        raise ConfigError((), "must be a list of plain choices, or an object with low and high")


class _JournalLock(Lock):
    """Optuna's own is a plain file, which a killed worker would leave behind."""

    def acquire(self, timeout: float = _JOURNAL_SECONDS, *, announce_lease: bool = False) -> None:
        super().acquire(timeout)


class _Prune(Callback):
    def __init__(self, search: "Study") -> None:
        self._search = search

    def on_evaluate(self, evaluation: Evaluation, loop: Loop) -> None:
        value = evaluation.metrics[f"eval_{self._search.space.metric}"]
        steps_remain = loop.progress.step < loop.last_step
        if loop.world.first(lambda: self._search.report(evaluation.number, value, steps_remain)):
            loop.end_early()


class Study:
    """Rank 0 talks to the study, and all ranks train each trial. A running trial's worker holds its lock."""

    def __init__(self, setup: Setup, eval_split: str) -> None:
        self._setup, self._eval_split = setup, eval_split
        self._optuna = import_extra("optuna", "hp_tune")
        self._folder = Folder(setup.folder.path / "hp_search")
        self._resources = trial_resources()
        if setup.settings.hp_search_space is None:
            raise ConfigError(("hp_search_space",), "is missing")
        if setup.trainer.evaluates == "no":
            raise ConfigError(("trainer", "eval_strategy"), "is no, and a search compares evaluations")
        with under("hp_search_space"):
            self.space = HPSearchSpace.from_params(setup.settings.hp_search_space)
            # The study stores its choices, so they hold placeholders for secrets until a trial is set up.
            ranges, self._ranges = setup.secrets.redact(self.space.get_search_space()), dict[str, Any]()
            for section, prefix in (("model", (_MODEL_PREFIX,)), ("trainer", ())):
                with under(section):
                    self._ranges.update(_distributions(self._optuna, ranges.get(section, {}), prefix))
            if not self._ranges:
                raise ConfigError((), "has no range")
        first = {
            name: own.choices[0] if hasattr(own, "choices") else own.low for name, own in self._ranges.items()
        }
        self._prepared(first, "first-trial")  # A misspelt key or a missing file must not use up the trials.
        self._trial: Any = None
        self._held: Lock | None = None

    def _prepared(self, params: Mapping[str, Any], name: str) -> Setup:
        """It raises UserError where these values make no model."""
        with (layers := self._layers(params)).explained():
            setup = Setup(layers, self._setup.world, path=self._folder.path / name)
            with setup.groups():
                setup.build_model(None)
        return setup

    def _layers(self, params: Mapping[str, Any]) -> Any:
        trainer = nested(restore_secrets(params, variables(), "hp_search_space"), "/")
        model = trainer.pop(_MODEL_PREFIX, None)
        own = {
            "metric_for_best_model": self.space.metric,
            "greater_is_better": self.space.direction == "maximize",
            "save_total_limit": 1,
        }
        for sampled, overruling in (
            ("num_train_epochs", "max_steps"),
            ("per_device_train_batch_size", "target_batch_size"),
            ("gradient_accumulation_steps", "target_batch_size"),
            ("warmup_ratio", "warmup_steps"),
        ):
            own |= {overruling: None} if sampled in trainer else {}
        origin = f"{self._setup.layers.origin(('hp_search_space',))}, in a trial of hp_search_space"
        return self._setup.layers.patched(
            origin, {"trainer": own | trainer} | ({"model": model} if model else {})
        )

    def _open_study(self) -> None:
        optuna, after = self._optuna, self.space.prune_after_trials
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        journal, values = self._folder.path / "study.journal", self._setup.layers.values
        trained = {key: values.get(key) for key in ("model", "tokenizer", "dataset", "trainer")}
        search = [self._ranges, self.space.metric, self.space.direction, self._eval_split]
        identity = digest([self._setup.secrets.for_manifest(trained), *search])
        identity_in_clear = digest([trained, *search])  # As megalm 0.1.0 stored it.
        validation = digest(self._setup.texts.examples(self._eval_split))
        with self._folder.turn():
            backend = optuna.storages.journal.JournalFileBackend(
                str(journal), _JournalLock(self._folder.path / ".journal", str(journal))
            )
            self._storage = optuna.storages.JournalStorage(backend)
            pruner = optuna.pruners.NopPruner() if after is None else optuna.pruners.MedianPruner(after)
            self._study = optuna.create_study(
                storage=self._storage,
                study_name="search",
                direction=self.space.direction,
                pruner=pruner,
                load_if_exists=True,
            )
            if self._study.user_attrs.get("config", identity) not in (identity, identity_in_clear):
                raise UserError(
                    f"{journal} is the study of another config or search space. Restore that, or name a new "
                    "experiment by APP_EXPERIMENT_NAME."
                )
            if self._study.user_attrs.get("validation", validation) != validation:
                raise UserError(
                    f"The trials of {journal} were scored on other data than the split {self._eval_split} has now, so "
                    "new ones cannot be compared with them. Restore it, or name a new experiment by "
                    "APP_EXPERIMENT_NAME."
                )
            self._study.set_user_attr("config", identity)
            self._study.set_user_attr("validation", validation)

    def _lock(self, number: int) -> Lock:
        return Lock(self._folder.path / f".trial-{number}", f"trial {number}")

    def _take_trial(self) -> list[Any] | None:
        """The number and parameters of one that a killed worker left, or else of a new one."""
        optuna, study = self._optuna, self._study
        with self._folder.turn():
            trials = study.get_trials(deepcopy=False)
            left = [
                own.number
                for own in trials
                if not own.state.is_finished() and not self._lock(own.number).is_held()
            ]
            if not left and len(trials) >= self.space.n_trials:
                return None
            number = left[0] if left else len(trials)
            # A seed of its own, or a worker that joins would draw the first trials again.
            study.sampler = optuna.samplers.TPESampler(
                seed=mpu.make_key(self._setup.seed, "trial", number) % 2**32
            )
            if left:
                study_id = self._storage.get_study_id_from_name("search")
                self._trial = optuna.Trial(
                    study, self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
                )
            else:
                self._trial = study.ask()
            self._held = self._lock(number)
            self._held.acquire(_JOURNAL_SECONDS)
            self._trial.set_user_attr("resources", self._resources)
            return [number, {name: self._suggest(name, own) for name, own in self._ranges.items()}]

    def _suggest(self, name: str, own: Any) -> Any:
        if hasattr(own, "choices"):
            return self._trial.suggest_categorical(name, own.choices)
        is_int = isinstance(own, self._optuna.distributions.IntDistribution)
        suggest = self._trial.suggest_int if is_int else self._trial.suggest_float
        return suggest(name, own.low, own.high, step=own.step, log=own.log)

    def report(self, number: int, value: float, may_prune: bool) -> bool:
        """Whether to prune the present trial."""
        if number not in self._study.get_trials(deepcopy=False)[self._trial.number].intermediate_values:
            self._trial.report(value, number)
        if pruned := may_prune and bool(self._trial.should_prune()):
            self._trial.set_user_attr("pruned", True)
        return pruned

    def run(self) -> dict[str, Any]:
        world, threads = self._setup.world, torch.get_num_threads()
        world.first(self._open_study)
        torch.set_num_threads(max(1, self._resources["cpu"] // world.size))
        try:
            while (taken := world.first(self._take_trial)) is not None:
                self._run_trial(*taken)
        finally:
            torch.set_num_threads(threads)
            if self._held is not None:
                self._held.release()
        return world.first(self._summarize)

    def _run_trial(self, number: int, params: Mapping[str, Any]) -> None:
        world, value, setup = self._setup.world, None, None
        _log.info("Trial %d: %s", number, params)
        try:
            setup = self._prepared(params, f"trial-{number}")
            world.first(setup.write_facts)
            with setup.layers.explained(), closing(setup):
                value = TrainingJob(setup, "train", self._eval_split, [_Prune(self)]).run()["best_metric"]
        except Exception as error:
            # Only what these values are to blame for. Anything else leaves the trial to the next worker.
            invalid = setup is None and isinstance(error, UserError)
            if not (invalid or isinstance(error, Diverged) or (world.size == 1 and is_out_of_memory(error))):
                raise
            _log.warning("Trial %d failed. %s", number, error)
        world.first(lambda: self._conclude(Folder(self._folder.path / f"trial-{number}"), value))

    def _conclude(self, folder: Folder, value: float | None) -> None:
        states = self._optuna.trial.TrialState
        if value is None or not math.isfinite(value):
            self._study.tell(self._trial, state=states.FAIL)
        elif self._trial.user_attrs.get("pruned"):
            self._study.tell(self._trial, state=states.PRUNED)
        else:
            self._study.tell(self._trial, value)
        if (best := folder.best()) is not None:
            folder.link_final(best)
            for name in set(folder.names()) - {best}:
                shutil.rmtree(folder.checkpoints.path / name)
        assert self._held is not None
        self._held.release()

    def _summarize(self) -> dict[str, Any]:
        with self._folder.turn():
            trials = self._study.get_trials(deepcopy=False)
            rows = [
                {
                    "trial": own.number,
                    "state": own.state.name.lower(),
                    "value": own.value,
                    "params": own.params,
                }
                for own in trials
            ]
            write_json(self._folder.path / "trials.json", rows)
            running = sum(row["state"] == "running" for row in rows)
            if not any(row["state"] == "complete" for row in rows):
                if running:
                    return {"running_trials": running}
                raise RunFailed(
                    f"No trial of {self._folder.path} reached its end. The log above has the causes."
                )
            best = self._study.best_trial
            found = {
                "best_trial": best.number,
                f"eval_{self.space.metric}": best.value,
                "params": best.params,
            }
            write_json(self._folder.path / "best.json", found)
            values = self._setup.secrets.redact(self._layers(best.params).values)
            write_json(
                self._folder.path / "best_config.json",
                {k: v for k, v in values.items() if k not in ("hp_search_space", "sweep_run")},
            )
            return found | {"running_trials": running}
