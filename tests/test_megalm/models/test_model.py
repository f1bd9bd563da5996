import math

import pytest
import torch
from torch.testing import assert_close

import mpu
from megalm.config import ModelConfig
from megalm.models import Decoder, GPT2Model
from megalm.nn.masks import Documents
from tests.ranks import on_ranks

SHAPE = ModelConfig(layers=2, hidden=32, heads=4, vocab_size=131, max_positions=12, norm_eps=1e-3, dropout=0)
NAMES = {
    "wte": "embedding.tokens",
    "wpe": "embedding.positions",
    "ln_f": "final_norm",
    "h.": "blocks.",
    "ln_1": "attention_norm",
    "ln_2": "feed_forward_norm",
    "attn.c_proj": "attention.output",
    "mlp.c_fc": "feed_forward.up",
    "mlp.c_proj": "feed_forward.output",
}


def _by_our_names(theirs, pick):
    tensors = {}
    for name, parameter in theirs.transformer.named_parameters():
        tensor = pick(parameter).t() if ".c_" in name else pick(parameter)
        for old, new in NAMES.items():
            name = name.replace(old, new)
        if "c_attn" in name:
            for part, chunk in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                tensors[name.replace("attn.c_attn", f"attention.{part}")] = chunk
        else:
            tensors[name] = tensor
    return tensors


def _equals_transformers(weights, tokens, logits, loss, gradients):
    model = Decoder.build(SHAPE, None)
    boxes = [(model.get_parameter(name), box) for name, p in mpu.shard_map(model).items() for box in p.boxes]
    assert {box.name for _, box in boxes} == set(weights)
    for parameter, box in boxes:
        box.of_local(parameter.detach()).copy_(box.of_whole(weights[box.name]))
    assert_close(model(tokens), logits)
    ours = model(tokens[:, :-1], labels=tokens[:, 1:]) / tokens[:, 1:].numel()
    ours.backward()
    assert_close(ours, loss)
    for parameter, box in boxes:
        assert_close(box.of_local(parameter.grad), box.of_whole(gradients[box.name]), atol=1e-6, rtol=1e-4)
    return model.parameter_count


@pytest.mark.parametrize("tensor", [1, 2, 4])
def test_logits_and_gradients_equal_transformers(tensor):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=131, n_positions=12, n_embd=32, n_layer=2, n_head=4, layer_norm_epsilon=1e-3
    )
    theirs = GPT2LMHeadModel(config).eval()
    for parameter in theirs.parameters():
        parameter.detach().add_(torch.randn_like(parameter) / 10)
    tokens = torch.randint(131, (3, 12))
    output = theirs(tokens, labels=tokens)
    output.loss.backward()
    weights, gradients = _by_our_names(theirs, torch.Tensor.detach), _by_our_names(theirs, lambda p: p.grad)
    expected = (weights, tokens, output.logits.detach(), output.loss.detach(), gradients)
    assert set(on_ranks(tensor, _equals_transformers, *expected, tensor=tensor)) == {theirs.num_parameters()}


def test_initial_weights_have_gpt2s_spread():
    model = Decoder.build(SHAPE.model_copy(update={"hidden": 256, "layers": 8}), seed=0)
    block = model.blocks[0]
    assert block.attention.qkv.weight.std().item() == pytest.approx(0.02, rel=0.02)
    for layer in (block.attention.output, block.feed_forward.output):
        assert layer.weight.std().item() == pytest.approx(0.02 / math.sqrt(16), rel=0.02)
        assert not layer.bias.any()
    assert (model.final_norm.weight == 1).all()


def _padding_is_invisible():
    model = Decoder.build(SHAPE.model_copy(update={"vocab_size": 5}), seed=0)
    table, tokens = model.embedding.tokens, torch.tensor([[0, 4, 2]])
    real = table.vocab_end_index - table.vocab_start_index
    table.weight.detach()[:real] = 0
    table.weight.detach()[real:] = 100 * torch.randn(32)
    assert model(tokens).shape == (1, 3, 5)
    loss = model(tokens, labels=tokens, label_smoothing=0.1) / 3
    loss.backward()
    assert loss.item() == pytest.approx(math.log(5))
    assert not table.weight.grad[real:].any()


@pytest.mark.parametrize("tensor", [1, 2])
def test_vocabulary_padding_is_invisible(tensor):
    on_ranks(tensor, _padding_is_invisible, tensor=tensor)


def test_packed_documents_with_resets_equal_separate_ones():
    model, tokens = Decoder.build(SHAPE, seed=0), torch.arange(7).view(1, 7)
    positions, documents = torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), Documents(torch.tensor([[0, 3, 7]]), 7)
    separate = torch.cat([model(tokens[:, :3]), model(tokens[:, 3:])], 1)
    assert_close(model(tokens, positions, documents), separate)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_with_a_vanishing_dropout_equals_the_fused_kernel(masked):
    tokens = torch.arange(24).view(2, 12)
    mask = Documents(torch.tensor([[0, 5, 10], [0, 3, 8]]), 12) if masked else None
    results = []
    for rate in (0, 1e-12):
        model = Decoder.build(SHAPE.model_copy(update={"dropout": rate, "init_std": 0.2}), seed=0)
        loss = model(tokens, None, mask, labels=tokens)
        results.append([loss, *torch.autograd.grad(loss, model.parameters())])
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rate", [0, 1e-12])
def test_padding_that_sees_nothing_trains_as_it_is_scored(rate):
    model, tokens = (
        Decoder.build(SHAPE.model_copy(update={"dropout": rate}), seed=0),
        torch.arange(4).view(1, 4),
    )
    mask = torch.ones(1, 1, 4, 4).tril().bool() & (torch.arange(4) > 0)
    with torch.no_grad():
        scored = model.eval()(tokens, None, mask, labels=tokens)
    loss = model.train()(tokens, None, mask, labels=tokens)
    assert_close(loss, scored)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss, model.parameters()))


def test_megatrons_call():
    tokens = torch.arange(6).view(1, 6)
    (logits,) = GPT2Model.build(SHAPE, seed=0)(tokens, tokens, torch.ones(1, 1, 6, 6).tril())
    assert_close(logits, Decoder.build(SHAPE, seed=0)(tokens))
    with pytest.raises(ValueError, match="13 tokens, and the model has 12 positions"):
        Decoder.build(SHAPE, seed=0)(torch.zeros(1, 13, dtype=torch.long))
