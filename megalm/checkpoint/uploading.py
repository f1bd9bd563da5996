"""Uploading a disk's checkpoints to object storage, in a thread that outlasts any outage."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from megalm.checkpoint.folder import CheckpointFolder
from megalm.checkpoint.manifest import MANIFEST, Checkpoint
from megalm.checkpoint.remote import RemoteCheckpoint, RemoteStore, TakenOver, remote_folder
from megalm.checkpoint.retention import SavedWith, permanent_steps
from megalm.config import CheckpointConfig

_log = logging.getLogger(__name__)

# These go along with each checkpoint, under "run/".
RUN_FILES = ("config.yaml", "metrics.jsonl", "rollbacks.jsonl", "job-history.jsonl")
_FILES_AT_ONCE = 8
_MOST_WAITING = 2  # Beside the checkpoints that are kept for ever. Each of them takes room on the disk.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 30.0
_WARN_EVERY_SECONDS = 300.0


@dataclass(eq=False)
class _Upload:
    """A checkpoint that waits for its upload. Until then, `protection` keeps it from being pruned."""

    checkpoint: Checkpoint
    is_permanent: bool
    protection: ExitStack = field(default_factory=ExitStack)
    has_sent_own_files: bool = False


def describe_failure(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


class Uploader:
    """One rank of each disk has one, and sends the files that lie on its disk.

    Only rank 0's has a `run_id`. It commits a checkpoint once the store has all of its files, so the uploaders need no
    collective. `taken_over` is set if another job has become the store's writer.
    """

    def __init__(
        self, store: RemoteStore, folder: CheckpointFolder, rules: CheckpointConfig, run_id: str | None
    ) -> None:
        self._store, self._folder, self._rules, self._run_id = store, folder, rules, run_id
        self.taken_over: TakenOver | None = None
        self._waiting: list[_Upload] = []  # The oldest first.
        self._current: _Upload | None = None
        self._changed = threading.Condition()
        self._closed = False
        self._last_progress, self._next_warning = time.monotonic(), 0.0
        self._thread = threading.Thread(target=self._work, name="upload", daemon=True)
        self._thread.start()

    def add(self, step: int) -> None:
        """Upload this committed checkpoint. If too many are waiting, older ones that would be pruned are skipped."""
        checkpoint = Checkpoint(self._folder.of_step(step))
        upload = _Upload(
            checkpoint, bool(permanent_steps({step: SavedWith.of(checkpoint.manifest)}, self._rules))
        )
        upload.protection.enter_context(self._folder.reading(checkpoint.path.name))
        with self._changed:
            self._waiting.append(upload)
            optional = [own for own in self._waiting if not own.is_permanent and own is not self._current]
            for passed in optional[:-_MOST_WAITING]:
                _log.warning(
                    "Step %d will not reach %s, since the uploads are behind.",
                    passed.checkpoint.step,
                    self._store.url,
                )
            self._release(optional[:-_MOST_WAITING])
            self._changed.notify_all()

    def _release(self, uploads: Iterable[_Upload]) -> None:
        for upload in uploads:
            if upload in self._waiting:
                self._waiting.remove(upload)
                upload.protection.close()

    def wait(self, patience: float, tick: Callable[[], None] = lambda: None) -> list[int]:
        """Wait until all is uploaded, or nothing has arrived for `patience` seconds. Returns the steps left."""
        self._last_progress = time.monotonic()
        with self._changed:
            while self._waiting and not self.taken_over and time.monotonic() - self._last_progress < patience:
                self._changed.wait(_FIRST_PAUSE_SECONDS)
                tick()
            return [upload.checkpoint.step for upload in self._waiting]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._release(list(self._waiting))
            self._changed.notify_all()

    def _work(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while self._await_work():
            try:
                made_progress = self._advance()
            except TakenOver as error:
                self.taken_over = error
                return
            except Exception as error:  # Each storage client has classes of its own.
                made_progress = False
                self._warn(error)
            if made_progress:
                pause, self._next_warning = _FIRST_PAUSE_SECONDS, 0.0
                continue
            with self._changed:
                self._current = None
                self._changed.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _await_work(self) -> bool:
        with self._changed:
            self._current = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting or self._closed)
            return not self._closed

    def _warn(self, error: Exception) -> None:
        if time.monotonic() >= self._next_warning and not self._closed:
            self._next_warning = time.monotonic() + _WARN_EVERY_SECONDS
            _log.warning(
                "Checkpoints cannot be uploaded to %s (%s). They stay on the disk, and megalm keeps trying.",
                self._store.url,
                describe_failure(error),
            )

    def _advance(self) -> bool:
        """Commit a checkpoint that has become whole, or else send the files of the next one."""
        for upload in list(self._waiting):
            with self._changed:
                if upload not in self._waiting:
                    continue
                self._current = upload
            if not upload.has_sent_own_files:
                self._send(upload.checkpoint)
                upload.has_sent_own_files = True
            if self._run_id is None or self._commit(upload.checkpoint, self._run_id):
                with self._changed:
                    # An earlier one that is not whole by now has been passed over by some other disk.
                    earlier = self._waiting[: self._waiting.index(upload)] if upload in self._waiting else []
                    self._release([upload, *(own for own in earlier if not own.is_permanent)])
                return True
        return False

    def _missing(self, checkpoint: Checkpoint) -> list[str]:
        there = self._store.sizes(remote_folder(checkpoint.path))
        return [name for name, file in checkpoint.manifest.files.items() if there.get(name) != file.bytes]

    def _send(self, checkpoint: Checkpoint) -> None:
        for part in filter(None, (checkpoint.frozen, checkpoint)):
            folder = remote_folder(part.path)

            def send(name: str, source: Path = part.path, folder: str = folder) -> None:
                if not self._closed:
                    self._store.upload(source / name, f"{folder}/{name}")
                    self._last_progress = time.monotonic()

            with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
                list(pool.map(send, [name for name in self._missing(part) if (part.path / name).exists()]))

    def _commit(self, checkpoint: Checkpoint, run_id: str) -> bool:
        parts = [part for part in (checkpoint.frozen, checkpoint) if part is not None]
        if self._closed or any(map(self._missing, parts)):
            return False
        folder, run = remote_folder(checkpoint.path), self._folder.path.parent
        for part in parts:
            self._store.upload(part.path / MANIFEST, f"{remote_folder(part.path)}/{MANIFEST}")
        for name in RUN_FILES:
            if (run / name).exists():
                self._store.write(f"{folder}/run/{name}", (run / name).read_bytes())
        frozen = remote_folder(parts[0].path) if checkpoint.frozen else None
        entry = RemoteCheckpoint(folder=folder, frozen=frozen, saved_with=SavedWith.of(checkpoint.manifest))
        self._store.add(run_id, checkpoint.step, entry, self._rules)
        self._last_progress = time.monotonic()
        _log.info("Uploaded step %d to %s.", checkpoint.step, self._store.url)
        try:
            self._store.delete_unlisted(before=min(own.checkpoint.step for own in list(self._waiting)))
        except Exception as error:  # Too many checkpoints are no reason to upload this one again.
            _log.warning(
                "Old checkpoints in %s could not be deleted (%s).", self._store.url, describe_failure(error)
            )
        return True
