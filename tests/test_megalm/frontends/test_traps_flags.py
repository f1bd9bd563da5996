"""Faults that similar frameworks are known for, in pretrain-gpt2 and pretrain-nmt."""

import contextlib
import io
import json
import math
import os
import re
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from torch.testing import assert_close

from data_utils import open_corpus
from data_utils.tokenization import load_tokenizer
from megalm.frontends import pretrain_gpt2, pretrain_nmt
from megalm.frontends.pretrain_gpt2 import job as gpt2_job
from megalm.frontends.pretrain_nmt import job as nmt_job
from megalm.runtime.world import World
from megalm.training import Callback
from megalm.training.run import train
from tests.jobs import assert_one_message
from tests.ranks import on_ranks
from tests.runs import Poison, curve, saved_steps, step_folder, tensors, toy_pairs

SIZES = (
    "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 16 --eval-iters 0 --log-interval 1 "
    "--tokenizer-type CharacterLevelTokenizer --train-iters 2"
)
TINY = f"{SIZES} --train-data text.jsonl --split 1"
TEXTS = [letter * length for length, letter in enumerate("abcdefgh", start=3)]
MONO = "--langs en --mono_src en"


@pytest.fixture(autouse=True)
def _corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))


class _FirstBatch(Callback):
    def start(self, loop):
        (self.batch,) = loop.task.micro_batches(1)


def _config(flags):
    return gpt2_job.translate(pretrain_gpt2.parse(flags.split()), 1)


def _first_batch(flags):
    train(_config(flags), callbacks=[first := _FirstBatch()])
    return first.batch


def test_transformer_xl_needs_no_flag_for_its_data():
    alone, both = (_config(f"{TINY} --transformer-xl --mem-length 4 {more}") for more in ("", "--xl-dataset"))
    assert (alone.model.arch, alone.data.samples) == ("transformer_xl", "stream") and alone.data == both.data


def _job_with_a_clock_of_its_own(folder, flags):
    with (
        contextlib.closing(World()) as world,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        mock.patch("megalm.frontends.pretrain_gpt2.runs.time", strftime=lambda _: f"01-01-00-0{world.rank}"),
    ):
        assert (
            gpt2_job.run_job(pretrain_gpt2.parse(flags.split()), world, lambda *_: None, time.monotonic())
            == 0
        )
    return [float(loss) for loss in re.findall(r"lm loss (\S+)", printed.getvalue())]


def test_plain_replicas_share_one_run_name_and_log_the_loss_of_all(tmp_path):
    (alone,) = on_ranks(1, _job_with_a_clock_of_its_own, tmp_path, f"{TINY} --batch-size 4 --save one")
    first, second = on_ranks(2, _job_with_a_clock_of_its_own, tmp_path, f"{TINY} --batch-size 2 --save two")
    assert (first, second) == (pytest.approx(alone, rel=1e-5), []) and len(alone) == 2
    assert os.listdir("two") == ["gpt-345M01-01-00-00"]


def test_fine_tuning_in_fp16_takes_the_weights_alone():
    train(parent := _config(f"{TINY} --save kept --lr 0.01"))
    tuning = f"--load {parent.run.dir} --save tuned --finetune --fp16 --loss-scale 1 --lr 0 --train-iters 1"
    train(tuned := _config(f"{TINY} {tuning}"))
    assert_close(tensors(tuned.run.dir), tensors(parent.run.dir), rtol=0, atol=0)
    assert (
        curve(tuned.run.dir, "lr") == [0] and tensors(tuned.run.dir, "optimizer")["final_norm.bias.step"] == 1
    )


def test_the_seed_flag_decides_the_order_of_samples():
    flags = f"{TINY} --sample-one-document --batch-size 8"
    first, again, other = (_first_batch(f"{flags} --seed {seed}")["tokens"].tolist() for seed in (1, 1, 2))
    assert first == again != other and sorted(first) == sorted(other)


def test_the_cache_keeps_the_order_of_the_files():
    tokenizer = load_tokenizer("byte")
    for name in "ab":
        Path(f"{name}.jsonl").write_text(json.dumps({"text": name}))
    for order in ("ab", "ba", "ab"):
        corpus = open_corpus([f"{name}.jsonl" for name in order], tokenizer)
        assert tokenizer.decode(corpus.tokens.tolist(), skip_special=True) == order


