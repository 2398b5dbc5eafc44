"""`wasted_save` and `unknown_saves`: tensors saved for backward that are never read, or that cannot be counted."""

from collections.abc import Iterator

from explorer.analysis.exclusions import is_unread
from explorer.analysis.findings import wording
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.saves import held
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.model import Graph, Save


@check(
    FindingKind(
        "wasted_save",
        "warning",
        "An `autograd.Function` saves a tensor that its `backward` never reads. `subject` is the class, and `cause` "
        "the tensor.",
        topic="memory",
        needs=("run",),
        causes=None,
    )
)
def wasted_save(facts: GraphFacts) -> Iterator[Report]:
    """One report for each tensor of each Function class that is saved and never read."""
    graph = facts.graph
    rules = {name: rule for name, rule in graph.rules if rule.unread}
    wasted: dict[tuple[str, str], list[Save]] = {}
    for save in graph.saves if rules else ():
        name = "" if save.call is None else graph.calls[save.call].name
        if name in rules and is_unread(rules[name], save):
            wasted.setdefault((name, save.name), []).append(save)
    for (function, name), saves in wasted.items():
        yield _wasted(graph, function, name, saves)


@check(
    FindingKind(
        "unknown_saves",
        "info",
        "An autograd node hides what it saves, so saved bytes are a lower bound.",
        topic="memory",
        needs=("run",),
    )
)
def unknown_saves(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    if unknown := held(graph).unknown:
        others = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
        message = (
            f"The autograd node of {wording.operator(graph, unknown[0])}{others} does not show what it keeps for "
            "backward, so saved bytes are a lower bound."
        )
        yield report_at(graph, unknown[0], message, graph.ops[unknown[0]].node)


def _wasted(graph: Graph, function: str, name: str, saves: list[Save]) -> Report:
    first = saves[0]
    assert first.call is not None
    call, calls = graph.calls[first.call], len({save.call for save in saves})
    values = [graph.values[value] for value in {save.value for save in saves}]
    nbytes = sum(value.nbytes or 0 for value in values)
    costs_nothing = all(value.role in ("parameter", "buffer") for value in values)
    module = f" in `{call.module}`" if call.module else ""
    over_calls = f" over {calls} calls" if calls > 1 else ""
    message = (
        f"`{function}`{module}{wording.at_line(graph, call.site)} keeps {wording.meta(graph, first.value)} as "
        f"`{name}`, and its `backward` never reads it: {nbytes:,} bytes{over_calls}. Stop saving it, or keep only its "
        "shape."
    )
    return Report(message, function, name, first.op, call.module, call.site, is_benign=costs_nothing)
