"""Faults that similar frameworks are known for, in Trainer."""

import math
import os
import random
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from megalm.frontends.trainer import launching, store
from megalm.runtime.world import World
from tests.ranks import on_ranks
from tests.runs import events, tensors
from tests.trainers import Tagger, collate, sentences, trainer

DATA = sentences(8)


def test_the_seed_applies_in_one_process():
    def draws(seed):
        trainer(env_type="pytorch", seed=seed)
        return torch.rand(()).item(), np.random.rand(), random.random()

    first, again, other = map(draws, (1, 1, 2))
    assert first == again and not set(first) & set(other)


class _Given(nn.Linear):
    def forward(self, x):
        return {"loss": x.mean() + 0 * self.weight.sum()}


def _log_given_losses(folder):
    sizes = {"gradient_accumulation_steps": 2, "epochs": 1, "log_interval": 6}
    fitter = trainer(env_type="pytorchDDP", save_dir=folder, tensorboard_dir=folder / "board", **sizes)
    losses = [[1, 2, 100, 100, 3, 4], [5, 6, math.inf, 100, 7, 8]][fitter.rank]
    loader = torch.utils.data.DataLoader([{"x": torch.tensor(float(loss))} for loss in losses])
    with mock.patch.object(store, "replace_file", wraps=store.replace_file) as written:
        fitter.train(_Given(1, 1), train_dataset=loader)
    return any(call.args[0].name == "latest_iteration.txt" for call in written.call_args_list)


def test_rank_0_alone_writes_and_logs_the_mean_of_what_all_ranks_applied(tmp_path):
    assert on_ranks(2, _log_given_losses, tmp_path) == [True, False]
    (file,) = tmp_path.glob("board/*/events.*")
    values = [value for event in events(file.parent) for value in event.summary.value]
    assert [value.simple_value for value in values if value.tag == "train/loss"] == [4.5]


@pytest.mark.parametrize(("rate", "best"), [(0.05, 8), (-0.05, 3)], ids=["falling", "rising"])
def test_the_lowest_loss_is_best_whatever_the_metrics_and_the_last_evaluation_competes(tmp_path, rate, best):
    class Slope(nn.Linear):
        def forward(self, tokens, labels):
            return {"loss": self.weight.sum(), "logits": torch.zeros(*tokens.shape, 11)}

    model = Slope(1, 1, bias=False)
    metrics = [("gain", lambda *_: model.weight.item()), ("cost", lambda *_: -model.weight.item())]
    optimizer = torch.optim.SGD(model.parameters(), abs(rate), maximize=rate < 0)
    fitter = trainer(save_dir=tmp_path, epochs=1, eval_interval=3)
    fitter.train(model, optimizer, None, DATA, DATA, metrics, collate)
    assert (tmp_path / "latest_iteration.txt").read_text() == f"8\t{best}"
    assert fitter.best_score == pytest.approx(tensors(tmp_path / str(best))["weight"].item())
    assert torch.equal(tensors(tmp_path / "8")["weight"], model.weight)


def test_a_clipped_fp16_update_has_the_length_of_the_limit():
    model, first = Tagger(), Tagger()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    fitter = trainer(
        fp16=True, clip_grad=0.01, batch_size=4, gradient_accumulation_steps=2, epochs=1, warm_up=0
    )
    fitter.train(model, optimizer, None, DATA, collate_fn=collate)
    moves = [(a - b).flatten() for a, b in zip(model.parameters(), first.parameters(), strict=True)]
    assert torch.cat(moves).norm().item() == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("option", [[], ["--local-rank=0"], ["--local_rank", "0"]], ids=str)
def test_a_local_rank_option_stops_the_launch(option):
    with (
        mock.patch.dict(os.environ),
        mock.patch("sys.argv", ["train.py", *option]),
        mock.patch.object(launching, "_launch") as launch,
        mock.patch.object(launching, "_join", lambda: World(alone=True)),
    ):
        trainer(env_type="pytorchDDP")
    assert launch.called == (not option)


def test_trainer_needs_no_deepspeed(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    trainer(epochs=1).train(model := Tagger(), train_dataset=DATA, collate_fn=collate)
    assert not torch.equal(model.table.weight, Tagger().table.weight)
