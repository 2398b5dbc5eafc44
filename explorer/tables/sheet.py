"""A DataFrame as pages of plain cells, filtered and sorted as the viewer does it for the tables that it holds."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from explorer.analysis.view import View
from explorer.graph.errors import ExplorerValueError
from explorer.graph.messages import TableRequest
from explorer.graph.view import Cell, Table

DIGITS = re.compile(r"(\d+)")


class Sheet:
    """A table whose rows lead to boxes of `view`, if there is one. A named index is shown as the first column."""

    def __init__(self, frame: pd.DataFrame, view: View | None = None) -> None:
        named = frame.index.name is not None and frame.index.name not in frame.columns
        self._frame = frame.reset_index(drop=not named)
        self._view = view
        self._columns = tuple(map(str, self._frame.columns))
        self._last: tuple[object, Sequence[int]] = (None, ())

    def __len__(self) -> int:
        return len(self._frame)

    def head(self, count: int | None = None) -> Table:
        """The first rows, or all of them."""
        return self.page(TableRequest("", count=len(self) if count is None else count))

    def page(self, request: TableRequest) -> Table:
        """The rows that `request` asks for."""
        query = request.sort, request.descending, request.filter
        last, order = self._last
        if last != query:  # scrolling asks for one order many times
            order = self._order(*query)
            self._last = query, order
        start = max(0, request.start)
        rows = _rows(self._frame.iloc[list(order[start : start + request.count])])
        keys = (_box(self._view, dict(zip(self._columns, row, strict=True))) for row in rows)
        return Table(self._columns, rows, tuple(keys), len(order), start)

    @cached_property
    def _texts(self) -> list[str]:
        return ["\n".join(str(cell) for cell in row if cell is not None).lower() for row in _rows(self._frame)]

    def _order(self, sort: str | None, descending: bool, text: str) -> Sequence[int]:
        order: Sequence[int] = range(len(self))
        for word in text.lower().split():
            order = [row for row in order if word in self._texts[row]]
        if sort is None:
            return order
        if sort not in self._columns:
            raise ExplorerValueError(f"There is no column `{sort}`. The columns are {', '.join(self._columns)}.")
        column = _cells(self._frame.iloc[:, self._columns.index(sort)])
        ranks = {cell: rank for rank, cell in enumerate(sorted(set(column) - {None}, key=_natural, reverse=descending))}
        return sorted(order, key=lambda row: ranks.get(column[row], len(ranks)))  # the unknown is last either way


def _box(view: View | None, row: Mapping[str, Cell]) -> str | None:
    """The innermost box that a row speaks of."""
    if view is None:
        return None
    for op in (row.get("op_id"), row.get("op"), row.get("id") if "op" in row else row.get("producer")):
        if isinstance(op, int) and 0 <= op < len(view.graph.ops):
            return view.key_of_op(op)
    value = row.get("value", row.get("tensor", row.get("id") if "producer" in row else None))
    if isinstance(value, int):
        return view.key_of_value(value)
    for name in (row.get("name"), row.get("module")):
        if isinstance(name, str) and (key := view.find(name)) is not None:
            return key
    return None


def _rows(frame: pd.DataFrame) -> tuple[tuple[Cell, ...], ...]:
    return tuple(zip(*(_cells(column) for _, column in frame.items()), strict=True))


def _cells(column: "pd.Series[Any]") -> list[Cell]:
    return list(map(_cell, column.tolist()))


def _cell(value: object) -> Cell:
    if value is None or value is pd.NA:
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such numbers, and a NaN norm is not an unknown one
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple | list):
        return f"[{', '.join('?' if (cell := _cell(item)) is None else str(cell) for item in value)}]"
    return str(value)


def _natural(cell: Cell) -> tuple[float, list[str | int]]:
    """Numbers, then texts, with `h.2` before `h.10`."""
    if not isinstance(cell, str):
        return cell or 0, []
    return math.inf, [int(part) if index % 2 else part for index, part in enumerate(DIGITS.split(cell.lower()))]
