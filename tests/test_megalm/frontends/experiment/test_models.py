"""The models of experiments, against transformers and dense formulas."""

import math

import pytest
import torch

from megalm import UserError
from megalm.config import ModelConfig
from megalm.frontends.experiment.settings import TrainerSettings
from megalm.frontends.experiment.training import make_schedule
from megalm.models import Decoder
from megalm.nn import AuxOutputs
from megalm.research.attention_maps import report_attention_maps
from tests.experiments import MBART, call, experiment, lines, write_config
from tests.ranks import on_ranks
from tests.runs import curve
from tests.shared_data import hub_model

ENCODINGS = "t5_relative_bias none abs_learned abs_sinusoid rotary alibi alibi_learned transformer_xl_relative_encoding"


def _random(**keys):
    sizes = {
        "layers": 1,
        "hidden": 24,
        "heads": 3,
        "head_size": 16,
        "ffn_hidden": 8,
        "vocab_size": 9,
        "max_positions": 8,
    }
    model = Decoder.build(ModelConfig(arch="t5_decoder", **sizes | keys), seed=0).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.detach().normal_()
    return model


@pytest.mark.slow
def test_the_t5_decoder_is_transformers():
    from transformers import T5Config, T5ForConditionalGeneration

    ours, tokens = _random(layers=2), torch.randint(9, (2, 150))
    config = T5Config(vocab_size=9, d_model=24, d_kv=16, d_ff=8, num_layers=2, num_heads=3, use_cache=False)
    theirs = T5ForConditionalGeneration(config).eval().requires_grad_(False)
    theirs.shared.weight.copy_(ours.embedding.tokens.weight[:9])
    theirs.decoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.copy_(
        ours.embedding.positions.bucket_bias.t()
    )
    for block, (first, cross, last) in zip(
        ours.blocks, (own.layer for own in theirs.decoder.block), strict=True
    ):
        weights = [*block.attention.qkv.weight.chunk(3), block.attention.output.weight]
        for name, weight in zip("qkvo", weights, strict=True):
            getattr(first.SelfAttention, name).weight.copy_(weight)
        cross.EncDecAttention.o.weight.zero_()
        last.DenseReluDense.wi.weight.copy_(block.feed_forward.up.weight)
        last.DenseReluDense.wo.weight.copy_(block.feed_forward.output.weight)
    expected = theirs(input_ids=tokens[:, :1], decoder_input_ids=tokens).logits
    torch.testing.assert_close(ours(tokens), expected, rtol=1e-4, atol=1e-4)
    from megalm.nn.position_biases import BucketsBothWays

    back, buckets = torch.arange(-300, 300), type(first.SelfAttention)._relative_position_bucket
    assert torch.equal(BucketsBothWays(ours.config)._buckets(back), buckets(-back, bidirectional=True))


def _turned(x, position, width):
    x = x.clone()
    for pair in range(width // 2):
        cos, sin = math.cos(angle := position * 10000 ** (-2 * pair / width)), math.sin(angle)
        x[2 * pair : 2 * pair + 2] = torch.tensor([[cos, -sin], [sin, cos]]) @ x[2 * pair : 2 * pair + 2]
    return x


@pytest.mark.parametrize(
    "keys",
    [
        {"positions": "rotary_pairs"},
        {"positions": "rotary_pairs", "rotary_width": 10},
        {"positions": "alibi_learned"},
        {"positions": "relative_capped", "scale_attention": True},
    ],
    ids=str,
)
@torch.no_grad()
def test_scores_against_their_formula(keys):
    model, tokens, aux = _random(**keys), torch.randint(9, (1, 1010)), AuxOutputs("attention")
    block = model.blocks[0]
    report_attention_maps(model)
    model(tokens, aux=aux)
    query, key, _ = (
        block.attention.qkv(block.attention_norm(model.embedding.tokens(tokens[0])))
        .view(1010, 3, 3, 16)
        .unbind(1)
    )
    head, i, places = 2, 1009, [0, 5, 500, 1008, 1009]

    def score(j):
        q, k, own = query[i, head], key[j, head], block.attention.positions
        if keys["positions"] == "rotary_pairs":
            return _turned(q, i, keys.get("rotary_width", 4)) @ _turned(k, j, keys.get("rotary_width", 4))
        if keys["positions"] == "alibi_learned":  # The third of three heads has the first slope of four.
            return q @ k + 2**-2 * model.embedding.positions.slope_bias[head].exp() * (j - i)
        angles = min(i - j, 1000) / 10000 ** (torch.arange(0, 24, 2) / 24)
        relative = own.relative(torch.cat([angles.sin(), angles.cos()]))[32:]
        return ((q + own.content_bias[32:]) @ k + (q + own.distance_bias[32:]) @ relative) / 4

    (found,) = aux.kinds["attention"].values()
    expected = torch.stack([score(j) for j in places])
    torch.testing.assert_close(
        found[0, head, i, places].log_softmax(0), expected.log_softmax(0), rtol=1e-3, atol=1e-3
    )


def _slowly(trainer, sources):
    """Greedy, with no cache and no padding."""
    from megalm.experiment import Model

    prompts = list(map(trainer.dl_factory.prompt, sources))
    with torch.no_grad():
        return list(
            map(
                trainer.tokenizer.decode,
                Model.generate(trainer.model, prompts, list(map(trainer._limit, prompts))),
            )
        )


OWN = {
    **{name: {"model": {"position_encoding_type": name}} for name in ENCODINGS.split()},
    **{name: {"model": {"type": name}} for name in ("gpt2", "llama", "transformer_xl")},
    "mbart": MBART,
    "mbart with buckets": {**MBART, "model": {"type": "mbart", "position_encoding_type": "t5_relative_bias"}},
}
SOURCES = ["1", "4 3 2 1 0 1", "2 2 0"]


@pytest.mark.parametrize("name", OWN)
def test_tensor_parallelism_and_left_padding_change_nothing(tmp_path, name):
    trainer = {"max_steps": 3, "eval_steps": 3}
    alone = experiment(tmp_path, OWN[name], {"trainer": trainer})
    alone.train()
    left = {"dataset": {"decoder_only_padding_side": "left"}} if "mbart" not in name else {}
    path = write_config(
        tmp_path, OWN[name], left, {"trainer": trainer | {"parallel": {"tensor": 2}}}, name="split"
    )
    on_ranks(2, call, path, "train")
    for key in ("loss", "grad_norm", "eval_loss", "eval_acc"):
        assert curve(tmp_path / "split", key) == pytest.approx(curve(alone.exp_root, key), rel=1e-4)
    loaded = alone.get_loaded_trainer()
    assert loaded.generate(SOURCES) == _slowly(loaded, SOURCES)


_T5 = {"type": "seq2seq_t5", "config": {"d_kv": 4}}
_GPT2 = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 14}


