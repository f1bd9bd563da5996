"""torchtitan's Llama 3 as a contestant, put together from its own parts in the order of its trainer.

On one device its trainer keeps fp32 weights under autocast, and compiles each block and the loss. Activation
checkpointing is off here, and its float8 converter has one dynamic scale a tensor, which is its fastest recipe.
"""

import importlib.metadata
import sys
from unittest import mock

import torch
from loops import ready_steps
from racing import Stepped, device

from megalm.config import Config

# Later releases have no plain causal attention for Llama 3, and from 0.4 on they need a nightly build of torch.
VERSION = "0.2.2"
_OTHER_PACKAGES = ("torchao==0.17.0", "torchdata", "tyro", "docstring_parser", "typeguard")
INSTALL = f"pip install --no-deps torchtitan=={VERSION} {' '.join(_OTHER_PACKAGES)}"
# It imports these for its data loader and its logs, which take no part here.
_UNUSED_MODULES = ("datasets", "datasets.distributed", "torch.utils.tensorboard")


def is_installed() -> bool:
    try:
        for package in _OTHER_PACKAGES:
            importlib.metadata.version(package.partition("==")[0])
        return importlib.metadata.version("torchtitan") == VERSION
    except importlib.metadata.PackageNotFoundError:
        return False


def torchtitan(stepped: Stepped, config: Config) -> None:
    for name in _UNUSED_MODULES:
        sys.modules.setdefault(name, mock.Mock())
    from torchtitan.config import JobConfig
    from torchtitan.distributed import ParallelDims
    from torchtitan.distributed.utils import clip_grad_norm_, maybe_enable_amp
    from torchtitan.models.llama3 import TransformerModelArgs, get_train_spec
    from torchtitan.protocols.model_converter import build_model_converters

    shape, job, spec = config.model, JobConfig(), get_train_spec()
    job.training.seq_len, job.optimizer.lr = config.data.seq_len, config.optim.lr
    job.compile.enable, job.activation_checkpoint.mode = config.train.compile is True, "none"
    if config.train.precision == "fp8":
        job.model.converters = ["quantize.linear.float8"]
        job.quantize.linear.float8.filter_fqns = ["output"]  # megalm's head stays in bf16 too.
        if device().type == "cpu":  # There it can only emulate float8, and only in eager mode.
            job.quantize.linear.float8.emulate, job.compile.components = True, ["loss"]
    torch._dynamo.config.automatic_dynamic_shapes = False  # An earlier model here had another vocabulary.

    arguments = TransformerModelArgs(
        dim=shape.hidden,
        n_layers=shape.layers,
        n_heads=shape.heads,
        n_kv_heads=shape.kv_heads,
        vocab_size=shape.vocab_size,
        multiple_of=shape.ffn_size,  # It rounds 8/3 of the width up to this, which gives the same size.
    )
    arguments.update_from_config(job)
    layout = ParallelDims(dp_replicate=1, dp_shard=1, cp=1, tp=1, pp=1, ep=1, etp=1, world_size=1)
    with torch.device("meta"):
        model = spec.model_cls(arguments)
    assert model.layers["0"].feed_forward.w1.out_features == shape.ffn_size
    converters = build_model_converters(job, layout)
    converters.convert(model)
    model = spec.parallelize_fn(model, layout, job)
    model.to_empty(device=device())
    with torch.no_grad():
        model.init_weights()
    loss_sum = spec.build_loss_fn(job)
    optimizers = spec.build_optimizers_fn([model], job.optimizer, layout)
    autocast = maybe_enable_amp(layout, job.training.mixed_precision_param, device().type)

    for batches, targets in ready_steps(config):
        optimizers.zero_grad()
        for batch in batches:
            with autocast:
                loss = loss_sum(model(batch["tokens"]), batch["labels"]) / targets
            loss.backward()
        clip_grad_norm_(list(model.parameters()), job.training.max_norm, foreach=True)
        optimizers.step()
        converters.post_optimizer_hook([model])
        stepped(targets)
