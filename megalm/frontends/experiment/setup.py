"""An experiment's config, checked and turned into its parts."""

import logging
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import mpu
from data_utils.hub import pinned_snapshots
from megalm.checkpoint import Checkpoint, open_checkpoint
from megalm.config import nested
from megalm.convert import fetch_for_all_ranks
from megalm.frontends.experiment.config import Layers, read_plain, variables
from megalm.frontends.experiment.data import DataLoaderFactory, digest
from megalm.frontends.experiment.folder import Folder
from megalm.frontends.experiment.model import Model, Needs
from megalm.frontends.experiment.registry import ConfigError, Entry, Lazy, under, validated
from megalm.frontends.experiment.secrets import same_setting, without_credentials
from megalm.frontends.experiment.settings import Settings
from megalm.frontends.experiment.tokenizers import Tokenizer
from megalm.frontends.experiment.tracking import Tracker, is_tracked
from megalm.frontends.modules import load_weights
from megalm.parallel import process_groups
from megalm.runtime import generators
from megalm.runtime.errors import UserError
from megalm.runtime.files import write_json, write_text
from megalm.runtime.memory import BatchLimits
from megalm.runtime.world import World

_log = logging.getLogger(__name__)

_FORM_OF_SAMPLES = {"decoder_only_input_output_sep_token": "<sep>", "append_vocab": "no"}


def with_sweep(layers: Layers) -> tuple[Layers, str]:
    """The config under a sweep's values, and what tells this run's name from the others'."""
    if not (source := layers.values.get("sweep_run")) or not isinstance(source, bool | str):
        return layers, ""
    if not (path := os.environ.get("WANDB_SWEEP_PARAM_PATH") if source is True else source):
        raise ConfigError(
            ("sweep_run",), "is true, and no Weights & Biases agent started this. Give a JSON file"
        )
    if not os.path.isfile(path):
        raise ConfigError(("sweep_run",), f"leads to {path}, and there is no such file")
    values = read_plain(path)
    if values.pop("wandb_version", None):
        values = {key: entry["value"] for key, entry in values.items()}
    return layers.patched(path, nested(values)), f"_{digest(values)[:8]}"


