"""The manual says what the code does."""

import re
import runpy
import subprocess
import sys

import pytest

from megalm.config import load_config
from tests.jobs import TORCHRUN, write_config
from tests.shared_data import REPO

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/*.md"))]


def _example(page, language="python"):
    return re.search(rf"```{language}\n(.*?)```", (REPO / "docs" / page).read_text(), re.DOTALL)[1]


def test_the_config_page_is_up_to_date():
    page = runpy.run_path(str(REPO / "scripts/config_reference.py"))["page"]()
    assert (REPO / "docs/config.md").read_text() == page, "run scripts/config_reference.py"
    assert "| None" not in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
    files = [REPO / name for name in re.findall(r"\b(?:scripts|configs|benchmarks|examples)/[\w.-]+\w", text)]
    assert [path for path in links + files if not path.exists()] == []


def test_every_shipped_config_loads(tmp_path):
    (tmp_path / "example.yaml").write_text(_example("config.md", "yaml"))
    for path in [tmp_path / "example.yaml", *REPO.glob("configs/*.yaml")]:
        assert load_config(path).run.dir.startswith("runs/")


@pytest.mark.slow
def test_the_examples_run(tmp_path):
    write_config(tmp_path, run={"dir": "runs/demo"}).rename(tmp_path / "run.yaml")
    (tmp_path / "alone.py").write_text(_example("training.md") + _example("checkpoints.md"))
    (tmp_path / "ranks.py").write_text(_example("libraries.md"))
    (tmp_path / "own.py").write_text(_example("verify-and-plan.md"))
    subprocess.run([sys.executable, "own.py"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([sys.executable, "alone.py"], cwd=tmp_path, text=True)
    assert printed.splitlines()[-1].startswith("finished ")
    subprocess.run([*TORCHRUN, "--nproc-per-node=2", "ranks.py"], cwd=tmp_path, check=True)
