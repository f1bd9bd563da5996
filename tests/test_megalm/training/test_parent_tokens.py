"""A loaded model reads, and goes on training on, the ids that transformers gives it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import megalm
from data_utils import CorpusWriter, DataError, load_tokenizer, prepare
from megalm.config import config_from_dict
from megalm.convert import export_model
from megalm.runtime.errors import UserError
from megalm.runtime.world import World
from megalm.training.run import train
from megalm.training.run.origin import open_origin
from megalm.training.run.setup import resolve
from tests.shared_data import REPO
from tests.test_data_utils import subword_tokenizers as kinds

TEXT = "wrap the text to a given width"


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = kinds.llama(tmp_path_factory.mktemp("llama"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=400, max_position_embeddings=64, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def fine_tuning(folder, parent, **data):
    return config_from_dict(
        {
            "run": {"dir": str(folder / "run")},
            "model": {"init_from": parent and str(parent)},
            "data": {"train": kinds.TEXT, "seq_len": 16, **data},
            "train": {"steps": 1, "global_batch": 2},
        }
    )


def set_up(config):
    with open_origin(config, World(alone=True)) as origin:
        return resolve(config, origin)


def test_prompts_and_scores_have_transformers_ids(parent):
    ours, encode = megalm.load(parent), transformers.AutoTokenizer.from_pretrained(parent).encode
    assert ours.check_prompts(["a</s> <unk> b", "<s>a"]) == [encode("a</s> <unk> b"), encode("<s>a")[1:]]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(parent)
    ids = torch.tensor([encode(f"{TEXT}</s>")])
    assert ours.perplexity(f"{TEXT}</s>")["loss"] == pytest.approx(
        theirs(ids, labels=ids).loss.item(), rel=1e-5
    )
    labels = ids.clone()
    labels[0, : len(encode("wrap the"))] = -100
    scored = ours.perplexity([("wrap the", " text to a given width</s>")])
    assert scored["loss"] == pytest.approx(theirs(ids, labels=labels).loss.item(), rel=1e-5)


def test_continued_pretraining_keeps_the_start_token(tmp_path, parent):
    encode = transformers.AutoTokenizer.from_pretrained(parent).encode
    (tmp_path / "a.jsonl").write_text((json.dumps({"text": TEXT}) + "\n") * 9)
    config = fine_tuning(tmp_path, parent, train=str(tmp_path / "a.jsonl"), samples="document")
    (samples,) = set_up(config).corpora.train.values()
    assert samples.read([0])["tokens"][0, : len(encode(TEXT))].tolist() == encode(TEXT)
    train(config)
    assert megalm.load(tmp_path / "run").check_prompts([TEXT]) == [encode(TEXT)]
    export_model(tmp_path / "run", tmp_path / "out", check=False)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(TEXT) == encode(TEXT)


def test_a_model_trained_without_the_start_token_is_exported_without_it(tmp_path, parent):
    train(fine_tuning(tmp_path, parent, prepend_bos=False))
    export_model(tmp_path / "run", tmp_path / "out", check=False)
    exported, published = map(transformers.AutoTokenizer.from_pretrained, (tmp_path / "out", parent))
    assert exported.encode(TEXT) == published.encode(TEXT, add_special_tokens=False)


def test_a_prepared_corpus_needs_the_start_token_of_the_loaded_model(tmp_path, parent):
    tokenizer, bare, started = load_tokenizer(parent), str(tmp_path / "bare"), str(tmp_path / "started")
    prepare([kinds.TEXT], bare, tokenizer)
    prepare([kinds.TEXT], started, tokenizer, prepend_bos=True)
    with pytest.raises(UserError, match=r"do not begin with <s>.*--prepend-bos"):
        set_up(fine_tuning(tmp_path, parent, valid=bare))
    assert set_up(fine_tuning(tmp_path, parent, train=started)).usage.prefix == [1]
    assert set_up(fine_tuning(tmp_path, parent, train=bare, prepend_bos=False)).usage.prefix == []
    assert set_up(fine_tuning(tmp_path, None, train=started)).usage.prefix == [1]
    assert set_up(fine_tuning(tmp_path, None, train=bare)).usage.prefix == []


@pytest.mark.parametrize("key", ["train", "valid", "test"])
def test_ids_of_another_vocabulary_are_refused(tmp_path, parent, key):
    text = Path(kinds.TEXT).read_text()
    names = {"own": parent, "other": kinds.plain_sentencepiece(tmp_path), "byte": "byte"}
    for name, source in names.items():
        ids = load_tokenizer(source).encode(text)
        np.save(tmp_path / f"{name}.npy", np.array(ids))
        with CorpusWriter(tmp_path / name, dtype="uint16") as writer:
            writer.add_document(ids)
        for path in (tmp_path / name, tmp_path / f"{name}.npy"):
            config = fine_tuning(tmp_path, parent, prepend_bos=False, **{key: str(path)})
            if name == "own":
                set_up(config)
            else:
                with pytest.raises(UserError, match="another vocabulary"):
                    set_up(config)
    prepare([kinds.TEXT], tmp_path / "recorded", load_tokenizer("byte"))
    with pytest.raises(DataError, match="was prepared with the tokenizer byte"):
        set_up(fine_tuning(tmp_path, parent, **{key: str(tmp_path / "recorded")}))


def test_a_model_without_tokenizer_files_takes_the_named_one_s_start_token(tmp_path, parent):
    bare = shutil.copytree(parent, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert set_up(fine_tuning(tmp_path, bare, tokenizer=str(parent))).usage.prefix == [1]


def test_a_released_run_keeps_its_way_of_encoding(tmp_path):
    stored = shutil.copytree(REPO / "tests/released/0.1.0/stopped/llama", tmp_path / "stored")
    branch = {"run": {"dir": str(tmp_path / "run"), "resume_from": str(stored)}, "train": {"steps": 99}}
    (tmp_path / "a.txt").write_text("a text\n</s>\n" * 99)
    data = set_up(
        config_from_dict({**branch, "data": {"train": str(tmp_path / "a.txt"), "seq_len": 8}})
    ).config.data
    assert (data.special_tokens, data.prompt_encoding, data.prepend_bos) == ("text", "separate", False)
