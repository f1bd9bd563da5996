"""A run in phases is one run: on any layout, across a stop at any step, and with its sources read exactly once."""

import json
import random
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from data_utils import load_tokenizer, train_tokenizer
from data_utils.readers import read_texts
from data_utils.sampling.blocks import BlockOrder
from megalm.cli.plan import command as plan_command
from megalm.config import config_from_dict, dump_config, load_config, plan_segments
from megalm.convert import open_model
from megalm.runtime.errors import UserError
from megalm.training import Callback, Request
from megalm.training.run import check_run, config_of_phase, preflight, preview, train
from tests.ranks import on_ranks
from tests.runs import (
    OTHER_TEXT,
    TEXT,
    TINY,
    Poison,
    assert_same_run,
    curve,
    merged,
    rows,
    saved_steps,
    step_folder,
    tensors,
    toy_pairs,
)

LLAMA = {"model": {"arch": "llama", "ffn_hidden": 48}, "train": {"steps": None, "eval_every": 100}}
MIX = [{"path": TEXT, "weight": 3}, {"path": OTHER_TEXT, "weight": 1}]
PHASES = [
    {"name": "ramp", "steps": 2, "ramp_from": 4},
    {"name": "main", "tokens": 3 * 8 * 16 - 5},
    {
        "name": "long",
        "steps": 3,
        "data": {"train": MIX, "seq_len": 32},
        "model": {"rotary_base": 1e5},
        "optim": {"schedule": "linear"},
    },
    {
        "name": "tune",
        "steps": 2,
        "model": {"train_only": ["norm"]},
        "optim": {"lr": 1e-3, "schedule": "constant"},
    },
]


def phased(folder, *layers, phases=PHASES, overrides=()):
    sections = merged(TINY, LLAMA, {"run": {"dir": str(folder)}}, *layers)
    return config_from_dict({**sections, "phases": phases}, overrides)


def _train(config, callbacks=()):
    return train(config, callbacks=callbacks, console=False)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    assert _train(phased(folder)).status == "finished"
    return folder


def test_each_phase_follows_its_keys_and_leaves_a_checkpoint(whole):
    assert curve(whole, "phase") == ["ramp"] * 2 + ["main"] * 3 + ["long"] * 3 + ["tune"] * 2
    assert np.diff([0, *curve(whole, "tokens")]).tolist() == [64, 128, 128, 128, 128, 256, 256, 256, 256, 256]
    # A cosine over the first two phases, a line from where that ends, and then a constant.
    cosine = [3e-4 + 2.7e-3 * (1 + np.cos(np.pi * step / 3)) / 2 for step in (1, 2, 3)]
    assert curve(whole, "lr") == pytest.approx([1.5e-3, 3e-3, *cosine, 2e-4, 1e-4, 0, 1e-3, 1e-3])
    assert saved_steps(whole) == [2, 5, 8, 10]
    assert sorted({row["step"] for row in rows(whole) if "valid_loss" in row}) == [2, 5, 8, 10]
    assert tensors(whole, "optimizer")["final_norm.weight.step"] == 10
    before, after = tensors(step_folder(whole, 8)), tensors(whole)
    assert all(after[name].equal(before[name]) != ("norm" in name) for name in after)
    for step, expected in ((5, (1e4, 16)), (10, (1e5, 32))):
        with open_model(step_folder(whole, step)) as stored:
            assert (stored.config.rotary_base, stored.config.max_positions) == expected


class _StopAfter(Callback):
    def __init__(self, step):
        self.step = step

    def start(self, loop):
        self.loop = loop

    def requests(self):
        return {Request.STOP} if self.loop.progress.step + 1 == self.step else set()


