"""The verb `train`: an experiment's model and data, through the one loop."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from megalm.checkpoint import Checkpoint, CheckpointWriter, Lock, open_checkpoint, restore_generators
from megalm.config import CheckpointConfig, GuardConfig, ScriptConfig, validate
from megalm.contracts import State
from megalm.frontends.experiment.callbacks import Callback, Evaluation
from megalm.frontends.experiment.data import digest
from megalm.frontends.experiment.loaded import LoadedTrainer
from megalm.frontends.experiment.model import Model
from megalm.frontends.experiment.registry import ConfigError, Entry
from megalm.frontends.experiment.settings import Strategy, TrainerSettings
from megalm.frontends.experiment.setup import Setup
from megalm.frontends.modules import (
    DatasetFeed,
    Hosted,
    UserOptimizer,
    get_optimizer,
    get_optimizer_param_groups,
    parameter_counts,
    precision_of,
)
from megalm.optim import AnnealingLR
from megalm.runtime import generators
from megalm.runtime.errors import Interrupted
from megalm.runtime.files import write_json
from megalm.runtime.timers import PhaseTimers
from megalm.training import (
    Best,
    Console,
    Loop,
    MetricsFile,
    Report,
    Save,
    StepResult,
    TensorBoard,
    read_metrics,
)
from megalm.training import Callback as LoopCallback
from megalm.training.builder import BackendSpec, LoopSpec, RunResult

_log = logging.getLogger(__name__)

_SCORE = "valid_score"  # The metric for the best model, negated if lower is better.
_LOCK_SECONDS = 5
_DEFAULT_STEPS = 40000
_POLYNOMIAL_END = 1e-7
_COURSE = """optim learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm label_smoothing_factor
    lr_scheduler_type warmup_ratio warmup_steps seed target_batch_size metric_for_best_model greater_is_better"""
_FREE = tuple(key for key in TrainerSettings.model_fields if key not in _COURSE.split())


def lazy_callbacks(setup: Setup) -> list[Entry[Callback]]:
    listed = enumerate(setup.trainer.callbacks)
    return [Entry(Callback, params, "trainer", "callbacks", number) for number, params in listed]


def make_schedule(optimizer: Any, trainer: TrainerSettings, steps: int) -> AnnealingLR:
    """The rates of transformers' schedule of that name."""
    kind, peak = trainer.lr_scheduler_type, trainer.learning_rate
    stated = trainer.warmup_steps or math.ceil(round(steps * trainer.warmup_ratio, 6))
    warm_up = 0 if kind == "constant" else stated
    style = {"polynomial": "linear", "constant_with_warmup": "constant"}.get(kind, kind)
    floor = min(1.0, _POLYNOMIAL_END / peak) if kind == "polynomial" and peak else 0.0
    return AnnealingLR(
        optimizer, peak, warm_up, max(0, steps - warm_up), style, decay_ratio=0.0, linear_ratio=floor
    )


class _Evaluate(LoopCallback):
    def __init__(
        self, job: "TrainingJob", hosted: Hosted, model: Model, callbacks: Sequence[Callback]
    ) -> None:
        self._job, self._hosted, self._model, self._callbacks = job, hosted, model, callbacks

    def after_step(self, loop: Loop, result: StepResult) -> None:
        job, setup, step = self._job, self._job.setup, loop.progress.step
        if not loop.is_due(every := job.interval(setup.trainer.evaluates, setup.trainer.eval_steps)):
            return
        self._hosted.write_back()
        home, module = self._model.device, self._model.module
        trainer = LoadedTrainer(setup, self._model, step)
        module.to(setup.world.device)
        found = trainer.predict(
            job.eval_split, generate=setup.trainer.predict_with_generate, purpose="evaluation"
        )
        epoch, number = step / job.steps_per_epoch, (step - 1) // every
        metrics = {f"eval_{name}": value for name, value in found.metrics.items()}
        known = {job.eval_split: found} if found.texts else {}
        evaluation = Evaluation(
            trainer, step, number, epoch, metrics, setup.folder.path, setup.world.rank, known
        )
        job.computed["auto_computed_eval_batch_size"] = found.batch_size
        loop.record({**metrics, "epoch": round(epoch, 2)})
        if math.isfinite(score := setup.trainer.sign * found.metrics[setup.trainer.metric]):
            loop.step_metrics[_SCORE] = score
        for callback in self._callbacks:
            callback.on_evaluate(evaluation, loop)
        module.to(home).train()


