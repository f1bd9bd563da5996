"""`parallel: auto`: what it keeps, what it stores, and that its layouts give the run of one process."""

import json
import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from megalm.config import config_from_dict, dump_config, load_config, plan_segments
from megalm.runtime.errors import UserError
from megalm.runtime.world import World
from megalm.training.run import fit_layout, train, usable_ranks
from megalm.training.run.auto_layout import Devices, choose_layouts, layouts_of_job
from tests.jobs import assert_one_message
from tests.ranks import on_ranks
from tests.runs import TINY, assert_same_run, merged, tiny

AUTO = {"parallel": {"auto": True}}
# With one sample, the ranks must split the model or the sequence.
SHORT = {"train": {"steps": 6, "global_batch": 1, "eval_every": 6}}


def write(folder, text="parallel: auto\n", **sections):
    path = folder / "auto.yaml"
    path.write_text(dump_config(tiny(folder / "run", **sections), stated_only=True) + text)
    return path


def history(run):
    return [json.loads(line) for line in (run / "job-history.jsonl").read_text().splitlines()]


def _train(source, *overrides):
    train(load_config(source, overrides), console=False)


def test_a_run_that_resumes_on_fewer_ranks_is_that_of_one_process(tmp_path, megalm):
    run = tmp_path / "run"
    train(tiny(tmp_path / "alone", **SHORT), console=False)
    on_ranks(4, _train, write(tmp_path, **SHORT), "train.stop_at=3")
    on_ranks(2, _train, run)
    assert_same_run(run, tmp_path / "alone")

    first, second = history(run)
    sizes = [config_from_dict(job["config"]).parallel.replica_size for job in (first, second)]
    assert sizes == [4, 2]
    assert (run / "config.yaml").read_text().endswith(f"# This job's layout: {second['layout']}\n")
    assert load_config(run).parallel.auto and not load_config(run).stated_layout_keys()
    assert megalm("replay", run, "--step", 5).returncode == 0


def test_each_phase_gets_its_own_layout_and_keeps_what_it_gives(tmp_path):
    def phased(name, **layouts):
        phases = [
            {"name": "short", "steps": 2, "train": {"global_batch": 1}, "parallel": layouts.get("short")},
            {"name": "long", "steps": 2, "train": {"global_batch": 4}, "parallel": layouts.get("long")},
        ]
        sections = merged(TINY, {"run": {"dir": str(tmp_path / name)}, "train": {"steps": None}})
        return config_from_dict(sections | {"phases": phases})

    train(phased("alone"), console=False)
    on_ranks(2, train, phased("run", short="auto", long={"pipeline": 2}))
    assert_same_run(tmp_path / "run", tmp_path / "alone")
    short, long = (job["setting"]["parallel"] for job in history(tmp_path / "run"))
    assert short["tensor"] * short["context"] * short["pipeline"] == long["pipeline"] == 2
    assert all(segment.config.parallel.auto for segment in plan_segments(load_config(tmp_path / "run")))


def _layout_with_memory(config, by_rank):
    memory = SimpleNamespace(total=by_rank[dist.get_rank()] * len(by_rank))
    with mock.patch("psutil.virtual_memory", return_value=memory):
        return layouts_of_job(config, World())


def test_all_ranks_plan_for_the_one_with_the_least_memory(tmp_path):
    config, little = tiny(tmp_path, **AUTO, data={"seq_len": 256}), 4 * 2**20
    roomy, tight = (choose_layouts(config, Devices(2, 2, False, memory)) for memory in (2**30, little))
    assert roomy != tight
    assert on_ranks(2, _layout_with_memory, config, [2**30, little]) == [tight, tight]


def test_the_choice_is_logged(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "megalm"):
        layouts_of_job(tiny(tmp_path, **AUTO), World())
    assert "parallel: auto chose parallel.backend=ddp train.micro_batch=8" in caplog.text


