"""The data section of the config."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from megalm.config.changed_defaults import ChangedDefault
from megalm.config.values import Amount, Count, ListOf, Positive, Seconds, Section, Share, Size, Text, listed

Paths = Annotated[list[Text], BeforeValidator(listed), Field(min_length=1)]


class SourceConfig(Section):
    """An entry of `data.train`, `data.valid` or `data.test`. A plain path is short for `{path: ...}`."""

    path: Paths
    """Files, folders or glob patterns to read as one corpus, or the prefix of a .bin and .idx pair. URLs work too."""
    weight: Amount | None = None
    """Relative sampling weight in the training blend. Without weights, sources are sampled by size."""
    name: Text | None = None
    """Name of this source in the metrics. The default is the name of its first path."""
    text_key: Text | None = None
    """Overrides `data.text_key` for this source."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class PairConfig(Section):
    """An entry of `data.parallel` or `data.valid_parallel`: source and target files, aligned line by line."""

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    from_: Text = Field(alias="from")
    """Source language code, such as `en`."""
    to: Text
    """Target language code, such as `de`."""
    source: Paths
    """Source-side plain text files, folders or glob patterns. Several files are concatenated."""
    target: Paths
    """Target-side plain text files, folders or glob patterns. Several files are concatenated."""


Sources = ListOf[SourceConfig]
Pairs = ListOf[PairConfig]

# The keys that only one kind of model reads.
DECODER_KEYS = (
    *("train", "valid", "test", "eval_seq_len", "samples", "shuffle_stream", "mask_eod_loss"),
    *("reset_positions", "reset_attention", "append_eod", "prompt_key", "shuffle_block", "token_dtype"),
    *("chat_template", "train_tokenizer", "tokenizer_text"),
)
SEQ2SEQ_KEYS = (
    *("mono", "parallel", "valid_mono", "valid_parallel"),
    *("parallel_share", "temperature", "order", "buckets"),
    *("max_words", "max_source_words", "max_target_words", "windows", "window_delimiter"),
)


