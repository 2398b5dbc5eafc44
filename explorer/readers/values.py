"""A program's values: which of them share memory, and the versions that writes make."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from explorer.graph.model import Storage, Value


def non_tensor(type_name: str | None, name: str | None = None) -> Value:
    """A value of which at most the type is known."""
    return Value(None, None, None, None, name=name, type=type_name)


def known_sizes(value: Value) -> tuple[int, ...] | None:
    """The shape, if every dimension is a number."""
    sizes = tuple(size for size in value.shape or () if isinstance(size, int))
    return sizes if sizes == value.shape else None


def element_count(value: Value) -> int | None:
    """The number of elements, if it is known."""
    sizes = known_sizes(value)
    return None if sizes is None else prod(sizes)


class Aliasing(NamedTuple):
    """What an operator's schema says about its inputs' memory."""

    written: list[int]  # the inputs that the operator overwrites
    shared: dict[int, int]  # by the position of a return, the input whose memory that return shares


def aliasing(schema: Any, operands: list[tuple[str, int]]) -> Aliasing:
    """Reads a schema's alias annotations. `operands` are the name of each argument and the id of its value."""
    aliased = [argument for argument in getattr(schema, "arguments", ()) if argument.alias_info]
    written: dict[int, None] = {}
    shared = {}
    for argument in aliased:
        values = [value for name, value in operands if name == argument.name]
        if argument.alias_info.is_write:
            written.update(dict.fromkeys(values))
        for position, result in enumerate(schema.returns):
            # The elements of a returned list carry the annotation, which leaves the list's own set empty.
            if values and result.alias_info and result.alias_info.before_set <= argument.alias_info.before_set:
                shared[position] = values[0]
    return Aliasing(list(written), shared)


class ValueTable:
    """The values so far. An id is a position in `all`."""

    def __init__(self) -> None:
        self.all: list[Value] = []
        self.storages: list[Storage] = []
        self._writers: dict[int | None, list[int]] = defaultdict(list)  # the operators that wrote each storage
        self._newer: dict[int, int] = {}  # the next version of each value that has one
        self._written: list[int | None] = []  # the storage of each write, in order

    def __getitem__(self, index: int) -> Value:
        return self.all[index]

    def add(self, value: Value) -> int:
        """Add a value, with a storage of its own unless it names one."""
        count, dtype = element_count(value), vars(torch).get(value.dtype or "")
        if value.nbytes is None and count is not None and isinstance(dtype, torch.dtype) and value.layout == "strided":
            value = replace(value, nbytes=count * dtype.itemsize)
        if value.storage is None:
            value = replace(value, storage=len(self.storages))
            self.storages.append(Storage(value.nbytes))
        self.all.append(replace(value, version=len(self._writers[value.storage])))
        return len(self.all) - 1

    def write(self, written: list[int], writer: int) -> None:
        """Note that an operator overwrites the memory of these values."""
        for storage in {self[value].storage for value in written}:
            self._writers[storage].append(writer)
            self._written.append(storage)

    @contextlib.contextmanager
    def branch(self) -> Iterator[list[int]]:
        """Forget a block's writes when it ends, since the other branch does not see them.

        The yielded list is filled at the end: for each older storage that the block wrote, its last version.
        """
        first, storages, writes = len(self.all), len(self.storages), len(self._written)
        changed: list[int] = []
        yield changed
        written = set(self._written[writes:])
        inside = [(self[index].storage, index) for index in range(first, len(self.all))]
        last = {storage: index for storage, index in inside if storage in written and (storage or 0) < storages}
        changed += last.values()
        while len(self._written) > writes:
            self._writers[self._written.pop()].pop()
        for _, index in inside:
            if (previous := self[index].previous) is not None and previous < first:
                self._newer.pop(previous, None)  # an inner branch may have removed it

    def add_result(self, value: Value, producer: int, source: int | None, written: list[int]) -> int:
        """Add what an operator returns: new memory, a view of `source`, or the next version of a written `source`."""
        if source is None:
            return self.add(replace(value, producer=producer))
        old = self[source]
        if source not in written or self.is_replaced(source):
            return self.add(replace(value, producer=producer, storage=old.storage))
        if old.role in ("parameter", "buffer"):
            value = old
        self._newer[source] = self.add(replace(value, producer=producer, storage=old.storage, previous=source))
        return self._newer[source]

    def is_replaced(self, index: int) -> bool:
        """Whether a value has a newer version."""
        return index in self._newer

    def current(self, index: int) -> int:
        """The version of a value that the next operator would read. After a write through an alias, it is added."""
        while index in self._newer:
            index = self._newer[index]
        value = self[index]
        writers = self._writers[value.storage]
        if value.version < len(writers):
            self._newer[index] = self.add(replace(value, producer=writers[-1], previous=index))
        return self._newer.get(index, index)
