"""Distillation from a frozen teacher (`loss.parent`): of its predictions, its hidden states or its attention."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

import mpu
from data_utils.tokenization import Tokenizer
from megalm.checkpoint import run_of
from megalm.config import Config, ModelConfig
from megalm.contracts import Batch, LossTerm
from megalm.convert import StoredModel, open_model
from megalm.models import Decoder, not_padding
from megalm.nn import AuxOutputs
from megalm.nn.embedding import Embedding
from megalm.research.attention_maps import report_attention_maps
from megalm.runtime.errors import UserError
from megalm.runtime.hardware import working_dtype
from megalm.runtime.world import World
from megalm.tasks.losses import Loss, ModelOutputs, derived_keys, has_label, real_rows
from megalm.training.run.state import StartingJob

_AUX_KINDS = {"hidden": "states", "attention": "attention"}


class Distillation(Loss):
    """Each style of `loss.distill` has a term for each stack or attention, since those count different tokens."""

    keys = ("loss.parent",)
    teacher: Decoder

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        loss, stacks = config.loss, _stacks(config.model)
        attentions = [(stack, "attention") for stack in stacks]
        if config.model.has_encoder:
            attentions.append(("decoder", "cross_attention"))
        places = {
            "cross_entropy": [("", "")],
            "hidden": [(s, "output") for s in stacks],
            "attention": attentions,
        }
        self._parts = [(style, *place) for style in loss.distill for place in places[style]]
        self.share = loss.distill_weight
        self.aux_kinds = tuple(_AUX_KINDS[style] for style in loss.distill if style in _AUX_KINDS)
        self.terms = []
        for style, stack, sublayer in self._parts:
            name = "/".join(
                filter(None, (f"distill_{style}", stack, "cross" if sublayer == "cross_attention" else ""))
            )
            self.terms.append(LossTerm(name, self.share / len(loss.distill) / len(places[style])))
        self.unsupported = {
            "parallel.context": "the teacher reads whole sequences",
            "parallel.pipeline": "it needs the whole teacher beside the layers that it teaches",
            "train.cuda_graphs": "it recomputes the logits",
        }

    @contextmanager
    def _open_teacher(
        self, tokenizer: Tokenizer, world: World, *, quick: bool = False
    ) -> Iterator[StoredModel]:
        config = self.config
        stated = {str(key): size for key, size in config.loss.parent_shape.items()}
        options = config.model.model_dump(include={"scale_embedding", "activation", "token_layout"})
        with open_model(config.loss.parent or "", world, quick=quick, shape=options | stated) as teacher:
            for key, size in stated.items():
                if (real := teacher.config.shape()[key]) != size:
                    raise UserError(f"loss.parent_shape has {key}={size}, and {teacher.path} has {real}.")
            if teacher.tokenizer is not None and teacher.tokenizer.fingerprint != tokenizer.fingerprint:
                raise UserError(
                    f"loss.parent ({teacher.path}) has another tokenizer. Set data.tokenizer to it."
                )
            _check_teacher(config, teacher.config)
            yield teacher

    def check(self, tokenizer: Tokenizer) -> list[str]:
        with self._open_teacher(tokenizer, World(alone=True), quick=True) as teacher:
            if run_of(teacher.path) is None or Path(self.config.loss.parent or "").name == teacher.path.name:
                return []
            return [
                f"The teacher is {teacher.path}. Name that checkpoint, if its run may go on before this one resumes."
            ]

    def prepare_model(self, model: Decoder) -> None:
        if "attention" in self.aux_kinds:
            report_attention_maps(model)

    def before_loading(self, job: StartingJob) -> None:
        """Load the teacher. Each replica holds its tensor-parallel shard, in the run's precision."""
        loss, world, dtype = self.config.loss, job.loop.world, working_dtype(self.config.train.precision)
        dropout = {
            "dropout": loss.parent_dropout,
            "hidden_dropout": None,
            "attention_dropout": loss.parent_attention_dropout,
            "activation_dropout": loss.parent_activation_dropout,
            "layer_drop": 0.0,
        }
        with world.taking_its_time(), self._open_teacher(job.setup.corpora.tokenizer, world) as stored:
            config = stored.config.model_copy(update=dropout)
            self.teacher = world.each(lambda: stored.build(world.device, dtype, config)).train()
        self.prepare_model(self.teacher)

    def counts(self, batch: Batch) -> list[Tensor]:
        return [_counted_tokens(batch, stack).sum() for _, stack, _ in self._parts]

    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        batch, teacher_aux = outputs.batch, AuxOutputs(*self.aux_kinds)
        keys = {name: derived_keys(batch[name], "parent") for name in ("keys", "step_keys")}
        with torch.no_grad():
            teacher_hidden = outputs.run(
                self.teacher, batch | keys, aux=teacher_aux, head=lambda _, hidden: hidden
            )
        sums = []
        for style, stack, name in self._parts:
            if style == "cross_entropy":
                sums.append(outputs.sum_over_logits(self._soft_cross_entropy, outputs.hidden, teacher_hidden))
                continue
            teacher, student = teacher_aux[_AUX_KINDS[style]], outputs.aux[_AUX_KINDS[style]]
            distance = _squared_distance if style == "hidden" else _attention_cross_entropy
            pairs = _layer_pairs(self.config, self.teacher.config)
            by_pair = [distance(teacher[stack, a, name], student[stack, b, name]) for a, b in pairs]
            sums.append((torch.stack(by_pair).mean(0) * _counted_tokens(batch, stack)).sum())
        return sums

    def _soft_cross_entropy(self, logits: Tensor, teacher_hidden: Tensor) -> Tensor:
        temperature = self.config.loss.distill_temperature
        with torch.no_grad():  # The base class gives the logits without any learned temperature.
            teacher_logits = Embedding.logits(self.teacher.embedding, teacher_hidden).float()
            targets = (teacher_logits / temperature).softmax(1)
        return -(temperature**2) * (targets * (logits / temperature).log_softmax(1)).sum(1)


