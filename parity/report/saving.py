"""The files that a run leaves in its folder of reports."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from parity.details import with_details
from parity.options import RESULTS_FILE
from parity.report.page import save_page
from parity.report.run import Run
from parity.report.storage import save_run

PAGE_FILE = "index.html"


def save_reports(folder: str | os.PathLike[str], run: Run) -> list[Path]:
    """Write the results and the page that shows them, and return their paths."""
    results, page = Path(folder, RESULTS_FILE), Path(folder, PAGE_FILE)
    run = replace(run, results=list(map(with_details, run.results)))
    save_run(results, run)
    save_page(page, run)
    return [results, page]


def publish(folder: str | os.PathLike[str] | None, run: Run) -> str:
    """Save the reports, by default in ``reports``. The result tells the user where they are."""
    results, page = save_reports(folder or "reports", run)
    return f"Results: {results}\nReport: {page}"
