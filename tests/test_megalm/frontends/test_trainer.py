"""Trainer gives the weights of a hand-written loop, on every backend."""

import copy
import json
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import mpu
from megalm import Callback, Trainer, UserError, get_optimizer, get_optimizer_param_groups
from megalm.config import ModelConfig
from megalm.models import Decoder
from megalm.runtime.errors import RunFailed
from tests.ranks import on_ranks
from tests.trainers import (
    Tagger,
    by_hand,
    collate,
    default_recipe,
    global_batches,
    sentences,
    trainer,
    whole_state,
)

# A global batch of 12 leaves one example for the last, so that some ranks have nothing.
DATA = sentences(25)
LAYOUTS = [
    ("pytorch", 1, 1),
    ("pytorchDDP", 3, 1),
    ("deepspeed", 2, 1),
    ("deepspeed+mpu", 4, 2),
    ("bmtrain", 2, 1),
]


def _arguments(env_type, ranks, tensor):
    sizes = {
        "batch_size": 2,
        "gradient_accumulation_steps": 6 * tensor // ranks,
        "model_parallel_size": tensor,
    }
    return {"env_type": env_type, "epochs": 4, "lr": 0.02, **sizes}


def _sgd(model):
    groups = [{"params": model.layers.parameters(), "lr": 0.05}, {"params": model.table.parameters()}]
    optimizer = torch.optim.SGD(groups, 0.2, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=13)


def _train(layout, own, **changes):
    fitter = trainer(**_arguments(*layout) | changes)
    model = Tagger(split=layout[2] > 1, counts_itself=own)
    fitter.train(model, *(_sgd(model) if own else (None, None)), DATA, collate_fn=collate)
    return whole_state(model), fitter.iteration


