"""A run trains for as long as was asked, on the schedule that was asked, or says why it cannot."""

import pytest

from megalm.config import load_config
from megalm.corpora import LinePosition
from megalm.runtime.errors import UserError
from megalm.training.run import check_run, set_up_afresh, train
from tests.runs import TEXT, curve, merged, step_folder, tiny, toy_pairs


@pytest.fixture
def eighty_samples(tmp_path):
    with open(TEXT, "rb") as file:
        (tmp_path / "a.txt").write_bytes(file.read(80 * 16 - 1))
    return {"train": str(tmp_path / "a.txt"), "split": None}


@pytest.mark.parametrize("length", [{"epochs": 1}, {"tokens": 80 * 16}])
@pytest.mark.parametrize(("batches", "steps"), [((20, 20), 7), ((4, 4), 15), ((20, 5), 10)])
def test_a_length_counts_what_was_consumed_at_each_batch_size(
    tmp_path, eighty_samples, length, batches, steps
):
    def job(batch, stop_at):
        settings = {"steps": None, "global_batch": batch, "stop_at": stop_at, **length}
        allowed = {"allow_changes": "train.global_batch"}
        return train(tiny(tmp_path / "run", data=eighty_samples, train=settings, run=allowed))

    job(8, 5)
    job(batches[0], 6)
    result = job(batches[1], None)
    assert (result.status, result.step) == ("finished", steps)
    assert curve(tmp_path / "run", "tokens")[-1] == 80 * 16
    assert curve(tmp_path / "run", "lr")[-1] == pytest.approx(3e-4)  # It has annealed to its floor.
    assert job(batches[1], None).step == steps


def test_an_encoder_decoders_epoch_counts_what_was_consumed(tmp_path):
    def job(batch, stop_at):
        settings = {
            "steps": None,
            "epochs": 1,
            "global_tokens": None,
            "global_batch": batch,
            "stop_at": stop_at,
        }
        own = {"data": {"mono": {}, "split": None}, "train": settings, "run": {"allow_changes": "train"}}
        return train(tiny(tmp_path / "run", **merged(toy_pairs(tmp_path), own)))

    job(6, 5)
    assert job(15, None).step == 7
    assert sum(curve(tmp_path / "run", "count/examples")) == 60


@pytest.mark.parametrize("epochs", [1, 2])
def test_an_encoder_decoders_epochs_read_each_pair_equally_often(tmp_path, epochs):
    settings = {"steps": None, "epochs": epochs, "global_tokens": None, "global_batch": 7}
    own = {"data": {"mono": {}, "split": None}, "train": settings}
    setup = set_up_afresh(tiny(tmp_path / "run", **merged(toy_pairs(tmp_path), own)))
    position = LinePosition(setup.config, setup.corpora)
    read = [number for step in range(1, setup.steps + 1) for number in position.batch(step)[1].numbers]
    assert sorted(read) == sorted([*range(60)] * epochs)


@pytest.mark.parametrize(
    ("optim", "words"),
    [
        ({"warmup_steps": 0.1}, "set optim.warmup_steps=2"),
        ({"warmup_steps": 0, "decay_steps": 0.9}, "set optim.decay_steps=18"),
        (
            {"schedule": "wsd", "warmup_steps": 10, "cooldown_steps": 15},
            "overlaps the warm-up, which leaves 10",
        ),
    ],
)
def test_a_schedule_that_would_not_be_followed_is_refused(tmp_path, optim, words):
    with pytest.raises(UserError, match=words):
        check_run(tiny(tmp_path, optim=optim), 1)


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"optim": {"schedule": "wsd", "warmup_steps": 19}}, "overlaps the warm-up"),
        ({"train": {"global_batch": None, "global_tokens": 130}}, "A step takes 128"),
    ],
)
def test_a_number_that_must_be_rounded_is_named(tmp_path, sections, words):
    assert any(words in notice for notice in set_up_afresh(tiny(tmp_path, **sections)).notices)


@pytest.mark.parametrize("schedule", [{"schedule": "constant"}, {"schedule": "wsd", "cooldown_steps": 4}])
def test_the_cool_down_recipe(tmp_path, schedule):
    train(tiny(tmp_path / "run", optim=schedule, train={"stop_at": 4}))
    recipe = ["train.steps=7", "optim.schedule=wsd", "optim.cooldown_steps=3"]
    branch = [f"run.dir={tmp_path / 'cool'}", f"run.resume_from={step_folder(tmp_path / 'run', 4)}"]
    train(load_config(tmp_path / "run", branch + recipe))
    assert curve(tmp_path / "cool", "lr") == pytest.approx([2e-3, 1e-3, 0])
