"""What a job cannot do with a model that transformers runs. Some of it shows only when the model is tried."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megalm.config import Config
from megalm.contracts import Batch
from megalm.families.wrapped import family_of_wrapped, refused_by_transformers
from megalm.models.wrapped import WrappedModel
from megalm.nn import AuxOutputs
from megalm.nn.masks import Documents
from megalm.runtime import generators
from megalm.runtime.errors import UserError
from megalm.training import Loop

_log = logging.getLogger(__name__)

_TRIAL_TOKENS = 16


def wrapped_problems(config: Config) -> Iterator[str]:
    parallel, train, data = config.parallel, config.train, config.data
    axes = parallel.changed("tensor", "sequence", "pipeline", "context", "expert")
    loss_keys = [key for key in config.loss.changed() if key not in ("temperature", "z_loss")]
    loading_keys = [key for key in config.loading.changed() if key != "partial"]
    own_layers = "it works only on megalm's own layers"
    obstacles = [
        *(
            (f"parallel.{axis}", True, "transformers' layers are sharded only by ddp and fsdp")
            for axis in axes
        ),
        *((f"loss.{key}", True, "transformers gives only its logits and its aux_loss") for key in loss_keys),
        *((f"loading.{key}", True, "it goes by megalm's own tensor names") for key in loading_keys),
        (
            "parallel.backend=deepspeed",
            parallel.backend == "deepspeed",
            "only ddp and fsdp can build its weights",
        ),
        ("train.precision=fp8", train.precision == "fp8", own_layers),
        ("train.recompute=selective", train.recompute == "selective", own_layers),
        (
            "train.recompute_layers",
            train.recompute_layers > 1,
            "transformers recomputes each block on its own",
        ),
        ("train.compile", train.compile is True, own_layers),
        ("train.cuda_graphs", train.cuda_graphs is True, "transformers' layers may wait for the host"),
        ("layer_norm in train.apex", "layer_norm" in train.apex, own_layers),
        ("optim.name=muon", config.optim.name == "muon", "megalm cannot tell which matrices are fused"),
        ("optim.qk_clip", bool(config.optim.qk_clip), own_layers),
        (
            "data.samples=stream",
            config.samples == "stream",
            "transformers takes no mask of a stream's history",
        ),
    ]
    for setting, is_set, reason in obstacles:
        if is_set:
            yield f"{setting} cannot be used with model.arch=transformers: {reason}. Remove it."
    if data.reset_attention and not data.reset_positions:
        yield (
            "transformers finds packed documents by their positions, so with model.arch=transformers, "
            "data.reset_attention needs data.reset_positions=true."
        )


def try_wrapped_model(loop: Loop, model: WrappedModel, config: Config) -> None:
    """Run one training pass, and refuse a model that would train wrongly. Every rank must call it.

    The gradient of one position's logits with respect to the embeddings shows exactly which tokens it has seen.
    """
    name, data = f"transformers' {model.model_type}", config.data
    if data.reset_positions and not model.takes_positions:
        raise UserError(
            f"{name} takes no positions, so remove data.reset_positions and data.reset_attention."
        )
    length = min(_TRIAL_TOKENS, data.seq_len)
    border, scored = length // 2, 3 * length // 4  # The second document begins at the border.
    with loop.world.taking_its_time(), generators.preserved():
        states = generators.all_states()
        seen, trained = _trace(loop, model, config, length, border, scored)
        model.uses_generator = generators.have_drawn(states)
    if seen[0, scored + 1 :].any() or seen[1].any():
        raise UserError(
            f"With this config, {name} is not causal: a token's logits depend on later tokens or on other samples."
        )
    if data.reset_attention and seen[0, :border].any():
        raise UserError(
            f"{name} lets a token see the documents before its own, so it cannot have data.reset_attention. Remove "
            "that, or give each document a sample of its own with data.samples=document."
        )
    unused = sorted(model.shapes.keys() - model.buffer_dtypes.keys() - model.frozen - trained)
    if unused and config.parallel.backend == "fsdp":
        raise UserError(
            f"A pass of {name} gave {unused[0]} no gradient, and FSDP needs one from every rank. Use "
            "parallel.backend=ddp."
        )
    balances = _check_balance(loop, model, config, length)
    if not (balances or model.uses_generator):
        return
    what, ranks = "load-balancing loss" if balances else "dropout", loop.world.size
    if config.parallel.backend == "fsdp" and config.global_batch % ranks and config.micro_batch() != 1:
        raise UserError(
            f"For its {what}, {name} runs one sample at a time, and FSDP needs equally many passes on all ranks. "
            f"Make train.global_batch a multiple of {ranks}, or set train.micro_batch=1."
        )
    _log.info("The samples of a micro-batch run one by one, so that the layout does not change the %s.", what)


def _trial_tokens(config: Config, length: int, device: torch.device) -> Tensor:
    """Two samples, which are the same on all ranks."""
    return torch.arange(3, 3 + 2 * length, device=device).view(2, length) % (config.model.vocab_size or 1)


def _trace(
    loop: Loop, model: WrappedModel, config: Config, length: int, border: int, scored: int
) -> tuple[Tensor, set[str]]:
    """Which tokens [2, length] the first sample's position `scored` sees, and which tensors get a gradient."""
    device, probes = loop.world.device, []
    documents = Documents(torch.tensor([[0, border]] * 2, device=device), length)
    positions = documents.history() if config.data.reset_positions else None

    def add_probe(module: Any, inputs: Any, vectors: Tensor) -> Tensor:
        probes.append(torch.zeros_like(vectors, requires_grad=True))
        return vectors + probes[-1]

    def one_position(running: Any, batch: Batch) -> Tensor:
        mask = documents if config.data.reset_attention else None
        return running(batch["tokens"], positions, mask, head=lambda _, x: x[0, scored].logsumexp(0)).view(1)

    batch = {"tokens": _trial_tokens(config, length, device)}
    with (
        refused_by_transformers(f"transformers' {model.model_type} cannot run with this config"),
        model.transformers.get_input_embeddings().register_forward_hook(add_probe),
    ):
        shards = loop.backend.differentiate(
            [batch], one_position, torch.ones(1, device=device), training=True
        )
    if not probes or probes[0].grad is None or probes[0].shape[:2] != (2, length):
        raise UserError(
            f"megalm cannot tell from its embeddings whether transformers' {model.model_type} is causal."
        )
    return (probes[0].grad.abs() > 0).flatten(2).any(2), {shard.box.name for shard in shards}


def _check_balance(loop: Loop, model: WrappedModel, config: Config, length: int) -> bool:
    """Whether the model trains with a load-balancing loss. An MoE that has none gets a warning."""
    name = f"transformers' {model.model_type}"
    if not family_of_wrapped(config.model).balance_weight(config.model):
        if any("expert" in tensor for tensor in model.shapes):
            _log.warning(
                "%s has experts, and trains with no load-balancing loss and no update of a bias.", name
            )
        return False
    tokens, aux = _trial_tokens(config, length, loop.world.device), AuxOutputs("balance")
    remedy = (
        "To train without one, set its weight, such as model.arch_options.config.router_aux_loss_coef, to 0"
    )
    with refused_by_transformers(f"{name} cannot compute its aux_loss. {remedy}. It failed with"):
        loop.backend.evaluate(
            {}, lambda running, _: running(tokens, labels=tokens, keys=tokens[:, 0], aux=aux)
        )
    if not aux["balance"]:
        raise UserError(f"{name} has a weight for a load-balancing loss, but returns no aux_loss. {remedy}.")
    return True
