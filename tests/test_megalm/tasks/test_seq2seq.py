"""Training encoder-decoders."""

import json

import pytest
import torch.nn.functional as F
from sacrebleu import corpus_chrf
from torch.testing import assert_close

import megalm as package
from data_utils.errors import DataError
from megalm.config import dump_config
from megalm.convert import export_model, open_model
from megalm.runtime.errors import UserError
from megalm.training import Callback
from tests.jobs import assert_one_message
from tests.runs import (
    SHARDED,
    assert_same_run,
    curve,
    failure,
    merged,
    rows,
    run,
    saved_steps,
    step_folder,
    tensors,
    tiny,
    toy_pairs,
)

NOISY = {"noise": {"documents": True, "ratio": [0.2, 0.5]}, "data": {"order": "bucketed"}}


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """The sections of a tiny run on monolingual and parallel text, and its folder in one process."""
    folder = tmp_path_factory.mktemp("toy")
    sections = merged(toy_pairs(folder), NOISY)
    run(folder / "run", **sections)
    return sections, folder / "run"


@pytest.mark.parametrize(
    ("ranks", "tensor", "changes"),
    [
        (4, 2, {"train": {"micro_tokens": 60, "recompute": True}}),
        (3, 1, merged(SHARDED["fsdp"], {"fsdp": {"prefetch": 2}, "train": {"micro_batch": 2}})),
        (4, 2, merged(SHARDED["zero2"], {"train": {"micro_batch": 2}, "deepspeed": {"recompute": True}})),
        (2, 1, merged(SHARDED["zero3"], {"train": {"micro_tokens": 60}})),
    ],
    ids=["tp2 x dp2", "fsdp", "zero2", "zero3"],
)
def test_any_layout_gives_the_same_run_and_translations(toy, tmp_path, ranks, tensor, changes):
    sections, reference = toy
    run(tmp_path, ranks, tensor, **merged(sections, changes))
    assert_same_run(tmp_path, reference)
    for key in ("valid_chrf", "valid_loss/en", "count/source_tokens", "count/examples"):
        assert curve(tmp_path, key) == pytest.approx(curve(reference, key), rel=1e-4) and curve(tmp_path, key)


def test_a_resume_is_a_seek_and_a_change_of_noise_is_refused(toy, tmp_path):
    sections, reference = toy
    run(tmp_path, **merged(sections, {"train": {"stop_at": 5}}))
    changed = merged(sections, {"noise": {"ratio": 0.1}, "train": {"global_tokens": 201}})
    message = failure(UserError, tmp_path, **changed)
    assert "noise.ratio is [0.1]" in message and "train.global_tokens is 201 tokens" in message
    run(tmp_path, **sections)
    assert_same_run(tmp_path, reference, tolerance=0)
    run(tmp_path, 2, **merged(changed, {"run": {"allow_changes": ["noise", "train"]}, "train": {"steps": 9}}))
    assert saved_steps(tmp_path)[-1] == 9


class _ChecksTheFirstLoss(Callback):
    def start(self, loop):
        (batch,) = loop.task.micro_batches(1)
        sources = [row[row >= 0] for row in batch["source"]]
        assert [row[-2:].tolist() for row in sources] == [[256, 265]] * 2  # </s> <2en>
        assert batch["tokens"][:, 0].tolist() == [264] * 2  # <2de>
        self.expected = 0
        for source, tokens, labels in zip(sources, batch["tokens"], batch["labels"], strict=True):
            labels = labels[labels >= 0]
            assert tokens[1 : len(labels)].tolist() == labels[:-1].tolist() and labels[-1] == 256
            log_p = F.log_softmax(loop.backend.model(source[None], tokens[None, : len(labels)])[0], 1)
            self.expected -= float(
                (0.9 * log_p[range(len(labels)), labels] + 0.1 * log_p.mean(1)).sum().detach()
            )

    def after_step(self, loop, result):
        assert (result.tokens, result.loss) == (13, pytest.approx(self.expected / 13))


def test_the_smoothed_loss_is_that_of_the_shifted_targets_without_padding(tmp_path):
    sections = toy_pairs(tmp_path)
    (tmp_path / "en").write_text("abcde\nabc\n")
    (tmp_path / "de").write_text("ABCDEFG\nABCD\n")
    changes = {
        "model": {"dropout": 0, "init_std": 0.3},
        "data": {"mono": {}, "split": None},
        "train": {"steps": 1},
    }
    run(tmp_path / "run", callbacks=[_ChecksTheFirstLoss()], **merged(sections, changes))
    assert rows(tmp_path / "run")[0]["padding"] == pytest.approx((2 + 3) / (14 + 16), abs=1e-4)