class Setup:
    """It reads and writes nothing until its parts are used. `path` overrides the config's folder."""

    def __init__(self, layers: Layers, world: World, suffix: str = "", path: Path | None = None) -> None:
        self.layers, self.world, self.secrets = layers, world, layers.secrets
        self.settings = settings = validated(Settings, layers.values)
        self.trainer, own = settings.trainer, settings.global_vars
        self.trainer.check()
        stated = (self.trainer.seed, own.seed, variables()["APP_SEED"].strip())
        if not str(seed := next(seed for seed in stated if seed is not None)).isdecimal():
            raise UserError(f"APP_SEED is {seed!r}, but it must be a whole number.")
        self.seed = int(seed)
        debugs = own.debug_mode if own.dataset_debug_mode is None else own.dataset_debug_mode
        name = os.environ.get("APP_EXPERIMENT_NAME") or "_".join(Path(f).stem for f in layers.files)
        # A run on a few examples must not pass for the real one.
        self.name = name + suffix + ("_debug" if debugs else "")
        root = os.environ.get("APP_DIRECTORY") or settings.directory or own.dirs.experiments or "experiments"
        self.folder = Folder(path or Path(root).expanduser() / self.name)
        self.tracker = Tracker(is_tracked(settings) and world.rank == 0, self.folder.path, settings, layers)
        self.told: set[object] = set()  # Notices that each evaluation would give again.
        self.limits = BatchLimits(world)
        self._model = Entry(Model, settings.model, "model")
        with under("tokenizer"):
            self._tokenizer = Lazy(Tokenizer, settings.tokenizer)
        with under("dataset"):
            self.texts = DataLoaderFactory.from_params(
                settings.dataset, data_root=own.dirs.data, debug_mode=debugs
            )
        self._check_fit()

    def _check_fit(self) -> None:
        stated, decoder_only = self.settings.dataset, self.texts.is_decoder_only
        for key in stated:
            if key.startswith("decoder_only_") and not decoder_only:
                _log.warning("dataset.%s has no effect without dataset.is_decoder_only.", key)
        if self.trainer.type == "decoder_only" and not decoder_only:
            raise ConfigError(("trainer", "type"), "is decoder_only, so dataset.is_decoder_only must be true")
        if self.trainer.type == "seq2seq" and decoder_only:
            _log.warning("trainer.type=seq2seq has no effect, since dataset.is_decoder_only is true.")
        if self.trainer.parallel.tensor > 1 and not self._model.kind.splits:
            raise ConfigError(
                ("trainer", "parallel", "tensor"), "is above 1, and only megalm's own models can be split"
            )

    def close(self) -> None:
        self.tracker.finish()

    def check_ranks(self, ranks: int) -> None:
        if ranks % (tensor := self.trainer.parallel.tensor):
            raise ConfigError(
                ("trainer", "parallel", "tensor"),
                f"is {tensor}, which does not divide {ranks} rank(s). Use --nproc",
            )

    @cached_property
    def _parent(self) -> Folder | None:
        """The experiment that gives the first weights: a path, or the name of one beside this."""
        if not (stated := self._model.params.get("pretrained_path")):
            return None
        places = [Path(stated).expanduser(), *(parent / stated for parent in self.folder.path.parents[:3])]
        if found := next((Folder(path) for path in places if Folder(path).names()), None):
            self.check_unchanged(
                Checkpoint(Path(found.choose(load_best=True))), "tokenizer", free=("vocab_size",)
            )
            return found
        raise ConfigError(
            ("model", "pretrained_path"), f"is {stated}, which is no experiment with a checkpoint"
        )

    @cached_property
    def data(self) -> DataLoaderFactory:
        """`texts`, with the tokenizer. Stored weights decide its words."""
        source = self.folder if self.world.first(self.folder.names) else self.each(lambda: self._parent)
        texts = self.texts.training_texts

        def make() -> None:
            try:
                tokenizer = self._tokenizer.construct(training_texts=texts, stored_in=source and source.path)
            except ConfigError as error:  # It may be one of the data.
                raise ConfigError(
                    ("tokenizer",) * (error.key[:1] != ("dataset",)) + error.key, error.reason
                ) from None
            self.texts.use_tokenizer(tokenizer)

        with self.world.taking_its_time(), pinned_snapshots():
            self._fetch_once(
                self._tokenizer, lambda: self._tokenizer.construct(training_texts=texts, stored_in=None)
            )
            self.each(make)
        return self.texts

    def _fetch_once(self, part: Lazy, load: Callable[[], object]) -> None:
        """If `part` names a published model, have rank 0 ask the hub for all ranks."""
        if self.world.size > 1 and "hf_model_name" in {*part.params, *(part.params.get("config") or ())}:
            fetch_for_all_ranks(self.world, self.layers.explained()(load))

    def each(self, action: Any) -> Any:
        """As `World.each`, with the file of a bad key named on every rank."""
        return self.world.each(self.layers.explained()(action))

    def write_facts(self) -> None:
        """On rank 0."""
        gpus = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())]
        facts = {
            "exp_name": self.name,
            "gpus_info": [{"name": gpu.name, "memory_mib": gpu.total_memory // 2**20} for gpu in gpus],
            "ranks": self.world.size,
            "seed": self.seed,
            "versions": {"python": platform.python_version(), "torch": torch.__version__},
        }
        with self.folder.turn():
            # This file comes first, since it marks the folder as megalm's.
            write_json(self.folder.path / "metadata.json", facts)
            write_json(self.folder.path / "config.json", self.secrets.redact(self.layers.values))
            write_text(self.folder.path / "dotenv.txt", self.secrets.dotenv())

    @contextmanager
    def groups(self, *, whole: bool = False) -> Iterator[None]:
        """With `whole`, no model is split."""
        parallel = self.trainer.parallel
        self.check_ranks(self.world.size)
        if mpu.model_parallel_is_initialized():  # Those that `get_loaded_trainer` left.
            mpu.destroy_model_parallel()
        with process_groups(self.world, parallel.backend, 1 if whole else parallel.tensor):
            yield

    def build_model(self, checkpoint: Checkpoint | None) -> Model:
        """Build the model on the host, with the weights of `checkpoint` or else with its initial ones."""
        data, trainer, tokenizer = self.data, self.trainer, self.data.tokenizer

        def plan() -> Model:
            """Construct the Model without its module, which is the slow part."""
            needs = Needs(
                is_decoder_only=data.is_decoder_only,
                positions=max(data.longest_input, trainer.generation_max_length),
                seed=self.seed,
                fresh=checkpoint is None and self._parent is None,
                recompute=trainer.gradient_checkpointing,
                beams=trainer.generation_num_beams,
            )
            return self._model.construct(tokenizer=tokenizer, needs=needs)

        def build() -> Model:
            model = plan()
            generators.seed_all(self.seed)
            with under("model"):
                model.module = model.build()
            if checkpoint is not None:
                self.check_unchanged(checkpoint, "model", "tokenizer")
                load_weights(checkpoint, model.module)
            elif self._parent is not None:
                with open_checkpoint(self._parent.choose(load_best=True)) as first:
                    _log.info("Taking the weights of %s, for %d tokens.", first.path, len(tokenizer))
                    load_weights(first, model.module, vocab_size=model.vocab_size)
            return model

        with self.world.taking_its_time(), pinned_snapshots():
            self._fetch_once(self._model, plan)
            return self.each(build)

    def check_unchanged(self, checkpoint: Checkpoint, *sections: str, free: tuple[str, ...] = ()) -> None:
        """Refuse a config in whose `sections` any key that is not `free` differs from the checkpoint's."""
        saved, now = without_credentials(checkpoint.manifest.config.get("experiment", {})), self._course()
        for section in sections:
            then = saved.get(section, {})
            for key in then | now[section]:
                if key not in free and not same_setting(then.get(key), now[section].get(key)):
                    new, old = self.secrets.redact([now[section].get(key), then.get(key)])
                    raise ConfigError(
                        (section, key),
                        f"is {new!r:.200}, but {checkpoint.path} was trained with "
                        f"{old!r:.200}. Restore it, or name a new experiment by APP_EXPERIMENT_NAME",
                    )

    def course(self) -> dict[str, dict[str, Any]]:
        """For the manifest: what a later job is compared with."""
        return self.secrets.for_manifest(self._course())

    def _course(self) -> dict[str, dict[str, Any]]:
        trainer = self.trainer.model_dump(mode="json") | {"seed": self.seed}
        form = {key: self.settings.dataset.get(key, default) for key, default in _FORM_OF_SAMPLES.items()}
        sections = {
            "model": self._model.params,
            "tokenizer": self._tokenizer.params,
            "dataset": form,
            "trainer": trainer,
        }
        return without_credentials(sections)
