"""The older command line."""

import io
import json
import math
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from tensorboardX.proto.event_pb2 import Event

from data_utils.tokenization import load_tokenizer, train_sentencepiece
from megalm.checkpoint import open_checkpoint
from megalm.config import load_config
from megalm.frontends.pretrain_gpt2 import parse
from megalm.frontends.pretrain_gpt2.job import translate
from megalm.optim import rate_at
from tests.jobs import Job, assert_one_message, free_port
from tests.runs import TEXT, WHOLE_TABLE, curve, rows, saved_steps
from tests.shared_data import DATA, REPO, hub_model, unavailable

SIZES = "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --eval-iters 1".split()
TINY = (
    SIZES
    + "--tokenizer-type CharacterLevelTokenizer --train-data text.jsonl --split 90,5,5 --train-iters 6".split()
)
KEEP = ["--save", "kept", "--load", "kept"]


@pytest.fixture(autouse=True)
def _corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [line for line in Path(TEXT).read_text().splitlines() if line.strip()][:100]
    Path("text.jsonl").write_text(
        "\n".join(json.dumps({"prompt": line[:3], "text": line[3:] + "."}) for line in lines)
    )


def _spec_flags():
    if not (path := DATA.parent / "spec/flags-gpt.txt").exists():
        unavailable("needs the list of flags, spec/flags-gpt.txt, beside the public corpora")
    return path.read_text().split()


def test_help_shows_every_flag(megalm):
    shown = set(re.findall(r"--[\w-]+", megalm("pretrain-gpt2", "--help").stdout))
    assert set(_spec_flags()) - shown == set()


def test_every_flag_changes_the_config_or_says_that_it_does_not(monkeypatch):
    base = [*TINY, "--save", "kept", "--valid-data", "text.jsonl"]
    shutil.copy("text.jsonl", "other")
    Path("tokenizer.model").touch()
    monkeypatch.setattr("time.strftime", lambda form: "")
    values = {
        "--split": "1,1,1",
        "--load": "model",
        "--tokenizer-type": "ChineseSPTokenizer",
        "--lr-decay-style": "cosine",
    }
    # Read by the launcher, by the log, or only where a record lacks a prompt. Other tests cover them.
    elsewhere = {"--local_rank", "--summary-dir", "--use-npy-data-loader", "--text-key", "--eval-text-key"}
    before, flags = translate(parse(base), 1), {flag.name: flag for flag in parse([]).flags.values()}
    for name in sorted(set(_spec_flags()) & flags.keys() - elsewhere):
        flag = flags[name]
        kind = flag.kind or type(flag.default)
        value = (
            [] if flag.default is False else [values.get(name, {int: "32", float: "0.5"}.get(kind, "other"))]
        )
        value = {"--num-attention-heads": ["4"], "--loss-scale-window": ["5"], "--train-data": ["other"]}.get(
            name, value
        )
        parsed = parse([*base, name, *value])
        assert translate(parsed, 1) != before or any(name in notice for notice in parsed.notices), name


def test_the_printed_config_gives_the_same_run_and_the_specs_schedule(megalm, tmp_path):
    flags = [
        *TINY,
        *[
            "--lr-decay-style",
            "cosine",
            "--warmup",
            "0.25",
            "--lr",
            "1",
            "--lr-decay-ratio",
            "0.2",
            "--log-interval",
            "1",
        ],
    ]
    Path("printed.yaml").write_text(megalm("pretrain-gpt2", *flags, "--print-config").stdout)
    config = load_config("printed.yaml")
    expected = [1 / 1.5, *(0.2 + 0.8 * (1 + math.cos(math.pi * (t - 1.5) / 6)) / 2 for t in range(2, 7))]
    assert [rate_at(config.optim, 6, t) for t in range(1, 7)] == pytest.approx(expected)
    assert megalm("train", "printed.yaml", "run.dir=plain", "optim={lr: 0.01, min_lr: 0.002}").returncode == 0
    assert megalm("pretrain-gpt2", *flags, "--lr", 0.01).returncode == 0
    assert curve("plain") == curve(next(tmp_path.glob("runs/gpt-345M*")))


