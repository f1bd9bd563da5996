"""Resuming, branching and starting from another run's weights."""

import gc
import shutil

import pytest
import torch
import torch.nn.functional as F
from tensorboardX.proto import event_pb2

import mpu
from megalm.config import load_config
from megalm.runtime.errors import RunFailed, UserError
from megalm.training import Callback
from megalm.training.run import train
from tests.ranks import on_ranks
from tests.runs import (
    OTHER_TEXT,
    TEXT,
    At,
    assert_same_run,
    curve,
    failure,
    run,
    saved_steps,
    step_folder,
    tensors,
    tiny,
)


def test_a_run_goes_on_across_layouts(reference, tmp_path):
    for ranks, tensor, stop_at in [(4, 2, 5), (1, 1, 9), (3, 1, 14)]:
        assert run(tmp_path, ranks, tensor, train={"stop_at": stop_at}).status == "stopped"
    assert run(tmp_path, 4, 4).status == "finished"
    assert_same_run(tmp_path, reference)


@pytest.mark.parametrize(
    ("ranks", "tensor", "precision"),
    [(1, 1, "fp32"), (1, 1, "bf16"), (3, 1, "fp32"), (3, 1, "fp16"), (4, 2, "bf16")],
)
def test_on_an_unchanged_layout_a_resume_is_bit_for_bit(tmp_path, precision, ranks, tensor):
    settings = {"precision": precision, "steps": 12, "micro_batch": 2}
    run(tmp_path / "whole", ranks, tensor, train=settings)
    run(tmp_path / "broken", ranks, tensor, train={**settings, "stop_at": 7})
    run(tmp_path / "broken", ranks, tensor, train=settings)
    assert_same_run(tmp_path / "broken", tmp_path / "whole", tolerance=0)


def _tensorboard_steps(folder, tag):
    steps = []
    for path in (folder / "tensorboard").iterdir():
        records = path.read_bytes()
        while records:
            size = int.from_bytes(records[:8], "little")
            event, records = event_pb2.Event.FromString(records[12 : 12 + size]), records[16 + size :]
            steps += [event.step for value in event.summary.value if value.tag == tag]
    return sorted(steps)


def _fail(loop):
    raise RunFailed("power cut")


def test_after_a_crash_each_step_stands_once(reference, tmp_path):
    failure(RunFailed, tmp_path, callbacks=[At([13], _fail)], train={"save_every": 8})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 14, "lo')
    run(tmp_path, train={"save_every": 8})
    assert_same_run(tmp_path, reference, tolerance=0)
    assert _tensorboard_steps(tmp_path, "loss") == list(range(1, 21))
    assert _tensorboard_steps(tmp_path, "valid_loss") == [10, 20]


def test_a_finished_run_is_left_as_it_is_and_its_config_replays_it(reference, tmp_path):
    shutil.copytree(reference, tmp_path / "copy")
    assert run(tmp_path / "copy").status == "finished"
    assert (tmp_path / "copy/metrics.jsonl").read_bytes() == (reference / "metrics.jsonl").read_bytes()
    on_ranks(1, train, load_config(reference / "config.yaml", [f"run.dir={tmp_path / 'replay'}"]))
    assert_same_run(tmp_path / "replay", reference, tolerance=0)


@pytest.fixture
def halfway(tmp_path):
    run(tmp_path / "run", train={"stop_at": 10})
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"optim": {"lr": 1e-4}}, "optim.lr is 0.0001, and was 0.003"),
        ({"run": {"seed": 1}}, "run.seed is 1, and was 1234"),
        ({"train": {"global_batch": 4}}, "train.global_batch is 4, and was 8"),
        ({"model": {"dropout": 0}}, "model.dropout is 0.0, and was 0.1"),
        ({"data": {"train": OTHER_TEXT}}, "data.train is [bisect.py"),
        ({"model": {"layers": 3}, "run": {"allow_changes": "model"}}, "model.layers is 3, but"),
        ({"data": {"tokenizer": "char"}, "run": {"allow_changes": "data"}}, "another tokenizer (byte)"),
    ],
)
def test_a_contradiction_is_refused_and_loses_nothing(halfway, sections, words):
    before = {name: (halfway / name).read_bytes() for name in ("config.yaml", "metrics.jsonl")}
    assert words in failure(UserError, halfway, 2, **sections)
    assert before == {name: (halfway / name).read_bytes() for name in before}


