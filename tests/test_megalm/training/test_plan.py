"""The planner against real steps, and a rank of a very large job against a limit."""

import functools
import json
import math
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megalm.cli.plan import _parse_memory
from megalm.config import ModelConfig, ParallelConfig, dump_config, load_config
from megalm.models import Decoder
from megalm.nn import AuxOutputs
from megalm.nn.routing import Router
from megalm.optim.muon import orthogonalize
from megalm.parallel.schedules import SCHEDULES, finish_times
from megalm.runtime.errors import UserError
from megalm.tasks import default_micro_batch
from megalm.training.run import check_run, check_split, fit_layout, with_whole_shape
from megalm.training.run.planner import Hardware, Job, Layout, estimate
from megalm.training.run.planner.job import Step
from megalm.training.run.planner.muon import muon_cost
from megalm.training.run.planner.pipeline import idle_time
from tests.jobs import assert_one_message, python, write_config
from tests.meters import measure
from tests.ranks import on_ranks
from tests.runs import by_default, merged, tiny, toy_pairs
from tests.shared_data import REPO

BASE = {
    "model": {"layers": 4, "hidden": 96, "heads": 4, "dropout": 0, "vocab_size": 1500},
    "data": {"seq_len": 64},
    "train": {"steps": 3, "global_batch": 8, "eval_every": 0, "save_every": 0},
}
DROPOUT = {"model": {"dropout": 0.1}}
LLAMA = {"model": {"arch": "llama", "kv_heads": 2, "ffn_hidden": 256}}
EXPERTS = {"model": {"experts": 4, "expert_hidden": 192}}
_SPARSE = {"layers": 2, "experts": 8, "top_k": 3, "expert_hidden": 48, "ffn_hidden": 128}
_MLA = {"head_size": 24, "kv_lora_rank": 32, "q_lora_rank": 48}
DEEPSEEK = {"model": {"arch": "deepseek_v3", **_SPARSE, **_MLA, "first_dense_layers": 1, "mtp_layers": 1}}
HYBRID = {"model": {"arch": "qwen3_next", **_SPARSE, "full_attention_every": 2, "linear_value_heads": 8}}
GPT_OSS = {
    "model": {"arch": "gpt_oss", **_SPARSE, "sliding_window": 16, "attention_softcap": 5, "logit_softcap": 9}
}
MUON = {"optim": {"name": "muon"}}
SEQUENCE, FSDP = {"tensor": 2, "sequence": True}, {"backend": "fsdp"}


def layout_of(config, devices):
    """The layout that `megalm train` gives this config."""
    parallel = config.parallel
    sharding = config.fsdp.sharding if parallel.backend == "fsdp" else None
    holders = devices // parallel.tensor // parallel.pipeline
    size = config.micro_batch() or default_micro_batch(
        config.global_batch, holders // parallel.context, parallel.pipeline
    )
    shard_size = (config.fsdp.shard_size or holders) if sharding else 1
    return Layout(devices, parallel, sharding, shard_size, size, config.train.recompute)


def layout(micro=None, recompute=False, sharding=None, precision="fp32", **parallel):
    train = {"micro_batch": micro, "recompute": recompute, "precision": precision}
    return {"parallel": parallel, "train": train, "fsdp": sharding or {}}


