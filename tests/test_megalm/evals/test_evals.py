"""Downstream scores and bits per byte, against one process, a plain formula and lm-evaluation-harness."""

import json
import math
import random
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

import megalm
from data_utils.errors import DataError
from megalm.config import load_config, lower_is_better
from megalm.convert import export_model
from megalm.evals.suite import Request
from megalm.runtime import generators
from megalm.runtime.errors import UserError
from megalm.training.run import train
from tests.ranks import on_ranks
from tests.runs import SHARDED, TEXT, At, Poison, curve, failure, merged, rows, run, tiny

WORDS = Path(TEXT).read_text().split()
SHORT = {"train": {"steps": 3, "eval_every": 3, "eval_samples": 8}, "model": {"max_positions": 96}}


@pytest.fixture(scope="module")
def quiz(tmp_path_factory):
    draw, path = random.Random(0), tmp_path_factory.mktemp("tasks") / "quiz.jsonl"
    words = sorted({word for word in WORDS if word.isalpha() and len(word) < 7})
    records = [
        {"question": " ".join(draw.sample(words, 2)), "choices": draw.sample(words, 3), "answer": number % 3}
        for number in range(11)
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _scores(folder):
    return [row for row in rows(folder) if any(key.startswith("evals/") for key in row)]


class _EachKindOfRequest:
    """Takes the place of the harness's tasks, which are slow to import. Its metrics show any change of an answer."""

    def __init__(self, config):
        texts = [" ".join(WORDS[start : start + start % 4 + 1]) for start in range(20, 25)]
        settings = [{"max_gen_toks": 3}, {"max_gen_toks": 2, "temperature": 1.0}]
        self.requests = [
            *(Request("all", "loglikelihood", (text, " the")) for text in texts),
            Request("all", "loglikelihood_rolling", ("many words " * 10,)),
            *(Request("all", "generate_until", (text, own)) for own in settings for text in texts[:3]),
            Request("all", "generate_until", (texts[0], {"max_gen_toks": 2, "num_beams": 2})),
        ]
        self.lower_is_better = {}

    def scores(self, answers):
        numbers = [*(total for total, _ in answers[:5]), answers[5], zlib.crc32(repr(answers[6:]).encode())]
        return {f"evals/all/{index}": number for index, number in enumerate(numbers)}


def _train_on_each_kind(config):
    with mock.patch("megalm.evals.evaluator.HarnessTasks", _EachKindOfRequest):
        return train(config).metrics


def _last_metrics(folder, quiz, ranks=1, **sections):
    evals = {"tasks": [str(quiz), "all"], "every": 2, "batch": 2, "limit": 3}
    config = tiny(folder, **merged(SHORT, {"evals": evals, "model": {"experts": 2}}, sections))
    first, *others = (
        {key: value for key, value in metrics.items() if key.startswith(("evals/", "valid_"))}
        for metrics in on_ranks(ranks, _train_on_each_kind, config)
    )
    assert all(other == first for other in others)
    return first


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, quiz):
    return _last_metrics(tmp_path_factory.mktemp("alone"), quiz)


