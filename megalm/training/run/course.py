"""The whole course of a run: its one config, or the segments of its phases."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mpu
from megalm.config import Config, Segment, in_phase
from megalm.corpora import check_files
from megalm.runtime.errors import UserError
from megalm.runtime.world import World
from megalm.training.run.auto_layout import Settings, with_layout
from megalm.training.run.deploy import check_deploy
from megalm.training.run.hub import fetch_from_hub
from megalm.training.run.layout import fit_layout
from megalm.training.run.origin import Origin, open_origin
from megalm.training.run.phases import current_segment, segments_of
from megalm.training.run.preflight import check_memory, check_splits, describe_plan, format_plan, later_setups
from megalm.training.run.setup import Setup, resolve

_log = logging.getLogger(__name__)


def _check_quickly(config: Config, ranks: int, layout: Settings) -> Config:
    config = with_layout(config, layout)
    if config.train.micro_batch == "auto":
        config = config.replace("train", micro_batch=None)
    config = fit_layout(config, ranks)
    if config.run.resume_from and config.model.init_from:
        raise UserError("run.resume_from and model.init_from each give the weights. Set one of them to null.")
    check_deploy(config)
    return config


class Course:
    """Making one raises the errors that need no data. `config` is the run's, or that of its first segment.

    `layouts` are what `choose_layouts` gives for the config.
    """

    def __init__(self, config: Config, ranks: int, layouts: Sequence[Settings]) -> None:
        self.tried_memory: list[str] = []
        self._segments: list[Segment] = []
        self._halving: set[str | None] = {None} if config.train.micro_batch == "auto" else set()
        for segment, layout in zip(segments_of(config), layouts, strict=True) if config.phases else ():
            if segment.config.train.micro_batch == "auto":
                self._halving.add(segment.phase)
            with in_phase(segment.phase):
                self._segments.append(replace(segment, config=_check_quickly(segment.config, ranks, layout)))
        self.config = (
            self._segments[0].config if self._segments else _check_quickly(config, ranks, layouts[0])
        )
        if not self._segments:  # The files of a phase that is over may be gone.
            check_files(config.data, config.run.dir)

    @property
    def trains(self) -> bool:
        return self.config.data.trains

    def halves_micro_batch(self, segment: Segment | None) -> bool:
        """Whether the config says `train.micro_batch: auto`."""
        return (segment and segment.phase) in self._halving

    def _change(self, section: str, **keys: Any) -> None:
        self.config = self.config.replace(section, **keys)
        self._segments = [replace(own, config=own.config.replace(section, **keys)) for own in self._segments]

    def skip(self, steps: Sequence[int]) -> None:
        self._change("train", skip_steps=steps)

    def stop_skipping_state(self) -> None:
        """`checkpoint.skip_loading` is meant for the checkpoint from which the job started."""
        self._change("checkpoint", skip_loading=[])

    def segment_after(self, origin: Origin | None) -> Segment | None:
        return current_segment(self._segments, origin) if self._segments else None

    def next_segment(self, world: World) -> Segment | None:
        """The segment that follows the run's newest checkpoint. It is None in a run without phases."""
        if not self._segments:
            return None
        with open_origin(self.config, world, quick=True) as origin:
            return self.segment_after(origin)

    def look_ahead(self, world: World, *, progress: bool) -> tuple[list[Setup], list[dict[str, Any]]]:
        """Resolve all that is left of the run, and prepare its data. Returns each part, and the plan of any phases."""
        with open_origin(self.config, world, quick=True) as origin, world.taking_its_time():
            state = origin.checkpoint.manifest.state if origin and origin.checkpoint else {}
            self.tried_memory = state.get("phase", {}).get("tried_memory", [])
            if not self._segments:
                fetch_from_hub(self.config, origin, world)
                return [resolve(self.config, origin, progress=progress)], []
            first = current_segment(self._segments, origin)
            for segment in self._segments:
                if segment.stop >= first.stop:
                    with in_phase(segment.phase):
                        world.each(lambda own=segment.config: check_files(own.data, own.run.dir))  # type: ignore[misc]
                        fetch_from_hub(segment.config, origin, world)

            def set_up_all() -> list[Setup]:
                with in_phase(first.phase):
                    setup = resolve(
                        first.config, origin, progress=progress, device=world.device, segment=first
                    )
                return [setup, *later_setups(self._segments, setup, progress=progress)]

            with mpu.unsharded():  # Each phase makes its own process groups.
                setups = world.each(set_up_all)
                check_splits(setups)
                return setups, describe_plan(setups, origin.step if origin else 0, state.get("task"))

    def check_later_phases(self, world: World) -> None:
        """Before a job's first step, check the data and the memory of all phases that are still to come."""
        if not self._segments:
            return
        setups, plan = self.look_ahead(world, progress=world.rank == 0)
        for line in format_plan(plan):
            _log.info("%s", line)
        fixed = [setup for setup in setups[1:] if not self.halves_micro_batch(setup.segment)]
        self.tried_memory = check_memory([setups[0], *fixed], world, self.tried_memory)
