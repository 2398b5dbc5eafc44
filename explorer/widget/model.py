"""The widget of a live model's tables."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import pandas as pd

from explorer.graph import messages
from explorer.tables.sheet import Sheet
from explorer.widget.base import Widget
from explorer.widget.budget import OUTPUT_BYTES, heads, pack_tables, stored_size

SUMMARY_ROWS = 12


class ModelWidget(Widget):
    """Tables that are read again after each cell, and on `refresh()`.

    >>> widget = ModelWidget("model", lambda: {"parameters": pd.DataFrame({"name": ["weight"], "numel": [8]})})
    >>> print(widget._repr_mimebundle_()[0]["text/plain"])
    model: parameters (1)
      name  numel
    weight      8
    """

    _kind = "model"

    def __init__(
        self,
        title: str,
        tables: Callable[[], Mapping[str, pd.DataFrame]],
        has_variable: Callable[[], bool] = lambda: False,
    ) -> None:
        """`has_variable` tells whether a variable of the notebook is bound to the model."""
        self._title, self._read = title, tables
        self._has_variable, self._had_variable = has_variable, has_variable()
        self._frames: Mapping[str, pd.DataFrame] = {}
        super().__init__(title, "")
        self._set_frames(tables())

    def refresh(self) -> None:
        """Read the tables now, and send them to the open views if they have changed."""
        if self._set_frames(self._read()) and self.comm is not None:
            packed = self._content()
            fits = len(packed) + stored_size(self._summary) <= OUTPUT_BYTES
            self.send(msgspec.to_builtins(messages.Content(packed, None if fits else self._content_for_output())))

    def _catch_up(self) -> None:
        had_variable, self._had_variable = self._had_variable, self._has_variable()
        if had_variable and not self._had_variable:  # the variable now holds another model, so this view would mislead
            self._release()
        else:
            self.refresh()

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        self._had_variable = False  # whoever shows it again still holds the model
        return super()._repr_mimebundle_(**kwargs)

    def _set_frames(self, frames: Mapping[str, pd.DataFrame]) -> bool:
        """Stores the tables and their text summary, and tells whether they changed."""
        old, self._frames = self._frames, frames
        if old.keys() == frames.keys() and all(frame.equals(old[name]) for name, frame in frames.items()):
            return False
        sizes = ", ".join(f"{name} ({len(frame):,})" for name, frame in frames.items())
        lines = [f"{self._title}: {sizes}"]
        first = next(iter(frames.values()), None)
        if first is not None and len(first):
            lines.append(first.to_string(index=False, max_rows=SUMMARY_ROWS, max_cols=6))
        self._summary = "\n".join(lines)
        return True

    def _packed(self, budget: int) -> str:
        sheets = {name: Sheet(frame) for name, frame in self._frames.items()}
        return pack_tables(heads(sheets, budget, max(map(len, sheets.values()), default=0)))

    def _content(self) -> str:
        return pack_tables((name, Sheet(frame).head()) for name, frame in self._frames.items())
