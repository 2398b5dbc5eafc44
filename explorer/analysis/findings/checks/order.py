"""`no_backward`, `step_before_backward`, `no_step` and `repeated_update`: backward and step do not take turns."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from explorer.analysis.findings import wording
from explorer.analysis.findings.dataflow import tensors
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.gradient_log import BackwardPass, Gradient, GradientEvent, zeroes
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.model import Graph, Optimizer


@check(
    FindingKind(
        "no_backward",
        "warning",
        "A loss was computed and an optimizer stepped, but `backward()` never ran.",
        topic="update",
        needs=("optimizer",),
    )
)
def no_backward(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    if facts.backward_calls or graph.failure or any(gap.cause == "thread" for gap in graph.gaps):
        return
    loss = next(filter(facts.flow.requires_grad, reversed(facts.scalars)), None)
    if loss is None:
        return
    did_work = any(op.phase == "optimizer" and op.writes for op in graph.ops)
    for optimizer in (each for each in graph.optimizers if each.updates):
        gradients = {each.gradient for each in facts.gradient_log.applied_by(optimizer)}
        # One step on a gradient from before the trace is the second half of a step that began in another cell.
        is_stale = all(
            not each.where("write") and (each.start == "zeroed" or len(each.where("apply")) > 1) for each in gradients
        )
        update = optimizer.updates[0]
        uses = (facts.first_use(state) for state in facts.parameters if state.name in optimizer.parameters)
        has_run = any(use is not None and graph.ops[use].phase == "forward" for use in uses)
        if has_run and (is_stale if gradients else not did_work):
            message = (
                f"`{optimizer.name}` stepped {wording.times(len(optimizer.updates))}"
                f"{wording.at_line(graph, update.site)} and `backward()` never ran, so the weights learn nothing from "
                "the loss. Call `backward()` on the loss before the step."
            )
            yield Report(message, optimizer.name, op=graph.values[loss].producer, site=update.site)
            return


@check(
    FindingKind(
        "step_before_backward",
        "warning",
        "An optimizer stepped before `backward()`, and none of its steps had a gradient to apply.",
        topic="update",
        needs=("backward", "optimizer"),
        explains=("discarded_gradient", "no_step"),
    )
)
def step_before_backward(facts: GraphFacts) -> Iterator[Report]:
    graph = facts.graph
    last_backward = max((call.start for call in facts.backward_calls), default=-1)
    for optimizer in (each for each in graph.optimizers if each.updates and each.updates[-1].end <= last_backward):
        log, update = facts.gradient_log, optimizer.updates[-1]
        if log.has_applied(optimizer):
            continue
        passes = [each for each in log.passes if not each.reached.keys().isdisjoint(optimizer.parameters)]
        if not passes or passes[-1].call.start < update.end or passes[0].call.start < optimizer.updates[0].end:
            continue
        last = passes[-1]
        made = facts.flow.producers(tensors(last.call.inputs))
        # A loop may begin with the step for the round before. Its first step has nothing to apply.
        if len(optimizer.updates) > 1 or any(op < update.end for op in made):
            message = (
                f"`{optimizer.name}` steps{wording.at_line(graph, update.site)} before `backward()`"
                f"{wording.at_line(graph, last.site)}, so it has no gradient to apply. "
                "Use the order `zero_grad()`, forward, `backward()`, `step()`."
            )
            yield Report(message, optimizer.name, op=_first_op(graph, last), site=update.site)


@check(
    FindingKind(
        "no_step",
        "warning",
        "Backward's gradients never reach the weights.",
        topic="update",
        needs=("backward", "two_backwards"),
        causes={
            "never": "They are cleared unread, and the optimizer that holds the weights never steps.",
            "cleared": "Some passes' gradients are cleared before the step, as by `zero_grad()` while accumulating.",
            "not_in_place": "A hand-written update computes new weights and drops them.",
        },
        explains=("discarded_result",),
    )
)
def no_step(facts: GraphFacts) -> Iterator[Report]:
    if facts.is_plain_loop:
        return
    graph, log = facts.graph, facts.gradient_log
    by_loss: dict[object, list[BackwardPass]] = defaultdict(list)
    for backward in (each for each in log.passes if each.reached):
        by_loss[backward.loss].append(backward)
    for runs in by_loss.values():
        unread = [each for each in runs if _is_unread(each)]
        if len(runs) < 2 or not unread or _has_other_purpose(facts, unread[0]):
            continue
        lost = [each for each in unread if all(map(_is_lost, each.reached.values()))]
        optimizers, first = log.optimizers_of(unread[0].reached), unread[0]
        idle = next((each for each in optimizers if not each.updates), None)
        line = wording.at_line(graph, first.site)
        if idle is not None:
            # `GradScaler.step` may have skipped every step, but then it has read the gradients.
            if len(unread) == len(runs) and any(each.is_cleared for each in first.reached.values()):
                message = (
                    f"`backward()` ran {wording.times(len(runs))}{line}, and `{idle.name}` never stepped, so the "
                    f"gradients were cleared unused. Call `{idle.name}.step()` after it."
                )
                yield Report(message, idle.name, "never", _first_op(graph, first), site=first.site)
        elif optimizers and len(lost) >= max(2, len(runs) / 2) and _is_among_steps(optimizers[0], runs, lost):
            message = (
                f"The gradients of {len(lost)} of the {len(runs)} runs of `backward()`{line} were cleared before "
                f"`{optimizers[0].name}` stepped. To accumulate them, call `zero_grad()` only right after `step()`."
            )
            if log.has_applied(optimizers[0]):
                yield Report(message, optimizers[0].name, "cleared", _first_op(graph, first), site=first.site)
    yield from _dropped_updates(facts)


def _first_op(graph: Graph, backward: BackwardPass) -> int | None:
    return backward.call.start if backward.call.start < len(graph.ops) else None


def _is_unread(backward: BackwardPass) -> bool:
    """Whether nothing used any of the pass's gradients afterwards."""
    return all(each.last_use < backward.call.start for each in backward.reached.values())


