"""Turns the user's Series into a value for each box."""

from collections import defaultdict
from numbers import Integral
from typing import Any

import pandas as pd

from explorer.analysis.view import View
from explorer.graph.errors import ExplorerTypeError, ExplorerValueError
from explorer.graph.messages import Overlay


def overlay(view: View, series: object) -> Overlay:
    """A box gets the sum of the numbers inside it, or the category if all that is inside it has the same one."""
    if not isinstance(series, pd.Series):
        raise ExplorerTypeError(
            f"colouring must be a pandas Series indexed by operator id or module path, not a {type(series).__name__}."
        )
    title = "Series" if series.name is None else str(series.name)
    known = series[series.index.get_level_values(0).notna()].dropna().infer_objects()
    if pd.api.types.is_any_real_numeric_dtype(known):
        totals: Any = known.groupby(level=0, sort=False).sum().to_dict()
        return Overlay(title, dict(view.overlay(totals)))
    return Overlay(title, dict(_categories(view, known)))


def _categories(view: View, series: "pd.Series[Any]") -> dict[str, str]:
    own: dict[str, str] = {}
    inside: defaultdict[str, set[str]] = defaultdict(set)
    for name, category in zip(series.index.get_level_values(0), series, strict=True):
        if isinstance(name, Integral):
            key = view.key_of_op(int(name)) if 0 <= int(name) < len(view.graph.ops) else None
        else:
            key = view.key_of_module(str(name))
        if key is not None and key not in own:  # a box takes the category of its first operator
            own[key] = str(category)
            for box in view.tree.by_key[key].lineage():
                inside[box.key].add(own[key])
    if len(series) and not own:
        raise ExplorerValueError(f"`{series.index[0]}` is neither an operator id nor a module of this trace.")
    return {key: min(found) for key, found in inside.items() if len(found) == 1} | own
