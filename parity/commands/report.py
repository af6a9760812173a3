"""``parity report``: make the page, and a summary, from saved results."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from parity.commands import AGREES
from parity.errors import UsageError
from parity.options import RESULTS_FILE


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "report",
        help="make one HTML report, or a Markdown summary, from saved results",
        description="Merge saved results into one self-contained HTML report.",
        epilog="Exit code: 0 if the report was written, whatever its verdict; 2 if it was not.",
    )
    parser.add_argument(
        "results",
        nargs="*",
        default=["reports"],
        metavar="RESULTS",
        help=f"a file of results, or a folder: its {RESULTS_FILE}, or else every one below it "
        "(default: reports)",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        default="reports/index.html",
        help="where to write the page (default: reports/index.html)",
    )
    parser.add_argument("--markdown", metavar="FILE", help="also write a summary for a CI job")
    parser.add_argument("--json", metavar="FILE", help="also write the merged results")
    return parser


def run(arguments: argparse.Namespace) -> int:
    from parity.files import write_text
    from parity.report.markdown import summary
    from parity.report.page import save_page
    from parity.report.run import Run
    from parity.report.saving import PAGE_FILE
    from parity.report.storage import load_run, save_run

    files = {file.resolve(): file for place in arguments.results for file in _files(Path(place))}
    page = Path(arguments.output)
    page = page / PAGE_FILE if page.is_dir() or arguments.output.endswith("/") else page
    targets = [Path(name) for name in (page, arguments.markdown, arguments.json) if name]
    taken = set(files)
    for target in targets:
        if target.resolve() in taken:
            raise UsageError(f"{target} is already being read or written. Choose another file.")
        taken.add(target.resolve())
    merged = Run.merged([load_run(file) for file in files.values()])
    save_page(page, merged)
    print(f"Report: {page}")
    if arguments.markdown:
        write_text(arguments.markdown, summary(merged), "the summary")
        print(f"Summary: {arguments.markdown}")
    if arguments.json:
        save_run(arguments.json, merged)
        print(f"Results: {arguments.json}")
    return AGREES


def _files(place: Path) -> list[Path]:
    if not place.exists():
        raise UsageError(
            f"There is no {place}. Run pytest or parity check first, or name the saved results."
        )
    if not place.is_dir():
        return [place]
    if (place / RESULTS_FILE).exists():
        return [place / RESULTS_FILE]
    if not (found := sorted(place.rglob(RESULTS_FILE))):
        raise UsageError(f"There is no {RESULTS_FILE} in or below {place}. Name the file itself.")
    return found
