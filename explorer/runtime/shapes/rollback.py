"""Finds the objects that some code can reach, swaps their tensors for twins, and puts everything back afterwards."""

import collections
import contextlib
import copy
import functools
import io
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch._subclasses import FakeTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from explorer.graph.errors import ExplorerError
from explorer.runtime.naming import search
from explorer.runtime.naming.paths import attributes_of
from explorer.runtime.naming.source import origin_of
from explorer.runtime.shapes.holders import Holder, holders_of, mapping, same
from explorer.runtime.shapes.nesting import tuple_like

_ATOMS = search.ATOMS - {set, frozenset} | {object, types.CodeType}
# What these packages' objects have done to the world cannot be undone, so their own state must not be either.
_LEFT_ALONE = (
    *(f"{package}." for package in search.BARREN),
    *("queue.", "concurrent.", "multiprocessing.", "socket.", "weakref.", "tqdm.", "wandb.", "tensorboard."),
    *("torch._", "torch.distributed.distributed_c10d.", "torch.distributed.device_mesh.", "torch.utils.tensorboard."),
)
_SHARED = (type(threading.Lock()), type(threading.RLock()), threading.Thread, threading.Condition, io.IOBase)
_STATEFUL = (torch.nn.Module, torch.optim.Optimizer)
_CONTAINERS = frozenset({dict, collections.OrderedDict, set, list})
_REWINDABLE: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_BY_TEXT = frozenset({"get_ipython", "eval", "exec", "globals", "locals", "vars"})  # they reach any variable
_MOST_TWINS = 4096  # for one container; the samples of a larger one get theirs when they are used
_LARGEST_COPY = 2**24  # bytes of a NumPy array; a larger one is made read-only instead


def names_in(code: types.CodeType) -> set[str]:
    """The global names and attributes that some code, or a function inside it, mentions."""
    return set(code.co_names).union(*(names_in(part) for part in code.co_consts if type(part) is types.CodeType))


