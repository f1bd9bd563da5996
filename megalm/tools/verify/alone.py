"""The single-process side of verify. Its arguments are `write` or `compare`, and configs in their records' folders."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from megalm.config import Config, load_config
from megalm.runtime.errors import exit_status
from megalm.runtime.world import World
from megalm.tools.verify.probe import Probe
from megalm.tools.verify.record import Differs, Record, Verdict
from megalm.training import Callback
from megalm.training.run import train


def run_trial(
    config: Config, record: Record, world: World | None = None, callbacks: Sequence[Callback] = ()
) -> Verdict:
    """Train with a probe that writes to `record` or compares with it, and return the verdict."""
    try:
        train(config, world, callbacks=[*callbacks, Probe(record, config)], console=False)
    except Differs as differs:
        return Verdict(record.agreed, differs.difference)
    return Verdict(record.agreed)


def main() -> None:
    verb, *paths = sys.argv[1:]
    for path in map(Path, paths):
        try:
            verdict = run_trial(load_config(path), Record(path.parent, World(), writing=verb == "write"))
        except Exception as error:
            if (status := exit_status(error)) is None:
                raise
            print(error, file=sys.stderr)
            sys.exit(status)
        path.with_suffix(".json").write_text(json.dumps(asdict(verdict)))
