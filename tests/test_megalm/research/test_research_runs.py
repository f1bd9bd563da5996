"""The research options in whole runs: on any layout, across a resume, and from other models."""

import json
import random

import pytest
import torch
from torch.testing import assert_close

import megalm as package
from data_utils.tokenization import load_tokenizer
from megalm.checkpoint import open_checkpoint
from megalm.convert import export_model
from megalm.runtime.errors import RunFailed, UserError
from tests.models import random_bart, random_tokens, whole_weights
from tests.runs import (
    OTHER_TEXT,
    SHARDED,
    TEXT,
    Poison,
    assert_same_run,
    curve,
    failure,
    merged,
    run,
    saved_steps,
    step_folder,
    tensors,
    toy_pairs,
)

ADAPTORS = {"adaptor_hidden": 8, "adaptor_residual": True}
# Each inner list holds options that exclude each other.
OPTIONS = [
    [
        {"model": {"lora_rank": 2}},
        {"model": {"ia3": True}},
        {"model": {"prompts": 3, "prompt_hidden": 8, "prompt_from_vocabulary": True}},
    ],
    [
        {"model": {"adaptors": "final", "adaptor_kronecker": 2, **ADAPTORS}},
        {
            "model": {
                "adaptors": "deep",
                "adaptor_parallel": True,
                "adaptor_tying": [1, 1],
                "adaptor_norm": True,
                **ADAPTORS,
            }
        },
        {"model": {"adaptors": "ffn", "adaptor_experts": 3, **ADAPTORS}},
    ],
    [
        {"model": {"experts": 3, "expert_hidden": 8}},
        {"model": {"embedding_rank": 16, "post_norm": True}},
        {"model": {"ffn_gates": 4}},
    ],
    [
        {"model": {"tying": [1, 1], "head_gates": True}},
        {"model": {"layer_drop": 0.3}},
        {"model": {"init": "depth_scaled_xavier"}},
    ],
    [
        {"model": {"positions": "xpos"}},
        {"model": {"positions": "alibi"}},
        {"model": {"positions": "sinusoidal"}},
    ],
    [
        {"model": {"learned_temperature": True, "output_bias": True}},
        {"loss": {"temperature": 2, "softmax_layers": [0, 1], "entropy_weight": 0.2}},
        {"optim": {"name": "adamw_rms", "lr": 0.05}},
    ],
    [
        {"loss": {"parent": "PARENT", "distill": ["cross_entropy", "hidden", "attention"]}},
        {"loss": {"ewc": 1e3, "ewc_batches": 2, "ewc_data": {"en": OTHER_TEXT}}},
        {"model": {"domains": 2}, "loss": {"domains": "DOMAINS", "reverse_domain_gradient": True}},
    ],
    [
        {},
        {"train": {"recompute": True}},
        {"model": {"train_only": ["cross_attention", "feed_forward", "params", "classifier"]}},
    ],
]
FOR_ENCODERS = [
    {"loss": {"contrastive": True}, "model": {"encoder_positions": "alibi_halves"}},
    {"model": {"wait_k": 3, "mixed_wait_k": True, "encoder_tying": [1, 1]}},
    {"loss": {"unify_encoder": True}, "model": {"causal_encoder": True}},
]


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """For each kind of model, the sections of a short run and its folder."""
    folder = tmp_path_factory.mktemp("plain")
    short = {"train": {"steps": 4, "eval_every": 4}}
    kinds = {
        "mbart": merged(toy_pairs(folder), short),
        "gpt2": merged({"data": {"train": [TEXT, OTHER_TEXT]}}, short),
    }
    for kind, sections in kinds.items():
        run(folder / kind, **sections)
    return {kind: (sections, folder / kind) for kind, sections in kinds.items()}


def _combination(plain, kind, picks):
    base, parent = plain[kind]
    chosen = [
        group[pick]
        for group, pick in zip([*OPTIONS, *[FOR_ENCODERS] * (kind == "mbart")], picks, strict=False)
    ]
    sections = merged(base, *chosen)
    loss, model = sections.get("loss", {}), sections["model"]
    names = ("en", "en-de") if kind == "mbart" else ("textwrap.py", "bisect.py")
    loss.update({"parent": str(parent)} if "parent" in loss else {})
    loss.update({"domains": dict(zip(names, "ab", strict=True))} if "domains" in loss else {})
    present = {
        "cross_attention": kind == "mbart",
        "params": "prompts" in model,
        "classifier": "domains" in model,
    }
    model["train_only"] = [part for part in model.get("train_only", ()) if present.get(part, True)]
    model.update({"prompt_from_vocabulary": False} if "embedding_rank" in model else {})
    return sections


COMBINATIONS = [
    *(("mbart", [pick] * 9) for pick in range(3)),
    *(
        (kind, random.Random(seed).choices(range(3), k=9))
        for seed, kind in enumerate(["mbart", "gpt2", "gpt2"])
    ),
]


