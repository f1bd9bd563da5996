"""Which weights model.train_only leaves as they are."""

import mpu
from megalm.config import ParallelConfig
from megalm.models import Decoder, Transformer, layers_by_parameter, pipeline_ranks, pipeline_stages
from megalm.runtime.errors import UserError


def frozen_names(model: Transformer) -> set[str]:
    """The checkpoint names of the tensors that are not trained. `model.train_only` may use transformers' names."""
    config = model.config
    placements, family = mpu.shard_map(model), config.family
    spellings = {
        box.name: f"{box.name} {family.place(box.name, config).name}"
        for at in (placements.values() if config.train_only else ())
        for box in at.boxes
    }
    for part in config.train_only:
        if not any(part in spelt for spelt in spellings.values()):
            raise UserError(f"model.train_only has {part!r}, which is in no tensor's name. Is its option on?")
    trained = {name for name, spelt in spellings.items() if any(part in spelt for part in config.train_only)}
    frozen = set(spellings) - trained if config.train_only else set()
    for name, placement in placements.items():
        if not model.get_parameter(name).requires_grad:  # Its module has frozen it.
            frozen.update(box.name for box in placement.boxes)
        if len({box.name in frozen for box in placement.boxes}) > 1:
            names = ", ".join(box.name for box in placement.boxes[:3])
            raise UserError(
                f"model.train_only takes only some of {names}, which are one parameter. Name all or none."
            )
    return frozen


def check_trained_stages(model: Decoder, parallel: ParallelConfig, seq_len: int) -> None:
    frozen, stages = frozen_names(model), pipeline_stages(model, parallel, seq_len)
    if parallel.pipeline == 1:
        return
    trained = [name for name, at in mpu.shard_map(model).items() if at.boxes[0].name not in frozen]
    users = layers_by_parameter(model)
    layers = {layer for name in trained for layer in users[name]}
    if len(pipeline_ranks(layers, stages, parallel.pipeline)) < parallel.pipeline:
        raise UserError(
            "model.train_only leaves some rank of the pipeline nothing to train. Use parallel.backend=fsdp instead."
        )


def freeze(model: Transformer) -> None:
    model.frozen = frozen_names(model)
    for name, placement in mpu.shard_map(model).items():
        model.get_parameter(name).requires_grad_(placement.boxes[0].name not in model.frozen)
