"""Which code is running. Two checkouts may have one version number, so megalm's source is hashed too."""

import hashlib
from functools import cache
from pathlib import Path

import numpy as np
import torch

from megalm import __version__

_PACKAGES = ("data_utils", "fp16", "megalm", "mpu")


@cache
def describe_software() -> str:
    """Such as "megalm 0.1.0 (source 1a2b3c4d), torch 2.11.0, numpy 2.3.1". torch's CPU and CUDA builds are alike."""
    root, digest = Path(__file__).parents[2], hashlib.sha256()
    for package in _PACKAGES:
        for path in sorted((root / package).rglob("[!.]*.py")):
            digest.update(path.read_bytes())
    megalm = f"megalm {__version__} (source {digest.hexdigest()[:8]})"
    return f"{megalm}, torch {torch.__version__.partition('+')[0]}, numpy {np.__version__}"
