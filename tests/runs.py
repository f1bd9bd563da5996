"""Tiny runs on real text, and what they leave in their folder."""

import json
import os
import sysconfig
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from megalm.checkpoint import CheckpointFolder, open_checkpoint, read_tensor
from megalm.config import config_from_dict
from megalm.training import Callback
from megalm.training.run import train
from tests.ranks import on_ranks

TEXT = str(Path(sysconfig.get_path("stdlib")) / "textwrap.py")
OTHER_TEXT = str(Path(sysconfig.get_path("stdlib")) / "bisect.py")

# Dropout is on, clipping triggers, and no tensor-parallel size divides the vocabulary.
TINY = {
    "model": {"layers": 2, "hidden": 32, "heads": 4, "dropout": 0.1, "vocab_size": 401},
    "data": {"train": TEXT, "split": [97, 3], "tokenizer": "byte", "seq_len": 16, "prefetch": 2},
    "train": {"steps": 20, "global_batch": 8, "clip_grad": 0.5, "eval_every": 10, "peak_tflops": 1},
    "optim": {"lr": 3e-3, "warmup_steps": 2},
}

FSDP = {"backend": "fsdp"}
SHARDED = {
    "fsdp": {"parallel": FSDP},
    "hsdp": {"parallel": FSDP, "fsdp": {"sharding": "hybrid", "shard_size": 2}},
    **{f"zero{stage}": {"parallel": {"backend": "deepspeed", "zero": stage}} for stage in (1, 2, 3)},
}
OFFLOADED = {
    "fsdp offload": {"parallel": FSDP, "fsdp": {"offload": True}},
    "zero2 offload": {**SHARDED["zero2"], "deepspeed": {"offload": "optimizer"}},
    "zero3 offload": {**SHARDED["zero3"], "deepspeed": {"offload": "all"}},
}


def tiny(folder, **sections):
    """The tiny config with some keys changed, as in `tiny(folder, train={"steps": 5})`."""
    base = {**TINY, "run": {"dir": str(folder)}}
    return config_from_dict({name: base.get(name, {}) | sections.get(name, {}) for name in base | sections})


def _train(config, callbacks):
    return train(config, callbacks=callbacks)


def run(folder, ranks=1, tensor=1, callbacks=(), backend="gloo", **sections):
    """Train or resume the tiny config on some layout, and return the result of rank 0."""
    config = tiny(folder, **sections).replace("parallel", tensor=tensor)
    return on_ranks(ranks, _train, config, callbacks, backend=backend)[0]


def _failure(config, callbacks, kind):
    with pytest.raises(kind) as raised:
        train(config, callbacks=callbacks)
    return str(raised.value)


def failure(kind, folder, ranks=1, tensor=1, callbacks=(), **sections):
    """The message with which every rank of a run fails."""
    config = tiny(folder, **sections).replace("parallel", tensor=tensor)
    (message,) = set(on_ranks(ranks, _failure, config, callbacks, kind))
    return message


