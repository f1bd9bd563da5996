"""Modules and scripts that are less plain than a stack of layers."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from megalm import Trainer, UserError, accuracy_metric, bleu_metric
from megalm.runtime.errors import RunFailed
from tests.ranks import on_ranks
from tests.runs import tensors
from tests.trainers import Tagger, collate, sentences, trainer

DATA = sentences(8)


class _Heads(nn.ModuleList):
    def forward(self, x):
        return {"loss": [head(x) for head in self][torch.distributed.get_rank()].square().mean()}


def _different_heads(env_type):
    model = _Heads([nn.Sequential(nn.Linear(2, 2)) for _ in range(2)])
    with pytest.raises(UserError, match=r"0\.0\.bias takes part in the loss of only some ranks"):
        trainer(env_type=env_type, epochs=1).train(model, train_dataset=[{"x": torch.ones(2)}] * 2)


@pytest.mark.parametrize("env_type", ["deepspeed", "bmtrain"])
def test_ranks_that_train_different_parameters_are_refused_where_they_cannot_be_summed(env_type):
    on_ranks(2, _different_heads, env_type)


class _Regressor(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
        self.register_buffer("exact", torch.tensor(0.1234567))
        self.facts = {"name": "mine"}

    def forward(self, x, labels):
        assert (labels == 1001.7).all() and self.exact == 0.1234567
        return {"loss": F.mse_loss(super().forward(x).float().flatten(), labels / 1000)}


class _OwnStep(Trainer):
    def forward_step(self, data, model, mems):
        assert model.facts["name"] == "mine"
        return super().forward_step(data, model, mems)


def _regress(env_type, half):
    fitter = _OwnStep(
        env_type=env_type, bf16=half, batch_size=2, epochs=2, save_dir=None, tensorboard_dir=None
    )
    data = [{"x": torch.randn(2), "labels": torch.tensor(1001.7)} for _ in range(12)]
    data[0]["x"][0] = math.nan
    fitter.train(model := _Regressor(), train_dataset=data, valid_dataset=data[1:])
    assert math.isfinite(fitter.best_score) and model[1].num_batches_tracked == 4
    return torch.rand(()).item()


@pytest.mark.parametrize("env_type, half", [("pytorchDDP", False), ("deepspeed", True), ("bmtrain", True)])
def test_batch_norms_buffers_and_labels_come_through_half_precision_and_a_skipped_update(env_type, half):
    first, second = on_ranks(2, _regress, env_type, half)
    assert first == second  # The script draws alike again.


def _failing_metric(folder):
    fitter = trainer(env_type="pytorchDDP", epochs=1, save_dir=folder)
    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        fitter.train(model := Tagger(), None, None, DATA, DATA, [("mine", lambda p, labels: 1 / 0)], collate)
    return model.table.weight


def test_a_failing_metric_does_not_cost_the_weights(tmp_path):
    trained = on_ranks(2, _failing_metric, tmp_path)[0]
    assert torch.equal(tensors(tmp_path / "4")["table.weight"], trained)
    with pytest.raises(UserError, match="needs a tokenizer"):
        trainer(epochs=1).train(Tagger(), metric_methods=[("bleu", bleu_metric)])


class _Choices(nn.Linear):
    """It weighs its classes, so its count is no whole number."""

    def forward(self, scores, labels):
        weights = torch.tensor([0.3, 0.1, 0.2])[: scores.shape[1]]
        return {
            "loss": F.cross_entropy(scores, labels, weights),
            "logits": scores,
            "num_items": weights[labels].sum(),
        }


class _Negating(DataLoader):
    def __iter__(self):
        return (batch | {"scores": -batch["scores"]} for batch in super().__iter__())


def test_a_loaders_own_class_ragged_choices_and_a_fractional_count():
    data = [
        {"scores": torch.tensor([1.0, 2]), "labels": 0},
        {"scores": torch.tensor([3.0, 1, 2]), "labels": 1},
    ]
    fitter = trainer()
    fitter.metric_methods = [("accuracy", accuracy_metric)]
    losses = [F.cross_entropy(-row["scores"], torch.tensor(row["labels"])).item() for row in data]
    expected = {"loss": pytest.approx(0.75 * losses[0] + 0.25 * losses[1]), "accuracy": 100}
    assert fitter.evaluate(_Negating(data), _Choices(1, 1)) == expected


@pytest.mark.slow
def test_a_classifier_around_a_causal_model_keeps_its_labels():
    from transformers import GPT2Config, GPT2LMHeadModel

    class Classifier(nn.Sequential):
        def forward(self, input_ids, labels):
            return {"loss": F.cross_entropy(self[0](input_ids).logits[:, -1], labels)}

    model = Classifier(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=5))).eval()
    ids, labels = torch.randint(5, (3, 4)), torch.tensor([0, 1, 2])
    data = [{"input_ids": row, "labels": label} for row, label in zip(ids, labels, strict=True)]
    assert trainer(batch_size=2).evaluate(data, model)["loss"] == pytest.approx(
        model(ids, labels)["loss"].item()
    )


def test_the_best_of_another_folder_is_linked_and_resume_can_be_declined(tmp_path):
    def run(name, **options):
        fitter = trainer(save_dir=tmp_path / name, lr=0, eval_interval=4, **options)
        fitter.train(Tagger(), None, None, DATA, DATA, collate_fn=collate)
        return (tmp_path / name / "latest_iteration.txt").read_text()

    assert run("first", epochs=1) == "8\t4"
    assert run("longer", epochs=2, load_dir=tmp_path / "first") == "16\t4"
    assert (tmp_path / "longer/4/manifest.json").exists()
    assert run("anew", epochs=1, load_dir=tmp_path / "first", resume=False) == "16\t12"
