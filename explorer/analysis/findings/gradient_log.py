"""The history of each `.grad`: which backward passes added to it, and what read, clipped, applied or cleared it."""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

import msgspec

from explorer.analysis.findings.dataflow import calls_around
from explorer.graph.arguments import arguments
from explorer.graph.flow import expression_of, user_site
from explorer.graph.model import Call, Graph, Op, Optimizer, Record, Update, Value

_UNSCALE = "aten._amp_foreach_non_finite_check_and_unscale_."
_ACCUMULATES = ("aten.detach.", "aten.add_.", "aten.add.", "aten.clone.", "aten.new_empty_strided.", "aten._sparse_coo")
_CLAMPS = ("aten.clamp_.", "aten.clamp_min_.", "aten.clamp_max_.", "aten.clip_.")
# "add" is backward's accumulation, and "apply" an optimizer's read. "write" is any other change by the user, and
# "sync" what a hook does during backward, such as an all-reduce.
EventKind = Literal["add", "apply", "clip", "unscale", "read", "write", "sync"]
# "new" follows a `.grad` of None, "zeroed" follows `zero_grad(set_to_none=False)`, and "old" is from before the trace.
GradientStart = Literal["new", "zeroed", "old"]


class BackwardPass(msgspec.Struct, eq=False):
    """One call of `backward` or `autograd.grad`."""

    call: Call
    site: int | None
    loss: object  # a key that is equal for the passes that one line runs on the result of one expression
    is_scaled: bool  # by a GradScaler
    reached: dict[str, "Gradient"] = {}  # by parameter, in the order of arrival


class GradientEvent(Record, frozen=True):
    """Something that the operator `op` did to a gradient."""

    kind: EventKind
    op: int
    backward: int | None = None  # for "add", an index into `GradientLog.passes`
    optimizer: Optimizer | None = None  # for "apply"
    update: Update | None = None  # for "apply"


class Gradient(msgspec.Struct, eq=False):
    """A parameter's `.grad`, from one clearing to the next."""

    parameter: str
    start: GradientStart
    tensor: Value  # a version of the `.grad`, which tells where it lies in memory
    events: list[GradientEvent] = []
    is_cleared: bool = False  # by the end of the trace
    last_use: int = -1  # the last operator that did more than add to it or clip it

    def where(self, *kinds: EventKind, before: float = float("inf")) -> list[GradientEvent]:
        """The events of these kinds."""
        return [event for event in self.events if event.kind in kinds and event.op < before]

    def is_empty(self, op: int) -> bool:
        """Whether it holds only the zeros of `zero_grad` when that operator runs."""
        return self.start == "zeroed" and not self.where("add", "write", "sync", before=op)


class AppliedGradient(msgspec.Struct, frozen=True):
    """A gradient that an optimizer's step read, first in the operator `op`."""

    gradient: Gradient
    op: int
    update: Update


def zeroes(op: Op) -> bool:
    """Whether an operator sets all that it writes to zero."""
    if op.name == "aten.fill_.Scalar":
        return arguments(op).get("value") == 0
    return op.name in ("aten.zero_.default", "aten._foreach_zero_.default")


