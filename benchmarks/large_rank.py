"""One rank of a very large job builds its model and steps on the meta device, among fake peers.

It prints the peak bytes of the rank's tensors beside the planner's figure for a GPU, and the largest tensor that the
passes made. `peak_mib` is what this process needed. The backend is ddp, since FSDP cannot run on the meta device.
"""

import argparse
import json
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

import mpu
from megalm.config import Config, load_config
from megalm.nn.masks import Documents
from megalm.runtime.hardware import peak_memory
from megalm.runtime.memory import TensorMemory
from megalm.runtime.timers import PhaseTimers
from megalm.tasks import TokenTask
from megalm.training import launch_step
from megalm.training.run import build_backend, build_model, with_whole_shape
from megalm.training.run.auto_layout import describe_layout, with_layout
from megalm.training.run.planner import Hardware, Job, plan

META, GPU_MEMORY = torch.device("meta"), 80 * 10**9


class LargeJob(NamedTuple):
    """A shipped config with overrides. The planner chooses what they leave open of the layout."""

    ranks: int
    config: str
    overrides: list[str]


JOBS = {
    "gpt3_175b": LargeJob(
        1024,
        "gpt2_124m",
        [
            "model={layers: 96, hidden: 12288, heads: 96, vocab_size: 50257}",
            "parallel={tensor: 8, pipeline: 8, interleave: 2, context: 1, schedule: 1f1b}",
            *("data.seq_len=2048", "train.global_batch=256", "train.micro_batch=1"),
        ],
    ),
    "llama3_8b_1m": LargeJob(
        128,
        "llama3_8b",
        [
            *("model.vocab_size=128256", "data.seq_len=1048576", "data.reset_attention=true"),
            *("train.global_batch=1", "train.micro_batch=1", "train.recompute=selective"),
        ],
    ),
}


class Tokens(TokenTask):
    def _run(self, model: Any, batch: Any, **options: Any) -> Any:
        tokens = batch["tokens"]
        documents = Documents(batch["starts"], tokens.shape[1]) if self._config.data.reset_attention else None
        return model(tokens, None, documents, labels=batch["labels"], keys=batch["keys"], **options)


class Meter(TensorMemory):
    """It also notes the shape of the largest tensor that an operator returns."""

    largest = torch.Size()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(function, types, args, kwargs)
        shapes = [x.shape for x in tree_leaves(result) if type(x) is torch.Tensor]
        self.largest = max([self.largest, *shapes], key=torch.Size.numel)
        return result


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: None, dropout_p: float, **options: Any
) -> Tensor:
    """Replace `scaled_dot_product_attention`. On the meta device it saves the scores, and FlashAttention does not."""
    assert mask is None, "FlashAttention takes no dense mask."
    kernel = torch.ops.aten._scaled_dot_product_flash_attention
    return kernel(query, key, value, dropout_p, options["is_causal"], scale=options["scale"])[0]


def two_steps(config: Config, micro_batches: int) -> dict[str, Any]:
    """The first step, of one micro-batch, makes the optimizer's state."""
    model, reached = build_model(config, META), set()
    with (
        # torch has a meta kernel for fused AdamW, and leaves the device off its list.
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
        mock.patch("torch.nn.functional.scaled_dot_product_attention", flash_attention),
        Meter(on_meta=True) as meter,
    ):
        own_parameters = sum(p.numel() for p in model.parameters())
        backend = build_backend(config, model, 2, META, PhaseTimers(META))
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(reached.add)
        tokens = torch.zeros(config.micro_batch() or 1, config.data.seq_len, dtype=torch.int64, device=META)
        batch = {"tokens": tokens, "labels": tokens, "keys": tokens[:, 0], "starts": tokens[:, :512]}
        meter.largest = torch.Size()
        for count in (1, micro_batches):
            launch_step(Tokens(config, META), backend, [batch] * count)
    return {
        "parameters": model.parameter_count,
        "own_parameters": own_parameters,
        "with_gradients": sum(p.numel() for p in reached),
        "largest_tensor": meter.largest,
        "tensor_bytes": meter.peak,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=JOBS, default="gpt3_175b")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--micro-batches", type=int, help="by default those of the config's step")
    options = parser.parse_args()
    ranks, name, overrides = JOBS[options.job]
    config = with_whole_shape(
        load_config(name, ["parallel=auto", "parallel.backend=ddp", *overrides, *options.overrides])
    )
    job, hardware = Job(config), Hardware(gpu_memory=GPU_MEMORY)
    planned = plan(job, ranks, GPU_MEMORY, hardware, config.stated_layout_keys())[0]
    config, layout = with_layout(config, planned.layout.settings(config)), planned.layout

    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=options.rank, world_size=ranks)
    parallel = config.parallel
    mpu.initialize_model_parallel(
        parallel.tensor, pipeline_size=parallel.pipeline, context_size=parallel.context
    )
    mpu.model_parallel_seed(0)
    passes = -(-config.global_batch // (layout.replicas * layout.micro_batch))
    facts = two_steps(config, options.micro_batches or passes)
    stages = job.ranks(parallel.tensor, 1, parallel.pipeline, job.stages(parallel))
    # RMSNorm saves two fp32 tensors on the meta device, where a GPU's fused kernel saves its bf16 input.
    norms = (2 * config.model.layers + 1) * (
        config.model.norm == "rms" and config.train.recompute is not True
    )
    norm_inputs = (
        norms * layout.micro_batch * config.data.seq_len // parallel.sequence_shards * config.model.hidden
    )
    facts |= {
        "of_which_unfused_norms": norm_inputs * (2 * 4 - 2),
        "planned_bytes": round(sum(planned.memory)),
        "planned_parameters": next(
            own for own in stages if mpu.get_pipeline_parallel_rank() in own.numbers
        ).count(),
        "layout": describe_layout(config),
        "peak_mib": peak_memory(torch.device("cpu")) // 2**20,
    }
    print(json.dumps(facts))


if __name__ == "__main__":
    main()
