"""A run as one HTML page, which holds its own styles, script and data."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cache

import jinja2

from parity import __version__
from parity.details import with_details
from parity.files import write_text
from parity.report import words
from parity.report.run import Run
from parity.report.views.blocks import chart_data, table_view
from parity.report.views.environment import environment_table
from parity.report.views.faults import cards_of, verdict_of
from parity.report.views.layers import Model, add_close_ups, compact
from parity.report.views.outline import Outline

MOST_BYTES = 4_500_000
"""Close-ups of layers are left out to stay below this."""
_MOST_FOR_CLOSE_UPS = 2_500_000
_MOST_CARDS = 50
_DATA = "<!--models-->"


def save_page(path: str | os.PathLike[str], run: Run) -> None:
    write_text(path, render(run), "the report")


def render(run: Run) -> str:
    outline = Outline(replace(run, results=list(map(with_details, run.results))))
    cards = cards_of(outline)
    compared = [entry for entry in outline.entries if entry.result is not None]
    compared.sort(key=lambda e: (not e.is_wrong, outline.suites.index(e.check.suite), e.title))
    models = {entry: model for entry in compared if (model := Model(entry)).branches}
    page = (
        _templates()
        .get_template("page.html.jinja")
        .render(
            run=run,
            version=__version__,
            outline=outline,
            verdict=verdict_of(outline),
            cards=cards[:_MOST_CARDS],
            more_cards=cards[_MOST_CARDS:],
            models=models,
            environment=environment_table(run.results),
        )
    )
    data = [model.data for model in models.values()]
    room = MOST_BYTES - len(_encoded(page)) - len(_encoded(compact(data)))
    add_close_ups(list(models.values()), min(room, _MOST_FOR_CLOSE_UPS))
    return _encoded(page.replace(_DATA, compact(data))).decode()


def _encoded(text: str) -> bytes:
    """A file's name may hold bytes that are no text."""
    return text.encode(errors="replace")


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("parity.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        table_view=table_view,
        chart_json=lambda chart: compact(chart_data(chart)),
        clipped=words.clipped,
    )
    return templates
