"""The files that a run leaves in its folder of reports."""

from __future__ import annotations

import os
from pathlib import Path

from parity.options import RESULTS_FILE
from parity.report.run import Run
from parity.report.storage import save_run


def save_reports(folder: str | os.PathLike[str], run: Run) -> list[Path]:
    """Write the results and the page that shows them, and return their paths."""
    results = Path(folder, RESULTS_FILE)
    save_run(results, run)
    return [results]
