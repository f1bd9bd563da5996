"""The z-loss, parameter groups, the moving average, muP, and the per-layer statistics."""

import math

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close

import mpu
from megalm.convert import export_model
from megalm.nn import AuxOutputs
from megalm.runtime.errors import UserError
from megalm.training import Callback
from megalm.training.run import check_run, train
from tests.ranks import on_ranks
from tests.runs import SHARDED, assert_same_run, curve, merged, rows, run, step_folder, tensors, tiny

ALL = {
    "model": {"mup_base_hidden": 16},
    "train": {"steps": 6, "eval_every": 3, "eval_samples": 4, "ema_decay": 0.7, "layer_stats_every": 2},
    "loss": {"z_loss": 0.01},
    "optim": {"groups": [{"match": "embedding", "lr_scale": 3, "weight_decay": 0}]},
}


def _z_loss_against_its_formula(dtype, offset):
    torch.manual_seed(0)
    hidden, whole, target = (
        torch.randn(9, 16).to(dtype),
        torch.randn(64, 16).div(2).to(dtype),
        torch.arange(9) * 7,
    )
    whole[:, 0], hidden[:, 0], target[2] = 1, offset, -100
    dense = [own.double().requires_grad_() for own in (hidden, whole)]
    logits = dense[0] @ dense[1].t()
    squares = logits.logsumexp(1)[target >= 0].square().sum()
    (
        expected := F.cross_entropy(logits, target, reduction="sum", label_smoothing=0.1) + 0.003 * squares
    ).backward()

    ranks, rank = mpu.get_model_parallel_world_size(), mpu.get_model_parallel_rank()
    weight = whole.chunk(ranks)[rank].clone().requires_grad_()
    found = mpu.linear_cross_entropy_with_z_loss(
        hidden.requires_grad_(), weight, target, 0.003, label_smoothing=0.1
    )
    found[0].backward()
    wanted = (expected, squares, dense[0].grad, dense[1].grad.chunk(ranks)[rank])
    for actual, right in zip((*found, hidden.grad, weight.grad), wanted, strict=True):
        assert (actual - right).norm() < (1e-5 if dtype == torch.float32 else 0.02) * right.norm()


@pytest.mark.parametrize(
    ("ranks", "dtype"), [(1, torch.float32), (1, torch.bfloat16), (2, torch.bfloat16)], ids=str
)
def test_the_z_loss_inside_the_fused_loss(ranks, dtype):
    on_ranks(ranks, _z_loss_against_its_formula, dtype, -60, tensor=ranks)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    saving = {"train": {"save_every": 1}, "checkpoint": {"keep_last": 0}}
    run(folder := tmp_path_factory.mktemp("knobs"), **merged(ALL, saving))
    return folder


def _logged(folder, *prefixes):
    return [{key: value for key, value in row.items() if key.startswith(prefixes)} for row in rows(folder)]


@pytest.mark.parametrize(
    "layouts",
    [[{"tensor": 2, "pipeline": 2}, {"backend": "fsdp", "context": 2}], [SHARDED["zero2"]["parallel"]]],
    ids=["resumed on another layout", "DeepSpeed"],
)
def test_all_of_them_are_the_same_on_any_layout(reference, tmp_path, layouts):
    for number, parallel in enumerate(layouts, 1):
        stop = {"train": {"stop_at": 3 if number < len(layouts) else None}}
        run(tmp_path, 4, parallel.get("tensor", 1), parallel=parallel, **merged(ALL, stop))
    assert_same_run(tmp_path, reference)
    kinds = ["weight_norm", "update_norm", "largest_attention", "valid_loss_ema", "loss/z"]
    kinds += ["gradient_norm"] * (len(layouts) > 1)  # DeepSpeed keeps no gradients.
    for found, expected in zip(_logged(tmp_path, *kinds), _logged(reference, *kinds), strict=True):
        assert found == pytest.approx(expected, rel=1e-3)


def test_the_average_and_the_statistics_leave_the_run_alone(reference, tmp_path):
    run(tmp_path, **merged(ALL, {"train": {"ema_decay": None, "layer_stats_every": 0}}))
    assert curve(tmp_path) == curve(reference)
    assert_close(tensors(tmp_path), tensors(reference), rtol=0, atol=0)


def test_the_average_follows_its_formula_and_exports(reference, tmp_path):
    weights = [tensors(step_folder(reference, step)) for step in range(1, 7)]
    expected = {name: sum(own[name] for own in weights[:3]) / 3 for name in weights[0]}
    for own in weights[3:]:
        expected = {name: 0.7 * value + 0.3 * own[name] for name, value in expected.items()}
    export_model(reference, tmp_path / "ema", format="megalm", ema=True)
    assert_close(load_file(tmp_path / "ema/model.safetensors"), expected)
    assert curve(reference, "valid_loss_ema")[-1] > curve(reference, "valid_loss")[-1]
    with pytest.raises(UserError, match="needs a run folder"):
        export_model(tmp_path / "ema", tmp_path / "again", ema=True)


