"""A replay gives the recorded losses on any layout, finds what was planted, and leaves the run as it was."""

import json
import math
import os
import random
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from data_utils import load_tokenizer, prepare
from megalm.config import config_from_dict
from megalm.runtime.errors import RunFailed, UserError
from megalm.tools.replay import format_replay, replay, replay_as_json
from megalm.tools.replay.run import check_replay
from megalm.training.run import train
from tests import chat_templates, jobs
from tests.jobs import assert_one_message
from tests.ranks import on_ranks
from tests.runs import (
    OTHER_TEXT,
    TEXT,
    TINY,
    At,
    Poison,
    by_default,
    failure,
    merged,
    rows,
    run,
    step_folder,
    tiny,
    toy_pairs,
)
from tests.shared_data import REPO
from tests.test_megalm.training.test_rank_check import Fault

JUNK, JUNK_DOCUMENT = "\x1b[2J#7%0|~9&^{@", 27
SPIKE = 14  # The step that reads it.
SHORT = {"train": {"steps": 8, "save_every": 4}}


def _planted(folder):
    """Sections for a run on two sources of easy documents, each a sample. One document is junk."""
    draw = random.Random(0)
    for name in ("books", "crawl"):
        texts = [" ".join(draw.choices(["the", "that", "heat", "tea"], k=4))[:15] for _ in range(80)]
        texts[JUNK_DOCUMENT] = JUNK if name == "crawl" else texts[0]
        chat_templates.write_records(folder / f"{name}.jsonl", [{"text": text} for text in texts])
    sources = [{"path": str(folder / f"{name}.jsonl"), "weight": 1} for name in ("books", "crawl")]
    return {
        "data": {"train": sources, "split": None, "samples": "document"},
        "train": {"save_every": 5},
        "optim": {"lr": 1e-2},
        "checkpoint": {"keep_last": 0},
    }


@pytest.fixture(scope="module")
def spiked(tmp_path_factory):
    """A run on tensor 2 x pipeline 2 whose guard has rolled the junk back."""
    folder = tmp_path_factory.mktemp("spiked")
    guard = {"spike": 1.1, "spike_window": 3, "skip_batches": 2}
    run(folder / "run", 4, 2, parallel={"pipeline": 2}, guard=guard, **_planted(folder))
    assert [(own["step"], own["back_to"]) for own in _records(folder / "run")] == [(SPIKE, 10)]
    return folder / "run"


@pytest.fixture(scope="module")
def _plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    run(folder / "run", **_planted(folder))
    return folder / "run"


@pytest.fixture
def plain(_plain, tmp_path):
    """A copy of the same run in one process, which has trained on the junk."""
    return shutil.copytree(_plain, tmp_path / "run", symlinks=True)


