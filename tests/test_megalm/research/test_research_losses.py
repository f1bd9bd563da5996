"""The further loss terms and the RMS-scaled AdamW, against dense formulas on transformers' mBART."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from data_utils.tokenization import load_tokenizer
from megalm.families.bart import MBart
from megalm.research.ewc import remembered_config
from megalm.runtime.errors import UserError
from megalm.tasks import make_task
from megalm.training import Callback
from megalm.training.run import train
from megalm.training.run.setup import resolve
from tests.models import random_bart, whole_weights
from tests.runs import SHARDED, curve, events, failure, merged, rows, run, tensors, tiny, toy_pairs

TOKENIZER = load_tokenizer("byte", langs=["en", "de"])
EAGER = {"attn_implementation": "eager", "dropout": 0.0, "max_position_embeddings": 48}


def _published(folder, seed):
    model = random_bart("mbart", TOKENIZER.vocab_size, seed, **EAGER)
    model.config.megalm_token_layout = "mbart"
    model.save_pretrained(folder)
    TOKENIZER.save(folder)
    return model


def _sections(folder, **changes):
    """One plain SGD step at a rate of 1 from a published model."""
    sections = toy_pairs(folder, 24)
    sections["model"] = {"arch": "mbart", "layers": 2, "heads": 4}
    base = {
        "model": {"init_from": str(folder / "child"), "dropout": 0, "vocab_size": None},
        "data": {"split": None, "parallel_share": 0.5},
        "train": {"steps": 1, "clip_grad": 0, "eval_every": 0},
        "optim": {
            "name": "sgd",
            "momentum": 0,
            "lr": 1,
            "weight_decay": 0,
            "schedule": "constant",
            "warmup_steps": 0,
        },
    }
    return merged(sections, base, changes)


class _Start(Callback):
    def start(self, loop):
        self.batches = [loop.task.micro_batches(step)[0] for step in (1, 2)]
        self.weights = {name: weight.clone() for name, weight in whole_weights(loop.backend.model).items()}


def _train(folder, **changes):
    train(config := tiny(folder / "run", **_sections(folder, **changes)), callbacks=[start := _Start()])
    return config, start


def _forward(model, batch, tokens="tokens"):
    """With each layer's own output, where transformers puts the final norm on the last."""
    states = {"encoder": [], "decoder": []}
    hooks = [
        module.register_forward_hook(
            lambda _, __, y, own=own: own.append(y[0] if isinstance(y, tuple) else y)
        )
        for name, own in states.items()
        for stack in [getattr(model.model, name)]
        for module in (stack.layernorm_embedding, *stack.layers)
    ]
    source = batch["source"]
    output = model(
        source.clamp(min=0), source >= 0, batch[tokens], output_attentions=True, output_hidden_states=True
    )
    for hook in hooks:
        hook.remove()
    return output, states


def _smoothed(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), label_smoothing=0.1)


def _assert_same_step(folder, config, start, loss, theirs, own=None):
    loss.backward()
    assert curve(folder / "run")[0] == pytest.approx(loss.item(), rel=1e-4)
    after = tensors(folder / "run")
    for name in (
        "blocks.0.cross_attention.key.weight",
        "encoder.blocks.0.feed_forward.up.bias",
        "final_norm.weight",
    ):
        parameter = theirs.get_parameter(MBart().place(name, None).name)
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        assert_close(start.weights[name] - after[name], gradient, atol=2e-5, rtol=2e-3)
    for name, parameter in (own or {}).items():
        assert_close(start.weights[name] - after[name], parameter.grad, atol=2e-5, rtol=2e-3)


