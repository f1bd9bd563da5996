"""Time and memory from a fresh process to its first batch, on an index of many documents.

    python benchmarks/first_batch.py [--documents N] [--folder DIR]

Each case runs in a new process. Its time covers the interpreter's start, imports, opening the corpus,
the split, the windows and one batch; its memory is the peak resident size. The files were just written,
so they come from the page cache. Prints a JSON line for each case, and exits with 1 if one misses the target.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from data_utils.indexed import CorpusWriter, IndexedCorpus
from data_utils.prefetch import Prefetcher
from data_utils.sampling import Blend, PackedWindows, split_corpus

TARGET_SECONDS, TARGET_MB = 5.0, 500.0
BATCH, SEQ_LEN = 512, 1024
STEPS = (0, 1_000_000)
# A split by documents and resets are the two settings that cost a pass over the index.
CASES = {"plain": ("tokens", False), "documents-and-resets": ("documents", True)}


def write_corpus(prefix: Path, documents: int) -> None:
    """Short documents keep the file small. Only the size of the index matters here."""
    rng = np.random.default_rng(0)
    with CorpusWriter(prefix, dtype="uint16") as writer:
        for done in range(0, documents, 100_000):
            lengths = rng.integers(1, 64, min(100_000, documents - done))
            writer.add_tokens(rng.integers(0, 50_257, lengths.sum(), np.uint16))
            writer.end_documents(lengths)


def first_batch(prefix: str, case: str, step: int) -> None:
    by, resets = CASES[case]
    parts = split_corpus(IndexedCorpus(prefix), [98, 1, 1], by=by)
    train, *_ = [
        PackedWindows(part, SEQ_LEN, seed=0, reset_positions=resets, reset_attention=resets)
        for part in parts
        if part
    ]
    blend = Blend([train])
    with Prefetcher(lambda n: blend.read(range(n * BATCH, (n + 1) * BATCH))) as batches:
        batch = batches.get(step)
        print(json.dumps({"shape": batch["tokens"].shape, **memory_mb()}), flush=True)


def memory_mb() -> dict[str, float]:
    """From Linux's /proc: getrusage would count the parent's peak too. Mapped pages are shared by ranks."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    fields = {"peak_mb": "VmHWM", "mapped_files_mb": "RssFile"}
    return {name: round(int(status[field].split()[0]) * 1024 / 1e6, 1) for name, field in fields.items()}


def measure(prefix: Path, case: str, step: int) -> dict[str, object]:
    command = [sys.executable, __file__, "--child", str(prefix), case, str(step)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        line = child.stdout.readline()
        seconds = time.perf_counter() - start
    if child.returncode:
        sys.exit(f"The case {case} failed at step {step}.")
    found = json.loads(line)
    met = seconds <= TARGET_SECONDS and found["peak_mb"] <= TARGET_MB
    return {"case": case, "step": step, "seconds": round(seconds, 2), **found, "target_met": met}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--documents", type=int, default=10_000_000)
    parser.add_argument("--folder", help="where the temporary corpus goes; it takes 84 bytes a document")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        first_batch(args.child[0], args.child[1], int(args.child[2]))
        return 0
    rows = []
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        print(f"Writing {args.documents:,} documents.", file=sys.stderr)
        write_corpus(Path(folder, "corpus"), args.documents)
        for case in CASES:
            for step in STEPS:
                rows.append(measure(Path(folder, "corpus"), case, step))
                print(json.dumps({"documents": args.documents, **rows[-1]}), flush=True)
    return 0 if all(row["target_met"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
