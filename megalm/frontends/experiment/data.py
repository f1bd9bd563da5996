"""An experiment's examples: as text, as tokens, and in batches."""

import hashlib
import json
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_utils.readers import read_examples, read_text_file
from data_utils.sampling import IGNORE_INDEX, permute, shuffle_key
from megalm.config import Positive, Rate, Size, Text
from megalm.frontends.experiment.processors import DataInstanceProcessor, Example, Identity
from megalm.frontends.experiment.registry import ConfigError, Registrable
from megalm.frontends.experiment.tokenizers import Tokenizer
from megalm.inference import padded
from megalm.runtime.errors import UserError

_log = logging.getLogger(__name__)

_SPLITS = {"train": "train", "valid": "valid", "validation": "valid", "test": "test"}
_CPU = torch.device("cpu")


def canonical_split(split: str) -> str:
    if split not in _SPLITS:
        raise UserError(f"The split is {split!r}. Choose train, valid or test.")
    return _SPLITS[split]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


class Encoded(NamedTuple):
    """The model reads `prompt`, and should write `labels`. `gold` is the whole target, with no end token."""

    prompt: list[int]
    labels: list[int]
    gold: list[int]


class DataLoaderFactory(Registrable):
    """From a split's name to examples, tokens and batches. Define each method that raises NotImplementedError."""

    default_implementation = "seq2seq"
    instance_processor: DataInstanceProcessor
    is_decoder_only: bool
    tokenizer: Tokenizer

    def examples(self, split: str) -> list[Example]:
        """Each has "idx", "source", "target", "answer" and "category"."""
        raise NotImplementedError

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Add to it what the data needs. It comes before all that follows."""
        raise NotImplementedError

    def prompt(self, source: str) -> list[int]:
        """Return the token ids that the model reads before it generates the target of `source`."""
        raise NotImplementedError

    def encoded(self, split: str) -> list[Encoded]:
        """Return the tokenized examples of a split, in the order of `examples`."""
        raise NotImplementedError

    def training_items(self, split: str) -> Sequence[Encoded]:
        """Return the samples to train on. They are the encoded examples, unless a subclass packs them."""
        return self.encoded(split)

    def collate(self, items: Sequence[Encoded]) -> dict[str, Tensor]:
        """A batch as transformers' models take it."""
        raise NotImplementedError

    @property
    def longest_input(self) -> int:
        """The most tokens in a row of a batch."""
        raise NotImplementedError

    def training_texts(self) -> Iterator[str]:
        """Yield each source and target of the training split, from which a tokenizer may learn its vocabulary."""
        return (example[side] for example in self.examples("train") for side in ("source", "target"))


