"""Tokenizers from users' files: each format, as people save it, and damaged."""

import io
import json
import pickle
import random
import sys

import pytest
import sentencepiece
import tokenizers

from data_utils.errors import DataError
from data_utils.indexed import IndexedCorpus
from data_utils.tokenization import is_tokenizer, load_tokenizer
from tests.shared_data import shared_file

BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
VOCAB = {token: n for n, token in enumerate([*BYTES, "he", "##", "Ġt", "Ġthe", "<|endoftext|>"])}
MERGES = "#version: 0.2\nh e\n# #\nĠ t\nĠt he\n"
WORDPIECES = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\ncafe\n##s\n\u2028\n[\n]\nsep\n"


def write(folder, files):
    for name, content in files.items():
        if not isinstance(content, str | bytes):
            content = json.dumps(content, ensure_ascii=False, indent=1)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def word_level(*words, **extra):
    model = {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(words)}, "unk_token": "?"}
    return {"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model, **extra}


def sentencepiece_model(**options):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a dog [MASK] <2de> </s> ate the hat"] * 5),
        model_writer=written,
        vocab_size=40,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return written.getvalue()


def test_a_bpe_pair_is_found_from_either_file_its_folder_or_both_names(tmp_path):
    write(tmp_path, {"my-vocab.json": VOCAB, "my-merges.txt": MERGES, "v.json": VOCAB, "m.txt": MERGES})
    names = [tmp_path, tmp_path / "my-vocab.json", tmp_path / "my-merges.txt"]
    assert all(map(is_tokenizer, names)) and not is_tokenizer(tmp_path / "m.txt")
    for name in (*names, f"{tmp_path}/v.json,{tmp_path}/m.txt"):
        tokenizer = load_tokenizer(name)
        assert tokenizer.encode("he the##") == [256, 259, 257]
        assert (tokenizer.eod_id, tokenizer.pad_id, tokenizer.vocab_size) == (260, 260, 261)
        assert tokenizer.decode(tokenizer.encode("<|endoftext|>"), skip_special=True) == "<|endoftext|>"


def test_the_vocabulary_of_a_megatron_corpus_gives_back_its_tokens():
    tokenizer = load_tokenizer(shared_file("megatron-indexed/gpt2-tiny-vocab.json"))
    corpus = IndexedCorpus(shared_file("megatron-indexed/meg-gpt2-openwebtext_text_document.idx"))
    assert tokenizer.vocab_size == 5000
    for number in range(20):
        *ids, last = corpus[number].tolist()
        assert last == tokenizer.eod_id and tokenizer.encode(tokenizer.decode(ids)) == ids


def test_wordpiece_takes_its_case_from_its_settings_or_its_tokens(tmp_path):
    path = write(tmp_path, {"vocab.txt": WORDPIECES}) / "vocab.txt"
    tokenizer = load_tokenizer(path)
    assert tokenizer.encode("The Cafés x [SEP]") == [5, 6, 7, 1, 9, 11, 10]
    assert (tokenizer.eod_id, tokenizer.pad_id, tokenizer.mask_id) == (3, 0, 4)
    assert tokenizer.decode([5, 6, 7]) == "the cafes"
    write(tmp_path, {"cased.txt": WORDPIECES + "The\n", "tokenizer_config.json": {"do_lower_case": False}})
    assert load_tokenizer(path).encode("The the") == [1, 5]
    assert load_tokenizer(tmp_path / "cased.txt").encode("The the") == [12, 5]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", " \t\n").encode(),
        lambda text: text.rstrip("\n").encode(),
        lambda text: (text + "\n\n").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "trailing-blanks", "no-last-newline", "blank-lines"],
)
@pytest.mark.parametrize(
    "files",
    [
        {"vocab.json": json.dumps(VOCAB, ensure_ascii=False, indent=1), "merges.txt": MERGES},
        {"vocab.txt": WORDPIECES},
        {"tokenizer.json": json.dumps(word_level("?", "é"), ensure_ascii=False, indent=1)},
    ],
    ids=["bpe", "wordpiece", "json"],
)
def test_files_as_people_save_them(files, save, tmp_path):
    clean = load_tokenizer(write(tmp_path, files)).fingerprint
    assert (
        load_tokenizer(write(tmp_path, {name: save(text) for name, text in files.items()})).fingerprint
        == clean
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.md": "x"}, "holds no tokenizer"),
        ({"a.model": "x", "b.model": "x"}, r"several tokenizers \(a.model, b.model\)"),
        ({"vocab.json": VOCAB}, "other half is not beside it"),
        (
            {"vocab.json": VOCAB, "merges.txt": MERGES.removesuffix("Ġt he\n")},
            "no merge that makes the token 'Ġthe'",
        ),
        ({"vocab.json": VOCAB, "merges.txt": MERGES + "x y\n"}, "line 6: the token 'xy' is not in"),
        ({"vocab.json": VOCAB, "merges.txt": "My own merges\n" + MERGES}, "line 1: .* is not two tokens"),
        ({"vocab.json": {**VOCAB, "he": "256"}, "merges.txt": MERGES}, "gives 'he' the id '256'"),
        ({"vocab.json": {**VOCAB, "he": 0}, "merges.txt": MERGES}, "gives 'he' the id 0"),
        ({"vocab.json": {"a": 0, "a</w>": 1}, "merges.txt": ""}, "not a byte-level vocabulary"),
        ({"vocab.txt": WORDPIECES.replace("the\n", "the\n\n")}, "line 7: the line is empty"),
        ({"vocab.txt": "My vocabulary\n" + WORDPIECES}, "line 1: 'My vocabulary' is not one token"),
        ({"vocab.txt": WORDPIECES + "the\n"}, "line 6: 'the' comes again on line 13"),
        ({"tokenizer.model": "IQ== 0\nIg== 1\n"}, "is not a tokenizer"),
        ({"tokenizer.json": '{\n"model": {'}, "line 2: this is not valid JSON"),
        ({"tokenizer.json": "[" * 100_000}, "nests too deeply"),
        ({"tokenizer.json": [1]}, "not an object"),
        ({"tokenizer.json": {"model": {"type": "Magic"}}}, "not a tokenizer that tokenizers"),
        ({"tokenizer.json": word_level()}, "empty vocabulary"),
        ({"tokenizer.json": word_level("?"), "tokenizer_config.json": {"eos_token": 5}}, "special tokens in"),
        ({"megalm_tokenizer.json": {"format_version": 2}}, "format version 2"),
        ({"megalm_tokenizer.json": {"format_version": 1, "kind": "byte", "langs": 3}}, "is damaged"),
    ],
)
def test_bad_files_are_explained(files, message, tmp_path):
    with pytest.raises(DataError, match=message) as error:
        load_tokenizer(write(tmp_path, files))
    assert str(tmp_path) in str(error.value)