def _is_among_steps(optimizer: Optimizer, runs: list[BackwardPass], lost: list[BackwardPass]) -> bool:
    """Whether the passes belong to the training loop, and are no warm-up before it."""
    return len(lost) < len(runs) or lost[0].call.start < optimizer.updates[0].end <= lost[-1].call.start


def _is_lost(gradient: Gradient) -> bool:
    """Whether a gradient was cleared. A clipped one does not count, since the code may skip a step for its norm."""
    return gradient.is_cleared and not gradient.where("clip")


def _has_other_purpose(facts: GraphFacts, backward: BackwardPass) -> bool:
    """Whether the pass is run for an input's gradient, or for a gradient that is kept, as in Grad-CAM."""
    graph, flow = facts.graph, facts.flow
    parameters = {name for optimizer in graph.optimizers for name in optimizer.parameters}
    if not parameters.union(state.name for state in graph.states).issuperset(backward.reached):
        return True
    rest = graph.ops[backward.call.start :]
    whole_pass = itertools.takewhile(lambda op: op.phase in ("backward", "recompute"), rest)
    inside = [op for op in whole_pass if op.phase == "backward"]
    if any(op.site not in (backward.call.site, graph.ops[op.forward_op or 0].site) for op in inside):  # a hook ran
        return True
    # The code may keep a `.grad` after clearing it, or read the gradient of an activation, as with `retain_grad`.
    cleared = (each for each in backward.reached.values() if each.start == "new" and each.is_cleared)
    storages = flow.storages(flow.output(each.events[0].op) for each in cleared)
    kept = {storage for storage in storages if graph.storages[storage].freed is None}
    zeroed = flow.storages(value for op in rest if zeroes(op) for value in op.writes)
    made = flow.storages(value for op in inside if not op.view for value in op.outputs)
    of_leaves = flow.storages(op.outputs[0] for op in inside if op.node == "AccumulateGrad" and op.outputs)
    read = flow.storages(value for op in rest if op.phase == "forward" for value in op.inputs)
    return bool(kept - zeroed or (made - of_leaves) & read)