def test_an_allowed_change_takes_effect(halfway, tmp_path):
    changes = {"optim": {"lr": 1e-4}, "train": {"steps": 30}}
    run(halfway, run={"allow_changes": "optim.lr"}, **changes)
    run(tmp_path / "fresh", **changes)
    assert curve(halfway, "lr")[10:] == curve(tmp_path / "fresh", "lr")[10:]


def test_other_intervals_a_longer_run_and_moved_data_are_no_contradiction(halfway, reference, tmp_path):
    moved = shutil.copy(TEXT, tmp_path / "moved.txt")
    settings = {"steps": 25, "save_every": 3, "eval_every": 7, "micro_batch": 1, "recompute": True}
    assert run(halfway, train=settings, data={"train": str(moved)}, optim={"decay_steps": 20}).step == 25
    assert curve(halfway)[:20] == pytest.approx(curve(reference), rel=1e-4)


def test_a_branch_takes_optimizer_and_data_position(halfway, reference, tmp_path):
    source = {"resume_from": str(step_folder(halfway, 10))}
    run(tmp_path / "same", 2, run=source)
    assert curve(tmp_path / "same") == pytest.approx(curve(reference)[10:], rel=1e-4)
    run(
        tmp_path / "cooled",
        run=source,
        optim={"schedule": "linear", "warmup_steps": 10},
        train={"stop_at": 12},
    )
    run(tmp_path / "cooled", run=source, optim={"schedule": "linear", "warmup_steps": 10})
    assert curve(tmp_path / "cooled", "lr") == pytest.approx([3e-4 * n for n in range(9, -1, -1)])
    assert curve(tmp_path / "cooled")[0] == curve(reference)[10]
    assert saved_steps(halfway) == [10]


class _Samples(Callback):
    """Appends the first token of each training sample of this rank to a file."""

    def __init__(self, folder):
        self.folder = folder

    def after_step(self, loop, result):
        with (self.folder / f"seen{loop.world.rank}").open("a") as file:
            for batch in loop.task.micro_batches(loop.progress.step):
                print(*batch["tokens"][:, 0].tolist(), file=file)

    def take(self):
        seen = sorted(int(word) for path in self.folder.glob("seen*") for word in path.read_text().split())
        for path in self.folder.glob("seen*"):
            path.unlink()
        return seen


def test_under_new_weights_each_source_goes_on_from_its_own_next_sample(tmp_path):
    for name, first in (("a", 33), ("b", 80)):  # Each sample is one character of its own, 16 times.
        (tmp_path / f"{name}.txt").write_text("".join(chr(first + i) * 16 for i in range(30)))

    def data(*weights):
        sources = [
            {"path": str(tmp_path / f"{n}.txt"), "weight": w} for n, w in zip("ab", weights, strict=False)
        ]
        return {"train": sources, "split": None}

    samples, settings = _Samples(tmp_path), {"global_batch": 6, "steps": 4}
    run(tmp_path / "run", 2, 1, [samples], data=data(1, 1), train={**settings, "stop_at": 2})
    assert "at weights [2.0, 1.0]" in failure(UserError, tmp_path / "run", data=data(2, 1), train=settings)
    allowed = {"allow_changes": "data.train"}
    run(tmp_path / "run", 2, 1, [samples], data=data(2, 1), train={**settings, "stop_at": 3}, run=allowed)
    run(tmp_path / "run", 3, 1, [samples], data=data(2, 1), train=settings)
    changed = samples.take()
    run(tmp_path / "a", 1, 1, [samples], data=data(1, 0), train={"global_batch": 6 + 8, "steps": 1})
    run(tmp_path / "b", 1, 1, [samples], data=data(0, 1), train={"global_batch": 6 + 4, "steps": 1})
    assert changed == samples.take()
    assert len(set(changed)) == 24


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_init_from_takes_the_weights_and_shape_alone(reference, tmp_path, precision):
    config = tiny(
        tmp_path, train={"steps": 1, "precision": precision}, optim={"lr": 0}, parallel={"tensor": 2}
    )
    config = config.model_copy(update={"model": type(config.model)(init_from=str(reference))})
    on_ranks(2, train, config)
    torch.testing.assert_close(tensors(tmp_path), tensors(reference), rtol=0, atol=0)
    assert curve(tmp_path, "step") == [1, 1]
    assert tensors(tmp_path, "optimizer")["final_norm.weight.step"] == 1


