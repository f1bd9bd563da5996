"""The data section of the config."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from megalm.config.changed_defaults import ChangedDefault
from megalm.config.values import Amount, Count, Positive, Section, Share, Size, Text, listed

Paths = Annotated[list[Text], BeforeValidator(listed), Field(min_length=1)]


class SourceConfig(Section):
    """An entry of `data.train`, `data.valid` or `data.test`. A path alone stands for `{path: ...}`."""

    path: Paths
    """Files, folders or globs that are read as one corpus, or the prefix of a .bin and .idx pair."""
    weight: Amount | None = None
    """Its share of the training samples. Without weights, sources count by size."""
    name: Text | None = None
    """Its name in the metrics. By default the file's."""
    text_key: Text | None = None
    """In place of `data.text_key`."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class PairConfig(Section):
    """An entry of `data.parallel` or `data.valid_parallel`. Line n of one side goes with line n of the other."""

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    from_: Text = Field(alias="from")
    """The source's language."""
    to: Text
    """The target's language."""
    source: Paths
    """Plain text files, folders or globs, read end to end."""
    target: Paths
    """The same for the target."""


Sources = Annotated[list[SourceConfig], BeforeValidator(listed)]
Pairs = Annotated[list[PairConfig], BeforeValidator(listed)]

# The keys that only one kind of model reads.
DECODER_KEYS = (
    *("train", "valid", "test", "eval_seq_len", "samples", "shuffle_stream", "mask_eod_loss"),
    *("reset_positions", "reset_attention", "append_eod", "prompt_key"),
)
SEQ2SEQ_KEYS = (
    *(
        "mono",
        "parallel",
        "valid_mono",
        "valid_parallel",
        "parallel_share",
        "temperature",
        "order",
        "buckets",
    ),
    *("max_words", "max_source_words", "max_target_words", "windows", "window_delimiter"),
)


