"""Which checks a trace passed, and which could not be made and why. Without this, no findings would mean nothing."""

from collections import defaultdict
from collections.abc import Sequence

from explorer.analysis.findings.facts import GraphFacts
from explorer.analysis.findings.grouping import effects_of
from explorer.graph.findings import CHECK_ERROR, FAMILIES, KINDS, REQUIREMENTS, TOPICS, Requirement
from explorer.graph.model import Finding, Graph
from explorer.graph.view import Coverage, Family, Omission

_NEEDS_CHECK = "They need the tensors' values. Trace again with `--check`, or `check=True`."


def coverage(graph: Graph, found: Sequence[Finding]) -> Coverage:
    """Sorts the kinds of mistake that are not among `found` into those that passed and those that were not checked."""
    facts, reported = GraphFacts(graph), {finding.kind for finding in found} | effects_of(found)
    unmet = {need: _reason_unmet(facts, need) for need in REQUIREMENTS if not facts.meets(need)}
    kinds = [kind for kind in KINDS.values() if kind.topic in FAMILIES]
    # By the name of an experiment that could not be made, or of a kind whose check failed: the reason.
    skipped = {each.name: each.skipped for each in reversed(graph.observations) if each.skipped is not None}
    skipped |= {str(each.subject): each.message for each in found if each.kind == CHECK_ERROR.name}
    passed: dict[str, list[str]] = defaultdict(list)
    omitted: dict[str, list[str]] = defaultdict(list)
    for kind in sorted(kinds, key=lambda kind: (TOPICS.index(kind.topic), kind.name)):
        reasons = [] if graph.ops else ["No operator was recorded."]
        reasons += [reason for need, reason in unmet.items() if need in kind.needs]
        reasons += [skipped[name] for name in (kind.name, *kind.observations) if name in skipped]
        if kind.name in reported:
            continue
        if reasons:
            omitted[reasons[0]].append(kind.name)
        else:
            passed[FAMILIES[kind.topic]].append(kind.name)
    for name in sorted(skipped.keys() - {name for kind in kinds for name in (kind.name, *kind.observations)}):
        omitted[skipped[name]].append(name)
    omissions = tuple(Omission(tuple(names), reason) for reason, names in omitted.items())
    families = tuple(Family(name, tuple(names)) for name, names in passed.items())
    return Coverage(families, omissions, graph.checked, _offer(facts))


def _offer(facts: GraphFacts) -> str | None:
    """What `check=True` would add to a run that was traced without it."""
    if facts.graph.origin != "run" or facts.graph.checked or not facts.graph.ops:
        return None
    if facts.meets("statistics"):
        return "Mistakes that show only in experiments on the tensors were not checked."
    return "Values were not checked, so a NaN, dead units or inputs out of scale would not show."


def _reason_unmet(facts: GraphFacts, need: Requirement) -> str:
    """Tells the user why the trace lacks what a check needs, and how to get it."""
    graph = facts.graph
    if need in ("statistics", "check"):
        return "The trace was made from shapes alone. Check a real run." if graph.origin == "meta" else _NEEDS_CHECK
    if need == "run":
        return "The program was read from a file. Trace a run of it."
    if graph.is_truncated:
        return "Recording stopped before the code ended. Raise `--max-ops`, or use `--step`."
    if graph.failure is not None:
        return "The code raised before it got that far."
    if need == "backward":
        return "No backward pass ran. Trace a training step."
    if need == "step" or (need == "optimizer" and not facts.step_calls):
        return "No optimizer stepped. Trace the step up to `optimizer.step()`."
    if need == "optimizer" and any(step.kind == "manual" for step in graph.steps):
        return "They need a `torch.optim` optimizer, and the weights were updated by hand."
    if need == "optimizer":
        return "The trace does not hold the optimizer's settings. Record it again."
    return "They show only over several training steps. Trace three or more."