class _Draws(Callback):
    """What a user's own module would draw in step 6, from torch's generator and from the tracker."""

    def __init__(self):
        self.draws = None

    def after_step(self, loop, result):
        with mpu.get_rng_tracker().fork():
            inside = F.dropout(torch.ones(64), 0.3)
        outside = F.dropout(torch.ones(64), 0.3)
        if loop.progress.step == 6:
            self.draws = (tuple(outside.tolist()), tuple(inside.tolist()))


def _draws(config):
    train(config, callbacks=[callback := _Draws()])
    return callback.draws


def test_each_rank_resumes_its_own_generators(tmp_path):
    def draws(name, stop_at):
        return on_ranks(4, _draws, tiny(tmp_path / name, train={"stop_at": stop_at}, parallel={"tensor": 2}))

    whole = draws("whole", 6)
    draws("broken", 5)
    assert draws("broken", 6) == whole
    outside, inside = zip(*whole, strict=True)
    assert outside[0] == outside[1] != outside[2] == outside[3]
    assert len(set(inside)) == 4


def _live_bytes(config):
    def measure(loop):
        gc.collect()
        live = [
            t.untyped_storage() for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter)
        ]
        sizes.append(sum({s.data_ptr(): s.nbytes() for s in live if s.device.type == "cpu"}.values()))

    sizes = []
    train(config, callbacks=[At([config.train.stop_at], measure)])
    return sizes[0]


def test_a_resumed_run_holds_no_more_than_a_fresh_one(tmp_path):
    fresh, resumed = (on_ranks(1, _live_bytes, tiny(tmp_path, train={"stop_at": step}))[0] for step in (1, 2))
    assert resumed == pytest.approx(fresh, rel=0.02)


def test_ranks_may_load_in_turn(halfway, reference):
    run(halfway, 4, 2, checkpoint={"load_in_turn": True})
    assert_same_run(halfway, reference)


@pytest.mark.parametrize(("length", "steps"), [({"tokens": 1000}, 8), ({"epochs": 2}, 5)])
def test_a_length_in_tokens_or_epochs(tmp_path, length, steps):
    (tmp_path / "a.txt").write_text("x" * 319 + "\n")
    data = {"train": str(tmp_path / "a.txt"), "split": None}
    settings = {"steps": None, "global_batch": None, "global_tokens": 130, **length}
    assert run(tmp_path / "run", data=data, train=settings).step == steps
    assert curve(tmp_path / "run", "tokens")[-1] == steps * 128


class _Count(Callback):
    def __init__(self, by):
        self.by, self.total = by, 0

    def after_step(self, loop, result):
        self.total += self.by

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def test_two_callbacks_of_one_class_each_resume_their_own_state(tmp_path):
    for stop_at in (2, 3):
        counts = [_Count(1), _Count(10)]
        train(tiny(tmp_path, train={"stop_at": stop_at}), callbacks=counts)
    assert [count.total for count in counts] == [3, 30]
