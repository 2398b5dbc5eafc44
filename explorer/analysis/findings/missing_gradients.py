"""`no_gradient` and `not_in_optimizer`: why a parameter did not learn."""

from collections.abc import Iterator

from explorer.analysis.findings import cuts, wording
from explorer.analysis.findings.losses import Lineage
from explorer.graph.flow import enclosing_calls
from explorer.graph.model import Finding, Graph, Severity, State

_EXPLANATIONS = {
    "frozen": "`requires_grad` is off. Call `requires_grad_()` to train.",
    "unused": "not used by any operator. Check that `forward` reaches this part of the model.",
    "detach": "the path to the loss is cut by {op}. Remove the `.detach()`, `.data` or `torch.tensor()` there.",
    "no_grad": "{op} ran with gradients off. If it should learn, move it out of `no_grad` or inference mode.",
    "not_differentiable": "the path to the loss goes through {op}, which has no gradient. Use a smooth stand-in.",
    "left_torch": "the value leaves torch at {op}, and a Python number or an array has no gradient. Keep it a tensor.",
    "not_in_loss": "the result does not reach the loss. It was last used by {op}; add it to the loss from there.",
}
_IN_FUNCTION = "the `backward` of `{function}`{line} returned None for it. Return a gradient there."
_HIDDEN_IN_FUNCTION = (
    "{op} ran with gradients off, inside `{function}`. Pass what needs a gradient as an argument; for a checkpoint, "
    "set `use_reentrant=False`."
)


def find(lineage: Lineage) -> Iterator[Finding]:
    """One finding for each parameter that a backward pass or an optimizer step left out."""
    graph = lineage.graph
    if not (lineage.refused or (lineage.starts and graph.failure is None)):
        return
    remarks = {finding.kind for finding in graph.findings}
    if graph.is_truncated:
        return
    parameters = [state for state in graph.states if state.role == "parameter"]
    step = next((call.site for call in graph.calls if call.phase == "optimizer"), None)
    left_out = [state for state in parameters if state.gradient is not None and state.in_optimizer is False]
    yield from (_not_in_optimizer(graph, state, step) for state in left_out if not state.spoken_for)
    missing = [state for state in parameters if state.gradient is None]
    partly_seen = "earlier_graph" in remarks or any(gap.cause == "thread" for gap in graph.gaps)
    for finding in _explain(lineage, missing) if missing else ():
        if not (partly_seen and finding.cause in ("unused", "not_in_loss")):
            yield finding


def _explain(lineage: Lineage, missing: list[State]) -> Iterator[Finding]:
    graph = lineage.graph
    verdicts, last = cuts.verdicts(lineage), cuts.last_uses(lineage)
    first_use = {value: index for index, op in reversed(list(enumerate(graph.ops))) for value in op.inputs}
    trained = {value for op in graph.ops if op.grad_mode in ("on", "function") for value in op.inputs}
    for state in missing:
        verdict = min((verdicts[value] for value in state.values if value in verdicts), default=None)
        uses = [first_use[value] for value in state.values if value in first_use]
        end = max((last[value] for value in state.values if value in last), default=None)
        if state.stop_gradient or (verdict and all(graph.values[value].stop_gradient for value in state.values)):
            yield _no_gradient(lineage, state, "frozen", min(uses, default=None))
        elif verdict is None:
            if end is None or _only_prepared(graph, state, end):
                yield _no_gradient(lineage, state, "unused", None)
            elif all(graph.values[value].role != "parameter" for value in graph.ops[end].outputs):  # not just copied
                # With gradients off, it belongs to a model that only measures.
                yield _no_gradient(lineage, state, "not_in_loss", end, trained.isdisjoint(state.values))
        elif verdict.rank >= cuts.CUT or (verdict.rank == cuts.IN_FUNCTION and not lineage.partial):
            yield _no_gradient(lineage, state, verdict.cause, verdict.op)
        elif end is not None and not lineage.partial:  # the path looks whole, so something cut it unseen
            yield _no_gradient(lineage, state, "not_in_loss", end)


def _only_prepared(graph: Graph, state: State, last_use: int) -> bool:
    """Whether all that happened to a parameter was to be initialised or otherwise written."""
    storage = graph.values[state.values[-1]].storage
    return any(graph.values[value].storage == storage for value in graph.ops[last_use].writes)


def _no_gradient(lineage: Lineage, state: State, cause: str, op: int | None, meant: bool = False) -> Finding:
    graph = lineage.graph
    # What the optimizer does not hold was not meant to learn here: a teacher, or the other half of a GAN.
    severity: Severity = "info" if meant or cause == "frozen" or state.in_optimizer is False else "warning"
    lead = f"No gradient for `{state.name}`: "
    if op is None:
        site = wording.user_site(graph, lineage.backward[0]) if lineage.backward else None
        return Finding(
            "no_gradient", severity, lead + _EXPLANATIONS[cause], state.name, cause, None, state.module, site
        )
    around = (graph.calls[call] for call in enclosing_calls(graph, graph.ops[op].call))
    function = next((call for call in around if call.kind == "function"), None)
    why = _EXPLANATIONS[cause].format(op=wording.operator(graph, op))
    if function is not None and cause == "not_differentiable":
        why = _IN_FUNCTION.format(function=function.name, line=wording.at_line(graph, function.site))
        return Finding("no_gradient", severity, lead + why, state.name, cause, op, function.module, function.site)
    if function is not None and cause == "no_grad":
        why = _HIDDEN_IN_FUNCTION.format(op=wording.operator(graph, op), function=function.name)
    return wording.about(graph, op, "no_gradient", severity, lead + why, state.name, cause)


def _not_in_optimizer(graph: Graph, state: State, site: int | None) -> Finding:
    message = (
        f"`{state.name}` got a gradient that the optimizer{wording.at_line(graph, site)} did not apply, because it "
        "holds other parameters. If the model was built again, build the optimizer again too."
    )
    producer = None if state.gradient is None else graph.values[state.gradient].producer
    return Finding("not_in_optimizer", "warning", message, state.name, None, producer, state.module, site)
