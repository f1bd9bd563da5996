"""Every `megalm` command of the manual runs as it is written, but for its sizes, and so do the tutorial's scripts."""

import json
import random
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from data_utils import load_tokenizer, prepare
from megalm.config import load_config, plan_segments, shipped_configs
from megalm.convert import export_model
from megalm.training.run import fit_layout
from tests.jobs import MEGALM, Job, megalm, python, write_config
from tests.runs import OTHER_TEXT, TEXT, assert_same_run, run, saved_steps
from tests.shared_data import REPO
from tests.test_docs import PAGES

pytestmark = pytest.mark.slow

SHORT = "train={steps: 4, epochs: null, eval_every: 2, save_every: 2, log_every: 1, eval_samples: 4}"
NARROW = "model={layers: 1, hidden: 32}"
FLAGS = {
    "pretrain-gpt2": "--train-data notes.txt --tokenizer-type CharacterLevelTokenizer --num-layers 1 --hidden-size 16 "
    "--num-attention-heads 2 --seq-length 16 --train-iters 2",
    "pretrain-nmt": "--langs en,de --mono_src a.en,a.de --tokenizer_name_or_path tok -m runs/flags",
}
SMALLER = {
    r" \[[^][]*\]": "",  # What a synopsis marks as optional.
    r"\bCONFIG\b": "run.yaml",
    r"translate MODEL": "translate runs/pairs",
    r"\bMODEL\b": "runs/demo",
    r"(pretrain-\w+) FLAGS": lambda match: f"{match[1]} {FLAGS[match[1]]}",
    r"pretrain-nmt (?!--help)": "pretrain-nmt --num_batches 2 --d_model 16 --encoder_layers 1 --decoder_layers 1 "
    "--encoder_attention_heads 2 --decoder_attention_heads 2 --encoder_ffn_dim 16 --decoder_ffn_dim 16 ",
    r"--vocab-size \d+": "--vocab-size 400",
    r"--nproc 8(?!.*pipeline)": "--nproc 4",
    r"--stride 512": "--stride 8",
    r"--max-new-tokens \d+": "--max-new-tokens 3",
    r"steps=2000": "steps=6",
    r"stop_at=500": "stop_at=3",
    r"step_00008000": "step_00000020",
    r"=8000": "=20",
    r"=9000": "=22",
    r"2: 6}": "2: 2}",
    r"\$SLURM_ARRAY_TASK_ID/16": "0/1",
    r"cooldown_steps=\d+": "cooldown_steps=2",
}
# These need hosts, old files or minutes, and the test beside each runs its like.
ELSEWHERE = {
    "megalm doctor --hostfile": "test_doctor_sees_both_hosts_and_a_missing_path",
    "megalm inspect chat.yaml": "test_inspect_marks_the_trained_tokens_and_a_run_reports_what_it_leaves_out",
    "megalm train chat.yaml": "test_smollm2_answers_and_fine_tunes_as_in_transformers",
    "megalm generate runs/chat": "test_from_a_new_tokenizer_to_a_conversation",
    "megalm import old/": "test_any_size_loads_on_any_other_and_no_pickled_code_runs",
    "megalm experiment --configs examples/experiments/reverse": "test_the_reverse_example_learns_across_a_kill",
}


def _blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", Path(page).read_text(), re.DOTALL)


def _commands(block):
    lines = re.sub(r"\s*\\\n\s*", " ", block).splitlines()
    return [line for line in lines if line.startswith("megalm ") and not line.startswith(tuple(ELSEWHERE))]


def _scaled_down(command):
    for pattern, smaller in SMALLER.items():
        command = re.sub(pattern, smaller, command)
    arguments = shlex.split(command, comments=True)[1:]
    if arguments[0] == "train" and arguments[1] in shipped_configs():
        arguments += [SHORT, "optim.warmup_steps=1"]
        arguments += ["data.seq_len=16"] if arguments[1] == "finetune" else [NARROW]
        arguments += ["train.global_tokens=256", "optim.cooldown_steps=2"] * arguments[1].startswith(
            "multi30k"
        )
    return arguments[: arguments.index(">")] if ">" in arguments else arguments


def _megalm(folder, arguments):
    # doctor would spend over a minute in the C++ compiler. test_doctor.py traces the kernels that it then leaves
    # out, and test_layouts.py compiles a run.
    env = {"CXX": "no-such-compiler"} if arguments[0] == "doctor" else {}
    megalm(*arguments, cwd=folder, env=env, check=True)


