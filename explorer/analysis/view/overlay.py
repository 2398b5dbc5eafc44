"""Spreads the user's own amounts over the boxes."""

import math
from collections.abc import Mapping
from numbers import Integral

from explorer.analysis.measures import RangeSums
from explorer.analysis.view.box import Box
from explorer.analysis.view.hierarchy import Hierarchy
from explorer.graph.errors import ExplorerValueError


def spread(
    tree: Hierarchy, modules: Mapping[str, Box], amounts: Mapping[int, float] | Mapping[str, float]
) -> dict[str, float]:
    """An amount by key, from amounts by operator id or by module path. What is not finite counts as unknown."""
    known = {name: float(amount) for name, amount in amounts.items() if math.isfinite(amount)}
    ids = range(len(tree.graph.ops))
    if by_op := {int(name): known[name] for name in known if isinstance(name, Integral) and int(name) in ids}:
        totals = RangeSums(len(tree.boxes), tree.op_positions[list(by_op)], list(by_op.values()))
        return {box.key: total for box in tree.boxes if (total := totals.total(box.index, box.end)) is not None}
    by_module = {name: amount for name, amount in known.items() if isinstance(name, str) and name in modules}
    if known and not by_module:
        raise ExplorerValueError(
            f"`{next(iter(known))}` is neither an operator id nor a module of this trace. "
            "Index the values like `ops()`, or by the `module` column of `modules()`."
        )
    return _from_modules(tree, modules, by_module)


def _from_modules(tree: Hierarchy, modules: Mapping[str, Box], amounts: Mapping[str, float]) -> dict[str, float]:
    """Each call of a module shows its amount, but only the first adds it to the boxes around it."""
    shown: dict[str, float] = {}
    counted: dict[Box, float] = {}
    for box in reversed(tree.boxes):
        path = tree.module_of(box) if box.kind == "module" and box.phase == "forward" else None
        if path is not None and path in amounts:
            shown[box.key] = amounts[path]
            if modules[path] is box:
                counted[box] = amounts[path]
        elif inside := [counted[child] for child in box.children if child in counted]:
            shown[box.key] = counted[box] = sum(inside)
    return shown