def _tags(folder):
    data, found = next(folder.glob("events.*")).read_bytes(), set()
    while data:
        length = int.from_bytes(data[:8], "little")
        found |= {value.tag for value in Event.FromString(data[12 : 12 + length]).summary.value}
        data = data[16 + length :]
    return found


def test_lines_tags_tracker_and_resuming(megalm, tmp_path):
    flags = [
        *TINY,
        *KEEP,
        *["--transformer-xl", "--mem-length", "8", "--eval-interval", "3", "--summary-dir", "logs"],
    ]
    first = megalm("pretrain-gpt2", *flags, "--log-interval", 2, "--exit-interval", 4, "--lazy-loader")
    (folder,) = tmp_path.glob("kept/*")
    assert re.fullmatch(r"gpt-345M\d\d-\d\d-\d\d-\d\d", folder.name)
    assert (folder / "latest_checkpointed_iteration.txt").read_text() == "4"
    assert "--lazy-loader has no effect" in first.stderr
    assert _tags(tmp_path / "logs/runs" / folder.name) == {
        f"Train/{t}" for t in ("lr", "train_loss", "elapsed_time", "valid_loss", "valid_ppl")
    }
    second = megalm("pretrain-gpt2", *flags, "--log-interval", 2, "--exit-interval", 4)
    number, ms = r"\d\.\d{6}E[+-]\d\d", r"\d+\.\d\d"
    assert re.fullmatch(
        rf" iteration {6:8d}/{6:8d} \| elapsed time per iteration \(ms\): \d+\.\d \| "
        rf"learning rate \d\.\d{{3}}E-\d\d \| lm loss {number} \|\n"
        rf"time \(ms\) \| forward: {ms} \| backward: {ms} \| optimizer: {ms} \| "
        rf"batch generator: {ms} \| data loader: {ms}\n"
        + "".join(
            rf" validation loss at {where} \| LM loss: {number} \| LM PPL: {number}\n"
            for where in (
                "iteration 6",
                "the end of training for val data",
                "the end of training for test data",
            )
        ),
        second.stdout,
    )
    megalm("pretrain-gpt2", *flags, "--log-interval", 1, "--save", "whole", "--load", "whole")
    losses = curve(next(tmp_path.glob("whole/*")))
    logged = [float(loss) for loss in re.findall(r"lm loss (\S+)", first.stdout + second.stdout)]
    assert logged == pytest.approx([sum(losses[n : n + 2]) / 2 for n in (0, 2, 4)], rel=1e-6)


def test_ways_to_load(megalm, tmp_path, monkeypatch):
    flags = [*TINY, "--log-interval", 1, "--lr", 0.01]
    megalm("pretrain-gpt2", *flags, *KEEP, "--exit-interval", 3, "--no-save-rng")
    (source,) = tmp_path.glob("kept/*")
    with open_checkpoint(source) as checkpoint:
        assert set(checkpoint.manifest.tensors) == {"model", "optimizer"}
    for name, more in {
        "all": [],
        "optim": ["--no-load-optim"],
        "lr": ["--no-load-lr-scheduler"],
        "tuned": ["--finetune"],
    }.items():
        assert megalm("pretrain-gpt2", *flags, "--load", source, "--save", name, *more).returncode == 0
    whole, fresh, restarted, tuned = (
        next(tmp_path.glob(f"{name}/*")) for name in ("all", "optim", "lr", "tuned")
    )
    assert (whole.name, curve(whole, "step")[0], curve(tuned, "step")[0]) == (source.name, 4, 1)
    assert curve(fresh)[0] == curve(whole)[0] and curve(fresh)[1] != curve(whole)[1]
    assert curve(restarted, "lr") == curve(source, "lr") == curve(tuned, "lr")[:3]

    parsed = parse([*map(str, flags), *KEEP, "--train-iters", "60"])
    config = translate(parsed, 3)
    assert (config.global_batch, config.optim.warmup_steps, len(parsed.notices)) == (4, 0.06, 2)
    assert_one_message(
        megalm("pretrain-gpt2", *flags, *KEEP, "--lr", 1), "optim.lr [--lr] is 1.0, and was 0.01"
    )
    assert_one_message(megalm("pretrain-gpt2", *flags, "--load", tmp_path / "absent"), "does not exist")

    monkeypatch.setattr("torch.optim.Optimizer.__init__", None)
    scored = megalm("pretrain-gpt2", "--load", "kept", "--test-data", "text.jsonl", "--seq-length", 8)
    assert "for test data | LM loss" in scored.stdout
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"ab\nfar too long\nstop\n")))
    written = megalm("pretrain-gpt2", "--load", "kept", "--top_k", 3, "--out-seq-length", 6)
    assert written.stdout == next(tmp_path.glob("samples/sample-*.txt")).read_text()
    assert (written.stdout[:2], len(written.stdout), written.stderr.count("left out")) == ("ab", 7, 1)
    Path("long.txt").write_text("far too long\n")
    refused = megalm("pretrain-gpt2", "--load", "kept", "--test-data-path", "long.txt", "--out-seq-length", 6)
    assert refused.returncode == 2 and "Every prompt of long.txt was left out" in refused.stderr


