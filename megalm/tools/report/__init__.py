"""`megalm report`: one self-contained HTML page about one or more runs."""

from megalm.tools.report.page import report_runs

__all__ = ["report_runs"]
