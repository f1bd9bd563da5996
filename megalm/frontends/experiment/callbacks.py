"""The callbacks that a config may name."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megalm import training
from megalm.frontends.experiment.data import canonical_split
from megalm.frontends.experiment.folder import write_lines
from megalm.frontends.experiment.loaded import LoadedTrainer, Predictions
from megalm.frontends.experiment.registry import Registrable


@dataclass(eq=False)
class Evaluation:
    """An evaluation during training, at `step` and `epoch`. `number` counts evaluations from 0.

    `trainer` holds the model as it is now, and the names of `metrics` start with `eval_`. Only `rank` 0 should write
    into the experiment's folder, `exp_root`.
    """

    trainer: LoadedTrainer
    step: int
    number: int
    epoch: float
    metrics: Mapping[str, float]
    exp_root: Path
    rank: int
    _known: dict[str, Predictions]

    def predictions(self, split: str) -> Predictions:
        """All ranks must call it."""
        if (split := canonical_split(split)) not in self._known:
            self._known[split] = self.trainer.predict(split, purpose="evaluation")
        return self._known[split]


class Callback(Registrable, training.Callback):
    """It has the hooks of `megalm.Callback` too. All run on every rank."""

    def on_evaluate(self, evaluation: Evaluation, loop: training.Loop) -> None:
        """Before the checkpoint of that step is saved."""


@Callback.register("save_predictions")
class SavePredictions(Callback):
    def __init__(self, split: Literal["train", "valid", "validation", "test"] = "valid") -> None:
        self._split = canonical_split(split)

    def on_evaluate(self, evaluation: Evaluation, loop: training.Loop) -> None:
        texts = evaluation.predictions(self._split).texts
        name = f"{evaluation.number}_epoch-{round(evaluation.epoch, 2):g}_step-{evaluation.step:06d}.jsonl"
        path = evaluation.exp_root / f"eval_on_{self._split}_predictions" / name
        loop.world.first(lambda: write_lines(path, ({"prediction": text} for text in texts)))
