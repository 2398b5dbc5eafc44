"""A table as pages of plain cells, filtered and sorted as the viewer does it for the tables that it holds."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import pandas as pd

from explorer.analysis.view import View
from explorer.graph.errors import ExplorerValueError
from explorer.graph.messages import TableRequest
from explorer.graph.view import Cell, Table
from explorer.tables.cells import filter_text
from explorer.tables.frame import Column

_DIGITS = re.compile(r"([0-9]+)")
_PLAIN = ("Int64", "boolean", "string")  # the dtypes whose cells need no conversion
_ONLY_INT, _ONLY_TUPLE, _ONLY_NONE = frozenset({int}), frozenset({tuple}), frozenset({type(None)})


class LongTable(NamedTuple):
    """A table whose first rows cost much less than all of them. A notebook output stores only the first."""

    length: int
    head: Callable[[int], dict[str, Column]]  # gives that many rows


class Sheet:
    """A table whose rows lead to boxes of `view`, if there is one. A named index is shown as the first column."""

    def __init__(self, source: pd.DataFrame | LongTable, view: View | None = None) -> None:
        self._source = source if isinstance(source, LongTable) else LongTable(len(source), partial(_head_of, source))
        self._view = view
        self._made: dict[str, Sequence[Cell]] = {}  # the columns, with as many rows as were needed so far
        self._made_rows = -1
        self._last: tuple[object, Sequence[int]] = (None, ())

    def __len__(self) -> int:
        return self._source.length

    def head(self, count: int | None = None) -> Table:
        """The first rows, or all of them."""
        count = len(self) if count is None else min(count, len(self))
        return self._table({name: cells[:count] for name, cells in self._columns(count).items()}, len(self), 0)

    def page(self, request: TableRequest) -> Table:
        """The rows that `request` asks for."""
        query = request.sort, request.descending, request.filter
        last, order = self._last
        if last != query:  # scrolling asks for one order many times
            order = self._order(*query)
            self._last = query, order
        start = max(0, request.start)
        rows = order[start : start + request.count]
        picked = {name: [cells[row] for row in rows] for name, cells in self._columns(len(self)).items()}
        return self._table(picked, len(order), start)

    def _table(self, columns: Mapping[str, Sequence[Cell]], total: int, start: int) -> Table:
        rows = tuple(zip(*columns.values(), strict=True))
        return Table(tuple(columns), rows, _keys(self._view, columns, len(rows)), total, start)

    def _columns(self, count: int) -> dict[str, Sequence[Cell]]:
        """The columns, with at least `count` rows."""
        if count > self._made_rows:
            self._made = {name: _cells(column) for name, column in self._source.head(count).items()}
            self._made_rows = count
        return self._made

    @cached_property
    def _texts(self) -> list[str]:
        columns = self._columns(len(self))
        return ["\n".join(map(filter_text, columns, row)) for row in zip(*columns.values(), strict=True)]

    def _order(self, sort: str | None, descending: bool, text: str) -> Sequence[int]:
        order: Sequence[int] = range(len(self))
        columns = self._columns(len(self))
        by_lowercase = {name.lower(): cells for name, cells in reversed(columns.items())}
        for word in text.lower().split():
            name, equals, wanted = word.partition("=")
            if equals and name in by_lowercase:
                order = [row for row in order if wanted in filter_text(name, by_lowercase[name][row])]
            else:
                order = [row for row in order if word in self._texts[row]]
        if sort is None:
            return order
        if sort not in columns:
            raise ExplorerValueError(f"There is no column `{sort}`. The columns are {', '.join(columns)}.")
        column = columns[sort]
        keys = {cell: _natural(cell) for cell in set(column) - {None}}
        known = sorted(
            (row for row in order if column[row] in keys), key=lambda row: keys[column[row]], reverse=descending
        )
        return known + [row for row in order if column[row] is None]  # the unknown is last either way


def _keys(view: View | None, columns: Mapping[str, Sequence[Cell]], count: int) -> tuple[str | None, ...]:
    """For each row, the innermost box that its operator, else its tensor, else its name leads to."""
    keys: list[str | None] = [None] * count
    if view is None:
        return tuple(keys)
    of_op = view.tree.of_op
    for name in ("op_id", "op", "id" if "op" in columns else "producer"):
        for row, op in enumerate(columns.get(name, ())):
            if keys[row] is None and isinstance(op, int) and 0 <= op < len(of_op):
                keys[row] = of_op[op].key
    tensors = columns.get("value") or columns.get("tensor") or (columns.get("id") if "producer" in columns else None)
    names = [columns[name] for name in ("name", "module") if name in columns]
    for row in [row for row, key in enumerate(keys) if key is None]:
        if tensors and isinstance(tensor := tensors[row], int):
            keys[row] = view.key_of_value(tensor)
        else:
            found = (view.find(text) for cells in names if isinstance(text := cells[row], str))
            keys[row] = next((key for key in found if key is not None), None)
    return tuple(keys)


def _head_of(frame: pd.DataFrame, count: int) -> dict[str, Column]:
    is_named = frame.index.name is not None and frame.index.name not in frame.columns
    columns = {}
    for name, series in frame.head(count).reset_index(drop=not is_named).items():
        is_plain = series.dtype.name in _PLAIN
        cells = series.array.to_numpy(dtype=object, na_value=None).tolist() if is_plain else series.tolist()
        columns[str(name)] = Column(series.dtype.name, cells)
    return columns


def _cells(column: Column) -> Sequence[Cell]:
    values = column.cells
    if column.dtype in _PLAIN or _ONLY_NONE.issuperset(map(type, values)):
        return values
    if _ONLY_TUPLE.issuperset(map(type, values)) and _ONLY_INT.issuperset(map(type, chain.from_iterable(values))):
        return list(map(str, map(list, values)))  # the common case: shapes or ids
    return list(map(_cell, values))


def _cell(value: object) -> Cell:
    if value is None or value is pd.NA:
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such numbers, and a NaN norm is not an unknown one
    if isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (tuple, list)):
        if _ONLY_INT.issuperset(map(type, value)):
            return str(list(value))
        return f"[{', '.join('?' if (cell := _cell(item)) is None else str(cell) for item in value)}]"
    return str(value)


def _natural(cell: Cell) -> tuple[float, list[str | int]]:
    """Numbers, then texts, with `h.2` before `h.10`."""
    if not isinstance(cell, str):
        return cell or 0, []
    return math.inf, [int(part) if index % 2 else part for index, part in enumerate(_DIGITS.split(cell.lower()))]
