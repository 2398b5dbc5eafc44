"""`discarded_gradient`: gradients that were cleared between backward and the optimizer's step.

To clear only some of an optimizer's gradients is a way to freeze those parameters for a step, and is not reported.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, get_args

from explorer.analysis.findings import wording
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.gradient_log import zeroes
from explorer.graph.findings import FindingKind, Report
from explorer.graph.flow import enclosing_calls
from explorer.graph.model import Call, Graph, Op, Phase, State, Value

_KEEPS_ZEROS = ("mul_", "div_", "clamp_", "clamp_min_", "clamp_max_", "_amp_foreach_non_finite_check_and_unscale_")
_ADVICE = "Call `zero_grad()` before `backward()`, or after `step()`."


class _Discarded(NamedTuple):
    """A parameter whose gradient was cleared before `step`, and the operator to point at."""

    state: State
    op: int
    step: Call


@check(
    FindingKind(
        "discarded_gradient",
        "warning",
        "All of an optimizer's gradients were set to None or to zero between backward and its step.",
        topic="update",
        needs=("backward", "step"),
        per_parameter=True,
        explains=("misplaced_clipping", "frozen_but_updated"),
    )
)
def discarded_gradient(facts: GraphFacts) -> Iterator[Report]:
    trained = [state for state in facts.parameters if state.in_optimizer and state.gradient is not None]
    for discarded in _set_to_none(facts, trained):
        yield _report(facts.graph, discarded, "so nothing was updated")
    for discarded in _set_to_zero(facts, trained):
        yield _report(facts.graph, discarded, "so the step saw only zeros")


def _report(graph: Graph, discarded: _Discarded, consequence: str) -> Report:
    state, op, step = discarded
    message = (
        f"The gradient of `{state.name}` was cleared before the optimizer stepped"
        f"{wording.at_line(graph, step.site)}, {consequence}. {_ADVICE}"
    )
    return Report(message, state.name, op=op, module=state.module, site=step.site)


def _set_to_none(facts: GraphFacts, trained: list[State]) -> Iterator[_Discarded]:
    """The gradients that were freed before a step that did nothing, each with the operator that made it."""
    graph = facts.graph
    idle = [step for step in facts.step_calls if not _ran_operators(graph, step)]
    if not idle:
        return
    touched = {graph.values[value].storage for op in graph.ops if op.phase == "optimizer" for value in op.inputs}
    for state in trained:
        gradient = graph.values[state.gradient or 0]
        made, storage = gradient.producer, gradient.storage
        if made is None or storage is None or storage in touched:
            continue
        step, freed = next((call for call in idle if call.start > made), None), graph.storages[storage].freed
        is_untouched = all(graph.values[value].storage not in touched for value in state.values)
        if is_untouched and step is not None and freed is not None and freed <= step.start:
            yield _Discarded(state, made, step)


def _ran_operators(graph: Graph, step: Call) -> bool:
    first = graph.ops[step.start].call if step.start < len(graph.ops) else None
    return any(graph.calls[index] is step for index in enclosing_calls(graph.calls, first))


def _set_to_zero(facts: GraphFacts, trained: list[State]) -> Iterator[_Discarded]:
    """The gradients that were zeroed before a step that read only zeros, each with the operator that zeroed it."""
    graph = facts.graph
    fills = (op for phase in get_args(Phase) for op in facts.flow.in_phase(phase, "zero", "foreach_zero", "fill"))
    if not any(zeroes(graph.ops[op]) for op in fills):
        return
    lost: dict[str, tuple[int, Call]] = {}
    for step, reads in reversed(_reads_by_step(graph, trained).items()):
        if all(read.is_zero for read in reads.values()):
            lost |= {
                name: (read.lost_at, graph.calls[step]) for name, read in reads.items() if read.lost_at is not None
            }
    yield from (_Discarded(state, *lost[state.name]) for state in trained if state.name in lost)


class _Read(NamedTuple):
    """What a step found in a gradient."""

    is_zero: bool = False
    lost_at: int | None = None  # the operator that zeroed it, if no step had read it before that


def _reads_by_step(graph: Graph, trained: list[State]) -> dict[int, dict[str, _Read]]:
    """By the call of each step, and by parameter: what the step found in the gradient."""
    values = graph.values
    owners = {_memory(values[state.gradient or 0]): state.name for state in trained}
    storages = {storage for storage, _, _ in owners}
    views = {index: owners.get(_memory(value)) for index, value in enumerate(values) if value.storage in storages}
    unread: set[str] = set()  # the parameters whose gradient backward wrote and no step has read yet
    zeroed: dict[int | None, dict[str, _Read]] = defaultdict(dict)  # by storage and parameter
    reads: dict[int, dict[str, _Read]] = defaultdict(dict)

    def gradients(given: tuple[int, ...]) -> list[tuple[str, int | None]]:
        return [(name, values[value].storage) for value in given if (name := views.get(value))]

    for index, op in enumerate(graph.ops):
        if op.node == "AccumulateGrad":
            unread.update(name for name, _ in gradients(op.outputs))
        if views.keys().isdisjoint(op.inputs):
            continue
        if op.phase == "optimizer" and (step := _step_around(graph, op)) is not None:
            for name, storage in gradients(op.inputs):
                reads[step].setdefault(name, zeroed[storage].get(name, _Read()))
                unread.discard(name)
        if zeroes(op):
            for name, storage in gradients(op.writes):
                zeroed[storage].setdefault(name, _Read(True, index if name in unread else None))
        elif op.name.split(".")[1].removeprefix("_foreach_") not in _KEEPS_ZEROS:
            for value in op.writes:
                zeroed.pop(values[value].storage, None)
    return reads


def _memory(value: Value) -> tuple[int | None, int | None, int | None]:
    """A key for a tensor's memory. A gradient and its `.data` have the same key, and a slice of it has another."""
    return value.storage, value.offset, value.nbytes


def _step_around(graph: Graph, op: Op) -> int | None:
    call = next((index for index in enclosing_calls(graph.calls, op.call) if graph.calls[index].action), None)
    return call if call is not None and graph.calls[call].action == "step" else None