def test_a_run_that_is_stopped_at_and_near_each_border_goes_on_bit_for_bit(whole, tmp_path):
    assert _train(phased(tmp_path, {"train": {"stop_at": 1}})).status == "stopped"
    assert _train(phased(tmp_path), [_StopAfter(2)]).status == "interrupted"
    for stop in (4, 5, 6, 9):
        result = _train(load_config(tmp_path, [f"train.stop_at={stop}"]))
        assert (result.status, result.step) == ("stopped", stop)
    assert _train(load_config(tmp_path)).status == _train(phased(tmp_path)).status == "finished"
    assert_same_run(tmp_path, whole, tolerance=0)


def test_a_damaged_border_is_trained_again(whole, tmp_path):
    _train(phased(tmp_path, {"train": {"stop_at": 5}}))
    victim = next(step_folder(tmp_path, 5).glob("model/*"))
    victim.write_bytes(victim.read_bytes()[:-1] + b"?")
    _train(phased(tmp_path))
    assert_same_run(tmp_path, whole, tolerance=0)


def test_each_phase_may_have_its_own_layout(whole, tmp_path):
    overrides = ["parallel.tensor=2", "phases.long.parallel.context=2", "phases.long.parallel.backend=fsdp"]
    on_ranks(4, _train, phased(tmp_path, overrides=overrides))
    assert_same_run(tmp_path, whole)


def test_only_phases_that_have_not_begun_may_be_edited(whole, tmp_path):
    _train(
        phased(
            tmp_path, {"train": {"stop_at": 3}}, overrides=["phases.long.steps=9", "phases.tune.optim.lr=1"]
        )
    )
    for override, message in (
        ("phases.ramp.steps=4", "Restore the names, the lengths"),
        ("phases.main.train.clip_grad=9", "train.clip_grad is 9.0, and was 0.5"),
    ):
        with pytest.raises(UserError, match=message):
            _train(phased(tmp_path, overrides=[override]))
    _train(phased(tmp_path))
    assert_same_run(tmp_path, whole, tolerance=0)


def test_a_rollback_stays_within_its_phase(tmp_path):
    _train(phased(tmp_path), [Poison([7])])
    assert json.loads((tmp_path / "rollbacks.jsonl").read_text())["skip_steps"] == [6, 7]
    assert saved_steps(tmp_path)[-1] == 10 and load_config(tmp_path).train.skip_steps == [6, 7]


class _Reading(Callback):
    def __init__(self):
        self.batches = []

    def after_step(self, loop, result):
        self.batches += [batch["tokens"] for batch in loop.task.micro_batches(loop.progress.step)]


def test_no_token_is_read_twice_when_the_batch_and_the_length_change(tmp_path):
    """Each token of the corpus is its own position."""
    np.save(tmp_path / "tokens.npy", np.arange(1, 256, dtype=np.uint16))
    phases = [
        {"name": "short", "steps": 6, "ramp_from": 2, "data": {"seq_len": 4}, "train": {"global_batch": 4}},
        {"name": "long", "steps": 3, "data": {"seq_len": 12}, "train": {"global_batch": 2}},
        {"name": "rest", "steps": 19, "data": {"seq_len": 6}, "train": {"global_batch": 1}},
    ]
    data = {"data": {"train": str(tmp_path / "tokens.npy"), "split": None, "append_eod": False}}
    reading = _Reading()
    for stop in (4, None):
        config = phased(tmp_path / "run", data, {"train": {"stop_at": stop}}, phases=phases)
        _train(config, [reading])
    read = torch.cat([batch.flatten() for batch in reading.batches])
    assert Counter(read[read > 0].tolist()) == Counter(range(1, 255))


def test_a_longer_phase_may_be_added_later_unless_its_source_would_be_read_twice(tmp_path):
    first = {"name": "main", "steps": 3}
    _train(phased(tmp_path, phases=[first]))
    with pytest.raises(UserError, match=r"In the phase long: .* divide data.shuffle_block \(512\)"):
        _train(phased(tmp_path, phases=[first, {"name": "long", "steps": 1, "data": {"seq_len": 24}}]))
    phases = [first, {"name": "long", "steps": 1, "data": {"seq_len": 64}}]
    assert _train(phased(tmp_path, phases=phases)).step == 4
    with pytest.raises(UserError, match=r"In the phase long: .* some of it would be repeated"):
        _train(phased(tmp_path / "documents", {"data": {"samples": "document"}}, phases=phases))


