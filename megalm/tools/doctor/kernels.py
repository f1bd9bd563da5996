"""Each fast kernel, and the plain PyTorch formula that it must agree with.

A comparison returns the largest relative error of the kernel's result and its gradients.
"""

import copy
import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import mpu
from megalm.config import ModelConfig
from megalm.models import Decoder, compile_blocks
from megalm.nn.attention_kernels import flash_by_document
from megalm.nn.delta_rule import FLA_KERNELS, delta_rule, has_fla
from megalm.nn.masks import AttentionMask, Documents
from megalm.nn.score_kernels import FLEX_ATTENTION, Softmax, attention_with_softmax
from megalm.runtime import cuda_graphs
from megalm.runtime.extras import install_hint
from megalm.runtime.hardware import DTYPES

# Several times the error that rounding to each type gives. A faulty kernel is off by far more.
_TOLERANCES = {"fp32": 1e-4, "fp16": 4e-3, "bf16": 2e-2}
_HEADS, _KV_HEADS, _HEAD_SIZE = 4, 2, 64
_SOFTCAP = 2.0  # The scores and logits have a std of 1, so it changes most of them.
_NEEDS_TRITON = "It needs Triton, and a GPU from the A100 on."


class NotAvailable(Exception):
    """The device lacks a kernel. The message says why."""


@dataclass(frozen=True)
class Kernel:
    name: str
    compare: Callable[[torch.device], float]
    tolerance: float


class FellBack(Exception):
    """A fast path failed and its reference ran instead, so agreement would prove nothing."""


def kernels(device: torch.device) -> list[Kernel]:
    """List the kernels to compare on this kind of device, including those that it may lack."""

    def in_types(name: str, compare: Callable[..., float], *precisions: str) -> list[Kernel]:
        return [
            Kernel(f"{name}, {own}", partial(compare, precision=own), _TOLERANCES[own]) for own in precisions
        ]

    # A GPU never rounds the matmul's result to a half type. The CPU may round it once.
    accumulation = 1e-4 if device.type == "cuda" else 5e-3
    return [
        *in_types("chunked loss", partial(_loss, triton=False), "fp32", "bf16", "fp16"),
        *in_types("Triton loss kernel", partial(_loss, triton=True), "fp32", "bf16", "fp16"),
        *in_types("chunked loss, soft-capped", partial(_loss, triton=False, softcap=_SOFTCAP), "bf16"),
        *in_types("Triton loss kernel, soft-capped", partial(_loss, triton=True, softcap=_SOFTCAP), "bf16"),
        *(
            Kernel(
                f"matmul that accumulates in fp32, {own}", partial(_accumulation, precision=own), accumulation
            )
            for own in ("bf16", "fp16")
        ),
        Kernel("fp8 matmuls", _fp8_matmuls, 1e-2),
        Kernel("grouped matmul, bf16", _grouped_matmul, _TOLERANCES["bf16"]),
        *in_types("flash attention", partial(_attention, SDPBackend.FLASH_ATTENTION), "bf16", "fp16"),
        *in_types("cuDNN attention", partial(_attention, SDPBackend.CUDNN_ATTENTION), "bf16", "fp16"),
        *in_types("memory-efficient attention", partial(_attention, SDPBackend.EFFICIENT_ATTENTION), *DTYPES),
        *in_types("flash attention by document", _attention_by_document, "bf16", "fp16"),
        Kernel("FlexAttention, bf16", _flex_attention, 2 * _TOLERANCES["bf16"]),
        Kernel("flash-linear-attention, bf16", _linear_attention, 2 * _TOLERANCES["bf16"]),
        Kernel("compiled keyed dropout", _keyed_dropout, 0.0),
        Kernel("compiled block", _compiled_block, 5e-2),
        Kernel("CUDA graph replay", _graph_replay, _TOLERANCES["fp32"]),
    ]


def has_bf16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def has_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def why_not_compiled(device: torch.device) -> str | None:
    if not shutil.which(os.environ.get("CXX", "c++")):
        return "torch.compile needs a C++ compiler, and there is none."
    if device.type == "cuda" and not mpu.runs_triton(device):
        return "torch.compile needs Triton, and a GPU from the A100 on."
    return None


