"""The widget of two traces side by side."""

import graphviz

from explorer.analysis.comparison import Diff, ValueDiff
from explorer.render import picture
from explorer.render.snapshot import contrast, pack
from explorer.widget.base import Widget


class ComparisonWidget(Widget):
    """Two graphs with their differences. Its output holds all that it shows, so it needs no kernel once drawn."""

    _kind = "comparison"

    def __init__(self, diff: Diff | ValueDiff, title: str, summary: str) -> None:
        self._diff = diff
        self._packed_by_budget: dict[int, str] = {}  # a comparison never changes, and each view asks for it again
        super().__init__(title, summary)

    def _digraph(self) -> graphviz.Digraph:
        return picture.side_by_side(contrast(self._diff, budget=0))

    def _packed(self, budget: int) -> str:
        if budget not in self._packed_by_budget:
            self._packed_by_budget[budget] = pack(contrast(self._diff, budget=budget))
        return self._packed_by_budget[budget]
