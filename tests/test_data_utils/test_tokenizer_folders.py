"""mBART's tokenizer folders, against sentencepiece, and which folders a tokenizer may be saved in."""

import pickle
import shutil

import pytest
import sentencepiece

from data_utils import DataError, load_tokenizer, prepare
from megalm.cli.tokenizer import command as tokenizer_command
from tests.shared_data import REPO
from tests.test_data_utils import subword_tokenizers as kinds

LINES = [*kinds.LINES[::5], "  two  spaces ", "ﬁne 猫犬"]


def fairseq_ids(model_type):
    library = sentencepiece.SentencePieceProcessor(model_proto=kinds.sentencepiece_model(model_type))
    return [[piece + 1 if piece else 3 for piece in library.encode(line)] for line in LINES]


@pytest.mark.parametrize(
    ("model_type", "added"),
    [("bpe", "[MASK]\n<2en>\n<2de>\n"), ("unigram", "\ufeff[MASK],<2en>\r\n\r\n<2de>")],
)
def test_yanmtt_s_folder_has_sentencepiece_s_ids_plus_one_and_then_its_tags(tmp_path, model_type, added):
    from transformers import AutoTokenizer

    loaded = load_tokenizer(kinds.mbart(tmp_path, model_type, added), langs=["en", "de"])
    loaded.save(tmp_path / "saved")
    expected = fairseq_ids(model_type)
    for tokenizer in (loaded, pickle.loads(pickle.dumps(load_tokenizer(tmp_path / "saved")))):
        assert [tokenizer.encode(line) for line in LINES] == expected
        assert (tokenizer.bos_id, tokenizer.pad_id, tokenizer.eod_id, tokenizer.unk_id) == (0, 1, 2, 3)
        assert (tokenizer.mask_id, tokenizer.lang_id("en"), tokenizer.lang_id("de")) == (401, 402, 403)
        assert (tokenizer.vocab["<mask>"], tokenizer.vocab_size) == (404, 405)
        assert tokenizer.decode([*tokenizer.encode("wrap the text"), 2, 403]) == "wrap the text</s><2de>"
    theirs = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert theirs(LINES).input_ids == expected
    tagged = "wrap the [MASK] </s> <2de>"
    assert theirs.encode(tagged) == loaded.encode(tagged, parse_special=True)
    assert theirs.decode(theirs.encode("wrap the text")) == "wrap the text"


def test_a_repeated_tag_is_refused(tmp_path):
    with pytest.raises(DataError, match="lists <2en> twice"):
        load_tokenizer(kinds.mbart(tmp_path, added="<2en>\n<2en>\n<2de>\n"))


def test_a_bpe_model_is_not_read_as_unigram_under_transformers_class(tmp_path):
    tokenizer = load_tokenizer(kinds.mbart(tmp_path, added=None))
    assert [tokenizer.encode(line) for line in LINES[:-2]] == fairseq_ids("bpe")[:-2]
    assert tokenizer.lang_id("de_DE") == 403


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_an_unused_tokenizer_that_megalm_saved_is_replaced(tmp_path):
    run = shutil.copytree(REPO / "tests/released/0.1.0/stopped/llama", tmp_path / "run")
    byte = load_tokenizer("byte")
    prepare([kinds.TEXT], tmp_path / "corpus", byte)
    for name in ("model", "edited"):
        byte.save(tmp_path / name)
    (tmp_path / "model" / "model.safetensors").write_bytes(b"weights")
    (tmp_path / "edited" / "tokenizer_config.json").write_text('{"chat_template": "mine"}')
    refused = {
        tmp_path / "model": "belongs to a model",
        run / "tokenizer": "belongs to the run",
        next(run.glob("checkpoints/*/tokenizer")): "belongs to the checkpoint",
        tmp_path / "corpus.tokenizer": "belongs to the corpus",
        tmp_path / "edited": "has been changed since",
        kinds.chatml(tmp_path / "published"): "megalm did not write",
        kinds.plain_sentencepiece(tmp_path / "pieces").parent: "megalm did not write",
    }
    before = contents(tmp_path)
    for folder, message in refused.items():
        with pytest.raises(DataError, match=message):
            tokenizer_command([kinds.TEXT], folder, 300)
        with pytest.raises(DataError, match=message):
            load_tokenizer("byte", langs=["de"]).save(folder)
    assert contents(tmp_path) == before

    own = shutil.copytree(REPO / "tests/released/0.1.0/tokenizer", tmp_path / "own")
    with pytest.raises(DataError, match="is an input"):
        tokenizer_command([str(own)], own, 300, file_format="text")
    tokenizer_command([kinds.TEXT], own, 300)
    assert load_tokenizer(own).vocab_size == 300
    load_tokenizer(tmp_path / "pieces").save(own)
    assert not (own / "tokenizer.json").exists()
