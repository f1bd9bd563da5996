"""`megalm report` on synthetic and released runs. The page is read with an HTML parser, and needs no browser."""

import base64
import io
import json
import math
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
from PIL import Image

from megalm.runtime.errors import UserError
from megalm.tools import curves
from megalm.tools.report import report_runs
from megalm.tools.report.axes import Scale, format_number

RELEASED = Path(__file__).parents[2] / "released/0.1.0/stopped"
PHASES = """
phases:
  - {name: ramp, steps: 15, tokens: null, train: {global_batch: 64}}
  - {name: brief, steps: 2}
  - {name: main, tokens: 1e10}
  - {name: anneal, steps: 40, data: {train: [{path: books, weight: 3}]}}
  - {name: chat, steps: 5}
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self._builder = TreeBuilder()
        self.feed(path.read_text(encoding="utf-8"))
        self.root = self._builder.close()

    def handle_starttag(self, tag, attributes):
        self._builder.start(tag, dict(attributes))
        if tag in ("meta", "input"):
            self._builder.end(tag)

    def handle_endtag(self, tag):
        assert self._builder.end(tag).tag == tag

    def handle_data(self, data):
        self._builder.data(data)

    @property
    def rows(self):
        return [["".join(cell.itertext()) for cell in row] for row in self.root.iter("tr")]

    @property
    def titles(self):
        """The titles of the charts of each section."""
        return {
            section.find("h2").text: [
                title.text.strip() for title in section.iter("figcaption") if title.text
            ]
            for section in self.root.iter("section")
        }

    def chart(self, key):
        return next(
            svg for svg in self.root.iter("svg") if svg.get("aria-label", "").startswith(f"{key} by ")
        )

    def points(self, key):
        return [json.loads(line.get("data-points")) for line in self.chart(key).findall("g[@data-points]")]

    def marks(self, key, kind):
        return self.chart(key).findall(f".//path[@class='{kind}']")


def write_run(folder, rows, config=None, rollbacks=()):
    folder.mkdir()
    for name, lines in (("metrics", rows), ("rollbacks", rollbacks)):
        if lines:
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if config is not None:
        (folder / "config.yaml").write_text(config)
    return folder


def report(*runs, **options):
    return Page(report_runs(runs, **options))


def test_each_metric_has_its_place(tmp_path):
    expected = {
        "Losses": ["loss", "loss", "valid_loss", "valid_loss_ema", "valid_bpb"],
        "Losses by source": ["valid_loss/web", "valid_bpb/other", "valid_loss/layer_1"],
        "Evaluations": ["evals/lambada/acc", "valid_bleu", "valid_chrf", "test_loss"],
        "Optimization": ["lr", "grad_norm"],
        "Throughput": ["tokens_per_s", "time_ms/step"],
        "Layers": ["my_kind", "my_kind"],
        "Other metrics": ["count/other"],
        "Configs": [],
    }
    keys = [key.replace("my_kind", "my_kind/layer_1") for titles in expected.values() for key in titles]
    rows = [{"step": step, **dict.fromkeys(keys, 1 / step)} for step in range(1, 5)]
    page = report(write_run(tmp_path / "run", rows))
    assert page.titles == expected
    assert ["evals/lambada/acc", "0.25 at step 4"] in page.rows
    links = [element.get(name) for element in page.root.iter() for name in ("href", "src")]
    assert all(link.startswith(("#", "data:")) for link in links if link)


def test_phases_and_rollbacks_are_marked(tmp_path):
    names = ["ramp", "main", "main", "anneal", "anneal"]
    rows = [{"step": 10 * row, "loss": 2.0, "phase": name} for row, name in enumerate(names, start=1)]
    rollback = {"step": 58, "cause": "the loss is nan", "back_to": 50, "skip_steps": [57, 58]}
    run = write_run(tmp_path / "run", rows, PHASES, [rollback])
    page = report(run)
    assert [row[1:] for row in page.rows[3:8]] == [
        ["ramp", "1 to 15", "15 steps", "train.global_batch: 64"],
        ["brief", "none logged", "2 steps", "–"],
        ["main", "18 to 30", "1e10 tokens", "–"],
        ["anneal", "31 to 50", "40 steps", "data.train[0].path: books\ndata.train[0].weight: 3"],
        ["chat", "none logged", "5 steps", "–"],
    ]
    assert [str(run), "58", "50", "57 to 58", "the loss is nan"] in page.rows
    assert (len(page.marks("loss", "border")), len(page.marks("loss", "triangle"))) == (2, 1)
    assert {"ramp", "main", "anneal"} <= {text.text for text in page.chart("loss").iter("text")}


def test_a_long_run_gives_a_small_page_that_keeps_its_spikes(tmp_path):
    losses = {12_345: 50.0, 23_456: 0.5, 30_001: None}
    rows = [{"step": step, "loss": losses.get(step, 2 + step % 7 / 10)} for step in range(1, 40_001)]
    output = report_runs([write_run(tmp_path / "run", rows)])
    assert output.stat().st_size < 100_000
    page = Page(output)
    (points,) = page.points("loss")
    spike = points["high"].index(50)
    assert points["first"][spike] <= 12_345 <= points["step"][spike]
    assert min(points["low"]) == 0.5
    assert len(page.marks("loss", "band")) == len(page.marks("loss", "cross")) == 1


def test_binning_in_chunks_equals_binning_at_once(tmp_path, monkeypatch):
    rows = [{"step": step, "loss": math.sin(step)} | ({"a": 1} if step % 3 else {}) for step in range(1, 999)]
    file = write_run(tmp_path / "run", rows) / "metrics.jsonl"
    whole = curves.read_curves(file)["loss"].binned(20)
    monkeypatch.setattr(curves, "_VALUES_PER_CHUNK", 35)
    for name, values in vars(curves.read_curves(file, 20)["loss"]).items():
        np.testing.assert_allclose(values, getattr(whole, name), atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "outlier", "level"), [("update_norm", 9.0, 253), ("router_entropy", 0.1, 0)]
)
def test_a_heatmap_orders_the_layers_and_keeps_one_outlier(tmp_path, kind, outlier, level):
    names = ["embedding", "encoder_layer_2", *(f"layer_{number}" for number in range(1, 101)), "other"]
    rows = [{"step": step, **{f"{kind}/{name}": 1.0 for name in sorted(names)}} for step in range(1, 301)]
    rows[150][f"{kind}/layer_70"] = outlier
    rows[200][f"{kind}/layer_3"] = None
    chart = report(write_run(tmp_path / "run", rows)).root.find(".//svg[@data-cells]")
    assert json.loads(chart.get("data-cells"))["rows"] == names
    with Image.open(io.BytesIO(base64.b64decode(chart.find("image").get("href").partition(",")[2]))) as image:
        levels = np.asarray(image)
    assert np.argwhere(levels == level).tolist() == [[names.index("layer_70"), 64]]
    assert len(chart.findall("path[@class='cross']")) == 1


@pytest.mark.parametrize(
    "losses", [[None], [0], [3.0, None, math.nan, math.inf, 2.0], [1e-30, 1e38], [-1, -1]]
)
@pytest.mark.filterwarnings("error")
def test_odd_values_and_a_cut_off_line_give_finite_drawings(tmp_path, losses):
    rows = [{"step": step, "loss": loss, "norm/layer_1": loss} for step, loss in enumerate(losses)]
    run = write_run(tmp_path / "run", rows)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "loss": 1')
    page = report(run)
    assert page.points("loss")[0]["mean"] == [
        v if v is not None and math.isfinite(v) else None for v in losses
    ]
    drawn = " ".join(element.get(name, "") for element in page.root.iter() for name in "dxy")
    assert "nan" not in drawn and "inf" not in drawn


def test_users_text_stays_text(tmp_path):
    text = "<u>'\"&amp;{{ 1 }}"
    row = {"step": 1, "loss": 1, "phase": text, f"valid_loss/{text}": 1, f"{text}/layer_1": 1}
    config = json.dumps(
        {text: f"</script>{text}", "phases": [{"name": text}], "run": {"imports": ["absent.py"]}}
    )
    first = write_run(tmp_path / text, [row], config, [{"step": 1, "back_to": 0, "cause": text}])
    page = report(first, write_run(tmp_path / "other", [row], json.dumps({text: "plain"})))
    assert page.root.find(".//u") is None
    assert [text, f"</script>{text}", "plain"] in page.rows
    assert page.titles["Losses by source"] == [f"valid_loss/{text}"]
    assert json.loads(page.root.find(".//label").get("data-phases")) == [[text, 0, 1]]


def test_only_the_differences_of_the_configs_are_listed(tmp_path):
    rows = [{"step": 1, "loss": 1}]
    old = write_run(tmp_path / "old", rows, "optim: {lr: 1e-3, betas: [0.9, 0.95]}")
    new = write_run(
        tmp_path / "new", rows, "optim: {lr: null, betas: [0.9, 0.95], new: 1}\nphases: [{name: a}]"
    )
    page = report(old, new, write_run(tmp_path / "bare", rows))
    assert page.rows[-5:] == [
        ["Key", str(old), str(new)],
        ["optim.lr", "1e-3", "null"],
        ["phases[0].name", "not set", "a"],
        ["Key", str(old), str(new)],
        ["optim.new", "not set", "1"],
    ]


def test_runs_line_up_by_tokens(tmp_path):
    runs = [
        write_run(tmp_path / str(batch), [{"step": s, "loss": 1, "tokens": s * batch} for s in range(1, 5)])
        for batch in (100, 200)
    ]
    small, large = report(*runs, by_tokens=True).points("loss")
    assert small["x"][1::2] == large["x"][:2]


def test_the_command_on_released_runs(megalm, tmp_path):
    output = tmp_path / "new/page.html"
    done = megalm("report", RELEASED / "experts", RELEASED / "mbart/metrics.jsonl", "--output", output)
    assert (done.returncode, done.stdout) == (0, f"{output}\n")
    page = Page(output)
    assert [points["step"] for points in page.points("loss")] == [[1, 2, 3, 4]] * 2
    assert ["model.arch", "gpt2", "mbart"] in page.rows


def test_only_its_own_unchanged_page_is_replaced(tmp_path):
    run = write_run(tmp_path / "run", [{"step": 1, "loss": 1}])
    output = report_runs([run])
    assert report_runs([run]) == output == run / "report.html"
    for content in (output.read_bytes().replace(b"Training report", b"My report"), b"<p>Notes</p>"):
        output.write_bytes(content)
        with pytest.raises(UserError, match=r"report\.html exists, and megalm did not draw it"):
            report_runs([run])
        assert output.read_bytes() == content


@pytest.mark.parametrize(
    ("rows", "config", "options", "message"),
    [
        ([], None, {}, "metrics.jsonl cannot be read"),
        ([{"step": 1}], None, {}, "holds no metrics yet"),
        ([{"step": 1, "loss": 1}], "a: [", {}, "config.yaml, line 1 is not valid YAML"),
        ([{"step": 1, "loss": 1}], "- a", {}, "config.yaml must hold a mapping"),
        ([{"step": 1, "loss": 1}], None, {"by_tokens": True}, "does not count tokens"),
        ([{"step": 1, "loss": 1}], None, {"output": Path("page.png")}, "must end in .html"),
    ],
)
def test_bad_input_gives_one_message_and_no_page(tmp_path, rows, config, options, message):
    with pytest.raises(UserError, match=message):
        report_runs([write_run(tmp_path / "run", rows, config)], **options)
    assert not list(tmp_path.rglob("*.html"))


def test_ticks_are_round_and_short():
    def labels(*values):
        return [format_number(tick) for tick in Scale.covering(np.array(values), may_be_log=True).ticks()]

    assert labels(0, 3e-4) == ["0", "5e-5", "1e-4", "1.5e-4", "2e-4", "2.5e-4", "3e-4"]
    assert labels(0, 1e6) == ["0", "200k", "400k", "600k", "800k", "1M"]
    assert labels(0.05, 2000) == ["0.1", "1", "10", "100", "1k"]
