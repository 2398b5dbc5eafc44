"""A live model's rows as DataFrames."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from types import UnionType
from typing import Any, get_args

import pandas as pd
from msgspec import structs

from explorer.graph.inventory import StatsRow, TensorRow
from explorer.graph.model import Record
from explorer.tables.frame import Column, frame, frame_of

_DTYPES: dict[object, str] = {int: "Int64", float: "Float64", bool: "boolean", str: "string"}
_OMITTED_COLUMNS = {
    "parameter": ("persistent",),
    "buffer": ("has_grad", "grad_bytes", "in_optimizer", "optimizer_bytes", "lr"),
}


def table(kind: type[Record], rows: Iterable[Record]) -> pd.DataFrame:
    """A column for each field of `kind`."""
    return frame(_columns(kind), map(structs.astuple, rows))


def tensor_table(
    kind: str, columns: Mapping[str, Sequence[Any]], stats: Sequence[tuple[StatsRow, StatsRow]] | None
) -> pd.DataFrame:
    """The parameters or the buffers. They are passed by column, which is faster for large models.

    `stats` has those of each tensor and of its gradient.
    """
    dtypes = {name: dtype for name, dtype in _columns(TensorRow).items() if name not in _OMITTED_COLUMNS[kind]}
    found = frame_of({name: Column(dtype, columns[name]) for name, dtype in dtypes.items()})
    if stats is not None:
        found = found.join(table(StatsRow, (own for own, _ in stats)))
        if kind == "parameter":
            found = found.join(table(StatsRow, (gradient for _, gradient in stats)).add_prefix("grad_"))
    return found


@cache
def _columns(kind: type[Record]) -> dict[str, str]:
    return {
        field.name: _DTYPES.get(get_args(field.type)[0] if isinstance(field.type, UnionType) else field.type, "object")
        for field in structs.fields(kind)
    }
