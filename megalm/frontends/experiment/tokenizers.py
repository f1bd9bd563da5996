"""The tokenizers of experiments. Text that spells a special token stays text."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from megalm.config import Size
from megalm.convert import transformers_folder
from megalm.frontends.experiment.registry import ConfigError, Registrable
from megalm.runtime.errors import UserError
from megalm.runtime.extras import import_extra
from megalm.runtime.files import replace_file

FILE = "tokenizer.json"


class Tokenizer(Registrable):
    """`unk_id` is None where every text has its tokens."""

    default_implementation = "whitespace"
    pad_id: int
    eos_id: int
    unk_id: int | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def encode(self, text: str) -> list[int]:
        """With nothing added."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        """Without the padding and end tokens."""
        raise NotImplementedError

    def add_words(self, words: Iterable[str]) -> None:
        """Make each one token, unless it is one already."""
        raise NotImplementedError

    def spell(self, ids: Sequence[int]) -> list[str]:
        """Return the text of each token, for example to label the axes of an attention plot."""
        return [self.decode([token]) for token in ids]

    def frame(self, ids: list[int]) -> list[int]:
        """What an encoder reads of a source."""
        return [*ids, self.eos_id]

    def save(self, folder: Path) -> None:
        """Write what a later run must find again."""


@Tokenizer.register("whitespace")
class WhitespaceTokenizer(Tokenizer):
    """It learns from `training_texts`, unless the folder `stored_in` has its words."""

    _SPECIAL = ("<pad>", "</s>", "<unk>")
    pad_id, eos_id, unk_id = range(3)

    def __init__(
        self,
        vocab_size: Size = 100000,
        *,
        training_texts: Callable[[], Iterable[str]],
        stored_in: Path | None = None,
    ) -> None:
        if vocab_size <= len(self._SPECIAL):
            raise ConfigError(("vocab_size",), f"must be above the {len(self._SPECIAL)} special tokens")
        self._words, self._ids = list(self._SPECIAL), dict[str, int]()
        if stored_in is not None:
            self.add_words(self._read(stored_in / FILE))
            return
        counts = Counter(word for text in training_texts() for word in text.split())
        self.add_words(
            sorted(counts, key=lambda word: (-counts[word], word))[: vocab_size - len(self._SPECIAL)]
        )

    def _read(self, path: Path) -> list[str]:
        try:
            vocab = json.loads(path.read_bytes())["model"]["vocab"]
            return [word.strip() for word in sorted(vocab, key=vocab.get)[len(self._SPECIAL) :]]
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{path} is missing or damaged, and the checkpoints beside it need it.") from None

    def __len__(self) -> int:
        return len(self._words)

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(word, self._SPECIAL.index("<unk>")) for word in text.split()]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.spell([token for token in ids if token not in (self.pad_id, self.eos_id)]))

    def spell(self, ids: Sequence[int]) -> list[str]:
        return [self._words[token] if token < len(self) else "<unk>" for token in ids]

    def add_words(self, words: Iterable[str]) -> None:
        for word in words:
            if self._ids.setdefault(word, len(self._words)) == len(self._words):
                self._words.append(word)

    def save(self, folder: Path) -> None:
        from tokenizers import Tokenizer as Published
        from tokenizers import models, pre_tokenizers

        # A word that spells a special token needs another key.
        vocab = {
            word + " " * (n >= len(self._SPECIAL) and word in self._SPECIAL): n
            for n, word in enumerate(self._words)
        }
        published = Published(models.WordLevel(vocab, "<unk>"))
        published.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        replace_file(folder / FILE, published.to_str(pretty=True))


@Tokenizer.register("pretrained")
class PretrainedTokenizer(Tokenizer):
    def __init__(
        self, hf_model_name: str, use_fast: bool = False, pretrained_args: dict[str, Any] | None = None
    ) -> None:
        transformers, options = import_extra("transformers", "A pretrained tokenizer"), pretrained_args or {}
        if options.get("trust_remote_code"):
            raise ConfigError(("pretrained_args", "trust_remote_code"), "would run code that a config names")
        try:
            # These arguments tell transformers how to ask the hub, so with them it must do that itself.
            asks_itself = options.keys() & {"revision", "subfolder", "token", "cache_dir", "local_files_only"}
            source = hf_model_name if asks_itself else transformers_folder(hf_model_name)
            self.published = own = transformers.AutoTokenizer.from_pretrained(
                source, use_fast=use_fast, **options | {"trust_remote_code": False}
            )
        except (OSError, ValueError) as error:
            raise ConfigError(("hf_model_name",), f"cannot be loaded: {str(error).splitlines()[0]}") from None
        if own.eos_token_id is None:
            own.add_special_tokens({"eos_token": own.sep_token or "</s>"})
        self.eos_id = own.eos_token_id
        self.pad_id = self.eos_id if own.pad_token_id is None else own.pad_token_id
        self.unk_id = None if own.unk_token_id == self.eos_id else own.unk_token_id
        framed = own.encode("")
        self._prefix = framed[: framed.index(self.eos_id)] if self.eos_id in framed else []

    def __len__(self) -> int:
        return len(self.published)

    def encode(self, text: str) -> list[int]:
        return self.published.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        known = [token for token in ids if token < len(self)]
        return self.published.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def spell(self, ids: Sequence[int]) -> list[str]:
        return list(map(str, self.published.convert_ids_to_tokens(list(ids))))

    def add_words(self, words: Iterable[str]) -> None:
        self.published.add_tokens(
            [w for w in words if len(ids := self.encode(w)) != 1 or ids == [self.unk_id]]
        )

    def frame(self, ids: list[int]) -> list[int]:
        return [*self._prefix, *ids, self.eos_id]
