// Reversing a list of digits. It makes its own data, and tests on lists longer than any in training.
//   megalm experiment --configs examples/experiments/reverse.jsonnet full_step
{
  model: {
    type: 'custom_decoder_only_t5',
    position_encoding_type: 't5_relative_bias',
    config: { num_layers: 3, d_model: 64, num_heads: 4, d_ff: 128, dropout_rate: 0 },
  },
  tokenizer: { type: 'whitespace' },
  dataset: {
    is_decoder_only: true,
    instance_processor: {
      type: 's2s_reverse',
      generate: {
        train: { count: 20000, max_length: 8 },
        valid: { count: 300, max_length: 8 },
        test: { count: 300, max_length: 12 },
      },
    },
  },
  trainer: {
    max_steps: 2000,
    target_batch_size: 64,
    learning_rate: 5e-3,
    eval_steps: 250,
    save_steps: 250,
    generation_max_length: 32,
    callbacks: [{ type: 'save_predictions' }],
  },
  analyzers: [
    { type: 'seq2seq' },
    { type: 'attention', num_examples_per_category: 1 },
    { type: 'runtime', max_categories: 4 },
  ],
  hp_search_space: {
    n_trials: 8,
    trainer: { learning_rate: { low: 3e-4, high: 3e-2, log: true } },
    model: { config: { num_layers: [2, 3] } },
  },
}
