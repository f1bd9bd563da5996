"""Calling each metric method once, on the predictions, labels and meta of a whole set."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data_utils.sampling import IGNORE_INDEX
from megalm.frontends.modules import shift_of
from megalm.frontends.trainer.metrics import check_needs
from megalm.runtime.errors import UserError

MetricMethods = Sequence[tuple[str, Callable[..., Any]]]


def _wants_ids(name: str) -> bool:
    return "rouge" in name.lower() or "bleu" in name.lower()


class Scoring:
    """`shift` places of the labels have no prediction: a causal model's logits are for the next token."""

    def __init__(self, methods: MetricMethods, tokenizer: Any, shift: int) -> None:
        for method in methods:
            if not (isinstance(method, tuple | list) and len(method) == 2 and callable(method[1])):
                raise UserError(f"metric_methods is a list of (name, function), and holds {method!r}.")
            check_needs(method[1], tokenizer)
        if len({"loss", *(name for name, _ in methods)}) <= len(methods):
            raise UserError('Each of metric_methods needs a name of its own, and none may be "loss".')
        self._methods, self._tokenizer, self._shift = methods, tokenizer, shift

    def keep(self, data: Mapping[str, Any], output: Mapping[str, Any]) -> dict[str, Any]:
        logits, labels = output.get("logits"), data.get("labels", data.get("target_ids"))
        if logits is None:
            raise UserError("Metrics need `logits` in the model's output.")
        if labels is None:
            raise UserError("Metrics need `labels` or `target_ids` in the batch.")
        if shift := shift_of(data, self._shift):
            logits, labels = logits[:, :-shift], labels[:, shift:]
        # Copies, since a view would keep a worker's shared memory open.
        kept = {"labels": labels.to("cpu", copy=True) if isinstance(labels, Tensor) else labels}
        for name, _ in self._methods:
            if (kind := "ids" if _wants_ids(name) else "logits") not in kept:
                as_ids = kind == "ids" and logits.is_floating_point()
                kept[kind] = (logits.argmax(-1) if as_ids else logits).cpu()
        return kept | {"meta": _copied(data.get("meta"))}

    def scores(self, kept: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        whole = _joined(kept)
        found = {}
        for name, method in self._methods:
            parameters = inspect.signature(method).parameters
            takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
            offered = {"meta": whole["meta"], "tokenizer": self._tokenizer}
            options = {key: value for key, value in offered.items() if takes_any or key in parameters}
            options |= getattr(method, "keywords", {})  # Those of a partial stand.
            found[name] = _plain(
                method(whole["ids" if _wants_ids(name) else "logits"], whole["labels"], **options)
            )
        return found


def _copied(meta: Any) -> Any:
    if isinstance(meta, Mapping):
        return {key: _copied(value) for key, value in meta.items()}
    return meta.clone() if isinstance(meta, Tensor) else meta


def _joined(parts: Sequence[Any]) -> Any:
    """Batches of unequal length are padded: ids with -100, and logits with the lowest number."""
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {key: _joined([part[key] for part in parts]) for key in first}
    if not isinstance(first, Tensor):
        return [item for part in parts for item in (part if isinstance(part, list | tuple) else [part])]
    # A model that squeezes its output loses the batch axis of a batch of one.
    axes = max(1, *(part.dim() for part in parts))
    parts = [part[(None,) * (axes - part.dim())] for part in parts]
    sizes = [max(axis) for axis in zip(*(part.shape[1:] for part in parts), strict=True)]

    def padded(part: Tensor) -> Tensor:
        pads = [
            pad for size, own in zip(sizes[::-1], part.shape[:0:-1], strict=True) for pad in (0, size - own)
        ]
        filler = torch.finfo(part.dtype).min if part.is_floating_point() else IGNORE_INDEX
        return F.pad(part, pads, value=filler) if any(pads) else part

    return torch.cat([padded(part) for part in parts])


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
