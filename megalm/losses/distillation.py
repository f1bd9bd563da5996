"""Copying a frozen parent: its distributions, its layers' outputs or its attention."""

import torch
from torch import Tensor

import mpu
from megalm.config import Config, ModelConfig
from megalm.contracts import Batch, LossTerm
from megalm.losses.base import Outcome, Terms, real_source, scored
from megalm.models import Decoder, up_to_the_last
from megalm.nn import Notes
from megalm.runtime.errors import UserError

_KINDS = {"hidden": "states", "attention": "attention"}
_SUBLAYERS = {"encoder": ("attention",), "decoder": ("attention", "cross_attention")}


def _stacks(config: ModelConfig) -> dict[str, ModelConfig]:
    return {"encoder": config.encoder, "decoder": config} if config.has_encoder else {"decoder": config}


def _pairs(config: Config, parent: ModelConfig) -> list[tuple[int, int]]:
    fewest = min(stack.layers for model in (config.model, parent) for stack in _stacks(model).values())
    return config.loss.distill_layers or [(layer, layer) for layer in range(1, fewest + 1)]


def check_parent(config: Config, parent: ModelConfig) -> None:
    own, styles, name = config.model, config.loss.distill, f"loss.parent ({config.loss.parent})"
    if problem := parent.split_problem(config.parallel.tensor):
        raise UserError(f"For {name}, parallel.tensor {problem}")
    if own.memory or parent.memory:
        raise UserError(
            f"{name} would need a memory of its own, which is not kept. Distil models without one."
        )
    if parent.has_position_table and (parent.max_positions or 0) < config.data.seq_len:
        raise UserError(f"{name} has {parent.max_positions} positions, fewer than data.seq_len.")
    same = ["has_encoder", "vocab_size", "token_layout", *["hidden"] * ("hidden" in styles)]
    for key in (*same, *["heads"] * ("attention" in styles)):
        values = [[getattr(stack, key) for stack in _stacks(model).values()] for model in (parent, own)]
        if values[0] != values[1]:
            raise UserError(
                f"{name} has {key} {values[0]}, and the model {values[1]}. This distillation needs them equal."
            )
    for pair in _pairs(config, parent):
        for layer, model, whose in zip(pair, (parent, own), ("parent", "model"), strict=True):
            if layer > min(stack.layers for stack in _stacks(model).values()):
                raise UserError(
                    f"loss.distill_layers has {list(pair)}, but the {whose} has no layer {layer}."
                )


class Distillation(Terms):
    """Each style is a mean of terms, as the encoder and the decoder have counts of their own."""

    def __init__(self, weight: float, config: Config, parent: Decoder) -> None:
        loss, stacks = config.loss, _stacks(config.model)
        self._parent, self._pairs, self._softness = (
            parent,
            _pairs(config, parent.config),
            loss.distill_temperature,
        )
        attentions = [
            (s, name)
            for s in stacks
            for name in _SUBLAYERS[s]
            if config.model.has_encoder or name == "attention"
        ]
        places = {
            "cross_entropy": [("", "")],
            "hidden": [(s, "output") for s in stacks],
            "attention": attentions,
        }
        self._parts = [(style, *place) for style in loss.distill for place in places[style]]
        self.kinds = tuple(_KINDS[style] for style in loss.distill if style in _KINDS)
        self.terms = [
            LossTerm(
                "/".join(filter(None, (f"distill_{style}", stack, "cross" * name.startswith("cross")))),
                weight / len(loss.distill) / len(places[style]),
            )
            for style, stack, name in self._parts
        ]

    def counts(self, batch: Batch) -> list[Tensor]:
        return [_real(batch, stack).sum() for _, stack, _ in self._parts]

    def sums(self, outcome: Outcome) -> list[Tensor]:
        batch, theirs = outcome.batch, Notes(*self.kinds)
        keys = {
            name: mpu.fold_keys(batch[name], mpu.make_key("parent") % 2**30) for name in ("keys", "step_keys")
        }
        with torch.no_grad():
            hidden = outcome.run(self._parent, batch | keys, notes=theirs, head=lambda _, hidden: hidden)
        sums = []
        for style, stack, name in self._parts:
            if style == "cross_entropy":
                sums.append(outcome.over_logits(self._cross_entropy, outcome.hidden, hidden))
                continue
            parent, child = (notes.kinds[_KINDS[style]] for notes in (theirs, outcome.notes))
            distance = _squared if style == "hidden" else _attention_distance
            each = [distance(parent[stack, a, name], child[stack, b, name]) for a, b in self._pairs]
            sums.append((torch.stack(each).mean(0) * _real(batch, stack)).sum())
        return sums

    def _cross_entropy(self, logits: Tensor, parent_hidden: Tensor) -> Tensor:
        with torch.no_grad():
            parent = self._parent.embedding.logits(parent_hidden, tempered=False).float()
        return -(self._softness**2) * (
            (parent / self._softness).softmax(1) * (logits / self._softness).log_softmax(1)
        ).sum(1)


def _real(batch: Batch, stack: str) -> Tensor:
    return (
        real_source(batch)
        if stack == "encoder"
        else up_to_the_last(scored(batch))
        if stack
        else scored(batch)
    )


def _squared(parent: Tensor, child: Tensor) -> Tensor:
    return (parent.float() - child.float()).square().sum(2)


def _attention_distance(parent: Tensor, child: Tensor) -> Tensor:
    """[batch, seq], as a mean over all ranks' heads. A key that the child cannot see does not count."""
    own = -(parent.exp() * child.masked_fill(child.isinf(), 0)).sum(3).mean(1)
    return mpu.reduce_from_model_parallel_region(own) / mpu.get_model_parallel_world_size()
