"""A causal language model of transformers, with the interface of megalm's decoder."""

import copy
import importlib.util
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from data_utils.sampling import IGNORE_INDEX
from megalm.contracts import Shard
from megalm.families.wrapped import PREFIX, family_of_wrapped, refuse_generation, refused_by_transformers
from megalm.models.base import Transformer
from megalm.models.decoder import not_padding
from megalm.models.foreign import enable_transformers_recompute, listed_blocks
from megalm.nn import AuxOutputs
from megalm.nn.masks import Documents
from megalm.runtime import generators
from megalm.runtime.errors import UserError
from megalm.runtime.extras import import_extra


class _LogitLoss:
    """Stands for the decoder's `Embedding` in loss terms. transformers has applied the output head already."""

    head = None

    @staticmethod
    def logits(logits: Tensor) -> Tensor:
        return logits.float()

    @staticmethod
    def loss_sum(logits: Tensor, labels: Tensor, label_smoothing: float, temperature: float = 1.0) -> Tensor:
        logits = logits if temperature == 1 else logits / temperature
        return mpu.vocab_parallel_cross_entropy(logits, labels, label_smoothing).sum()

    def loss_sum_with_z_loss(
        self, logits: Tensor, labels: Tensor, label_smoothing: float, temperature: float, z_loss: float
    ) -> tuple[Tensor, Tensor]:
        log_normalizers = (logits.float() / temperature).logsumexp(-1)
        squares = (log_normalizers.square() * (labels != IGNORE_INDEX)).sum()
        return self.loss_sum(
            logits, labels, label_smoothing, temperature
        ) + z_loss * squares, squares.detach()


class WrappedModel(Transformer):
    """The model of `model.arch: transformers`. transformers computes its logits and its initial values."""

    embedding = _LogitLoss()
    transformers: Any
    # Whether a training pass draws from torch's generator. A job finds that out before its first step.
    uses_generator = False

    def _add_layers(self) -> None:
        family = family_of_wrapped(self.config)
        with torch.device("cpu"):  # This imports the model's file, whose constants must not be meta tensors.
            model_class, config = family.classes()[1], family.transformers_config(self.config)
        self.model_type = family.model_type
        if self.model_type == "rwkv" and torch.cuda.is_available() and importlib.util.find_spec("kernels"):
            raise UserError(
                "transformers' rwkv would download a CUDA kernel from the hub, and megalm never runs remote code. "
                "Uninstall the package kernels, so that it runs in plain PyTorch."
            )
        self.takes_positions = "position_ids" in inspect.signature(model_class.forward).parameters
        # transformers' default attention would leave out the soft-capping.
        options = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
        auto = import_extra("transformers", "model.arch=transformers").AutoModelForCausalLM
        with refused_by_transformers(f"transformers cannot build this {self.model_type}"):
            self.transformers = auto.from_config(
                config, dtype=torch.float32, trust_remote_code=False, **options
            )
            self._constructed = _Constructor(copy.deepcopy(self.transformers))
            if self.recompute is not None:
                enable_transformers_recompute(self.transformers)
        first_names: dict[Tensor, str] = {}
        self._tied = {
            name: first
            for name, parameter in self.named_parameters(remove_duplicate=False)
            if (first := first_names.setdefault(parameter, name)) != name
        }

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """Leaving the meta device gives each module a parameter of its own, so they are tied again."""
        super()._apply(*args, **kwargs)
        for name, first in self._tied.items():
            _set_tensor(self, name, self.get_parameter(first))
        return self

    def all_blocks(self) -> list[Any]:
        return listed_blocks(self.transformers)

    def initialize(self, shards: Iterable[Shard], seed: int) -> None:
        """Each rank builds one unsharded block after another, and keeps its shards of them."""
        blocks = set(self.all_blocks())
        paths = [f"{path}." for path, module in self.named_modules() if module in blocks]
        units: dict[str, list[str]] = defaultdict(list)  # All that lies outside the blocks is one more unit.
        for name in self.shapes.keys() - self.buffer_dtypes.keys():
            units[next(filter(name.startswith, paths), "")].append(name)
        shards = [shard for shard in shards if shard.tensor.numel()]
        for names in units.values():
            if own := [shard for shard in shards if shard.box.name in names]:
                values = self._constructed(names, seed)
                for shard in own:
                    shard.tensor.copy_(shard.box.of_whole(values[shard.box.name]))

    def initialize_buffers(self, device: torch.device | str, seed: int) -> None:
        names = [name for name, _ in self.named_buffers(remove_duplicate=False)]
        for name, values in self._constructed(names, seed).items():
            _set_tensor(self, name, values.to(device))

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Documents | None = None,
        *,
        labels: Tensor | None = None,
        keys: Tensor | None = None,
        step_key: Tensor | None = None,
        select: Any = ...,
        memory: None = None,
        cache: Any = None,
        aux: AuxOutputs | None = None,
        head: Callable[[Any, Tensor], Any] | None = None,
    ) -> Any:
        """As `Decoder.forward`, except that `head` gets the logits in place of the final hidden states."""
        if cache is not None:
            refuse_generation(self.model_type)
        aux = aux if aux is not None and "balance" in aux.kinds else None  # It reports nothing else.
        inputs = {"input_ids": tokens}
        if positions is not None:
            # Without an attention mask, transformers starts a document wherever the positions start again.
            inputs["position_ids"] = positions.expand_as(tokens)
            inputs |= {"attention_mask": torch.ones_like(tokens)} if mask is None else {}
        if keys is not None and labels is not None and (self.uses_generator or aux is not None):
            logits = self._run_each_sample(inputs, labels, keys, aux)[select]
        else:
            logits = self.transformers(**inputs, use_cache=False).logits[select]
        if head is not None:
            return head(self, logits)
        return logits.float() if labels is None else self.embedding.loss_sum(logits, labels[select], 0.0)

    def _run_each_sample(
        self, inputs: dict[str, Tensor], labels: Tensor, keys: Tensor, aux: AuxOutputs | None
    ) -> Tensor:
        """Run the samples one by one, each without its padding and with torch's generator seeded by its own key.

        A sample's dropout and its load-balancing loss then do not depend on which others share its micro-batch.
        """
        lengths = not_padding(labels).sum(1).clamp(min=1).tolist()
        options = {} if aux is None else {"output_router_logits": True}
        logits, balance_losses = [], []
        with generators.preserved():
            for row, (length, key) in enumerate(zip(lengths, keys.tolist(), strict=True)):
                _generator(labels.device).manual_seed(key % 2**62)
                sample = {name: values[row : row + 1, :length] for name, values in inputs.items()}
                output = self.transformers(**sample, use_cache=False, **options)
                logits.append(F.pad(output.logits, (0, 0, 0, labels.shape[1] - length)))
                balance_losses.append(output.get("aux_loss"))
        if aux is not None and all(isinstance(loss, Tensor) for loss in balance_losses):
            aux.add("balance", ("decoder", 0, "all layers"), torch.stack(balance_losses).float())
        return torch.cat(logits)

    def flops_per_token(self, seq_len: int) -> int:
        """An estimate: 6 for each weight of a matrix, with every expert as active, and none for attention scores."""
        weights = sum(p.numel() for block in self.all_blocks() for p in block.parameters() if p.dim() > 1)
        return 6 * (weights + self.config.hidden * (self.config.vocab_size or 0))


