"""The verbs of an experiment."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial, wraps
from itertools import takewhile
from typing import Any, TypeVar, cast

import mpu
from megalm.checkpoint import Checkpoint
from megalm.frontends.experiment.analysis import run_analyzer
from megalm.frontends.experiment.analyzers import Analyzer
from megalm.frontends.experiment.config import Layers
from megalm.frontends.experiment.data import canonical_split
from megalm.frontends.experiment.loaded import LoadedTrainer, Predictions
from megalm.frontends.experiment.predictions import combine, predictions_file, write_predictions
from megalm.frontends.experiment.registry import Entry, Lazy
from megalm.frontends.experiment.search import HPSearchSpace, Study
from megalm.frontends.experiment.secrets import RedactingFormatter
from megalm.frontends.experiment.setup import Setup, with_sweep
from megalm.frontends.experiment.shell import Shell
from megalm.frontends.experiment.trained import Trained
from megalm.frontends.experiment.training import TrainingJob, lazy_callbacks
from megalm.runtime.errors import UserError
from megalm.runtime.hardware import default_device
from megalm.runtime.logs import log_to_stderr
from megalm.runtime.world import PATIENCE, World

_log = logging.getLogger(__name__)

_Method = TypeVar("_Method", bound=Callable[..., Any])
Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Results = dict[str, Any]


def _verb(method: _Method) -> _Method:
    """Give a verb its log file and tracker, and name the config files in its errors, unless another verb calls it."""

    @wraps(method)
    def run(self: "Experiment", /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if not self._in_verb:
                self._in_verb = True
                stack.callback(setattr, self, "_in_verb", False)
                stack.enter_context(self._setup.layers.explained())
                stack.enter_context(closing(self._setup))
                self._world.first(lambda: self._open_log(method.__name__, stack))
            return method(self, *args, **kwargs)

    return cast(_Method, run)


class Experiment:
    """`configs` are files, or their names joined by commas. Constructing it checks them, and writes nothing.

    It runs in this process, or on all ranks of `world`, which must make the same calls. Each verb skips the work
    that is finished, and returns its results.
    """

    def __init__(self, configs: Files, *, debug_mode: bool = False, world: World | None = None) -> None:
        self._world = world or World(default_device())
        log_to_stderr(self._world.rank == 0, unless_configured=True)
        layers = Layers(configs)
        with layers.explained():
            layers, suffix = with_sweep(layers)
        if debug_mode:
            layers = layers.patched("--debug_mode", {"global_vars": {"debug_mode": True}})
        with layers.explained():
            self._setup = setup = Setup(layers, self._world, suffix)
            lazy_callbacks(setup)
            listed = enumerate(setup.settings.analyzers)
            self._analyzers = [Entry(Analyzer, params, "analyzers", number) for number, params in listed]
            Entry(HPSearchSpace, setup.settings.hp_search_space or {}, "hp_search_space")
        self.config, self.exp_root = layers.values, setup.folder.path
        self._folder, self._in_verb = setup.folder, False
        self._trained = Trained(setup)

    def check(self, ranks: int) -> None:
        """Refuse early what cannot run on so many."""
        with self._setup.layers.explained():
            self._setup.check_ranks(ranks)

    def _open_log(self, verb: str, stack: ExitStack) -> None:
        self._folder.check_is_own()
        if not self._folder.names():  # Those of a trained model stand until a config is found to fit it.
            self._setup.write_facts()
        (self.exp_root / "logs").mkdir(exist_ok=True)
        handler = stack.enter_context(
            closing(logging.FileHandler(self.exp_root / "logs" / f"{verb}.log", encoding="utf-8"))
        )
        handler.setFormatter(RedactingFormatter(self._setup.secrets))
        logging.getLogger("megalm").addHandler(handler)
        stack.callback(logging.getLogger("megalm").removeHandler, handler)

    def get_loaded_trainer(
        self, load_best: bool = False, checkpoint_name: str | None = None
    ) -> LoadedTrainer:
        """On several ranks, a later verb ends its use: that makes mpu's groups anew."""
        with self._setup.layers.explained():
            self._setup.check_ranks(self._world.size)
            if self._world.size > 1 and not mpu.model_parallel_is_initialized():
                mpu.initialize_model_parallel(self._setup.trainer.parallel.tensor, timeout=PATIENCE)
            return self._load(load_best, checkpoint_name)

    def _load(self, load_best: bool, name: str | None) -> LoadedTrainer:
        with self._trained.checkpoint(load_best, name) as checkpoint:
            return self._trained.load(checkpoint)

    @_verb
    def train(self, eval_split: str = "valid", train_split: str = "train") -> Results:
        """Train, or go on from the newest checkpoint."""
        results = TrainingJob(self._setup, canonical_split(train_split), canonical_split(eval_split)).run()
        self._world.first(self._setup.write_facts)
        return results

    @_verb
    def evaluate(self, split: str = "test", load_best: bool = True) -> Results:
        """Score a split."""
        split, setup = canonical_split(split), self._setup
        prefix, generate = f"eval_{split}", setup.trainer.predict_with_generate
        output = self._folder.checkpoints.path / f"{prefix}_results.json"
        with self._trained.checkpoint(load_best) as checkpoint:
            key = f"{self._trained.key(checkpoint, split)}/{generate}"
            if (results := self._world.first(lambda: self._folder.finished(prefix, key, output))) is not None:
                _log.info("%s is evaluated already.", split)
                return results
            with setup.groups():
                found = self._trained.load(checkpoint).predict(split, generate=generate, purpose="evaluation")
        results = {f"{prefix}_{name}": value for name, value in found.metrics.items()}
        self._publish(prefix, checkpoint, results, self._batch_size("auto_computed_eval_batch_size", found))
        self._world.first(lambda: self._folder.finish(prefix, key, output, results))
        return results

    def _batch_size(self, name: str, found: Predictions) -> Results:
        """The batch size is a result only if it was computed automatically."""
        return {name: found.batch_size} if self._setup.trainer.auto_compute_batch_size else {}

    def _publish(self, prefix: str, checkpoint: Checkpoint, results: Results, sizes: Results) -> None:
        facts = sizes | {f"{prefix}_checkpoint": checkpoint.path.name}
        self._world.first(lambda: self._folder.add_results(prefix, results | facts))
        self._setup.tracker.log(checkpoint.step, results)
        self._setup.tracker.summarize(facts)

    @_verb
    def predict(
        self, split: str = "test", enable_metrics: bool = False, load_best: bool = True, force: bool = False
    ) -> Results:
        """Write pred_out_<split>.jsonl."""
        split, setup, folder = canonical_split(split), self._setup, self._folder
        prefix, output = f"pred_{split}", predictions_file(self.exp_root, split)
        with self._trained.checkpoint(load_best) as checkpoint:
            key = self._trained.key(checkpoint, split)
            made = None if force else self._world.first(lambda: folder.finished(prefix, key, output))
            if was_made := made is not None:
                _log.info("%s is complete already.", output)
            else:
                with setup.groups():
                    found = self._trained.load(checkpoint).predict(split)
                self._world.first(lambda: write_predictions(self.exp_root, split, found.texts))
                made = {
                    "metrics": found.metrics,
                    "sizes": self._batch_size("auto_computed_batch_size_predict", found),
                    "data": self._trained.data_key(split),
                    "step": checkpoint.step,
                }
        assert made is not None
        shown = made["metrics"] if enable_metrics else ("runtime", "num_samples")
        results = {f"{prefix}_{name}": made["metrics"][name] for name in shown}
        if not was_made or (enable_metrics and not made["with_metrics"]):
            self._publish(prefix, checkpoint, results, made["sizes"])
            self._world.first(
                lambda: folder.finish(prefix, key, output, made | {"with_metrics": enable_metrics})
            )
        return results

    @_verb
    def combine_pred(self, split: str = "test", force: bool = False) -> Results:
        """Join the predictions to their inputs, in pred_combined_<split>.jsonl and report_<split>.html."""
        split = canonical_split(split)
        data_key = self._trained.data_key(split)
        with self._world.taking_its_time():
            return self._world.first(lambda: combine(self._setup, split, data_key, force))

    @_verb
    def analyze(
        self, config_filenames: Files, load_best: bool = True, split: str = "test", force: bool = False
    ) -> Results:
        """Run one analyzer, from config files of its own."""
        layers = Layers(config_filenames)
        self._setup.secrets.add(layers.secrets)
        with layers.explained():
            lazy = Lazy(Analyzer, layers.values)
            # It is numbered after the config's own, or as the one that it repeats, and so overwrites no other.
            before = takewhile(lambda own: own.params != lazy.params, self._analyzers)
            return self._analyze([lazy], load_best, split, force, before)

    @_verb
    def analyze_all(self, load_best: bool = True, split: str = "test", force: bool = False) -> Results:
        """Run every analyzer of the config."""
        return self._analyze(self._analyzers, load_best, split, force)

    def _analyze(
        self,
        analyzers: Iterable[Lazy[Analyzer]],
        load_best: bool,
        split: str,
        force: bool,
        before: Iterable[Lazy[Analyzer]] = (),
    ) -> Results:
        def subject(lazy: Lazy[Analyzer]) -> tuple[str, str]:
            return lazy.kind.__name__, canonical_split(lazy.params.get("split", split))

        results: Results = {}
        seen = Counter(map(subject, before))
        for lazy in analyzers:
            kind, own = subject(lazy)
            seen[kind, own] += 1
            name = f"{kind}{seen[kind, own] if seen[kind, own] > 1 else ''}__{own}"
            needs_best = bool(lazy.params.get("require_best_model"))
            if needs_best and not self._world.first(self._folder.best):
                raise UserError(
                    f"{kind} has require_best_model, and {self._folder.state_file} names no best checkpoint."
                )
            if lazy.kind.reads_predictions:
                self.predict(own, load_best=load_best or needs_best)
            results |= run_analyzer(self._trained, lazy, name, own, load_best or needs_best, force)
        return results

    def _examine(self, split: str, load_best: bool, force: bool) -> Results:
        results = self.predict(split, True, load_best, force) | self.combine_pred(split, force)
        analyses = self.analyze_all(load_best, split, force)
        return results | {key: value for key, value in analyses.items() if key.endswith("_overall")}

    def _check_splits(self, *splits: str) -> None:
        """So that no training ends in a missing file."""
        for split in splits:
            self._trained.data_key(canonical_split(split))

    @_verb
    def train_and_evaluate(
        self, eval_split: str = "valid", test_split: str = "test", load_best: bool = True
    ) -> Results:
        """train, and then evaluate."""
        self._check_splits(test_split)
        return self.train(eval_split) | self.evaluate(test_split, load_best)

    @_verb
    def hp_step(self, eval_split: str = "valid", load_best: bool = True) -> Results:
        """train; then predict, combine_pred and analyze_all on the validation split."""
        self._check_splits(eval_split)
        return self.train(eval_split) | self._examine(eval_split, load_best, False)

    @_verb
    def full_step(
        self, eval_split: str = "valid", test_split: str = "test", load_best: bool = True, force: bool = False
    ) -> Results:
        """train; then predict, combine_pred and analyze_all on the test split, and on the validation split."""
        self._check_splits(eval_split, test_split)
        results = self.train(eval_split) | self._examine(test_split, load_best, force)
        return results | self._examine(eval_split, load_best, force)

    @_verb
    def console_inference(self, load_best: bool = False, ckpt_name: str | None = None) -> None:
        """Try the model in a shell."""
        if self._world.size > 1:
            raise UserError("The shell runs in one process, which loads any model whole. Leave out --nproc.")
        load = partial(self._load, load_best)
        Shell(load(ckpt_name), self._folder, load).run()

    @_verb
    def hp_tune(self, eval_split: str = "valid") -> Results:
        """Search hp_search_space. Start it several times to share the trials."""
        return Study(self._setup, canonical_split(eval_split)).run()
