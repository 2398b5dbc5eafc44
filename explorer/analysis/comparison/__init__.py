"""What differs between two traces.

`Diff` compares by structure. It pairs boxes (`alignment`), lists how paired boxes differ (`summary`), compares the
statistics of their tensors (`mismatches`), and names the box that caused the first difference (`divergence`).

`ValueDiff` compares by value. It lists each forward pass's tensors (`forward_pass`), pairs those that hold the same
numbers (`pairing`), and finds the place after which the results never agree again (`by_value`).

The user's traces a and b are called left and right here. An argument named `which` is 0 for left and 1 for right.
"""

from explorer.analysis.comparison.diff import Diff, DiffRow
from explorer.analysis.comparison.value_diff import ValueDiff

__all__ = ["Diff", "DiffRow", "ValueDiff"]
