"""Every axis, alone and with others, gives the one-process run or is refused. The manual's table is the test's."""

import random
import re
from collections import Counter
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from megalm.runtime.errors import UserError
from megalm.training.run import check_run, train
from tests.models import MANY_OPTIONS
from tests.ranks import on_ranks
from tests.runs import (
    SHARDED,
    WHOLE_TABLE,
    assert_same_run,
    by_default_without,
    curve,
    merged,
    run,
    tiny,
    toy_pairs,
    traced_only,
)

SHORT = {"train": {"steps": 3, "eval_every": 3, "eval_samples": 3, "micro_batch": 2}}
EXPERTS = {"model": {"experts": 4, "expert_hidden": 16, "activation_dropout": 0.1}}
MODELS = {
    "GPT-2": {"model": {"layers": 4}},
    "Llama": {"model": {"arch": "llama", "layers": 4, "kv_heads": 2, "ffn_hidden": 48, "qk_norm": True}},
    "mBART": {"model": {"encoder_layers": 2}, "translate": {"max_length": 0.2}},
    "Transformer-XL": {"model": {"arch": "transformer_xl", "layers": 4}},
}


class Cell(NamedTuple):
    model: str
    ranks: int
    keys: str
    outcome: str


def table():
    """Each cell of the manual's table, with the ranks and the keys of its row."""
    text = (
        (Path(__file__).parents[3] / "docs" / "parallelism.md").read_text().split("## What runs together")[1]
    )
    header, _, *lines = re.search(r"(^\|.*\n)+", text, re.M)[0].splitlines()
    models = [name.strip() for name in header.split("|")[3:-1]]
    for line in lines:
        ranks, keys, *outcomes = (text.strip(" `") for text in line.split("|")[1:-1])
        for model, outcome in zip(models, outcomes, strict=True):
            yield Cell(model, int(ranks), keys, outcome)


def pairs_of(cell):
    """Each pair of the cell's features, which are its model and the keys of its row. The row counts as one too."""
    features = {cell.model, *re.sub(r"=\d+", "", cell.keys).split()}
    return {*combinations(sorted(features), 2), (cell.ranks, cell.keys)}


def all_pairs_cover(cells):
    """A cheap subset of `cells` with every pair that they have: the best of some seeded, greedy attempts."""
    pairs, draw = {cell: pairs_of(cell) for cell in cells}, random.Random(0)

    def attempt():
        kept = list(cells)
        counts = Counter(pair for cell in cells for pair in pairs[cell])
        for cell in draw.sample(cells, len(cells)):
            if all(counts[pair] > 1 for pair in pairs[cell]):
                kept.remove(cell)
                counts.subtract(pairs[cell])
        return kept

    return min((attempt() for _ in range(200)), key=lambda kept: sum(cell.ranks for cell in kept))


RUNS = [cell for cell in table() if cell.outcome == "same"]
REFUSALS = [cell for cell in table() if cell not in RUNS]  # They start no rank, so all of them are checked.
CHOSEN_RUNS = RUNS if WHOLE_TABLE else all_pairs_cover(RUNS)


def sections(keys):
    """Of a row. `experts` and `capacity_factor` are the model's, and the rest are in the parallel section."""
    parallel = {key: yaml.safe_load(value) for key, value in (pair.split("=") for pair in keys.split())}
    capacity = {"model": {"capacity_factor": parallel.pop("capacity_factor", None)}}
    return merged(EXPERTS, capacity) if parallel.pop("experts", None) else {}, {"parallel": parallel}


def run_on(folder, ranks, *layers, **options):
    own = merged(*layers)
    return run(folder, ranks, own.get("parallel", {}).get("tensor", 1), **own, **options)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """The sections of a model, and the folder of their run in one process."""
    pairs, folders = toy_pairs(tmp_path_factory.mktemp("pairs")), {}

    def get(model, *layers):
        own = merged(pairs if model == "mBART" else {}, SHORT, MODELS[model], *layers)
        if repr(own) not in folders:
            folders[repr(own)] = tmp_path_factory.mktemp("one")
            run(folders[repr(own)], **own)
        return own, folders[repr(own)]

    return get