def _records(folder, name="rollbacks.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def _edit(folder, name, change):
    records = _records(folder, name)
    for record in records:
        change(record)
    chat_templates.write_records(folder / name, records)


def _falsify(folder, step, factor=1.01):
    _edit(folder, "metrics.jsonl", lambda row: row["step"] == step and row.update(loss=row["loss"] * factor))


def _loss(folder, step):
    return next(row["loss"] for row in rows(folder) if row["step"] == step and "loss" in row)


def _snapshot(folder):
    return {
        path: (path.lstat().st_mtime_ns, path.lstat().st_ctime_ns, path.is_file() and path.read_bytes())
        for path in [folder, *folder.rglob("*")]
    }


def _replay(folder, step, *overrides):
    found = replay(Path(folder), step, overrides)
    return json.loads(json.dumps(replay_as_json(found), allow_nan=False)) | {"text": format_replay(found)}


def _on_ranks(count, folder, step, *overrides):
    first, *others = on_ranks(count, _replay, folder, step, *overrides)
    assert all(other == first for other in others)
    return first


def _assert_exact(found, first, last):
    assert (found["status"], found["comes_back"]) == ("reproduced", True)
    assert [found["steps"][0]["step"], found["steps"][-1]["step"]] == [first, last]
    assert all(step["loss"] == step["recorded"]["loss"] for step in found["steps"] if "recorded" in step)


def _assert_same_explanation(found, expected):
    for part in ("samples", "sources", "gradients", "outputs"):
        for own, other in zip(found["explanation"][part], expected["explanation"][part], strict=True):
            assert own == {
                key: pytest.approx(value, rel=1e-3, abs=1e-5) if isinstance(value, float) else value
                for key, value in other.items()
            }


def _assert_finds_the_junk(found):
    explanation = found["explanation"]
    worst = explanation["samples"][0]
    assert (found["status"], found["comes_back"], explanation["is_spike"]) == ("reproduced", True, True)
    assert (worst["source"], worst["file"], worst["document"]) == ("crawl.jsonl",) * 2 + (JUNK_DOCUMENT,)
    assert worst["share"] > 0.9 and f"⟦{JUNK[1:]}" in worst["text"]
    assert [source["source"] for source in explanation["sources"]] == ["crawl.jsonl", "books.jsonl"]
    assert explanation["loss"] == pytest.approx(found["steps"][-1]["recorded"]["loss"], rel=1e-5)
    norms = [layer["norm"] for layer in explanation["gradients"]]
    assert math.hypot(*norms) == pytest.approx(found["steps"][-1]["recorded"]["grad_norm"], rel=1e-4)


def test_a_rolled_back_spike_of_four_ranks_is_explained_by_one_process(spiked, _plain, megalm):
    before = _snapshot(spiked)
    done = megalm("replay", spiked, "--step", SPIKE, "--json")
    found = json.loads(done.stdout)
    _assert_finds_the_junk(found)
    assert found["steps"][-1]["loss"] == pytest.approx(_loss(_plain, SPIKE), rel=1e-4)
    assert found["checkpoint"] == str(step_folder(spiked, 10))
    assert found["recorded_on"].startswith("tensor 2 x data 1 x pipeline 2")

    done = megalm("replay", spiked, "--step", SPIKE, "--samples", 1)
    assert done.returncode == 0 and done.stdout.startswith(f"The recorded loss of step {SPIKE} comes back")
    assert "\\x1b⟦[2J#7" in done.stdout and "\x1b" not in done.stdout
    assert done.stdout.count("of the excess: sample") == 1
    assert _snapshot(spiked) == before


def test_the_steps_around_a_rollback(spiked):
    """The guard has skipped the step before the spike too. The step after it follows from the second attempt."""
    skipped, after = _replay(spiked, SPIKE - 1), _replay(spiked, SPIKE + 1)
    assert (skipped["status"], skipped["explanation"]["is_spike"]) == ("reproduced", False)
    assert skipped["divergence"] and not after["divergence"]
    assert after["status"] == "reproduced"
    assert [step["step"] for step in after["steps"]] == [11, 12, SPIKE + 1]


LAYOUTS = {
    "tensor x pipeline": (4, "parallel.tensor=2", "parallel.pipeline=2"),
    "context x data": (4, "parallel.context=2", "train.micro_batch=3"),
    "fsdp": (2, "parallel.backend=fsdp", "train.recompute=true"),
    "sequence": (2, "parallel.tensor=2", "parallel.sequence=true"),
    "zero bubble": (2, "parallel.pipeline=2", "parallel.schedule=zero_bubble", "train.micro_batch=2"),
}


@pytest.fixture(scope="module")
def alone(_plain):
    return _replay(_plain, SPIKE)


@pytest.mark.parametrize("name", by_default(LAYOUTS, "tensor x pipeline", "context x data", "fsdp"))
def test_any_layout_gives_the_explanation_of_one_process(_plain, alone, name):
    _assert_exact(alone, 11, SPIKE)
    ranks, *overrides = LAYOUTS[name]
    found = _on_ranks(ranks, _plain, SPIKE, *overrides)
    _assert_finds_the_junk(found)
    _assert_same_explanation(found, alone)


def test_the_command_starts_ranks_in_the_runs_layout_as_far_as_it_fits(spiked):
    before = _snapshot(spiked)
    found = json.loads(
        jobs.megalm("replay", spiked, "--step", SPIKE, "--nproc", 2, "--json", check=True).stdout
    )
    _assert_finds_the_junk(found)
    assert found["replayed_on"].startswith("tensor 2 x data 1,")
    assert _snapshot(spiked) == before


def test_a_key_of_the_runs_backend_keeps_that_backend(tmp_path, caplog):
    run(tmp_path, 2, train={"steps": 2}, parallel={"backend": "fsdp"}, fsdp={"sharding": "grad_op"})
    on_its_ranks = check_replay(tmp_path, 2, ["fsdp.offload=true"], 2)
    assert (on_its_ranks.fsdp.sharding, on_its_ranks.offloads) == ("grad_op", True)
    found = _replay(tmp_path, 2, "fsdp.offload=true", "parallel.backend=ddp")
    assert found["status"] == "reproduced" and "The fsdp section has no effect" in caplog.text
    found = _replay(tmp_path, 2, "fsdp.offload=true")
    assert found["status"] == "reproduced" and "fsdp" in found["replayed_on"]


def test_one_process_keeps_the_memory_settings_that_auto_chose_for_a_phase(tmp_path):
    values = merged(TINY, {"train": {"steps": None}, "run": {"dir": str(tmp_path)}})
    config = config_from_dict({**values, "parallel": "auto", "phases": [{"name": "main", "steps": 4}]})
    chosen = {"parallel.auto": False, "train.micro_batch": 2, "train.recompute": True}
    with mock.patch("megalm.training.run.auto_layout._first_layout", return_value=chosen):
        train(config, console=False)
    _edit(tmp_path, "job-history.jsonl", lambda job: job["setting"].update(ranks=2))
    settings = check_replay(tmp_path, 2, [], 1).train
    assert (settings.micro_batch, settings.recompute) == (2, True)


def test_a_run_that_a_live_job_holds(tmp_path):
    replayed = []

    def replay_meanwhile(loop):
        replayed.append(loop.progress.step)
        before = _snapshot(tmp_path / "run")
        done = jobs.megalm("replay", tmp_path / "run", "--step", 6, "--json", check=True)
        _assert_exact(json.loads(done.stdout), 5, 6)
        # The job itself renews the lease of its lock.
        changed = {path for path, _ in _snapshot(tmp_path / "run").items() ^ before.items()}
        assert all("lease" in path.name for path in changed)

    config = tiny(tmp_path / "run", checkpoint={"background": False}, **SHORT)
    train(config, callbacks=[At([7], replay_meanwhile)], console=False)
    assert replayed


def test_a_wrong_recorded_loss_makes_the_hardware_suspect(plain, megalm):
    _falsify(plain, 13)
    done = megalm("replay", plain, "--step", 13)
    assert done.returncode == 1 and "does not come back" in done.stdout
    assert "The hardware that ran it is suspect" in done.stdout and "excess" not in done.stdout


@pytest.mark.parametrize("precision", by_default(dict.fromkeys(["fp32", "bf16", "fp16", "fp8"]), "bf16"))
def test_another_layouts_rounding_is_no_fault_and_a_wrong_gradient_is(tmp_path, precision):
    """The fault changes no loss of its own step, and is found on the way to a later one."""
    fault = Poison([15], 30.0, "final_norm.weight")
    scale = {"fp16": {"initial_scale": 256}} if precision == "fp16" else {}  # An overflow would hide it.
    run(tmp_path, 2, 2, [fault], train={"precision": precision, "save_every": 0, "steps": 16}, **scale)
    assert _replay(tmp_path, 14)["status"] == "reproduced"
    found = _replay(tmp_path, 16)
    assert (found["status"], found["first_departure"]) == ("hardware_suspect", 15)


def test_on_the_runs_own_layout_the_smallest_fault_shows_in_bf16(tmp_path):
    run(tmp_path, train=SHORT["train"] | {"precision": "bf16", "layer_stats_every": 2})
    _assert_exact(_replay(tmp_path, 7), 5, 7)
    _falsify(tmp_path, 7, 1.0001)
    assert _replay(tmp_path, 7)["status"] == "hardware_suspect"


def test_unstable_training_is_not_blamed_on_the_hardware(tmp_path):
    """At this learning rate, another micro-batch's rounding is enough to make or remove a spike."""
    sections = {"optim": {"lr": 0.3, "schedule": "constant"}, "train": {"precision": "bf16", "clip_grad": 0}}
    run(tmp_path, **sections)
    found = _replay(tmp_path, 20, "train.micro_batch=3")
    assert any(step["gap"]["grad_norm"] > step["tolerance"]["grad_norm"] for step in found["steps"])
    assert found["drift"] and found["status"] != "hardware_suspect"


def _nan(values):
    return values * math.nan


def test_an_attempt_that_a_bad_rank_has_spoiled(tmp_path):
    """Its step ran again and was sound. The replay is of the first attempt, if the record has kept that."""
    folder = tmp_path
    run(folder, 2, 1, [Fault(1, _nan, first=7, attempts=1)], **SHORT)
    assert [(own["step"], own["skip_steps"]) for own in _records(folder)] == [(7, [])]
    found = _replay(folder, 7)
    assert (found["status"], found["comes_back"]) == ("hardware_suspect", False)
    assert found["steps"][-1]["loss"] == pytest.approx(_loss(folder, 7), rel=1e-4)
    _edit(folder, "rollbacks.jsonl", lambda record: [record.pop(key) for key in ("job", "rows")])
    assert _replay(folder, 7)["status"] == "reproduced"


def test_a_loss_that_is_not_finite_comes_back_with_its_layer(tmp_path):
    failure(RunFailed, tmp_path, optim={"lr": 1e30, "warmup_steps": 0}, guard={"max_rollbacks": 0})
    found = _replay(tmp_path, _records(tmp_path)[0]["step"])
    assert (found["status"], found["steps"][-1]["loss"]) == ("reproduced", None)
    assert "The first output that is not finite is that of" in found["text"]


def test_other_software_is_named_in_place_of_the_hardware(plain):
    _falsify(plain, 12)
    _edit(plain, "job-history.jsonl", lambda job: job["setting"].update(software="megalm 0.0.9"))
    found = _replay(plain, 12)
    assert found["status"] == "inconclusive" and "The run had megalm 0.0.9" in found["text"]


def test_a_checkpoint_without_the_optimizer_is_named_in_place_of_the_hardware(tmp_path):
    run(tmp_path, checkpoint={"skip_saving": ["optimizer"]}, **SHORT)
    found = _replay(tmp_path, 7)
    assert found["status"] == "inconclusive" and "checkpoint.skip_saving" in found["text"]


def test_changed_text_is_refused_and_a_moved_copy_is_taken(tmp_path):
    text = shutil.copy(TEXT, tmp_path / "a.txt")
    run(tmp_path / "run", data={"train": str(text)}, **SHORT)
    text.write_text(text.read_text().swapcase())
    for step in (2, 6):
        with pytest.raises(UserError, match="The data is not what the run read"):
            _replay(tmp_path / "run", step)
    _assert_exact(_replay(tmp_path / "run", 6, f"data.train={shutil.copy(TEXT, tmp_path / 'b.txt')}"), 5, 6)


def test_token_files_that_were_written_later_are_named_in_place_of_the_hardware(tmp_path):
    prepare([TEXT], tmp_path / "corpus", load_tokenizer("byte"))
    run(tmp_path / "run", data={"train": str(tmp_path / "corpus")}, **SHORT)
    _falsify(tmp_path / "run", 6)
    assert _replay(tmp_path / "run", 6)["status"] == "hardware_suspect"
    os.utime(tmp_path / "corpus.bin")
    found = _replay(tmp_path / "run", 6)
    assert found["status"] == "inconclusive" and "corpus.bin was written after" in found["text"]


def test_a_config_that_changed_on_the_way_with_its_checkpoint_pruned(tmp_path):
    kept = {"checkpoint": {"keep_last": 1, "keep_best": False}}
    run(tmp_path, train={"steps": 8, "stop_at": 3}, **kept)
    with (tmp_path / "job-history.jsonl").open("a") as file:
        file.write('{"step": 3, "job": "kil')
    run(tmp_path, train={"steps": 8}, optim={"lr": 0.02}, run={"allow_changes": ["optim.lr"]}, **kept)
    _assert_exact(_replay(tmp_path, 2), 1, 2)
    _assert_exact(_replay(tmp_path, 6), 1, 6)


def test_phases_with_and_without_their_checkpoints(tmp_path):
    mix = [{"path": TEXT, "weight": 1}, {"path": OTHER_TEXT, "weight": 1}]
    phases = [
        {"name": "ramp", "steps": 2, "ramp_from": 4},
        {"name": "long", "steps": 2, "data": {"train": mix, "seq_len": 32}, "optim": {"schedule": "linear"}},
        {"name": "tune", "steps": 3, "model": {"train_only": ["norm"]}, "optim": {"lr": 1e-3}},
    ]
    sections = {
        "model": {"arch": "llama"},
        "train": {"steps": None, "save_every": 2},
        "optim": {"warmup_steps": 0},
    }
    values = merged(TINY, sections, {"run": {"dir": str(tmp_path)}})
    train(config_from_dict({**values, "phases": phases}), console=False)
    before = _snapshot(tmp_path)
    _assert_exact(_replay(tmp_path, 7), 7, 7)  # It has frozen weights.
    assert _snapshot(tmp_path) == before
    found = _on_ranks(2, tmp_path, 4, "parallel.tensor=2")
    assert found["status"] == "reproduced" and len(found["explanation"]["sources"]) == 2
    for path in (tmp_path / "checkpoints").glob("step_*"):
        shutil.rmtree(path)
    _assert_exact(_replay(tmp_path, 6), 1, 6)


@pytest.mark.parametrize("key", ["model.init_from", "run.resume_from"])
def test_a_run_that_began_from_another(_plain, tmp_path, key):
    section, name = key.split(".")
    run(tmp_path, train={"steps": 8}, **{section: {name: str(step_folder(_plain, 5))}})
    _assert_exact(_replay(tmp_path, 7), 1 if name == "init_from" else 6, 7)
    if name == "init_from":
        found = _replay(tmp_path, 2, f"{key}={step_folder(_plain, 20)}")
        assert found["status"] == "inconclusive" and "may no longer hold the weights" in found["text"]
    else:
        with pytest.raises(UserError, match="Step 3 belongs to the run of"):
            _replay(tmp_path, 3)


def test_a_damaged_checkpoint_is_passed_over(plain, caplog):
    path = next(step_folder(plain, 10).glob("model/*.safetensors"))
    path.write_bytes(path.read_bytes()[:-4] + b"junk")
    _assert_exact(_replay(plain, 11), 6, 11)
    assert f"Skipping the damaged checkpoint {step_folder(plain, 10)}" in caplog.text


def test_a_checkpoint_that_is_pruned_meanwhile_is_passed_over(plain):
    found = replay(plain, 11, prepare=lambda _: shutil.rmtree(step_folder(plain, 10), ignore_errors=True))
    assert (found.start, found.verdict.status) == (5, "reproduced")


def test_a_step_that_was_not_logged_is_judged_by_the_next_that_was(tmp_path):
    run(tmp_path, train=SHORT["train"] | {"log_every": 4})
    found = _replay(tmp_path, 6)
    _assert_exact(found, 5, 8)
    assert "did not log step 6" in found["text"] and "cross entropy of step 6" in found["text"]


def test_an_encoder_decoder(tmp_path):
    run(tmp_path / "run", **merged(toy_pairs(tmp_path), SHORT, {"translate": {"metrics": False}}))
    found = _replay(tmp_path / "run", 6)
    _assert_exact(found, 5, 6)
    assert found["explanation"]["loss"] == pytest.approx(_loss(tmp_path / "run", 6), rel=1e-5)
    english = (tmp_path / "en").read_text().splitlines()
    for sample in found["explanation"]["samples"]:
        line = english[sample["document"]]
        assert line[:20] in sample["encoder_text"] + sample["text"].replace("⟦", "").replace("⟧", "")
    _assert_same_explanation(_on_ranks(2, tmp_path / "run", 6), found)


def _conversations(folder):
    path = chat_templates.write_records(folder / "chats.jsonl", chat_templates.random_chats(40))
    return {"data": {"train": path, "seq_len": 128, "split": None}}


def _token_file(folder):
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(0, 250, 2000).astype(np.uint16))
    return {"data": {"train": str(folder / "ids.npy")}}


