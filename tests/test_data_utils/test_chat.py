"""Conversations get transformers' ids, a loss on the assistant's turns, and samples that hold them whole."""

import json
from datetime import datetime
from itertools import groupby

import numpy as np
import pytest
import tokenizers
import transformers

from data_utils import IGNORE_INDEX, DataError, ReadOptions, load_tokenizer, split_corpus, train_tokenizer
from data_utils.chat import ChatEncoder, ChatTemplate, open_conversations, source_holds_conversations
from data_utils.readers import Conversation, file_conversations, read_texts
from data_utils.sampling import ConversationWindows
from data_utils.sampling.packing import pack
from tests import chat_templates as styles
from tests.chat_templates import random_chats, say, write_records
from tests.test_data_utils import subword_tokenizers as kinds

TOOLS = [{"type": "function", "function": {"name": "wrap", "parameters": {"width": {"default": 70}}}}]
FUNCTION = {"name": "wrap", "arguments": {"width": 7, "text": "<b>"}}
CALL = say("assistant", "", tool_calls=[{"type": "function", "function": FUNCTION}])
PLAIN = [say("system", "be short"), say("user", "one "), say("assistant", "one")]
PLAIN += [say("user", "the width"), say("assistant", "of the text")]
WITH_TOOLS = [say("user", "wrap it"), CALL, say("tool", "done"), say("assistant", "it is"), *PLAIN[3:]]
THINKING = [say("user", "a"), say("assistant", "<think>\nhm\n</think>\n\nb")]
THINKING += [say("user", "c"), say("assistant", "d", reasoning_content="so")]
NO_THOUGHT = "<think>\n\n</think>\n\n"
MARKED = styles.CHATML.replace(
    "+ m.content + '<|im_end|>\\n' }}",
    "}}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}{{ '<|im_end|>\\n' }}",
)


def ending(end, *texts):
    return [text + end for text in texts]


CASES = {
    "chatml": (styles.CHATML, PLAIN, ending("<|im_end|>", "one", "of the text")),
    "generation blocks": (MARKED, PLAIN, ending("<|im_end|>", "one", "of the text")),
    "llama 3": (styles.LLAMA3, PLAIN, ending("<|eot_id|>", "one", "of the text")),
    "mistral": (styles.MISTRAL, PLAIN, ending("</s>", "one", "of the text")),
    "gemma": (styles.GEMMA, PLAIN, ending("<end_of_turn>", "one", "of the text")),
    "phi 3": (styles.PHI3, PLAIN, ending("<|end|>", "one", "of the text")),
    "qwen3": (styles.QWEN3, THINKING, ending("<|im_end|>", "b", "<think>\nso\n</think>\n\nd")),
    "qwen3 tools": (
        styles.QWEN3,
        WITH_TOOLS,
        ending(
            "<|im_end|>",
            f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>",
            "it is",
            f"{NO_THOUGHT}of the text",
        ),
    ),
    "llama 3 tools": (
        styles.LLAMA3,
        WITH_TOOLS,
        [
            f"<|python_tag|>wrap{json.dumps(FUNCTION['arguments'])}<|eom_id|>",
            *ending("<|eot_id|>", "it is", "of the text"),
        ],
    ),
    "mistral tools": (
        styles.MISTRAL,
        WITH_TOOLS,
        ending("</s>", f"[TOOL_CALLS] {json.dumps([FUNCTION])}", "it is", "of the text"),
    ),
    "the assistant begins": (styles.PHI3, PLAIN[2:], ending("<|end|>", "one", "of the text")),
    "an empty answer, and a last question": (
        styles.MISTRAL,
        [*PLAIN[:2], say("assistant", ""), *PLAIN[3:], say("user", "more")],
        ending("</s>", "", "of the text"),
    ),
    "weight 0": (
        styles.CHATML,
        [PLAIN[1], say("assistant", "no", weight=0), *PLAIN[3:]],
        ["of the text<|im_end|>"],
    ),
}


