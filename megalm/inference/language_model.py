"""A decoder with its tokenizer: text in, and text or scores out."""

import logging
import math
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, overload

import numpy as np
from torch import Tensor

import mpu
from data_utils.chat import ChatEncoder
from data_utils.errors import DataError
from data_utils.readers import Conversation
from data_utils.tokenization import ByteCounter, encode_continuations
from megalm.families.wrapped import refuse_generation
from megalm.inference.base import LoadedModel, as_list, checked_pairs
from megalm.inference.beam import Rules, beam_search
from megalm.inference.chat import as_conversation
from megalm.inference.decoding import Draft, decode_steps
from megalm.inference.sampling import Sampling, resolve_sampling
from megalm.inference.scoring import Passage, batch_losses, passage_scores, segment_losses, strided_passages
from megalm.inference.translator import make_search
from megalm.runtime.errors import UserError

_log = logging.getLogger(__name__)

# The keys of a generation config that steer beam search, beside its lengths.
BEAM_KEYS = ("num_beams", "length_penalty", "repetition_penalty", "no_repeat_ngram_size", "early_stopping")
_LEAD_IN = 8  # Prompt tokens to decode along with the new ones, since some tokenizers drop a leading space.

Prompt = str | Conversation


class LanguageModel(LoadedModel):
    """A decoder-only model with its tokenizer, for generating and scoring text. `megalm.load` returns one."""

    _logged_truncation = False

    @property
    def _max_tokens(self) -> int | None:
        """The context length, or None with relative positions, whose attention span slides along any text."""
        return None if self.config.positions == "relative" else self.window

    @property
    def _end_ids(self) -> list[int]:
        return self.usage.end_ids(self.tokenizer)

    @cached_property
    def chat_encoder(self) -> ChatEncoder:
        """The model's chat template with its tokenizer. A model that has no template is refused."""
        if (encoder := self.usage.chat_encoder(self.tokenizer)) is None:
            raise UserError(
                "This model has no chat template, so it can only continue text. Use an instruction-tuned model, "
                "or train this one on conversations."
            )
        return encoder

    @cached_property
    def _marker_bytes(self) -> dict[int, int]:
        """By its id, the length of each special token that a text can spell."""
        return {self.tokenizer.special_tokens[token]: len(token.encode()) for token in self.tokenizer.markers}

    @cached_property
    def _byte_counter(self) -> ByteCounter:
        return ByteCounter(self.tokenizer)

    @overload
    def generate(self, prompts: str, *, batch_size: int = ..., **settings: Any) -> str: ...

    @overload
    def generate(self, prompts: Sequence[str], *, batch_size: int = ..., **settings: Any) -> list[str]: ...

    def generate(self, prompts: str | Sequence[str], *, batch_size: int = 16, **settings: Any) -> Any:
        """Continue a prompt, or each of a list of prompts, and return the new text without the prompt.

        `settings` are `max_new_tokens`, `greedy`, `temperature`, `top_k`, `top_p`, `repetition_penalty`, `seed` and
        `stop`. They override the model's generation config.
        """
        texts = list(self.generate_each(prompts, batch_size=batch_size, **settings))
        return texts[0] if isinstance(prompts, str) else texts

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> str:
        """Return the assistant's answer to a list of messages, or to the text of one message of the user.

        The model's chat template renders them, with `tools` and `chat_template_kwargs` as its variables. `settings`
        are those of `generate`.
        """
        variables = dict(chat_template_kwargs or {})
        conversation = as_conversation(messages, tools=list(tools or ()), chat_template_kwargs=variables)
        return next(self.generate_each([conversation], **settings))

    def generate_each(
        self, prompts: str | Sequence[Prompt], *, batch_size: int = 16, **settings: Any
    ) -> Iterator[str]:
        """Like `generate`, but yield each text as soon as its batch is done. All prompts are checked first."""
        stride = self._global_batch_size(batch_size)
        sampling = self._sampling(settings)
        listed = as_list(prompts)
        drafts = self._drafts(listed, sampling)

        def finish(batch: Sequence[Draft]) -> list[str]:
            for _ in self._steps(batch, sampling, listed[0]):
                pass
            return [self._decode_new(draft, sampling.stop) for draft in batch]

        for start in range(0, len(drafts), stride):
            yield from self._map_over_replicas(drafts[start : start + stride], finish)

    def stream(self, prompt: Prompt, *, number: int = 0, **settings: Any) -> Iterator[str]:
        """Continue one prompt, and yield the new text in pieces as it is generated.

        With the same seed, the pieces add up to what `generate` returns for the prompt at index `number` of a list.
        """
        sampling = self._sampling(settings)
        (draft,) = self._drafts([prompt], sampling, number)
        yielded = 0
        for _ in self._steps([draft], sampling, prompt):
            # Hold back an incomplete character, and an ending that may grow into a stop string.
            text = self._decode_new(draft, sampling.stop).rstrip("\ufffd")
            held = [n for stop in sampling.stop for n in range(1, len(stop)) if text.endswith(stop[:n])]
            if (settled := len(text) - max(held, default=0)) > yielded:
                yield text[yielded:settled]
                yielded = settled
        if rest := self._decode_new(draft, sampling.stop)[yielded:]:
            yield rest

    def _sampling(self, settings: dict[str, Any]) -> Sampling:
        sampling = resolve_sampling(settings, self.usage.generation)
        return sampling if sampling.seed is not None else replace(sampling, seed=secrets.randbits(62))

    def check_prompts(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Return the token ids that the model will read for each prompt. A prompt that is too long is refused."""
        if self.config.is_wrapped:
            refuse_generation(self.config.family.model_type)
        encoded = []
        texts = iter(self._encode([prompt for prompt in prompts if not isinstance(prompt, Conversation)]))
        for number, prompt in enumerate(prompts, start=1):
            which = f"Prompt {number}" if len(prompts) > 1 else "The prompt"
            if isinstance(prompt, Conversation):
                ids = self._conversation_ids(prompt, which)
            else:
                ids = self._with_start_token(next(texts), which)
            if self._max_tokens and len(ids) > self._max_tokens:
                raise UserError(
                    f"{which} has {len(ids):,} tokens, and the model reads at most {self.window:,}. Shorten it."
                )
            encoded.append(ids)
        return encoded

    def has_room(self, conversation: Conversation, new_tokens: int) -> bool:
        """Whether the context window holds a conversation and an answer, which may take up to half of it."""
        needed = len(self._conversation_ids(conversation)) + min(new_tokens, self.window // 2)
        return not self._max_tokens or needed <= self._max_tokens

    def _conversation_ids(self, conversation: Conversation, which: str = "The prompt") -> list[int]:
        """The template alone decides whether they begin with a start token, as it does in training."""
        if not conversation.messages or conversation.messages[-1]["role"] == "assistant":
            raise UserError(f"{which} has nothing to answer. End it with a message of the user or of a tool.")
        encoder = self.chat_encoder
        try:
            return self._checked_ids([encoder.encode_prompt(conversation)])[0]
        except DataError as error:
            raise UserError(f"{which} cannot be answered, since {str(error).rstrip('.')}.") from None

    def _drafts(self, prompts: Sequence[Prompt], sampling: Sampling, first: int = 0) -> list[Draft]:
        numbered = enumerate(self.check_prompts(prompts), start=first)
        return [Draft(ids, mpu.make_key(sampling.seed or 0, number)) for number, ids in numbered]

    def _with_start_token(self, ids: list[int], which: str = "The prompt") -> list[int]:
        """Add the start token. An empty prompt becomes the end-of-document token, which starts a new document."""
        if not ids and not self._max_tokens:
            raise UserError(f"{which} cannot be empty: Transformer-XL has no token that starts a document.")
        return self._with_prefix(ids) or [self.tokenizer.eod_id]

    def _with_prefix(self, ids: list[int]) -> list[int]:
        """Prepend the model's BOS token, unless the text already starts with it, as a chat template does."""
        prefix = self.usage.prefix
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def _steps(self, drafts: Sequence[Draft], sampling: Sampling, prompt: Prompt) -> Iterator[None]:
        """Add a token to each unfinished draft, and yield, until all are done. All are of `prompt`'s kind."""
        end_ids, pad, banned = self._end_ids, self.tokenizer.pad_id, list(self._unused_ids)
        if isinstance(prompt, Conversation) and (turn_end := self.chat_encoder.end_id) is not None:
            end_ids = list(dict.fromkeys([*end_ids, turn_end]))
        if pad not in end_ids and pad < (self.config.vocab_size or 0):
            banned.append(pad)
        options: Any = {"window": self._max_tokens, "end_ids": end_ids, "banned": banned}
        for active in decode_steps(self.module, drafts, sampling, self.device, **options):
            for draft in active:
                if sampling.stop:
                    text = self._decode_new(draft)
                    draft.done |= any(stop in text for stop in sampling.stop)
                if draft.forgotten and not self._logged_truncation:
                    self._logged_truncation = True
                    _log.info("A text outgrew the context of %d tokens, so it loses the start.", self.window)
            yield

    def _decode_new(self, draft: Draft, stops: Sequence[str] = ()) -> str:
        """Return the generated text, up to the first of the `stops`."""
        text = self._decode_after(draft.prompt[-_LEAD_IN:], draft.new)
        return text[: min((text.find(stop) for stop in stops if stop in text), default=None)]

    def _decode_after(self, context: list[int], new: list[int]) -> str:
        """Return the text that the `new` tokens add to that of their `context`."""
        both = self.tokenizer.decode(context + new)
        return both[len(os.path.commonprefix([both, self.tokenizer.decode(context)])) :]  # noqa: RUF071

    def perplexity(
        self, texts: str | Sequence[str | tuple[str, str]], stride: int | None = None
    ) -> dict[str, Any]:
        """Return the perplexity, mean loss and bits per byte of texts, with the counts of tokens and bytes scored.

        Each text is scored after the model's start token, or else from its second token on. In a (prompt, text)
        pair, only the text is scored. Windows start `stride` tokens apart, and by default do not overlap. A model
        with memory, such as Transformer-XL, reads segments of `stride` tokens. Special tokens add neither bits nor
        bytes to the bits per byte.
        """
        stride = self.window if stride is None else stride
        if not 1 <= stride <= self.window:
            raise UserError(f"The stride is {stride}, but it must lie from 1 to the window of {self.window}.")
        pairs = [("", item) if isinstance(item, str) else item for item in as_list(texts)]
        encoded = encode_continuations(self.tokenizer, pairs, parse_special=True)
        prompts, bodies = (self._checked_ids([ids[side] for ids in encoded]) for side in (0, 1))
        passages: list[Passage] = []
        byte_count, has_memory = 0, self.config.memory
        for (_, text), prompt, body in zip(pairs, prompts, bodies, strict=True):
            ids = self._with_prefix(prompt + body)
            context_length = len(ids) - len(body)
            window = len(ids) if has_memory else self.window
            passages += strided_passages(ids, max(1, context_length), window, stride)
            byte_count += len(text.encode()) - sum(self._marker_bytes.get(token, 0) for token in body)
            if not context_length:  # The first token is not scored.
                byte_count -= self._byte_counter.count(np.array(body[:1], int))
        if not (count := sum(passage.scored for passage in passages)):
            raise UserError(
                "There is nothing to score: a text needs two tokens, since its first has no context."
            )
        shares = self._on_each_replica(passages, partial(self._summed_losses, stride=stride))
        total, text_loss = map(sum, zip(*shares, strict=True))
        return {
            "perplexity": _perplexity_of(total / count),
            "loss": total / count,
            "bits_per_byte": text_loss / math.log(2) / max(byte_count, 1),
            "tokens": count,
            "bytes": byte_count,
            "window": self.window,
            "stride": stride,
        }

    def _summed_losses(self, passages: Sequence[Passage], stride: int) -> list[float]:
        """The loss of all scored tokens, and of those that are not special."""
        markers = list(self._marker_bytes)
        if self.config.memory:
            losses = segment_losses(self.module, passages, markers, stride, self.device)
        else:
            losses = batch_losses(self.module, passages, markers, self.device)
        totals, done, size = np.zeros(2), 0, sum(len(passage.ids) - 1 for passage in passages)
        for count, loss in losses:
            totals, done = totals + loss, done + count
            self._log_progress(done, size)
        return totals.tolist()

    def score(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        """For each (context, continuation), return the continuation's log-probability and whether it is the greedy
        one.

        As in lm-evaluation-harness, the two are tokenized together, and a long context is truncated on the left.
        """
        pairs = checked_pairs(pairs)
        contexts = self._encode([context.rstrip() for context, _ in pairs])
        joined = self._encode([context + continuation for context, continuation in pairs])
        continuations = [both[len(ids) :] for ids, both in zip(contexts, joined, strict=True)]
        return self.score_ids(list(zip(map(self._with_start_token, contexts), continuations, strict=True)))

    def score_ids(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """Like `score`, for token ids. No context may be empty."""
        for _, continuation in pairs:
            if len(continuation) > self.window:
                raise UserError(
                    f"The continuation that begins {self.tokenizer.decode(continuation[:16])!r} has "
                    f"{len(continuation):,} tokens, and the model reads at most {self.window:,}."
                )

        def work(passages: Sequence[Passage]) -> list[Any]:
            scores = [(0.0, True)] * len(passages)
            indices = [index for index, passage in enumerate(passages) if passage.scored]
            results = passage_scores(self.module, [passages[index] for index in indices], self.device)
            for done, (position, log_probability, greedy) in enumerate(results):
                scores[indices[position]] = (log_probability, greedy)
                self._log_progress(done, len(indices))
            return scores

        longest = self.window + (self.config.memory or 0)
        passages = [Passage((context + rest)[-longest - 1 :], len(rest)) for context, rest in pairs]
        return [tuple(score) for score in self._map_over_replicas(passages, work)]  # JSON made them lists.

    def last_word(self, texts: str | Sequence[str]) -> dict[str, Any]:
        """Return the accuracy and perplexity of greedily predicting each text's last word, as in LAMBADA."""
        pairs = []
        for number, text in enumerate(map(str.rstrip, as_list(texts)), start=1):
            context, space, word = text.rpartition(" ")
            if not context.strip():
                raise UserError(f"Text {number} ({text[:40]!r}) has no words before its last.")
            pairs.append((context, space + word))
        if not pairs:
            raise UserError("There is no text to score.")
        log_probabilities, is_greedy = zip(*self.score(pairs), strict=True)
        perplexity = _perplexity_of(-sum(log_probabilities) / len(pairs))
        return {"accuracy": sum(is_greedy) / len(pairs), "perplexity": perplexity, "examples": len(pairs)}


def continue_by_beams(model: LanguageModel, prompt: str, max_new_tokens: int, **settings: Any) -> str:
    """Continue `prompt` as transformers' beam search does. The names of `settings` are among the `BEAM_KEYS`."""
    if len(set(end_ids := model._end_ids)) != 1:
        raise UserError(f"Beam search needs one end token, and this model has {end_ids}. Set num_beams=1.")
    (ids,) = model.check_prompts([prompt])
    published = {key: value for key, value in model.usage.generation.items() if key in BEAM_KEYS}
    # The search counts its lengths from the prompt's second token.
    lengths = {"min_length": 0, "max_length": -(len(ids) - 1 + max_new_tokens)}
    search = make_search(lengths, {"early_stopping": False, **published, **settings})
    rules = Rules(
        model.config.layers, ids, end_ids[0], model.window, model._unused_ids, unscored=len(ids) - 1
    )

    def without_encoder(source: Tensor, tokens: Tensor | None, real: Tensor, **options: Any) -> Tensor:
        if tokens is None:  # The search asks for the encoded source, which nothing reads here.
            return source
        return model.module(tokens, cache=options["cache"], select=options["select"])

    best = beam_search(without_encoder, [[0]], search, rules, model.device)[0][0]
    return model._decode_after(ids, best.ids)


def _perplexity_of(loss: float) -> float:
    if not loss < 700:
        raise UserError(f"The model's loss is {loss}. If it runs in fp16, try bf16 or fp32.")
    return math.exp(loss)
