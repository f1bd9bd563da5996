"""Sinks, soft-capping, MLA and linear attention against dense or token-by-token formulas."""

import math
import random
import sys
from types import ModuleType
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from megalm.config import ModelConfig
from megalm.nn import AttentionMask, delta_rule, fused_attention, score_kernels
from megalm.nn.kv_cache import KVCache
from megalm.nn.masks import Documents
from megalm.nn.score_kernels import Softmax
from tests.models import SIZES, language_model, random_model, random_tokens

LENGTH = 300  # More than two blocks of queries.
DOCUMENTS = Documents(torch.tensor([[0, 7, 140, LENGTH], [0, 128, 129, 290]]), LENGTH)
MASKS = {
    "causal": AttentionMask(),
    "window": AttentionMask(window=40),
    "documents": AttentionMask(documents=DOCUMENTS),
    "documents and window": AttentionMask(documents=DOCUMENTS, window=150),
    "dense and window": AttentionMask(DOCUMENTS.to_dense(), window=9),
}
LINEAR = {"linear_attention": True, "linear_value_heads": 8, "linear_key_size": 6}
MLA = {"arch": "llama", "kv_lora_rank": 12, "q_lora_rank": 10, "rope_head_size": 4, "value_head_size": 6}
VARIANTS = {
    "linear": LINEAR | {"positions": "none"},
    "hybrid": LINEAR | {"positions": "rotary", "full_attention_every": 2, "attention_gate": True},
    "MLA": MLA,
    "MLA with more": MLA | {"sliding_window": 5, "attention_sinks": True, "attention_gate": True},
    "capped": {"positions": "alibi", "attention_softcap": 0.5, "attention_sinks": True, "logit_softcap": 2.0},
}


def _inputs(device="cpu", dtype=torch.float64):
    torch.manual_seed(0)
    shapes = [(2, 4, LENGTH, 16), (2, 2, LENGTH, 16), (2, 2, LENGTH, 16), (4,)]
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def _dense_scores(query, key, mask, cap=None):
    scores = query @ key.repeat_interleave(2, 1).mT / 4
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    visible = (distance >= 0) & (distance < (mask.window or LENGTH))
    if mask.documents is not None or mask.dense is not None:
        visible = visible & DOCUMENTS.to_dense()
    return (scores if cap is None else cap * (scores / cap).tanh()).masked_fill(~visible, -math.inf)


def _dense(query, key, value, sinks, mask, cap):
    weights = _dense_scores(query, key, mask, cap).exp()
    return (
        weights / (weights.sum(3, keepdim=True) + sinks.exp().view(4, 1, 1)) @ value.repeat_interleave(2, 1)
    )


@pytest.mark.parametrize("cap", [None, 1.5])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_sinks_and_soft_capping_equal_the_dense_formula(mask, cap):
    inputs = query, key, value, sinks = _inputs()
    found = fused_attention(query, key, value, mask, 0.0, 0.25, softmax=Softmax(cap, sinks))
    expected = _dense(*inputs, mask, cap)
    assert_close(*([y, *torch.autograd.grad(y.square().sum(), inputs)] for y in (found, expected)))
    largest = _dense_scores(query, key, mask).amax(3)
    assert_close(score_kernels.largest_scores(query, key, mask, 0.25).float(), largest.float())


@torch.no_grad()
def test_flex_attention_gets_the_whole_mask():
    """Without a GPU, only its forward pass runs, traced but not fused."""
    inputs = query, key, value, sinks = [x.detach() for x in _inputs(dtype=torch.float32)]
    mask = MASKS["documents and window"]
    traced = torch.compile(score_kernels.flex_with_softmax, fullgraph=True, backend="eager")
    found = traced(query, key, value, mask, 0.25, Softmax(1.5, sinks))
    assert_close(found, _dense(*inputs, mask, 1.5), rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["causal", "window", "documents and window"])
def test_flex_attention_on_a_gpu(name):
    mask, results = MASKS[name], []
    on_gpu = mask._replace(documents=mask.documents and DOCUMENTS._replace(starts=DOCUMENTS.starts.cuda()))
    for inputs in (_inputs("cuda", torch.float32), _inputs()):
        own = on_gpu if inputs[0].is_cuda else mask
        y = fused_attention(*inputs[:3], own, 0.0, 0.25, softmax=Softmax(1.5, inputs[3]))
        largest = score_kernels.largest_scores(*inputs[:2], own, 0.25)
        results.append(
            [x.cpu().float() for x in (y, largest, *torch.autograd.grad(y.square().sum(), inputs))]
        )
    assert_close(*results, rtol=1e-2, atol=1e-2)
    assert score_kernels.FLEX_ATTENTION.error is None


