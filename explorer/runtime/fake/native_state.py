"""Saves and restores state that is kept in C: random generators, arrays, caches, iterators and torch's settings."""

import copy
import functools
import io
import random
import sys
import types
from typing import Any, NoReturn

import torch

from explorer.graph.errors import ExplorerError
from explorer.runtime._torch.io import DataLoaderIterator
from explorer.runtime._torch.settings import save_settings
from explorer.runtime.recording.undo import UndoStack

_COPYABLE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_LARGEST_COPY = 2**24  # bytes of a NumPy array; a larger one is made read-only instead


def save_process_state(undo: UndoStack) -> None:
    """Have `undo` put back the process's random states, and the settings that code changes without a `with`."""
    save_state(torch.default_generator, undo)
    if torch.cuda.is_initialized():
        undo.add(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    undo.add(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):
        undo.add(numpy.random.set_state, numpy.random.get_state())
    undo.add(save_settings())


def save_state(owner: Any, undo: UndoStack) -> bool:
    """Have `undo` put back the state of an object that keeps it in C. False for all other objects."""
    cls, numpy = type(owner), sys.modules.get("numpy")
    if issubclass(cls, torch.Generator) or (numpy and issubclass(cls, numpy.random.RandomState)):
        undo.add(owner.set_state, owner.get_state())
    elif issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        undo.add(owner.setstate, owner.getstate())
    elif numpy and issubclass(cls, numpy.random.Generator):
        undo.add(setattr, owner.bit_generator, "state", owner.bit_generator.state)
    elif numpy and issubclass(cls, numpy.ndarray) and owner.flags.writeable:
        if owner.nbytes <= _LARGEST_COPY:
            undo.add(numpy.copyto, owner, owner.copy())
        elif owner.base is None:
            undo.add(owner.setflags, write=True)
            owner.setflags(write=False)
    elif cls is functools._lru_cache_wrapper:
        undo.add(_clear_if_filled, owner, owner.cache_info().misses)
    else:
        return False
    return True


def _clear_if_filled(cached: Any, misses: int) -> None:
    if cached.cache_info().misses != misses:
        cached.cache_clear()


def is_one_way_iterator(cls: type) -> bool:
    """Whether this is a class of iterators that cannot be wound back."""
    in_c = type(getattr(cls, "__next__", None)) is types.WrapperDescriptorType and not issubclass(cls, io.IOBase)
    return in_c or issubclass(cls, DataLoaderIterator)


def replacement_for(iterator: Any) -> Any:
    """A stand-in for a one-way iterator: a copy where that is possible, or else an iterator that raises."""
    return copy.copy(iterator) if type(iterator) in _COPYABLE_ITERATORS else _RefusingIterator(type(iterator).__name__)


class _RefusingIterator:
    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __iter__(self) -> "_RefusingIterator":
        return self

    def __next__(self, *sent: Any) -> NoReturn:
        raise ExplorerError(
            f"Stopped before advancing an iterator ({self._kind}), which could not be wound back. "
            "Take the item before the trace, or make a new iterator inside it."
        )

    send = __next__
