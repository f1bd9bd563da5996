"""verify passes what is right, and names the place of each planted fault."""

import json
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import megalm
import mpu
from megalm.models import outline
from megalm.runtime.errors import UserError
from megalm.tools.verify import verify_configs
from megalm.tools.verify.trial import trial_config
from megalm.training import Callback
from tests import jobs
from tests.ranks import on_ranks
from tests.runs import merged, tiny, toy_pairs


class Plant(Callback):
    """Plants the next fault in each fresh run, and the same one again in the run that resumes after it."""

    def __init__(self, faults):
        self.faults = iter(faults)

    def start(self, loop):
        if not loop.progress.step:
            self.fault = next(self.faults)
        self.fault(loop.backend.model, loop)


def _skip_the_sum(layer):
    layer.forward = lambda x, **_: F.linear(x, layer.weight, layer.bias)


def no_forward_sum(model, loop):
    _skip_the_sum(model.blocks[1].attention.output)


def no_backward_sum(model, loop):
    _skip_the_sum(model.blocks[0].feed_forward.up)


def _draw_alike(weight):
    weight.detach().normal_(std=0.02, generator=torch.Generator().manual_seed(0))


def alike_shards(model, loop):
    _draw_alike(model.blocks[1].feed_forward.up.weight)


def counted_twice(model, loop):
    model.final_norm.bias.model_parallel = True


def forgetful_resume(model, loop):
    for shard in loop.backend.state().shards["optimizer"] if loop.progress.step else ():
        if shard.box.name == "blocks.0.attention.key.weight.exp_avg_sq":
            shard.tensor.zero_()


def other_experts(model, loop):
    router = model.blocks[1].feed_forward.router
    router.choose = lambda scores: (-scores).topk(router.config.top_k).indices


def _verify(configs, faults):
    return [verdict.difference for verdict in verify_configs(configs, steps=2, callbacks=[Plant(faults)])]


FAULTS = {
    no_forward_sum: ("outputs of step 1", "blocks.1.attention", "all-reduce"),
    no_backward_sum: ("gradients", "blocks.0.feed_forward_norm.bias", "all-reduce"),
    alike_shards: ("initial weights", "blocks.1.feed_forward.up.weight", "same values"),
    counted_twice: ("gradient norm", "final_norm.bias", "2 time"),
    forgetful_resume: (
        "saved optimizer state, resumed on the layout",
        "blocks.0.attention.key.weight.exp_avg_sq",
        "loading",
    ),
    other_experts: ("outputs of step 1", "blocks.1.feed_forward.router", "What ran before it agrees"),
}


def test_each_planted_fault_is_named(tmp_path):
    """They are verified together, since a new process for each reference run would take most of the time."""
    dense = tiny(tmp_path / "run", parallel={"tensor": 2})
    sparse = tiny(tmp_path / "run", model={"experts": 4, "expert_hidden": 16}, parallel={"expert": 2})
    configs = [sparse if fault is other_experts else dense for fault in FAULTS]
    differences, same = on_ranks(2, _verify, configs, list(FAULTS))
    assert differences == same
    for found, (subject, name, words) in zip(differences, FAULTS.values(), strict=True):
        assert (found.subject, found.name) == (subject, name)
        assert words in found.detail
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_verifies_a_shrunk_model_of_any_size(tmp_path):
    huge = {"model": {"hidden": 8192, "layers": 48, "encoder_layers": 48}, "train": {"precision": "bf16"}}
    config = jobs.write_config(
        tmp_path, **merged(toy_pairs(tmp_path), huge, {"translate": {"metrics": False}})
    )
    done = jobs.megalm("verify", config, "parallel.pipeline=2", "--shrink", "--nproc", 2)
    assert done.returncode == 0, done.stderr
    facts = json.loads(done.stdout)
    assert facts["same"] and facts["difference"] is None
    wanted = {"initial weights", "outputs of step 1", "gradients", "saved weights, resumed in one process"}
    assert wanted | {"metrics of step 4, resumed on the layout"} < set(facts["agreed"])
    assert not (tmp_path / "run").exists()


def test_a_layout_key_that_nothing_uses_is_named(tmp_path, caplog):
    with (
        mock.patch("megalm.tools.verify.config._run_alone", side_effect=InterruptedError),
        pytest.raises(InterruptedError),
    ):
        verify_configs([tiny(tmp_path / "run", parallel={"schedule": "zero_bubble"})])
    assert "parallel.schedule has no effect, since parallel.pipeline is 1" in caplog.text


def test_deepspeed_is_verified_by_its_moments(tmp_path):
    (tmp_path / "ds.json").write_text(
        json.dumps({"fp16": {"enabled": True}, "train_batch_size": 8, "zero_optimization": {"stage": 3}})
    )
    config = tiny(
        tmp_path / "run",
        parallel={"tensor": 2, "backend": "deepspeed"},
        deepspeed={"config": f"{tmp_path}/ds.json"},
    )
    (found,) = on_ranks(2, _verify, [config], [no_backward_sum])[0]
    assert (found.subject, found.name) == ("first moments", "blocks.0.feed_forward_norm.bias.exp_avg")


