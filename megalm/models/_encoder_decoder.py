"""The encoder-decoder: a decoder whose blocks also attend to a second stack. Both share the token table."""

from typing import Any

import torch
from torch import Tensor

import mpu
from megalm.config import ModelConfig
from megalm.models._decoder import Decoder
from megalm.models._stack import Pass, Stack
from megalm.nn import Notes, StackInput, View, causal_mask

_ENCODER_SITE, _WAIT_K_SITE = 2**20, 2**20 + 1  # Beyond those of the decoder's layers.


class _Encoder(Stack):
    def __init__(self, config: ModelConfig, keyed_attention_dropout: bool) -> None:
        super().__init__()
        self.embedding = StackInput(config)
        self._add_stack(config, "encoder", keyed_attention_dropout)


class EncoderDecoder(Decoder):
    """mBART or BART."""

    def _add_layers(self) -> None:
        self.encoder = _Encoder(self.config.encoder, self.keyed_attention_dropout)
        super()._add_layers()

    def forward(  # type: ignore[override]
        self,
        source: Tensor,
        tokens: Tensor | None = None,
        source_mask: Tensor | None = None,
        *,
        encoded: Tensor | None = None,
        keys: Tensor | None = None,
        step_key: Tensor | None = None,
        notes: Notes | None = None,
        **options: Any,
    ) -> Any:
        """What the decoder gives for `tokens` with its `options` or, with no tokens, the encoder's states.

        source: [batch, length], padded on the right, where `source_mask` [batch, length] is false.
        encoded: the states from an earlier call. `tokens` may then have several rows for each of its own.
        """
        real = torch.ones_like(source, dtype=torch.bool) if source_mask is None else source_mask.bool()
        keys = self._dropout_keys(keys, source.shape[:1], source.device)
        step_key = self._dropout_keys(step_key, (), source.device)
        if encoded is None:
            own = [None if key is None else mpu.fold_keys(key, _ENCODER_SITE) for key in (keys, step_key)]
            encoded = self._encode(source, real, Pass(own[0], own[1], notes))
        if tokens is None:
            return encoded
        if notes is not None:
            notes.add("encoded", "states", encoded)

        def with_source(view: View, positions: Tensor) -> View:
            return view._replace(source=encoded, source_mask=self._source_mask(real, positions, step_key))

        return super().forward(
            tokens, keys=keys, step_key=step_key, notes=notes, extend_view=with_source, **options
        )

    def _encode(self, source: Tensor, real: Tensor, own: Pass) -> Tensor:
        encoder, length, mask = self.encoder, source.shape[1], real[:, None, None]
        if causal := bool(self.config.causal_encoder or self.config.wait_k):
            mask = mask & causal_mask(length, length, source.device)
        positions = self._positions(length, source.device)
        x = encoder.embedding(self.embedding.vectors(source), positions, own.keys)
        view = encoder.embedding.positions.view(positions, length, mask, None)
        view = view._replace(real=real, dropless=causal and not self.training)
        return encoder.final_norm(encoder.run_stack(self._run_blocks, x, view, own))

    def _source_mask(self, real: Tensor, positions: Tensor, step_key: Tensor | None) -> Tensor:
        k: Any = self.config.wait_k
        if not k:
            return real[:, None, None]
        if self.config.mixed_wait_k and step_key is not None:
            k = 1 + (mpu.keyed_uniform(mpu.fold_keys(step_key, _WAIT_K_SITE)) * k).long()
        return real[:, None, None] & (
            torch.arange(real.shape[1], device=real.device) < positions[:, None, :, None] + k
        )


def model_class(config: ModelConfig) -> type[Decoder]:
    return EncoderDecoder if config.has_encoder else Decoder
