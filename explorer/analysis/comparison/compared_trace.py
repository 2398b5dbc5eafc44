"""One of two compared traces: what each of its boxes runs, takes and gives."""

from collections import defaultdict
from functools import cached_property

from explorer.analysis.view import View
from explorer.analysis.view.box import Box
from explorer.analysis.view.wiring import STATE_ROLES, user_level
from explorer.graph.arguments import Argument, arguments
from explorer.graph.flow import UNINITIALISED_OPS
from explorer.graph.model import State, Stats

_PLACEMENT = frozenset({"device", "pin_memory", "non_blocking"})  # arguments that do not change what is computed
_DIMENSIONS = frozenset({"dim", "dim0", "dim1", "dims"})


class ComparedTrace:
    """Queries on the boxes of one trace. Operators and tensors are given by their ids."""

    def __init__(self, view: View) -> None:
        self.view, self.graph, self.tree = view, view.graph, view.tree

    def operators(self, box: Box) -> list[int]:
        """The operators in a box, without autograd's internal detaches."""
        return [inner.op for inner in self.tree.inside(box) if inner.op is not None]

    def operator_names(self, box: Box) -> list[str]:
        """The names of the operators in a box."""
        return [self.graph.ops[op].name for op in self.operators(box)]

    def arguments(self, op: int) -> dict[str, Argument]:
        """An operator's arguments, without its device and with dimensions counted from the front."""
        record = self.graph.ops[op]
        found = {name: value for name, value in arguments(record).items() if name not in _PLACEMENT}
        found = dict.fromkeys(record.operands, "tensor") | found
        for name in _DIMENSIONS.intersection(found):
            # The `dim` of `stack` and `unsqueeze` refers to the result, and that of a reduction to the input.
            shapes = (self.graph.values[tensor].shape for tensor in (*record.inputs[:1], *record.outputs[:1]))
            found[name] = _from_front(found[name], max((len(shape or ()) for shape in shapes), default=0))
        return found

    def name(self, box: Box) -> str:
        """`model.h.3`, or `F.gelu in model.h.3`."""
        module = self.tree.module_of(box)
        if not module:
            return box.label
        return module if box.kind == "module" else f"{box.label} in {module}"

    def starts_phase(self, box: Box) -> bool:
        """Whether a box is a call of `backward` or of an optimizer's `step`."""
        if box.kind != "call" or box.call is None or box.phase not in ("backward", "optimizer"):
            return False
        return self.graph.calls[self.graph.calls[box.call].parent or 0].phase == "forward"

    def weight_statistics(self, box: Box) -> tuple[Stats, ...]:
        """The statistics of the parameters that a box reads. Constant parameters identify no layer, so are left out."""
        values = (self.graph.values[tensor] for op in self.operators(box) for tensor in self.graph.ops[op].inputs)
        return tuple(value.stats for value in values if value.role == "parameter" and value.stats and value.stats.std)

    def operands(self, box: Box) -> list[int]:
        """The tensors that a box takes from outside itself."""
        taken = dict.fromkeys(tensor for op in self.operators(box) for tensor in self.graph.ops[op].inputs)
        return [tensor for tensor in taken if not self._made_in(box, tensor)]

    def inputs(self, box: Box) -> list[int]:
        """A box's operands other than parameters and buffers. In backward, only the gradients."""
        roles = {tensor: self.graph.values[tensor].role for tensor in self.operands(box)}
        if box.phase == "backward":
            return [tensor for tensor, role in roles.items() if role == "gradient"]
        return [tensor for tensor, role in roles.items() if role not in STATE_ROLES]

    def results(self, box: Box) -> list[int]:
        """What a module returned. For any other box, the tensors that it made and later code uses.

        A tensor that only backward reads, such as a dropout's mask, is left out. So are parameters' gradients, buffers
        and an optimizer's state, which are compared by name.
        """
        graph = self.graph
        if box.phase == "forward" and box.call is not None and box.kind in ("module", "function"):
            return [tensor for tensor in dict.fromkeys(graph.calls[box.call].outputs) if tensor is not None]
        ops = [op for op in self.operators(box) if graph.ops[op].phase == box.phase]
        made = [tensor for op in ops for tensor in graph.ops[op].outputs]
        used = [tensor for tensor in made if tensor in self.variables or self._is_read_outside(box, tensor)]
        last = graph.ops[max(ops)].outputs[:1] if ops else ()
        return [tensor for tensor in used or last if self._is_result(box, tensor)]

    def producing_call(self, tensor: int) -> Box:
        """The call, as the user wrote it, that made a tensor."""
        return user_level(self.tree.of_op[self.graph.values[tensor].producer or 0])

    def first_reader(self, tensor: int) -> int | None:
        """The first operator that reads a tensor without overwriting it."""
        return next((op for op in self.readers.get(tensor, ()) if tensor not in self.graph.ops[op].writes), None)

    def gradients(self, state: State) -> list[int]:
        """Every version of a parameter's `.grad` that the trace made."""
        return self._named_gradients.get(f"{state.name}.grad", [])

    @cached_property
    def readers(self) -> dict[int, list[int]]:
        """The operators that read each tensor, without autograd's internal detaches."""
        found = defaultdict(list)
        for index, op in enumerate(self.graph.ops):
            for tensor in () if op.internal else op.inputs:
                found[tensor].append(index)
        return dict(found)

    @cached_property
    def variables(self) -> dict[int, str]:
        """The variable in which the code left each tensor."""
        return {tensor: name for name, tensor in self.graph.variables}

    def is_uninitialised(self, tensor: int, box: Box | None = None) -> bool:
        """Whether a tensor's memory came from `empty`, so that a part may not have been written yet.

        A single call, given as `box`, is trusted to fill what it allocates itself.
        """
        allocator = self._allocators.get(self.graph.values[tensor].storage)
        if allocator is None:
            return False
        return not (box and box.is_primitive and box.holds(self.tree.of_op[allocator]))

    def _made_in(self, box: Box, tensor: int) -> bool:
        producer = self.graph.values[tensor].producer
        return producer is not None and box.holds(self.tree.of_op[producer])

    def _is_read_outside(self, box: Box, tensor: int) -> bool:
        readers = (self.tree.of_op[op] for op in self.readers.get(tensor, ()))
        return any(reader.phase == box.phase and not box.holds(reader) for reader in readers)

    def _is_result(self, box: Box, tensor: int) -> bool:
        value = self.graph.values[tensor]
        if self.is_uninitialised(tensor, box):
            return False
        if box.phase == "backward":
            return value.role == "gradient" and value.storage not in self._gradient_storages
        return value.role not in ("buffer", "optimizer_state")

    @cached_property
    def _allocators(self) -> dict[int | None, int]:
        """By storage, the operator that allocated it without writing to it."""
        return {
            self.graph.values[tensor].storage: index
            for index, op in enumerate(self.graph.ops)
            if op.name.startswith(UNINITIALISED_OPS)
            for tensor in op.outputs
        }

    @cached_property
    def _named_gradients(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for tensor, value in enumerate(self.graph.values):
            if value.role == "gradient" and value.name and value.producer is not None:
                found[value.name].append(tensor)
        return dict(found)

    @cached_property
    def _gradient_storages(self) -> set[int | None]:
        return {self.graph.values[tensor].storage for state in self.graph.states for tensor in self.gradients(state)}


def _from_front(dim: Argument, rank: int) -> Argument:
    if isinstance(dim, tuple):
        return tuple(_from_front(each, rank) for each in dim)
    return dim + rank if isinstance(dim, int) and dim < 0 else dim