def test_settings_name_the_roles_and_add_tokens(tmp_path):
    config = {
        "eos_token": {"content": "END"},
        "pad_token": "FILL",
        "added_tokens_decoder": {"4": {"content": "FILL", "special": True}, "3": {"content": "word"}},
    }
    write(tmp_path, {"tokenizer.json": word_level("?", "END", "<s>"), "tokenizer_config.json": config})
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.eod_id, tokenizer.pad_id, tokenizer.bos_id, tokenizer.vocab_size) == (1, 4, None, 5)
    assert tokenizer.encode("END <s> word FILL") == [0, 2, 3, 0]
    tokenizer.save(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved").fingerprint == tokenizer.fingerprint


def test_a_missing_end_token_is_added_and_stored_limits_are_dropped(tmp_path):
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    tokenizer = load_tokenizer(
        write(tmp_path, {"tokenizer.json": word_level("?", "a", truncation=truncation)})
    )
    assert (tokenizer.eod_id, tokenizer.vocab_size, tokenizer.encode("a a a")) == (2, 3, [1, 1, 1])
    assert tokenizer.decode([2]) == "<|endoftext|>"


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_merges_cannot_spell_a_special_token(ignore_merges, tmp_path):
    vocab = {"E": 0, "N": 1, "D": 2, "EN": 3, "END": 4}
    model = {"type": "BPE", "vocab": vocab, "merges": ["E N", "EN D"], "ignore_merges": ignore_merges}
    write(tmp_path, {"tokenizer.json": {"model": model}, "tokenizer_config.json": {"eos_token": "END"}})
    assert load_tokenizer(tmp_path).encode("END") == [3, 2]


def test_a_saved_folder_that_was_changed_is_refused(tmp_path):
    load_tokenizer(write(tmp_path, {"vocab.txt": WORDPIECES})).save(tmp_path / "saved")
    path = tmp_path / "saved" / "tokenizer.json"
    path.write_bytes(path.read_bytes().replace(b"cafe", b"cave"))
    with pytest.raises(DataError, match="files have changed"):
        load_tokenizer(path.parent)


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_sentencepiece_gives_its_library_s_ids_whatever_the_file_is_called(model_type, tmp_path):
    model = sentencepiece_model(model_type=model_type, user_defined_symbols=["[MASK]", "<2de>", "cat"])
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model)
    ours = load_tokenizer(write(tmp_path, {"vocab.txt": model}) / "vocab.txt", langs=["de"])
    ours.save(tmp_path / "saved")
    copy = pickle.loads(pickle.dumps(load_tokenizer(tmp_path / "saved")))
    assert (copy.fingerprint, copy.eod_id, copy.vocab_size) == (ours.fingerprint, 2, theirs.get_piece_size())
    for text in ("the cat  sat", "", "a zebra </s>"):
        assert copy.encode(text) == theirs.encode(text)
    assert copy.decode([*copy.encode("the cat"), copy.eod_id]) == "the cat</s>"
    markers = {copy.mask_id, copy.lang_id("de")}
    assert markers <= set(theirs.encode("[MASK] <2de>")) and not markers & set(copy.encode("[MASK] <2de>"))
    with pytest.raises(DataError, match="surrogate"):
        copy.encode("a\ud800")


