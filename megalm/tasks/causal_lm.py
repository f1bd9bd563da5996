"""Next-token prediction on windows of text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import mpu
from data_utils.sampling import IGNORE_INDEX, Blend, ConversationWindows, Windows
from data_utils.tokenization import ByteCounter, Tokenizer
from megalm.config import Config
from megalm.contracts import Batch, Shard
from megalm.corpora import DataPosition, WindowCorpora
from megalm.inference import text_loss_head
from megalm.nn.masks import Documents, history_mask
from megalm.nn.sequence_sharding import SequenceSharding
from megalm.runtime.errors import UserError
from megalm.runtime.timers import PhaseTimers
from megalm.tasks.base import Rows, Sample, TokenTask, metric_names
from megalm.tasks.memory import SegmentMemory
from megalm.tasks.slices import RankSlice

_LENGTH_MULTIPLE = 16  # Fewer shapes mean fewer kernels to choose or compile.


class CausalLMTask(TokenTask):
    """The batch of step n is the next `global_batch` samples of the blended sources."""

    _corpora: WindowCorpora

    def __init__(
        self,
        config: Config,
        corpora: WindowCorpora,
        device: torch.device,
        timers: PhaseTimers | None = None,
    ) -> None:
        super().__init__(config, device, timers)
        self._classes = self._domains(corpora.train)
        self._corpora = corpora
        self._vocab_size = config.model.vocab_size or corpora.tokenizer.vocab_size
        self._slice = self._slice_of(config.global_batch)
        self._streams = config.samples == "stream"
        self._memory = self._new_memory(self._slice) if corpora.train else None
        optional = {
            "positions": config.data.reset_positions,
            "starts": config.data.reset_attention and not self._streams,
            "offsets": self._streams,
        }
        self._fields = ["tokens", "labels", *(name for name, wanted in optional.items() if wanted)]

    @cached_property
    def _position(self) -> DataPosition:
        return DataPosition(self._config, self._corpora)

    @cached_property
    def _document_slots(self) -> int:
        """Room for twice the usual number of documents in a row, so that cu_seqlens keeps its shape."""
        usual = max((windows.documents_per_sample for windows in self._corpora.train.values()), default=0)
        return min(self._config.data.seq_len, 8 * math.ceil(usual / 4) + 8)

    @cached_property
    def _byte_counter(self) -> ByteCounter:
        return ByteCounter(self._corpora.tokenizer)

    def _new_memory(self, part: RankSlice) -> SegmentMemory | None:
        return SegmentMemory(self._config.model, part, self._device) if self._config.model.memory else None

    def micro_batches(self, step: int) -> list[Batch]:
        fields = [*self._fields, "keys", "step_keys", *(["domains"] if self._classes else [])]
        batches = self._before_step(self._broadcast(fields, self._prefetched(step), self._slice))
        return self._memory.lend(batches) if self._memory else batches

    def _read_step(self, step: int) -> list[Rows]:
        first = self._position.first_sample(step)
        indices = range(first, first + self._config.global_batch)
        rows = self._read(self._position.blend, indices, self._slice) | self._keys(step, self._slice)
        if self._classes:
            names = list(self._corpora.train)
            own = [indices[row] for row in self._slice.rows] + [0] * self._slice.filler
            rows["domains"] = torch.tensor(
                [self._classes[names[self._position.blend.locate(i)[0]]] for i in own], device="cpu"
            )
        return self._split(rows, self._slice)

    def evaluation_sets(self, split: str) -> Mapping[str, Iterator[Batch]]:
        limit = self._config.train.eval_samples if split == "valid" else None
        sources = self._corpora.valid if split == "valid" else self._corpora.test
        return {name: self._evaluation_batches(windows, limit) for name, windows in sources.items()}

    def _evaluation_batches(self, windows: Windows, limit: int | None) -> Iterator[Batch]:
        """Each row reads its own consecutive samples in order, with a memory that starts empty."""
        count, train = min(len(windows), limit or len(windows)), self._config.train
        rows = self._config.global_batch
        if train.eval_batch and not self._config.model.memory:  # With memory, the rows decide the result.
            rows = train.eval_batch * self._replicas
        turns = math.ceil(count / rows)
        firsts = range(0, count, turns)
        part = self._slice_of(len(firsts), train.eval_batch)
        memory = self._new_memory(part)
        for turn in range(turns):
            indices = [first + turn if first + turn < count else None for first in firsts]
            reads = mpu.get_model_parallel_rank() == 0
            own = self._split(self._read(windows, indices, part), part) if reads else None
            batches = self._broadcast(self._fields, own, part)
            yield from memory.lend(batches) if memory else batches
            if memory:
                memory.advance(windows.seq_len)

    def _read(self, samples: Blend | Windows, batch: Sequence[int | None], part: RankSlice) -> Rows:
        """The part's rows of a batch of sample indices. None stands for a row with no loss."""
        wanted = [batch[row] for row in part.rows] + [None] * part.filler
        indices = [index or 0 for index in wanted]
        rows = samples.read(indices)
        self._check_ids(rows, samples, indices)
        rows["labels"][[index is None for index in wanted]] = IGNORE_INDEX
        if self._config.samples == "document":  # The padding that all rows share.
            last = int(np.flatnonzero((rows["labels"] != IGNORE_INDEX).any(0)).max(initial=0))
            multiple = math.lcm(_LENGTH_MULTIPLE, self._config.parallel.sequence_shards)
            rows = {name: values[:, : (last // multiple + 1) * multiple] for name, values in rows.items()}
        if "documents" in rows:
            rows["starts"] = _document_starts(rows.pop("documents"), self._document_slots)
        return {name: torch.from_numpy(values) for name, values in rows.items()}

    def _check_ids(
        self, rows: Mapping[str, np.ndarray], samples: Blend | Windows, indices: list[int]
    ) -> None:
        """On the host, where the message can name the id and its corpus."""
        ids = np.hstack([rows["tokens"], np.where(rows["labels"] == IGNORE_INDEX, 0, rows["labels"])])
        for row, column in np.argwhere((ids < 0) | (ids >= self._vocab_size))[:1]:
            index = indices[row]
            source = samples.sources[samples.locate(index)[0]] if isinstance(samples, Blend) else samples
            raise UserError(
                f"{source.name} holds the token id {ids[row, column]}, outside the vocabulary of "
                f"{self._vocab_size} tokens. Set data.tokenizer to the one that it was made with."
            )

    def loss_sums(self, model: nn.Module, batch: Batch) -> Tensor:
        """A validation or test batch gives its loss, and the loss of only the targets that are text."""
        if "keys" in batch:
            return super().loss_sums(model, batch)
        head = text_loss_head(self.objective.context_shard(batch)["labels"], self._byte_counter.textless_ids)
        return self._run(model, batch, head=head).expand(2)  # Earlier pipeline stages return a single 0.

    def counts(self, batch: Batch) -> Tensor:
        """A validation or test batch also gives the bytes of its targets, or NaN if the tokenizer lacks one."""
        if "keys" in batch:
            return super().counts(batch)
        shard = SequenceSharding(mpu.get_context_parallel_world_size()).context_shard
        labels, inputs = (shard(batch[name]).cpu().numpy() for name in ("labels", "tokens"))
        targets, previous = labels[labels != IGNORE_INDEX], inputs[labels != IGNORE_INDEX]
        are_known = (targets < self._corpora.tokenizer.vocab_size).all()
        byte_count = self._byte_counter.count(targets, previous) if are_known else math.nan
        return torch.tensor([len(targets), byte_count], dtype=torch.float64, device=self._device)

    def _run(self, model: Any, batch: Batch, **options: Any) -> Any:
        tokens, memory, training = batch["tokens"], batch.get("memory"), "keys" in batch
        mask: Any = Documents(batch["starts"], tokens.shape[1]) if "starts" in batch else None
        if "offsets" in batch:
            mask = history_mask(
                batch["offsets"], tokens.shape[1] + (0 if memory is None else memory.shape[2])
            )
        loss = model(
            tokens,
            batch.get("positions"),
            mask,
            labels=batch["labels"],
            keys=batch.get("keys"),
            step_key=batch["step_keys"][0] if training else None,
            memory=None if memory is None else memory.unbind(1),
            **options,
        )
        if memory is not None:
            loss, following = loss
            batch["next_memory"].copy_(torch.stack(following, 1).detach())
        return loss

    def finish_step(self, ran: bool) -> None:
        if self._memory and ran:
            self._memory.advance(self._config.data.seq_len)
        elif self._memory:  # The rows have jumped a segment.
            self._memory.clear()

    def shards(self) -> list[Shard]:
        memory = self._memory
        remembered = [memory.shard(self._config.global_batch)] if memory and memory.filled else []
        return remembered + super().shards()

    def state_dict(self, step: int) -> dict[str, Any]:
        return self._position.state_dict(step) | ({"memory": self._memory.filled} if self._memory else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.close()  # What was read ahead is of the old position.
        goes_on = self._position.load_state_dict(state)
        if self._memory:
            self._memory.filled = state.get("memory", 0) if goes_on else 0

    def epochs(self, step: int) -> dict[str, float]:
        repeats = self._position.blend.repeats(self._position.first_sample(step + 1))
        return dict(zip(self._corpora.train, repeats, strict=True))

    def describe(self, steps: int) -> list[str]:
        return [
            f"{steps:,} steps of {self._config.global_batch} x {self._config.data.seq_len} tokens.",
            *(
                f"{name}: {len(self._corpora.train[name]):,} samples, read {epochs:.3g} times by the end."
                for name, epochs in self.epochs(steps).items()
            ),
            *(
                f"{name}: {windows.conversations:,} conversations fill {windows.fill:.1%} of the samples, with a loss "
                f"on {windows.num_targets:,} tokens. Too long, and left out: {windows.too_long:,}."
                for name, windows in self._corpora.train.items()
                if isinstance(windows, ConversationWindows)
            ),
        ]

    def preview(self, count: int) -> list[dict[str, Any]]:
        return [self._preview_sample(index) for index in range(count)]

    def _preview_sample(self, index: int) -> dict[str, Any]:
        blend, tokenizer = self._position.blend, self._corpora.tokenizer
        number, sample = blend.locate(index)
        if isinstance(source := blend.sources[number], ConversationWindows):
            conversations = [source.corpus[own] for own in source.conversations_of(sample)]
            return {"conversations": [decode_with_marks(tokenizer, *pair) for pair in conversations]}
        rows = blend.read([index])
        tokens, labels = rows["tokens"][0], rows["labels"][0]
        return {"input": tokenizer.decode(tokens), "labels": tokenizer.decode(labels[labels != IGNORE_INDEX])}

    def sources_of(self, step: int) -> list[str]:
        first, names = self._position.first_sample(step), list(self._corpora.train)
        return [
            names[self._position.blend.locate(first + row)[0]] for row in range(self._config.global_batch)
        ]

    def sample(self, step: int, row: int) -> Sample:
        blend = self._position.blend
        number, index = blend.locate(self._position.first_sample(step) + row)
        rows = blend.sources[number].read([index])
        return Sample(rows["tokens"][0], rows["labels"][0], blend.sources[number].origins(index))

    def metric_names(self) -> list[str]:
        return metric_names("valid_loss", self._corpora.valid) + metric_names(
            "valid_bpb", self._corpora.valid
        )


def decode_with_marks(tokenizer: Tokenizer, tokens: np.ndarray, marked: np.ndarray) -> str:
    """Decode tokens, with each run of `marked` ones between ⟦ and ⟧."""
    text = tokenizer.decode(tokens)
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False))
    for number, edge in reversed(list(enumerate(edges))):
        place = len(tokenizer.decode(tokens[:edge]))
        text = text[:place] + "⟦⟧"[number % 2] + text[place:]
    return text


def _document_starts(numbers: np.ndarray, slots: int = 2) -> np.ndarray:
    """Where each row's documents begin [rows, slots], from the number of each token's document.

    A batch with more documents in a row gets the next power of two of slots.
    """
    if (last := int(numbers.max())) >= slots:
        slots = 1 << last.bit_length()
    return np.stack([row.searchsorted(np.arange(slots)) for row in numbers])