@pytest.fixture(scope="session")
def overfit(tmp_path_factory):
    """A model that knows two lines in two languages by heart: of 2 and of 29 letters."""
    folder = tmp_path_factory.mktemp("overfit")
    texts = {
        "en": ["hi", "long"] * 2 + ["hi"],
        "xx": ["ab", "abcdefghijklmnopqrstuvwxyzabc"],
        "yy": ["z", "y"],
    }
    for lang, lines in texts.items():
        (folder / lang).write_text("\n".join((lines * 3)[:5] if lang != "en" else lines) + "\n")
    pairs = [
        {"from": "en", "to": to, "source": f"{folder}/en", "target": f"{folder}/{to}"} for to in ("xx", "yy")
    ]
    run(
        folder / "run",
        model={"arch": "mbart", "layers": 1, "dropout": 0, "max_positions": 48, "init_std": 0.1},
        data={"train": [], "parallel": pairs, "valid_parallel": pairs, "split": None, "seq_len": 48},
        train={"steps": 120, "global_batch": 10, "eval_every": 60, "save_every": 40},
        checkpoint={"keep_last": 3},
        optim={"lr": 0.01},
        translate={"max_length": -40},
    )
    return folder


def test_each_tag_gives_its_own_language_and_nothing_is_cut_short(overfit, megalm):
    for lang in ("xx", "yy"):
        options = ("--input", overfit / "en", "--from", "en", "--to", lang, "--reference", overfit / lang)
        done = megalm("translate", overfit / "run", *options)
        assert done.stdout == (overfit / lang).read_text()
        assert json.loads(done.stderr)["chrf"] == curve(overfit / "run", f"valid_chrf/en-{lang}")[-1] == 100
    assert_one_message(
        megalm("translate", overfit / "run", *options[:5], "zz"), "no tag for the language 'zz'"
    )


def test_validation_and_the_command_agree_with_sacrebleu(toy, megalm, tmp_path):
    folder = toy[1]
    for lang in ("en", "de"):
        (tmp_path / lang).write_text("".join((folder.parent / lang).read_text().splitlines(True)[55:]))
    files = ("--input", tmp_path / "en", "--reference", tmp_path / "de", "--window", 36)
    scores = json.loads(megalm("translate", folder, *files, "--output", tmp_path / "out").stdout)
    lines = [(tmp_path / name).read_text().split("\n")[:-1] for name in ("out", "de")]
    assert scores["chrf"] == curve(folder, "valid_chrf")[-1] == corpus_chrf(lines[0], lines[1:]).score
    done = megalm("translate", folder, *files, "--score")
    assert len(done.stdout.splitlines()) == 5
    assert json.loads(done.stderr.splitlines()[-1])["loss"] == pytest.approx(
        curve(folder, "valid_loss/en-de")[-1]
    )


def test_one_line_comes_out_for_each_line_in(overfit, megalm, tmp_path):
    (tmp_path / "in").write_text("hi\n\n \nh\ri\u2028\n" + "x" * 99 + "\nlong", newline="")
    done = megalm("translate", overfit / "run", "--input", tmp_path / "in", "--batch-size", 2)
    lines = done.stdout.splitlines()
    assert (len(lines), lines[:3], len(lines[5])) == (6, ["ab", "", ""], 29) and "from line 5" in done.stderr
    (tmp_path / "link").symlink_to(tmp_path / "out")
    done = megalm(
        "translate",
        overfit / "run",
        "--input",
        overfit / "en",
        "--max-length",
        -9,
        "--output",
        tmp_path / "link",
    )
    assert (
        "2 translation(s) ended at the limit" in done.stderr
        and (tmp_path / "out").read_text().count("\n") == 5
    )
    beams = json.loads(
        megalm("translate", overfit / "run", "--input", overfit / "en", "--all-beams").stdout.split("\n")[0]
    )
    assert len(beams) == 4 and beams[0]["text"] == "ab" and beams[0]["score"] > beams[1]["score"]


def test_mistakes_with_the_commands(overfit, reference, megalm):
    translate = ("translate", overfit / "run", "--input", overfit / "en")
    for arguments, words in [
        ((*translate, "--beam", 0), "beam is 0"),
        ((*translate, "--length-penalty", 400), "length_penalty is 400"),
        ((*translate, "--min-length", -9, "--max-length", -3), "shorter than min_length"),
        ((*translate, "--to", "xx"), "both --from and --to"),
        ((*translate, "--score"), "without --reference"),
        ((*translate, "--output", overfit / "en"), "overwrite"),
        ((*translate, "--average", 4), "has 3 checkpoint(s)"),
        (("translate", reference, *translate[2:]), "has no encoder"),
        (("generate", overfit / "run", "--prompt", "a"), "megalm translate"),
    ]:
        assert_one_message(megalm(*arguments), words)