def test_npy_batches_have_a_loss_mask():
    Path("shards").mkdir()
    np.save("shards/a.npy", np.arange(10, 19).reshape(3, 3))
    batch = _first_batch(
        f"{SIZES} --use-npy-data-loader --train-data-path shards --batch-size 2 --seq-length 8"
    )
    labels = batch["labels"][batch["labels"] != -100].tolist()
    assert sorted(labels) == [1, 1, 1, 11, 12, 14, 15, 17, 18]


def test_a_pad_token_that_is_not_the_end_token_is_never_a_target():
    tokenizer = load_tokenizer("CharacterLevelTokenizer")
    assert tokenizer.pad_id != tokenizer.eod_id
    labels = _first_batch(f"{TINY} --sample-one-document --batch-size 8")["labels"]
    expected = [[*tokenizer.encode(text)[1:], tokenizer.eod_id] for text in TEXTS]
    assert sorted(row[row != -100].tolist() for row in labels) == expected


def test_a_static_loss_scale_skips_an_overflow():
    config = _config(
        f"{TINY} --fp16 --loss-scale 4 --train-iters 3 --exit-interval 2 --save kept --save-interval 1"
    )
    train(config, callbacks=[Poison([2], math.inf, "final_norm.weight")])
    folder = config.run.dir
    assert (curve(folder, "loss_scale"), curve(folder, "skipped")) == ([4, 4], ["overflow"])
    for section in ("model", "optimizer"):
        assert_close(*(tensors(step_folder(folder, step), section) for step in (1, 2)), rtol=0, atol=0)


@pytest.mark.parametrize("option", ["--local_rank=0", "--local-rank=0"])
@pytest.mark.parametrize("command", [f"pretrain-gpt2 {TINY}", f"pretrain-nmt {MONO}"], ids=["gpt2", "nmt"])
def test_the_older_commands_take_each_spelling_of_the_local_rank(megalm, command, option):
    with mock.patch.dict(os.environ):
        done = megalm(*command.split(), option, "--print-config")
        assert (done.returncode, os.environ["LOCAL_RANK"]) == (0, "0"), done.stderr


class _Kinds(Callback):
    def __init__(self):
        self.masked = []

    def after_step(self, loop, result):
        (batch,) = loop.task.micro_batches(loop.progress.step)
        self.masked.append(bool((batch["source"] == load_tokenizer("byte").mask_id).any()))


def test_num_batches_counts_both_kinds_of_data_and_the_last_is_saved(tmp_path):
    toy_pairs(tmp_path)
    flags = (
        f"{MONO} --train_slang en --train_tlang de --train_src en --train_tgt de -g 1 -m m --batch_size 200 "
        "--bilingual_train_frequency 0.5 --num_batches 7 --save_every 5 --tokenizer_name_or_path byte "
        "--d_model 16 --encoder_layers 1 --decoder_layers 1 --encoder_ffn_dim 16 --decoder_ffn_dim 16 "
        "--encoder_attention_heads 2 --decoder_attention_heads 2 --hard_truncate_length 32"
    )
    result = train(nmt_job.translate(pretrain_nmt.parse(flags.split()), 1), callbacks=[kinds := _Kinds()])
    assert (result.status, len(kinds.masked), saved_steps("m")[-1]) == ("finished", 7, 7)
    assert set(kinds.masked) == {False, True}


def test_ewc_files_are_found_in_shards_and_their_lists_must_match(megalm):
    for name in ("old.00", "old.01"):
        Path(name).write_text("a line\n")
    flags = ["--langs", "en", "--mono_src", "old", "--ewc_importance", "1", "--ewc_mono_src", "old"]
    config = nmt_job.translate(pretrain_nmt.parse([*flags, "--ewc_langs", "en"]), 1)
    assert config.loss.ewc_data == config.data.mono == {"en": ["old.00", "old.01"]}
    refused = megalm("pretrain-nmt", *flags, "--ewc_langs", "en,de", "--print-config")
    assert_one_message(refused, "--ewc_langs has 2, --ewc_mono_src has 1")
    pairs = "--train_slang en --train_tlang de --train_src a,b --train_tgt c --print-config"
    assert_one_message(megalm("pretrain-nmt", *pairs.split()), "--train_src has 2, --train_tgt has 1")
