"""How fast `prepare` is beside the tokenizers library, and how its time and memory grow with the input.

    python benchmarks/prepare.py TEXT_FILE [--tokenizer openai-community/gpt2] [--sizes 100 1000]

TEXT_FILE, in UTF-8, is repeated to each size, as JSON lines and as one line with no break. Every
measurement runs in a fresh process, with its tokenizer loaded. The library is timed on `encode_batch_fast`
alone, on all cores, with the documents in memory. `prepare` is timed from the file to the finished
corpus, with its workers' start and its progress bar. Results go to stdout as JSON lines.
"""

import argparse
import itertools
import json
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measuring import in_fresh_process

from data_utils.preparation import prepare
from data_utils.tokenization import load_tokenizer

_DOCUMENT_CHARS = 4000  # About a web page.
_LIBRARY_BATCH = 1000


def _write_input(text: str, path: Path, megabytes: float) -> None:
    documents = [text[start : start + _DOCUMENT_CHARS] for start in range(0, len(text), _DOCUMENT_CHARS)]
    written = 0
    with open(path, "w", encoding="utf-8") as file:
        for document in itertools.cycle(documents):
            if written >= megabytes * 1e6:
                return
            written += len(document.encode())
            if path.suffix == ".jsonl":
                file.write(json.dumps({"text": document}, ensure_ascii=False) + "\n")
            else:
                file.write(document.replace("\n", " "))


def _time_library(path: Path, tokenizer_name: str) -> dict[str, float]:
    import tokenizers

    with tempfile.TemporaryDirectory() as folder:
        load_tokenizer(tokenizer_name).save(folder)
        library = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    seconds = tokens = 0.0
    with open(path, encoding="utf-8") as file:
        while texts := [json.loads(line)["text"] for line in itertools.islice(file, _LIBRARY_BATCH)]:
            start = time.perf_counter()
            encodings = library.encode_batch_fast(texts, add_special_tokens=False)
            seconds += time.perf_counter() - start
            tokens += sum(map(len, encodings))
            del encodings
    return {"seconds": seconds, "tokens": tokens}


def _time_prepare(path: Path, tokenizer_name: str, workers: int | None) -> dict[str, float]:
    tokenizer = load_tokenizer(tokenizer_name)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        start = time.perf_counter()
        summary = prepare([path], Path(folder, "corpus"), tokenizer, workers=workers, progress=True)
        seconds = time.perf_counter() - start
    return {
        "seconds": round(seconds, 2),
        "tokens": summary["tokens"] - summary["documents"],  # Without the end-of-document tokens.
        "peak_main_mb": _peak_megabytes(resource.RUSAGE_SELF),
        "peak_worker_mb": _peak_megabytes(resource.RUSAGE_CHILDREN),
    }


def _peak_megabytes(who: int) -> int:
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024) // 10**6


def _compare_rates(text: str, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    path, megabytes = folder / "rate.jsonl", args.sizes[0]
    _write_input(text, path, megabytes)
    library, ours = [], []
    for _ in range(args.repeats):  # In turns, so that a noisy spell hits both.
        theirs = in_fresh_process(_time_library, path, args.tokenizer)
        result = in_fresh_process(_time_prepare, path, args.tokenizer, args.workers)
        if theirs["tokens"] != result["tokens"]:
            sys.exit(f"The library made {theirs['tokens']:.0f} tokens and prepare {result['tokens']}.")
        library.append(megabytes / theirs["seconds"])
        ours.append(megabytes / result["seconds"])
    path.unlink()
    ratios = [own / theirs for own, theirs in zip(ours, library, strict=True)]
    return {
        "measure": "rate",
        "megabytes": megabytes,
        "library_mb_per_s": round(statistics.median(library), 2),
        "prepare_mb_per_s": round(statistics.median(ours), 2),
        "ratio": round(statistics.median(ratios), 2),
        "ratios": [round(ratio, 2) for ratio in ratios],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text_file", type=Path)
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="one that `tokenizers` runs")
    parser.add_argument(
        "--sizes",
        type=float,
        nargs="+",
        default=[100, 1000],
        help="MB of text; one size gives the rate alone",
    )
    parser.add_argument("--workers", type=int, help="by default one a core")
    parser.add_argument("--repeats", type=int, default=5, help="of the rate, at the first size; 0 skips it")
    parser.add_argument("--scratch", type=Path, help="a folder with room for twice the largest size")
    args = parser.parse_args()

    text = args.text_file.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        if args.repeats:
            print(json.dumps(_compare_rates(text, Path(folder), args)), flush=True)
        growth = args.sizes if len(args.sizes) > 1 else []
        for name, megabytes in itertools.product(("documents.jsonl", "one-line.txt"), growth):
            path = Path(folder, name)
            _write_input(text, path, megabytes)
            result = in_fresh_process(_time_prepare, path, args.tokenizer, args.workers)
            path.unlink()
            row = {"measure": "growth", "input": name, "megabytes": megabytes, **result}
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
