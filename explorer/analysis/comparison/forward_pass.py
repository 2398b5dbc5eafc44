"""A trace's forward pass as distinct tensors, whatever calls made them and however they were reshaped."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from explorer.analysis.comparison.compared_trace import ComparedTrace
from explorer.analysis.view.wording import short_op
from explorer.graph import flow
from explorer.graph.model import Op, Value

# The relative error that rounding explains. In single and double precision, sums over many elements add far more
# than one rounding step. Half precision adds up in float32, so four of its own steps are enough.
_TOLERANCES = {"float64": 1e-11, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}
_FLOAT8_TOLERANCE = 0.25
_INTEGER_TOLERANCE = 1e-7  # integers are exact, but their statistics are floats
_COPIES = frozenset({"clone", "_to_copy", "_unsafe_view", "detach", "contiguous", "to", "reshape", "cat", "lift_fresh"})


@dataclass(eq=False, slots=True)
class ForwardTensor:
    """A tensor with all its reshapes, transposes, copies and casts."""

    ids: list[int]  # positions in `Graph.values`, the original first
    numel: int
    op: int | None  # the operator that made the original
    op_name: str  # such as `add`, also for `aten.add_.Tensor`
    sources: "list[ForwardTensor]"
    tolerance: float  # for the coarsest dtype that this tensor, or any before it, had
    is_float: bool
    is_computed: bool = False  # from parameters or floating-point data, unlike a mask or a table of positions
    is_weight: bool = False
    is_read: bool = False  # by an operator that makes another tensor
    outputs: list[int] = field(default_factory=list)  # the `ids` that are results of the traced code
    variable: str | None = None


class ForwardPass:
    """The forward tensors in running order.

    The `results` are the tensors that the code left in a variable, got from an outermost module, or left unused.
    """

    def __init__(self, side: ComparedTrace) -> None:
        self.side, self.graph = side, side.graph
        self.by_id: dict[int, ForwardTensor] = {}
        self.tensors: list[ForwardTensor] = []
        self._gap_sources = {gap.value: gap.sources for gap in self.graph.gaps}
        for op in self.graph.ops:
            if op.phase == "forward":
                for index in (*op.inputs, *op.outputs):
                    if index not in self.by_id:
                        self._add(index)
        self._mark_results()
        made = (tensor for tensor in self.tensors if tensor.op is not None and not tensor.op_name.startswith("empty"))
        self.results = [tensor for tensor in made if tensor.outputs and tensor.numel]

    def name(self, tensor: ForwardTensor) -> str | None:
        """The name of a parameter, a buffer or an input."""
        return self.graph.values[tensor.ids[0]].name

    def _add(self, index: int) -> None:
        value = self.graph.values[index]
        op = None if value.producer is None else self.graph.ops[value.producer]
        op_name = short_op(op.name).removesuffix("_") if op else ""
        numel, is_float = flow.numel(self.graph, index), "float" in (value.dtype or "")
        tolerance = _rounding_tolerance(value, op)
        read = (*(op.inputs if op else ()), value.previous, *self._gap_sources.get(index, ()))
        known = (self.by_id[each] for each in read if each in self.by_id)
        sources = list(dict.fromkeys(source for source in known if source.numel))

        is_copy = op and (op.view or op_name in _COPIES) and index in op.outputs
        if is_copy and len(sources) == 1 and (sources[0].numel, sources[0].is_float) == (numel, is_float):
            self.by_id[index] = original = sources[0]
            original.ids.append(index)
            original.tolerance = max(original.tolerance, tolerance)
            return

        tolerance = max([tolerance or _INTEGER_TOLERANCE, *(each.tolerance for each in sources if each.is_float)])
        tensor = ForwardTensor([index], numel, value.producer, op_name, sources, tolerance, is_float)
        tensor.is_weight = value.role == "parameter"
        is_data = value.role == "input" if op is None else op_name.startswith(("rand", "normal"))
        tensor.is_computed = is_float and (tensor.is_weight or is_data or any(each.is_computed for each in sources))
        for source in sources:
            source.is_read = True
        self.by_id[index] = tensor
        self.tensors.append(tensor)

    def _mark_results(self) -> None:
        """Sets the tensors' `outputs` and `variable`."""
        graph = self.graph
        results: list[int | None] = [index for _, index in graph.variables]
        in_model: dict[int, bool] = {}  # for each call, whether it is or lies in a module that returned tensors
        for index, call in enumerate(graph.calls):
            is_nested = in_model.get(call.parent or 0, False)
            in_model[index] = is_nested or (call.kind == "module" and any(each in self.by_id for each in call.outputs))
            if in_model[index] and not is_nested and call.phase == "forward":
                results += call.outputs
        for tensor in self.tensors:
            last = None if tensor.is_read else self._last_shape(tensor)
            if last is None or (producer := graph.values[last].producer) is None:
                continue
            op = graph.ops[producer]
            # `backward` and `GradScaler.scale` make tensors too, which are not the user's results.
            is_users = all(graph.calls[call].action is None for call in flow.enclosing_calls(graph.calls, op.call))
            if is_users and not in_model[op.call] and op.outputs[:1] == (last,):
                results.append(last)
        for each in results:
            if each is not None and each in self.by_id and graph.values[each].role == "activation":
                self.by_id[each].outputs.append(each)
        for name, index in graph.variables:
            if index in self.by_id and name != "_":
                self.by_id[index].variable = name

    def _last_shape(self, tensor: ForwardTensor) -> int:
        """The last of a tensor's ids, leaving out autograd's internal detaches."""
        for index in reversed(tensor.ids):
            producer = self.graph.values[index].producer
            if producer is None or not self.graph.ops[producer].internal:
                return index
        return tensor.ids[0]


def upstream(starts: Iterable[ForwardTensor], ends: Container[ForwardTensor] = ()) -> set[ForwardTensor]:
    """The tensors `starts` and all that they were computed from. The search stops at `ends`, which are left out."""
    return flow.reachable(
        (tensor for tensor in starts if tensor not in ends),
        lambda tensor: (source for source in tensor.sources if source not in ends),
    )


def _rounding_tolerance(value: Value, producer: Op | None) -> float:
    """The relative error that a tensor's own dtype explains. It is 0 for integers and booleans."""
    dtype = value.dtype or ""
    if producer and "convolution" in producer.name and dtype == "float32" and (value.device or "").startswith("cuda"):
        return _TOLERANCES["float16"]  # cuDNN uses TF32 by default, which is as precise
    if "float" in dtype:
        return _TOLERANCES.get(dtype, _FLOAT8_TOLERANCE)
    return _TOLERANCES["float32"] if "complex" in dtype else 0
