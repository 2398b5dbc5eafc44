"""Replaces the tensors in all objects that some code can get at with fake ones, and restores the objects afterwards.

A *protected* object gets fake tensors and is always restored. Any other is only *watched*: it is restored if it ends
up holding a fake tensor.
"""

import collections
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from explorer.runtime._torch.tensors import FakeTensor, gradient_hooks
from explorer.runtime.core.source import origin_of
from explorer.runtime.fake import native_state, references
from explorer.runtime.fake.accessors import Accessor, accessors_of, mapping, same_objects
from explorer.runtime.fake.dispatcher import unobserved
from explorer.runtime.fake.nesting import tuple_like
from explorer.runtime.recording.undo import UndoStack

_CONTAINERS = frozenset({dict, collections.OrderedDict, set, list})
_MOST_FAKES = 4096  # per container. The samples in a larger one are replaced only when they are used.


class Rollback:
    """Saves the state of objects, and restores it."""

    def __init__(self, to_fake: Callable[[Any], Any], holds_fake: Callable[[Any], bool], *, protects_all: bool) -> None:
        """Without `protects_all`, only modules and optimizers are protected, with the objects in them."""
        self._to_fake, self._holds_fake, self._protects_all = to_fake, holds_fake, protects_all
        self._undo = UndoStack()
        self._seen: dict[tuple[int, bool], Any] = {}  # keeps the objects alive, so that no id is reused
        self._followed: dict[int, set[str]] = collections.defaultdict(set)  # variables, by their namespace's id
        self._queue: collections.deque[tuple[Any, bool]] = collections.deque()
        self._swapped: dict[int, tuple[Any, Any]] = {}  # by an object's id: the object, and its replacement
        self._empty_containers: list[Any] = []
        self._watched: list[tuple[Accessor, list[Any]]] = []

    @unobserved()
    def adopt(self, root: Any) -> Any:
        """Save all that `root` refers to and replace its tensors. Gives `root` or its replacement."""
        root = self._swap(root, self._protects_all)
        self._visit_queued()
        return root

    @unobserved()
    def adopt_variables(self, namespace: dict[str, Any], code: types.CodeType) -> None:
        """Like `adopt`, for a namespace and those of its variables that `code` can read."""
        self._visit_variables(namespace, code, self._protects_all)
        self._visit_queued()

    def protects(self, owner: Any) -> bool:
        """Whether an object will be put back."""
        return (id(owner), True) in self._seen

    @unobserved()
    def restore(self) -> None:
        """Put everything back."""
        self._undo.add(self._restore_watched)
        self._undo.run()
        self._seen.clear()
        self._swapped.clear()
        self._watched.clear()

    def _restore_watched(self) -> None:
        for container in self._empty_containers:
            container.clear()
        self._empty_containers.clear()
        for accessor, before in self._watched:
            old = set(map(id, before))
            if any(id(part) not in old and self._holds_fake(part) for part in accessor.read()):
                accessor.write(before)

    def _visit_queued(self) -> None:
        while self._queue:
            owner, protected = self._queue.popleft()
            protected = protected or issubclass(type(owner), references.STATEFUL)
            if self._mark_seen(owner, protected):
                self._visit(owner, protected)

    def _mark_seen(self, owner: Any, protected: bool) -> bool:
        """Note an object as seen, and tell whether it still needs a visit."""
        is_new = (id(owner), protected) not in self._seen and not self.protects(owner)
        self._seen[id(owner), protected] = owner
        return is_new

    def _visit(self, owner: Any, protected: bool) -> None:
        cls = type(owner)
        if issubclass(cls, references.CODE):
            protected = self._protects_all  # a function or class is not part of a module's state
        self._queue.extend((part, protected) for part in references.fixed_parts(owner))
        if cls is types.FunctionType and origin_of(owner.__code__.co_filename) == "user":
            self._visit_variables(owner.__globals__, owner.__code__, protected)
        if (protected and native_state.save_state(owner, self._undo)) or not references.is_restorable(owner):
            return
        for accessor in accessors_of(owner):
            self._visit_contents(accessor, protected)
        if protected and issubclass(cls, DataLoader):  # worker processes could not send fake tensors back
            vars(owner).update(num_workers=0, persistent_workers=False, prefetch_factor=None, timeout=0)
        if protected and issubclass(cls, DistributedDataParallel):  # its reducer would wait for the real gradients
            vars(owner)["forward"] = owner.module

    def _visit_variables(self, namespace: dict[str, Any], code: types.CodeType, protected: bool) -> None:
        new_names = references.variables_reached(namespace, references.names_in(code)) - self._followed[id(namespace)]
        if self._mark_seen(namespace, protected) or new_names:
            self._followed[id(namespace)] |= new_names
            self._visit_contents(mapping(namespace), protected, new_names)

    def _visit_contents(self, accessor: Accessor, protected: bool, keys: set[str] | None = None) -> None:
        """Save an accessor's contents and replace their tensors. With `keys`, only under those keys of a dict."""
        before = accessor.read()
        if protected:
            self._undo.add(_put_back, accessor, before)
        else:
            self._watched.append((accessor, before))
        if set(map(type, before)) <= references.ATOMS:
            return
        after = list(before)
        is_data_set = keys is None and len(before) > _MOST_FAKES
        for index, part in enumerate(before):
            is_chosen = keys is None or (index % 2 == 1 and before[index - 1] in keys)  # keys and values alternate
            if is_chosen and not (is_data_set and references.is_sample(part)):
                after[index] = self._swap(part, protected)
        if not same_objects(before, after):
            accessor.write(after)

    def _swap(self, part: Any, protected: bool) -> Any:
        """The replacement for `part`. An object that needs none is returned, and queued to be visited."""
        cls = type(part)
        if cls in references.ATOMS or cls is FakeTensor:
            return part
        if protected and cls in _CONTAINERS and not part:  # a shortcut: each module has a dozen, for hooks
            if self._mark_seen(part, protected):
                self._empty_containers.append(part)
            return part
        if protected and id(part) in self._swapped:
            return self._swapped[id(part)][1]
        replacement = part
        if issubclass(cls, tuple):
            members = list(tuple.__iter__(part))
            swapped = [self._swap(member, protected) for member in members]
            replacement = part if same_objects(members, swapped) else tuple_like(part, swapped)
        elif protected and issubclass(cls, torch.Tensor):
            replacement = self._swap_tensor(part)
        elif protected and native_state.is_one_way_iterator(cls):
            replacement = native_state.replacement_for(part)
        if replacement is not part:
            self._swapped[id(part)], self._swapped[id(replacement)] = (part, replacement), (replacement, replacement)
        elif not issubclass(cls, tuple):
            self._queue.append((part, protected))
        return replacement

    def _swap_tensor(self, tensor: torch.Tensor) -> Any:
        fake = self._to_fake(tensor)
        if fake is tensor and tensor.is_leaf:  # a wrapper subclass, whose inner tensors are replaced
            self._undo.add(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        self._queue.extend((hooks, True) for hooks in gradient_hooks(tensor).values())
        return fake


def _put_back(accessor: Accessor, before: list[Any]) -> None:
    if not same_objects(accessor.read(), before):
        accessor.write(before)
