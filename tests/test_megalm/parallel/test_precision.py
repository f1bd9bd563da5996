import math

import pytest
import torch

from megalm.checkpoint import open_checkpoint
from megalm.runtime.errors import RunFailed
from tests.runs import Poison, assert_same_run, curve, failure, run, saved_steps, step_folder, tensors

SHARD = "blocks.1.feed_forward.up.weight"


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.005), ("bf16", 0.02)])
@pytest.mark.parametrize(("ranks", "tensor"), [(1, 1), (4, 2)])
def test_half_precision_tracks_fp32(reference, tmp_path, precision, tolerance, ranks, tensor):
    run(
        tmp_path,
        ranks,
        tensor,
        train={"precision": precision, "micro_batch": 2},
        fp16={"initial_scale": 1024},
    )
    assert curve(tmp_path) == pytest.approx(curve(reference), rel=tolerance / 5)
    assert curve(tmp_path, "grad_norm") == pytest.approx(curve(reference, "grad_norm"), rel=tolerance)
    assert curve(tmp_path) != curve(reference)
    assert {tensor.dtype for tensor in tensors(tmp_path).values()} == {torch.float32}


def test_all_ranks_skip_one_ranks_overflow_and_carry_on(tmp_path):
    sections = {
        "train": {"precision": "fp16", "steps": 5, "save_every": 1},
        "fp16": {"initial_scale": 16, "hysteresis": 1},
        "checkpoint": {"keep_last": 0},
    }
    for stop_at in (3, None):
        sections["train"]["stop_at"] = stop_at
        run(tmp_path, 4, 2, [Poison([3], math.inf, SHARD, rank=3)], **sections)
    assert curve(tmp_path, "loss_scale") == [16, 16, 16, 8, 8]
    assert curve(tmp_path, "skipped") == ["overflow"]
    assert curve(tmp_path, "lr")[2] == curve(tmp_path, "lr")[3]
    for section in ("model", "optimizer"):
        before, after = (tensors(step_folder(tmp_path, step), section) for step in (2, 3))
        torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert not torch.equal(tensors(step_folder(tmp_path, 4))[SHARD], tensors(step_folder(tmp_path, 3))[SHARD])


def test_a_collapsed_loss_scale_ends_the_job(tmp_path):
    sections = {
        "train": {"precision": "fp16", "steps": 200, "save_every": 2},
        "fp16": {"initial_scale": 16},
        "guard": {"max_rollbacks": 1},
    }
    message = failure(RunFailed, tmp_path, 2, 1, [Poison(range(3, 201), parameter=SHARD)], **sections)
    assert f"the gradient of {SHARD} is not finite at the lowest loss scale, 1" in message
    assert "diverged at step" in message
    assert saved_steps(tmp_path)[-1] < 30
    assert all(tensor.isfinite().all() for tensor in tensors(tmp_path).values())


def test_the_loss_scaler_resumes_where_it_stood(tmp_path):
    fp16, poison = {"initial_scale": 64, "window": 6, "hysteresis": 2}, [Poison([2, 3, 11], math.inf, SHARD)]
    run(tmp_path / "whole", 2, 1, poison, train={"precision": "fp16"}, fp16=fp16)
    run(tmp_path / "broken", 2, 1, poison, train={"precision": "fp16", "stop_at": 6}, fp16=fp16)
    with open_checkpoint(tmp_path / "broken") as checkpoint:
        saved = checkpoint.manifest.state["backend"]["loss_scaler"]
    assert saved == {"loss_scale": 32, "clean_steps": 3, "hysteresis": 1, "skipped_steps": 2}
    run(tmp_path / "broken", 2, 1, poison, train={"precision": "fp16"}, fp16=fp16)
    assert_same_run(tmp_path / "broken", tmp_path / "whole", tolerance=0)
