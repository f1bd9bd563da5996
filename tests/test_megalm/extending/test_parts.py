"""Registered parts in real runs: the same run on any layout, with their own initial values, or a refusal."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import megalm
from megalm.config import config_from_dict, dump_config
from megalm.models import Decoder, outline
from megalm.models.part_checks import _trials
from megalm.runtime.errors import UserError
from megalm.training.run import with_whole_shape
from megalm.training.run.planner.custom_parts import extra_activations, optimizer_bytes
from tests import runs
from tests.jobs import megalm as command
from tests.models import whole_weights
from tests.ranks import on_ranks
from tests.runs import assert_same_run, curve, merged, short_documents, tensors, traced_only

EXAMPLES = Path(__file__).parents[3] / "examples"
IMPORTS = [
    str(path)
    for path in (
        Path(__file__).with_name("user_parts.py"),
        EXAMPLES / "poly_mlp.py",
        EXAMPLES / "gated_attention.py",
    )
]
BASE = {"run": {"imports": IMPORTS}, "train": {"steps": 6, "eval_every": 6}}
EVERYTHING = {
    "run": {"callbacks": {"count": {"by": 2}}},
    "model": {"arch": "striped", "attention": "gated", "mlp": "plain", "norm": "dyt", "kv_heads": 2},
    "loss": {"terms": ["z", "activity"]},
    "optim": {"name": "signum", "options": {"momentum": 0.8}},
}


def tiny(folder, *layers, **sections):
    return runs.tiny(folder, **merged(BASE, *layers, sections))


def _train(config):
    config = config_from_dict(config.model_dump(exclude_unset=True))  # This imports the parts on the rank.
    try:
        return megalm.train(config).status
    except UserError as error:
        return str(error)


def run(folder, ranks, *layers, **sections):
    """The job's status, or the message with which every rank refuses it."""
    (outcome,) = set(on_ranks(ranks, _train, tiny(folder, *layers, **sections)))
    return outcome


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts") / "alone"
    assert run(folder, 1, EVERYTHING, checkpoint={"at_start": True}) == "finished"
    return folder


def test_a_subclass_that_changes_nothing_gives_the_stock_run(tmp_path):
    run(tmp_path / "stock", 1)
    run(tmp_path / "own", 1, model={"mlp": "stock", "attention": "stock"})
    assert_same_run(tmp_path / "own", tmp_path / "stock", tolerance=0)


def test_parts_start_as_their_constructors_leave_them(alone):
    start = tensors(runs.step_folder(alone, 0))
    mlp = "blocks.1.feed_forward"
    assert start[f"{mlp}.gain"].tolist() == [1.5] and start["final_norm.alpha"].tolist() == [2]
    assert start[f"{mlp}.layers.1.weight"].eq(1).all() and start["blocks.1.layer_scale"].eq(0.7).all()
    assert not start["blocks.0.attention.gate.weight"].any()
    assert 0.9 * 32**-0.5 < start[f"{mlp}.layers.0.weight"].abs().max() <= 32**-0.5  # nn.Linear's own bound.
    assert start["blocks.1.attention.query.weight"].std() == pytest.approx(0.02, rel=0.1)
    assert sorted(start[f"{mlp}.order"].tolist()) == list(range(32)) and f"{mlp}.offsets" not in start
    assert not start[f"{mlp}.mixing"].equal(start["blocks.0.feed_forward.mixing"])

    config = with_whole_shape(tiny(alone, EVERYTHING))
    model = Decoder.build(config.model, config.run.seed)
    assert_close(
        whole_weights(model) | {n: model.get_buffer(n) for n in model.buffer_dtypes}, start, rtol=0, atol=0
    )
    assert_close(model.blocks[0].feed_forward.offsets, torch.linspace(0, 1, 32))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((4, {"tensor": 2, "sequence": True, "pipeline": 2}), (2, {"backend": "fsdp"})),
        ((2, {}), (2, {"context": 2})),
        ((2, {"backend": "deepspeed", "zero": 3}), (2, {"backend": "deepspeed", "zero": 1})),
    ],
    ids=["tensor and pipeline, then FSDP", "data, then context", "ZeRO"],
)
def test_every_kind_of_part_gives_one_run_across_a_resharded_resume(tmp_path, alone, first, second):
    assert run(tmp_path, first[0], EVERYTHING, parallel=first[1], train={"stop_at": 3}) == "stopped"
    assert run(tmp_path, second[0], EVERYTHING, parallel=second[1]) == "finished"
    assert_same_run(tmp_path, alone)
    assert curve(tmp_path, "count") == [2, 4, 6, 8, 10, 12]


