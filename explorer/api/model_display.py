"""The widgets of live models, and the watches whose history they draw.

Both are looked up by the module's id. `%explore net` makes a new Model, and its widget should still draw a watch
that was started on another Model of the same module.
"""

import functools
import weakref
from collections.abc import Iterator, Mapping
from itertools import starmap
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import astuple
from torch import Tensor, nn

from explorer.graph.inventory import HistoryRow
from explorer.runtime._torch import script
from explorer.runtime.core import notebook
from explorer.runtime.core.sizes import nbytes
from explorer.runtime.models import members
from explorer.runtime.models.watching import Watcher

if TYPE_CHECKING:
    import pandas as pd

    from explorer.widget.model import ModelWidget

_HISTORY_ROWS = 20_000
_STATE_DICT_COLUMNS = {
    "name": "string",
    "shape": "object",
    "dtype": "string",
    "device": "string",
    "numel": "Int64",
    "nbytes": "Int64",
}
_watchers: weakref.WeakValueDictionary[int, Watcher] = weakref.WeakValueDictionary()  # by the module's id
_widgets: "weakref.WeakKeyDictionary[ModelWidget, int]" = weakref.WeakKeyDictionary()  # to the module's id


class TableSource(Protocol):
    """What a widget needs of a `Model`."""

    module: nn.Module

    def _tables(self) -> dict[str, "pd.DataFrame"]: ...


def new_widget(model: TableSource) -> "ModelWidget":
    """A widget of a model's tables."""
    from explorer.widget.model import ModelWidget

    title = script.type_name(members.unwrapped(model.module))
    widget = ModelWidget(title, functools.partial(_tables, model), lambda: bool(notebook.names_bound_to(model.module)))
    _widgets[widget] = id(model.module)
    return widget


def state_dict_widget(state: object) -> "ModelWidget | None":
    """A widget of the tensors in a state dict, or in a checkpoint that holds some. None for anything else."""
    from explorer.tables.frame import frame
    from explorer.widget.model import ModelWidget

    def tables() -> dict[str, "pd.DataFrame"]:
        return {"parameters": frame(_STATE_DICT_COLUMNS, starmap(_state_dict_row, _tensors_in(state)))}

    return ModelWidget("state dict", tables) if next(_tensors_in(state), None) else None


def _state_dict_row(name: str, tensor: Tensor) -> tuple[object, ...]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return name, tuple(tensor.shape), dtype, str(tensor.device), tensor.numel(), nbytes(tensor)


def _tensors_in(state: object, prefix: str = "", depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested dicts, with their keys joined by dots."""
    if not isinstance(state, Mapping) or depth == 0:
        return
    for key, value in state.items():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            yield f"{prefix}{key}", value
        yield from _tensors_in(value, f"{prefix}{key}.", depth - 1)


def draw_history(module: nn.Module, watcher: Watcher) -> None:
    """Have a module's widgets draw this watcher's history from now on."""
    _watchers[id(module)] = watcher


def redraw(module: nn.Module) -> None:
    """Refresh a module's widgets, if they are connected to a browser."""
    for widget, shown in list(_widgets.items()):
        if shown == id(module) and widget.comm is not None:
            widget.refresh()


def _tables(model: TableSource) -> dict[str, "pd.DataFrame"]:
    tables = model._tables()
    shown = {name: full.dropna(axis="columns", how="all") if len(full) else full for name, full in tables.items()}
    if watcher := _watchers.get(id(model.module)):
        steps = max(2, _HISTORY_ROWS // max(1, len(tables["parameters"])))
        shown["history"] = _history(watcher.rows(steps))
    return shown


def _history(rows: list[HistoryRow]) -> "pd.DataFrame":
    """The latest step first, since an output that is too large keeps a table's first rows."""
    from explorer.tables.frame import frame

    # In a Float64 column, pandas would turn a NaN into the `<NA>` of a parameter that has no gradient.
    columns = dict.fromkeys(HistoryRow.__struct_fields__, "object")
    return frame(columns, map(astuple, sorted(rows, key=lambda row: -row.step)))
