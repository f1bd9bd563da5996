"""An encoder-decoder with its tokenizer: lines in, and translations or scores out."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, overload

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pydantic import ValidationError

from data_utils.errors import suggest
from data_utils.sampling import IGNORE_INDEX
from data_utils.seq2seq import RESERVED, TokenLayout
from megalm.config import Search, why_refused
from megalm.convert import SEARCH_KEYS, decoder_prompt
from megalm.inference.base import LoadedModel, as_list, checked_pairs
from megalm.inference.beam import Rules, beam_search
from megalm.inference.decoding import padded
from megalm.runtime.errors import UserError

_log = logging.getLogger(__name__)

_SORTED_BATCHES = 64  # Lines are sorted by length within this many batches, to save padding.


def make_search(settings: Mapping[str, Any], generation: Mapping[str, Any] | None = None) -> Search:
    """Apply `settings` over those of a generation_config.json, whose lengths count the decoder's first token."""
    stated = {key: value for key, value in (generation or {}).items() if isinstance(value, int | float)}
    published = {ours: stated[theirs] for theirs, ours in SEARCH_KEYS.items() if theirs in stated}
    for end in ("min", "max"):
        new_tokens = stated.get(f"{end}_new_tokens", stated.get(f"{end}_length", -math.inf) - 1)
        if new_tokens >= -1:
            published[f"{end}_length"] = -max(new_tokens, 0)  # In `Search`, -N means N tokens.
        if (key := f"megalm_{end}_length") in stated:
            published[f"{end}_length"] = stated[key]
    try:
        return Search.model_validate(published | dict(settings))
    except ValidationError as failure:
        error = failure.errors()[0]
        subject = f"{error['loc'][0]} is {error['input']!r}, but " if error["loc"] else ""
        raise UserError(f"{subject}{why_refused(error)}.") from None


def as_published(search: Search) -> dict[str, Any]:
    """Return the settings that are not at their default, for a generation_config.json. `make_search` reads them."""
    names = {ours: theirs for theirs, ours in SEARCH_KEYS.items()}
    found = {}
    for key in search.changed(*Search.model_fields):
        value = getattr(search, key)
        if key in names:
            found[names[key]] = value
        elif value < 0:  # An absolute length, which is the only kind that transformers has.
            found[key] = 1 - int(value)
        else:
            found[f"megalm_{key}"] = value
    return found


