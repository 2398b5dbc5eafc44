"""Recognises tensors that the recording has seen before, without holding them or putting attributes on them.

Any weak reference to a tensor breaks `torch.utils.swap_tensors`, and addresses are reused at once. So a tensor is
known by its address together with its geometry and a weak reference to its storage.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch import Tensor

from explorer.graph.model import Dim, Shape
from explorer.runtime._torch.dispatch import no_torch_dispatch, no_torch_function
from explorer.runtime._torch.tensors import (
    FakeTensor,
    address_of,
    has_symbolic_sizes,
    has_torch_dispatch,
    member_shapes,
)
from explorer.runtime.core.arguments import PLAIN_TENSORS
from explorer.runtime.core.distributed import placement
from explorer.runtime.core.sizes import nbytes


class SpecialLayout(msgspec.Struct, frozen=True, gc=False):
    """What sets a sparse, nested or subclassed tensor apart."""

    layout: str
    type: str | None
    nbytes: int | None
    placement: str | None = None
    local_shape: Shape | None = None
    members: tuple[tuple[int, ...], ...] = ()  # the shapes inside a nested tensor, if the host knows them


class Geometry(msgspec.Struct, frozen=True, gc=False):
    """How a tensor's elements lie in its storage: what `as_strided` takes, and the dtype."""

    shape: Any  # a `torch.Size` or, with unknown sizes, a `Shape`
    strides: Any  # None if it is not dense, and likewise the offset
    offset: Any
    dtype: torch.dtype
    special: SpecialLayout | None = None


class StorageRecord(msgspec.Struct, gc=False, eq=False):
    """A storage, and what has happened to it. It becomes a `graph.Storage`."""

    id: int
    ref: weakref.ref[Any]
    nbytes: int | None
    device: str
    made: bool  # by a recorded operator
    writer: int | None  # the last operator to make or write it
    last: int = 0  # the id of the newest `TensorRecord` that uses it
    writes: int = 0


class TensorRecord(msgspec.Struct, gc=False, eq=False):
    """One version of one tensor. It becomes a `graph.Value`."""

    id: int
    storage: StorageRecord
    geometry: Geometry
    writes: int  # its storage's count of writes when this version began
    producer: int | None
    counter: int | None = None  # torch's own version counter, once it is known
    previous: int | None = None  # the version that it replaced
    requires_grad: bool = False


class _NoStorage:
    """Stands for the storage of a tensor that has none."""


_NO_STORAGE = _NoStorage()


def storage_of(tensor: Tensor) -> Any:
    """The storage that holds a tensor's data, looking through wrapper subclasses."""
    if type(tensor) not in PLAIN_TENSORS and has_torch_dispatch(tensor):
        flatten = getattr(tensor, "__tensor_flatten__", None)
        inner = [getattr(tensor, name) for name in flatten()[0]] if flatten else list(vars(tensor).values())
        for candidate in inner:
            if isinstance(candidate, Tensor) and (flatten or candidate.shape == tensor.shape):
                return storage_of(candidate)
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return _NO_STORAGE


def shape_of(tensor: Tensor) -> Shape:
    """A tensor's shape, with None for ragged and data-dependent sizes."""
    if tensor.is_nested and tensor.layout == torch.strided:
        return (tensor.size(0), *[None] * (tensor.dim() - 1))
    return tuple(_size(size) for size in Tensor.size(tensor))


def _size(size: int | torch.SymInt) -> Dim:
    return size if isinstance(size, int) else size.node.maybe_as_int()