def _dropped_updates(facts: GraphFacts) -> Iterator[Report]:
    """`p = p - lr * p.grad` in a loop over the parameters changes only the loop's variable."""
    graph, log = facts.graph, facts.gradient_log
    if facts.updates:
        return
    reads = {event.op for gradient in log.gradients for event in gradient.where("read")}
    if not reads:
        return
    weights = {graph.values[value].storage: state for state in facts.parameters for value in state.values}
    read_storages = {graph.values[value].storage for op in graph.ops for value in op.inputs}
    derived: set[int] = set()  # the tensors that were computed from a gradient
    for index, op in enumerate(graph.ops):
        if op.phase != "forward" or not op.outputs or (index not in reads and derived.isdisjoint(op.inputs)):
            continue
        state, result = weights.get(graph.values[op.inputs[0]].storage), graph.values[op.outputs[0]].storage
        if state is None:
            derived.update(op.outputs)
        elif op.name in ("aten.sub.Tensor", "aten.add.Tensor") and result is not None and len(state.values) == 1:
            is_dropped = result not in read_storages and graph.storages[result].freed is not None
            if is_dropped:
                message = (
                    f"The new value of `{state.name}`{wording.at_op(graph, index)} is a new "
                    "tensor that nothing uses, so the weight never changes. Update it in place under "
                    "`torch.no_grad()`, as in `p -= lr * p.grad`."
                )
                yield report_at(graph, index, message, state.name, "not_in_place")
                return


@check(
    FindingKind(
        "repeated_update",
        "warning",
        "One gradient is applied twice, with no backward pass between.",
        topic="update",
        needs=("backward", "optimizer"),
        causes={
            "two_optimizers": "Two optimizers hold the parameter, and both step.",
            "listed_twice": "One optimizer holds it twice, as when two lists of parameters share a tied weight.",
            "stepped_twice": "One optimizer steps twice, as with `scaler.step(optimizer)` and then `optimizer.step()`.",
        },
        per_parameter=True,
    )
)
def repeated_update(facts: GraphFacts) -> Iterator[Report]:
    reported: set[str] = set()
    for optimizer in facts.graph.optimizers:
        twice = {name for name, count in Counter(optimizer.parameters).items() if count > 1}
        for applied in facts.gradient_log.applied_by(optimizer) if twice else ():
            name, site = applied.gradient.parameter, applied.update.site
            if name in twice and name not in reported:
                reported.add(name)
                message = (
                    f"`{optimizer.name}` holds `{name}` twice, so each step{wording.at_line(facts.graph, site)} "
                    "updates it twice. List each parameter once."
                )
                yield Report(message, name, "listed_twice", applied.op, site=site)
    if len(facts.updates) < 2 or facts.is_plain_loop:
        return
    for gradient in facts.gradient_log.gradients:
        for first, second in itertools.pairwise(gradient.where("add", "write", "apply")):
            is_repeat = first.kind == second.kind == "apply" and gradient.where("add", before=first.op)
            if (
                is_repeat
                and gradient.parameter not in reported
                and (report := _applied_twice(facts, gradient, first, second))
            ):
                reported.add(gradient.parameter)
                yield report


def _applied_twice(facts: GraphFacts, gradient: Gradient, first: GradientEvent, second: GradientEvent) -> Report | None:
    assert first.optimizer and first.update and second.optimizer and second.update
    graph, name = facts.graph, gradient.parameter
    lines = wording.at_line(graph, first.update.site), wording.at_line(graph, second.update.site)
    if first.optimizer is second.optimizer:
        if any(first.op < each.call.start < second.op for each in facts.gradient_log.passes):
            return None  # that pass left this parameter out, which other checks explain
        message = (
            f"`{first.optimizer.name}` applied the gradient of `{name}`{lines[0]} and then applied it again{lines[1]}. "
            "Step once for each `backward()`."
        )
        return Report(message, name, "stepped_twice", second.op, site=second.update.site)
    losses = {each.loss: each for each in facts.gradient_log.passes_into(gradient, before=first.op)}
    both = f"both `{first.optimizer.name}`{lines[0]} and `{second.optimizer.name}`{lines[1]}"
    if len(losses) == 1:
        message = f"The gradient of `{name}` is applied by {both}. Give each parameter to one optimizer."
        return Report(message, name, "two_optimizers", second.op, site=second.update.site)
    site = list(losses.values())[-1].site
    message = (
        f"The gradient of `{name}` is the sum of {len(losses)} losses' gradients{wording.at_line(graph, site)}, and "
        f"{both} apply that sum. For each optimizer in turn, clear the gradients, compute its loss, call `backward()` "
        "and step."
    )
    return Report(message, name, "two_optimizers", second.op, site=site)