def rows(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def curve(folder, key="loss"):
    return [row[key] for row in rows(folder) if key in row]


def assert_same_run(folder, reference, tolerance=1e-4):
    """With no tolerance, the last checkpoints must be equal too."""
    assert curve(folder, "step") == curve(reference, "step")
    for key in ("lr", "tokens", "loss_scale"):
        assert curve(folder, key) == curve(reference, key)
    for key in ("loss", "grad_norm", "valid_loss"):
        expected = curve(reference, key)
        assert curve(folder, key) == (pytest.approx(expected, rel=tolerance) if tolerance else expected)
    for section in () if tolerance else ("model", "optimizer"):
        torch.testing.assert_close(tensors(folder, section), tensors(reference, section), rtol=0, atol=0)


def tensors(path, section="model"):
    with open_checkpoint(path) as checkpoint:
        return {name: read_tensor(checkpoint, name, section) for name in checkpoint.entries(section)}


def saved_steps(folder):
    return CheckpointFolder(Path(folder) / "checkpoints").steps()


def step_folder(folder, step):
    return CheckpointFolder(Path(folder) / "checkpoints").of_step(step)


class At(Callback):
    """Calls `action(loop, *args)` after some steps, on one rank or on all."""

    def __init__(self, steps, action, *args, rank=None):
        self.steps, self.action, self.args, self.rank = steps, action, args, rank

    def after_step(self, loop, result):
        if loop.progress.step in self.steps and self.rank in (None, loop.world.rank):
            self.action(loop, *self.args)


class Poison(Callback):
    """Multiplies the loss of some steps or, given a `parameter`, its gradient, on one rank or on all."""

    def __init__(self, steps, factor=float("nan"), parameter=None, rank=None):
        self.steps, self.factor, self.parameter, self.rank = steps, factor, parameter, rank

    def start(self, loop):
        def spoil(value):
            due = loop.progress.step + 1 in self.steps and self.rank in (None, loop.world.rank)
            return value * self.factor if due and loop.backend.model.training else value

        def spoil_gradient(weight, grad):
            if grad is not None:
                return spoil(grad)
            weight.main_grad.copy_(spoil(weight.main_grad))  # The layer has added it to its bucket already.
            return None

        def hook_weight(module, _):  # During a pass, since FSDP has other parameters outside it.
            if not vars(weight := getattr(module, name)).setdefault("poisoned", False):
                weight.poisoned = weight.register_hook(partial(spoil_gradient, weight))

        if self.parameter:
            path, _, name = self.parameter.rpartition(".")
            loop.backend.model.get_submodule(path).register_forward_pre_hook(hook_weight)
        else:
            loss_sums = loop.task.loss_sums
            loop.task.loss_sums = lambda model, batch: spoil(loss_sums(model, batch))


def toy_pairs(folder, count=60):
    """Sections for an encoder-decoder, on lines of uneven length whose "German" is their last words in capitals."""
    lines = [line.strip()[:40] for line in Path(TEXT).read_text().splitlines() if line.strip()][:count]
    for name, own in {"en": lines, "de": [" ".join(line.upper().split()[-3:]) for line in lines]}.items():
        (Path(folder) / name).write_text("\n".join(own) + "\n")
    pair = {"from": "en", "to": "de", "source": f"{folder}/en", "target": f"{folder}/de"}
    return {
        "model": {"arch": "mbart", "encoder_layers": 1, "max_positions": 48},
        "data": {
            "train": [],
            "mono": {"en": pair["source"]},
            "parallel": [pair],
            "split": [11, 1],
            "seq_len": 36,
        },
        "train": {
            "global_batch": None,
            "global_tokens": 200,
            "label_smoothing": 0.1,
            "steps": 8,
            "eval_every": 8,
        },
        "translate": {"beam": 2, "max_length": 0.3, "batch": 2},
    }


def merged(*layers):
    """Sections for `run`, each over those before."""
    names = {name for layer in layers for name in layer}
    return {name: {k: v for layer in layers for k, v in layer.get(name, {}).items()} for name in names}


def events(folder):
    """Those of a TensorBoard folder."""
    from tensorboardX.proto.event_pb2 import Event

    for path in sorted(Path(folder).glob("events.*")):
        content = path.read_bytes()
        while content:
            length = int.from_bytes(content[:8], "little")
            yield Event.FromString(content[12 : 12 + length])
            content = content[16 + length :]


def short_documents(folder):
    """A data section whose samples each hold a few documents, hidden from one another."""
    words = Path(TEXT).read_text().split()[:3000]
    (folder / "words.jsonl").write_text("".join(json.dumps({"text": word}) + "\n" for word in words))
    return {"train": str(folder / "words.jsonl"), "reset_attention": True, "reset_positions": True}


@contextmanager
def traced_only(breaks_on_rank=None):
    """torch.compile with its whole front end, and without Inductor's minutes. It yields the list of graphs."""
    compile_, graphs = torch.compile, []

    def backend(graph, inputs):
        if torch.distributed.get_rank() == breaks_on_rank:
            raise RuntimeError("no C++ compiler was found")
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with mock.patch.object(torch, "compile", partial(compile_, backend=backend)):
        yield graphs
    torch.compiler.reset()


WHOLE_TABLE = bool(os.getenv("MEGALM_TEST_WHOLE_TABLE"))


def by_default(cases, *names):
    """Only the named `cases`, unless MEGALM_TEST_WHOLE_TABLE asks for all. The others repeat their parts."""
    return cases if WHOLE_TABLE else {name: cases[name] for name in names}


def by_default_without(cases, *names):
    assert set(names) <= set(cases)
    return by_default(cases, *(name for name in cases if name not in names))
