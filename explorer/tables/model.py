"""A live model's rows as DataFrames."""

from collections.abc import Iterable
from functools import cache
from types import UnionType
from typing import TypeVar, get_args

import pandas as pd
from msgspec import structs

from explorer.graph.model import Record
from explorer.tables.frame import frame

Row = TypeVar("Row", bound=Record)
_DTYPES: dict[object, str] = {int: "Int64", float: "Float64", bool: "boolean", str: "string"}


def table(kind: type[Row], rows: Iterable[Row]) -> pd.DataFrame:
    """A column for each field of `kind`."""
    return frame(_columns(kind), map(structs.astuple, rows))


@cache
def _columns(kind: type[Record]) -> dict[str, str]:
    return {
        field.name: _DTYPES.get(get_args(field.type)[0] if isinstance(field.type, UnionType) else field.type, "object")
        for field in structs.fields(kind)
    }
