"""The store: its format, damage, full disks and pruning."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close

from megalm.checkpoint import (
    CheckpointFolder,
    CheckpointWriter,
    DamagedCheckpoint,
    load_section,
    manifest,
    open_checkpoint,
    pieces,
)
from megalm.config import CheckpointConfig
from megalm.contracts import Shard, State
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.world import World
from megalm.training.run import train
from mpu import Box
from tests.ranks import on_ranks
from tests.runs import At, assert_same_run, failure, run, saved_steps, step_folder, tensors, tiny


@pytest.fixture(scope="module")
def _two_checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "run"
    run(folder, 4, 2, train={"save_every": 2, "stop_at": 4})
    return folder


@pytest.fixture
def saved(_two_checkpoints, tmp_path):
    """A run of TP 2 x DP 2, with checkpoints at steps 2 and 4."""
    return shutil.copytree(_two_checkpoints, tmp_path / "run")


def test_a_checkpoint_is_safetensors_and_json_that_all_ranks_wrote(saved):
    reader = (
        "import json, pathlib, sys; from safetensors.numpy import load_file\n"
        "for path in filter(pathlib.Path.is_file, pathlib.Path(sys.argv[1]).rglob('*')):\n"
        "    load_file(path) if path.suffix == '.safetensors' else json.loads(path.read_text())\n"
        "assert not {'megalm', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", reader, step_folder(saved, 4)], check=True)
    assert len({path.name[:11] for path in step_folder(saved, 4).glob("model/*")}) == 4


@pytest.mark.parametrize("section", ["model", "optimizer"])
def test_torchs_own_reader_opens_it(saved, section):
    ours = tensors(saved, section)
    theirs = {name: torch.empty_like(tensor) for name, tensor in ours.items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(theirs, storage_reader=dcp.HuggingFaceStorageReader(str(step_folder(saved, 4) / section)))
    assert_close(theirs, ours, rtol=0, atol=0)


def _random_cuts(folder):
    """Any boxes can be read from any boxes, also where a large one was cut into several files."""
    draw, world = random.Random(0), World()
    writer = CheckpointWriter(CheckpointFolder(folder), world, CheckpointConfig(background=False))

    def own_shard(whole):
        axis = draw.randrange(whole.dim())
        edges = [
            0,
            *sorted(draw.randint(0, whole.shape[axis]) for _ in range(world.size - 1)),
            whole.shape[axis],
        ]
        offset, size = [0] * whole.dim(), list(whole.shape)
        offset[axis], size[axis] = edges[world.rank], edges[world.rank + 1] - edges[world.rank]
        box = Box("w", tuple(whole.shape), tuple(offset), tuple(size), (0,) * whole.dim())
        return Shard(box, box.of_whole(whole))

    for step in range(15):
        whole = torch.randn([draw.randint(1, 9) for _ in range(draw.randint(1, 3))])
        with mock.patch.object(pieces, "_FILE_BYTES", 64):
            writer.save(step, State({"model": [own_shard(whole)]}))
        wanted = own_shard(torch.zeros_like(whole))
        with open_checkpoint(folder, world) as checkpoint:
            load_section(checkpoint, "model", [wanted])
        assert torch.equal(wanted.tensor, wanted.box.of_whole(whole))


def test_any_cut_loads_as_any_other(tmp_path):
    on_ranks(3, _random_cuts, tmp_path)


def _flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated": (lambda step: os.truncate(max(step.glob("model/*")), 100), "has 100 bytes"),
    "flipped": (lambda step: _flip(max(step.glob("optimizer/*")), -5), "does not match its checksum"),
    "missing": (lambda step: min(step.glob("model/*")).unlink(), "is missing"),
    "emptied manifest": (lambda step: os.truncate(step / "manifest.json", 0), "manifest.json is empty"),
    "flipped manifest": (lambda step: _flip(step / "manifest.json", 62), "manifest.json"),
    "tokenizer": (lambda step: _flip(min(step.glob("tokenizer/*")), 9), "does not match its checksum"),
}


@pytest.mark.parametrize(("damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_and_the_older_checkpoint_serves(saved, reference, caplog, damage, cause):
    damage(step_folder(saved, 4))
    with open_checkpoint(saved) as checkpoint:
        assert checkpoint.step == 2
    assert "step_00000004" in caplog.text
    assert cause in caplog.text
    with pytest.raises(DamagedCheckpoint, match=cause), open_checkpoint(step_folder(saved, 4)):
        pass
    run(saved, 3, train={"save_every": 4})
    assert_same_run(saved, reference)
    assert len(list(saved.glob("checkpoints/step_00000004.damaged-*"))) == 1


def test_with_every_checkpoint_damaged_the_run_does_not_start_anew(saved):
    for step in (2, 4):
        os.truncate(step_folder(saved, step) / "manifest.json", 0)
    assert "Every checkpoint" in failure(UserError, saved, 2)
    assert saved_steps(saved) == [2, 4]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda content: content.update(format_version=2), "format version 2.*Upgrade megalm"),
        (
            lambda content: content["files"].update({"../x": {"bytes": 0, "sha256": ""}}),
            "outside the checkpoint",
        ),
        (
            lambda content: content["files"].pop(min(f for f in content["files"] if "model/" in f)),
            "do not add up",
        ),
    ],
)
def test_a_manifest_with_a_good_checksum_is_still_checked(saved, change, words):
    path = step_folder(saved, 4) / "manifest.json"
    content = json.loads(path.read_text())
    del content["checksum"]
    change(content)
    path.write_text(json.dumps({**content, "checksum": manifest._checksum(content)}))
    with pytest.raises(UserError, match=words), open_checkpoint(path.parent):
        pass


def _train_on_a_disk_that_fills(config):
    write = pieces._write_file

    def filling(folder, *arguments):
        if folder.name == "optimizer" and dist.get_rank() == 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(folder, *arguments)

    with mock.patch.object(pieces, "_write_file", filling), pytest.raises(RunFailed) as raised:
        train(config)
    return str(raised.value)


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_is_reported_by_all_ranks_and_loses_nothing(saved, reference, background):
    config = tiny(saved, train={"save_every": 6}, checkpoint={"background": background})
    (message,) = set(on_ranks(3, _train_on_a_disk_that_fills, config))
    assert "Rank 1 could not save step 6" in message
    assert "No space left on device" in message
    assert sorted(os.listdir(saved / "checkpoints")) == [".locks", "step_00000002", "step_00000004"]
    run(saved)
    assert_same_run(saved, reference)


def _train_with(config, target, options, rank):
    with ExitStack() as stack:
        if dist.get_rank() == rank:
            stack.enter_context(mock.patch(target, **options))
        stack.enter_context(mock.patch("megalm.runtime.files._VISIBLE_SECONDS", 0.1))
        with pytest.raises(UserError) as raised:
            train(config)
    return str(raised.value)


@pytest.mark.parametrize(
    ("target", "options", "rank", "words"),
    [
        (
            "megalm.training.run.folder.replace_file",
            {"side_effect": OSError(30, "Read-only")},
            1,
            "be written: Read-only",
        ),
        ("pathlib.Path.exists", {"return_value": False}, 1, "does not see the run folder"),
        ("shutil.disk_usage", {"return_value.free": 1000}, 0, "1000 B free, and this job needs"),
    ],
)
def test_an_unusable_folder_is_found_before_step_1(tmp_path, target, options, rank, words):
    (message,) = set(on_ranks(2, _train_with, tiny(tmp_path), target, options, rank))
    assert words in message
    assert not (tmp_path / "metrics.jsonl").exists()


def _save_with_a_late_rank(folder, config, scores):
    world = World()
    writer = CheckpointWriter(CheckpointFolder(Path(folder)), world, config)
    write = pieces._write_file

    def late(*arguments):
        time.sleep(0.1 * (world.rank == 3))
        return write(*arguments)

    live = torch.zeros(1)
    with mock.patch.object(pieces, "_write_file", late):
        for step, score in scores.items():
            shard = Shard(Box("w", (4,), (world.rank,), (1,), (0,)), live.fill_(step))
            writer.save(step, State({"model": [shard]}), valid_loss=score)
            live.fill_(-1)  # Training goes on.
        writer.close()


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ({"keep_last": 1}, [9, 12]),
        ({"keep_last": 1, "keep_best": False, "keep_every": 5}, [10, 12]),
        ({}, [9, 11, 12]),
        ({"keep_last": 0}, [9, 10, 11, 12]),
    ],
)
def test_pruning_keeps_the_last_every_kth_and_the_best(tmp_path, keep, kept):
    scores = {9: 1.0, 10: 2.0, 11: None, 12: 1.5}
    on_ranks(4, _save_with_a_late_rank, f"{tmp_path}/checkpoints/", CheckpointConfig(**keep), scores)
    assert saved_steps(tmp_path) == kept
    for step in kept:
        assert tensors(step_folder(tmp_path, step))["w"].tolist() == [step] * 4


def test_a_reader_is_never_pruned_from_under(saved):
    settings = {"checkpoint": {"keep_last": 1, "keep_best": False}}
    with open_checkpoint(step_folder(saved, 2)):
        run(saved, train={"save_every": 2, "stop_at": 8}, **settings)
        assert saved_steps(saved) == [2, 8]
    run(saved, **settings)
    assert saved_steps(saved) == [20]


def test_save_every_0_saves_nothing(tmp_path):
    run(tmp_path, train={"save_every": 0, "steps": 2})
    assert saved_steps(tmp_path) == []


def _alter(loop, name):
    loop.backend.model.get_parameter(name).detach().view(-1)[0] += 1e-6


@pytest.mark.parametrize(
    ("tensor", "name"), [(2, "blocks.1.attention_norm.weight"), (1, "blocks.0.feed_forward.up.weight")]
)
def test_a_copy_that_has_drifted_is_named_and_not_saved(tmp_path, tensor, name):
    callbacks = [At([4], _alter, name, rank=1)]
    copies = {"shard_optimizer": False}  # Or the data ranks would hold no copies that outlast a step.
    assert name in failure(
        RunFailed, tmp_path, 2, tensor, callbacks, train={"save_every": 2}, parallel=copies
    )
    assert saved_steps(tmp_path) == [2]