@pytest.mark.parametrize("calibrated", [False, True])
def test_all_terms_add_up_as_the_formula_says(tmp_path, calibrated):
    child, parent = (_published(tmp_path / name, seed) for seed, name in enumerate(("child", "parent")))
    warmth = 1 if calibrated else 2
    loss_keys = {
        "temperature": warmth,
        "domains": {"en": "a", "en-de": "b"},
        "domain_weight": 0.2,
        "reverse_domain_gradient": calibrated,
        "softmax_layers": [0, 1],
        "entropy_weight": 0.3,
        "contrastive": True,
        "parent": str(tmp_path / "parent"),
        "parent_dropout": 0,
        "distill_weight": 0.4,
        "distill_temperature": 3,
        "distill": ["cross_entropy", "hidden", "attention"],
    }
    model_keys = {"domains": 3, "learned_temperature": calibrated, "init_std": 0.5}
    config, start = _train(tmp_path, loss=loss_keys, model=model_keys, data={"parallel_share": 1})
    batch = start.batches[0]
    labels, real = batch["labels"], {"decoder": batch["labels"] >= 0, "encoder": batch["source"] >= 0}
    own = {
        name: weight.clone().requires_grad_()
        for name, weight in start.weights.items()
        if "classifier" in name or "temp" in name
    }
    t = own.get("embedding.temperature", torch.ones(1))[0]
    (output, states), (old, old_states) = (
        _forward(child, batch),
        _forward(parent.requires_grad_(False), batch),
    )

    loss = t * warmth * _smoothed(output.logits / warmth / t, labels)
    mean = (output.decoder_hidden_states[-1] * real["decoder"][..., None]).sum(1) / real["decoder"].sum(
        1, keepdim=True
    )
    if calibrated:
        mean.register_hook(torch.neg)
    loss = (
        0.2 * _smoothed(mean @ own["domain_classifier.weight"].t(), torch.ones(len(mean)).long()) + 0.8 * loss
    )
    extra = [child.lm_head(states["decoder"][layer]) + child.final_logits_bias for layer in (0, 1)]
    loss = loss + sum(t * warmth * _smoothed(logits / warmth / t, labels) for logits in extra)
    entropies = [
        torch.distributions.Categorical(logits=x[real["decoder"]]).entropy().mean()
        for x in (output.logits, *extra)
    ]
    loss = 0.7 * loss - 0.3 * sum(entropies) / TOKENIZER.vocab_size
    soft = 9 * F.cross_entropy(
        output.logits[real["decoder"]] / 3, (old.logits[real["decoder"]] / 3).softmax(1)
    )
    hidden = sum((states[s][1] - old_states[s][1])[real[s]].square().sum(1).mean() for s in real) / 2
    attention = sum(
        -(old[f"{kind}_attentions"][0] * output[f"{kind}_attentions"][0].clamp(min=1e-38).log())
        .sum(3)
        .mean(1)[real[s]]
        .mean()
        for kind, s in (("encoder", "encoder"), ("decoder", "decoder"), ("cross", "decoder"))
    )
    loss = 0.4 * (soft + hidden + attention / 3) / 3 + 0.6 * loss
    loss = loss - _smoothed(
        _forward(child, batch, "other_tokens")[0].logits / warmth / t, batch["other_labels"]
    )

    _assert_same_step(tmp_path, config, start, loss, child, own)
    assert (
        sorted(batch["other_labels"].tolist())
        == sorted(labels.tolist())
        != batch["other_labels"].tolist()
        != labels.tolist()
    )
    row = rows(tmp_path / "run")[0]
    assert [row["loss/entropy"], row["loss/distill_cross_entropy"]] == pytest.approx(
        [sum(entropies).item() / TOKENIZER.vocab_size, soft.item()], rel=1e-4
    )


def test_unification_replaces_the_loss_of_parallel_steps(tmp_path):
    child = _published(tmp_path / "child", 0)
    config, start = _train(tmp_path, loss={"unify_encoder": True}, data={"parallel_share": 1})
    batch, means = start.batches[0], []
    target, twin = (batch[key][0][batch[key][0] >= 0].tolist() for key in ("labels", "twin"))
    assert twin == [*target, TOKENIZER.lang_id("de")]
    for ids in (batch["source"], batch["twin"]):
        states = child.model.encoder(ids.clamp(min=0), ids >= 0).last_hidden_state
        means.append((states * (ids >= 0)[..., None]).sum(1) / (ids >= 0).sum(1, keepdim=True))
    _assert_same_step(tmp_path, config, start, -F.cosine_similarity(*means).mean(), child)
    assert [key for key in rows(tmp_path / "run")[0] if key.startswith("loss/")] == ["loss/unification"]


