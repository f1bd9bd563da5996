"""The byte, char and published tokenizers, against transformers."""

import json
import logging
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_utils import hub
from data_utils.errors import DataError
from data_utils.tokenization import describe_tokenizer, is_tokenizer, load_tokenizer
from tests.shared_data import REPO, shared_file, unavailable

OWN_SPECIAL = ["</s>", "<pad>", "<s>", "<unk>", "[MASK]", "<R>", "<S>", "<X>"]
AWKWARD = ["", " ", "  two  spaces ", "a\r\n\tb\n\n", "नमस्ते दुनिया", "Tiếng Việt", "中文 😀", "<0x41> ▁x"]
# Not st.text, which spends seconds on a table of Unicode.
CHARACTERS = (st.integers(0, 127) | st.integers(0, 0xD7FF) | st.integers(0xE000, 0x10FFFF)).map(chr)


def published(name):
    try:
        return load_tokenizer(name)
    except DataError as error:
        if "could not be fetched" not in str(error):
            raise
        return unavailable(f"needs {name} from the Hugging Face hub")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(CHARACTERS, min_size=1).map("".join))
def test_byte_and_char_match_plain_loops(text):
    byte, char = load_tokenizer("byte"), load_tokenizer("char", alphabet=lambda: text)
    assert byte.encode(text) == list(text.encode())
    assert char.encode(text) == [sorted(set(text)).index(character) for character in text]
    assert byte.decode(byte.encode(text)) == char.decode(char.encode(text)) == text


def test_special_tokens_follow_the_units_in_a_fixed_order():
    tokenizer = load_tokenizer("byte", langs=["en", "de"])
    assert dict(tokenizer.special_tokens) == {
        t: 256 + n for n, t in enumerate([*OWN_SPECIAL, "<2de>", "<2en>"])
    }
    assert (tokenizer.vocab_size, tokenizer.eod_id, tokenizer.pad_id, tokenizer.mask_id) == (
        266,
        256,
        257,
        260,
    )
    assert tokenizer.fingerprint == load_tokenizer("byte", langs=["de", "en"]).fingerprint
    assert tokenizer.decode([104, tokenizer.lang_id("en"), 105, 256]) == "h<2en>i</s>"
    assert tokenizer.decode([104, 265, 105, 256], skip_special=True) == "hi"
    with pytest.raises(DataError, match="no tag for the language 'fr'; it has de, en"):
        tokenizer.lang_id("fr")


def test_fingerprints_never_change():
    # Corpora and checkpoints store them.
    assert load_tokenizer("byte").fingerprint == "f4b169eb9be197195fbf7cae5c2ff765"
    assert load_tokenizer("char", alphabet=lambda: "ba").fingerprint == "f154a0dff5457b3fdf1990c7839010e3"


def test_a_character_outside_the_alphabet_is_unknown_and_reported_once(caplog):
    tokenizer = load_tokenizer("char", alphabet=lambda: "bd")
    with caplog.at_level(logging.WARNING):
        assert tokenizer.encode("bcd😀") == [0, tokenizer.unk_id, 1, tokenizer.unk_id]
        tokenizer.encode("z")
    assert caplog.text.count("alphabet") == 1 and "'c'" in caplog.text


