"""What `torch.compile` could not capture, or captured more than once. Only a trace with `compile=True` knows."""

from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis.compilation import breaks
from explorer.analysis.findings import wording
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.graph.findings import FindingKind, Report
from explorer.graph.flow import module_of
from explorer.graph.model import CompilerEvent, Graph


def _events(graph: Graph, kind: str) -> list[CompilerEvent]:
    return [event for event in graph.compilation.events if event.kind == kind] if graph.compilation else []


@check(FindingKind("graph_break", "info", "With `--compile`: Dynamo ends a graph at this line.", topic="speed"))
def graph_break(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    first = {(event.site, event.reason): op for event, op in reversed(breaks(graph))}
    for (site, reason), op in sorted(first.items(), key=lambda entry: entry[1] or 0):
        module = None if op is None else module_of(graph, op)
        message = f"The compiled graph breaks{wording.at_line(graph, site)}. {_sentence(reason)}"
        yield Report(message, op=op, module=module, site=site)


@check(
    FindingKind(
        "not_compiled",
        "info",
        "With `--compile`: code runs eagerly.",
        topic="speed",
        causes={"nothing": "Dynamo captured no graph at all.", "skipped": "Dynamo gave up on a whole function."},
    )
)
def not_compiled(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    skips = dict.fromkeys(_events(graph, "skip"))
    for event in skips:
        message = f"Dynamo gave up on a function{wording.at_line(graph, event.site)}, which runs eagerly."
        yield Report(f"{message} {_sentence(event.reason)}", None, "skipped", site=event.site)
    if graph.compilation and not graph.compilation.graphs and not skips:
        yield Report(
            "Nothing was compiled. --compile shows what `torch.compile` does with the code that it wraps, so call a "
            "compiled model or function, as in `torch.compile(model)(batch)`.",
            cause="nothing",
        )


@check(
    FindingKind(
        "recompiled", "info", "With `--compile`: a guard failed, so Dynamo compiled a function again.", topic="speed"
    )
)
def recompiled(facts: GraphFacts) -> Iterator[Report]:
    guards: dict[int | None, list[str]] = defaultdict(list)
    for event in _events(facts.graph, "recompile"):
        guards[event.site].append(event.reason)
    for site, failed in guards.items():
        listed = "; ".join(f"`{guard}`" for guard in list(dict.fromkeys(failed))[:3])
        message = f"The code{wording.at_line(facts.graph, site)} was recompiled {wording.times(len(failed))}"
        yield Report(f"{message}, because a guard failed: {listed}.", failed[0], site=site)


def _sentence(reason: str) -> str:
    return f"{reason.rstrip('. ')}."
