// A layer over scan.jsonnet: a decoder-only T5 with the position encoding APP_POSITIONS.
{
  model: {
    type: 'custom_decoder_only_t5',
    position_encoding_type: std.extVar('APP_POSITIONS'),
    config: { num_layers: 3, d_model: 64, num_heads: 4, d_ff: 128, dropout_rate: 0 },
  },
  dataset+: { is_decoder_only: true },
  trainer+: { max_steps: 3000, learning_rate: 5e-3 },
}