def _python(folder, code):
    name = re.match(r"# (\w+\.py)\n|", code)[1]
    (folder / (name or "script.py")).write_text(code)
    return name or python("script.py", cwd=folder, check=True).stdout


@pytest.fixture(scope="module")
def _files(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("manual"), random.Random(0)
    words = re.findall("[a-z]+", Path(TEXT).read_text())
    lines = [" ".join(draw.sample(words, 2))[:12] for _ in range(200)]
    texts = {
        "notes.txt": Path(TEXT).read_text(),
        "test.txt": Path(OTHER_TEXT).read_text()[:200],
        "news/a.txt": "क ख",
    }
    for name, count in {"train": 200, "mono": 150, "a": 100, "val": 4, "test": 3}.items():
        texts |= {f"{name}.en": "\n".join(lines[:count]), f"{name}.de": "\n".join(lines[:count]).upper()}
    records = "".join(json.dumps({"prompt": "say ", "text": f"{line} it"}) + "\n" for line in lines)
    texts |= {"prompts.txt": "def\nimport", "pairs.jsonl": records, "crawl/1.jsonl": records}
    texts["input.txt"] = texts["notes.txt"]
    texts["lambada.jsonl"] = json.dumps({"text": "a b c"})
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    zstandard = pytest.importorskip("zstandard")
    (folder / "crawl/2.jsonl.zst").write_bytes(zstandard.compress(records.upper().encode()))
    write_config(folder, run={"dir": "runs/demo"}).rename(folder / "run.yaml")
    run(folder / "runs/demo")
    shutil.copytree(folder / "runs/demo", folder / "runs/big", symlinks=True)
    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"):  # A folder goes before a hub name.
        export_model(folder / "runs/demo", folder / name, check=False)
    for name in ("tok", "new"):
        _megalm(
            folder, _scaled_down(f"megalm tokenizer a.en a.de --langs en,de --vocab-size 400 --output {name}")
        )
    _megalm(
        folder,
        _scaled_down("megalm train multi30k run.dir=runs/pairs data.tokenizer=tok optim.cooldown_steps=2"),
    )
    return folder


@pytest.fixture
def folder(_files, tmp_path):
    return shutil.copytree(_files, tmp_path / "work", symlinks=True)


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if page.stem not in ("tutorial", "large-run", "architecture")
        and any(_commands(code) for _, code in _blocks(page))
    ],
    ids=lambda page: page.name,
)
def test_the_commands_of_a_page(folder, page):
    if page.stem in ("checkpoints", "training"):  # These make that run themselves.
        shutil.rmtree(folder / "runs/demo")
    if page.stem == "extending":
        for kind, code in _blocks(page):
            if kind == "python":
                _python(folder, code)
    if page.stem == "pretrain-nmt":
        shutil.copytree(folder / "tok", folder / "tokenizer")
    for number, command in enumerate(
        c for kind, code in _blocks(page) if kind == "sh" for c in _commands(code)
    ):
        arguments = _scaled_down(command)
        own_run = [f"run.dir=runs/{number}"] * ("model.init_from=runs/big" in arguments)
        _megalm(folder, arguments + own_run)


def test_the_large_run_up_to_its_rehearsal_and_the_export(tmp_path):
    """The rehearsal's small run stands in for the one that sbatch would make."""
    blocks = _blocks(REPO / "docs/large-run.md")
    (tmp_path / "llama_8b.yaml").write_text(dict(blocks)["yaml"])
    (tmp_path / "crawl").mkdir()
    (tmp_path / "crawl/1.jsonl").write_text(
        (json.dumps({"text": Path(TEXT).read_text()[:2000]}) + "\n") * 200
    )
    for command in (command for kind, code in blocks if kind == "sh" for command in _commands(code)):
        _megalm(tmp_path, _scaled_down(command.replace("runs/llama_8b", "runs/rehearsal")))
    assert json.loads((tmp_path / "llama-8b-hf/config.json").read_text())["num_key_value_heads"] == 2


def test_the_scripts_of_the_pages_on_data_inference_and_experiments(folder):
    for name, text in (("web", TEXT), ("books", OTHER_TEXT)):
        (folder / f"{name}.txt").write_text(Path(text).read_text() * 10)
        prepare([folder / f"{name}.txt"], folder / name, load_tokenizer("byte"))
    pages = [
        REPO / f"docs/{name}.md" for name in ("data", "tokenizers", "sampling", "inference", "experiments")
    ]
    scripts = [code for page in pages for kind, code in _blocks(page) if kind == "python"]
    assert len(scripts) >= len(pages)
    assert _python(folder, "\n".join([*scripts, "print(batch['tokens'].shape)"])).endswith("(8, 1024)\n")