def test_the_chosen_cells_cover_every_row_and_every_pair_of_features():
    assert {pair for cell in CHOSEN_RUNS for pair in pairs_of(cell)} == set().union(*map(pairs_of, RUNS))
    assert {cell.keys for cell in CHOSEN_RUNS} == {cell.keys for cell in RUNS}
    for model, feature in product(("GPT-2", "Llama", "mBART"), ("sequence", "interleave", "context", "fsdp")):
        assert any(cell.model == model and feature in cell.keys for cell in CHOSEN_RUNS)


@pytest.mark.parametrize(
    Cell._fields,
    [pytest.param(*cell, id=f"{cell.ranks} {cell.keys}: {cell.model}") for cell in CHOSEN_RUNS + REFUSALS],
)
def test_the_table(one_process, tmp_path, model, ranks, keys, outcome):
    experts, layout = sections(keys)
    own, reference = one_process(model, experts)
    if outcome != "same":
        with pytest.raises(UserError, match=outcome.removeprefix("refused: ")):
            check_run(tiny(tmp_path, **merged(own, layout)), ranks)
        return
    run_on(tmp_path, ranks, own, layout)
    assert_same_run(tmp_path, reference)
    assert curve(tmp_path, "valid_chrf") == curve(reference, "valid_chrf")
    for key in ("count/examples", "count/source_tokens", "count/target_tokens"):
        assert curve(tmp_path, key) == curve(reference, key)


@pytest.mark.parametrize(
    ("model", "experts", "optimizer"),
    [("GPT-2", {}, "adamw"), ("mBART", {}, "muon"), ("Llama", EXPERTS, "adafactor")],
)
def test_a_run_moves_through_the_layouts_for_20_steps(one_process, tmp_path, model, experts, optimizer):
    own, reference = one_process(
        model,
        experts,
        {"train": {"steps": 20, "eval_every": 20, "micro_batch": 4}, "optim": {"name": optimizer}},
    )
    third = {"expert": 2, "backend": "fsdp"} if experts else {"context": 2, "backend": "fsdp"}
    legs = [
        (4, {"tensor": 2, "sequence": True, "pipeline": 2}),
        (2, third),
        (2, {"pipeline": 2, "interleave": 2}),
    ]
    for stop, (ranks, parallel) in zip((5, 10, 15, None), [*legs, (1, {})], strict=True):
        run_on(tmp_path, ranks, own, {"parallel": parallel, "train": {"stop_at": stop}})
    assert_same_run(tmp_path, reference)


def test_a_pipeline_resumes_bit_for_bit(tmp_path):
    layout = {"parallel": {"pipeline": 2, "expert": 2}}
    run_on(tmp_path / "whole", 4, SHORT, EXPERTS, layout)
    for stop in (1, None):
        run_on(tmp_path / "broken", 4, SHORT, EXPERTS, layout, {"train": {"stop_at": stop}})
    assert_same_run(tmp_path / "broken", tmp_path / "whole", tolerance=0)


def _without(layer, *keys):
    return {
        name: {key: value for key, value in own.items() if key not in keys} for name, own in layer.items()
    }