@pytest.mark.slow
@pytest.mark.parametrize("decoder_only", [False, True])
def test_hugging_face_models(tmp_path, decoder_only):
    gpt2 = [{"model": None}, {"model": {"config": _GPT2}, "dataset": {"decoder_only_padding_side": "left"}}]
    patches = gpt2 if decoder_only else [{"model": _T5, "dataset": {"is_decoder_only": False}}]
    analyzers = {
        "analyzers": [{"type": "attention", "num_examples_per_category": 1}],
        "trainer": {"label_smoothing_factor": 0.1},
    }
    own = experiment(tmp_path, *patches, analyzers)
    assert own.hp_step()["pred_valid_loss"] < curve(own.exp_root)[0]
    loaded = own.get_loaded_trainer()
    assert (
        type(loaded.model.module).__module__.startswith("transformers")
        and len(loaded.tokenizer) == 8 + decoder_only
    )
    assert loaded.generate(SOURCES) == _slowly(loaded, SOURCES)
    assert len(list(own.exp_root.glob("analysis/*/*.png"))) >= 3


@pytest.mark.slow
def test_published_weights_and_tokenizer_serve_both_kinds_of_model(tmp_path):
    name, losses = str(hub_model("openai-community/gpt2")), []
    splits = {"train": {"count": 1}, "valid": {"count": 1}}
    for kind in ("gpt2", "hugging_face"):
        published = {
            "model": {"type": kind, "hf_model_name": name, "from_pretrained": True, "config": None},
            "tokenizer": {"type": "pretrained", "hf_model_name": name},
            "dataset": {"instance_processor": {"generate": splits}},
        }
        setup = experiment(tmp_path, published)._setup
        model = setup.build_model(None)
        assert model.vocab_size == 50258 and model.tokenizer.encode("<sep>") == [50257]
        with torch.no_grad():
            model.module.eval()
            losses.append(model.next_logits(model.tokenizer.encode("The capital of France is"))[:50257])
        assert model.tokenizer.eos_id not in model.tokenizer.encode("<|endoftext|>")
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-3)


def test_another_experiments_weights_and_words_are_a_start(tmp_path):
    first = experiment(tmp_path, name="first")
    first.train()
    first.predict("valid")
    (tmp_path / "vocab.src.txt").write_text("new words")
    more = {
        "dataset": {"data_root": str(tmp_path), "append_vocab": "src"},
        "trainer": {"learning_rate": 0, "max_steps": 1},
    }
    second = experiment(tmp_path, {"model": {"pretrained_path": "first"}}, more)
    second.train()
    tables = [own.get_loaded_trainer(True).model.module.embedding.tokens for own in (first, second)]
    assert (
        torch.equal(tables[0].weight[:9], tables[1].weight[:9])
        and len(second.get_loaded_trainer().tokenizer) == 11
    )
    assert len(lines(first.exp_root / "pred_out_valid.jsonl")) == 7
    with pytest.raises(UserError, match="is_decoder_only must be false"):
        experiment(tmp_path, {"model": {"type": "mbart"}}, name="wrong").train()


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["polynomial", "linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt"]
)
def test_schedules_are_transformers(kind):
    from transformers import get_scheduler

    ours, theirs = (torch.optim.SGD([torch.ones(1)], 3e-5) for _ in range(2))
    schedules = (
        make_schedule(ours, TrainerSettings(lr_scheduler_type=kind), 70),
        get_scheduler(kind, theirs, 5, 70),
    )
    for _ in range(70):
        assert ours.param_groups[0]["lr"] == pytest.approx(theirs.param_groups[0]["lr"], rel=1e-9)
        theirs.step()
        for schedule in schedules:
            schedule.step()
