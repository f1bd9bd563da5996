"""Where megalm keeps tokenized files and what it has read from object storage."""

import os
from pathlib import Path


def cache_folder(cache_dir: str | Path | None = None) -> Path:
    """Return the cache's folder: `cache_dir`, or else $MEGALM_CACHE, or else ~/.cache/megalm."""
    return Path(cache_dir or os.environ.get("MEGALM_CACHE") or "~/.cache/megalm").expanduser()
