"""The pretrain_nmt command line."""

import math
import re
import sys
from pathlib import Path

import pytest
import yaml

import megalm as package
from megalm.config import load_config
from megalm.frontends.pretrain_nmt import parse
from megalm.frontends.pretrain_nmt.job import translate
from megalm.optim import rate_at
from tests.jobs import Job, assert_one_message, free_port
from tests.runs import curve, events, saved_steps, toy_pairs
from tests.shared_data import DATA, REPO, unavailable

DATA_FLAGS = ["--langs", "en", "--mono_src", "a"]
IDLE = ["--shard_files", "--multi_source", "--cross_distillation", "--use_official_parent_pretrained"]
IDLE_WITH_VALUES = ["--auto_wrap_policy", "--fsdp_min_params"]
OUTSIDE_THE_CONFIG = ["--nr", "--ipaddr", "--port", "--supported_languages"]  # The runs below use them.
SIZES = [
    *(
        "--d_model=16",
        "--encoder_layers=1",
        "--decoder_layers=1",
        "--encoder_ffn_dim=16",
        "--decoder_ffn_dim=16",
    ),
    *(
        "--encoder_attention_heads=2",
        "--decoder_attention_heads=2",
        "--hard_truncate_length=32",
        "--warmup_steps=2",
    ),
    "--tokenizer_name_or_path=byte",
]


def _table():
    context = []
    for line in Path(__file__).with_name("nmt_flags.txt").read_text().splitlines()[1:]:
        if line.startswith("in:"):
            context = line.split()[1:]
            continue
        flags, keys = (side.split() for side in line.split("->"))
        yield (
            context,
            flags,
            {key: yaml.safe_load(value.replace(":", ": ")) for key, value in (k.split("=") for k in keys)},
        )


def _keys(arguments):
    flags = parse([*DATA_FLAGS, *arguments])
    values = translate(flags, flags.nodes * flags.gpus).model_dump(mode="json", exclude={"phases"})
    assert flags.notices == [], arguments
    return {f"{section}.{key}": value for section, own in values.items() for key, value in own.items()}


def test_each_flag_gives_its_keys(reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("saved").symlink_to(reference)
    for context, flags, expected in _table():
        before, after = _keys(context), _keys(context + flags)
        assert {key: after[key] for key in expected} == expected, flags
        assert after != before, flags


def test_every_flag_is_shown_and_is_in_that_table_or_says_that_it_does_nothing(megalm):
    if not (path := DATA.parent / "spec" / "flags-nmt.txt").exists():
        unavailable("needs the list of pretrain_nmt's flags")
    names, shown = path.read_text().split(), megalm("pretrain-nmt", "--help").stdout
    assert len(names) == 208 and set(names) <= set(re.findall(r"--\w+", shown))
    tabled = {word for context, flags, _ in _table() for word in context + flags}
    assert set(names) - tabled == {*IDLE, *IDLE_WITH_VALUES, *OUTSIDE_THE_CONFIG}
    page = (REPO / "docs/pretrain-nmt.md").read_text()
    for flag in IDLE + IDLE_WITH_VALUES:
        assert (
            parse([flag, *["1"] * (flag in IDLE_WITH_VALUES)]).notices[0].startswith(f"{flag} has no effect")
            and flag in page
        )


def test_a_flag_without_its_switch_says_so_and_changes_nothing():
    flags = parse([*DATA_FLAGS, "--num_experts", "3", "--hypercomplex", "--hypercomplex_n", "4"])
    assert translate(flags, 1) == translate(parse(DATA_FLAGS), 1)
    assert [notice.split()[0] for notice in flags.notices] == [
        "--num_experts",
        "--hypercomplex",
        "--hypercomplex_n",
    ]


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("", lambda p: 1 - p),
        (
            "--lr_scheduler cosine --cosine_scheduler_num_cycles 1.5",
            lambda p: (1 + math.cos(3 * math.pi * p)) / 2,
        ),
        (
            "--lr_scheduler cosine_with_restarts --cosine_scheduler_num_cycles 1.5",
            lambda p: (1 + math.cos(math.pi * (1.5 * p % 1))) / 2,
        ),
    ],
)
def test_the_printed_config_has_the_schedule(megalm, tmp_path, flags, shape):
    arguments = [*DATA_FLAGS, *flags.split(), "--warmup_steps", 10, "--num_batches", 30, "--print-config"]
    (tmp_path / "a.yaml").write_text(megalm("pretrain-nmt", *arguments).stdout)
    config = load_config(tmp_path / "a.yaml")
    rates = [rate_at(config.optim, 30, step) / 1e-3 for step in range(1, 31)]
    assert rates == pytest.approx(
        [*(step / 10 for step in range(1, 11)), *(shape(n / 20) for n in range(1, 21))]
    )


