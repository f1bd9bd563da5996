"""The sections that only an encoder-decoder reads."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from megalm.config.changed_defaults import ChangedDefault
from megalm.config.values import Amount, Count, Positive, Rate, Section, Share, Size, Text, listed

_Listed = BeforeValidator(listed)
_Length = Annotated[float, Field(ge=-1e6, le=1e6)]
_Spans = Annotated[list[Amount], Field(min_length=3)]


class NoiseConfig(Section):
    """What an encoder-decoder must undo. [translation.md](translation.md#noise) has the rules."""

    objective: Literal["infill", "span_prediction", "span_to_sentence", "ul2"] = "infill"
    """What the source and the target of a monolingual example are."""
    ratio: Annotated[list[Share], _Listed, Field(min_length=1, max_length=2)] = Field(
        default_factory=lambda: [0.3]
    )
    """The share of the words that is masked. With two, each example draws one between them."""
    span_mean: Annotated[Positive, Field(le=1e4)] = 3.5
    """The mean of the Poisson lengths of the spans, in words."""
    retries: Annotated[Size, Field(le=10**4)] = 20
    """Rejected spans in a row after which an example gets no more."""
    future: bool = False
    """Mask only in the second half."""
    documents: bool = False
    """Split monolingual examples into sentences, and shuffle those of the source."""
    sentence_delimiter: Text | None = None
    """A word that stands between the sentences, such as `</s>`. By default their marks show them."""
    parallel_sources: Literal["same_language", "always", "never"] = "same_language"
    """When the source of a pair is masked too. Summarisation wants `never`."""
    subword_sampling: Rate = 0.0
    """Draw other cuts into subwords: BPE's dropout rate, or a unigram model's alpha. 0 is off."""
    subword_nbest: Annotated[Size, Field(le=512)] = 64
    """The cuts of each word that a unigram model draws from."""
    ul2_styles: Annotated[list[Literal["R", "S", "X"]], _Listed, Field(min_length=1)] = ["R", "S", "X"]
    """UL2's objectives, drawn alike."""
    ul2_x_styles: Annotated[list[Literal["LL", "LH", "SH"]], _Listed, Field(min_length=1)] = [
        "LL",
        "LH",
        "SH",
    ]
    """The kinds of X: long spans at a low or a high ratio, and short ones at a high ratio."""
    ul2_per_batch: bool = False
    """Draw one objective for a whole step."""
    ul2_token: bool = True
    """Begin the source with `<R>`, `<S>` or `<X>`."""
    ul2_prefix: tuple[Share, Share] = (0.5, 0.75)
    """The least and the most of a text that S keeps."""
    ul2_r: _Spans = [0.15, 1, 3, 8]
    """R's ratio, the spread of its lengths, and then the means from which each span takes one."""
    ul2_ll: _Spans = [0.15, 1, 20]
    """The same for LL."""
    ul2_lh: _Spans = [0.5, 10, 30]
    """The same for LH."""
    ul2_sh: _Spans = [0.5, 1, 3, 8]
    """The same for SH."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        ul2 = [key for key in type(self).model_fields if key.startswith("ul2_")]
        for key in self.changed(*(("ratio", "span_mean") if self.objective == "ul2" else ul2)):
            raise ValueError(f"noise.{key} means nothing where noise.objective is {self.objective}")
        for key, needed in (("sentence_delimiter", "documents"), ("subword_nbest", "subword_sampling")):
            if self.changed(key) and not getattr(self, needed):
                raise ValueError(f"noise.{key} means nothing without noise.{needed}")
        if self.objective.startswith("span_") and (self.parallel_sources == "always" or not any(self.ratio)):
            raise ValueError(
                f"noise.objective={self.objective} needs a noise.ratio above 0, and cannot mask every pair"
            )
        if self.sentence_delimiter is not None and not self.sentence_delimiter.strip():
            raise ValueError("noise.sentence_delimiter is blank. Give a word, such as </s>")
        for key in ("ul2_r", "ul2_ll", "ul2_lh", "ul2_sh"):
            if getattr(self, key)[0] > 1:
                raise ValueError(f"noise.{key} begins with a share of the words, which cannot be above 1")
        return self


class Search(Section):
    """Beam search, as transformers runs it."""

    beam: Annotated[Size, Field(le=1000)] = 4
    """Hypotheses for each line."""
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1.0
    """A hypothesis scores its log-probability over its length to this power."""
    repetition_penalty: Positive = 1.0
    """Multiplies the log-probability of tokens that the hypothesis has."""
    no_repeat_ngram: Count = 0
    """No run of so many tokens comes twice. 0 is off."""
    no_source_ngram: Count = 0
    """No run of so many tokens is copied from the source. 0 is off."""
    max_length: _Length = 2.0
    """The most tokens, as a multiple of the source's. A negative one is that many tokens."""
    min_length: _Length = 0.1
    """The fewest, in the same way."""
    early_stopping: bool = True
    """End once `beam` hypotheses are finished, and not when none could be beaten."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.max_length or 0 < self.min_length / self.max_length > 1:
            raise ValueError("max_length must not be 0, or shorter than min_length")
        return self


class TranslateConfig(Search):
    """How the pairs of the validation and test data are translated and scored."""

    metrics: bool = True
    """Translate them, for BLEU and chrF. Without it they have only a loss."""
    batch: Size = 32
    """Lines that a replica translates at once."""
    bleu_tokenizer: Annotated[Literal["auto", "13a", "none", "intl", "zh", "char"], ChangedDefault("13a")] = (
        "auto"
    )
    """sacrebleu's tokenizer. By default [it follows the target language](translation.md#bleu)."""
    lowercase: bool = False
    """Score without regard to case."""

    def changed(self, *keys: str) -> list[str]:
        """Stored runs of every architecture spell out the earlier default, 13a, which is no choice of theirs."""
        changed = super().changed(*keys)
        return [key for key in changed if (key, getattr(self, key)) != ("bleu_tokenizer", "13a")]