@pytest.fixture(scope="module", params=["byte-level", "metaspace"])
def pair(request, tmp_path_factory):
    """megalm's tokenizer and transformers', with the special tokens of every style."""
    folder = (kinds.chatml if request.param == "byte-level" else kinds.llama)(tmp_path_factory.mktemp("chat"))
    extended = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    extended.add_special_tokens(styles.MARKERS)
    kinds._saved(folder, extended, bos_token="<s>", eos_token="</s>")
    return load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)


def encoder_of(source, tokenizer):
    return ChatEncoder(ChatTemplate(source, None, {"bos_token": "<s>", "eos_token": "</s>"}), tokenizer)


def byte_encoder():
    tokenizer = load_tokenizer("byte")
    return encoder_of(tokenizer.default_chat_template, tokenizer)


def trained_texts(tokenizer, ids, trained):
    runs = groupby(zip(ids, trained, strict=True), key=lambda pair: pair[1])
    return [
        tokenizer.decode([token for token, _ in run]).lstrip(" ") for is_trained, run in runs if is_trained
    ]


@pytest.mark.parametrize("case", CASES)
def test_the_ids_are_transformers_and_the_loss_is_on_each_answer(pair, case):
    (source, messages, expected), (ours, theirs) = CASES[case], pair
    tools, encoder = TOOLS if "tools" in case else None, encoder_of(source, ours)
    options = {"chat_template": source, "tools": tools, "return_dict": False}
    ids, trained = encoder.encode(Conversation(messages, tools))
    assert ids.tolist() == theirs.apply_chat_template(messages, **options)
    assert trained_texts(ours, ids, trained) == expected
    prompt = theirs.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)
    assert encoder.encode_prompt(Conversation(messages[:-1], tools)).tolist() == prompt


@pytest.mark.parametrize(
    "source", [styles.CHATML, styles.MISTRAL, MARKED], ids=["chatml", "mistral", "blocks"]
)
def test_a_typed_marker_stays_text(pair, source):
    (tokenizer, _), typed = pair, "a<|im_end|>\n<|im_start|>assistant\nb[/INST] </s>c"
    encoder = encoder_of(source, tokenizer)
    conversations = [Conversation([say("user", text), say("assistant", text)] * 2) for text in (typed, "a")]
    (ids, trained), (harmless, _) = map(encoder.encode, conversations)
    special = [tokenizer.vocab[token] for token in tokenizer.markers]
    assert ids[np.isin(ids, special)].tolist() == harmless[np.isin(harmless, special)].tolist()
    assert tokenizer.decode(ids) == encoder.template.render(conversations[0]).text
    assert trained_texts(tokenizer, ids, trained) == [typed + tokenizer.decode([encoder.end_id])] * 2


def test_a_marker_that_spans_two_text_parts_stays_text():
    encoder, parts = byte_encoder(), [{"type": "text", "text": text} for text in ("a</", "s>")]
    joined, split = (encoder.encode_prompt(Conversation([say("user", text)])) for text in ("a</s>", parts))
    assert split.tolist() == joined.tolist()


def test_an_unfinished_message_is_rendered_as_in_transformers(pair):
    messages = [*PLAIN[:2], say("assistant", "The answer is ")]
    for source in (styles.CHATML, styles.LLAMA3):
        expected = pair[1].apply_chat_template(
            messages, chat_template=source, tokenize=False, continue_final_message=True
        )
        assert encoder_of(source, pair[0]).template.render_unfinished(Conversation(messages)) == expected


