"""Filling the page's template, which escapes all text that it is given."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from megalm import __version__
from megalm.runtime.errors import UserError
from megalm.tools.curves import metrics_file
from megalm.tools.report.configs import config_differences
from megalm.tools.report.runs import read_run
from megalm.tools.report.sections import sections
from megalm.tools.report.tables import phase_table, rollback_table, summary_table
from megalm.tools.signed_output import SignedOutput


def report_runs(paths: Sequence[Path], output: Path | None = None, *, by_tokens: bool = False) -> Path:
    """Write the report on the runs at `paths`. Returns the page's path."""
    output = output or metrics_file(paths[0]).with_name("report.html")
    if output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output is {output}; its name must end in .html.")
    destination = SignedOutput(output, "report")
    runs = [read_run(path, index, by_tokens) for index, path in enumerate(dict.fromkeys(paths))]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("megalm.tools.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = templates.get_template("page.html").render(
        version=__version__,
        runs=runs,
        summary=summary_table(runs),
        phases=phase_table(runs),
        rollbacks=rollback_table(runs),
        sections=sections(runs),
        differences=config_differences(runs),
    )
    destination.write(page.encode(errors="replace"))  # A folder's name need not be valid Unicode.
    return output
