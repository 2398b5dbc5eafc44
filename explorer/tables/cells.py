"""Cells as the viewer's cells.ts writes them, so that a filter finds the same rows in the kernel as in the browser."""

import functools
import re
from decimal import ROUND_HALF_UP, Context, Decimal

from explorer.analysis.amounts import SCALES, amount_text
from explorer.analysis.measures import MEASURES
from explorer.graph.view import Cell

_IDS = re.compile(r"^(id|line|index|step|op|producer)$|_(id|op)$")


@functools.lru_cache(maxsize=4096, typed=True)
def filter_text(column: str, cell: Cell) -> str:
    """What a filter searches: the cell as shown and as its tooltip, and the column's name if the cell is True.

    >>> filter_text("nbytes", 1536).split("\\n"), filter_text("stop_gradient", True).split()
    (['1536', '1.5 kib'], ['true', 'stop_gradient', 'frozen'])
    """
    if cell is True:
        return "true\nstop_gradient\nfrozen" if column == "stop_gradient" else f"true\n{column.lower()}"
    if cell is None or isinstance(cell, str | bool):
        return "" if cell is None else str(cell).lower()
    return f"{_exact(cell)}\n{_shown(column, cell)}".lower()


def _exact(number: float) -> str:
    """As JavaScript's `String` writes it."""
    return format(Decimal(repr(number)).normalize(), "f" if 1e-6 <= abs(number) < 1e21 else "e") if number else "0"


def _shown(column: str, number: float) -> str:
    if unit := next((each.unit for each in MEASURES if column.removeprefix("own_") == each.name), None):
        return amount_text(number, unit)
    if "share" in column:
        return f"{(100 * number + 0.5) // 1:.0f}%"
    if column.endswith("peak_change"):
        return amount_text(number, "bytes")
    if unit := next((name for name in SCALES if name in column), None):
        return amount_text(number, unit)
    if _IDS.search(column):
        return ""
    if number == int(number) and abs(number) < 2**53:
        return f"{int(number):,}"
    if not 1e-3 <= abs(number) < 1e5:
        return f"{_rounded(number, 3):.2e}"
    rounded = _rounded(number, 4)
    if rounded != int(rounded):
        return f"{rounded.normalize():f}"
    return f"{rounded:.{3 - rounded.adjusted()}f}" if abs(rounded) < 1000 else f"{number:.1f}"


def _rounded(number: float, digits: int) -> Decimal:
    return Context(digits, ROUND_HALF_UP).create_decimal_from_float(number)
