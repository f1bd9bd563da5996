"""Transformer-XL by its formula, with whole tensors and full logits. It shares no code with megalm."""

import torch
import torch.nn.functional as F


def naive_xl(weights, heads, span, tokens, memory, visible=None):
    """Logits, and each layer's inputs with its memory before them. `weights` go by the checkpoint's names."""
    x, inputs = weights["embedding.tokens.weight"][tokens], []
    width, length, total = x.shape[-1], x.shape[1], x.shape[1] + memory[0].shape[1]
    distance = torch.arange(total - length, total)[:, None] - torch.arange(total)
    seen = (distance >= 0) & (distance < span) & (True if visible is None else visible)
    angles = torch.arange(total)[:, None] / 10000 ** (torch.arange(0, width, 2) / width)
    table = torch.cat([angles.sin(), angles.cos()], 1)
    u, v = (weights[f"embedding.positions.{name}_bias"].view(heads, -1) for name in ("content", "distance"))

    def apply(name, x):
        weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return F.layer_norm(x, [width], weight, bias) if name.endswith("norm") else F.linear(x, weight, bias)

    for number, earlier in enumerate(memory):
        block = f"blocks.{number}"
        inputs.append(torch.cat([earlier, x], 1))
        normed = apply(f"{block}.attention_norm", inputs[-1])
        sources = {"query": normed[:, -length:], "key": normed, "value": normed, "positions.relative": table}
        q, k, values, r = (
            apply(f"{block}.attention.{n}", s).unflatten(-1, (heads, -1)) for n, s in sources.items()
        )
        content = torch.einsum("bihd,bjhd->bhij", q + u, k)
        by_distance = torch.einsum("bihd,nhd->bhin", q + v, r)
        scores = (content + by_distance.gather(3, distance.clamp(min=0).expand_as(content))) / q.shape[
            -1
        ] ** 0.5
        attended = torch.einsum("bhij,bjhd->bihd", scores.masked_fill(~seen, -torch.inf).softmax(-1), values)
        x = x + apply(f"{block}.attention.output", attended.flatten(2))
        inner = apply(f"{block}.feed_forward.up", apply(f"{block}.feed_forward_norm", x))
        x = x + apply(f"{block}.feed_forward.output", F.gelu(inner, approximate="tanh"))
    return apply("final_norm", x) @ weights["embedding.tokens.weight"].t(), [
        states.detach() for states in inputs
    ]