class Translator(LoadedModel):
    """An encoder-decoder with its tokenizer, for translating and scoring lines of text. `megalm.load` returns one.

    Languages default to those of the first direction that the model was trained on. If a backend wraps `module`,
    give its `config` and `device`, and `in_step_with` as for `decode_steps`.
    """

    def __init__(
        self, *arguments: Any, in_step_with: dist.ProcessGroup | None = None, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._layout = TokenLayout(self.config.token_layout or "mbart", self.tokenizer)
        self._in_step_with = in_step_with

    @overload
    def translate(
        self, lines: str, source: str | None = ..., target: str | None = ..., **options: Any
    ) -> str: ...

    @overload
    def translate(
        self, lines: Sequence[str], source: str | None = ..., target: str | None = ..., **options: Any
    ) -> list[str]: ...

    def translate(
        self, lines: str | Sequence[str], source: str | None = None, target: str | None = None, **options: Any
    ) -> Any:
        """Return the best translation of a line, or a list for a list of lines. `options` are as for `hypotheses`."""
        texts = [beams[0][0] for beams in self.hypotheses(lines, source, target, **options)]
        return texts[0] if isinstance(lines, str) else texts

    def hypotheses(
        self,
        lines: str | Sequence[str],
        source: str | None = None,
        target: str | None = None,
        *,
        batch_size: int = 32,
        keep_special_tokens: bool = False,
        **settings: Any,
    ) -> Iterator[list[tuple[str, float]]]:
        """Run beam search, and yield a list of (text, score) for each line in order, with the best text first.

        `settings` are the fields of `Search`, such as `beam` and `length_penalty`. A blank line gives a blank text,
        and no text contains a line break.
        """
        search = make_search(settings, self.usage.generation)
        source, target = self._direction(source, target)
        rules = Rules(
            self.config.layers,
            decoder_prompt(self._layout, self.usage, target),
            self._layout.end_id,
            (self.config.max_positions or 0) if self.config.has_position_table else math.inf,
            self._unused_ids,
            self.usage.generation.get("forced_eos_token_id") is not None,
        )

        def work(batch: Sequence[list[int]]) -> list[Any]:
            sources = [self._layout.source(ids, source) for ids in batch if ids]
            found = iter(beam_search(self.module, sources, search, rules, self.device, self._in_step_with))
            return [next(found) if ids else [] for ids in batch]

        def decode(ids: list[int]) -> str:
            return " ".join(self.tokenizer.decode(ids, skip_special=not keep_special_tokens).splitlines())

        unfinished, encoded = 0, self._encode_and_truncate(as_list(lines))
        for beams in self._map_in_sorted_batches(encoded, len, work, batch_size):
            unfinished += bool(beams and beams[0][2])  # A beam is (score, ids, hit the length limit).
            yield [(decode(ids), score) for score, ids, _ in beams] or [("", 0.0)]
        if unfinished:
            hint = suggest(" {} raises it.", "max_length")
            _log.warning("%d translation(s) ended at the limit on their length.%s", unfinished, hint)

    def score(
        self,
        pairs: Sequence[tuple[str, str]],
        source: str | None = None,
        target: str | None = None,
        *,
        batch_size: int = 32,
    ) -> list[tuple[float, int]]:
        """For each (source, target), return the target's summed loss and its token count. Both include the end
        token.
        """
        pairs = checked_pairs(pairs)
        source, target = self._direction(source, target)
        prompt = self._layout.prompt(target)

        @torch.no_grad()
        def work(batch: Sequence[tuple[list[int], list[int]]]) -> list[Any]:
            if not batch:
                return []
            inputs = padded([self._layout.source(ids, source) for ids, _ in batch], -1, self.device)
            tokens = padded([prompt + ids for _, ids in batch], 0, self.device)
            ignored = [IGNORE_INDEX] * (len(prompt) - 1)
            label_rows = [[*ignored, *ids, self._layout.end_id] for _, ids in batch]
            labels = padded(label_rows, IGNORE_INDEX, self.device)
            scored = labels != IGNORE_INDEX
            logits = self.module(inputs.clamp(min=0), tokens, inputs >= 0, select=scored)
            losses = F.cross_entropy(logits.float(), labels[scored], reduction="none").cpu().double()
            return [(float(row.sum()), len(row)) for row in losses.split([len(ids) + 1 for _, ids in batch])]

        sides = [self._encode_and_truncate([pair[side] for pair in pairs]) for side in (0, 1)]
        items = list(zip(*sides, strict=True))
        results = self._map_in_sorted_batches(items, lambda pair: len(pair[1]), work, batch_size)
        return [(loss, count) for loss, count in results]

    def _direction(self, source: str | None, target: str | None) -> tuple[str | None, str | None]:
        if source is None and target is None and self.usage.direction:
            source, target = self.usage.direction
        self._layout.source_frame(source)  # It refuses a language that the model lacks.
        return source, target

    def _encode_and_truncate(self, lines: Sequence[str]) -> list[list[int]]:
        encoded = self._encode([line.strip() for line in lines])
        max_tokens = max(1, self.window - RESERVED)
        if long := [number for number, ids in enumerate(encoded, start=1) if len(ids) > max_tokens]:
            message = "%d line(s), from line %d, are cut to the %d tokens that the model reads."
            _log.warning(message, len(long), long[0], max_tokens)
        return [ids[:max_tokens] for ids in encoded]

    def _map_in_sorted_batches(
        self,
        items: Sequence[Any],
        length: Callable[[Any], int],
        work: Callable[[Sequence[Any]], list[Any]],
        size: int,
    ) -> Iterator[Any]:
        stride = self._global_batch_size(size)
        for first in range(0, len(items), stride * _SORTED_BATCHES):
            numbers = range(first, min(len(items), first + stride * _SORTED_BATCHES))
            order = sorted(numbers, key=lambda number: -length(items[number]))
            results: dict[int, Any] = {}
            for start in range(0, len(order), stride):
                batch = order[start : start + stride]
                outputs = self._map_over_replicas([items[number] for number in batch], work)
                results.update(zip(batch, outputs, strict=True))
                self._log_progress(first + len(results), len(items))
            yield from (results[number] for number in numbers)