def test_fine_tuning_beside_its_parent_is_a_run_of_its_own(megalm):
    megalm("pretrain-gpt2", *TINY, *KEEP, "--exit-interval", 4)
    for _ in range(2):
        megalm("pretrain-gpt2", *TINY, *KEEP, "--finetune", "--exit-interval", 1, "--lr", 1e-5)
    megalm("pretrain-gpt2", *TINY, *KEEP)
    assert sorted(map(saved_steps, Path("kept").iterdir())) == [[1, 2], [4, 6]]


def test_a_branch_drops_state_only_once_and_a_job_that_saves_nothing_leaves_its_source_alone(megalm):
    megalm("pretrain-gpt2", *TINY, "--save", "runs", "--exit-interval", 2)
    (source,) = Path("runs").iterdir()
    before = (source / "config.yaml").read_text()
    branch = [*TINY, "--load", source, "--no-load-optim", "--no-load-lr-scheduler", "--log-interval", 1]
    for options in (
        ["--save", "whole"],
        ["--save", "broken", "--exit-interval", 4],
        ["--save", "broken"],
        [],
    ):
        assert megalm("pretrain-gpt2", *branch, *options).returncode == 0
    assert curve(Path("broken", source.name)) == curve(Path("whole", source.name))
    assert (source / "config.yaml").read_text() == before


def test_data_flags(megalm):
    import numpy as np

    Path("corpora").mkdir()
    Path("corpora/wiki.csv").write_text("sentence,other\nab,cd\n")
    flags = "--train-data wiki --valid-data wiki --corpus-dir corpora --eval-text-key other --split 0.8/0.1"
    data = translate(parse(flags.split()), 1).data
    assert (data.train[0].text_key, data.valid[0].text_key, data.split) == (
        "sentence",
        "other",
        [0.8, 0, 0.1],
    )
    shards = np.empty(2, object)
    shards[:] = [np.arange(8, 90), np.arange(20, 50)]
    np.save("corpora/a.npy", shards)
    npy = "--use-npy-data-loader --train-data-path corpora --tokenizer-type CharacterLevelTokenizer --train-iters 1"
    assert megalm("pretrain-gpt2", *SIZES, *npy.split()).returncode == 0
    trained = "--tokenizer-type SentencePieceTokenizer --vocab-size 100 --tokenizer-model-type unigram --hierarchical"
    assert megalm("pretrain-gpt2", *TINY, *trained.split(), "--sample-one-document").returncode == 0
    assert load_tokenizer("SentencePieceTokenizer:tokenizer.model").vocab_size == 108


