"""The config sections that only an encoder-decoder uses: `noise` and `translate`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from megalm.config.changed_defaults import ChangedDefault
from megalm.config.values import Amount, Count, Positive, Rate, Section, Share, Size, Text, listed

_Listed = BeforeValidator(listed)
_Length = Annotated[float, Field(ge=-1e6, le=1e6)]
_XStyle = Literal["LL", "LH", "SH"]
_Spans = Annotated[list[Amount], Field(min_length=3)]


class NoiseConfig(Section):
    """The denoising objective of an encoder-decoder. [translation.md](translation.md#noise) has the details."""

    objective: Literal["infill", "span_prediction", "span_to_sentence", "ul2"] = "infill"
    (
        "Denoising objective for monolingual text. `infill` reconstructs the text from its masked version, "
        "as in BART. `span_prediction` predicts only the masked spans, and `span_to_sentence` predicts the "
        "text from those spans. `ul2` is UL2's mixture of denoisers."
    )
    ratio: Annotated[list[Share], _Listed, Field(min_length=1, max_length=2)] = [0.3]
    """Fraction of the words to mask. Given two values, each example draws its ratio uniformly between them."""
    span_mean: Annotated[Positive, Field(le=1e4)] = 3.5
    """Mean length of a masked span, in words. Lengths follow a Poisson distribution."""
    retries: Annotated[Size, Field(le=10**4)] = 20
    """Stop masking an example after this many consecutive spans were rejected because they did not fit."""
    future: bool = False
    """Mask only words in the second half of each example."""
    documents: bool = False
    """Sentence permutation: split each monolingual example into sentences, and shuffle them in the source."""
    sentence_delimiter: Text | None = None
    """Word that separates sentences in the data, such as `</s>`. By default they are split at punctuation."""
    parallel_sources: Literal["same_language", "always", "never"] = "same_language"
    (
        "When to also mask the source of a parallel example. `same_language` masks it if both sides have "
        "the same language. Use `never` for summarisation."
    )
    subword_sampling: Rate = 0.0
    """Subword regularization: the BPE dropout probability, or alpha for a unigram model. 0 turns it off."""
    subword_nbest: Annotated[Size, Field(le=512)] = 64
    """Number of best segmentations of each word that a unigram model samples from."""
    ul2_styles: Annotated[list[Literal["R", "S", "X"]], _Listed, Field(min_length=1)] = ["R", "S", "X"]
    """UL2 denoisers to sample from, uniformly: regular (R), sequential (S) and extreme (X)."""
    ul2_x_styles: Annotated[list[_XStyle], _Listed, Field(min_length=1)] = ["LL", "LH", "SH"]
    (
        "X-denoiser variants to sample from: long spans with a low (LL) or high (LH) mask ratio, and short "
        "spans with a high one (SH)."
    )
    ul2_per_batch: bool = False
    """Sample one UL2 denoiser for the whole global batch, instead of one for each example."""
    ul2_token: bool = True
    """Prepend the denoiser's mode token, `<R>`, `<S>` or `<X>`, to the source."""
    ul2_prefix: tuple[Share, Share] = (0.5, 0.75)
    """Minimum and maximum fraction of the text that the S-denoiser keeps as the prefix."""
    ul2_r: _Spans = [0.15, 1, 3, 8]
    """R-denoiser settings: `[mask ratio, span length std, mean span length, ...]`. Each span picks one mean."""
    ul2_ll: _Spans = [0.15, 1, 20]
    """Settings of the X-denoiser with long spans and a low mask ratio, in the form of `ul2_r`."""
    ul2_lh: _Spans = [0.5, 10, 30]
    """Settings of the X-denoiser with long spans and a high mask ratio, in the form of `ul2_r`."""
    ul2_sh: _Spans = [0.5, 1, 3, 8]
    """Settings of the X-denoiser with short spans and a high mask ratio, in the form of `ul2_r`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        ul2_keys = [key for key in type(self).model_fields if key.startswith("ul2_")]
        unused_keys = ["ratio", "span_mean"] if self.objective == "ul2" else ul2_keys
        if changed := self.changed(*unused_keys):
            raise ValueError(f"noise.{changed[0]} means nothing where noise.objective is {self.objective}")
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
    """Beam search settings. The search follows that of Hugging Face transformers."""

    beam: Annotated[Size, Field(le=1000)] = 4
    """Beam size."""
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1.0
    """Length normalization: a hypothesis's log-probability is divided by its length to this power."""
    repetition_penalty: Positive = 1.0
    """Factor on the log-probability of tokens already in the hypothesis. Values above 1 discourage repeats."""
    no_repeat_ngram: Count = 0
    """Forbid repeating any n-gram of this many tokens. 0 turns it off."""
    no_source_ngram: Count = 0
    """Forbid copying any n-gram of this many tokens from the source. 0 turns it off."""
    max_length: _Length = 2.0
    """Maximum output length, as a multiple of the source length. A negative value, -N, means N tokens."""
    min_length: _Length = 0.1
    """Minimum output length, as a multiple of the source length. A negative value, -N, means N tokens."""
    early_stopping: bool = True
    """Stop as soon as `beam` hypotheses are finished. If false, search until no better one is possible."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.max_length or 0 < self.min_length / self.max_length > 1:
            raise ValueError("max_length must not be 0, or shorter than min_length")
        return self


class TranslateConfig(Search):
    """How parallel validation and test data is translated and scored."""

    metrics: bool = True
    """Translate the data and report BLEU and chrF. If false, only the loss is reported."""
    batch: Size = 32
    """Number of lines that each data-parallel replica translates at once."""
    bleu_tokenizer: Annotated[Literal["auto", "13a", "none", "intl", "zh", "char"], ChangedDefault("13a")] = (
        "auto"
    )
    """Tokenizer that sacrebleu uses for BLEU. `auto` [picks it by the target language](translation.md#bleu)."""
    lowercase: bool = False
    """Compute case-insensitive scores."""

    def changed(self, *keys: str) -> list[str]:
        """Ignore `bleu_tokenizer: 13a`, the earlier default, which every run of that time has in its config."""
        changed = super().changed(*keys)
        return [key for key in changed if (key, getattr(self, key)) != ("bleu_tokenizer", "13a")]
