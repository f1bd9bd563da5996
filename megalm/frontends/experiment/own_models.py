"""megalm's tensor-parallel models in an experiment, configured by transformers' names or by their own."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from data_utils.sampling import IGNORE_INDEX
from megalm.config import ModelConfig, Search
from megalm.convert import open_model
from megalm.frontends.experiment.hugging_face import published_config
from megalm.frontends.experiment.model import Model
from megalm.frontends.experiment.registry import ConfigError, under, unknown_key, validated
from megalm.frontends.modules import first_rows, weight_shards
from megalm.inference import Draft, Rules, Sampling, beam_search, decode_steps
from megalm.models import model_class
from megalm.nn import AuxOutputs
from megalm.research.attention_maps import report_attention_maps

Encoding = Literal[
    "t5_relative_bias",
    "none",
    "abs_learned",
    "abs_sinusoid",
    "rotary",
    "alibi",
    "alibi_learned",
    "transformer_xl_relative_encoding",
]
_LEARNED_POSITIONS = 2048
_ENCODINGS: dict[str, dict[str, Any]] = {
    "t5_relative_bias": {"positions": "buckets"},
    "abs_learned": {"positions": "learned", "max_positions": _LEARNED_POSITIONS},
    "abs_sinusoid": {"positions": "sinusoidal"},
    "rotary": {"positions": "rotary_pairs"},
    "transformer_xl_relative_encoding": {"positions": "relative_capped", "scale_attention": True},
}
_THEIR_NAMES = {
    "layers": "n_layer num_layers num_hidden_layers decoder_layers",
    "hidden": "n_embd d_model hidden_size",
    "heads": "n_head num_heads num_attention_heads decoder_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "d_kv d_head head_dim",
    "ffn_hidden": "n_inner d_ff d_inner intermediate_size decoder_ffn_dim",
    "encoder_heads": "encoder_attention_heads",
    "encoder_ffn_hidden": "encoder_ffn_dim",
    "max_positions": "n_positions max_position_embeddings",
    "activation": "activation_function feed_forward_proj hidden_act",
    "norm_eps": "layer_norm_epsilon rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
    "dropout": "dropout_rate",
    "attention_dropout": "attn_pdrop",
    "hidden_dropout": "resid_pdrop",
    "init_std": "initializer_range",
    "rotary_base": "rope_theta",
    "rotary_width": "rotary_dim",
}
_OURS = {theirs: ours for ours, names in _THEIR_NAMES.items() for theirs in names.split()}
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gated-gelu": "geglu", "gated-silu": "swiglu"}
_T5_FIELDS = "num_layers d_model num_heads d_kv d_ff feed_forward_proj dropout_rate layer_norm_epsilon"
# The others are the runtime's to set, or need loss terms that only `megalm train` has.
_KEYS = [
    key for key in ModelConfig.model_fields if key not in ("arch", "vocab_size", "init_from", "token_layout")
]
_NEED_TRAIN = (
    "memory",
    "experts",
    "mtp_layers",
    "adaptor_experts",
    "head_gates",
    "ffn_gates",
    "domains",
    "train_only",
    "prompt_from_vocabulary",
)


class OwnModel(Model):
    splits = True
    _arch: str

    def __init__(
        self,
        config: dict[str, Any] | None = None,
        hf_model_name: str | None = None,
        from_pretrained: bool = False,
        position_encoding_type: Encoding | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        fields = dict(config or {})
        self._name = fields.pop("hf_model_name", hf_model_name)
        with under("config"):
            encoding = validated(
                Encoding | None, fields.pop("position_encoding_type", position_encoding_type)
            )
        if (encoding and "positions" in fields) or position_encoding_type not in (None, encoding):
            raise ConfigError(
                ("position_encoding_type",), "is given in config too, in one way or another. Keep one"
            )
        if from_pretrained and (not self._name or self._arch == "t5_decoder"):
            raise ConfigError(("from_pretrained",), "needs the hf_model_name of a model of this architecture")
        self._loads = from_pretrained and self.needs.fresh
        values = {"arch": self._arch, "max_positions": self.needs.positions, **self._published()}
        values["vocab_size"] = max(len(self.tokenizer), values.get("vocab_size", 0) * from_pretrained)
        if encoding:
            values |= _ENCODINGS.get(encoding, {"positions": encoding})
        if self._arch == "mbart" and values.get("positions") == "buckets":
            values["encoder_positions"] = "buckets_both"
        self._config = self._shape(values, fields)
        self._check_fits_dataset(self._config.has_encoder, ("type",))
        if self.needs.beams > 1 and not self._config.has_encoder:
            raise ConfigError(("type",), "has no beam search, so trainer.generation_num_beams must be 1")
        if self._config.has_position_table and (self._config.max_positions or 0) < self.needs.positions:
            raise ConfigError(
                ("config",),
                f"has {self._config.max_positions} positions, and the dataset's limits and "
                f"trainer.generation_max_length need {self.needs.positions}",
            )

    def _published(self) -> dict[str, Any]:
        if not self._name:
            return {}
        if self._arch == "t5_decoder":
            if (theirs := published_config(self._name)).model_type not in ("t5", "mt5"):
                raise ConfigError(
                    ("hf_model_name",), f"is a {theirs.model_type}, and this type takes the shape of a T5"
                )
            return self._translated({key: getattr(theirs, key) for key in _T5_FIELDS.split()})
        with open_model(self._name, quick=True) as stored:
            if stored.config.arch != self._arch and {stored.config.arch, self._arch} != {"bart", "mbart"}:
                raise ConfigError(
                    ("hf_model_name",), f"is a {stored.config.arch}, and the type is {self._arch}"
                )
            return stored.config.model_dump(exclude_unset=True, exclude={"init_from"})

    def _translated(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        values = {_OURS.get(key, key): value for key, value in fields.items()}
        if "activation" in values:
            gated = {"silu": "swiglu"} if self._arch == "llama" and "hidden_act" in fields else {}
            values["activation"] = (_ACTIVATIONS | gated).get(str(values["activation"]), values["activation"])
        return values

    def _shape(self, values: dict[str, Any], fields: Mapping[str, Any]) -> ModelConfig:
        written: dict[str, str] = {}
        with under("config"):
            for key in fields:
                if (ours := _OURS.get(key, key)) not in _KEYS:
                    raise unknown_key(key, {*_OURS, *_KEYS} - set(_NEED_TRAIN))
                if ours in _NEED_TRAIN:
                    raise ConfigError((key,), "works only with `megalm train`")
                if written.setdefault(ours, key) != key:
                    raise ConfigError((key,), f"means the same as {written[ours]}. Keep one")
            values = values | self._translated(fields)
            if values.get("positions", "relative" * (self._arch == "transformer_xl")) == "relative":
                values = {"attention_span": values["max_positions"], **values, "memory": 0}
            try:
                config = validated(ModelConfig, values)
                config.check_shape()
            except ConfigError as error:
                raise ConfigError(
                    tuple(written.get(str(key), key) for key in error.key), error.reason
                ) from None
            except ValueError as error:
                raise ConfigError((), f"makes no model: {error}") from None
        return config

    @property
    def vocab_size(self) -> int:
        return self._config.vocab_size or 0

    def build(self) -> nn.Module:
        if problem := self._config.split_problem(mpu.get_model_parallel_world_size()):
            raise ConfigError(("config",), f"cannot be split: trainer.parallel.tensor {problem}")
        recompute = mpu.checkpoint if self.needs.recompute else None
        module = model_class(self._config).build(self._config, self.needs.seed, recompute=recompute)
        if self._loads:
            with open_model(self._name) as stored:
                shapes = stored.outline().shapes
                shards = [shard for shard in weight_shards(module) if shard.box.name in shapes]
                for box in (shard.box for shard in shards):
                    # Only the vocabulary may have another size.
                    if box.shape not in (shapes[box.name], (self.vocab_size, *shapes[box.name][1:])):
                        raise ConfigError(
                            ("config",), f"changes the shape of {box.name}, so from_pretrained cannot fill it"
                        )
                stored.load([first_rows(shard, shapes[shard.box.name]) for shard in shards])
        return module

    def _inputs(self, batch: Mapping[str, Tensor]) -> tuple[tuple[Tensor, ...], Tensor]:
        """The module's leading arguments, and the label of each of its outputs."""
        ids, real, labels = batch["input_ids"], batch["attention_mask"], batch["labels"]
        if self._config.has_encoder:
            decoder_ids = F.pad(labels[:, :-1].clamp(min=0), (1, 0), value=self.tokenizer.eos_id)
            return (ids, decoder_ids, real), labels
        # With all padding on the right, the causal mask is enough.
        order = (torch.arange(ids.shape[1], device=ids.device) + real.argmax(1, keepdim=True)) % ids.shape[1]
        return (ids.gather(1, order),), F.pad(labels.gather(1, order)[:, 1:], (0, 1), value=IGNORE_INDEX)

    def logits(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.module(*self._inputs(batch)[0])

    def loss(self, batch: Mapping[str, Tensor], module: Any, smoothing: float = 0.0) -> Tensor:
        inputs, labels = self._inputs(batch)
        keys = {name: batch[name] for name in ("keys", "step_key") if name in batch}
        total = module(*inputs, labels=labels, label_smoothing=smoothing, **keys)
        return total / (labels != IGNORE_INDEX).sum().clamp(min=1)

    def generate(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> list[list[int]]:
        end, banned = self.tokenizer.eos_id, range(len(self.tokenizer), self.vocab_size)
        if self._config.has_encoder:
            search = Search(
                beam=self.needs.beams, max_length=-max(limits), min_length=0, early_stopping=False
            )
            rules = Rules(self._config.layers, [end], end, banned=banned)
            return [found[0].ids for found in beam_search(self.module, prompts, search, rules, self.device)]
        drafts = [Draft(list(prompt), done=limit < 1) for prompt, limit in zip(prompts, limits, strict=True)]
        sampling = Sampling(max(1, *limits), greedy=True)
        for _ in decode_steps(self.module, drafts, sampling, self.device, end_ids=[end], banned=banned):
            for draft, limit in zip(drafts, limits, strict=True):
                draft.done |= len(draft.new) >= limit
        return [draft.new for draft in drafts]

    def attentions(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        report_attention_maps(self.module)
        self.module(*self._inputs(batch)[0], aux=(aux := AuxOutputs("attention")))
        found: dict[str, list[Tensor]] = {}
        for (stack, _, sublayer), logarithms in aux["attention"].items():
            found.setdefault("cross" if sublayer == "cross_attention" else stack, []).append(logarithms.exp())
        return {name: torch.cat(layers) for name, layers in found.items()}


for _name in ("mbart", "gpt2", "llama", "transformer_xl", "custom_decoder_only_t5"):
    _kind: Any = type(_name, (OwnModel,), {"_arch": "t5_decoder" if _name.endswith("t5") else _name})
    Model.register(_name)(_kind)
