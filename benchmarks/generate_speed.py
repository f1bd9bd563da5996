"""New tokens a second of greedy generation, beside transformers' `generate` with its cache.

    python benchmarks/generate_speed.py [--model openai-community/gpt2] [--batches 1 16]

The two take turns in one process, from text to text, on the same prompts of unequal length. The end token is
ordinary for both, so that each row writes all its tokens. It prints the medians as JSON.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from measuring import TEXT, in_turns
from transformers import AutoModelForCausalLM, AutoTokenizer

import megalm
from megalm.convert import Usage
from megalm.inference import LanguageModel


def compare(name: str, batch: int, new_tokens: int, repeats: int) -> dict[str, Any]:
    words = [word for word in Path(TEXT).read_text().split() if word.isalpha()]
    prompts = [" ".join(words[100 * row :][: 24 + row % 8]) for row in range(batch)]
    loaded = megalm.load(name)
    ours = LanguageModel(loaded.module, loaded.tokenizer, Usage(generation={"eos_token_id": []}))
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(ours.device).eval()
    theirs.generation_config.eos_token_id = None
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def run_megalm() -> list[str]:
        return ours.generate(prompts, batch_size=batch, max_new_tokens=new_tokens, greedy=True)

    def run_transformers() -> list[str]:
        inputs = tokenizer(prompts, return_tensors="pt", padding=True).to(ours.device)
        options = {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
        return tokenizer.batch_decode(theirs.generate(**inputs, **options)[:, -new_tokens:])

    same = sum(a == b for a, b in zip(run_megalm(), run_transformers(), strict=True))
    rates = in_turns(batch * new_tokens, repeats, megalm=run_megalm, transformers=run_transformers)
    return {"batch": batch, "same_texts": same, **rates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    for batch in args.batches:
        print(json.dumps(compare(args.model, batch, args.new_tokens, args.repeats)), flush=True)


if __name__ == "__main__":
    main()