def test_what_is_left_out_here_has_a_test_elsewhere():
    tests = "".join(path.read_text() for path in REPO.glob("tests/**/test_*.py"))
    manual = "".join(page.read_text() for page in PAGES)
    assert all(f"def {test}(" in tests and command in manual for command, test in ELSEWHERE.items())


def _walk(number):
    section = (REPO / "docs/tutorial.md").read_text().split("\n## ")[number]
    blocks = re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL)
    commands = [_scaled_down(command) for kind, code in blocks if kind == "sh" for command in _commands(code)]
    return commands, [code for kind, code in blocks if kind == "python"]


def test_the_walk_from_raw_text_to_transformers(folder):
    (tokenize, start, *rest), (script,) = _walk(1)
    start += ["train={steps: 20, global_batch: 8}"]
    _megalm(folder, tokenize)
    with Job(folder, *MEGALM, *start, cwd=folder) as job:
        job.wait_for("Saved")
        assert job.process.poll() is None
        job.process.send_signal(signal.SIGKILL)
    assert 0 < max(saved_steps(folder / "runs/notes")) < 20
    for arguments in rest:
        _megalm(folder, arguments)
    assert _python(folder, script).startswith("The")
    alone = [word for word in start if word not in ("--nproc", "2")]
    _megalm(folder, [*alone, "parallel.tensor=1", "run.dir=runs/unbroken"])
    assert_same_run(folder / "runs/notes", folder / "runs/unbroken")


def test_the_walk_to_a_chat_model(tmp_path):
    """The recipe's sources are short stand-ins, and its phases last for a few steps."""
    (text := tmp_path / "runs/python_text").mkdir(parents=True)
    for name, source in (("reference", TEXT), ("source", OTHER_TEXT)):
        parts = Path(source).read_text().split("\n\n")
        (text / f"{name}.jsonl").write_text("".join(json.dumps({"text": part}) + "\n" for part in parts * 3))
    small = [
        NARROW,
        "data.train_tokenizer=400",
        "evals.limit=4",
        "train.eval_samples=4",
        "optim.warmup_steps=1",
    ]
    small += ["phases.ramp.ramp_from=16", "phases.chat.optim.warmup_steps=1"]
    small += [f"phases.{name}.steps=2" for name in ("ramp", "main", "anneal", "chat")]
    for arguments in _walk(2)[0]:
        if arguments[1] == "recipe":
            arguments = [word for word in arguments if word != SHORT] + small
        if "--dry-run" not in arguments:  # test_phases.py has the plan.
            megalm(*arguments, *["--max-new-tokens=3"] * ("--chat" in arguments), cwd=tmp_path, check=True)
    assert saved_steps(tmp_path / "runs/recipe") == [2, 4, 6, 8]
    assert "<|im_start|>" in (tmp_path / "recipe-hf/chat_template.jinja").read_text()
    assert "evals/quiz/acc" in (tmp_path / "recipe.html").read_text()

    (command,) = _commands(dict(_blocks(REPO / "docs/tutorial.md"))["bash"])
    segments = plan_segments(load_config("recipe", shlex.split(command)[5:]))
    assert all(fit_layout(segment.config, 8).global_batch % 32 == 0 for segment in segments)


def test_the_walk_to_a_translator(folder):
    commands, (script,) = _walk(3)
    for arguments in commands:
        _megalm(folder, arguments)
    assert _python(folder, script).startswith("[")


def test_the_walk_with_a_model_of_ones_own(tmp_path):
    for script in _walk(4)[1]:
        _python(tmp_path, script)
    assert (tmp_path / "checkpoints/latest_iteration.txt").read_text().split()[0] == "160"


def test_the_worked_example_adds_a_model(tmp_path):
    blocks = dict(_blocks(REPO / "docs/architecture.md"))
    _python(tmp_path, blocks["python"])
    for command in _commands(blocks["sh"]):
        done = megalm(*_scaled_down(command), cwd=tmp_path, check=True)
        assert command[0] != "train" or "will export as transformers' arcee." in done.stderr
    assert json.loads(done.stdout)["logit_error"] < 1e-4
    assert json.loads((tmp_path / "arcee-hf/config.json").read_text())["model_type"] == "arcee"
