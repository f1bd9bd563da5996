"""Tokenizers that the `tokenizers` library runs, from the contents of a tokenizer.json."""

import json
import logging
import os
import re
from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from data_utils.errors import DataError
from data_utils.tokenization.base import Tokenizer, json_bytes
from data_utils.tokenization.resampling import Resampler, bpe_dropout, unigram_sampling
from data_utils.tokenization.spec import Spec, added_token
from data_utils.tokenization.special import OWN_ROLES, any_of, is_own_marker, settle_roles

_log = logging.getLogger(__name__)

# Settings that one release of the library writes and another leaves out, and that change no id.
_IGNORED = {"trim_offsets", "str_rep"}
_DEFAULTS = [("use_regex", True), ("split", True), ("prepend_scheme", "always")]
# Random, so that no text holds it, not even this file. It has no effect on the ids.
_NOT_TEXT = "\ufdd0" + os.urandom(8).hex()


class HuggingFaceTokenizer(Tokenizer):
    _kind = "huggingface"

    def __init__(
        self, name: str, spec: Spec, stated_roles: Mapping[str, str], more_added: Sequence[Spec] = ()
    ) -> None:
        spec = {**spec, "truncation": None, "padding": None}
        if isinstance(spec.get("model"), dict) and spec["model"].get("dropout"):
            spec["model"] = {**spec["model"], "dropout": None}
        parsed = _parse(spec, name)
        if not parsed.get_vocab_size(with_added_tokens=False):
            raise DataError(f"{name} has an empty vocabulary. Train the tokenizer before saving it.")
        added = {entry["content"]: entry for entry in spec.get("added_tokens", []) if entry["content"]}
        if missing := [entry for entry in more_added if entry["content"] not in added]:
            added |= {entry["content"]: entry for entry in sorted(missing, key=lambda entry: entry["id"])}
            parsed = _parse({**spec, "added_tokens": list(added.values())}, name)
        vocab = parsed.get_vocab(with_added_tokens=True)

        special = {token for token, entry in added.items() if entry["special"] or is_own_marker(token)}
        roles = settle_roles(stated_roles, vocab, {*added, spec["model"].get("unk_token")})
        if roles["eos"] not in vocab:
            vocab[roles["eos"]] = max(vocab.values()) + 1
            _log.info("%s has no end-of-document token, so %s was added to it.", name, roles["eos"])
        special.update(roles.values())
        for token in special:
            added[token] = {**added.get(token, added_token(token, vocab[token])), "special": True}
        entries = [{**entry, "id": vocab[token]} for token, entry in added.items()]
        self._spec = {**spec, "added_tokens": sorted(entries, key=lambda entry: entry["id"])}
        super().__init__(name, type(parsed.model).__name__, vocab, special, roles)

    def __getstate__(self) -> dict[str, Any]:
        # The library's own pickle forgets `encode_special_tokens`.
        parsed = ("_encoder", "_special_encoder", "_respelled_encoder", "_decoder")
        return {key: value for key, value in vars(self).items() if key not in parsed}

    @cached_property
    def _encoder(self) -> Any:
        # A single character stays, even as the end token: text would have no other way to spell it.
        hidden = {token for token in self._special if len(token) > 1}
        encoder = _parse({**_respell(self._spec, hidden), "post_processor": None}, self.name)
        encoder.encode_special_tokens = True
        return encoder

    @cached_property
    def _special_encoder(self) -> Any:
        if self._roles != OWN_ROLES:
            return self._decoder
        # The tokenizers that megalm trains never give the unknown token, so no model has learned it.
        return _parse({**_respell(self._spec, {OWN_ROLES["unk"]}), "post_processor": None}, self.name)

    @cached_property
    def _respelled_encoder(self) -> Any:
        """It reads a marker only after `_NOT_TEXT`."""
        spec = _respell(self._spec, set(self.markers))
        added = [
            entry | {"normalized": False} if entry["special"] else entry for entry in spec["added_tokens"]
        ]
        return _parse({**spec, "added_tokens": added, "post_processor": None}, self.name)

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        return re.compile(any_of(self.markers))

    @cached_property
    def _decoder(self) -> Any:
        return _parse(self._spec, self.name)

    @property
    def published_prefix(self) -> list[int]:
        encoding = self._decoder.encode("a")
        return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]

    def encode_parts(
        self, parts: Sequence[str], spans: Sequence[tuple[int, int]] = ()
    ) -> tuple[np.ndarray, np.ndarray]:
        # The text is encoded whole, because a segment on its own may get a space in front.
        encoder, edges = self._special_encoder, np.array(spans, np.int64).reshape(-1, 2)
        if any(map(self._marker.search, parts[::2])):
            marker_starts = np.cumsum([len(part) for part in parts])[:-1:2]
            edges += len(_NOT_TEXT) * np.searchsorted(marker_starts, edges)
            parts = [_NOT_TEXT + part if number % 2 else part for number, part in enumerate(parts)]
            encoder = self._respelled_encoder
        (encoding,) = self._encodings(encoder.encode_batch, ["".join(parts)])
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        overlaps = (starts < edges[:, 1:]) & (stops > edges[:, :1])
        return np.array(encoding.ids, np.int32), np.asarray(overlaps.any(0))

    def resampler(self, strength: float, nbest: int) -> Resampler:
        model = self._spec["model"]
        if self.model == "Unigram":
            scores = {token: score for token, score in model["vocab"] if token not in self._special}
            return unigram_sampling(scores, strength, nbest)
        if self.model != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
            return super().resampler(strength, nbest)
        ranks = {(left, right): rank for rank, (left, right) in enumerate(_merges(model))}
        return bpe_dropout(lambda left, right: ranks.get((left, right)), strength)

    def _encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return self._run(self._encoder, texts)

    def _encode_with_special(self, texts: list[str]) -> list[np.ndarray]:
        return self._run(self._special_encoder, texts)

    def _run(self, encoder: Any, texts: list[str]) -> list[np.ndarray]:
        encodings = self._encodings(encoder.encode_batch_fast, texts)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def _encodings(self, encode_batch: Any, texts: list[str]) -> list[Any]:
        try:
            return encode_batch(texts, add_special_tokens=False)
        except Exception as error:
            if type(error) is not Exception:  # The plain one is how the library blames the tokenizer.
                raise
            raise DataError(f"{self.name} cannot encode this text: {error}. Use another tokenizer.") from None

    def _decode(self, ids: list[int]) -> str:
        return self._decoder.decode(ids, skip_special_tokens=False)

    def _rules(self) -> Any:
        model = dict(self._spec["model"], type=self.model)
        merges, vocab = _merges(model), model.pop("vocab")
        model.pop("merges", None)
        return {
            "vocab": self._vocab,
            "scores": [f"{score:.6g}" for _, score in vocab] if isinstance(vocab, list) else [],
            "merges": merges,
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
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library raises a plain Exception, or a Rust panic.
        cause = str(error).split(" at line ")[0]
        raise DataError(
            f"{name} is not a tokenizer that tokenizers {tokenizers.__version__} can read: {cause}. "
            "Check that its files are whole and belong together."
        ) from None


def _respell(spec: Spec, special: Container[str]) -> Spec:
    """Return the spec with its special tokens renamed, so that no text can match them.

    `encode_special_tokens` is not enough: the model would still find them in its own vocabulary.
    """

    def hide(token: str) -> str:
        return _NOT_TEXT + token if token in special else token

    model = dict(spec["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [(hide(token), score) for token, score in model["vocab"]]
    else:
        model["vocab"] = {hide(token): number for token, number in model["vocab"].items()}
        if model.get("unk_token"):
            model["unk_token"] = hide(model["unk_token"])
    if "merges" in model:
        cut = len(model.get("continuing_subword_prefix") or "")
        model["merges"] = [
            (left, right)
            for left, right in _merges(model)
            if left not in special and right not in special and left + right[cut:] not in special
        ]
    added = [{**entry, "content": hide(entry["content"])} for entry in spec["added_tokens"]]
    return {**spec, "model": model, "added_tokens": added}


def _merges(model: Spec) -> list[list[str]]:
    """Return the merges as pairs. Older files store each merge as one string."""
    return [pair.split(" ") if isinstance(pair, str) else pair for pair in model.get("merges", [])]


def _essentials(value: Any) -> Any:
    """Return the settings without those that are unset or at their default."""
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
