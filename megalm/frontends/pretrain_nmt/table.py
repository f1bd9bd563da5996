"""Every flag of pretrain_nmt."""

from megalm.frontends.flags import OWN_FLAGS, Flag, Table, idle, needing

_ACTIVATIONS = ("gelu", "gelu_new", "relu", "relu2", "silu", "swish", "tanh", "identity")
_NOT_IN_PRETRAINING = "It is for fine-tuning on several sources."
_BY_BLOCK = "Each block is one FSDP unit."


def _stacks(name: str, default: object, text: str, keys: tuple[str, str] | None = None) -> list[Flag]:
    """A flag for the encoder and one for the decoder."""
    return [
        Flag(name.format(stack), default, text.format(stack), keys and keys[number])
        for number, stack in enumerate(("encoder", "decoder"))
    ]


def _ul2_spans(style: str, ratio: float, spans: str, means: object, std: float) -> list[Flag]:
    name = style.removeprefix("x_").upper()
    return [
        Flag(f"--ul2_{style}_max_to_mask", ratio, f"The share of the words that {name} masks."),
        Flag(
            f"--ul2_{style}_{spans}_mean",
            means,
            "The mean length of its spans.",
            kind=float,
            many=spans == "spans",
        ),
        Flag(f"--ul2_{style}_{spans}_std", std, "Their spread."),
    ]


