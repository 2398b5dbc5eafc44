"""Changes to a live model. Each is checked in full before anything is written."""

import copy
import difflib
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from explorer.graph.errors import ExplorerTypeError, ExplorerValueError
from explorer.runtime._torch import script
from explorer.runtime._torch.distributed import local
from explorer.runtime._torch.pytree import tree_leaves
from explorer.runtime.core import distributed
from explorer.runtime.models import members

ParameterValues = Mapping[str, Any] | Iterable[Any]


def set_parameters(root: nn.Module, values: ParameterValues) -> None:
    """Copy values into parameters in place, so that ties and optimizers stay as they are."""
    targets = _writable(root, "buffer") | _writable(root, "parameter")
    writes: dict[int, tuple[str, Tensor, Tensor]] = {}
    for name, value in _values_by_name(root, values).items():
        if name not in targets:
            raise ExplorerValueError(_no_such_parameter(root, name, targets))
        target = targets[name]
        source = _as_source(name, target, value)
        first, _, earlier = writes.setdefault(id(target), (name, target, source))
        if earlier is not source and not torch.equal(earlier, source.to(earlier)):
            raise ExplorerValueError(f"`{first}` and `{name}` are tied, and were given different values. Give one.")
    written = {_storage_address(target) for _, target, _ in writes.values()}
    # A value may itself be about to be overwritten, as when two layers are swapped.
    staged = [
        (target, source.detach().clone() if _storage_address(source) in written else source)
        for _, target, source in writes.values()
    ]
    for target, source in staged:
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(source)


def _writable(root: nn.Module, kind: members.StateKind) -> dict[str, Tensor]:
    """The registered parameters or buffers under each of their names. Quantized weights cannot be written."""
    return {name: entry.tensor for entry in members.state(root, kind, packed=False) for name in entry.names}


def _values_by_name(root: nn.Module, values: ParameterValues) -> Mapping[str, Any]:
    if isinstance(values, Mapping):
        return values
    if isinstance(values, Tensor | str) or not isinstance(values, Iterable):
        raise ExplorerTypeError(f"Give the values as a dict by name or a list in order, not a {type(values).__name__}.")
    names, listed = [entry.names[0] for entry in members.state(root, "parameter")], list(values)
    if len(listed) != len(names):
        raise ExplorerValueError(
            f"The model has {len(names)} parameters and got {len(listed)} values. "
            "Give one for each row of parameters(), or a dict by name."
        )
    return dict(zip(names, listed, strict=True))


def _no_such_parameter(root: nn.Module, name: str, known: Iterable[str]) -> str:
    if any(name in entry.names for entry in members.state(root, "parameter")):
        return f"`{name}` is packed by quantization and cannot be written. Set it in the float model, then quantize."
    close = difflib.get_close_matches(str(name), list(known), n=1)
    return f"The model has no parameter `{name}`. " + (f"Did you mean `{close[0]}`?" if close else "See parameters().")


def _as_source(name: str, target: Tensor, value: Any) -> Tensor:
    """`value` as a tensor that can be copied into `target`, or an error that says why it cannot."""
    if is_lazy(target):
        raise ExplorerValueError(f"`{name}` is lazy and has no shape yet. Run the model once first.")
    if target.is_meta:
        raise ExplorerValueError(f"`{name}` is on the meta device and holds no data. Call to_empty(device=...) first.")
    try:
        source = torch.as_tensor(value, dtype=None if hasattr(value, "dtype") else target.dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ExplorerTypeError(f"The value for `{name}` is a {type(value).__name__}. Give a tensor.") from error
    if is_lazy(source) or source.is_meta:
        raise ExplorerValueError(f"The value for `{name}` holds no data. Give a tensor that is neither meta nor lazy.")
    for quality, read in _MUST_MATCH.items():
        if read(source) != read(target):
            raise ExplorerValueError(
                f"`{name}` has {quality} {read(target)} and its value has {read(source)}. Convert the value first."
            )
    repeats = (size > 1 and not target.stride(axis) for axis, size in enumerate(target.shape))
    if target.layout is torch.strided and any(repeats):
        raise ExplorerValueError(f"`{name}` is expanded, so its elements share memory. Make it contiguous first.")
    return source


def _number_kind(tensor: Tensor) -> str:
    if tensor.is_floating_point() or tensor.is_complex():
        return "complex" if tensor.is_complex() else "floating point"
    return str(tensor.dtype) if tensor.is_quantized else "integer"


_MUST_MATCH: dict[str, Callable[[Tensor], object]] = {
    "layout": lambda tensor: "nested" if tensor.is_nested else tensor.layout,
    "shape": lambda tensor: tuple(tensor.shape),
    "dtype": _number_kind,
    "placement": lambda tensor: (distributed.placement(tensor) or ["none"])[0],
}


def _storage_address(tensor: Tensor) -> int | None:
    """The address of a tensor's storage. Tensors without one all give None, so they are assumed to overlap."""
    try:
        return local(tensor).untyped_storage().data_ptr()
    except RuntimeError:
        return None


def set_trainable(root: nn.Module, glob: str, trainable: bool) -> None:
    """Set `requires_grad` of the parameters with a matching name. Integer parameters stay frozen."""
    if not isinstance(glob, str):
        raise ExplorerTypeError(f"Give a pattern of names such as 'encoder.*', not a {type(glob).__name__}.")
    parameters = _writable(root, "parameter")
    matched = {name: parameter for name, parameter in parameters.items() if fnmatchcase(name, glob)}
    if not matched and glob != "*":
        wider = [wide for wide in (f"{glob}.*", f"*{glob}*") if any(fnmatchcase(name, wide) for name in parameters)]
        advice = f"Did you mean {wider[0]!r}?" if wider else "See the names in parameters()."
        raise ExplorerValueError(f"No parameter matches {glob!r}. {advice}")
    for name, parameter in matched.items():
        if not parameter.is_leaf or (trainable and not is_lazy(parameter) and parameter.is_inference()):
            raise ExplorerValueError(f"`{name}` is computed or was made in inference mode. Change a clone() instead.")
    for parameter in matched.values():
        parameter.requires_grad = trainable and (parameter.dtype.is_floating_point or parameter.dtype.is_complex)


def clone(root: nn.Module) -> nn.Module:
    """A deep copy, also where `copy.deepcopy` gives up or gives parameters that cannot be trained."""
    copies: dict[int, Any] = {}
    inside_script: set[int] = set()
    for _, module in members.walk(root):
        if not script.is_scripted(module):
            for value in tree_leaves([*vars(module).values()]):
                if isinstance(value, Tensor) and (copied := _copy_without_deepcopy(value)) is not None:
                    copies[id(value)] = copied
        elif id(module) not in inside_script:
            inside_script.update(id(part) for _, part in members.walk(module))
            copies[id(module)] = script.duplicate(module)
    try:
        return copy.deepcopy(root, copies)
    except Exception as error:
        raise ExplorerValueError(
            f"{script.type_name(root)} cannot be copied ({error}). Build another and use set_parameters() instead."
        ) from error


def _copy_without_deepcopy(tensor: Tensor) -> Tensor | None:
    """A copy of a tensor that refuses `deepcopy`, or None for any other."""
    if is_lazy(tensor):
        return type(tensor)(tensor.requires_grad, tensor.device, tensor.dtype)  # type: ignore[call-arg, arg-type]
    if not tensor.is_leaf:  # `weight_norm` and cached activations leave these on a module.
        return tensor.detach().clone()
    if tensor.layout is torch.strided:
        return None
    copied = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return nn.Parameter(copied, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copied
