"""`not_in_optimizer`, `stale_gradient` and `uncleared_gradient`: what went wrong between backward and the update."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from explorer.analysis.findings import wording
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.foreign_losses import foreign_losses
from explorer.analysis.findings.losses import LOSS_NAMES
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.flow import module_of
from explorer.graph.model import Graph, Op, State

_ZEROES = ("aten.zero_.", "aten._foreach_zero_.", "aten.fill_.")
_WHY_LEFT_OUT = {
    "unregistered": "`parameters()` does not look into plain lists, dicts or tensors. Use `nn.ModuleList`, "
    "`nn.ModuleDict` or `nn.Parameter`, and build the optimizer again.",
    "made_in_forward": "{maker} makes new weights during the forward pass. Move that to `__init__`.",
    "other_parameters": "It holds other parameters. If the model or a part of it was built again, build the optimizer "
    "again too. If this part should not learn, freeze it.",
}
_StaleCause = Literal["after_update", "before_trace"]
_STALE: dict[_StaleCause, str] = {
    "after_update": "was added{added} to one that an update had already used, and the sum was applied{line}. "
    "Call `{clear}` between steps.",
    "before_trace": "was added{added} to one from before this trace, and the sum was applied{line} and not cleared. "
    "Unless you are accumulating on purpose, call `{clear}` between steps.",
}


class _AppliedSum(NamedTuple):
    """An old gradient that backward added to, and the operator that applied the sum."""

    cause: _StaleCause
    op: int


def _update_inputs(facts: GraphFacts) -> dict[int, set[int]]:
    """For each operator that takes part in an update, the storages that it reads.

    An operator takes part if it writes a parameter, or passes a whole tensor to an operator that does, as when a
    gradient is copied for a float32 master weight.
    """
    graph, storages = facts.graph, facts.flow.storages
    weights = storages(facts.parameter_of)
    update_inputs: dict[int, set[int]] = {}
    applied: set[int] = set()
    for index in range(len(graph.ops) - 1, min(facts.backward_ops, default=0), -1):
        op = graph.ops[index]
        if op.phase in ("backward", "recompute") or op.name.startswith(_ZEROES):
            continue
        if op.phase == "optimizer":
            update_inputs[index] = storages(op.inputs)
        else:
            made = storages(op.outputs)
            feeds_update = not applied.isdisjoint(made) and not _reduces(graph, op)
            if not feeds_update and weights.isdisjoint(storages(op.writes)):
                continue
            update_inputs[index] = storages(op.inputs) - made  # a view or an in-place change applies nothing
        applied |= update_inputs[index]
    return update_inputs


def _reduces(graph: Graph, op: Op) -> bool:
    """Whether an operator reduces its input. Clipping reads a gradient's norm, which does not apply that gradient."""

    def largest(values: tuple[int, ...]) -> int:
        shapes = (graph.values[value].shape or () for value in values)
        return max((math.prod(size for size in shape if isinstance(size, int)) for shape in shapes), default=0)

    return "norm" in op.name or (not op.view and largest(op.outputs) < largest(op.inputs))


