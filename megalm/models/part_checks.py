"""Trying a user's layers on a few tokens before a job starts, so that what cannot work is refused with the reason.

Each kind of block that has a user's module is built twice: unsharded, and as this rank's shard. The first must be
causal and free of side effects, and the second must give the same outputs and gradients.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.config.registry import explaining_errors
from megalm.models.initial import saved_buffers
from megalm.nn import MLP, AttentionMask, Block, LayerContext
from megalm.nn.attention import SelfAttention
from megalm.nn.custom import custom_parts, is_custom
from megalm.nn.kv_cache import KVCache
from megalm.nn.linear_attention import GatedDeltaNet
from megalm.nn.masks import Documents
from megalm.nn.moe import MoE
from megalm.nn.position_schemes import POSITION_SCHEMES
from megalm.nn.sequence_sharding import SequenceSharding
from megalm.nn.sublayer import SublayerHook
from megalm.runtime import generators
from megalm.runtime.errors import UserError

if TYPE_CHECKING:
    from megalm.models.base import Transformer

_LENGTH = 16
_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.15}  # Of a tensor's norm.
_HOOK_POINTS = {"after_projection": "project_qkv", "before_scores": "attend", "before_output": "forward"}


def check_parts(model: "Transformer", device: torch.device, dtype: torch.dtype, *, by_document: bool) -> None:
    """Raise UserError unless the users' layers train correctly on the model's layout. Every rank must call it."""
    with generators.preserved(), _without_tf32():
        for make_trial in _trials(model, device):
            with mpu.unsharded():
                make_trial(dtype).check_alone(by_document)
            if mpu.get_model_parallel_world_size() * model.sharding.context > 1:
                _most_precise(make_trial, dtype).check_sharded(model.sharding)


def check_decoding(model: "Transformer") -> None:
    """Raise UserError unless the users' layers give the same outputs with a KV cache as without one."""
    weight = next(model.parameters())
    with generators.preserved(), _without_tf32(), torch.no_grad(), mpu.unsharded():
        for make_trial in _trials(model, weight.device, decoder_only=True):
            _most_precise(make_trial, weight.dtype).check_decoding()


@contextmanager
def _without_tf32() -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    allowed, matmul.allow_tf32, cudnn.allow_tf32 = (matmul.allow_tf32, cudnn.allow_tf32), False, False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = allowed


def _most_precise(make_trial: Callable[[torch.dtype], "_Trial"], dtype: torch.dtype) -> "_Trial":
    """Results are compared in fp32, unless a layer's kernels take only the job's `dtype`."""
    with suppress(UserError), mpu.unsharded():
        (trial := make_trial(torch.float32)).run_unsharded()
        return trial
    return make_trial(dtype)


def _trials(
    model: "Transformer", device: torch.device, decoder_only: bool = False
) -> Iterator[Callable[[torch.dtype], "_Trial"]]:
    multiple = model.sharding.context * model.sharding.tensor
    length = max(
        multiple, min(math.lcm(_LENGTH, multiple), model.config.max_positions or 0) // multiple * multiple
    )
    for stack in model.stacks()[: 1 if decoder_only else None]:
        kinds = {_kind(block): block for block in stack.own_blocks()[::-1]}
        for block in kinds.values():
            if any(custom_parts(block)):
                needs_mask = not stack.is_causal or any(spec.window for spec in stack.specs)
                yield partial(_Trial, stack.stack_config, block, needs_mask, length, device)


def _kind(block: Block) -> str:
    """Equal for blocks whose modules have the same classes and attributes, so that one trial stands for them all."""
    ignored = {*vars(nn.Module()), "_rebuild"}
    facts = []
    for module in block.modules():
        own = {name: value for name, value in vars(module).items() if name not in ignored}
        if module is block and not is_custom(block):
            del own["spec"]  # megalm's own blocks do not read their number from it.
        shapes = [tensor.shape for tensor in (*module.parameters(False), *module.buffers(False))]
        facts.append((type(module), own, shapes))
    return repr(facts)


