"""The properties of a box that are compared, and the words for a change in them."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from explorer.analysis.amounts import bytes_text
from explorer.analysis.comparison.compared_trace import ComparedTrace
from explorer.analysis.memory import state_storages
from explorer.analysis.saves import held
from explorer.analysis.view.box import Box
from explorer.analysis.view.wording import short_op
from explorer.graph.arguments import Argument, argument_text
from explorer.graph.meta import shape_text
from explorer.graph.model import Phase, Shape

_MOST_NAMED = 3  # operators or arguments in one note
_SIZES = frozenset({"size", "shape", "input_sizes", "normalized_shape"})  # arguments that repeat a tensor's shape


class BoxSummary(NamedTuple):
    """The properties of one box that are compared."""

    module: str | None = None
    phase: Phase = "forward"
    type: str | None = None
    shape: Shape | None = None
    dtype: str | None = None
    parameters: int | None = None
    saved_bytes: int | None = None  # includes tensors that a neighbour saves too, so it depends on this box alone
    seconds: float | None = None
    operators: tuple[str, ...] = ()
    arguments: tuple[dict[str, Argument], ...] = ()  # of each operator


class Summarizer:
    """Summarises the boxes of one trace."""

    def __init__(self, side: ComparedTrace) -> None:
        self._side = side
        self._saved: dict[int, dict[int, int]] = {}  # by operator, the bytes of each storage that is saved for it
        graph, of_state = side.graph, state_storages(side.graph)
        for save in held(graph).saves:
            storage = graph.values[save.value].storage
            if storage is not None and storage not in of_state:
                self._saved.setdefault(save.op, {})[storage] = graph.storages[storage].nbytes or 0

    def of(self, box: Box | None) -> BoxSummary:
        """A box's summary. For a box that this trace lacks, every field is unknown."""
        if box is None:
            return BoxSummary()
        view, graph, ops = self._side.view, self._side.graph, self._side.operators(box)
        node, result = view.node(box.key), view.result(box.key)
        saved = {storage: size for op in ops for storage, size in self._saved.get(op, {}).items()}
        return BoxSummary(
            module=view.tree.module_of(box),
            phase=box.phase,
            type=graph.calls[box.call or 0].name if box.kind == "module" else None,
            shape=None if result is None else graph.values[result].shape,
            dtype=node.dtype,
            parameters=node.parameters if box.kind != "op" else 0,
            saved_bytes=None if node.saved_bytes is None else sum(saved.values()),
            seconds=node.seconds,
            operators=tuple(short_op(graph.ops[op].name) for op in ops),
            arguments=tuple(self._side.arguments(op) for op in ops),
        )


def changes(left: BoxSummary, right: BoxSummary) -> Iterator[str]:
    """Each property that differs, other than time, in words."""
    if left.type != right.type:
        yield f"type {left.type} to {right.type}"
    # Outside forward, shape and dtype come from a box's last operator, so they count only if the operators are equal.
    if left.phase == "forward" or left.operators == right.operators:
        if left.shape != right.shape:
            yield f"shape {shape_text(left.shape)} to {shape_text(right.shape)}"
        if left.dtype != right.dtype and left.dtype and right.dtype:
            yield f"dtype {left.dtype} to {right.dtype}"
    if left.parameters != right.parameters:
        yield f"parameters {left.parameters:,} to {right.parameters:,}"
    if left.saved_bytes is not None and right.saved_bytes is not None and left.saved_bytes != right.saved_bytes:
        yield f"saved {bytes_text(left.saved_bytes)} to {bytes_text(right.saved_bytes)}"
    if left.type == right.type:
        if left.operators != right.operators:
            before = _count_and_extras(left.operators, right.operators)
            yield f"operators {before} to {_count_and_extras(right.operators, left.operators)}"
        else:
            yield from islice(dict.fromkeys(argument_changes(left, right)), _MOST_NAMED)


def argument_changes(left: BoxSummary, right: BoxSummary) -> Iterator[str]:
    """Each argument that differs between two boxes with the same operators, in words."""
    reported: set[str] = set()  # these would only repeat a change of shape or dtype
    if left.shape != right.shape:
        reported |= _SIZES
    if left.dtype != right.dtype:
        reported.add("dtype")
    for operator, ours, theirs in zip(left.operators, left.arguments, right.arguments, strict=True):
        for name in ours | theirs:
            one, other = ours.get(name, "default"), theirs.get(name, "default")  # torch leaves out default values
            if name not in reported and one != other and argument_text(one) != argument_text(other):  # NaN != NaN
                yield f"{operator}'s {name} {argument_text(one)} to {argument_text(other)}"


def _count_and_extras(operators: tuple[str, ...], others: tuple[str, ...]) -> str:
    """The number of `operators`, and the names of a few that occur less often among `others`."""
    own = list(Counter(operators) - Counter(others))
    return f"{len(operators)}" + (f" (with {', '.join(own[:_MOST_NAMED])})" if own else "")
