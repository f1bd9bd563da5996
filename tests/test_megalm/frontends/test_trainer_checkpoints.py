"""What Trainer saves, loads and logs."""

import logging
import math
import os
import random
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from megalm import UserError, accuracy_metric, log_dist
from tests.ranks import on_ranks
from tests.runs import events, tensors
from tests.trainers import StopAt, Tagger, collate, sentences, trainer, whole_state

DATA = sentences(25)
EXACT = {"save_optim": True, "save_rng": True}


class _Noisy(Tagger):
    """It draws from all three generators, and keeps statistics."""

    def __init__(self, split):
        super().__init__(split, dropout=0.2)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens, labels):
        self.seen += self.training * tokens.sum()
        output = super().forward(tokens, labels)
        return output | {
            "loss": output["loss"] * (1 + self.training * (random.gauss() + np.random.randn()) / 9)
        }


def _run(folder, env_type, load, kind, loader):
    loading = {"load_dir": load, "load_optim": True, "load_rng": True} if load else {}
    split = env_type == "deepspeed+mpu"
    sizes = {"batch_size": 2, "gradient_accumulation_steps": 2, "model_parallel_size": 1 + split, "epochs": 3}
    fitter = trainer(
        env_type=env_type, save_dir=folder, save_interval=9, eval_interval=4, **sizes, **EXACT, **loading
    )
    model = _Noisy(split)
    optimizer = kind and getattr(torch.optim, kind)(model.parameters(), 0.01)
    schedule = optimizer and torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    shuffled = {
        "shuffle": True,
        "generator": torch.Generator().manual_seed(1) if loader == "seeded" else None,
    }
    data = DataLoader(DATA, 4, collate_fn=collate, **shuffled) if loader else DATA
    fitter.train(model, optimizer, schedule, data, DATA[:5], collate_fn=collate)
    return whole_state(model), [fitter.iteration, fitter.epoch, fitter.best_score, fitter.best_iteration]


@pytest.mark.parametrize(
    "env_type, ranks, kind, loader",
    [
        ("pytorch", 1, "NAdam", "seeded"),
        ("pytorch", 1, None, "plain"),
        ("pytorchDDP", 2, None, None),
        ("deepspeed", 2, "RMSprop", None),
        ("deepspeed+mpu", 2, None, None),
        ("bmtrain", 2, "NAdam", None),
    ],
)
def test_a_resume_in_mid_epoch_is_exact(tmp_path, env_type, ranks, kind, loader):
    weights, facts = on_ranks(ranks, _run, tmp_path, env_type, None, kind, loader)[0]
    middle = min(int(path.name) for path in tmp_path.glob("[0-9]*") if int(path.name) >= 9)
    again, same_facts = on_ranks(ranks, _run, tmp_path, env_type, tmp_path / str(middle), kind, loader)[0]
    torch.testing.assert_close(again, weights, rtol=0, atol=0)
    assert same_facts == facts and middle < facts[0]
    assert (tmp_path / "latest_iteration.txt").read_text() == f"{facts[0]}\t{facts[3]}"
    (earlier,) = tmp_path.glob("earlier-*")
    torch.testing.assert_close(
        tensors(earlier / str(facts[0])), tensors(tmp_path / str(facts[0])), rtol=0, atol=0
    )


def _moved(folder, env_type, stop):
    loading = {} if stop else {"load_dir": folder, "load_optim": True}
    tensor = 2 if env_type == "deepspeed+mpu" else 1
    fitter = trainer(
        env_type=env_type,
        model_parallel_size=tensor,
        batch_size=6,
        epochs=2,
        save_dir=folder,
        **EXACT,
        **loading,
    )
    fitter.train(
        model := Tagger(tensor > 1), train_dataset=DATA, collate_fn=collate, callbacks=[StopAt(stop)]
    )
    return whole_state(model)


def test_a_resume_onto_another_layout_keeps_the_run(tmp_path):
    on_ranks(2, _moved, tmp_path / "moved", "deepspeed+mpu", 3)
    moved = on_ranks(3, _moved, tmp_path / "moved", "pytorchDDP", None)[0]
    torch.testing.assert_close(moved, _moved(tmp_path / "whole", "pytorch", 99))


