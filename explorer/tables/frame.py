"""The one way that rows or columns become a DataFrame."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


class Column(NamedTuple):
    """A column's cells, with None for the unknown, and the pandas dtype that they get."""

    dtype: str
    cells: Sequence[Any]


def frame(columns: Mapping[str, str], rows: Iterable[Sequence[Any]], index: str | None = None) -> pd.DataFrame:
    """A table with these columns even when empty, and `<NA>` for each None.

    `columns` maps names to `Int64`, `Float64`, `boolean`, `string` or, for tuples, `object`. `index` names the row
    numbers.
    """
    return frame_of(columns_of(columns, rows), index)


def columns_of(dtypes: Mapping[str, str], rows: Iterable[Sequence[Any]]) -> dict[str, Column]:
    """Rows as columns of these names and dtypes."""
    cells = list(zip(*rows, strict=True)) or [()] * len(dtypes)
    return {name: Column(dtype, own) for (name, dtype), own in zip(dtypes.items(), cells, strict=True)}


def frame_of(columns: Mapping[str, Column], index: str | None = None) -> pd.DataFrame:
    """As `frame`, from columns."""
    return pd.DataFrame({name: _series(*column) for name, column in columns.items()}).rename_axis(index)


def _series(dtype: str, cells: Sequence[Any]) -> "pd.Series[Any]":
    missing = cells.count(None)
    if missing == len(cells):  # pandas would convert the missing cells one by one, which is slow.
        return pd.Series(pd.NA, index=range(missing), dtype=dtype)
    try:
        if dtype == "Int64":  # NumPy converts integers several times faster than pandas does.
            numbers = np.array([cell or 0 for cell in cells] if missing else cells, np.int64)
            mask = np.array([cell is None for cell in cells]) if missing else np.zeros(len(cells), bool)
            return pd.Series(pd.arrays.IntegerArray(numbers, mask))
    except OverflowError:  # the FLOPs of a large enough model on the meta device
        dtype = "object"
    return pd.Series([pd.NA if cell is None else cell for cell in cells] if missing else cells, dtype=dtype)
