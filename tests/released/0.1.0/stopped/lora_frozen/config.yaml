# The resolved config. Each job of this run writes it anew.
run:
  dir: stopped/lora_frozen
  seed: 1234
  resume_from: null
  start_step: 0
  allow_changes: []
  time_limit: null
  hang_timeout: 600.0
  lock_timeout: 5.0
model:
  arch: gpt2
  layers: 2
  hidden: 16
  heads: 2
  kv_heads: null
  head_size: null
  ffn_hidden: 32
  vocab_size: 290
  max_positions: 48
  activation: gelu_tanh
  norm: layer
  norm_eps: 1.0e-05
  post_norm: false
  embedding_norm: false
  scale_attention: true
  qk_norm: false
  bias: true
  tie_embeddings: true
  output_bias: false
  scale_embedding: false
  scale_output: false
  positions: learned
  rotary_base: 10000.0
  rotary_stretch: 1.0
  rotary_original_positions: null
  rotary_width: null
  memory: null
  attention_span: null
  encoder_layers: null
  encoder_heads: null
  encoder_ffn_hidden: null
  encoder_positions: null
  encoder_post_norm: null
  token_layout: null
  init: scaled
  init_std: 0.02
  dropout: 0.1
  attention_dropout: null
  hidden_dropout: null
  activation_dropout: null
  init_from: models/gpt2
  experts: 0
  expert_hidden: 128
  tying: []
  encoder_tying: []
  layer_drop: 0.0
  embedding_rank: 0
  causal_encoder: false
  wait_k: 0
  mixed_wait_k: false
  head_gates: false
  ffn_gates: 0
  gate_temperature: 3.0
  learned_temperature: false
  domains: 0
  train_only:
  - lora_adapter
  - norm
  lora_rank: 2
  lora_scale: 1.0
  ia3: false
  adaptors: null
  adaptor_hidden: 512
  adaptor_activation: gelu
  adaptor_dropout: 0.1
  adaptor_scale: 1.0
  adaptor_norm: false
  adaptor_residual: false
  adaptor_parallel: false
  adaptor_kronecker: 0
  adaptor_experts: 0
  adaptor_tying: []
  encoder_adaptor_tying: []
  prompts: 0
  prompt_hidden: 4096
  prompt_activation: gelu
  prompt_dropout: 0.1
  prompt_repeats: 1
  prompt_norm: false
  prompt_residual: false
  prompt_init_std: 0.02
  prompt_from_vocabulary: false
data:
  train:
  - path:
    - text/notes.txt
    weight: null
    name: null
    text_key: null
  valid: []
  test: []
  mono: {}
  parallel: []
  valid_mono: {}
  valid_parallel: []
  parallel_share: 0.5
  temperature: 5.0
  order: shuffled
  buckets:
  - 20
  - 40
  - 60
  - 80
  - 100
  max_words: null
  max_source_words: null
  max_target_words: null
  windows: false
  window_delimiter: ' '
  split:
  - 19.0
  - 1.0
  split_by: tokens
  tokenizer: null
  langs: []
  seq_len: 16
  eval_seq_len: null
  samples: null
  shuffle_stream: false
  mask_eod_loss: false
  reset_positions: false
  reset_attention: false
  append_eod: true
  format: null
  document: file
  text_key: text
  prompt_key: prompt
  delimiter: null
  quotes: true
  encoding: null
  skip_bad_records: false
  cache_dir: null
  prefetch: null
noise:
  objective: infill
  ratio:
  - 0.3
  span_mean: 3.5
  retries: 20
  future: false
  documents: false
  sentence_delimiter: null
  parallel_sources: same_language
  subword_sampling: 0.0
  subword_nbest: 64
  ul2_styles:
  - R
  - S
  - X
  ul2_x_styles:
  - LL
  - LH
  - SH
  ul2_per_batch: false
  ul2_token: true
  ul2_prefix:
  - 0.5
  - 0.75
  ul2_r:
  - 0.15
  - 1.0
  - 3.0
  - 8.0
  ul2_ll:
  - 0.15
  - 1.0
  - 20.0
  ul2_lh:
  - 0.5
  - 10.0
  - 30.0
  ul2_sh:
  - 0.5
  - 1.0
  - 3.0
  - 8.0
translate:
  beam: 4
  length_penalty: 1.0
  repetition_penalty: 1.0
  no_repeat_ngram: 0
  no_source_ngram: 0
  max_length: 2.0
  min_length: 0.1
  early_stopping: true
  metrics: true
  batch: 32
  bleu_tokenizer: 13a
  lowercase: false
train:
  steps: 24
  tokens: null
  epochs: null
  global_batch: 4
  global_tokens: null
  micro_batch: null
  micro_tokens: null
  precision: fp32
  clip_grad: 0.05
  label_smoothing: 0.0
  recompute: false
  recompute_layers: 1
  compile: false
  exact: false
  apex: []
  log_every: 1
  eval_every: 1000
  eval_samples: null
  eval_batch: null
  patience: 0
  save_every: 1000
  stop_at: null
  histogram_every: 0
  profile_steps: 0
  tf32: false
  skip_steps: []
  peak_tflops: 1.0
loss:
  temperature: 1.0
  ewc: 0.0
  ewc_data: {}
  ewc_batches: 200
  domains: {}
  domain_weight: 0.1
  reverse_domain_gradient: false
  softmax_layers: []
  entropy_weight: 0.0
  parent: null
  parent_shape: {}
  parent_dropout: 0.1
  parent_attention_dropout: null
  parent_activation_dropout: null
  distill:
  - cross_entropy
  distill_weight: 0.7
  distill_temperature: 1.0
  distill_layers: []
  balance_weight: 0.01
  gate_weight: 0.5
  contrastive: false
  unify_encoder: false
loading:
  partial: false
  layers: {}
  encoder_layers: {}
  fresh: []
  new_tokenizer: false
  old_tokenizer: null
optim:
  name: adamw
  lr: 0.003
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  momentum: 0.95
  weight_decay: 0.1
  schedule: cosine
  warmup_steps: 2
  warmup: linear
  warmup_from: 0.0
  decay_steps: null
  min_lr: null
  cycles: 2.0
  waves: 0.5
  cooldown_steps: null
fp16:
  loss_scale: null
  initial_scale: 65536.0
  min_scale: 1.0
  window: 1000
  hysteresis: 2
parallel:
  tensor: 1
  sequence: false
  pipeline: 1
  interleave: 1
  stage_layers: []
  context: 1
  expert: 1
  backend: ddp
  zero: 2
fsdp:
  sharding: full
  shard_size: null
  prefetch: 1
  offload: false
deepspeed:
  config: null
  ignore: []
  offload: none
  torch_adam: false
  recompute: false
checkpoint:
  keep_last: 2
  keep_every: 0
  at_start: false
  deploy: null
  keep_best: true
  best_by: null
  background: true
  load_in_turn: false
  skip_saving: []
  skip_loading: []
guard:
  max_rollbacks: 3
  skip_batches: 10
  max_overflows: 5
  spike: null
  spike_window: 20
wandb:
  project: null
  entity: null
  name: null