KINDS = {
    "experts": lambda _: {"model": {"arch": "qwen3_moe", "experts": 4, "top_k": 2, "expert_hidden": 16}},
    "memory": lambda _: {"model": {"arch": "transformer_xl"}},
    "conversations": _conversations,
    "token file": _token_file,
    "fp16": lambda _: {"train": {"precision": "fp16"}, "fp16": {"initial_scale": 2.0**18}},
    "fp8": lambda _: {"train": {"precision": "fp8"}},
    "muon": lambda _: {"optim": {"name": "muon", "qk_clip": 0.01}, "model": {"arch": "llama"}},
    "transformers": lambda _: {
        "model": {"arch": "transformers", "dropout": 0, "arch_options": {"model_type": "gpt_neox"}}
    },
    "deepspeed": lambda _: {"parallel": {"backend": "deepspeed"}},
}


@pytest.mark.parametrize(
    "kind", by_default(KINDS, "experts", "memory", "conversations", "token file", "fp16")
)
def test_measuring_other_batches_first_does_not_change_the_steps(tmp_path, kind):
    """Too few steps precede this one to say what is usual."""
    run(tmp_path / "run", **merged(SHORT, KINDS[kind](tmp_path)))
    found = _replay(tmp_path / "run", 6)
    _assert_exact(found, 5, 6)
    assert found["explanation"]["compared_with"][-2:] == [7, 8] and found["explanation"]["samples"]
    assert all(0.2 < layer["norm"] / layer["usual"] < 5 for layer in found["explanation"]["gradients"])


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(REPO / "tests/released/0.1.0", tmp_path / "work", symlinks=True))
    return Path("stopped")


