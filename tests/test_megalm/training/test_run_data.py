"""Data that a run would have to guess about is refused before step 1."""

import json

import pytest

from data_utils.errors import DataError
from megalm.runtime.errors import UserError
from megalm.training.run import check_run, preview, train
from tests.runs import merged, tiny, toy_pairs


def test_a_corpus_may_grow_only_where_its_documents_keep_their_side(tmp_path):
    def job(split_by, records, stop_at):
        lines = (json.dumps({"text": f"This is record {number}."}) + "\n" for number in range(records))
        (tmp_path / "a.jsonl").write_text("".join(lines))
        data = {"train": str(tmp_path / "a.jsonl"), "split": [95, 5], "split_by": split_by}
        sections = {"data": data, "train": {"stop_at": stop_at}, "run": {"allow_changes": "data.train"}}
        return train(tiny(tmp_path / split_by, **sections))

    for split_by in ("documents", "tokens"):
        job(split_by, 200, 1)
    assert job("documents", 210, 2).step == 2
    with pytest.raises(UserError, match="would cross between training and validation"):
        job("tokens", 210, 2)


def test_validation_with_no_targets_is_refused_before_step_1(tmp_path):
    (tmp_path / "long.jsonl").write_text(json.dumps({"prompt": "x" * 200, "text": "y"}) + "\n")
    data = {"valid": str(tmp_path / "long.jsonl"), "split": None}
    with pytest.raises(UserError, match=r"long.jsonl have no target.* Raise train.eval_samples"):
        check_run(tiny(tmp_path / "run", data=data, train={"eval_samples": 4}), 1)
    check_run(tiny(tmp_path / "run", data=data), 1)


def test_an_encoder_decoder_does_not_guess_at_markers_in_its_text(tmp_path):
    sections = toy_pairs(tmp_path)
    (tmp_path / "de").write_text((tmp_path / "de").read_text().replace("\n", "<|endoftext|>\n"))
    with pytest.raises(DataError, match=r"Remove them, or give .*special_tokens"):
        check_run(tiny(tmp_path / "run", **sections), 1)
    check_run(tiny(tmp_path / "run", **merged(sections, {"data": {"special_tokens": "text"}})), 1)


def test_json_in_a_file_with_no_suffix_is_not_taken_for_plain_text(tmp_path):
    (tmp_path / "baike").write_text('{"text": "An entry of an encyclopedia."}\n' * 9)
    data = {"train": str(tmp_path / "baike"), "split": None}
    with pytest.raises(DataError, match="baike looks like JSON"):
        check_run(tiny(tmp_path / "run", data=data), 1)
    (example,) = preview(tiny(tmp_path / "run", data={**data, "format": "json"}), 1)["examples"]
    assert "{" not in example["input"]