@pytest.mark.parametrize(("kind", "picks"), COMBINATIONS, ids=lambda value: "".join(map(str, value)))
def test_options_keep_the_promise_resume_and_decode(plain, tmp_path, kind, picks):
    sections = _combination(plain, kind, picks)
    run(tmp_path / "one", **sections)
    run(tmp_path / "many", 2, 2, **merged(sections, {"train": {"stop_at": 2, "micro_batch": 3}}))
    run(tmp_path / "many", 2, **merged(sections, SHARDED["fsdp"]))
    assert_same_run(tmp_path / "many", tmp_path / "one")
    assert curve(tmp_path / "many", "valid_chrf") == curve(tmp_path / "one", "valid_chrf")
    export_model(tmp_path / "many", tmp_path / "out", format="megalm")
    models = [package.load(tmp_path / name) for name in ("one", "out")]
    texts = [
        m.translate("def f") if kind == "mbart" else m.generate("def f", greedy=True, max_new_tokens=5)
        for m in models
    ]
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("backend", "ranks", "picks"),
    [("zero3", 2, "210100011"), ("zero2", 2, "120001210"), ("ddp", 3, "222222112")],
)
def test_options_on_the_other_backends(plain, tmp_path, backend, ranks, picks):
    sections = _combination(plain, "mbart", map(int, picks))
    sections["model"]["encoder_tying"] = []
    run(tmp_path / "one", **sections)
    run(tmp_path / "many", ranks, **merged(sections, SHARDED.get(backend, {})))
    assert_same_run(tmp_path / "many", tmp_path / "one")


def _from(plain, *changes, kind="mbart"):
    return merged(plain[kind][0], {"model": {"init_from": str(plain[kind][1])}}, *changes)


@pytest.mark.parametrize("kind", ["mbart", "gpt2"])
def test_frozen_weights_stay_and_are_saved_once_and_merge_on_export(plain, tmp_path, kind):
    tuning = {
        "model": {"lora_rank": 2, "ia3": True, "train_only": ["lora_adapter", "ia3_adaptor"]},
        "optim": {"lr": 0.1},
    }
    run(
        folder := tmp_path / "run",
        2,
        **_from(plain, tuning, {"train": {"save_every": 2}}, SHARDED["fsdp"], kind=kind),
    )
    before, after = tensors(plain[kind][1]), tensors(folder)
    assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)
    with open_checkpoint(folder) as checkpoint:
        saved = [name for section in ("model", "optimizer") for name in checkpoint.manifest.tensors[section]]
    assert saved and all("lora_adapter" in name or "ia3_adaptor" in name for name in saved)
    assert len(list(folder.glob("frozen/step_*"))) == 1 and saved_steps(folder) == [2, 4]

    assert export_model(folder, tmp_path / "hf")["logit_error"] < 1e-5
    inputs = [random_tokens(2, 6)] * (1 + (kind == "mbart"))
    logits = [package.load(path).module(*inputs) for path in (folder, tmp_path / "hf", plain[kind][1])]
    assert_close(logits[0], logits[1], atol=1e-5, rtol=1e-4)
    assert not torch.allclose(logits[0], logits[2], atol=1e-3)
    (folder / "frozen").rename(folder / "gone")
    with pytest.raises(UserError, match="its frozen weights belong in"):
        package.load(folder)


def test_freezing_takes_transformers_names_and_refuses_what_it_cannot_do(plain, tmp_path):
    run(tmp_path, **_from(plain, {"model": {"train_only": ["encoder_attn.", "embed_positions"]}}))
    before = tensors(plain["mbart"][1])
    moved = [name for name, weight in tensors(tmp_path).items() if not weight.equal(before[name])]
    assert moved and all(".cross_attention." in name or "positions" in name for name in moved)
    for part, words in (("lora", "in no tensor's name"), ("q_proj", "one parameter")):
        assert words in failure(
            UserError, tmp_path / "other", **_from(plain, {"model": {"train_only": part}})
        )


def _start_of(folder, plain, *changes, ranks=1):
    run(
        folder,
        ranks,
        ranks,
        **_from(plain, {"optim": {"lr": 0}, "train": {"steps": 1, "eval_every": 0}}, *changes),
    )
    return tensors(folder)


def test_layers_are_remapped_and_parts_start_fresh(plain, tmp_path):
    old = tensors(plain["mbart"][1])
    new = _start_of(
        tmp_path / "a",
        plain,
        {"model": {"layers": 3}, "loading": {"layers": {1: 2, 3: 1}, "fresh": "encoder"}},
    )
    name = "blocks.{}.cross_attention.query.bias"
    assert [new[name.format(n)].equal(old[name.format(m)]) for n, m in ((0, 1), (2, 0))] == [True, True]
    assert not new[name.format(1)].any() and not new["encoder.final_norm.bias"].any()
    assert new["embedding.tokens.weight"].equal(old["embedding.tokens.weight"])
    new = _start_of(tmp_path / "b", plain, {"model": {"ffn_hidden": 8}, "loading": {"fresh": "embeddings"}})
    assert [
        new[n].any().item()
        for n in ("blocks.0.feed_forward.up.bias", "embedding.norm.bias", "final_norm.bias")
    ] == [0, 0, 1]
    assert "loading.partial" in failure(UserError, tmp_path / "c", **_from(plain, {"model": {"layers": 3}}))
    assert "has no layer 5" in failure(
        UserError, tmp_path / "c", **_from(plain, {"loading": {"layers": {1: 5}}})
    )


