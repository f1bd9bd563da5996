"""A decoder-only model with T5's layers. transformers has no such class, so it is stored in megalm's format."""

from megalm.config.registry import register
from megalm.families.base import Family


@register("family", "t5_decoder")
class T5Decoder(Family):
    drops_activations = True
    defaults = {
        "norm": "rms",
        "norm_eps": 1e-6,
        "positions": "buckets",
        "activation": "relu",
        "bias": False,
        "scale_attention": False,
        "scale_output": True,
        "init": "t5",
    }
