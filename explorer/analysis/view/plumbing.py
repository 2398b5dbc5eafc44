"""Folds work that moves no real data: chains of views, and the building of masks and indices."""

from functools import reduce
from itertools import groupby
from operator import or_

import numpy as np

from explorer.analysis.arrays import NO_ID, Groups, Ids, Mask, arrays_of, id_array, mask, where
from explorer.analysis.view.box import FOLDS, Box, enclose
from explorer.analysis.view.folding import split_into_ranges
from explorer.analysis.view.wording import clip, plural, short_op
from explorer.graph.model import Graph, Op, Value

FEW = 6  # up to this many siblings are shown without folding
_INDEX_DTYPES = frozenset({"bool", "int32", "int64"})
_RANDOM = ("rand", "normal", "uniform", "bernoulli", "exponential")

# What an operator does, as bit flags. A call has the flags of all its operators.
_CARRIES_DATA, _COMPUTES, _TOUCHES_INDICES = 1, 2, 4
_REAL_WORK = _CARRIES_DATA | _COMPUTES


class Plumbing:
    """Knows which of a graph's operators and calls are plumbing. A module's `forward` never is."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        arrays, of_op = arrays_of(graph), _op_flags(graph)
        of_call = id_array([0 if call.kind == "call" or call.method else _REAL_WORK for call in graph.calls])
        np.bitwise_or.at(of_call, arrays.call[~arrays.internal], of_op[~arrays.internal])
        self._of_op: list[int] = of_op.tolist()
        self._of_call: list[int] = of_call.tolist()
        for index in range(len(graph.calls) - 1, 0, -1):
            self._of_call[graph.calls[index].parent or 0] |= self._of_call[index]

    def fold(self, boxes: list[Box]) -> list[Box]:
        """The siblings with runs of plumbing enclosed. Only neighbours are, so folding makes no cycle."""
        if len(boxes) <= FEW:
            return boxes
        folded: list[Box] = []
        for carries_data, members in groupby(boxes, lambda box: self._flags(box) & _CARRIES_DATA):
            run = list(members)
            if not carries_data and len(run) > 1 and any(self._flags(box) & _TOUCHES_INDICES for box in run):
                folded.append(_masks(run))
            else:
                folded += self._fold_views(run)
        return boxes if len(folded) == 1 else folded

    def _flags(self, box: Box) -> int:
        if box.kind in FOLDS:
            return reduce(or_, map(self._flags, box.children))
        if box.call is not None and box.size:
            return self._of_call[box.call]
        return _REAL_WORK if box.op is None else self._of_op[box.op]

    def _fold_views(self, boxes: list[Box]) -> list[Box]:
        chains: list[list[Box]] = []
        made: set[int] = set()  # by the last box, if that was a view
        for box in boxes:
            is_view = not self._flags(box) & _COMPUTES
            if is_view and not made.isdisjoint(self._outer_op(box, 0).inputs):
                chains[-1].append(box)
            else:
                chains.append([box])
            made = set(self._outer_op(box, -1).outputs) if is_view else set()
        return [chain[0] if len(chain) == 1 else _view_chain(chain) for chain in chains]

    def _outer_op(self, box: Box, end: int) -> Op:
        while box.children:
            box = box.children[end]
        return Op("", 0) if box.op is None else self._graph.ops[box.op]


def _op_flags(graph: Graph) -> Ids:
    """The flags of each operator."""
    arrays = arrays_of(graph)
    is_index = mask(list(map(_is_index, graph.values)))
    flags = np.where(mask(list(map(_only_reshapes, graph.ops))), 0, _COMPUTES)
    carries_data = _carrying_data(graph, is_index)
    flags[carries_data] |= _CARRIES_DATA
    flags[~carries_data & (arrays.reading(is_index) | arrays.returning(is_index))] |= _TOUCHES_INDICES
    return flags


def _carrying_data(graph: Graph, is_index: Mask) -> Mask:
    """Whether each operator reads or makes data, as all those of backward and of an optimizer do.

    Data is what descends from a floating-point input, a parameter or a random draw, until it becomes an index.
    """
    arrays = arrays_of(graph)
    is_fixed = (arrays.role == "buffer") | (arrays.role == "constant") | (arrays.role == "python")
    is_data = (((arrays.producer == NO_ID) & ~is_fixed) | arrays.requires_grad) & ~is_index
    carries: Mask = (arrays.phase == "backward") | (arrays.phase == "optimizer") | arrays.returning(is_data)
    data = set(where(is_data | (arrays.made_by(carries) & ~is_index)))
    candidates = np.flatnonzero(arrays.made_by(~carries) & ~is_index)
    made: Groups[int] = Groups(len(graph.ops), arrays.producer[candidates], candidates)
    for index in where(~carries):
        op = graph.ops[index]
        if not data.isdisjoint(op.inputs) or short_op(op.name).startswith(_RANDOM):
            carries[index] = True
            data.update(made.at(index))
    return carries


def _only_reshapes(op: Op) -> bool:
    name = short_op(op.name)
    if name == "clone":  # `reshape` and `contiguous` copy by calling clone with a memory format
        return any("contiguous" in text for _, text in op.attributes)
    return (op.view and name != "detach") or name in ("_unsafe_view", "contiguous")


def _masks(run: list[Box]) -> Box:
    parts = [part for box in run for part in (box.children if box.content == "masks" else [box])]
    caption = plural(sum(box.size for box in run), "op")
    return enclose("plumbing", "masks, indices", split_into_ranges(parts), caption, "masks")


def _view_chain(chain: list[Box]) -> Box:
    return enclose("plumbing", clip(", ".join(dict.fromkeys(box.label.rpartition(".")[2] for box in chain))), chain)


def _is_index(value: Value) -> bool:
    """Whether it is a mask, a tensor of integers, or no tensor at all."""
    if value.dtype is not None:
        return value.dtype in _INDEX_DTYPES
    return value.type is not None and "Tensor" not in value.type
