"""Running one analyzer, unless its results stand already."""

import logging
from functools import partial
from typing import Any

from megalm.frontends.experiment.analyzers import Analyzer
from megalm.frontends.experiment.data import digest
from megalm.frontends.experiment.loaded import LoadedTrainer
from megalm.frontends.experiment.predictions import refresh_report
from megalm.frontends.experiment.registry import Lazy
from megalm.frontends.experiment.trained import Trained
from megalm.runtime.files import read_json, write_json

_log = logging.getLogger(__name__)


def run_analyzer(
    trained: Trained, lazy: Lazy[Analyzer], name: str, split: str, load_best: bool, force: bool
) -> dict[str, Any]:
    """Run an analyzer on rank 0, with the unsharded model. Its files go into the folder analysis/`name`."""
    setup = trained.setup
    world, folder, root = setup.world, setup.folder, setup.folder.path / "analysis" / name
    with trained.checkpoint(load_best) as checkpoint:
        judge = digest([lazy.params, setup.settings.dataset.get("instance_processor")])
        key, data_key = f"{trained.key(checkpoint, split)}/{judge}", trained.data_key(split)
        logged = world.first(lambda: folder.finished(name, key, root / "log.json"))
        if logged is not None and not force:
            _log.info("%s is complete already.", root)
            return logged

        @folder.rewriting(name, root)
        def run(trainer: LoadedTrainer) -> dict[str, Any]:
            given = {"model": trainer.model, "tokenizer": trainer.tokenizer, "dl_factory": trainer.dl_factory}
            places = {"exp_root": folder.path, "analysis_root": root, "split": split}
            analyzer = lazy.construct(**given, **places, logger=partial(setup.tracker.log, checkpoint.step))
            analyzer.split = split
            analyzer.analyze()
            for file in ("log.json", f"log_{name}.json"):
                write_json(root / file, setup.secrets.redact(analyzer.logged))
            logged = read_json(root / "log.json")
            setup.tracker.log(checkpoint.step, logged)
            folder.finish(name, key, root / "log.json", logged)
            refresh_report(setup, split, data_key)
            return logged

        with setup.groups(whole=True):
            trainer = trained.load(checkpoint)
            with world.taking_its_time():
                return world.first(lambda: run(trainer))