class DataConfig(Section):
    """The text, and how it becomes samples."""

    train: Sources = Field(default_factory=list)
    """The sources to train on. With none, the job only scores `model.init_from` on `data.test`."""
    valid: Sources = Field(default_factory=list)
    """Sources to validate on, each reported on its own."""
    test: Sources = Field(default_factory=list)
    """Sources to score once, after the last step."""
    mono: dict[Text, Paths] = Field(default_factory=dict)
    """For an encoder-decoder: text to denoise, by language, as in `{en: a.en}`. `en/news` is another corpus of `en`."""
    parallel: Pairs = Field(default_factory=list)
    """For an encoder-decoder: pairs to translate or summarise."""
    valid_mono: dict[Text, Paths] = Field(default_factory=dict)
    """Text whose denoising loss is reported, by language."""
    valid_parallel: Pairs = Field(default_factory=list)
    """Pairs whose loss, BLEU and chrF are reported, by direction."""
    parallel_share: Share = 0.5
    """The share of the steps that are parallel, where both kinds are given."""
    temperature: Positive = 5.0
    """Within each kind, a corpus's share goes by its lines to the power 1 over this."""
    order: Literal["shuffled", "sorted", "bucketed"] = "shuffled"
    """How those examples are grouped into batches. The last two save padding."""
    buckets: Annotated[list[Size], BeforeValidator(listed)] = Field(
        default_factory=lambda: [20, 40, 60, 80, 100]
    )
    """The lengths, in subwords, at which a new bucket begins."""
    max_words: Size | None = None
    """Truncate monolingual examples to this many words."""
    max_source_words: Size | None = None
    """The same for parallel sources."""
    max_target_words: Size | None = None
    """The same for parallel targets."""
    windows: bool = False
    """Cut a monolingual example that is too long into several, so that nothing is lost."""
    window_delimiter: Text = " "
    """Where windows may be cut. Documents are cut between sentences."""
    split: Annotated[list[Amount], Field(min_length=2, max_length=3)] | None = None
    """Weights that cut each training source into train, validation and test parts, such as `[98, 1, 1]`."""
    split_by: Literal["tokens", "documents", "auto"] = "tokens"
    """Split into contiguous ranges of tokens, or by whole documents. `auto` goes by documents if there are enough."""
    split_assignment: Annotated[Literal["stable", "shuffled"], ChangedDefault("shuffled")] = "stable"
    """How a split by documents picks each one's side. `stable` goes by its file and its index there."""
    tokenizer: Text | None = None
    """`byte`, `char`, a path or a hub name. By default the checkpoint's or the corpus's, or else `byte`."""
    langs: Annotated[list[Text], BeforeValidator(listed)] = Field(default_factory=list)
    """Language tags for the byte and char tokenizers. By default the languages of the data."""
    seq_len: Size = 1024
    """Tokens in a sample, or the most on a side of an example."""
    eval_seq_len: Size | None = None
    """Tokens in a validation or test sample. By default `seq_len`."""
    samples: Literal["packed", "document", "stream"] | None = None
    """Documents end to end, one a sample, or in rows that go on. By default packed, and for XL a stream."""
    shuffle_stream: bool = False
    """Put the documents of a stream in an order drawn from the seed. The other samples are always shuffled."""
    mask_eod_loss: bool = False
    """Give no loss to the first token of a document. The resets, and samples that are not packed, never do."""
    reset_positions: bool = False
    """Count positions from each document's start."""
    reset_attention: bool = False
    """Hide earlier documents of the same sample."""
    append_eod: bool = True
    """End each document of a raw file with the end-of-document token."""
    prepend_bos: Annotated[bool | None, ChangedDefault(False)] = None
    """Begin each document with the tokenizer's start token. By default as the loaded model or the corpora do."""
    special_tokens: Annotated[Literal["auto", "markers", "text"], ChangedDefault("text")] = "auto"
    """Whether raw text that spells a special token is that token. `auto` allows only rare mentions, as text."""
    prompt_encoding: Annotated[Literal["joined", "separate"], ChangedDefault("separate")] = "joined"
    """`joined` encodes a text as its prompt's continuation. `separate` lets SentencePiece put a space between them."""
    format: Literal["text", "json", "csv", "tsv", "parquet", "npy"] | None = None
    """The format of raw files. By default their names show it."""
    document: Literal["file", "line", "paragraph"] = "file"
    """What a document is in plain text."""
    text_key: Text = "text"
    """The JSON key or table column with the text."""
    prompt_key: str = "prompt"
    """The key or column whose text comes first and carries no loss."""
    delimiter: Text | None = None
    """The column separator of tables. By default the header shows it."""
    quotes: bool = True
    """Whether quote marks in a table enclose cells."""
    encoding: Text | None = None
    """The encoding of files with no byte-order mark. By default UTF-8."""
    skip_bad_records: bool = False
    """Count and skip bad records, where they would be an error."""
    cache_dir: Text | None = None
    """Where raw files are kept once prepared. By default `$MEGALM_CACHE`, or `~/.cache/megalm`."""
    prefetch: Count | None = None
    """Steps that a thread reads ahead. By default 2 on a GPU, and 0 on a CPU, where it would hold up the products."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("Give a weight to every source of data.train, or to none")
        if any(source.weight is not None for source in self.valid + self.test):
            raise ValueError("Only sources of data.train take a weight; the others count each token once")
        if self.split and not self.split[0]:
            raise ValueError("The first weight of data.split is 0, which leaves nothing to train on")
        return self

    @property
    def trains(self) -> bool:
        return bool(self.train or self.mono or self.parallel)

    def text_paths(self) -> list[list[str]]:
        """Those of each corpus and side."""
        pairs = [side for pair in self.parallel + self.valid_parallel for side in (pair.source, pair.target)]
        sources = [source.path for source in (*self.train, *self.valid, *self.test)]
        return [*sources, *self.mono.values(), *self.valid_mono.values(), *pairs]

    def languages(self) -> list[str]:
        pairs = [lang for pair in self.parallel + self.valid_parallel for lang in (pair.from_, pair.to)]
        return sorted({*self.langs, *map(language_of, [*self.mono, *self.valid_mono]), *pairs})


def language_of(corpus: str) -> str:
    """Of a key of `data.mono`."""
    return corpus.partition("/")[0]
