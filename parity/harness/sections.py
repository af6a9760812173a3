"""How a case's weights and config differ from the reference's, as sections of the report."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from parity.configs.findings import spell
from parity.configs.reading import is_config
from parity.conversion.differences import WeightDifferences
from parity.errors import ParityError
from parity.harness.cases import Case
from parity.harness.references import Reference, needs_translation
from parity.harness.review import review
from parity.report.sections import Block, Passage, Section, Table


def weights_section(found: WeightDifferences, are_meant: bool = False) -> Section:
    rows = [[each.kind, each.name, each.detail] for each in found.differences]
    flagged = [] if are_meant else list(range(len(rows)))
    blocks: list[Block] = [Table("Differences", ["kind", "weight", "how"], rows, flagged)] * bool(
        rows
    )
    headline = found.text().partition(f" {found.name}: ")[2].partition("\n")[0]
    headline += "; the layers agree, so they are by design" * are_meant
    blocks += map(Passage, found.notes)
    return Section("weights", found.name, found.passed or are_meant, headline, blocks)


def config_sections(case: Case) -> list[Section]:
    """For a config that is translated or came from elsewhere. The layers decide if it is right."""
    port = case.port
    if not (is_config(port.config) and (case.title or needs_translation(port, port.config))):
        return []
    if case.pretrained and not case.title:  # its config is not the declared one
        return []
    try:
        fields = review(port, Reference(port.reference, port.config)).fields
    except ParityError:  # the suites say why the models cannot be built
        return []
    fields = tuple(sorted(fields, key=lambda f: (not f.error, f.status == "kept", f.group)))
    table = Table(
        "Fields",
        ["field", "value", "in the port"],
        [[f.name, spell(f.value), f.outcome] for f in fields],
    )
    table = replace(table, flagged=[number for number, each in enumerate(fields) if each.error])
    counts = Counter(each.verdict for each in fields).most_common()
    headline = "fields: " + ", ".join(f"{count} {status}" for status, count in counts)
    return [Section("config", case.name, True, headline, [table])]
