"""tests/known_faults.md leaves no fault out, and names only tests that exist."""

import re

import pytest

from tests.shared_data import DATA, REPO, unavailable

SOURCES = {
    "General": "faults.md",
    "pretrain-gpt2": "spec/gpt.md",
    "pretrain-nmt": "spec/nmt.md",
    "Trainer": "spec/trainer.md",
    "Experiments": "spec/runtime.md",
}


def _sections(path):
    _, *parts = re.split(r"(?m)^## (.*)", path.read_text())
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _rows(title):
    """Each is (number, right behaviour, tests)."""
    return re.findall(r"(?m)^\| (\d+) \|(.*)\|(.*)\|$", _sections(REPO / "tests/known_faults.md")[title])


def test_every_test_that_the_page_names_exists():
    code = "\n".join(path.read_text() for path in REPO.glob("tests/**/test_*.py"))
    named = set(re.findall(r"`(test_[^`]*)`", (REPO / "tests/known_faults.md").read_text()))
    assert named and named - set(re.findall(r"(?m)^def (test_\w+)", code)) == set()


def test_every_row_has_a_test_or_a_reason():
    sections = _sections(REPO / "tests/known_faults.md")
    assert list(sections) == list(SOURCES)
    for title, text in sections.items():
        below_the_head = range(1, text.count("\n|") - 1)
        assert [int(number) for number, *_ in _rows(title)] == list(below_the_head) != []
        for number, behaviour, tests in _rows(title):
            assert behaviour.strip(), (title, number)
            assert re.fullmatch(r"`test_\w+`(, `test_\w+`)*|Does not apply: .+", tests.strip()), (
                title,
                number,
            )


@pytest.mark.parametrize("title", SOURCES)
def test_a_section_has_a_row_for_each_item_of_its_source(title):
    if not (path := DATA.parent / SOURCES[title]).exists():
        unavailable(f"needs {SOURCES[title]} beside the public corpora")
    if title == "General":
        items = re.findall(r"(?m)^\d+\. ", path.read_text())
    else:
        items = re.findall(r"(?m)^- ", _sections(path)["Known traps"])
    assert len(_rows(title)) == len(items)
