"""One step: how losses are summed, what is updated, and what never touches the host."""

import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mpu
from data_utils.tokenization import load_tokenizer
from megalm.contracts import LossTerm, Task
from megalm.corpora import open_corpora
from megalm.models import Decoder
from megalm.optim import AnnealingLR
from megalm.parallel import DDPBackend, Recipe
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import World
from megalm.tasks import CausalLMTask, make_task
from megalm.tasks.slices import rank_slice
from megalm.training import Loop, launch_step
from megalm.training.run import build_backend, build_model
from tests.models import MANY_OPTIONS, VARIANTS
from tests.ranks import on_ranks
from tests.runs import At, curve, merged, rows, run, tensors, tiny, toy_pairs

CPU = torch.device("cpu")


class _Table(Task):
    """A task whose tokens' losses are given: `values` times one weight, where `real` is true."""

    terms = (LossTerm("table"),)

    def __init__(self, values, real, micro_batch):
        part = rank_slice(
            len(values), micro_batch, mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size()
        )
        own = [torch.tensor(table)[list(part.rows)].split(part.sizes) for table in (values, real)]
        self._batches = [{"values": v, "real": r} for v, r in zip(*own, strict=True)]

    def micro_batches(self, step):
        return self._batches

    def finish_step(self, ran):
        pass

    def counts(self, batch):
        return batch["real"].sum().view(1)

    def loss_sums(self, model, batch):
        return model((batch["values"] * batch["real"]).view(-1, 1)).sum().view(1)


def _one_sgd_step(values, real, micro_batch):
    model, timers = nn.Linear(1, 1, bias=False), PhaseTimers(CPU)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), weight_decay=0.5)
    backend = DDPBackend(
        model, Recipe(lambda _: optimizer, lambda _: AnnealingLR(optimizer, 0.1, 0, 1)), CPU, timers
    )
    result = Loop(_Table(values, real, micro_batch), backend, World(), timers, 1)._step(1)
    return result.loss, result.grad_norm, result.skipped, round(model.weight.item(), 6)


@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 2), (1, 1), (2, 1)])
def test_the_loss_is_one_sum_over_one_count(ranks, micro_batch):
    values, real = [[4.0, 9, 9], [0, 0, 0]], [[1, 0, 0], [1, 1, 1]]
    assert set(on_ranks(ranks, _one_sgd_step, values, real, micro_batch, tensor=1)) == {(1, 1, None, 0.85)}


def test_a_short_last_micro_batch_weighs_what_it_holds():
    values = [[0.0], [0], [0], [0], [5]] * 2
    assert set(on_ranks(2, _one_sgd_step, values, [[1]] * 10, 2, tensor=1)) == {(1, 1, None, 0.85)}


@pytest.mark.parametrize(
    ("real", "expected"), [([[1], [0]], (4, 4, None, 0.55)), ([[0], [0]], (0, 0, "no_targets", 1))]
)
def test_ranks_without_targets(real, expected):
    assert set(on_ranks(2, _one_sgd_step, [[4.0], [7]], real, 1, tensor=1)) == {expected}


def test_a_step_without_targets_is_counted_and_reported(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "p" * 300, "text": "t" * 20}))
    data = {"train": str(tmp_path / "a.jsonl"), "split": None}
    run(tmp_path / "run", 2, data=data, train={"global_batch": 2, "steps": 10})
    skipped = [row for row in rows(tmp_path / "run") if row.get("skipped") == "no_targets"]
    assert 7 <= len(skipped) == rows(tmp_path / "run")[-1]["skipped_steps"] < 10
    assert {row["loss"] for row in skipped} == {0}


def _plain_loop(config):
    """The run as anyone would write it, with torch's own loss, clipping and AdamW."""
    task = CausalLMTask(config, open_corpora(config, load_tokenizer("byte")), CPU)
    model = Decoder.build(config.model, config.run.seed)
    matrices = [p for name, p in model.named_parameters() if "norm" not in name and "bias" not in name]
    others = [p for name, p in model.named_parameters() if "norm" in name or "bias" in name]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95))
    numbers = []
    for step in range(1, 21):
        (batch,) = task.micro_batches(step)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch["tokens"], keys=batch["keys"]).transpose(1, 2), batch["labels"])
        loss.backward()
        numbers.append((loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()))
        optimizer.step()
    task.close()
    return zip(*numbers, strict=True)


