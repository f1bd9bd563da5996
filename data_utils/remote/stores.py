"""What differs between stores: how an object's version is named, and how a read is tied to that version."""

import errno
import threading
from collections.abc import Callable
from typing import Any

from data_utils.errors import DataError
from data_utils.remote.requests import CONCURRENT_REQUESTS
from data_utils.storage import open_file_system

Info = dict[str, Any]  # What fsspec's `info` returns.

# The first of these that a store reports changes whenever the object is replaced.
_VERSION_KEYS = ("ETag", "generation", "etag", "blob_id", "xet_hash", "mtime", "Last-Modified", "created")


def version_of(info: Info) -> str | None:
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None)


class Replaced(Exception):
    """The object is no longer the version that was asked for."""


class Store:
    """A bucket, or any other root of an fsspec file system. Each method sends requests."""

    def __init__(self, root: str, **options: Any) -> None:
        self._files, self._root = open_file_system(f"{root}/", **options)

    def _locate(self, key: str) -> tuple[Any, str]:
        return self._files, f"{self._root.rstrip('/')}/{key}"

    def info(self, key: str) -> Info | None:
        files, path = self._locate(key)
        try:
            return files.info(path)
        except FileNotFoundError:
            return None

    def files_below(self, key: str) -> dict[str, Info]:
        """All files in a folder and its subfolders, by their paths within it."""
        files, path = self._locate(key)
        folder = f"{path.rstrip('/')}/"
        try:
            found = files.find(path, detail=True)
        except FileNotFoundError:
            return {}
        # Consoles mark a folder by an empty object whose name ends in a slash.
        names = (name for name in found if name.startswith(folder) and not name.endswith("/"))
        return {name.removeprefix(folder): found[name] for name in names if found[name]["type"] == "file"}

    def read(self, key: str, version: str, start: int, stop: int) -> bytes:
        files, path = self._locate(key)
        data = files.cat_file(path, start=start, end=stop)
        if version_of(files.info(path)) != version:
            raise Replaced
        return data


class _S3Bucket(Store):
    """An open file of s3fs sends its ETag as If-Match, so a read is a single request."""

    def __init__(self, root: str) -> None:
        import fsspec

        stated = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        super().__init__(root, config_kwargs={"max_pool_connections": CONCURRENT_REQUESTS, **stated})
        self._open_files: dict[str, Any] = {}
        self._locks: dict[str, threading.Lock] = {}

    def read(self, key: str, version: str, start: int, stop: int) -> bytes:
        files, path = self._locate(key)
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._open_files:
                self._open_files[key] = files.open(path, "rb", cache_type="none")
        file = self._open_files[key]
        if version_of(file.details) != version:
            raise Replaced
        try:
            return file.cache.fetcher(start, stop)  # Unlike `read`, it has no position for threads to share.
        except OSError as error:
            if type(error).__name__ == "FileExpired" or error.errno == errno.EINVAL:
                raise Replaced from None
            raise


class _HubDataset(Store):
    """One commit of a dataset on the Hugging Face hub. It cannot change, so its listings may be cached."""

    def __init__(self, root: str) -> None:
        from huggingface_hub import HfFileSystem

        self._files, self._root = HfFileSystem(skip_instance_cache=True), root
        self._commit_root: str | None = None

    def _locate(self, key: str) -> tuple[Any, str]:
        from huggingface_hub import HfApi

        if self._commit_root is None:
            try:
                asked: Any = self._files.resolve_path(self._root)
            except FileNotFoundError:
                raise DataError(
                    f"The hub has no dataset {self._root}. Check the name and the revision. For a private or "
                    "gated dataset, set $HF_TOKEN."
                ) from None
            commit = HfApi().dataset_info(asked.repo_id, revision=asked.revision).sha
            self._commit_root = f"datasets/{asked.repo_id}@{commit}"
        return self._files, f"{self._commit_root}/{key}".rstrip("/")

    def read(self, key: str, version: str, start: int, stop: int) -> bytes:
        files, path = self._locate(key)
        with files.open(path, "rb", cache_type="none") as file:
            file.seek(start)
            return file.read(stop - start)


def store_of(url: str) -> tuple[Callable[[str], Store], str, str]:
    """Return the class of a URL's store, the URL of the store's root, and the key below that root."""
    scheme, _, rest = url.partition("://")
    parts = rest.split("/")
    kind: Callable[[str], Store] = _S3Bucket if scheme in ("s3", "s3a") else Store
    depth = 1
    if scheme == "hf" and parts[0] == "datasets":
        kind, depth = _HubDataset, 5 if len(parts) > 2 and parts[2].endswith("@refs") else 3
    if any(mark in "/".join(parts[:depth]) for mark in "*?") or (depth > 1 and len(parts) < depth):
        form = "hf://datasets/OWNER/NAME" if depth > 1 else "a bucket"
        raise DataError(f"{url} must begin with {form}, spelled out. A pattern may follow that.")
    return kind, f"{scheme}://{'/'.join(parts[:depth])}", "/".join(parts[depth:])
