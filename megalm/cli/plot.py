from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders, or their metrics.jsonl.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The image. By default curves.png in the first run.")
    ] = None,
    metric: Annotated[list[str] | None, Option(help="A key of metrics.jsonl to draw. Repeatable.")] = None,
    by_tokens: Annotated[bool, Option("--by-tokens", help="Put tokens on the x axis, not steps.")] = False,
) -> None:
    """Draw the curves of one or more runs to a PNG, SVG or PDF, and print its path.

    Example: megalm plot runs/demo runs/other --metric valid_loss --output curves.png
    """
    from megalm.tools.plot import plot_runs

    print(plot_runs(runs, output, metric or (), by_tokens=by_tokens))