@pytest.mark.parametrize(
    "overrides",
    [
        ["parallel.tensor=4", "train.micro_batch=2", "train.recompute=true"],
        ["parallel.backend=fsdp", "fsdp.sharding=grad_op", "parallel.tensor=1"],
        ["parallel.schedule=zero_bubble", "train.micro_tokens=40"],
        ["parallel.context=8", "parallel.context_all_gather=4"],
    ],
)
def test_it_keeps_the_keys_that_are_given(tmp_path, overrides):
    config = load_config(write(tmp_path), overrides)
    (layout,) = choose_layouts(config, Devices(8, 8, True, 2**30))
    for key, _, value in (override.partition("=") for override in overrides):
        assert str(layout[key]).lower() == value
    assert layout["parallel.schedule"] == "1f1b" or layout["parallel.pipeline"] > 1


def test_the_override_replaces_the_layout_of_the_file_and_not_that_of_the_command_line(tmp_path):
    path = write(tmp_path, "parallel: {backend: fsdp, pipeline: 2}\nfsdp: {sharding: grad_op}\n")
    config = load_config(path, ["parallel.tensor=1", "parallel=auto", "train.micro_batch=auto"])
    assert config.parallel.auto and config.stated_layout_keys() == {"parallel.tensor"}
    path.write_text(dump_config(config))
    assert load_config(path) == config and load_config(path).stated_layout_keys() == {"parallel.tensor"}


def test_a_phase_that_says_auto_inherits_no_layout(tmp_path):
    phases = "parallel: {tensor: 2}\nphases: [{name: a, steps: 4}, {name: b, steps: 4}]\n"
    path = write(tmp_path, phases)
    overrides = ["train.steps=null", "phases.b.parallel=auto", "phases.b.parallel.context=2"]
    first, second = (segment.config for segment in plan_segments(load_config(path, overrides)))
    assert (first.parallel.auto, first.parallel.tensor, second.parallel.auto) == (False, 2, True)
    assert second.stated_layout_keys() == {"parallel.context"}


def test_it_takes_the_first_layout_of_megalm_plan(megalm, tmp_path):
    path = write(tmp_path, train={"micro_batch": 1, "precision": "bf16", "peak_tflops": None})
    first = json.loads(megalm("plan", path, "--devices", 4, "--memory", "1GiB", "--json").stdout)[0]
    assert choose_layouts(load_config(path), Devices(4, 4, True, 2**30, 989)) == [first["layout"]]
    assert first["layout"]["train.micro_batch"] == 1
    fit_layout(load_config(path, first["overrides"]), 4)


def test_a_dry_run_maps_the_ranks_of_the_chosen_layout(megalm, tmp_path):
    done = megalm("train", write(tmp_path, "", **SHORT), "parallel=auto", "--nproc", 4, "--dry-run")
    printed = json.loads(done.stdout)
    (choice,) = printed["auto"]
    chosen = load_config(tmp_path / "auto.yaml", choice.partition(" chose ")[2].split()).parallel
    assert choice.startswith("For 4 CPU rank(s)") and chosen.replica_size > 1
    assert all(chosen.places(rank, 4).items() <= own.items() for rank, own in enumerate(printed["ranks"]))
    assert not (tmp_path / "run").exists()


def test_a_job_that_loses_a_host_is_not_held_to_its_old_layout(tmp_path):
    assert usable_ranks(tiny(tmp_path, parallel={"tensor": 4}), 6, 2) == 4
    assert usable_ranks(tiny(tmp_path, **AUTO), 6, 2) == 6
    assert (
        usable_ranks(tiny(tmp_path, **AUTO, **SHORT), 7, 1) == 4
    )  # Nothing in the config has a factor of 3 or 5.


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (
            ["parallel.backend=deepspeed"],
            ["knows ddp and fsdp", "keeps what the config gives: parallel.backend"],
        ),
        (["parallel.tensor=3"], ["finds no layout for 2 CPU rank(s)", "cannot be spread"]),
        (["model.hidden=1048576"], ["No layout fits"]),
        (["parallel=fastest"], ["or write parallel=auto"]),
    ],
)
def test_it_says_why_there_is_no_layout(megalm, tmp_path, overrides, words):
    assert_one_message(megalm("train", write(tmp_path), *overrides, "--nproc", 2), *words)


def test_what_cannot_choose_a_layout_refuses_it(tmp_path):
    with pytest.raises(UserError, match="parallel: auto is not supported here"):
        fit_layout(tiny(tmp_path, **AUTO), 1)