LAYOUTS = {
    "tensor, sequence and context": (4, {"parallel": {"tensor": 2, "sequence": True, "context": 2}}),
    "pipeline and expert": (4, {"parallel": {"pipeline": 2, "expert": 2}}),
    "fsdp": (2, SHARDED["fsdp"]),
    "zero3": (2, SHARDED["zero3"]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_gives_the_scores_of_one_process(tmp_path, quiz, one_process, name):
    ranks, sections = LAYOUTS[name]
    assert {"evals/quiz/acc", "evals/all/6", "valid_bpb"} <= one_process.keys()
    assert _last_metrics(tmp_path, quiz, ranks, **sections) == pytest.approx(one_process, rel=1e-4)


def test_scoring_leaves_the_losses_bit_for_bit(tmp_path, quiz):
    half = {"train": {"precision": "bf16"}}
    assert "evals/all/6" in _last_metrics(tmp_path / "with", quiz, 2, **half)
    _last_metrics(tmp_path / "without", quiz, 2, **half, evals={"tasks": []})
    for key in ("loss", "grad_norm", "valid_loss"):
        assert curve(tmp_path / "with", key) == curve(tmp_path / "without", key)


def test_scores_survive_a_resume_and_a_rollback_and_rank_checkpoints(tmp_path, quiz):
    sections = merged(
        SHORT,
        {"evals": {"tasks": str(quiz), "every": 2}, "train": {"steps": 7, "save_every": 3}},
        {"checkpoint": {"best_by": "evals/quiz/acc_norm"}},
    )
    run(tmp_path, **merged(sections, {"train": {"stop_at": 3}}))
    run(tmp_path, callbacks=[Poison({5})], **sections)
    assert (tmp_path / "rollbacks.jsonl").exists()
    assert [row["step"] for row in _scores(tmp_path)] == [2, 4, 6, 7]
    best = max(_scores(tmp_path), key=lambda row: row["evals/quiz/acc_norm"])
    assert (tmp_path / "best").resolve().name == f"step_{best['step']:08d}"


def _end(loop):
    loop.end_early()


def test_a_run_that_ends_early_is_scored(tmp_path, quiz):
    run(tmp_path, callbacks=[At({1}, _end)], evals={"tasks": str(quiz)}, **SHORT)
    assert [row["step"] for row in _scores(tmp_path)] == [1]


def test_a_mistake_gives_one_message_on_every_rank_before_step_1(tmp_path, quiz):
    def message(ranks=1, kind=UserError, **sections):
        return failure(kind, tmp_path / "run", ranks, **sections)

    (long := tmp_path / "long.jsonl").write_text(
        json.dumps({"query": "q", "choices": ["a" * 20, "b"], "gold": 0})
    )
    assert "task long of evals.tasks: The continuation" in message(2, evals={"tasks": str(long), "batch": 1})
    assert "not a file" in message(evals={"tasks": "none.jsonl"})
    assert "line 1" in message(kind=DataError, evals={"tasks": TEXT})
    assert "evals/quiz/acc_norm" in message(
        evals={"tasks": str(quiz)}, checkpoint={"best_by": "evals/quiz/f1"}
    )
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_the_direction_of_a_metric_follows_its_name():
    lower = ["valid_loss", "valid_bpb/books", "evals/wiki/word_perplexity", "evals/wmt/ter,none"]
    higher = ["valid_bleu/loss", "evals/loss/acc", "evals/gsm8k/exact_match,strict-match"]
    assert [name for name in lower + higher if lower_is_better(name)] == lower


def test_bits_per_byte_leave_out_prompts_and_special_tokens(tmp_path):
    records = {"a": [("say ", "naïve"), ("", "日本")], "b": [("why? ", "because")]}
    for name, own in records.items():
        lines = [json.dumps({"prompt": prompt, "text": text}) + "\n" for prompt, text in own]
        (tmp_path / name).with_suffix(".jsonl").write_text("".join(lines))
    data = {
        "split": None,
        "valid": [str(tmp_path / f"{name}.jsonl") for name in records],
        "samples": "document",
    }
    metrics = run(tmp_path / "run", data=data, **SHORT).metrics

    model, bits, counts = megalm.load(tmp_path / "run"), {}, {}
    for name, own in records.items():
        for prompt, text in own:
            ids, first = torch.tensor(list((prompt + text).encode())), max(1, len(prompt))
            losses = torch.nn.functional.cross_entropy(
                model.module(ids[None, :-1])[0], ids[1:], reduction="none"
            )
            bits[name] = bits.get(name, 0) + losses[first - 1 :].sum().item() / math.log(2)
            counts[name] = counts.get(name, 0) + len(ids) - first
        assert metrics[f"valid_bpb/{name}.jsonl"] == pytest.approx(bits[name] / counts[name], rel=1e-5)
    assert metrics["valid_bpb"] == pytest.approx(sum(bits.values()) / sum(counts.values()), rel=1e-5)
    ended = [
        (prompt, text + model.tokenizer.decode([model.tokenizer.eod_id])) for prompt, text in records["a"]
    ]
    assert model.perplexity(ended)["bits_per_byte"] == pytest.approx(metrics["valid_bpb/a.jsonl"], rel=1e-5)


def _write_tasks(folder, quiz):
    data = {"data_files": {"test": str(quiz)}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "fewshot_split": "test"}
    shared |= {"doc_to_text": "question", "doc_to_target": "{{' ' + choices[answer]}}"}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "cloze": {"output_type": "loglikelihood"},
        "whole": {"output_type": "loglikelihood_rolling", "num_fewshot": 0},
        "write": {
            "output_type": "generate_until",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4},
            "process_results": "FUNCTION",
            "metric_list": [{"metric": "checksum", "aggregation": "mean", "higher_is_better": False}],
        },
        "unsafe": {"output_type": "loglikelihood", "unsafe_code": True},
    }
    folder.mkdir()
    (folder / "own.py").write_text(
        "import zlib\ndef check(doc, texts): return {'checksum': zlib.crc32(texts[0].encode()) % 1000}"
    )
    for name, own in tasks.items():
        text = yaml.safe_dump({"task": name, **shared, **own})
        (folder / f"{name}.yaml").write_text(text.replace("FUNCTION", "!function own.check"))
    return ["choose", "cloze", "whole", "write"]


@pytest.mark.slow
def test_the_scores_equal_the_harness_on_the_exported_model(tmp_path, quiz, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    names, states = _write_tasks(tmp_path / "tasks", quiz), []
    evals = {
        "tasks": [*names, str(quiz)],
        "include_path": str(tmp_path / "tasks"),
        "num_fewshot": 1,
        "limit": 9,
    }
    sections = merged(SHORT, {"train": {"steps": 12}, "evals": evals | {"every": 6}})
    watch = At({5, 6}, lambda loop: states.append(generators.all_states()))
    ours = train(tiny(tmp_path / "run", **sections), callbacks=[watch]).metrics
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)
    assert load_config(tmp_path / "run").evals.include_path is None

    export_model(tmp_path / "run", tmp_path / "hf", check=False)
    manager = TaskManager(include_path=tmp_path / "tasks", include_defaults=False)
    model = HFLM(str(tmp_path / "hf"), device="cpu", prefix_token_id=256)
    with mock.patch("lm_eval.evaluator.add_env_info"), generators.preserved():
        results = simple_evaluate(
            model, tasks=names, num_fewshot=1, limit=9, task_manager=manager, bootstrap_iters=0
        )
    expected = {
        f"evals/{task}/{key.removesuffix(',none')}": value
        for task, values in results["results"].items()
        for key, value in values.items()
        if key.endswith(",none") and "stderr" not in key
    }
    expected |= {f"evals/quiz/{metric}": expected[f"evals/choose/{metric}"] for metric in ("acc", "acc_norm")}
    assert {key: ours[key] for key in ours if key.startswith("evals/")} == pytest.approx(expected, rel=1e-4)

    for task, best_by, message in (
        ("unsafe", None, "runs code from its data set"),
        ("write", "evals/write/checksum", "rank it the other way"),
    ):
        refused = merged(sections, {"evals": {"tasks": task}, "checkpoint": {"best_by": best_by}})
        with pytest.raises(UserError, match=message):
            train(tiny(tmp_path / task, **refused))
