"""What every loaded model has: a tokenizer, and a way to split work among the data-parallel ranks."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

import mpu
from data_utils.tokenization import Tokenizer
from megalm.config import ModelConfig
from megalm.convert import Usage
from megalm.runtime.errors import UserError
from megalm.runtime.world import World

_log = logging.getLogger(__name__)

_T = TypeVar("_T")
_REPORT_SECONDS = 20


def as_list(texts: str | Iterable[_T]) -> list[Any]:
    """Return a list of texts. A single string becomes a list of one, and not a list of its characters."""
    return [texts] if isinstance(texts, str) else list(texts)


def checked_pairs(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return a list of pairs. Strings are refused, since one of two characters would unpack like a pair."""
    listed = as_list(pairs)
    for number, pair in enumerate(listed, start=1):
        if isinstance(pair, str) or len(pair) != 2:
            raise UserError(f'Item {number} is {pair!r:.60}, and no pair. Give a list such as [("a", "b")].')
    return listed


class LoadedModel:
    """A model with its tokenizer. All ranks of `world` must make the same calls.

    `module` is this rank's tensor-parallel shard, and `window` is the context length in tokens.
    """

    def __init__(
        self,
        module: Any,
        tokenizer: Tokenizer,
        usage: Usage | None = None,
        world: World | None = None,
        window: int | None = None,
        *,
        config: ModelConfig | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.module = module
        self.tokenizer = tokenizer
        self.usage = usage or Usage()
        self.config: ModelConfig = config or module.config
        self.device = device or next(module.parameters()).device
        positions = self.config.max_positions or 0
        self.window = positions if window is None else window
        if self.window < 1 or (self.config.has_position_table and self.window > positions):
            raise UserError(f"The window is {window}, and the model has {positions} positions.")
        self._world = world
        self._replicas = mpu.get_data_parallel_world_size() if world else 1
        self._last_logged = time.monotonic()

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize as transformers does: special tokens in the text are recognised, and none are added."""
        return self._checked_ids(self.tokenizer.encode_batch(texts, parse_special=True))

    def _checked_ids(self, encoded: Sequence[np.ndarray]) -> list[list[int]]:
        largest = max((int(ids.max()) for ids in encoded if len(ids)), default=0)
        if largest >= (size := self.config.vocab_size or 0):
            raise UserError(
                f"The tokenizer gives the id {largest}, outside the model's vocabulary of {size}."
            )
        return [ids.tolist() for ids in encoded]

    @property
    def _unused_ids(self) -> range:
        """The ids that only pad the model's vocabulary. They must never be generated."""
        return range(self.tokenizer.vocab_size, self.config.vocab_size or 0)

    def _global_batch_size(self, batch_size: int) -> int:
        if batch_size < 1:
            raise UserError(f"The batch size is {batch_size}, but it must be at least 1.")
        return batch_size * self._replicas

    def _on_each_replica(self, items: Sequence[_T], work: Callable[[Sequence[_T]], Any]) -> list[Any]:
        """Deal `items` out to the data-parallel replicas, and return the JSON result of each one's `work(share)`."""
        if self._world is None or self._replicas == 1:
            return [work(items)]
        share = items[mpu.get_data_parallel_rank() :: self._replicas]
        by_rank = self._world.gather(self._world.each(lambda: work(share)))
        return by_rank[:: mpu.get_model_parallel_world_size()]

    def _map_over_replicas(self, items: Sequence[_T], work: Callable[[Sequence[_T]], list[Any]]) -> list[Any]:
        """Return `work(items)`, one JSON value per item. Each replica does a share, and all get every result."""
        shares = self._on_each_replica(items, work)
        return [shares[number % self._replicas][number // self._replicas] for number in range(len(items))]

    def _log_progress(self, done: int, total: int) -> None:
        if self._world:
            self._world.tick()
        if time.monotonic() - self._last_logged > _REPORT_SECONDS:
            self._last_logged = time.monotonic()
            _log.info("%.0f%% done.", 100 * done / total)