def test_elastic_weight_consolidation(tmp_path):
    child = _published(tmp_path / "child", 0)
    keys = {"ewc": 1e4, "ewc_batches": 2, "ewc_data": {"de": str(tmp_path / "de")}}
    config, start = _train(tmp_path, loss=keys, train={"steps": 2}, optim={"lr": 0.1})
    own = (
        remembered_config(config)
        .replace("model", arch="mbart", init_from=None)
        .replace("data", langs=["en", "de"])
    )
    setup = resolve(own.replace("data", prefetch=0), None)
    task, parameters = make_task(setup.config, setup.corpora, torch.device("cpu")), list(child.parameters())
    for table in (child.model.shared, child.model.encoder.embed_tokens, child.model.decoder.embed_tokens):
        table.padding_idx = None

    def gradients(batch, penalty=0):
        loss = _smoothed(_forward(child, batch)[0].logits, batch["labels"]) + penalty
        return loss, torch.autograd.grad(loss, parameters)

    parameters.append(child.final_logits_bias.requires_grad_())
    remembered = [task.micro_batches(step)[0] for step in (1, 2)]
    count = sum(len(batch["labels"]) for batch in remembered)
    fisher = [
        (a**2 + b**2) / count for a, b in zip(*(gradients(batch)[1] for batch in remembered), strict=True)
    ]
    first = [parameter.detach().clone() for parameter in parameters]
    for batch in start.batches:
        penalty = 1e4 * sum(
            (f * (w - w0) ** 2).sum() for f, w, w0 in zip(fisher, parameters, first, strict=True)
        )
        loss, steps = gradients(batch, penalty)
        for parameter, step in zip(parameters, steps, strict=True):
            parameter.detach().sub_(step, alpha=0.1)
    row = rows(tmp_path / "run")[1]
    assert [row["loss"], 1e4 * row["loss/ewc"]] == pytest.approx(
        [loss.item(), penalty.item()], rel=1e-3
    ) and penalty > 0.01
    assert_close(
        tensors(tmp_path / "run")["final_norm.bias"],
        child.model.decoder.layer_norm.bias.detach(),
        atol=1e-4,
        rtol=1e-3,
    )


class _RmsSteps(Callback):
    def start(self, loop):
        self.expected = {name: weight.clone() for name, weight in whole_weights(loop.backend.model).items()}
        self.moments = dict.fromkeys(self.expected, (0, 0))

    def after_step(self, loop, result):
        for shard in loop.backend.gradients():
            name, step = shard.box.name, loop.progress.step
            (first, second), weight = self.moments[name], self.expected[name]
            first, second = self.moments[name] = (
                0.9 * first + 0.1 * shard.tensor,
                0.95 * second + 0.05 * shard.tensor**2,
            )
            update = first / (1 - 0.9**step) / ((second / (1 - 0.95**step)).sqrt() + 1e-8)
            weight -= result.lr * max(1e-3, weight.square().mean().sqrt()) * update
            weight *= 1 - result.lr * 0.1 * (weight.dim() > 1)


def test_rms_scaled_adamw(tmp_path):
    train(
        tiny(tmp_path, train={"steps": 3}, optim={"name": "adamw_rms", "lr": 0.1}),
        callbacks=[steps := _RmsSteps()],
    )
    assert_close(tensors(tmp_path), steps.expected)


def test_a_parent_that_does_not_fit_is_refused(tmp_path, reference):
    _published(tmp_path / "child", 0)
    _published(tmp_path / "parent", 1)
    for keys, words in [
        ({"parent": str(reference)}, "another tokenizer"),
        ({"parent_shape": {"hidden": 64}}, "hidden=64"),
        ({"distill": "hidden", "distill_layers": [[2, 1]]}, "the teacher has no layer 2"),
    ]:
        sections = _sections(tmp_path, loss={"parent": str(tmp_path / "parent")} | keys)
        assert words in failure(UserError, tmp_path / "run", **sections)
    sections = merged(
        toy_pairs(tmp_path), {"model": {"train_only": "norm"}, "parallel": {"backend": "deepspeed"}}
    )
    assert "Use parallel.backend=fsdp" in failure(UserError, tmp_path / "run", **sections)


def test_histograms_are_of_whole_tensors(tmp_path):
    run(tmp_path, 4, 2, train={"steps": 2, "histogram_every": 2}, **SHARDED["fsdp"])
    found = {
        value.tag: value.histo for event in events(tmp_path / "tensorboard") for value in event.summary.value
    }
    for name, weight in tensors(tmp_path).items():
        assert found[f"weights.{name}"].num == found[f"gradients.{name}"].num == weight.numel()
        assert found[f"weights.{name}"].sum_squares == pytest.approx(float(weight.square().sum()), rel=1e-4)
