"""Scores of translations against references, by sacrebleu."""

from collections.abc import Sequence
from typing import Any


def translation_scores(
    hypotheses: Sequence[str], references: Sequence[str], tokenizer: str = "13a", lowercase: bool = False
) -> dict[str, Any]:
    """ "bleu" and "chrf", and the "signature" that says how BLEU was counted."""
    from sacrebleu.metrics import BLEU, CHRF

    bleu = BLEU(lowercase=lowercase, tokenize=tokenizer, force=True)
    return {
        "bleu": bleu.corpus_score(hypotheses, [references]).score,
        "chrf": CHRF(lowercase=lowercase).corpus_score(hypotheses, [references]).score,
        "signature": str(bleu.get_signature()),
    }
