"""A URL that acts as the read-only part of `pathlib.Path`, so that one reader serves local and remote files."""

import hashlib
import io
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

from data_utils.errors import DataError
from data_utils.remote.requests import Request, send_all
from data_utils.remote.session import Session, current_session
from data_utils.remote.stores import Replaced, version_of
from data_utils.storage import is_url, refuse_credentials

_FIRST_READ_BYTES, _LARGEST_READ_BYTES = 2**16, 2**24


class ObjectStatus(NamedTuple):
    st_size: int
    version: str


@dataclass(frozen=True)
class RemotePath:
    """It has no `__fspath__`, so that it can never be taken for a local file."""

    url: str
    session: Session = field(default_factory=current_session, compare=False, repr=False)

    def __str__(self) -> str:
        return self.url

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePath, (self.url,)

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self.url}/{name}", self.session)

    @property
    def parts(self) -> tuple[str, ...]:
        """The first part is the scheme with the bucket."""
        scheme, _, rest = self.url.partition("://")
        bucket, *names = rest.split("/")
        return (f"{scheme}://{bucket}", *names)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "RemotePath":
        return RemotePath("/".join(self.parts[:-1] or self.parts), self.session)

    def with_name(self, name: str) -> "RemotePath":
        return RemotePath(self.url.removesuffix(self.name) + name, self.session)

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self.with_name(self.name.removesuffix(self.suffix) + suffix)

    @property
    def is_root(self) -> bool:
        """Whether it is a whole bucket, or a whole dataset on the hub."""
        return not self.session.locate(self.url)[1]

    def exists(self) -> bool:
        return self.session.info(self.url) is not None

    def is_file(self) -> bool:
        return not self.is_root and (self.session.info(self.url) or {}).get("type") == "file"

    def is_dir(self) -> bool:
        return (self.session.info(self.url) or {}).get("type") == "directory"

    def files_below(self) -> list["RemotePath"]:
        return [RemotePath(url, self.session) for url in self.session.files_below(self.url)]

    def stat(self) -> ObjectStatus:
        info = self.session.info(self.url)
        if info is None or info["type"] != "file":
            raise DataError(f"{self} does not exist. Check the name.")
        if (version := version_of(info)) is None or info["size"] is None:
            raise DataError(
                f"The server of {self} reports no size or no version, such as an ETag, so a change of the file "
                "would go unnoticed. Download it, and name the copy."
            )
        return ObjectStatus(info["size"], version)

    @cached_property
    def identity(self) -> str:
        """A hash that stands for the object's content. It changes when the object is replaced."""
        return hashlib.sha256(ascii((self.url, *self.stat())).encode()).hexdigest()[:32]

    def request(self, start: int, stop: int) -> Request:
        """A request for a range of bytes, which fails if the object has been replaced since it was looked up."""
        (size, version), (store, key) = self.stat(), self.session.locate(self.url)
        stop = min(stop, size)

        def send() -> bytes:
            try:
                data = store.read(key, version, start, stop)
            except (Replaced, FileNotFoundError):
                raise DataError(
                    f"{self} was replaced or deleted while it was being read. Restore it, or start again to "
                    "read what is there now."
                ) from None
            if len(data) != stop - start:
                raise DataError(
                    f"The server of {self} does not answer requests for ranges. Download the file."
                )
            return data

        return Request(self.url, send)

    def open(self, mode: Literal["rb"] = "rb") -> io.BufferedReader:
        """Stream the object, without storing it."""
        return io.BufferedReader(_Stream(self), _FIRST_READ_BYTES)


AnyPath = Path | RemotePath


def as_path(name: str | AnyPath) -> AnyPath:
    """Return the path for a name that a user gave, which may be a URL or begin with `~`."""
    if isinstance(name, RemotePath):
        return name
    if is_url(name):
        scheme, _, rest = refuse_credentials(str(name)).partition("://")
        return RemotePath(f"{scheme.lower()}://{rest.rstrip('/')}")
    return Path(os.path.expanduser(name))


class _Stream(io.RawIOBase):
    """Requests grow while the reading is sequential, so that a look at a file's first bytes stays cheap."""

    def __init__(self, path: RemotePath) -> None:
        self._path, self._size = path, path.stat().st_size
        self._position = self._chunk_start = 0
        self._chunk = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        offset = self._position - self._chunk_start
        if not 0 <= offset < len(self._chunk):
            ahead = 4 * len(self._chunk) if offset == len(self._chunk) else 0
            count = min(max(len(buffer), ahead, _FIRST_READ_BYTES), _LARGEST_READ_BYTES)
            request = self._path.request(self._position, self._position + count)
            self._chunk = memoryview(send_all([request], self._path.session.timeout)[0])
            self._chunk_start, offset = self._position, 0
        data = self._chunk[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