@DataLoaderFactory.register("seq2seq")
class Seq2SeqData(DataLoaderFactory):
    """Subclasses may override `read`. docs/experiments.md has the options."""

    def __init__(
        self,
        data_root: str = "data",
        name: str = "",
        split: str = "",
        directory: str | None = None,
        train_filename: Text = "train.tsv",
        validation_filename: Text = "valid.tsv",
        test_filename: Text = "test.tsv",
        source_seq_key: Text = "source",
        target_seq_key: Text = "target",
        max_source_length: Size = 100,
        max_target_length: Size = 100,
        validation_portion: Positive = 1.0,
        validation_portion_skip_shuffle: bool = False,
        validation_from_train: Rate = 0.0,
        num_debug_samples: Size = 100,
        append_vocab: Literal["no", "src", "tgt", "all"] = "no",
        instance_processor: DataInstanceProcessor | None = None,
        is_decoder_only: bool = False,
        decoder_only_input_output_sep_token: Text = "<sep>",
        decoder_only_mask_inputs: bool = True,
        decoder_only_group_samples: bool = False,
        decoder_only_block_size: Size = 1024,
        decoder_only_padding_side: Literal["left", "right"] = "right",
        decoder_only_include_position_ids: bool = False,
        debug_mode: bool = False,
    ) -> None:
        if validation_portion > 1:
            raise ConfigError(("validation_portion",), "is a share, so it must be at most 1")
        if decoder_only_input_output_sep_token.split() != [decoder_only_input_output_sep_token]:
            raise ConfigError(
                ("decoder_only_input_output_sep_token",), "must be one token, with no white space"
            )
        self.folder = Path(data_root).expanduser() / (Path(name, split) if directory is None else directory)
        self.instance_processor = instance_processor or Identity()
        self.is_decoder_only = is_decoder_only
        self._files = {"train": train_filename, "valid": validation_filename, "test": test_filename}
        self._keys, self._limits = (source_seq_key, target_seq_key), (max_source_length, max_target_length)
        self._portion, self._shuffles = validation_portion, not validation_portion_skip_shuffle
        self._held_out = validation_from_train
        self._most = num_debug_samples if debug_mode else None
        self._vocabularies = {"no": [], "all": ["src", "tgt"]}.get(append_vocab, [append_vocab])
        self._separator, self._masks_inputs = decoder_only_input_output_sep_token, decoder_only_mask_inputs
        self._block = decoder_only_block_size if is_decoder_only and decoder_only_group_samples else None
        self._pads_left = is_decoder_only and decoder_only_padding_side == "left"
        self._gives_positions = self._pads_left or (is_decoder_only and decoder_only_include_position_ids)
        self._examples: dict[str, list[Example]] = {}
        self._encoded: dict[str, list[Encoded]] = {}

    def read(self, split: str) -> list[Example]:
        """The examples of a split's file, each with "source" and "target"."""
        if (made := self.instance_processor.generate(split)) is not None:
            return made
        if not (path := self.folder / self._files[split]).is_file():
            key = "validation_filename" if split == "valid" else f"{split}_filename"
            raise ConfigError(("dataset", key), f"leads to {path}, and there is no such file")
        return read_examples(path, self._keys, self.instance_processor.parse_line)

    def examples(self, split: str) -> list[Example]:
        if split not in self._examples:
            from_train = self._held_out and split != "test"
            chosen = list(enumerate(self.read("train" if from_train else split)))
            if from_train:
                held = _share(len(chosen), self._held_out, "held out")
                chosen = [item for item in chosen if (item[0] in held) == (split == "valid")]
            if split == "valid" and self._portion < 1:
                kept = _share(len(chosen), self._portion, "portion" if self._shuffles else None)
                chosen = [item for place, item in enumerate(chosen) if place in kept]
            if not chosen:
                raise ConfigError(("dataset",), f"has no example for the split {split}")
            self._examples[split] = [
                {"answer": own["target"], "category": "all", **own, "idx": number}
                for number, own in ((n, self.instance_processor(dict(e))) for n, e in chosen[: self._most])
            ]
        return self._examples[split]

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        for side in self._vocabularies:
            tokenizer.add_words(read_text_file(self.folder / f"vocab.{side}.txt").split())
        tokenizer.add_words([self._separator] * self.is_decoder_only)

    def prompt(self, source: str) -> list[int]:
        return self._framed(self.tokenizer.encode(source))

    def _framed(self, ids: list[int]) -> list[int]:
        ids = ids[: self._limits[0]]
        if self.is_decoder_only:
            return ids + self.tokenizer.encode(self._separator)
        return self.tokenizer.frame(ids)

    def encoded(self, split: str) -> list[Encoded]:
        if split not in self._encoded:
            encode, (most_source, most_target) = self.tokenizer.encode, self._limits
            pairs = [
                (encode(example["source"]), encode(example["target"])) for example in self.examples(split)
            ]
            if cut := sum(len(source) > most_source or len(target) > most_target for source, target in pairs):
                _log.warning(
                    "%d example(s) of %s are cut to max_source_length or max_target_length.", cut, split
                )
            if unknown := sum(self.tokenizer.unk_id in target for _, target in pairs):
                _log.warning(
                    "%d target(s) of %s have a word that the tokenizer lacks, and cannot be right.",
                    unknown,
                    split,
                )
            if unknown := sum(self.tokenizer.unk_id in source for source, _ in pairs):
                _log.warning("%d source(s) of %s have a word that the tokenizer lacks.", unknown, split)
            self._encoded[split] = [
                Encoded(self._framed(source), [*target[:most_target], self.tokenizer.eos_id], target)
                for source, target in pairs
            ]
        return self._encoded[split]

    def _row(self, item: Encoded) -> tuple[list[int], list[int]]:
        """The input and its labels. Those of a block are whole already."""
        if not self.is_decoder_only or isinstance(item, _Block):
            return item.prompt, item.labels
        prompt_labels = [IGNORE_INDEX] * len(item.prompt) if self._masks_inputs else item.prompt
        return item.prompt + item.labels, prompt_labels + item.labels

    def training_items(self, split: str) -> Sequence[Encoded]:
        if (size := self._block) is None:
            return self.encoded(split)
        rows = [self._row(item) for item in self.encoded(split)]
        ids, labels = ([token for row in rows for token in row[side]] for side in (0, 1))
        return [
            _Block(ids[first : first + size], labels[first : first + size], [])
            for first in range(0, len(ids) - 1, size)
        ]

    def collate(self, items: Sequence[Encoded]) -> dict[str, Tensor]:
        inputs, labels = zip(*map(self._row, items), strict=True)
        ids = padded(inputs, -1, _CPU, self._pads_left)
        batch = {
            "input_ids": ids.where(ids >= 0, self.tokenizer.pad_id),
            "attention_mask": (real := (ids >= 0).long()),
            "labels": padded(labels, IGNORE_INDEX, _CPU, self._pads_left),
        }
        if self._pads_left:  # Padding must not be asked for a row's first token.
            batch["labels"].masked_fill_(real.cumsum(1) == 1, IGNORE_INDEX)
        return batch | ({"position_ids": (real.cumsum(1) - 1).clamp(min=0)} if self._gives_positions else {})

    @property
    def longest_input(self) -> int:
        return max(self._block or 0, (sum if self.is_decoder_only else max)(self._limits) + 3)


class _Block(Encoded):
    """Several samples end to end: `prompt` is the input, and `labels` are aligned with it."""


def _share(count: int, share: float, purpose: str | None) -> set[int]:
    """The same for every seed, so that runs can be compared. With no `purpose`, the first."""
    places = np.arange(math.ceil(round(count * share, 6)))
    return set((permute(places, count, shuffle_key(purpose)) if purpose else places).tolist())
