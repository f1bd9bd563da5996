"""What some loss terms are guided by: a parent model, and the data that must not be forgotten."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from data_utils.tokenization import Tokenizer
from megalm.config import Config, LossConfig
from megalm.convert import StoredModel, open_model
from megalm.corpora import open_corpora
from megalm.losses import Consolidation, check_parent
from megalm.models import Decoder
from megalm.nn.plugins import AttentionMaps
from megalm.parallel import TorchBackend
from megalm.runtime.errors import RunFailed, UserError
from megalm.runtime.hardware import working_dtype
from megalm.runtime.world import World
from megalm.tasks import make_task
from megalm.training import Loop

_log = logging.getLogger(__name__)


@contextmanager
def open_parent(
    config: Config, tokenizer: Tokenizer, world: World, *, quick: bool = False
) -> Iterator[StoredModel]:
    stated = {str(key): size for key, size in config.loss.parent_shape.items()}
    options = config.model.model_dump(include={"scale_embedding", "activation", "token_layout"})
    with open_model(config.loss.parent or "", world, quick=quick, shape=options | stated) as parent:
        for key, size in stated.items():
            if (real := parent.config.shape()[key]) != size:
                raise UserError(f"loss.parent_shape has {key}={size}, and {parent.path} has {real}.")
        if parent.tokenizer is not None and parent.tokenizer.fingerprint != tokenizer.fingerprint:
            raise UserError(f"loss.parent ({parent.path}) has another tokenizer. Set data.tokenizer to it.")
        check_parent(config, parent.config)
        yield parent


def build_parent(config: Config, tokenizer: Tokenizer, world: World) -> Decoder | None:
    """Each replica holds all of its tensor shard, in the run's precision."""
    if not (loss := config.loss).parent:
        return None
    rates = {"dropout": loss.parent_dropout, "hidden_dropout": None, "layer_drop": 0.0}
    rates |= {
        "attention_dropout": loss.parent_attention_dropout,
        "activation_dropout": loss.parent_activation_dropout,
    }
    with open_parent(config, tokenizer, world) as stored:
        shape = stored.config.model_copy(update=rates)
        parent = world.each(
            lambda: stored.build(world.device, working_dtype(config.train.precision), shape)
        ).train()
    watch_attention(parent, config)
    return parent


def watch_attention(model: Decoder, config: Config) -> None:
    if config.loss.parent and "attention" in config.loss.distill:
        for block in model.all_blocks():
            AttentionMaps.attach(block)


def remembered_config(config: Config) -> Config:
    """That of a run on loss.ewc_data, with the plain loss."""
    data = config.loss.ewc_data
    sources = (
        {"mono": data}
        if config.model.has_encoder
        else {"train": [{"path": p, "name": n} for n, p in data.items()]}
    )
    cleared: dict[str, object] = {
        "parallel": [],
        "valid_mono": {},
        "valid_parallel": [],
        "valid": [],
        "test": [],
        "split": None,
    }
    plain = config.replace("data", **cleared | sources)
    return plain.model_copy(update={"loss": LossConfig(temperature=config.loss.temperature)})


def start_consolidation(consolidation: Consolidation, loop: Loop) -> None:
    assert isinstance(loop.backend, TorchBackend)
    consolidation.watch(loop.backend.trained)
    loop.backend.before_update = consolidation.add_gradients


def estimate_importance(
    consolidation: Consolidation, loop: Loop, config: Config, tokenizer: Tokenizer
) -> None:
    """From the present weights."""
    backend, world, own = loop.backend, loop.world, remembered_config(config)
    assert isinstance(backend, TorchBackend)
    _log.info("Weighing the parameters on %d batches of loss.ewc_data.", config.loss.ewc_batches)
    with world.taking_its_time():
        corpora = world.each(lambda: open_corpora(own, tokenizer))

    def batch_sizes() -> Iterator[int]:
        with closing(make_task(own, corpora, world.device)) as task:
            for step in range(1, config.loss.ewc_batches + 1):
                batches = task.micro_batches(step)
                scored = [batch["labels"] >= 0 for batch in batches]
                counts = (
                    torch.stack([torch.stack([own.sum(), own.any(1).sum()]) for own in scored])
                    .sum(0)
                    .tolist()
                )
                tokens, examples = (
                    sum(n) // config.parallel.replica_size for n in zip(*world.gather(counts), strict=True)
                )
                factors = torch.zeros(len(task.terms), device=world.device)
                factors[0] = 1 / max(tokens, 1)
                backend.differentiate(batches, task.loss_sums, factors)
                task.finish_step(ran=True)
                world.tick()
                yield examples

    consolidation.estimate(batch_sizes())
    if not all(world.gather(all(bool(shard.tensor.isfinite().all()) for shard in consolidation.shards()))):
        raise RunFailed(
            "The gradients on loss.ewc_data are not finite. If the run is in fp16, try bf16 or fp32."
        )
