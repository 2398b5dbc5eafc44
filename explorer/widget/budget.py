"""Keeps a notebook output within its size."""

import json
from collections.abc import Collection, Iterable, Mapping

from explorer.graph.view import Node, Overview, Snapshot, Stale, Table
from explorer.render.snapshot import pack
from explorer.tables.sheet import Sheet

OUTPUT_BYTES = 380_000  # leaves room, within 400 KB, for the widget state that some tools save as well
PICTURE_BYTES = 150_000
STATIC_BYTES = 250_000  # for all the forms of an output that need no script


def stored_size(value: object) -> int:
    """The bytes that a value takes in a notebook file, where each line of a text is an indented string."""
    lines = value.count("\n") if isinstance(value, str) else 0
    return len(json.dumps(value, ensure_ascii=False).encode()) + 12 * lines


def pack_tables(tables: Iterable[tuple[str, Table]], stale: Iterable[tuple[str, Stale]] = ()) -> str:
    """Tables, and perhaps stale captures, packed as a snapshot that has no boxes."""
    return pack(Snapshot(Overview(Node("", "root", "")), (), tables=tuple(tables), stale=tuple(stale)))


def heads(sheets: Mapping[str, Sheet], budget: int, rows: int, whole: Collection[str] = ()) -> list[tuple[str, Table]]:
    """The first `rows` rows of each table, or as many as fit `budget` bytes when packed.

    The tables named in `whole` keep all their rows, and are emptied only if emptying the others was not enough.
    """
    while True:
        tables = [(name, sheet.head(None if name in whole else rows)) for name, sheet in sheets.items()]
        if len(pack_tables(tables)) <= budget or not (rows or whole):
            return tables
        if rows == 0:
            whole = ()
        rows //= 2
