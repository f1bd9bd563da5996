"""Scores of translations against references, by sacrebleu."""

import re
from collections.abc import Sequence
from typing import Any

# sacrebleu's default, 13a, splits at spaces, and so takes a whole Chinese clause for one word. Its own choices
# for Japanese and Korean need MeCab, so these are scored by characters, with the same result on every machine.
_TOKENIZER_OF_LANGUAGE = {
    **dict.fromkeys(("zh", "zho", "cmn", "yue"), "zh"),
    **dict.fromkeys(("ja", "jpn", "ko", "kor", "th", "tha", "lo", "lao", "km", "khm", "mya"), "char"),
}
_HAN = re.compile("[\u3400-\u4dbf\u4e00-\u9fff]")
# Kana, Hangul, Thai, Lao, Burmese and Khmer.
_SCORED_BY_CHARACTER = re.compile("[\u3041-\u30fa\uac00-\ud7af\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")


def bleu_tokenizer_for(references: Sequence[str], language: str | None = None) -> str:
    """Choose sacrebleu's tokenizer by the language's code, such as zh or zh_CN, or else by the references' script."""
    code = re.split("[_-]", language or "")[0].lower()
    if code in _TOKENIZER_OF_LANGUAGE:
        return _TOKENIZER_OF_LANGUAGE[code]
    text = "".join(references)
    letters = sum(map(str.isalpha, text))
    han, others = len(_HAN.findall(text)), len(_SCORED_BY_CHARACTER.findall(text))
    if han + others <= letters / 4:
        return "13a"
    return "zh" if others < han / 10 else "char"


def translation_scores(
    hypotheses: Sequence[str],
    references: Sequence[str],
    tokenizer: str = "auto",
    lowercase: bool = False,
    language: str | None = None,
) -> dict[str, Any]:
    """Return "bleu", "chrf" and sacrebleu's "signature" of how BLEU was computed.

    The tokenizer "auto" follows the target `language`, or else the script of the references.
    """
    from sacrebleu.metrics import BLEU, CHRF

    if tokenizer == "auto":
        tokenizer = bleu_tokenizer_for(references, language)
    bleu = BLEU(lowercase=lowercase, tokenize=tokenizer, force=True)
    return {
        "bleu": bleu.corpus_score(hypotheses, [references]).score,
        "chrf": CHRF(lowercase=lowercase).corpus_score(hypotheses, [references]).score,
        "signature": str(bleu.get_signature()),
    }
