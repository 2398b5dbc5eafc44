"""Caches inferred results of torch's own functions, which depend only on their arguments and a few settings."""

import collections
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from explorer.graph.meta import MetaInfo
from explorer.runtime._torch.functions import is_builtin_operation
from explorer.runtime._torch.settings import settings_key
from explorer.runtime.core.arguments import PLAIN_TENSORS

SIZE = 4096
_IMMUTABLE = frozenset({
    MetaInfo, int, bool, str, type(None), types.EllipsisType, torch.dtype, torch.device, torch.layout,
    torch.memory_format,
})  # fmt: skip


class CacheInfo(NamedTuple):
    """As `functools.lru_cache` gives it."""

    hits: int
    misses: int
    maxsize: int
    currsize: int


class InferenceCache:
    """An LRU cache of `infer_meta`'s results."""

    def __init__(self) -> None:
        self._answers: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._hits = self._misses = 0
        self._lock = threading.Lock()

    def answer(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], compute: Callable[[], Any]) -> Any:
        """`compute()`, or what it gave for an equal call."""
        if not is_builtin_operation(fn):
            return compute()
        try:
            key = fn, _key(args), _key(kwargs), settings_key()
        except (LookupError, RecursionError):
            key = None
        with self._lock:
            if key in self._answers:
                self._hits += 1
                self._answers.move_to_end(key)
                return _unshared(self._answers[key])
            self._misses += 1
        result = compute()
        # A call without tensors, such as `torch.get_num_threads()`, may depend on other state and is not cached.
        if key is not None and _is_reusable(result) and (_has_tensor(result) or _has_tensor(args)):
            with self._lock:
                self._answers[key] = _unshared(result)
                if len(self._answers) > SIZE:
                    self._answers.popitem(last=False)
        return result

    def info(self) -> CacheInfo:
        """The counts of hits and misses, and the cache's size."""
        return CacheInfo(self._hits, self._misses, SIZE, len(self._answers))

    def clear(self) -> None:
        """Forget all answers and counts."""
        with self._lock:
            self._answers.clear()
            self._hits = self._misses = 0


def _key(argument: Any) -> Hashable:
    """A key that is equal only for arguments that torch cannot tell apart. A mutable object raises LookupError."""
    cls: Any = type(argument)
    if cls in _IMMUTABLE:
        return cls, argument
    if cls in (tuple, list, torch.Size):
        return cls, *map(_key, argument)
    if cls is dict:
        return cls, *map(_key, argument.items())
    if cls in (float, complex):
        return cls, repr(argument)  # as numbers, 0.0 equals -0.0 and NaN differs from itself
    if cls is slice:
        return cls, _key((argument.start, argument.stop, argument.step))
    if cls in PLAIN_TENSORS and argument.layout == torch.strided and not (argument.is_nested or is_lazy(argument)):
        memory = argument.stride(), argument.storage_offset(), argument.untyped_storage().nbytes()
        kind = argument.requires_grad, argument.is_leaf, argument.is_inference(), argument.is_conj(), argument.is_neg()
        return argument.shape, argument.dtype, argument.device, memory, kind
    raise LookupError


def _is_reusable(result: Any, nested: bool = False) -> bool:
    """Whether a result can be handed out again. A list is copied, but only at the top."""
    if isinstance(result, tuple) or (type(result) is list and not nested):
        return all(_is_reusable(part, True) for part in result)
    return type(result) in _IMMUTABLE or type(result) is float


def _unshared(result: Any) -> Any:
    return list(result) if type(result) is list else result


def _has_tensor(part: Any) -> bool:
    return any(map(_has_tensor, part)) if isinstance(part, tuple | list) else isinstance(part, MetaInfo | torch.Tensor)
