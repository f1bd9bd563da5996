"""A run folder's record of what it sent to Weights & Biases, where a row cannot be deleted or changed."""

import json
import math
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalm.runtime.errors import UserError
from megalm.runtime.extras import import_extra
from megalm.runtime.files import replace_file
from megalm.training.callbacks.trackers import read_metrics

_TOLERANCE = 1e-4  # Two layouts of one run agree to within this.


def results_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics that a repeated step reproduces. Speed and memory differ each time."""
    return {
        key: value
        for key, value in row.items()
        if key in ("step", "lr", "grad_norm", "tokens") or key.endswith("loss")
    }


def same_results(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    same_row = first.keys() == second.keys() and first["step"] == second["step"]
    return same_row and all(math.isclose(first[key], second[key], rel_tol=_TOLERANCE) for key in first)


class WandbMark:
    """The `id` of a folder's W&B run, and the last `step` that is known to have arrived. It is kept in wandb.json.

    If that file has another `identity`, the folder gets a new W&B run, unless the job has `resumed`.
    """

    def __init__(self, folder: Path, identity: str = "", *, resumed: bool = True) -> None:
        self._folder, self._identity = folder.absolute(), identity
        self._wandb_dir = Path(os.environ.get("WANDB_DIR", self._folder))
        self.id, self.step = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12], 0
        self._unfinished_logs: set[str] = set()
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads((self._folder / "wandb.json").read_text())
            if resumed or saved["identity"] == identity:
                self.id, self.step = str(saved["id"]), int(saved.get("step", 0))
                self._unfinished_logs = set(saved.get("unfinished_logs", []))

    def note(self, step: int) -> None:
        """Record that all rows up to `step` have arrived."""
        self.step, self._unfinished_logs = step, set()
        self._save()

    def take_new_id(self) -> None:
        self.id = uuid.uuid4().hex[:12]
        self.note(0)

    def _save(self) -> None:
        facts = {"id": self.id, "identity": self._identity, "step": self.step}
        text = json.dumps(facts | {"unfinished_logs": sorted(self._unfinished_logs)})
        replace_file(self._folder / "wandb.json", text, durable=False)

    def open_run(self, settings: Mapping[str, Any], if_unreachable: str, **options: Any) -> Any:
        """Start or resume the W&B run. `options` go to `wandb.init`, and `if_unreachable` is advice for its errors."""
        wandb = import_extra("wandb", "Logging to Weights & Biases")
        self._save()
        try:
            run = wandb.init(
                id=self.id,
                resume="allow",
                dir=self._wandb_dir,
                settings=wandb.Settings(console="off", quiet=True),
                **options,
            )
        except wandb.Error as error:
            raise UserError(f"{error} {if_unreachable}") from None
        run.config.update(settings, allow_val_change=True)
        return run

    def offline_logs(self) -> dict[str, Path]:
        """Return the files that `wandb sync` would upload to this run, by the names of their folders."""
        return {
            log.parent.name: log for log in self._wandb_dir.glob(f"wandb/offline-run-*/run-{self.id}.wandb")
        }

    def begin_logs(self, names: set[str]) -> None:
        """Record these new offline logs. They get all rows after `step`, so an unfinished older log is set aside."""
        for name, log in self.offline_logs().items():
            if name in self._unfinished_logs - names:
                log.rename(log.with_suffix(".unfinished"))
        self._unfinished_logs = names
        self._save()

    @property
    def _journal(self) -> Path:
        return self._folder / "wandb" / f"sent-{self.id}.jsonl"

    def sent_results(self) -> Iterator[dict[str, Any]]:
        """Yield the `results_of` each row that was sent to this run, whether or not it arrived."""
        with suppress(FileNotFoundError):
            yield from read_metrics(self._journal)

    def note_sent(self, results: Mapping[str, Any]) -> None:
        self._journal.parent.mkdir(exist_ok=True)
        with self._journal.open("a") as journal:
            journal.write("\n" + json.dumps(results))  # It starts a line even after one that was cut short.
