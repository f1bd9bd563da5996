"""The loops that race: megalm's own, and its peers' on the same batches, which they get ready-made."""

import itertools
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from racing import Stepped, device
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import mpu
from megalm.config import Config
from megalm.corpora import choose_tokenizer, open_corpora
from megalm.nn import AttentionMask
from megalm.nn.attention_kernels import cudnn_is_fastest
from megalm.runtime.hardware import keep_freed_memory
from megalm.tasks import make_task
from megalm.training import Callback, Loop, StepResult
from megalm.training.run import train, tune_allocator

_READY_BATCHES = 400


def megalm(stepped: Stepped, config: Config, *callbacks: Callback) -> None:
    """All that `megalm train` does in a step counts: reading, metrics and TensorBoard too."""

    class Tell(Callback):
        def after_step(self, loop: Loop, result: StepResult) -> None:
            stepped(result.tokens)

    tune_allocator(config, device())
    train(config, callbacks=[Tell(), *callbacks], console=False)


def ready_steps(config: Config) -> Iterator[tuple[list[dict[str, Tensor]], int]]:
    """Each step's micro-batches, already on the device, and the number of their targets."""
    steps: list[tuple[list[dict[str, Tensor]], int]] = []
    with closing(make_task(config, open_corpora(config, choose_tokenizer(config.data)), device())) as task:
        while sum(len(batches) for batches, _ in steps) < _READY_BATCHES:
            batches = list(task.micro_batches(len(steps) + 1))
            steps.append((batches, sum(int((batch["labels"] >= 0).sum()) for batch in batches)))
    return itertools.cycle(steps)


def plain_loop(
    stepped: Stepped, config: Config, parameters: Iterable[Tensor], loss_of: Callable[[Any], Tensor]
) -> None:
    """Autocast, gradient accumulation, clipping and fused AdamW."""
    parameters = list(parameters)
    optimizer = torch.optim.AdamW(parameters, config.optim.lr, fused=True)
    for batches, targets in ready_steps(config):
        for batch in batches:
            with torch.autocast(device().type, torch.bfloat16, enabled=config.train.precision == "bf16"):
                loss = loss_of(batch)
            (loss / len(batches)).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        stepped(targets)


def _gpt2(vocab_size: int, layers: int, heads: int, hidden: int, length: int, dropout: float) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel
    from transformers.models.gpt2 import modeling_gpt2

    # Compiled, it would build a dense mask in case rows are packed, and so lose the causal flash kernel.
    modeling_gpt2.create_causal_mask = lambda *_, **__: None
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    sizes = {
        "vocab_size": vocab_size,
        "n_layer": layers,
        "n_head": heads,
        "n_embd": hidden,
        "n_positions": length,
    }
    # Its default GELU is the same function, in eight kernels.
    tuned = {"activation_function": "gelu_pytorch_tanh", "use_cache": False, "attn_implementation": "sdpa"}
    with device():
        model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **rates, **tuned))
    model.loss_type = "ForCausalLM"  # Unset, it logs a warning, which breaks the compiled graph.
    return model


