"""Each research option of the model, against its formula or another library."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from megalm.config import ModelConfig
from megalm.convert import open_model
from megalm.models import EncoderDecoder
from megalm.nn import AttentionMask, AuxOutputs, LayerContext
from megalm.nn.context import RoutingMetadata
from megalm.nn.kv_cache import KVCache
from megalm.nn.routing import route_with_capacity
from megalm.nn.sublayer import call_sublayer
from tests.models import MBART, SIZES, random_bart, random_model, random_tokens, whole_weights

CLOSE = {"atol": 2e-4, "rtol": 2e-4}
X = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(1))
SOURCE, TOKENS = random_tokens(2, 7) % 21, random_tokens(2, 5) % 21
LAYER = LayerContext(layer=0)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("method", ["lora", "ia3"])
def test_lora_and_ia3_are_pefts(tmp_path, method):
    import peft

    theirs = random_bart("mbart")
    theirs.save_pretrained(tmp_path)
    with open_model(tmp_path) as stored:
        keys = {"lora_rank": 3, "lora_scale": 2.0} if method == "lora" else {"ia3": True}
        ours = random_model(**stored.config.model_dump() | keys)
        weights = whole_weights(ours)
        for name, weight in whole_weights(stored.build()).items():
            weights[name].copy_(weight)
    if method == "lora":
        config = peft.LoraConfig(r=3, lora_alpha=6, target_modules=["q_proj", "k_proj", "v_proj", "out_proj"])
    else:
        config = peft.IA3Config(target_modules=["k_proj", "v_proj", "fc2"], feedforward_modules=["fc2"])
    peft.inject_adapter_in_model(config, theirs)
    ends = {"down.weight": "lora_A.default.weight", "up.weight": "lora_B.default.weight", "": "ia3_l.default"}
    for name, weight in weights.items():
        sublayer, found, rest = name.partition(".lora_adapter." if method == "lora" else ".ia3_adaptor.")
        if found:
            part, _, end = rest.replace("inner", "output").partition(".")
            linear = ours.config.family.place(f"{sublayer}.{part}.weight", ours.config).name.removesuffix(
                "weight"
            )
            (target := theirs.get_parameter(linear + ends[end])).copy_(weight.view_as(target))
    assert_close(ours(SOURCE, TOKENS), theirs.eval()(SOURCE, decoder_input_ids=TOKENS).logits, **CLOSE)


def _matrix(weights, name, products):
    if not products:
        return weights[f"{name}.weight"]
    pairs = zip(
        weights[f"{name}.rules"].chunk(products), weights[f"{name}.weight"].chunk(products), strict=True
    )
    return sum(torch.kron(rule.contiguous(), factor.contiguous()) for rule, factor in pairs)


def _routed(x, scores, expert, factor=2.0, real=None):
    """Token by token. Returns the result, the balance losses and how many choices were dropped."""
    result, balances, dropped, count = torch.zeros_like(x), [], 0, scores.shape[-1]
    for row in range(len(x)):
        length = x.shape[1] if real is None else int(real[row].sum())
        probabilities = scores[row, :length].softmax(-1)
        weights, choices = probabilities.topk(2)
        room = [max(4, int(factor * length / count))] * count
        for rank in (0, 1):
            for place in range(length):
                number = int(choices[place, rank])
                dropped += not room[number]
                if room[number]:
                    room[number] -= 1
                    result[row, place] += (
                        weights[place, rank] / weights[place].sum() * expert(number, x[row, place])
                    )
        balances.append(count * (choices[:, 0].bincount(minlength=count) / length) @ probabilities.mean(0))
    return result, torch.stack(balances), dropped


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"adaptor_norm": True, "adaptor_residual": True, "adaptor_scale": 0.5, "adaptor_kronecker": 4},
        {"adaptor_parallel": True, "adaptor_activation": "identity"},
        {"adaptor_experts": 3, "adaptor_kronecker": 2, "adaptor_activation": "relu"},
    ],
)
def test_adaptors(keys):
    model = random_model(adaptors="ffn", adaptor_hidden=8, **keys)
    weights, own = whole_weights(model), "adaptor_layers.feed_forward.0"
    plain = random_model().blocks[0].feed_forward(X, LAYER)
    x = X if keys.get("adaptor_parallel") else plain
    normed = (
        F.layer_norm(x, [32], weights[f"{own}.norm.weight"], weights[f"{own}.norm.bias"])
        if "adaptor_norm" in keys
        else x
    )
    activation = {"gelu": F.gelu, "relu": F.relu, "identity": lambda x: x}[
        keys.get("adaptor_activation", "gelu")
    ]

    def expert(number, x):
        down, up = (
            _matrix(weights, f"{own}.{end}.{number}", keys.get("adaptor_kronecker")) for end in ("down", "up")
        )
        return activation(x @ down.t()) @ up.t()

    body = (
        _routed(x, x @ weights[f"{own}.router.weight"].t(), expert)[0]
        if "adaptor_experts" in keys
        else expert(0, normed)
    )
    expected = (
        keys.get("adaptor_scale", 1) * body
        + x * ("adaptor_residual" in keys)
        + plain * ("adaptor_parallel" in keys)
    )
    assert_close(call_sublayer(model.blocks[0].feed_forward, X, LAYER), expected, **CLOSE)


def test_where_adaptors_stand():
    def places(**keys):
        return sorted(
            {name.partition(".down")[0] for name in random_model(**MBART, **keys).shapes if ".down" in name}
        )

    assert places(adaptors="final") == ["adaptor_layers.final", "encoder.adaptor_layers.final"]
    assert (
        len(places(adaptors="deep")) == 2 * 3 + 2
        and len(places(adaptors="deep", adaptor_tying=[1, 1])) == 3 + 2
    )
    model, plain, aux = random_model(adaptors="final"), random_model(), AuxOutputs("states")
    plain(TOKENS, aux=aux)
    adapted = model.adaptor_layers["final"](aux.kinds["states"]["decoder", 2, "output"], LAYER)
    assert_close(model(TOKENS), plain.embedding.logits(plain.final_norm(adapted)), **CLOSE)


@pytest.mark.parametrize("training", [False, True])
def test_experts_with_a_capacity(training):
    model = random_model(experts=4, capacity_factor=1.25, expert_hidden=6, activation="relu").train(training)
    x, weights = torch.randn(3, 20, 32, generator=torch.Generator().manual_seed(0)) + 1, whole_weights(model)
    real, aux, own = (
        torch.arange(20) < torch.tensor([[20], [13], [2]]),
        AuxOutputs("balance"),
        "blocks.0.feed_forward",
    )

    def expert(number, x):
        return (
            F.relu(weights[f"{own}.experts.{number}.up.weight"] @ x)
            @ weights[f"{own}.experts.{number}.output.weight"]
        )

    expected, balance, dropped = _routed(
        x, x @ weights[f"{own}.router.weight"].t(), expert, 1.25 if training else 2, real
    )
    assert_close(
        model.blocks[0].feed_forward(x, LAYER._replace(routing=RoutingMetadata(real), aux=aux)),
        expected,
        **CLOSE,
    )
    assert_close(list(aux.kinds["balance"].values()), [balance])
    assert dropped


def test_a_weak_second_expert_is_kept_by_chance():
    probabilities = torch.tensor([0.95, 0.05, 0.0]).expand(4000, 1, 3)
    routes = route_with_capacity(probabilities, LayerContext(keys=torch.arange(4000)), 0, 1.25, training=True)
    assert routes.kept.float().mean((0, 1)).tolist() == [1, pytest.approx(0.25, abs=0.02)]


def _dense_attention(
    model, x, turn=lambda x, side: x, bias=None, prompts=None, gates=1, scale=8**-0.5, stack=""
):
    weights, own = whole_weights(model), f"{stack}blocks.0.attention"
    q, k, v = (
        F.linear(x, weights[f"{own}.{part}.weight"], weights[f"{own}.{part}.bias"])
        .view(2, 5, 4, 8)
        .transpose(1, 2)
        for part in ("query", "key", "value")
    )
    scores = turn(q, 1) @ turn(k, -1).mT * scale + (
        torch.full((5, 5), -math.inf).triu(1) if bias is None else bias
    )
    if prompts:
        keys, values = (own.view(1, -1, 4, 8).transpose(1, 2).expand(2, -1, -1, -1) for own in prompts)
        scores, v = torch.cat([q @ keys.mT * scale, scores], 3), torch.cat([values, v], 2)
    mixed = (scores.softmax(3) @ v * gates).transpose(1, 2).flatten(2)
    return F.linear(mixed, weights[f"{own}.output.weight"], weights[f"{own}.output.bias"])


@pytest.mark.parametrize(
    "keys",
    [
        {"prompt_hidden": 0},
        {"prompt_hidden": 6},
        {
            "prompt_hidden": 6,
            "prompt_activation": "tanh",
            "prompt_repeats": 2,
            "prompt_norm": True,
            "prompt_residual": True,
        },
    ],
)
def test_prompts(keys):
    model = random_model(prompts=3, **keys)
    weights, prompts, rich = whole_weights(model), [], "prompt_norm" in keys
    for own in (f"blocks.0.attention.prompt_params.{side}" for side in ("key", "value")):

        def norm(x, name, own=own):
            return F.layer_norm(
                x, [32], weights[f"{own}.{name}_norm.weight"], weights[f"{own}.{name}_norm.bias"]
            )

        x = table = (
            norm(weights[f"{own}.table"], "table")
            if rich or not keys["prompt_hidden"]
            else weights[f"{own}.table"]
        )
        for _ in range(1 + rich if keys["prompt_hidden"] else 0):
            inner = (norm(x, "input") if rich else x) @ weights[f"{own}.up.weight"].t()
            x = (inner.tanh() if rich else F.gelu(inner)) @ weights[f"{own}.down.weight"].t()
        prompts.append(x + table * rich)
    assert_close(model.blocks[0].attention(X, LAYER), _dense_attention(model, X, prompts=prompts), **CLOSE)


def test_xpos_and_unscaled_scores():
    model, places = random_model(positions="xpos", scale_attention=False), torch.arange(5) * 100

    def turn(x, side):
        pairs = torch.view_as_complex(x[..., :4].reshape(2, 4, 5, 2, 2).contiguous())
        fade = torch.tensor([(2 * i + 0.4 * 4) / (1.4 * 4) for i in range(2)]) ** (
            side * places[:, None] / 512
        )
        turned = pairs * torch.polar(fade, places[:, None] * torch.tensor([1, 10000**-0.5]))
        return torch.cat([torch.view_as_real(turned).flatten(3), x[..., 4:]], 3)

    ctx = LayerContext(model.embedding.positions.metadata(places[None], 5, AttentionMask(), None))
    assert_close(model.blocks[0].attention(X, ctx), _dense_attention(model, X, turn, scale=1), **CLOSE)


@pytest.mark.parametrize("scheme", ["alibi", "alibi_halves"])
def test_alibi_in_an_encoder(scheme):
    model = random_model(**MBART | {"encoder_heads": 4, "encoder_positions": scheme})
    distance = (torch.arange(5)[:, None] - torch.arange(5)).abs()
    slopes = torch.tensor([2**-2, 2**-4, 2**-6, 2**-8] if scheme == "alibi" else [2**-4, 2**-8] * 2)
    bias, hidden = -slopes.view(4, 1, 1) * distance, torch.full((5, 5), -math.inf).triu(1)
    bias += torch.stack([hidden, hidden, hidden.t(), hidden.t()]) if scheme != "alibi" else 0
    everything = AttentionMask(torch.ones(1, 1, 1, 5, dtype=bool))
    ctx = LayerContext(model.encoder.embedding.positions.metadata(torch.arange(5)[None], 5, everything, None))
    assert_close(
        model.encoder.blocks[0].attention(X, ctx),
        _dense_attention(model, X, bias=bias, stack="encoder."),
        **CLOSE,
    )


def test_gates():
    model, aux = random_model(head_gates=True, ffn_gates=6, gate_temperature=2), AuxOutputs("gates")
    gates = model.blocks[0].attention.gates
    gates.log_odds.copy_(odds := torch.tensor([-1.0, 0.5, 2.0, -0.2]))
    expected = _dense_attention(model, X, gates=(odds > 0).view(4, 1, 1))
    assert_close(model.blocks[0].attention(X, LAYER._replace(aux=aux)), expected, **CLOSE)
    assert_close(list(aux.kinds["gates"].values()), [torch.sigmoid(odds + 0.5 * math.log(11)).sum()])
    drawn = torch.stack(
        [gates.before_output(torch.ones(4), LayerContext(step_key=torch.tensor(n))) for n in range(1500)]
    )
    assert_close(drawn.mean(0), odds.sigmoid(), atol=0.04, rtol=0)
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(
            gates.before_output(torch.ones(4), LayerContext()).sum(), gates.log_odds
        )
    assert_close(gradient, 1.2 * odds.sigmoid() * (1 - odds.sigmoid()))
    blocks = model.blocks[0].feed_forward.gates
    assert_close(
        blocks.before_output(torch.ones(48), LayerContext()),
        (blocks.log_odds > 0).float().repeat_interleave(8),
    )


@pytest.mark.parametrize("keys", [{}, {"prompts": 4, "prompt_hidden": 0}, {"experts": 4}])
def test_wait_k_cannot_see_beyond_its_window(keys):
    model = random_model(**MBART, wait_k=2, **keys)
    for place in range(7):
        other = SOURCE.clone()
        other[:, place] += 1
        changed = (model(other, TOKENS) - model(SOURCE, TOKENS)).abs().amax((0, 2)) > 1e-5
        assert changed.tolist() == [place < position + 2 for position in range(5)]
    cache = KVCache(2)
    assert_close(
        torch.cat([model(SOURCE, own, cache=cache) for own in TOKENS.split(1, 1)], 1),
        model(SOURCE, TOKENS),
        **CLOSE,
    )


def test_mixed_wait_k_draws_each_k():
    model = random_model(**MBART, wait_k=3, mixed_wait_k=True).train()
    fixed = [random_model(**MBART, wait_k=k)(SOURCE, TOKENS) for k in (1, 2, 3)]
    drawn = [model(SOURCE, TOKENS, step_key=torch.tensor(step)) for step in range(20)]
    assert {next(k for k, own in enumerate(fixed) if own.equal(logits)) for logits in drawn} == {0, 1, 2}


def test_tied_layers_and_a_narrow_table_equal_their_expansion():
    model = random_model(tying=[1, 2, 1], embedding_rank=8, learned_temperature=True)
    weights, plain = whole_weights(model), random_model(layers=3)
    weights["embedding.tokens.weight"] = (
        weights["embedding.tokens.weight"] @ weights["embedding.projection.weight"].t()
    )
    for name, weight in whole_weights(plain).items():
        weight.copy_(weights[name.replace("blocks.2", "blocks.0")])
    assert_close(model(TOKENS), plain(TOKENS) / model.embedding.temperature, **CLOSE)


def test_layer_drop_skips_layers_at_its_rate():
    model, skipped = random_model(layer_drop=0.3).train(), 0
    for step in range(200):
        model(TOKENS[:1, :1], step_key=torch.tensor(step), aux=(aux := AuxOutputs("states")))
        states = list(aux.kinds["states"].values())
        skipped += states[0].equal(states[1]) + states[1].equal(states[2])
    assert skipped / 400 == pytest.approx(0.3, abs=0.06)
    assert_close(model.eval()(TOKENS), random_model()(TOKENS))


@pytest.mark.parametrize(
    ("init", "std", "table_std"),
    [
        ("normal", 0.02, 0.02),
        ("xavier", (2 / 320) ** 0.5, 1 / 8),
        ("kaiming", (2 / 256) ** 0.5, 1 / 8),
        ("depth_scaled_xavier", (1 / 320) ** 0.5, 1 / 8),
    ],
)
def test_initialisation(init, std, table_std):
    keys = {
        "hidden": 64,
        "ffn_hidden": 256,
        "init": init,
        "lora_rank": 9,
        "ia3": True,
        "prompts": 50,
        "prompt_init_std": 2,
    }
    weights = whole_weights(
        EncoderDecoder.build(ModelConfig(**SIZES | MBART | keys | {"prompt_hidden": 0}), 0)
    )
    output, attention = weights["blocks.1.feed_forward.output.weight"], "blocks.0.attention"
    others = (
        "embedding.tokens.weight",
        f"{attention}.prompt_params.key.table",
        f"{attention}.lora_adapter.key.down.weight",
    )
    assert [float(x.std()) for x in (output, *map(weights.get, others))] == pytest.approx(
        [std, table_std, 2, 0.02], rel=0.06
    )
    assert (output.abs().max() <= std * 3**0.5) == ("xavier" in init)
    assert (
        not weights[f"{attention}.lora_adapter.key.up.weight"].any()
        and weights[f"{attention}.ia3_adaptor.key"].eq(1).all()
    )
