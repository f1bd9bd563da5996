"""`model.arch: transformers`, against transformers itself and against one process."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import megalm
from data_utils.tokenization import load_tokenizer
from megalm.cli import plan
from megalm.config import dump_config
from megalm.convert import export_model, open_model
from megalm.inference import LanguageModel
from megalm.runtime.errors import UserError
from megalm.tasks import make_task
from megalm.training.run import set_up_afresh, train, with_whole_shape
from megalm.training.run.build import build_model
from tests.runs import (
    FSDP,
    assert_same_run,
    curve,
    failure,
    merged,
    rows,
    run,
    short_documents,
    step_folder,
    tensors,
    tiny,
)

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 264}
SHORT = {"train": {"steps": 4, "global_batch": 4, "eval_every": 4, "eval_samples": 4, "save_every": 2}}
EXPERTS = {"num_local_experts": 4, "intermediate_size": 16, "router_aux_loss_coef": 0.1}


def wrapped(kind, fields=None, **keys):
    options = {"model_type": kind, "config": fields or {}}
    return merged(SHORT, {"model": {"arch": "transformers", "arch_options": options, "dropout": 0, **keys}})


def published(folder, kind, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def first_batch(config):
    setup = set_up_afresh(config)
    task = make_task(setup.config, setup.corpora, torch.device("cpu"))
    (batch,) = task.micro_batches(1)
    task.close()
    return batch


@pytest.mark.parametrize("case", ["tied with dropout", "experts on packed documents"])
def test_any_layout_and_a_resume_give_the_one_process_run(case, tmp_path):
    sections = wrapped("opt", dropout=0.1, tie_embeddings=True, ffn_hidden=48)
    if "experts" in case:
        sections = wrapped("granitemoe", EXPERTS) | {"data": short_documents(tmp_path)}
    run(tmp_path / "one", **sections)
    assert not any("lm_head" in name for name in tensors(tmp_path / "one")) or "experts" in case
    fsdp = {"parallel": FSDP, "train": {"recompute": True}}
    for name, layouts in {"a": ({}, fsdp), "b": (fsdp, {"train": {"micro_batch": 1}})}.items():
        run(tmp_path / name, 2, **merged(sections, layouts[0], {"train": {"stop_at": 2}}))
        run(tmp_path / name, 2, **merged(sections, layouts[1]))
        assert_same_run(tmp_path / name, tmp_path / "one")


def test_fsdp_refuses_uneven_batches_whose_samples_run_one_by_one(tmp_path):
    sections = merged(wrapped("opt", dropout=0.1, ffn_hidden=8), {"train": {"global_batch": 3}})
    assert "a multiple of 2" in failure(UserError, tmp_path, 2, parallel=FSDP, **sections)


def test_recomputation_runs_each_block_again(tmp_path):
    config = tiny(tmp_path, **merged(wrapped("falcon"), {"train": {"recompute": True}}))
    model, calls = build_model(with_whole_shape(config), torch.device("cpu")).train(), []
    model.allocate("cpu", seed=0)
    model.all_blocks()[0].self_attention.register_forward_pre_hook(lambda *_: calls.append(1))
    model(torch.arange(8).view(1, 8)).sum().backward()
    assert len(calls) == 2


def test_bf16_follows_fp32_on_both_backends(tmp_path):
    sections = wrapped("falcon", tie_embeddings=True)
    run(tmp_path / "fp32", **sections)
    for backend in ("ddp", "fsdp"):
        half = {"train": {"precision": "bf16"}, "parallel": {"backend": backend}}
        run(tmp_path / backend, 2, **merged(sections, half))
        assert_same_run(tmp_path / backend, tmp_path / "fp32", 0.03)


@pytest.mark.parametrize(
    ("kind", "fields", "keys"),
    [
        ("gptj", {"rotary_dim": 4}, {}),
        ("mamba", {"state_size": 4}, {"heads": 12, "tie_embeddings": True}),
        ("granitemoe", EXPERTS, {}),
    ],
)
def test_the_first_step_is_that_of_transformers_on_the_export(kind, fields, keys, tmp_path):
    sections = merged(
        wrapped(kind, fields, **keys), {"train": {"steps": 1}, "checkpoint": {"at_start": True}}
    )
    config = tiny(tmp_path / "run", **sections)
    train(config)
    assert export_model(step_folder(tmp_path / "run", 0), tmp_path / "hf")["logit_error"] < 1e-5
    theirs, batch = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), first_batch(config)
    losses = []
    for tokens, labels in zip(batch["tokens"], batch["labels"], strict=True):
        output = theirs(tokens[None], **({"output_router_logits": True} if fields is EXPERTS else {}))
        losses.append(F.cross_entropy(output.logits[0], labels) + 0.1 * output.get("aux_loss", 0))
    (loss := torch.stack(losses).mean()).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in theirs.parameters()])
    ours = [curve(tmp_path / "run", key)[0] for key in ("loss", "grad_norm")]
    assert ours == pytest.approx([loss.item(), norm.item()], rel=1e-5)

    fresh = dict(transformers.AutoModelForCausalLM.from_config(theirs.config).named_parameters())
    for name, weight in theirs.named_parameters():  # The initial values have transformers' distribution.
        assert_close(weight.square().mean().sqrt(), fresh[name].square().mean().sqrt(), rtol=0.3, atol=0)


def test_a_published_folder_is_trained_scored_and_written_back(tmp_path):
    """Its files hold each expert on its own, and its modules stack them."""
    fields = {"num_key_value_heads": 2, "intermediate_size": 16, "num_local_experts": 4}
    theirs = published(tmp_path / "source", "phimoe", router_jitter_noise=0.0, **fields)
    export_model(tmp_path / "source", tmp_path / "imported", format="megalm")
    export_model(tmp_path / "imported", tmp_path / "back")
    source, back = (load_file(tmp_path / name / "model.safetensors") for name in ("source", "back"))
    assert_close(back, source, rtol=0, atol=0)

    model = megalm.load(tmp_path / "source", tokenizer="byte")
    ids = torch.tensor([model.tokenizer.encode("To be, or not")])
    assert model.perplexity("To be, or not")["loss"] == pytest.approx(theirs(ids, labels=ids).loss.item())
    with pytest.raises(UserError, match="megalm export"):
        model.generate("To be")


def test_a_run_starts_from_published_weights_and_may_change_a_field(tmp_path):
    theirs = published(tmp_path / "source", "bloom", hidden_dropout=0.5)
    edit_config(
        tmp_path / "source", attn_implementation="someone/kernel", auto_map={"AutoModel": "own.Model"}
    )
    (tmp_path / "source" / "own.py").write_text("raise SystemExit")
    model = {"init_from": str(tmp_path / "source"), "vocab_size": 264, "dropout": 0}
    config = tiny(tmp_path / "run", **SHORT, model=model)
    train(config)
    batch = first_batch(config)
    expected = F.cross_entropy(theirs(batch["tokens"]).logits.transpose(1, 2), batch["labels"])
    assert curve(tmp_path / "run")[0] == pytest.approx(expected.item(), rel=1e-5)

    model |= {"arch": "transformers", "arch_options": {"config": {"layer_norm_epsilon": "1e-3"}}}
    run(tmp_path / "changed", 2, **SHORT, model=model, parallel=FSDP)
    export_model(tmp_path / "changed", tmp_path / "hf")
    written = json.loads((tmp_path / "hf" / "config.json").read_text())
    assert (written["layer_norm_epsilon"], written["hidden_dropout"], written["n_head"]) == (1e-3, 0, 4)
    assert not {"auto_map", "attn_implementation"} & written.keys()


def test_a_native_family_is_used_unless_transformers_is_asked_for(tmp_path):
    theirs, tokens = published(tmp_path, "gpt2", n_positions=16), torch.arange(16).view(2, 8)
    for shape, arch in (({}, "gpt2"), ({"arch": "transformers"}, "transformers")):
        with open_model(tmp_path, shape=shape) as stored:
            assert stored.config.arch == arch
            assert_close(stored.build()(tokens), theirs(tokens).logits)


@pytest.mark.parametrize(
    ("fields", "change", "message"),
    [
        ({"model_type": "new", "auto_map": {"AutoConfig": "own.Config"}}, None, "never runs remote code"),
        ({"n_layer": 3}, None, "lacks the tensor transformer.h.2"),
        ({"n_layer": 1}, None, "transformer.h.1.* has no place"),
        ({}, {"lm_head.weight": torch.ones(264, 32)}, "lm_head.weight has no place"),
        ({"quantization_config": {"quant_method": "fp8"}}, None, "quantized"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(fields, change, message, tmp_path):
    published(tmp_path, "bloom")
    edit_config(tmp_path, **fields)
    if change:
        save_file(load_file(tmp_path / "model.safetensors") | change, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message), open_model(tmp_path) as stored:
        stored.build()


def test_plan_is_refused(tmp_path):
    (tmp_path / "run.yaml").write_text(dump_config(tiny(tmp_path, **wrapped("opt"))))
    with pytest.raises(UserError, match="transformers runs this model"):
        plan.command(str(tmp_path / "run.yaml"), 8, "80GiB")


DOCUMENTS = {"data": {"reset_attention": True, "reset_positions": True}}
REFUSED = {
    "model.norm means nothing": wrapped("opt", norm="rms"),
    "model.lora_rank means nothing": wrapped("opt", lora_rank=2),
    "model.heads means nothing for transformers' mamba": wrapped("mamba"),
    "model.dropout means nothing": wrapped("mamba", heads=12, dropout=0.1),
    "Did you mean ffn_dim": wrapped("opt", {"ffn_dims": 8}),
    "n_embd is set by model.hidden": wrapped("gptj", {"n_embd": 8}),
    "layerdrop cannot be set": wrapped("opt", {"layerdrop": 0.1}),
    "can load remote code": wrapped("mpt", {"attn_config": {"_attn_implementation": "someone/kernel"}}),
    "needs model.arch_options.model_type": wrapped(""),
    "no causal language model": wrapped("t5"),
    "bert is not causal": wrapped("bert", ffn_hidden=8),
    "gptj cannot run": wrapped("gptj"),
    "lfm2 lets a token see the documents": wrapped("lfm2", {"full_attn_idxs": [1]}, kv_heads=2, ffn_hidden=8)
    | DOCUMENTS,
    "bloom takes no positions": wrapped("bloom") | DOCUMENTS,
    "needs data.reset_positions": wrapped("opt") | {"data": {"reset_attention": True}},
    "parallel.sequence cannot": wrapped("opt") | {"parallel": {"sequence": True}},
    "loss.entropy_weight cannot": wrapped("opt") | {"loss": {"entropy_weight": 0.1}},
    "fp8 cannot": merged(wrapped("opt"), {"train": {"precision": "fp8"}}),
    "muon cannot": wrapped("opt") | {"optim": {"name": "muon"}},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_is_refused_before_the_first_step(message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tiny(tmp_path, **REFUSED[message]))
    assert not (tmp_path / "metrics.jsonl").exists()


def test_the_z_loss_the_scores_and_the_layer_statistics_equal_those_of_the_native_family(tmp_path):
    published(tmp_path / "model", "llama", intermediate_size=48)
    record = {"question": "a b", "choices": ["c", "de f"], "answer": 0}
    (tmp_path / "quiz.jsonl").write_text(json.dumps(record) + "\n")
    sections = {
        "train": {"steps": 2, "eval_every": 0, "layer_stats_every": 2},
        "loss": {"z_loss": 0.1, "temperature": 2},
        "evals": {"tasks": [str(tmp_path / "quiz.jsonl")], "every": 2},
    }
    logged = {}
    for arch in ("llama", "transformers"):
        model = {"arch": arch, "init_from": str(tmp_path / "model"), "vocab_size": 264, "dropout": 0}
        train(tiny(tmp_path / arch, model=model, **sections), console=False)
        logged[arch] = {key: value for row in rows(tmp_path / arch) for key, value in row.items()}
    scores = [key for key in logged["llama"] if key.startswith("evals/quiz/")]
    assert scores
    for key in ("loss", "loss/z", "grad_norm", "gradient_norm/layer_2", *scores):
        assert logged["transformers"][key] == pytest.approx(logged["llama"][key], rel=1e-4)


def test_generation_is_refused_before_any_pass(tmp_path):
    """That is how a job finds a task of `evals.tasks` that generates, before its first step."""
    published(tmp_path, "opt", ffn_dim=8)
    with open_model(tmp_path) as stored:
        model = LanguageModel(stored.build(), load_tokenizer("byte"))
    with pytest.raises(UserError, match="Only transformers knows the KV cache of opt"):
        model.check_prompts(["Once"])