def _stacks(config: ModelConfig) -> dict[str, ModelConfig]:
    return {"encoder": config.encoder, "decoder": config} if config.has_encoder else {"decoder": config}


def _layer_pairs(config: Config, teacher: ModelConfig) -> list[tuple[int, int]]:
    fewest = min(stack.layers for model in (config.model, teacher) for stack in _stacks(model).values())
    return config.loss.distill_layers or [(layer, layer) for layer in range(1, fewest + 1)]


def _check_teacher(config: Config, teacher: ModelConfig) -> None:
    student, name = config.model, f"loss.parent ({config.loss.parent})"
    if teacher.is_wrapped:
        raise UserError(f"{name} is run by transformers, and a teacher must be of one of megalm's families.")
    if problem := teacher.split_problem(config.parallel.tensor):
        raise UserError(f"For {name}, parallel.tensor {problem}")
    if student.memory or teacher.memory:
        raise UserError(
            f"{name} would need a memory of its own, which is not kept. Distil models without one."
        )
    if teacher.has_position_table and (teacher.max_positions or 0) < config.data.seq_len:
        raise UserError(f"{name} has {teacher.max_positions} positions, fewer than data.seq_len.")
    by_style = {"hidden": "hidden", "attention": "heads"}
    must_match = [by_style[style] for style in config.loss.distill if style in by_style]
    for key in ("has_encoder", "vocab_size", "token_layout", *must_match):
        theirs, ours = (
            [getattr(stack, key) for stack in _stacks(model).values()] for model in (teacher, student)
        )
        if theirs != ours:
            raise UserError(
                f"{name} has {key} {theirs}, and the model {ours}. This distillation needs them equal."
            )
    for pair in _layer_pairs(config, teacher):
        for layer, model, whose in zip(pair, (teacher, student), ("teacher", "model"), strict=True):
            if layer > min(stack.layers for stack in _stacks(model).values()):
                raise UserError(
                    f"loss.distill_layers has {list(pair)}, but the {whose} has no layer {layer}."
                )


def _counted_tokens(batch: Batch, stack: str) -> Tensor:
    """The positions that count for a term on that stack, or with no stack for a term on the logits."""
    if stack == "encoder":
        return (batch["source"] >= 0) & real_rows(batch).unsqueeze(1)
    return not_padding(batch["labels"]) if stack else has_label(batch)


def _squared_distance(teacher: Tensor, student: Tensor) -> Tensor:
    return (teacher.float() - student.float()).square().sum(2)


def _attention_cross_entropy(teacher: Tensor, student: Tensor) -> Tensor:
    """The mean over all ranks' heads, as [batch, seq]. A key that the student cannot see does not count."""
    local = -(teacher.exp() * student.masked_fill(student.isinf(), 0)).sum(3).mean(1)
    return mpu.reduce_from_model_parallel_region(local) / mpu.get_model_parallel_world_size()
