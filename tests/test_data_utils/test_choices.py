import json

import pytest

from data_utils.errors import DataError
from data_utils.readers.choices import read_questions

XY = ["x", "y"]


def _read(folder, *records):
    (folder / "q.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return read_questions(folder / "q.jsonl")


@pytest.mark.parametrize(
    "record",
    [
        {"question": "q", "choices": XY, "answer": 1},
        {"Question": "q", "Options": XY, "Answer": "(b)"},
        {"query": "q", "choices": XY, "gold": 1.0},
        {"ctx": "q", "endings": XY, "label": "1"},
        {"prompt": "q", "choices": XY, "target": "y"},
        {"question": "q", "choices": {"text": XY, "label": ["1", "2"]}, "answerKey": "2"},
        {
            "question": {"stem": "q", "choices": [{"text": t, "label": t.upper()} for t in XY]},
            "answerKey": "Y",
        },
        {"question": "q", "options": {"A": "x", "B": "y"}, "answer": "B"},
        {"input": "q", "A": "x", "B": "y", "target": "B"},
        {"goal": "q", "sol1": "x", "sol2": "y", "label": 1},
    ],
)
def test_each_spelling_gives_the_same_question(tmp_path, record):
    assert _read(tmp_path, record) == [("q", XY, 1)]


def test_the_whole_file_settles_an_ambiguous_answer(tmp_path):
    ambiguous = {"context": "c", "question": "q", "choices": ["1", "7"], "answer": "1"}
    with pytest.raises(DataError, match="line 1: the answer could be an index or a choice's text"):
        _read(tmp_path, ambiguous)
    assert _read(tmp_path, ambiguous, ambiguous | {"answer": "7"})[0] == ("c\nq", ["1", "7"], 0)
    assert _read(tmp_path, ambiguous, ambiguous | {"answer": "0"})[0].answer == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": 2}, "names none of the 2 choices"),
        ({"answer": -1}, "names none"),
        ({"answer": True}, "names none"),
        ({"answer": None}, "no value for 'answer'"),
        ({"choices": "x, y"}, "must be a list of at least two"),
        ({"choices": ["x", " "]}, "a choice is blank"),
        ({"question": ["q"]}, "must be text"),
    ],
)
def test_a_mistake_names_its_line(tmp_path, change, message):
    good = {"question": "q", "choices": XY, "answer": 1}
    with pytest.raises(DataError, match=f"q.jsonl, line 2: .*{message}"):
        _read(tmp_path, good, good | change)
