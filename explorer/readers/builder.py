"""Builds a `Graph` from a program's nodes, whichever format they came in."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec.structs import replace

from explorer.graph.file import encodable
from explorer.graph.model import Capture, GradMode, Graph, Op, Role, State, Value
from explorer.graph.products import may_multiply
from explorer.readers.arguments import Arguments, Ref, attributes, refs
from explorer.readers.calls import ProgramCalls
from explorer.readers.sites import NodeSites
from explorer.readers.values import ValueTable, aliasing, element_count, known_sizes
from explorer.runtime.assembly import flops


class ProgramBuilder:
    """Takes values and operators in program order. An operator goes into the innermost of the open `calls`."""

    def __init__(self, name: str, origin: str) -> None:
        self._name, self._origin = name, origin
        self._values = ValueTable()
        self._ops: list[Op] = []
        self._captures: list[Capture] = []
        self._states: dict[int, State] = {}
        self.calls = ProgramCalls(name, self._ops)
        self.grad_mode: GradMode = "on"

    def capture(self, value: Value, name: str, role: Role) -> Ref:
        """Add an input or a constant."""
        index = self._values.add(replace(value, name=name, role=role))
        self._captures.append(Capture(name, role, True, index))
        return Ref(index)

    def state(
        self, value: Value, names: Sequence[str], role: Literal["parameter", "buffer"], alias_of: str | None = None
    ) -> Ref:
        """Add a parameter or a buffer, which has several names if it is tied."""
        ref = self.capture(value, names[0], role)
        self._states[ref.id] = State(
            name=names[0],
            role=role,
            module=names[0].rpartition(".")[0] or None,
            shape=value.shape,
            dtype=value.dtype or "unknown",
            device=value.device or "unknown",
            stop_gradient=bool(value.stop_gradient),
            numel=element_count(value),
            nbytes=self._values[ref.id].nbytes,
            tied_to=tuple(names[1:]),
            alias_of=alias_of,
        )
        return ref

    def op(
        self, name: str, arguments: Arguments, results: Sequence[Sequence[Value]], sites: NodeSites, schema: Any = None
    ) -> list[list[Ref]]:
        """Add an operator. `results` has the values of each return, and `schema` tells what it views and writes."""
        index, values = len(self._ops), self._values
        operands = [(key, values.current(ref.id)) for key, argument in arguments for ref in refs(argument)]
        written, shared = aliasing(schema, operands)
        values.write(written, index)
        made = [
            [values.add_result(value, index, shared.get(position), written) for value in result]
            for position, result in enumerate(results)
        ]
        inputs = tuple(value for _, value in operands)
        returned = [value for result in made for value in result]
        unreturned = [values.current(value) for value in written if not values.is_replaced(value)]
        view = bool(shared) and not written
        self._ops.append(
            Op(
                name,
                self.calls.innermost,
                inputs=inputs,
                operands=tuple(key for key, _ in operands),
                outputs=(*returned, *unreturned),
                results=tuple(position for position, result in enumerate(made) for _ in result),
                writes=tuple(written),
                attributes=attributes(arguments),
                grad_mode=self.grad_mode,
                site=self.calls.site(sites.innermost),
                user_site=self.calls.site(sites.user),
                view=view,
                flops=0 if view else self._flops(name, inputs, returned, arguments),
            )
        )
        return [[Ref(value) for value in result] for result in made]

    def current(self, argument: Any) -> Any:
        """For a `Ref`, the version of its value that the next operator would read. Other arguments are unchanged."""
        return Ref(self._values.current(argument.id)) if isinstance(argument, Ref) else argument

    def branch(self) -> contextlib.AbstractContextManager[list[int]]:
        """One branch of an `if`, whose writes the other branch does not see. Pass the list it yields to `merge`."""
        return self._values.branch()

    def merge(self, branches: Mapping[str, Sequence[int]]) -> None:
        """Make the last operator, which joins these branches, the writer of all that they may have written."""
        op = self._ops[-1]
        given = set(zip(op.operands, op.inputs, strict=True))
        extra = [(part, value) for part, values in branches.items() for value in values if (part, value) not in given]
        written = [value for values in branches.values() for value in values]
        self._values.write(written, len(self._ops) - 1)
        inputs, operands = (*op.inputs, *(value for _, value in extra)), (*op.operands, *(part for part, _ in extra))
        self._ops[-1] = replace(op, inputs=inputs, operands=operands, writes=tuple(written))

    def finish(self, inputs: Any, outputs: Any) -> Graph:
        """The graph of a program with these nested inputs and outputs."""
        values = self._values
        versions = {first: [first] for first in self._states}
        returned = [values.current(ref.id) for ref in refs(outputs)]
        for index, value in enumerate(values.all):
            if value.previous in versions:  # all versions of a state share one list
                versions[index] = versions[value.previous]
                versions[index].append(index)
        names = ["output"] if len(returned) == 1 else [f"output[{index}]" for index in range(len(returned))]
        graph = Graph(
            self._name,
            self.calls.finish(values.all, [ref.id for ref in refs(inputs)], returned),
            tuple(self._ops),
            tuple(values.all),
            tuple(values.storages),
            tuple(self.calls.site_ids),
            states=tuple(replace(state, values=tuple(versions[first])) for first, state in self._states.items()),
            captures=tuple(self._captures),
            variables=tuple(zip(names, returned, strict=True)),
            origin=self._origin,
        )
        return encodable(graph)

    def _flops(self, name: str, inputs: Sequence[int], outputs: Sequence[int], arguments: Arguments) -> int | None:
        """An operator's FLOPs, or None if they depend on a shape that is not known."""
        if not may_multiply(name):
            return 0
        shapes = [shape for index in (*inputs, *outputs[:1]) if (shape := known_sizes(self._values[index])) is not None]
        if len(shapes) != len(inputs) + 1:
            return None
        return flops.count_by_name(name, shapes[:-1], shapes[-1], transposed=bool(dict(arguments).get("transposed")))
