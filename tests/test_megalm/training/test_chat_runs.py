"""Training on conversations, and talking to the result, here and in transformers."""

import io
import json
from pathlib import Path

import pytest
import torch
import transformers

from megalm import load
from megalm.config import config_from_dict
from megalm.convert import export_model
from megalm.runtime.errors import UserError
from megalm.training.run import preview, train
from tests import chat_templates as styles
from tests.chat_templates import random_chats, say, write_records
from tests.jobs import assert_one_message
from tests.runs import TEXT, assert_same_run, curve, run, tiny
from tests.shared_data import hub_model
from tests.test_data_utils import subword_tokenizers as kinds

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OWN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture
def chats(tmp_path):
    return write_records(tmp_path / "chat.jsonl", random_chats(60))


def test_a_blend_with_text_is_the_same_run_on_any_layout_and_across_a_resume(tmp_path, chats):
    (template := tmp_path / "own.jinja").write_text(OWN_TEMPLATE)
    sources = [{"path": chats, "weight": 3}, {"path": TEXT, "weight": 1}]
    data = {"train": sources, "seq_len": 96, "split": [9, 1], "chat_template": str(template)}
    steps = {"steps": 6, "global_batch": 4, "eval_every": 3, "eval_samples": 4}
    run(tmp_path / "one", data=data, train=steps)
    run(tmp_path / "two", data=data, train=steps | {"stop_at": 3})
    template.write_text(OWN_TEMPLATE.replace(":", ">"))
    with pytest.raises(UserError, match=r"data\.chat_template differs"):
        train(tiny(tmp_path / "two", data=data, train=steps))
    template.unlink()
    run(tmp_path / "two", ranks=2, data=data, train=steps)
    assert_same_run(tmp_path / "two", tmp_path / "one")
    assert load(tmp_path / "two").usage.chat_template == OWN_TEMPLATE


def test_packing_changes_no_loss(tmp_path, chats):
    for samples, batch in (("packed", 1), ("document", 5)):
        data = {"train": write_records(Path(chats), random_chats(5)), "seq_len": 800, "split": None}
        steps = {"steps": 1, "global_batch": batch}
        train(tiny(tmp_path / samples, model={"dropout": 0}, data=data | {"samples": samples}, train=steps))
    for key in ("loss", "grad_norm"):
        assert curve(tmp_path / "packed", key) == pytest.approx(curve(tmp_path / "document", key), rel=1e-5)


def test_inspect_marks_the_trained_tokens_and_a_run_reports_what_it_leaves_out(tmp_path, caplog):
    records = [{"messages": [say("user", "hi"), say("assistant", answer)]} for answer in ("né", "long" * 20)]
    path = write_records(tmp_path / "a.jsonl", [*records, {"messages": []}])
    config = tiny(tmp_path / "run", data={"train": path, "seq_len": 32, "split": None}, train={"steps": 1})
    shown = preview(config)
    assert shown["examples"][0] == {"conversations": ["<s>user\nhi</s>\n<s>assistant\n⟦né</s>⟧\n"]}
    assert "Too long, and left out: 1." in shown["data"][-1]
    train(config)
    assert "1 of its 2 conversations, which are longer than data.seq_len (32)" in caplog.text
    assert "1 conversation(s) with no assistant turn" in caplog.text


def test_mistakes_are_refused_before_training(tmp_path, chats, megalm, reference):
    for data, message in (
        ({"seq_len": 8}, "No conversation of .* fits into 8 tokens"),
        ({"samples": "stream"}, "never cut"),
        ({"chat_template": "missing.jinja"}, "neither a file nor"),
        ({"chat_template": styles.CHATML}, "could not learn to stop"),
        ({"tokenizer": str(kinds.chatml(tmp_path / "bare"))}, r"Set data\.chat_template"),
    ):
        with pytest.raises(
            ValueError if "tokens" in message or "stop" in message else UserError, match=message
        ):
            preview(tiny(tmp_path / "run", model={"vocab_size": None}, data={"train": chats, **data}))
    assert_one_message(
        megalm("prepare", chats, "--output", tmp_path / "c", "--tokenizer", "byte"), "data.train"
    )
    assert_one_message(megalm("generate", reference, "--chat", "--prompt", "a"), "no chat template")
    assert_one_message(megalm("generate", reference, "--system", "a", "--prompt", "a"), "without --chat")


