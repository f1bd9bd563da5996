"""Faults that similar frameworks are known for, in experiments."""

from unittest import mock

import pytest
import torch

from megalm.experiment import Model
from megalm.frontends.experiment import training as training_module
from megalm.frontends.experiment.search import trial_resources
from megalm.runtime.errors import UserError
from tests.experiments import call, experiment, lines, write_config
from tests.ranks import on_ranks


@Model.register("endless", exist_ok=True)
class Endless(Model):
    """It always writes token 3, so only the limit ends its text."""

    class Table(torch.nn.Embedding):
        def forward(self, input_ids, attention_mask, labels):
            return {"logits": super().forward(input_ids) + 50 * (torch.arange(self.embedding_dim) == 3)}

    def build(self):
        return self.Table(self.vocab_size, self.vocab_size)


def _warnings(path):
    with mock.patch.object(training_module._log, "warning") as warning:
        call(path, "train")
    return [own.args[0] % own.args[1:] for own in warning.call_args_list]


def test_a_target_batch_that_the_ranks_do_not_divide_is_reported(tmp_path):
    sizes = {"target_batch_size": 7, "target_eval_batch_size": 4, "max_steps": 1}
    (told,) = on_ranks(2, _warnings, write_config(tmp_path, {"trainer": sizes}))[0]
    assert "2 processes do not divide trainer.target_batch_size=7" in told


def test_every_epoch_generates_to_the_configured_length(tmp_path):
    training = {"target_batch_size": 20, "eval_strategy": "epoch", "callbacks": ["save_predictions"]}
    own = experiment(
        tmp_path,
        {"model": {"type": "endless", "config": None}, "trainer": training | {"generation_max_length": 23}},
    )
    own.train()
    files = own.exp_root.glob("eval_on_valid_predictions/*")
    assert [{len(row["prediction"].split()) for row in lines(path)} for path in files] == [{23}] * 3


def test_padding_changes_no_metric(tmp_path):
    experiment(tmp_path, {"trainer": {"max_steps": 20, "eval_steps": 20, "save_steps": 20}}).train()
    unpadded, padded = (
        experiment(tmp_path, {"trainer": {"per_device_eval_batch_size": size}})
        .get_loaded_trainer()
        .predict("test")
        .metrics
        | {"runtime": 0}
        for size in (1, 11)
    )
    assert padded == pytest.approx(unpadded, rel=1e-5) and padded["acc"] > 0


def test_trial_resources_are_whole_numbers_by_kind(monkeypatch):
    monkeypatch.setenv("APP_HPT_RES_PER_TRIAL_CPU", "3")
    monkeypatch.setenv("APP_HPT_RES_PER_TRIAL_GPU", "0")
    assert trial_resources() == {"cpu": 3, "gpu": 0}
    monkeypatch.setenv("APP_HPT_RES_PER_TRIAL_CPU", "many")
    with pytest.raises(UserError, match="APP_HPT_RES_PER_TRIAL_CPU is 'many'"):
        trial_resources()


def test_rotary_dim_reaches_the_model(tmp_path):
    patch = {"model": {"position_encoding_type": "rotary", "config": {"rotary_dim": 6}}}
    assert experiment(tmp_path, patch)._setup.build_model(None).module.config.rope_width == 6


def test_dotenv_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("APP_API_KEY", "made-up")
    monkeypatch.setenv("APP_COLOUR", "green")
    (own := experiment(tmp_path, {"trainer": {"max_steps": 1}})).train()
    text = (own.exp_root / "dotenv.txt").read_text()
    assert "APP_API_KEY=<redacted>" in text and "green" in text and "made-up" not in text
