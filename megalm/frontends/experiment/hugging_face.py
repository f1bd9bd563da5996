"""transformers' encoder-decoder and decoder-only models in an experiment."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from megalm.convert import transformers_folder
from megalm.frontends.experiment.model import Model
from megalm.frontends.experiment.registry import ConfigError, under, unknown_key
from megalm.inference import padded
from megalm.models.foreign import enable_transformers_recompute
from megalm.runtime.errors import UserError
from megalm.runtime.extras import import_extra


@contextmanager
def _loading(key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It reports a bad name, file or field in many ways.
        if isinstance(error, MemoryError):
            raise
        raise ConfigError(
            (key,), f"is refused by transformers: {' '.join(str(error).split())[:300]}"
        ) from None


def published_config(name: str) -> Any:
    transformers = import_extra("transformers", "A Hugging Face model")
    folder = transformers_folder(name)
    with _loading("hf_model_name"):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


@Model.register("hugging_face")
class HuggingFaceModel(Model):
    """`config` has the fields that differ from those of `hf_model_name`, or from the defaults of its `model_type`."""

    _model_type: str | None = None

    def __init__(
        self,
        config: dict[str, Any] | None = None,
        hf_model_name: str | None = None,
        from_pretrained: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._library = import_extra("transformers", "A Hugging Face model")
        fields = dict(config or {})
        self._name = fields.pop("hf_model_name", hf_model_name)
        kind = fields.pop("model_type", self._model_type)
        if not self._name and (from_pretrained or not kind):
            raise ConfigError(("hf_model_name",), "is missing" + ", and so is config.model_type" * (not kind))
        base = published_config(self._name) if self._name else self._configured(kind, {})
        with under("config"):
            for key in fields:
                if not hasattr(base, key):
                    raise unknown_key(key, base.to_dict())
        fields = {base.attribute_map.get(key, key): value for key, value in fields.items()}
        # Through the constructor, since some fields follow from others.
        self._config = self._configured(base.model_type, (base.to_dict() if self._name else {}) | fields)
        loads = from_pretrained and self.needs.fresh
        self._weights = transformers_folder(self._name, weights=True) if loads else None
        self._rows = max(len(self.tokenizer), self._config.vocab_size if from_pretrained else 0)
        self._check_fits_dataset(self._config.is_encoder_decoder, ())
        if not from_pretrained:
            self._take_special_ids()

    def _configured(self, kind: str, fields: Mapping[str, Any]) -> Any:
        with _loading("config"):
            return self._library.AutoConfig.for_model(
                kind, **{k: v for k, v in fields.items() if k != "model_type"}
            )

    def _take_special_ids(self) -> None:
        pad, end = self.tokenizer.pad_id, self.tokenizer.eos_id
        ids = {"pad_token_id": pad, "eos_token_id": end, "bos_token_id": end}
        self._config.update(ids | {"decoder_start_token_id": end} if self._config.is_encoder_decoder else ids)

    @property
    def vocab_size(self) -> int:
        return self._rows

    def build(self) -> nn.Module:
        library, config = self._library, self._config
        auto = library.AutoModelForCausalLM if self.needs.is_decoder_only else library.AutoModelForSeq2SeqLM
        options = {"dtype": torch.float32, "trust_remote_code": False}
        with _loading("hf_model_name" if self._weights else "config"):
            if self._weights:
                module = auto.from_pretrained(self._weights, config=config, **options)
                module.resize_token_embeddings(self._rows)
            else:
                config.vocab_size = self._rows
                module = auto.from_config(config, **options)
        # The published generation settings would change greedy search.
        module.generation_config = library.GenerationConfig()
        if self.needs.recompute:
            enable_transformers_recompute(module)
        return module

    def _call(self, module: Any, batch: Mapping[str, Tensor], **options: Any) -> Mapping[str, Any]:
        room = getattr(self._config, "max_position_embeddings", None)
        rotates = any(hasattr(self._config, key) for key in ("rope_parameters", "rope_theta"))
        length = max(batch[name].shape[1] for name in ("input_ids", "labels") if name in batch)
        if room and length > room and not rotates:
            raise UserError(
                f"An example has {length} tokens, and the model has {room} positions. Raise them in model.config, "
                "or lower dataset.max_source_length and max_target_length."
            )
        return super()._call(module, batch, use_cache=False, **options)

    def generate(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> list[list[int]]:
        config, tokenizer, continues = self._config, self.tokenizer, self.needs.is_decoder_only
        room = getattr(config, "max_position_embeddings", None) or 2**31
        limits = [
            min(limit, room - (len(prompt) if continues else 1))
            for prompt, limit in zip(prompts, limits, strict=True)
        ]
        ids = padded(prompts, -1, self.device, left=continues)
        first = ids.shape[1] if continues else 1
        if len(set(limits)) > 1 and (self.needs.beams > 1 or first + max(limits) > room):
            # A batch has one length limit, and here each prompt needs its own.
            return [
                self.generate([prompt], [limit])[0] for prompt, limit in zip(prompts, limits, strict=True)
            ]
        if max(limits) < 1:
            return [[] for _ in prompts]
        is_mbart = config.model_type == "mbart"
        start = tokenizer.eos_id if is_mbart else getattr(config, "decoder_start_token_id", None)
        rows = self.module.generate(
            input_ids=ids.where(ids >= 0, tokenizer.pad_id),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(limits),
            num_beams=self.needs.beams,
            do_sample=False,
            use_cache=True,
            pad_token_id=tokenizer.pad_id,
            eos_token_id=tokenizer.eos_id,
            **({} if continues else {"decoder_start_token_id": start}),
        )[:, first:].tolist()
        return [
            list(takewhile(tokenizer.eos_id.__ne__, row[: max(0, limit)]))
            for row, limit in zip(rows, limits, strict=True)
        ]

    def attentions(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for part in self.module.modules():  # Only the plain kernel has the probabilities.
            if hasattr(getattr(part, "config", None), "_attn_implementation"):
                part.config._attn_implementation = "eager"
        output = self._call(self.module, batch, output_attentions=True)
        names = {
            "encoder_attentions": "encoder",
            "decoder_attentions": "decoder",
            "attentions": "decoder",
            "cross_attentions": "cross",
        }
        return {ours: torch.cat(output[theirs]) for theirs, ours in names.items() if output.get(theirs)}


@Model.register("seq2seq_t5")
class T5(HuggingFaceModel):
    _model_type = "t5"
