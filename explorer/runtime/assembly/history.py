"""`earlier_graph`: captures whose autograd graph was built before the trace."""

from collections.abc import Iterator

from explorer.graph.findings import Report, report_at
from explorer.graph.model import Graph
from explorer.runtime._torch.autograd import saves_tensors
from explorer.runtime.recording.log import RecordingLog
from explorer.runtime.recording.records import CaptureRecord

_STARTS = "Backward starts from `{name}`, whose graph was built before this trace."
_UNSEEN = "`{name}` has autograd history from before this trace, and that part of the graph is not shown."
_FREED = (
    "`{name}` has autograd history from before this trace. Backward frees that history, so this code cannot run "
    "twice. {advice}"
)
_CARRIED = "It is carried from step to step, so pass on `{name}.detach()`."
_DERIVED = "It was computed once from `{weight}`, which is being trained. Compute it in each step, as in `forward`."
_FEATURES = "Compute `{name}` again in each step or, if what made it is not to learn, once under `torch.no_grad()`."
_NO_PARAMETER = (
    "`{name}` is the result of an operation on a parameter, such as `.to(...)`, and not the parameter itself. So "
    "`parameters()` does not list it, and it never learns. Wrap it last: `nn.Parameter(tensor.to(...))`."
)
_OUTDATED = (
    "`{name}` was computed before this trace, and is used again after the optimizer has updated the parameters behind "
    "it. Compute it in each step."
)


def earlier_graphs(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    """A report for each such capture, at the first operator that uses it."""
    waiting = {capture.value: capture.name for capture in graph.captures if capture.has_history}
    if not waiting:
        return
    reached = _reached_by_backward(graph)
    freed = reached if _cannot_run_twice(log, graph) else set()
    outdated = reached & _read_after_update(graph)
    leaves = _leaves_behind(log, graph)
    for index, op in enumerate(graph.ops):
        for value in op.inputs:
            if (name := waiting.pop(value, None)) is None:
                continue
            if op.phase == "backward" and op.node is None:
                yield report_at(graph, index, _STARTS.format(name=name), name, is_benign=True)
            elif op.phase == "forward" and value in reached and _is_lost_parameter(log, graph, value, leaves):
                yield report_at(graph, index, _NO_PARAMETER.format(name=name), name)
            elif op.phase == "forward" and value in freed:
                advice = _advice(log, graph, value, name, leaves)
                yield report_at(graph, index, _FREED.format(name=name, advice=advice), name)
            elif op.phase == "forward" and value in outdated:
                yield report_at(graph, index, _OUTDATED.format(name=name), name)
            elif op.phase == "forward" and (value in reached or log.loop.first == 1):
                # In a later step, history that backward does not reach is usually just that of the step before.
                yield report_at(graph, index, _UNSEEN.format(name=name), name, is_benign=True)


def _leaves_behind(log: RecordingLog, graph: Graph) -> list[CaptureRecord]:
    """The leaves that got a gradient although no recorded forward operator read them."""
    read = {graph.values[value].storage for op in graph.ops if op.phase == "forward" for value in op.inputs}
    leaves = {record.details.accumulates.id for record in log.ops if record.details.accumulates}
    return [each for each in log.captures.records if each.tensor.id in leaves and each.tensor.storage.id not in read]


def _is_lost_parameter(log: RecordingLog, graph: Graph, value: int, leaves: list[CaptureRecord]) -> bool:
    """Whether a tensor that the code keeps stands for a parameter of its shape, to which no name leads."""
    shape = graph.values[value].shape
    lost = (each for each in leaves if each.role == "parameter" and not each.by_ref)
    return not _is_carried(log, value) and any(graph.values[each.tensor.id].shape == shape for each in lost)


def _is_carried(log: RecordingLog, value: int) -> bool:
    """Whether the code put another tensor in its place, as it does with an RNN's hidden state."""
    captured = next(each for each in log.captures.records if each.tensor.id == value)
    end = log.captures.at_end.get(value)
    return not captured.by_ref or (end is not None and end.address != captured.address)


def _advice(log: RecordingLog, graph: Graph, value: int, name: str, leaves: list[CaptureRecord]) -> str:
    """Detaching is right for state, and would stop the training of a weight that the tensor is derived from."""
    if _is_carried(log, value):
        return _CARRIED.format(name=name)
    behind, owner = {each.tensor.id for each in leaves}, name.rpartition(".")[0]
    for state in graph.states:
        if not behind.isdisjoint(state.values) and (
            state.in_optimizer or (owner and state.name.startswith(f"{owner}."))
        ):
            return _DERIVED.format(weight=state.name)
    return _FEATURES.format(name=name)


def _cannot_run_twice(log: RecordingLog, graph: Graph) -> bool:
    """Whether backward freed tensors that were saved before the traced code began, or found them freed."""
    if graph.failure is not None and graph.failure.cause == "freed_graph":
        return True
    if log.loop.first > 1:  # the traced code itself may have built that graph, in an earlier step
        return False
    records, nodes = log.ops, log.autograd
    first = min(
        [*nodes.function_calls, *(record.sequence_nr for record in records if record.running is None)], default=0
    )
    earlier = (key.name for key in nodes.released.keys() - nodes.made_by if key.sequence_nr < first)
    return any(map(saves_tensors, earlier))


def _read_after_update(graph: Graph) -> set[int]:
    """The tensors that forward reads both before and after the optimizer updates a parameter of an earlier graph.

    Such a parameter got a gradient although no recorded forward operator read it.
    """
    forward = [(index, op) for index, op in enumerate(graph.ops) if op.phase == "forward" and op.node is not None]
    read = {value for _, op in forward for value in op.inputs}
    earlier = {
        value
        for state in graph.states
        if state.gradient is not None and read.isdisjoint(state.values)
        for value in state.values
    }
    updates = (
        index for index, op in enumerate(graph.ops) if op.phase == "optimizer" and earlier.intersection(op.writes)
    )
    update = next(updates, len(graph.ops))
    before = {value for index, op in forward if index < update for value in op.inputs}
    return before & {value for index, op in forward if index > update for value in op.inputs}


def _reached_by_backward(graph: Graph) -> set[int]:
    """The tensors that a backward pass sends a gradient to."""
    reached = {root for call in graph.calls if call.action == "backward" for root in call.inputs if root is not None}
    differentiated = {op.forward_op for op in graph.ops}
    for index in range(len(graph.ops) - 1, -1, -1):
        op = graph.ops[index]
        is_reached = index in differentiated or not reached.isdisjoint(op.outputs)
        if is_reached and op.node is not None and op.phase == "forward":
            reached.update(value for value in op.inputs if not graph.values[value].stop_gradient)
    return reached