def storage_and_geometry(tensor: Tensor) -> tuple[Any, Geometry]:
    """A tensor's storage and its `Geometry`, for any kind of tensor."""
    cls = type(tensor)
    if cls in PLAIN_TENSORS or (cls is FakeTensor and not has_symbolic_sizes(tensor)):
        try:
            geometry = Geometry(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)
            return tensor.untyped_storage(), geometry
        except RuntimeError:  # sparse, mkldnn and nested tensors refuse one of these
            pass
    with no_torch_function():
        shape, special = shape_of(tensor), None
        is_dense = tensor.layout == torch.strided and not tensor.is_nested and None not in shape
        is_subclass = cls not in PLAIN_TENSORS and cls is not FakeTensor
        if is_subclass or not is_dense:
            layout = "nested" if tensor.is_nested and tensor.layout == torch.strided else str(tensor.layout)[6:]
            name = cls.__name__ if is_subclass else None
            spread, local_shape = placement(tensor) or (None, None)
            special = SpecialLayout(layout, name, nbytes(tensor), spread, local_shape, member_shapes(tensor))
        strides = tuple(map(_size, tensor.stride())) if is_dense else None
        offset = _size(tensor.storage_offset()) if is_dense else None
        return storage_of(tensor), Geometry(shape, strides, offset, tensor.dtype, special)


def view_of_memory(base_geometry: Geometry, geometry: Geometry, base: Any) -> Tensor:
    """A view of the storage under `base`. Raises ValueError unless `base` still has its old geometry."""
    with no_torch_function():
        storage, now = storage_and_geometry(base)
    reach = geometry.offset + sum((n - 1) * step for n, step in zip(geometry.shape, geometry.strides, strict=True)) + 1
    if now != base_geometry or storage.nbytes() < reach * geometry.dtype.itemsize:
        raise ValueError("It is laid out differently now.")
    return view_of_storage(storage, geometry)


def is_plain(tensor: Tensor) -> bool:
    """Whether `view_of_storage` could make a tensor again."""
    is_dense = type(tensor) in PLAIN_TENSORS and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def view_of_storage(storage: torch.UntypedStorage, geometry: Geometry) -> Tensor:
    """A dense tensor over a storage that is large enough for it."""
    with no_torch_function(), no_torch_dispatch():
        view = torch.empty(0, dtype=geometry.dtype, device=storage.device)
        return view.set_(storage, geometry.offset, geometry.shape, geometry.strides)


