"""What each call of a module did."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from explorer.analysis.arrays import Ids, arrays_of, id_array, mask, running_counts
from explorer.analysis.measures import MEASURES, Measure, MostHeld, Sum
from explorer.graph.inventory import under_each_module
from explorer.graph.model import Call, Graph


class ModuleCall(NamedTuple):
    """One forward call of a module.

    Module calls are numbered so that those inside a call directly follow it. This call has the number `start`, and
    those inside it have the numbers up to, but without, `end`.
    """

    call: Call
    depth: int
    start: int
    end: int


def known_flops(graph: Graph, ops: Sequence[int]) -> int | None:
    """The sum of the FLOPs that are known; None, not 0, where all the work lacks a formula."""
    flops = [graph.ops[op].flops for op in ops]
    return sum(filter(None, flops)) or (None if None in flops else 0)


def module_calls(graph: Graph) -> list[int]:
    """The forward calls of modules, in the order they began."""
    return [index for index, call in enumerate(graph.calls) if call.kind == "module" and call.phase == "forward"]


class ModuleCalls:
    """The first `count` forward calls of modules, or all of them, as `rows`, and the amounts of each."""

    def __init__(self, graph: Graph, count: int | None = None) -> None:
        self._graph = graph
        paths: list[tuple[int, ...]] = []  # for each call, the forward module calls around it, itself included
        for index, call in enumerate(graph.calls):
            outer = () if call.parent is None or call.phase != "forward" else paths[call.parent]
            paths.append((*outer, index) if call.kind == "module" and call.phase == "forward" else outer)
        starts = {path: position for position, path in enumerate(sorted(set(paths)))}  # each before those inside it
        ends = {index: position + 1 for path, position in starts.items() for index in path}
        of_call = [starts[path] for path in paths]
        self._positions, self._size = id_array(of_call)[arrays_of(graph).call], len(starts)
        self.rows = [
            ModuleCall(graph.calls[index], len(paths[index]) - 1, of_call[index], ends[index])
            for index in sorted(ends)[:count]
        ]

    def op_counts(self) -> list[int]:
        """How many operators ran inside each call."""
        return self._count(self._positions)

    def measures(self) -> dict[str, tuple[Measure, list[float | None]]]:
        """Each measure's amounts by column name. A peak also has `own_<name>`, without the modules inside."""
        columns = {}
        for measure in MEASURES:
            total = measure.total.over(self._graph, self._positions, self._size)
            amounts = [total(row.start, row.end) for row in self.rows]
            if isinstance(measure.total, Sum) and not measure.needs:  # 0 must mean no work, not uncounted work
                is_unknown = mask([amount is None for amount in measure.total.amounts(self._graph)])
                unknown = self._count(self._positions[is_unknown])
                amounts = [amount or (None if count else 0) for amount, count in zip(amounts, unknown, strict=True)]
            columns[measure.name] = measure, amounts
            if isinstance(measure.total, MostHeld):
                columns[f"own_{measure.name}"] = measure, [total(row.start, row.start + 1) for row in self.rows]
        return columns

    def _count(self, positions: Ids) -> list[int]:
        """For each row, how many of `positions` lie inside its call."""
        before = running_counts(positions, self._size)
        return [before[row.end] - before[row.start] for row in self.rows]


def parameters_by_module(graph: Graph) -> Counter[str | None]:
    """Elements under each module path. A tied weight counts once in a module that holds it twice."""
    parameters = (state for state in graph.states if state.role == "parameter")
    below = under_each_module(((s.name, *s.tied_to), s.alias_of or s.name, s.numel or 0) for s in parameters)
    return Counter({path: sum(sizes.values()) for path, sizes in below.items() if path})


def names_by_memory(graph: Graph) -> dict[str, list[str]]:
    """For each state that is no alias of another, all the names that lead to its memory."""
    names: dict[str, list[str]] = {}
    for state in graph.states:
        names.setdefault(state.alias_of or state.name, []).extend((state.name, *state.tied_to))
    return names