TABLE: Table = {
    "Ranks": (
        Flag("--nodes", 1, "Hosts. Run the command on each.", aliases=["-n"]),
        Flag("--gpus", 8, "Ranks on each host: GPUs, or else CPU processes.", aliases=["-g"]),
        Flag("--nr", 0, "This host's number, from 0.", aliases=["-nr"]),
        Flag("--ipaddr", "localhost", "How all hosts reach the first.", aliases=["-a"]),
        Flag("--port", 26023, "Where they meet. One host takes a free port.", aliases=["-p"]),
    ),
    "Optimizer": (
        Flag(
            "--num_batches",
            2_000_000,
            "Updates in all, over both kinds of data and all resumes.",
            "train.steps",
        ),
        Flag("--multistep_optimizer_steps", 1, "Micro-batches in an update."),
        Flag("--lr", 1e-3, "AdamW's peak rate.", "optim.lr"),
        Flag("--adam_eps", 1e-9, "Its epsilon.", "optim.eps"),
        Flag("--weight_decay", 1e-5, "Of all but biases and norms.", "optim.weight_decay"),
        Flag("--max_gradient_clip_value", 1.0, "The largest gradient norm. 0 is off.", "train.clip_grad"),
        Flag("--adam_8bit", False, "Keep AdamW's state in 8 bits."),
        Flag("--rms_adam", False, "Scale each tensor's step by its root mean square."),
        Flag("--warmup_steps", 16000, "Updates over which the rate rises.", "optim.warmup_steps"),
        Flag(
            "--lr_scheduler", "linear", "How it falls.", choices=("linear", "cosine", "cosine_with_restarts")
        ),
        Flag(
            "--cosine_scheduler_num_cycles", 0.5, "The waves of cosine, or the falls of cosine_with_restarts."
        ),
    ),
    "Memory": (
        Flag("--fp16", False, "Mixed precision, with loss scaling."),
        *needing("fp16", Flag("--init_scale", 65536.0, "The first loss scale.", "fp16.initial_scale")),
        Flag("--allow_tf32_matmul", False, "Let a GPU use TF32.", "train.tf32"),
        Flag("--gradient_checkpointing", False, "Recompute each layer in the backward pass."),
        Flag("--activation_checkpointing", False, "The same."),
        Flag("--use_fsdp", False, "Shard the weights and the optimizer's state."),
        *needing(
            "use_fsdp",
            Flag(
                "--sharding_strategy",
                "FULL_SHARD",
                "What is sharded, and over which ranks.",
                choices=("FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2"),
            ),
            Flag("--nodes_per_hsdp_group", 1, "Hosts in a replica, for the hybrid strategies."),
            Flag("--forward_prefetch", False, "Gather two blocks ahead, and not one."),
            Flag("--backward_prefetch", False, "The same."),
            Flag("--fsdp_cpu_offload", False, "Keep the state on the host.", "fsdp.offload"),
        ),
        idle("--auto_wrap_policy", _BY_BLOCK, "transformer"),
        idle("--fsdp_min_params", _BY_BLOCK, 2000),
    ),
    "Saving and tracking": (
        Flag(
            "--model_path",
            "ddpdefault",
            "The run folder. If it has checkpoints, the run resumes.",
            "run.dir",
            aliases=["-m"],
        ),
        Flag(
            "--save_every",
            1000,
            "Updates between checkpoints, besides the start and the end.",
            "train.save_every",
        ),
        Flag("--save_intermediate_checkpoints", False, "Keep some for good."),
        *needing(
            "save_intermediate_checkpoints",
            Flag(
                "--save_intermediate_checkpoints_every",
                10000,
                "Updates between those.",
                "checkpoint.keep_every",
            ),
        ),
        Flag(
            "--supported_languages", None, "For the deploy folder: a list such as Hindi-<2hi>-English-<2en>."
        ),
        Flag(
            "--save_weights_and_gradeint_info",
            False,
            "Histograms of weights and gradients, every 1,000 updates.",
        ),
        Flag("--wb", False, "Log to Weights & Biases."),
        *needing(
            "wb",
            Flag("--wb_project", "YANMT", "Its project.", "wandb.project"),
            Flag("--wb_run", "exp", "Its run's name.", "wandb.name"),
        ),
    ),
    "Data. Lists are separated by commas": (
        Flag("--langs", "", "The language of each monolingual file."),
        Flag(
            "--mono_src",
            "",
            "Those files, an example a line. FILE.00, FILE.01 and so on stand for a FILE that is absent.",
        ),
        Flag("--train_src", "", "Parallel source files."),
        *needing(
            "train_src",
            Flag("--train_tgt", "", "Their targets."),
            Flag("--train_slang", "en", "The sources' languages."),
            Flag("--train_tlang", "hi", "The targets' languages."),
            Flag("--bilingual_train_frequency", 0.0, "The share of the updates that are parallel."),
            Flag("--max_src_length", 256, "Words of a parallel source.", "data.max_source_words"),
            Flag("--max_tgt_length", 256, "Words of a parallel target.", "data.max_target_words"),
            Flag("--source_masking_for_bilingual", False, "Mask every parallel source."),
            Flag("--is_summarization", False, "Mask none, even between equal languages."),
            Flag(
                "--unify_encoder",
                False,
                "Parallel updates only draw the two encodings together.",
                "loss.unify_encoder",
            ),
        ),
        Flag(
            "--data_sampling_temperature",
            5.0,
            "A corpus's share goes by its lines to the power 1/T.",
            "data.temperature",
        ),
        *needing("mono_src", Flag("--max_length", 128, "Words of a monolingual example.", "data.max_words")),
        Flag("--hard_truncate_length", 1024, "Subwords of any side, tags included.", "data.seq_len"),
        Flag("--sliding_window_shard", False, "Cut long lines into several examples.", "data.windows"),
        *needing(
            "sliding_window_shard",
            Flag("--sliding_sharding_delimiter", " ", "Where.", "data.window_delimiter"),
        ),
        Flag("--batch_size", 4096, "Tokens for each rank and micro-batch."),
        Flag("--batch_size_indicates_lines", False, "It counts examples."),
        Flag("--sorted_batching", False, "Sort each 20,000 examples by length."),
        Flag("--bucketed_batching", False, "Draw each batch from one bucket of lengths."),
        *needing(
            "bucketed_batching",
            Flag("--bucket_intervals", [20, 40, 60, 80, 100], "Their borders.", "data.buckets", many=True),
        ),
        idle("--shard_files", "Corpora are indexed, and every rank reads its own examples."),
        idle("--multi_source", _NOT_IN_PRETRAINING),
        idle("--cross_distillation", _NOT_IN_PRETRAINING),
    ),
    "Tokenizer": (
        Flag(
            "--tokenizer_name_or_path",
            "ai4bharat/indic-bert",
            "A folder, a hub name or byte. A loaded model has its own.",
        ),
        Flag(
            "--use_official_pretrained_tokenizer",
            False,
            "It is mBART's, mBART-50's or BART's: use that token layout.",
        ),
        Flag("--tokenization_sampling", False, "Draw other cuts into subwords."),
        *needing(
            "tokenization_sampling",
            Flag(
                "--tokenization_nbest_list_size",
                64,
                "The cuts of a word that a unigram model draws from.",
                "noise.subword_nbest",
            ),
            Flag(
                "--tokenization_alpha_or_dropout",
                0.1,
                "Its alpha, or BPE's dropout.",
                "noise.subword_sampling",
            ),
        ),
    ),
    "Noise": (
        Flag(
            "--token_masking_probs_range",
            [0.3],
            "The share of masked words, or two to draw between.",
            "noise.ratio",
            many=True,
        ),
        Flag("--token_masking_lambda", 3.5, "The mean length of a span.", "noise.span_mean"),
        Flag(
            "--max_masking_retries",
            20,
            "Rejected spans in a row that end an example's masking.",
            "noise.retries",
        ),
        Flag("--span_prediction", False, "The target is the list of masked spans."),
        Flag("--span_to_sentence_prediction", False, "The source is that list."),
        Flag("--future_prediction", False, "Mask only in the second half.", "noise.future"),
        Flag("--is_document", False, "Lines are documents, whose sentences are shuffled.", "noise.documents"),
        *needing(
            "is_document",
            Flag(
                "--document_level_sentence_delimiter",
                "</s>",
                "The word between sentences.",
                "noise.sentence_delimiter",
            ),
        ),
        Flag("--ul2_denoising", False, "UL2's mixture of objectives."),
        *needing(
            "ul2_denoising",
            Flag("--denoising_styles", ["R", "S", "X"], "Those to draw from.", "noise.ul2_styles", many=True),
            Flag(
                "--x_denoising_styles", ["LL", "LH", "SH"], "The kinds of X.", "noise.ul2_x_styles", many=True
            ),
            Flag(
                "--ul2_denoising_same_objective_per_batch",
                False,
                "One for a whole update.",
                "noise.ul2_per_batch",
            ),
            Flag("--ignore_paradigm_token", False, "Put no <R>, <S> or <X> before the source."),
            Flag("--ul2_s_min_prefix_to_keep", 0.5, "The least of a text that S keeps."),
            Flag("--ul2_s_max_prefix_to_keep", 0.75, "The most."),
            *_ul2_spans("r", 0.15, "spans", [3, 8], 1.0),
            *_ul2_spans("x_ll", 0.15, "span", 20, 1.0),
            *_ul2_spans("x_lh", 0.5, "span", 30, 10.0),
            *_ul2_spans("x_sh", 0.5, "spans", [3, 8], 1.0),
        ),
    ),
    "Model": (
        *_stacks("--{}_layers", 6, "Layers of the {}.", ("model.encoder_layers", "model.layers")),
        *_stacks("--{}_attention_heads", 16, "Heads of the {}.", ("model.encoder_heads", "model.heads")),
        *_stacks(
            "--{}_ffn_dim",
            4096,
            "The feed-forward width of the {}.",
            ("model.encoder_ffn_hidden", "model.ffn_hidden"),
        ),
        Flag("--d_model", 1024, "The model's width.", "model.hidden"),
        Flag("--activation_function", "gelu", "Of the feed-forward layers.", choices=_ACTIVATIONS[:-2]),
        Flag("--dropout", 0.1, "Of embeddings and sublayer outputs.", "model.dropout"),
        Flag("--attention_dropout", 0.1, "Of attention probabilities.", "model.attention_dropout"),
        Flag("--activation_dropout", 0.1, "Inside the feed-forward layers.", "model.activation_dropout"),
        Flag("--layerdrop", 0.0, "The chance that a layer has no effect on an update.", "model.layer_drop"),
        *_stacks(
            "--postnorm_{}",
            False,
            "Norm after each residual sum of the {}.",
            ("model.encoder_post_norm", "model.post_norm"),
        ),
        Flag("--no_embed_norm", False, "No norm after the embeddings."),
        Flag(
            "--scale_embedding",
            False,
            "Multiply them by the square root of the width.",
            "model.scale_embedding",
        ),
        Flag(
            "--no_scale_attention_embedding",
            False,
            "Do not divide scores by the square root of the head size.",
        ),
        Flag("--embed_low_rank_dim", 0, "Make the token table this narrow.", "model.embedding_rank"),
        *_stacks("--no_positional_encoding_{}", False, "No positions in the {}. It wins over the next four."),
        Flag("--alibi_encoding", False, "ALiBi."),
        *needing(
            "alibi_encoding",
            Flag("--asymmetric_alibi_encoding", False, "Half of the encoder's heads look each way."),
        ),
        Flag("--rope_encoding", False, "Rotary positions, with xPos."),
        Flag("--positional_encodings", False, "Fixed sines and cosines."),
        *_stacks(
            "--{}_tying_config", None, "The block of each layer of the {}, as in 1-1-2-2. It sets the depth."
        ),
        Flag("--unidirectional_encoder", False, "The encoder looks only back.", "model.causal_encoder"),
        Flag("--wait_k", -1, "Target position t sees the first t + k source tokens. -1 is off."),
        Flag("--mixed_wait_k", False, "Draw k for each update, from 1 to that.", "model.mixed_wait_k"),
        Flag(
            "--initialization_scheme",
            "static",
            "How weights start.",
            choices=("static", "xavier", "kaiming", "depth_scaled_xavier"),
        ),
        Flag("--init_std", 0.02, "The spread of static.", "model.init_std"),
        Flag("--use_moe", False, "Mixtures of experts in place of the feed-forward layers."),
        *needing(
            "use_moe",
            Flag("--num_experts", 8, "In each.", "model.experts"),
            Flag("--expert_ffn_size", 128, "The width inside one.", "model.expert_hidden"),
        ),
        Flag("--sparsify_attention", False, "Learn a gate on each head.", "model.head_gates"),
        Flag("--sparsify_ffn", False, "Learn gates on blocks of feed-forward units."),
        *needing("sparsify_ffn", Flag("--num_sparsify_blocks", 8, "In each layer.", "model.ffn_gates")),
        *needing(
            "sparsify_attention sparsify_ffn",
            Flag(
                "--sparsification_temperature",
                3.0,
                "Higher makes the gates' draws sharper.",
                "model.gate_temperature",
            ),
            Flag(
                "--sparsification_lambda", 0.5, "The weight of the penalty on open gates.", "loss.gate_weight"
            ),
        ),
    ),
    "Light tuning. No method freezes anything by itself": (
        Flag("--freeze_exception_list", None, "Train only the tensors whose names hold one of these."),
        Flag("--lora_adaptors", False, "LoRA on every attention: lora_adapter."),
        *needing("lora_adaptors", Flag("--lora_adaptor_rank", 2, "Its rank.", "model.lora_rank")),
        Flag("--ia3_adaptors", False, "IA3: ia3_adaptor.", "model.ia3"),
        Flag("--softmax_bias_tuning", False, "A bias on the logits: final_logits_bias.", "model.output_bias"),
        Flag("--adaptor_tuning", False, "An adaptor before each stack's final norm: adaptor_layers."),
        Flag("--deep_adaptor_tuning", False, "One after every sublayer."),
        Flag("--deep_adaptor_tuning_ffn_only", False, "One after every feed-forward layer."),
        *needing(
            "adaptor_tuning deep_adaptor_tuning deep_adaptor_tuning_ffn_only",
            Flag("--adaptor_hidden_size", 512, "The width inside one.", "model.adaptor_hidden"),
            Flag("--adaptor_activation_function", "gelu", "Its activation.", choices=_ACTIVATIONS),
            Flag("--adaptor_dropout", 0.1, "The dropout after that.", "model.adaptor_dropout"),
            Flag("--adaptor_scaling_factor", 1.0, "The factor of its result.", "model.adaptor_scale"),
            Flag("--layernorm_adaptor_input", False, "Norm its input.", "model.adaptor_norm"),
            Flag(
                "--residual_connection_adaptor",
                False,
                "Add its input to its result.",
                "model.adaptor_residual",
            ),
            Flag("--parallel_adaptors", False, "Put it beside the sublayer.", "model.adaptor_parallel"),
            *_stacks(
                "--{}_adaptor_tying_config", None, "The adaptors of each layer of the {}, as in 1-1-2-2."
            ),
            Flag("--hypercomplex", False, "Its matrices are sums of Kronecker products."),
            Flag("--moe_adaptors", False, "It is a mixture of experts."),
        ),
        *needing("hypercomplex", Flag("--hypercomplex_n", 2, "How many.", "model.adaptor_kronecker")),
        *needing("moe_adaptors", Flag("--num_moe_adaptor_experts", 4, "How many.", "model.adaptor_experts")),
        Flag("--prompt_tuning", False, "Learned keys and values in every attention: prompt_params."),
        *needing(
            "prompt_tuning",
            Flag("--num_prompts", 100, "How many.", "model.prompts"),
            Flag(
                "--prompt_projection_hidden_size",
                4096,
                "The width inside their network.",
                "model.prompt_hidden",
            ),
            Flag("--prompt_dropout", 0.1, "Its dropout.", "model.prompt_dropout"),
            Flag("--use_tanh_activation_prompt", False, "tanh in place of GELU."),
            Flag("--recurrent_projections", 1, "How often it is applied.", "model.prompt_repeats"),
            Flag("--layernorm_prompt_projection", False, "Norm its input.", "model.prompt_norm"),
            Flag(
                "--residual_connection_prompt",
                False,
                "Add the normed table to its result.",
                "model.prompt_residual",
            ),
            Flag("--no_projection_prompt", False, "No network: the normed table alone."),
            Flag("--prompt_init_std", 0.02, "The spread of their initial weights.", "model.prompt_init_std"),
            Flag(
                "--initialize_prompts_with_random_embeddings",
                False,
                "Start from rows of the token table.",
                "model.prompt_from_vocabulary",
            ),
        ),
    ),
    "Loss": (
        Flag("--label_smoothing", 0.1, "Of the cross entropy.", "train.label_smoothing"),
        Flag("--softmax_temperature", 1.0, "Divides the logits in training.", "loss.temperature"),
        Flag("--temperature_calibration", False, "Learn that number.", "model.learned_temperature"),
        Flag("--max_ent_weight", -1.0, "The share of the loss that rewards entropy. -1 is off."),
        Flag(
            "--multilayer_softmaxing",
            None,
            "Decoder layers that go through the head too. 0 is the embedding.",
        ),
        Flag(
            "--contrastive_decoder_training",
            False,
            "Subtract the loss of other sources' targets.",
            "loss.contrastive",
        ),
        Flag("--ewc_importance", 0.0, "The weight of elastic weight consolidation.", "loss.ewc"),
        *needing(
            "ewc_importance",
            Flag("--ewc_samples", 200, "Batches that weigh the parameters.", "loss.ewc_batches"),
            Flag("--ewc_langs", "", "The languages of their files."),
            Flag("--ewc_mono_src", "", "Those files."),
        ),
        Flag("--num_domains_for_domain_classifier", 1, "Above 1, train a domain classifier too."),
        Flag("--monolingual_domains", "", "The domain of each monolingual file."),
        Flag("--train_domains", "", "That of each parallel pair of files."),
        Flag("--domain_classifier_loss_weight", 0.1, "Its share of the loss."),
        Flag("--gradient_reversal_for_domain_classifier", False, "Have the model hide the domain."),
        Flag("--distillation", False, "Copy a parent model."),
        *needing(
            "distillation",
            Flag(
                "--parent_pretrained_model",
                "",
                "A run, a model folder, a hub name or a file of weights.",
                "loss.parent",
            ),
            Flag("--distillation_loss_weight", 0.7, "Its share of the loss.", "loss.distill_weight"),
            Flag(
                "--distillation_styles",
                "cross_entropy",
                "Any of that, hidden_layer_regression and attention_distillation.",
            ),
            Flag(
                "--distillation_temperature", 1.0, "Softens both distributions.", "loss.distill_temperature"
            ),
            Flag(
                "--distillation_layer_mapping",
                "1-1,2-2,3-3,4-4,5-5,6-6",
                "Pairs of the parent's layer and the child's.",
            ),
            Flag("--parent_dropout", 0.1, "The parent runs with dropout.", "loss.parent_dropout"),
            Flag("--parent_attention_dropout", 0.1, "Of its attention.", "loss.parent_attention_dropout"),
            Flag("--parent_activation_dropout", 0.1, "Of its activations.", "loss.parent_activation_dropout"),
            *_stacks(
                "--parent_{}_attention_heads", 8, "Heads of its {}. A file of weights does not tell them."
            ),
            *_stacks("--parent_{}_layers", 3, "Layers of its {}. If given, it is checked."),
            *_stacks(
                "--parent_{}_ffn_dim", 2048, "The feed-forward width of its {}. If given, it is checked."
            ),
            Flag("--parent_d_model", 512, "Its width. If given, it is checked."),
        ),
        idle("--use_official_parent_pretrained", "A published parent is recognised by itself."),
    ),
    "Loading": (
        Flag(
            "--pretrained_model",
            "",
            "A run or checkpoint to go on from, or a model folder or file of weights.",
        ),
        *needing(
            "pretrained_model",
            Flag(
                "--no_reload_optimizer_ctr_and_scheduler",
                False,
                "Take only the weights, and count from 0. Added options need it.",
            ),
            Flag("--use_official_pretrained", False, "It is a published model, whose shape wins."),
            *_stacks(
                "--remap_{}",
                "",
                "1-2,2-4 fills the {}'s layers 1 and 2 from the saved 2 and 4, and no others.",
            ),
            *_stacks("--eliminate_{}_before_initialization", False, "Start the {} fresh."),
            Flag("--eliminate_embeddings_before_initialization", False, "Start the embeddings fresh."),
            Flag(
                "--pretrained_tokenizer_name_or_path",
                None,
                "Its tokenizer, whose tokens' rows go to the new one.",
            ),
        ),
        *needing(
            "use_official_pretrained",
            Flag("--locally_fine_tuned_model_path", None, "Weights to load in its place."),
        ),
    ),
    "megalm's own": OWN_FLAGS,
}