class Rollback:
    """A record of how things were."""

    def __init__(self, twin: Callable[[Any], Any], is_fake: Callable[[Any], bool], *, everything: bool) -> None:
        """Without `everything`, only modules and optimizers are put back, and what else now holds a fake tensor."""
        self._twin, self._is_fake, self._everything = twin, is_fake, everything
        self._undo = contextlib.ExitStack()
        self._seen: dict[tuple[int, bool | str], Any] = {}  # holds what it names, so that no id is reused
        self._queue: collections.deque[tuple[Any, bool]] = collections.deque()
        self._swapped: dict[int, tuple[Any, Any]] = {}
        self._empty: list[Any] = []
        self._unkept: list[tuple[Holder, list[Any]]] = []

    def adopt(self, root: Any) -> Any:
        """Look after all that `root` leads to, and give what the code should get in its place."""
        root = self._swap(root, self._everything)
        self._drain()
        return root

    def adopt_variables(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        """Look after a namespace's bindings, and all that these names lead to."""
        self._variables(namespace, set(names), self._everything)
        self._drain()

    def has(self, owner: Any) -> bool:
        """Whether an object will be put back."""
        return (id(owner), True) in self._seen

    def restore(self) -> None:
        """Put everything back."""
        with self._undo:
            while self._empty:
                self._empty.pop().clear()
            for holder, before in self._unkept:
                old = set(map(id, before))
                if any(id(part) not in old and self._is_fake(part) for part in holder.read()):
                    holder.write(before)
        self._seen.clear()
        self._swapped.clear()
        self._unkept.clear()

    def _drain(self) -> None:
        while self._queue:
            owner, kept = self._queue.popleft()
            kept = kept or issubclass(type(owner), _STATEFUL)
            if self._is_new(owner, kept):
                self._visit(owner, kept)

    def _is_new(self, owner: Any, kept: bool) -> bool:
        is_new = (id(owner), kept) not in self._seen and (id(owner), True) not in self._seen
        self._seen[id(owner), kept] = owner
        return is_new

    def _visit(self, owner: Any, kept: bool) -> None:
        cls = type(owner)
        if kept and self._note_state(owner):
            return
        if issubclass(cls, (type, types.ModuleType, types.FunctionType)):
            kept = self._everything  # code is no part of the module that refers to it
        self._queue.extend((part, kept) for part in _fixed_parts(owner))
        if cls is types.FunctionType and origin_of(owner.__code__.co_filename) == "user":
            self._variables(owner.__globals__, names_in(owner.__code__), kept)
        if _is_ours_to_change(owner):
            for holder in holders_of(owner):
                self._hold(holder, kept)
            if kept and issubclass(cls, DataLoader):  # worker processes could not send fake tensors back
                vars(owner).update(num_workers=0, persistent_workers=False, prefetch_factor=None, timeout=0)
            if kept and issubclass(cls, DistributedDataParallel):  # its reducer would wait for the real gradients
                vars(owner)["forward"] = owner.module

    def _hold(self, holder: Holder, kept: bool, chosen: Callable[[list[Any]], Iterable[int]] | None = None) -> None:
        before = holder.read()
        if kept:
            self._undo.callback(_put_back, holder, before)
        else:
            self._unkept.append((holder, before))
        if set(map(type, before)) <= _ATOMS:
            return
        after = list(before)
        is_data_set = len(before) > _MOST_TWINS
        for index in chosen(before) if chosen else range(len(before)):
            if not (is_data_set and _is_sample(before[index])):
                after[index] = self._swap(before[index], kept)
        if not same(before, after):
            holder.write(after)

    def _variables(self, namespace: dict[str, Any], names: set[str], kept: bool) -> None:
        def chosen(parts: list[Any]) -> Iterator[int]:
            everything = not _BY_TEXT.isdisjoint(names)
            for index, name in enumerate(parts[::2]):
                if name in names or (everything and str(name)[:1] != "_" and name not in ("In", "Out")):
                    yield 2 * index + 1

        fresh = {name for name in names & (namespace.keys() | _BY_TEXT) if (id(namespace), name) not in self._seen}
        if self._is_new(namespace, kept) or fresh:
            self._seen |= {(id(namespace), name): namespace for name in fresh}
            self._hold(mapping(namespace), kept, chosen)

    def _swap(self, part: Any, kept: bool) -> Any:
        cls = type(part)
        if cls in _ATOMS or cls is FakeTensor:
            return part
        if kept and cls in _CONTAINERS and not part:  # each module has a dozen, for hooks
            if self._is_new(part, kept):
                self._empty.append(part)
            return part
        if kept and id(part) in self._swapped:
            return self._swapped[id(part)][1]
        stand_in = part
        if issubclass(cls, tuple):
            members = list(tuple.__iter__(part))
            swapped = [self._swap(member, kept) for member in members]
            stand_in = part if same(members, swapped) else tuple_like(part, swapped)
        elif kept and issubclass(cls, torch.Tensor):
            stand_in = self._twin(part)
            if stand_in is part:  # a wrapper subclass, whose insides get twins
                self._undo.callback(_put_back_gradient, part, part.grad if part.is_leaf else None)
                _put_back_gradient(part, None)
            self._queue.extend((hooks, kept) for hooks in (part._backward_hooks, part._post_accumulate_grad_hooks))
        elif kept and _is_one_way(cls):
            stand_in = copy.copy(part) if cls in _REWINDABLE else _Refusal(cls.__name__)
        if stand_in is not part:
            self._swapped[id(part)], self._swapped[id(stand_in)] = (part, stand_in), (stand_in, stand_in)
        elif not issubclass(cls, tuple):
            self._queue.append((part, kept))
        return stand_in

    def _note_state(self, owner: Any) -> bool:
        """Note the state of an object that keeps it in C. False for all other objects."""
        cls, numpy = type(owner), sys.modules.get("numpy")
        if issubclass(cls, torch.Generator) or (numpy and issubclass(cls, numpy.random.RandomState)):
            self._undo.callback(owner.set_state, owner.get_state())
        elif issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
            self._undo.callback(owner.setstate, owner.getstate())
        elif numpy and issubclass(cls, numpy.random.Generator):
            self._undo.callback(setattr, owner.bit_generator, "state", owner.bit_generator.state)
        elif numpy and issubclass(cls, numpy.ndarray) and owner.flags.writeable:
            if owner.nbytes <= _LARGEST_COPY:
                self._undo.callback(numpy.copyto, owner, owner.copy())
            elif owner.base is None:
                self._undo.callback(owner.setflags, write=True)
                owner.setflags(write=False)
        elif cls is functools._lru_cache_wrapper:
            self._undo.callback(_clear_if_filled, owner, owner.cache_info().misses)
            self._queue.append((owner.__wrapped__, True))
        else:
            return False
        return True


class _Refusal:
    """Stands for an iterator, which nothing could wind back."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __iter__(self) -> "_Refusal":
        return self

    def __next__(self, *sent: Any) -> NoReturn:
        raise ExplorerError(
            f"Stopped before advancing an iterator ({self._kind}), which could not be wound back. "
            "Take the item before the trace, or make a new iterator inside it."
        )

    send = __next__


def _put_back(holder: Holder, before: list[Any]) -> None:
    if not same(holder.read(), before):
        holder.write(before)


def _put_back_gradient(tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
    if tensor.is_leaf and tensor.requires_grad:
        tensor.grad = gradient


def _clear_if_filled(cached: Any, misses: int) -> None:
    if cached.cache_info().misses != misses:
        cached.cache_clear()


def _is_sample(part: Any) -> bool:
    return all(map(_is_sample, part)) if type(part) is tuple else type(part) is torch.Tensor or type(part) in _ATOMS


def _is_one_way(cls: type) -> bool:
    in_c = type(getattr(cls, "__next__", None)) is types.WrapperDescriptorType and not issubclass(cls, io.IOBase)
    return in_c or issubclass(cls, _BaseDataLoaderIter)


def _is_ours_to_change(owner: Any) -> bool:
    cls = type(owner)
    if issubclass(cls, (type, types.ModuleType)):
        return search.is_users(attributes_of(owner).get("__module__" if issubclass(cls, type) else "__name__", "sys"))
    if issubclass(cls, (*_STATEFUL, torch.Tensor)) or cls in (dict, list):
        return True
    module = cls.__module__
    if f"{module}.".startswith(_LEFT_ALONE) and not module.startswith("torch._dynamo.eval_frame"):
        return False
    shared = any(issubclass(type(part), _SHARED) for part in attributes_of(owner).values())
    return not issubclass(cls, _SHARED) and (not shared or search.is_users(module))


def _fixed_parts(owner: Any) -> Any:
    """What an object refers to for good."""
    cls = type(owner)
    if cls is types.FunctionType:
        is_machinery = origin_of(owner.__code__.co_filename) == "machinery" or "_dynamo" in owner.__code__.co_filename
        return () if is_machinery and not hasattr(owner, "__wrapped__") else owner.__closure__ or ()
    if cls in (types.MethodType, staticmethod, classmethod):
        return owner.__func__, getattr(owner, "__self__", None)
    if cls in (types.BuiltinMethodType, types.MethodWrapperType):  # such as `losses.append`
        return [owner.__self__]
    if cls is property:
        return owner.fget, owner.fset
    if cls is functools.partial:
        return owner.func, *owner.args, owner.keywords
    if issubclass(cls, type):
        return owner.__bases__
    return owner if cls is frozenset else [cls]
