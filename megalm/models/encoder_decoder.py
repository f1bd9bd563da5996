"""The encoder-decoder: a decoder whose blocks also attend to an encoder stack. Both share the token embedding."""

from typing import Any, cast

import torch
from torch import Tensor

import mpu
from megalm.config import ModelConfig
from megalm.contracts import Stage
from megalm.models.decoder import Decoder
from megalm.models.stack import Stack
from megalm.models.wrapped import WrappedModel
from megalm.nn import AttentionMask, AuxOutputs, LayerContext
from megalm.nn.context import RoutingMetadata
from megalm.nn.embedding import StackInput
from megalm.nn.masks import causal_mask

_ENCODER_STREAM = 2**20  # It lies beyond the RNG streams of the decoder's layers.


class _Encoder(Stack):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding = StackInput(config.encoder)
        self._add_stack(config, "encoder")


class EncoderDecoder(Decoder):
    """An encoder-decoder model, such as mBART or BART."""

    def _add_layers(self) -> None:
        self.encoder = _Encoder(self.config)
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
        aux: AuxOutputs | None = None,
        stage: Stage = Stage(),  # noqa: B008
        **options: Any,
    ) -> Any:
        """Return what `Decoder.forward` gives for `tokens` and `options`, or without tokens the encoder's states.

        source: [batch, length], padded on the right. `source_mask` [batch, length] is false for the padding.
        encoded: the encoder's states from an earlier call. `tokens` may then have several rows for each source row.
        """
        is_token = torch.ones_like(source, dtype=torch.bool) if source_mask is None else source_mask.bool()
        keys = self._dropout_keys(keys, source.shape[:1], source.device)
        step_key = self._dropout_keys(step_key, (), source.device)
        layers, is_last = self.stages[stage.number], stage.number + 1 == len(self.stages)
        self._receive_aux_totals(aux, stage.received)
        to_next_stage = {}
        if encoded is None:
            encoded = stage.received.get("source")
            if encoder_layers := self.encoder.own_layers(layers):
                ctx = LayerContext(
                    sharding=self._sharding_of_pass(options.get("labels")),
                    keys=None if keys is None else mpu.fold_keys(keys, _ENCODER_STREAM),
                    step_key=None if step_key is None else mpu.fold_keys(step_key, _ENCODER_STREAM),
                    aux=aux,
                )
                encoded = self._encode(source, is_token, ctx, encoder_layers, encoded)
            assert encoded is not None
            to_next_stage = {"source": encoded}
        if tokens is None or not self.own_layers(layers):
            return encoded if is_last else to_next_stage | self._aux_totals(aux, source)
        if aux is not None:
            aux.add("encoded", "states", encoded)

        stage = Stage(stage.number, {**stage.received, "source": encoded, "mask": is_token[:, None, None]})
        result = super().forward(tokens, keys=keys, step_key=step_key, aux=aux, stage=stage, **options)
        return result if is_last else to_next_stage | result

    def _encode(
        self, source: Tensor, is_token: Tensor, ctx: LayerContext, layers: range, x: Tensor | None
    ) -> Tensor:
        """Run some of the encoder's layers. `x` is the output of the pipeline stage before, if there is one."""
        encoder, length, mask = self.encoder, source.shape[1], is_token[:, None, None]
        if encoder.is_causal:
            mask = mask & causal_mask(length, length, source.device)
        positions = self._positions(length, source.device)
        if x is None:
            x = encoder.embedding(self.embedding.look_up(ctx.sharding.context_shard(source)), positions, ctx)
        ctx = ctx._replace(
            attention=encoder.embedding.positions.metadata(positions, length, AttentionMask(mask), None),
            routing=RoutingMetadata(is_token, dropless=encoder.is_causal and not self.training),
        )
        x = encoder.run_layers(self._run_blocks, layers, x, ctx, encoder.hooks)
        return x if layers.stop < self.first_layer else ctx.sharding.gather(encoder.final_norm(x))

    def stage_inputs(  # type: ignore[override]
        self,
        stage: int,
        dtype: torch.dtype,
        source: Tensor,
        tokens: Tensor | None = None,
        *_: Any,
        **options: Any,
    ) -> dict[str, Tensor]:
        first, sharding = self.stages[stage].start, self._sharding_of_pass(options.get("labels"))
        if tokens is not None and first > self.first_layer:
            buffers = super().stage_inputs(stage, dtype, tokens, **options)
        else:
            buffers = self._aux_totals(None, source)
        if options.get("encoded") is None:
            inside_encoder = first < self.first_layer  # The encoder all-gathers its states only at its end.
            shards = sharding.context * (sharding.tensor if inside_encoder else 1)
            buffers["source"] = self._empty_states(source, shards, dtype)
        return buffers


def model_class(config: ModelConfig) -> type[Decoder]:
    if config.is_wrapped:
        return cast(type[Decoder], WrappedModel)  # It has what a job and scoring use of a decoder.
    return EncoderDecoder if config.has_encoder else Decoder


def outline(config: ModelConfig, **options: Any) -> Decoder:
    """The model on the meta device, which has its names and shapes and takes no memory."""
    with torch.device("meta"):
        return model_class(config)(config, **options)
