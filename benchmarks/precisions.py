"""Trains one small Llama in fp32, bf16 and fp8 on real text, and fp8 again on other layouts.

    python benchmarks/precisions.py wiki.train.tokens wiki.valid.tokens

It prints each run's validation loss, and how far the layouts' training losses are from one process's. The CPU
quantizes exactly as a GPU does, so this needs none. It takes about ten minutes on two cores.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from megalm.config import config_from_dict, dump_config
from megalm.training import read_metrics

_COMPARED_STEPS = 20
_LAYOUTS = {
    "tensor 2 with sequence": ["parallel.tensor=2", "parallel.sequence=true", "--nproc=2"],
    "FSDP on 2 ranks": ["parallel.backend=fsdp", "--nproc=2"],
    "micro-batches of 4": ["train.micro_batch=4"],
}


def train(config: Path, *arguments: str) -> tuple[list[float], float | None]:
    """The training losses, and the last validation loss if there is one."""
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "megalm", "train", str(config), f"run.dir={run}", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        rows = list(read_metrics(Path(run, "metrics.jsonl")))
    return [row["loss"] for row in rows if "loss" in row], rows[-1].get("valid_loss")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1234)
    args = parser.parse_args()
    values = {
        "run": {"dir": "unused", "seed": args.seed},
        "model": {"arch": "llama", "layers": 4, "hidden": 128, "heads": 4, "ffn_hidden": 384},
        "data": {"train": args.train, "valid": args.valid, "tokenizer": "byte", "seq_len": 64},
        "train": {"steps": args.steps, "global_batch": 16, "eval_samples": 2048},
        "optim": {"lr": 3e-3, "warmup_steps": args.steps // 10},
    }
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.yaml")).write_text(dump_config(config_from_dict(values)))
        runs = {name: train(config, f"train.precision={name}") for name in ("fp32", "bf16", "fp8")}
        for name, (_, valid_loss) in runs.items():
            print(f"{name}: validation loss {valid_loss:.4f}", flush=True)
        for precision in ("bf16", "fp8"):
            for name, arguments in _LAYOUTS.items():
                losses, _ = train(
                    config, f"train.precision={precision}", f"train.stop_at={_COMPARED_STEPS}", *arguments
                )
                gap = max(
                    abs(own / alone - 1) for own, alone in zip(losses, runs[precision][0], strict=False)
                )
                print(
                    f"{precision}, {name}: within {gap:.1e} of one process over {len(losses)} steps",
                    flush=True,
                )


if __name__ == "__main__":
    main()
