"""A trained model on disk, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import mpu
from data_utils.errors import DataError
from data_utils.tokenization import Tokenizer, load_tokenizer
from megalm.checkpoint import EMA, Checkpoint, load_section
from megalm.config import SHAPE_KEYS, ModelConfig, stored_config
from megalm.contracts import Shard
from megalm.convert.published import Usage
from megalm.models import Decoder, outline
from megalm.runtime.errors import UserError

Shapes = Mapping[str, tuple[int, ...]]

_MOST_PADDING_ROWS = 4096  # Megatron pads a vocabulary to a multiple of 128 x the tensor-parallel size.
_ALWAYS_SHOWN = ("arch", "layers", "hidden", "heads", "ffn_hidden", "vocab_size", "max_positions")


def summarize_model(config: ModelConfig) -> dict[str, Any]:
    """Summarize a config for a command's JSON: the main sizes, and any other key that is not at its default."""
    if config.is_wrapped:  # The derived sizes would be those of megalm's own layers.
        stated = config.model_dump(
            include={*config.changed(*SHAPE_KEYS), "layers", "hidden", "tie_embeddings"} - {"arch_options"}
        )
        return stated | {"model_type": config.family.model_type}
    shape = config.shape()
    implied = ModelConfig(**{key: shape[key] for key in _ALWAYS_SHOWN}).shape()
    return {key: value for key, value in shape.items() if key in _ALWAYS_SHOWN or value != implied[key]}


class StoredModel(ABC):
    """A model on disk, as `open_model` returns it. `dtype` is the dtype of the stored weights."""

    def __init__(self, path: Path, config: ModelConfig, dtype: torch.dtype, usage: Usage) -> None:
        self.path = path
        self.config = config
        self.dtype = dtype
        self.usage = usage

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return None

    def choose_tokenizer(self, name: str | None = None) -> Tokenizer | None:
        """Return the model's tokenizer. `name` supplies one if the model has none, and must otherwise match it."""
        if name is None:
            return self.tokenizer
        named, own = load_tokenizer(name), self._readable_tokenizer()
        if own is not None:
            if own.fingerprint != named.fingerprint:
                raise UserError(
                    f"{self.path} comes with the tokenizer that it was trained with, and {name} is another. "
                    f"Leave {name} out: a tokenizer is named only for a model that has none."
                )
            return own
        rows = self.config.vocab_size or 0
        unused_rows = rows - named.vocab_size
        if unused_rows < 0 or unused_rows > max(_MOST_PADDING_ROWS, rows // 10):
            raise UserError(
                f"The tokenizer {name} has {named.vocab_size:,} tokens, and {self.path} has {rows:,}. "
                "Give the one that it was trained with."
            )
        return named

    def adopt_tokenizer(self, name: str | None = None) -> Tokenizer | None:
        """Like `choose_tokenizer`, and copy the named tokenizer's settings and chat templates into `usage`."""
        tokenizer = self.choose_tokenizer(name)
        if name is None or tokenizer is None or self._readable_tokenizer() is not None:
            return tokenizer
        if self.usage.transformers_config:  # It was trained with the start token that transformers adds.
            prefix = [] if self.config.has_encoder else tokenizer.published_prefix
            self.usage = self.usage.with_tokenizer(name).model_copy(update={"prefix": prefix})
        else:
            self.usage = self.usage.with_borrowed_tokenizer(name)
        return tokenizer

    def _readable_tokenizer(self) -> Tokenizer | None:
        """Treat tokenizer files that megalm cannot read as missing, so that the user can name another tokenizer."""
        try:
            return self.tokenizer
        except DataError:
            return None

    @abstractmethod
    def load(self, shards: Sequence[Shard], tick: Callable[[], None] = lambda: None) -> None:
        """Fill each shard, reading no more than it needs."""

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """Read one unsharded tensor, in fp32 on the CPU."""
        whole = torch.empty(shape, dtype=torch.float32, device="cpu")
        self.load([Shard(mpu.Box.whole(name, shape), whole)])
        return whole

    def check(self, shapes: Shapes) -> None:  # noqa: B027
        """Raise UserError unless the files hold exactly these tensors, with these shapes."""

    def outline(self, config: ModelConfig | None = None) -> Decoder:
        """Build the model on the meta device, and check that the files match it."""
        model = outline(config or self.config)
        self.check(model.shapes)
        return model

    def build(
        self,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        config: ModelConfig | None = None,
    ) -> Decoder:
        """Load this rank's shard of the model for inference. `config` may set another context length."""
        model = self.outline(config).to(dtype).eval().requires_grad_(False)
        self.load(model.allocate(device, seed=0))
        return model

    def describe(self) -> dict[str, Any]:
        """Describe the model as JSON data."""
        return {
            "kind": "model",
            "path": str(self.path),
            "parameters": self.outline().parameter_count,
            "dtype": str(self.dtype).removeprefix("torch."),
            "tokenizer": self.tokenizer and self.tokenizer.model,
            "model": summarize_model(self.config),
        }


class CheckpointModel(StoredModel):
    """The weights of a training checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        manifest = checkpoint.manifest
        if "run" not in manifest.config:
            raise UserError(
                f"{checkpoint.path} holds a module that a script built. Load it as Trainer's load_dir."
            )
        usage = Usage.model_validate(manifest.state.get("usage", {}))
        super().__init__(checkpoint.path, stored_config(manifest.config).model, torch.float32, usage)
        self._checkpoint = checkpoint

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer((self.path / "tokenizer").absolute())

    def load(self, shards: Sequence[Shard], tick: Callable[[], None] = lambda: None) -> None:
        load_section(self._checkpoint, "model", shards, tick)


class EmaModel(CheckpointModel):
    """A checkpoint's moving average of the weights. Frozen weights and buffers are not averaged."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        if not checkpoint.entries(EMA):
            raise UserError(f"{checkpoint.path} has no moving average, since its run had no train.ema_decay.")

    def load(self, shards: Sequence[Shard], tick: Callable[[], None] = lambda: None) -> None:
        averaged = self._checkpoint.entries(EMA)
        load_section(self._checkpoint, EMA, [shard for shard in shards if shard.box.name in averaged], tick)
        super().load([shard for shard in shards if shard.box.name not in averaged], tick)


class AveragedModel(CheckpointModel):
    """The mean of several checkpoints' weights, with the config and tokenizer of the last checkpoint."""

    def __init__(self, checkpoints: Sequence[Checkpoint]) -> None:
        super().__init__(checkpoints[-1])
        self._all = checkpoints
        self.steps = [checkpoint.step for checkpoint in checkpoints]

    def load(self, shards: Sequence[Shard], tick: Callable[[], None] = lambda: None) -> None:
        for shard in shards:
            if not shard.tensor.is_floating_point():  # A buffer of integers has no mean.
                super().load([shard], tick)
                continue
            total = torch.zeros(shard.box.size, dtype=torch.float64, device="cpu")
            one = replace(shard, tensor=torch.empty_like(total, dtype=torch.float32))
            for checkpoint in self._all:
                load_section(checkpoint, "model", [one], tick)
                total += one.tensor
            shard.tensor.copy_(total / len(self._all))
