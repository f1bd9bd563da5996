"""Turning a stored text or pair into the token ids that the encoder and the decoder read, with keyed noise."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from data_utils.errors import DataError
from data_utils.keyed_random import KeyedRandom
from data_utils.seq2seq.corpora import LineOptions
from data_utils.seq2seq.layouts import TokenLayout
from data_utils.seq2seq.noise import Noise
from data_utils.seq2seq.sentences import count_words, first_words, join_sentences
from data_utils.seq2seq.words import SubwordSampler, Words

_Words = list[list[int]]


class Example(NamedTuple):
    """The decoder reads `target[:-1]`, and its labels are `target[1:]`."""

    source: list[int]
    target: list[int]
    truncated: bool = False


class ExampleMaker:
    """Tokenizes, truncates and noises examples, and adds their language tags and end tokens."""

    def __init__(self, layout: TokenLayout, options: LineOptions, noise: Noise) -> None:
        self._layout, self._tokenizer = layout, layout.tokenizer
        self._options, self._noise = options, noise
        self._words = Words(layout.tokenizer)
        self._sampler = None
        if noise.subword_sampling:
            self._sampler = SubwordSampler(layout.tokenizer, noise.subword_sampling, noise.subword_nbest)

    def make(
        self,
        texts: Sequence[str],
        langs: Sequence[str],
        key: int,
        *,
        batch_key: int = 0,
        room: int | None = None,
        training: bool = True,
    ) -> Example:
        """Make a denoising example from one text, or a translation example from two. `key` seeds the noise.

        `room` is the batch's limit on the tokens of each side, before tags. Without `training`, pairs get no
        noise, and subwords are not sampled.
        """
        rng, noise = KeyedRandom(key), self._noise
        room = min(room or self._options.max_tokens, self._options.max_tokens)
        style = None
        if noise.objective == "ul2":
            style = noise.draw_style(KeyedRandom(batch_key) if noise.ul2_per_batch else rng)
        sides, truncated = self._sides(texts, room, rng)
        encoded = [self._tokenizer.encode(side) for side in dict.fromkeys(sides)]
        truncated |= any(len(ids) > room for ids in encoded)
        source, target = encoded[0][:room], encoded[-1][:room]
        masks_pairs = {"always": True, "never": False, "same_language": langs[0] == langs[-1]}
        noised = len(texts) == 1 or (training and masks_pairs[noise.parallel_sources])
        sampled = training and self._sampler is not None
        if sampled:
            target = [*chain(*self._sampled(self._words.split(target, sides[1]), rng))]
        if noised or sampled:
            words = self._words.split(source, sides[0])
            words = self._sampled(words, rng) if sampled else words
            spans = noise.spans(len(words), rng, style) if noised else []
            source = self._masked(words, spans)
            if len(texts) == 1 and noise.objective != "infill":
                span_list, cut = self._span_list(words, spans, style)
                truncated |= cut
                if noise.objective == "span_to_sentence":
                    source = span_list
                else:
                    target = span_list
        if style is None or len(texts) > 1:
            source, target = self._layout.source(source, langs[0]), self._layout.target(target, langs[-1])
            return Example(source, target, truncated)
        marker = [self._special(f"<{style if len(style) == 1 else 'X'}>")] if noise.ul2_token else []
        # An encoder must read something.
        source = [*marker, *source] or [self._layout.end_id]
        return Example(source, [self._layout.start_id, *target, self._layout.end_id], truncated)

    def target_as_source(self, pair: Example, lang: str) -> list[int]:
        """A pair's target, laid out for the encoder."""
        start = len(self._layout.prompt(lang))
        return self._layout.source(pair.target[start : start - len(self._layout.target([], lang))], lang)

    def frame_labels(self, lang: str) -> int:
        """How many of a target's labels are tags and end tokens."""
        return len(self._layout.target([], lang)) - 1

    def clipped_source(self, text: str) -> str:
        return self._options.clipped(text, self._options.max_source_words)

    def _sides(self, texts: Sequence[str], room: int, rng: KeyedRandom) -> tuple[list[str], bool]:
        """The source and the target before masking, and whether text was lost."""
        options = self._options
        if len(texts) == 1 and options.documents:
            sentences = texts[0].split("\n")
            kept = self._document_window(sentences, room, rng)
            return [join_sentences(rng.shuffled(kept)), join_sentences(kept)], kept != sentences
        sides = [options.clipped(*pair) for pair in zip(texts, options.word_limits(len(texts)), strict=True)]
        return [sides[0], sides[-1]], sides != list(texts)

    def _document_window(self, sentences: list[str], room: int, rng: KeyedRandom) -> list[str]:
        """Pick consecutive sentences that fit. The start is random, but early enough for the rest to fill `room`."""
        limit = self._options.max_words
        words = list(accumulate(map(count_words, sentences), initial=0))
        tokens = list(accumulate((len(self._tokenizer.encode(f" {s}")) for s in sentences), initial=0))
        latest = min(bisect_left(tokens, tokens[-1] - room), len(sentences) - 1)
        if limit is not None and words[-1] > limit:
            latest = max(latest, bisect_right(words, words[-1] - limit) - 1)
        first = rng.below(latest + 1)
        stop = max(first + 1, bisect_right(tokens, tokens[first] + room) - 1)
        return first_words("\n".join(sentences[first:stop]), limit).split("\n")

    def _sampled(self, words: _Words, rng: KeyedRandom) -> _Words:
        """Sample a segmentation of each word, but keep the usual one if the result would be too long."""
        assert self._sampler is not None
        drawn = [self._sampler.resample(word, rng) for word in words]
        return drawn if sum(map(len, drawn)) <= self._options.max_tokens else words

    def _masked(self, words: _Words, spans: Sequence[range]) -> list[int]:
        kept = list(words)
        for span in reversed(spans):
            kept[span.start : span.stop] = [[self._special("mask")]]
        return [*chain(*kept)]

    def _span_list(self, words: _Words, spans: Sequence[range], style: str | None) -> tuple[list[int], bool]:
        """Return the masked spans, each closed by <s>, and whether they had to be shortened to fit."""
        closing = [] if style == "S" else [self._layout.start_id]
        pieces = [[*chain(*words[span.start : span.stop])] for span in spans]
        surplus = sum(map(len, pieces)) + len(pieces) * len(closing) - self._options.max_tokens
        for _ in range(surplus):
            max(pieces, key=len).pop()
        return [token for piece in pieces for token in (*piece, *closing)], surplus > 0

    def _special(self, name: str) -> int:
        tokenizer = self._tokenizer
        if (token := tokenizer.mask_id if name == "mask" else tokenizer.special_tokens.get(name)) is None:
            raise DataError(
                f"This noise needs a {name} token, and the tokenizer {tokenizer.name} has none. Train one with "
                "`megalm tokenizer`" + ("." if name == "mask" else ", or set noise.ul2_token=false.")
            )
        return token

    def check(self, langs: Sequence[str]) -> None:
        """Raise DataError now if examples of these languages would need a token that the tokenizer lacks."""
        for key in range(16):
            self.make(["a b c d"] * len(langs), langs, key, batch_key=key)
