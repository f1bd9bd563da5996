"""SentencePiece models, run by their own library so that the ids are exactly its ids."""

import hashlib
import io
import logging
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from data_utils.errors import DataError
from data_utils.tokenization.base import Tokenizer
from data_utils.tokenization.resampling import Resampler, bpe_dropout, unigram_sampling
from data_utils.tokenization.special import settle_roles, usual_special_tokens

_log = logging.getLogger(__name__)

MODEL_FILE = "tokenizer.model"
_TRAINING_LINES = 1_000_000


def looks_like_sentencepiece(head: bytes) -> bool:
    """Whether a file starts like a SentencePiece model: with a protobuf record of a string and a score."""
    return len(head) > 4 and head[0] == head[2] == 0x0A and head[4 + head[3] : 5 + head[3]] == b"\x15"


class SentencePieceTokenizer(Tokenizer):
    _kind = "sentencepiece"

    def __init__(self, name: str, model: bytes) -> None:
        self.name, self._model = name, model
        processor = self._processor
        self._pieces = processor.id_to_piece(list(range(processor.get_piece_size())))
        self.piece_count = len(self._pieces)
        vocab = {piece: number for number, piece in enumerate(self._pieces)}
        special = {piece for piece, n in vocab.items() if processor.is_control(n) or processor.is_unknown(n)}
        role_ids = {role: getattr(processor, f"{role}_id")() for role in ("eos", "pad", "bos", "unk")}
        stated_roles = {role: self._pieces[n] for role, n in role_ids.items() if n >= 0}
        roles = settle_roles(stated_roles, vocab, special)
        if roles["eos"] not in vocab:
            vocab[roles["eos"]] = len(self._pieces)
            self._pieces.append(roles["eos"])
            _log.info("%s has no end-of-document token, so %s was added to it.", name, roles["eos"])
        super().__init__(name, "SentencePiece", vocab, special, roles)

    @property
    def pieces(self) -> list[str]:
        """The model's own pieces, in the order of their ids."""
        return self._pieces[: self.piece_count]

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_processor"}

    @cached_property
    def _processor(self) -> Any:
        import sentencepiece

        try:
            plain = sentencepiece.SentencePieceProcessor(model_proto=self._model)
            vocab = {plain.id_to_piece(number): number for number in range(plain.get_piece_size())}
            model = self._model
            for token in usual_special_tokens(vocab):
                model = _as_control(model, token)
            return plain if model == self._model else sentencepiece.SentencePieceProcessor(model_proto=model)
        except (OSError, RuntimeError, ValueError):
            raise DataError(
                f"{self.name} is a SentencePiece model that is damaged or cut off. Copy it again."
            ) from None

    def resampler(self, strength: float, nbest: int) -> Resampler:
        pieces = enumerate(self.pieces)
        scores = {piece: self._processor.get_score(n) for n, piece in pieces if piece not in self._special}
        if any(score % 1 for score in scores.values()):  # BPE's scores are negated ranks, and so integers.
            return unigram_sampling(scores, strength, nbest)
        return bpe_dropout(
            lambda left, right: -scores[left + right] if left + right in scores else None, strength
        )

    def _encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int32) for ids in self._processor.encode(texts)] if texts else []

    def _decode(self, ids: list[int]) -> str:
        special = set(self._special.values())
        return "".join(
            "".join(self._pieces[i] for i in run) if are_special else self._processor.decode(list(run))
            for are_special, run in groupby(ids, key=special.__contains__)
        )

    def _rules(self) -> Any:
        return hashlib.sha256(self._model).hexdigest()

    def _files(self) -> dict[str, bytes]:
        return {MODEL_FILE: self._model}


def train_sentencepiece(texts: Iterable[str], vocab_size: int, model_type: str) -> bytes:
    """Train a SentencePiece model on a sample of the texts' lines, and return the content of its .model file."""
    import sentencepiece

    model, lines = io.BytesIO(), (line for text in texts for line in text.splitlines())
    options: Any = {"input_sentence_size": _TRAINING_LINES, "hard_vocab_limit": False, "minloglevel": 2}
    options |= {"vocab_size": vocab_size, "model_type": model_type}
    try:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **options)
    except RuntimeError as error:
        raise DataError(
            f"SentencePiece could not train a tokenizer: {str(error).rpartition('] ')[2] or error}"
        ) from None
    return model.getvalue()


def _as_control(model: bytes, token: str) -> bytes:
    """Turn a user-defined piece (type 4), which text can match, into a control piece (type 3), which it cannot.

    The type is the byte after the piece's string and score. Changing it here spares us protobuf.
    """
    spelling = token.encode()
    if len(spelling) > 127:  # Its length would take two bytes. No marker is so long.
        return model
    record = re.escape(bytes([0x0A, len(spelling)]) + spelling) + rb"\x15....\x18"
    return re.sub(b"(?s)(" + record + rb")\x04", lambda match: match[1] + b"\x03", model, count=1)
