"""Faults that users of similar frameworks report in models, their data and their saves."""

import math
import shutil
from itertools import combinations
from typing import get_args
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from data_utils.tokenization import load_tokenizer
from megalm.checkpoint import pieces
from megalm.config import ModelConfig
from megalm.inference import Translator
from megalm.nn import AttentionMask
from megalm.runtime.errors import UserError
from megalm.training import Callback
from megalm.training.run import train
from tests.models import MBART, XL, random_model, random_tokens, whole_weights
from tests.ranks import on_ranks
from tests.runs import (
    FSDP,
    At,
    Poison,
    assert_same_run,
    curve,
    events,
    failure,
    merged,
    run,
    saved_steps,
    tensors,
    tiny,
    toy_pairs,
)

SHORT = {"train": {"steps": 2, "eval_every": 0}}
PLUGINS = {"prompts": 2, "prompt_hidden": 4, "adaptors": "deep", "adaptor_hidden": 4}
TOKENS = random_tokens(8, 12)


def test_what_a_kill_leaves_of_a_save_does_not_block_the_restart(tmp_path):
    write, live, left = pieces._write_file, tmp_path / "live", tmp_path / "left"
    sections = {"train": {"steps": 4, "save_every": 2, "eval_every": 0}, "checkpoint": {"background": False}}

    def copying(folder, *arguments):
        if folder.name == "optimizer" and saved_steps(live) == [2] and not left.exists():
            shutil.copytree(live, left)
        return write(folder, *arguments)

    with mock.patch.object(pieces, "_write_file", copying):
        train(tiny(live, **sections))
    assert saved_steps(left) == [2] and len(list(left.glob("checkpoints/*/model"))) == 2
    run(left, 2, **sections)
    assert_same_run(left, live)
    assert saved_steps(left) == [2, 4] and len(list(left.glob("checkpoints/*/model"))) == 2


def test_a_run_folder_that_is_a_file_is_refused(tmp_path):
    (path := tmp_path / "file").write_text("mine")
    assert str(path) in failure(UserError, path, 2) and path.read_text() == "mine"


