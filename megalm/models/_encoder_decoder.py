"""The encoder-decoder: a decoder whose blocks also attend to a second stack. Both share the token table."""

from typing import Any

import torch
from torch import Tensor, nn

import mpu
from megalm.config import ModelConfig
from megalm.models._decoder import Decoder
from megalm.nn import Block, StackInput, View, final_norm

_ENCODER_SITE = 2**20  # Beyond those of the decoder's layers.


class _Encoder(nn.Module):
    def __init__(self, config: ModelConfig, keyed_attention_dropout: bool) -> None:
        super().__init__()
        self.embedding = StackInput(config)
        self.blocks = nn.ModuleList(Block(config, keyed_attention_dropout) for _ in range(config.layers))
        self.final_norm = final_norm(config)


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
        **options: Any,
    ) -> Any:
        """What the decoder gives for `tokens` with its `options` or, with no tokens, the encoder's states.

        source: [batch, length], padded on the right, where `source_mask` [batch, length] is false.
        encoded: the states from an earlier call. `tokens` may then have several rows for each of its own.
        """
        real = torch.ones_like(source, dtype=torch.bool) if source_mask is None else source_mask.bool()
        keys = self._dropout_keys(keys, source.shape[:1], source.device)
        if encoded is None:
            encoded = self._encode(source, real, None if keys is None else mpu.fold_keys(keys, _ENCODER_SITE))
        if tokens is None:
            return encoded
        return super().forward(tokens, keys=keys, source=(encoded, real[:, None, None]), **options)

    def _encode(self, source: Tensor, real: Tensor, keys: Tensor | None) -> Tensor:
        encoder, length = self.encoder, source.shape[1]

        def run_block(number: int, x: Tensor, view: View) -> Tensor:
            return encoder.blocks[number](x, view, None if keys is None else mpu.fold_keys(keys, number + 1))

        positions = self._positions(length, source.device)
        x = encoder.embedding(self.embedding.vectors(source), positions, keys)
        view = encoder.embedding.positions.view(positions, length, real[:, None, None], None)
        return encoder.final_norm(self._run_blocks(len(encoder.blocks), run_block, x, view))


def model_class(config: ModelConfig) -> type[Decoder]:
    return EncoderDecoder if config.has_encoder else Decoder
