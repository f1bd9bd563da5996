"""`verify` on a tiny model, for each kind of parallelism that the job's ranks allow."""

from dataclasses import asdict
from typing import Any

from megalm.config import Config
from megalm.runtime.world import World
from megalm.tools.doctor.workspace import Workspace
from megalm.tools.verify import verify_configs

_STEPS = 2  # The second step's loss shows the first update, and the resumes start between the two.
_HEAD_SIZE = 16


def layout_configs(ranks: int, workspace: Workspace) -> dict[str, Config]:
    """Return a tiny config for each kind of parallelism. Its degree is the smallest factor of `ranks` above 1."""
    degree = next((factor for factor in range(2, ranks + 1) if ranks % factor == 0), 1)
    heads = 2 * degree
    shape = {"layers": max(2, degree), "hidden": heads * _HEAD_SIZE, "heads": heads, "dropout": 0.1}
    dense = {**shape, "arch": "llama", "kv_heads": degree, "ffn_hidden": 2 * heads * _HEAD_SIZE}
    moe = {**shape, "arch": "gpt2", "experts": 2 * degree, "expert_hidden": heads * _HEAD_SIZE}
    layouts: dict[str, dict[str, Any]] = {"data": {}}
    if ranks > 1:
        layouts |= {
            "tensor with sequence": {"tensor": degree, "sequence": True},
            "overlapped collectives": {"tensor": degree, "sequence": True, "overlap": True},
            "pipeline": {"pipeline": degree},
            "zero-bubble pipeline": {"pipeline": degree, "schedule": "zero_bubble"},
            "context": {"context": degree},
            "context by all-gather": {"context": degree, "context_all_gather": degree},
            "expert": {"expert": degree},
            "FSDP": {"backend": "fsdp"},
        }
    # All layouts use the same micro-batch size, so that they can share one single-process reference run.
    train = {"steps": _STEPS + 1, "global_batch": 4 * ranks, "micro_batch": max(2, ranks // 4)}
    return {
        name: workspace.config(
            "verify",
            16 * degree,
            model=moe if "expert" in parallel else dense,
            train=train,
            optim={"lr": 1e-3, "warmup_steps": 0},
            parallel=parallel,
        )
        for name, parallel in layouts.items()
    }


def verify_layouts(world: World, workspace: Workspace) -> tuple[list[dict[str, Any]], list[str]]:
    configs = layout_configs(world.size, workspace)
    verdicts = verify_configs(list(configs.values()), world, steps=_STEPS)
    entries, problems = [], []
    for (name, config), verdict in zip(configs.items(), verdicts, strict=True):
        layout, backend = config.parallel.describe(world.size), config.parallel.backend
        entry = {"name": name, "layout": layout, "backend": backend, "same": bool(verdict)}
        error = float(f"{max(verdict.agreed.values()):.2g}") if verdict else None
        difference = asdict(verdict.difference) if verdict.difference else None
        entries.append({**entry, "error": error, "difference": difference})
        if not verdict:
            problems.append(f"The layout {layout}, {backend} does not match a single-process run. {verdict}")
    return entries, problems
