import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_utils.errors import DataError
from megalm.config import config_from_dict, dump_config, load_config
from megalm.runtime.errors import UserError
from tests.shared_data import REPO

CLEAN = "run: {dir: runs/é}\ndata:\n  train: a.txt\ntrain:\n  steps: 1e3\noptim:\n  lr: 1e-3\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "c.yaml"

    def load(content=CLEAN, *overrides):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return load


def test_scientific_notation_is_a_number(load):
    assert (load().optim.lr, load().train.steps) == (0.001, 1000)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n").rstrip(),
        f"# A title\n---\n{CLEAN}model:\n",
    ],
)
def test_a_file_as_people_save_it(load, content):
    assert load(content) == load()


@pytest.mark.parametrize(
    ("override", "read", "value"),
    [
        ("optim.betas=[0.8, 0.9]", lambda c: c.optim.betas, (0.8, 0.9)),
        ("run.dir=1.10", lambda c: c.run.dir, "1.10"),
        ("run.dir=a=b", lambda c: c.run.dir, "a=b"),
        ("data.langs=[no, de]", lambda c: c.data.langs, ["no", "de"]),
        ("data.train=*.txt", lambda c: c.data.train[0].path, ["*.txt"]),
        ("model.bias=false", lambda c: c.model.bias, False),
        ("model={layers: 3}", lambda c: c.model.layers, 3),
        ("train.stop_at=null", lambda c: c.train.stop_at, None),
        ("run.time_limit=1h30m", lambda c: c.run.time_limit, 5400),
        ("run.time_limit=1-00:00:10", lambda c: c.run.time_limit, 86410),
    ],
)
def test_overrides(load, override, read, value):
    assert read(load(CLEAN, override)) == value


@pytest.mark.parametrize(
    ("content", "overrides", "words"),
    [
        (
            CLEAN + "  warmup_step: 3\n",
            [],
            r"line 8: optim.warmup_step is not a key. Did you mean optim.warmup_steps",
        ),
        (CLEAN + "modle: {}\n", [], "line 8: modle is not a key. Did you mean model"),
        (CLEAN, ["train.lr=1"], "Command line: train.lr is not a key. Did you mean optim.lr"),
        (CLEAN, ["lr=1"], "Did you mean optim.lr"),
        (CLEAN, ["optim.lr"], "key=value"),
        (CLEAN, ["optim.lr=fast"], "optim.lr is 'fast', but it must be a valid number"),
        (CLEAN, ["optim.lr=nan"], "finite"),
        (CLEAN, ["train.steps=1.5"], "train.steps"),
        (CLEAN, ["model.dropout=1"], "less than 1"),
        (CLEAN, ["model.heads=5"], r"model.heads \(5\) must divide model.hidden \(768\)"),
        (CLEAN, ["train.epochs=1"], "train.steps and train.epochs"),
        (CLEAN, ["run.allow_changes=optim.rate"], "optim.rate is not a key"),
        (CLEAN + "  lr: 2\n", [], "line 8: lr is set on line 7 too"),
        (CLEAN.replace("  lr", "\tlr"), [], "line 7.*tabs"),
        ("", [], "run.dir is missing"),
        ("- a", [], "must hold sections"),
        ("a: " + "[" * 5000, [], "nests deeper|not valid YAML"),
        ("a: &a [*a]", [], "nests deeper"),
    ],
    ids=lambda value: value[-25:] if isinstance(value, str) else "",
)
def test_a_mistake_is_named(load, content, overrides, words):
    with pytest.raises(UserError, match=words):
        load(content, *overrides)


def test_a_python_tag_runs_nothing(load):
    assert load(CLEAN.replace("a.txt", "!!python/name:os.getcwd a.txt")) == load()


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text(min_size=1) | st.sampled_from(["null", "Null", "~", "1e3", "no", "a: b"]), st.floats(0, 1e9))
def test_a_dumped_config_reads_back(load, text, rate):
    values = {"run": {"dir": text}, "data": {"train": text}, "train": {"steps": 1}, "optim": {"lr": rate}}
    assert load(dump_config(config_from_dict(values))) == config_from_dict(values)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(0, len(CLEAN)), st.integers(0, 5), st.text("[]{}:,-&*!?|>'\"#\n\t 1ea.\0", max_size=6))
def test_a_garbled_file_gives_a_config_or_a_message(load, start, length, noise):
    try:
        assert load(CLEAN[:start] + noise + CLEAN[start + length :]).run.dir
    except (UserError, DataError) as error:
        assert str(error)


@pytest.mark.parametrize("path", sorted(REPO.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_load(path):
    assert load_config(path).run.dir.startswith("runs/")