SEQUENCE, CONTEXT = {"tensor": 2, "sequence": True}, {"context": 2}
PIPELINE = {"pipeline": 2, "interleave": 2}
GATHER, ZERO_BUBBLE, OVERLAP = (
    CONTEXT | {"context_all_gather": 2},
    {"schedule": "zero_bubble"},
    {"overlap": True},
)
BIASES = {
    "positions": "buckets",
    "encoder_positions": "alibi_learned",
    "post_norm": True,
    "embedding_rank": 8,
}
BIASED = {"model": BIASES | {"adaptors": "final", "adaptor_hidden": 4}}
DOCUMENTS = {"data": {"samples": "document", "seq_len": 48}}
RESETS = {"data": {"reset_positions": True, "reset_attention": True}, "train": {"label_smoothing": 0.1}}
ONE_HEAD = {"model": {"heads": 1, "kv_heads": 1, "dropout": 0.1}, "data": {"seq_len": 21}}
ATTENTION = {
    "model": {
        "sliding_window": 5,
        "full_attention_every": 2,
        "attention_sinks": True,
        "attention_softcap": 0.5,
        "qk_norm": False,
    },
    "optim": {"name": "muon", "qk_clip": 0.5},
}
DEEPSEEK = {
    "model": {
        "qk_norm": False,
        "kv_heads": 4,
        "kv_lora_rank": 8,
        "rope_head_size": 4,
        "shared_experts": 1,
        "mtp_layers": 1,
    }
}
TOKENWISE = _without(MANY_OPTIONS, "prompts", "prompt_hidden", "capacity_factor", "contrastive")
OPTIONS = {
    "many, sequence": ("mBART", MANY_OPTIONS, 2, SEQUENCE | OVERLAP),
    "many, pipeline": (
        "mBART",
        _without(MANY_OPTIONS, "softmax_layers", "contrastive"),
        2,
        PIPELINE | ZERO_BUBBLE,
    ),
    "many, context": ("mBART", TOKENWISE, 2, CONTEXT),
    "many, experts": ("mBART", MANY_OPTIONS, 3, {"expert": 3}),
    "biases, all three": ("mBART", BIASED, 8, SEQUENCE | CONTEXT | PIPELINE),
    "tied blocks": ("GPT-2", {"model": {"tying": [1, 2, 2, 1]}}, 4, {"pipeline": 4}),
    "frozen": ("GPT-2", {"model": {"lora_rank": 2, "train_only": ["lora"]}}, 2, PIPELINE),
    "documents": ("Llama", DOCUMENTS, 4, CONTEXT | PIPELINE),
    "tied blocks, zero bubble": ("GPT-2", {"model": {"tying": [1, 2, 2, 1]}}, 4, PIPELINE | ZERO_BUBBLE),
    "more context ranks than heads": ("Llama", merged(RESETS, ONE_HEAD), 3, {"context": 3}),
    "all-gather with every option of attention": (
        "Llama",
        ATTENTION,
        4,
        {"context": 4, "context_all_gather": 2},
    ),
    "all-gather with MLA and experts": ("Llama", merged(EXPERTS, DEEPSEEK), 2, GATHER | {"expert": 2}),
    "resets": ("GPT-2", RESETS, 4, SEQUENCE | CONTEXT),
    "selective experts": ("GPT-2", merged(EXPERTS, {"train": {"recompute": "selective"}}), 2, {"expert": 2}),
    "no memory": ("Transformer-XL", {"model": {"memory": 0}}, 4, SEQUENCE | PIPELINE),
}
OPTIONS = by_default_without(OPTIONS, "biases, all three", "tied blocks")


@pytest.mark.parametrize(("model", "options", "ranks", "parallel"), OPTIONS.values(), ids=OPTIONS)
def test_options_keep_the_promise(one_process, tmp_path, model, options, ranks, parallel):
    own, reference = one_process(model, options)
    run_on(tmp_path, ranks, own, {"parallel": parallel})
    assert_same_run(tmp_path, reference)


SETTINGS = {
    "selective": (1, {"train": {"recompute": "selective"}}),
    "selective, split": (4, {"train": {"recompute": "selective"}, "parallel": SEQUENCE | CONTEXT}),
    "full, split": (
        4,
        {
            "train": {"recompute": True, "recompute_layers": 2},
            "parallel": SEQUENCE | OVERLAP | ZERO_BUBBLE | {"pipeline": 2},
        },
    ),
    "default micro-batches": (2, {"train": {"micro_batch": None}, "parallel": {"pipeline": 2}}),
    "one micro-batch": (4, {"train": {"micro_batch": 8}, "parallel": {"pipeline": 4}}),
    "uneven micro-batches": (2, {"train": {"micro_batch": 3}, "parallel": PIPELINE}),
    "a filler": (6, {"train": {"micro_batch": 2}, "parallel": PIPELINE}),
    "zero bubble, one micro-batch": (
        4,
        {"train": {"micro_batch": 8}, "parallel": ZERO_BUBBLE | {"pipeline": 4}},
    ),
    "zero bubble, a filler": (6, {"train": {"micro_batch": 2}, "parallel": PIPELINE | ZERO_BUBBLE}),
    "all-gather, recomputed": (2, {"train": {"recompute": True}, "parallel": GATHER}),
    "hybrid": (8, merged(SHARDED["hsdp"], {"parallel": PIPELINE})),
    "kept weights": (4, {"parallel": PIPELINE | {"backend": "fsdp"}, "fsdp": {"sharding": "grad_op"}}),
    "offload": (4, {"parallel": {"pipeline": 2, "backend": "fsdp"}, "fsdp": {"offload": True}}),
}
SETTINGS = by_default_without(SETTINGS, "hybrid", "a filler", "one micro-batch")


