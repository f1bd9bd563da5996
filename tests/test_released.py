"""What a release stored still opens and trains on as it did, and what it documented still works.

scripts/pin_release.py wrote each folder of tests/released with that release's own code. If a test here fails,
fix today's code: users have files and programs like these.
"""

import ast
import contextlib
import json
import os
import runpy
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest

import megalm
from data_utils import load_tokenizer, prepare
from scripts import pin_release
from tests.jobs import TORCHRUN, finish
from tests.ranks import on_ranks
from tests.shared_data import REPO

RELEASES = {path.parent.name: path.parent for path in sorted(REPO.glob("tests/released/*/expected.json"))}
EXPECTED = {
    version: json.loads((folder / "expected.json").read_text()) for version, folder in RELEASES.items()
}
TOLERANCE = 1e-5  # Not bit for bit, since processors round differently.
HALF_PRECISION_TOLERANCE = 1e-2


def _cases(kind):
    return [(version, name) for version, expected in EXPECTED.items() for name in expected[kind]]


@pytest.fixture
def work_dir(version, tmp_path, monkeypatch):
    """The working folder is a copy of the release's files, whose configs have relative paths."""
    folder = shutil.copytree(RELEASES[version], tmp_path / "work", symlinks=True)
    monkeypatch.chdir(folder)
    return folder


def _assert_same_curves(found, expected, tolerance=TOLERANCE):
    assert len(expected["loss"]) == pin_release.FOLLOWING_STEPS
    for key, values in expected.items():
        rounded = key in ("loss", "grad_norm", "valid_loss")
        assert found[key] == pytest.approx(values, rel=tolerance if rounded else 1e-9), key


@pytest.mark.parametrize("by", ["moved folder", "config.yaml"])
@pytest.mark.parametrize(("version", "name"), _cases("resumed"))
def test_a_stored_run_resumes_with_the_released_losses(work_dir, version, name, by):
    run_dir = Path("stopped", name)
    if by == "moved folder":
        run_dir = run_dir.rename("moved")
    stored_rows = (run_dir / "metrics.jsonl").read_text()
    found = pin_release.resume(str(run_dir if by == "moved folder" else run_dir / "config.yaml"))
    tolerance = HALF_PRECISION_TOLERANCE if name in ("bf16", "fp16") else TOLERANCE
    _assert_same_curves(found, EXPECTED[version]["resumed"][name], tolerance)
    # A run that began again from step 1 would give the same losses, but would write new timings in these rows.
    rows = (run_dir / "metrics.jsonl").read_text()
    assert rows.startswith(stored_rows) and rows != stored_rows


def _train_in(folder, run_dir, overrides):
    with contextlib.chdir(folder):
        megalm.train(megalm.load_config(run_dir, overrides), console=False)


@pytest.mark.parametrize("tensor", [1, 2], ids=["data 2", "tensor 2"])
@pytest.mark.parametrize("version", RELEASES)
def test_a_run_of_four_ranks_resumes_on_two(work_dir, version, tensor):
    on_ranks(2, _train_in, work_dir, "stopped/tensor2_data2", [f"parallel.tensor={tensor}"])
    found = pin_release.curves("stopped/tensor2_data2", pin_release.STOP_STEP)
    _assert_same_curves(found, EXPECTED[version]["resumed"]["tensor2_data2"])


@pytest.mark.parametrize("version", RELEASES)
def test_every_tensor_of_a_checkpoint_reads_by_its_released_name(work_dir, version):
    expected = EXPECTED[version]["tensors"]
    assert {name: pin_release.tensor_digests(f"stopped/{name}") for name in expected} == expected


@pytest.mark.parametrize("version", RELEASES)
def test_a_prepared_corpus_and_its_tokenizer_read_the_same(work_dir, version):
    assert pin_release.read_corpus() == EXPECTED[version]["corpus"]


@pytest.mark.parametrize(("version", "name"), _cases("inference"))
def test_a_model_folder_gives_the_released_texts_and_scores(work_dir, version, name):
    found, expected = pin_release.infer(name), EXPECTED[version]["inference"][name]
    assert found["texts"] == expected["texts"]
    assert found["scores"] == pytest.approx(expected["scores"], rel=TOLERANCE)


