"""`non_finite`: the operator that made the first NaN or infinity that matters."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from explorer.analysis.findings import wording
from explorer.analysis.findings.dataflow import ITEM_OPS, base_name, calls_around, tensors
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.nan_causes import named_cause, outside_domain
from explorer.graph.arguments import arguments
from explorer.graph.findings import FindingKind, Report, is_nan_stop, report_at
from explorer.graph.flow import UNINITIALISED_OPS, reads_data, user_site
from explorer.graph.model import Call, Graph, Op, Stats

# Operators that give an infinity where this operand is 0, whatever the scale of the gradient.
_SINGULAR_OPERANDS = {
    "div": "other",
    "pow": "self",
    "reciprocal": "self",
    "rsqrt": "self",
    "log": "self",
    "logit_backward": "self",
}
_TESTS = (*ITEM_OPS, "aten.isnan.default", "aten.isinf.default", "aten.eq.Tensor")
# By role: what is bad, and how to mend it.
_STATE = {
    "parameter": ("The weights", "Rebuild the model and its optimizer, or reload a good checkpoint."),
    "buffer": ("The model's buffers", "Rebuild the model, or reload a good checkpoint."),
    "optimizer_state": ("The optimizer's statistics", "Rebuild it, and rebuild or reload the model."),
}


class NonFiniteSource(NamedTuple):
    """Why a tensor is not finite: because of `value`, which `op` made or was the first to read."""

    deliberate: bool  # such as a mask. It is the first field, so that `min` prefers a real fault
    op: int
    value: int


class _Result(NamedTuple):
    """A tensor in which a NaN or an infinity matters."""

    value: int
    description: str
    must_be_finite: bool  # even the deliberate infinity of a mask must not reach a loss or a gradient


@check(
    FindingKind(
        "non_finite",
        "warning",
        "The first operator to make a NaN or an infinity that reaches a result, the loss or a gradient.",
        topic="values",
        needs=("run", "statistics"),
        causes={"nan": "The tensor holds a NaN.", "inf": "It holds an infinity and no NaN."},
    )
)
def non_finite(facts: GraphFacts) -> Iterator[Report]:
    """At most one report, since later NaNs mostly follow from the first."""
    graph = facts.graph
    if not any(value.stats and (value.stats.nans or value.stats.infs) for value in graph.values):
        return
    origins = _origins(facts)
    faults: dict[NonFiniteSource, str] = {}  # with the description of the first result that each reached
    for value, description, must_be_finite in _results(facts):
        origin = origins.get(value)
        if origin is None or not _is_non_finite(graph, value):
            continue
        if not origin.deliberate:
            faults.setdefault(origin, description)
        elif must_be_finite:
            faults.setdefault(_reduced_at(graph, value) or origin, description)
    overflows = _skipped_overflows(graph, set(faults), origins)
    if real := faults.keys() - overflows:
        yield _report(graph, min(real), faults[min(real)])
    elif overflows:
        yield _overflow(graph, min(overflows))


def _skipped_overflows(
    graph: Graph, faults: set[NonFiniteSource], origins: dict[int, NonFiniteSource]
) -> set[NonFiniteSource]:
    """The faults that come from a GradScaler's trying too large a scale, and that reached no weight."""
    scaled = min((call.start for call in graph.calls if call.action == "scale"), default=len(graph.ops))
    applied = {origins.get(value) for state in graph.states for value in state.values if _is_non_finite(graph, value)}
    return {origin for origin in faults - applied if origin.op >= scaled and _is_overflow(graph, origin)}


def _is_overflow(graph: Graph, origin: NonFiniteSource) -> bool:
    """Whether an infinity comes from the size of a scaled loss or gradient, and not from a division by zero."""
    op, value = graph.ops[origin.op], graph.values[origin.value]
    if origin.deliberate or value.producer is None or not (value.stats and value.stats.infs):
        return False
    pole = _SINGULAR_OPERANDS.get(base_name(op.name))
    at_pole = (graph.values[given].stats for name, given in zip(op.operands, op.inputs, strict=True) if name == pole)
    is_scaled = op.phase == "backward" or graph.calls[op.call].action == "scale"
    return is_scaled and not any(stats and stats.zeros for stats in at_pole)


def _overflow(graph: Graph, origin: NonFiniteSource) -> Report:
    op = graph.ops[origin.op]
    source = "loss" if op.forward_op is None else f"gradient of {wording.operator(graph, op.forward_op)}"
    message = (
        f"The scaled {source} overflowed {graph.values[origin.value].dtype}. GradScaler then skips the step and lowers "
        "its scale, which is normal unless it happens at every step."
    )
    return report_at(graph, origin.op, message, op.name, "inf", is_benign=True)


