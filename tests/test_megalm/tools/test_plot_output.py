"""`megalm plot` replaces only an image that it drew."""

import json
import xml.etree.ElementTree

import pytest
from matplotlib.figure import Figure
from PIL import Image

from megalm.runtime.errors import UserError
from megalm.tools.plot import plot_runs


@pytest.fixture
def run_folder(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 1, "loss": 2.0}) + "\n")
    return tmp_path


@pytest.mark.parametrize("name", ["curves.png", "a.svg", "a.pdf"])
def test_only_its_own_unchanged_image_is_replaced(run_folder, name):
    output = run_folder / name
    for _ in range(2):
        plot_runs([run_folder], output)
    if name.endswith(".png"):
        with Image.open(output) as image:
            image.verify()
    elif name.endswith(".svg"):
        xml.etree.ElementTree.parse(output)
    edited = output.read_bytes() + b"\n"
    Figure().savefig(output)
    for content in (output.read_bytes(), edited):
        output.write_bytes(content)
        with pytest.raises(UserError, match=f"{name} exists, and megalm did not draw it"):
            plot_runs([run_folder], output)
        assert output.read_bytes() == content