MEASURED = {
    "one": (1, {}, layout()),
    "one row": (1, {}, layout(1)),
    "selective": (1, DROPOUT, layout(recompute="selective")),
    "bf16": (1, {}, layout(4, precision="bf16")),
    "data": (2, DROPOUT, layout()),
    "data, bf16": (4, LLAMA, layout(1, precision="bf16")),
    "data, unsharded": (2, {}, layout(2, precision="bf16", shard_optimizer=False)),
    "tensor": (2, LLAMA, layout(tensor=2)),
    "sequence": (2, DROPOUT, layout(**SEQUENCE)),
    "sequence, bf16": (4, DROPOUT, layout(precision="bf16", **SEQUENCE)),
    "sequence, recomputed": (2, {}, layout(recompute=True, **SEQUENCE)),
    "context": (4, LLAMA, layout(context=4)),
    "experts": (4, EXPERTS, layout(expert=2, **SEQUENCE)),
    "experts, replicated": (4, EXPERTS, layout(precision="bf16", expert=2)),
    "MLA and MTP, fsdp": (4, DEEPSEEK, layout(1, expert=2, **FSDP)),
    "MLA and MTP, recomputed": (4, DEEPSEEK, layout(4, recompute=True, pipeline=2, **SEQUENCE)),
    "linear attention": (4, HYBRID, layout(context=2, **SEQUENCE)),
    "sinks and soft caps": (2, GPT_OSS, layout(precision="bf16", expert=2, **FSDP)),
    "pipeline": (2, DROPOUT, layout(2, pipeline=2)),
    "interleaved": (2, LLAMA, layout(2, pipeline=2, interleave=2)),
    "fsdp": (2, {}, layout(2, **FSDP)),
    "fsdp, bf16": (2, DROPOUT, layout(2, precision="bf16", **FSDP)),
    "fsdp, recomputed": (4, LLAMA, layout(recompute=True, **FSDP)),
    "hybrid": (4, {}, layout(1, sharding={"sharding": "hybrid_grad_op", "shard_size": 2}, **FSDP)),
    "pipeline, fsdp": (4, {}, layout(1, pipeline=2, **FSDP)),
    "zero bubble": (4, LLAMA, layout(1, pipeline=4, schedule="zero_bubble")),
    "zero bubble, recomputed": (2, LLAMA, layout(2, recompute=True, pipeline=2, schedule="zero_bubble")),
    "zero bubble, interleaved": (2, EXPERTS, layout(2, pipeline=2, interleave=2, schedule="zero_bubble")),
    "all-gather": (2, LLAMA, layout(context=2, context_all_gather=2)),
    "all-gather and all-to-all": (4, LLAMA, layout(recompute=True, context=4, context_all_gather=2)),
    "all-gather, windows": (4, GPT_OSS, layout(context=4, context_all_gather=4)),
    "overlapped": (2, LLAMA, layout(overlap=True, **SEQUENCE)),
    "fp8": (2, LLAMA, layout(precision="fp8", **SEQUENCE)),
    "fp8, overlapped": (2, LLAMA, layout(precision="fp8", overlap=True, **SEQUENCE)),
    "Muon": (2, LLAMA | MUON, layout(1)),
    "Muon, unsharded": (4, LLAMA | MUON, layout(1, tensor=2, shard_optimizer=False)),
    "four axes": (8, {}, layout(2, pipeline=2, context=2, **SEQUENCE)),
}


def _choose_in_turn(router, scores):
    batch, length, experts = scores.shape
    return torch.arange(batch * length * router.config.top_k).view(batch, length, -1) % experts


def _measure_with_even_loads(config):
    with mock.patch.object(Router, "choose", _choose_in_turn):
        return measure(config)


def planned_and_measured(config, ranks):
    peaks, sent = zip(*on_ranks(ranks, _measure_with_even_loads, config), strict=True)
    found = estimate(Job(with_whole_shape(config)), layout_of(config, ranks), Hardware(gpu_memory=None))
    return found, max(peaks), max(sent)


def check_against_a_step(config, ranks):
    found, peak, sent = planned_and_measured(config, ranks)
    assert sum(found.memory) == pytest.approx(peak, rel=0.15)
    # The plan leaves out the loss, its count and the norm, and takes Muon's matrices to be dealt out evenly.
    assert sum(found.traffic) == pytest.approx(sent, abs=512 + 0.01 * found.traffic.optimizer)


CHOSEN = by_default(
    MEASURED,
    *("selective", "tensor", "sinks and soft caps", "zero bubble, interleaved", "fp8, overlapped", "Muon"),
    *("all-gather and all-to-all", "MLA and MTP, fsdp", "MLA and MTP, recomputed", "linear attention"),
    "hybrid",
)


@pytest.mark.parametrize(("ranks", "model", "keys"), CHOSEN.values(), ids=CHOSEN)
def test_memory_and_traffic_are_those_of_a_real_step(tmp_path, ranks, model, keys):
    check_against_a_step(tiny(tmp_path, **merged(BASE, model, keys)), ranks)


def _measure_with_nccls_collectives(config):
    with mock.patch("mpu.collectives._travels_by_gloo", return_value=False):
        return measure(config)


def _planned(ranks, *sections):
    config = tiny("unused", **merged(BASE, *sections))
    return estimate(Job(with_whole_shape(config)), layout_of(config, ranks), Hardware())


