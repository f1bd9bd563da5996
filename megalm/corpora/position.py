"""The position that a decoder's run has reached in its samples."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from data_utils.sampling import Blend, RowStreams
from data_utils.sampling.windows import PackedWindows, Windows
from megalm.config import Config

if TYPE_CHECKING:
    from megalm.corpora.windows import WindowCorpora


class DataPosition:
    """Maps each step to its samples of the blend.

    When a run resumes with other sources, weights or batch size, a new blend begins at that step, the origin. Each
    source then continues from its own next sample. Under `data.shuffle_block`, that holds even if the samples get
    another length at the corpora's `last_step`.
    """

    def __init__(self, config: Config, corpora: "WindowCorpora") -> None:
        self._corpora = corpora
        self._batch, self._seq_len = config.global_batch, config.data.seq_len
        self._contents = [windows.fingerprint for windows in corpora.train.values()]
        self._recipe: list[Any] = [self._contents, corpora.weights, self._batch, self._seq_len]
        if config.samples != "packed":
            self._recipe += [config.samples, config.data.shuffle_stream and config.run.seed]
        self._streams = config.samples == "stream"
        self._used_tokens: dict[str, int] = {}
        block = config.data.shuffle_block or 0
        self._block = block if config.samples == "packed" and block % self._seq_len == 0 else 0
        # With blocks: each source's epoch, and the tokens read of it.
        self._places: dict[str, list[int]] = {}
        self._form = [self._seq_len, config.samples, self._block]
        self._forms: dict[str, list[Any]] = {}  # The form in which each source was last read.
        # The cuts of each source that was last read up to a sample between two of them.
        self._open_cuts: dict[str, list[int]] = {}
        self._begin(0, [0] * len(self._contents))

    def _begin(self, step: int, starts: Sequence[int], cuts: Sequence[Sequence[int]] | None = None) -> None:
        self._origin = step
        sources = list(self._corpora.train.values())
        self.blend: Blend
        if self._streams:
            self.blend = RowStreams(sources, self._batch, starts=starts)
            return
        self.blend = Blend(sources, self._corpora.weights, starts=starts)
        self._cuts = [[start] for start in starts] if cuts is None else [list(own) for own in cuts]
        if self._block:
            ends = self.blend.used(self.first_sample(max(step, self._corpora.last_step) + 1))
            for own, end in zip(self._cuts, ends, strict=True):
                own += [end] * (end > own[-1])
            self.blend.sources = list(map(self._in_blocks, sources, self._cuts))

    def _in_blocks(self, source: Windows, cuts: Sequence[int]) -> Windows:
        return source.in_blocks(self._block, cuts) if type(source) is PackedWindows else source

    def first_sample(self, step: int) -> int:
        return (step - self._origin - 1) * self._batch

    def state_dict(self, step: int) -> dict[str, Any]:
        used = dict(zip(self._contents, self.blend.used(self.first_sample(step + 1)), strict=True))
        state = {
            "step": step,
            "recipe": self._recipe,
            "origin": self._origin,
            "starts": self.blend.starts,
            # In tokens, which keep their meaning under another sequence length.
            "used_tokens": self._used_tokens
            | {content: count * self._seq_len for content, count in used.items()},
            "forms": self._forms | {content: self._form for content, count in used.items() if count},
        }
        places = {content: place for content, place in self._places.items() if content not in used}
        open_cuts = {content: cuts for content, cuts in self._open_cuts.items() if content not in used}
        if self._block:
            state["cuts"] = self._cuts
            for (content, count), source, cuts in zip(
                used.items(), self.blend.sources, self._cuts, strict=True
            ):
                epoch, samples = divmod(count, len(source))
                places[content] = [epoch, samples * self._seq_len]
                if samples and count not in cuts:
                    open_cuts[content] = cuts
        return (
            state | ({"places": places} if places else {}) | ({"open_cuts": open_cuts} if open_cuts else {})
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """Restore the position. Return True if the saved blend continues, and False if a new one begins."""
        self._used_tokens, self._places = dict(state["used_tokens"]), dict(state.get("places", {}))
        self._forms, self._open_cuts = dict(state.get("forms", {})), dict(state.get("open_cuts", {}))
        if state["recipe"] == self._recipe:
            self._begin(state["origin"], state["starts"], state.get("cuts"))
            return True
        starts = list(map(self._next_sample, self._contents, self._corpora.train.values()))
        self._begin(state["step"], starts, self._unfinished_cuts(state, starts))
        return False

    def reordered_sources(self, state: Mapping[str, Any]) -> list[str]:
        """The sources that `state` has read in another order, so that some of their text would be read again."""
        names = []
        for (name, source), content in zip(self._corpora.train.items(), self._contents, strict=True):
            form = state.get("forms", {}).get(content, self._form)
            keeps_blocks = self._block and type(source) is PackedWindows and form[1:] == self._form[1:]
            if form != self._form and not keeps_blocks:
                names.append(name)
        return names

    def interrupted_sources(self, state: Mapping[str, Any]) -> list[str]:
        """The sources that `state` has left between two cuts, from where only samples of their old length go on."""
        return [
            name
            for name, content in zip(self._corpora.train, self._contents, strict=True)
            if content in state.get("open_cuts", {}) and state["forms"][content] != self._form
        ]

    def _next_sample(self, content: str, source: Windows) -> int:
        if self._block and content in self._places:
            epoch, tokens = self._places[content]
            return epoch * len(source) + min(len(source), math.ceil(tokens / self._seq_len))
        return math.ceil(self._used_tokens.get(content, 0) / self._seq_len)

    def _unfinished_cuts(self, state: Mapping[str, Any], starts: Sequence[int]) -> list[list[int]]:
        """If the samples keep their length, a source first finishes the span that it was in."""
        contents, _, _, seq_len, *_ = state["recipe"]
        saved = dict(zip(contents, state.get("cuts", ()), strict=False)) if seq_len == self._seq_len else {}
        saved |= {
            content: cuts for content, cuts in self._open_cuts.items() if self._forms[content] == self._form
        }
        return [saved.get(content, [start]) for content, start in zip(self._contents, starts, strict=True)]