@pytest.mark.parametrize(("version", "name"), _cases("fine_tuned"))
def test_a_model_folder_fine_tunes_with_the_released_losses(work_dir, version, name):
    _assert_same_curves(pin_release.fine_tune(name), EXPECTED[version]["fine_tuned"][name])


@cache
def _reference(name):
    """The text of docs/api.md or docs/config.md, made from today's code."""
    return runpy.run_path(str(REPO / f"scripts/{name}_reference.py"))["page"]()


def _released_names(version, kind):
    return json.loads((RELEASES[version] / "names.json").read_text())[kind]


def _parameters(signature):
    """The positional parameters' names, every parameter's default or None, and which of * and ** it has."""
    arguments = ast.parse(f"def function{signature or '()'}: ...").body[0].args
    positional = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]
    names = [*positional, *(argument.arg for argument in arguments.kwonlyargs)]
    values = [
        *[None] * (len(positional) - len(arguments.defaults)),
        *arguments.defaults,
        *arguments.kw_defaults,
    ]
    defaults = {name: value and ast.unparse(value) for name, value in zip(names, values, strict=True)}
    return positional, defaults, {star for star in ("vararg", "kwarg") if getattr(arguments, star)}


def _accepts_every_call(today, released):
    """Whether each call that fits the released signature fits today's, with the same defaults."""
    old_positional, old_defaults, old_stars = _parameters(released)
    positional, defaults, stars = _parameters(today)
    return (
        positional[: len(old_positional)] == old_positional
        and ("vararg" not in old_stars or positional == old_positional)
        and old_stars <= stars
        and all(name in defaults and value in (None, defaults[name]) for name, value in old_defaults.items())
        and all(value is not None for name, value in defaults.items() if name not in old_defaults)
    )


def test_a_signature_may_only_grow():
    for today in ("(a, b=1, *, c=2)", "(a=0, b=1, c=2)", "(a, b=1, d=3, *, e=4, c=2, **more)"):
        assert _accepts_every_call(today, "(a, b=1, *, c=2)")
    for today in ("", "(a, b=1)", "(a, *, b=1, c=2)", "(a, b=2, c=2)", "(a, b, c=2)", "(a, b=1, *, c=2, d)"):
        assert not _accepts_every_call(today, "(a, b=1, *, c=2)")


@pytest.mark.parametrize("version", RELEASES)
def test_the_released_api_names_and_signatures_remain(version):
    released, today = _released_names(version, "api"), pin_release.api_names(_reference("api"))
    assert released.keys() - today.keys() == set()
    narrowed = {
        name: (signature, today[name])
        for name, signature in released.items()
        if signature and not _accepts_every_call(today[name], signature)
    }
    assert narrowed == {}


@pytest.mark.parametrize("version", RELEASES)
def test_the_released_commands_and_flags_remain(version):
    released, today = _released_names(version, "commands"), pin_release.command_flags(_reference("api"))
    assert released.keys() - today.keys() == set()
    lost = [
        (name, flag) for name in released for flag in set(released[name].split()) - set(today[name].split())
    ]
    assert lost == []


@pytest.mark.parametrize("version", RELEASES)
def test_the_released_config_keys_and_their_choices_remain(version):
    released, today = _released_names(version, "config"), pin_release.config_keys(_reference("config"))
    assert released.keys() - today.keys() == set()
    lost = [
        (key, choice)
        for key in released
        for choice in released[key].split()
        if f"`{choice}`" not in today[key]
    ]
    assert lost == []


