"""What an experiment asks of a model. The base class serves any module that is called as transformers' are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data_utils.sampling import IGNORE_INDEX
from megalm.frontends.experiment.registry import ConfigError, Key, Registrable
from megalm.frontends.experiment.tokenizers import Tokenizer
from megalm.frontends.modules import forward_takes
from megalm.runtime.errors import UserError


@dataclass(frozen=True)
class Needs:
    """What the rest of the config asks of the model.

    It must take `positions` tokens, and decode with `beams`. `recompute` is `trainer.gradient_checkpointing`.
    It starts with its published weights only if `fresh`, since stored ones replace them otherwise.
    """

    is_decoder_only: bool
    positions: int
    seed: int
    fresh: bool
    recompute: bool = False
    beams: int = 1


class Model(Registrable):
    """A subclass defines `build`. Its module takes `input_ids`, `attention_mask` and `labels`, and returns a
    mapping with `logits`: those for `labels` or, in a decoder-only model, for each next token.
    """

    default_implementation = "hugging_face"
    splits = False  # Whether it is built on mpu's layers.
    module: Any

    def __init__(self, tokenizer: Tokenizer, needs: Needs, pretrained_path: str | None = None) -> None:
        self.tokenizer, self.needs, self.pretrained_path = tokenizer, needs, pretrained_path

    def build(self) -> nn.Module:
        """With its first weights. torch's generator is seeded."""
        raise NotImplementedError

    @property
    def vocab_size(self) -> int:
        """The number of tokens that the embedding must hold."""
        return len(self.tokenizer)

    @property
    def device(self) -> torch.device:
        """The device of the module's parameters."""
        return next(self.module.parameters()).device

    def _check_fits_dataset(self, has_encoder: bool, key: Key) -> None:
        if has_encoder == self.needs.is_decoder_only:
            kind, needed = ("has an encoder", "false") if has_encoder else ("is decoder-only", "true")
            raise ConfigError(key, f"{kind}, so dataset.is_decoder_only must be {needed}")

    def _call(self, module: Any, batch: Mapping[str, Tensor], **options: Any) -> Mapping[str, Any]:
        takes = forward_takes(self.module.__class__, "position_ids")
        return module(
            **{name: value for name, value in batch.items() if takes or name != "position_ids"}, **options
        )

    def logits(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Run the module on a batch, and return its logits [batch, sequence, vocab]."""
        return self._call(self.module, batch)["logits"]

    def loss(self, batch: Mapping[str, Tensor], module: Any, smoothing: float = 0.0) -> Tensor:
        """The mean over the labels. `module` may be a backend's wrapper of this model's."""
        output = self._call(module, batch)
        if not smoothing and output.get("loss") is not None:
            return output["loss"]
        logits, labels = output["logits"].float(), batch["labels"]
        if self.needs.is_decoder_only:
            logits, labels = logits[:, :-1], labels[:, 1:]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=smoothing)

    def next_logits(self, prompt: list[int], written: Sequence[int] = ()) -> Tensor:
        """Of the token after those `written` so far [vocab]."""
        ids = torch.tensor([[*prompt, *(written if self.needs.is_decoder_only else ())]], device=self.device)
        labels = ids if self.needs.is_decoder_only else ids.new_tensor([[*written, self.tokenizer.eos_id]])
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
        return self.logits(batch)[0, -1, : len(self.tokenizer)].float()

    def generate(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> list[list[int]]:
        """At most so many new tokens for each, without the end token. This one is greedy, and slow."""
        if self.needs.beams > 1:
            raise UserError(
                f"{type(self).__name__} has no beam search, so trainer.generation_num_beams must be 1."
            )
        texts: list[list[int]] = [[] for _ in prompts]
        for prompt, limit, new in zip(prompts, limits, texts, strict=True):
            while len(new) < limit:
                if (token := int(self.next_logits(prompt, new).argmax())) == self.tokenizer.eos_id:
                    break
                new.append(token)
        return texts

    def attentions(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Of one example: "encoder", "decoder" and "cross", as it has them, each [layers, heads, queries, keys]."""
        raise UserError(
            f"{type(self).__name__} does not define `attentions`, which the attention analyzer needs."
        )

    def count_labels(self, batch: Mapping[str, Tensor]) -> int:
        """Count the labels of a batch that contribute to the loss."""
        return int((batch["labels"][:, int(self.needs.is_decoder_only) :] != IGNORE_INDEX).sum())
