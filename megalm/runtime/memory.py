"""Measuring tensor memory, and halving a batch after running out of memory."""

import gc
import json
import logging
import math
import os
import weakref
from collections.abc import Callable
from typing import Any, Self, TypeVar
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megalm.runtime.errors import RunFailed, StartAgain
from megalm.runtime.world import World

_log = logging.getLogger(__name__)

_T = TypeVar("_T")
_LIMITS = "MEGALM_BATCH_LIMITS"
_OOM_TEXTS = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc", "ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OOM_TEXTS)


class BatchLimits:
    """Upper limits on batch sizes, learned from out-of-memory errors and keyed by the name of the batch.

    One rank of several cannot simply retry, because the others are waiting for it inside a collective. So the whole
    job restarts with the limits in its environment, and resumes from its checkpoint.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._limits: dict[str, int] = json.loads(os.environ.get(_LIMITS, "{}"))

    def size(self, name: str, wanted: int) -> int:
        return min(wanted, self._limits.get(name, wanted))

    def fit(self, name: str, wanted: int, work: Callable[[int], _T], *, smallest: int = 1) -> _T:
        """Return `work(size)`, halving the size each time that it runs out of memory."""
        while True:
            size = self.size(name, wanted)
            try:
                return work(size)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            gc.collect()  # Outside the except block, because the traceback keeps the attempt's tensors alive.
            torch.cuda.empty_cache()
            cause = f"Rank {self._world.rank} ran out of memory with a {name} of {size}"
            if size <= smallest:
                raise RunFailed(
                    f"{cause}, which is the least. Use a smaller model, or split it over more ranks."
                )
            self._limits[name] = max(smallest, math.ceil(size / 2))
            message = f"{cause}. Going on with {self._limits[name]}."
            if self._world.size > 1:
                raise StartAgain(message, {_LIMITS: json.dumps(self._limits)})
            _log.warning(message)


class TensorMemory(TorchDispatchMode):
    """Tracks the tensors created inside it, on any device. `peak` is the most bytes that they held at once.

    With `on_meta` it counts only tensors on the meta device, and otherwise only the others.
    """

    def __init__(self, *, on_meta: bool = False) -> None:
        super().__init__()
        self._on_meta = on_meta
        self.peak = self.held = 0
        self._sizes: dict[int, int] = {}

    def __enter__(self) -> Self:
        resize = torch.UntypedStorage.resize_

        def counted(storage: torch.UntypedStorage, size: int) -> Any:  # FSDP frees weights this way.
            if id(storage) in self._sizes:
                self._count(id(storage), size)
            return resize(storage, size)

        self._resizing = mock.patch.object(torch.UntypedStorage, "resize_", counted)
        self._resizing.start()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._resizing.stop()
        super().__exit__(*error)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        given = _storages((args, kwargs), self._on_meta)
        for identity, storage in _storages(result, self._on_meta).items():
            if identity not in given and identity not in self._sizes:
                self._count(identity, storage.nbytes())
                weakref.finalize(storage, self._forget, identity)
        return result

    def _count(self, identity: int, size: int) -> None:
        self.held += size - self._sizes.get(identity, 0)
        self._sizes[identity] = size
        self.peak = max(self.peak, self.held)

    def _forget(self, identity: int) -> None:
        self.held -= self._sizes.pop(identity)


def _storages(values: Any, on_meta: bool) -> dict[int, torch.UntypedStorage]:
    # A DTensor has no storage of its own.
    leaves = (getattr(leaf, "_local_tensor", leaf) for leaf in tree_leaves(values))
    dense = (x for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    return {id(storage): storage for storage in (x.untyped_storage() for x in dense if x.is_meta == on_meta)}
