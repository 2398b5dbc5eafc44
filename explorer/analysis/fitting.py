"""Finds the largest size at which a run's peak stays within a limit, in few runs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from explorer.analysis.memory import usage
from explorer.analysis.peak import in_later_steps, peaks
from explorer.graph.errors import ExplorerValueError
from explorer.graph.model import Graph

_Curve = np.ndarray[Any, np.dtype[np.float64]]  # the bytes alive at each operator
_LARGEST = 2**40
_CAUTIOUS = 64  # the largest size of a second run, since the number of operators may turn out to grow with the size
_MOST_OPS = 100_000
_MOST_GUESSES = 8  # after this many runs, the search halves the interval instead


class Fit(NamedTuple):
    """The largest `size` that fits, or 0, and the `graph` of that run or else of the smallest one."""

    size: int
    graph: Graph
    graph_size: int
    peak: int
    error: Exception | None  # what the next size raised, if that and not memory is the limit


class SizeSearch:
    """The bytes at each operator are a polynomial of the size, so a few runs tell where to run next.

    The answer is always a size that was run. The one after it is run too, unless the bytes are known to be linear.
    """

    def __init__(self, limit: int, name: str) -> None:
        self._limit, self._name = limit, name
        self._is_linear = self._has_fixed_length = False

    def largest(self, run: Callable[[int], Graph], size: int, graph: Graph) -> Fit:
        """Search onwards from the `graph` of a run at `size`."""
        curves: dict[int, _Curve] = {}
        fixed = _curve(graph, fixed_only=True)
        best = smallest = Fit(0, graph, size, 0, None)
        too_large: float = math.inf
        error = None
        outcome: Graph | Exception = graph
        while True:
            if isinstance(outcome, Exception):
                too_large, error = size, outcome
            else:
                self._add(curves, size, _curve(outcome))
                found = Fit(size, outcome, size, int(curves[size].max()), None)
                if found.peak <= self._limit:
                    best = found
                else:
                    too_large, error, smallest = size, None, found._replace(size=0)
            guess = self._guess(curves if len(curves) > 1 else {0: fixed} | curves)
            is_exact = self._is_linear and len(curves) > 1 and _have_one_length(curves)
            if too_large == best.size + 1:
                return best._replace(error=error) if best.size else smallest
            if is_exact and best.size and guess <= best.size:
                return best
            if too_large < math.inf and (error or len(curves) > _MOST_GUESSES):
                guess = int(best.size + too_large) // 2
            size = int(min(max(guess, best.size + 1), too_large - 1))
            size = self._affordable(curves, size, best.size)
            try:
                outcome = run(size)
            except Exception as raised:  # a size can be too large for other reasons, such as a table of positions
                outcome = raised

    def _add(self, curves: dict[int, _Curve], size: int, curve: _Curve) -> None:
        """Adds a run's curve, and notes whether the number of operators is fixed, and whether the bytes are linear."""
        earlier = dict(list(curves.items())[-2:])
        curves[size] = curve
        if len(curves) > 1 and _have_one_length(curves):
            self._has_fixed_length = True
            if len(earlier) == 2:
                self._is_linear = bool(np.abs(_interpolate(earlier, size) - curve).max() < 1)

    def _guess(self, curves: dict[int, _Curve]) -> int:
        """The largest size that the latest curves predict to fit."""
        latest = dict(list(curves.items())[-2 if self._is_linear else -3 :])
        if not _have_one_length(latest):
            latest = {size: curve.max(keepdims=True) for size, curve in list(latest.items())[-2:]}
        low, high = 0, 1
        while high < _LARGEST and (high < min(latest) or _interpolate(latest, high).max() <= self._limit):
            high *= 2
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if _interpolate(latest, middle).max() <= self._limit else (low, middle)
        return low

    def _affordable(self, curves: dict[int, _Curve], size: int, fitting: int) -> int:
        """The size to run next: `size`, or less while its cost is unknown. It raises if that run would be too long."""
        if len(curves) == 1 and not self._has_fixed_length:
            return min(size, max(_CAUTIOUS, 2 * fitting))
        if size >= _LARGEST - 1:
            raise ExplorerValueError(f"The memory does not grow with `{self._name}`. Does the function use that input?")
        lengths = {at: np.array([float(len(curve))]) for at, curve in list(curves.items())[-2:]}
        if len(lengths) > 1 and _interpolate(lengths, size)[0] > max(_MOST_OPS, 2 * len(curves[max(curves)])):
            raise ExplorerValueError(
                f"About {size:,} should fit, but the code loops over `{self._name}`, and a run of that size is too "
                "long to confirm it. Name another dimension, or check one size with trace_meta."
            )
        return size


def _curve(graph: Graph, *, fixed_only: bool = False) -> _Curve:
    """The bytes along a step on the fullest device. The fixed ones are those that a size of 0 would still need."""
    spans = in_later_steps(graph, peaks(graph)[0].device) if peaks(graph) else []
    if fixed_only:
        varying = ("input", "activation", "temporary", "other")
        spans = [span for span in spans if span.role not in varying or graph.ops[span.start].phase == "optimizer"]
    return np.array(usage(spans, len(graph.ops)) or [0], dtype=np.float64)


def _have_one_length(curves: dict[int, _Curve]) -> bool:
    return len({len(curve) for curve in curves.values()}) == 1


def _interpolate(curves: dict[int, _Curve], size: int) -> _Curve:
    """The polynomial through the curves, at another size. Newton's form keeps whole numbers exact."""
    sizes, terms = list(curves), list(curves.values())
    for order in range(1, len(sizes)):
        for at in range(len(sizes) - 1, order - 1, -1):
            terms[at] = (terms[at] - terms[at - 1]) / (sizes[at] - sizes[at - order])
    total = terms[-1]
    for known, term in zip(sizes[-2::-1], terms[-2::-1], strict=True):
        total = total * float(size - known) + term
    return total
