import itertools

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


def test_an_unknown_style_is_refused():
    with pytest.raises(ValueError, match="'cosin'; use one of"):
        AnnealingLR(_optimizer(), 1, 2, 2, "cosin")