def test_gpus_reduce_scatter_the_gradients_and_all_gather_the_weights(tmp_path):
    keys = layout(precision="bf16")
    measured = on_ranks(2, _measure_with_nccls_collectives, tiny(tmp_path, **merged(BASE, keys)))
    assert sum(_planned(2, keys).traffic) == pytest.approx(max(sent for _, sent in measured), abs=512)


@pytest.mark.parametrize(
    ("precision", "sharded", "expected"),
    [("bf16", "auto", 6 + 12 / 8), ("bf16", False, 18), ("fp32", "auto", 8 + 8 / 8), ("fp32", False, 16)],
)
def test_the_bytes_that_adamw_needs_for_a_parameter(precision, sharded, expected):
    wide = {"model": {"hidden": 1024}}
    count = Job(with_whole_shape(tiny("unused", **merged(BASE, wide)))).model.parameter_count
    memory = _planned(8, wide, layout(precision=precision, shard_optimizer=sharded)).memory
    assert (memory.weights + memory.gradients + memory.optimizer) / count == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_a_moving_average_takes_four_bytes_for_each_master_weight(backend):
    count = Job(with_whole_shape(tiny("unused", **BASE))).model.parameter_count
    without, with_average = (
        _planned(2, layout(backend=backend), {"train": {"ema_decay": decay}}).memory for decay in (None, 0.9)
    )
    assert sum(with_average) - sum(without) == pytest.approx(4 * count / 2, rel=0.02)


def test_the_precision_auto_counts_as_bf16_on_gpus():
    found, bf16 = (_planned(2, DROPOUT, layout(precision=own)) for own in ("auto", "bf16"))
    assert (found.memory, found.traffic) == (bf16.memory, bf16.traffic)


def test_fp32_on_gpus_keeps_the_scores_for_keyed_dropout():
    usual, exact = (_planned(1, DROPOUT, {"train": {"exact": own}}) for own in (False, True))
    assert usual.memory == exact.memory


def test_the_plan_keeps_an_unsharded_optimizer(megalm, tmp_path):
    config = write_config(tmp_path, parallel={"shard_optimizer": False})
    for own in json.loads(megalm("plan", config, "--devices", 2, "--memory", "1GiB", "--json").stdout):
        assert not load_config(config, own["overrides"]).shards_optimizer


def test_memory_and_traffic_of_an_encoder_decoder(tmp_path):
    (tmp_path / "text").write_text(("x" * 200 + "\n") * 40)  # The planner takes every example to be full.
    pair = {"from": "en", "to": "de", "source": f"{tmp_path}/text", "target": f"{tmp_path}/text"}
    own = {
        "model": {"arch": "mbart", "layers": 2, "max_positions": 64},
        "data": {"train": [], "split": None, "parallel": [pair]},
    }
    check_against_a_step(
        tiny(tmp_path / "run", **merged(BASE, DROPOUT, own, layout(2, pipeline=2, **SEQUENCE))), 4
    )