@check(
    FindingKind(
        "not_in_optimizer",
        "warning",
        "The parameter got a gradient, and no optimizer that stepped in the trace holds it.",
        topic="update",
        needs=("backward", "step"),
        causes={
            "other_parameters": "The optimizer was built before the model or this part of it, or leaves it out. This "
            "is `info` if it trains only tensors outside any module, as in style transfer, or only biases and norms, "
            "if this part alone is in eval mode, as a teacher is, or if it is a copy of the model that only gives "
            "the targets.",
            "unregistered": "A module keeps it in a plain list, dict or tensor, which `parameters()` does not see.",
            "made_in_forward": "Its layer is built during the forward pass.",
        },
        per_parameter=True,
    )
)
def not_in_optimizer(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    left_out = [
        state
        for state in facts.parameters
        if state.gradient is not None and not state.in_optimizer and not state.in_other_optimizer
    ]
    if not left_out:
        return
    applied_storages = set().union(*facts.shared(_update_inputs).values())
    modules = {call.module for call in facts.module_calls}
    held = [state for state in facts.parameters if state.in_optimizer and state.gradient is not None]
    trained = {state.module for state in held}
    training = {call.module for call in facts.module_calls if call.training}
    is_chosen = _is_target_network(facts, left_out, held) or _tunes_only_vectors(held)
    for state in left_out:
        if state.gradient is not None and graph.values[state.gradient].storage in applied_storages:
            continue
        maker = graph.values[state.values[0]].producer if state.values else None
        if _is_unregistered(facts, state, modules):
            cause = "unregistered"
        elif state.name in facts.leaves or state.in_optimizer is None:
            continue  # it is an input, or a part that an update by hand leaves out
        else:
            cause = "made_in_forward" if maker is not None and module_of(graph, maker) else "other_parameters"
        site = facts.step_calls[0].site
        why = _WHY_LEFT_OUT[cause].format(maker="" if maker is None else wording.as_written(graph, maker))
        updater = f"the {'optimizer' if state.in_optimizer is False else 'update'}{wording.at_line(graph, site)}"
        message = f"`{state.name}` got a gradient that {updater} did not apply. {why}"
        op = facts.first_use(state)
        # An optimizer that holds no module's parameters is fitting an input, as in style transfer or prompt tuning.
        fits_input = trained == {None} and bool(state.module)
        is_teacher = state.module in modules - training and not trained.isdisjoint(training)
        is_meant = cause == "other_parameters" and (fits_input or is_teacher or is_chosen)
        yield Report(message, state.name, cause, op, state.module, site, is_benign=is_meant)


def _is_unregistered(facts: GraphFacts, state: State, modules: set[str | None]) -> bool:
    """Whether a module holds a weight in a plain attribute, as in `model.layers[0].weight` or `model.scale`."""
    attributes = [state.name[:at] for at, letter in enumerate(state.name) if letter == "["]
    if state.name in facts.leaves:
        attributes.append(state.name)
    return any(attribute.rpartition(".")[0] in modules for attribute in attributes)


def _tunes_only_vectors(held: list[State]) -> bool:
    """Whether all that learns is biases and the scales of normalisations."""
    return bool(held) and all(state.module and len(state.shape or ()) == 1 for state in held)


def _is_target_network(facts: GraphFacts, left_out: list[State], trained: list[State]) -> bool:
    """Whether these weights have the shapes of trained ones, and the two meet only where a loss compares them."""
    flow, ops = facts.flow, facts.graph.ops
    if not {state.shape for state in left_out} <= {state.shape for state in trained}:
        return False

    def passes_gradient(op: int) -> bool:
        return any(map(flow.requires_grad, ops[op].outputs))

    learned = set(flow.following((value for state in trained for value in state.values), passes_gradient))
    weights = (value for state in left_out for value in state.values)
    meetings = learned.intersection(flow.following(weights, lambda op: passes_gradient(op) and op not in learned))
    return bool(meetings) and all(flow.name(op) in (*LOSS_NAMES, "sub") for op in meetings)


@check(
    FindingKind(
        "stale_gradient",
        "warning",
        "Backward added to an old gradient, and the sum was applied: `zero_grad()` is missing.",
        topic="update",
        needs=("backward",),
        causes={
            "after_update": "An earlier update in the trace had used the old gradient.",
            "before_trace": "The old gradient is from before the trace, and the sum is not cleared. This is `info`, "
            "since it may be deliberate accumulation. Trace two steps to be sure.",
            "other_loss": "Another optimizer's loss left the old gradient, as a generator's does in a critic.",
            "both_losses": "Two models' losses go backward before either step, and one passes through the other model.",
        },
        per_parameter=True,
    )
)
def stale_gradient(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    if not any(_adds_to_old_gradient(graph, graph.ops[op]) for op in facts.flow.in_phase("backward", "add")):
        return
    sums = _applied_sums(facts)
    by_name = {value.name: sums[value.storage] for value in graph.values if value.storage in sums}
    for state in facts.parameters:
        if f"{state.name}.grad" in by_name:
            cause, op = by_name[f"{state.name}.grad"]
            last = next((each for each in reversed(facts.gradient_log.passes) if each.call.start < op), None)
            added = f" by `backward()`{wording.at_line(graph, last.site)}" if last else ""
            clear = "zero_grad()" if state.module or graph.optimizers else f"{state.name}.grad.zero_()"
            why = _STALE[cause].format(added=added, clear=clear, line=wording.at_op(graph, op))
            message = f"The gradient of `{state.name}` {why}"
            yield report_at(graph, op, message, state.name, cause, is_benign=cause == "before_trace")
    if not any(each.cause == "after_update" for each in sums.values()):
        yield from foreign_losses(facts)


def _adds_to_old_gradient(graph: Graph, op: Op) -> bool:
    """Whether backward adds to a `.grad` in this operator, and the `.grad` has not just been set to zero."""
    if op.node != "AccumulateGrad" or op.name != "aten.add_.Tensor":
        return False
    writer = graph.values[op.inputs[0]].producer
    return writer is None or not graph.ops[writer].name.startswith(_ZEROES)


def _applied_sums(facts: GraphFacts) -> dict[int, _AppliedSum]:
    """The applied sums, by the storage of the gradient."""
    graph, flow, update_inputs = facts.graph, facts.flow, facts.shared(_update_inputs)
    used: set[int] = set()  # the gradients that an update has read, and that were not cleared since
    added_to: dict[int, _StaleCause] = {}  # the cause, until the sum is applied
    applied: dict[int, _AppliedSum] = {}

    def clear(storages: set[int]) -> None:
        for storage in storages:
            used.discard(storage)
            added_to.pop(storage, None)
            if storage in applied and applied[storage].cause == "before_trace":
                del applied[storage]

    for index, op in enumerate(graph.ops):
        if op.writes and op.node == "AccumulateGrad":
            written = flow.storages(op.writes)
            from_outside = flow.storages(value for value in op.writes if graph.values[value].producer is None)
            added_to |= dict.fromkeys(from_outside, "before_trace")
            if _adds_to_old_gradient(graph, op):
                added_to |= dict.fromkeys(written & used, "after_update")
            used -= written
        if op.writes and op.name.startswith(_ZEROES):
            clear(flow.storages(op.writes))
        elif op.writes and op.phase == "forward":  # any write by the user to an applied gradient counts as clearing
            clear(flow.storages(op.writes) & used)
        # If an optimizer steps too, an update by hand is only a temporary perturbation, as in adversarial training.
        if index in update_inputs and (op.phase == "optimizer" or not facts.step_calls):
            used |= update_inputs[index]
            for storage in update_inputs[index] & added_to.keys():
                applied[storage] = _AppliedSum(added_to.pop(storage), index)
    return {
        storage: each
        for storage, each in applied.items()
        if each.cause == "after_update" or graph.storages[storage].freed is None  # a freed gradient was set to None
    }


@check(
    FindingKind(
        "uncleared_gradient",
        "warning",
        "A loop reads `.grad` after each backward pass and never clears it, so each reading holds the earlier ones.",
        topic="update",
        needs=("backward", "two_backwards"),
        per_parameter=True,
    )
)
def uncleared_gradient(facts: GraphFacts) -> Iterator[Report]:
    if facts.is_plain_loop and not facts.gradients_read:
        return
    graph, log = facts.graph, facts.gradient_log
    # To read a gradient while it accumulates for an update is to log it.
    trained = {name for optimizer in graph.optimizers for name in optimizer.parameters}
    trained |= {state.name for state in facts.parameters if any(graph.values[at].previous for at in state.values)}
    for gradient in (each for each in log.gradients if each.parameter not in trained):
        turns = [next(run) for _, run in itertools.groupby(gradient.events, key=lambda event: event.kind)]
        is_nameless = gradient.parameter.startswith("<")
        if is_nameless or [event.kind for event in turns[:4]] != ["add", "read", "add", "read"]:
            continue
        first, second, read = log.passes_into(gradient)[0], log.passes[turns[2].backward or 0], turns[3].op
        is_float = all(map(facts.flow.is_float, graph.ops[read].outputs))
        if first.site == second.site and is_float and not gradient.where("apply", "write"):
            trained.add(gradient.parameter)
            message = (
                f"The gradient of `{gradient.parameter}` is read{wording.at_op(graph, read)} after "
                f"each `backward()`{wording.at_line(graph, second.site)} and never cleared, so each reading also holds "
                "the earlier ones. Set `.grad` to None before each pass, or use `torch.autograd.grad`."
            )
            yield Report(message, gradient.parameter, op=read, site=second.site)
