"""The data section of the config."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from megalm.config._values import Amount, Count, Section, Size, Text, listed


class SourceConfig(Section):
    """An entry of `data.train`, `data.valid` or `data.test`. A path alone stands for `{path: ...}`."""

    path: Annotated[list[Text], BeforeValidator(listed), Field(min_length=1)]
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


Sources = Annotated[list[SourceConfig], BeforeValidator(listed)]


class DataConfig(Section):
    """The text, and how it becomes samples."""

    train: Sources = Field(default_factory=list)
    """The sources to train on. With none, the job only scores `model.init_from` on `data.test`."""
    valid: Sources = Field(default_factory=list)
    """Sources to validate on, each reported on its own."""
    test: Sources = Field(default_factory=list)
    """Sources to score once, after the last step."""
    split: Annotated[list[Amount], Field(min_length=2, max_length=3)] | None = None
    """Weights that cut each training source into train, validation and test parts, such as `[98, 1, 1]`."""
    split_by: Literal["tokens", "documents", "auto"] = "tokens"
    """Cut contiguous ranges of tokens, or deal out shuffled whole documents. `auto` deals if there are enough."""
    tokenizer: Text | None = None
    """`byte`, `char`, a path or a hub name. By default the checkpoint's or the corpus's, or else `byte`."""
    langs: Annotated[list[Text], BeforeValidator(listed)] = Field(default_factory=list)
    """Language tags for the byte and char tokenizers."""
    seq_len: Size = 1024
    """Tokens in a sample."""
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
    prefetch: Count = 2
    """Batches read ahead in the background."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("Give a weight to every source of data.train, or to none")
        if any(source.weight is not None for source in self.valid + self.test):
            raise ValueError("Only sources of data.train take a weight; the others count each token once")
        if self.split and not self.split[0]:
            raise ValueError("The first weight of data.split is 0, which leaves nothing to train on")
        return self