def test_the_loop_equals_a_plain_one(tmp_path):
    optim = {"schedule": "constant", "warmup_steps": 0}
    run(tmp_path, 4, 2, optim=optim, train={"micro_batch": 3})
    losses, norms = _plain_loop(tiny(tmp_path, optim=optim, model={"max_positions": 16}))
    assert curve(tmp_path) == pytest.approx(losses, rel=1e-5)
    assert curve(tmp_path, "grad_norm") == pytest.approx(norms, rel=1e-4)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_validation_counts_each_token_once_on_any_layout_and_in_any_round(tmp_path, ranks):
    text = "Five samples of sixteen tokens, and the last one is short of that length"
    (tmp_path / "valid.txt").write_text(text + "\n")
    data = {"split": None, "valid": str(tmp_path / "valid.txt")}
    run(tmp_path / "run", ranks, data=data, train={"steps": 2, "eval_every": 1}, optim={"lr": 0})
    model = Decoder.build(tiny(tmp_path, model={"max_positions": 16}).model, 1234).eval()
    tokenizer = load_tokenizer("byte")
    ids = torch.tensor([*tokenizer.encode(text + "\n"), tokenizer.eod_id])
    logits = torch.cat([model(window.unsqueeze(0))[0] for window in ids[:-1].split(16)])
    assert curve(tmp_path / "run", "valid_loss") == pytest.approx(
        [F.cross_entropy(logits, ids[1:]).item()] * 2
    )


class _OnlyMeta(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        seen = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        # Generator states are host bytes, and torch 2.11's recomputation makes an empty placeholder there.
        stray = [t for t in seen if not t.is_meta and t.dtype != torch.uint8 and t.shape != (0,)]
        assert not stray, f"{func} has a tensor on {stray[0].device}"
        return result


def _meta_step(config):
    meta = torch.device("meta")
    corpora = open_corpora(config, load_tokenizer("byte", langs=["en", "de"]))
    reader, task = (make_task(config, corpora, device) for device in (CPU, meta))
    batches = [{name: value.to(meta) for name, value in batch.items()} for batch in reader.micro_batches(1)]
    reader.close()
    mpu.model_parallel_seed(0)
    model = build_model(config, meta, task.objective.losses)
    for loss in task.objective.losses:
        loss.before_step(batches)
    backend = build_backend(config, model, 1, meta, PhaseTimers(meta))
    # torch has a meta kernel for fused AdamW, and leaves the device off its list.
    with mock.patch("torch.optim.adam._device_dtype_check_for_fused"), _OnlyMeta():
        for _ in range(2):
            assert all(tensor.is_meta for tensor in launch_step(task, backend, batches))
    assert {
        shard.box.name for shard in backend.gradients()
    } == model.shapes.keys() - model.buffer_dtypes.keys()


@pytest.mark.parametrize("tensor", [1, 2])
@pytest.mark.parametrize("tuned", [False, True])
def test_a_step_on_the_meta_device(tensor, tuned):
    """A meta tensor has no value, so a wait for one raises."""
    train = {"micro_batch": 3, "recompute": tuned, "exact": tuned, "label_smoothing": 0.1 * tuned}
    data = {"reset_positions": tuned, "reset_attention": tuned}
    on_ranks(
        tensor, _meta_step, tiny("unused", train=train, data=data, model={"max_positions": 16}), tensor=tensor
    )


@pytest.mark.parametrize("arch", ["deepseek_v3", "gpt_oss", "qwen3_next"])
def test_experts_in_bf16_never_wait_for_the_host(arch):
    model = {"arch": arch, "experts": 12, "expert_hidden": 16, "max_positions": 16, "mtp_layers": 1}
    sections = {"train": {"precision": "bf16"}, "data": {"reset_attention": True}}
    on_ranks(1, _meta_step, tiny("unused", model=model, **sections), tensor=1)


@pytest.mark.parametrize("name", ["llama", "relative", "mbart", "options"])
def test_a_step_of_each_model_on_the_meta_device(tmp_path, name):
    sections = {"model": VARIANTS[name] | {"max_positions": 16}} if name in VARIANTS else toy_pairs(tmp_path)
    if name == "options":
        sections = merged(
            sections, MANY_OPTIONS, {"model": {"expert_hidden": 16}, "train": {"precision": "bf16"}}
        )
    on_ranks(2, _meta_step, tiny("unused", **sections), tensor=2)


def _assert_copies_equal(loop):
    assert loop.backend.drifted_parameter() is None


def test_replicated_parameters_stay_identical_across_a_resume(tmp_path):
    callbacks = [At(range(21), _assert_copies_equal)]
    run(tmp_path, 4, 2, callbacks, train={"stop_at": 9})
    assert run(tmp_path, 4, 2, callbacks).status == "finished"
    assert "embedding.tokens.weight" in tensors(tmp_path)
    assert not [name for name in tensors(tmp_path) if "head" in name]
