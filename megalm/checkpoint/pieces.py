"""One rank's part of a checkpoint: which boxes it writes, and into which safetensors files."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megalm.checkpoint.manifest import describe_file
from megalm.contracts import Shard
from mpu import Box

# A file is put together in memory, partly under the GIL. From 32 MiB, glibc maps fresh pages for each one,
# which makes that six times slower.
_FILE_BYTES = 30 * 2**20
_OPEN_FILES = 8


@dataclass(frozen=True)
class Piece:
    section: str
    box: Box
    tensor: Tensor


def own_pieces(shards: Mapping[str, Sequence[Shard]]) -> list[Piece]:
    """The pieces that this rank writes. Ranks with copies of a shard divide its pieces by a hash of their names."""
    return [
        piece
        for section, members in shards.items()
        for shard in members
        for piece in _cut(section, shard)
        if zlib.crc32(f"{piece.box.name}{piece.box.offset}".encode()) % shard.copies == shard.copy
    ]


def _cut(section: str, shard: Shard) -> Iterator[Piece]:
    box, tensor = shard.box, shard.tensor
    if tensor.nbytes <= _FILE_BYTES:
        if tensor.numel():
            yield Piece(section, box, tensor)
        return
    rows = max(1, _FILE_BYTES // (math.prod(box.size[1:]) * tensor.itemsize))
    for start in range(0, len(tensor), rows):
        part = tensor[start : start + rows]
        yield Piece(
            section, replace(box, offset=(box.offset[0] + start, *box.offset[1:]), size=part.shape), part
        )


class Snapshot:
    """Copies pieces to CPU memory, so that training can go on while they are written. It reuses its buffers."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[Any, ...], Tensor] = {}

    def take(self, pieces: Sequence[Piece]) -> list[Piece]:
        copies = []
        for piece in pieces:
            tensor, key = piece.tensor, (piece.section, piece.box, piece.tensor.dtype)
            if key not in self._buffers:
                self._buffers[key] = torch.empty(
                    tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
                )
            copies.append(replace(piece, tensor=self._buffers[key].copy_(tensor, non_blocking=True)))
        if any(piece.tensor.is_cuda for piece in pieces):
            torch.cuda.synchronize()
        return copies


def write_pieces(
    folder: Path, rank: int, pieces: Sequence[Piece], tick: Callable[[], None]
) -> dict[str, Any]:
    """Write this rank's files under `folder`, and return their entries for the manifest."""
    tensors: dict[str, dict[str, Any]] = {}
    files = {}
    for section in dict.fromkeys(piece.section for piece in pieces):
        groups = _group_into_files([piece for piece in pieces if piece.section == section])
        (folder / section).mkdir(exist_ok=True)
        for number, group in enumerate(groups, start=1):
            path = _write_file(folder / section, rank, number, len(groups), group)
            boxes = {name: {"offset": p.box.offset, "size": p.box.size} for name, p in group.items()}
            files[f"{section}/{path.name}"] = {**describe_file(path), "boxes": boxes}
            for name, piece in group.items():
                dtype = str(piece.tensor.dtype).removeprefix("torch.")
                tensors.setdefault(section, {})[name] = {"shape": piece.box.shape, "dtype": dtype}
            tick()
    return {"tensors": tensors, "files": files}


def _group_into_files(pieces: Sequence[Piece]) -> list[dict[str, Piece]]:
    """Pack pieces into files. A file holds each name only once, and under ZeRO a rank has several boxes of a tensor."""
    groups: list[dict[str, Piece]] = []
    used: list[int] = []
    for piece in pieces:
        name, size = piece.box.name, piece.tensor.nbytes
        recent = range(max(0, len(groups) - _OPEN_FILES), len(groups))
        fits = (n for n in recent if name not in groups[n] and used[n] + size <= _FILE_BYTES)
        if (number := next(fits, len(groups))) == len(groups):
            groups.append({})
            used.append(0)
        groups[number][name] = piece
        used[number] += size
    return groups


def _write_file(folder: Path, rank: int, number: int, count: int, group: Mapping[str, Piece]) -> Path:
    # Through torch.distributed.checkpoint's writer, so that its reader opens the result. Its `save` is
    # left out: that plans with pickled collectives, and takes a plain shard for the whole tensor.
    from torch.distributed.checkpoint import DefaultSavePlanner, HuggingFaceStorageWriter
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

    items = []
    for name, piece in group.items():
        chunk = ChunkStorageMetadata(torch.Size(piece.box.offset), torch.Size(piece.box.size))
        data = TensorWriteData(chunk, TensorProperties(piece.tensor.dtype), torch.Size(piece.box.shape))
        items.append(WriteItem(MetadataIndex(name), WriteItemType.SHARD, tensor_data=data))
    planner = DefaultSavePlanner()
    planner.state_dict = _standalone({name: piece.tensor for name, piece in group.items()})
    numbers = {**dict.fromkeys(group, number), "": count}  # The largest number gives "-of-N" in the name.
    plan = SavePlan(items, storage_data={"shard_index": rank + 1, "fqn_to_index_mapping": numbers})
    writer = HuggingFaceStorageWriter(str(folder), save_distributed=True)
    writer.per_thread_copy_ahead = 0  # Or it would use a CUDA stream, from a thread that has no device set.
    return folder / writer.write_data(plan, planner).wait()[0].storage_data.relative_path


def _standalone(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, as the step counts of a fused layer's parts do."""
    apart, seen = {}, set()
    for name, tensor in tensors.items():
        whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        copy = not whole or tensor.data_ptr() in seen
        apart[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=copy)
        seen.add(tensor.data_ptr())
    return apart