# Programs that run together, since they share files or a process. A doc's program is PAGE_NUMBER.py.
PROGRAMS = {
    "data": ["data_1.py", "tokenizers_1.py", "sampling_1.py", "inference_1.py", "experiments_1.py"],
    "training": ["training_1.py", "checkpoints_1.py"],
    "libraries": ["libraries_1.py"],
    "verify": ["verify-and-plan_1.py"],
    "exports": ["tutorial_1.py", "tutorial_2.py"],
    "own model": ["tutorial_3.py", "tutorial_4.py", "tutorial_5.py"],
    "trainer": ["trainer_1.py"],
    "classifier": ["examples/classifier.py"],
    "tensor parallel": ["examples/tensor_parallel.py"],
    "hugging face": ["examples/finetune_hf.py"],
    "experiments": [f"examples/experiments/{name}.jsonnet" for name in ("reverse", "scan", "positions")],
}
# What the fragment in docs/trainer.md takes for granted.
TRAINER_PREAMBLE = """
import torch

class Classifier(torch.nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

model = Classifier(2, 2)
train = valid = [{"x": torch.eye(2)[n % 2], "labels": torch.tensor(n % 2)} for n in range(64)]
"""
EXPERIMENTS = """
import os
from megalm.experiment import Experiment

os.environ.update(APP_DATA="data", APP_DS_SPLIT="length", APP_POSITIONS="alibi")
os.chdir("programs/examples/experiments")
Experiment("scan.jsonnet,positions.jsonnet")
with open("short.yaml", "w") as file:
    file.write("trainer: {max_steps: 2}")
Experiment("reverse.jsonnet,short.yaml").train()
"""


def _is_run_elsewhere(version, name):
    """Whether today's docs or examples hold the same program in the same place, where their own tests run it."""
    released = (RELEASES[version] / "programs" / name).read_text()
    if name.startswith("examples/"):
        return (REPO / name).exists() and (REPO / name).read_text() == released
    stem, _, number = name.removesuffix(".py").rpartition("_")
    page = REPO / f"docs/{stem}.md"
    if stem == "trainer" or not page.exists():  # No other test runs the fragment of docs/trainer.md.
        return False
    return pin_release.python_blocks(page)[int(number) - 1 : int(number)] == [released]


def _programs_to_run():
    """Set MEGALM_TEST_ALL_PROGRAMS to include those that other tests run too."""
    return [
        (version, group)
        for version in RELEASES
        for group, names in PROGRAMS.items()
        if os.getenv("MEGALM_TEST_ALL_PROGRAMS")
        or not all(_is_run_elsewhere(version, name) for name in names)
    ]


def _run(code, *arguments, launcher=(sys.executable,)):
    Path("program.py").write_text(code)
    finish(*launcher, "program.py", *arguments, check=True)


@pytest.mark.parametrize("version", RELEASES)
def test_every_released_program_is_in_a_group(version):
    folder = RELEASES[version] / "programs"
    stored = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert stored <= {name for names in PROGRAMS.values() for name in names}


@pytest.mark.slow
@pytest.mark.parametrize(("version", "group"), _programs_to_run())
def test_a_released_program_runs(work_dir, version, group):
    programs = [Path("programs", name).read_text() for name in PROGRAMS[group]]
    code = "\n".join(programs)
    match group:
        case "data":
            shutil.copytree("stopped/gpt2", "runs/demo", symlinks=True)
            shutil.copy("text/notes.txt", "notes.txt")
            Path("long.txt").write_text(Path("notes.txt").read_text() * 10)
            for name in ("web", "books"):
                prepare(["long.txt"], name, load_tokenizer("byte"))
            _run(code)
        case "training":
            pin_release.write_config(Path("run.yaml"), "runs/demo", [])
            _run(code)
        case "libraries":
            _run(code, launcher=[*TORCHRUN, "--nproc-per-node=2"])
        case "exports":
            megalm.export_model("models/gpt2", "notes-hf")
            megalm.export_model("models/mbart", "ende-hf", direction=("en", "de"))
            _run(code)
        case "own model":
            Path("model.py").write_text(programs[0])
            for program in programs[1:]:
                _run(program)
        case "trainer":
            _run(TRAINER_PREAMBLE + code)
        case "hugging face":
            megalm.export_model("models/gpt2", "start")
            _run(code, "start", "text/pairs.en", "tuned")
        case "experiments":
            _run(EXPERIMENTS)
        case _:
            _run(code)