def test_a_shrunk_model_keeps_the_overlap_and_the_all_gather_of_the_full_size(tmp_path):
    parallel = {"tensor": 2, "sequence": True, "context": 4}
    config = tiny(
        tmp_path, parallel=parallel, data={"seq_len": 2048, "split": None}, train={"micro_batch": 4}
    )
    small = trial_config(config, 8, 4, shrink=True, tokenizer=tmp_path)
    assert (small.parallel.overlap, small.parallel.all_gather_ranks(small.model.heads)) == (True, 2)


def test_shrinking_hides_no_refusal(tmp_path):
    config = tiny(tmp_path, parallel={"tensor": 2, "sequence": True}, data={"seq_len": 129})
    with pytest.raises(UserError, match=r"must divide data.seq_len"):
        trial_config(config, 2, 4, shrink=True, tokenizer=tmp_path)


_LARGE = {"layers": 12, "hidden": 2048, "heads": 4, "head_size": 192, "experts": 16, "expert_hidden": 512}
DEEPSEEK = _LARGE | {"arch": "deepseek_v3", "q_lora_rank": 1536, "first_dense_layers": 3, "mtp_layers": 1}
_LINEAR = {"linear_value_heads": 8, "linear_key_size": 128, "linear_value_size": 256}
HYBRID = _LARGE | _LINEAR | {"arch": "qwen3_next", "dense_layers": [7], "shared_expert_hidden": 4096}


@pytest.mark.parametrize(
    ("model", "attentions"),
    [(DEEPSEEK, ["LatentAttention"] * 3), (HYBRID, ["GatedDeltaNet", "SelfAttention"])],
    ids=["deepseek_v3", "qwen3_next"],
)
def test_a_shrunk_model_keeps_each_kind_of_layer(tmp_path, model, attentions):
    config = tiny(tmp_path, model=model, parallel={"tensor": 2, "expert": 2})
    small = outline(trial_config(config, 4, 2, shrink=True, tokenizer=tmp_path).model)
    assert [type(block.attention).__name__ for block in small.blocks] == attentions
    dense, *sparse = (block.feed_forward for block in small.blocks)
    assert type(dense).__name__ == "MLP" and all(layer.shared is not None for layer in sparse)
    assert small.parameter_count < 120_000


class Mlp(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.table = mpu.VocabParallelEmbedding(11, 8)
        self.norm = nn.LayerNorm(8)
        self.up = mpu.ColumnParallelLinear(8, 12, gather_output=False)
        self.down = mpu.RowParallelLinear(12, 8, input_is_parallel=True)
        if fault and mpu.get_model_parallel_world_size() > 1:
            fault(self)

    def forward(self, ids):
        return self.table.logits(self.down(F.gelu(self.up(self.norm(self.table(ids))))))


def _loss(model):
    ids = torch.randint(11, (32,))
    return F.cross_entropy(model(ids[:-1]), ids[1:])


MLP_FAULTS = {
    "forward": (lambda own: _skip_the_sum(own.down), "outputs of step 1", "down"),
    "backward": (lambda own: _skip_the_sum(own.up), "gradients", "norm.bias"),
    "alike": (lambda own: _draw_alike(own.up.weight), "initial weights", "up.weight"),
    "twice": (lambda own: setattr(own.norm.weight, "model_parallel", True), "gradient norm", "norm.weight"),
    "own split": (lambda own: setattr(own, "up", nn.Linear(8, 6)), "initial weights", "up.weight"),
}


def _verify_mlp(name):
    return megalm.verify_model(partial(Mlp, MLP_FAULTS[name][0]), _loss).difference


@pytest.mark.parametrize("name", MLP_FAULTS)
def test_a_fault_in_a_users_model_is_named(name):
    (found,) = set(on_ranks(2, _verify_mlp, name))
    assert (found.subject, found.name) == MLP_FAULTS[name][1:]


def _verify_with_a_norm_that_counts_copies():
    def naive(parameters):
        squares = torch.stack([p.grad.square().sum() for p in parameters]).sum()
        return mpu.reduce_from_model_parallel_region(squares).sqrt()

    with mock.patch("mpu.grad_norm", naive):
        return megalm.verify_model(Mlp, _loss).difference


def test_a_norm_that_counts_every_copy_is_caught():
    found = on_ranks(2, _verify_with_a_norm_that_counts_copies)[0]
    assert (found.subject, found.name) == ("gradient norm", "several tensors")


def test_a_sound_model_passes():
    verdict = on_ranks(3, megalm.verify_model, Mlp, _loss)[0]
    assert verdict, str(verdict)
    assert "last loss, resumed in one process" in verdict.agreed
    with pytest.raises(UserError, match="top level"):
        megalm.verify_model(lambda: Mlp(), _loss, nproc=2)
