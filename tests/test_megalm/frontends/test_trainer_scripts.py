"""Scripts that use Trainer, started as users start them."""

import ast
import json
import re
import signal
import sys

import pytest

from data_utils.tokenization import load_tokenizer
from tests.jobs import TORCHRUN, Job, finish, python
from tests.runs import TEXT
from tests.shared_data import REPO

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, sys, torch
from megalm import Trainer
folder = sys.argv[1]
trainer = Trainer(env_type="pytorchDDP", num_gpus=2, epochs=10**6, save_dir=folder + "/run", tensorboard_dir=None)
with open(f"{folder}/{trainer.rank}.json", "x") as file:
    json.dump([sys.argv[2:], trainer.world_size, os.environ["ENV_TYPE"], os.getenv("GPUS_PER_NODE")], file)
torch.distributed.barrier()
"""
ENDLESS = """
class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}
trainer.train(Model(1, 1), train_dataset=[{"x": torch.ones(1)}] * 4)
"""


def test_it_launches_itself_and_returns_the_status_of_a_rank(tmp_path):
    (tmp_path / "mine.py").write_text(SCRIPT + "sys.exit(7 * trainer.rank)  # It knows --not_call_launch.")
    arguments = ["--unknown", "a b; $(touch x)", ""]
    done = python("mine.py", tmp_path, *arguments, cwd=tmp_path, fork=False)
    assert done.returncode == 7 and "Rank 1 exited with status 7" in done.stderr, done.stderr
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert seen == [[[*arguments, "--not_call_launch"], 2, "pytorchDDP", "2"]] * 2


def test_under_torchrun_nothing_is_launched_again(tmp_path, monkeypatch):
    monkeypatch.delenv("GPUS_PER_NODE", raising=False)  # Any Trainer of this process sets it.
    (tmp_path / "train.py").write_text(SCRIPT)
    finish(*TORCHRUN, "--nproc-per-node=2", "train.py", tmp_path, cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "1.json").read_text()) == [[], 2, "pytorchDDP", None]


def test_ctrl_c_saves_and_ends_all_ranks(tmp_path):
    (tmp_path / "mine.py").write_text(SCRIPT + ENDLESS)
    with Job(tmp_path, sys.executable, tmp_path / "mine.py", tmp_path) as job:
        job.wait_for(" iteration ")
        job.process.send_signal(signal.SIGINT)
        assert job.wait() == 75
    latest = (tmp_path / "run/latest_iteration.txt").read_text().split()[0]
    assert f"go on from iteration {latest}" in job.log and "Traceback" not in job.log


def test_the_examples_are_short():
    lengths = [len(path.read_text().splitlines()) for path in REPO.glob("examples/*.py")]
    assert len(lengths) == 5 and max(lengths) < 60


def test_the_classifier_example(tmp_path):
    done = python(REPO / "examples/classifier.py", cwd=tmp_path)
    assert done.returncode == 0 and ast.literal_eval(done.stdout)["accuracy"] > 95, done.stderr


def _validation_losses(done):
    assert done.returncode == 0, done.stderr
    return [float(loss) for loss in re.findall(r"validation loss at .* \| ([\d.]+)", done.stderr)]


def test_the_tensor_parallel_example(tmp_path):
    assert _validation_losses(python(REPO / "examples/tensor_parallel.py", cwd=tmp_path))[-1] < 3


def test_the_hugging_face_example(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=300)).save_pretrained(
        tmp_path / "start"
    )
    load_tokenizer("byte").save(tmp_path / "start")
    (loss,) = _validation_losses(
        python(REPO / "examples/finetune_hf.py", tmp_path / "start", TEXT, tmp_path / "out")
    )
    before, after = (
        GPT2LMHeadModel.from_pretrained(tmp_path / name).lm_head.weight for name in ("start", "out")
    )
    assert loss < 5.7 and (before - after).abs().max() > 1e-3