class _HookSpy(SublayerHook):
    def __init__(self) -> None:
        super().__init__()
        self.called: set[str] = set()

    def __getattribute__(self, name: str) -> Any:
        if name in _HOOK_POINTS:
            self.called.add(name)
        return super().__getattribute__(name)


class _Trial:
    """Copies of one of the model's blocks, with noise added to their weights so that zeros hide no fault."""

    def __init__(
        self,
        config: ModelConfig,
        block: Block,
        needs_mask: bool,
        length: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._config, self._original, self._needs_mask = config, block, needs_mask
        self._length, self._device, self._dtype = length, device, dtype
        self._classes = {path: type(part) for path, part in custom_parts(block)}
        self._blamed = next(iter(self._classes.values()))
        with mpu.unsharded():
            self._whole = self._build()
            buffers = dict(self._whole.named_buffers())
            redrawn = dict(self._build(seed=1).named_buffers()) if buffers else {}
        self._random_buffers = {name for name, buffer in buffers.items() if not buffer.equal(redrawn[name])}
        for parameter in self._whole.parameters():
            std = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.1
            noise = torch.randn(parameter.shape) * std
            parameter.detach().add_(noise.to(parameter))
        self._x, self._grad = torch.randn(2, 2, length, config.hidden).to(device, dtype)

    def _build(self, seed: int = 0) -> Block:
        spec = self._original.spec
        # An MoE may be large, and linear attention does not read the masks that a trial makes.
        spec = spec._replace(
            attention=SelfAttention if spec.attention is GatedDeltaNet else spec.attention,
            feed_forward=MLP if spec.feed_forward is MoE else spec.feed_forward,
            cross_attention=None,
        )
        generators.seed_host(seed)
        block = spec.block(self._config, spec).to(self._device)
        for parameter in block.parameters():  # Buffers keep their dtype, as they do in training.
            parameter.data = parameter.data.to(self._dtype)
        return block

    def _refuse(self, reason: str) -> NoReturn:
        """If the reason names a tensor, only the part that owns it is blamed."""
        owners = [kind for path, kind in self._classes.items() if f" {path}." in reason]
        names = dict.fromkeys(kind.__name__ for kind in owners or self._classes.values())
        raise UserError(f"{' or '.join(names)} {reason}")

    def _context(self, mask: AttentionMask, positions: Tensor | None = None, keys: int = 0) -> LayerContext:
        positions = torch.arange(self._length, device=self._device)[None] if positions is None else positions
        scheme = POSITION_SCHEMES[self._config.positions](self._config).to(self._device, self._dtype)
        rng_keys = torch.arange(3, device=self._device)
        metadata = scheme.requires_grad_(False).metadata(positions, keys or self._length, mask, None)
        return LayerContext(metadata, keys=rng_keys[:2], step_key=rng_keys[2])

    def _run(self, module: nn.Module, x: Tensor, ctx: LayerContext) -> Tensor:
        with explaining_errors(self._blamed, f"fails on a trial batch in {self._dtype}"):
            y = module(x, ctx)
        if (y.shape, y.dtype) != (x.shape, x.dtype):
            self._refuse(f"turns {list(x.shape)} in {x.dtype} into {list(y.shape)} in {y.dtype}. Keep both.")
        return y

    def _differs(self, found: Tensor, expected: Tensor, floor: float = 0.0) -> bool:
        size = max(float(expected.float().norm()), floor)
        return (
            not float((found.float() - expected.float()).norm()) <= _TOLERANCES.get(self._dtype, 0.01) * size
        )

    def run_unsharded(self, x: Tensor | None = None) -> Tensor:
        return self._run(self._whole, self._x if x is None else x, self._context(AttentionMask()))

    def check_alone(self, by_document: bool) -> None:
        block, half = self._whole, self._length // 2
        for name in sorted(self._random_buffers - saved_buffers(block).keys()):
            self._refuse(
                f"draws its buffer {name} at random and does not save it, so a loaded model would get other values. "
                "Remove persistent=False."
            )
        spies = {name: _HookSpy() for name in block.sublayers()}
        for name, spy in spies.items():
            block.sublayers()[name].hooks.append(spy)
        buffers = {name: buffer.clone() for name, buffer in block.named_buffers()}
        rng_states = generators.all_states()
        mask = AttentionMask()
        if by_document:
            mask = AttentionMask(
                documents=Documents(torch.tensor([[0, half]] * 2, device=self._device), self._length)
            )
        x = self._x.clone().requires_grad_()
        y = self._run(block, x, self._context(mask))

        if generators.have_drawn(rng_states):
            self._refuse(
                "draws from a global random generator, so its results would depend on the layout. For dropout, use "
                "megalm.nn.hidden_dropout with ctx.keys."
            )
        for name, buffer in block.named_buffers():
            if not buffer.equal(buffers[name]):
                self._refuse(
                    f"changes its buffer {name} in the forward pass, so each rank and micro-batch would leave another "
                    "value. Update it from a callback."
                )
        self._check_hooks(spies)
        self._check_counters()

        # The gradient of one output shows which inputs it depends on.
        (grad,) = torch.autograd.grad(y[0, half], x, self._grad[0, half], retain_graph=True)
        reaches = grad.float().norm(dim=2) > 1e-4 * grad.float().norm()
        if reaches[1].any():
            self._refuse("mixes the samples of a batch, so its results would depend on the micro-batch size.")
        if reaches[0, half + 1 :].any():
            self._refuse("lets a token see the tokens after it, so the model could read its own labels.")
        if by_document and reaches[0, :half].any():
            self._refuse(
                "lets a token see the document before its own, so data.reset_attention cannot be used."
            )
        if self._needs_mask:
            narrow = self._run(block.attention, x, self._context(AttentionMask(window=1)))
            if not self._differs(narrow, self._run(block.attention, x, self._context(AttentionMask()))):
                self._refuse("ignores ctx.attention.mask, which a sliding window or an encoder needs.")
        y.backward(self._grad)
        for name, parameter in block.named_parameters():
            if parameter.requires_grad and parameter.grad is None:
                self._refuse(
                    f"never uses its parameter {name}. Every backend needs a gradient for each parameter."
                )
        block.zero_grad()

    def _check_counters(self) -> None:
        """The first pass may have cached a number, and a second pass of the same shape must change none."""

        def numbers() -> dict[str, float]:
            return {
                f"{path}.{name}".lstrip("."): value
                for path, module in self._whole.named_modules()
                for name, value in vars(module).items()
                if isinstance(value, int | float) and not math.isnan(value)
            }

        self.run_unsharded()
        before = numbers()
        self.run_unsharded()
        for name, value in numbers().items():
            if value != before.get(name):
                self._refuse(
                    f"changes its attribute {name} in each forward pass, so its results would depend on the number of "
                    "micro-batches. Make it a buffer, and update that from a callback."
                )

    def _check_hooks(self, spies: dict[str, _HookSpy]) -> None:
        for name, spy in spies.items():
            for hook in self._original.sublayers()[name].hooks:
                for point in _HOOK_POINTS.keys() - spy.called:
                    is_used = getattr(type(hook), point) is not getattr(SublayerHook, point)
                    if is_used and (name == "attention" or point == "before_output"):
                        self._refuse(
                            f"cannot be used with {type(hook).__name__}, which acts inside the {_HOOK_POINTS[point]} "
                            "method of megalm's own layers. Call that method, or turn the option off."
                        )

    def check_sharded(self, sharding: SequenceSharding) -> None:
        whole, shard = self._whole, self._build()
        whole_boxes = {box.name: (name, box) for name, at in mpu.shard_map(whole).items() for box in at.boxes}
        placements = mpu.shard_map(shard)

        def matching(box: mpu.Box, attribute: str) -> Tensor:
            name, whole_box = whole_boxes.get(box.name, (None, None))
            if name is None or whole_box is None or whole_box.shape != box.shape:
                self._refuse(
                    f"has a parameter {box.name} whose shape depends on parallel.tensor. Shard it by one of mpu's "
                    "layers, or keep it whole and take this rank's part with mpu.scatter_to_model_parallel_region."
                )
            return box.of_whole(whole_box.of_local(getattr(whole.get_parameter(name), attribute)))

        for name, placement in placements.items():
            for box in placement.boxes:
                box.of_local(shard.get_parameter(name).data).copy_(matching(box, "data"))
        for name, buffer in saved_buffers(shard).items():
            if name in self._random_buffers and buffer.shape == whole.get_buffer(name).shape:
                buffer.copy_(whole.get_buffer(name))  # As in a run, which takes it from the unsharded layer.
            elif not buffer.equal(whole.get_buffer(name)):
                self._refuse(
                    f"has a buffer {name} that depends on parallel.tensor. Register it with persistent=False."
                )

        x = self._x.clone().requires_grad_()
        with mpu.unsharded():
            expected = self.run_unsharded(x)
            expected.backward(self._grad)
        local_x = sharding.local_shard(self._x).clone().requires_grad_()
        positions = sharding.attention_shard(torch.arange(self._length, device=self._device)[None])
        y = self._run(shard, local_x, self._context(AttentionMask(), positions)._replace(sharding=sharding))
        y.backward(sharding.local_shard(self._grad))

        assert x.grad is not None and local_x.grad is not None
        compared = {"the gradient of its input": (local_x.grad, sharding.local_shard(x.grad))}
        summed = set(shard.sequence_parallel_parameters()) if sharding.tensor > 1 else set()
        for name, placement in placements.items():
            if (grad := (parameter := shard.get_parameter(name)).grad) is not None:
                if sharding.context > 1:
                    dist.all_reduce(grad, group=mpu.get_context_parallel_group())
                if parameter in summed:
                    dist.all_reduce(grad, group=mpu.get_model_parallel_group())
                for box in placement.boxes:
                    compared[f"the gradient of {box.name}"] = (box.of_local(grad), matching(box, "grad"))
        compared["its output"] = (y.detach(), sharding.local_shard(expected.detach()))
        for subject, (found, wanted) in reversed(compared.items()):
            # A gradient that is 0 in theory, such as that of a key's bias, is all rounding.
            if self._differs(found, wanted, floor=0.1 * math.sqrt(wanted.numel())):
                self._refuse(
                    f"does not work on this layout: {subject} differs from one process's. {_hint(sharding)}"
                )

    def check_decoding(self) -> None:
        self._whole.eval()
        if self._differs(self._decode(self._x, KVCache(1))[:, -2:], self._without_cache(self._x)[:, -2:]):
            self._refuse(
                "cannot generate: with a KV cache it is given one token at a time, and its output then differs. A "
                "layer that reads earlier tokens must keep them with ctx.cache.extend."
            )
        padding = max(0, self._length - 4)
        padded = self._decode(self._x, KVCache(1, torch.tensor([0, padding], device=self._device)))
        if self._differs(padded[1, -2:], self._without_cache(self._x[:, padding:])[1, -2:]):
            self._refuse(
                "cannot generate: it ignores the attention mask, so a short prompt would see the padding of its batch. "
                "Pass the mask on, as megalm.nn.fused_attention does."
            )

    def _without_cache(self, x: Tensor) -> Tensor:
        ctx = self._context(AttentionMask(), torch.arange(x.shape[1], device=self._device)[None], x.shape[1])
        return self._run(self._whole, x, ctx._replace(keys=None, step_key=None))

    def _decode(self, states: Tensor, cache: KVCache) -> Tensor:
        """Read all but the last two tokens at once, and then those one by one."""
        outputs = []
        for x in states.tensor_split([self._length - 2, self._length - 1], 1):
            positions, dense = cache.advance(x.shape[1], self._device)
            ctx = self._context(AttentionMask(dense), positions, cache.length)
            outputs.append(
                self._run(self._whole, x, ctx._replace(keys=None, step_key=None, cache=cache.layers[0]))
            )
        return torch.cat(outputs, 1)


def _hint(sharding: SequenceSharding) -> str:
    if sharding.all_gather > 1:
        return "Where context ranks all-gather their keys, only SelfAttention's attend reaches other ranks' tokens."
    if sharding.context > 1:
        return "Under parallel.context, only SelfAttention's project_qkv and attend see whole sequences."
    return (
        "Sharded features must end in an output_projection, and a replicated tensor that meets them must pass through "
        "mpu.copy_to_model_parallel_region."
    )
