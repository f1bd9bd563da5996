"""The encoder-decoder: a decoder whose blocks also attend to a second stack. Both share the token table."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import mpu
from megalm.config import ModelConfig
from megalm.models.decoder import Decoder
from megalm.models.stack import Pass, Stack
from megalm.nn import Notes, Split, StackInput, View, causal_mask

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
        stage: int = 0,
        received: Mapping[str, Tensor] | None = None,
        **options: Any,
    ) -> Any:
        """What the decoder gives for `tokens` with its `options` or, with no tokens, the encoder's states.

        source: [batch, length], padded on the right, where `source_mask` [batch, length] is false.
        encoded: the states from an earlier call. `tokens` may then have several rows for each of its own.
        """
        real = torch.ones_like(source, dtype=torch.bool) if source_mask is None else source_mask.bool()
        keys = self._dropout_keys(keys, source.shape[:1], source.device)
        step_key = self._dropout_keys(step_key, (), source.device)
        layers, is_last = self.stages[stage], stage + 1 == len(self.stages)
        self._take_up_notes(notes, received := received or {})
        handed = {}
        if encoded is None:
            encoded = received.get("source")
            if own_layers := self.encoder.own_layers(layers):
                own = [None if key is None else mpu.fold_keys(key, _ENCODER_SITE) for key in (keys, step_key)]
                split = self._split_of_pass(options.get("labels"))
                encoded = self._encode(source, real, Pass(own[0], own[1], notes), own_layers, split, encoded)
            assert encoded is not None
            handed = {"source": encoded}
        if tokens is None or not self.own_layers(layers):
            return encoded if is_last else handed | self._noted_so_far(notes, source)
        if notes is not None:
            notes.add("encoded", "states", encoded)

        def with_source(view: View, positions: Tensor) -> View:
            return view._replace(source=encoded, source_mask=self._source_mask(real, positions, step_key))

        options |= {"keys": keys, "step_key": step_key, "notes": notes, "stage": stage, "received": received}
        result = super().forward(tokens, extend_view=with_source, **options)
        return result if is_last else handed | result

    def stage_inputs(  # type: ignore[override]
        self,
        stage: int,
        dtype: torch.dtype,
        source: Tensor,
        tokens: Tensor | None = None,
        *_: Any,
        **options: Any,
    ) -> dict[str, Tensor]:
        first, split = self.stages[stage].start, self._split_of_pass(options.get("labels"))
        if tokens is not None and first > self.first_layer:
            rooms = super().stage_inputs(stage, dtype, tokens, **options)
        else:
            rooms = self._noted_so_far(None, source)
        if options.get("encoded") is None:
            rooms["source"] = self._room(
                source, split.context * (split.tensor if first < self.first_layer else 1), dtype
            )
        return rooms

    def _encode(
        self, source: Tensor, real: Tensor, own: Pass, layers: range, split: Split, x: Tensor | None
    ) -> Tensor:
        """`x` is what the layers before have given, if there are any."""
        encoder, length, mask = self.encoder, source.shape[1], real[:, None, None]
        if causal := bool(self.config.causal_encoder or self.config.wait_k):
            mask = mask & causal_mask(length, length, source.device)
        positions = self._positions(length, source.device)
        if x is None:
            x = encoder.embedding(
                self.embedding.vectors(split.of_context(source)), positions, own.keys, split
            )
        view = encoder.embedding.positions.view(positions, length, mask, None)._replace(
            real=real,
            dropless=causal and not self.training,
            expert_shape=self._expert_shape(source),
            split=split,
        )
        x = encoder.run_stack(self._run_blocks, layers, x, view, own)
        return x if layers.stop < self.first_layer else split.gather(encoder.final_norm(x))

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


def outline(config: ModelConfig, **options: Any) -> Decoder:
    """The model on the meta device: its names and shapes, and no memory."""
    with torch.device("meta"):
        return model_class(config)(config, **options)
