"""Special tokens, prompts and start tokens in a corpus, against the ids of the tokenizers' own libraries."""

import json
import random

import numpy as np
import pytest
import tokenizers

from data_utils import DataError, ReadOptions, load_tokenizer, open_corpus
from data_utils.preparation import cutting, sharded
from data_utils.preparation.markers import DocumentSplitter
from data_utils.readers import Record
from tests.test_data_utils import subword_tokenizers as kinds

CHAT = "<|im_start|>user\nWrap this.<|im_end|>\n<|im_start|>assistant\nThe text.\n<|im_end|>\n"
STORIES = ["One line.\nAnd more.\n", "A second text.\n", "The last.\n"]
PROSE = "\n".join(kinds.LINES)


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def text_file(path, text):
    path.write_text(text)
    return path


def documents(corpus):
    return [corpus[number].tolist() for number in range(len(corpus))]


def library(folder):
    own = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda text: own.encode(text).ids


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    return kinds.chatml(tmp_path_factory.mktemp("chatml"))


@pytest.mark.parametrize(
    ("records", "are_markers"),
    [
        ([CHAT], True),
        ([PROSE] * 3 + [CHAT] * 3, True),
        (["\n<|endoftext|>\n".join(STORIES)], True),
        (["a <|im_end|> b"] * 12, True),
        ([*kinds.LINES, "<|endoftext|>", *kinds.LINES, "<|endoftext|>"], True),
        ([PROSE + " The token <|endoftext|> ends a text, and <|im_end|> a turn. " + PROSE], False),
        ([*kinds.LINES, CHAT], False),
    ],
)
def test_markers_stop_the_preparation_and_a_rare_mention_stays_text(tmp_path, chatml, records, are_markers):
    tokenizer, path = load_tokenizer(chatml), jsonl(tmp_path / "a.jsonl", records)
    as_text = documents(open_corpus([path], tokenizer, special_tokens="text"))
    assert all(min(document[:-1]) >= len(kinds.CHATML) for document in as_text)
    if not are_markers:
        assert documents(open_corpus([path], tokenizer)) == as_text
        return
    for _ in range(2):  # Neither the entry for "text" nor the first attempt may serve the second.
        with pytest.raises(DataError, match=r"a\.jsonl seems to use .*special_tokens='markers'"):
            open_corpus([path], tokenizer)


def test_wikitext_s_unknown_words_are_text(tmp_path):
    byte, text = load_tokenizer("byte"), "<unk> a <unk>\n" * 20
    assert documents(open_corpus([text_file(tmp_path / "a.txt", text)], byte)) == [[*text.encode(), 256]]
    assert byte.encode("<unk>a</s>", parse_special=True) == [*b"<unk>a", 256]


@pytest.mark.parametrize("workers", [0, 1])
def test_chatml_gets_the_library_s_ids(tmp_path, chatml, monkeypatch, workers):
    monkeypatch.setattr(sharded, "_WORTH_WORKERS_BYTES", 0)
    prompt, answer = CHAT.removesuffix("The text.\n<|im_end|>\n"), "Done.<|im_end|>"
    records = [{"text": CHAT}, {"prompt": prompt, "text": answer}, {"text": CHAT * 2000 + "." * workers}]
    path, encode = jsonl(tmp_path / "a.jsonl", records), library(chatml)
    corpus = open_corpus([path], load_tokenizer(chatml), special_tokens="markers", workers=workers)
    assert len(records[2]["text"]) > cutting.PIECE_CHARS
    assert documents(corpus) == [
        [*encode(CHAT), 2],
        encode(prompt + answer),
        [*encode(records[2]["text"]), 2],
    ]
    assert corpus.prompt_lengths.tolist() == [0, len(encode(prompt)), 0]


@pytest.mark.parametrize("separator", ["<|endoftext|>\n", "<|endoftext|> \r\n\r\n", "<|endoftext|>"])
def test_stories_become_documents(tmp_path, chatml, separator):
    path = tmp_path / "a.txt"
    path.write_bytes((separator + separator.join(STORIES) + separator).encode())
    corpus = open_corpus([path], load_tokenizer(chatml), special_tokens="markers")
    assert documents(corpus) == [library(chatml)(story + "<|endoftext|>") for story in STORIES]
    byte = load_tokenizer("byte")  # It has no such token, and puts its own in that place.
    assert documents(open_corpus([path], byte, special_tokens="markers")) == [
        [*s.encode(), 256] for s in STORIES
    ]


