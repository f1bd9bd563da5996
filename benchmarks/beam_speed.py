"""Lines a second of beam search, beside transformers'.

    python benchmarks/beam_speed.py RUN test.en

Both translate the file with the trained mBART of RUN, in turn, in batches of 32 lines sorted by length.
"""

import argparse
import json
import tempfile
from typing import Any

from measuring import in_turns

import megalm
from data_utils.readers import read_lines
from megalm.convert import export_model

BATCH_LINES = 32


def compare_search(run: str, file: str, beam: int, repeats: int) -> dict[str, Any]:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    lines, ours, found = sorted(read_lines([file]), key=len), megalm.load(run), {}
    with tempfile.TemporaryDirectory() as folder:
        export_model(run, folder)
        theirs, tokenizer = (
            AutoModelForSeq2SeqLM.from_pretrained(folder),
            AutoTokenizer.from_pretrained(folder),
        )
    theirs.to(ours.device)

    def run_megalm() -> None:
        found["megalm"] = ours.translate(lines, beam=beam, batch_size=BATCH_LINES)

    def run_transformers() -> None:
        found["transformers"] = []
        for start in range(0, len(lines), BATCH_LINES):
            inputs = tokenizer(lines[start : start + BATCH_LINES], return_tensors="pt", padding=True)
            longest = 2 * inputs.input_ids.shape[1] + 1
            written = theirs.generate(**inputs.to(ours.device), num_beams=beam, max_length=longest)
            found["transformers"] += tokenizer.batch_decode(written, skip_special_tokens=True)

    rates = in_turns(len(lines), repeats, megalm=run_megalm, transformers=run_transformers)
    return {"lines": len(lines), "same_lines": sum(map(str.__eq__, *found.values())), **rates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("input")
    parser.add_argument("--beam", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(json.dumps(compare_search(args.run, args.input, args.beam, args.repeats)))


if __name__ == "__main__":
    main()
