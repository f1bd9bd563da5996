"""Progress on stderr: a bar on a terminal, and a line now and then in a log file."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LINE_EVERY_S = 30.0


@contextmanager
def progress_bar(title: str, total_bytes: int, *, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the number of bytes done so far."""
    if not shown:
        yield lambda done: None
        return
    from rich import progress
    from rich.console import Console

    console = Console(file=sys.stderr)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total_bytes)
        last_line = time.monotonic()

        def report(done: int) -> None:
            nonlocal last_line
            bar.update(task, completed=done)
            if not console.is_terminal and time.monotonic() - last_line > _LINE_EVERY_S:
                last_line = time.monotonic()
                console.print(bar.get_renderable())

        yield report
        report(total_bytes)
