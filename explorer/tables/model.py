"""A live model's rows as DataFrames."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args

import pandas as pd
from msgspec import structs

from explorer.graph.model import Record
from explorer.tables.frame import frame

Row = TypeVar("Row", bound=Record)
_DTYPES: dict[object, str] = {int: "Int64", float: "Float64", bool: "boolean", str: "string"}


def table(kind: type[Row], rows: Iterable[Row]) -> pd.DataFrame:
    """A column for each field of `kind`."""
    return frame(_columns(kind), map(structs.astuple, rows))


def from_columns(kind: type[Record], columns: Mapping[str, Sequence[Any]]) -> pd.DataFrame:
    """Like `table`, for rows that are too many to be worth making."""
    return pd.DataFrame({name: _column(columns[name], dtype) for name, dtype in _columns(kind).items()})


def _column(cells: Sequence[Any], dtype: str) -> "pd.Series[Any]":
    missing = cells.count(None)
    if missing == len(cells):  # pandas converts missing cells one by one.
        return pd.Series(pd.NA, index=range(missing), dtype=dtype)
    return pd.Series([pd.NA if cell is None else cell for cell in cells] if missing else cells, dtype=dtype)


@cache
def _columns(kind: type[Record]) -> dict[str, str]:
    return {
        field.name: _DTYPES.get(get_args(field.type)[0] if isinstance(field.type, UnionType) else field.type, "object")
        for field in structs.fields(kind)
    }