class TensorTracker:
    """Holds a record for each version of each tensor that a recording has seen, and one for each storage."""

    def __init__(self) -> None:
        self.on_new: Callable[[TensorRecord, Tensor], None] | None = None  # called for each record that is added
        self.records: list[TensorRecord] = []
        self.storages: list[StorageRecord] = []
        self.freed: list[weakref.ref[Any]] = []  # the storages' `ref`s, in the order they died
        self._on_death = self.freed.append
        self._by_address: dict[int, TensorRecord] = {}  # an entry may be a dead tensor's
        # These two go by the storage's id, and their entries may be dead too.
        self._storages: dict[int, StorageRecord] = {}
        self._watched: dict[int, weakref.ref[Any]] = {}
        self._geometries: dict[Geometry, Geometry] = {}  # equal ones are stored once

    def find(self, tensor: Tensor) -> TensorRecord | None:
        """The present version of a tensor, or None if it comes from outside and is new to us."""
        record = self._by_address.get(address_of(tensor))
        if record is None and id(storage_of(tensor)) not in self._storages:
            return None
        storage, geometry = storage_and_geometry(tensor)
        if record is None or record.storage.ref() is not storage or record.geometry != geometry:
            known = self._storages.get(id(storage))
            if known is None or not known.made or known.ref() is not storage:
                return None
            # A new tensor object on a storage that an operator made, as after `nn.Parameter(t)` or `p.data = t`.
            record = self.records[known.last]
            if record.geometry != geometry:
                return self._add(tensor, known, geometry, known.writer, record)
            self._by_address[address_of(tensor)] = record
            record.counter = sys.maxsize  # each object has its own counter, so neither can be trusted
        return record if record.writes == record.storage.writes else self.after_alias_write(tensor, record)

    def last_seen(self, tensor: Tensor) -> TensorRecord | None:
        """A tensor's latest record. Unlike `find`, this checks only address and storage, and never adds a record."""
        record = self._by_address.get(address_of(tensor))
        if record is None or record.storage.ref() is not storage_of(tensor):
            return None
        return record

    def after_alias_write(self, tensor: Tensor, record: TensorRecord) -> TensorRecord:
        """The version that follows from a write through another view of the same memory."""
        return self._add(tensor, record.storage, record.geometry, record.storage.writer, record)

    def add_capture(self, tensor: Tensor, previous: TensorRecord | None = None) -> TensorRecord:
        """Add a version that no recorded operator made. If it was written unseen, it replaces `previous`."""
        storage, geometry = storage_and_geometry(tensor)
        known = self._storages.get(id(storage))
        if known is None or known.ref() is not storage:
            known = self._add_storage(tensor, storage, None)
        record = self._add(tensor, known, geometry, None, previous)
        if previous is None:
            record.writes = 0
        return record

    def add_output(self, tensor: Tensor, op: int) -> TensorRecord:
        """Add a tensor that operator `op` returned."""
        storage, geometry = storage_and_geometry(tensor)
        known = self._storages.get(id(storage))
        if known is None or known.ref() is not storage:
            known = self._add_storage(tensor, storage, op)
        return self._add(tensor, known, geometry, op, None)

    def add_write(self, tensor: Tensor, op: int, previous: TensorRecord) -> TensorRecord:
        """Add the version that operator `op` wrote over `previous`."""
        storage, geometry = storage_and_geometry(tensor)
        known = self._storages.get(id(storage))
        if known is None or known.ref() is not storage:
            is_same = previous.storage.ref() is storage  # true of tensors without a storage, such as sparse ones
            known = previous.storage if is_same else self._add_storage(tensor, storage, op)
        known.writes += 1
        known.writer = op
        if geometry != previous.geometry:
            known.nbytes = _storage_bytes(tensor, storage)
        return self._add(tensor, known, geometry, op, previous)

    def made_memory_at(self, address: int) -> bool:
        """Whether an address lies in a living storage that a recorded operator made."""
        storages = (known.ref() for known in self._storages.values() if known.made)
        with_data = (storage for storage in storages if storage is not None and storage.device.type != "meta")
        return any(0 <= address - storage.data_ptr() < storage.nbytes() for storage in with_data)

    def watch(self, storage: Any) -> weakref.ref[Any] | None:
        """Watch a storage that no operator has used, and give the weak reference that joins `freed` when it dies.

        If the storage gets a record later, that has the same reference. None if it is being watched already.
        """
        known, watched = self._storages.get(id(storage)), self._watched.get(id(storage))
        if (known and known.ref() is storage) or (watched and watched() is storage):
            return None
        self._watched[id(storage)] = ref = weakref.ref(storage, self._on_death)
        return ref

    def stop(self) -> list[int | None]:
        """The ids of the storages that were freed, in order. None stands for a storage that no operator used."""
        ids = {id(storage.ref): storage.id for storage in self.storages}
        dead = [ids.get(id(ref)) for ref in self.freed[:]]
        self.freed.clear()
        return dead

    def _add(
        self,
        tensor: Tensor,
        storage: StorageRecord,
        geometry: Geometry,
        producer: int | None,
        previous: TensorRecord | None,
    ) -> TensorRecord:
        storage.last = index = len(self.records)
        record = TensorRecord(index, storage, self._geometries.setdefault(geometry, geometry), storage.writes, producer)
        if previous is not None:
            record.previous = previous.id
        self.records.append(record)
        self._by_address[address_of(tensor)] = record
        if self.on_new:
            self.on_new(record, tensor)
        return record

    def _add_storage(self, tensor: Tensor, storage: Any, maker: int | None) -> StorageRecord:
        ref = self._watched.get(id(storage)) if maker is None else None
        if ref is None or ref() is not storage:
            ref = weakref.ref(storage, self._on_death)
        device = "cpu" if tensor.is_cpu else str(tensor.device)
        record = StorageRecord(
            len(self.storages), ref, _storage_bytes(tensor, storage), device, maker is not None, maker
        )
        self.storages.append(record)
        if storage is not _NO_STORAGE:
            self._storages[id(storage)] = record
        return record


def _storage_bytes(tensor: Tensor, storage: Any) -> int | None:
    if storage is _NO_STORAGE:
        return nbytes(tensor)
    size = storage.nbytes()
    return size if type(size) is int else None