class _WriteState(LoopCallback):
    def __init__(self, job: "TrainingJob") -> None:
        self._job = job

    def after_save(self, step: int) -> None:
        self._job.write_state(Checkpoint(self._job.setup.folder.checkpoints.of_step(step)))


class TrainingJob:
    """`more` callbacks follow the config's."""

    def __init__(
        self, setup: Setup, train_split: str, eval_split: str, more: Sequence[Callback] = ()
    ) -> None:
        self.setup, self.eval_split, self._more = setup, eval_split, more
        data, trainer = setup.data, setup.trainer
        with setup.world.taking_its_time():
            self._items = setup.each(lambda: data.training_items(train_split))
            validates = trainer.evaluates != "no"
            self._validation = digest(setup.each(lambda: data.encoded(eval_split))) if validates else None
        self._fingerprint = digest([data.collate(self._items[:1])["labels"].tolist(), *self._items])
        setup.check_ranks(setup.world.size)
        self._ranks = setup.world.size // trainer.parallel.tensor
        self._accumulation = trainer.gradient_accumulation_steps
        per_rank = trainer.per_device_train_batch_size * self._accumulation
        self._batch = trainer.target_batch_size or per_rank * self._ranks
        self.computed: dict[str, int] = {}

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self._items) // self._batch)

    @property
    def _steps(self) -> int:
        steps, epochs = self.setup.trainer.max_steps, self.setup.trainer.num_train_epochs
        if steps and steps > 0:
            return steps
        return math.ceil(round(epochs * self.steps_per_epoch, 6)) if epochs else _DEFAULT_STEPS

    def interval(self, strategy: Strategy, steps: int) -> int:
        return {"no": 0, "steps": steps, "epoch": self.steps_per_epoch}[strategy]

    def run(self) -> dict[str, Any]:
        """The results of the training, which may have been finished before."""
        setup, world, folder, trainer = self.setup, self.setup.world, self.setup.folder, self.setup.trainer
        lock = self._lock = Lock(folder.path / ".lock", f"the experiment {folder.path}")
        try:
            world.first(lambda: lock.acquire(_LOCK_SECONDS))
            if not self._is_finished():
                world.first(self._begin)
                self._tell_of_uneven_batches()
                share = -(-self._batch // (self._ranks * self._accumulation))
                if trainer.target_batch_size and "per_device_train_batch_size" in trainer.model_fields_set:
                    share = min(share, trainer.per_device_train_batch_size)
                name = f"batch size for training {folder.path.name}"
                with setup.groups():
                    if trainer.auto_compute_batch_size:
                        setup.limits.fit(name, share, self._attempt)
                    else:
                        self._attempt(share)
            return world.first(self._conclude)
        finally:
            lock.release()

    def _newest(self) -> str | None:
        folder = self.setup.folder
        return self.setup.world.first(lambda: folder.choose(load_best=False) if folder.names() else None)

    def _is_finished(self) -> bool:
        if (path := self._newest()) is None:
            return False
        setup = self.setup
        with open_checkpoint(path, setup.world, quick=True) as checkpoint:
            state = checkpoint.manifest.state
        setup.check_unchanged(checkpoint, "model", "tokenizer", "dataset", "trainer", free=_FREE)
        if state["experiment"]["data"] != self._fingerprint:
            raise ConfigError(
                ("dataset",),
                f"gives other training data than {path} was trained on. Restore it, or name a new experiment by "
                "APP_EXPERIMENT_NAME",
            )
        if (saved := state["task"]["global_batch"]) != self._batch:
            _log.warning(
                "The run keeps its batch of %d examples, where the config now gives %d.", saved, self._batch
            )
            self._batch = saved
        stale = state["callbacks"]["Best"]["since"] >= (setup.trainer.early_stopping or math.inf)
        if finished := bool(stale or state["experiment"]["cut_short"] or checkpoint.step >= self._steps):
            with open_checkpoint(path, setup.world):  # No resume will read it, and so find damage.
                _log.info("Training is finished already, at step %d.", checkpoint.step)
        elif (best := state["callbacks"]["Best"]["best"]) and self._validation:
            if self._validation != state["experiment"]["validation"]:
                raise ConfigError(
                    ("dataset",),
                    f"gives other data for the split {self.eval_split} than {path} was validated on, so their "
                    "scores cannot be compared. Restore it and eval_split, or go on in a new experiment by "
                    "model.pretrained_path",
                )
            self._check_same_generation(best["step"])
        return finished

    def _check_same_generation(self, best_step: int) -> None:
        """A metric of generated text depends on how it is generated, so that must stay as it was for the best."""
        setup, path = self.setup, self.setup.folder.checkpoints.of_step(best_step)
        if setup.trainer.metric == "loss" or not setup.world.first(path.is_dir):
            return
        saved = Checkpoint(path).manifest.config["experiment"]["trainer"]
        for key in ("generation_max_length", "generation_num_beams"):
            if saved[key] != getattr(setup.trainer, key):
                raise ConfigError(
                    ("trainer", key),
                    f"is {getattr(setup.trainer, key)}, but the best so far, {path}, was scored with {saved[key]}, so "
                    "their scores cannot be compared. Restore it until training ends; evaluate and predict take any",
                )

    def _begin(self) -> None:
        folder = self.setup.folder
        folder.checkpoints.path.mkdir(parents=True, exist_ok=True)
        folder.checkpoints.sweep()
        self.setup.data.tokenizer.save(folder.path)

    def _tell_of_uneven_batches(self) -> None:
        for key, effect in (
            ("target_batch_size", "they take uneven shares of exactly that"),
            ("target_eval_batch_size", "each rounds up"),
        ):
            if (size := getattr(self.setup.trainer, key) or 0) % self._ranks:
                _log.warning(
                    "%d processes do not divide trainer.%s=%d, so %s.", self._ranks, key, size, effect
                )

    def _backend(self, micro_batch: int) -> BackendSpec:
        trainer = self.setup.trainer
        train = {
            "steps": max(1, self._steps),
            "global_batch": self._batch,
            "micro_batch": micro_batch,
            "precision": precision_of(trainer),
            "clip_grad": trainer.max_grad_norm,
        }
        config = validate(ScriptConfig, {"train": train, "parallel": trainer.parallel.model_dump()})
        return BackendSpec.of(config, find_unused=True)

    def _attempt(self, micro_batch: int) -> None:
        world = self.setup.world
        passes = -(-self._batch // (micro_batch * self._ranks))
        self.computed |= {"auto_computed_batch_size": micro_batch, "auto_computed_grad_acc_steps": passes}
        with ExitStack() as stack:
            with ExitStack() as reading:
                path = self._newest()
                checkpoint = reading.enter_context(open_checkpoint(path, world)) if path else None
                loop = self._build_loop(stack, micro_batch, checkpoint)
            _log.info(
                "Steps %d to %d, of %d examples in micro-batches of %d.",
                loop.progress.step + 1,
                self._steps,
                self._batch,
                micro_batch,
            )
            loop.run()
        if RunResult.of(loop).status != "finished":
            raise Interrupted(f"Saved and stopped at step {loop.progress.step}. The same command goes on.")

    def _build_loop(self, stack: ExitStack, micro_batch: int, checkpoint: Checkpoint | None) -> Loop:
        setup, world, trainer, data = self.setup, self.setup.world, self.setup.trainer, self.setup.data
        model = setup.build_model(checkpoint)
        module = model.module.train()
        trained, total = parameter_counts(module)
        self._counts = {
            "num_trainable_params": trained,
            "num_non_trainable_params": total - trained,
            "num_total_params": total,
        }

        def make_optimizer() -> UserOptimizer:
            adam = (trainer.adam_beta1, trainer.adam_beta2, trainer.adam_epsilon)
            groups, kind = get_optimizer_param_groups(module), trainer.optim.partition("_")[0]
            optimizer = get_optimizer(
                groups, trainer.learning_rate, trainer.weight_decay, *adam, optimizer=kind
            )
            return UserOptimizer(module, optimizer, make_schedule(optimizer, trainer, self._steps))

        def forward(batch: Mapping[str, Tensor], running: Any) -> dict[str, Tensor]:
            return {"loss": model.loss(batch, running, trainer.label_smoothing_factor)}

        hosted = Hosted(
            module, make_optimizer, self._backend(micro_batch), world, PhaseTimers(world.device), checkpoint
        )
        stack.callback(hosted.close)
        feed = DatasetFeed(
            self._items, data.collate, self._batch, micro_batch, setup.seed, trainer.dataloader_num_workers
        )
        stack.callback(feed.close)
        spec = self._loop_spec(hosted, model, checkpoint)
        loop = hosted.build_loop(spec, forward, feed, setup.seed, shift=int(data.is_decoder_only))
        generators.seed_replica(setup.seed, checkpoint.step if checkpoint else 0)
        if checkpoint is not None:
            loop.load_values(checkpoint.manifest.state)
            restore_generators(checkpoint, world)
        return loop

    def _loop_spec(self, hosted: Hosted, model: Model, checkpoint: Checkpoint | None) -> LoopSpec:
        setup, trainer, folder = self.setup, self.setup.trainer, self.setup.folder
        own = [*(lazy.construct() for lazy in lazy_callbacks(setup)), *self._more]
        trackers = [MetricsFile(folder.path / "metrics.jsonl"), _WriteState(self)]
        if trainer.report_to is None or "tensorboard" in trainer.report_to:
            trackers.append(TensorBoard(folder.path / "tensorboard"))
        keeping = CheckpointConfig(keep_last=self._keep_last(checkpoint), best_by=_SCORE)
        best = Best(keeping, trainer.early_stopping or 0, "trainer.early_stopping")
        saved = checkpoint.manifest.state["experiment"] if checkpoint else {}
        began = time.perf_counter() - saved.get("runtime", 0)

        def state(loop: Loop) -> State:
            whole = hosted.state(loop)
            # Only a callback cuts a run short. Each job judges early stopping anew, since its patience may differ.
            stale = best.state_dict()["since"] >= (trainer.early_stopping or math.inf)
            whole.values["experiment"] = {
                "data": self._fingerprint,
                "validation": self._validation or saved.get("validation"),
                "cut_short": loop.last_step < self._steps and not stale,
                "runtime": time.perf_counter() - began,
                "sizes": self._counts | self.computed,
            }
            return whole

        writer = CheckpointWriter(folder.checkpoints, setup.world, keeping, self._keep_tokenizer, self._lock)
        # Pruning follows the rules in the manifests too, so a resume with a lower limit spares what was kept.
        config = {"experiment": setup.course(), "checkpoint": keeping.model_dump(mode="json")}
        every = self.interval(trainer.save_strategy, trainer.save_steps) or self._steps
        return LoopSpec(
            self._steps,
            guard=GuardConfig(),
            console=Console(),
            trackers=trackers,
            report=Report(self.interval(trainer.logging_strategy, trainer.logging_steps)),
            folder=folder.path,
            lock=self._lock,
            validation=_Evaluate(self, hosted, model, own),
            best=best,
            callbacks=[*own, setup.tracker if setup.world.rank == 0 else None],
            save=Save(writer, every, config, state),
        )

    def _keep_last(self, checkpoint: Checkpoint | None) -> int:
        """0 keeps all. A manifest of megalm 0.1.0 has no pruning rules, so its limit stays if that keeps more."""
        limits = [self.setup.trainer.save_total_limit or 0]
        if checkpoint is not None and "checkpoint" not in checkpoint.manifest.config:
            limits.append(checkpoint.manifest.config["experiment"]["trainer"]["save_total_limit"] or 0)
        return 0 if 0 in limits else max(limits)

    def _keep_tokenizer(self, staging: Path) -> None:
        """A job that has lost its folder saves in another, where the checkpoint needs the tokenizer too."""
        if (folder := staging.parent.parent) != self.setup.folder.path:
            self.setup.data.tokenizer.save(folder)

    def write_state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """trainer_state.json, as of `checkpoint`."""
        folder, best = self.setup.folder, checkpoint.manifest.state["callbacks"]["Best"]["best"]
        rows = read_metrics(path) if (path := folder.path / "metrics.jsonl").exists() else ()
        state = {
            "global_step": checkpoint.step,
            "max_steps": self._steps,
            "epoch": round(checkpoint.step / self.steps_per_epoch, 2),
            "best_metric": self.setup.trainer.sign * best[_SCORE] if best else None,
            "best_model_checkpoint": folder.checkpoints.of_step(best["step"]).name if best else None,
            "log_history": [row for row in rows if row["step"] <= checkpoint.step],
        }
        write_json(folder.state_file, state)
        return state

    def _conclude(self) -> dict[str, Any]:
        folder, trainer = self.setup.folder, self.setup.trainer
        checkpoint = Checkpoint(folder.checkpoints.of_step(folder.checkpoints.steps()[-1]))
        state, facts = self.write_state(checkpoint), checkpoint.manifest.state["experiment"]
        folder.link_final(
            (trainer.load_best_model_at_end and state["best_model_checkpoint"]) or checkpoint.path.name
        )
        losses = [row["loss"] for row in state.pop("log_history") if row.get("loss") is not None]
        sizes = {
            key: size
            for key, size in facts["sizes"].items()
            if trainer.auto_compute_batch_size or key.startswith("num")
        }
        results = {
            **state,
            "train_loss": sum(losses) / len(losses) if losses else None,
            "train_runtime": round(facts["runtime"], 3),
            "train_num_samples": len(self._items),
            **sizes,
        }
        folder.add_results("train", results)
        self.setup.tracker.summarize(sizes)
        return results