def _reduced_at(graph: Graph, value: int) -> NonFiniteSource | None:
    """The operator that reduced a tensor with masked elements to the non-finite scalar that `value` comes from."""
    origin = None
    while (producer := graph.values[value].producer) is not None:
        origin = NonFiniteSource(True, producer, value)
        numbers = [x for x in graph.ops[producer].inputs if graph.values[x].shape == () and _is_non_finite(graph, x)]
        if not numbers:
            break
        value = numbers[0]
    return origin


def _is_non_finite(graph: Graph, value: int) -> bool:
    stats = graph.values[value].stats
    return stats is not None and bool(stats.nans or stats.infs)


def _has_nan(graph: Graph, value: int) -> bool:
    stats = graph.values[value].stats
    return stats is not None and stats.nans > 0


def _origins(facts: GraphFacts) -> dict[int, NonFiniteSource]:
    """The source of each tensor that is not finite. A tensor without statistics inherits that of its inputs."""
    graph = facts.graph
    origins: dict[int, NonFiniteSource] = {}
    for index, op in enumerate(graph.ops):
        for value in op.inputs:
            if graph.values[value].producer is None and value not in origins and _is_non_finite(graph, value):
                # Infinities from outside are as a rule a mask.
                origins[value] = NonFiniteSource(not _has_nan(graph, value), index, value)
        non_finite_inputs = [value for value in op.inputs if value in origins] if reads_data(op.name) else []
        for value in op.outputs:
            if _is_non_finite(graph, value):
                origins[value] = _origin_of(graph, index, value, non_finite_inputs, origins)
            elif non_finite_inputs and graph.values[value].stats is None:
                origins[value] = min(origins[source] for source in non_finite_inputs)
        for alias in facts.flow.aliases.get(index, ()):
            inherited = [origins[source] for source in facts.flow.alias_sources(alias) if source in origins]
            if inherited and (graph.values[alias].stats is None or _is_non_finite(graph, alias)):
                origins[alias] = min(inherited)
    return origins


def _origin_of(
    graph: Graph, index: int, value: int, non_finite_inputs: Sequence[int], origins: dict[int, NonFiniteSource]
) -> NonFiniteSource:
    op = graph.ops[index]
    if op.name.startswith(UNINITIALISED_OPS):
        return NonFiniteSource(True, index, value)
    inherited = min((origins[source] for source in non_finite_inputs), default=None)
    if inherited is not None and not inherited.deliberate:
        return inherited
    # The inputs hold only masks. Another infinity is then deliberate too, but a NaN is new unless one was given.
    literals = _literals(op)
    if not _has_nan(graph, value):
        return NonFiniteSource(bool(non_finite_inputs or literals), index, value)
    carried = any(_has_nan(graph, source) or graph.values[source].stats is None for source in non_finite_inputs)
    return NonFiniteSource(carried or any(map(math.isnan, literals)), index, value)


def _literals(op: Op) -> list[float]:
    """The infinities and NaNs among the operator's Python arguments."""
    return [each for each in arguments(op).values() if isinstance(each, float) and not math.isfinite(each)]


def _results(facts: GraphFacts) -> Iterator[_Result]:
    """Each result of the run, the most telling first."""
    graph, flow = facts.graph, facts.flow
    yield from (_Result(value, "the loss", True) for value in sorted(facts.losses))
    for state in graph.states:
        if state.gradient is not None:
            yield _Result(state.gradient, f"the gradient of `{state.name}`", True)
        if state.values and graph.values[state.values[-1]].producer is not None:
            yield _Result(state.values[-1], f"`{state.name}`", False)
    # A gradient may also be spoiled after backward, as by dividing it by its norm.
    gradients = {value.name: index for index, value in enumerate(graph.values) if value.role == "gradient"}
    yield from (_Result(index, f"`{name}`", True) for name, index in gradients.items() if name)
    yield from _outputs_and_variables(facts)
    for op in graph.ops:
        # In other dtypes, an infinity that is read may be meant, as a best loss so far is.
        if op.name in ITEM_OPS and (_has_nan(graph, op.inputs[0]) or graph.values[op.inputs[0]].dtype == "float16"):
            yield _Result(op.inputs[0], "a number that Python read", False)
    yield from _where_the_code_ended(graph)
    # The gradients that `autograd.grad` returned: backward did not pass them on, and they outlived the trace.
    passed_on = {value for op in graph.ops if op.forward_op is not None for value in op.inputs}
    for value in (value for op in facts.backward_ops for value in graph.ops[op].outputs if value not in passed_on):
        if any(graph.storages[storage].freed is None for storage in flow.storages([value])):
            yield _Result(value, "a gradient", True)


