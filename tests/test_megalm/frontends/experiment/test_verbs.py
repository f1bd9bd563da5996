"""What each verb leaves, and what a second run skips."""

import io
import json
import os
import shutil
import signal
from html.parser import HTMLParser
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from megalm import UserError
from megalm.experiment import Analyzer, Callback, DataInstanceProcessor, Experiment, Model
from megalm.frontends.experiment.loaded import token_metrics
from megalm.frontends.experiment.tracking import tracker_key
from megalm.runtime.errors import Interrupted
from tests.experiments import MBART, call, experiment, lines, write_config
from tests.ranks import on_ranks
from tests.runs import curve, tensors


@Analyzer.register("count", exist_ok=True)
class Count(Analyzer):
    def __init__(self, times: int = 1, **kwargs):
        super().__init__(**kwargs)
        self.times = times

    def analyze(self):
        self.log(
            {"count": self.times * len(self.dl_factory.examples(self.split)), "words": len(self.tokenizer)}
        )


@Callback.register("stop", exist_ok=True)
class Stop(Callback):
    def __init__(self, step: int):
        self.step = step

    def after_step(self, loop, result):
        if loop.progress.step == self.step:
            raise Interrupted("As if killed.")


@Model.register("bigram", exist_ok=True)
class Bigram(Model):
    class Table(torch.nn.Embedding):
        def forward(self, input_ids, attention_mask, labels):
            return {"logits": super().forward(input_ids)}

    def build(self):
        return self.Table(self.vocab_size, self.vocab_size)


def _times(root):
    return {
        str(path): path.stat().st_mtime_ns
        for pattern in ("pred_*", "analysis/*/*", "*/checkpoint-*")
        for path in root.glob(pattern)
    }


def test_full_step_fills_the_folder_and_skips_finished_work(tmp_path):
    analyzers = [
        "seq2seq",
        {"type": "attention", "num_examples_per_category": 1},
        {"type": "runtime", "max_categories": 2},
    ]
    splits = {"valid": {"count": 3, "min_length": 5}, "test": {"min_length": 5}}
    patch = {
        "analyzers": analyzers,
        "trainer": {"callbacks": ["save_predictions"]},
        "dataset": {"instance_processor": {"generate": splits}},
    }
    own = experiment(tmp_path, patch)
    results, root = own.full_step(), own.exp_root
    expected = """config.json metadata.json dotenv.txt logs/full_step.log tokenizer.json checkpoints/checkpoint-6
        checkpoints/final/manifest.json checkpoints/trainer_state.json checkpoints/pred_test_results.json
        checkpoints/train_results.json pred_combined_valid.jsonl eval_on_valid_predictions/1_epoch-0.8_step-000004.jsonl
        analysis/Seq2SeqAnalyzer__test/log_Seq2SeqAnalyzer__test.json analysis/RuntimeAnalyzer__valid/runtime.png"""
    assert [name for name in expected.split() if not (root / name).exists()] == []
    assert json.loads((root / "checkpoints/all_results.json").read_text())["pred_test_num_samples"] == 11
    assert results["pred_valid_loss"] == pytest.approx(min(curve(root, "eval_loss")))
    for row in lines(root / "pred_combined_test.jsonl"):
        assert row["prediction"].startswith(f"{row['prompt']} <sep>") and row["target"] == row["prompt"][::-1]
    maps = load_file(next(root.glob("analysis/AttentionAnalyzer__test/category-005*.safetensors")))["decoder"]
    torch.testing.assert_close(maps.tril().sum(3), torch.ones(2, 2, 12))
    times = json.loads((root / "analysis/RuntimeAnalyzer__test/log.json").read_text())
    assert (
        0
        < times["pred/test_runtime_training_memory_mib_5"]
        < times["pred/test_runtime_training_memory_mib_6"]
    )
    assert (root / "report_test.html").read_text().count("data:image/png") == 4
    before = _times(root)
    assert experiment(tmp_path, patch).full_step() == results and _times(root) == before


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    own = experiment(tmp_path_factory.mktemp("trained"), {"trainer": {"greater_is_better": True}})
    own.train()  # The highest loss is the first.
    return own.exp_root


@pytest.fixture
def moved(trained, tmp_path):
    shutil.copytree(trained, tmp_path / "tiny", symlinks=True)
    return lambda *patches: experiment(tmp_path, {"trainer": {"greater_is_better": True}}, *patches)


