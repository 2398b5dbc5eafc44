"""A graph's fields as NumPy arrays, so that an analysis of a large graph need not visit each operator in Python."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from explorer.analysis.caching import per_graph
from explorer.graph.model import Graph

Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]
NO_ID = -1  # stands for None among `Ids`

_Item = TypeVar("_Item")


def id_array(ids: Sequence[int | None]) -> Ids:
    """Ids as an array, with `NO_ID` for None."""
    try:
        return np.fromiter(ids, np.int64, len(ids))
    except TypeError:
        return np.fromiter([NO_ID if each is None else each for each in ids], np.int64, len(ids))


def object_array(items: Sequence[Any]) -> NDArray[Any]:
    """A flat array of any Python objects. Unlike `np.array`, it does not look inside them."""
    return np.fromiter(items, object, len(items))


def mask(flags: Sequence[bool]) -> Mask:
    """Booleans as an array."""
    return np.frombuffer(bytearray(flags), bool)


def where(flags: Mask) -> list[int]:
    """The positions at which a mask is true."""
    positions: list[int] = np.flatnonzero(flags).tolist()
    return positions


def running_counts(positions: Ids, size: int) -> list[int]:
    """For each number from 0 to `size`, how many of `positions` are lower."""
    counts: list[int] = np.bincount(positions + 1, minlength=size + 1).cumsum().tolist()
    return counts


class Groups(Generic[_Item]):
    """Items sorted by a position below `size`, such as that of their box. Items at one position keep their order.

    >>> groups = Groups(3, np.array([2, 0, 2]), object_array("abc"))
    >>> groups.at(2), groups.between(0, 2)
    (['a', 'c'], ['b'])
    """

    def __init__(self, size: int, positions: Ids, items: NDArray[Any]) -> None:
        self._items: list[_Item] = items[np.argsort(positions, kind="stable")].tolist()
        self._starts = running_counts(positions, size)

    def at(self, position: int) -> list[_Item]:
        """The items at one position."""
        return self._items[self._starts[position] : self._starts[position + 1]]

    def between(self, start: int, end: int) -> list[_Item]:
        """The items at the positions from `start` up to, but without, `end`."""
        return self._items[self._starts[start] : self._starts[end]]


class TensorPairs(NamedTuple):
    """The inputs, or the outputs, of all operators in running order: tensor `values[i]` is one of `ops[i]`'s."""

    ops: Ids
    values: Ids


class GraphArrays:
    """Arrays by operator id and by value id. Each is made when it is first read, and must not be changed."""

    def __init__(self, graph: Graph) -> None:
        self._ops, self._values = graph.ops, graph.values

    @cached_property
    def phase(self) -> NDArray[Any]:
        """Each `Op.phase`."""
        return object_array([op.phase for op in self._ops])

    @cached_property
    def grad_mode(self) -> NDArray[Any]:
        """Each `Op.grad_mode`."""
        return object_array([op.grad_mode for op in self._ops])

    @cached_property
    def internal(self) -> Mask:
        """Each `Op.internal`."""
        return mask([op.internal for op in self._ops])

    @cached_property
    def call(self) -> Ids:
        """Each `Op.call`."""
        return id_array([op.call for op in self._ops])

    @cached_property
    def forward_op(self) -> Ids:
        """Each `Op.forward_op`."""
        return id_array([op.forward_op for op in self._ops])

    @cached_property
    def inputs(self) -> TensorPairs:
        """Every `Op.inputs`."""
        return _flattened([op.inputs for op in self._ops])

    @cached_property
    def outputs(self) -> TensorPairs:
        """Every `Op.outputs`."""
        return _flattened([op.outputs for op in self._ops])

    @cached_property
    def producer(self) -> Ids:
        """Each `Value.producer`."""
        return id_array([value.producer for value in self._values])

    @cached_property
    def storage(self) -> Ids:
        """Each `Value.storage`."""
        return id_array([value.storage for value in self._values])

    @cached_property
    def role(self) -> NDArray[Any]:
        """Each `Value.role`."""
        return object_array([value.role for value in self._values])

    @cached_property
    def requires_grad(self) -> Mask:
        """Whether each tensor is known to require a gradient."""
        return mask([value.stop_gradient is False for value in self._values])

    @cached_property
    def first_values(self) -> dict[int, int]:
        """The first tensor in each storage, in order of those tensors."""
        storages, firsts = np.unique(self.storage, return_index=True)
        firsts = np.sort(firsts[storages != NO_ID])
        return dict(zip(self.storage[firsts].tolist(), firsts.tolist(), strict=True))

    def made_by(self, ops: Mask) -> Mask:
        """For each tensor, whether its producer is one of `ops`."""
        return np.append(ops, False)[self.producer]  # `NO_ID` picks the appended entry

    def reading(self, values: Mask) -> Mask:
        """For each operator, whether one of `values` is among its inputs."""
        return self._having(self.inputs, values)

    def returning(self, values: Mask) -> Mask:
        """For each operator, whether one of `values` is among its outputs."""
        return self._having(self.outputs, values)

    def _having(self, pairs: TensorPairs, values: Mask) -> Mask:
        return np.bincount(pairs.ops[values[pairs.values]], minlength=len(self._ops)) > 0


@per_graph
def arrays_of(graph: Graph) -> GraphArrays:
    """A graph's arrays."""
    return GraphArrays(graph)


def _flattened(tensors: list[tuple[int, ...]]) -> TensorPairs:
    counts = np.fromiter(map(len, tensors), np.int64, len(tensors))
    return TensorPairs(np.arange(len(tensors)).repeat(counts), np.fromiter(chain.from_iterable(tensors), np.int64))
