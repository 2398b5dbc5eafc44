"""A `Path` says how to reach an object from a variable, so that a trace need not keep the object alive.

Following a path runs none of the user's code: no property, `__getattr__` or `__getitem__`.
"""

import collections
import functools
import json
import types
from typing import Any, Literal

import msgspec
import torch

from explorer.runtime._torch.dispatch import no_torch_function
from explorer.runtime._torch.modules import REGISTRIES, registered

PathStep = Literal[
    # A path starts with one of these:
    "variable",  # of the traced code's scope
    "global",  # of another module; the key is its name and the variable's
    "given",  # by `captures=`; the key is the name
    "local",  # a variable of a function that the traced code called; it cannot be looked up later
    "unnamed",  # nothing leads here, and the key only describes it
    # And goes on with these:
    "attribute",
    "item",
    "forwarded",  # an attribute that `__getattr__` gives; the key is its name and the path to where it is stored
    "field",  # of a named tuple; the key is its name and position
    "class",  # a class attribute; the key is its name and the class's position in the MRO
    "cell",  # of a closure
    "builtin",  # a field of a method, function or partial
    "parameter",
    "buffer",
    "module",
    "grad",
    "state",  # of an optimizer; the key is the parameter's path
    "storage",  # another view of a tensor's memory; the key is a label and a function from the tensor to the view
    "fsdp",  # another form of a sharded parameter; the key is a label and a getter
]


class Path(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One step from the object at `parent`. `model.head.weight` is three of them.

    The garbage collector does not look inside a path, so a key must not refer to the user's objects.
    """

    parent: "Path | None"
    step: PathStep
    key: Any


NOWHERE = Path(None, "unnamed", "")


@functools.lru_cache(maxsize=4096)
def descriptors_of(cls: type) -> tuple[Any, dict[str, Any]]:
    """The built-in descriptors of a class's `__dict__` and of its slots."""
    slots = {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    }
    builtin = (types.GetSetDescriptorType, types.MemberDescriptorType)
    found = (vars(base).get("__dict__") for base in cls.__mro__)
    return next((descriptor for descriptor in found if type(descriptor) in builtin), None), slots


def attributes_of(owner: object) -> dict[str, Any]:
    """What an object stores itself, past any property or `__getattr__`."""
    cls: type = type(owner)
    descriptor, slots = descriptors_of(cls)
    attributes = descriptor.__get__(owner) if descriptor else {}
    if slots:
        attributes = dict(attributes)
        for name, slot in slots.items():
            try:
                attributes[name] = slot.__get__(owner)
            except AttributeError:
                continue
    return attributes


def stored_attribute(owner: object, name: str) -> Any:
    """What `owner.name` would give if the object stores it, as a module does its parameters; otherwise None."""
    stored = attributes_of(owner)
    if name in stored or not issubclass(type(owner), torch.nn.Module):
        return stored.get(name)
    return next((members[name] for kind in REGISTRIES if name in (members := registered(owner, kind))), None)


def sequence_type(cls: type) -> Any:
    """The built-in sequence that a class is or extends, or None."""
    return next((base for base in (list, tuple, collections.deque) if issubclass(cls, base)), None)


def follow(owner: Any, step: PathStep, key: Any) -> Any:
    """The object that one step leads to."""
    match step:
        case "module" | "parameter" | "buffer":
            return registered(owner, step)[key]
        case "attribute":
            return attributes_of(owner)[key]
        case "item" | "state":
            if issubclass(type(owner), collections.UserDict):
                owner = attributes_of(owner)["data"]
            if not issubclass(type(owner), dict):
                return sequence_type(type(owner)).__getitem__(owner, key)
            if not dict.__contains__(owner, key):  # a defaultdict would make it up
                raise KeyError(key)
            return dict.get(owner, key)
        case "storage":
            return key[1](owner)
        case "fsdp":
            return key[1]()
        case "field":
            return tuple.__getitem__(owner, key[1])
        case "class":
            return vars(type(owner).__mro__[key[1]])[key[0]]
        case "cell":
            return owner.__closure__[owner.__code__.co_freevars.index(key)].cell_contents
        case "grad":
            with no_torch_function():
                return torch.Tensor.grad.__get__(owner)  # type: ignore[union-attr]
    return object.__getattribute__(owner, key)


def text_of(path: Path) -> str:
    """A path as the user would write it."""
    parent: Any = path.parent
    step, key = path.step, path.key
    match step:
        case "variable" | "given" | "local" | "unnamed" | "cell":
            return str(key)
        case "global":
            return f"{key[0]}.{key[1]}"
        case "item":
            return f"{text_of(parent)}[{json.dumps(key, ensure_ascii=False) if type(key) is str else repr(key)}]"
        case "state":
            return f"{text_of(parent)}[{text_of(key)}]"
        case "field" | "class" | "fsdp" | "storage" | "forwarded":
            key = key[0]
    return f"{text_of(parent)}.{key}"


def root_of(path: Path) -> Path:
    """A path's first step."""
    while path.parent is not None:
        path = path.parent
    return path
