"""What an experiment may write: no secret in clear, and nothing over a file that is not its own."""

import base64
import json
import logging
from pathlib import Path
from unittest import mock

import pytest

from megalm.experiment import Analyzer, Callback, Experiment, Tokenizer
from megalm.frontends.experiment.secrets import Secrets
from megalm.frontends.experiment.tokenizers import WhitespaceTokenizer
from megalm.runtime.errors import UserError
from tests.experiments import experiment, lines, write_config

TOKEN, PASSWORD = "made-up-token-1", "made-up-password"
SECRETS = """{
  tokenizer: {
    type: 'behind_a_login',
    token: std.extVar('APP_HUB'),
    url: 'files/%s/words' % std.extVar('APP_PASSWORD'),
  },
  trainer+: {callbacks: [{type: 'notify', header: std.base64('me:' + std.extVar('APP_PASSWORD'))}]},
}"""
SEARCH = {"hp_search_space": {"metric": "loss", "n_trials": 1, "trainer": {"learning_rate": [0.02]}}}
SHORT = {"trainer": {"max_steps": 2}}


@Tokenizer.register("behind_a_login")
class _BehindALogin(WhitespaceTokenizer):
    def __init__(self, token: str, url: str, **options):
        assert token.startswith("made-up-token") and "made-up" in url
        logging.getLogger("megalm.mine").info("Reading %s with %s.", url, token)
        super().__init__(**options)


@Callback.register("notify")
class _Notify(Callback):
    def __init__(self, header: str):
        assert base64.b64decode(header).startswith(b"me:made-up")


@Analyzer.register("numbered_file")
class _NumberedFile(Analyzer):
    def __init__(self, number: int, **options):
        super().__init__(**options)
        self._number = number

    def analyze(self):
        (self.analysis_root / f"{self._number}.txt").touch()


@pytest.fixture
def with_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("APP_HUB", TOKEN)
    monkeypatch.setenv("APP_PASSWORD", PASSWORD)
    (tmp_path / "login.jsonnet").write_text(SECRETS)
    return lambda *patches: Experiment([write_config(tmp_path, SHORT, *patches), tmp_path / "login.jsonnet"])


def _leaks(folder):
    secrets = [TOKEN.encode(), PASSWORD.encode(), base64.b64encode(f"me:{PASSWORD}".encode())]
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if any(secret in path.read_bytes() for secret in secrets)]


def test_no_file_holds_a_secret(with_secrets, tmp_path):
    own = with_secrets(SEARCH, {"analyzers": [{"type": "numbered_file", "number": 1}]})
    own.hp_step()
    own.hp_tune()
    assert _leaks(own.exp_root) == []
    assert "Reading files/<redacted:APP_PASSWORD>/words" in (own.exp_root / "logs/hp_step.log").read_text()
    best = json.loads((own.exp_root / "hp_search/best_config.json").read_text())
    (tmp_path / "best.json").write_text(json.dumps(best))
    with pytest.raises(UserError, match="made of a secret"):
        Experiment(tmp_path / "best.json")
    del best["trainer"]["callbacks"]
    (tmp_path / "best.json").write_text(json.dumps(best))
    assert Experiment(tmp_path / "best.json").config["tokenizer"] == own.config["tokenizer"]


@pytest.mark.slow
def test_wandbs_files_hold_no_secret(with_secrets):
    own = with_secrets({"project_name": "tiny", "global_vars": {"force_offline": True}})
    own.train()
    (record,) = own.exp_root.glob("wandb/offline-*/*.wandb")
    assert b"<redacted:APP_HUB>" in record.read_bytes() and _leaks(own.exp_root) == []


@pytest.mark.parametrize("stored_in_clear", [False, True])
def test_a_renewed_token_resumes_and_another_setting_does_not(with_secrets, monkeypatch, stored_in_clear):
    with monkeypatch.context() as patch:
        if stored_in_clear:  # As megalm 0.1.0 did.
            patch.setattr(Secrets, "for_manifest", lambda self, value: value)
            patch.setattr("megalm.frontends.experiment.setup.without_credentials", lambda value: value)
        with_secrets().train()
    monkeypatch.setenv("APP_HUB", "made-up-token-2")
    longer = with_secrets({"trainer": {"max_steps": 3}})
    longer.train()
    assert [row["step"] for row in lines(longer.exp_root / "metrics.jsonl") if "loss" in row] == [1, 2, 3]
    monkeypatch.setenv("APP_PASSWORD", "made-up-other")
    with pytest.raises(UserError, match=r"tokenizer.url is 'files/<redacted:APP_PASSWORD>/words', but"):
        with_secrets().evaluate()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "pred_out_test.jsonl", "metadata.json"])
def test_another_programs_folder_is_refused(tmp_path, name):
    (path := tmp_path / "tiny" / name).parent.mkdir()
    path.write_text('{"exp_name": "theirs"}')
    with pytest.raises(UserError, match=f"{name} was not written by a megalm experiment"):
        experiment(tmp_path).train()
    assert list(path.parent.iterdir()) == [path] and "theirs" in path.read_text()


def test_an_analysis_replaces_only_its_own_files(tmp_path):
    def analysed(number):
        own = experiment(tmp_path, SHORT, {"analyzers": [{"type": "numbered_file", "number": number}]})
        own.train()
        own.analyze_all()
        return next(own.exp_root.glob("analysis/*"))

    Path(analysed(1), "notes.txt").write_text("mine")
    assert sorted(path.name for path in analysed(2).glob("*.txt")) == ["2.txt", "notes.txt"]


def test_scores_are_compared_only_where_they_were_measured_alike(tmp_path):
    by_accuracy = {"trainer": {"metric_for_best_model": "acc"}}
    experiment(tmp_path, SHORT, by_accuracy).train()
    with pytest.raises(UserError, match="generation_max_length is 20, but the best so far"):
        experiment(tmp_path, by_accuracy, {"trainer": {"generation_max_length": 20}}).train()
    (tmp_path / "train.tsv").write_text("a b\tb a\n")
    (tmp_path / "valid.tsv").write_text("a\ta\n")
    from_files = {"dataset": {"instance_processor": None, "data_root": str(tmp_path)}}
    experiment(tmp_path, SHORT, SEARCH, from_files, name="search").hp_tune()
    (tmp_path / "valid.tsv").write_text("b\tb\n")
    with pytest.raises(UserError, match="scored on other data"):
        experiment(tmp_path, SHORT, SEARCH, from_files, name="search").hp_tune()


def test_checkpoints_saved_with_no_limit_outlive_a_resume_that_has_one(tmp_path):
    every_step = {"save_steps": 1, "eval_strategy": "no"}
    experiment(tmp_path, {"trainer": every_step | {"max_steps": 3, "save_total_limit": 0}}).train()
    experiment(tmp_path, {"trainer": every_step}).train()
    kept = sorted(path.name[-1] for path in tmp_path.glob("tiny/checkpoints/checkpoint-*"))
    assert kept == ["1", "2", "3", "5", "6"]


def test_a_failing_tracker_ends_no_verb(tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("wandb"), "init", init := mock.Mock())
    init.return_value.log.side_effect = ConnectionResetError("Connection lost")
    own = experiment(tmp_path, SHORT, {"project_name": "mine"})
    assert own.train()["global_step"] == 2 and "eval_test_loss" in own.evaluate()
    assert init.return_value.log.called
