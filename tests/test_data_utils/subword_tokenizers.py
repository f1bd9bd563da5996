"""Small tokenizers of each kind, trained on the same text by their own libraries."""

import io
import json
from functools import cache
from pathlib import Path
from textwrap import __file__ as TEXT

import sentencepiece
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

LINES = [line.strip() for line in Path(TEXT).read_text().splitlines() if line.strip()]
CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


@cache
def sentencepiece_model(model_type):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=written,
        model_type=model_type,
        vocab_size=400,
        character_coverage=1.0,
        minloglevel=2,
        num_threads=1,
    )
    return written.getvalue()


def _saved(folder, tokenizer, **roles):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **roles}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def chatml(folder, add_prefix_space=False):
    """Byte-level BPE whose end token ends a turn, like that of SmolLM2-Instruct."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=CHATML, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(LINES, trainer)
    return _saved(folder, tokenizer, eos_token="<|im_end|>")


def llama(folder, legacy=False):
    """BPE that puts a space before the text and `<s>` before the ids, in either of Llama 2's two forms."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=["\n"], show_progress=False
    )
    tokenizer.train_from_iterator(LINES, trainer)
    if legacy:
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return _saved(folder, tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def wordpiece(folder):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    trainer = trainers.WordPieceTrainer(
        vocab_size=400, special_tokens=["[UNK]", "[SEP]"], show_progress=False
    )
    tokenizer.train_from_iterator(LINES, trainer)
    return _saved(folder, tokenizer)


def plain_sentencepiece(folder, model_type="bpe"):
    folder.mkdir(exist_ok=True)
    (folder / "own.model").write_bytes(sentencepiece_model(model_type))
    return folder / "own.model"


def mbart(folder, model_type="bpe", added="[MASK]\n<2en>\n<2de>\n"):
    """A folder with no tokenizer.json. With `added` it is YANMTT's."""
    folder.mkdir(exist_ok=True)
    (folder / "sentencepiece.bpe.model").write_bytes(sentencepiece_model(model_type))
    (folder / "config.json").write_text(json.dumps({"model_type": "mbart"}))
    if added:
        (folder / "specially_added_tokens").write_bytes(added.encode())
    return folder
