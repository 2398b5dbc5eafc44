"""Which tensors are losses, and what each tensor was computed from."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence

from explorer.graph.flow import written_through_alias
from explorer.graph.model import Call, Graph, Op

_SHAPE_ONLY = re.compile(r"aten\.(?:(?:empty|zeros|ones|full|rand|randn|randint)_like|new_\w+|sym_\w+)\.")


@functools.cache
def reads_data(name: str) -> bool:
    """Whether an operator reads more of its inputs than their shape."""
    return not _SHAPE_ONLY.match(name)


def is_forward(op: Op) -> bool:
    """Whether the operator is part of a forward pass, first or repeated."""
    return op.phase in ("forward", "recompute")


class Lineage:
    """Facts about one graph that several kinds of finding share, each worked out on first use."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @functools.cached_property
    def backward(self) -> list[int]:
        """The operators of the backward passes."""
        return [index for index, op in enumerate(self.graph.ops) if op.phase == "backward"]

    @functools.cached_property
    def refused(self) -> bool:
        """Whether backward failed because no gradient leads to the loss at all."""
        failure = self.graph.failure
        return failure is not None and "does not require grad and does not have a grad_fn" in failure.message

    @functools.cached_property
    def losses(self) -> set[int]:
        """What backward started from, or was asked to."""
        roots = {value for call in self.starts for value in call.inputs if value is not None}
        return roots or set(self.scalars[-1:] if self.refused else ())

    @functools.cached_property
    def starts(self) -> list[Call]:
        """The calls that started a backward pass from the user's code."""
        calls = self.graph.calls
        return [
            call
            for call in calls
            if call.phase == "backward" and call.parent is not None and calls[call.parent].phase != "backward"
        ]

    @functools.cached_property
    def partial(self) -> bool:
        """Whether some backward pass was asked for chosen gradients only, and so passes parameters by."""
        return any(
            "backward" not in call.name or (call.site is not None and "inputs" in self.graph.sites[call.site].text)
            for call in self.starts
        )

    @functools.cached_property
    def differentiated(self) -> set[int]:
        """The operators whose gradient was seen to be computed. That of `add`, for one, takes no operator."""
        return {op for index in self.backward if (op := self.graph.ops[index].forward_op) is not None}

    @functools.cached_property
    def scalars(self) -> list[int]:
        """The single floating-point numbers that forward computed, in running order."""
        values = self.graph.values
        return [
            value
            for op in self.graph.ops
            if op.phase == "forward"
            for value in op.outputs
            if values[value].shape in ((), (1,)) and "float" in (values[value].dtype or "")
        ]

    @functools.cached_property
    def aliases(self) -> dict[int, list[int]]:
        """For each writer, the versions of other views of what it wrote."""
        found: dict[int, list[int]] = {}
        for index, value in enumerate(self.graph.values):
            if value.previous is not None and value.producer is not None and written_through_alias(self.graph, index):
                found.setdefault(value.producer, []).append(index)
        return found

    def alias_sources(self, op: int) -> Iterator[tuple[int, Sequence[int]]]:
        """Each version that `op` wrote through an alias, with the two tensors whose data it mixes."""
        values = self.graph.values
        for alias in self.aliases.get(op, ()):
            written = [value for value in self.graph.ops[op].outputs if values[value].storage == values[alias].storage]
            previous = values[alias].previous
            yield alias, written if previous is None else [previous, *written]

    def ancestors(self, values: Iterable[int]) -> set[int]:
        """The tensors that any of `values` was computed from."""
        wanted = set(values)
        found: set[int] = set()
        for index in range(len(self.graph.ops) - 1, -1, -1):
            op = self.graph.ops[index]
            for alias, sources in self.alias_sources(index):
                if alias in wanted or alias in found:
                    found.update(sources)
            if reads_data(op.name) and not (wanted.isdisjoint(op.outputs) and found.isdisjoint(op.outputs)):
                found.update(op.inputs)
        return found
