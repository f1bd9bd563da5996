"""Layered configs, registries and data files."""

import inspect
import json
import logging
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_utils.errors import DataError
from data_utils.readers import read_examples
from megalm import UserError
from megalm.cli.experiment import VERBS, parse
from megalm.experiment import (
    DataInstanceProcessor,
    DataLoaderFactory,
    Experiment,
    Lazy,
    Registrable,
    Tokenizer,
)
from megalm.frontends.experiment.config import Layers
from tests.experiments import experiment, write_config
from tests.shared_data import REPO


def test_layers_combine_left_to_right(tmp_path, monkeypatch):
    monkeypatch.setenv("APP_DS_SPLIT", "length")
    files = {
        "lib.libsonnet": "{ width: 8 }",
        "a.jsonnet": "\ufeff{ m: import 'lib.libsonnet',\r\n twice: 2 * self.m.width, "
        "gone: {x: 1}, seed: std.extVar('APP_SEED') }",
        "b.jsonnet": "{ m+: { split: std.extVar('APP_DS_SPLIT') }, gone: {y: 2} }",
        "c.yaml": "m: {width: 3, rate: 1e-3, strategy: no}",
        "d.json": '{"m": {"on": true}}',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    layers = Layers(",".join(str(tmp_path / name) for name in list(files)[1:]))
    m = {"width": 3, "split": "length", "rate": 0.001, "strategy": "no", "on": True}
    assert layers.values == {"m": m, "twice": 6, "gone": {"y": 2}, "seed": "12345"}
    assert [layers.origin(("m", key))[-6:] for key in ("width", "split", "on")] == [
        "c.yaml",
        "sonnet",
        "d.json",
    ]


@pytest.mark.parametrize(
    "layer, message",
    [
        (
            "{trainer+: {learning_rat: 1}}",
            r"trainer\.learning_rat is not a supported key. Did you mean learning_rate",
        ),
        ("{trainer+: {push_to_hub: true}}", r"trainer\.push_to_hub is not a supported key"),
        ("{trainer+: {max_steps: 'many'}}", r"trainer\.max_steps is 'many'"),
        ("{trainer+: {parallel: {tensr: 2}}}", r"trainer\.parallel\.tensr.*tensor"),
        ("{trainer+: {parallel: {tensor: 2}}}", r"trainer\.parallel\.tensor is 2.*--nproc"),
        (
            "{trainer+: {callbacks: [{type: 'save_predictions', split: 'dev'}]}}",
            r"trainer\.callbacks\[0\]\.split is 'dev'",
        ),
        ("{analyzers: ['seq2seq', {type: 'mine'}]}", r"analyzers\[1\]\.type is 'mine'.*attention"),
        ("{model+: {config+: {d_modl: 3}}}", r"model\.config\.d_modl.*d_model"),
        ("{model+: {config+: {d_ff: -3}}}", r"model\.config\.d_ff is -3"),
        ("{model+: {position_encoding_type: 'rope'}}", r"model\.position_encoding_type is 'rope'"),
        (
            "{dataset+: {instance_processor+: {generate+: {test: {count: 2}}}}}",
            r"generate\.test\.max_length is missing",
        ),
        (
            "{dataset+: {instance_processor: 'scan', train_filename: 'absent'}}",
            r"dataset\.train_filename leads to",
        ),
        ("{trainr: {}}", "trainr.*trainer"),
        ("{a: 1,\n b: }", ":2:"),
        ("{a: std.extVar('APP_ABSENT')}", "APP_ABSENT"),
        ("{a: import 'absent.jsonnet'}", "absent.jsonnet"),
        ("[1]", "must hold an object"),
    ],
)
def test_an_error_names_the_file_and_the_key(tmp_path, layer, message):
    (tmp_path / "bad.jsonnet").write_text(layer)
    (tmp_path / "last.yaml").write_text("trainer: {save_steps: 3}")
    with pytest.raises(UserError, match=message) as raised:
        Experiment([write_config(tmp_path), tmp_path / "bad.jsonnet", tmp_path / "last.yaml"]).train()
    assert str(raised.value).startswith(f"{tmp_path}/bad.jsonnet")


def test_variables_name_the_folder_and_secrets_are_redacted(tmp_path, monkeypatch):
    assert experiment(tmp_path).exp_root == tmp_path / "tiny"
    values = {
        "DIRECTORY": "elsewhere",
        "EXPERIMENT_NAME": "mine",
        "API_KEY": "a",
        "URL": "http://me:pw@host",
        "X": "f" * 40,
    }
    for name, value in values.items():
        monkeypatch.setenv(f"APP_{name}", value)
    assert str(experiment(tmp_path).exp_root) == "elsewhere/mine"
    dotenv = Layers(write_config(tmp_path)).secrets.dotenv()
    assert re.findall(r"APP_(\w+)=<redacted>", dotenv) == ["API_KEY", "URL", "X"]


def test_a_sweep_patches_the_config_and_names_its_own_folder(tmp_path, monkeypatch):
    (tmp_path / "point.json").write_text(
        json.dumps({"trainer.learning_rate": 0.5, "model.config.d_ff": None})
    )
    swept = experiment(tmp_path, {"sweep_run": str(tmp_path / "point.json")})
    assert swept.config["trainer"]["learning_rate"] == 0.5 and "d_ff" not in swept.config["model"]["config"]
    (tmp_path / "agent.yaml").write_text("wandb_version: 1\ntrainer.learning_rate:\n  value: 1.0e-05\n")
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", str(tmp_path / "agent.yaml"))
    by_agent = experiment(tmp_path, {"sweep_run": True})
    assert by_agent.config["trainer"]["learning_rate"] == 1e-5 and by_agent.exp_root != swept.exp_root


class Shape(Registrable):
    default_implementation = "dot"


@Shape.register("dot")
class Dot(Shape):
    def __init__(self, size: int = 1, scale: float = 1.0):
        self.size = size * scale


@Shape.register("group")
class Group(Dot):
    def __init__(
        self, parts: list[Shape], named: dict[str, Shape], later: Lazy[Shape] | None = None, **kwargs
    ):
        super().__init__(**kwargs)
        self.parts, self.named, self.later = parts, named, later


def test_constructors_are_filled_by_their_annotations():
    params = {
        "type": "group",
        "size": 2,
        "parts": ["dot", {"size": "3"}],
        "named": {"a": {}},
        "later": {"size": 5},
    }
    group = Shape.from_params(params, scale=10, unused=0)
    assert [own.size for own in (group, *group.parts, group.named["a"])] == [20, 10, 30, 10]
    assert group.later.construct(scale=2).size == 10 and Shape.by_name("group") is Group
    with pytest.raises(UserError, match=r"parts\[1\]\.size is 1.5"):
        Shape.from_params(params | {"parts": [{}, {"size": 1.5}]})
    with pytest.raises(UserError, match="exist_ok"):
        Shape.register("dot")(Group)


def test_the_command_has_the_verbs_and_defaults_of_the_class():
    assert len(VERBS) == 11
    for verb, (_, defaults) in VERBS.items():
        parameters = list(inspect.signature(getattr(Experiment, verb)).parameters.values())[1:]
        assert defaults == {own.name: ... if own.default is own.empty else own.default for own in parameters}
    options = parse(
        ["--configs", "a,b", "--debug_mode", "predict", "--load_best", "False", "--force", "--nproc=2"]
    )
    assert [options[key] for key in ("load_best", "force", "nproc", "configs")] == [False, True, 2, "a,b"]


def test_the_shipped_examples_load(monkeypatch):
    for name, value in {"DATA": "data", "DS_SPLIT": "length", "POSITIONS": "alibi"}.items():
        monkeypatch.setenv(f"APP_{name}", value)
    monkeypatch.chdir(REPO / "examples/experiments")
    assert Experiment("scan.jsonnet,positions.jsonnet").exp_root.name == "scan_positions"


PAIRS = [{"source": "a b", "target": "é"}, {"source": 'say "c"', "target": "1"}]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.tsv", 'a b\té\nsay "c"\t1'.encode()),
        ("a.tsv", '\ufeffa b\té\t\r\n\t\t\r\n"say ""c"""\t1\t\r\n\r\n'.encode()),
        ("a.tsv", 'Title\n\nid\tTarget\t Source\n1\té\ta b\n2\t1\tsay "c"\n'.encode("utf-16")),
        ("a.csv", 'source;target\ra b;é\r"say ""c""";1\r'.encode()),
        (
            "a.jsonl",
            '\ufeff{"source": "a b ", "target": "é"}\r\n\r\n{"source": "say \\"c\\"", "target": 1}'.encode(),
        ),
        ("a.json", json.dumps(PAIRS, indent=2).encode()),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [
        {key: own[key] for key in ("source", "target")} for own in read_examples(tmp_path / name)
    ] == PAIRS


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.tsv", b"a\tb\n\nc d\n", "line 3"),
        ("a.tsv", b"a\tb\tc\n", "3 cell"),
        ("a.tsv", b"input\toutput\na\tb\n", "line 1.*found: input, output"),
        ("a.tsv", b"source\ttarget\na\tb\tc\n", "line 2.*3 cell"),
        ("a.tsv", b"a\t\xe9\n", "line 1.*UTF-8"),
        ("a.tsv", b"\n", "no example"),
        ("a.jsonl", b'{"source": "a", "target": "b"}\n{"source": "a"}', "line 2.*'target'"),
        ("a.jsonl", b'{"source": "a", "target": null}', "must be text"),
        ("a.jsonl", b'{"source": "a", "target": "b"}\n{"sou', "line 2"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_examples(tmp_path / name)


def test_columns_are_found_by_name_or_not_at_all(tmp_path):
    (path := tmp_path / "a.tsv").write_text('de\ten\tcategory\n"hi" sagte er\thi\t3\nde\ten\tcategory\n')
    assert read_examples(path, ("en", "de")) == [{"source": "hi", "target": '"hi" sagte er', "category": 3}]
    with pytest.raises(DataError, match="found: de, en"):
        read_examples(path, ("en", "dee"))
    path.write_text("a b\tb a\nsource\ttarget\ne f\tf e\n")
    assert [example["source"] for example in read_examples(path)] == ["a b", "e f"]


def test_a_header_with_other_names_is_not_taken_for_an_example_in_silence(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text("english,target\na dog,ein Hund\n")
    with pytest.raises(DataError, match="found: english, target"):
        read_examples(path)
    path.write_text("english,german\na dog,ein Hund\n")
    assert len(read_examples(path)) == 2 and "If it is a header" in caplog.text
    caplog.clear()
    path.write_text("cat,Katze\ndog,Hund\n")
    assert len(read_examples(path)) == 2 and not caplog.text


_CELLS = (
    st.text("ab\"', ;é\u2028", min_size=1, max_size=6)
    .map(str.strip)
    .filter(lambda cell: cell and cell[0] != '"')
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(_CELLS, _CELLS), min_size=1, max_size=4))
def test_bare_rows_come_back_as_written(tmp_path_factory, rows):
    (path := tmp_path_factory.mktemp("rows") / "a.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in rows))
    assert [tuple(example.values()) for example in read_examples(path)] == rows


def _data(folder, **options):
    data = DataLoaderFactory.from_params({"data_root": str(folder), **options})
    data.use_tokenizer(Tokenizer.from_params({}, training_texts=data.training_texts))
    return data


def test_decoder_only_batches(tmp_path):
    (tmp_path / "train.tsv").write_text("a a </s>\tb\na\tb\n")
    a, b, end_as_text, sep, end = 3, 4, 5, 6, 1
    right = _data(tmp_path, is_decoder_only=True)
    batch = right.collate(right.training_items("train"))
    assert batch["input_ids"].tolist() == [[a, a, end_as_text, sep, b, end], [a, sep, b, end, 0, 0]]
    assert batch["labels"][1].tolist() == [-100, -100, b, end, -100, -100]
    left = _data(
        tmp_path, is_decoder_only=True, decoder_only_padding_side="left", decoder_only_mask_inputs=False
    )
    batch = left.collate(left.training_items("train"))
    assert batch["position_ids"][1].tolist() == [0, 0, 0, 1, 2, 3]
    assert batch["labels"][1].tolist() == [-100, -100, -100, sep, b, end]
    packed = _data(tmp_path, is_decoder_only=True, decoder_only_group_samples=True, decoder_only_block_size=8)
    assert packed.collate(packed.training_items("train"))["labels"][:, :2].tolist() == [
        [-100, -100],
        [b, end],
    ]


def test_portions_vocabularies_and_scan_lines(tmp_path):
    (tmp_path / "train.tsv").write_text("".join(f"IN: go {n} OUT: A B\n" for n in range(20)))
    (tmp_path / "vocab.tgt.txt").write_text("rare\n")
    options = {"instance_processor": "scan", "validation_from_train": 0.5, "append_vocab": "tgt"}
    data = _data(tmp_path, **options)
    train, valid = ([example["idx"] for example in data.examples(split)] for split in ("train", "valid"))
    assert sorted(train + valid) == list(range(20)) and valid != list(range(10))
    assert data.examples("valid")[0] == {
        "source": f"go {valid[0]}",
        "target": "A B",
        "answer": "A B",
        "category": 2,
        "idx": valid[0],
    }
    assert data.tokenizer.decode(data.tokenizer.encode("rare unseen")) == "rare <unk>"
    first = _data(tmp_path, **options, validation_portion=0.3, validation_portion_skip_shuffle=True)
    assert [example["idx"] for example in first.examples("valid")] == valid[:3]
    assert len(_data(tmp_path, **options, debug_mode=True, num_debug_samples=4).examples("train")) == 4


def test_generated_sums_are_right_and_splits_are_apart():
    lengths = {"count": 50, "min_length": 2, "max_length": 3}
    adding = DataInstanceProcessor.from_params(
        {"type": "s2s_addition", "generate": {"train": lengths, "test": lengths}}
    )
    train, test = ([adding(example) for example in adding.generate(split)] for split in ("train", "test"))
    assert not {e["source"] for e in train} & {e["source"] for e in test} and {
        e["category"] for e in test
    } == {2, 3}
    for example in test:
        total = sum(map(int, example["source"].replace(" ", "").split("+")))
        assert adding.is_prediction_correct(" ".join(str(total)), example) and example[
            "target"
        ].split() == list(str(total))


def test_a_title_that_looks_like_an_example_is_pointed_out(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("data_utils"), "propagate", True)
    (path := tmp_path / "train.tsv").write_text("jump\tJUMP\n")
    assert len(read_examples(path)) == 1 and not caplog.text
    path.write_text("Report\t\njump\tJUMP\n")
    assert len(read_examples(path)) == 2
    assert "1 example(s) with an empty source or target, the first being 'Report' -> ''" in caplog.text
