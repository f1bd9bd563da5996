"""Filling a model from a stored one of another shape: which tensor comes from which, and which start fresh."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from data_utils.tokenization import Tokenizer
from megalm.config import LoadingConfig
from megalm.contracts import Shard
from megalm.convert.stored import Shapes, StoredModel
from megalm.runtime.errors import UserError

_BY_TOKEN = re.compile(r"embedding\.(tokens|head)\.")
_SHARED = re.compile(r"embedding\.(tokens|head|projection)\.")
_BLOCK = re.compile(r"(encoder\.)?(?:blocks|adaptor_layers\.(?!final)\w+)\.(\d+)\.")


def _listed(names: Iterable[str]) -> str:
    kinds = list(dict.fromkeys(re.sub(r"\b\d+\b", "N", name) for name in names))
    return ", ".join(kinds[:6]) + f" and {len(kinds) - 6} more kinds" * (len(kinds) > 6)


class Transplant:
    """Loads a stored model's tensors into a model with other `shapes`. `notices` tell the user what was left out.

    Given the (old, new) `tokenizers`, each token that both have keeps its embedding.
    """

    def __init__(
        self,
        stored: StoredModel,
        shapes: Shapes,
        loading: LoadingConfig,
        tokenizers: tuple[Tokenizer, Tokenizer] | None = None,
    ) -> None:
        self._stored, self._loading, self._theirs = stored, loading, stored.outline().shapes
        self._check_layers(shapes)
        self.notices: list[str] = []
        self._old_ids: torch.Tensor | None = None  # By new id, and -1 for a new token.
        if tokenizers is not None:
            (old, new), rows = tokenizers, self._theirs["embedding.tokens.weight"][0]
            kept = {
                n: old.vocab[token] for token, n in new.vocab.items() if old.vocab.get(token, rows) < rows
            }
            self._old_ids = torch.full(shapes["embedding.tokens.weight"][:1], -1, device="cpu")
            self._old_ids[list(kept)] = self._old_ids.new_tensor(list(kept.values()))
            self.notices.append(f"{len(kept):,} of the {new.vocab_size:,} tokens keep their rows.")
        wanted = {name: source for name in shapes if (source := self._source(name)) in self._theirs}
        misfits = [name for name, source in wanted.items() if not self._fits(name, shapes[name], source)]
        unused = [name for name in self._theirs if name not in wanted.values()]
        if (misfits or unused) and not loading.changed():
            raise UserError(
                f"{stored.path} has {_listed(misfits + unused)}, for which this model has no place of that shape. "
                "Set loading.partial=true to leave them out."
            )
        self._sources = {name: source for name, source in wanted.items() if name not in misfits}
        new_names = [name for name in shapes if name not in wanted]
        for names, what in (
            (misfits, "have another shape, and start fresh"),
            (new_names, "start fresh"),
            (unused, "are not taken"),
        ):
            self.notices += [f"{len(names)} tensor(s) {what}: {_listed(names)}."] * bool(names)

    def _check_layers(self, shapes: Shapes) -> None:
        for key, prefix in (("layers", ""), ("encoder_layers", "encoder.")):
            for pair in getattr(self._loading, key).items():
                for layer, names, whose in zip(
                    pair, (shapes, self._theirs), ("the model", self._stored.path), strict=True
                ):
                    if not any(name.startswith(f"{prefix}blocks.{layer - 1}.") for name in names):
                        raise UserError(
                            f"loading.{key} has {pair[0]}: {pair[1]}, but {whose} has no layer {layer}."
                        )

    def _source(self, name: str) -> str:
        """Return the name of the stored tensor that fills `name`, or "" if it keeps its initial values."""
        parts = {
            "embeddings": "embedding." in name,
            "encoder": name.startswith("encoder."),
            "decoder": not name.startswith("encoder.") and not _SHARED.match(name),
        }
        if any(parts[part] for part in self._loading.fresh):
            return ""
        block = _BLOCK.match(name)
        if not block or not (layers := self._loading.encoder_layers if block[1] else self._loading.layers):
            return name
        saved = layers.get(int(block[2]) + 1)
        return f"{name[: block.start(2)]}{saved - 1}{name[block.end(2) :]}" if saved else ""

    def _carries(self, name: str) -> bool:
        return self._old_ids is not None and bool(_BY_TOKEN.match(name))

    def _fits(self, name: str, shape: tuple[int, ...], source: str) -> bool:
        return shape[self._carries(name) :] == self._theirs[source][self._carries(name) :]

    def fills(self, name: str) -> bool:
        """Whether `load` overwrites all of a tensor."""
        return name in self._sources and not self._carries(name)

    def load(self, shards: Sequence[Shard], tick: Callable[[], None] = lambda: None) -> None:
        whole = [shard for shard in shards if self.fills(shard.box.name)]
        self._stored.load(
            [replace(s, box=replace(s.box, name=self._sources[s.box.name])) for s in whole], tick
        )
        for name in self._sources:
            if self._carries(name):
                table = self._stored.read(name, self._theirs[name])
                for shard in shards:
                    if shard.box.name == name:
                        assert self._old_ids is not None
                        rows = self._old_ids[shard.box.offset[0] :][: shard.box.size[0]]
                        values = replace(shard.box, offset=(0, *shard.box.offset[1:])).of_whole(table[rows])
                        known = (rows >= 0).view(-1, *[1] * (values.dim() - 1))
                        shard.tensor.copy_(values.where(known, shard.tensor.cpu()))
