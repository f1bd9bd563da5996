"""Encoder-decoders against transformers' BART and mBART."""

import json

import pytest
import torch
from torch.testing import assert_close

import megalm as package
from data_utils.tokenization import load_tokenizer
from megalm.config import Search
from megalm.convert import export_model, open_model
from megalm.inference.beam import Rules, beam_search
from megalm.nn.kv_cache import KVCache
from megalm.runtime.errors import UserError
from tests.models import MBART, random_bart, random_model, random_tokens
from tests.ranks import on_ranks
from tests.shared_data import hub_model

CPU = torch.device("cpu")
SOURCES = [[5, 6, 7, 8, 9, 6, 7, 2], [11, 2], [12, 13, 14, 2]]
SEARCHES = [
    {"beam": 1, "repetition_penalty": 1.5},
    {"beam": 3},
    {"beam": 4, "length_penalty": 2.0, "no_repeat_ngram": 2, "early_stopping": False},
    {"beam": 2, "length_penalty": 0.5, "no_source_ngram": 1, "repetition_penalty": 1.3, "min_length": -5},
]


def _their_beams(model, source, search, prompt):
    names = {
        "beam": "num_beams",
        "no_repeat_ngram": "no_repeat_ngram_size",
        "no_source_ngram": "encoder_no_repeat_ngram_size",
    }
    options = {
        names.get(key, key): value for key, value in search.model_dump().items() if key[3:] != "_length"
    }
    if search.beam == 1:
        del options["early_stopping"], options["length_penalty"]
    found = model.generate(
        torch.tensor([source]),
        **options,
        max_new_tokens=12,
        min_new_tokens=int(-search.min_length),
        decoder_start_token_id=prompt[0],
        forced_bos_token_id=prompt[1] if prompt[1:] else None,
        num_return_sequences=search.beam,
    )
    return [(ids := row[len(prompt) :])[: ids.index(2)] for row in found.tolist()]


def _ours(folder, source, tokens, searches, prompt):
    with open_model(folder) as stored:
        model = stored.build()
    rules = Rules(model.config.layers, prompt, 2, ends_by_force=True)
    beams = [beam_search(model, SOURCES, search, rules, CPU) for search in searches]
    return model(source.clamp(min=0), tokens, source >= 0), [
        [[h.ids for h in own] for own in found] for found in beams
    ]


@pytest.mark.parametrize(("kind", "prompt"), [("mbart", [4]), ("bart", [2, 0])])
def test_a_random_model_gives_transformers_logits_and_beams(tmp_path, kind, prompt):
    theirs = random_bart(kind)
    theirs.save_pretrained(tmp_path / "hf")
    source, tokens = torch.tensor([SOURCES[0], SOURCES[1] + [-1] * 6]), random_tokens(2, 5) % 21
    logits = theirs(source.clamp(min=0), source >= 0, tokens).logits
    searches = [Search(**{"max_length": -12, "min_length": 0} | settings) for settings in SEARCHES]
    beams = [[_their_beams(theirs, ids, search, prompt) for ids in SOURCES] for search in searches]
    assert len({len(ids) for found in beams for own in found for ids in own}) > 3
    for tensor in (1, 2):
        ours = on_ranks(tensor, _ours, tmp_path / "hf", source, tokens, searches, prompt, tensor=tensor)[0]
        assert_close(ours[0], logits, atol=1e-4, rtol=1e-4)
        assert ours[1] == beams

    export_model(tmp_path / "hf", tmp_path / "own", format="megalm")
    export_model(tmp_path / "own", tmp_path / "back")
    back = type(theirs).from_pretrained(tmp_path / "back").state_dict()
    for name, weight in theirs.state_dict().items():
        assert torch.equal(back[name][2 * ("positions" in name) :], weight[2 * ("positions" in name) :]), name


