"""The mp_rank checkpoints, written here as the early Megatron-LM wrote them."""

import argparse
import ast
import collections
import os

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from megalm.convert import export_model, open_model
from megalm.convert.pickles import load_tensors
from megalm.runtime.errors import UserError
from tests.jobs import assert_one_message
from tests.models import random_tokens
from tests.naive_xl import naive_xl
from tests.ranks import on_ranks
from tests.runs import TEXT, curve, tensors

LAYER = {
    "input_layernorm": ("attention_norm", (32,), None),
    "post_attention_layernorm": ("feed_forward_norm", (32,), None),
    "attention.dense": ("attention.output", (32, 32), 1),
    "mlp.dense_h_to_4h": ("feed_forward.up", (128, 32), 0),
    "mlp.dense_4h_to_h": ("feed_forward.output", (32, 128), 1),
}


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def write_older(folder, ranks, xl=True, zipped=True):
    """Returns the whole tensors by megalm's names."""
    torch.manual_seed(0)
    ours, modules = {}, [collections.OrderedDict() for _ in range(ranks)]

    def add(theirs, names, shape, axis):
        wholes = [ours.setdefault(name, torch.randn(shape) / 3) for name in names]
        for rank, module in enumerate(modules):
            module[theirs] = torch.cat([w if axis is None else w.chunk(ranks, axis)[rank] for w in wholes])

    def add_layer(theirs, names, shape, axis):
        add(f"transformer.{theirs}.weight", [f"{name}.weight" for name in names], shape, axis)
        add(
            f"transformer.{theirs}.bias",
            [f"{name}.bias" for name in names],
            shape[:1],
            axis if axis == 0 else None,
        )

    add("word_embeddings.weight", ["embedding.tokens.weight"], (384, 32), 0)
    add_layer("final_layernorm", ["final_norm"], (32,), None)
    for n in range(2):
        for theirs, (name, shape, axis) in LAYER.items():
            add_layer(f"layers.{n}.{theirs}", [f"blocks.{n}.{name}"], shape, axis)
        parts = [f"blocks.{n}.attention.{part}" for part in ("query", "key", "value")]
        add_layer(f"layers.{n}.attention.query_key_value", parts, (32, 32), 0)
        if xl:
            add_layer(
                f"layers.{n}.attention.relative", [f"blocks.{n}.attention.positions.relative"], (32, 32), 0
            )
    if xl:
        add("transformer.r_w_bias", ["embedding.positions.content_bias"], (4, 8), 0)
        add("transformer.r_r_bias", ["embedding.positions.distance_bias"], (4, 8), 0)
    else:
        add("transformer.position_embeddings.weight", ["embedding.positions.weight"], (16, 32), None)
    (folder / "7").mkdir(parents=True)
    (folder / "latest_checkpointed_iteration.txt").write_text("7\n")
    for rank, module in enumerate(modules):
        module.update({"transformer.position_embeddings.inv_freq": torch.ones(16)} if xl else {})
        optimizer = {"loss_scaler": _Trap(str(folder / "ran")), "state": collections.defaultdict(dict, a={})}
        state = {
            "module": module,
            "iteration": 7,
            "optimizer": optimizer,
            "np_rng_state": np.random.get_state(),
        }
        path = folder / f"7/mp_rank_{rank:02d}_model_states.pt"
        torch.save({**state, "args": argparse.Namespace(a=1)}, path, _use_new_zipfile_serialization=zipped)
    return {name: value.flatten() if name.endswith("_bias") else value for name, value in ours.items()}


def _logits(path):
    with open_model(path) as stored:
        return stored.build()(random_tokens(2, 9))


@pytest.mark.parametrize(("saved", "loaded", "zipped"), [(1, 2, True), (2, 4, False), (4, 1, True)])
def test_any_size_loads_on_any_other_and_no_pickled_code_runs(tmp_path, saved, loaded, zipped):
    weights = write_older(tmp_path, saved, zipped=zipped)
    expected, _ = naive_xl(weights, 4, 512, random_tokens(2, 9), torch.zeros(2, 2, 0, 32))
    assert_close(on_ranks(loaded, _logits, tmp_path, tensor=loaded)[0], expected, atol=1e-4, rtol=1e-4)
    assert not (tmp_path / "ran").exists()


def test_gpt2_is_imported_given_its_heads(megalm, tmp_path):
    write_older(tmp_path / "old", 2, xl=False)
    assert_one_message(megalm("import", tmp_path / "old", tmp_path / "new"), "--heads")
    options = ("--heads", 4, "--tokenizer", "CharacterLevelTokenizer")
    assert megalm("import", tmp_path / "old/7", tmp_path / "new", *options).returncode == 0
    facts = export_model(tmp_path / "new", tmp_path / "hf")
    assert (facts["model"]["vocab_size"], facts["logit_error"] < 1e-5) == (384, True)


def test_load_goes_on_from_the_iteration_and_then_resumes_its_own_run(megalm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = write_older(tmp_path / "old/gpt-345M10-11-12-13", 2)
    flags = "--transformer-xl --mem-length 4 --seq-length 8 --tokenizer-type CharacterLevelTokenizer --lr 0"
    for last in (9, 10):
        places = ("--load", "old", "--save", "old", "--train-data", TEXT)
        done = megalm("pretrain-gpt2", *flags.split(), *places, "--log-interval", 1, "--train-iters", last)
        assert done.returncode == 0, done.stderr
    (folder,) = (path.parent for path in tmp_path.glob("old/*/checkpoints"))
    assert curve(folder, "tokens") == [32, 64, 96] and curve(folder, "step")[0] == 8
    assert_close(tensors(folder), weights, rtol=0, atol=0)


@pytest.mark.parametrize("key", ["iteration", "transformer.final_layernorm.weight"])
def test_ranks_that_disagree_are_refused(tmp_path, key):
    write_older(tmp_path, 2)
    content = load_tensors(path := max(tmp_path.glob("7/*")))
    changed = {
        "iteration": content["iteration"],
        "module": {k: v.clone() for k, v in content["module"].items()},
    }
    (changed if key == "iteration" else changed["module"])[key] += 1
    torch.save(changed, path)
    with pytest.raises(UserError, match=f"different.*{key}"):
        _logits(tmp_path)


def test_what_other_libraries_allow_stays_inert_and_stays_allowed(tmp_path):
    classes = ast.stmt.__subclasses__()  # Many, since torch would pick by chance for each.
    torch.save(classes, path := tmp_path / "model.pt")
    with torch.serialization.safe_globals(classes):
        allowed = set(torch.serialization.get_safe_globals())
        loaded = load_tensors(path)
        assert len(loaded) == len(classes) and not set(loaded) & set(classes)
        os.truncate(path, 100)
        with pytest.raises(UserError, match="cannot be read"):
            load_tensors(path)
        assert set(torch.serialization.get_safe_globals()) == allowed


def test_missing_and_damaged_files_are_named(tmp_path):
    write_older(tmp_path, 4)
    files = sorted(tmp_path.glob("7/*"))
    for spoil, words in [
        (files[3].unlink, "split over 4"),
        (lambda: os.truncate(files[2], 5000), "mp_rank_02.* cannot be read"),
        (files[1].unlink, "some are missing"),
        (
            lambda: (tmp_path / "latest_checkpointed_iteration.txt").write_text("../x"),
            "an iteration or `release`",
        ),
    ]:
        spoil()
        with pytest.raises(UserError, match=words):
            _logits(tmp_path)