def test_which_checkpoint_is_used(moved):
    own, checkpoints = moved(), moved().exp_root / "checkpoints"
    assert [own.get_loaded_trainer(*how).step for how in ((True,), (False,), (True, "checkpoint-4"))] == [
        2,
        6,
        4,
    ]
    own.full_step(load_best=False)
    assert (
        json.loads((checkpoints / "all_results.json").read_text())["pred_test_checkpoint"] == "checkpoint-6"
    )
    with pytest.raises(UserError, match="has no checkpoint-5"):
        own.get_loaded_trainer(checkpoint_name="checkpoint-5")
    next(checkpoints.glob("checkpoint-2/model/*")).write_bytes(b"")
    with pytest.raises(UserError, match="checkpoint-2 is damaged"):
        own.evaluate()
    (checkpoints / "trainer_state.json").unlink()
    assert own.get_loaded_trainer(True).step == 6
    with pytest.raises(UserError, match="require_best_model"):
        moved({"analyzers": [{"type": "count", "require_best_model": True}]}).analyze_all()
    shutil.rmtree(checkpoints)
    with pytest.raises(UserError, match="Run train first"):
        own.predict()


def test_predictions_are_tied_to_the_checkpoint_the_data_and_their_content(moved):
    own, path = moved(), moved().exp_root / "pred_out_test.jsonl"

    def is_made(action):
        before = path.exists() and path.stat().st_mtime_ns
        action()
        return path.stat().st_mtime_ns != before

    other_data = moved({"dataset": {"instance_processor": {"generate": {"test": {"max_length": 7}}}}})
    assert is_made(own.predict) and not is_made(own.predict) and is_made(lambda: own.predict(force=True))
    assert "pred_test_f1" in own.predict(enable_metrics=True).keys() - own.predict().keys()
    with pytest.raises(UserError, match="present data"):
        other_data.combine_pred()
    assert is_made(other_data.predict) and is_made(lambda: other_data.predict(load_best=False))
    path.write_text(path.read_text().replace("<sep>", "x"))
    assert is_made(lambda: other_data.predict(load_best=False))


@pytest.mark.parametrize(
    "patch, key",
    [
        ({"trainer": {"learning_rate": 1}}, "trainer.learning_rate is 1"),
        ({"model": {"position_encoding_type": "none"}}, "model.position_encoding_type"),
        ({"dataset": {"instance_processor": {"seed": 1}}}, "other training data"),
        ({"dataset": {"decoder_only_mask_inputs": False}}, "other training data"),
    ],
)
def test_a_changed_config_is_not_taken_for_finished_work(moved, patch, key):
    with pytest.raises(UserError, match=key):
        moved(patch).train()
    assert moved({"trainer": {"max_steps": 7}}).train()["global_step"] == 7


def test_evaluate_and_an_analyzer_from_its_own_file(moved, tmp_path):
    results = moved().train_and_evaluate(test_split="validation")
    assert (
        results["eval_valid_loss"] == pytest.approx(results["best_metric"])
        and results["eval_valid_num_samples"] == 7
    )
    (tmp_path / "mine.yaml").write_text("{type: count, times: 2, split: valid}")
    assert moved().analyze(tmp_path / "mine.yaml") == {"count": 14, "words": 9}


def test_an_analyzer_from_its_own_file_overwrites_none_of_the_configs(moved, tmp_path):
    own = moved({"analyzers": [{"type": "count", "split": "valid"}]})
    configured = own.analyze_all()
    (log,) = own.exp_root.glob("analysis/Count*__valid/log.json")
    (tmp_path / "mine.yaml").write_text("{type: count, times: 2, split: valid}")
    assert own.analyze(tmp_path / "mine.yaml") != configured == json.loads(log.read_text())


