"""What ssh runs on each host. It starts that host's ranks, which end with it, and it ends with its launcher."""

import json
import os
import queue
import select
import signal
import threading
from dataclasses import asdict
from typing import Any

import torch.distributed as dist

from megalm.runtime.errors import EXIT_FAILED, EXIT_MISTAKE, UserError
from megalm.runtime.launch.host import HostRanks
from megalm.runtime.launch.ssh import MARK, SILENCE_SECONDS
from megalm.runtime.launch.status_store import Failure
from megalm.runtime.signals import ignore_stop_signals


def _listen(orders: "queue.SimpleQueue[dict[str, Any]]") -> None:
    # Its own thread, since a cut link leaves the main one blocked on the store.
    unread = b""
    while select.select([0], [], [], SILENCE_SECONDS)[0] and (received := os.read(0, 1 << 16)):
        *lines, unread = (unread + received).split(b"\n")
        for order in filter(None, map(json.loads, lines)):
            if "signal" in order:
                os.kill(os.getpid(), signal.Signals[order["signal"]])
            else:
                orders.put(order)
    os._exit(EXIT_FAILED)


def _tell(**message: Any) -> None:
    os.write(1, f"{MARK}{json.dumps(message)}\n".encode())


def main() -> None:
    orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    listener = threading.Thread(target=_listen, args=(orders,), daemon=True)
    listener.start()
    invitation = orders.get()
    os.environ.update(invitation["variables"])
    try:
        ranks = HostRanks(range(*invitation["ranks"]), **invitation["place"])
        _tell(port=ranks.port)
        outcome = ranks.run(**orders.get())
    except UserError as error:
        _tell(failure=asdict(Failure(EXIT_MISTAKE, str(error))), reported=False)
    except dist.DistError:
        _tell(
            failure=asdict(Failure(EXIT_FAILED, "Lost the job's first host.", crashed=True)), reported=False
        )
    else:
        if isinstance(outcome, Failure):
            _tell(failure=asdict(outcome), reported=True)
        else:
            _tell(status=outcome)
    ignore_stop_signals()
    listener.join()  # The other hosts may still need this one's store.


if __name__ == "__main__":
    main()
