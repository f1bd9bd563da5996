"""Prefix tuning (Li and Liang 2021): learned keys and values that every query of an attention sees."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.models import Converter, Decoder
from megalm.nn import AttentionMask, LayerContext, RngStream, hidden_dropout
from megalm.nn.initializers import Normal, initialize_all_with
from megalm.nn.masks import causal_mask
from megalm.nn.mlp import ACTIVATIONS
from megalm.nn.sublayer import SublayerHook
from megalm.training.run.state import StartingJob


class AddPrompts(Converter):
    keys = ("model.prompts",)
    unsupported = {"parallel.context": "the prompts are sharded by the tensor ranks' heads alone"}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.needs_a_run = "prompt_from_vocabulary" if config.prompt_from_vocabulary else None

    def convert(self, model: Decoder) -> None:
        for stack in model.stacks():
            stack.layers_use_step_key = True
        for config, name, sublayer in model.all_sublayers():
            if name != "feed_forward":
                sublayer.add_hook(Prompts(config, name), "prompt_params")

    def finish_initializing(self, job: StartingJob) -> None:
        """Start each table that no stored model gave from random rows of the token embedding."""
        if not self.config.prompt_from_vocabulary:
            return
        loop, setup = job.loop, job.setup
        shards, seed = loop.backend.state().shards["model"], setup.config.run.seed
        embedding = [
            shard for shard in shards if shard.box.name == "embedding.tokens.weight" and shard.copy == 0
        ]
        tables = [
            f"{path}.table" for path, module in job.model.named_modules() if isinstance(module, _Prefix)
        ]
        for name in tables:
            if setup.transplant and setup.transplant.fills(name):
                continue
            whole = torch.zeros(job.model.shapes[name], device="cpu")
            for number, row in enumerate(whole):
                token = mpu.make_key(seed, name, number) % setup.corpora.tokenizer.vocab_size
                for shard in embedding:
                    (first_token, first_column), (tokens, columns) = shard.box.offset, shard.box.size
                    if 0 <= token - first_token < tokens:
                        row[first_column : first_column + columns] = shard.tensor[token - first_token]
            if loop.world.size > 1:
                dist.all_reduce(whole, group=loop.world.group)
            for shard in shards:
                if shard.box.name == name:
                    shard.tensor.copy_(shard.box.of_whole(whole))
        loop.backend.adopt()


class _Prefix(nn.Module):
    """Computes the prefix's keys, or its values. Every tensor rank computes those of all heads."""

    def __init__(self, config: ModelConfig, name: str) -> None:
        super().__init__()
        width, hidden = config.kv_head_count * config.head_width, config.prompt_hidden
        self.config, self.stream = config, RngStream.named(name)
        self.table = nn.Parameter(torch.zeros(config.prompts, width))
        self.table_norm = nn.LayerNorm(width) if config.prompt_residual or not hidden else nn.Identity()
        if hidden:
            self.input_norm = nn.LayerNorm(width) if config.prompt_norm else nn.Identity()
            self.up, self.down = nn.Linear(width, hidden, False), nn.Linear(hidden, width, False)

    def forward(self, step_key: Tensor | None) -> Tensor:
        config = self.config
        x = table = self.table_norm(self.table).unsqueeze(0)
        keys = None if step_key is None else step_key.view(1)
        for repeat in range(config.prompt_repeats if config.prompt_hidden else 0):
            inner = ACTIVATIONS[config.prompt_activation](self.up(self.input_norm(x)))
            x = self.down(hidden_dropout(inner, config.prompt_dropout, keys, self.stream + repeat))
        return x + table if config.prompt_residual else x


class Prompts(SublayerHook):
    uses_per_token = 0

    def __init__(self, config: ModelConfig, sublayer: str) -> None:
        super().__init__()
        self.key = _Prefix(config, f"{sublayer}.prompt_key")
        self.value = _Prefix(config, f"{sublayer}.prompt_value")
        initialize_all_with(self, Normal(config.prompt_init_std))

    def before_scores(
        self, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, ctx: LayerContext
    ) -> tuple[Tensor, Tensor, AttentionMask]:
        def compute_prefix() -> Tensor:
            all_heads = torch.stack([self.key(ctx.step_key), self.value(ctx.step_key)])
            local_heads = mpu.scatter_to_model_parallel_region(all_heads).unflatten(-1, (-1, key.shape[3]))
            return local_heads.transpose(2, 3).to(key.dtype)

        prefix = compute_prefix() if ctx.cache is None else ctx.cache.constant(self, compute_prefix)
        prefix_key, prefix_value = prefix.expand(-1, len(key), -1, -1, -1)
        sizes = (query.shape[2], key.shape[2], key.device)
        dense = mask.to_dense(*sizes)
        dense = causal_mask(*sizes) if dense is None else dense
        dense = F.pad(dense, (prefix_key.shape[2], 0), value=0 if dense.is_floating_point() else True)
        return torch.cat([prefix_key, key], 2), torch.cat([prefix_value, value], 2), AttentionMask(dense)
