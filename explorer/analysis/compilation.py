"""Where in a trace Dynamo's graphs break."""

from explorer.graph.model import CompilerEvent, Graph


def breaks(graph: Graph) -> list[tuple[CompilerEvent, int | None]]:
    """Each break, and the operator to mark: the one that Dynamo could not capture, or else the last one before."""
    ends: dict[int | None, int] = {}  # the last operator of each graph's first run
    for index, op in enumerate(graph.ops if graph.compilation else ()):
        if op.graph is not None and ends.get(op.graph, index - 1) == index - 1:
            ends[op.graph] = index

    def marked(event: CompilerEvent) -> int | None:
        if (last := ends.get(event.graph)) is None or last + 1 == len(graph.ops):
            return last
        following = graph.ops[last + 1]
        is_uncaptured = following.graph is None and event.site in (following.site, following.user_site)
        return last + 1 if is_uncaptured else last

    events = graph.compilation.events if graph.compilation else ()
    return [(event, marked(event)) for event in events if event.kind == "break"]
