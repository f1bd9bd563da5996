"""megalm as pip installs it, run from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.shared_data import REPO

pytestmark = pytest.mark.slow


def test_a_wheel_of_the_sdist_trains_a_shipped_config_by_name(tmp_path):
    """With this environment's dependencies. scripts/check_install.sh installs those afresh too."""
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        REPO, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "*.egg-info", "build")
    )
    subprocess.run([sys.executable, "setup.py", "-q", "sdist"], cwd=source, check=True)
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", *install, *source.glob("dist/*.tar.gz")], check=True)
    shutil.rmtree(source)
    assert {path.name for path in site.glob("megalm/config/shipped/*")} == set(os.listdir(REPO / "configs"))

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    where = subprocess.check_output(
        [sys.executable, "-c", "import megalm; print(megalm.__file__)"], **options
    )
    assert where.startswith(str(site))
    job = ["train", "quickstart", "train={steps: 2, eval_samples: 2}", "parallel.tensor=2", "--nproc", "2"]
    assert json.loads(subprocess.check_output([site / "bin/megalm", *job], **options))["step"] == 2
