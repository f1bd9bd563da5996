"""An export warns that transformers tokenizes differently only if it does."""

from data_utils import load_tokenizer
from megalm.convert import export_model
from megalm.training.run import train
from tests.runs import merged, tiny, toy_pairs
from tests.test_data_utils import subword_tokenizers as kinds


def test_a_character_that_an_encoder_decoder_lacks_is_no_difference(tmp_path, caplog, monkeypatch):
    text = "wrap the \N{SNOWMAN} text"
    monkeypatch.setattr("megalm.convert.check._TEXT", text)
    (tmp_path / "tokenizer").mkdir()
    folder = kinds.mbart(tmp_path / "tokenizer", "bpe", "[MASK]\n<2en>\n<2de>\n")
    tokenizer = load_tokenizer(folder)
    assert tokenizer.unk_id in tokenizer.encode(text)

    own = {
        "model": {"vocab_size": None},
        "data": {"tokenizer": str(folder), "split": None},
        "train": {"stop_at": 1},
    }
    train(tiny(tmp_path / "run", **merged(toy_pairs(tmp_path), own)))
    export_model(tmp_path / "run", tmp_path / "exported")
    assert "does not tokenize" not in caplog.text