class _Constructor:
    """Gives some tensors of a meta model the values of transformers' `_init_weights`, and allocates no others."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    @torch.no_grad()
    def __call__(self, names: Collection[str], seed: int) -> dict[str, Tensor]:
        model = self._model
        originals = {own: _get_tensor(model, own) for own in (name.removeprefix(PREFIX) for name in names)}
        for name, meta in originals.items():
            blank = torch.full_like(meta, torch.nan if meta.is_floating_point() else 0, device="cpu")
            _set_tensor(model, name, nn.Parameter(blank) if isinstance(meta, nn.Parameter) else blank)
        paths = {name[:end] for name in originals for end, letter in enumerate(name) if letter == "."} | {""}

        def initialize(module: nn.Module, path: str, owner: Any) -> None:
            owner = module if hasattr(module, "_init_weights") else owner
            for name, child in module.named_children():  # A parent may override the values of its children.
                if (child_path := f"{path}.{name}".lstrip(".")) in paths:
                    initialize(child, child_path, owner)
            generators.seed_host(mpu.make_key(seed, path) % 2**62)
            owner._init_weights(module)

        with generators.preserved(), torch.device("cpu"):
            initialize(model, "", model)
        values = {PREFIX + name: _get_tensor(model, name).detach() for name in originals}
        for name, meta in originals.items():
            _set_tensor(model, name, meta)
        for name in (name for name, tensor in values.items() if tensor.isnan().any()):
            raise UserError(
                f"{type(model).__name__}._init_weights gives {name} no value, so megalm cannot build it."
            )
        return values


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _get_tensor(model: nn.Module, name: str) -> Tensor:
    path, _, leaf = name.rpartition(".")
    return getattr(model.get_submodule(path), leaf)


def _set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(path), leaf, tensor)
