"""Each optimizer follows its paper or torch, on whole tensors, on any layout."""

import sys
import types
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import mpu
from megalm.config import OptimConfig
from megalm.contracts import LocalShard
from megalm.optim import build_optimizer, start_state
from megalm.runtime.errors import UserError
from megalm.training.run import check_run, train
from tests.runs import FSDP, SHARDED, assert_same_run, curve, run, tensors, tiny

LR, DECAY = 0.01, 0.1


def _by_torch(kind, **options):
    def steps(weight, grads):
        optimizer = kind([weight], lr=LR, weight_decay=DECAY * (weight.dim() > 1), **options)
        for weight.grad in grads:
            optimizer.step()

    return steps


def _lion(weight, grads):
    moment = 0
    for grad in grads:
        weight -= LR * ((0.9 * moment + 0.1 * grad).sign() + DECAY * (weight.dim() > 1) * weight)
        moment = 0.95 * moment + 0.05 * grad


def _lamb(weight, grads):
    first = second = 0
    for step, grad in enumerate(grads, start=1):
        first, second = 0.9 * first + 0.1 * grad, 0.95 * second + 0.05 * grad**2
        update = first / (1 - 0.9**step) / ((second / (1 - 0.95**step)).sqrt() + 1e-8)
        if weight.dim() > 1:
            update += DECAY * weight
            update *= weight.norm() / update.norm()
        weight -= LR * update


def _muon(weight, grads):
    muon = _by_torch(torch.optim.Muon, adjust_lr_fn="match_rms_adamw")
    (muon if weight.dim() > 1 else ORACLES["adamw"])(weight, grads)


ORACLES = {
    "adamw": _by_torch(torch.optim.AdamW, betas=(0.9, 0.95)),
    "sgd": _by_torch(torch.optim.SGD, momentum=0.95),
    "adafactor": _by_torch(torch.optim.Adafactor),
    "lion": _lion,
    "lamb": _lamb,
    "muon": _muon,
}


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.parametrize("rest", [(6,), ()], ids=["matrix", "vector"])
def test_a_fused_and_padded_tensor_is_updated_as_its_parts_would_be(name, rest):
    torch.manual_seed(0)
    origin = (0,) * len(rest)
    boxes = [
        mpu.Box(f"w{at}", (n, *rest), (0, *origin), (n, *rest), (at, *origin)) for at, n in [(0, 4), (4, 9)]
    ]
    local, grads = torch.randn(16, *rest), torch.randn(5, 16, *rest)
    local[13:], grads[:, 13:], grads[:, :4] = 0, 0, grads[:, :4] * 10
    before, expected = local.clone(), local.clone()
    optimizer = build_optimizer(
        [LocalShard("blocks.0.w", local, tuple(boxes))], OptimConfig(name=name, lr=LR)
    )
    start_state(optimizer)
    for local.grad in grads.clone():
        optimizer.step()
    for box in boxes:
        ORACLES[name](box.of_local(expected), [box.of_local(grad).clone() for grad in grads])
    # torch's Muon multiplies in bf16.
    assert_close(local - before, expected - before, rtol=1e-3, atol=1e-3 if name == "muon" else 1e-6)
    assert (local - before).abs().max() > 1e-2


@pytest.mark.parametrize("name", ["adafactor", "lion", "lamb", "muon"])
def test_whole_tensor_statistics_survive_sharding_and_resuming(tmp_path, name):
    optim = {"name": name, "lr": 1e-3 if name == "lion" else 1e-2}
    run(tmp_path / "one", optim=optim)
    last = SHARDED["zero3"] if name == "lion" else {}
    layouts = {5: (4, 2, {"parallel": FSDP}), 10: (4, 1, SHARDED["hsdp"]), 15: (3, 1, {"parallel": FSDP})}
    for stop_at, (ranks, tensor, sections) in {**layouts, None: (4, 2, last)}.items():
        run(tmp_path / "many", ranks, tensor, optim=optim, train={"stop_at": stop_at}, **sections)
    assert_same_run(tmp_path / "many", tmp_path / "one")
    assert curve(tmp_path / "one")[-1] < curve(tmp_path / "one")[0] - 0.1