def test_the_older_tokenizers_keep_their_ids(tmp_path):
    import sentencepiece

    Path("sp.model").write_bytes(model := train_sentencepiece([Path(TEXT).read_text()], 200, "bpe"))
    ids = sentencepiece.SentencePieceProcessor(model_proto=model).encode("wrap text")
    for name, expected, commands in [
        ("ChineseSPTokenizer:sp.model+eop", ids, {"pad": 200, "eos": 200, "eop": 201}),
        ("SentencePieceTokenizer:sp.model", [n + 8 for n in ids], {"pad": 0, "eos": 1, "MASK": 7}),
        (
            "CharacterLevelTokenizer",
            [n + 8 for n in b"wrap text"],
            {"bos": 2, "unk": 3, "sep": 4, "L2R": 5, "ENC": 6},
        ),
    ]:
        load_tokenizer(name).save(tmp_path / name[:3] / name[3])
        tokenizer = load_tokenizer(tmp_path / name[:3] / name[3])
        assert tokenizer.EncodeAsIds("wrap text").tokenization == expected
        assert tokenizer.DecodeIds(expected) == "wrap text"
        assert {role: tokenizer.get_command(role).Id for role in commands} == commands
    assert tokenizer.num_tokens == 264


def _recipe(tmp_path, script, *arguments, **variables):
    env = {
        "PYTHON": sys.executable,
        "MASTER_PORT": str(free_port()),
        "CHECKPOINT_PATH": str(tmp_path / "kept"),
        **variables,
    }
    more = [*SIZES, "--train-iters", 4, "--log-interval", 1, "--summary-dir", tmp_path, "--exit-interval", 2]
    with Job(tmp_path, "bash", REPO / "scripts" / script, *arguments, *more, env=env) as job:
        assert job.wait(300) == 0, job.log
    assert "loss scale" in job.log
    return job.log


@pytest.mark.slow
def test_the_345m_recipe_runs_under_torchrun_and_resumes(tmp_path):
    shutil.copy("text.jsonl", "wikipedia.jsonl")
    flags = (
        "--tokenizer-path",
        hub_model("openai-community/gpt2"),
        "--batch-size",
        1,
        "--max-position-embeddings",
        8,
    )
    for ranks in "21":
        log = _recipe(
            tmp_path, "pretrain_gpt2_345M.sh", *flags, MEGALM_CORPORA=str(tmp_path), GPUS_PER_NODE=ranks
        )
    assert "keeps its global batch of 2" in log
    assert [row["step"] for row in rows(*tmp_path.glob("kept/*")) if "loss" in row] == [1, 2, 3, 4]


@pytest.mark.slow
def test_the_transformer_xl_recipes_run_under_deepspeed_and_resume(tmp_path):
    Path("sp.model").write_bytes(train_sentencepiece([Path(TEXT).read_text()], 200, "bpe"))
    for number, name in enumerate(("zhihu", "baike", "zhidao")):
        Path(f"{name}.jsonl").write_text("\n".join(Path("text.jsonl").read_text().splitlines()[number:]))
    variables = {
        "HOSTFILE": str(tmp_path / "hosts"),
        "MEGALM_CORPORA": str(tmp_path),
        "TOKENIZER": str(tmp_path / "sp.model"),
    }
    for slots in (2, 1):
        Path("hosts").write_text(f"localhost slots={slots}\n")
        _recipe(tmp_path, "ds_pretrain_gpt_2.9B.sh", "--mem-length", 4, **variables)
    (pretrained,) = tmp_path.glob("kept/*")
    for _ in range(2 if WHOLE_TABLE else 1):
        _recipe(
            tmp_path,
            "ds_finetune_gpt_2.9B.sh",
            pretrained,
            tmp_path / "text.jsonl",
            "--mem-length",
            4,
            **variables,
        )
    for folder, batch, rate in ((pretrained, 32, 1e-4), (*tmp_path.glob("kept/*finetune*"), 8, 1e-5)):
        config = yaml.safe_load((folder / "config.yaml").read_text())
        assert (config["train"]["global_batch"], config["optim"]["lr"], config["parallel"]["zero"]) == (
            batch,
            rate,
            2,
        )
        steps = [1, 2, 3, 4] if WHOLE_TABLE or folder == pretrained else [1, 2]
        assert [row["step"] for row in rows(folder) if "loss" in row] == steps
