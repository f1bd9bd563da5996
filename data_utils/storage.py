"""Opening URLs of object storage through fsspec. Credentials come from the environment, and never from a URL."""

import re
from typing import Any
from urllib.parse import urlsplit

from data_utils.errors import DataError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


def refuse_credentials(url: str) -> str:
    """Return `url`, unless it could hold a secret. A run writes its config to its folder and to its checkpoints."""
    parts = urlsplit(url)
    # A secret may hold a slash, which ends the host name before the "@".
    has_password = re.match(r"[^:/\[]*:(?!\d+(/|$)).*@", url.partition("://")[2])
    if "@" in parts.netloc or has_password or ("=" in parts.query):
        raise DataError(
            f"A {parts.scheme}:// URL holds a user name, a password or a signed query, which would be written to the "
            "run folder. Give the plain URL, and put the credentials in the environment"
        )
    return url


def open_file_system(url: str, **options: Any) -> tuple[Any, str]:
    """Return fsspec's file system for `url`, and the path within it. It caches no listings, since others write too."""
    import fsspec

    try:
        return fsspec.core.url_to_fs(refuse_credentials(url), use_listings_cache=False, **options)
    except ImportError as error:
        extra = _EXTRAS.get(url.partition(":")[0])
        advice = f"pip install 'megalm[{extra}]'" if extra else str(error)
        raise DataError(f"{url} needs another package: {advice}") from None
    except DataError:
        raise
    except ValueError:
        raise DataError(f"{url} names a kind of storage that fsspec does not know.") from None
