"""Trainer's evaluation sees each example once, and its metrics are the standard ones."""

import pytest
import sacrebleu
import torch
from torch.utils.data import DataLoader, DistributedSampler

from data_utils.tokenization import load_tokenizer
from megalm import UserError, accuracy_metric, bleu_metric, f1_macro_metric, f1_metric, rouge_metric
from tests.ranks import on_ranks
from tests.trainers import Tagger, collate, sentences, trainer

DATA = sentences(13)


def _numbers(predictions, labels, meta):
    assert len(predictions) == len(labels) == len(meta)
    return meta


def _ids(predictions, labels, tokenizer):
    return [tokenizer, predictions.is_floating_point(), list(predictions.shape)]


METRICS = [("accuracy", accuracy_metric), ("numbers", _numbers), ("bleu", _ids)]


def _evaluations(env_type):
    results, model = [], Tagger(dropout=0.5)
    fitter = trainer(
        env_type=env_type,
        batch_size=2,
        epochs=1,
        lr=0,
        tokenizer="mine",
        save_best=lambda best, found: results.append(found),
    )
    fitter.train(model, None, None, DATA[:2], DATA, METRICS, collate)
    sampler = DistributedSampler(DATA, fitter.world_size, fitter.rank)
    results.append(fitter.evaluate(DataLoader(DATA, 3, sampler=sampler, collate_fn=collate), model))
    results.append(fitter.evaluate(DataLoader([collate(DATA[:4]), collate(DATA[4:])], None), model))
    assert model.training
    return results


@pytest.mark.parametrize(
    "env_type, ranks", [("pytorch", 1), ("pytorchDDP", 2), ("pytorchDDP", 3), ("bmtrain", 3)]
)
def test_each_example_counts_once(env_type, ranks):
    batch = collate(DATA)
    output, real = Tagger()(batch["tokens"], batch["labels"]), batch["labels"] != -100
    expected = {
        "loss": pytest.approx(output["loss"].item(), rel=1e-6),
        "accuracy": pytest.approx(
            100 * (output["logits"].argmax(2) == batch["labels"])[real].float().mean().item()
        ),
        "numbers": list(range(13)),
        "bleu": ["mine", False, [13, 6]],
    }
    assert on_ranks(ranks, _evaluations, env_type) == [[expected] * 3] * ranks


@pytest.mark.parametrize("seed", range(5))
def test_classification_metrics_agree_with_scikit_learn(seed):
    from sklearn.metrics import accuracy_score, f1_score

    torch.manual_seed(seed)
    logits, labels = torch.randn(30, 6), torch.randint(5, (30,))
    assert accuracy_metric(logits, labels) == pytest.approx(100 * accuracy_score(labels, logits.argmax(1)))
    assert f1_macro_metric(logits, labels) == pytest.approx(
        f1_score(labels, logits.argmax(1), average="macro")
    )
    assert f1_metric(logits[:, :2], labels % 2) == pytest.approx(
        f1_score(labels % 2, logits[:, :2].argmax(1))
    )
    for one in (logits[:, 0], logits[:, :1]):
        assert accuracy_metric(one, labels % 2) == pytest.approx(
            100 * accuracy_score(labels % 2, one.sigmoid() >= 0.5)
        )
    with pytest.raises(UserError, match="f1_macro_metric"):
        f1_metric(logits, labels)


def test_text_metrics_agree_with_their_libraries():
    from rouge_score.rouge_scorer import RougeScorer

    texts = ["the cats are running on the mat\nthey sleep", "a dog barks at the moon all night"]
    references = ["they sleep\nthe cat runs on the mat", "the dog barks at the moon"]
    tokenizer = load_tokenizer("byte")
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(tokenizer.encode(t)).long() for t in side], True, -100)
        for side in (texts, references)
    )
    assert (
        0 < bleu_metric(ids, labels, tokenizer=tokenizer) == sacrebleu.corpus_bleu(texts, [references]).score
    )
    for ours, theirs in {"rouge-1": "rouge1", "rouge-2": "rouge2", "rouge-l": "rougeLsum"}.items():
        scores = map(RougeScorer([theirs], use_stemmer=True).score, references, texts)
        expected = 50 * sum(score[theirs].fmeasure for score in scores)
        assert rouge_metric(ids, labels, metric=ours, tokenizer=tokenizer) == pytest.approx(expected)
    logits = torch.nn.functional.one_hot(
        labels.clamp(min=0)
    ).float()  # What stands over padding does not count.
    assert bleu_metric(logits, labels, tokenizer=tokenizer) == pytest.approx(100)
