"""Logging to metrics.jsonl and TensorBoard. A resume drops the steps after its checkpoint, so none repeats."""

import itertools
import json
import logging
import math
import os
import re
import struct
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from megalm.training.loop import Callback, Histogram, Loop

_log = logging.getLogger(__name__)


def parse_row(line: bytes) -> dict[str, Any] | None:
    """Parse a line of metrics.jsonl. A damaged line gives None."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of a metrics.jsonl, skipping any that were cut short when a job was killed."""
    with path.open("rb") as file:
        yield from (row for line in file if (row := parse_row(line)) is not None)


def as_plain_json(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row with None for each number that is not finite, which JSON cannot express."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}


class MetricsFile(Callback):
    """Writes each row of metrics as a line of JSON. A number that is not finite is written as null.

    Unless the job has `resumed` from a checkpoint in this folder, an existing file may belong to another run, so it
    is renamed.
    """

    def __init__(self, path: Path, *, resumed: bool = True) -> None:
        self._path, self._resumed = path, resumed

    def start(self, loop: Loop) -> None:
        if self._path.exists() and self._path.stat().st_size:
            if self._resumed and loop.progress.step > 0:
                self._rewind(loop.progress.step)
            else:
                self._path.rename(_unused_path(self._path.with_suffix(".previous.jsonl")))
        self._file = self._path.open("ab", buffering=0)

    def _rewind(self, step: int) -> None:
        with self._path.open("r+b") as file:
            kept = 0
            while line := file.readline():
                if (row := parse_row(line)) is not None:
                    if row["step"] > step:
                        break
                    kept = file.tell()
            file.truncate(kept)
            file.seek(max(0, kept - 1))
            if kept and file.read(1) != b"\n":
                file.write(b"\n")

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(as_plain_json(row)).encode() + b"\n")

    def before_save(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class TensorBoard(Callback):
    """Logs each finite number of a row under its key. A failure to write gives a warning, and the run continues.

    If the job has `resumed`, megalm's own event files are truncated to the checkpoint's step. Otherwise they are moved
    to a subfolder. Other programs' files are never touched. For a folder that other runs may share, give the step
    `after` which this job continues. Then no existing file is touched.
    """

    def __init__(self, folder: Path, after: int | None = None, *, resumed: bool = True) -> None:
        self._folder, self._after, self._resumed = folder, after, resumed
        self._writer: Any = None

    def start(self, loop: Loop) -> None:
        # tensorboardX's higher-level writers queue events in a thread, where a save cannot flush them.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto import event_pb2

        self._event = event_pb2.Event
        step = loop.progress.step if self._after is None else self._after
        with self._giving_up_on_errors():
            self._folder.mkdir(parents=True, exist_ok=True)
            if self._after is None:
                self._drop_later_steps(step)
            self._writer = EventsWriter(str(self._folder.absolute() / "events"), f".{uuid.uuid4().hex[:8]}")
        # This tells a running TensorBoard to forget the dropped steps that it has read already.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._write(self._event(step=step + 1, session_log=restart))

    @contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _log.warning(
                "TensorBoard's files in %s cannot be written (%s). The run goes on.", self._folder, error
            )
            self._writer = None

    def _drop_later_steps(self, step: int) -> None:
        own = [path for path in self._folder.glob("events.out.tfevents.*") if self._is_megalms(path)]
        if self._resumed and step > 0:
            for path in own:
                self._rewind(path, step)
        elif own:
            previous = _unused_path(self._folder / "previous")
            previous.mkdir()
            for path in own:
                path.rename(previous / path.name)

    def _is_megalms(self, path: Path) -> bool:
        """megalm ends the name in eight hex digits, and writes a restart mark as the second event."""
        if not re.search(r"\.[0-9a-f]{8}$", path.name):
            return False
        with path.open("rb") as file:
            first_two = [event for event, _ in itertools.islice(self._records(file), 2)]
        return len(first_two) == 2 and first_two[1].HasField("session_log")

    def _records(self, file: BinaryIO) -> Iterator[tuple[Any, int]]:
        """Yield each intact event, and the offset at which its record ends."""
        from google.protobuf.message import DecodeError

        size = os.fstat(file.fileno()).st_size
        while len(header := file.read(12)) == 12:  # A record: length, checksum, event, checksum.
            (length,) = struct.unpack("<Q", header[:8])
            if file.tell() + length + 4 > size:
                return
            try:
                event = self._event.FromString(file.read(length))
            except DecodeError:
                return
            yield event, file.seek(4, os.SEEK_CUR)

    def _rewind(self, path: Path, step: int) -> None:
        with path.open("r+b") as file:
            earlier = itertools.takewhile(lambda record: record[0].step <= step, self._records(file))
            file.truncate(max((end for _, end in earlier), default=0))

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        event = self._event(step=row["step"])
        for key, value in row.items():
            if key != "step" and isinstance(value, int | float) and math.isfinite(value):
                event.summary.value.add(tag=key, simple_value=value)
        self._write(event)

    def on_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        event = self._event(step=step)
        for name, (limits, counts, total, squares) in histograms.items():
            facts = {
                "min": limits[0],
                "max": limits[-1],
                "num": sum(counts),
                "sum": total,
                "sum_squares": squares,
            }
            event.summary.value.add(tag=name, histo={**facts, "bucket_limit": limits, "bucket": counts})
        self._write(event)

    def _write(self, event: Any) -> None:
        if self._writer is None:
            return
        event.wall_time = time.time()
        with self._giving_up_on_errors():
            self._writer.write_event(event)
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            with self._giving_up_on_errors():
                self._writer.close()


def _unused_path(path: Path) -> Path:
    """Return `path` or, if that exists, the first free path with -2, -3 and so on after its stem."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered) if not candidate.exists())
