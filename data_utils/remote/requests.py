"""Running requests to a store concurrently, waiting through outages, and wording their failures."""

import errno
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from data_utils.errors import DataError, suggest
from data_utils.liveness import report_progress

_log = logging.getLogger(__name__)

CONCURRENT_REQUESTS = 32
_FIRST_NOTE_S, _NOTE_EVERY_S = 10.0, 60.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.2, 10.0

# Each store's client has exception classes of its own, from packages that may not be installed.
_NETWORK_ERRORS = ("Connect", "Timeout", "TransportError", "HTTPClientError", "Payload", "IncompleteRead")
_LOGIN_ERRORS = ("PermissionError", "Credential", "TokenRetrievalError", "RefreshError")
# s3fs reports the statuses 500 to 504 by these.
_SERVER_ERRNOS = (errno.EIO, errno.EBUSY, getattr(errno, "EREMOTEIO", errno.EIO))


class Request(NamedTuple):
    """`send` may be called several times. `url` names it in messages."""

    url: str
    send: Callable[[], Any]


def send_all(requests: Sequence[Request], timeout: float) -> list[Any]:
    """Return the result of each request. Raise DataError if one is refused, or none succeeds for `timeout` seconds."""
    pending = deque(enumerate(requests))
    answers: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
    abandoned = threading.Event()
    causes: dict[int, str] = {}

    def work() -> None:
        while not abandoned.is_set():
            try:
                number, request = pending.popleft()
            except IndexError:
                return
            pause = _FIRST_PAUSE_S
            while not abandoned.is_set():
                try:
                    answers.put((number, request.send()))
                    break
                except Exception as error:
                    if not _is_transient(error):
                        answers.put((number, _refusal(request.url, error)))
                        return
                    causes[number] = _cause(error)
                abandoned.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_S)

    # Daemons, so that a request which hangs cannot keep a failed job from exiting.
    for _ in range(min(len(requests), CONCURRENT_REQUESTS)):
        threading.Thread(target=work, name="storage", daemon=True).start()
    results: dict[int, Any] = {}

    def stalled() -> str:
        number = next(number for number in range(len(requests)) if number not in results)
        return f"{requests[number].url} cannot be read ({causes.get(number, 'no answer')})"

    try:
        while len(results) < len(requests):
            number, result = _next_answer(answers, timeout, stalled)
            if isinstance(result, DataError):
                raise result
            results[number] = result
    finally:
        abandoned.set()
    return [results[number] for number in range(len(requests))]


def _next_answer(answers: queue.SimpleQueue, timeout: float, stalled: Callable[[], str]) -> tuple[int, Any]:
    began, has_warned = time.monotonic(), False
    while True:
        report_progress()
        left = began + timeout - time.monotonic()
        try:
            answer = answers.get(timeout=max(0, min(left, _NOTE_EVERY_S if has_warned else _FIRST_NOTE_S)))
        except queue.Empty:
            waited = time.monotonic() - began
            if waited >= timeout:
                or_wait = suggest(", or wait longer ({})", "storage_timeout")
                raise DataError(
                    f"{stalled()}, after trying for {timeout:g} s. Check the network and the endpoint{or_wait}."
                ) from None
            _log.warning("%s. Waited %.0f s, and trying for up to %g s.", stalled(), waited, timeout)
            has_warned = True
            continue
        if has_warned:
            _log.warning("The storage answers again, after %.0f s.", time.monotonic() - began)
        return answer


def _is_named(error: Exception, words: Sequence[str]) -> bool:
    return any(word in kind.__name__ for kind in type(error).__mro__ for word in words)


def _http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    statuses = (
        getattr(response, "status_code", None),
        getattr(error, "status", None),
        getattr(error, "code", None),
    )
    found = next((status for status in statuses if isinstance(status, int)), None)
    return found or (_http_status(error.__cause__) if error.__cause__ else None)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, DataError) or _is_named(error, ("OfflineMode", "SSL", "Certificate")):
        return False
    if (status := _http_status(error)) and status >= 300:
        return status in (408, 429, 500, 502, 503, 504)
    return _is_named(error, _NETWORK_ERRORS) or getattr(error, "errno", None) in _SERVER_ERRNOS


def _cause(error: Exception) -> str:
    """The error's own text is left out, because it may quote a signed URL or a key."""
    status = _http_status(error)
    return f"HTTP status {status}" if status else type(error).__name__


def _refusal(url: str, error: Exception) -> DataError:
    if isinstance(error, DataError):
        return error
    if _is_named(error, _LOGIN_ERRORS) or _http_status(error) in (401, 403):
        return DataError(
            f"Access to {url} is denied ({_cause(error)}). Put credentials in the environment that may read "
            "and list it."
        )
    if isinstance(error, FileNotFoundError):
        return DataError(f"{url} does not exist. Check the name.")
    return DataError(f"{url} cannot be read ({_cause(error)}). Check the URL, the endpoint and the region.")
