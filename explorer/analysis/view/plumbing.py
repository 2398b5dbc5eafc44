"""Folds work that moves no real data: chains of views, and the building of masks and indices."""

from itertools import groupby

from explorer.analysis.view.box import Box, enclose
from explorer.analysis.view.wording import clip, plural, short_op
from explorer.graph.model import Graph, Op, Value

_INDEX_DTYPES = frozenset({"bool", "int32", "int64"})
# These only lay memory out anew for `reshape` and `contiguous`, yet are not views by their schemas.
_RESHAPING = frozenset({"clone", "_unsafe_view", "contiguous"})
_RANDOM = ("rand", "normal", "uniform", "bernoulli", "exponential")


class Plumbing:
    """Knows which of a graph's operators are plumbing."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._carries_data: list[bool] = []
        is_data = [value.producer is None and _is_data_from_outside(value) for value in graph.values]
        for op in graph.ops:
            carries = any(is_data[tensor] for tensor in op.inputs) or _makes_data(graph, op)
            self._carries_data.append(carries)
            if carries:
                for tensor in op.outputs:
                    is_data[tensor] = not _is_index(graph.values[tensor])

    def fold(self, boxes: list[Box]) -> list[Box]:
        """The siblings with runs of plumbing enclosed. Only neighbours are, so folding makes no cycle."""
        folded: list[Box] = []
        for idle, members in groupby(boxes, self._is_idle):
            run = list(members)
            if idle and 1 < len(run) < len(boxes) and any(map(self._touches_indices, run)):
                folded.append(enclose("plumbing", "masks, indices", run, plural(sum(box.size for box in run), "op")))
            else:
                folded += self._fold_views(run)
        return boxes if len(folded) == 1 else folded

    def _fold_views(self, boxes: list[Box]) -> list[Box]:
        chains: list[list[Box]] = []
        made: set[int] = set()  # by the last box, if that was a view
        for box in boxes:
            ops = [self._graph.ops[op] for op in _ops_of_call(box)]
            is_view = all(op.view or short_op(op.name) in _RESHAPING for op in ops)
            if ops and is_view and not made.isdisjoint(ops[0].inputs):
                chains[-1].append(box)
            else:
                chains.append([box])
            made = set(ops[-1].outputs) if ops and is_view else set()
        return [chain[0] if len(chain) == 1 else _view_chain(chain) for chain in chains]

    def _is_idle(self, box: Box) -> bool:
        ops = _ops_of_call(box)
        return bool(ops) and not any(self._carries_data[op] for op in ops)

    def _touches_indices(self, box: Box) -> bool:
        ops = (self._graph.ops[op] for op in _ops_of_call(box))
        return any(_is_index(self._graph.values[tensor]) for op in ops for tensor in (*op.inputs, *op.outputs))


def _ops_of_call(box: Box) -> list[int]:
    """The operators of a plain call. Modules and the like have none here, since they are never plumbing."""
    if box.kind not in ("op", "call"):
        return []
    if box.op is not None:
        return [box.op]
    ops = [child.op for child in box.children if child.op is not None and child.kind == "op"]
    return ops if len(ops) == len(box.children) else []


def _view_chain(chain: list[Box]) -> Box:
    return enclose("plumbing", clip(", ".join(dict.fromkeys(box.label.rpartition(".")[2] for box in chain))), chain)


def _is_index(value: Value) -> bool:
    is_tensor = value.dtype is not None or value.type is None or "Tensor" in value.type
    return value.dtype in _INDEX_DTYPES or not is_tensor


def _is_data_from_outside(value: Value) -> bool:
    return value.role not in ("buffer", "constant", "python") and not _is_index(value)


def _makes_data(graph: Graph, op: Op) -> bool:
    if op.phase in ("backward", "optimizer") or short_op(op.name).startswith(_RANDOM):
        return True
    return any(graph.values[tensor].stop_gradient is False for tensor in op.outputs)
