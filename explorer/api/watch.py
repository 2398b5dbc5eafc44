"""The recorder that `Model.watch` gives."""

import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from explorer.graph.inventory import HistoryRow
from explorer.runtime.models.watching import Watcher

if TYPE_CHECKING:
    import pandas as pd

_REDRAW_SECONDS = 0.5
_REDRAW_SHARE = 0.05  # the largest part of the loop's time that redrawing may take


class Watch:
    """Notes each parameter's gradient norm and update-to-weight ratio, once per `step()`.

    >>> import torch, explorer
    >>> layer = torch.nn.Linear(1, 1, bias=False)
    >>> model = explorer.Model(layer).set_parameters({"weight": [[2.0]]})
    >>> watch = model.watch()
    >>> layer(torch.ones(1)).backward()
    >>> torch.optim.SGD(layer.parameters(), lr=0.5).step()
    >>> watch.step()
    >>> watch.history()
       step    name  grad_norm  update_ratio  grad_finite
    0     1  weight        1.0          0.25         True
    """

    def __init__(self, watcher: Watcher, redraw: Callable[[], None]) -> None:
        self._watcher, self._redraw = watcher, redraw
        self._next_redraw, self._has_warned = 0.0, False

    def step(self) -> None:
        """Call this after `optimizer.step()`, and before the gradients are cleared."""
        if not self._watcher.step():
            self._warn_of_cleared_gradients()
        if (start := time.monotonic()) >= self._next_redraw:
            self._redraw()
            self._next_redraw = start + max(_REDRAW_SECONDS, (time.monotonic() - start) / _REDRAW_SHARE)

    def history(self) -> "pd.DataFrame":
        """A row for each parameter at each step kept. Steps count from 1."""
        from explorer.tables.model import table

        rows = self._watcher.rows()
        if any(row.update_ratio for row in rows) and all(not row.grad_norm for row in rows):
            self._warn_of_cleared_gradients()
        return table(HistoryRow, rows)

    def _warn_of_cleared_gradients(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            advice = "Call watch.step() after optimizer.step() and before zero_grad()."
            warnings.warn(f"The gradients were all missing or zero when the watch looked. {advice}", stacklevel=3)
