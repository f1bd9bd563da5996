"""Tokenizers that the `tokenizers` library runs, from the contents of a tokenizer.json."""

import json
import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from data_utils.errors import DataError
from data_utils.tokenization._base import Tokenizer, json_bytes
from data_utils.tokenization._spec import Spec, added_token
from data_utils.tokenization._special import is_own_marker, settle_roles

_log = logging.getLogger(__name__)

# Settings that one release of the library writes and another leaves out, and that change no id.
_IGNORED = {"trim_offsets", "str_rep"}
_DEFAULTS = [("use_regex", True), ("split", True), ("prepend_scheme", "always")]
# Unicode reserves these code points for a program's own use, so that no text holds them.
_NOT_TEXT = "\ufdd0\ufdef"


class HuggingFaceTokenizer(Tokenizer):
    _kind = "huggingface"

    def __init__(self, name: str, spec: Spec, stated_roles: Mapping[str, str]) -> None:
        spec = {**spec, "truncation": None, "padding": None}
        if isinstance(spec.get("model"), dict) and spec["model"].get("dropout"):
            spec["model"] = {**spec["model"], "dropout": None}
        parsed = _parse(spec, name)
        vocab = parsed.get_vocab(with_added_tokens=True)
        if not vocab:
            raise DataError(f"{name} has an empty vocabulary. Train the tokenizer before saving it.")
        roles = settle_roles(stated_roles, vocab)
        if roles["eos"] not in vocab:
            vocab[roles["eos"]] = max(vocab.values()) + 1
            _log.info("%s has no end-of-document token, so %s was added to it.", name, roles["eos"])

        added = {entry["content"]: entry for entry in spec.get("added_tokens", [])}
        special = {token for token, entry in added.items() if entry["special"] or is_own_marker(token)}
        special.update(roles.values())
        for token in special:
            added[token] = {**added.get(token, added_token(token, vocab[token])), "special": True}
        entries = [{**entry, "id": vocab[token]} for token, entry in added.items()]
        self._spec = {**spec, "added_tokens": sorted(entries, key=lambda entry: entry["id"])}
        self._model_type = type(parsed.model).__name__
        super().__init__(name, vocab, special, roles)

    def __getstate__(self) -> dict[str, Any]:
        # The library's own pickle forgets `encode_special_tokens`.
        return {key: value for key, value in vars(self).items() if key not in ("_encoder", "_decoder")}

    @cached_property
    def _encoder(self) -> Any:
        # BPE builds tokens by merging, but the other models look them up, special ones included.
        spec = self._spec if self._model_type == "BPE" else _respell(self._spec, self._special)
        encoder = _parse({**spec, "post_processor": None}, self.name)
        encoder.encode_special_tokens = True
        return encoder

    @cached_property
    def _decoder(self) -> Any:
        return self._encoder if self._model_type == "BPE" else _parse(self._spec, self.name)

    def _encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._encoder.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def _decode(self, ids: list[int]) -> str:
        return self._decoder.decode(ids, skip_special_tokens=False)

    def _rules(self) -> Any:
        model = dict(self._spec["model"], type=self._model_type)
        vocab, merges = model.pop("vocab"), model.pop("merges", [])
        return {
            "vocab": self._vocab,
            "scores": [f"{score:.6g}" for _, score in vocab] if isinstance(vocab, list) else [],
            "merges": [pair.split(" ") if isinstance(pair, str) else pair for pair in merges],
            "model": _essentials(model),
            "normalizer": _essentials(self._spec.get("normalizer")),
            "pre_tokenizer": _essentials(self._spec.get("pre_tokenizer")),
            "added": _essentials([entry for entry in self._spec["added_tokens"] if not entry["special"]]),
        }

    def _files(self) -> dict[str, bytes]:
        return {"tokenizer.json": json_bytes(self._spec)}


def _parse(spec: Spec, name: str) -> Any:
    import tokenizers

    try:
        return tokenizers.Tokenizer.from_str(json.dumps(spec))
    except Exception as error:  # The library raises nothing more specific.
        cause = str(error).split(" at line ")[0]
        raise DataError(
            f"{name} is not a tokenizer that tokenizers {tokenizers.__version__} can read: {cause}. "
            "Check that its files are whole and belong together."
        ) from None


def _respell(spec: Spec, special: Mapping[str, int]) -> Spec:
    """The same tokenizer, with its special tokens spelled so that no text matches them."""

    def hide(token: str) -> str:
        return _NOT_TEXT + token if token in special else token

    model = dict(spec["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [(hide(token), score) for token, score in model["vocab"]]
    else:
        model["vocab"] = {hide(token): number for token, number in model["vocab"].items()}
        model["unk_token"] = hide(model["unk_token"])
    added = [{**entry, "content": hide(entry["content"])} for entry in spec["added_tokens"]]
    return {**spec, "model": model, "added_tokens": added}


def _essentials(value: Any) -> Any:
    """Settings without those that are unset or at their default."""
    if isinstance(value, list):
        return [_essentials(item) for item in value]
    if isinstance(value, dict):
        if value.get("type") == "Metaspace" and "add_prefix_space" in value:
            value = dict(value)
            value.setdefault("prepend_scheme", "always" if value["add_prefix_space"] else "never")
            del value["add_prefix_space"]
        return {
            key: _essentials(item)
            for key, item in value.items()
            if item and key not in _IGNORED and (key, item) not in _DEFAULTS
        }
    return value
