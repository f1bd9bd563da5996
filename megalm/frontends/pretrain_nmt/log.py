"""The log line, TensorBoard tags and deploy files that pretrain_nmt's users and their tools read."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megalm.checkpoint import CheckpointFolder
from megalm.config import Config
from megalm.runtime.files import replace_file
from megalm.runtime.hardware import memory_in_use, peak_memory
from megalm.training import Loop, TensorBoard

_log = logging.getLogger(__name__)

_TAGS = {
    "lm": "pure cross entropy loss",
    "ewc": "EWC loss",
    "temperature": "calibrated temperature",
    "domain": "domain classifier loss",
    "entropy": "softmax entropy",
    "balance": "moe loss",
    "gates": "sparsification loss",
    "unification": "encoder unification loss",
}


class NmtLog(TensorBoard):
    """Logs in YANMTT's format, on rank 0. `extra_files` maps file names to text for the deploy folder."""

    def __init__(self, config: Config, extra_files: Mapping[str, str]) -> None:
        resumes = bool(CheckpointFolder.of_run(Path(config.run.dir)).steps())
        super().__init__(Path(f"{config.run.dir}.tflogs"), resumed=resumes)
        self._config, self._extra_files = config, extra_files
        self._after_forward = 0

    def start(self, loop: Loop) -> None:
        self._loop, self._logged = loop, loop.progress.step
        super().start(loop)
        loop.backend.model.register_forward_hook(self._note_memory)

    def _note_memory(self, *_: Any) -> None:
        self._after_forward = max(self._after_forward, memory_in_use(self._loop.world.device))

    def on_metrics(self, row: Mapping[str, Any]) -> None:
        if "loss" not in row:
            return
        step, parts = row["step"], []
        for side in ("source", "target"):
            real, padding = row[f"count/{side}_tokens"], row[f"count/{side}_padding"]
            parts.append(f"{side.title()} tokens: {real} real, {padding} padding, {real + padding} total")
        memory = (self._after_forward / 2**30, peak_memory(self._loop.world.device) / 2**30)
        seconds = row["time_ms/step"] * (step - self._logged) / 1000
        print(
            f"Step: {step} | Loss: {row['loss']:.4f} | Time: {seconds:.2f} s | "
            f"Forward memory: {memory[0]:.2f} GiB | Backward memory: {memory[1]:.2f} GiB | "
            f"{' | '.join(parts)} | Sequences: {row['count/examples']}",
            flush=True,
        )
        self._logged, self._after_forward = step, 0
        super().on_metrics({"step": step, **self._tags(row)})

    def _tags(self, row: Mapping[str, Any]) -> dict[str, float]:
        if len(self._loop.task.terms) == 1:
            return {_TAGS["lm"]: row["loss"] / self._config.loss.temperature}
        loss = self._config.loss
        factors = {"ewc": loss.ewc, "balance": loss.balance_weight}
        values = {key.removeprefix("loss/"): value for key, value in row.items() if key.startswith("loss/")}
        tags = {tag: values[name] * factors.get(name, 1) for name, tag in _TAGS.items() if name in values}
        terms = [term for term in self._loop.task.terms if term.name in values and term.weight]
        if distilled := [term.weight * values[term.name] for term in terms if "distill" in term.name]:
            tags["distillation loss"] = sum(distilled) / loss.distill_weight
        return tags | {"final loss": row["loss"]}

    def after_save(self, step: int) -> None:
        try:
            if self._config.checkpoint.deploy:
                for name, text in self._extra_files.items():
                    replace_file(Path(self._config.checkpoint.deploy, name), text)
        except OSError as error:
            _log.warning("%s could not be written: %s.", error.filename, error.strerror)