def test_a_damaged_last_checkpoint_is_no_finished_training(moved):
    shard = next(moved().exp_root.glob("checkpoints/checkpoint-6/model/*"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    with pytest.raises(UserError, match="checkpoint-6 is damaged"):
        moved().train()


def test_ctrl_c_ends_a_line_and_not_the_shell(moved, monkeypatch, capsys):
    class Keyboard(io.StringIO):
        def readline(self):
            if (line := super().readline()) == "^C\n":
                signal.raise_signal(signal.SIGINT)
            return line

    monkeypatch.setattr("sys.stdin", Keyboard("^C\nlist_checkpoints\n"))
    moved().console_inference()
    assert "checkpoint-2 (best)" in capsys.readouterr().out.split("Interrupted")[1]


def _predict(path):
    return call(path, "predict", "test", True, True, True)


@pytest.mark.parametrize("model", [{}, MBART], ids=["decoder", "mbart"])
def test_predictions_are_whole_in_order_and_alike_on_any_ranks(tmp_path, model):
    own = experiment(tmp_path, model, {"trainer": {"max_steps": 60, "eval_steps": 60, "save_steps": 60}})
    own.train()
    trainer, found = own.get_loaded_trainer(), []
    expected = [trainer.generate([example["source"]])[0] for example in trainer.dl_factory.examples("test")]
    for ranks in (1, 2, 3):
        found.append(on_ranks(ranks, _predict, tmp_path / "tiny.json")[-1] | {"pred_test_runtime": 0})
        assert [
            row["prediction"].split("<sep>", 1)[-1].strip()
            for row in lines(own.exp_root / "pred_out_test.jsonl")
        ] == expected
    assert found[0] == found[1] == found[2] and len(set(expected)) > 1


@pytest.mark.parametrize(
    "ranks, parallel",
    [(3, {}), (4, {"tensor": 2, "backend": "fsdp"}), (2, {"backend": "deepspeed", "zero": 3})],
)
def test_a_broken_run_goes_on_on_another_layout(trained, tmp_path, ranks, parallel):
    with pytest.raises(Interrupted):
        experiment(tmp_path, {"trainer": {"callbacks": [{"type": "stop", "step": 3}]}}).train()
    on_ranks(
        ranks,
        call,
        write_config(tmp_path, {"trainer": {"parallel": parallel}, "analyzers": ["seq2seq"]}),
        "hp_step",
    )
    for key in ("step", "loss", "eval_loss"):
        assert curve(tmp_path / "tiny", key) == pytest.approx(curve(trained, key), rel=1e-4)


def test_early_stopping_and_a_users_model(tmp_path):
    patch = {
        "model": {"type": "bigram", "config": None},
        "trainer": {"learning_rate": 0, "early_stopping": 2, "max_steps": 50},
    }
    results = experiment(tmp_path, patch).hp_step()
    assert (results["global_step"], results["best_model_checkpoint"], results["num_total_params"]) == (
        6,
        "checkpoint-2",
        81,
    )
    assert experiment(tmp_path, patch).train()["global_step"] == 6
    assert tensors(tmp_path / "tiny/checkpoints/final")["weight"].shape == (9, 9)


@Model.register("normed", exist_ok=True)
class Normed(Model):
    class Table(torch.nn.Module):
        def __init__(self, size):
            super().__init__()
            self.table, self.norm = torch.nn.Embedding(size, size), torch.nn.BatchNorm1d(size)

        def forward(self, input_ids, attention_mask, labels):
            logits = self.norm(self.table(input_ids).transpose(1, 2)).transpose(1, 2)
            self.calls = getattr(self, "calls", 0) + self.training
            if self.training and self.calls == 2:
                logits.register_hook(lambda gradient: gradient * torch.inf)
            return {"logits": logits}

    def build(self):
        return self.Table(self.vocab_size)


def test_a_skipped_update_leaves_no_trace_in_a_batch_norm(tmp_path):
    own = experiment(tmp_path, {"model": {"type": "normed", "config": None}})
    own.train()
    assert own.get_loaded_trainer().model.module.norm.num_batches_tracked == 5


def test_metrics_by_hand():
    found = token_metrics([[5, 6], [5, 6, 7], [4], [2]], [[5, 6], [5, 6], [5, 6, 7, 8], [2]], unknown=2)
    assert found == {"seq_acc": 0.25, "acc": 0.4, "recall": 0.4444, "precision": 0.5714, "f1": 0.5}


class _Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_users_text_stays_text_and_the_edit_distance_is_real(tmp_path):
    hostile = "<script>alert(1)</script> $\\x$ </td>&amp;"
    (tmp_path / "train.tsv").write_text("a\tx y z\n")
    (tmp_path / "test.jsonl").write_text(
        json.dumps({"source": hostile, "target": f"x {hostile} z", "category": "$\\x$/<b>"})
    )
    files = {
        "data_root": str(tmp_path),
        "validation_filename": "train.tsv",
        "test_filename": "test.jsonl",
        "instance_processor": None,
    }
    training = {"max_steps": 30, "eval_steps": 30, "save_steps": 30}
    own = experiment(tmp_path, {"dataset": files, "trainer": training, "analyzers": ["seq2seq", "attention"]})
    results, page = own.full_step(), _Page((tmp_path / "tiny/report_test.html").read_text())
    assert (
        not page.tags & {"script", "b"}
        and {"ins", "del", "img"} <= page.tags
        and page.texts.count(hostile) == 2
    )
    assert [
        results[f"pred/{key}_overall"] for key in ("test_editDistance", "valid_editDistance", "valid_acc")
    ] == [3, 0, 1]


def test_the_shell(moved, monkeypatch, capsys):
    typed = [
        'generate "1 2"',
        "set_target_tokens [__import__('os').mkdir('ran')]",
        "nonsense",
        "load checkpoint-3",
        'set_target_tokens ["1", "2"]',
        'next_token "1 2"',
        'tokenize "1 x"',
        "list_checkpoints",
        "load checkpoint-4",
        "set_gen_max_length 3",
        'generate "1 2"',
        "history",
        "save_shell",
        "close",
        "history",
    ]
    own = moved()
    monkeypatch.chdir(own.exp_root)
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(typed)))
    own.console_inference()
    answers = [answer.strip("\n") for answer in capsys.readouterr().out.split("(model) ")[1:]]
    assert len(answers) == 14 and answers[0] == own.get_loaded_trainer().generate(["1 2"])[0]
    assert all(answer.startswith("Error") for answer in answers[1:4]) and not os.path.exists("ran")
    top, targets = (part.splitlines() for part in answers[5].split("Target tokens:\n"))
    assert (
        sum(float(line.split()[1]) for line in top) == pytest.approx(1, abs=1e-3)
        and len(set(targets) & set(top)) == 2
    )
    assert "['1', '<unk>']" in answers[6] and answers[7].startswith("checkpoint-2 (best)")
    assert answers[8:12] == ["Loaded step 4.", "", "", "\n".join(typed[:11])]
    assert "Loaded step 4." in next(own.exp_root.glob("shell_*.txt")).read_text()


