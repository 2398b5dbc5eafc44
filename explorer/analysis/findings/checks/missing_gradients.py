"""`no_gradient`: why backward did not reach a parameter."""

from collections.abc import Iterator
from typing import NamedTuple

from explorer.analysis.findings import cuts, dead_ends, wording
from explorer.analysis.findings.cuts import NoGradientCause, PathState
from explorer.analysis.findings.dataflow import calls_around
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.intent import Intent
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.flow import user_site
from explorer.graph.model import Graph, State

_EXPLANATIONS: dict[NoGradientCause, str] = {
    "frozen": "frozen when first used{line}.",
    "detach": "the path to the loss is cut by {op}. Pass on the tensor itself there.",
    "no_grad": "{op} ran with gradients off. If it should learn, move it out of `no_grad` or inference mode.",
    "not_differentiable": "the path to the loss goes through {op}, which has no gradient. Use a smooth stand-in.",
    "left_torch": "the value leaves torch at {op}, and a Python number or an array has no gradient. Keep it a tensor.",
}
# Advice to undo a deliberate cut would harm: a GAN's discriminator must not train the generator.
_DELIBERATE = "{op} keeps this loss from training it, which looks deliberate."
_FROZEN_AND_UNUSED = "frozen, and not used."
_UNUSED = "not used by any operator before backward{line}. Check that `forward` reaches this part of the model."
_UNSELECTED = "not among the parts that were chosen in this step."
_IN_FUNCTION = "the `backward` of `{function}`{line} returned None for it. Return a gradient there."
_HIDDEN_IN_FUNCTION = (
    "{op} ran with gradients off, inside `{function}`. Pass what needs a gradient as an argument; for a checkpoint, "
    "set `use_reentrant=False`."
)
_CAUSES: dict[NoGradientCause, str] = {
    "frozen": "`requires_grad` is off. The line is its first use.",
    "unused": "No operator read it. The line is the call of `backward`.",
    "detach": "The path is cut by `.detach()`, `.data` or `torch.tensor(t)`.",
    "no_grad": "It ran under `no_grad`, in inference mode, or in a reentrant checkpoint none of whose inputs needs a "
    "gradient. The line is the first such operator on its path.",
    "not_differentiable": "The path is cut by `argmax`, a comparison, a cast to integers, or a Function whose "
    "`backward` returns None.",
    "left_torch": "The path is cut by `.item()`, `float()`, NumPy or `torch.tensor([a, b])`.",
    "not_in_loss": "Its result never reaches the loss, or is cut by something that runs no operator (`.tolist()`, "
    "`detach_()`, `nn.Parameter(t)`). The line is the last use of its result.",
}
NO_GRADIENT = FindingKind(
    "no_gradient",
    "warning",
    "Backward ran or was refused, and the parameter `subject` got no gradient. A named tensor with `requires_grad` "
    "that was used counts as a parameter.",
    topic="gradients",
    needs=("backward",),
    causes=_CAUSES,
    per_parameter=True,
)


class _Missing(NamedTuple):
    """A parameter without a gradient, the cause, and the operator to point at."""

    state: State
    cause: NoGradientCause
    op: int | None


@check(NO_GRADIENT)
def no_gradient(facts: GraphFacts) -> Iterator[Report]:
    """One report for each parameter, or other leaf, that the backward passes left out."""
    graph, intent = facts.graph, facts.shared(Intent)
    states = [state for state in facts.parameters if state.gradient is None]
    if not states or not facts.has_complete_backward:
        return
    # A parameter may be used before the trace, or in another thread.
    has_history = any(capture.has_history for capture in graph.captures)
    may_be_used_unseen = has_history or any(gap.cause == "thread" for gap in graph.gaps)
    for missing in _causes(facts, states):
        state, cause, _ = missing
        if cause not in ("unused", "not_in_loss"):
            is_meant = cause == "frozen" or facts.has_only_partial_backward or intent.is_deliberate(state, cause)
            yield _cut_report(graph, missing, is_meant=is_meant)
        elif not (may_be_used_unseen or facts.has_only_partial_backward or intent.is_outside_training(state)):
            yield _dead_end_report(facts, missing)