def test_from_a_new_tokenizer_to_a_conversation(tmp_path, megalm, monkeypatch):
    messages = [say("user", "ping"), say("assistant", "pong"), say("user", "ping"), say("assistant", "again")]
    chats = write_records(tmp_path / "chat.jsonl", [{"messages": messages}] * 4)
    assert megalm("tokenizer", TEXT, "--output", tmp_path / "tok", "--vocab-size", 400).returncode == 0
    data = {"tokenizer": str(tmp_path / "tok"), "seq_len": 96, "split": None}
    train(tiny(tmp_path / "base", model={"dropout": 0, "layers": 1}, data=data, train={"steps": 1}))
    tuning = {"run": {"dir": str(tmp_path / "chat")}, "model": {"init_from": str(tmp_path / "base")}}
    tuning |= {"data": {"train": chats, "seq_len": 96}, "train": {"steps": 60, "global_batch": 1}}
    train(config_from_dict(tuning | {"optim": {"lr": 1e-2}}))

    ask = ("generate", tmp_path / "chat", "--chat", "--greedy", "--max-new-tokens", 20)
    assert megalm(*ask, "--prompt", "ping").stdout == "pong\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"ping\n" * 6)))
    rows = [json.loads(line) for line in megalm(*ask, "--interactive", "--jsonl").stdout.splitlines()]
    assert rows[1] == {"messages": messages[:3], "text": "again"}
    assert len(rows) == 6 and len(rows[-1]["messages"]) < 11  # The oldest exchanges have made room.
    asked = write_records(tmp_path / "asked.jsonl", [{"messages": messages[:count]} for count in (3, 1)])
    assert megalm(*ask, "--input", asked).stdout == "again\npong\n"
    assert_one_message(megalm(*ask, "--input", chats), "Prompt 1 has nothing to answer")

    export_model(tmp_path / "chat", tmp_path / "out", check=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(messages[:3], add_generation_prompt=True, return_tensors="pt")
    ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").generate(
        **prompt, max_new_tokens=20
    )
    assert tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :]) == "again<|im_end|>"

    harness = pytest.importorskip("megalm.harness").MegalmLM(tmp_path / "chat")
    assert harness.apply_chat_template(messages[:3]) == tokenizer.decode(prompt["input_ids"][0])
    assert harness.apply_chat_template(messages, add_generation_prompt=False).endswith("assistant\nagain")
    assert harness.chat_template(True) == tokenizer.chat_template and harness.tokenizer_name.isalnum()


@pytest.mark.slow
def test_smollm2_answers_and_fine_tunes_as_in_transformers(tmp_path):
    folder = hub_model(SMOL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    question = [say("user", "What is the capital of France?")]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = theirs.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert answer[-1] == tokenizer.eos_token_id
    assert load(folder).chat(question, greedy=True, max_new_tokens=12) == tokenizer.decode(answer[:-1])

    system = say("system", "Be brief.")
    conversations = [
        [system, *question, say("assistant", "Paris."), say("user", "Peru?"), say("assistant", "Lima.")]
    ]
    conversations.append([system, say("user", "2 + 2?"), say("assistant", "It is 4.")])
    total = count = 0
    for messages in conversations:
        ids = torch.tensor([tokenizer.apply_chat_template(messages, return_dict=False)])
        labels = torch.full_like(ids, -100)
        for turn in range(2, len(messages), 2):
            start = len(
                tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, return_dict=False)
            )
            stop = (
                len(tokenizer.apply_chat_template(messages[: turn + 1], return_dict=False)) - 1
            )  # The newline.
            labels[0, start:stop] = ids[0, start:stop]
        with torch.no_grad():
            total += theirs(ids, labels=labels, num_items_in_batch=1).loss.item()
        count += int((labels != -100).sum())
    del theirs

    path = write_records(tmp_path / "chat.jsonl", [{"messages": messages} for messages in conversations])
    config = {
        "run": {"dir": str(tmp_path / "run")},
        "model": {"init_from": str(folder)},
        "optim": {"name": "sgd"},
    }
    config |= {
        "data": {"train": path, "seq_len": 80},
        "train": {"steps": 1, "global_batch": 1, "save_every": 0},
    }
    train(config_from_dict(config))
    assert curve(tmp_path / "run") == pytest.approx([total / count], rel=1e-5)
