"""One rank of GPT-3's 175 billion parameters on 1,024: it builds and steps on the meta device, among fake peers.

Run it under `time`.
"""

import argparse
import json
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import mpu
from megalm.config import config_from_dict
from megalm.runtime.hardware import peak_memory
from megalm.runtime.timers import PhaseTimers
from megalm.tasks import TokenTask
from megalm.training import launch_step
from megalm.training.run import build_backend, build_model
from megalm.training.run.planner import Job

RANKS, TENSOR, PIPELINE, LENGTH = 1024, 8, 8, 2048


class Tokens(TokenTask):
    def _run(self, model, batch, **options):
        return model(batch["tokens"], labels=batch["labels"], keys=batch["keys"], **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--micro-batches", type=int, default=16, help="of one sequence each")
    options, meta = parser.parse_args(), torch.device("meta")
    config = config_from_dict(
        {
            "run": {"dir": "unused"},
            "model": {
                "layers": 96,
                "hidden": 12288,
                "heads": 96,
                "vocab_size": 50257,
                "max_positions": LENGTH,
            },
            "data": {"train": "unused", "seq_len": LENGTH},
            "train": {"steps": 1},
            "parallel": {"tensor": TENSOR, "sequence": True, "pipeline": PIPELINE, "interleave": 2},
        }
    )
    job = Job(config)
    planned = job.ranks(TENSOR, 1, PIPELINE, job.stages(config.parallel))
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=options.rank, world_size=RANKS)
    mpu.initialize_model_parallel(TENSOR, pipeline_size=PIPELINE)
    mpu.model_parallel_seed(0)
    model = build_model(config, meta)
    # torch has a meta kernel for fused AdamW, and leaves the device off its list.
    with mock.patch("torch.optim.adam._device_dtype_check_for_fused"):
        backend = build_backend(config, model, 1, meta, PhaseTimers(meta))
        reached = set()  # By the backward pass.
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(reached.add)
        tokens = torch.zeros(1, LENGTH, dtype=torch.int64, device=meta)
        batches = [{"tokens": tokens, "labels": tokens, "keys": tokens[:, 0]}] * options.micro_batches
        launch_step(Tokens(config, meta), backend, batches)
    like_this = [rank for rank in planned if rank.number <= mpu.get_pipeline_parallel_rank()][-1]
    facts = {
        "parameters": model.parameter_count,
        "own_parameters": sum(p.numel() for p in model.parameters()),
        "with_gradients": sum(p.numel() for p in reached),
        "planned_parameters": like_this.count(),
        "peak_mib": peak_memory(torch.device("cpu")) // 2**20,
    }
    print(json.dumps(facts))


if __name__ == "__main__":
    main()