def test_rows_follow_their_tokens_to_a_new_tokenizer_and_into_prompts(plain, tmp_path):
    changes = {"data": {"tokenizer": "char"}, "loading": {"new_tokenizer": True}}
    changes["model"] = {"vocab_size": None, "prompts": 4, "prompt_hidden": 0, "prompt_from_vocabulary": True}
    new, old = (
        _start_of(tmp_path, plain, changes, ranks=2),
        tensors(plain["mbart"][1])["embedding.tokens.weight"],
    )
    vocabs, table = (
        [load_tokenizer(path / "tokenizer").vocab for path in (tmp_path, plain["mbart"][1])],
        new["embedding.tokens.weight"],
    )
    assert len(table) == len(vocabs[0]) < 100
    for token in ("a", "T", "</s>", "<2de>"):
        assert table[vocabs[0][token]].equal(old[vocabs[1][token]])
    assert all((table == row).all(1).any() for row in new["blocks.1.attention.prompt_params.key.table"])


def test_a_single_file_of_weights_is_read(tmp_path):
    theirs = random_bart("mbart", 266)
    weights = {f"module.{name}": weight for name, weight in theirs.state_dict().items()}
    torch.save({"model": weights, "optimizer": {"state": {}}, "ctr": 7}, tmp_path / "checkpoint")
    torch.save(theirs.state_dict(), tmp_path / "bare")
    load_tokenizer("byte", langs=["en", "de"]).save(tmp_path / "tokenizer")
    tokens, shape = random_tokens(2, 5), {"heads": 4, "encoder_heads": 2, "scale_embedding": True}
    for name in ("checkpoint", "bare"):
        ours = package.load(tmp_path / name, shape=shape, tokenizer=str(tmp_path / "tokenizer")).module
        assert_close(
            ours(tokens, tokens), theirs(tokens, decoder_input_ids=tokens).logits, atol=1e-4, rtol=1e-4
        )
    with pytest.raises(UserError, match="number of attention heads"):
        package.load(tmp_path / "bare")


@pytest.mark.parametrize("keys", [{}, {"experts": 2}])
def test_the_deploy_folder_follows_the_saves(plain, tmp_path, keys):
    saving = {"deploy": str(tmp_path / "deploy"), "at_start": True, "keep_every": 3, "keep_last": 0}
    run(
        tmp_path / "run",
        2,
        2,
        **merged(plain["mbart"][0], {"model": keys, "checkpoint": saving, "train": {"save_every": 2}}),
    )
    assert saved_steps(tmp_path / "run") == [0, 2, 3, 4]
    assert json.loads((tmp_path / "deploy/config.json").read_text()).get("model_type") == (
        None if keys else "mbart"
    )
    deployed = whole_weights(package.load(tmp_path / "deploy").module)
    assert_close(deployed, tensors(step_folder(tmp_path / "run", 4)), rtol=0, atol=0)


def test_the_deploy_folder_overwrites_nothing_else_and_step_0_binds_nobody(plain, tmp_path):
    sections = merged(
        plain["gpt2"][0], {"checkpoint": {"deploy": str(tmp_path / "deploy"), "at_start": True}}
    )
    failure(RunFailed, tmp_path / "run", callbacks=[Poison([1])], guard={"max_rollbacks": 0}, **sections)
    assert saved_steps(tmp_path / "run") == [0]
    (mine := tmp_path / "deploy/model_best.safetensors").write_text("mine")
    run(tmp_path / "run", **merged(sections, {"model": {"hidden": 16}}))
    assert mine.exists() and package.load(tmp_path / "deploy").config.hidden == 16
    for changes in (
        {"loss": {"parent": str(mine.parent)}},
        {"checkpoint": {"deploy": str(tmp_path / "run")}},
    ):
        assert "overwrite" in failure(UserError, tmp_path / "other", **merged(sections, changes))


def test_a_branch_with_other_data_to_remember_weighs_its_parameters_anew(plain, tmp_path):
    for name, path, start in (("a", TEXT, None), ("b", TEXT, "a"), ("c", OTHER_TEXT, "a")):
        loss = {"ewc": 1, "ewc_batches": 1, "ewc_data": {"old": path}}
        branch = {"run": {"resume_from": str(tmp_path / start)}, "train": {"steps": 5}} if start else {}
        run(tmp_path / name, **merged(plain["gpt2"][0], {"loss": loss}, branch))
    assert curve(tmp_path / "b", "loss/ewc")[0] > curve(tmp_path / "c", "loss/ewc")[0] == 0