def test_sentencepiece_without_an_end_token_gets_one(tmp_path):
    model = sentencepiece_model(eos_id=-1)
    size = sentencepiece.SentencePieceProcessor(model_proto=model).get_piece_size()
    tokenizer = load_tokenizer(write(tmp_path, {"sp.model": model}))
    assert (tokenizer.eod_id, tokenizer.vocab_size, tokenizer.decode([size])) == (
        size,
        size + 1,
        "<|endoftext|>",
    )
    with pytest.raises(DataError, match="damaged or cut off"):
        load_tokenizer(write(tmp_path, {"sp.model": model[:1000]}))


@pytest.mark.slow
def test_a_class_of_transformers_decides_the_ids_of_its_folder(tmp_path, monkeypatch):
    from transformers import AutoTokenizer

    model = sentencepiece_model()
    write(
        tmp_path,
        {"sentencepiece.bpe.model": model, "tokenizer_config.json": {"tokenizer_class": "MBartTokenizer"}},
    )
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    plain = sentencepiece.SentencePieceProcessor(model_proto=model).encode("the cat")
    assert (
        ours.encode("the cat") == theirs.encode("the cat", add_special_tokens=False) == [n + 1 for n in plain]
    )
    assert (ours.lang_id("de_DE"), ours.vocab_size) == (theirs.convert_tokens_to_ids("de_DE"), len(theirs))

    load_tokenizer(tmp_path / "sentencepiece.bpe.model").save(tmp_path / "plain")
    assert AutoTokenizer.from_pretrained(tmp_path / "plain").encode("the cat") == plain
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(DataError, match="pip install transformers"):
        load_tokenizer(tmp_path)


def mutated(value, rng):
    """The JSON value with one part of it dropped or replaced."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice([None, "", "x", -1, 7, 2**40, 0.5, True, [], {}, [[]], {"type": "BPE"}])
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = mutated(value[key], rng)
    if rng.random() < 0.1:
        del copy[key]
    return copy


@pytest.mark.parametrize("source", [{"vocab.txt": WORDPIECES}, {"vocab.json": VOCAB, "merges.txt": MERGES}])
def test_damaged_json_gives_an_error_or_a_working_tokenizer(source, tmp_path):
    saved = tmp_path / "saved"
    load_tokenizer(write(tmp_path, source)).save(saved)
    (saved / "megalm_tokenizer.json").unlink()
    clean = {path.name: json.loads(path.read_bytes()) for path in saved.iterdir()}
    rng, refused = random.Random(0), 0
    for _ in range(150):
        try:
            tokenizer = load_tokenizer(
                write(saved, {name: mutated(clean[name], rng) for name in sorted(clean)})
            )
            ids = [*tokenizer.encode("the cafes é"), tokenizer.eod_id]
            assert max(ids) < tokenizer.vocab_size and tokenizer.decode(ids) and tokenizer.fingerprint
        except DataError:
            refused += 1
    assert 0 < refused < 150
