"""Statistics for a trace that was recorded without them, from one replay. The checks then find the first bad value."""

import contextlib
from typing import NamedTuple

import torch
from msgspec.structs import replace

from explorer.graph.errors import ExplorerError
from explorer.graph.flow import parents
from explorer.graph.model import Graph
from explorer.runtime.assembly.recipes import Recipe
from explorer.runtime.core.statistics import StatsCollector
from explorer.runtime.replay.live import LiveTrace
from explorer.runtime.replay.wording import op_text


class Measured(NamedTuple):
    """A graph with the statistics of all that could be run again."""

    graph: Graph
    refusal: str | None  # why some operators could not be run, and so have no statistics


class _Replayable(NamedTuple):
    """The part of a trace that can still be run again."""

    leaves: dict[int, torch.Tensor]  # the captures that are as they were traced
    ops: set[int]
    values: set[int]
    refusals: list[str]  # why the rest cannot be run


def measure_by_replay(live: LiveTrace) -> Measured:
    """Run the recorded operators again, and measure each result as `stats=True` would have. `live` stays as it is."""
    graph, collector = live.graph, StatsCollector()
    if any(value.stats for value in graph.values):
        return Measured(graph, None)
    recipes = live.recipes
    leaves, ops, computable, refusals = _replayable(live)
    # A last version that only a write through a view made is read by no operator, so it has to be asked for.
    results = [*dict(graph.variables).values(), *(value for state in graph.states for value in state.values[-1:])]
    plan, workspaces = live.plan(computable.intersection(results), ops), _workspaces(graph, recipes)
    allocations = (graph.ops[op] for op in ops if recipes[op].operator.uninitialised)
    uninitialised = {graph.values[value].storage for op in allocations for value in op.outputs}

    def measure(index: int, tensor: torch.Tensor) -> None:
        value = graph.values[index]
        if value.storage not in workspaces and (value.version or value.storage not in uninitialised):
            collector.add(index, tensor, value.storage, value.version)

    for index, tensor in leaves.items():
        collector.add(index, tensor)
    try:
        live.run(plan, {leaf: leaves[leaf] for leaf in plan.leaves}, measure)
    except ExplorerError as refusal:
        refusals.append(str(refusal))
    stats = collector.finish()
    values = tuple(replace(value, stats=stats.get(index)) for index, value in enumerate(graph.values))
    return Measured(replace(graph, values=values), next(iter(refusals), None))


def _replayable(live: LiveTrace) -> _Replayable:
    graph, found = live.graph, _Replayable({}, set(), set(), [])
    lost: list[int] = []
    for index, value in enumerate(graph.values):  # an operator's inputs come before its outputs
        if value.producer is None:
            try:
                found.leaves.update(live.leaves(live.plan([index])))
                found.values.add(index)
            except ExplorerError:
                lost.append(index)
        elif live.recipes[value.producer].operator.collective:
            found.refusals.append(f"{op_text(graph, graph.ops[value.producer])} needs the other ranks.")
        elif found.values.issuperset(parents(graph, index)):
            found.ops.add(value.producer)
            found.values.add(index)
    return found._replace(refusals=[_why_lost(live, lost)]) if lost else found


def _why_lost(live: LiveTrace, captures: list[int]) -> str:
    """Names a capture that is lost. If a weight holds NaN by now, it adds that tracing again would not help."""
    values = live.graph.values
    reason = f"`{values[captures[0]].name}` is no longer as it was traced, and no copy of it was kept."
    collector = StatsCollector()
    for index in captures:
        with contextlib.suppress(ExplorerError):
            if values[index].role == "parameter":
                collector.add(index, live.value_or_current(index)[0])
    bad = next((index for index, stats in collector.finish().items() if stats and stats.nans), None)
    if bad is None:
        return reason
    return f"{reason} `{values[bad].name}` holds NaN now, so the model must be rebuilt or reloaded first."


def _workspaces(graph: Graph, recipes: list[Recipe]) -> set[int | None]:
    """The storages of kernels' workspaces, which hold no meaningful values."""
    given = {value.storage for value in graph.values if value.producer is None}
    return {
        graph.values[value].storage
        for op, recipe in zip(graph.ops, recipes, strict=True)
        if recipe.operator.first_workspace is not None
        for value, position in zip(op.outputs, op.results, strict=False)
        if position >= recipe.operator.first_workspace
    } - given
