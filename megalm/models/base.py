"""What all whole models share: their tensors by name, their initial values, and activation checkpointing."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.contracts import Shard
from megalm.models.hooks import active_converters
from megalm.models.initial import InitialValues, saved_buffers
from megalm.models.stack import Stack
from megalm.nn import AuxOutputs, Block, Sublayer
from megalm.nn.attention import Attention
from megalm.nn.routing import routers
from megalm.nn.sequence_sharding import SequenceSharding


class Transformer(nn.Module):
    """This tensor-parallel rank's shard of a model. `build` makes one with its initial weights.

    recompute: a function such as `mpu.checkpoint`, through which each `recompute_layers` blocks are run.
    keyed_attention_dropout: if false, the fused kernel draws the attention dropout from the RNG tracker. That is
        faster on a GPU, but depends on the layout.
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
        self.frozen: set[str] = set()  # The checkpoint names of the tensors that are not trained.
        # `lay_out` sets these five.
        self.sharding = SequenceSharding()
        self.stages = [range(config.total_layers)]  # The layers of each pipeline stage, the encoder's first.
        self.schedule = "1f1b"
        # For each parameter, the first of this rank's stages to use it.
        self.first_stages: dict[str, int] = {}
        self.is_expert_parallel = False

        self._add_layers()
        for converter in active_converters(config):
            converter.convert(self)  # type: ignore[arg-type]
        self.aux_sums: dict[str, str] = {}
        for module in self.modules():
            self.aux_sums.update(getattr(module, "aux_sums", {}))
            if isinstance(module, Attention):
                module.keyed_dropout = keyed_attention_dropout
        self._draws = config.drops_out
        self._initial = InitialValues(config, self, [stack.own_blocks() for stack in self.stacks()])
        # These describe the unsharded model, so they are recorded before a layout or a backend changes it.
        self.buffer_dtypes = {name: buffer.dtype for name, buffer in saved_buffers(self).items()}
        self.shapes = {box.name: box.shape for at in mpu.shard_map(self).values() for box in at.boxes}
        self.shapes |= {name: tuple(buffer.shape) for name, buffer in saved_buffers(self).items()}
        self._weights_per_token = sum(map(weights_per_token, self._layers()))

    def _add_layers(self) -> None:
        raise NotImplementedError

    def stacks(self) -> list[Stack]:
        """The decoder, and then any encoder."""
        return [module for module in self.modules() if isinstance(module, Stack)]

    def _layers(self) -> list[Block]:
        """The block of each layer. Tied layers repeat theirs."""
        return [stack.own_blocks()[number] for stack in self.stacks() for number in stack.block_numbers]

    def all_blocks(self) -> list[Block]:
        """This pipeline rank's blocks, in the order in which they run. They are the units of compile and FSDP."""
        return [block for block in self.modules() if isinstance(block, Block) and list(block.parameters())]

    def all_sublayers(self) -> Iterator[tuple[ModelConfig, str, Sublayer]]:
        """Each attention and feed-forward layer, with its stack's config and its name in the block."""
        for stack in self.stacks():
            for block in stack.own_blocks():
                for name, sublayer in block.sublayers().items():
                    yield stack.stack_config, name, sublayer

    @cached_property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for name, shape in self.shapes.items() if name not in self.buffer_dtypes)

    @property
    def routes_tokens(self) -> bool:
        """Whether any layer has an MoE router."""
        return "balance" in self.aux_sums

    @classmethod
    def build(
        cls, config: ModelConfig, seed: int | None, device: torch.device | str = "cpu", **options: Any
    ) -> Self:
        """Build this rank's shard of the model with the initial weights of `seed`, or with zeros if it is None.

        It knows no tokenizer, so an encoder-decoder's padding row is random, where a run sets it to zero.
        """
        for converter in active_converters(config):
            if converter.needs_a_run and seed is not None:
                raise ValueError(
                    f"{converter.needs_a_run} needs a tokenizer, so only `megalm.train` can follow it"
                )
        with torch.device("meta"):
            model = cls(config, **options)
        shards = model.allocate(device, seed or 0)
        if seed is not None:
            model.initialize(shards, seed)
        return model

    def allocate(self, device: torch.device | str, seed: int) -> list[Shard]:
        """Move a meta model to `device`, with zeros for its parameters. Returns the shards that a checkpoint fills."""
        self.to_empty(device=device)
        shards = []
        for name, placement in mpu.shard_map(self).items():
            local = self.get_parameter(name).detach().zero_()
            shards += [Shard(box, box.of_local(local)) for box in placement.boxes]
        self.initialize_buffers(device, seed)
        return shards + self.buffer_shards()

    def initialize(self, shards: Iterable[Shard], seed: int) -> None:
        """Fill the parameters among `shards` with their initial values."""
        self._initial.fill((shard for shard in shards if shard.box.name not in self.buffer_dtypes), seed)

    def initialize_buffers(self, device: torch.device | str, seed: int) -> None:
        """Give every buffer the value and the dtype that its module's constructor gives it."""
        self._initial.set_buffers(self, device, seed)
        for router in routers(self).values():
            router.reset_buffers(device)

    def buffer_shards(self, rank: int = 0, ranks: int = 1) -> list[Shard]:
        """The buffers that are saved. Each of the job's `ranks` holds all of them."""
        buffers = {name: self.get_buffer(name) for name in self.buffer_dtypes}
        return [
            Shard(mpu.Box.whole(name, buffer.shape), buffer, rank, ranks) for name, buffer in buffers.items()
        ]

    def _dropout_keys(
        self, keys: Tensor | None, shape: tuple[int, ...], device: torch.device
    ) -> Tensor | None:
        """None if the pass draws nothing. If training needs keys and has none, torch's generator draws them."""
        if not (self.training and self._draws):
            return None
        return torch.randint(2**62, shape, device=device) if keys is None else keys

    def _positions(self, length: int, device: torch.device) -> Tensor:
        if length > (limit := self.config.max_positions or 0) and self.config.has_position_table:
            raise ValueError(f"The input has {length} tokens, and the model has {limit} positions")
        return torch.arange(length, device=device).unsqueeze(0)

    def _sharding_of_pass(self, labels: Tensor | None) -> SequenceSharding:
        """Generation reads a few tokens at a time, which cannot be sharded."""
        return self.sharding if labels is not None or torch.is_grad_enabled() else SequenceSharding()

    def _aux_totals(self, aux: AuxOutputs | None, tokens: Tensor) -> dict[str, Tensor]:
        """The sums so far of the aux outputs that one pipeline stage sends to the next."""
        totals = {}
        for kind, extent in self.aux_sums.items():
            zeros = tokens.new_zeros((len(tokens),) if extent == "sample" else (), dtype=torch.float32)
            totals[kind] = zeros if aux is None else sum(aux.kinds.get(kind, {}).values(), zeros)
        return totals

    def _receive_aux_totals(self, aux: AuxOutputs | None, received: Mapping[str, Tensor]) -> None:
        for kind in self.aux_sums:
            if aux is not None and kind in received:
                aux.add(kind, ("", 0, "earlier stages"), received[kind].float())

    def _run_blocks(self, layers: range, run_layer: Callable[..., Tensor], x: Tensor, *shared: Any) -> Tensor:
        """Run `x = run_layer(layer, x, *shared)` for each layer. Whatever needs a gradient must be in `shared`."""
        kernel_draws = self.training and not self.keyed_attention_dropout and self.config.attention_dropout_p
        # Each rank's heads need their own masks.
        forks = kernel_draws and mpu.get_model_parallel_world_size() > 1

        def run(layers: range, x: Tensor, *shared: Any) -> Tensor:
            # The fork goes around the blocks, because inside one it would break the compiled graph.
            with mpu.get_rng_tracker().fork() if forks else nullcontext():
                for layer in layers:
                    x = run_layer(layer, x, *shared)
            return x

        if self.recompute is None or not torch.is_grad_enabled():
            return run(layers, x, *shared)
        for first in range(0, len(layers), self.recompute_layers):
            x = self.recompute(run, layers[first : first + self.recompute_layers], x, *shared)
        return x


def weights_per_token(module: nn.Module) -> float:
    """The unsharded matrix elements by which a token is multiplied. A module may set its own `uses_per_token`."""
    own = sum(parameter.numel() for parameter in module.parameters(recurse=False) if parameter.dim() > 1)
    if isinstance(module, mpu.ColumnParallelLinear | mpu.RowParallelLinear):
        own = module.input_size * module.output_size
    return getattr(module, "uses_per_token", 1) * (own + sum(map(weights_per_token, module.children())))