def test_random_buffers_and_numbers_in_options_survive_sharding_and_the_config_file(tmp_path):
    model = {"mlp": "signs", "mlp_options": {"power": 2, "scale": 0.5}}
    run(tmp_path / "one", 1, model=model)
    assert run(tmp_path / "two", 2, model=model, parallel={"tensor": 2}) == "finished"
    assert_same_run(tmp_path / "two", tmp_path / "one")
    assert megalm.load_config(tmp_path / "two").model.mlp_options == model["mlp_options"]


def _compiled(config):
    with traced_only() as graphs:
        return _train(config), len(graphs)


@pytest.mark.slow
def test_parts_compile(tmp_path, alone):
    config = tiny(tmp_path, EVERYTHING, train={"compile": True})
    assert on_ranks(1, _compiled, config) == [("finished", 2)]  # One graph for each class of block.
    assert_same_run(tmp_path, alone)


def test_the_examples_train_in_half_precision(tmp_path):
    sections = {"model": {"attention": "gated", "mlp": "poly"}}
    run(tmp_path / "fp32", 1, sections)
    assert (
        run(tmp_path / "bf16", 2, sections, train={"precision": "bf16"}, parallel={"tensor": 2}) == "finished"
    )
    assert curve(tmp_path / "bf16") == pytest.approx(curve(tmp_path / "fp32"), rel=0.01)


def test_a_model_with_parts_generates_and_exports_with_its_buffers(tmp_path, alone):
    tiny(alone)
    loaded = megalm.load(alone)
    (generated,) = loaded.generate(["def wrap"], max_new_tokens=6, greedy=True)
    tokens = loaded.tokenizer.encode("def wrap")
    for _ in range(6):
        tokens.append(
            int(loaded.module(torch.tensor([tokens]))[0, -1, : loaded.tokenizer.vocab_size].argmax())
        )
    assert generated == loaded.tokenizer.decode(tokens[-6:])

    megalm.export_model(alone, tmp_path / "out", format="megalm", dtype=torch.bfloat16)
    exported = megalm.load(tmp_path / "out", dtype="bf16").module
    assert_close(dict(exported.named_buffers()), dict(loaded.module.named_buffers()), rtol=0, atol=0)
    with pytest.raises(UserError, match=r"model.mlp=plain.*cannot express"):
        megalm.export_model(alone, tmp_path / "hf")


def _flip_buffer(loop):
    loop.backend.model.blocks[0].feed_forward.mixing.neg_()


def test_a_resume_takes_a_buffer_from_the_checkpoint(tmp_path):
    config = tiny(tmp_path, model={"mlp": "plain"}, checkpoint={"at_start": True, "keep_last": 0})
    megalm.train(config.replace("train", stop_at=2), callbacks=[runs.At([1], _flip_buffer)])
    megalm.train(config)
    name = "blocks.0.feed_forward.mixing"
    assert tensors(tmp_path)[name].equal(-tensors(runs.step_folder(tmp_path, 0))[name])


def faulty_loss(fault, **parallel):
    return {"loss": {"terms": {"faulty": {"fault": fault}}}, "parallel": parallel}


def faulty(fault, **parallel):
    return {"model": {"mlp": "faulty", "mlp_options": {"fault": fault}}, "parallel": parallel}


