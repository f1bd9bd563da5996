import itertools
import math

import pytest
import torch

from megalm.config import OptimConfig
from megalm.optim import AnnealingLR, build_schedule


def _optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)])


def _rates(schedule, count):
    rates = []
    for _ in range(count):
        rates.append(schedule.optimizer.param_groups[0]["lr"])
        schedule.step()
    return rates


def test_a_configured_cosine_has_its_shape():
    config = OptimConfig(lr=1, min_lr=0.1, warmup_steps=20)
    rate = dict(enumerate(_rates(build_schedule(_optimizer(), config, steps=100), 120), start=1))
    assert [rate[step] for step in (1, 20, 60, 100, 120)] == pytest.approx([0.05, 1, 0.55, 0.1, 0.1])
    assert all(rate[a] > rate[b] for a, b in itertools.pairwise(range(20, 101)))


@pytest.mark.parametrize(
    ("style", "after_warm_up"),
    [
        ("linear", [0.5, 0, 0]),
        ("cosine", [0.625, 0.25, 0.25]),
        ("exponential", [0.5, 0.25, 0.25]),
        ("constant", [1, 1, 1]),
        (None, [1, 1, 1]),
    ],
)
def test_each_style(style, after_warm_up):
    schedule = AnnealingLR(_optimizer(), 1, 2, 2, style, decay_ratio=0.25)
    assert _rates(schedule, 6) == pytest.approx([0, 0.5, 1, *after_warm_up])


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "cosine_restarts", "cycles": 4, "min_lr": 0}, [0.5, 1, *[0.5, 0] * 4]),
        ({"schedule": "wsd", "cooldown_steps": 4}, [0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]),
        ({"schedule": "wsd", "min_lr": 0.2}, [0.5, *[1] * 8, 0.2]),
        (
            {"schedule": "inverse_sqrt", "min_lr": 0.5},
            [0.5, *(max(0.5, (2 / n) ** 0.5) for n in range(2, 11))],
        ),
        ({"schedule": "constant", "warmup": "log", "warmup_steps": 4}, [0, 0.5, math.log(3, 4), *[1] * 7]),
    ],
)
def test_each_configured_schedule(settings, rates):
    config = OptimConfig(**{"lr": 1, "warmup_steps": 2, **settings})
    assert _rates(build_schedule(_optimizer(), config, steps=10), 10) == pytest.approx(rates)


def test_an_unknown_style_is_refused():
    with pytest.raises(ValueError, match="'cosin'; use one of"):
        AnnealingLR(_optimizer(), 1, 2, 2, "cosin")
