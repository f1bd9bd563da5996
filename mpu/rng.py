"""Named RNG streams, for modules that draw from torch's generators inside a tensor-parallel region.

Such draws depend on the layout. `keyed_dropout` does not, and needs none of this.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from mpu.groups import get_model_parallel_rank

_MODEL_PARALLEL = "model-parallel-rng"
_MODEL_PARALLEL_OFFSET = 2718


def get_rng_state() -> Tensor:
    """The state of torch's CPU generator, followed by that of the current GPU's if there is one, as bytes."""
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_available() else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


def set_rng_state(state: Tensor) -> None:
    """Restore what `get_rng_state` returned."""
    cpu_bytes = len(torch.get_rng_state())
    torch.set_rng_state(state[:cpu_bytes].clone())
    if len(state) > cpu_bytes and torch.cuda.is_available():
        torch.cuda.set_rng_state(state[cpu_bytes:].clone())


class RNGTracker:
    """Holds RNG streams by name, as Megatron's CUDA RNG tracker does, for both the CPU and the GPU."""

    def __init__(self) -> None:
        self._states: dict[str, Tensor] = {}
        self._seeds: set[int] = set()

    def reset(self) -> None:
        """Remove all streams."""
        self._states, self._seeds = {}, set()

    def get_states(self) -> dict[str, Tensor]:
        """Return the state of each stream by name."""
        return dict(self._states)

    def set_states(self, states: Mapping[str, Tensor]) -> None:
        """Replace all streams with what `get_states` returned."""
        self._states = dict(states)

    def add(self, name: str, seed: int) -> None:
        """Create a stream. Its name and its seed must both be new."""
        if name in self._states:
            raise ValueError(f"The random stream {name!r} exists already")
        if seed in self._seeds:
            raise ValueError(f"Another random stream has the seed {seed}, and would draw the same numbers")
        self._seeds.add(seed)
        outside = get_rng_state()
        _seed_generators(seed)
        self._states[name] = get_rng_state()
        set_rng_state(outside)

    @contextmanager
    def fork(self, name: str = _MODEL_PARALLEL) -> Iterator[None]:
        """A context in which torch's generators draw from the stream `name`."""
        if name not in self._states:
            raise ValueError(f"There is no random stream {name!r}; call mpu.model_parallel_seed or add it")
        outside = get_rng_state()
        set_rng_state(self._states[name])
        try:
            yield
        finally:
            self._states[name] = get_rng_state()
            set_rng_state(outside)


_tracker = RNGTracker()


def get_rng_tracker() -> RNGTracker:
    """Return this process's RNG tracker, whose streams are saved in checkpoints."""
    return _tracker


def model_parallel_seed(seed: int) -> None:
    """Seed torch's generators alike on all tensor ranks, and the stream "model-parallel-rng" differently on each."""
    _seed_generators(seed)
    _tracker.reset()
    _tracker.add(_MODEL_PARALLEL, seed + _MODEL_PARALLEL_OFFSET + get_model_parallel_rank())


def _seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed(seed)