class GradientLog:
    """All gradients of a trace, read from its operators in one sweep."""

    def __init__(self, graph: Graph, backward_calls: Iterable[Call]) -> None:
        self._graph = graph
        self.passes = [_backward_pass(graph, call) for call in backward_calls if _is_outermost(graph, call)]
        self.gradients: list[Gradient] = []
        steps = [(update, optimizer) for optimizer in graph.optimizers for update in optimizer.updates]
        self._steps = sorted(steps, key=lambda step: step[0].end)
        self._pass_starts = [each.call.start for each in self.passes]
        self._update_ends = [update.end for update, _ in self._steps]
        self._held = {id(optimizer): frozenset(optimizer.parameters) for optimizer in graph.optimizers}
        self._applied: dict[int, list[AppliedGradient]] = defaultdict(list)  # by the optimizer's id
        self._current: dict[str, Gradient] = {}  # by parameter
        self._in_memory: dict[int | None, dict[int | None, Gradient]] = {}  # the current ones, by storage and offset
        self._sweep()

    def applied_by(self, optimizer: Optimizer) -> list[AppliedGradient]:
        """Each gradient that one of the optimizer's steps read."""
        return self._applied[id(optimizer)]

    def has_applied(self, optimizer: Optimizer) -> bool:
        """Whether any of the optimizer's steps had more than the zeros of `zero_grad` to apply."""
        return any(not each.gradient.is_empty(each.op) for each in self.applied_by(optimizer))

    def optimizers_of(self, parameters: Iterable[str]) -> list[Optimizer]:
        """The optimizers that hold any of these parameters."""
        names = set(parameters)
        return [each for each in self._graph.optimizers if not names.isdisjoint(self._held[id(each)])]

    def passes_into(self, gradient: Gradient, before: float = float("inf")) -> list[BackwardPass]:
        """The backward passes that added to a gradient before an operator."""
        return [self.passes[event.backward or 0] for event in gradient.where("add", before=before)]

    def _sweep(self) -> None:
        graph, values, in_memory = self._graph, self._graph.values, self._in_memory
        for tensor in (values[each.value] for each in graph.captures if each.value is not None):
            if tensor.role == "gradient" and (tensor.name or "").endswith(".grad"):
                self._begin(_parameter_name(tensor), "old", tensor)
        if not (self.passes or self.gradients):
            return
        for index, op in enumerate(graph.ops):
            if op.node == "AccumulateGrad" and self._accumulate(index, op):
                continue
            for value in op.inputs:
                if values[value].storage in in_memory:
                    self._use(index, op)
                    break
        for gradient in self._current.values():
            storage = gradient.tensor.storage
            gradient.is_cleared = storage is not None and graph.storages[storage].freed is not None

    def _begin(self, parameter: str, start: GradientStart, tensor: Value) -> Gradient:
        """Ends the parameter's current gradient, and begins a new one."""
        if old := self._current.get(parameter):
            old.is_cleared = True
            self._leave_memory(old)
        gradient = self._current[parameter] = Gradient(parameter, start, tensor)
        self.gradients.append(gradient)
        self._enter_memory(gradient)
        return gradient

    def _enter_memory(self, gradient: Gradient) -> None:
        if gradient.tensor.storage is not None:
            self._in_memory.setdefault(gradient.tensor.storage, {})[gradient.tensor.offset] = gradient

    def _leave_memory(self, gradient: Gradient) -> None:
        if by_offset := self._in_memory.get(gradient.tensor.storage):
            by_offset.pop(gradient.tensor.offset, None)

    def _gradients_in(self, tensor: Value) -> Iterable[Gradient]:
        """The gradients that a tensor is, or is a view of. A flat buffer, such as DDP's bucket, holds several."""
        by_offset = self._in_memory.get(tensor.storage)
        if not by_offset:
            return ()
        exact = by_offset.get(tensor.offset)
        if exact is None or (tensor.nbytes or 0) > (exact.tensor.nbytes or 0):
            return list(by_offset.values())
        return (exact,)

    def _accumulate(self, index: int, op: Op) -> bool:
        """Logs the operator by which backward sets or adds to a `.grad`. Returns False for any other operator."""
        at = bisect.bisect_right(self._pass_starts, index) - 1
        if at < 0 or not op.outputs or not op.name.startswith(_ACCUMULATES):
            return False
        if op.site != self.passes[at].call.site:  # an operator of a hook has the hook's line
            return False
        tensor = self._graph.values[op.outputs[0]]
        parameter = _parameter_name(tensor)
        gradient = self._current.get(parameter)
        if gradient and op.name.startswith("aten.add"):
            self._leave_memory(gradient)  # under `create_graph=True` the sum is a new tensor
            gradient.tensor = tensor
            self._enter_memory(gradient)
        else:
            gradient = self._begin(parameter, "new", tensor)
        self.passes[at].reached[parameter] = gradient
        gradient.events.append(GradientEvent("add", index, at))
        return True

    def _use(self, index: int, op: Op) -> None:
        """Logs what an operator does to each gradient among its inputs."""
        ops, values = self._graph.ops, self._graph.values
        if op.view and op.outputs and index + 1 < len(ops) and op.outputs[0] in ops[index + 1].inputs:
            return  # the next operator says what the view is for
        is_zeroing, written = zeroes(op), set(op.writes)
        for value in op.inputs:
            for gradient in self._gradients_in(values[value]):
                if is_zeroing and (values[value].nbytes or 0) >= (gradient.tensor.nbytes or 0):
                    self._begin(gradient.parameter, "zeroed", gradient.tensor)
                else:
                    self._log(gradient, self._event(index, op, gradient.parameter, value in written))

    def _event(self, index: int, op: Op, parameter: str, is_written: bool) -> GradientEvent:
        if op.name.startswith(_UNSCALE):
            return GradientEvent("unscale", index)
        if self._graph.calls[op.call].clips or (op.phase == "forward" and op.name.startswith(_CLAMPS)):
            return GradientEvent("clip", index)
        if op.phase == "backward":
            return GradientEvent("sync", index)
        if op.phase == "optimizer" and (at := bisect.bisect_right(self._update_ends, index)) < len(self._steps):
            update, optimizer = self._steps[at]
            if parameter in self._held[id(optimizer)]:
                return GradientEvent("apply", index, None, optimizer, update)
        return GradientEvent("write" if is_written else "read", index)

    def _log(self, gradient: Gradient, event: GradientEvent) -> None:
        if event.update is not None:
            if gradient.events and gradient.events[-1].update is event.update:
                return  # a step reads a gradient several times, and applies it once
            self._applied[id(event.optimizer)].append(AppliedGradient(gradient, event.op, event.update))
        gradient.events.append(event)
        if event.kind != "clip":
            gradient.last_use = event.op


def _parameter_name(gradient: Value) -> str:
    return gradient.name.removesuffix(".grad") if gradient.name else f"<leaf {gradient.storage}>"


def _is_outermost(graph: Graph, call: Call) -> bool:
    """Whether a backward pass is not inside another, as that of a reentrant checkpoint is."""
    is_inside = any(above.phase == "backward" for above in calls_around(graph, call.parent))
    return call.action in ("backward", "partial_backward") and not is_inside


def _backward_pass(graph: Graph, call: Call) -> BackwardPass:
    # Backward usually starts with a `ones_like`, which knows the user's line even if a library made the call.
    has_first_op = call.start < len(graph.ops) and graph.calls[graph.ops[call.start].call] is call
    site = user_site(graph, call.start) if has_first_op else call.site
    makers = [op for root in call.inputs if root is not None and (op := graph.values[root].producer) is not None]
    is_scaled = any(graph.calls[graph.ops[op].call].action == "scale" for op in makers)
    return BackwardPass(call, site, (site, *(expression_of(graph, op) for op in makers)), is_scaled)
