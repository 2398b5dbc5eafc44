"""Where modules keep their parameters, buffers, children and hooks, read without running any of their code."""

import operator
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.nn.modules import module as _module
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import optimizer as _optimizer

MemberKind = Literal["parameter", "buffer", "module"]
REGISTRIES: dict[MemberKind, str] = {"parameter": "_parameters", "buffer": "_buffers", "module": "_modules"}
BOOKKEEPING = frozenset(vars(torch.nn.Module()))  # the attributes that every module has
# Those of them that hold its members and hooks.
MODULE_TABLES = frozenset(name for name, value in vars(torch.nn.Module()).items() if isinstance(value, dict | set))
COMPILE_ATTRIBUTES = frozenset({"_compiled_call_impl", "__overloads__"})  # `Module.compile` and TorchScript add these
# The names under which wrappers hold the real module. `state_dict` leaves out checkpointing's and FSDP's.
WRAPPED_CHILDREN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
COMPILED_CHILD = "_orig_mod"

# A module's `__dict__`, past any property of that name. It raises TypeError for anything else.
module_vars: Callable[[Any], dict[str, Any]] = vars(torch.nn.Module)["__dict__"].__get__
forward_hooks_of: Callable[[Any], dict[int, Any]] = operator.attrgetter("_forward_hooks")
_registries_in = operator.itemgetter(*REGISTRIES.values())
_WITH_DROPOUT = (torch.nn.MultiheadAttention, torch.nn.RNNBase)


def hook_count(module: Any) -> int:
    """How many hooks run before and after a module's forward."""
    stored = module_vars(module)
    return len(stored.get("_forward_hooks", ())) + len(stored.get("_forward_pre_hooks", ()))


def dropout_rate(module: Any) -> float | None:
    """The share of units that one of torch's own modules drops in training mode. None if it drops none."""
    cls, stored = type(module), module_vars(module)
    if issubclass(cls, _DropoutNd):
        rate = stored.get("p")
    elif issubclass(cls, _WITH_DROPOUT) and stored.get("num_layers") != 1:
        rate = stored.get("dropout")
    else:
        return None
    return float(rate) if isinstance(rate, int | float) and rate > 0 else None


def registered(module: Any, kind: MemberKind) -> Any:
    """A module's own parameters, buffers or children by name. Entries may be None."""
    stored = module_vars(module)
    if "_actual_script_module" in stored and "_parameters" not in stored:  # `torch.jit.trace` keeps them there
        stored = module_vars(stored["_actual_script_module"])
    found = stored.get(REGISTRIES[kind])
    return {} if found is None else found


def all_registered(module: Any) -> tuple[Any, Any, Any]:
    """A module's parameters, buffers and children, each as `registered` gives them."""
    try:
        return _registries_in(module_vars(module))  # type: ignore[no-any-return]
    except KeyError:
        return registered(module, "parameter"), registered(module, "buffer"), registered(module, "module")


def is_persistent(module: Any, buffer: str) -> bool:
    """Whether `state_dict` includes the module's buffer of this name."""
    return buffer not in module._non_persistent_buffers_set


def remove_global_hook(hook: object) -> None:
    """Remove a global hook on modules or optimizers, if it is there.

    This needs no handle, which an interrupt could lose. A forward hook's handle would also leave an entry behind.
    """
    for hooks in (
        _module._global_forward_hooks,
        _module._global_forward_pre_hooks,
        _module._global_module_registration_hooks,
        _optimizer._global_optimizer_pre_hooks,
        _optimizer._global_optimizer_post_hooks,
    ):
        for key in [key for key, candidate in hooks.items() if candidate is hook]:
            _module._global_forward_hooks_with_kwargs.pop(key, None)
            hooks.pop(key, None)
