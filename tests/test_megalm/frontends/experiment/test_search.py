"""The search, in a stored study."""

import json

import pytest

from megalm import UserError
from megalm.experiment import Callback, Experiment
from megalm.runtime.errors import Interrupted
from tests.experiments import call, experiment, write_config
from tests.ranks import on_ranks
from tests.runs import curve

SPACE = {
    "metric": "loss",
    "n_trials": 6,
    "prune_after_trials": 1,
    "trainer": {"learning_rate": {"low": 1e-4, "high": 0.05, "log": True}},
    "model": {"config": {"d_ff": [8, 12]}},
}


@Callback.register("break_once", exist_ok=True)
class BreakOnce(Callback):
    def on_evaluate(self, evaluation, loop):
        mark = evaluation.exp_root / "broken"
        if (evaluation.exp_root.name, evaluation.step) == ("trial-0", 6) and not mark.exists():
            mark.touch()
            raise Interrupted("As if killed.")


def _trials(own):
    return json.loads((own.exp_root / "hp_search/trials.json").read_text())


def test_a_search_prunes_keeps_one_checkpoint_and_goes_on_where_it_stopped(tmp_path):
    whole = experiment(tmp_path, {"hp_search_space": SPACE}, name="whole")
    best, trials = whole.hp_tune(), _trials(whole)
    assert {trial["state"] for trial in trials} == {"complete", "pruned"} and len(trials) == 6
    for trial in trials:
        folder = whole.exp_root / f"hp_search/trial-{trial['trial']}"
        assert (len(curve(folder)) < 6) == (trial["state"] == "pruned") and len(
            list(folder.glob("*/checkpoint-*"))
        ) == 1
        assert (
            json.loads((folder / "config.json").read_text())["model"]["config"]["d_ff"]
            == trial["params"]["MHSP/config/d_ff"]
        )
    assert best["eval_loss"] == min(
        curve(whole.exp_root / f"hp_search/trial-{best['best_trial']}", "eval_loss")
    )
    assert (
        Experiment(whole.exp_root / "hp_search/best_config.json").config["trainer"]["learning_rate"]
        == best["params"]["learning_rate"]
    )
    broken = experiment(tmp_path, {"hp_search_space": SPACE, "trainer": {"callbacks": ["break_once"]}})
    with pytest.raises(Interrupted):
        broken.hp_tune()
    assert broken.hp_tune() == best and _trials(broken) == trials
    with pytest.raises(UserError, match="another config or search space"):
        experiment(tmp_path, {"hp_search_space": SPACE | {"metric": "acc"}}).hp_tune()


def test_transformers_default_space_on_two_ranks(tmp_path):
    path = write_config(
        tmp_path, {"hp_search_space": {"type": "hf_default", "n_trials": 1}, "trainer": {"eval_steps": 50}}
    )
    params = on_ranks(2, call, path, "hp_tune")[1]["params"]
    assert type(params["seed"]) is int and 1e-6 <= params["learning_rate"] <= 1e-4
    steps = params["num_train_epochs"] * -(-40 // (2 * params["per_device_train_batch_size"]))
    assert len(curve(tmp_path / "tiny/hp_search/trial-0")) == steps


@pytest.mark.parametrize(
    "ranges, message",
    [
        ({"learning_rat": [1]}, "learning_rat is not"),
        ({"seed": {"low": 3, "high": 1}}, "trainer.seed is no range"),
        ({"seed": 3}, "list"),
    ],
)
def test_a_bad_space_starts_no_trial(tmp_path, ranges, message):
    with pytest.raises(UserError, match=f"tiny.json.*{message}"):
        experiment(tmp_path, {"hp_search_space": {"trainer": ranges}}).hp_tune()
    assert not (tmp_path / "tiny/hp_search").exists()


def test_values_that_make_no_model_fail_their_trial_alone(tmp_path):
    space = {"metric": "loss", "n_trials": 5, "model": {"config": {"num_heads": [2, 3]}}}
    own = experiment(tmp_path, {"hp_search_space": space, "trainer": {"max_steps": 2}})
    assert own.hp_tune()["params"] == {"MHSP/config/num_heads": 2}
    trials = json.loads((own.exp_root / "hp_search/trials.json").read_text())
    assert {(*trial["params"].values(), trial["state"]) for trial in trials} == {(2, "complete"), (3, "fail")}
    misspelt = experiment(
        tmp_path, {"hp_search_space": {"model": {"config": {"num_layer": [1]}}}}, name="other"
    )
    with pytest.raises(UserError, match="num_layer"):
        misspelt.hp_tune()
    assert not (misspelt.exp_root / "hp_search/study.journal").exists()