def test_the_statistics_of_a_layer_equal_their_formulas(reference):
    (row,) = [row for row in rows(reference) if row["step"] == 4 and "weight_norm/layer_2" in row]
    before, after = (tensors(step_folder(reference, step)) for step in (3, 4))
    names = [name for name in after if name.startswith("blocks.1.")]
    assert row["weight_norm/layer_2"] == pytest.approx(math.hypot(*(after[name].norm() for name in names)))
    changes = ((after[name] - before[name]).norm() for name in names)
    assert row["update_norm/layer_2"] == pytest.approx(math.hypot(*changes), rel=1e-5)
    by_layer = [value for key, value in row.items() if key.startswith("gradient_norm/")]
    assert len(by_layer) == 4 and math.hypot(*by_layer) == pytest.approx(curve(reference, "grad_norm")[3])
    assert row["largest_attention_logit/layer_2"] > 0
    assert [row["step"] for row in rows(reference) if "weight_norm/other" in row] == [2, 4, 6]


def test_each_group_has_its_own_learning_rate_and_decay(tmp_path):
    """AdamW's first update has the size of the learning rate, and Muon's is in proportion to its own."""

    def updates(name, **optim):
        sections = {
            "train": {"steps": 1},
            "checkpoint": {"at_start": True},
            "model": {"tie_embeddings": False},
        }
        settings = {"name": "muon", "warmup_steps": 0, "schedule": "constant", "weight_decay": 0, **optim}
        run(tmp_path / name, optim=settings, **sections)
        before, after = (tensors(step_folder(tmp_path / name, step)) for step in (0, 1))
        return before, {key: after[key] - before[key] for key in after}

    start, plain = updates("plain")
    groups = [
        {"match": "tokens", "weight_decay": 2.0},
        {"match": ["embedding", "blocks.1."], "lr_scale": 0.5},
    ]
    _, found = updates("groups", muon_lr=9e-3, muon_weight_decay=1.0, groups=groups)
    expected = {
        "final_norm.weight": lambda name: plain[name],
        "embedding.head.weight": lambda name: plain[name] / 2,
        "embedding.tokens.weight": lambda name: plain[name] - 6e-3 * start[name],
        "blocks.0.attention.key.weight": lambda name: 3 * plain[name] - 9e-3 * start[name],
        "blocks.1.attention.key.weight": lambda name: 1.5 * plain[name] - 4.5e-3 * start[name],
    }
    for name, formula in expected.items():
        assert_close(found[name], formula(name), rtol=1e-3, atol=2e-7)
    assert curve(tmp_path / "groups", "lr") == [3e-3]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (
            {"optim": {"groups": [{"match": "embeding"}]}},
            "matches 'embeding', which is in the name of no tensor",
        ),
        ({"optim": {"groups": [{"match": "attention.key"}]}}, "which are one parameter"),
        ({"optim": {"groups": [{"match": "norm", "lr": 1}]}}, "A group has match, lr_scale, weight_decay"),
        ({"optim": {"muon_lr": 0.1}}, "muon_lr means nothing"),
        ({"optim": {"name": "sgd"}, "model": {"mup_base_hidden": 8}}, "no rule for optim.name=sgd"),
        ({"model": {"arch": "gemma", "mup_base_hidden": 8}}, "Set model.scale_embedding=false"),
    ],
)
def test_what_would_do_nothing_is_refused(tmp_path, sections, message):
    with pytest.raises(UserError, match=message):
        check_run(tiny(tmp_path, **sections), 1)


class _Coordinates(Callback):
    """How much training has changed the last block's output and the logits, as the RMS of an element."""

    def start(self, loop):
        self.before = self._measure(loop)

    def after_step(self, loop, result):
        self.changes = [
            float((x - y).square().mean().sqrt())
            for x, y in zip(self._measure(loop), self.before, strict=True)
        ]

    def _measure(self, loop):
        aux, tokens = AuxOutputs("states"), torch.arange(97, 113).unsqueeze(0)
        logits = loop.backend.evaluate({}, lambda model, _: model(tokens, aux=aux))
        return aux["states"]["decoder", 2, "output"], logits


@pytest.mark.parametrize(("optimizer", "tied"), [("adamw", False), ("adamw", True), ("muon", False)])
def test_the_coordinate_check_of_mup(tmp_path, optimizer, tied):
    def changes(hidden, base):
        sizes = {"hidden": hidden, "heads": hidden // 16, "ffn_hidden": 2 * hidden, "mup_base_hidden": base}
        model = {"arch": "llama", "dropout": 0, "tie_embeddings": tied, "init_std": 0.04, **sizes}
        optim = {"name": optimizer, "schedule": "constant", "warmup_steps": 0, "lr": 2e-3}
        steps = {"steps": 3, "eval_every": 0, "save_every": 0}
        config = tiny(tmp_path / f"{hidden} {base}", model=model, optim=optim, train=steps)
        train(config, callbacks=[seen := _Coordinates()], console=False)
        return torch.tensor(seen.changes)

    assert (changes(512, None) / changes(128, None) > 2).all()
    assert ((changes(512, 32) / changes(128, 32)).log().abs() < math.log(1.6)).all()


def test_mup_scales_the_learning_rate_of_the_projection_for_multi_token_prediction(tmp_path):
    """AdamW's first update has the size of the learning rate."""
    optim = {"warmup_steps": 0, "schedule": "constant", "weight_decay": 0}
    sections = {"train": {"steps": 1, "eval_every": 0}, "checkpoint": {"at_start": True}, "optim": optim}
    train(tiny(tmp_path, model={"mup_base_hidden": 8, "mtp_layers": 1}, **sections), console=False)
    before, after = (tensors(step_folder(tmp_path, step))["mtp.0.projection.weight"] for step in (0, 1))
    assert float((after - before).abs().max()) == pytest.approx(3e-3 / 4, rel=0.01)