@pytest.mark.parametrize(("ranks", "settings"), SETTINGS.values(), ids=SETTINGS)
def test_settings_keep_the_promise(one_process, tmp_path, ranks, settings):
    own, reference = one_process("GPT-2", {})
    run_on(tmp_path, ranks, own, settings)
    assert_same_run(tmp_path, reference)


def _train_traced(config):
    """Each block as one graph. Making machine code of it takes a minute, and test_layouts.py does that."""
    with traced_only() as graphs:
        train(config)
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "parallel", [SEQUENCE | CONTEXT, SEQUENCE | GATHER | OVERLAP], ids=["plain", "gathered"]
)
def test_blocks_compile_with_split_sequences(one_process, tmp_path, parallel):
    own, reference = one_process("GPT-2", {})
    settings = {
        "train": {"compile": True, "recompute": "selective", "eval_every": 0},
        "parallel": parallel,
    }
    on_ranks(4, _train_traced, tiny(tmp_path, **merged(own, settings)))
    assert curve(tmp_path, "grad_norm") == pytest.approx(curve(reference, "grad_norm"), rel=1e-4)


@pytest.mark.parametrize(("precision", "backend"), [("fp16", "ddp"), ("bf16", "fsdp")])
def test_half_precision_in_a_pipeline_stays_near(one_process, tmp_path, precision, backend):
    own, reference = one_process("GPT-2", EXPERTS)
    parallel = SEQUENCE | {"pipeline": 2, "expert": 2, "backend": backend}
    run_on(tmp_path, 8, own, {"train": {"precision": precision}, "parallel": parallel})
    assert_near = pytest.approx(curve(reference) + curve(reference, "grad_norm"), rel=0.05)
    assert curve(tmp_path) + curve(tmp_path, "grad_norm") == assert_near


def test_states_that_autocast_leaves_half_pass_through_a_pipeline(one_process, tmp_path):
    own, reference = one_process("Llama", {"model": {"embedding_rank": 8}, "train": {"precision": "bf16"}})
    run_on(tmp_path, 2, own, {"parallel": {"pipeline": 2}})
    assert_same_run(tmp_path, reference, tolerance=0.05)


@pytest.mark.parametrize(
    ("ranks", "changes", "message"),
    [
        (4, {"parallel": {"tensor": 2, "pipeline": 3}}, r"tensor x parallel.pipeline is 6.*4 rank"),
        (3, {"parallel": {"pipeline": 3}}, "3 stages, and the model has only 2"),
        (2, {"parallel": {"pipeline": 2, "stage_layers": [1, 2]}}, "2 numbers.*add up to 2"),
        (8, {"parallel": {"context": 8, "context_all_gather": 1}}, r"\(8\) must divide model.heads"),
        (8, {"parallel": {"context": 8}, "model": {"positions": "alibi"}}, r"must divide model.heads.*alibi"),
        (2, {"parallel": GATHER, "data": {"samples": "stream"}}, "cannot be used with data.samples=stream"),
        (2, {"parallel": GATHER, "model": {"arch": "qwen3_next"}}, "cannot be used with linear attention"),
        (4, {"parallel": {"context": 4, "context_all_gather": 3}}, r"\(3\) must divide parallel.context"),
        (2, {"parallel": CONTEXT, "data": {"seq_len": 15}}, r"cut in 2.*data.seq_len \(15\)"),
        (2, {"parallel": {"expert": 2}}, "model.experts, which is 0"),
        (3, {"parallel": {"expert": 2}, **EXPERTS}, "3 data-parallel"),
        (2, {"parallel": {"pipeline": 2}, "loss": {"softmax_layers": [1]}}, "loss.softmax_layers"),
        (2, {"parallel": {"pipeline": 2}, "model": {"train_only": ["final_norm"]}}, "nothing to train"),
        (2, {"parallel": {"expert": 2}, "optim": {"name": "adamw_8bit"}, **EXPERTS}, "parallel.expert=1"),
        (2, {"parallel": CONTEXT, "model": {"prompts": 2}}, "model.prompts"),
    ],
)
def test_what_cannot_run_is_refused_before_any_rank_starts(tmp_path, ranks, changes, message):
    with pytest.raises(UserError, match=message):
        check_run(tiny(tmp_path, **changes), ranks)