@pytest.mark.parametrize(
    ("ranks", "sections", "reason"),
    [
        (1, faulty("dropout"), "Faulty draws from a global random generator"),
        (1, faulty("batch norm"), "mixes the samples"),
        (1, faulty("future"), "see the tokens after it"),
        (1, faulty("future in odd layers"), "see the tokens after it"),
        (1, faulty("counts in Python"), "changes its attribute feed_forward.passes"),
        (1, faulty("unsaved noise"), "draws its buffer feed_forward.noise at random"),
        (1, faulty("tied"), "under the two names gain and same_gain"),
        (1, faulty_loss("parameters"), "has parameters in `probe`"),
        (1, faulty_loss("noise"), "loss.terms.faulty draws from a global random generator"),
        (2, faulty_loss("shard", tensor=2), "differs between the tensor-parallel ranks"),
        (2, {"optim": {"name": "normalized_if_large"}, "parallel": {"tensor": 2}}, "each element on its own"),
        (1, faulty("counts"), "changes its buffer feed_forward.calls"),
        (1, faulty("unused"), "never uses its parameter feed_forward.gain"),
        (1, faulty("loose tensor"), "Faulty.table is a plain tensor"),
        (1, faulty("refuses"), "ValueError: the width must be odd"),
        (1, faulty("typo"), "user_parts.py, line"),
        (2, faulty("no all-reduce", tensor=2), "the gradient of feed_forward.gain differs"),
        (2, faulty("local shape", tensor=2), "shape depends on parallel.tensor"),
        (2, faulty("rank's buffer", tensor=2), "persistent=False"),
        (1, merged(faulty("no all-reduce"), {"model": {"ia3": True}}), "cannot be used with IA3"),
        (2, {"model": {"mlp": "token_shift"}, "parallel": {"context": 2}}, "Under parallel.context"),
        (1, {"model": {"attention": "always_causal", "sliding_window": 4}}, "ignores ctx.attention.mask"),
        (1, {"model": {"attention": "stock", "arch": "transformer_xl"}}, "Set model.memory=0"),
        (1, {"loss": {"terms": "mean"}}, "loss.terms.mean depends on the micro-batch size"),
        (2, {"loss": {"terms": "by_sequence"}, "parallel": {"context": 2}}, "needs whole sequences"),
        (
            2,
            {"loss": {"terms": "activity"}, "parallel": {"pipeline": 2}},
            "needs the activity of earlier stages",
        ),
        (
            2,
            {"optim": {"name": "normalized"}, "parallel": {"tensor": 2}},
            "cannot be used with parallel.tensor",
        ),
        (1, {"optim": {"name": "forgetful"}}, "would not resume exactly"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_with_the_reason(tmp_path, ranks, sections, reason):
    assert reason in run(tmp_path, ranks, sections)
    assert not runs.saved_steps(tmp_path)


def test_a_layer_that_mixes_tokens_trains_where_it_can_and_is_refused_elsewhere(tmp_path):
    sections = {"model": {"mlp": "token_shift"}}
    run(tmp_path / "one", 1, sections)
    run(tmp_path / "two", 2, sections, parallel={"tensor": 2, "sequence": True})
    assert_same_run(tmp_path / "two", tmp_path / "one")
    assert "data.reset_attention" in run(tmp_path / "documents", 1, sections, data=short_documents(tmp_path))
    with pytest.raises(UserError, match="TokenShift cannot generate"):
        megalm.load(tmp_path / "one").generate(["def"], max_new_tokens=2)


def test_an_attention_that_would_see_padding_does_not_generate(tmp_path):
    run(tmp_path, 1, model={"attention": "maskless"}, train={"steps": 1})
    with pytest.raises(UserError, match="Maskless cannot generate: it ignores the attention mask"):
        megalm.load(tmp_path).generate(["def", "a longer prompt"], max_new_tokens=2)


def test_a_function_may_edit_the_initial_values_that_the_config_gives(tmp_path):
    config = with_whole_shape(tiny(tmp_path, model={"mlp": "edited", "norm": "quarter"}))
    start = whole_weights(Decoder.build(config.model, 0))
    up, output = (start[f"blocks.1.feed_forward.{name}.weight"] for name in ("up", "output"))
    assert not up[:8].any() and up[8:].std() == pytest.approx(0.02, rel=0.1)
    assert output.std() == pytest.approx(0.5 * 0.02 / 2, rel=0.1)
    assert (
        start["final_norm.weight"].eq(0.25).all() and start["blocks.0.attention_norm.weight"].eq(0.25).all()
    )


def test_a_loss_term_is_built_alike_on_every_rank(tmp_path):
    run(tmp_path / "one", 1, faulty_loss("nothing"))
    run(tmp_path / "two", 2, faulty_loss("nothing"))
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_blocks_that_are_alike_share_one_trial(tmp_path):
    for keys, count in (({"mlp": "poly", "attention": "gated"}, 1), ({"arch": "striped"}, 2)):
        model = outline(with_whole_shape(tiny(tmp_path, model={"layers": 4, **keys})).model)
        assert len(list(_trials(model, torch.device("cpu")))) == count


def test_an_optimizer_that_needs_whole_tensors_is_left_unsharded(tmp_path):
    sections = {"optim": {"name": "normalized"}, "model": {"bias": False}}
    run(tmp_path / "one", 1, sections)
    run(tmp_path / "two", 2, sections, train={"stop_at": 3})
    run(tmp_path / "two", 2, sections)
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["model.mlp=polly"],
            "model.mlp names the mlp 'polly', which is not registered. Choose one of .*poly",
        ),
        (
            ["model.mlp=poly", "model.mlp_options.order=0"],
            "model.mlp_options.order is '0', but it must be greater",
        ),
        (
            ["model.mlp=poly", "model.mlp_options.oder=2"],
            "mlp_options.oder is not a key. The mlp poly has order",
        ),
        (["model.mlp=faulty"], "model.mlp_options.fault is missing"),
        (["model.mlp_options.order=2"], "means nothing unless model.mlp"),
        (["optim.name=adam"], "Choose one of adamw, sgd"),
        (["loss.terms=ewc"], "loss.terms names the loss 'ewc'"),
        (["run.callbacks.count.by=many"], "run.callbacks.count.by is 'many'"),
        (["run.imports=missing.py"], "no file missing.py"),
    ],
)
def test_keys_of_parts_are_checked(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        config_from_dict(tiny(tmp_path).model_dump(exclude_unset=True), overrides)


def test_options_are_typed_completed_and_bind_a_resume(tmp_path):
    config = config_from_dict(
        tiny(tmp_path).model_dump(exclude_unset=True), ["model.mlp=plain", "model.mlp_options.gain=1e-1"]
    )
    assert config.model.mlp_options == {"width": 24, "gain": 0.1}
    megalm.train(config.replace("train", stop_at=1))
    with pytest.raises(UserError, match=r"model.mlp_options is"):
        megalm.train(config.replace("model", mlp_options={"gain": 0.2}))


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("layer", "a", "no kind"),
        ("family", "llama", "its own"),
        ("norm", "rms", "its own"),
        ("mlp", "poly", "both"),
    ],
)
def test_a_registration_cannot_replace_another(tmp_path, kind, name, message):
    tiny(tmp_path)
    with pytest.raises(UserError, match=message):
        megalm.register(kind, name)(lambda config, spec: None)