def _outputs_and_variables(facts: GraphFacts) -> Iterator[_Result]:
    """What the models returned, and what the code left in variables."""
    graph, flow = facts.graph, facts.flow
    models = [call for call in facts.module_calls if not _is_inside_forward(graph, call)]
    left = {value: f"the output of `{call.module}`" for call in reversed(models) for value in tensors(call.outputs)}
    left |= {value: f"`{name}`" for name, value in reversed(graph.variables)}
    if not left and not facts.backward_ops:
        left = {value: "the result" for op in graph.ops[-1:] for value in op.outputs}
    # A variable that feeds a later one is no result, since a `where` or a softmax may still remove its NaNs.
    intermediate = flow.ancestors([*filter(flow.is_float, left), *facts.losses])
    yield from (_Result(value, text, False) for value, text in left.items() if value not in intermediate)


def _is_inside_forward(graph: Graph, call: Call) -> bool:
    """Whether a call is inside a module's `forward`. Another method, such as `generate`, does not count."""
    return any(each.kind == "module" and each.method is None for each in calls_around(graph, call.parent))


def _where_the_code_ended(graph: Graph) -> Iterator[_Result]:
    """The NaNs that a call was given when it raised, and a loss that the code tested and gave up."""
    if (failure := graph.failure) is not None:
        given = tensors(graph.calls[failure.call].inputs if failure.op is None else graph.ops[failure.op].inputs)
        yield from (_Result(value, "the call that raised", False) for value in given if _has_nan(graph, value))
    if any(map(is_nan_stop, graph.findings)):
        tested = (op.inputs[0] for op in graph.ops if op.name in _TESTS)
        yield from (_Result(value, "the loss", True) for value in tested if graph.values[value].shape in ((), (1,)))


def _report(graph: Graph, origin: NonFiniteSource, reached: str) -> Report:
    op, value = graph.ops[origin.op], graph.values[origin.value]
    assert value.stats is not None
    cause, count = ("nan", value.stats.nans) if value.stats.nans else ("inf", value.stats.infs)
    what = f"{count:,} {'NaN' if cause == 'nan' else 'infinite'} value{'' if count == 1 else 's'}"
    where = wording.operator(graph, origin.op)
    site = user_site(graph, origin.op)
    if value.producer is None:
        message = f"{wording.source(graph, origin.value)} already held {what} when {where} read it"
        advice = _rebuild_advice(graph, value.role) if value.role in _STATE else "Check where it was made."
    elif op.phase == "backward" and op.forward_op is not None:
        site = user_site(graph, op.forward_op)
        message = f"The gradient of {wording.operator(graph, op.forward_op)} made {what}"
        advice = "Keep its input away from where the derivative is infinite, even in elements that are masked later."
    else:
        message = f"{where} made {what}"
        advice = _advice(graph, op, origin.value)
    message += f", which reached {reached}. {advice}"
    return report_at(graph, origin.op, message, op.name, cause)._replace(site=site)


def _rebuild_advice(graph: Graph, role: str) -> str:
    what, cure = _STATE[role]
    if graph.steps and (step := graph.steps[0].number) > 1:  # one of the unrecorded steps may have spoiled them
        return f"{what} were bad before step {step:,}. {cure} Then `--until nan --stats` finds what spoils them."
    return (
        f"{what} were bad before the trace, so running this code again cannot help. {cure} "
        "Then `--until nan` finds the step that spoils them."
    )


def _advice(graph: Graph, op: Op, made: int) -> str:
    infinite = [value for value in op.inputs if _is_non_finite(graph, value)]
    first = graph.values[_first_infinite(graph, infinite[0])] if infinite else None
    if first is not None and first.producer is None and first.role in ("parameter", "optimizer_state"):
        advice = _rebuild_advice(graph, first.role)
        return f"`{first.name}` already held infinities. That is harmless only in a mask. {advice}"
    if infinite and ("softmax" in op.name or "attention" in op.name):
        return "A whole row is masked: leave at least one position in each row."
    if infinite:
        return f"It read infinities from {wording.source(graph, infinite[0], op.call)}: keep them out of this step."
    operands = itertools.islice(zip(op.operands, op.inputs, strict=True), 3)
    ranges = [text for name, value in operands if (text := _range_text(name, graph.values[value].stats))]
    look = f"Check the range of its inputs{': ' if ranges else ''}{', '.join(ranges)}."
    return named_cause(graph, op, made) or " ".join(filter(None, [look, outside_domain(graph, op)]))


def _range_text(name: str, stats: Stats | None) -> str:
    if stats is None or stats.min is None or stats.max is None:
        return ""
    return (
        f"`{name}` is {stats.min:.3g}"
        if stats.min == stats.max
        else f"`{name}` from {stats.min:.3g} to {stats.max:.3g}"
    )


def _first_infinite(graph: Graph, value: int) -> int:
    """The earliest tensor that a tensor's infinities can be followed back to."""
    while (producer := graph.values[value].producer) is not None:
        earlier = [source for source in graph.ops[producer].inputs if _is_non_finite(graph, source)]
        if not earlier:
            break
        value = earlier[0]
    return value