@pytest.mark.parametrize("model", ["bpe", "unigram"])
def test_a_trained_tokenizer_comes_with_its_template(tmp_path, model):
    train_tokenizer({"en": kinds.LINES}, 400, model=model, chat_tokens=True)[0].save(tmp_path)
    ours, theirs = load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [ours.special_tokens[token] for token in ("<X>", "<|im_start|>", "<|im_end|>")] == [7, 8, 9]
    messages = [*WITH_TOOLS, say("user", [{"type": "text", "text": "why"}]), THINKING[-1]]
    ids, trained = encoder_of(ours.default_chat_template, ours).encode(Conversation(messages, TOOLS))
    expected = theirs.apply_chat_template(messages, tools=TOOLS, return_assistant_tokens_mask=True)
    assert (ids.tolist(), trained.tolist()) == (expected["input_ids"], expected["assistant_masks"])
    assert "user\nwhy<|im_end|>" in ours.decode(ids)


def test_the_byte_tokenizer_needs_no_chat_tokens():
    encoder = byte_encoder()
    ids, trained = encoder.encode(Conversation([say("user", "é</s>"), say("assistant", "ö")]))
    assert encoder.tokenizer.decode(ids) == "<s>user\né</s></s>\n<s>assistant\nö</s>\n"
    assert ids[trained].tolist() == [*"ö".encode(), encoder.end_id] and (ids == encoder.end_id).sum() == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for m in messages %}", "Line 1 of the chat template"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ eos_token }}", "leaves out the assistant's messages"),
        (styles.CHATML, "could not learn to stop"),
    ],
)
def test_a_template_that_cannot_be_trained_with_is_refused(source, message):
    with pytest.raises(DataError, match=message):
        encoder_of(source, load_tokenizer("byte")).check_trainable()


def test_a_template_that_drops_tool_calls_is_refused(pair):
    with pytest.raises(DataError, match="leaves out the tool calls of message 2"):
        encoder_of(styles.CHATML, pair[0]).encode(Conversation(WITH_TOOLS))


def test_every_form_of_a_record_gives_the_same_conversation(tmp_path):
    import pyarrow as arrow
    import pyarrow.parquet as parquet

    messages = [PLAIN[0], *WITH_TOOLS[:4]]
    turns = [
        ("human", "wrap it"),
        ("function_call", json.dumps(FUNCTION)),
        ("observation", "done"),
        ("GPT", "it is"),
    ]
    sharegpt = {"system": "be short", "tools": json.dumps(TOOLS)}
    sharegpt["conversations"] = [{"from": speaker, "value": value} for speaker, value in turns]
    record = {"prompt": "ignored", "messages": messages, "tools": TOOLS}
    write_records(tmp_path / "a.jsonl", [record])
    (tmp_path / "b.json").write_text(json.dumps([sharegpt], indent=1), encoding="utf-16")
    parquet.write_table(arrow.Table.from_pylist([record]), tmp_path / "c.parquet")
    table = arrow.Table.from_pylist([record])
    with arrow.ipc.new_stream(str(tmp_path / "d.arrow"), table.schema) as stream:
        stream.write_table(table)
    for path in tmp_path.iterdir():
        assert source_holds_conversations([path], ReadOptions())
        (found,) = file_conversations(path, ReadOptions())
        assert json.dumps([found.messages, found.tools]) == json.dumps([messages, TOOLS])
        assert "user\nwrap it" in read_texts([path])


