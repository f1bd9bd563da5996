"""Checking a run's later phases before its first step: their layouts, their data and their memory."""

import gc
import hashlib
import json
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch

from megalm.config import Config, Segment, in_phase
from megalm.corpora import DataPosition, WindowCorpora
from megalm.runtime.errors import UserError
from megalm.runtime.formatting import format_table
from megalm.runtime.memory import is_out_of_memory
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import World
from megalm.tasks import make_task
from megalm.training import Loop
from megalm.training.run.build import build_backend, build_model
from megalm.training.run.changes import known_by_content
from megalm.training.run.fast_path import choose_fast_paths, gpu_settings
from megalm.training.run.phases import describe_segment, set_up_ahead
from megalm.training.run.process import process_groups
from megalm.training.run.setup import Setup
from megalm.training.run.state import load_state
from megalm.training.step import launch_step

_log = logging.getLogger(__name__)


def later_setups(segments: Sequence[Segment], setup: Setup, *, progress: bool = False) -> Iterator[Setup]:
    """Resolve each segment after that of `setup`, and open its data."""
    assert setup.segment is not None
    for segment in [later for later in segments if later.start >= setup.segment.stop]:
        yield (setup := set_up_ahead(segment, setup, progress=progress))


def check_splits(setups: Sequence[Setup]) -> None:
    """Refuse a phase in which `data.split` cuts the text that it shares with an earlier one differently."""
    for earlier, later in combinations([own for own in setups if own.segment and own.segment.ends_phase], 2):
        assert earlier.segment is not None and later.segment is not None
        data = known_by_content(earlier.corpora.identity(), earlier.config, later.config)
        if "data.split" not in later.config.run.allow_changes and (
            conflict := later.corpora.split_conflict(data)
        ):
            with in_phase(later.segment.phase):
                raise UserError(
                    f"It shares text with the phase {earlier.segment.phase}, but {conflict}. So text would cross "
                    "between training and validation. List the shared files as a source of their own in both phases, "
                    "or accept that with 'run.allow_changes=[data.split]'."
                )


def describe_plan(
    setups: Sequence[Setup], step: int, position: dict[str, Any] | None
) -> list[dict[str, Any]]:
    """Each segment, with how often its sources will have been read. `position` is the task's state after `step`."""
    plan = []
    for setup in setups:
        assert setup.segment is not None
        with closing(make_task(setup.config, setup.corpora, torch.device("cpu"))) as task:
            if position is not None:
                _check_sources_go_on(setup, position)
                task.load_state_dict(position)
            step = max(step, setup.segment.stop)
            epochs = {name: round(count, 3) for name, count in task.epochs(step).items()}
            position = json.loads(json.dumps(task.state_dict(step)))
        plan.append(describe_segment(setup.segment) | {"epochs": epochs})
    return plan


def _check_sources_go_on(setup: Setup, position: dict[str, Any]) -> None:
    assert setup.segment is not None
    if not isinstance(setup.corpora, WindowCorpora) or "data.seq_len" in setup.config.run.allow_changes:
        return
    own = DataPosition(setup.config, setup.corpora)
    if names := own.reordered_sources(position):
        block = setup.config.data.shuffle_block
        lengths = f"lengths that divide data.shuffle_block ({block:,})" if block else "another length"
        with in_phase(setup.segment.phase):
            raise UserError(
                f"{names[0]} has been read with another data.seq_len or data.samples, so some of it would be repeated "
                f"and some skipped. Only packed text can go on exactly, at {lengths}. Keep the earlier values, or "
                "accept that with 'run.allow_changes=[data.seq_len]'."
            )
    if names := own.interrupted_sources(position):
        with in_phase(setup.segment.phase):
            raise UserError(
                f"{names[0]} was shuffled for a phase that now ends early, so at another data.seq_len some of it would "
                "be repeated and some skipped. Keep that phase's length or its data.seq_len, or accept that with "
                "'run.allow_changes=[data.seq_len]'."
            )


def format_plan(plan: Sequence[dict[str, Any]]) -> list[str]:
    rows = [["Phase", "Steps", "Batch", "Tokens", "Learning rate", "Epochs by its end"]]
    for own in plan:
        rates = dict.fromkeys(own[key] for key in ("first_lr", "peak_lr"))
        rows.append(
            [
                own["phase"],
                f"{own['first_step']:,} to {own['last_step']:,}",
                f"{own['batch']:,} x {own['seq_len']:,}",
                f"{own['tokens']:,}",
                " to ".join(
                    f"{rate:.3g}" for rate in [*rates, *[own["last_lr"]] * (own["last_lr"] != own["peak_lr"])]
                ),
                ", ".join(f"{name} {epochs:.3g}" for name, epochs in own["epochs"].items()),
            ]
        )
    return format_table(rows)


def _memory_digest(config: Config, ranks: int) -> str:
    """Equal for two configs whose steps take the same memory."""
    batch = config.micro_batch() or config.global_batch
    train = config.train.model_dump(include={"precision", "recompute", "recompute_layers", "ema_decay"})
    sections = config.model_dump(mode="json", include={"parallel", "fsdp", "deepspeed", "loss"})
    facts: list[Any] = [ranks, batch, config.data.seq_len, config.samples, config.data.reset_attention]
    facts += [config.model.train_only, train, sections]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def check_memory(setups: Sequence[Setup], world: World, passed: Collection[str]) -> list[str]:
    """Run a trial step of each later phase that needs other memory than the first of `setups`.

    `passed` are the digests of earlier trials. Returns them, with those of these.
    """
    tried = {*passed, _memory_digest(setups[0].config, world.size)}
    for setup in setups[1:]:
        assert setup.segment is not None
        if not setup.segment.ends_phase or (digest := _memory_digest(setup.config, world.size)) in tried:
            continue  # The last stage of a ramp has its largest batch.
        _log.info("Trying a step of the phase %s, to see that it fits in memory.", setup.segment.phase)
        with in_phase(setup.segment.phase), world.taking_its_time():
            try:
                _trial_step(setup, world)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                raise UserError(
                    f"Rank {world.rank} ran out of memory in a trial step. Give the phase a smaller train.micro_batch, "
                    "train.recompute, or more parallel.context or parallel.tensor ranks."
                ) from None
        tried.add(digest)
        gc.collect()
        torch.cuda.empty_cache()
    return sorted(tried)


def _trial_step(setup: Setup, world: World) -> None:
    config, device, timers = setup.config, world.device, PhaseTimers(world.device)
    with ExitStack() as stack:
        stack.enter_context(process_groups(config, world))
        world.each(lambda: stack.enter_context(gpu_settings(config, device)))
        task = stack.enter_context(closing(make_task(config, setup.corpora, device, timers)))
        model = build_model(config, device, task.objective.losses)
        fast = choose_fast_paths(config, model, setup.steps, world, None)
        backend = stack.enter_context(
            closing(build_backend(config, model, setup.steps, device, timers, fast))
        )
        loop = Loop(task, backend, world, timers, setup.steps)
        load_state(loop, model, task.objective.losses, replace(setup, transplant=None), None)
        batches = task.micro_batches(1)
        # A pipeline has the activations of several micro-batches at once. DeepSpeed counts a step's micro-batches.
        count = len(batches) if config.parallel.backend == "deepspeed" else 2 * config.parallel.stage_count
        launch_step(task, backend, batches[:count])