def test_best_and_latest_and_the_log(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("megalm"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("megalm"), "propagate", False)
    scores = iter([1, 3, 2, 2])
    options = {
        "save_dir": tmp_path,
        "tensorboard_dir": tmp_path / "board",
        "experiment_name": "mine",
        "epochs": 1,
    }
    fitter = trainer(gradient_accumulation_steps=2, eval_interval=3, log_interval=4, lr=0, **options)
    fitter.save_best = lambda best, found: max(best, next(scores))
    model = Tagger()
    model.save_config = lambda path: open(path, "w").close()
    fitter.train(model, None, None, DATA[:11], DATA[:11], [("accuracy", accuracy_metric)], collate)
    assert (tmp_path / "latest_iteration.txt").read_text() == "11\t6"
    assert sorted(int(path.parent.name) for path in tmp_path.glob("*/config.json")) == [4, 6, 11]
    tags = [
        (event.step, value.tag) for event in events(tmp_path / "board/mine") for value in event.summary.value
    ]
    assert [step for step, tag in tags if tag == "eval_metrics/accuracy"] == [4, 6, 10, 11]
    assert {tag for step, tag in tags if step == 4} == {
        "train/loss",
        "lr",
        "eval/loss",
        "eval_metrics/accuracy",
    }
    log_dist("hello", [0])
    log_dist("unheard", [1])
    for line in (
        r"Trainable parameters: 316\.",
        r" iteration        8/      11 \| elapsed time per iteration \(ms\): [\d.]+ \|"
        r" learning rate 0.000E\+00 \| loss [\d.]+E\+00 \|",
        r"time \(ms\) \| forward: [\d.]+ \| backward: [\d.]+ \| optimizer: [\d.]+",
        r" validation loss at epoch 0 \| \d\.\d{4}, accuracy \d+\.\d{3}",
        r" validation loss at final evaluate \|.*",
    ):
        assert any(re.fullmatch(line, message) for message in caplog.messages), line
    assert caplog.messages[-1] == "[Rank 0] hello"
    best = trainer(load_dir=tmp_path, load_type="best")
    best.train(Tagger(), valid_dataset=DATA, collate_fn=collate)
    assert best.iteration == 6


def test_the_logged_loss_is_the_mean_and_the_default_best_is_the_lowest(tmp_path):
    sizes = {"batch_size": 2, "gradient_accumulation_steps": 3, "log_interval": 13, "epochs": 1, "lr": 0}
    fitter = trainer(save_dir=tmp_path, tensorboard_dir=tmp_path, **sizes)
    fitter.train(Tagger(), None, None, DATA, DATA, [("accuracy", accuracy_metric)], collate)
    values = {
        value.tag: value.simple_value
        for event in events(tmp_path / "glm_large")
        for value in event.summary.value
    }
    assert values["train/loss"] == pytest.approx(values["eval/loss"]) == fitter.best_score


def test_without_a_best_the_tracker_names_the_latest(tmp_path):
    trainer(save_dir=tmp_path, epochs=1).train(Tagger(), train_dataset=DATA[:3], collate_fn=collate)
    assert (tmp_path / "latest_iteration.txt").read_text() == "3\t3"
    with pytest.raises(UserError, match="without save_optim"):
        trainer(load_dir=tmp_path, load_optim=True).train(Tagger())
    with pytest.raises(UserError, match="none of this model's weights"):
        trainer(load_dir=tmp_path).train(nn.Linear(1, 1))
    on_other_data = trainer(load_dir=tmp_path, save_dir=tmp_path, epochs=1)
    on_other_data.train(Tagger(), train_dataset=DATA[:2], collate_fn=collate)
    assert (on_other_data.iteration, on_other_data.best_score) == (5, math.inf)


class _Runs:
    def __reduce__(self):
        return open, ("ran", "w")


def test_the_older_layout_gives_its_weights_and_runs_nothing(tmp_path, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("megalm"), "handlers", [caplog.handler])
    weights = {
        f"module.{name}": value + 1 for name, value in Tagger().state_dict().items() if name != "scale"
    }
    (tmp_path / "70").mkdir()
    content = {
        "module": weights | {"extra": torch.ones(1)},
        "np_rng_state": np.random.get_state(),
        "optimizer": _Runs(),
    }
    torch.save(content, tmp_path / "70/pytorch_model.bin")
    (tmp_path / "latest_iteration.txt").write_bytes(b"\xef\xbb\xbf90\t70\r\n")
    fitter, model = trainer(load_dir=tmp_path, load_type="best"), Tagger()
    fitter.evaluate(DataLoader(DATA, collate_fn=collate), model)
    assert fitter.iteration == 70 and torch.equal(model.table.weight, weights["module.table.weight"])
    assert re.search("Missing.*scale.*Unexpected.*extra", caplog.text, re.DOTALL) and not os.path.exists(
        "ran"
    )
    for folder, message in (
        (tmp_path, "iteration 90"),
        (tmp_path / "absent", "no such folder"),
        (tmp_path.parent, "has no latest"),
    ):
        with pytest.raises(UserError, match=message):
            trainer(load_dir=folder, epochs=1).train(model, train_dataset=DATA)


class _Augmented(list):
    def __getitem__(self, number):
        return number, torch.tensor([random.randrange(11), np.random.randint(11), torch.randint(11, ())])


def test_workers_do_not_change_what_a_dataset_draws():
    models = [Tagger(), Tagger()]
    for workers, model in enumerate(models):
        trainer(batch_size=5, epochs=2, num_workers=2 * workers).train(
            model, None, None, _Augmented(DATA), collate_fn=collate
        )
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
