"""Public corpora that stand beside the checkout and are not part of it."""

import os
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("MEGALM_TEST_DATA", REPO.parent / "shared" / "data"))


def shared_file(name):
    """The path of a public corpus. Skips the test without it, or fails where the data is required."""
    path = DATA / name
    if not path.exists():
        unavailable(f"needs the public corpus {name} (set MEGALM_TEST_DATA to its parent folder)")
    return path


def unavailable(reason):
    if os.environ.get("MEGALM_TEST_REQUIRE_DATA"):
        pytest.fail(reason)
    pytest.skip(reason)


def hub_model(name):
    """The folder of a published model, fetched if need be."""
    from megalm.convert import open_model
    from megalm.runtime.errors import UserError

    try:
        with open_model(name) as model:
            return model.path
    except UserError as error:
        unavailable(f"needs {name} from the Hugging Face hub: {error}")