@pytest.mark.parametrize(
    ("interleave", "micro_batch", "idle"), [(1, 8, 1 / 2), (2, 8, 1 / 2), (1, 2, 1 / 5), (2, 2, 1 / 9)]
)
def test_interleaving_gains_nothing_for_one_micro_batch(interleave, micro_batch, idle):
    config = tiny("unused", **merged(BASE, layout(micro_batch, pipeline=2, interleave=interleave)))
    assert estimate(Job(with_whole_shape(config)), layout_of(config, 2), Hardware()).bubble == pytest.approx(
        idle
    )


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("ranks", "stages", "micro_batches"), [(4, 4, 32), (4, 8, 30), (3, 12, 17), (8, 8, 41)]
)
def test_a_shortened_step_idles_as_long_as_the_whole_one(schedule, ranks, stages, micro_batches):
    orders = [SCHEDULES[schedule](rank, ranks, stages, micro_batches) for rank in range(ranks)]
    whole = max(finish_times(orders, stages).values()) / (3 * stages // ranks * micro_batches)
    assert idle_time(schedule, ranks, stages, micro_batches) == pytest.approx(whole - 1)


@functools.cache
def _llama_8b(*overrides):
    return Job(with_whole_shape(load_config("llama3_8b", ["model.vocab_size=128256", *overrides])))


def _on_64(*overrides, micro_batch=1, **parallel):
    return estimate(
        _llama_8b(*overrides), Layout(64, ParallelConfig(**parallel), None, 1, micro_batch, False), Hardware()
    )


def test_what_each_option_does_to_the_time_of_a_large_step():
    plain = _on_64(**SEQUENCE, pipeline=4)
    zero_bubble = _on_64(**SEQUENCE, pipeline=4, schedule="zero_bubble")
    assert plain.bubble / 3 < zero_bubble.bubble < plain.bubble * 2 / 3  # Attention has no weight gradient.
    assert zero_bubble.seconds < plain.seconds < _on_64(**SEQUENCE, pipeline=4, overlap=False).seconds
    assert 1.2 < plain.seconds / _on_64("train.precision=fp8", **SEQUENCE, pipeline=4).seconds < 1.6
    assert plain.seconds < _on_64("optim.name=muon", **SEQUENCE, pipeline=4).seconds
    assert plain.seconds < _on_64("parallel.shard_optimizer=false", **SEQUENCE, pipeline=4).seconds


def test_muon_costs_the_flops_that_torch_counts(monkeypatch):
    config = with_whole_shape(tiny("unused", **merged(BASE, LLAMA, MUON)))
    shapes = [
        shape for name, shape in Job(config).model.shapes.items() if "blocks" in name and len(shape) == 2
    ]
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with FlopCounterMode(display=False) as counter:
        for shape in shapes:
            orthogonalize(torch.ones(1, *shape), torch.float32)
    step = Step(Job(config), layout_of(config, 1), None)
    assert muon_cost(step, step.ranks[0]).flops == counter.get_total_flops()


def test_the_shipped_8b_model_is_planned_within_the_published_range():
    job = _llama_8b()
    assert 0.39 < estimate(job, layout_of(job.config, 64), Hardware()).utilization < 0.55


def test_a_budget_of_tokens_is_planned_in_tokens(megalm, tmp_path):
    config = write_config(tmp_path, **toy_pairs(tmp_path))
    done = megalm("plan", config, "train.micro_batch=auto", "--devices", 1, "--memory", "1GiB", "--json")
    planned = load_config(config, json.loads(done.stdout)[0]["overrides"]).train
    assert (planned.micro_batch, planned.micro_tokens, planned.recompute) == (None, 180, False)


@pytest.mark.parametrize("model", [DEEPSEEK, GPT_OSS], ids=["MLA and MTP", "windows"])
def test_the_flops_of_a_token_are_its_counted_matmuls_and_its_attention(model, monkeypatch):
    """torch counts the matmuls with weights. The kernels pad and mask attention, so that part is a formula."""
    config = ModelConfig(**BASE["model"] | model["model"] | {"vocab_size": 256, "max_positions": 32})
    decoder, tokens, aux = Decoder.build(config, 0), torch.arange(32)[None], AuxOutputs("mtp")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # torch does not count oneDNN's matmuls.
    with FlopCounterMode(display=False) as counter:
        decoder(tokens, aux=aux)
        for hidden in aux["mtp"].values():
            decoder.embedding.logits(hidden)
    counts = counter.get_flop_counts()["Global"]
    with_weights = sum(flops for op, flops in counts.items() if str(op) in ("aten.mm", "aten.addmm")) / 32
    # Three layers see all 32 keys, with queries of 24 and values of 16. In the other model, one layer sees 16.
    attention = 2 * 4 * (3 * 32 * (24 + 16) if config.kv_lora_rank else (16 + 32) * (24 + 24))
    assert decoder.flops_per_token(32) == 3 * (with_weights + attention)


def test_the_shipped_moe_has_its_active_size_and_fits_on_its_gpus():
    config = load_config(REPO / "configs/qwen3_30b_a3b.yaml", ["model.vocab_size=151936"])
    job = Job(with_whole_shape(config))
    assert job.model.parameter_count == 30_532_122_624
    active = job.model.flops_per_token(0) / 6 + 151936 * 2048  # The published count has the embedding too.
    assert active == pytest.approx(3.35e9, rel=0.002)
    check_split(fit_layout(config, 64))
    assert sum(estimate(job, layout_of(config, 64), Hardware()).memory) < 0.9 * 80 * 2**30


LLAMA_7B = (REPO / "configs/llama_7b.yaml", "model.vocab_size=32000")


def test_every_planned_layout_fits_and_can_be_trained(megalm):
    found = json.loads(
        megalm("plan", *LLAMA_7B, "--devices", 24, "--memory", "40GiB", "--json", "--top", 999).stdout
    )
    assert len(found) > 10
    assert [float(f"{own['seconds']:.3g}") for own in found] == sorted(
        float(f"{own['seconds']:.3g}") for own in found
    )
    for own in found:
        assert sum(own["memory"].values()) < 40 * 2**30
        config = load_config(LLAMA_7B[0], own["overrides"])
        check_split(fit_layout(config, 24))
        assert layout_of(config, 24).settings(config) == own["layout"]


def test_the_table_ends_with_overrides_and_keeps_what_is_given(megalm, tmp_path):
    done = megalm(
        "plan", write_config(tmp_path), "parallel.pipeline=2", "--devices", 4, "--memory", "1 GB", "--top", 3
    )
    *_, header, first, second, third, _, _, overrides = done.stdout.splitlines()
    assert [line.split()[header.split().index("Pipe")] for line in (first, second, third)] == ["2"] * 3
    check_run(load_config(tmp_path / "tiny.yaml", overrides.split()), 4)


def test_a_config_that_has_the_best_layout_is_told_so(megalm, tmp_path):
    config, hardware = write_config(tmp_path), ("--devices", 2, "--memory", "1GiB")
    best = json.loads(megalm("plan", config, *hardware, "--json").stdout)[0]["overrides"]
    (tmp_path / "best.yaml").write_text(dump_config(load_config(config, best), stated_only=True))
    for arguments, subject in (
        ([tmp_path / "best.yaml"], "The config"),
        ([config, *best], "With the overrides that you gave, the config"),
    ):
        printed = megalm("plan", *arguments, *hardware).stdout
        assert printed.endswith(f"\n\n{subject} already has the first layout. Nothing needs to change.\n")
        assert "Overrides for" not in printed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--devices", 2, "--memory", "16GiB"], ["No layout fits", "GiB a device"]),
        (["--devices", 8, "--memory", "80"], ["--memory", "80GiB"]),
        (["--devices", 8, "--memory", "80GiB", "--link", 0], ["--link"]),
        (["--devices", 8, "--memory", "80GiB", "parallel.tensor=3"], ["cannot be spread"]),
        (["--devices", 24, "--memory", "80GiB", "parallel.tensor=3"], ["must divide model.heads"]),
    ],
)
def test_plan_says_why_there_is_none(megalm, arguments, words):
    assert_one_message(megalm("plan", *LLAMA_7B, *arguments), *words)


