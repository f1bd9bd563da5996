import pytest

from tests.runs import run


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The folder of the tiny config's unbroken run in one process."""
    folder = tmp_path_factory.mktemp("reference")
    run(folder)
    return folder
