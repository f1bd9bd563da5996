"""One forward pass of a user's module: what it is given, and how much its loss counts."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from data_utils.sampling import IGNORE_INDEX
from megalm.models import GPT2Model, Transformer
from megalm.runtime.errors import UserError

Forward = Callable[[dict[str, Any], Any], Any]  # From a batch and a model to a mapping with the mean loss.

_WITHHELD = ("uid", "meta", "mode")


def unwrapped(model: nn.Module) -> Any:
    """The module inside DeepSpeed's engine, or inside a DistributedDataParallel of the script's own."""
    is_engine = hasattr(model, "zero_optimization_stage")
    return model.module if is_engine or isinstance(model, nn.parallel.DistributedDataParallel) else model


def precision_of(settings: Any) -> str:
    """Return the precision that the switches `fp16` and `bf16` of `settings` choose."""
    return "fp16" if settings.fp16 else "bf16" if settings.bf16 else "fp32"


def takes_keys(model: nn.Module) -> bool:
    """Whether it is one of megalm's own, whose dropout is keyed."""
    return isinstance(model, Transformer) and not isinstance(model, GPT2Model)


def model_inputs(data: Any, device: torch.device) -> dict[str, Any]:
    if not isinstance(data, Mapping):
        raise UserError(
            f"A batch must be a dict of the model's arguments, and this is a {type(data).__name__}. Have the "
            "dataset or collate_fn return one."
        )
    inputs = {name: value for name, value in data.items() if name not in _WITHHELD}
    return inputs if device.type == "cpu" else tree_map_only(Tensor, lambda x: x.to(device), inputs)


@cache
def forward_takes(kind: Any, name: str) -> bool:
    """Whether the `forward` of the module class `kind` has an argument of that name."""
    parameter = inspect.signature(kind.forward).parameters.get(name)
    return parameter is not None and parameter.kind is not parameter.VAR_POSITIONAL


def call_model(data: Mapping[str, Any], model: Any, mems: Any = None) -> dict[str, Any]:
    """`loss`, `logits` and `hidden_states`, and `num_items` if the model counts them."""
    inner = unwrapped(model)
    if takes_keys(inner):
        return _call_own(data, model)
    output = model(**{"mems": mems, **data} if forward_takes(inner.__class__, "mems") else data)
    mean_loss(output)
    logits = output.get("logits")
    states = next((output[key] for key in ("hidden_states", "encoder_hidden_states") if key in output), None)
    return {
        "loss": output["loss"],
        "logits": logits.float() if isinstance(logits, Tensor) else logits,
        "hidden_states": states,
        **({"num_items": output["num_items"]} if "num_items" in output else {}),
    }


def with_no_mems(step: Callable[..., Any]) -> Forward:
    """A `forward_step` may demand its third argument."""
    third = list(inspect.signature(step).parameters.values())[2:3]
    if third and third[0].default is third[0].empty and third[0].kind is third[0].POSITIONAL_OR_KEYWORD:
        return lambda data, model: step(data, model, None)
    return step


def _call_own(data: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """In training there are no logits: the fused loss never holds them all."""
    if (labels := data.get("labels")) is None:
        raise UserError(
            "megalm's models need `labels` in each batch: for each of `tokens`, the one that follows."
        )

    def with_logits(inner: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return inner.embedding.loss_sum(hidden, labels, 0.0), inner.embedding.logits(hidden).float()

    total, logits = (model(**data), None) if torch.is_grad_enabled() else model(**data, head=with_logits)
    return {
        "loss": total / (labels != IGNORE_INDEX).sum().clamp(min=1),
        "logits": logits,
        "hidden_states": None,
    }


def mean_loss(output: Any) -> Tensor:
    if not isinstance(output, Mapping) or output.get("loss") is None:
        has = f"is a {type(output).__name__}"
        if isinstance(output, Mapping):
            has = f"has only {', '.join(map(str, output))}"
        raise UserError(
            f"The model's output has no `loss`: it {has}. Return a dict with `loss` and `logits`, put `labels` "
            "in the batch, or override forward_step."
        )
    if not isinstance(loss := output["loss"], Tensor) or loss.numel() != 1:
        found = f"of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise UserError(
            f"The model's `loss` must be a tensor of one number, the batch's mean, and it is {found}."
        )
    return loss.reshape(())


def label_shift(model: nn.Module) -> int:
    """1 for transformers' causal models, which take their input as the labels and never score the first."""
    configs = (getattr(module, "config", None) for module in model.modules())
    if "transformers" not in sys.modules or any(getattr(own, "is_encoder_decoder", False) for own in configs):
        return 0
    from transformers.models.auto import modeling_auto as names

    seq2seq = names.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES  # Their lone decoders do not shift.
    causal = {name for kind, name in names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if kind not in seq2seq}
    return int(any(base.__name__ in causal for module in model.modules() for base in type(module).__mro__))


def shift_of(batch: Mapping[str, Any], shift: int) -> int:
    """None is left where the labels are not the input's tokens, as in a classifier around a causal model."""
    shape = getattr(batch.get("labels"), "shape", ())
    return shift if len(shape) > 1 and getattr(batch.get("input_ids"), "shape", shape) == shape else 0


def count_items(inputs: Mapping[str, Any], shift: int, device: torch.device) -> Tensor:
    """The labels that are not ignored, or else the examples."""
    if isinstance(labels := inputs.get("labels"), Tensor):
        return ((labels[..., shift:] if shift_of(inputs, shift) else labels) != IGNORE_INDEX).sum()
    sizes = (len(leaf) for leaf in tree_leaves(dict(inputs)) if isinstance(leaf, Tensor) and leaf.dim())
    lists = (len(value) for value in inputs.values() if isinstance(value, list | tuple))
    return torch.tensor(next(sizes, None) or next(lists, 1), device=device)
