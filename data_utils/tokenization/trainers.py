"""From sample text to the contents of a tokenizer.json, by BPE or by a unigram model.

Neither normalises text or puts a space before it, and both fall back on bytes, so every text decodes to
itself.
"""

import io
import json
import random
import re
from collections.abc import Sequence

from data_utils.errors import DataError
from data_utils.tokenization.sample import PASSAGE_CHARS
from data_utils.tokenization.spec import Spec, byte_level, byte_spellings, make_spec
from data_utils.tokenization.special import OWN_ROLES

# Unlike GPT-2's rule, this keeps combining marks and joiners in their word. Hindi has one at every vowel.
_LETTER = r"\p{L}\p{M}" + "\u200c\u200d"
_WORD = rf" ?[{_LETTER}]+| ?\p{{N}}{{1,3}}| ?[^\s\p{{N}}{_LETTER}]+|\s+(?!\S)|\s+"
# The order of its sums, and so the vocabulary, depends on this number. It must not follow the machine.
_UNIGRAM_THREADS = 8


def train_bpe(passages: Sequence[str], vocab_size: int, special: Sequence[str]) -> Spec:
    import tokenizers

    stage = byte_level(use_regex=False)
    stages = {"pre_tokenizer": _sequence(_split(_WORD, "Isolated"), stage), "decoder": stage}
    blank = make_spec({"type": "BPE", "vocab": {}, "merges": []}, {}, **stages)
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(blank))
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(special),
        initial_alphabet=byte_spellings(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(passages, trainer)
    learned = json.loads(tokenizer.to_str())["model"]
    model = {"type": "BPE", "vocab": learned["vocab"], "merges": learned["merges"]}
    return make_spec(model, {token: model["vocab"][token] for token in special}, **stages)


def train_unigram(passages: Sequence[str], vocab_size: int, special: Sequence[str]) -> Spec:
    """Train with SentencePiece, because the unigram trainer of `tokenizers` is not deterministic."""
    # It takes U+2581 for a space, and skips lines that hold U+2585.
    lines = [line for text in passages for line in re.split("[\n\r\t\0\u2581\u2585]", text) if line]
    # Lines that repeat in the same order make its search for substrings quadratic.
    order = random.Random(0)
    lines.sort(key=lambda _: order.random())
    pieces = _learn_pieces(lines, vocab_size, len(special))

    byte_pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    model = {
        "type": "Unigram",
        "unk_id": special.index(OWN_ROLES["unk"]),
        "byte_fallback": True,
        "vocab": [[token, 0.0] for token in (*special, *byte_pieces)] + pieces,
    }
    # A cut after its first character keeps text that spells <0x41> or </s> from being taken for that token.
    spelled = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in ("<0x", *special))
    return make_spec(
        model,
        {token: number for number, token in enumerate(special)},
        pre_tokenizer=_sequence(_split(" +", "MergedWithNext"), _split(spelled, "MergedWithPrevious")),
        decoder={"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    )


def _learn_pieces(lines: list[str], vocab_size: int, num_special: int) -> list[list[str | float]]:
    import sentencepiece

    written = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=written,
            model_type="unigram",
            vocab_size=vocab_size - num_special + 1,  # It counts an <unk> of its own.
            hard_vocab_limit=False,
            bos_id=-1,
            eos_id=-1,
            byte_fallback=True,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            max_sentence_length=4 * PASSAGE_CHARS,
            num_threads=_UNIGRAM_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            raise DataError(
                f"A unigram vocabulary of {vocab_size} has no room for the characters of this text. "
                f"Raise it to at least {int(needed[1]) + num_special - 1}, or use BPE."
            ) from None
        raise DataError(f"No unigram model could be trained ({error}). Add text, or use BPE.") from None
    model = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    return [
        # Pieces hold real spaces, so a U+2581 in the text stays what it is.
        [model.id_to_piece(number).replace("\u2581", " "), round(model.get_score(number), 4)]
        for number in range(model.get_piece_size())
        if not model.is_unknown(number) and not model.is_byte(number)
    ]


def _split(pattern: str, behavior: str) -> Spec:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _sequence(*stages: Spec) -> Spec:
    return {"type": "Sequence", "pretokenizers": list(stages)}
