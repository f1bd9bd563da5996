"""The loops for one feed-forward layer alone: its forward and backward pass in fp32, with 64 experts and top 8."""

from collections.abc import Callable

import torch
from racing import Stepped
from torch import Tensor, nn

import mpu.cpu_matmul
from megalm.config import ModelConfig
from megalm.models import Decoder
from megalm.nn import AuxOutputs, LayerContext
from megalm.runtime.hardware import keep_freed_memory

EXPERTS, TOP_K = 64, 8


def _passes(stepped: Stepped, forward: Callable[[Tensor], Tensor], tokens: int, hidden: int) -> None:
    """Gradients add up over the passes, as they do over micro-batches."""
    keep_freed_memory()
    x, grad = torch.randn(2, 1, tokens, hidden, generator=torch.Generator().manual_seed(0))
    while True:
        forward(x.detach().requires_grad_()).backward(grad)
        stepped(tokens)


def megalm(stepped: Stepped, tokens: int, hidden: int, inner: int, dense: bool) -> None:
    """With `dense`, it is the MLP that has the same FLOPs as the active experts."""
    vars(mpu.cpu_matmul)["_HAS_ONEDNN_ON_AMD"] = False  # All contestants use torch's default matmul library.
    width = (
        {"ffn_hidden": TOP_K * inner}
        if dense
        else {"experts": EXPERTS, "top_k": TOP_K, "expert_hidden": inner}
    )
    config = ModelConfig(
        arch="llama", layers=1, hidden=hidden, heads=1, vocab_size=8, max_positions=1, **width
    )
    layer: nn.Module = Decoder.build(config, 0).own_blocks()[0].feed_forward
    for parameter in layer.parameters():
        vars(parameter)["main_grad"] = torch.zeros_like(parameter)

    def forward(x: Tensor) -> Tensor:
        return layer(x, LayerContext(aux=AuxOutputs("balance", "router_statistics")))

    _passes(stepped, forward, tokens, hidden)


def transformers(stepped: Stepped, tokens: int, hidden: int, inner: int, experts_implementation: str) -> None:
    from transformers import AutoConfig, AutoModel

    settings = AutoConfig.for_model(
        "qwen3_moe",
        num_hidden_layers=1,
        vocab_size=8,
        hidden_size=hidden,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        moe_intermediate_size=inner,
        norm_topk_prob=True,
    )
    model = AutoModel.from_config(settings, experts_implementation=experts_implementation)
    _passes(stepped, model.layers[0].mlp, tokens, hidden)