@pytest.mark.parametrize("own", [False, True], ids=["defaults", "own optimizer, schedule and count"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout[0])
def test_the_weights_of_a_hand_written_loop(layout, own):
    model, batches = Tagger(counts_itself=own), global_batches(DATA, 12, 4)
    assert [len(batch) for batch in batches] == [12, 12, 1] * 4 and batches[0][0][0] != batches[3][0][0]
    assert sorted(number for batch in batches[3:6] for number, _ in batch) == list(range(25))
    optimizer, schedule = _sgd(model) if own else default_recipe(model, 0.02, 12)
    if layout[0] == "bmtrain" and not own:
        optimizer = torch.optim.AdamW(get_optimizer_param_groups(model), 0.02, weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: (t + 1) ** -0.5)
    expected = by_hand(model, map(collate, batches), optimizer, schedule)
    for weights, iteration in on_ranks(layout[1], _train, layout, own):
        torch.testing.assert_close(weights, expected, rtol=1e-4, atol=2e-5)
        assert iteration == 4 * (2 * 6 * layout[2] // layout[1] + 1)


def _with_json(path):
    return _train(LAYOUTS[2], False, deepspeed_config=path, lr=0.5)[0]


def test_the_deepspeed_json_supplies_the_recipe(tmp_path):
    settings = {
        "train_micro_batch_size_per_gpu": 64,
        "gradient_clipping": 0.3,
        "optimizer": {"type": "Adam", "params": {"lr": 0.01, "betas": [0.8, 0.9], "weight_decay": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_type": "linear"}},
        "zero_optimization": {"stage": 3},
    }
    (tmp_path / "ds.json").write_text(json.dumps(settings))
    model = Tagger()
    optimizer = torch.optim.AdamW(get_optimizer_param_groups(model), 0.01, (0.8, 0.9), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, (t + 1) / 4))
    expected = by_hand(model, map(collate, global_batches(DATA, 12, 4)), optimizer, schedule, clip=0.3)
    torch.testing.assert_close(
        on_ranks(2, _with_json, tmp_path / "ds.json")[1], expected, rtol=1e-4, atol=2e-5
    )


def _in_half(layout, precision):
    weights, _ = _train(layout, True, **{precision: True})
    return weights


@pytest.mark.parametrize(
    "layout, precision", [(LAYOUTS[0], "fp16"), (LAYOUTS[2], "bf16"), (LAYOUTS[4], "fp16")]
)
def test_half_precision_stays_near_and_leaves_fp32_weights(layout, precision):
    weights, exact, first = (
        on_ranks(layout[1], _in_half, layout, precision)[0],
        _train(LAYOUTS[0], True)[0],
        Tagger(),
    )
    error = (weights["table.weight"] - exact["table.weight"]).norm()
    assert 0 < error < 0.3 * (first.table.weight - exact["table.weight"]).norm()
    assert torch.equal(weights["frozen.weight"], first.frozen.weight)


def _from_loaders():
    fitter, model = (
        trainer(env_type="pytorchDDP", epochs=2, gradient_accumulation_steps=2, warm_up=0),
        Tagger(),
    )
    own = DATA[:10] if fitter.rank == 0 else DATA[10:14]
    fitter.train(
        model, torch.optim.SGD(model.parameters(), 0.1), None, DataLoader(own, 2, collate_fn=collate)
    )
    return model.state_dict()


def test_loaders_of_unequal_length_are_used_as_given():
    model, batches = Tagger(), [DATA[:4] + DATA[10:14], DATA[4:8], DATA[8:10]] * 2
    expected = by_hand(model, map(collate, batches), torch.optim.SGD(model.parameters(), 0.1))
    torch.testing.assert_close(on_ranks(2, _from_loaders)[1], expected)


class _Spoiled(Trainer):
    def forward_step(self, data, model, mems=None):
        output = super().forward_step(data, model, mems)
        return output | {"loss": output["loss"] + (math.inf if (self.iteration, self.rank) == (1, 1) else 0)}


def _skipping(env_type):
    fitter = _Spoiled(
        env_type=env_type, batch_size=6, epochs=1, save_dir=None, tensorboard_dir=None, num_workers=0
    )
    model = Tagger()
    fitter.train(model, *_sgd(model), DATA, collate_fn=collate)
    return model.state_dict()


@pytest.mark.parametrize("env_type", ["pytorchDDP", "deepspeed", "bmtrain"])
def test_an_infinite_loss_on_one_rank_skips_the_update_on_all(env_type):
    model, batches = Tagger(), global_batches(DATA, 12, 1)
    expected = by_hand(model, map(collate, batches[::2]), *_sgd(model))
    for weights in on_ranks(2, _skipping, env_type):
        torch.testing.assert_close(weights, expected)


def _causal(examples):
    batch = collate([(number, torch.cat([tokens, tokens[:1]])) for number, tokens in examples])
    real = batch["labels"] != -100
    return {"input_ids": batch["tokens"], "attention_mask": real, "labels": batch["tokens"].where(real, -100)}


def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=11, tie_word_embeddings=True, **sizes))


def _train_llama(layout):
    fitter, model = (
        trainer(**_arguments(*layout) | {"epochs": 1, "warm_up": 0}, checkpoint_activations=True),
        _llama(),
    )
    fitter.train(model, torch.optim.SGD(model.parameters(), 0.3), None, DATA, collate_fn=_causal)
    assert any(getattr(model.model, f"{kind}_checkpointing", False) for kind in ("gradient", "activation"))
    return model.state_dict()


@pytest.mark.slow
def test_a_hugging_face_model_is_weighted_by_the_labels_that_it_scores():
    model = _llama()
    expected = by_hand(
        model, map(_causal, global_batches(DATA, 12, 1)), torch.optim.SGD(model.parameters(), 0.3)
    )
    torch.testing.assert_close(_train_llama(LAYOUTS[0]), expected)
    for layout in (LAYOUTS[2], LAYOUTS[4]):
        torch.testing.assert_close(on_ranks(2, _train_llama, layout)[1], expected)


def _train_own(layout):
    recomputes = layout[0] == "deepspeed+mpu"
    options = {"checkpoint_activations": recomputes, "deepspeed_activation_checkpointing": recomputes}
    fitter = trainer(**_arguments(*layout) | {"epochs": 2}, **options)
    model = Decoder.build(ModelConfig(layers=2, hidden=16, heads=2, vocab_size=11, max_positions=8), seed=0)
    before = fitter.evaluate(DataLoader(DATA, 5, collate_fn=collate), model)["loss"]
    fitter.train(model, train_dataset=DATA, collate_fn=collate)
    return before, fitter.evaluate(DATA, model)["loss"]


def test_megalms_models_give_the_same_run_with_dropout():
    before, after = _train_own(LAYOUTS[0])
    assert after < before - 0.3
    for layout in (LAYOUTS[1], LAYOUTS[3]):
        assert on_ranks(layout[1], _train_own, layout)[0] == pytest.approx((before, after), rel=1e-4)


@pytest.mark.parametrize("kind", ["adafactor", "lion", "lamb"])
def test_optimizer_type_takes_effect_and_survives_sharding(kind):
    model = Tagger()
    optimizer = get_optimizer(get_optimizer_param_groups(model), 0.02, 0.1, optimizer=kind)
    assert type(optimizer).__name__.lower() == kind
    expected = by_hand(model, map(collate, global_batches(DATA, 12, 4)), optimizer)
    torch.testing.assert_close(on_ranks(2, _of_kind, kind)[0], expected, rtol=1e-4, atol=2e-5)


def _of_kind(kind):
    return _train(LAYOUTS[4], False, optimizer_type=kind, warm_up=0)[0]


def test_param_groups_spare_biases_and_norms():
    model = Tagger()
    names = {parameter: name for name, parameter in model.named_parameters()}
    decayed, spared = get_optimizer_param_groups(model)
    assert [names[p] for p in decayed["params"]] == ["table.weight", "layers.0.1.weight", "layers.0.3.weight"]
    assert (len(spared["params"]), spared["weight_decay"]) == (4, 0)
    wrapped = get_optimizer([decayed, spared], fp16=True, loss_scale=8)
    assert (wrapped.loss_scale, wrapped.dynamic_loss_scale) == (8, False)


class _Rates(Callback):
    def __init__(self, optimizer):
        self.optimizer, self.seen = optimizer, []

    def after_step(self, loop, result):
        self.seen.append([group["lr"] for group in self.optimizer.param_groups])


def test_the_default_schedule_peaks_at_the_rates_of_a_users_groups():
    model = Tagger()
    optimizer = torch.optim.SGD(
        [{"params": model.layers.parameters()}, {"params": [model.table.weight], "lr": 0.01}], 0.1
    )
    rates = _Rates(optimizer)
    trainer(epochs=1, warm_up=0.2).train(
        model, optimizer, None, DATA[:10], collate_fn=collate, callbacks=[rates]
    )
    assert max(rates.seen) == rates.seen[1] == pytest.approx([0.1, 0.01])


class _Remembers(nn.Linear):
    def forward(self, x, mems="not given"):
        self.seen.append((mems, self.config["checkpoint_activations"], self.training))
        return {"loss": super().forward(x).square().mean(), "encoder_hidden_states": x}


def test_mems_and_the_checkpointing_flag_reach_the_model():
    model, data = _Remembers(1, 1), [{"x": torch.ones(1)}]
    model.config, model.seen = {}, []
    fitter = trainer(epochs=1, checkpoint_activations=True)
    fitter.train(model, train_dataset=data, valid_dataset=data)
    assert model.seen == [(None, True, True), (None, False, False)]
    assert fitter.forward_step(data[0], model, "old")["hidden_states"] is data[0]["x"]
    assert model.seen[-1] == ("old", True, True)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"env_type": "horovod"}, "env_type is 'horovod'.*pytorchDDP"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"epochs": 1.5}, "epochs is 1.5"),
        ({"lr": "1e-3"}, "lr is '1e-3'"),
        ({"warm_up": 100}, "share of the updates"),
        ({"fp16": True, "bf16": True}, "bf16"),
        ({"optimizer_type": "sgd"}, "adafactor"),
        ({"pytorch_device": "cuda:99"}, "cuda:99"),
        ({"env_type": "deepspeed+mpu", "model_parallel_size": 2}, "does not divide"),
        ({"env_type": "pytorchDDP", "num_nodes": 2}, "no hostfile"),
        ({"env_type": "pytorchDDP", "num_gpus": 2, "training_script": "absent.py"}, "absent.py"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        Trainer(**arguments)


@pytest.mark.parametrize(
    "output, message",
    [
        (torch.ones(1), "is a Tensor"),
        ({"logits": 1}, "has only logits"),
        ({"loss": torch.ones(2)}, "one number"),
    ],
)
def test_an_output_with_no_loss(output, message):
    model = Tagger()
    model.forward = lambda tokens, labels: output
    with pytest.raises(UserError, match=message):
        trainer(epochs=1).train(model, train_dataset=DATA, collate_fn=collate)


@pytest.mark.parametrize(
    "call, message",
    [
        ({"train_dataset": []}, "train_dataset is empty"),
        ({"valid_dataset": []}, "valid_dataset is empty"),
        ({"train_dataset": None}, "train_dataset is missing"),
        ({"train_dataset": iter(DATA)}, "no len"),
        ({"collate_fn": list}, "must be a dict"),
        ({"metric_methods": [len]}, "name, function"),
        ({"optimizer": torch.optim.SGD(Tagger().parameters())}, "no parameters of the model"),
    ],
)
def test_a_bad_call_changes_nothing(call, message):
    model = Tagger()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UserError, match=message):
        trainer(epochs=1).train(model, **{"train_dataset": DATA, "collate_fn": collate} | call)
    torch.testing.assert_close(model.state_dict(), before)
    assert not mpu.model_parallel_is_initialized()


def test_a_run_of_skipped_updates_fails():
    model = Tagger()
    model.scale.fill_(math.nan)
    with pytest.raises(RunFailed, match="All 3 updates"):
        trainer(epochs=1).train(model, train_dataset=DATA[:3], collate_fn=collate)


def _whole_tensor_optimizer():
    model = Tagger()
    with pytest.raises(UserError, match="Adafactor may need whole tensors"):
        trainer(env_type="bmtrain", epochs=1).train(
            model, torch.optim.Adafactor(model.parameters()), None, DATA
        )


def test_an_optimizer_that_sharding_would_change_is_refused():
    on_ranks(2, _whole_tensor_optimizer)


def _samplers_epochs():
    sampler = DistributedSampler(DATA)
    trainer(env_type="pytorchDDP", epochs=3).train(
        Tagger(), None, None, DataLoader(DATA, 8, sampler=sampler, collate_fn=collate)
    )
    return sampler.epoch


def test_a_distributed_sampler_is_told_the_epoch():
    assert on_ranks(2, _samplers_epochs) == [2, 2]
