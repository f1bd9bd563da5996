"""The initial value of each whole tensor, by its name."""

import math
import re

from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.nn import Plugin


class InitialWeights:
    def __init__(self, config: ModelConfig, model: nn.Module) -> None:
        self._config = config
        self._spreads: dict[str, float] = {}  # Of the plugins' tensors, which follow no scheme.
        self._ones = {"embedding.temperature"}
        for path, plugin in model.named_modules():
            if isinstance(plugin, Plugin):
                for name, _ in plugin.named_parameters(path):
                    stated = (spread for end, spread in plugin.starts.items() if name.endswith(end))
                    self._spreads[name] = next(stated, config.init_std)
                    self._ones.update([name] * name.endswith(plugin.ones))

    def fill(self, local: Tensor, box: mpu.Box, seed: int) -> None:
        """Give `box` of `local`, which holds zeros, its values."""
        config, name = self._config, box.name
        if name.endswith("norm.weight") or name in self._ones:
            box.of_local(local).fill_(1)
        elif name.endswith("bias"):
            return
        elif name in self._spreads or config.init == "normal":
            mpu.keyed_normal_(local, box, seed, self._spreads.get(name, config.init_std))
        elif config.init == "scaled":  # Output projections all add to the residual stream.
            depth = math.sqrt(2 * config.layers) if name.endswith("output.weight") else 1
            mpu.keyed_normal_(local, box, seed, config.init_std / depth)
        elif config.init == "t5":  # Where scores are not scaled, the queries start smaller.
            is_table = re.search(r"embedding\.(tokens|positions)\.", name)
            inputs = box.shape[0 if re.search(r"experts\.\d+\.output", name) else 1]
            inputs *= config.head_width if name.endswith("query.weight") and not config.scale_attention else 1
            mpu.keyed_normal_(local, box, seed, 1.0 if is_table else inputs**-0.5)
        elif re.search(r"embedding\.(tokens|positions|head)\.", name):
            mpu.keyed_normal_(local, box, seed, box.shape[1] ** -0.5)
        elif config.init == "kaiming":
            inputs = box.shape[
                0 if re.search(r"experts\.\d+\.output", name) else 1
            ]  # That one is transposed.
            mpu.keyed_normal_(local, box, seed, math.sqrt(2 / inputs))
        else:
            block = re.search(r"blocks\.(\d+)", name) if config.init == "depth_scaled_xavier" else None
            bound = math.sqrt(6 / sum(box.shape) / (int(block[1]) + 1 if block else 1))
            mpu.keyed_normal_(local, box, seed, math.sqrt(0.5))
            box.of_local(local).erf_().mul_(bound)  # That makes it uniform.
