"""Memory that grows from step to step, and the variable that holds it."""

import bisect
from collections import Counter, defaultdict
from typing import NamedTuple

from explorer.analysis.caching import per_graph
from explorer.analysis.lifetimes import Lifetime, lifetimes
from explorer.analysis.saves import held, is_differentiable
from explorer.graph.flow import user_site
from explorer.graph.model import Graph

_FEWEST_STEPS = 3  # the first step fills caches, and the last one's tensors are still in their variables


class Growth(NamedTuple):
    """Storages that earlier steps made and that are still alive at the end, largest first."""

    holder: str | None
    spans: list[Lifetime]
    bytes_per_step: int
    saved_bytes: int  # of all the spans, the bytes that only a kept autograd graph holds
    is_attached: bool  # the holder's tensors require a gradient


@per_graph
def growth(graph: Graph) -> list[Growth]:
    """What each variable piles up, most first."""
    if graph.memory is None or len(graph.steps) < _FEWEST_STEPS:
        return []
    ends = [step.end for step in graph.steps]
    series = _left_behind(graph, ends)
    direct, through_graph = _holders(graph) if series else ({}, {})
    by_holder: defaultdict[str | None, list[Lifetime]] = defaultdict(list)
    for spans in series:
        steps = {
            (name, bisect.bisect_right(ends, span.start))
            for span in spans
            for name in direct.get(span.storage) or through_graph.get(span.storage) or ()
        }
        counts = Counter(name for name, _ in sorted(steps)).most_common(1)
        if not counts:
            by_holder[None] += spans
        elif counts[0][1] > 1:  # otherwise each step's storage has a variable of its own, as in a Siamese network
            by_holder[counts[0][0]] += spans
    attached = {name for name, value in graph.memory.holders if graph.values[value].stop_gradient is False}
    saved = {graph.values[save.value].storage for save in held(graph).saves if save.released is None}
    found = [
        Growth(
            holder,
            sorted(spans, key=lambda span: -span.nbytes),
            _per_step(spans, ends),
            sum(span.nbytes for span in spans if span.storage in saved and span.storage not in direct),
            holder in attached,
        )
        for holder, spans in by_holder.items()
    ]
    return sorted(found, key=lambda each: -each.bytes_per_step)


def _per_step(spans: list[Lifetime], ends: list[int]) -> int:
    """The mean bytes left by a step, from the first step that left any of `spans` until the last step but one."""
    first = bisect.bisect_right(ends, min(span.start for span in spans))
    return sum(span.nbytes for span in spans) // (len(ends) - 1 - first)


def _left_behind(graph: Graph, ends: list[int]) -> list[list[Lifetime]]:
    """For each place in the code that has left storages behind in several steps before the last, those storages."""
    left: defaultdict[object, list[Lifetime]] = defaultdict(list)
    bounded = set()  # the places whose old storages are let go in the end, as by a `deque` with a `maxlen`
    for span in lifetimes(graph):
        if not span.is_made or span.role in ("parameter", "buffer", "optimizer_state") or span.start >= ends[-2]:
            continue
        step, op = bisect.bisect_right(ends, span.start), graph.ops[span.start]
        if span.end == ends[-1] or span.end > ends[step + 1]:
            place = op.name, op.site, user_site(graph, span.start), graph.calls[op.call].module
            if span.end == ends[-1]:
                left[place].append(span)
            else:
                bounded.add(place)
    return [
        spans
        for place, spans in left.items()
        if place not in bounded and len({bisect.bisect_right(ends, span.start) for span in spans}) > 1
    ]


def _holders(graph: Graph) -> tuple[dict[int | None, frozenset[str]], dict[int | None, frozenset[str]]]:
    """By storage: the variables that hold it directly, and the variables whose tensors' autograd graphs hold it."""
    assert graph.memory is not None
    nobody = frozenset[str]()
    direct: defaultdict[int | None, frozenset[str]] = defaultdict(frozenset)
    reaching: defaultdict[int, frozenset[str]] = defaultdict(frozenset)  # by value
    for name, value in graph.memory.holders:
        direct[graph.values[value].storage] |= {name}
        if graph.values[value].stop_gradient is False:
            reaching[value] |= {name}
    of_op: dict[int, frozenset[str]] = {}
    for index in range(len(graph.ops) - 1, -1, -1):
        op = graph.ops[index]
        if is_differentiable(graph, op) or op.grad_mode == "function":
            of_op[index] = names = nobody.union(*(reaching.get(value, nobody) for value in op.outputs))
            for value in op.inputs if names else ():
                reaching[value] |= names
    through_graph: defaultdict[int | None, frozenset[str]] = defaultdict(frozenset)
    for save in held(graph).saves:
        if save.released is None:
            through_graph[graph.values[save.value].storage] |= of_op.get(save.op, nobody)
    return direct, through_graph
