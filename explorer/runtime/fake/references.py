"""Which references `Rollback` follows from the code's variables, and which objects it must not change."""

import functools
import io
import threading
import types
from collections.abc import Iterable
from typing import Any

import torch

from explorer.runtime._torch.compiler import is_dynamo_code, is_internal_class
from explorer.runtime.core import search
from explorer.runtime.core.paths import attributes_of
from explorer.runtime.core.source import origin_of

ATOMS = search.ATOMS - {set, frozenset} | {object, types.CodeType}
STATEFUL = (torch.nn.Module, torch.optim.Optimizer)
CODE = (type, types.ModuleType, types.FunctionType)

# Objects of these packages mirror external state, such as files and sockets, which cannot be restored with them.
_UNRESTORED_PACKAGES = (
    *(f"{package}." for package in search.INFRASTRUCTURE),
    *("queue.", "concurrent.", "multiprocessing.", "socket.", "weakref.", "tqdm.", "wandb.", "tensorboard."),
    *("torch.distributed.distributed_c10d.", "torch.distributed.device_mesh.", "torch.utils.tensorboard."),
)
_THREADS_AND_FILES = (type(threading.Lock()), type(threading.RLock()), threading.Thread, threading.Condition, io.IOBase)
_REFLECTIVE = frozenset({"get_ipython", "eval", "exec", "globals", "locals", "vars"})  # they can read any variable


def names_in(code: types.CodeType) -> set[str]:
    """The global names and attributes that some code, or a function inside it, mentions."""
    return set(code.co_names).union(*(names_in(part) for part in code.co_consts if type(part) is types.CodeType))


def variables_reached(namespace: dict[str, Any], mentioned: set[str]) -> set[str]:
    """The variables that code which mentions these names can get at. IPython's history is left out."""
    reached = mentioned & namespace.keys()
    if not _REFLECTIVE.isdisjoint(mentioned):
        reached |= {name for name in list(namespace) if str(name)[:1] != "_" and name not in ("In", "Out")}
    return reached


def is_sample(part: Any) -> bool:
    """Whether a container's member looks like a data set's sample: a plain tensor or value, or a tuple of those."""
    return all(map(is_sample, part)) if type(part) is tuple else type(part) is torch.Tensor or type(part) in ATOMS


def is_restorable(owner: Any) -> bool:
    """Whether an object's attributes and members may be changed and put back."""
    cls = type(owner)
    if issubclass(cls, (type, types.ModuleType)):
        return search.is_users(attributes_of(owner).get("__module__" if issubclass(cls, type) else "__name__", "sys"))
    if issubclass(cls, (*STATEFUL, torch.Tensor)) or cls in (dict, list):
        return True
    module = cls.__module__
    if f"{module}.".startswith(_UNRESTORED_PACKAGES) or is_internal_class(cls):
        return False
    holds_thread_or_file = any(issubclass(type(part), _THREADS_AND_FILES) for part in attributes_of(owner).values())
    return not issubclass(cls, _THREADS_AND_FILES) and (not holds_thread_or_file or search.is_users(module))


def fixed_parts(owner: Any) -> Iterable[Any]:
    """The references of an object that cannot be reassigned, such as a method's `self` or a closure's cells."""
    cls = type(owner)
    if cls is types.FunctionType:
        is_machinery = origin_of(owner.__code__.co_filename) == "machinery" or is_dynamo_code(owner.__code__)
        return () if is_machinery and not hasattr(owner, "__wrapped__") else owner.__closure__ or ()
    if cls in (types.MethodType, staticmethod, classmethod):
        return owner.__func__, getattr(owner, "__self__", None)
    if cls in (types.BuiltinMethodType, types.MethodWrapperType):  # such as `losses.append`
        return [owner.__self__]
    if cls is property:
        return owner.fget, owner.fset
    if cls is functools.partial:
        return owner.func, *owner.args, owner.keywords
    if cls is functools._lru_cache_wrapper:
        return [owner.__wrapped__]
    if issubclass(cls, type):
        return tuple(owner.__bases__)
    return owner if cls is frozenset else [cls]