def _recurrence(query, key, value, log_decay, beta, resets, state):
    outputs = []
    for t in range(query.shape[2]):
        state = state * log_decay[:, :, t, None, None].exp() * ~resets[:, t, None, None, None]
        error = value[:, :, t] - torch.einsum("bhk,bhkv->bhv", key[:, :, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, :, t], key[:, :, t], error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", query[:, :, t], state))
    return torch.stack(outputs, 2), state


def _delta_inputs(length, share_of_resets):
    query, key, value = (torch.randn(2, 3, length, size, dtype=torch.float64) for size in (5, 5, 7))
    log_decay, beta = torch.rand(2, 2, 3, length, dtype=torch.float64)
    resets, state = torch.rand(2, length) < share_of_resets, torch.randn(2, 3, 5, 7, dtype=torch.float64)
    return query, F.normalize(key, dim=3), value, -0.1 * log_decay, beta, resets, state


def test_the_chunked_delta_rule_equals_the_recurrence():
    draw = random.Random(0)
    torch.manual_seed(0)
    for length in (1, 2, 63, 64, 65, 128, 150):
        inputs = _delta_inputs(length, draw.choice([0, 0.02, 0.5]))
        trained = [x.requires_grad_() for x in inputs if x.is_floating_point()]
        results = [function(*inputs) for function in (delta_rule.delta_rule, _recurrence)]
        gradients = [torch.autograd.grad(y.square().sum() + state.sum(), trained) for y, state in results]
        assert_close(*results)
        assert_close(*gradients)


def test_flash_linear_attention_is_given_the_same_problem():
    """The stand-in has the layout that the library documents: tokens before heads, and no resets."""

    def kernel(q, k, v, g, beta, scale, initial_state, output_final_state):
        by_head = (x.transpose(1, 2) for x in (q * scale, k, v, g, beta))
        outputs, state = _recurrence(*by_head, torch.zeros(q.shape[:2], dtype=torch.bool), initial_state)
        return outputs.transpose(1, 2), state

    module, inputs = ModuleType("gated_delta_rule"), _delta_inputs(20, 0.2)
    module.chunk_gated_delta_rule = kernel
    with mock.patch.dict(sys.modules, {"fla.ops.gated_delta_rule": module}):
        assert_close(delta_rule.by_fla(*inputs), _recurrence(*inputs))


@pytest.mark.parametrize("keys", VARIANTS.values(), ids=VARIANTS)
@torch.no_grad()
def test_packed_documents_are_read_as_if_each_stood_alone(keys):
    model, tokens, lengths = random_model(**keys), random_tokens(1, 90), [1, 2, 66, 21]
    documents = Documents(torch.tensor([[0, 1, 3, 69, 90]]), 90)
    alone = torch.cat([model(document) for document in tokens.split(lengths, 1)], 1)
    for mask in (documents, documents.to_dense()):
        assert_close(model(tokens, documents.history(), mask), alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("keys", VARIANTS.values(), ids=VARIANTS)
@torch.no_grad()
def test_the_cache_follows_left_padding_reordered_rows_and_static_buffers(keys):
    model, tokens = random_model(**keys), random_tokens(2, 20)
    expected = [model(tokens[:1])[0], F.pad(model(tokens[1:, 5:])[0], (0, 0, 5, 0))]
    cache = KVCache(2, padding=torch.tensor([0, 5]))
    model(tokens[:, :4], cache=cache)
    model(tokens[:, 4:7], cache=cache)
    cache.select(rows := torch.tensor([1, 0, 1]))
    for step in range(7, 20):
        cache = cache.to_static(32) if step == 12 else cache
        logits = model(tokens[rows, step : step + 1], cache=cache)[:, 0]
        assert_close(logits, torch.stack(expected)[rows, step], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["hybrid", "MLA"])
def test_a_batch_of_prompts_is_continued_as_each_alone(name):
    model, prompts = language_model(**VARIANTS[name]), ["a", "a longer prompt"]
    options = {"max_new_tokens": 6, "temperature": 0}
    assert model.generate(prompts, **options) == [model.generate([own], **options)[0] for own in prompts]


@torch.no_grad()
def test_mla_caches_only_its_latent_and_linear_attention_only_its_state():
    def cached_numbers(keys, length):
        random_model(**keys)(random_tokens(1, length), cache=(cache := KVCache(2)))
        layer = cache.to_static(length).layers[0]
        return sum(x.numel() for x in (layer._buffer, *layer.states) if x is not None)

    assert cached_numbers(MLA, 64) == 64 * (12 + 4)
    assert cached_numbers(VARIANTS["linear"], 16) == cached_numbers(VARIANTS["linear"], 160)


@torch.no_grad()
def test_the_fused_loss_caps_the_logits_before_any_temperature():
    embedding, hidden, labels = random_model(logit_softcap=1.5).embedding, torch.randn(9, 32), torch.arange(9)
    capped = 1.5 * (random_model().embedding.logits(hidden) / 1.5).tanh()
    expected = F.cross_entropy(capped / 2, labels, reduction="sum", label_smoothing=0.1)
    assert_close(embedding.loss_sum(hidden, labels, 0.1, temperature=2.0), expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"q_lora_rank": 4}, "means nothing without model.kv_lora_rank"),
        ({"kv_lora_rank": 4}, "needs model.positions=rotary"),
        (MLA | {"kv_heads": 2}, "remove model.kv_heads"),
        (MLA | {"lora_rank": 2}, "lora_rank cannot be used with MLA"),
        (MLA | {"rope_head_size": 8}, "must be below model.head_size"),
        ({"linear_key_heads": 2}, "means nothing without model.linear_attention"),
        (LINEAR | {"linear_key_heads": 3}, "must divide model.linear_value_heads"),
        (LINEAR | {"sliding_window": 4}, "Set only one"),
        (LINEAR | {"arch": "mbart"}, "is for decoder-only models"),
        ({"swiglu_limit": 3}, "means nothing where model.activation is gelu_tanh"),
    ],
)
def test_keys_that_do_not_fit_together_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        ModelConfig(**SIZES | keys).check_shape()