@pytest.mark.parametrize("name", ["byte", "char"])
def test_a_saved_folder_loads_back(name, tmp_path):
    text = "".join(AWKWARD) + "".join(OWN_SPECIAL) + "<2de>"
    tokenizer = load_tokenizer(name, alphabet=lambda: text, langs=["de"])
    tokenizer.save(tmp_path)
    assert is_tokenizer(tmp_path) and is_tokenizer(tmp_path / "tokenizer.json")
    copies = [load_tokenizer(tmp_path), load_tokenizer(tmp_path / "tokenizer.json", langs=["de"])]
    for copy in (*copies, pickle.loads(pickle.dumps(tokenizer))):
        assert (copy.fingerprint, copy.encode(text)) == (tokenizer.fingerprint, tokenizer.encode(text))
    assert not set(tokenizer.encode(text)) & set(tokenizer.special_tokens.values())
    facts = json.loads(json.dumps(describe_tokenizer(tmp_path)))
    assert (facts["model"], facts["langs"], facts["vocab_size"]) == (name, ["de"], tokenizer.vocab_size)
    with pytest.raises(DataError, match="no tag for the language 'fr'"):
        load_tokenizer(tmp_path, langs=["fr"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["byte", "char"])
def test_transformers_reads_a_saved_folder(name, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = load_tokenizer(name, alphabet=lambda: "".join(AWKWARD))
    tokenizer.save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert (len(theirs), theirs.eos_token_id) == (tokenizer.vocab_size, tokenizer.eod_id)
    for text in AWKWARD:
        assert theirs.encode(text) == tokenizer.encode(text)
        assert theirs.decode(tokenizer.encode(text)) == text


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["openai-community/gpt2", "facebook/bart-base", "google-t5/t5-small", "google-bert/bert-base-uncased"],
)
def test_published_tokenizers_match_transformers(name, tmp_path):
    from transformers import AutoTokenizer

    texts = AWKWARD + shared_file("alt/dev.vi").read_text("utf-8").split("\n")[:100]
    ours, theirs = published(name), AutoTokenizer.from_pretrained(name)
    expected = theirs(texts, add_special_tokens=False)["input_ids"]
    assert [ids.tolist() for ids in ours.encode_batch(texts)] == expected
    assert ours.vocab_size == len(theirs)
    assert ours.eod_id == (theirs.sep_token_id if theirs.eos_token is None else theirs.eos_token_id)
    assert ours.pad_id == (ours.eod_id if theirs.pad_token is None else theirs.pad_token_id)

    ours.save(tmp_path)
    copy = pickle.loads(pickle.dumps(load_tokenizer(tmp_path)))
    assert copy.fingerprint == ours.fingerprint
    spelled = "".join(f"a {token} b{token}" for token in ours.special_tokens)
    assert not set(copy.encode(spelled)) & (set(ours.special_tokens.values()) - {ours.unk_id})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("openai-community/gpt2", ["merges.txt", "vocab.json"]),
        ("facebook/bart-base", ["merges.txt", "vocab.json"]),
        ("google-bert/bert-base-uncased", ["vocab.txt"]),
    ],
)
def test_the_older_files_alone_are_the_same_tokenizer(name, files, tmp_path):
    from huggingface_hub import hf_hub_download

    expected = published(name).fingerprint
    for file in files:
        (tmp_path / file).symlink_to(hf_hub_download(name, file))
    assert load_tokenizer(tmp_path).fingerprint == expected


@pytest.mark.slow
def test_a_fetched_tokenizer_needs_no_network(monkeypatch):
    expected = published("openai-community/gpt2").fingerprint
    monkeypatch.setattr(hub, "_resolve", lambda name: pytest.fail("asked the hub again"))
    assert load_tokenizer("openai-community/gpt2").fingerprint == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bytes", "Did you mean byte"),
        ("nobody/nothing", r"could not be fetched from the Hugging Face hub \(no route\)"),
        ("./missing/tokenizer.json", "does not exist"),
        ("char", "alphabet from a corpus"),
        ("", "name is empty"),
    ],
)
def test_a_wrong_name_is_explained(name, message, monkeypatch):
    def offline(name):
        raise hub.HubError(OSError("no route"))

    monkeypatch.setattr(hub, "_resolve", offline)
    with pytest.raises(DataError, match=message):
        load_tokenizer(name)


def test_bad_calls_are_refused():
    tokenizer = load_tokenizer("byte")
    with pytest.raises(DataError, match="surrogate"):
        tokenizer.encode("a\ud800")
    with pytest.raises(DataError, match="id -100 is outside"):
        tokenizer.decode(np.array([5, -100]))
    with pytest.raises(DataError, match="not the string"):
        load_tokenizer("byte", langs="en,de")
    with pytest.raises(DataError, match="cannot name a language"):
        load_tokenizer("byte", langs=["e n"])


def test_importing_the_library_loads_nothing_heavy():
    heavy = {
        "torch",
        "megalm",
        "mpu",
        "tokenizers",
        "sentencepiece",
        "transformers",
        "huggingface_hub",
        "pyarrow",
    }
    code = "import sys, data_utils; data_utils.load_tokenizer('byte'); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], cwd=REPO, capture_output=True, text=True, check=True
    )
    assert not heavy & set(loaded.stdout.split())
