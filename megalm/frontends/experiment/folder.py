"""An experiment's folder: its checkpoints, its results, and the marks of finished work."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megalm.checkpoint import EXPERIMENT_NAMES, CheckpointFolder, Lock
from megalm.runtime.errors import UserError
from megalm.runtime.files import disk_errors, read_json, write_json, write_text

_log = logging.getLogger(__name__)

_TURN_SECONDS = 600
_MEND = "Restore it, or remove it and run train again."
# All that the verbs write into an experiment's folder, as glob patterns.
_WRITTEN = (
    *("config.json", "metadata.json", "dotenv.txt", "tokenizer.json", "metrics.jsonl", "wandb.json"),
    *("checkpoints/*", "hp_search/*", "analysis/*__*", "eval_on_*_predictions/*"),
    *("pred_out_*.jsonl", "pred_combined_*.jsonl", "report_*.html"),
)


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    # Some readers end a line at these too.
    breaks = {ord(mark): ascii(mark)[1:-1].replace("\\x", "\\u00") for mark in "\x85\u2028\u2029"}
    write_text(path, "".join(json.dumps(row, ensure_ascii=False).translate(breaks) + "\n" for row in rows))


class Folder:
    """Only rank 0 may call its methods."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = CheckpointFolder.of_run(path, EXPERIMENT_NAMES)
        self.state_file = self.checkpoints.path / "trainer_state.json"

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For a short change to what several processes may share."""
        lock = Lock(self.path / ".turn", str(self.path))
        with disk_errors(UserError, f"{self.path} cannot be written", "Fix that, or change directory."):
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(_TURN_SECONDS)
        try:
            yield
        finally:
            lock.release()

    def check_is_own(self) -> None:
        """Refuse a folder that megalm did not start, if it has anything at a path that the verbs write."""
        taken = [path for pattern in _WRITTEN for path in self.path.glob(pattern)]
        if taken and not self._is_own():
            raise UserError(
                f"{taken[0]} was not written by a megalm experiment, which needs that path. Move it, or name another "
                "folder by APP_EXPERIMENT_NAME or directory."
            )

    def _is_own(self) -> bool:
        with suppress(UserError):
            if {"exp_name", "ranks", "versions"} <= read_json(self.path / "metadata.json").keys():
                return True
        return any((self.checkpoints.path / name / "manifest.json").exists() for name in self.names())

    def names(self) -> list[str]:
        return [self.checkpoints.of_step(step).name for step in self.checkpoints.steps()]

    def best(self) -> str | None:
        """By its name alone, so that the folder may move."""
        stated = read_json(self.state_file, _MEND).get("best_model_checkpoint")
        return Path(stated).name if stated else None

    def choose(self, load_best: bool, name: str | None = None) -> str:
        """The path of the checkpoint that is asked for."""
        names = self.names()
        if not names:
            raise UserError(f"{self.checkpoints.path} holds no checkpoint. Run train first.")
        if name == "final":
            name = (self.checkpoints.path / name).resolve().name
        if name is None and load_best and (name := self.best()) is None:
            _log.info("There is no best checkpoint, so the newest is used: %s.", names[-1])
        name = f"checkpoint-{name}" if re.fullmatch(r"\d+", str(name)) else name or names[-1]
        if name not in names:
            raise UserError(f"{self.checkpoints.path} has no {name}. It has {', '.join(names)}.")
        return str(self.checkpoints.path / name)

    def link_final(self, name: str) -> None:
        link, new = self.checkpoints.path / "final", self.checkpoints.path / f".deleting-{os.getpid()}"
        if link.exists() and not link.is_symlink():
            _log.warning("%s is no link, so it is left as it is. The final model is %s.", link, name)
            return
        with suppress(OSError):  # Not every file system has links.
            new.symlink_to(name)
            new.replace(link)

    def add_results(self, prefix: str, results: Mapping[str, Any]) -> None:
        with self.turn():
            write_json(self.checkpoints.path / f"{prefix}_results.json", results)
            whole = self.checkpoints.path / "all_results.json"
            others = {
                key: value
                for key, value in read_json(whole, _MEND).items()
                if not key.startswith(f"{prefix}_")
            }
            write_json(whole, others | dict(results))

    def finished(self, work: str, key: str, output: Path) -> Any:
        """What `finish` noted, if that was for the same `key` and `output` is as it was left."""
        with suppress(OSError, UserError):
            mark = read_json(self._mark(work))
            if (mark.get("key"), mark.get("output")) == (key, _hash(output)):
                return mark["result"]
        return None

    def finish(self, work: str, key: str, output: Path, result: Any) -> None:
        write_json(self._mark(work), {"key": key, "output": _hash(output), "result": result})

    def finished_for(self, work: str) -> str:
        """The key that `finish` was given, or an empty one."""
        return str(read_json(self._mark(work), "Remove it.").get("key", ""))

    @contextmanager
    def rewriting(self, work: str, root: Path) -> Iterator[None]:
        """Remove the files that `work` wrote under `root` last time, and record those that it writes now."""
        record = self._mark(f"{work}.files")
        present = _modification_times(root)
        for name in present.keys() & read_json(record, "Remove it.").get("files", ()):
            (root / name).unlink()
        for folder in sorted(root.rglob("*/"), reverse=True):
            with suppress(OSError):  # Only empty folders go.
                folder.rmdir()
        root.mkdir(parents=True, exist_ok=True)
        before = _modification_times(root)
        try:
            yield
        finally:
            written = [name for name, time in _modification_times(root).items() if before.get(name) != time]
            write_json(record, {"files": written})

    def _mark(self, work: str) -> Path:
        return self.path / ".finished" / f"{work}.json"


def _modification_times(root: Path) -> dict[str, int]:
    return {
        str(path.relative_to(root)): path.stat().st_mtime_ns for path in root.rglob("*") if path.is_file()
    }


def _hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