def test_8bit_adamw_tracks_adamw_in_less_state_and_resumes_exactly(reference, tmp_path):
    for name, stop_at in [("whole", None), ("broken", 7), ("broken", None)]:
        run(tmp_path / name, 2, optim={"name": "adamw_8bit"}, train={"stop_at": stop_at})
    assert_same_run(tmp_path / "broken", tmp_path / "whole", tolerance=0)
    assert curve(tmp_path / "whole") == pytest.approx(curve(reference), rel=0.01)
    assert tensors(tmp_path / "whole", "optimizer")["embedding.tokens.weight.state1"].dtype == torch.uint8


def test_a_branch_may_take_another_optimizer(reference, tmp_path, caplog):
    config = tiny(tmp_path, run={"resume_from": str(reference)}, optim={"name": "muon"}, train={"steps": 22})
    assert train(config).metrics["loss"] < curve(reference)[10]
    assert "muon starts with no state" in caplog.text


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"optim": {"name": "lamb"}, **SHARDED["zero1"]}, "whole matrices"),
        ({"optim": {"name": "adamw_8bit"}, "parallel": {"tensor": 2}}, "parallel.tensor=1"),
        ({"optim": {"name": "adamw_8bit"}, "parallel": FSDP}, "parallel.backend=ddp"),
        ({"optim": {"name": "sgd", "eps": 1e-6}}, "optim.eps means nothing"),
        ({"train": {"apex": "adam"}}, "PyPI's apex is another package"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, sections, words):
    with pytest.raises(UserError, match=words):
        check_run(tiny(tmp_path, **sections), 2)


class FusedAdam(torch.optim.Optimizer):
    """A stand-in with the signatures of apex's, which needs CUDA. The count of steps is the group's."""

    def __init__(
        self,
        params,
        lr=1e-3,
        bias_correction=True,
        betas=(0.9, 0.999),
        eps=1e-8,
        adam_w_mode=True,
        weight_decay=0.0,
        amsgrad=False,
        capturable=False,
        master_weights=False,
        set_grad_none=True,
    ):
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "bias_correction": bias_correction})

    def zero_grad(self):
        super().zero_grad()

    @torch.no_grad()
    def step(
        self, closure=None, grads=None, output_params=None, scale=None, grad_norms=None, grad_scaler=None
    ):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for weight in group["params"]:
                plain = torch.optim.AdamW(
                    [weight], *(group[key] for key in ("lr", "betas", "eps", "weight_decay"))
                )
                plain.state[weight] = {**self.state[weight], "step": torch.tensor(group["step"] - 1.0)}
                plain.step()


class FusedLayerNorm(torch.nn.Module):
    """Like apex's, it is no subclass of torch's LayerNorm."""

    calls = 0

    def __init__(self, normalized_shape, eps=1e-5, elementwise_affine=True, memory_efficient=False):
        super().__init__()
        self.normalized_shape, self.eps = torch.Size(normalized_shape), eps
        self.weight = torch.nn.Parameter(torch.ones(self.normalized_shape))
        self.bias = torch.nn.Parameter(torch.zeros(self.normalized_shape))

    def forward(self, input):
        FusedLayerNorm.calls += 1
        return torch.nn.functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


def test_apex_is_used_on_request_and_shares_its_checkpoints_with_torch(reference, tmp_path):
    apex = types.SimpleNamespace(__spec__=True, FusedAdam=FusedAdam, FusedLayerNorm=FusedLayerNorm)
    sys.modules.update(dict.fromkeys(names := ["apex", "apex.optimizers", "apex.normalization"], apex))
    try:
        with mock.patch.object(FusedAdam, "step", autospec=True, side_effect=FusedAdam.step) as step:
            for stop_at, kernels in [(5, []), (10, ["adam", "layer_norm"]), (None, [])]:
                train(tiny(tmp_path, train={"apex": kernels, "stop_at": stop_at}))
    finally:
        for name in names:
            del sys.modules[name]
    assert_same_run(tmp_path, reference)
    assert step.call_count == 5 <= FusedLayerNorm.calls / 5


def test_muon_keeps_the_copies_of_a_block_that_two_stages_share_equal(tmp_path):
    sections = {"model": {"tying": [1, 2, 3, 1]}, "optim": {"name": "muon"}, "train": {"steps": 5}}
    run(tmp_path / "one", **sections)
    run(
        tmp_path / "two", 2, parallel={"pipeline": 2, "stage_layers": [3, 1]}, **sections
    )  # Its save compares them.
    assert_same_run(tmp_path / "two", tmp_path / "one")
