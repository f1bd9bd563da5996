"""Every flag of pretrain_gpt2."""

from megalm.frontends.flags import OWN_FLAGS, Flag, Table, idle

_BERT = "It is for BERT."
_DEAD = "Nothing ever read it."
_CACHED = "Text is always tokenized once, into a cache on disk."
_TOKENIZERS = (
    "BertWordPieceTokenizer",
    "GPT2BPETokenizer",
    "ChineseSPTokenizer",
    "SentencePieceTokenizer",
    "CharacterLevelTokenizer",
)

TABLE: Table = {
    "Model": (
        Flag("--num-layers", 24, "Transformer blocks.", "model.layers"),
        Flag("--hidden-size", 1024, "The model's width.", "model.hidden"),
        Flag("--num-attention-heads", 16, "Attention heads.", "model.heads"),
        Flag(
            "--intermediate-size",
            None,
            "The feed-forward width. By default 4 x the width.",
            "model.ffn_hidden",
            int,
        ),
        Flag("--max-position-embeddings", 512, "Learned positions.", "model.max_positions"),
        Flag("--layernorm-epsilon", 1e-5, "The epsilon of the norms.", "model.norm_eps"),
        Flag("--attention-dropout", 0.1, "Of attention probabilities.", "model.attention_dropout"),
        Flag("--hidden-dropout", 0.1, "Of embeddings and sublayer outputs.", "model.hidden_dropout"),
        Flag("--transformer-xl", False, "Relative attention and memory. It implies --xl-dataset."),
        Flag("--mem-length", 0, "Tokens of memory.", "model.memory"),
        idle("--make-vocab-size-divisible-by", "The vocabulary is padded out of sight, for any layout.", 128),
    ),
    "Precision": (
        Flag("--fp16", False, "Half precision, with loss scaling."),
        Flag("--loss-scale", None, "A fixed scale. By default it is dynamic.", "fp16.loss_scale", float),
        Flag("--loss-scale-window", 1000, "Clean steps before the scale grows.", "fp16.window", float),
        Flag("--min-scale", 1.0, "The scale's floor.", "fp16.min_scale"),
        Flag("--hysteresis", 2, "Overflows before the first cut.", "fp16.hysteresis"),
        idle("--fp32-allreduce", "Gradients are always summed in fp32."),
    ),
    "Optimizer": (
        Flag("--lr", 1e-4, "AdamW's peak rate.", "optim.lr"),
        Flag("--weight-decay", 0.01, "Of all but biases and norms.", "optim.weight_decay"),
        Flag("--clip-grad", 1.0, "The largest gradient norm. 0 is off.", "train.clip_grad"),
        Flag(
            "--lr-decay-style",
            "linear",
            "How the rate falls.",
            "optim.schedule",
            choices=("constant", "linear", "cosine", "exponential"),
        ),
        Flag(
            "--lr-decay-iters",
            None,
            "Updates over which it falls, after the warm-up. By default all.",
            kind=int,
        ),
        Flag("--lr-decay-ratio", 0.1, "The floor of cosine and exponential, as a share of the peak."),
        Flag("--warmup", 0.01, "The warm-up, as a share of the decay's updates."),
        Flag("--cpu-optimizer", False, "Run the optimizer on the host: DeepSpeed's, or else FSDP's."),
        Flag("--cpu_torch_adam", False, "Use torch's AdamW there, and not DeepSpeed's."),
    ),
    "Loop": (
        Flag("--batch-size", 4, "Samples for each replica.", "train.micro_batch"),
        Flag("--train-iters", 1_000_000, "Updates in all.", "train.steps"),
        Flag("--seed", 1234, "Of the weights, the order of the data and dropout.", "run.seed"),
        Flag("--log-interval", 100, "Updates for each log line.", "train.log_every"),
        Flag("--exit-interval", None, "Save and exit at the next multiple of this.", kind=int),
        Flag("--checkpoint-activations", False, "Recompute activations in the backward pass."),
        Flag("--checkpoint-num-layers", 1, "Blocks that are recomputed as one.", "train.recompute_layers"),
        Flag("--eval-interval", 1000, "Updates between validations.", "train.eval_every"),
        Flag("--eval-iters", 100, "Batches in a validation."),
        Flag(
            "--eval-batch-size", None, "For each replica. By default as in training.", "train.eval_batch", int
        ),
        Flag("--eval-seq-length", None, "By default as in training.", "data.eval_seq_len", int),
    ),
    "Saving and loading": (
        Flag("--experiment-name", "gpt-345M", "With the time, it names a new run."),
        Flag("--summary-dir", "", "TensorBoard's files go to runs/NAME in this folder."),
        Flag("--save", None, "The run is saved in a folder of its name in here."),
        Flag("--save-interval", 5000, "Updates between checkpoints.", "train.save_every"),
        Flag("--load", None, "A run, a folder of runs, a checkpoint, mp_rank files, or any model of megalm."),
        Flag("--finetune", False, "Take the weights alone, and count from 0."),
        Flag("--no-save-optim", False, "Leave out the optimizer's state."),
        Flag("--no-save-rng", False, "Leave out torch's generators. megalm's own dropout needs none."),
        Flag("--no-load-optim", False, "Start the optimizer afresh."),
        Flag("--no-load-lr-scheduler", False, "Start the schedule of these flags from its beginning."),
        Flag("--no-load-rng", False, "Seed torch's generators afresh."),
        idle("--resume-dataloader", "A resumed run always goes on with the next batch."),
    ),
    "Ranks": (
        Flag("--model-parallel-size", 1, "Ranks that split each layer.", "parallel.tensor"),
        idle("--distributed-backend", "GPUs use NCCL, and CPUs gloo.", "nccl"),
        Flag("--local_rank", None, "The rank's device. Launchers pass it.", kind=int),
        Flag("--deepspeed", False, "Train with DeepSpeed's engine.", aliases=["--deepscale"]),
        Flag(
            "--deepspeed_config",
            None,
            "Its JSON, which wins over these flags.",
            aliases=["--deepscale_config"],
        ),
        idle("--deepspeed_mpi", "Ranks that mpirun starts are always recognised."),
        Flag("--deepspeed-activation-checkpointing", False, "Recompute with the JSON's settings."),
    ),
    "Data": (
        Flag("--train-data", None, "Files, folders, prepared corpora, or names in --corpus-dir.", many=True),
        Flag("--valid-data", None, "In place of the split's second share.", many=True),
        Flag(
            "--test-data",
            None,
            "In place of its third. With --load and no training data, it is scored.",
            many=True,
        ),
        Flag("--split", "1000,1,1", "Weights of the training, validation and test documents."),
        Flag("--seq-length", 512, "Tokens in a sample.", "data.seq_len"),
        Flag("--xl-dataset", False, "Each row of a batch goes on in the next."),
        Flag("--shuffle", False, "Shuffle the documents of that stream. Other samples always are."),
        Flag("--sample-one-document", False, "One document a sample, padded."),
        Flag(
            "--reset-position-ids",
            False,
            "Count positions from each document's start.",
            "data.reset_positions",
        ),
        Flag("--reset-attention-mask", False, "Hide earlier documents.", "data.reset_attention"),
        Flag("--num-workers", 2, "Batches that are read ahead. A thread does it.", "data.prefetch"),
        Flag("--text-key", "sentence", "The field of the text. Where the default is absent, `text` is."),
        Flag("--eval-text-key", None, "The same for --valid-data and --test-data."),
        Flag(
            "--delim", None, "The separator of CSV files. By default their header shows it.", "data.delimiter"
        ),
        idle("--loose-json", "JSON lines and arrays are told apart by their content."),
        idle("--lazy-loader", _CACHED),
        idle("--pre-tokenize", _CACHED),
        idle("--not-pre-tokenize", _CACHED),
        Flag("--use-npy-data-loader", False, "Read GPT-2's token ids from the .npy files of these folders:"),
        Flag("--train-data-path", "", "The folder to train on."),
        Flag("--val-data-path", "", "The folder to validate on."),
        Flag("--test-data-path", None, "The folder to test on. In generation, a file with a prompt a line."),
        idle("--input-data-sizes-file", "The sizes are read from the .npy files.", "sizes.txt"),
    ),
    "Tokenizer": (
        Flag(
            "--tokenizer-type",
            _TOKENIZERS[0],
            "The kind. By default a loaded model's own.",
            choices=_TOKENIZERS,
        ),
        Flag(
            "--tokenizer-path",
            "tokenizer.model",
            "Its file. SentencePieceTokenizer trains one that is missing. ChineseSPTokenizer first looks for "
            "chinese_sentencepiece/cog-pretrain.model.",
        ),
        Flag(
            "--tokenizer-model-type", "bert-large-uncased", "BERT's hub name, or bpe, char, unigram or word."
        ),
        Flag("--vocab-size", 30522, "Of a tokenizer that is trained."),
        Flag("--cache-dir", None, "Where a vocabulary from the hub is kept."),
        Flag("--hierarchical", False, "Add the end-of-paragraph token."),
    ),
    "Generation, with --load and no data": (
        Flag("--temperature", 1.0, "Divides the logits."),
        Flag("--top_k", 0, "Draw among so many of the likeliest tokens. 0 is off."),
        Flag("--top_p", 0.0, "Draw among those that hold this much probability. 0 is off."),
        Flag("--out-seq-length", 256, "Tokens in a text, its prompt included."),
    ),
    "Accepted for older scripts": (
        *(
            idle(f"--{name}", _BERT)
            for name in ("pretrained-bert", "deep-init", "presplit-sentences", "use-tfrecords")
        ),
        *(idle(f"--fp32-{name}", _BERT) for name in ("embedding", "layernorm", "tokentypes")),
        idle("--max-preds-per-seq", _BERT, None, int),
        idle("--eval-max-preds-per-seq", _BERT, None, int),
        idle("--overlapping-eval", _DEAD, 32),
        *(idle(name, _DEAD) for name in ("--cloze-eval", "--eval-hf", "--load-openai")),
    ),
    "megalm's own": (
        *OWN_FLAGS,
        Flag(
            "--corpus-dir",
            None,
            "Where corpus names such as wikipedia are looked up. By default $MEGALM_CORPORA.",
        ),
        Flag("--nproc", None, "Start this many ranks on this host.", kind=int),
        Flag("--hostfile", None, "Start ranks over ssh."),
        Flag("--max-restarts", 0, "After a crash, go on from the last checkpoint this many times."),
    ),
}
