"""A comparison's differences as they are listed for people."""

import re

import msgspec

from explorer.analysis.comparison import Diff, Row
from explorer.analysis.view.wording import TIMES
from explorer.graph.view import Difference

SHORT_LIST = 20
_POSITION = re.compile(r"(?<=\.)(\d+)\b")  # of a member in a module's path


def listed(diff: Diff) -> list[Difference]:
    """All differences. In a long list, one that recurs from block to block is given once, with its count."""
    if len(diff.rows) <= SHORT_LIST:
        return [_with_phase(row) for row in diff.rows]
    groups: dict[object, list[Difference]] = {}
    for row in diff.rows:
        found = _with_phase(row)
        alike = tuple(_POSITION.split(found.label)[::2]), found.change, found.note, row.left.type, row.right.type
        groups.setdefault(alike, []).append(found)
    return [_joined(group) if len(group) > 1 else group[0] for group in groups.values()]


def _with_phase(row: Row) -> Difference:
    """A block that a checkpoint runs again in backward must not read as an added block."""
    if row.phase == "forward" or not (row.left.module or row.right.module):
        return row.difference
    return msgspec.structs.replace(row.difference, label=f"{row.difference.label} ({row.phase})")


def _joined(group: list[Difference]) -> Difference:
    """The first, with `*` for each position that is not the same in all."""
    parts = zip(*(_POSITION.split(found.label) for found in group), strict=True)
    label = "".join(part[0] if len(set(part)) == 1 else "*" for part in parts)
    return msgspec.structs.replace(group[0], label=f"{label} {TIMES}{len(group):,}")
