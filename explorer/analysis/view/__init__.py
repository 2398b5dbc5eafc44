"""Everything between a `Graph` and what is drawn: one hierarchy of boxes, and a level and details for each."""

from explorer.analysis.view.view import View

__all__ = ["View"]