def test_a_run_trains_one_tokenizer_on_the_text_of_all_its_phases(tmp_path):
    def config(name, size):
        data = {"tokenizer": None, "train_tokenizer": size, "cache_dir": str(tmp_path / f"cache {size}")}
        return phased(tmp_path / name, {"data": data, "train": {"stop_at": 1}})

    _train(config("run", 300))
    expected, _ = train_tokenizer({"text": read_texts([TEXT, OTHER_TEXT])}, 300, chat_tokens=True)
    assert load_tokenizer(tmp_path / "run/tokenizer").fingerprint == expected.fingerprint
    with pytest.raises(UserError, match="knows only its own tokenizer"):
        _train(config("run", 320))


def test_any_block_order_reads_a_prefix_of_its_blocks_by_each_cut():
    draw = random.Random(0)
    for _ in range(25):
        blocks, per_block, rest = draw.randint(0, 9), draw.choice([1, 2, 6]), draw.randint(1, 5)
        size = blocks * per_block + rest
        cuts = tuple(sorted(draw.sample(range(3 * size), min(3, size))))
        order, plain = (BlockOrder(size, blocks, per_block, 7, own) for own in (cuts, tuple(range(3 * size))))
        epochs, places = np.divmod(np.arange(3 * size), size)
        found, expected = (own.windows(epochs, places).tolist() for own in (order, plain))
        for cut in (*cuts, size, 2 * size, 3 * size):
            assert Counter(found[:cut]) == Counter(expected[:cut])
        assert sorted(found[:size]) == list(range(size))


def test_the_plan_is_known_before_anything_is_written(tmp_path):
    plan = check_run(phased(tmp_path / "run"), 2, prepare=False)
    assert [(own["phase"], own["last_step"], own["tokens"]) for own in plan] == [
        *(("ramp", 1, 64), ("ramp", 2, 128), ("main", 5, 384), ("long", 8, 768), ("tune", 10, 512))
    ]
    assert (plan[3]["first_lr"], plan[3]["last_lr"]) == (2e-4, 0)
    tokens = 0.97 * Path(TEXT).stat().st_size
    assert plan[3]["epochs"]["textwrap.py"] == pytest.approx((576 + 0.75 * 768) / tokens, abs=0.003)
    assert not (tmp_path / "run").exists()


