"""A user's DeepSpeed file beside megalm's config."""

import json

import pytest

from megalm.config import DeepSpeedJson, config_from_dict, load_config
from megalm.runtime.errors import UserError
from megalm.training.run import fit_layout, train
from tests.ranks import on_ranks
from tests.runs import TINY, assert_same_run, curve, run
from tests.shared_data import shared_file


def _config(folder, path, **sections):
    """One that leaves the batch, the precision and the optimizer open."""
    base = {
        "run": {"dir": str(folder / "run")},
        "model": TINY["model"],
        "data": TINY["data"],
        "train": {"steps": 4, "peak_tflops": 1},
        "parallel": {"backend": "deepspeed"},
        "deepspeed": {"config": str(path)},
    }
    return config_from_dict({name: base.get(name, {}) | sections.get(name, {}) for name in base | sections})


def _merged(folder, content, ranks=2, **sections):
    (folder / "ds.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return fit_layout(_config(folder, folder / "ds.json", **sections), ranks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("alpaca_zero3_offload", (3, "all", "fp32", 16, 6e-4, "linear")),
        ("bigscience_bf16", (1, "none", "bf16", 16, 6e-4, "cosine")),
        ("flagai_glm", (2, "optimizer", "fp16", 96, 5e-6, "cosine")),
        ("mistral_z1", (1, "none", "fp32", 16, 6e-4, "linear")),
    ],
)
def test_published_files_run_and_give_the_one_process_run(tmp_path, name, expected):
    path = shared_file(f"deepspeed-configs/{name}.json")
    sections = {"deepspeed": {"recompute": name == "flagai_glm"}, "fp16": {"initial_scale": 256}}
    on_ranks(4, train, _config(tmp_path, path, parallel={"tensor": 2}, **sections))
    ran = load_config(tmp_path / "run/config.yaml")
    facts = (ran.train.precision, ran.global_batch, ran.optim.lr, ran.optim.schedule)
    assert (ran.parallel.zero, ran.deepspeed.offload, *facts) == expected
    assert fit_layout(ran, 4) == ran
    plain = ran.replace("parallel", backend="ddp", tensor=1).replace("run", dir=str(tmp_path / "plain"))
    on_ranks(1, train, plain)
    assert_same_run(tmp_path / "run", tmp_path / "plain", 1e-4 if facts[0] == "fp32" else 0.02)
    assert len(curve(tmp_path / "run")) == 4


def test_auto_takes_the_configs_value_and_the_rest_reaches_the_engine(tmp_path):
    content = {
        "train_batch_size": "auto",
        "gradient_accumulation_steps": 3,
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": "1e-6"}},
        "zero_optimization": {"stage": "auto", "overlap_comm": True, "reduce_bucket_size": "auto"},
    }
    config = _merged(tmp_path, content, train={"global_batch": 24}, optim={"lr": 0.5}, parallel={"zero": 3})
    assert (config.train.micro_batch, config.optim.lr, config.optim.eps) == (4, 0.5, 1e-6)
    settings = DeepSpeedJson(config).engine_settings(config, 2)
    assert (settings["zero_optimization"]["stage"], settings["zero_optimization"]["overlap_comm"]) == (
        3,
        True,
    )
    assert "auto" not in json.dumps(settings)


@pytest.mark.parametrize(
    ("content", "sections", "words"),
    [
        (
            {"train_batch_size": 32},
            {"train": {"global_batch": 8}},
            "train_batch_size is 32.*global_batch is 8",
        ),
        (
            {"train_batch_size": 32},
            {"train": {"global_tokens": 64}},
            "train_batch_size is 32.*global_batch is 4",
        ),
        ({"gradient_clipping": 2}, {"train": {"clip_grad": 1}}, "gradient_clipping is 2.*clip_grad is 1"),
        ({"zero_optimization": {"stage": 3}}, {"parallel": {"zero": 1}}, "stage is 3.*parallel.zero is 1"),
        ({"bf16": {"enabled": False}}, {"train": {"precision": "bf16"}}, "bf16.enabled is False"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, {}, "bf16.enabled.*precision is fp16"),
        ({"optimizer": {"params": {"lr": 1e-3}}}, {"optim": {"lr": 1}}, "params.lr is 0.001.*optim.lr is 1"),
        ({"optimizer": {"type": "OneBitAdam"}}, {}, "OneBitAdam.*optim.name"),
        ({"gradient_accumulation_steps": 3}, {"train": {"global_batch": 8, "micro_batch": 2}}, "takes 2"),
        (
            {"zero_optimization": {"cpu_offload": False}},
            {"deepspeed": {"offload": "optimizer"}},
            "cpu_offload",
        ),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, {}, "nvme.*only 'cpu' or 'none'"),
        ({"zero_optimization": {"zenflow": {"topk_ratio": 0.1}}}, {}, "zenflow.*does not support"),
        ({"zero_optimization": "on"}, {}, "zero_optimization is on"),
        ({"gradient_cliping": 1}, {}, "Did you mean gradient_clipping?"),
        ({"train_batch_size": "many"}, {}, "ds.json.*whole number|ds.json.*integer"),
        ('{"steps_per_print": 1,\n "steps_per_print": 2}', {}, "steps_per_print twice"),
        ('{"fp16": {\n"enabled" true}}', {}, "not valid JSON.*line 2"),
        ("[1]", {}, "JSON object"),
    ],
)
def test_a_conflict_or_mistake_is_named(tmp_path, content, sections, words):
    with pytest.raises(UserError, match=words):
        _merged(tmp_path, content, **sections)


def _refused(config):
    with pytest.raises(UserError) as raised:
        train(config)
    return str(raised.value)


def test_what_deepspeed_refuses_gets_one_message(tmp_path):
    config = _merged(tmp_path, {"zero_optimization": {"overlap_comm": "often"}})
    assert all("overlap_comm" in message for message in on_ranks(2, _refused, config))


TUNINGS = {
    "partitioned activations": {"activation_checkpointing": {"partition_activations": True}},
    "stage 1": {"stage": 1, "round_robin_gradients": True, "overlap_comm": True, "reduce_bucket_size": 500},
    "stage 2": {
        "stage": 2,
        "contiguous_gradients": False,
        "reduce_scatter": False,
        "allgather_bucket_size": 500,
    },
    "stage 3": {
        "stage": 3,
        "sub_group_size": 2000,
        "reduce_bucket_size": 500,
        "stage3_max_reuse_distance": 0,
    },
}


@pytest.mark.parametrize("tuning", TUNINGS.values(), ids=TUNINGS)
def test_tuning_changes_nothing(reference, tmp_path, tuning):
    zero = "stage" in tuning
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": tuning} if zero else tuning))
    deepspeed = {"config": str(tmp_path / "ds.json"), "recompute": not zero}
    run(tmp_path / "run", 2, 1 if zero else 2, parallel={"backend": "deepspeed"}, deepspeed=deepspeed)
    assert_same_run(tmp_path / "run", reference)
