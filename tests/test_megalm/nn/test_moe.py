"""The dropless MoE layer and its losses against formulas that take one token at a time."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mpu
from megalm.config import ModelConfig
from megalm.nn import AuxOutputs, LayerContext
from megalm.nn.context import RoutingMetadata
from megalm.nn.routing import RouterStatistics
from tests.models import SIZES, random_model, whole_weights
from tests.ranks import on_ranks

X = torch.randn(3, 10, 32, generator=torch.Generator().manual_seed(0))
IS_TOKEN = torch.arange(10) < torch.tensor([[10], [6], [0]])
EXPERTS = {"experts": 8, "top_k": 3, "expert_hidden": 6, "activation": "relu"}


def _layer(**keys):
    model = random_model(**EXPERTS | keys)
    prefix = "blocks.0.feed_forward."
    weights = {name.removeprefix(prefix): weight for name, weight in whole_weights(model).items()}
    return model.blocks[0].feed_forward, weights


def _by_token(x, weights, config, bias):
    logits = weights["router.weight"] @ x
    scores = logits.softmax(0) if config.router_scores == "softmax" else logits.sigmoid()
    groups = torch.arange(8).view(config.expert_groups, -1).tolist()
    groups.sort(key=lambda group: -sum(sorted((scores + bias)[group].tolist())[-2:]))
    candidates = [expert for group in groups[: config.top_groups] for expert in group]
    chosen = sorted(candidates, key=lambda expert: -(scores + bias)[expert])[: config.top_k]
    divisor = scores[chosen].sum() if config.normalize_top_k else 1
    results = [
        scores[n] * F.relu(weights[f"experts.{n}.up.weight"] @ x) @ weights[f"experts.{n}.output.weight"]
        for n in chosen
    ]
    return config.router_scale * sum(results) / divisor


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"top_k": 1, "normalize_top_k": False},
        {"top_k": 8, "router_scale": 2.0},
        {"router_scores": "sigmoid", "expert_groups": 4, "top_groups": 2, "balance_bias": True},
    ],
    ids=str,
)
@torch.no_grad()
def test_every_token_gets_its_experts(keys):
    (layer, weights), bias = _layer(**keys), torch.zeros(8)
    if "balance_bias" in keys:
        bias = layer.router.choice_bias.copy_(torch.arange(8.0).sin())
    expected = torch.stack([_by_token(x, weights, layer.config, bias) for x in X.flatten(0, 1)]).view(X.shape)
    assert_close(layer(X, LayerContext()), expected)
    assert_close(layer(X, LayerContext(routing=RoutingMetadata(IS_TOKEN))), expected * IS_TOKEN.unsqueeze(2))


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
@pytest.mark.parametrize("balance", ["global", "sequence"])
@torch.no_grad()
def test_the_losses_and_statistics_of_each_sequence(balance, scores):
    (layer, weights), aux = (
        _layer(router_scores=scores),
        AuxOutputs("balance", "router_z", "router_statistics"),
    )
    layer.router.balance = balance
    last_loads = layer.router.last_loads.copy_(torch.arange(8))
    layer(X, LayerContext(routing=RoutingMetadata(IS_TOKEN), aux=aux))
    found = {kind: values["feed_forward"] for kind, values in aux.kinds.items()}
    assert not any(values[2].any() for values in found.values())
    for row in range(2):
        logits = X[row, IS_TOKEN[row]] @ weights["router.weight"].t()
        probabilities = logits.softmax(1) if scores == "softmax" else F.normalize(logits.sigmoid(), 1)
        loads = logits.topk(3).indices.flatten().bincount(minlength=8)
        balanced = loads if balance == "sequence" else last_loads
        assert_close(found["balance"][row], 8 * (balanced / balanced.sum()) @ probabilities.mean(0))
        assert_close(found["router_z"][row], logits.exp().sum(1).log().square().mean())
        statistics = RouterStatistics.of(found["router_statistics"][row])
        assert statistics.loads.tolist() == loads.tolist() and statistics.dropped == 0
        assert_close(statistics.entropy, torch.distributions.Categorical(probabilities).entropy().sum())


def test_the_saved_activations_grow_with_the_routed_tokens_and_not_with_the_experts():
    def saved_bytes(**keys):
        layer, sizes = _layer(expert_hidden=64, **keys)[0], {}
        weights = {parameter.untyped_storage().data_ptr() for parameter in layer.parameters()}

        def note(tensor):
            if (address := tensor.untyped_storage().data_ptr()) not in weights:
                sizes[address] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            layer(X.clone().requires_grad_(), LayerContext())
        return sum(sizes.values())

    few, many, tokens = saved_bytes(experts=8), saved_bytes(experts=64), X[..., 0].numel()
    assert many - few <= 4 * (64 - 8) * (tokens + 2)  # Only the router's scores.
    assert saved_bytes(top_k=6) > 1.7 * few


def _exchanged_rows(favourites):
    """Rank 0 has 16 real tokens, and rank 1 has only padding."""
    whole, layer = _layer(balance_bias=True)[0], _layer(balance_bias=True)[0]
    layer.shard_experts()
    layer.experts.to_empty(device="cpu")
    for name, parameter in layer.experts.named_parameters():
        parameter.data = whole.experts.get_parameter(name).detach().chunk(2)[mpu.get_expert_parallel_rank()]
    is_token = IS_TOKEN if mpu.get_expert_parallel_rank() == 0 else torch.zeros_like(IS_TOKEN)
    results = []
    with mock.patch.object(mpu, "start_expert_exchange", wraps=mpu.start_expert_exchange) as exchange:
        for own in (layer, whole):
            own.router.choice_bias[favourites] = 9.0
            y = own(x := X.clone().requires_grad_(), LayerContext(routing=RoutingMetadata(is_token)))
            results.append([y, *torch.autograd.grad(y.square().sum(), [x, own.router.weight])])
    assert_close(*results)
    return exchange.call_args_list[0].args[1:]


def _with_two_expert_ranks(favourites):
    mpu.initialize_model_parallel(1, expert_size=2)
    try:
        return _exchanged_rows(favourites)
    finally:
        mpu.destroy_model_parallel()


@pytest.mark.parametrize(("favourites", "sent"), [([0, 1, 2], [48, 0]), ([3, 4, 5], [16, 32])], ids=str)
def test_only_real_tokens_travel_and_a_rank_may_get_none(favourites, sent):
    first, second = on_ranks(2, _with_two_expert_ranks, favourites)
    assert (list(first), list(second)) == ([sent, [sent[0], 0]], [[0, 0], [sent[1], 0]])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"top_k": 3}, "top_k means nothing without model.experts"),
        ({"experts": 4, "top_k": 5}, "above the 4 experts"),
        ({"experts": 8, "top_k": 3, "expert_groups": 4}, "above the 2 experts"),
        ({"experts": 6, "expert_groups": 4}, "must divide the 6 experts"),
        ({"experts": 4, "top_groups": 2}, "top_groups .2. is above model.expert_groups"),
        ({"experts": 4, "first_dense_layers": 2}, "leave none of the 2 layers"),
        ({"experts": 4, "dense_layers": [3]}, "names layer 3"),
        ({"experts": 4, "shared_expert_gate": True}, "means nothing without model.shared_experts"),
        ({"experts": 4, "capacity_factor": 1.0, "top_k": 1}, "cannot be used with model.top_k"),
    ],
)
def test_keys_that_do_not_fit_together_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        ModelConfig(**SIZES | keys).check_shape()