@torch.no_grad()
def test_transformer_xl_drops_out_its_embeddings_once():
    model, seen = random_model(**XL, dropout=0.5).train(), []
    model.blocks[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(TOKENS)
    kept = seen[0] != 0
    assert float(kept.float().mean()) == pytest.approx(0.5, abs=0.05)
    assert_close(seen[0][kept], 2 * model.embedding.look_up(TOKENS)[kept])


def test_transformer_xl_tells_distances_256_and_257_apart_in_bf16():
    scheme = random_model(**XL | {"attention_span": 258}).to(torch.bfloat16).embedding.positions
    farthest, before = scheme.metadata(torch.arange(258)[None], 258, AttentionMask(), None).position_tables[
        0
    ][:2]
    angles = [257 / 10000 ** (n / 16) for n in range(16)]
    assert_close(farthest, torch.tensor([*map(math.sin, angles), *map(math.cos, angles)]).bfloat16())
    assert not torch.equal(farthest, before)


def _fill_with_twos(loop):
    for shard in loop.backend.state().shards["model"]:
        shard.tensor.fill_(2)
    loop.backend.adopt()


def test_weight_decay_spares_the_norms_of_every_option(tmp_path):
    changes = {
        "model": {**PLUGINS, "prompt_norm": True, "adaptor_norm": True, "qk_norm": True},
        "optim": {"lr": 0.1, "schedule": "constant", "warmup_steps": 0},
    }
    callbacks = [Poison([1, 2], factor=0), At([1], _fill_with_twos)]
    run(tmp_path / "run", callbacks=callbacks, **merged(toy_pairs(tmp_path), SHORT, changes))
    weights = tensors(tmp_path / "run")
    for place in ("embedding.norm", "adaptor_layers", "prompt_params", "cross_attention"):
        assert any(place in name and "norm" in name for name in weights), place
    for name, value in weights.items():
        assert_close(value, torch.full_like(value, 2 if "norm" in name or "bias" in name else 1.98), msg=name)


@pytest.mark.parametrize("positions", ["alibi", "xpos"])
def test_recomputation_keeps_adaptors_prompts_and_positions(tmp_path, positions):
    model = {"model": {**PLUGINS, "positions": positions, "init_std": 0.3}}
    for name, recompute in (("plain", False), ("recomputed", True)):
        run(tmp_path / name, **merged(toy_pairs(tmp_path), SHORT, model, {"train": {"recompute": recompute}}))
    assert_same_run(tmp_path / "recomputed", tmp_path / "plain", tolerance=1e-5)


def _change_prompts(model):
    for name, weight in whole_weights(model).items():
        if "prompt_params" in name and name.endswith(".table"):
            weight.neg_()


def _change_prompts_of(loop):
    _change_prompts(loop.backend.model)


def test_prompts_apply_in_validation_and_scoring(tmp_path):
    prompts = {"prompts": 3, "prompt_hidden": 0}
    translator = Translator(random_model(**MBART, **prompts), load_tokenizer("byte", langs=["en", "de"]))
    ((before, _),) = translator.score([("ab", "cd")], "en", "de")
    _change_prompts(translator.module)
    assert abs(translator.score([("ab", "cd")], "en", "de")[0][0] - before) > 1e-3

    still = {"model": prompts | {"init_std": 0.3}, "optim": {"lr": 0}, "train": {"steps": 2, "eval_every": 2}}
    sections = merged(toy_pairs(tmp_path), still, {"data": {"parallel": []}})
    run(tmp_path / "kept", **sections)
    run(tmp_path / "changed", callbacks=[At([1], _change_prompts_of)], **sections)
    (kept,), (changed,) = (curve(tmp_path / name, "valid_loss") for name in ("kept", "changed"))
    assert abs(kept - changed) > 1e-3


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("factor", ["rules", "weight"])
@torch.no_grad()
def test_kronecker_matrices_follow_their_factors(training, factor):
    used, fresh = (
        random_model(adaptors="ffn", adaptor_hidden=8, adaptor_kronecker=2, adaptor_dropout=0).train(training)
        for _ in range(2)
    )
    before = used(TOKENS)
    for model in (used, fresh):
        whole_weights(model)[f"adaptor_layers.feed_forward.0.down.0.{factor}"].neg_()
    assert torch.equal(used(TOKENS), fresh(TOKENS)) and not torch.allclose(used(TOKENS), before)


@torch.no_grad()
def test_each_adaptor_activation_gives_a_model_of_its_own():
    names = get_args(ModelConfig.model_fields["adaptor_activation"].annotation)
    logits = {
        name: random_model(adaptors="ffn", adaptor_hidden=8, adaptor_activation=name)(TOKENS)
        for name in names
    }
    assert len(names) > 3 and not [(a, b) for a, b in combinations(names, 2) if logits[a].equal(logits[b])]


def _units_fetched_ahead(config):
    from torch.distributed.fsdp import FSDPModule

    ask = FSDPModule.set_modules_to_forward_prefetch
    with mock.patch.object(FSDPModule, ask.__name__, autospec=True, side_effect=ask) as asked:
        train(config)
    return max(len(call.args[1]) for call in asked.call_args_list)


def test_prefetching_reaches_fsdp(tmp_path):
    config = tiny(tmp_path, parallel=FSDP, fsdp={"prefetch": 2}, **SHORT)
    assert on_ranks(2, _units_fetched_ahead, config) == [2, 2]


class _Examples(Callback):
    def start(self, loop):
        self.batches = [batch for step in range(1, 13) for batch in loop.task.micro_batches(step)]


def test_examples_are_noised_once_and_blank_lines_are_none(tmp_path):
    lines = [" ".join(f"{letter}{n}" for n in range(3 + size)) for size, letter in enumerate("abcdefg")]
    sections = toy_pairs(tmp_path)
    (tmp_path / "en").write_text("\n\n \n".join(lines) + "\n")
    changes = {"data": {"parallel": [], "split": None}, "train": {"global_tokens": 90, "steps": 1}}
    train(tiny(tmp_path / "run", **merged(sections, SHORT, changes)), callbacks=[seen := _Examples()])
    tokenizer = load_tokenizer(tmp_path / "run/tokenizer")
    sources, targets = (
        [tokenizer.decode(row[row >= 0].tolist()) for batch in seen.batches for row in batch[side]]
        for side in ("source", "labels")
    )
    assert any("[MASK]" in source for source in sources)
    assert set(targets) == {f"{line}</s>" for line in lines} and len(set(targets[:7])) == 7


def test_histograms_leave_out_missing_gradients(tmp_path):
    sections = merged(SHORT, {"model": {"train_only": ["feed_forward"]}, "train": {"histogram_every": 1}})
    run(tmp_path, callbacks=[Poison([2], parameter="blocks.0.feed_forward.up.weight")], **sections)
    tags = [
        (event.step, value.tag) for event in events(tmp_path / "tensorboard") for value in event.summary.value
    ]
    gradients = [(step, tag) for step, tag in tags if tag.startswith("gradients.")]
    assert gradients and all(step == 1 and "feed_forward" in tag for step, tag in gradients)
    assert (2, "weights.blocks.0.feed_forward.up.weight") in tags


def test_a_distilled_bart_parent_has_its_own_weights(tmp_path):
    sections, folder = merged(toy_pairs(tmp_path), SHORT, {"model": {"arch": "bart"}}), tmp_path / "parent"
    train(tiny(folder, **sections))
    child = tiny(
        tmp_path / "child", **merged(sections, {"run": {"seed": 1}, "loss": {"parent": str(folder)}})
    )
    teachers = []
    train(child, callbacks=[At([1], lambda loop: teachers.append(loop.task.objective.losses[-1].teacher))])
    assert_close(whole_weights(teachers[0]), tensors(folder), rtol=0, atol=0)