def test_a_separator_s_line_is_no_document_of_its_own(tmp_path):
    path = text_file(tmp_path / "a.txt", "a\n</s>\nb</s>\n")
    corpus = open_corpus(
        [path], load_tokenizer("byte"), ReadOptions(document="line"), special_tokens="markers"
    )
    assert documents(corpus) == [[97, 256], [98, 256]]


@pytest.mark.parametrize("anywhere", [False, True])
def test_documents_do_not_depend_on_how_the_text_arrives(anywhere):
    rng = random.Random(0)
    text = "".join(rng.choices(["word", "\n", "\n", "</s>", "<|endoftext|>", "x" * 40, "</s> x"], k=2000))

    def split(size):
        parts = [
            Record(text[n : n + size], continues=n + size < len(text)) for n in range(0, len(text), size)
        ]
        splitter = DocumentSplitter(load_tokenizer("byte"), anywhere=anywhere, keep_bare=False)
        return "".join(record.text + "\0" * (not record.continues) for record in splitter.split(iter(parts)))

    assert split(1) == split(37) == split(len(text))


TOKENIZERS = {
    "sentencepiece bpe": kinds.plain_sentencepiece,
    "sentencepiece unigram": lambda folder: kinds.plain_sentencepiece(folder, "unigram"),
    "with commands": lambda folder: f"SentencePieceTokenizer:{kinds.plain_sentencepiece(folder)}",
    "mbart": kinds.mbart,
    "llama": kinds.llama,
    "llama legacy": lambda folder: kinds.llama(folder, legacy=True),
    "byte-level": kinds.chatml,
    "byte-level with a prefix space": lambda folder: kinds.chatml(folder, add_prefix_space=True),
    "wordpiece": kinds.wordpiece,
}
PAIRS = [("Beautiful is", " better"), ("wrap the te", "xt here"), ("the text is ", "long"), ("a", "nd")]


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_prompt_and_its_text_decode_to_the_joined_text(tmp_path, kind):
    tokenizer = load_tokenizer(TOKENIZERS[kind](tmp_path / "tokenizer"))
    path = jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "text": text} for prompt, text in PAIRS])
    corpus = open_corpus([path], tokenizer, append_eod=False)
    for (prompt, text), ids, boundary in zip(PAIRS, documents(corpus), corpus.prompt_lengths, strict=True):
        assert tokenizer.decode(ids).removeprefix(" ") == prompt + text
        without_loss = tokenizer.decode(ids[:boundary]).strip()
        if kind == "wordpiece":  # A word cannot be cut at will, so its last tokens may span the boundary.
            assert prompt.startswith(without_loss) and len(without_loss) >= prompt.rfind(" ")
        else:
            assert without_loss == prompt.strip()
    assert documents(corpus)[0] == tokenizer.encode("Beautiful is better")
    separate = open_corpus([path], tokenizer, append_eod=False, prompt_encoding="separate")
    assert documents(separate) == [
        tokenizer.encode(prompt) + tokenizer.encode(text) for prompt, text in PAIRS
    ]


def test_each_document_gets_one_start_token(tmp_path):
    folder = kinds.llama(tmp_path / "llama")
    tokenizer, encode, long = load_tokenizer(folder), library(folder), PROSE * 9
    path = jsonl(
        tmp_path / "a.jsonl", [{"text": "a text"}, {"prompt": "the", "text": " text"}, {"text": long}]
    )
    np.save(tmp_path / "ids.npy", np.array([5, 6, 2, 1, 7, 2, 8]))
    open_corpus([path, tmp_path / "ids.npy"], tokenizer)
    corpus = open_corpus([path, tmp_path / "ids.npy"], tokenizer, prepend_bos=True)
    texts = [[*encode(text), 2] for text in ("a text", "the text", long)]
    assert documents(corpus) == [*texts, [1, 5, 6, 2], [1, 7, 2], [1, 8, 2]]
    assert corpus.prompt_lengths.tolist()[:3] == [0, len(encode("the")), 0]

    spelled = jsonl(tmp_path / "b.jsonl", [{"text": "<s>a text</s>"}])
    (document,) = documents(open_corpus([spelled], tokenizer, prepend_bos=True, special_tokens="markers"))
    assert document == encode("<s>a text</s>")[1:]
    with pytest.raises(DataError, match="no start token"):
        open_corpus([path], load_tokenizer("byte"), prepend_bos=True)
