// SCAN (Lake and Baroni 2018). APP_DATA is a folder with scan/tasks_train_simple.txt and its fellows.
//   APP_DATA=data APP_DS_SPLIT=simple megalm experiment --configs examples/experiments/scan.jsonnet full_step
local split = std.extVar('APP_DS_SPLIT');
{
  global_vars: { dirs: { data: std.extVar('APP_DATA') } },
  model: {
    type: 'mbart',
    config: { decoder_layers: 2, encoder_layers: 2, d_model: 96, decoder_attention_heads: 4, decoder_ffn_dim: 192, dropout: 0 },
  },
  dataset: {
    directory: 'scan',
    train_filename: 'tasks_train_%s.txt' % split,
    test_filename: 'tasks_test_%s.txt' % split,
    validation_from_train: 0.03,  // SCAN has no validation set.
    instance_processor: { type: 'scan' },
  },
  trainer: {
    max_steps: 4000,
    target_batch_size: 64,
    per_device_eval_batch_size: 128,
    learning_rate: 3e-3,
    eval_steps: 500,
    save_steps: 500,
    metric_for_best_model: 'loss',
    generation_max_length: 64,
  },
  analyzers: [{ type: 'seq2seq' }],
}
