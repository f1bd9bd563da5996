"""From a SentencePiece model to the contents of a tokenizer.json."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from data_utils.tokenization.spec import Spec, make_spec


def is_bpe(model: bytes) -> bool:
    trainer = _parsed(model).trainer_spec
    return bool(trainer.model_type == trainer.BPE)


def sentencepiece_spec(model: bytes, tokens: Sequence[str], special: Mapping[str, int]) -> Spec:
    """A tokenizer.json that cuts text as the model does, and numbers the pieces as `tokens` lists them."""
    proto = _parsed(model)
    rules = proto.normalizer_spec
    normalizers: list[Spec] = []
    if rules.precompiled_charsmap:
        charsmap = base64.b64encode(rules.precompiled_charsmap).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": charsmap})
    if rules.remove_extra_whitespaces:
        normalizers.append({"type": "Replace", "pattern": {"Regex": r"\A +| +\z| (?= )"}, "content": ""})
    spaces = {
        "type": "Metaspace",
        "replacement": "\u2581",
        "prepend_scheme": "always" if rules.add_dummy_prefix else "never",
        "split": proto.trainer_spec.split_by_whitespace,
    }
    decoders = [{"type": "ByteFallback"}, spaces]
    return make_spec(
        subword_model(model, tokens),
        special,
        normalizer={"type": "Sequence", "normalizers": normalizers},
        pre_tokenizer=spaces,
        decoder={"type": "Sequence", "decoders": decoders},
    )


def subword_model(model: bytes, tokens: Sequence[str]) -> Spec:
    """The "model" part of a tokenizer.json: BPE or unigram, whichever SentencePiece trained."""
    proto = _parsed(model)
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    unknown, byte_fallback = proto.trainer_spec.unk_piece, proto.trainer_spec.byte_fallback
    if not is_bpe(model):
        return {
            "type": "Unigram",
            "unk_id": tokens.index(unknown),
            "byte_fallback": byte_fallback,
            "vocab": [[token, scores.get(token, 0.0)] for token in tokens],
        }
    # SentencePiece merges the two neighbours that make the piece with the best score.
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return {
        "type": "BPE",
        "unk_token": unknown,
        "fuse_unk": True,
        "byte_fallback": byte_fallback,
        "vocab": {token: number for number, token in enumerate(tokens)},
        "merges": merges,
    }


def _parsed(model: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]
