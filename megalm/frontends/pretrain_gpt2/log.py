"""The log lines, TensorBoard tags and tracker file that pretrain_gpt2's users and their tools read."""

import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megalm.convert import TRACKER
from megalm.runtime.files import replace_file
from megalm.training import Callback, Loop, StepResult, TensorBoard

_PHASES = {
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
    "batch generator": "data",
    "data loader": "reading",
}


def _perplexity(loss: float) -> float:
    return math.exp(min(20, loss))


def print_validation(where: str, loss: float) -> None:
    print(f" validation loss at {where} | LM loss: {loss:.6E} | LM PPL: {_perplexity(loss):.6E}", flush=True)


class MegatronLog(Callback):
    """Logs in the early Megatron-LM's format, on rank 0. Each line shows the mean loss since the previous line."""

    def __init__(self, run_dir: Path, summary_dir: Path, eval_every: int) -> None:
        self._tracker = run_dir / TRACKER
        self._summary_dir = summary_dir
        self._eval_every = eval_every

    def start(self, loop: Loop) -> None:
        self._loop, self._counted = loop, loop.progress.step
        self._losses: list[float] = []
        # A run and its branches have one name, and so share this folder.
        self._tensorboard = TensorBoard(self._summary_dir, after=loop.progress.step)
        self._tensorboard.start(loop)
        if self._tracker.exists():  # The newest checkpoint may have been set aside.
            self.after_save(loop.progress.step)

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if self._counted < loop.progress.step and result.tokens:
            self._losses.append(result.loss)

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        step, last = row["step"], self._loop.last_step
        if "loss" in row:
            self._iteration(row)
        if (loss := row.get("valid_loss")) is not None:
            self._tensorboard.on_metrics(
                {"step": step, "Train/valid_loss": loss, "Train/valid_ppl": _perplexity(loss)}
            )
            if step % self._eval_every == 0:
                print_validation(f"iteration {step}", loss)
            if step == last:
                print_validation("the end of training for val data", loss)
        if "test_loss" in row:
            print_validation("the end of training for test data", row["test_loss"])

    def _iteration(self, row: Mapping[str, Any]) -> None:
        step, milliseconds = row["step"], row["time_ms/step"]
        loss = statistics.fmean([*self._losses, row["loss"]])
        self._losses, self._counted = [], step
        scale = f" loss scale {row['loss_scale']:.1f} |" if "loss_scale" in row else ""
        print(
            f" iteration {step:8d}/{self._loop.last_step:8d} | elapsed time per iteration (ms): {milliseconds:.1f} |"
            f" learning rate {row['lr']:.3E} | lm loss {loss:.6E} |{scale}"
        )
        times = (f"{name}: {row.get(f'time_ms/{phase}', 0):.2f}" for name, phase in _PHASES.items())
        print(" | ".join(["time (ms)", *times]), flush=True)
        scalars = {"Train/lr": row["lr"], "Train/train_loss": loss, "Train/elapsed_time": milliseconds}
        self._tensorboard.on_metrics({"step": step, **scalars})

    def after_save(self, step: int) -> None:
        replace_file(self._tracker, str(step))

    def close(self) -> None:
        self._tensorboard.close()
