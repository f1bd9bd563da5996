"""Fetching files from the Hugging Face hub: all of one commit, with a timeout, and from the cache if need be."""

import logging
import math
import os
import re
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from data_utils.errors import DataError

_log = logging.getLogger(__name__)

_T = TypeVar("_T")

TIMEOUT_VARIABLE = "MEGALM_HUB_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 20.0
_WORD = r"\w[\w.-]*"
_NAME = re.compile(rf"[A-Za-z0-9][\w.-]*(/[\w.-]+)?(@{_WORD}(/{_WORD})*)?")


class HubError(DataError):
    """A download failed. The message is the end of a sentence, which the caller begins with what was requested."""

    def __init__(self, error: Exception) -> None:
        first_line = (str(error).strip() or type(error).__name__).splitlines()[0]
        cause = first_line.split(". ")[0].rstrip(".")
        if type(error).__name__ == "RevisionNotFoundError":
            cause = "the repository has no such revision"
        super().__init__(f"could not be fetched from the Hugging Face hub ({cause})")


@dataclass(frozen=True)
class Snapshot:
    """Some files of one commit of a repository."""

    repository: str
    commit: str
    files: list[str]

    def download(self) -> Path:
        """Download the files that are not cached yet, and return their local folder."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

        folder = _cache_of(self.repository) / "snapshots" / self.commit
        missing = [file for file in self.files if not (folder / file).is_file()]
        if missing:  # The client would retry for minutes on a host that cannot reach the hub.
            url = hf_hub_url(self.repository, self.files[0], revision=self.commit)
            _within_timeout(lambda seconds: get_hf_file_metadata(url, timeout=seconds))
        try:
            for file in missing:
                hf_hub_download(self.repository, file, revision=self.commit)
        # Besides its own errors, the client lets those of its HTTP library through.
        except Exception as error:
            raise HubError(error) from None
        return folder


_pinned: ContextVar[dict[str, Snapshot]] = ContextVar("pinned_snapshots")


@contextmanager
def pinned_snapshots() -> Iterator[dict[str, Snapshot]]:
    """Within this block `fetch` resolves each name once, and records the result in the dict that is yielded.

    Entries that the caller adds are used without asking the hub. Nested blocks share one dict.
    """
    snapshots = _pinned.get({})
    token = _pinned.set(snapshots)
    try:
        yield snapshots
    finally:
        _pinned.reset(token)


def snapshot_key(kind: str, name: str) -> str:
    """Return the key in `pinned_snapshots` for a name. `kind` is "model" or "tokenizer"."""
    return f"{kind} {name}"


def is_hub_name(name: str) -> bool:
    """Whether it has the form `repository` or `owner/repository`, with an optional `@revision`."""
    return bool(_NAME.fullmatch(name))


def split_revision(name: str) -> tuple[str, str]:
    """Split `repository@revision` into the repository and the branch, tag or commit."""
    repository, _, revision = name.partition("@")
    return repository, revision or "main"


def fetch(
    kind: str,
    name: str,
    choose_files: Callable[[Snapshot], list[str]],
    is_usable: Callable[[Path], bool],
    *,
    cached_if_it_has: str | None = None,
) -> Path:
    """Download the files that `choose_files` picks from a repository's listing, and return their folder.

    If the hub fails or hangs, a cached folder that `is_usable` is taken. Given the file `cached_if_it_has`, the
    hub is not even asked when such a folder has that file, or its commit is known to have none.
    """
    snapshots, key = _pinned.get({}), snapshot_key(kind, name)
    if key in snapshots:
        return snapshots[key].download()
    cached = cached_folder(name)
    if cached is not None and not is_usable(cached):
        cached = None
    if cached is None or not (cached_if_it_has and _has_or_lacks(cached, cached_if_it_has)):
        try:
            listing = _resolve(name)
            snapshot = Snapshot(listing.repository, listing.commit, choose_files(listing))
            folder = snapshot.download()
        except HubError as error:
            if cached is None:
                raise
            _log.warning("%s %s. Using the cached commit %s.", name, error, cached.name)
        else:
            with suppress(OSError):  # A shared cache may be read-only.
                _record_revision(name, snapshot.commit)
                if cached_if_it_has and cached_if_it_has not in listing.files:
                    marker = _absence_marker(folder, cached_if_it_has)
                    marker.parent.mkdir(parents=True, exist_ok=True)
                    marker.touch()
            snapshots[key] = snapshot
            return folder
    present = sorted(path.relative_to(cached).as_posix() for path in cached.rglob("*") if path.is_file())
    listing = Snapshot(split_revision(name)[0], cached.name, present)
    snapshots[key] = Snapshot(listing.repository, listing.commit, choose_files(listing))
    return cached


def cached_folder(name: str) -> Path | None:
    """Return the cache's folder for the commit that `name` last resolved to. It may lack some files."""
    repository, revision = split_revision(name)
    cache = _cache_of(repository)
    with suppress(OSError):  # A commit has no such file, and names its folder itself.
        revision = (cache / "refs" / revision).read_text().strip()
    folder = cache / "snapshots" / revision
    return folder if revision and os.path.isdir(folder) else None


def _has_or_lacks(folder: Path, file: str) -> bool:
    """Whether the cache holds the file, or has recorded that its commit has none."""
    return (folder / file).is_file() or _absence_marker(folder, file).is_file()


def _absence_marker(folder: Path, file: str) -> Path:
    return folder.parents[1] / ".no_exist" / folder.name / file


def _cache_of(repository: str) -> Path:
    """Return a repository's cache folder. See https://huggingface.co/docs/huggingface_hub/guides/manage-cache."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser() / "--".join(["models", *repository.split("/")])


def _record_revision(name: str, commit: str) -> None:
    """The client records a branch's commit only for downloads by branch, and ours are by commit."""
    repository, revision = split_revision(name)
    if revision == commit:
        return
    cache = _cache_of(repository)
    reference, partial = cache / "refs" / revision, cache / f".{uuid.uuid4().hex}.partial"
    reference.parent.mkdir(parents=True, exist_ok=True)
    partial.write_text(commit)
    partial.replace(reference)


def _resolve(name: str) -> Snapshot:
    """Ask the hub for the commit that `name` stands for, and for all its files."""
    from huggingface_hub import HfApi

    repository, revision = split_revision(name)
    info = _within_timeout(lambda seconds: HfApi().model_info(repository, revision=revision, timeout=seconds))
    if info.sha is None or not re.fullmatch("[0-9a-f]{40}", info.sha):
        raise HubError(ValueError("its answer names no commit"))
    return Snapshot(repository, info.sha, [sibling.rfilename for sibling in info.siblings or []])


def _within_timeout(request: Callable[[float], _T]) -> _T:
    """Run `request(seconds)` on a thread, and raise HubError if it fails or takes too long."""
    timeout = _timeout_seconds()
    answer: Future[_T] = Future()

    def ask() -> None:
        try:
            answer.set_result(request(2 * timeout))  # This longer limit ends an abandoned request.
        except Exception as error:
            answer.set_exception(HubError(error))

    # The client's own timeout covers neither the DNS lookup nor an answer that trickles in.
    threading.Thread(target=ask, name="hub", daemon=True).start()
    try:
        return answer.result(timeout)
    except TimeoutError:
        cause = f"no answer in {timeout:g} s; ${TIMEOUT_VARIABLE} sets how long to wait"
        raise HubError(TimeoutError(cause)) from None


def _timeout_seconds() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise DataError(f"${TIMEOUT_VARIABLE} is {text!r}. Set it to a number of seconds, such as 60.")
    return seconds
