"""Each spelling that DeepSpeed accepts means here what it means to DeepSpeed's own parser."""

import json

import pytest

from megalm.config import DeepSpeedJson, config_from_dict
from megalm.runtime.errors import UserError


def _read(folder, content):
    """The merged config, and the settings for the engine."""
    (path := folder / "ds.json").write_text(json.dumps(content))
    config = config_from_dict(
        {
            "run": {"dir": "run"},
            "data": {"train": "text.txt"},
            "train": {"steps": 1, "global_batch": 2},
            "parallel": {"backend": "deepspeed"},
            "deepspeed": {"config": str(path)},
        }
    )
    file = DeepSpeedJson(config)
    merged = file.merged(config, 1)
    return merged, file.engine_settings(merged, 1)


def test_every_name_of_a_zero_setting_reaches_the_engine(tmp_path):
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig, get_zero_config

    only_at_default = (
        "module_granularity_threshold",
        "use_all_reduce_for_fetch_params",
        "allgather_sequential",
    )
    aliased = {name: field for name, field in DeepSpeedZeroConfig.model_fields.items() if field.alias}
    assert len(aliased) >= 9
    for name, field in aliased.items():
        value = field.default if name in only_at_default else True if field.annotation is bool else 12345
        for spelling in (name, field.alias):
            _, engine = _read(tmp_path, {"zero_optimization": {"stage": 3, spelling: value}})
            assert getattr(get_zero_config(engine), name) == value, spelling


def test_every_deprecated_zero_setting_is_accepted(tmp_path):
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig, get_zero_config

    for name, field in DeepSpeedZeroConfig.model_fields.items():
        if extra := field.json_schema_extra:
            content = {"zero_optimization": {"stage": 3, name: True}}
            theirs, ours = get_zero_config(content), get_zero_config(_read(tmp_path, content)[1])
            if (new := extra.get("new_param")) in DeepSpeedZeroConfig.model_fields:
                assert getattr(ours, new) == getattr(theirs, new), name


def test_zero_optimization_may_be_a_switch(tmp_path):
    from deepspeed.runtime.zero.config import get_zero_config

    content = {"zero_optimization": True, "allgather_size": 500}
    ours = get_zero_config(_read(tmp_path, content)[1])
    assert (ours.stage, ours.allgather_bucket_size) == (get_zero_config(content).stage, 500)


@pytest.mark.parametrize("section", ["fp16", "bf16", "bfloat16"])
def test_a_precision_is_on_where_deepspeed_has_it_on(tmp_path, section):
    from deepspeed.runtime.precision_config import get_bfloat16_config, get_float16_config

    for switch in (True, False, "true", "False", "off", 1, 0):
        content = {section: {"enabled": switch}}
        is_fp16, is_bf16 = get_float16_config(content).enabled, get_bfloat16_config(content).enabled
        expected = "fp16" if is_fp16 else "bf16" if is_bf16 else "fp32"
        assert _read(tmp_path, content)[0].train.precision == expected, switch


def test_the_first_loss_scale_is_exact_or_refused(tmp_path):
    assert _read(tmp_path, {"fp16": {"enabled": True, "initial_scale_power": 0}})[0].fp16.initial_scale == 1
    for power in (200, 7.5):
        with pytest.raises(UserError, match="from 0 to 127"):
            _read(tmp_path, {"fp16": {"enabled": True, "initial_scale_power": power}})


def test_messages_use_the_files_spelling(tmp_path):
    with pytest.raises(UserError, match=r"bf16.enabled and bfloat16.enabled are one setting"):
        _read(tmp_path, {"bf16": {"enabled": True}, "bfloat16": {"enabled": False}})
    with pytest.raises(UserError, match=r"bfloat16.enabled is maybe, but it must be true or false"):
        _read(tmp_path, {"bfloat16": {"enabled": "maybe"}})
