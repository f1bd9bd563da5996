"""mBART's real target tokens a second in training, and its lines a second in beam search, beside transformers'.

    python benchmarks/seq2seq_speed.py CONFIG [KEY=VALUE ...] [--model RUN --input test.en]

Training: the two take turns, each in a fresh process, on the config's batches with its dropout and smoothing.
Both use AdamW. megalm's rate includes making the batches, and transformers gets them ready-made.
Beam search: both translate the file with the trained RUN, in batches of 32 lines sorted by length.
"""

import argparse
import json
import tempfile
import time
from contextlib import closing
from typing import Any

import torch
import torch.nn.functional as F
from measuring import in_fresh_process, in_turns, summarize
from train_speed import WARM_UP_STEPS, time_megalm

import megalm
from data_utils.readers import read_lines
from megalm.config import Config, load_config
from megalm.convert import export_model
from megalm.corpora import choose_tokenizer, open_corpora
from megalm.tasks import make_task

BATCH_LINES = 32


def time_transformers(config: Config) -> float:
    from transformers import MBartConfig, MBartForConditionalGeneration

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shape, tokenizer = config.model, choose_tokenizer(config.data)
    with closing(make_task(config, open_corpora(config, tokenizer), device)) as task:
        batches = [task.micro_batches(step + 1)[0] for step in range(config.train.steps or 0)]
    sizes = {"layers": shape.layers, "attention_heads": shape.heads, "ffn_dim": shape.ffn_size}
    settings = MBartConfig(
        vocab_size=tokenizer.vocab_size,
        d_model=shape.hidden,
        max_position_embeddings=shape.max_positions,
        dropout=shape.hidden_rate,
        attention_dropout=shape.attention_rate,
        activation_dropout=shape.activation_rate,
        scale_embedding=shape.scale_embedding,
        use_cache=False,
        **{f"{stack}_{key}": size for stack in ("encoder", "decoder") for key, size in sizes.items()},
    )
    model = MBartForConditionalGeneration(settings).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), config.optim.lr, fused=True)
    for step, batch in enumerate(batches):
        if step == WARM_UP_STEPS:
            began = time.perf_counter()
        logits = model(batch["source"].clamp(min=0), batch["source"] >= 0, batch["tokens"]).logits
        smoothing = config.train.label_smoothing
        loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), label_smoothing=smoothing)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    seconds = time.perf_counter() - began
    return sum(int((batch["labels"] >= 0).sum()) for batch in batches[WARM_UP_STEPS:]) / seconds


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
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--model", help="a trained run, for beam search")
    parser.add_argument("--input", help="the lines that it translates")
    parser.add_argument("--beam", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    loop = [f"train.steps={WARM_UP_STEPS + args.steps}", "train={log_every: 1, eval_every: 0, save_every: 0}"]
    config = load_config(args.config, [*loop, "optim.name=adamw", *args.overrides])
    turns = [
        (time_megalm(config, [])[0], in_fresh_process(time_transformers, config)) for _ in range(args.repeats)
    ]
    ours, theirs = map(list, zip(*turns, strict=True))
    print(json.dumps({"work": "training", **summarize(megalm=ours, transformers=theirs)}), flush=True)
    if args.model:
        print(
            json.dumps(
                {"work": "beam search", **compare_search(args.model, args.input, args.beam, args.repeats)}
            )
        )


if __name__ == "__main__":
    main()
