"""An experiment's trained models, and the keys that tell whether a result of theirs still holds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megalm.checkpoint import Checkpoint, open_checkpoint
from megalm.frontends.experiment.data import digest
from megalm.frontends.experiment.loaded import LoadedTrainer
from megalm.frontends.experiment.setup import Setup

_log = logging.getLogger(__name__)


class Trained:
    """All ranks must make the same calls."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._last_used: Path | None = None

    @contextmanager
    def checkpoint(self, load_best: bool, name: str | None = None) -> Iterator[Checkpoint]:
        path = self.setup.world.first(lambda: self.setup.folder.choose(load_best, name))
        with open_checkpoint(path, self.setup.world) as checkpoint:
            self.setup.check_unchanged(checkpoint, "model", "tokenizer", "dataset")
            yield checkpoint

    def load(self, checkpoint: Checkpoint) -> LoadedTrainer:
        if checkpoint.path != self._last_used:
            _log.info("Using %s.", checkpoint.path)
        self._last_used = checkpoint.path
        model = self.setup.build_model(checkpoint)
        model.module.to(self.setup.world.device).eval()
        return LoadedTrainer(self.setup, model, checkpoint.step)

    def data_key(self, split: str) -> str:
        data = self.setup.data
        return digest(self.setup.each(lambda: [data.examples(split), data.encoded(split)]))

    def key(self, checkpoint: Checkpoint, split: str) -> str:
        """All that a split's predictions depend on."""
        search = self.setup.trainer.generation_max_length, self.setup.trainer.generation_num_beams
        return digest([checkpoint.digest, self.data_key(split), *search])