def test_the_planner_measures_parts(tmp_path):
    def shaped(**model):
        return with_whole_shape(tiny(tmp_path, model=model))

    assert extra_activations(shaped(mlp="stock", attention="stock")) == 0
    # Each further power of the polynomial saves one more copy of the inner features.
    low, high = (extra_activations(shaped(mlp="poly", mlp_options={"order": order})) for order in (2, 3))
    assert high - low == pytest.approx(4 * 32, abs=1)
    assert optimizer_bytes(tiny(tmp_path, optim={"name": "signum"}).optim) == 4


@pytest.mark.slow
def test_nothing_that_a_run_has_stored_imports_code(tmp_path):
    parts = Path(shutil.copy(EXAMPLES / "poly_mlp.py", tmp_path / "mine.py"))
    config = runs.tiny(tmp_path / "run", train={"steps": 2})
    (tmp_path / "t.yaml").write_text(dump_config(config, stated_only=True))
    assert command("train", tmp_path / "t.yaml", "model.mlp=poly", f"run.imports={parts}").returncode == 0
    assert (
        command("export", tmp_path / "run", tmp_path / "out", "--format=megalm", "--import", parts).returncode
        == 0
    )
    parts.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for arguments in (
        ["generate", "run", "--prompt=a"],
        ["eval", "out", "--data", runs.TEXT],
        ["train", "run"],
        ["plan", "run/config.yaml", "--devices=2", "--memory=80GiB"],
    ):
        done = command(arguments[0], tmp_path / arguments[1], *arguments[2:])
        assert done.returncode == 2 and "'poly', which is not registered" in done.stderr, done.stderr
    (checkpoint,) = json.loads(command("inspect", tmp_path / "run", check=True).stdout)["checkpoints"]
    assert checkpoint["intact"] and "'poly', which is not registered" in checkpoint["model"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_the_examples_pass_verify_at_tensor_2_and_pipeline_2(tmp_path):
    (tmp_path / "t.yaml").write_text(dump_config(runs.tiny(tmp_path / "run"), stated_only=True))
    keys = ["model.mlp=poly", "model.attention=gated", "parallel.tensor=2", "parallel.pipeline=2"]
    done = command(
        "verify", tmp_path / "t.yaml", *keys, *(f"--import={path}" for path in IMPORTS[1:]), "--nproc=4"
    )
    assert done.returncode == 0 and json.loads(done.stdout)["same"], done.stderr
    assert all(len(Path(path).read_text().splitlines()) < 60 for path in IMPORTS[1:])
