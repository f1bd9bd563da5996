"""The process that ssh runs on each host. It starts that host's ranks, and exits with them if the launcher dies."""

import json
import os
import queue
import select
import signal
import threading
from dataclasses import asdict
from typing import Any

import torch.distributed as dist

from megalm.runtime.environment import host_timeout
from megalm.runtime.errors import EXIT_FAILED, EXIT_MISTAKE, UserError
from megalm.runtime.launch.host import HostRanks
from megalm.runtime.launch.ssh import MARK
from megalm.runtime.launch.status_store import Failure
from megalm.runtime.signals import ignore_stop_signals


def _listen(commands: "queue.SimpleQueue[dict[str, Any]]") -> None:
    """Read the launcher's commands. This needs a thread, since a network failure blocks the main one on the store.

    Once the launcher is silent, this process exits, and its ranks die with it. So a host that is cut off stops writing.
    """
    unread = b""
    while select.select([0], [], [], host_timeout())[0] and (received := os.read(0, 1 << 16)):
        *lines, unread = (unread + received).split(b"\n")
        for command in filter(None, map(json.loads, lines)):
            if "signal" in command:
                os.kill(os.getpid(), signal.Signals[command["signal"]])
            elif "roll_call" in command:
                _reply(alive=True)
            else:
                commands.put(command)
    os._exit(EXIT_FAILED)


def _reply(**message: Any) -> None:
    os.write(1, f"{MARK}{json.dumps(message)}\n".encode())


def main() -> None:
    commands: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    listener = threading.Thread(target=_listen, args=(commands,), daemon=True)
    listener.start()
    setup = commands.get()
    os.environ.update(setup["variables"])
    try:
        ranks = HostRanks(range(*setup["ranks"]), **setup["options"])
        _reply(port=ranks.port)
        outcome = ranks.run(**commands.get())
    except UserError as error:
        _reply(failure=asdict(Failure(EXIT_MISTAKE, str(error))), reported=False)
    except dist.DistError:
        failure = Failure(EXIT_FAILED, "Lost the job's first host.", crashed=True)
        _reply(failure=asdict(failure), reported=False)
    else:
        if isinstance(outcome, Failure):
            _reply(failure=asdict(outcome), reported=True)
        else:
            _reply(status=outcome)
    ignore_stop_signals()
    listener.join()  # The other hosts may still need this one's store.


if __name__ == "__main__":
    main()
