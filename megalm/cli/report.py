from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, or their metrics.jsonl.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The page. By default report.html in the first run.")
    ] = None,
    by_tokens: Annotated[bool, Option("--by-tokens", help="Put tokens on the x axis, not steps.")] = False,
) -> None:
    """Write one self-contained HTML page about one or more runs, and print its path.

    The page has the losses, evaluations, throughput and per-layer metrics, with phases and rollbacks marked,
    and shows how the configs differ.

    Example: megalm report runs/demo runs/other --output report.html
    """
    from megalm.tools.report import report_runs

    print(report_runs(runs, output, by_tokens=by_tokens))