def test_a_ramp_by_tokens_has_at_most_eight_stages_and_keeps_its_budget(tmp_path):
    phases = [{"name": "ramp", "tokens": 10**7, "ramp_from": 32, "train": {"global_batch": 1024}}]
    segments = plan_segments(config := phased(tmp_path, phases=phases))
    batches = [segment.config.global_batch for segment in segments]
    assert batches == [32, 192, 352, 512, 672, 832, 992, 1024]
    tokens = sum((own.stop - own.start) * 16 * batch for own, batch in zip(segments, batches, strict=True))
    assert 0 <= tokens - 10**7 < 1024 * 16
    (tmp_path / "dumped.yaml").write_text(dump_config(config))
    assert plan_segments(load_config(tmp_path / "dumped.yaml"))[-1].stop == segments[-1].stop


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps=5", "The phases give the length"),
        ("run.dir=s3://bucket/run", "run.dir is a URL, and must be a folder on a disk"),
        ("phases.main.name=ramp", "Two phases are called ramp"),
        ("phases.mian.steps=5", "The phases are ramp, main, long, tune"),
        ("phases.main.tokens=null", "needs either steps or tokens"),
        ("phases.main.run.seed=1", "run is no key of a phase"),
        ("phases.long.optim.name=muon", "cannot set optim.name"),
        ("phases.long.optim.lrr=1", "In the phase long: optim.lrr is not a key. Did you mean optim.lr"),
        ("phases.long.model.hidden=64", "model.hidden decides the model's tensors"),
        ("phases.ramp.ramp_from=8", "must be below the phase's batch of 8"),
        ("phases.tune.optim={lr: 1, lrr: 1}", "In the phase tune: optim.lrr is not a key"),
        ("phases.tune.data.chat_template=s3://me:secret@bucket/a", "^A s3:// URL holds a user name"),
        ("phases.tune.data.train=missing.txt", "In the phase tune: .*missing.txt"),
        ("phases.tune.data.seq_len=64000", "In the phase tune: .*tokens to train on"),
        ("phases.tune.parallel.tensor=3", "In the phase tune: parallel.tensor is 3"),
    ],
)
def test_a_mistake_in_any_phase_is_refused_before_step_1(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        _train(phased(tmp_path, overrides=[override]))
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_schedule_cannot_start_where_the_one_before_has_reached_zero(tmp_path):
    with pytest.raises(UserError, match="In the phase tune: The schedule before this one ends at"):
        _train(phased(tmp_path, phases=[*PHASES[:3], {**PHASES[3], "optim": {"schedule": "cosine"}}]))


def test_a_later_phase_that_does_not_fit_in_memory_is_refused_before_step_1(tmp_path):
    def step_within_200_tokens(task, backend, batches):
        if batches[0]["tokens"].numel() > 200:
            raise torch.OutOfMemoryError

    with mock.patch.object(preflight, "launch_step", step_within_200_tokens):
        with pytest.raises(UserError, match="In the phase long: Rank 0 ran out of memory"):
            _train(phased(tmp_path))
        assert not (tmp_path / "metrics.jsonl").exists()
        assert _train(
            phased(tmp_path, {"train": {"stop_at": 1}}, overrides=["phases.long.train.micro_batch=4"])
        ).step


def test_a_position_table_is_as_long_as_the_longest_phase_and_a_translator_has_phases_too(tmp_path):
    pairs = toy_pairs(tmp_path)
    sections = merged(
        TINY, pairs, {"run": {"dir": str(tmp_path / "run")}, "train": {"steps": None, "eval_every": 0}}
    )
    phases = [{"name": "denoise", "steps": 2, "data": {"parallel": []}}, {"name": "translate", "tokens": 400}]
    phases[1]["data"] = {"parallel": pairs["data"]["parallel"], "mono": {}}
    assert _train(config_from_dict({**sections, "phases": phases})).step == 4
    gpt2 = phased(tmp_path, {"model": {"arch": "gpt2"}}, overrides=["phases.long.model={rotary_base: 10000}"])
    assert {segment.config.model.max_positions for segment in plan_segments(gpt2)} == {32}


def test_a_branch_changes_what_no_tensor_depends_on_and_keeps_its_optimizer(whole, tmp_path):
    def branch(name, **model):
        run = {"dir": str(tmp_path / name), "resume_from": str(step_folder(whole, 5))}
        changes = {"run": run, "model": model, "data": {"seq_len": 64}, "train": {"steps": 7}}
        return _train(config_from_dict(merged(TINY, LLAMA, changes)))

    assert branch("longer", rotary_base=5e5, sliding_window=20, norm_eps=1e-6).step == 7
    assert tensors(tmp_path / "longer", "optimizer")["final_norm.weight.step"] == 7
    with pytest.raises(UserError, match=r"model\.heads is 2"):
        branch("other", heads=2)


def test_a_resume_changes_nothing_that_has_begun_without_being_told_to(tmp_path):
    _train(phased(tmp_path, {"train": {"stop_at": 2}}))
    for override, message in (
        ("optim.lr=1", "optim.lr is 1.0, and was 0.003"),
        ("data.split=[80, 20]", r"data.split is \[80.0, 20.0\]"),
    ):
        with pytest.raises(UserError, match=message):
            _train(phased(tmp_path, overrides=[override]))
    _train(phased(tmp_path, {"train": {"stop_at": 3}}))
    with pytest.raises(UserError, match=r"measured in tokens.* phases.main.steps=1 "):
        _train(phased(tmp_path, overrides=["phases.main.train.global_batch=32", "run.allow_changes=train"]))
    with pytest.raises(
        UserError, match=r"In the phase long: textwrap.py was shuffled for a phase that now ends"
    ):
        _train(phased(tmp_path, overrides=["phases.main.steps=1"]))


def test_a_source_whose_phase_was_shortened_goes_on_exactly_after_a_pause(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(1, 130, dtype=np.uint16))
    data = {"train": str(tmp_path / "tokens.npy"), "split": None, "append_eod": False, "seq_len": 4}
    phases = [
        {"name": "first", "steps": 3},
        {"name": "pause", "steps": 1, "data": {"train": TEXT}},
        {"name": "rest", "steps": 3, "data": {"train": data["train"]}},
    ]
    reading = _Reading()
    for override in ("train.stop_at=1", "phases.first.steps=1"):
        _train(phased(tmp_path / "run", {"data": data}, phases=phases, overrides=[override]), [reading])
    del reading.batches[1]
    assert sorted(torch.cat(reading.batches).flatten().tolist()) == list(range(1, 129))


def test_phases_may_read_files_of_one_name_but_not_move_the_split_of_shared_text(tmp_path):
    for folder, text in (("web", TEXT), ("books", OTHER_TEXT)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "train.txt").write_text(Path(text).read_text())
    web, books = str(tmp_path / "web/train.txt"), str(tmp_path / "books/train.txt")

    def config(name, *paths):
        phases = [
            {"name": f"p{n}", "steps": 1, "data": {"train": [{"path": own}]}} for n, own in enumerate(paths)
        ]
        return phased(tmp_path / name, {"optim": {"warmup_steps": 0}}, phases=phases)

    assert _train(config("apart", web, books)).status == "finished"
    with pytest.raises(UserError, match="In the phase p1: It shares text with the phase p0"):
        check_run(config("shared", [web, books], web), 1, prepare=False)


def test_the_keys_of_a_later_phase_keep_their_meaning(tmp_path):
    (tmp_path / "code.jsonl").write_text(json.dumps({"content": Path(OTHER_TEXT).read_text()}))
    data = {
        "tokenizer": None,
        "train_tokenizer": 270,
        "shuffle_block": 64,
        "cache_dir": str(tmp_path / "cache"),
    }
    later = {
        "data": {
            "train": [{"path": str(tmp_path / "code.jsonl"), "text_key": "content"}],
            "samples": "document",
        },
        "optim": {"schedule": "linear", "muon_lr": 0.01},
    }
    phases = [{"name": "main", "steps": 3}, {"name": "code", "steps": 2, **later}]
    config = phased(tmp_path / "run", {"data": data, "optim": {"name": "muon"}}, phases=phases)
    assert len(check_run(config, 1, prepare=False)) == 2
    assert config_of_phase(config, "code").optim.muon_lr == 0.01


def test_a_phase_of_a_fine_tuning_run_or_of_a_branch_can_be_looked_at(whole, tmp_path):
    start = str(step_folder(whole, 5))
    for origin, name in (
        ({"model": {"init_from": start}}, "long"),
        ({"run": {"resume_from": start}}, "tune"),
    ):
        assert preview(config_of_phase(phased(tmp_path, origin), name))["examples"]


def test_plan_takes_any_override_of_its_phase(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(dump_config(phased(tmp_path / "run"), stated_only=True))
    overrides = ["phases.long.steps=5", "phases.long.parallel.tensor=2"]
    plan_command(str(tmp_path / "run.yaml"), 2, "1GiB", overrides, "long", as_json=True)
    assert {own["layout"]["parallel.tensor"] for own in json.loads(capsys.readouterr().out)} == {2}
