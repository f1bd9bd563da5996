"""The built-in metrics. Each takes logits or ids, and leaves out the places whose label is -100."""

from typing import Any

import torch
from torch import Tensor

from data_utils.sampling import IGNORE_INDEX
from megalm.inference import translation_scores
from megalm.runtime.errors import UserError
from megalm.runtime.extras import check_extra, import_extra

_NO_TOKENIZER = "BLEU and ROUGE score text, so Trainer needs a tokenizer."
_ROUGE = {"rouge-1": "rouge1", "rouge-2": "rouge2", "rouge-l": "rougeLsum"}


def _classes(predictions: Any, labels: Any) -> tuple[Tensor, Tensor]:
    """Both flat. One logit for each label stands for class 1 where its sigmoid is at least a half."""
    chosen, labels = torch.as_tensor(predictions), torch.as_tensor(labels)
    if chosen.is_floating_point():
        chosen = chosen >= 0 if chosen.numel() == labels.numel() else chosen.argmax(-1)
    if chosen.numel() != labels.numel():
        raise UserError(f"There are {chosen.numel()} predictions for {labels.numel()} labels.")
    scored = labels.flatten() != IGNORE_INDEX
    return chosen.flatten()[scored].long(), labels.flatten()[scored].long()


def accuracy_metric(predictions: Any, labels: Any, meta: Any = None) -> float:
    """In percent."""
    chosen, right = _classes(predictions, labels)
    return 100 * float((chosen == right).double().mean())


def _f1(chosen: Tensor, right: Tensor) -> float:
    return 2 * int((chosen & right).sum()) / max(1, int(chosen.sum() + right.sum()))


def f1_metric(predictions: Any, labels: Any, meta: Any = None) -> float:
    """Of class 1, from 0 to 1."""
    chosen, right = _classes(predictions, labels)
    if (largest := int(torch.cat([chosen, right]).max())) > 1:
        raise UserError(f"f1_metric is for the classes 0 and 1, and met {largest}. Use f1_macro_metric.")
    return _f1(chosen == 1, right == 1)


def f1_macro_metric(predictions: Any, labels: Any, meta: Any = None) -> float:
    """The mean over the classes that occur among either."""
    chosen, right = _classes(predictions, labels)
    classes = torch.cat([chosen, right]).unique().tolist()
    return sum(_f1(chosen == own, right == own) for own in classes) / len(classes)


def check_needs(method: Any, tokenizer: Any) -> None:
    """So that no training ends in what a built-in metric lacks."""
    own, options = getattr(method, "func", method), getattr(method, "keywords", {})
    if own is rouge_metric:
        check_extra("rouge_score", "rouge_metric")
    if own in (bleu_metric, rouge_metric) and options.get("tokenizer", tokenizer) is None:
        raise UserError(_NO_TOKENIZER)


def _texts(predictions: Any, labels: Any, tokenizer: Any) -> list[list[str]]:
    if tokenizer is None:
        raise UserError(_NO_TOKENIZER)
    if isinstance(predictions, Tensor) and predictions.is_floating_point():
        predictions = predictions.argmax(-1)
    if isinstance(predictions, Tensor) and isinstance(labels, Tensor) and predictions.shape == labels.shape:
        predictions = predictions.masked_fill(labels == IGNORE_INDEX, IGNORE_INDEX)
    decode = getattr(tokenizer, "DecodeIds", None) or tokenizer.decode
    return [
        [decode([token for token in map(int, row) if token != IGNORE_INDEX]) for row in side]
        for side in (predictions, labels)
    ]


def bleu_metric(predictions: Any, labels: Any, meta: Any = None, tokenizer: Any = None) -> float:
    """sacreBLEU over the whole set."""
    hypotheses, references = _texts(predictions, labels, tokenizer)
    return translation_scores(hypotheses, references)["bleu"]


def rouge_metric(
    predictions: Any, labels: Any, meta: Any = None, metric: str = "rouge-1", tokenizer: Any = None
) -> float:
    """The mean stemmed F-measure, in percent. rouge-l takes each line for a sentence."""
    if (kind := _ROUGE.get(metric)) is None:
        raise UserError(f"The metric is {metric!r}. Choose one of {', '.join(_ROUGE)}.")
    scorer = import_extra("rouge_score.rouge_scorer", "rouge_metric").RougeScorer([kind], use_stemmer=True)
    pairs = list(zip(*_texts(predictions, labels, tokenizer), strict=True))
    return 100 * sum(scorer.score(reference, text)[kind].fmeasure for text, reference in pairs) / len(pairs)
