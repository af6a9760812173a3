"""A run as Markdown, for a CI job's summary."""

from __future__ import annotations

from parity.report.run import Run


def summary(run: Run) -> str:
    return f"## parity: {'passed' if run.passed else 'FAILED'}\n"
