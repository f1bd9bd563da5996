"""Trainer's folder and FlagAI's habits, and resuming with other settings."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from megalm import Callback, Trainer, UserError
from megalm.runtime.errors import RunFailed
from tests.trainers import StopAt, Tagger, collate, sentences, trainer

DATA = sentences(24)
EXACT = {"save_optim": True, "save_rng": True}
RESUME = {"load_dir": "checkpoints", "load_optim": True, "load_rng": True}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _train(data=DATA, valid=None, stop=None, **arguments):
    """With the default save_dir."""
    defaults = {"tensorboard_dir": None, "num_workers": 0, "epochs": 2, "batch_size": 4}
    fitter, model = Trainer(**defaults | EXACT | arguments), Tagger()
    fitter.train(model, None, None, data, valid, collate_fn=collate, callbacks=[StopAt(stop)])
    return fitter, model.state_dict()


def test_set_seed_is_the_seed_argument():
    def weights(fitter):
        head = nn.Linear(3, 3).weight
        fitter.train(model := Tagger(dropout=0.3), train_dataset=DATA, collate_fn=collate)
        return head, model.state_dict()

    expected = weights(trainer(seed=7, epochs=1, batch_size=8))
    reseeded = trainer(seed=1, epochs=1, batch_size=8)
    reseeded.set_seed(7)
    torch.testing.assert_close(weights(reseeded), expected, rtol=0, atol=0)
    torch.manual_seed(7)
    assert torch.equal(nn.Linear(3, 3).weight, expected[0])


def test_one_node_needs_no_hostfile(monkeypatch):
    started = []
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(
        "megalm.frontends.trainer.launching.launch_local", lambda _, ranks, **options: started.append(ranks)
    )
    arguments = {"env_type": "pytorchDDP", "hostfile": "./hostfile", "training_script": __file__}
    with pytest.raises(SystemExit):
        Trainer(num_gpus=2, **arguments)
    assert started == [2]
    with pytest.raises(UserError, match="hostfile"):
        Trainer(num_nodes=2, **arguments)


@pytest.mark.parametrize("folder", ["checkpoints", "checkpoints/checkpoints"])
def test_the_default_folder_is_not_nested_and_a_nested_one_resumes(folder):
    _, unbroken = _train(save_dir=None)
    if folder == "checkpoints":
        _train(stop=4)
    else:  # As megalm 0.1.0 laid it out.
        _train(stop=4, save_dir="nested")
        os.rename("nested", "checkpoints")
    _, resumed = _train(**RESUME)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert sorted(map(str, Path().rglob("step_*"))) == [f"{folder}/step_00000004", f"{folder}/step_00000012"]
    _train(epochs=1)
    (earlier,) = Path("checkpoints").glob("earlier-*")
    torch.testing.assert_close(_train(load_dir=earlier, save_dir=None)[1], unbroken, rtol=0, atol=0)


def test_what_others_wrote_in_save_dir_stays():
    shutil.copytree(Path(__file__).parents[2] / "released/0.1.0/stopped/gpt2", "run")
    for folder in ("run", "run/checkpoints"):
        with pytest.raises(UserError, match="step_00000004 was not saved by a Trainer"):
            _train(save_dir=folder)
    Path("checkpoints/70").mkdir(parents=True)
    torch.save({"module": Tagger().state_dict()}, "checkpoints/70/pytorch_model.bin")
    Path("checkpoints/latest_iteration.txt").write_text("70\t70")
    with pytest.raises(UserError, match=r"latest_iteration.txt another program wrote"):
        _train()
    Path("checkpoints/76").mkdir()
    _train(load_dir="checkpoints", epochs=1)
    assert [path.read_text() for path in Path("checkpoints").glob("earlier-*.txt")] == ["70\t70"]
    _train(epochs=1)
    assert Path("checkpoints/76").is_dir() and Path("checkpoints/70/pytorch_model.bin").exists()


def test_the_best_is_compared_only_on_one_validation_set():
    easy, hard = sorted(
        ([example] for example in DATA[:2]),
        key=lambda valid: trainer().evaluate(DataLoader(valid, collate_fn=collate), Tagger())["loss"],
    )
    frozen = {"lr": 0, "eval_interval": 2}
    assert _train(valid=easy, stop=2, **frozen)[0].best_iteration == 2
    _train(stop=3, **frozen, **RESUME)
    same = DataLoader(list(easy), 5, shuffle=True, collate_fn=collate)
    assert _train(valid=same, stop=4, **frozen, **RESUME)[0].best_iteration == 2
    fitter, _ = _train(valid=hard, **frozen, **RESUME)
    assert fitter.best_iteration == 6 and Path("checkpoints/2").is_dir()


def test_a_loader_with_another_batch_size_goes_on_from_the_examples_consumed():
    def loader(size):
        return DataLoader(DATA, size, shuffle=True, collate_fn=collate)

    _, unbroken = _train(loader(4), save_dir=None)
    _train(loader(4), stop=3)
    for data in (loader(5), DATA):
        with pytest.raises(UserError, match=r"trained on a DataLoader of 6 batches.*resume=False"):
            _train(data, **RESUME)
    _train(loader(2), stop=8, **RESUME)
    fitter, resumed = _train(loader(4), gradient_accumulation_steps=3, **RESUME)
    torch.testing.assert_close(resumed, unbroken)
    assert fitter.iteration == 3 + 2 * 5 + 4


def test_validation_without_targets_is_refused():
    ignored = [{"tokens": torch.tensor([1, 2]), "labels": torch.tensor([-100, -100])}]
    with pytest.raises(UserError, match="no targets"):
        trainer().evaluate(ignored, Tagger())


class _MoveFolder(Callback):
    def after_step(self, loop, result):
        if loop.progress.step == 3:
            os.rename("checkpoints", "moved")


def test_a_job_whose_folder_is_moved_saves_there_and_stops():
    _, unbroken = _train(save_dir=None)
    fitter = trainer(save_dir="checkpoints", epochs=2, batch_size=4, save_interval=3, **EXACT)
    with pytest.raises(RunFailed, match=r"saved iteration 3 in .*moved"):
        fitter.train(Tagger(), train_dataset=DATA, collate_fn=collate, callbacks=[_MoveFolder()])
    assert not os.path.exists("checkpoints")
    torch.testing.assert_close(_train(**RESUME | {"load_dir": "moved"})[1], unbroken, rtol=0, atol=0)


def test_tensorboard_never_ends_a_run():
    Path("board").write_text("a file")
    assert _train(tensorboard_dir="board", save_dir=None, log_interval=1)[0].iteration == 12