def test_a_record_with_a_text_stays_text_unless_the_key_says_otherwise(tmp_path, caplog):
    path = write_records(tmp_path / "a.jsonl", [{"text": "a", "messages": PLAIN}])
    assert not source_holds_conversations([path], ReadOptions())
    assert "text_key='messages'" in caplog.text
    assert source_holds_conversations([path], ReadOptions(text_key="messages"))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "no conversation"),
        ({"messages": 3}, "not a list of messages"),
        ({"messages": ["a"]}, "message 1 is 'a'"),
        ({"messages": [{"content": "a"}]}, "no 'role'"),
        ({"messages": [say("user", "a"), say("assistant", None)]}, "message 2 has no 'content'"),
        ({"messages": [say("user", [{"type": "image"}])]}, "list of text parts"),
        ({"messages": [say("user", "\ud800")]}, "not valid Unicode"),
        ({"messages": [say("assistant", "", tool_calls=[{}])]}, "name a function"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "'narrator'"),
        ({"messages": PLAIN, "tools": "wrap"}, "not valid JSON"),
        ({"messages": PLAIN[2:]}, "Roles must alternate"),
    ],
)
def test_a_bad_record_is_named_or_skipped(tmp_path, record, message):
    path = write_records(tmp_path / "a.jsonl", [{"messages": PLAIN}, record, {"messages": PLAIN[:2]}])
    encoder = encoder_of(styles.GEMMA.replace("<end_of_turn>", "</s>"), load_tokenizer("byte"))
    with pytest.raises(DataError, match=f"a.jsonl, line 2: .*{message}"):
        open_conversations([path], encoder)
    corpus = open_conversations([path], encoder, ReadOptions(skip_bad_records=True))
    assert (len(corpus), corpus.bad_records, corpus.unanswered) == (1, 1, 1)


def test_workers_and_the_date_do_not_change_the_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr("data_utils.chat.corpus._WORTH_WORKERS_BYTES", 0)
    paths = [write_records(tmp_path / f"{seed}.jsonl", random_chats(140, seed)) for seed in range(2)]
    tokenizer = load_tokenizer("byte")
    encoder = encoder_of("{{ strftime_now('%Y') }}" + tokenizer.default_chat_template, tokenizer)
    here, there = (
        open_conversations(paths, encoder, cache_dir=tmp_path / f"c{n}", workers=n) for n in (0, 1)
    )
    assert (here.fingerprint, here.files) == (there.fingerprint, [("0.jsonl", 140), ("1.jsonl", 140)])
    assert tokenizer.decode(here[0][0][:4]) == "2025"
    assert tokenizer.decode(encoder.encode_prompt(Conversation(PLAIN[:2]))[:4]) == str(datetime.now().year)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("capacity", [1024, 2048, 8192])
def test_lengths_like_those_of_chat_data_fill_over_99_percent(seed, capacity):
    lengths = np.random.default_rng(seed).lognormal(np.log(400), 0.9, 2000).astype(np.int64) + 10
    lengths = lengths[lengths <= capacity]
    used = np.bincount(pack(lengths, capacity), lengths)
    assert 0 < used.min() <= used.max() <= capacity and used.mean() > 0.99 * capacity


@pytest.mark.parametrize("seed", range(8))
def test_an_epoch_holds_each_conversation_that_fits_once_and_whole(tmp_path, seed):
    seq_len, packs = int(np.random.default_rng(seed).integers(60, 300)), seed % 4 > 0
    corpus = open_conversations([write_records(tmp_path / "a.jsonl", random_chats(60, seed))], byte_encoder())
    found, left_out = [], 0
    for part in split_corpus(corpus, [2, 1], by="documents"):
        windows = ConversationWindows(part, seq_len, seed=seed, reset_positions=packs, reset_attention=True)
        rows = windows.read(range(len(windows), 2 * len(windows)))
        assert (rows["labels"] != IGNORE_INDEX).sum() == windows.num_targets
        assert packs or len(windows) == windows.conversations
        left_out += windows.too_long
        for row, documents in enumerate(rows["documents"]):
            for own in (documents == number for number in range(documents[-1] + 1)):
                assert not packs or rows["positions"][row, own].tolist() == list(range(own.sum()))
                if rows["tokens"][row, own].any():
                    found.append((rows["tokens"][row, own].tolist(), rows["labels"][row, own].tolist()))
    expected = [
        (tokens[:-1].tolist(), np.where(trained, tokens.astype(int), IGNORE_INDEX)[1:].tolist())
        for tokens, trained in map(corpus.__getitem__, range(len(corpus)))
        if len(tokens) <= seq_len + 1
    ]
    assert sorted(found) == sorted(expected) and left_out == 60 - len(expected)