def test_an_export_translates_raw_text_in_plain_transformers(overfit, toy, tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    lines = ["hi", "long", "some other text"]
    for number, (folder, direction) in enumerate(
        [(overfit / "run", ("en", "yy")), (overfit / "run", None), (toy[1], None)]
    ):
        export_model(folder, out := tmp_path / str(number), direction=direction)
        tokenizer, model = AutoTokenizer.from_pretrained(out), AutoModelForSeq2SeqLM.from_pretrained(out)
        written = model.generate(**tokenizer(lines, return_tensors="pt", padding=True))
        theirs = [
            " ".join(text.splitlines()) for text in tokenizer.batch_decode(written, skip_special_tokens=True)
        ]
        limits = {"max_length": -47, "min_length": 0} if folder == toy[1] else {}
        assert theirs == package.load(folder).translate(lines, *direction or (), **limits)
        assert theirs == package.load(out).translate(lines, **limits)


def test_checkpoints_are_averaged(overfit):
    last = [tensors(step_folder(overfit / "run", step)) for step in (80, 120)]
    with open_model(overfit / "run", average=2) as stored:
        table = stored.build().encoder.embedding.positions.weight
    assert_close(table, sum(own["encoder.embedding.positions.weight"] for own in last) / 2)


class _Scripted(Callback):
    def start(self, loop):
        scores = [1.0, 3.0, 2.0, 3.0, 9.0]
        loop.task.scores = lambda *_: {"bleu": scores[loop.progress.step - 1]}


def test_the_best_checkpoint_is_kept_and_patience_ends_the_run(toy, tmp_path):
    changes = {
        "train": {"eval_every": 1, "patience": 2},
        "checkpoint": {"best_by": "valid_bleu", "keep_last": 1},
    }
    for _ in range(2):
        result = run(tmp_path, callbacks=[_Scripted()], **merged(toy[0], changes))
        assert (result.status, result.step, saved_steps(tmp_path)) == ("finished", 4, [2, 4])
    with open_model(tmp_path / "best") as stored:
        assert stored.path.name == "step_00000002"


def test_fine_tuning_starts_from_the_pretrained_model(toy, tmp_path):
    changes = {
        "model": {"init_from": str(toy[1])},
        "data": {"mono": {}},
        "noise": {"documents": False},
        "optim": {"lr": 0},
    }
    sections = merged(toy[0], changes)
    del sections["model"]["arch"], sections["model"]["encoder_layers"]
    run(tmp_path, **sections)
    assert curve(tmp_path, "valid_loss") == pytest.approx(curve(toy[1], "valid_loss/en-de"))


def test_inspect_shows_what_the_model_sees(toy, megalm, tmp_path):
    (tmp_path / "a.yaml").write_text(dump_config(tiny(tmp_path / "run", **toy[0])))
    facts = json.loads(megalm("inspect", tmp_path / "a.yaml", "data.parallel_share=0").stdout)
    assert all(
        row["encoder"].endswith("</s><2en>") and row["decoder"].startswith("<2en>")
        for row in facts["examples"]
    )
    assert "[MASK]" in str(facts["examples"]) and facts["data"][2].split()[:3] == ["en", "55", "100.0%"]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": {"arch": "gpt2", "encoder_layers": None}}, "data.mono is for an encoder-decoder"),
        ({"data": {"valid": "a.txt"}}, "data.valid means nothing"),
        ({"model": {"positions": "relative"}}, "only look back"),
        ({"noise": {"ul2_per_batch": True}}, "noise.ul2_per_batch means nothing"),
        ({"data": {"parallel": [{"form": "en"}]}}, "A pair has from, to, source, target"),
    ],
)
def test_bad_configs(toy, tmp_path, changes, words):
    with pytest.raises(UserError, match=words):
        tiny(tmp_path, **merged(toy[0], changes))


def test_mistakes_that_need_the_data(toy, tmp_path):
    def message(kind, **changes):
        return failure(kind, tmp_path, **merged(toy[0], changes))

    assert "validation gives valid_loss, valid_loss/en," in message(UserError, checkpoint={"best_by": "bleu"})
    assert "needs a BPE or unigram" in message(DataError, noise={"subword_sampling": 0.1})
