"""SentencePiece models with fairseq's ids, as in mBART: four special tokens, the pieces, then language tags."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from data_utils.errors import DataError
from data_utils.readers import read_text_file
from data_utils.tokenization.base import Tokenizer, json_bytes
from data_utils.tokenization.files import read_json
from data_utils.tokenization.resampling import Resampler
from data_utils.tokenization.sentencepiece import SentencePieceTokenizer
from data_utils.tokenization.sentencepiece_spec import sentencepiece_spec

MBART_MODEL_FILE = "sentencepiece.bpe.model"
ADDED_TOKENS_FILE = "specially_added_tokens"

_LEADING_TOKENS = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>"}  # Ids 0 to 3.
_LEADING_PIECES = ["<unk>", "<s>", "</s>"]  # SentencePiece's ids 0 to 2.
_MASK = "<mask>"


class FairseqTokenizer(Tokenizer):
    """A SentencePiece model whose ids are shifted up by one, followed by the special tokens in `added`."""

    _kind = "fairseq"

    def __init__(self, name: str, model: bytes, added: Sequence[str]) -> None:
        self._model, self._added = model, list(added)
        self._inner = inner = SentencePieceTokenizer(name, model)
        if inner.pieces[: len(_LEADING_PIECES)] != _LEADING_PIECES:
            raise DataError(
                f"The SentencePiece model of {name} does not begin with {', '.join(_LEADING_PIECES)}, as "
                "mBART's ids require. Give the .model file itself, to use its own ids."
            )
        self._tokens = [*_LEADING_TOKENS.values(), *inner.pieces[len(_LEADING_PIECES) :], *added]
        vocab = {token: number for number, token in enumerate(self._tokens)}
        self._id_of_piece = np.array([vocab[piece] for piece in inner.pieces], np.int32)
        masks = [token for token in ("[MASK]", _MASK) if token in vocab]
        roles = _LEADING_TOKENS | ({"mask": masks[0]} if masks else {})
        super().__init__(name, inner.model, vocab, [*inner.special_tokens, *added], roles)

    def resampler(self, strength: float, nbest: int) -> Resampler:
        return self._inner.resampler(strength, nbest)

    def _encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [self._id_of_piece[ids] for ids in self._inner.encode_batch(texts)]

    def _decode(self, ids: list[int]) -> str:
        tokens, piece_ids = [self._tokens[number] for number in ids], self._inner.vocab
        return "".join(
            "".join(run) if are_special else self._inner.decode(piece_ids[piece] for piece in run)
            for are_special, run in groupby(tokens, key=self._special.__contains__)
        )

    def _rules(self) -> Any:
        return [self._inner.fingerprint, self._added]

    def _settings(self) -> dict[str, Any]:
        return {"added": self._added}

    def _files(self) -> dict[str, bytes]:
        # transformers reads the tokenizer.json. It knows nothing else that would give it these ids.
        spec = sentencepiece_spec(self._model, self._tokens, self._special)
        return {MBART_MODEL_FILE: self._model, "tokenizer.json": json_bytes(spec)}


def read_added_tokens(folder: Path) -> list[str]:
    """The tokens that follow the pieces in one of YANMTT's mBART folders, in the order of their ids."""
    path = folder / ADDED_TOKENS_FILE
    tokens = read_text_file(path).replace(",", " ").split()
    if repeated := [token for token in tokens if tokens.count(token) > 1]:
        raise DataError(
            f"{path} lists {repeated[0]} twice. A token's id is its place in that list, so the later ids are "
            "in doubt. Remove the one that was added by mistake."
        )
    if _MASK not in tokens:
        tokens.append(_MASK)
    later_path = folder / "added_tokens.json"
    later_ids = read_json(later_path) if later_path.is_file() else {}
    if not all(isinstance(number, int) for number in later_ids.values()):
        raise DataError(f"{later_path} does not give each token an id. Copy it again from its source.")
    known = {*tokens, *_LEADING_TOKENS.values()}
    return tokens + [token for token in sorted(later_ids, key=later_ids.__getitem__) if token not in known]
