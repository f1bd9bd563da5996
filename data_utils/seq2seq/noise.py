"""Choosing which spans of words to mask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from data_utils.keyed_random import KeyedRandom


@dataclass(frozen=True)
class Noise:
    """The keys of the config's noise section, which docs/config.md explains."""

    objective: str = "infill"
    ratio: Sequence[float] = (0.3,)
    span_mean: float = 3.5
    retries: int = 20
    future: bool = False
    parallel_sources: str = "same_language"
    subword_sampling: float = 0.0
    subword_nbest: int = 64
    ul2_styles: Sequence[str] = ("R", "S", "X")
    ul2_x_styles: Sequence[str] = ("LL", "LH", "SH")
    ul2_per_batch: bool = False
    ul2_token: bool = True
    ul2_prefix: Sequence[float] = (0.5, 0.75)
    ul2_r: Sequence[float] = (0.15, 1, 3, 8)
    ul2_ll: Sequence[float] = (0.15, 1, 20)
    ul2_lh: Sequence[float] = (0.5, 10, 30)
    ul2_sh: Sequence[float] = (0.5, 1, 3, 8)

    def draw_style(self, rng: KeyedRandom) -> str:
        """One of UL2's R, S, LL, LH and SH."""
        style = rng.choice(self.ul2_styles)
        return rng.choice(self.ul2_x_styles) if style == "X" else style

    def spans(self, words: int, rng: KeyedRandom, style: str | None = None) -> list[range]:
        """Return the spans to mask in a text of `words` words, in order. `style` is a UL2 denoiser."""
        if style == "S":
            if not words:
                return []
            prefix = int(rng.between(*self.ul2_prefix) * words)
            return [range(min(prefix, words - 1), words)]
        if style is None:
            ratio = rng.between(self.ratio[0], self.ratio[-1])
            return self._cover(words, ratio, lambda: rng.poisson(self.span_mean), rng)
        ratio, std, *means = getattr(self, f"ul2_{style.lower()}")

        def draw_length() -> int:
            length = int(rng.normal(rng.choice(means), std))
            # A span longer than the text is shortened. Otherwise a short text would get no span at all.
            return length if length <= words else max(1, int(ratio * words))

        return self._cover(words, ratio, draw_length, rng)

    def _cover(
        self, words: int, ratio: float, draw_length: Callable[[], int], rng: KeyedRandom
    ) -> list[range]:
        first = words // 2 if self.future else 0
        spans: list[range] = []
        covered, count, rejections = [False] * words, 0, 0
        while ratio and rejections < self.retries and not (spans and count >= int(ratio * words)):
            length = draw_length()
            start = first + rng.below(max(1, words - first - length + 1))
            if length < 1 or start + length > words or any(covered[start : start + length]):
                rejections += 1
                continue
            covered[start : start + length] = [True] * length
            spans.append(range(start, start + length))
            count, rejections = count + length, 0
        return sorted(spans, key=lambda span: span.start)