class DataConfig(Section):
    """The datasets, the tokenizer, and how text is turned into training samples."""

    train: Sources = []
    (
        "Training datasets, of text or of conversations. If there are none, the job only evaluates "
        "`model.init_from` on `data.test`."
    )
    valid: Sources = []
    """Validation datasets. The loss of each is reported separately."""
    test: Sources = []
    """Test datasets, evaluated once after the last step."""
    mono: dict[Text, Paths] = Field(default_factory=dict)
    (
        "Encoder-decoder only: monolingual text for denoising, by language, as in `{en: a.en}`. To add a "
        "second corpus of a language, use a key such as `en/news`."
    )
    parallel: Pairs = []
    """Encoder-decoder only: parallel corpora for translation or summarisation."""
    valid_mono: dict[Text, Paths] = Field(default_factory=dict)
    """Monolingual validation text, by language. Its denoising loss is reported."""
    valid_parallel: Pairs = []
    """Parallel validation corpora. Loss, BLEU and chrF are reported for each direction."""
    parallel_share: Share = 0.5
    """Fraction of the steps that train on `data.parallel`, when `data.mono` is given too."""
    temperature: Positive = 5.0
    (
        "Sampling temperature T among the monolingual corpora, and among the parallel ones. Each corpus is "
        "sampled in proportion to its number of lines to the power 1/T."
    )
    order: Literal["shuffled", "sorted", "bucketed"] = "shuffled"
    """How encoder-decoder examples are batched. `sorted` and `bucketed` group them by length to save padding."""
    buckets: ListOf[Size] = [20, 40, 60, 80, 100]
    """Bucket boundaries for `order: bucketed`, as lengths in tokens."""
    max_words: Size | None = None
    """Truncate monolingual examples to this many words."""
    max_source_words: Size | None = None
    """Truncate the source of each parallel example to this many words."""
    max_target_words: Size | None = None
    """Truncate the target of each parallel example to this many words."""
    windows: bool = False
    """Split a monolingual example that is too long into several examples, instead of truncating it."""
    window_delimiter: Text = " "
    """String at which `data.windows` may split. With `noise.documents`, it splits between sentences instead."""
    split: Annotated[list[Amount], Field(min_length=2, max_length=3)] | None = None
    """Relative sizes of the train, validation and test splits of each training source, such as `[98, 1, 1]`."""
    split_by: Literal["tokens", "documents", "auto"] = "tokens"
    (
        "What `data.split` divides. `tokens` cuts contiguous token ranges, and `documents` assigns whole "
        "documents. `auto` uses documents if there are enough of them, and otherwise tokens."
    )
    split_assignment: Annotated[Literal["stable", "shuffled"], ChangedDefault("shuffled")] = "stable"
    (
        "How documents are assigned to splits. `stable` uses the file's name and the document's index in "
        "it, so a document keeps its split when data is added. `shuffled` uses one shuffle of all "
        "documents."
    )
    tokenizer: Text | None = None
    (
        "`byte`, `char`, a path or a Hugging Face Hub name. The default is the tokenizer of the checkpoint "
        "or of the prepared corpus, and otherwise `byte`."
    )
    train_tokenizer: Size | None = None
    """Train a BPE tokenizer with this many tokens when the run is new, as `megalm tokenizer` does by default."""
    tokenizer_text: Sources = []
    """The files that `train_tokenizer` learns from. The default is the training data of all phases."""
    langs: ListOf[Text] = []
    """Languages that get a tag token in the `byte` and `char` tokenizers, besides those named in the data."""
    seq_len: Size = 1024
    """Sequence length in tokens. For an encoder-decoder, the maximum length of a source or a target."""
    eval_seq_len: Size | None = None
    """Sequence length for validation and testing. The default is `seq_len`."""
    samples: Literal["packed", "document", "stream"] | None = None
    (
        "`packed` concatenates documents and cuts them to `seq_len`. `document` gives each its own padded "
        "sample. `stream` continues each row from step to step. The default is `stream` for Transformer-XL, "
        "and otherwise `packed`."
    )
    shuffle_block: Size | None = None
    """Read each source in shuffled blocks of this many tokens, so that `seq_len` can later change to any divisor of it
    and [no text is read twice](phases.md#the-data-at-a-border). Phases with different lengths set it by themselves."""
    shuffle_stream: bool = False
    """Shuffle the documents of `samples: stream`. Packed and document samples are always shuffled."""
    mask_eod_loss: bool = False
    (
        "Mask the loss at document boundaries, so a document's first token is not predicted from the "
        "previous document. This is always on with `reset_positions`, `reset_attention` or samples that are "
        "not packed."
    )
    reset_positions: bool = False
    """Restart position ids from 0 at each document of a packed sample. Packed conversations turn it on."""
    reset_attention: bool = False
    """Document masking: a token attends only to tokens of its own document. Packed conversations turn it on."""
    append_eod: bool = True
    """Append the end-of-document (EOS) token to each document when tokenizing raw files."""
    prepend_bos: Annotated[bool | None, ChangedDefault(False)] = None
    (
        "Prepend the tokenizer's BOS token to each document. The default follows the model in "
        "`model.init_from`, or else the prepared corpora."
    )
    special_tokens: Annotated[Literal["auto", "markers", "text"], ChangedDefault("text")] = "auto"
    (
        "How to tokenize raw text that contains a special token, such as `</s>`. `markers` encodes it as "
        "that token, and `text` as ordinary text. `auto` treats rare occurrences as text, and stops with an "
        "error if they are frequent."
    )
    prompt_encoding: Annotated[Literal["joined", "separate"], ChangedDefault("separate")] = "joined"
    (
        "How to tokenize a record that has a prompt. `joined` encodes the text as a continuation of the "
        "prompt. `separate` encodes each on its own, so SentencePiece adds a space between them."
    )
    chat_template: Text | None = None
    (
        "The jinja template that renders conversations, as a file or as its text. The default is the chat "
        "template of the model or of its tokenizer. Checkpoints and exports keep it."
    )
    format: Literal["text", "json", "csv", "tsv", "parquet", "arrow", "npy", "tokens"] | None = None
    """Format of the raw files. By default it is inferred from each file's extension."""
    token_dtype: Literal["uint16", "uint32"] | None = None
    """Width of the ids in raw token files that have no header, as nanoGPT and Dolma write them."""
    document: Literal["file", "line", "paragraph"] = "file"
    """What counts as one document in a plain text file."""
    text_key: Text = "text"
    """JSON key or table column that holds the text: a string, or a list of lines, token ids or messages."""
    prompt_key: str = "prompt"
    """JSON key or table column that holds an optional prompt. It precedes the text and has no loss."""
    delimiter: Text | None = None
    """Column separator of CSV and TSV files. By default it is detected from the header."""
    quotes: bool = True
    """Parse quote marks in CSV and TSV files as cell quoting. If false, they are ordinary text."""
    encoding: Text | None = None
    """Text encoding of files that have no byte-order mark. The default is UTF-8."""
    skip_bad_records: bool = False
    """Skip and count malformed records, instead of stopping with an error."""
    cache_dir: Text | None = None
    """Folder that caches the tokenized raw files. The default is `$MEGALM_CACHE`, or else `~/.cache/megalm`."""
    range_cache_gib: Positive = 16.0
    """Most disk space, in GiB, that tokens read from object storage take up in the cache."""
    storage_timeout: Seconds = 300
    """How long a read waits for object storage that does not answer. Keep it below `run.hang_timeout`."""
    prefetch: Count | None = None
    (
        "Number of steps whose batches a background thread loads ahead. The default is 2 on a GPU or for data "
        "at a URL, and otherwise 0, since on a CPU the thread would compete with the matmuls."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("Give a weight to every source of data.train, or to none")
        if any(source.weight is not None for source in self.valid + self.test + self.tokenizer_text):
            raise ValueError("Only sources of data.train take a weight; the others count each token once")
        if self.split and not self.split[0]:
            raise ValueError("The first weight of data.split is 0, which leaves nothing to train on")
        if self.train_tokenizer and self.tokenizer:
            raise ValueError(
                "data.tokenizer and data.train_tokenizer each give the tokenizer. Set one to null"
            )
        if self.tokenizer_text and not self.train_tokenizer:
            raise ValueError("data.tokenizer_text is the text for data.train_tokenizer, which is not set")
        return self

    @property
    def trains(self) -> bool:
        return bool(self.train or self.mono or self.parallel)

    def text_paths(self) -> list[list[str]]:
        """Return the list of paths of each corpus. A parallel corpus gives two lists: source and target."""
        pairs = [side for pair in self.parallel + self.valid_parallel for side in (pair.source, pair.target)]
        sources = [source.path for source in (*self.train, *self.valid, *self.test)]
        return [*sources, *self.mono.values(), *self.valid_mono.values(), *pairs]

    def languages(self) -> list[str]:
        pairs = [lang for pair in self.parallel + self.valid_parallel for lang in (pair.from_, pair.to)]
        return sorted({*self.langs, *map(language_of, [*self.mono, *self.valid_mono]), *pairs})


def language_of(corpus: str) -> str:
    """Return the language of a key of `data.mono`: "en" for "en/news"."""
    return corpus.partition("/")[0]
