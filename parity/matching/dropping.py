"""Tell a task head, which a port may lack, from the other weights that it leaves out."""

from __future__ import annotations

import re
from collections.abc import Mapping

from parity.matching.blocks import shared_module
from parity.matching.uses import Survey, Use, union
from parity.migration.sources import Source
from parity.records import Entry, pattern_of

_IN_BLOCK = re.compile(r"(^|\.)\d+\.[^.]+\.")


def dropped(survey: Survey, sources: Mapping[Entry, Source]) -> list[str]:
    """The parameters that the reference uses and no source reads, but for those of a head.

    A head comes after all that the port holds. A further layer or a final norm is none.
    """
    read = {name for source in sources.values() for name in source.names}
    held = {use.entry: use for use in reversed(survey.uses) if use.entry.name in read}
    lacking = [use for use in survey.uses if use.entry.trainable and use.entry not in held]
    upstream = union(use.upstream for use in held.values())
    kinds = {(pattern_of(entry.name), entry.shape) for entry in held}
    modules, trunk = {entry.owners[0] for entry in held}, shared_module(read)
    matrices = union(use.bit for use in lacking if use.role == "matrix")

    def is_needed(use: Use) -> bool:
        name = use.entry.name
        if use.bit & upstream or _IN_BLOCK.search(name):
            return True
        if use.follows:
            return use.entry.owners[0] in modules
        if use.role == "matrix" or use.upstream & matrices:
            return (pattern_of(name), use.entry.shape) in kinds
        return not matrices or (bool(trunk) and name.startswith(trunk))

    return list(dict.fromkeys(use.entry.name for use in lacking if is_needed(use)))
