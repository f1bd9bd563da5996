"""Where metrics are kept. On a resume each drops the steps after the checkpoint, so that a step stands once."""

import json
import math
import os
import struct
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megalm.engine._loop import Callback, Histogram, Loop


def _parse_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a metrics.jsonl, without any that a kill cut short."""
    with path.open("rb") as file:
        yield from (row for line in file if (row := _parse_row(line)) is not None)


class MetricsFile(Callback):
    """One JSON object a line. A number that is not finite is written as null."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def start(self, loop: Loop) -> None:
        if self._path.exists() and self._path.stat().st_size:
            self._rewind(loop.progress.step)
        self._file = self._path.open("ab", buffering=0)

    def _rewind(self, step: int) -> None:
        if step == 0:  # With no checkpoint to say so, these rows may be of quite another run.
            self._path.replace(self._path.with_suffix(".previous.jsonl"))
            return
        with self._path.open("r+b") as file:
            kept = 0
            while line := file.readline():
                if (row := _parse_row(line)) is not None:
                    if row["step"] > step:
                        break
                    kept = file.tell()
            file.truncate(kept)
            file.seek(max(0, kept - 1))
            if kept and file.read(1) != b"\n":
                file.write(b"\n")

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        plain = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
        self._file.write(json.dumps(plain).encode() + b"\n")

    def before_save(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class TensorBoard(Callback):
    """Every finite number of a row, under its key.

    In a folder that other runs may share, give the step that this job goes on `after`: no file is then cut.
    """

    def __init__(self, folder: Path, after: int | None = None) -> None:
        self._folder, self._after = folder, after

    def start(self, loop: Loop) -> None:
        # Its lowest writer: the higher ones queue events in a thread, where a save cannot flush them.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto import event_pb2

        self._event = event_pb2.Event
        self._folder.mkdir(parents=True, exist_ok=True)
        if self._after is None:
            for path in self._folder.glob("events.out.tfevents.*"):
                self._rewind(path, loop.progress.step)
        self._writer = EventsWriter(str(self._folder.absolute() / "events"), f".{uuid.uuid4().hex[:8]}")
        # For a TensorBoard that is open, and has read the dropped steps already.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._write(self._event(step=(self._after or loop.progress.step) + 1, session_log=restart))

    def _rewind(self, path: Path, step: int) -> None:
        from google.protobuf.message import DecodeError

        with path.open("r+b") as file:
            kept, size = 0, path.stat().st_size
            while len(header := file.read(12)) == 12:  # A record: length, checksum, event, checksum.
                (length,) = struct.unpack("<Q", header[:8])
                try:
                    if kept + length + 16 > size or self._event.FromString(file.read(length)).step > step:
                        break
                except DecodeError:
                    break
                kept = file.seek(4, os.SEEK_CUR)
            file.truncate(kept)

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
        event.wall_time = time.time()
        self._writer.write_event(event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
