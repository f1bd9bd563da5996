import pytest

from fp16 import DynamicLossScaler, LossScaler


def _scales(scaler, history):
    return [scaler.update_scale(mark == "x") or scaler.loss_scale for mark in history]


@pytest.mark.parametrize(
    ("options", "history", "expected"),
    [
        ({}, "x..x...", [8, 8, 8, 4, 4, 4, 8]),
        ({"min_scale": 4}, "xxx", [8, 4, 4]),
        ({"delayed_shift": 2}, "x.xx...xx", [16, 16, 8, 4, 4, 4, 8, 8, 4]),
        ({"delayed_shift": 2, "consecutive_hysteresis": True}, "x.x.xx", [16, 16, 16, 16, 16, 8]),
    ],
)
def test_the_dynamic_scale(options, history, expected):
    assert _scales(DynamicLossScaler(16, scale_window=3, **options), history) == expected


def test_a_restored_scaler_goes_on_as_the_first_does():
    first, second = (DynamicLossScaler(16, scale_window=3, delayed_shift=3) for _ in range(2))
    _scales(first, "xx..")
    second.load_state_dict(first.state_dict())
    assert _scales(second, "x..x...x") == _scales(first, "x..x...x")
    assert second.skipped_steps == 5


def test_a_static_scale_stays_and_a_senseless_one_is_refused():
    assert _scales(LossScaler(4), "x.x") == [4, 4, 4]
    with pytest.raises(ValueError, match="above 0"):
        LossScaler(0)
    with pytest.raises(ValueError, match="scale_factor above 1"):
        DynamicLossScaler(scale_factor=1)