@pytest.mark.slow
def test_weights_and_biases_offline(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    own = experiment(
        tmp_path, {"project_name": "mine", "global_vars": {"force_offline": True}, "analyzers": ["seq2seq"]}
    )
    own.hp_step()
    (log,) = own.exp_root.glob("wandb/offline-run-*/*.wandb")
    for key in (
        "train/global_step",
        "train/learning_rate",
        "eval/seq_acc",
        "pred/valid_acc_overall",
        "pred/valid_table",
        "num_total_params",
    ):
        assert key.encode() in log.read_bytes()
    assert list(map(tracker_key, ["test_f1", "loss"])) == ["test/f1", "train/loss"]


def test_a_resumed_experiment_sends_each_step_once(tmp_path, monkeypatch):
    wandb, tracked = pytest.importorskip("wandb"), {"project_name": "mine"}
    monkeypatch.setattr(wandb, "init", init := mock.Mock())
    init.return_value.id = "run"
    with pytest.raises(Interrupted):
        experiment(tmp_path, tracked, {"trainer": {"callbacks": [{"type": "stop", "step": 3}]}}).train()
    experiment(tmp_path, tracked).train()
    rows = [sent.args[0] for sent in init.return_value.log.call_args_list]
    assert [row["train/global_step"] for row in rows if "train/learning_rate" in row] == [1, 2, 3, 4, 5, 6]


@DataInstanceProcessor.register("judge", exist_ok=True)
class Judge(DataInstanceProcessor.by_name("s2s_reverse")):
    mood = True

    def __init__(self, kind: bool = True, **options):
        super().__init__(**options)
        self.kind = kind

    def is_prediction_correct(self, prediction, data_instance):
        return self.kind == self.mood


def test_another_judge_gives_another_analysis(tmp_path, monkeypatch):
    def accuracy(kind, force=False):
        patch = {
            "dataset": {"instance_processor": {"type": "judge", "kind": kind}},
            "analyzers": [{"type": "seq2seq"}],
        }
        return experiment(tmp_path, patch, {"trainer": {"max_steps": 2}}).full_step(force=force)[
            "pred/test_acc_overall"
        ]

    assert (accuracy(True), accuracy(False)) == (1, 0)
    monkeypatch.setattr(Judge, "mood", False)
    assert accuracy(False, force=True) == 1


def test_what_would_spoil_a_trained_model_is_refused(tmp_path):
    experiment(tmp_path, {"trainer": {"max_steps": 2}}).train()
    with pytest.raises(UserError, match="cannot be compared"):
        experiment(tmp_path).train(eval_split="test")
    with pytest.raises(UserError, match="sep_token"):
        experiment(tmp_path, {"dataset": {"decoder_only_input_output_sep_token": "1"}}).predict()
    child = {
        "model": {"pretrained_path": "tiny"},
        "tokenizer": {"type": "pretrained", "hf_model_name": "unused"},
    }
    with pytest.raises(UserError, match="was trained with"):
        experiment(tmp_path, child, name="child").train()


def test_debugging_and_sweeps_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("APP_EXPERIMENT_NAME", "mine")
    roots = {experiment(tmp_path).exp_root, Experiment(write_config(tmp_path), debug_mode=True).exp_root}
    for rate in (1, 2):
        (tmp_path / "sweep.json").write_text(json.dumps({"trainer.learning_rate": rate}))
        roots.add(experiment(tmp_path, {"sweep_run": f"{tmp_path}/sweep.json"}).exp_root)
    assert len(roots) == 4
