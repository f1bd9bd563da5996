"""A decoder with its tokenizer: text in, and text or scores out."""

import logging
import math
import os
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, overload

import mpu
from data_utils.tokenization import Tokenizer, encode_continuations
from megalm.convert import Usage
from megalm.inference.base import LoadedModel, as_list, checked_pairs
from megalm.inference.decoding import Draft, decode_steps
from megalm.inference.sampling import Sampling, resolve_sampling
from megalm.inference.scoring import Passage, batch_losses, passage_scores, segment_losses, strided_passages
from megalm.runtime.errors import UserError
from megalm.runtime.world import World

_log = logging.getLogger(__name__)

_LEAD_IN = 8  # Tokens of the prompt that are decoded too, since some tokenizers drop a text's first space.


class LanguageModel(LoadedModel):
    """`megalm.load` makes one."""

    def __init__(
        self,
        module: Any,
        tokenizer: Tokenizer,
        usage: Usage | None = None,
        world: World | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__(module, tokenizer, usage, world, window)
        stated = self.usage.generation.get("eos_token_id")
        self._end_ids = (
            [tokenizer.eod_id] if stated is None else stated if isinstance(stated, list) else [stated]
        )
        self._told_of_window = False
        # A relative span slides by itself.
        self._longest_text = None if self.config.positions == "relative" else self.window

    @overload
    def generate(self, prompts: str, *, batch_size: int = ..., **settings: Any) -> str: ...

    @overload
    def generate(self, prompts: Sequence[str], *, batch_size: int = ..., **settings: Any) -> list[str]: ...

    def generate(self, prompts: str | Sequence[str], *, batch_size: int = 16, **settings: Any) -> Any:
        """The text that follows a prompt, or a list of them for a list. `settings` are those of `Sampling`."""
        texts = list(self.generate_each(prompts, batch_size=batch_size, **settings))
        return texts[0] if isinstance(prompts, str) else texts

    def generate_each(
        self, prompts: str | Sequence[str], *, batch_size: int = 16, **settings: Any
    ) -> Iterator[str]:
        """`generate`, giving each text as soon as its batch is done. All prompts are checked first."""
        if batch_size < 1:
            raise UserError(f"The batch size is {batch_size}, but it must be at least 1.")
        sampling = self._sampling(settings)
        drafts = self._drafts(as_list(prompts), sampling)

        def finish(batch: Sequence[Draft]) -> list[str]:
            for _ in self._steps(batch, sampling):
                pass
            return [self._text(draft, sampling) for draft in batch]

        stride = batch_size * self._replicas
        for start in range(0, len(drafts), stride):
            yield from self._dealt(drafts[start : start + stride], finish)

    def stream(self, prompt: str, *, number: int = 0, **settings: Any) -> Iterator[str]:
        """The text that `generate` gives for the prompt of this `number` in a list, in pieces as it is written."""
        sampling = self._sampling(settings)
        (draft,), given = self._drafts([prompt], sampling, number), 0
        for _ in self._steps([draft], sampling):
            text = self._text(draft, sampling).rstrip("\ufffd")  # The next token may complete a character.
            open_ends = [n for stop in sampling.stop for n in range(1, len(stop)) if text.endswith(stop[:n])]
            if (sure := len(text) - max(open_ends, default=0)) > given:
                yield text[given:sure]
                given = sure
        if rest := self._text(draft, sampling)[given:]:
            yield rest

    def _sampling(self, settings: dict[str, Any]) -> Sampling:
        sampling = resolve_sampling(settings, self.usage.generation)
        return sampling if sampling.seed is not None else replace(sampling, seed=secrets.randbits(62))

    def check_prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        """The ids that the model will read for each. It refuses one that is too long."""
        encoded = []
        for number, own in enumerate(self._encode(prompts), start=1):
            which = f"Prompt {number}" if len(prompts) > 1 else "The prompt"
            ids = self._started(own, which)
            if self._longest_text and len(ids) > self._longest_text:
                raise UserError(
                    f"{which} has {len(ids):,} tokens, and the model reads at most {self.window:,}. Shorten it."
                )
            encoded.append(ids)
        return encoded

    def _drafts(self, prompts: Sequence[str], sampling: Sampling, first: int = 0) -> list[Draft]:
        numbered = enumerate(self.check_prompts(prompts), start=first)
        return [Draft(ids, mpu.make_key(sampling.seed or 0, number)) for number, ids in numbered]

    def _started(self, ids: list[int], which: str = "The prompt") -> list[int]:
        """An empty prompt asks for a new document, which is what follows the end of one."""
        if not ids and not self._longest_text:
            raise UserError(f"{which} cannot be empty: Transformer-XL has no token that starts a document.")
        return self._with_prefix(ids) or [self.tokenizer.eod_id]

    def _with_prefix(self, ids: list[int]) -> list[int]:
        """With the model's start token in front, unless the text spells it already, as a chat template does."""
        prefix = self.usage.prefix
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def _steps(self, drafts: Sequence[Draft], sampling: Sampling) -> Iterator[None]:
        options: Any = {"end_ids": self._end_ids, "banned": self._never_written(self._end_ids)}
        for live in decode_steps(
            self.module, drafts, sampling, self.device, window=self._longest_text, **options
        ):
            for draft in live:
                if sampling.stop:
                    draft.done |= self._text(draft, sampling) != self._text(draft, Sampling())
                if draft.forgotten and not self._told_of_window:
                    self._told_of_window = True
                    _log.info(
                        "A text outgrew the %d tokens that the model reads, so it forgets the start.",
                        self.window,
                    )
            yield

    def _text(self, draft: Draft, sampling: Sampling) -> str:
        lead = draft.prompt[-_LEAD_IN:]
        both = self.tokenizer.decode(lead + draft.new)
        text = both[len(os.path.commonprefix([both, self.tokenizer.decode(lead)])) :]  # noqa: RUF071
        return text[: min((text.find(stop) for stop in sampling.stop if stop in text), default=None)]

    def perplexity(
        self, texts: str | Sequence[str | tuple[str, str]], stride: int | None = None
    ) -> dict[str, Any]:
        """Each text is scored after the model's start token, or else from its second token on.

        In a (prompt, text), only the text is scored.

        Windows lie `stride` tokens apart: by default they do not overlap. A model with memory reads
        segments of that many tokens.
        """
        stride = self.window if stride is None else stride
        if not 1 <= stride <= self.window:
            raise UserError(f"The stride is {stride}, but it must lie from 1 to the window of {self.window}.")
        pairs = [("", item) if isinstance(item, str) else item for item in as_list(texts)]
        encoded = encode_continuations(self.tokenizer, pairs, parse_special=True)
        prompts, bodies = (self._checked_ids([ids[side] for ids in encoded]) for side in (0, 1))
        passages: list[Passage] = []
        size, has_memory = 0, self.config.memory
        for (_, text), prompt, body in zip(pairs, prompts, bodies, strict=True):
            ids = self._with_prefix(prompt + body)
            context_length = len(ids) - len(body)
            window = len(ids) if has_memory else self.window
            passages += strided_passages(ids, max(1, context_length), window, stride)
            size += len(text.encode())
            if not context_length:
                size -= len(self.tokenizer.decode(body[:1]).replace("\ufffd", "?").encode())
        if not (count := sum(passage.scored for passage in passages)):
            raise UserError(
                "There is nothing to score: a text needs two tokens, since its first has no context."
            )
        total = sum(
            self._dealt(
                passages, partial(self._losses_with_memory, stride) if has_memory else self._loss_shares
            )
        )
        return {
            "perplexity": _exp(total / count),
            "loss": total / count,
            "bits_per_byte": total / math.log(2) / max(size, 1),
            "tokens": count,
            "bytes": size,
            "window": self.window,
            "stride": stride,
        }

    def _loss_shares(self, passages: Sequence[Passage]) -> list[float]:
        """Numbers, one for each passage, that add up to the loss."""
        shares: list[float] = []
        for count, loss in batch_losses(self.module, passages, self.device):
            shares += [loss / count] * count
            self._report(len(shares), len(passages))
        return shares

    def _losses_with_memory(self, length: int, passages: Sequence[Passage]) -> list[float]:
        losses, done, total = [0.0] * len(passages), 0, sum(len(passage.ids) for passage in passages)
        for number, passage in enumerate(passages):
            for count, loss in segment_losses(self.module, passage, length, self.device):
                losses[number], done = losses[number] + loss, done + count
                self._report(done, total)
        return losses

    def score(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        """For each (context, continuation): the continuation's log-probability, and whether it is the greedy one.

        As in lm-evaluation-harness, the two are tokenized together, and a long context loses its start.
        """
        pairs = checked_pairs(pairs)
        contexts = self._encode([context.rstrip() for context, _ in pairs])
        wholes = self._encode([context + continuation for context, continuation in pairs])
        return self.score_ids(
            [(self._started(ids), whole[len(ids) :]) for ids, whole in zip(contexts, wholes, strict=True)]
        )

    def score_ids(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """`score` for token ids. No context may be empty."""
        for number, (_, continuation) in enumerate(pairs, start=1):
            if len(continuation) > self.window:
                raise UserError(
                    f"Continuation {number} has {len(continuation)} tokens, more than the model reads."
                )

        def work(passages: Sequence[Passage]) -> list[Any]:
            scores = [(0.0, True)] * len(passages)
            asked = [number for number, passage in enumerate(passages) if passage.scored]
            found = passage_scores(self.module, [passages[number] for number in asked], self.device)
            for done, (place, *score) in enumerate(found):
                scores[asked[place]] = score  # type: ignore[call-overload]
                self._report(done, len(asked))
            return scores

        longest = self.window + (self.config.memory or 0)
        passages = [Passage((context + rest)[-longest - 1 :], len(rest)) for context, rest in pairs]
        return [(log_probability, greedy) for log_probability, greedy in self._dealt(passages, work)]

    def last_word(self, texts: str | Sequence[str]) -> dict[str, Any]:
        """How often greedy decoding writes the whole last word of a text, and that word's perplexity."""
        pairs = []
        for number, text in enumerate(map(str.rstrip, as_list(texts)), start=1):
            context, space, word = text.rpartition(" ")
            if not context.strip():
                raise UserError(f"Text {number} ({text[:40]!r}) has no words before its last.")
            pairs.append((context, space + word))
        if not pairs:
            raise UserError("There is no text to score.")
        log_probabilities, right = zip(*self.score(pairs), strict=True)
        loss = -sum(log_probabilities) / len(pairs)
        return {"accuracy": sum(right) / len(pairs), "perplexity": _exp(loss), "examples": len(pairs)}


def _exp(loss: float) -> float:
    if not loss < 700:
        raise UserError(f"The model's loss is {loss}. If it runs in fp16, try bf16 or fp32.")
    return math.exp(loss)