RELEASED = dict.fromkeys(sorted(path.name for path in REPO.glob("tests/released/0.1.0/stopped/*")))


@pytest.mark.parametrize("name", by_default(RELEASED, "tensor2_data2", "mbart"))
def test_a_run_of_the_release(released, name):
    before = _snapshot(released)
    found = _replay(released / name, 4)
    assert (found["status"], len(found["steps"])) == ("reproduced", 4)
    assert _snapshot(released) == before


def test_a_rollback_in_the_releases_form_has_only_its_cause(spiked, tmp_path):
    folder = shutil.copytree(spiked, tmp_path / "run", symlinks=True)
    (folder / "job-history.jsonl").unlink()
    _edit(folder, "rollbacks.jsonl", lambda record: [record.pop(key) for key in ("job", "rows")])
    found = _replay(folder, SPIKE)
    assert found["status"] == "reproduced" and found["explanation"]["samples"][0]["document"] == JUNK_DOCUMENT
    _falsify(folder, 12)
    assert _replay(folder, SPIKE)["status"] == "inconclusive"


@pytest.mark.parametrize(
    "override",
    [
        *("optim.lr=1", "train={steps: 3}", "run.dir=elsewhere", "run.seed=2", "train.global_batch=4"),
        *("model.arch_options.x=1", "loss.terms.mine.weight=1", "phases.main.optim.lr=1"),
    ],
)
def test_an_override_that_would_change_the_run_is_refused(_plain, megalm, override):
    assert_one_message(megalm("replay", _plain, "--step", 3, override), "A replay cannot set")