def transformers_gpt2(stepped: Stepped, config: Config, compiled: bool = False) -> None:
    shape = config.model
    vocab_size = -(-(shape.vocab_size or 0) // 64) * 64  # Padded, as megalm's is, for faster products.
    model = _gpt2(vocab_size, shape.layers, shape.heads, shape.hidden, config.data.seq_len, shape.dropout)
    forward = torch.compile(model) if compiled else model
    plain_loop(
        stepped,
        config,
        model.parameters(),
        lambda batch: forward(batch["tokens"], labels=batch["tokens"]).loss,
    )


def transformers_family(stepped: Stepped, config: Config, compiled: bool) -> None:
    """The config's model as transformers builds it from the config.json that an export would write."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = AutoConfig.for_model(**config.model.family.write_config(config.model), use_cache=False)
    attention = (
        "eager" if config.model.attention_sinks else "sdpa"
    )  # It has no other kernel for sinks on a CPU.
    model = AutoModelForCausalLM.from_config(settings, attn_implementation=attention).to(device())
    # Ready masks spare it the search for packed rows, and let the layers with no window use the causal kernel.
    length, window = config.data.seq_len, config.model.sliding_window
    band = AttentionMask(window=window).to_dense(length, length, device())
    masks = {"full_attention": None, "sliding_attention": None if band is None else band[None, None]}
    if attention == "eager":
        zeros = torch.zeros(1, 1, length, length, device=device())
        masks = {name: AttentionMask(visible).apply(zeros) for name, visible in masks.items()}
    module = sys.modules[type(model).__module__]
    vars(module)["create_causal_mask"] = lambda *_, **__: masks["full_attention"]
    vars(module)["create_sliding_window_causal_mask"] = lambda *_, **__: masks["sliding_attention"]
    forward = torch.compile(model) if compiled else model
    plain_loop(
        stepped,
        config,
        model.parameters(),
        lambda batch: forward(batch["tokens"], labels=batch["tokens"]).loss,
    )


def _llama(config: Config, vocab_size: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.models.llama import modeling_llama

    modeling_llama.create_causal_mask = lambda *_, **__: None  # As for GPT-2.
    shape = config.model
    settings = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=shape.hidden,
        intermediate_size=shape.ffn_size,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        max_position_embeddings=config.data.seq_len,
        use_cache=False,
        attn_implementation="sdpa",
    )
    with device():
        return LlamaForCausalLM(settings)


def _qwen3_moe(config: Config, vocab_size: int) -> nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.integrations import moe
    from transformers.models.qwen3_moe import modeling_qwen3_moe

    modeling_qwen3_moe.create_causal_mask = lambda *_, **__: None  # As for GPT-2.
    # Autocast does not reach grouped_mm, so the experts would run in fp32, for which there is no grouped kernel.
    moe._grouped_mm = lambda rows, weight, offs: F.grouped_mm(rows.bfloat16(), weight.bfloat16(), offs=offs)
    keys = config.model.family.write_config(config.model) | {"vocab_size": vocab_size, "use_cache": False}
    with device():
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**keys), attn_implementation="sdpa", experts_implementation="grouped_mm"
        )


def transformers_by_block(stepped: Stepped, config: Config) -> None:
    """GPT-2, Llama or Qwen3-MoE. With `train.compile`, each block is compiled, and so is the head with the loss.

    All blocks share one graph, so this compiles in a fraction of the whole model's time.
    """
    shape, length = config.model, config.data.seq_len
    vocab_size = -(-(shape.vocab_size or 0) // 64) * 64
    if shape.arch in ("llama", "qwen3_moe"):
        model = (_qwen3_moe if shape.experts else _llama)(config, vocab_size)
        parts = [*model.model.layers, model.model.norm]
    else:
        model = _gpt2(vocab_size, shape.layers, shape.heads, shape.hidden, length, shape.dropout)
        parts = [*model.transformer.h, model.transformer.ln_f]

    def head_and_loss(hidden: Tensor, labels: Tensor) -> Tensor:
        return model.loss_function(model.lm_head(hidden), None, vocab_size, shift_labels=labels)

    if config.train.compile:
        head_and_loss = torch.compile(head_and_loss, dynamic=False)
        for part in parts:
            part.compile(dynamic=False)

    def loss_of(batch: dict[str, Tensor]) -> Tensor:
        return head_and_loss(model.base_model(batch["tokens"]).last_hidden_state, batch["labels"])

    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION] * cudnn_is_fastest(device()) + kernels, set_priority=True):
        plain_loop(stepped, config, model.parameters(), loss_of)


def transformers_mbart(stepped: Stepped, config: Config) -> None:
    from transformers import MBartConfig, MBartForConditionalGeneration

    shape = config.model
    sizes = {"layers": shape.layers, "attention_heads": shape.heads, "ffn_dim": shape.ffn_size}
    settings = MBartConfig(
        vocab_size=choose_tokenizer(config.data).vocab_size,
        d_model=shape.hidden,
        max_position_embeddings=shape.max_positions,
        dropout=shape.hidden_dropout_p,
        attention_dropout=shape.attention_dropout_p,
        activation_dropout=shape.activation_dropout_p,
        scale_embedding=shape.scale_embedding,
        use_cache=False,
        **{f"{stack}_{key}": size for stack in ("encoder", "decoder") for key, size in sizes.items()},
    )
    model = MBartForConditionalGeneration(settings).to(device())

    def loss_of(batch: dict[str, Tensor]) -> Tensor:
        logits = model(batch["source"].clamp(min=0), batch["source"] >= 0, batch["tokens"]).logits
        smoothing = config.train.label_smoothing
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), label_smoothing=smoothing)

    plain_loop(stepped, config, model.parameters(), loss_of)


def megatron_core(stepped: Stepped, config: Config) -> None:
    """Its GPT with the local layers, split over all ranks. It is spared the collective of a right gradient norm."""
    torch.cuda.current_device = lambda: "cpu"  # These two patches are all that it needs on a CPU.
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: nullcontext()
    shape, length, ranks = config.model, config.data.seq_len, dist.get_world_size()
    parallel_state.initialize_model_parallel(ranks)
    mpu.initialize_model_parallel(ranks)  # For the batches.
    settings = TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        tensor_model_parallel_size=ranks,
        hidden_dropout=shape.dropout,
        attention_dropout=shape.dropout,
        use_cpu_initialization=True,
    )
    vocab_size = -(-(shape.vocab_size or 0) // (64 * ranks)) * 64 * ranks
    model = GPTModel(
        settings, get_gpt_layer_local_spec(), vocab_size, length, share_embeddings_and_output_weights=True
    )
    positions = torch.arange(length).expand(config.global_batch, -1)
    later = torch.ones(1, 1, length, length).triu(1).bool()
    plain_loop(
        stepped,
        config,
        model.parameters(),
        lambda batch: model(batch["tokens"], positions, later, labels=batch["labels"].clamp(min=0)).mean(),
    )


def products(stepped: Stepped, library: str, flops: float) -> None:
    """Large matrix products, about `flops` a step, by torch's default kernel or by "oneDNN"."""
    size = 2048
    a, b, out = torch.randn(3, size, size)
    count = math.ceil(flops / (2 * size**3))
    keep_freed_memory()
    while True:
        for _ in range(count):
            if library == "oneDNN":
                torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
            else:
                torch.mm(a, b.t(), out=out)
        stepped(count * 2 * size**3)


def nanogpt_recipe(text: str, seed: int, goal: float) -> tuple[float, float]:
    """nanoGPT's published CPU recipe, in transformers. Returns the seconds of its steps up to `goal`, and the loss.

    A run that ends above the goal counts as having reached it at its end.
    """
    torch.manual_seed(seed)
    characters, ids = torch.tensor(list(map(ord, Path(text).read_text()))).unique(return_inverse=True)
    trained, held_out = ids.tensor_split([int(0.9 * len(ids))])
    model = _gpt2(len(characters), layers=4, heads=4, hidden=128, length=64, dropout=0)
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    def loss_of(windows: Tensor) -> Tensor:
        return F.cross_entropy(model(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten())

    seconds = 0.0
    for step in range(1, 2001):
        began, fall = time.perf_counter(), (1 + math.cos(math.pi * (step - 100) / 1900)) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * step / 100 if step < 100 else 1e-4 + 9e-4 * fall
        loss_of(trained.unfold(0, 65, 1)[torch.randint(len(trained) - 64, (12,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds += time.perf_counter() - began
        if step >= 1500 and step % 100 == 0:  # It is far from the goal before that.
            with torch.no_grad():
                windows = held_out.unfold(0, 65, 64)
                loss = sum(float(loss_of(part)) * len(part) for part in windows.split(32)) / len(windows)
            if loss <= goal:
                break
    return seconds, loss
