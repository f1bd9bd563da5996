"""The mp_rank_NN checkpoints of the early Megatron-LM and Chinese-Transformer-XL, at any model-parallel size."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data_utils.readers import read_text_file
from megalm.checkpoint import is_run
from megalm.config import ModelConfig
from megalm.contracts import Shard
from megalm.convert.pickles import load_tensors
from megalm.convert.published import Usage
from megalm.convert.stored import Shapes, StoredModel
from megalm.runtime.errors import UserError

TRACKER = "latest_checkpointed_iteration.txt"

_RANK_FILES = ("mp_rank_*_model_states.pt", "mp_rank_*/model_optim_rng.pt")
_FUSED = ("attention.query", "attention.key", "attention.value")
_NAMES = {
    "embedding.tokens": "word_embeddings",
    "embedding.positions.content_bias": "transformer.r_w_bias",
    "embedding.positions.distance_bias": "transformer.r_r_bias",
    "embedding.positions": "transformer.position_embeddings",
    "final_norm": "transformer.final_layernorm",
    "blocks": "transformer.layers",
    "attention_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
    "attention.positions.relative": "attention.relative",
    "attention.output": "attention.dense",
    "feed_forward.up": "mlp.dense_h_to_4h",
    "feed_forward.output": "mlp.dense_4h_to_h",
}
_SPLIT_BY_ROW = re.compile(r"word_embeddings|r_[wr]_bias|query_key_value|relative|h_to_4h")
_SPLIT_BY_COLUMN = re.compile(r"(dense|4h_to_h)\.weight")
_DEFAULT_LENGTH = 512
_DRIFT = 0.01  # How far the ranks' copies of a tensor may differ, relative to its largest value.


def _rank_files(folder: Path) -> list[Path]:
    return [path for pattern in _RANK_FILES for path in folder.glob(pattern)]


def find_iteration(path: Path) -> Path | None:
    """Return the folder of the mp_rank files, which is `path` or the one that its tracker file names, or None."""
    if _rank_files(path):
        return path
    if not (path / TRACKER).is_file() or is_run(path):
        return None
    name = read_text_file(path / TRACKER).strip()
    if not re.fullmatch(r"[0-9]{1,18}|release", name):
        raise UserError(f"{path / TRACKER} holds {name[:40]!r}, where an iteration or `release` belongs.")
    for folder in (name, f"iter_{name.zfill(7)}"):
        if _rank_files(path / folder):
            return path / folder
    raise UserError(f"{path / TRACKER} names {name}, and {path / name} has no mp_rank files.")


def saved_iteration(folder: Path) -> int:
    """Return the iteration at which a folder of mp_rank files was saved. A release counts as iteration 0."""
    content = {} if folder.name == "release" else load_tensors(min(_rank_files(folder)))
    iteration = content.get("iteration", content.get("total_iters")) if isinstance(content, dict) else None
    return iteration if isinstance(iteration, int) else 0


class MegatronModel(StoredModel):
    """A folder of mp_rank files. Its config is inferred from the tensors, and `stated` has the keys that cannot be."""

    def __init__(self, path: Path, stated: Mapping[str, Any]) -> None:
        self.path = path
        numbered = {
            int(re.findall(r"mp_rank_(\d*)", str(file))[-1] or -1): file for file in _rank_files(path)
        }
        if sorted(numbered) != list(range(len(numbered))):
            raise UserError(f"{path} has the model-parallel ranks {sorted(numbered)}, so some are missing.")
        files = [load_tensors(numbered[rank]) for rank in sorted(numbered)]
        self._ranks = [_weights(content, numbered[rank]) for rank, content in enumerate(files)]
        if len(saved := {str(content.get("iteration")) for content in files}) > 1:
            raise UserError(f"The files of {path} are of different iterations: {', '.join(sorted(saved))}.")
        dtype = self._parts("word_embeddings.weight")[0].dtype
        super().__init__(path, self._infer_config(stated), dtype, Usage())

    def _parts(self, name: str) -> list[Tensor]:
        parts = [weights.get(name) for weights in self._ranks]
        if any(part is None or not part.dim() or part.shape != parts[0].shape for part in parts):  # type: ignore[union-attr]
            raise UserError(
                f"In {self.path}, the tensor {name} is missing, or differs in shape between the ranks."
            )
        return parts  # type: ignore[return-value]

    def _infer_config(self, stated: Mapping[str, Any]) -> ModelConfig:
        ranks, names = len(self._ranks), self._ranks[0]
        table = self._parts("word_embeddings.weight")[0]
        up = self._parts("transformer.layers.0.mlp.dense_h_to_4h.weight")[0]
        width = self._parts("transformer.layers.0.attention.dense.weight")[0].shape[-1]
        if width * ranks != table.shape[-1]:
            raise UserError(
                f"{self.path} has the files of {ranks} model-parallel rank(s), and its tensors were split over "
                f"{table.shape[-1] // max(width, 1)}. Copy the missing ones."
            )
        shape = {key: stated[key] for key in ("heads", "norm_eps") if key in stated} | {
            "layers": sum(name.endswith(".input_layernorm.weight") for name in names),
            "hidden": table.shape[-1],
            "ffn_hidden": len(up) * ranks,
            "vocab_size": len(table) * ranks,
        }
        if "transformer.r_w_bias" in names:
            length = stated.get("attention_span", _DEFAULT_LENGTH)
            shape |= {
                "arch": "transformer_xl",
                "heads": len(self._parts("transformer.r_w_bias")[0]) * ranks,
                "max_positions": length,
                "attention_span": length,
                "memory": stated.get("memory", length),
            }
        elif "heads" in shape:
            shape["max_positions"] = len(self._parts("transformer.position_embeddings.weight")[0])
        else:
            raise UserError(
                f"{self.path} does not tell its number of attention heads. Give it as model.heads, or to "
                "`megalm import` as --heads."
            )
        try:
            config = ModelConfig.model_validate(shape)
            config.check_shape()
        except ValueError as error:
            raise UserError(f"{self.path} makes no model: {str(error).splitlines()[0]}.") from None
        if config.heads % ranks:
            raise UserError(
                f"{self.path} was split over {ranks} ranks, so it cannot have {config.heads} heads."
            )
        return config

    def _pieces(self, ours: str) -> tuple[str, list[Tensor], int]:
        """Return a tensor's name in Megatron-LM, the ranks' shards of it, and the axis along which they are joined."""
        name = re.sub(r"attention\.(query|key|value)\.", "attention.query_key_value.", ours)
        for old, new in _NAMES.items():
            name = name.replace(old, new)
        parts = self._parts(name)
        for third, projection in enumerate(_FUSED):
            if f"{projection}." in ours:
                parts = [part.tensor_split(3)[third] for part in parts]
        if _SPLIT_BY_COLUMN.search(name):
            return name, parts, -1
        parts = [part.flatten() for part in parts] if name.endswith("_bias") else parts
        return name, parts if _SPLIT_BY_ROW.search(name) else parts[:1], 0

    def check(self, shapes: Shapes) -> None:
        unused = {name for name in self._ranks[0] if not name.endswith("inv_freq")}
        for ours, shape in shapes.items():
            name, parts, axis = self._pieces(ours)
            whole = list(parts[0].shape)
            whole[axis] *= len(parts)
            if whole != list(shape):
                raise UserError(
                    f"In {self.path}, {name} gives the shape {whole}, where {list(shape)} belongs."
                )
            unused.discard(name)
            # Rounding may let the copies of a replicated tensor drift a little. The first rank's is loaded.
            first, *copies = self._parts(name)
            drifted = ((copy.float() - first).abs().max() > _DRIFT * first.abs().max() for copy in copies)
            if len(parts) == 1 and any(drifted):
                raise UserError(
                    f"In {self.path}, the ranks hold different values of {name}, which should be equal."
                )
        if unused:
            raise UserError(
                f"In {self.path}, the tensor {min(unused)} has no place in a GPT-2 or Transformer-XL."
            )

    @torch.no_grad()
    def load(self, shards: Sequence[Shard], tick: Callable[[], None] = lambda: None) -> None:
        for shard in shards:
            _, parts, axis = self._pieces(shard.box.name)
            shard.tensor.copy_(shard.box.of_whole(torch.cat(parts, axis)))
            tick()


def _weights(content: Any, path: Path) -> dict[str, Tensor]:
    weights = content.get("module", content.get("model")) if isinstance(content, dict) else None
    if not isinstance(weights, dict):
        raise UserError(f"{path} has no weights under the key `module`.")
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    return {re.sub(r"^(module\.)+", "", str(name)): value for name, value in tensors.items()}