def test_mistakes_get_one_message(plain, megalm, monkeypatch):
    _edit(plain, "job-history.jsonl", lambda job: job["config"]["train"].update(skip_steps=[2]))
    for arguments, words in (
        ([plain, "--step", 99], "has reached only step 20"),
        ([plain, "--step", 21], "ends before step 21"),
        ([plain, "--step", 2], "never ran"),
        ([plain / "missing", "--step", 3], "is no run folder"),
        ([step_folder(plain, 5), "--step", 7], f"Give {plain}."),
        ([plain, "--step", 3, "parallel.tensr=2"], "Did you mean parallel.tensor"),
        ([plain, "--step", 3, "parallel.tensor=2"], "does not divide the 1 rank"),
        ([plain, "--step", 3, "parallel.tensor=2", "--nproc", 3], "does not divide the 3 rank"),
        ([plain, "--step", 3, "data.train=gone.txt"], "gone.txt does not exist"),
    ):
        assert_one_message(megalm("replay", *arguments), words)
    monkeypatch.setattr(tempfile, "tempdir", str(plain))
    assert_one_message(megalm("replay", plain, "--step", 3), "Set TMPDIR")
    _edit(plain, "job-history.jsonl", lambda job: job["config"].update(train=3))
    assert_one_message(megalm("replay", plain, "--step", 3), "job-history.jsonl has a row that no job wrote")