def test_mistakes(megalm):
    for flags, words in [
        ("--langs en,de", "--langs has 2, --mono_src has 1"),
        ("--span_prediction --ul2_denoising", "exclude each other"),
        ("--encoder_tying_config 1,1", "as in 1-1-2-2"),
        ("--d_model 10", "model.hidden [--d_model]"),
        ("--use_moe --num_experts 0", "--num_experts is 0"),
        ("--nr 1", "below --nodes"),
        ("--softmax_temperature 2 --temperature_calibration", "takes the place"),
    ]:
        assert_one_message(megalm("pretrain-nmt", *DATA_FLAGS, *flags.split(), "--print-config"), words)


def test_a_run_logs_deploys_resumes_and_is_tuned(megalm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy_pairs(tmp_path)
    lines = Path("en").read_text().splitlines(True)
    Path("mono.00").write_text("".join(lines[:40]))
    Path("mono.01").write_text("".join(lines[40:]))
    data = ["-g", "1", "--batch_size", "100", "--langs", "en,de", "--mono_src", "mono,de"]
    flags = [
        *SIZES,
        *data,
        "-m",
        "m",
        "--lr",
        1e-6,
        "--warmup_steps",
        40,
        "--supported_languages",
        "Hi-<2hi>,En-<2en>",
    ]
    done = megalm("pretrain-nmt", *flags, "--num_batches", 2)
    side = r"tokens: \d+ real, \d+ padding, \d+ total"
    memory = r"Forward memory: [\d.]+ GiB \| Backward memory: [\d.]+ GiB"
    pattern = rf"Step: 2 \| Loss: [\d.]+ \| Time: [\d.]+ s \| {memory} \| "
    pattern += rf"Source {side} \| Target {side} \| Sequences: \d+\n"
    assert re.fullmatch(pattern, done.stdout), done.stderr
    assert re.search(r"^en +60 ", done.stderr, re.MULTILINE) and curve("m", "lr") == [
        pytest.approx(1e-6 * 5 / 40)
    ]
    assert Path("m_deploy/supported_languages.txt").read_text() == "Hi <2hi>\nEn <2en>\n" and saved_steps(
        "m"
    ) == [0, 2]
    assert megalm("pretrain-nmt", *flags, "--num_batches", 3, "--pretrained_model", "m").stdout.startswith(
        "Step: 3 "
    )

    tuning = "--lora_adaptors --freeze_exception_list lora_adapter --distillation --parent_pretrained_model m_deploy"
    start = "--pretrained_model m --no_reload_optimizer_ctr_and_scheduler -m tuned --num_batches 1 --max_ent_weight 0.1"
    done = megalm("pretrain-nmt", *data, *tuning.split(), *start.split(), "--save_weights_and_gradeint_info")
    assert done.returncode == 0, done.stderr
    tags = {value.tag for event in events("tuned.tflogs") for value in event.summary.value}
    assert {
        "pure cross entropy loss",
        "distillation loss",
        "softmax entropy",
        "final loss",
        "weights.final_norm.bias",
    } <= tags
    assert package.load("tuned_deploy").config.hidden == 16
    assert (
        megalm("pretrain-nmt", *SIZES, *data, "-m", "slow", "--lr", 1e-9, "--num_batches", 1).returncode == 0
    )


@pytest.mark.slow
def test_two_nodes_give_the_run_of_one_process(megalm, tmp_path):
    toy_pairs(tmp_path)
    flags = [
        *SIZES,
        "--langs",
        "en",
        "--mono_src",
        tmp_path / "en",
        "--num_batches",
        3,
        "--batch_size",
        64,
        "-g",
        1,
    ]
    megalm("pretrain-nmt", *flags, "-m", tmp_path / "one", "--multistep_optimizer_steps", 2)
    command = [sys.executable, REPO / "scripts/pretrain_nmt.py", *flags, "-m", tmp_path / "two", "--use_fsdp"]
    command += ["-n", 2, "--ipaddr", "127.0.0.1", "--port", free_port()]
    with Job(tmp_path, *command, "--nr", 1) as second, Job(tmp_path, *command, "-nr", 0) as first:
        assert (first.wait(), second.wait()) == (0, 0), first.log + second.log
    assert curve(tmp_path / "two") == pytest.approx(curve(tmp_path / "one"), rel=1e-5)
