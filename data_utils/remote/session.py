"""The settings for reading from storage, and what is known so far about the objects in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from data_utils.cache_folder import cache_folder
from data_utils.remote.requests import Request, send_all
from data_utils.remote.stores import Info, Store, store_of

_FOLDER: Info = {"type": "directory", "size": 0}


@dataclass
class Session:
    """Each object is looked up once in a session, so all of the session's reads are of one version of it."""

    cache: Path = field(default_factory=cache_folder)
    range_cache_gib: float = 16.0
    timeout: float = 300.0
    _stores: dict[str, Store] = field(default_factory=dict)
    _infos: dict[str, Info | None] = field(default_factory=dict)
    _listings: dict[str, list[str]] = field(default_factory=dict)

    def locate(self, url: str) -> tuple[Store, str]:
        kind, root, key = store_of(url)
        if root not in self._stores:
            self._stores[root] = kind(root)
        return self._stores[root], key

    def info(self, url: str) -> Info | None:
        """Describe a file or a folder, or return None if there is none."""
        if url not in self._infos and not any(url.startswith(f"{folder}/") for folder in self._listings):
            store, key = self.locate(url)
            (self._infos[url],) = send_all([Request(url, partial(store.info, key))], self.timeout)
        return self._infos.get(url)

    def files_below(self, url: str) -> list[str]:
        """The URLs of all files in a folder and its subfolders. Looking one of them up then costs no request."""
        if url not in self._listings:
            store, key = self.locate(url)
            (found,) = send_all([Request(url, partial(store.files_below, key))], self.timeout)
            for name, info in found.items():
                self._infos[f"{url}/{name}"] = self._infos.get(f"{url}/{name}") or info
                while name := name.rpartition("/")[0]:
                    self._infos.setdefault(f"{url}/{name}", _FOLDER)
            self._listings[url] = [f"{url}/{name}" for name in found]
        return self._listings[url]


_current: ContextVar[Session | None] = ContextVar("remote_session", default=None)


def current_session() -> Session:
    return _current.get() or Session()


@contextmanager
def remote_session(
    cache_dir: str | Path | None = None, range_cache_gib: float | None = None, timeout: float | None = None
) -> Iterator[None]:
    """URLs that are opened within the block share one session. What is not given is as in the enclosing block."""
    session = current_session()
    cache = cache_folder(cache_dir) if cache_dir else session.cache
    settings = (cache, range_cache_gib or session.range_cache_gib, timeout or session.timeout)
    if settings != (session.cache, session.range_cache_gib, session.timeout):
        session = Session(*settings)
    token = _current.set(session)
    try:
        yield
    finally:
        _current.reset(token)