def test_a_memory_size_needs_a_unit_and_a_bare_g_is_binary():
    sizes = {"80GiB": 80 * 2**30, " 80 g": 80 * 2**30, "1.5GB": 1.5e9, "512mib": 2**29, "1TB": 1e12}
    assert {text: _parse_memory(text) for text in sizes} == sizes
    for text in ("80", "0GiB", "-1GiB", "1,5GB", "80GiB each", "80Gbit", "infGiB", ""):
        with pytest.raises(UserError, match="--memory is"):
            _parse_memory(text)


def _large_rank(*arguments):
    return json.loads(python(REPO / "benchmarks/large_rank.py", *arguments, check=True).stdout)


@pytest.mark.slow
def test_a_rank_of_128_steps_a_million_tokens_as_planned():
    """An eighth of the 8B model's layers, for speed. The context ranks outnumber the heads."""
    facts = _large_rank(
        "llama3_8b_1m", "model.layers=4", "parallel.pipeline=1", "parallel.tensor=2", "--rank=127"
    )
    assert "parallel.context=64" in facts["layout"]
    assert math.prod(facts["largest_tensor"]) < 2**40 / 1000
    measured = facts["tensor_bytes"] - facts["of_which_unfused_norms"]
    assert facts["planned_bytes"] == pytest.approx(measured, rel=0.15)


@pytest.mark.slow
def test_a_rank_of_1024_steps_a_175b_model_in_little_memory():
    facts = _large_rank("--rank", "1023", "--micro-batches", "2")
    assert round(facts["parameters"] / 1e9) == 175
    assert facts["own_parameters"] == facts["with_gradients"] == facts["planned_parameters"]
    assert facts["peak_mib"] < 2048
