"""The commands, run in this process where they start no rank."""

import json
import shutil

import pytest

from tests.experiments import experiment
from tests.jobs import assert_one_message, write_config
from tests.runs import TEXT, curve, run, step_folder, tensors
from tests.shared_data import shared_file


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["model.layer=2"], ["model.layer is not a key", "model.layers?"]),
        (["model={hidden: 36, heads: 3}", "parallel.tensor=2"], ["parallel.tensor (2)", "model.heads (3)"]),
        (["parallel.tensor=3"], ["parallel.tensor is 3", "4 rank(s)"]),
        (["train.global_batch=3"], ["train.global_batch", "3 example(s)", "4 data-parallel"]),
        (["data.train=absent.txt"], ["absent.txt"]),
        (["data.valid=absent.txt"], ["absent.txt"]),
        (["data.split=[1000000, 1]"], ["validation part of textwrap.py", "larger share"]),
        (["data.seq_len=100000"], ["textwrap.py", "data.seq_len"]),
        (["data.text_key=body"], ["data.text_key is for"]),
        ([f"data.train=[{TEXT}, {TEXT}]"], ["same text", "List it once"]),
        (["model.init_from=a", "run.resume_from=b"], ["each give the weights"]),
        (["model.vocab_size=100"], ["model.vocab_size (100)"]),
        (["model.init_from=./absent"], ["./absent does not exist"]),
        ([f"run.dir={TEXT}"], ["is a file"]),
        (["run.dir=/proc/nowhere"], ["/proc/nowhere cannot be written"]),
    ],
)
def test_a_mistake_gets_one_message_before_any_rank_starts(megalm, tmp_path, arguments, words):
    assert_one_message(megalm("train", write_config(tmp_path), *arguments, "--nproc", 4), *words)


def test_inspect_shows_and_checks_a_checkpoint(megalm, reference, tmp_path):
    facts = json.loads(megalm("inspect", step_folder(reference, 20), "--tensors").stdout)
    assert (facts["step"], facts["intact"], facts["format_version"]) == (20, True, 1)
    assert facts["parameters"] == sum(tensor.numel() for tensor in tensors(reference).values())
    assert facts["tensors"]["model"]["blocks.0.attention.query.weight"]["shape"] == [32, 32]
    copy = shutil.copytree(reference, tmp_path / "run")
    assert json.loads(megalm("inspect", copy).stdout)["step"] == 20
    next(step_folder(copy, 20).glob("optimizer/*")).unlink()
    assert_one_message(megalm("inspect", step_folder(copy, 20)), "damaged", "optimizer/", "is missing")
    done = megalm("inspect", copy)
    assert (done.returncode, json.loads(done.stdout)["checkpoints"][0]["intact"]) == (2, False)
    assert_one_message(megalm("inspect", tmp_path / "absent"), "does not exist")


def test_inspect_tells_an_experiment_from_what_transformers_saved(megalm, reference, tmp_path):
    experiment(tmp_path).train()
    facts = json.loads(megalm("inspect", tmp_path / "tiny").stdout)
    assert (facts["step"], facts["checkpoints"][-1]["intact"]) == (6, True)
    assert_one_message(megalm("generate", tmp_path / "tiny", "--prompt", "1"), "checkpoint-6")
    assert megalm("export", reference, tmp_path / "checkpoint-500").returncode == 0
    assert json.loads(megalm("inspect", tmp_path / "checkpoint-500").stdout)["dtype"] == "float32"


def test_plot_draws_several_runs(megalm, reference, tmp_path):
    odd = shutil.copytree(reference, tmp_path / r"_cost $\frac{$ <b>")
    done = megalm("plot", reference, odd, "--output", tmp_path / "curves.png", "--by-tokens")
    assert done.stdout.strip() == str(tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert_one_message(megalm("plot", odd, "--metric", "los"), "No run has", "valid_loss")
    assert_one_message(megalm("plot", tmp_path), "metrics.jsonl cannot be read")


def test_from_raw_text_through_a_trained_tokenizer_and_a_prepared_corpus_to_a_run(megalm, tmp_path):
    assert megalm("tokenizer", TEXT, "--output", tmp_path / "bpe", "--vocab-size", 600).returncode == 0
    assert (
        megalm("prepare", TEXT, "--output", tmp_path / "corpus", "--tokenizer", tmp_path / "bpe").returncode
        == 0
    )
    assert json.loads(megalm("inspect", tmp_path / "corpus").stdout)["documents"] == 1
    assert json.loads(megalm("inspect", tmp_path / "bpe").stdout)["vocab_size"] == 600
    model = {"vocab_size": None}
    run(tmp_path / "prepared", model=model, data={"train": str(tmp_path / "corpus"), "tokenizer": None})
    run(tmp_path / "raw", 2, model=model, data={"tokenizer": str(tmp_path / "bpe")}, train={"stop_at": 5})
    shutil.rmtree(tmp_path / "bpe")  # The checkpoint has its own copy.
    run(tmp_path / "raw", model=model, data={"tokenizer": str(tmp_path / "bpe")})
    assert curve(tmp_path / "raw") == pytest.approx(curve(tmp_path / "prepared"), rel=1e-4)
    config = write_config(tmp_path, data={"train": str(tmp_path / "corpus")})
    assert_one_message(megalm("train", config, "--nproc", 2), "tokenizer")


def test_a_pair_from_megatron_trains_as_it_is(megalm, tmp_path):
    folder = shared_file("megatron-indexed")
    data = {"train": str(folder / "meg-gpt2-openwebtext_text_document"), "split": [999, 1]}
    tokenizer = str(folder / "gpt2-tiny-vocab.json")
    run(tmp_path / "good", 2, 2, data={**data, "tokenizer": tokenizer}, model={"vocab_size": None})
    assert curve(tmp_path / "good")[0] - 0.5 > curve(tmp_path / "good", "valid_loss")[-1]
    config = write_config(tmp_path, data={**data, "tokenizer": None})
    assert_one_message(megalm("train", config, "--nproc", 2), "Set data.tokenizer")
