"""Fills in the facts that an older file lacks, from the names and source text that it has instead."""

import re

from msgspec.structs import replace

from explorer.graph.causes import classified
from explorer.graph.model import Action, Call, Graph

_PARTIAL = re.compile(r"backward\([^#]*\binputs\b")


def upgraded(graph: Graph, minor_version: int) -> Graph:
    """The graph of a file of that minor version, with the facts that were added to the format since."""
    if minor_version < 1:
        graph = _to_version_1(graph)
    if minor_version < 3:
        graph = _to_version_3(graph)
    return graph


def _to_version_3(graph: Graph) -> Graph:
    """The graph with `Call.samples` and `Call.is_raise`."""
    calls = list(graph.calls)
    for index, call in enumerate(calls):
        if call.kind == "call" and call.name.endswith(".sample"):
            calls[index] = replace(call, samples=True)
        elif call.kind == "call" and call.name == "raise":
            calls[index] = replace(call, is_raise=True)
    return replace(graph, calls=tuple(calls))


def _to_version_1(graph: Graph) -> Graph:
    """The graph with `Call.action`, `Capture.has_history` and `Failure.cause`."""
    calls = tuple(replace(call, action=_action(graph, call)) for call in graph.calls)
    with_history = {item.subject for item in graph.findings if item.kind == "earlier_graph"}
    captures = tuple(replace(capture, has_history=capture.name in with_history) for capture in graph.captures)
    return replace(graph, calls=calls, captures=captures, failure=graph.failure and classified(graph.failure))


def _action(graph: Graph, call: Call) -> Action | None:
    parent = graph.calls[call.parent or 0]
    if call.phase == "optimizer" and parent.phase != "optimizer":
        return "zero_grad" if "zero_grad" in call.name else "step"
    if call.phase == "backward" and parent.phase != "backward":
        text = "" if call.site is None else graph.sites[call.site].text
        return "partial_backward" if "backward" not in call.name or _PARTIAL.search(text) else "backward"
    return "functional_call" if call.kind == "module" and parent.name.endswith("functional_call") else None
