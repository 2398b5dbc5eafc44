"""The one way that rows become a DataFrame."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd


def frame(columns: Mapping[str, str], rows: Iterable[Sequence[Any]], index: str | None = None) -> pd.DataFrame:
    """A table with these columns even when empty, and `<NA>` for each None.

    `columns` maps names to `Int64`, `Float64`, `boolean`, `string` or, for tuples, `object`. `index` names the row
    numbers.
    """
    cells = list(zip(*rows, strict=True)) or [()] * len(columns)
    series = {name: _column(column, dtype) for (name, dtype), column in zip(columns.items(), cells, strict=True)}
    return pd.DataFrame(series).rename_axis(index)


def _column(cells: Sequence[Any], dtype: str) -> "pd.Series[Any]":
    known = [pd.NA if cell is None else cell for cell in cells]
    try:
        return pd.Series(known, dtype=dtype)
    except OverflowError:  # the FLOPs of a large enough model on the meta device
        return pd.Series(known, dtype=object)
