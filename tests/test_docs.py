"""The manual says what the code does."""

import re
import runpy

import pytest
import typer

import megalm
from megalm import cli
from megalm.config import load_config
from tests.jobs import TORCHRUN, finish, python, write_config
from tests.shared_data import REPO

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/*.md"))]


def _example(page, language="python"):
    return re.search(rf"```{language}\n(.*?)```", (REPO / "docs" / page).read_text(), re.DOTALL)[1]


@pytest.mark.parametrize("name", ["config", "api"])
def test_the_reference_is_up_to_date(name):
    """These pages pin the public names. After a release, a line of theirs may grow, but never go."""
    page = runpy.run_path(str(REPO / f"scripts/{name}_reference.py"))["page"]()
    assert (REPO / f"docs/{name}.md").read_text() == page, f"run scripts/{name}_reference.py"
    assert "| None" not in page and " at 0x" not in page


def test_the_manual_imports_only_what_is_public():
    texts = [
        path.read_text() for path in (*PAGES, *REPO.glob("examples/*.py")) if path.name != "architecture.md"
    ]
    modules = re.findall(r"(?m)^(?:from|import) ((?:megalm|mpu|fp16|data_utils)\S*)", "".join(texts))
    assert set(modules) == {"megalm", "megalm.nn", "megalm.experiment", "mpu", "fp16", "data_utils"}


def test_each_help_explains_every_option_and_has_an_example(capsys):
    for name, command in typer.main.get_command(cli._app).commands.items():
        assert [own.name for own in command.params if not own.help] == []
        with pytest.raises(SystemExit, match="0"):
            cli._OWN_PARSERS[name](["--help"]) if name in cli._OWN_PARSERS else cli._app([name, "--help"])
        assert f"Example: megalm {name} " in " ".join(capsys.readouterr().out.split())


def test_each_verb_of_an_experiment_explains_its_options_and_has_an_example_that_parses():
    for verb, parser in cli.experiment.make_parser()[1].items():
        assert cli.experiment.parse(parser.epilog.split()[3:])["verb"] == verb
        assert all(len(action.help.split()) > 3 for action in parser._actions)


def test_the_first_help_cuts_no_summary_short_and_the_version_is_told(capsys):
    for flag, expected in (("-h", "Example: megalm train"), ("--version", f"megalm {megalm.__version__}\n")):
        with pytest.raises(SystemExit, match="0"):
            cli._app([flag])
        printed = capsys.readouterr().out
        assert expected in printed and not re.search(r"\w\.\.\.", printed)


def test_type_checkers_see_each_public_name_where_it_lives():
    imports = re.findall(r"from megalm\.(\S+) import (\w+) as", (REPO / "megalm/__init__.py").read_text())
    assert {name: home for home, name in imports} == megalm._HOMES


def test_each_public_name_has_a_docstring():
    assert runpy.run_path(str(REPO / "scripts/api_reference.py"))["undocumented"]() == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
    files = [
        REPO / name for name in re.findall(r"\b(?:scripts|configs|benchmarks|examples|tests)/[\w.-]+\w", text)
    ]
    assert [path for path in links + files if not path.exists()] == []
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", text):
        titles = re.findall(r"(?m)^#+ (.*)", (page.parent / link if link else page).read_text())
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_every_shipped_config_loads(tmp_path):
    (tmp_path / "example.yaml").write_text(_example("config.md", "yaml"))
    for path in [tmp_path / "example.yaml", *REPO.glob("configs/*.yaml")]:
        assert load_config(path).run.dir.startswith("runs/")
    for path in REPO.glob("configs/*.yaml"):
        assert load_config(path.stem) == load_config(path)


@pytest.mark.slow
def test_the_examples_run(tmp_path):
    write_config(tmp_path, run={"dir": "runs/demo"}).rename(tmp_path / "run.yaml")
    (tmp_path / "alone.py").write_text(_example("training.md") + _example("checkpoints.md"))
    (tmp_path / "ranks.py").write_text(_example("libraries.md"))
    (tmp_path / "own.py").write_text(_example("verify-and-plan.md"))
    python("own.py", cwd=tmp_path, check=True)
    printed = python("alone.py", cwd=tmp_path, check=True).stdout
    assert printed.splitlines()[-1].startswith("finished ")
    finish(*TORCHRUN, "--nproc-per-node=2", "ranks.py", cwd=tmp_path, check=True)