def _causes(facts: GraphFacts, missing: list[State]) -> Iterator[_Missing]:
    """Those of the parameters whose missing gradient can be explained."""
    graph = facts.graph
    paths, last = cuts.gradient_paths(facts), cuts.last_uses(facts)
    for state in missing:
        path = min((paths[value] for value in state.values if value in paths), default=None)
        end = max((last[value] for value in state.values if value in last), default=None)
        if state.stop_gradient or (path and all(graph.values[value].stop_gradient for value in state.values)):
            yield _Missing(state, "frozen", facts.first_use(state))
        elif path is None:
            if end is None or _only_written(graph, state, end):
                if state.name not in facts.leaves:
                    yield _Missing(state, "unused", None)
            elif all(graph.values[value].role != "parameter" for value in graph.ops[end].outputs):  # not just copied
                yield _Missing(state, "not_in_loss", end)
        elif path.state >= PathState.CUT or (path.state == PathState.IN_FUNCTION and not facts.has_partial_backward):
            yield _Missing(state, path.cause, path.op)
        # The path looks intact, so something that runs no operator cut it. A leaf that is no parameter is skipped,
        # since its gradient may have arrived without being recorded under its name.
        elif end is not None and not facts.has_partial_backward and state.name not in facts.leaves:
            yield _Missing(state, "not_in_loss", end)


def _only_written(graph: Graph, state: State, last_use: int) -> bool:
    """Whether all that happened to a parameter was to be initialised or otherwise written."""
    storage = graph.values[state.values[-1]].storage
    return any(graph.values[value].storage == storage for value in graph.ops[last_use].writes)


def _lead(state: State) -> str:
    return f"No gradient for `{state.name}`: "


def _dead_end_report(facts: GraphFacts, missing: _Missing) -> Report:
    """The report for a parameter that was not used, or whose result does not reach the loss."""
    graph, intent, ends = facts.graph, facts.shared(Intent), facts.shared(dead_ends.DeadEnds)
    state, cause, op = missing
    if cause == "unused" and intent.is_unselected_expert(state):
        return Report(_lead(state) + _UNSELECTED, state.name, cause, module=state.module, is_benign=True)
    is_meant = intent.is_deliberate(state, cause)
    if not is_meant and (copy := ends.rebuilding_op(state, op)) is not None:
        why = dead_ends.REBUILT.format(op=wording.as_written(graph, copy))
        return report_at(graph, copy, _lead(state) + why, state.name, "left_torch")
    if op is not None:
        why, is_benign = ends.explain(state, op, is_meant=is_meant)
        return report_at(graph, op, _lead(state) + why, state.name, cause, is_benign=is_benign)
    site = user_site(graph, facts.backward_ops[0]) if facts.backward_ops else None
    why = dead_ends.AVERAGE if intent.is_averaged(state) else _UNUSED.format(line=wording.at_line(graph, site))
    return Report(_lead(state) + why, state.name, cause, module=state.module, site=site, is_benign=is_meant)


def _cut_report(graph: Graph, missing: _Missing, *, is_meant: bool) -> Report:
    """The report for a parameter that is frozen, or whose path to the loss is cut."""
    state, cause, op = missing
    if op is None:
        return Report(_lead(state) + _FROZEN_AND_UNUSED, state.name, cause, module=state.module, is_benign=is_meant)
    function = next((call for call in calls_around(graph, graph.ops[op].call) if call.kind == "function"), None)
    if function is not None and cause == "not_differentiable":
        why = _IN_FUNCTION.format(function=function.name, line=wording.at_line(graph, function.site))
        return Report(_lead(state) + why, state.name, cause, op, function.module, function.site, is_benign=is_meant)
    if cause == "no_grad" and wording.is_sample(graph, op):
        template = wording.SAMPLED
    elif cause == "no_grad" and function is not None:
        template = _HIDDEN_IN_FUNCTION
    elif is_meant and cause in ("detach", "not_differentiable", "left_torch"):
        template = _DELIBERATE
    else:
        template = _EXPLANATIONS[cause]
    why = template.format(
        op=wording.as_written(graph, op), line=wording.at_op(graph, op), function=function and function.name
    )
    return report_at(graph, op, _lead(state) + why, state.name, cause, is_benign=is_meant)
