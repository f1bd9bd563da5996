"""A short real training run on all ranks, for its speed and the fast paths that it keeps."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from megalm.config import Config
from megalm.runtime.world import World
from megalm.tools.doctor.kernels import has_bf16, why_not_compiled
from megalm.tools.doctor.workspace import Workspace
from megalm.tools.verify import only_errors_from
from megalm.training import Callback, Loop
from megalm.training.run import train

_log = logging.getLogger(__name__)

_GPT2_124M = {"layers": 12, "hidden": 768, "heads": 12, "vocab_size": 50257}
_TINY = {"layers": 2, "hidden": 64, "heads": 4}
_BYTES_PER_SAMPLE = 2**31  # GPT-2 124M needs less than half of this for each sample of a micro-batch.


def time_short_run(world: World, workspace: Workspace) -> tuple[dict[str, Any], list[str]]:
    """Train briefly, and report the speed of the run's second half, which excludes compiling and graph capture."""
    config, recorder = _config(world, workspace), _Recorder()
    _log.info("Timing a run of %d steps.", config.train.steps)
    with only_errors_from("megalm.training.run"):  # Its messages are about a temporary folder.
        result = train(config, world, callbacks=[recorder], console=False)
    row = world.first(lambda: recorder.last)
    paths = recorder.fast_paths
    dropped = world.first(lambda: [f"{path.name}: {path.error}" for path in paths if not path.enabled])
    findings = {
        "model": {key: getattr(config.model, key) for key in ("arch", "layers", "hidden", "heads")},
        "precision": config.train.precision,
        "tokens_per_step": config.global_batch * config.data.seq_len,
        "steps": result.step,
        "tokens_per_s": round(row["tokens_per_s"]) if row else None,
        "mfu": row.get("mfu"),
        "peak_memory_mib": row.get("peak_memory_mib"),
        "fast_paths": [path.name for path in paths if path.enabled],
    }
    return findings, [f"The short run went on without {notice}" for notice in dropped]


def _config(world: World, workspace: Workspace) -> Config:
    device, on_gpu = world.device, world.device.type == "cuda"
    shape, length, steps = (_GPT2_124M, 1024, 30) if on_gpu else (_TINY, 64, 6)
    fitting = torch.cuda.get_device_properties(device).total_memory // _BYTES_PER_SAMPLE if on_gpu else 2
    micro_batch = max(1, min(16, *world.gather(fitting)))
    half = "bf16" if all(world.gather(has_bf16(device))) else "fp16"
    return workspace.config(
        "short_run",
        length,
        model={"arch": "gpt2", **shape, "dropout": 0},
        train={
            "steps": steps,
            "global_batch": 4 * micro_batch * world.size,
            "micro_batch": micro_batch,
            "precision": half if on_gpu else "fp32",
            # `auto` would choose these for a long run, and neither for a run as short as this.
            "compile": not any(world.gather(why_not_compiled(device))) and on_gpu,
            "cuda_graphs": world.size == 1,
            "log_every": steps // 2,
            "eval_every": 0,
            "save_every": 0,
        },
        optim={"lr": 1e-4, "warmup_steps": steps // 2},
    )


class _Recorder(Callback):
    """Keeps the last row of metrics that has a speed, and the job's fast paths."""

    def __init__(self) -> None:
        self.last: dict[str, Any] = {}

    def start(self, loop: Loop) -> None:
        self.fast_paths = loop.fast_paths

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        if "tokens_per_s" in row:
            self.last = dict(row)
