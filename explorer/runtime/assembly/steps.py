"""Divides a recording into steps, and gives each hand-written update a box as an optimizer's step has.

`recording/steps.py` counts by the same rules while the code runs.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from explorer.graph.flow import enclosing_calls
from explorer.graph.model import Call, Op, State, Step, StepKind, Storage, Value
from explorer.runtime._torch.autograd import ACCUMULATE
from explorer.runtime.assembly.calls import CallTree
from explorer.runtime.recording.log import RecordingLog

_ZEROES = ("aten.zero_.", "aten._foreach_zero_.")
_SUMS = ("aten.add.", "aten.sub.", "aten.addcdiv.")


def box_manual_updates(
    tree: CallTree, ops: list[Op], values: Sequence[Value], storages: Sequence[Storage]
) -> list[int]:
    """Move the operators of each hand-written update into one call, and give the moment at which each one ends."""
    ends = []
    for first, write, end in list(_manual_updates(ops, values, storages)):
        chains = [list(enclosing_calls(tree.calls, call)) for call in {op.call for op in ops[first:end]}]
        beside = [*ops[first - 1 : first], *ops[end : end + 1]]
        does_more = {call for op in beside for call in enclosing_calls(tree.calls, op.call)}
        around = [call for call in chains[0] if all(call in chain for chain in chains)]
        # A function that does nothing but the update needs no box of its own around the update's.
        replaced = [call for call in around if call not in does_more]
        site = tree.calls[replaced[-1]].site if replaced else ops[write].site
        tree.moment = first
        box = tree.add("call", "manual update", around[len(replaced)], "optimizer", site=site, action="step")
        ops[first:end] = [replace(op, call=box, phase="optimizer") for op in ops[first:end]]
        ends.append(end)
    return ends


def _manual_updates(
    ops: Sequence[Op], values: Sequence[Value], storages: Sequence[Storage]
) -> Iterator[tuple[int, int, int]]:
    """Each update's first operator, its first write to a weight, and its end."""
    gaps = list(_after_each_backward(ops))
    weights = {
        value.storage
        for value in (values if gaps else ())
        if value.stop_gradient is False and (value.producer is None or ops[value.producer].node is None)
    }
    from_gradients = {values[value].storage for op in ops if op.phase == "backward" for value in op.outputs} - weights
    gradients = set(from_gradients)

    def memory(ids: Sequence[int]) -> set[int | None]:
        return {values[value].storage for value in ids}

    def replaces_weight(op: Op) -> bool:
        """As in `p.data = p.data - lr * p.grad`, after which the old weight is freed."""
        old = values[op.inputs[0]].storage
        return old is not None and old in weights and op.name.startswith(_SUMS) and storages[old].freed is not None

    for gap in gaps:
        writes = []
        for index in gap:
            op = ops[index]
            if not from_gradients.isdisjoint(memory(op.inputs)):
                if not weights.isdisjoint(memory(op.writes)) or replaces_weight(op):
                    writes.append(index)
                else:
                    from_gradients |= memory(op.outputs) - weights
        if not writes:
            continue
        first, needed = writes[0], set(ops[writes[0]].inputs)
        for index in range(first - 1, gap.start - 1, -1):
            op = ops[index]
            # Clipping writes the gradients, and is no part of the update.
            if not needed.isdisjoint(op.outputs) and gradients.isdisjoint(memory(op.writes)):
                first = index
                needed.update(op.inputs)
        end = writes[-1] + 1
        for index in range(end, gap.stop):
            if ops[index].name.startswith(_ZEROES):
                end = index + 1
            elif ops[index].name != "aten.detach.default":
                break
        yield first, writes[0], end


def _after_each_backward(ops: Sequence[Op]) -> Iterator[range]:
    """The operators between the end of a backward pass and the next operator that autograd records."""
    start = None
    for index, op in enumerate(ops):
        if op.phase != "forward" or op.node is not None:
            if start is not None and start < index:
                yield range(start, index)
            start = index + 1 if op.phase == "backward" else None
    if start is not None and start < len(ops):
        yield range(start, len(ops))


def counts_optimizers(log: RecordingLog) -> bool:
    """Whether steps were chosen by counting those of optimizers, even if none of them was recorded."""
    return log.loop.kind == "optimizer" and bool(log.options.step or log.options.until)


def steps_of(
    log: RecordingLog, calls: Sequence[Call], ops: Sequence[Op], states: Sequence[State], manual_ends: list[int]
) -> tuple[Step, ...]:
    """The steps, which together cover all operators."""
    kind: StepKind = "call"
    if log.steps or manual_ends:
        kind = "optimizer" if log.steps else "manual"
    if log.options.until or (kind == "call" and (counts_optimizers(log) or log.loop.kind == "manual")):
        kind, ends = log.loop.kind, [len(ops)]
    elif kind == "call":
        ends = [*_new_passes(calls, ops, states), len(ops)]
    else:
        ends = [step.moment for step in log.steps] or list(manual_ends)
        # What follows the last update, such as reading the loss, is a step of its own only if it begins to train.
        if any(op.node is not None for op in ops[ends[-1] :]):
            ends.append(len(ops))
        ends[-1] = len(ops)
    return tuple(Step(number, end, kind) for number, end in enumerate(ends, log.loop.first))


def _new_passes(calls: Sequence[Call], ops: Sequence[Op], states: Sequence[State]) -> Iterator[int]:
    """The moments at which an outermost module with parameters is called again.

    Without such a module, they are those at which autograd starts to record again after a backward pass.
    """
    holders = set[str]()
    for state in states:
        for name in (state.name, *state.tied_to) if state.role == "parameter" else ():
            while (name := name.rpartition(".")[0]) and name not in holders:
                holders.add(name)
    is_inside, called = [False], set[str | None]()
    for call in calls[1:]:
        is_call = call.kind == "module" and call.method is None and call.phase == "forward"
        if is_call and not is_inside[call.parent or 0] and call.module in holders:
            if call.module in called:
                yield call.start
                called.clear()
            called.add(call.module)
        is_inside.append(is_call or is_inside[call.parent or 0])
    has_gradients = False
    for index, op in enumerate(() if called else ops):
        if has_gradients and op.phase == "forward" and op.node is not None:
            has_gradients = False
            yield index
        has_gradients |= op.node == ACCUMULATE
