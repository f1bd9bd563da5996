"""What all whole models share: their initial weights, and the way that they run their blocks."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.models.initial import InitialWeights
from megalm.nn import Block, Split
from megalm.runtime.world import device_for_sizes


class Transformer(nn.Module):
    """Split over the tensor-parallel group. `build` makes one with its initial weights.

    `recompute`, such as `mpu.checkpoint`, runs each `recompute_layers` blocks. `keyed_attention_dropout=False`
    lets a fused kernel draw that dropout from the RNG tracker, which is faster on a GPU but depends on the layout.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        recompute: Callable[..., Any] | None = None,
        recompute_layers: int = 1,
        keyed_attention_dropout: bool = True,
    ) -> None:
        super().__init__()
        config.check_shape()
        self.config = config
        self.recompute = recompute
        self.recompute_layers = recompute_layers
        self.keyed_attention_dropout = keyed_attention_dropout
        self.frozen: set[str] = set()  # The names of the whole tensors that are not trained.
        # `lay_out` sets these: how a pass splits sequences, and the layers of each stage, the encoder's first.
        self.split = Split()
        self.stages = [range(config.total_layers)]
        self.exchanges_tokens = False
        self._add_layers()
        self._initial = InitialWeights(config, self)
        # Of the whole tensors, without padding. A backend may hide them later.
        self.shapes = {
            box.name: box.shape for placement in mpu.shard_map(self).values() for box in placement.boxes
        }

    def _add_layers(self) -> None:
        raise NotImplementedError

    @cached_property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def all_blocks(self) -> list[Block]:
        """This rank's, in the order in which they run. Recomputation, compilation and sharding cut at their borders."""
        return [
            module for module in self.modules() if isinstance(module, Block) and list(module.parameters())
        ]

    @classmethod
    def build(
        cls, config: ModelConfig, seed: int | None, device: torch.device | str = "cpu", **options: Any
    ) -> Self:
        """This rank's shard of the model that `seed` stands for. With no seed, zeros to load weights into.

        It knows no tokenizer, so an encoder-decoder's padding row is drawn, where a run sets it to zero.
        """
        if config.prompt_from_vocabulary and seed is not None:
            raise ValueError("prompt_from_vocabulary needs a tokenizer, so only `megalm.train` can follow it")
        with torch.device("meta"):
            model = cls(config, **options)
        model.to_empty(device=device)
        for name, placement in mpu.shard_map(model).items():
            local = model.get_parameter(name).detach().zero_()
            if seed is not None:
                for box in placement.boxes:
                    model.initialize(local, box, seed)
        return model

    def initialize(self, local: Tensor, box: mpu.Box, seed: int) -> None:
        """Give `box` of `local`, which holds zeros, its initial values."""
        self._initial.fill(local, box, seed)

    def _dropout_keys(
        self, keys: Tensor | None, shape: tuple[int, ...], device: torch.device
    ) -> Tensor | None:
        """None where there is no dropout. Without keys in training, torch's generator draws them."""
        if not self.training or not self.config.drops_out:
            return None
        return torch.randint(2**62, shape, device=device) if keys is None else keys

    def _positions(self, length: int, device: torch.device) -> Tensor:
        if self.config.has_position_table and length > (limit := self.config.max_positions or 0):
            raise ValueError(f"The input has {length} tokens, and the model has {limit} positions")
        return torch.arange(length, device=device).unsqueeze(0)

    def _split_of_pass(self, labels: Tensor | None) -> Split:
        """Generation reads a few tokens at a time, which cannot be shared out."""
        return self.split if labels is not None or torch.is_grad_enabled() else Split()

    def _expert_shape(self, tokens: Tensor) -> tuple[int, int] | None:
        if not self.exchanges_tokens:
            return None
        group = mpu.get_expert_parallel_group()
        largest = torch.tensor(tokens.shape, device=device_for_sizes(group, tokens.device))
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
        return int(largest[0]), int(largest[1])

    def _run_blocks(self, layers: range, run_block: Callable[..., Tensor], x: Tensor, *shared: Any) -> Tensor:
        """`x = run_block(number, x, *shared)` for each number. Whatever needs a gradient must be in `shared`."""
        draws = self.training and not self.keyed_attention_dropout and self.config.attention_rate
        forks = draws and mpu.get_model_parallel_world_size() > 1  # Each rank's heads need their own masks.

        def run(numbers: range, x: Tensor, *shared: Any) -> Tensor:
            # Around the blocks, since a fork inside would break their graphs.
            with mpu.get_rng_tracker().fork() if forks else nullcontext():
                for number in numbers:
                    x = run_block(number, x, *shared)
            return x

        if self.recompute is None or not torch.is_grad_enabled():
            return run(layers, x, *shared)
        for first in range(0, len(layers), self.recompute_layers):
            x = self.recompute(run, layers[first : first + self.recompute_layers], x, *shared)
        return x