def _dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "bf16" and not has_bf16(device):
        raise NotAvailable("This GPU has no bf16.")
    return DTYPES[precision]


def _normal(
    device: torch.device, dtype: torch.dtype, *shapes: Sequence[int], std: float = 1.0
) -> list[Tensor]:
    """Return a random tensor of each shape, the same on every rank, without using torch's global generator."""
    generator = torch.Generator().manual_seed(mpu.make_key(str(shapes)) % 2**32)
    return [(torch.randn(*shape, generator=generator) * std).to(device, dtype) for shape in shapes]


def _largest_error(found: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    errors = [
        (own.detach().double() - wanted.detach()).norm() / wanted.detach().double().norm()
        for own, wanted in zip(found, expected, strict=True)
    ]
    return float(torch.stack(errors).max())  # Python's max could drop a NaN.


def _with_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    leaves = [own.detach().requires_grad_() for own in inputs]
    result = function(*leaves)
    return [result, *torch.autograd.grad(result, leaves, grad.to(result.dtype))]


def _error_against_fp64(
    kernel: Callable[..., Tensor], formula: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> float:
    expected = _with_gradients(formula, [own.double() for own in inputs], grad)
    return _largest_error(_with_gradients(kernel, inputs, grad), expected)


def _under_switch(switch: mpu.FastPath, compare: Callable[[], float], enabled: bool = True) -> float:
    """Compare with a fast path turned on or off. Raise FellBack if the path failed and its reference ran instead."""
    before, switch.enabled = switch.enabled, enabled
    try:
        error = compare()
    finally:
        switch.enabled = before
    if enabled and switch.error is not None:
        raise FellBack(switch.error)
    return error


def _loss(device: torch.device, precision: str, triton: bool, softcap: float | None = None) -> float:
    """Check the loss with label smoothing, a padded vocabulary, ignored tokens and a shorter last chunk."""
    if triton and not mpu.runs_triton(device):
        raise NotAvailable(_NEEDS_TRITON)
    dtype, smoothing = _dtype(precision, device), 0.1
    on_gpu = device.type == "cuda"
    tokens, features, vocabulary, rows = (600, 256, 50257, 50304) if on_gpu else (60, 32, 301, 384)
    (hidden,) = _normal(device, dtype, (tokens, features))
    (weight,) = _normal(device, dtype, (rows, features), std=features**-0.5)
    target = torch.arange(tokens, device=device) * 7919 % vocabulary
    target[::7], target[1] = -100, vocabulary - 1

    def kernel(hidden: Tensor, weight: Tensor) -> Tensor:
        return mpu.linear_cross_entropy(
            hidden,
            weight,
            target,
            vocab_size=vocabulary,
            label_smoothing=smoothing,
            chunk_size=tokens * 2 // 5,
            softcap=softcap,
        )

    def formula(hidden: Tensor, weight: Tensor) -> Tensor:
        logits = hidden @ weight[:vocabulary].t()
        logits = logits if softcap is None else softcap * (logits / softcap).tanh()
        return F.cross_entropy(logits, target, label_smoothing=smoothing, reduction="sum")

    compare = partial(_error_against_fp64, kernel, formula, [hidden, weight], torch.ones((), device=device))
    return _under_switch(mpu.FUSED_LOSS, compare, enabled=triton)


def _accumulation(device: torch.device, precision: str) -> float:
    """Add a matmul to a total so large that accumulating in half precision would lose much of the result."""
    size = 1024 if device.type == "cuda" else 64
    grad, x = _normal(device, _dtype(precision, device), (size, 2 * size), (size, size))
    (start,) = _normal(device, torch.float32, (2 * size, size), std=100 * size**0.5)

    def compare() -> float:
        total = start.clone()
        mpu.matmul(grad.t(), x, add_to=total)
        return _largest_error([total.double() - start], [grad.double().t() @ x.double()])

    return _under_switch(mpu.FUSED_ACCUMULATION, compare)


def _fp8_matmuls(device: torch.device) -> float:
    """Check a linear layer's three matmuls, for a number of tokens that must be padded."""
    if not has_fp8(device):
        raise NotAvailable("It needs a GPU of compute capability 8.9 or more.")
    tokens, inputs, outputs = (1000, 1024, 2048) if device.type == "cuda" else (40, 32, 64)
    x, weight, grad = _normal(device, torch.bfloat16, (tokens, inputs), (outputs, inputs), (tokens, outputs))
    found = _with_gradients(partial(mpu.linear, fp8=True), [x, weight], grad)

    def dequantized(values: Tensor, dtype: torch.dtype) -> Tensor:
        scale = (torch.finfo(dtype).max / values.float().abs().max()).log2().floor().exp2()
        return (values.float() * scale).to(dtype).float().double() / scale

    x, weight = dequantized(x, torch.float8_e4m3fn), dequantized(weight, torch.float8_e4m3fn)
    grad = dequantized(grad, torch.float8_e5m2)
    return _largest_error(found, [x @ weight.t(), grad @ weight, grad.t() @ x])


def _grouped_matmul(device: torch.device) -> float:
    """Check both projections of an MoE's experts. Some groups are empty, and no other has a multiple of 8 rows."""
    hidden, inner = (512, 256) if device.type == "cuda" else (32, 16)
    if not mpu.has_grouped_kernel(device, torch.bfloat16, hidden, inner):
        raise NotAvailable("It needs a GPU of compute capability 9 or 10, such as an H100 or a B200.")
    sizes = [5, 0, 1, 131, 300, 0]
    ends, shape = torch.tensor(sizes, device=device).cumsum(0).int(), (len(sizes) * inner, hidden)
    x, grad = _normal(device, torch.bfloat16, *[(sum(sizes), hidden)] * 2)
    weights = _normal(device, torch.bfloat16, shape, shape, std=hidden**-0.5)

    def kernel(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return mpu.grouped_linear(mpu.grouped_linear(x, up, ends), down, ends, transposed=True)

    def formula(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        groups = zip(x.split(sizes), up.split(inner), down.split(inner), strict=True)
        return torch.cat([rows @ own_up.t() @ own_down for rows, own_up, own_down in groups])

    return _under_switch(
        mpu.GROUPED_MATMUL, partial(_error_against_fp64, kernel, formula, [x, *weights], grad)
    )


def _documents(device: torch.device) -> Documents:
    """Two rows of packed documents, one of which has a single token."""
    length = 1024 if device.type == "cuda" else 32
    return Documents(torch.tensor([[0, 5, length], [0, 1, length - 13]], device=device), length)


def _attention_error(kernel: Callable[..., Tensor], mask: Tensor, dtype: torch.dtype, kv_heads: int) -> float:
    """As in a model, the queries, keys and values are views of one projection [batch, seq, heads, head size]."""
    batch, length, counts = len(mask), mask.shape[-1], [_HEADS, kv_heads, kv_heads]
    projected, grad = _normal(
        mask.device, dtype, (batch, length, sum(counts), _HEAD_SIZE), (batch, length, _HEADS, _HEAD_SIZE)
    )

    def formula(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = (part.repeat_interleave(_HEADS // kv_heads, 1) for part in (key, value))
        scores = query @ key.transpose(2, 3) * _HEAD_SIZE**-0.5
        return scores.masked_fill(~mask, -torch.inf).softmax(-1) @ value

    parts = [part.transpose(1, 2) for part in projected.split(counts, 2)]
    return _error_against_fp64(kernel, formula, parts, grad.transpose(1, 2))


def _attention(backend: SDPBackend, device: torch.device, precision: str) -> float:
    """Each kernel gets what a run gives it: a mask for the memory-efficient one, and causal GQA for the others."""
    mask, takes_mask = _documents(device).to_dense(), backend == SDPBackend.EFFICIENT_ATTENTION
    mask = mask if takes_mask else torch.ones_like(mask).tril()

    def kernel(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(backend), warnings.catch_warnings(record=True) as reasons:
            warnings.simplefilter("always")
            try:
                return F.scaled_dot_product_attention(
                    query,
                    key,
                    value,
                    mask if takes_mask else None,
                    is_causal=not takes_mask,
                    enable_gqa=not takes_mask,
                )
            except RuntimeError as error:
                if not str(error).startswith(("No available kernel", "No viable backend")):
                    raise
                # torch warns of why it declines each kernel, also those that were turned off here.
                texts = (str(reason.message).partition(" (Triggered")[0] for reason in reasons)
                causes = [text for text in texts if "not used because" not in text and "disabled" not in text]
                raise NotAvailable(" ".join(["torch has no such kernel for this device.", *causes])) from None

    return _attention_error(kernel, mask, _dtype(precision, device), _HEADS if takes_mask else _KV_HEADS)


def _attention_by_document(device: torch.device, precision: str) -> float:
    lacking = NotAvailable("It needs a GPU from the A100 on.")
    if not has_bf16(device):  # FlashAttention 2 came with the same generation.
        raise lacking
    documents = _documents(device)
    cu_seqlens = documents.with_cu_seqlens().cu_seqlens
    assert cu_seqlens is not None
    kernel = partial(
        flash_by_document,
        cu_seqlens=cu_seqlens,
        dropout_p=0.0,
        scale=_HEAD_SIZE**-0.5,
    )
    try:
        return _attention_error(kernel, documents.to_dense(), DTYPES[precision], _KV_HEADS)
    except NotImplementedError:
        raise lacking from None


def _flex_attention(device: torch.device) -> float:
    """Check soft-capping, sinks, a sliding window, packed documents and GQA at once, since each variant compiles."""
    if not mpu.runs_triton(device):
        raise NotAvailable(_NEEDS_TRITON)
    documents, scale, counts = _documents(device), _HEAD_SIZE**-0.5, [_HEADS, _KV_HEADS, _KV_HEADS]
    length, window = documents.length, documents.length // 5
    visible = documents.to_dense().triu(1 - window)
    shapes = (len(visible), length, sum(counts), _HEAD_SIZE), (len(visible), _HEADS, length, _HEAD_SIZE)
    projected, grad, sinks = _normal(device, torch.bfloat16, *shapes, (_HEADS,))

    def kernel(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> Tensor:
        mask = AttentionMask(documents=documents, window=window)
        return attention_with_softmax(query, key, value, mask, 0.0, scale, Softmax(_SOFTCAP, sinks))

    def formula(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> Tensor:
        key, value = (part.repeat_interleave(_HEADS // _KV_HEADS, 1) for part in (key, value))
        weights = (_SOFTCAP * (query @ key.mT * scale / _SOFTCAP).tanh()).exp() * visible
        return weights @ value / (weights.sum(-1, keepdim=True) + sinks.exp().view(-1, 1, 1))

    inputs = [*(part.transpose(1, 2) for part in projected.split(counts, 2)), sinks]
    return _under_switch(FLEX_ATTENTION, partial(_error_against_fp64, kernel, formula, inputs, grad))


def _linear_attention(device: torch.device) -> float:
    """Check the gated delta rule against its recurrence, with resets inside a chunk of 64 tokens and at its start."""
    if not has_fla(device, torch.bfloat16):
        raise NotAvailable(f"{_NEEDS_TRITON} It also needs an extra: {install_hint('fla')}")
    length, size = (200, 128) if device.type == "cuda" else (70, 8)
    by_head = (2, _HEADS, length)
    query, key, value, grad = _normal(device, torch.bfloat16, *[(*by_head, size)] * 4)
    decay, beta = _normal(device, torch.float32, by_head, by_head)
    resets = torch.zeros(2, length, dtype=torch.bool, device=device)
    resets[:, 0] = resets[0, 5] = resets[0, 6] = resets[1, 64] = True

    def kernel(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        return delta_rule(query, key, value, log_decay, beta, resets, None)[0]

    def formula(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        state, outputs = value.new_zeros(2, _HEADS, size, size), []
        by_token = (x.split(1, 2) for x in (query, key, value, log_decay.exp() * ~resets.unsqueeze(1), beta))
        for own_query, own_key, own_value, kept, written in zip(*by_token, strict=True):
            state = state * kept.unsqueeze(3)
            state = state + own_key.mT @ (written.unsqueeze(3) * (own_value - own_key @ state))
            outputs.append(own_query @ state)
        return torch.cat(outputs, 2)

    query, key = (F.normalize(part.float(), dim=-1) for part in (query, key))
    inputs = [query, key, value, -0.05 * F.softplus(decay), beta.sigmoid()]
    return _under_switch(FLA_KERNELS, partial(_error_against_fp64, kernel, formula, inputs, grad))


def _keyed_dropout(device: torch.device) -> float:
    """Return the fraction of a dropout mask that differs from the CPU's eager one. Its hash must wrap integers."""
    if reason := why_not_compiled(device):
        raise NotAvailable(reason)

    def drop(x: Tensor, keys: Tensor) -> Tensor:
        return mpu.keyed_dropout(x, 0.25, mpu.index_keys(mpu.fold_keys(keys, 3), x.shape[1], 5), 7)

    ones, keys = torch.ones(4, 64, 256), torch.tensor([mpu.make_key(row) for row in range(4)])
    expected = drop(ones, keys) == 0
    compiled = torch.compile(drop, fullgraph=True, dynamic=False)
    masks = [function(ones.to(device), keys.to(device)).cpu() == 0 for function in (drop, compiled)]
    return max(float((mask != expected).double().mean()) for mask in masks)


def _compiled_block(device: torch.device) -> float:
    """Compare a compiled Llama block, in bf16 on a GPU, with the same block run eagerly in fp32."""
    if reason := why_not_compiled(device):
        raise NotAvailable(reason)
    dtype, hidden, length = (torch.bfloat16, 256, 256) if device.type == "cuda" else (torch.float32, 32, 16)
    sizes = {"layers": 1, "hidden": hidden, "heads": _HEADS, "kv_heads": _KV_HEADS, "ffn_hidden": 2 * hidden}
    config = ModelConfig.model_validate(
        {"arch": "llama", **sizes, "vocab_size": 256, "max_positions": length}
    )
    reference = Decoder(config).to(device)
    matrices = [parameter for parameter in reference.parameters() if parameter.dim() == 2]
    for matrix, values in zip(
        matrices, _normal(device, dtype, *(own.shape for own in matrices)), strict=True
    ):
        matrix.data = (values * hidden**-0.5).float()
    model, switch = copy.deepcopy(reference).to(dtype), mpu.FastPath("torch.compile")
    compile_blocks(model, switch, fixed_shapes=True)
    tokens = torch.arange(2 * length, device=device).view(2, length) * 37 % 256
    (grad,) = _normal(device, dtype, (2, length, hidden))

    def results(model: Decoder) -> list[Tensor]:
        states = model(tokens, head=lambda _, states: states)
        weights = list(model.all_blocks()[0].parameters())
        return [states, *torch.autograd.grad(states, weights, grad.to(states.dtype))]

    return _under_switch(switch, lambda: _largest_error(results(model), results(reference)))


def _graph_replay(device: torch.device) -> float:
    """Capture a forward and backward pass that accumulates a gradient, and replay it on three new inputs."""
    if not cuda_graphs.can_capture(device):
        raise NotAvailable("It needs a GPU.")
    weight, *batches = _normal(device, torch.float32, (96, 64), *[(32, 64)] * 4)
    weight.requires_grad_()
    total, switch = torch.zeros_like(weight), mpu.FastPath("CUDA graphs")

    def micro_step(inputs: Mapping[str, Tensor]) -> Tensor:
        loss = mpu.linear(inputs["x"], weight).square().sum()
        total.add_(*torch.autograd.grad(loss, weight))
        return loss.detach()

    def compare() -> float:
        graphed = cuda_graphs.GraphedFunction(micro_step, switch)
        losses = [graphed({"x": x}) for x in batches]
        x = torch.stack(batches).double()
        y = x @ weight.detach().double().t()
        return _largest_error([torch.stack(losses), total], [y.square().sum((1, 2)), 2 * (y.mT @ x).sum(0)])

    return _under_switch(switch, compare)
