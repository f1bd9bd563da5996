"""Seeding, saving and restoring the global random generators, which users' own modules and datasets draw from."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

import mpu

_STREAM = "stream."


def seed_all(seed: int) -> None:
    """Seed Python's, NumPy's and torch's generators, and the model-parallel RNG stream."""
    seed_host(seed)
    mpu.model_parallel_seed(seed % 2**62)


def seed_host(seed: int) -> None:
    """Seed only the CPU generators, which is fast and never touches a GPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def torch_states() -> dict[str, Tensor]:
    streams = mpu.get_rng_tracker().get_states()
    return {"torch": mpu.get_rng_state(), **{_STREAM + name: state for name, state in streams.items()}}


def all_states() -> dict[str, Tensor]:
    """Return `torch_states` and the states of Python's and NumPy's generators, all as tensors."""
    _, words, normal = random.getstate()
    legacy: Any = np.random.get_state()
    numbers = {"python": [*words, np.nan if normal is None else normal], "numpy": [*legacy[1], *legacy[2:]]}
    tensors = {name: torch.from_numpy(np.array(values, np.float64)) for name, values in numbers.items()}
    return torch_states() | tensors


def set_states(states: Mapping[str, Tensor]) -> None:
    """Restore what `torch_states` or `all_states` returned."""
    mpu.set_rng_state(states["torch"])
    streams = {name.removeprefix(_STREAM): states[name] for name in states if name.startswith(_STREAM)}
    mpu.get_rng_tracker().set_states(streams)
    if "python" in states:
        *words, normal = states["python"].tolist()
        random.setstate((3, tuple(map(int, words)), None if np.isnan(normal) else normal))
        *words, position, has_normal, normal = states["numpy"].tolist()
        np.random.set_state(("MT19937", np.array(words, np.uint32), int(position), int(has_normal), normal))


@contextmanager
def preserved() -> Iterator[None]:
    """Restore all generators on exit, so that draws inside the block do not affect later ones."""
    python, numpy, states = random.getstate(), np.random.get_state(), torch_states()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        set_states(states)


def seed_replica(seed: int, step: int) -> None:
    """Seed by data-parallel rank and step, so that a tensor group draws alike and a resume repeats no draws."""
    seed_all(mpu.make_key(seed, "replica", mpu.get_data_parallel_rank(), step) % 2**62)


def dropout_keys(seed: int, step: int, first_row: int, rows: int) -> tuple[Tensor, Tensor]:
    """Return, on the CPU, the dropout key of each of these rows of the global batch, and one shared by all rows."""
    key = torch.tensor(mpu.make_key(seed, "dropout", step), device="cpu")
    return mpu.index_keys(key, rows, first_row), mpu.fold_keys(key, 0)


def have_drawn(earlier: Mapping[str, Tensor]) -> bool:
    """Whether any generator has been used since `all_states` returned `earlier`."""
    return any(
        not state.nan_to_num().equal(earlier[name].nan_to_num()) for name, state in all_states().items()
    )