@pytest.mark.parametrize(
    ("tokenizer_class", "layout"), [("MBartTokenizer", "mbart25"), ("MBart50Tokenizer", "mbart50")]
)
def test_published_mbarts_keep_the_layout_of_transformers(tmp_path, tokenizer_class, layout):
    import transformers
    from transformers.models.mbart.modeling_mbart import shift_tokens_right

    from data_utils.seq2seq import TokenLayout

    pieces = [
        (piece, -1.0)
        for piece in ("<s>", "<pad>", "</s>", "<unk>", "▁", "▁a", "▁b", "c", "en_XX", "de_DE", "<mask>")
    ]
    tokenizer = getattr(transformers, tokenizer_class)(vocab=pieces, src_lang="en_XX", tgt_lang="de_DE")
    tokenizer.save_pretrained(tmp_path / "hf")
    random_bart("mbart", len(tokenizer)).save_pretrained(tmp_path / "hf")
    ours, expected = package.load(tmp_path / "hf"), tokenizer("a bc", text_target="b a")
    assert ours.config.token_layout == layout
    frame, encode = TokenLayout(layout, ours.tokenizer), ours.tokenizer.encode
    target = frame.target(encode("b a"), "de_DE")
    assert (frame.source(encode("a bc"), "en_XX"), target[1:]) == (expected.input_ids, expected.labels)
    assert target[:-1] == shift_tokens_right(torch.tensor([expected.labels]), 1)[0].tolist()

    export_model(tmp_path / "hf", tmp_path / "out", direction=("de_DE", "en_XX"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    assert type(tokenizer).__name__ == tokenizer_class
    written = model.generate(**tokenizer(["a bc"], return_tensors="pt"))
    assert tokenizer.batch_decode(written, skip_special_tokens=True) == package.load(
        tmp_path / "out"
    ).translate(["a bc"])


@pytest.mark.parametrize("forced", [None, 258])
def test_a_published_bart_is_given_its_start_token_only_if_it_asks(tmp_path, forced):
    tokenizer = load_tokenizer("byte")
    theirs = random_bart("bart", 264, eos_token_id=256, decoder_start_token_id=256, forced_eos_token_id=None)
    theirs.generation_config.update(forced_bos_token_id=forced, max_length=8)
    theirs.save_pretrained(tmp_path)
    tokenizer.save(tmp_path)
    written = theirs.generate(torch.tensor([[258, *b"abc", 256]]))[0]
    expected = " ".join(tokenizer.decode(written, skip_special=True).splitlines())
    assert package.load(tmp_path).translate("abc", beam=1) == expected


def _bart_base(folder, lines, source, tokens):
    model = package.load(folder)
    return model.module(source, tokens), model.translate(lines, max_length=-12, min_length=0)


@pytest.mark.slow
def test_bart_base():
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    folder, lines = hub_model("facebook/bart-base"), ["The cat sat on the the mat.", "Hello"]
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(lines, return_tensors="pt", padding=True)
    published = {
        key: json.loads((folder / "config.json").read_text())[key]
        for key in ("num_beams", "no_repeat_ngram_size")
    }
    written = model.generate(
        **inputs, **published, max_new_tokens=12, early_stopping=True, forced_bos_token_id=0
    )
    logits = model(inputs.input_ids[:1], decoder_input_ids=written[:1]).logits.detach()
    del model
    for tensor in (1, 2):
        ours = on_ranks(tensor, _bart_base, folder, lines, inputs.input_ids[:1], written[:1], tensor=tensor)[
            0
        ]
        assert_close(ours[0], logits, atol=1e-3, rtol=1e-3)
        assert ours[1] == tokenizer.batch_decode(written, skip_special_tokens=True)


@pytest.mark.parametrize("positions", ["learned", "sinusoidal", "rotary", "xpos", "alibi", "none"])
@torch.no_grad()
def test_the_cache_and_padding_change_nothing(positions):
    model = random_model(
        **MBART, positions=positions, post_norm=positions == "rotary", qk_norm=True, kv_heads=2
    )
    source, tokens, cache = random_tokens(2, 9), random_tokens(2, 6), KVCache(2)
    real = torch.arange(9) < torch.tensor([[9], [4]])
    whole = model(source, tokens, real)
    steps = [model(source, token, real, cache=cache) for token in tokens.split(1, 1)]
    assert_close(
        (torch.cat(steps, 1), model(source[1:, :4], tokens[1:])), (whole, whole[1:]), atol=1e-4, rtol=1e-4
    )


def test_what_transformers_cannot_express_is_refused(tmp_path):
    random_bart("mbart", 266).save_pretrained(tmp_path / "hf")
    load_tokenizer("byte", langs=["en", "de"]).save(tmp_path / "hf")
    export_model(tmp_path / "hf", tmp_path / "own", format="megalm")
    settings = json.loads((path := tmp_path / "own/config.json").read_text())
    settings["model"]["norm_eps"] = 1e-6
    path.write_text(json.dumps(settings))
    with pytest.raises(UserError, match=r"model\.norm_eps=1e-06, which transformers' mbart cannot"):
        export_model(tmp_path / "own", tmp_path / "out")
