"""Turning live code into programs: a function into a saveable module, and a module into ONNX."""

import contextlib
import importlib.util
import inspect
import io
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from explorer.graph.errors import ExplorerError, ExplorerTypeError, ExplorerValueError
from explorer.runtime._torch import script
from explorer.runtime._torch.modules import REGISTRIES, registered
from explorer.runtime.models import members

FunctionParameters = Mapping[str, Tensor] | Iterable[Tensor] | nn.Module | None


def from_function(fn: Callable[..., Any], inputs: Any, parameters: FunctionParameters) -> nn.Module:
    """Trace `fn` into a TorchScript module that has `parameters` as its own."""
    if not callable(fn):
        raise ExplorerTypeError(f"from_function needs a function or a module, not a {type(fn).__name__}.")
    inputs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    if isinstance(fn, nn.Module):
        if parameters is not None:
            raise ExplorerValueError("A module brings its own parameters. Leave `parameters` out.")
        return script.trace(fn, inputs)
    named = _parameters_by_name(parameters)
    module = _module_around(fn, _with_parameters(fn, len(inputs), named), len(inputs))
    if isinstance(parameters, nn.Module):  # The tracer records a module's calls only if it is a child.
        for kind in REGISTRIES:
            registered(module, kind).update(registered(parameters, kind).items())
        return script.trace(module, inputs)
    for path, tensor in named.items():
        *parents, attribute = path.split(".")
        owner: Any = module
        for parent in parents:
            owner = registered(owner, "module").setdefault(parent, nn.Module())
        # The tracer knows a tensor by identity, so wrapping it in a new Parameter would leave a constant behind.
        registered(owner, "parameter")[attribute] = tensor
    return script.trace(module, inputs)


def _module_around(fn: Callable[..., Any], call: Callable[..., Any], inputs: int) -> nn.Module:
    """An empty module that runs `call`, with the names of `fn` and of its first arguments."""

    def forward(self: nn.Module, *args: Any) -> Any:
        return call(*args)

    with contextlib.suppress(ValueError):  # A built-in function has no signature.
        names = ["self", *inspect.signature(fn).parameters][: inputs + 1]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        vars(forward)["__signature__"] = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    name = getattr(fn, "__name__", "")
    module: nn.Module = type(name if name.isidentifier() else "Function", (nn.Module,), {"forward": forward})()
    return module


def _parameters_by_name(parameters: FunctionParameters) -> dict[str, Tensor]:
    if isinstance(parameters, nn.Module):
        return dict(parameters.named_parameters())
    if isinstance(parameters, Mapping):
        named = dict(parameters)
    else:
        listed = [parameters] if isinstance(parameters, Tensor) else parameters or ()
        named = {f"parameter_{index}": tensor for index, tensor in enumerate(listed)}
    for name, tensor in named.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise ExplorerTypeError(f"Parameter {name!r} is a {type(tensor).__name__}. Give tensors, named by strings.")
    return named


def _with_parameters(fn: Callable[..., Any], inputs: int, named: dict[str, Tensor]) -> Callable[..., Any]:
    """`fn` as a function of the inputs alone. It may close over its parameters, or take them after the inputs."""
    try:
        signature = inspect.signature(fn)
    except ValueError:  # A built-in function has none.
        return lambda *args: fn(*args, *named.values())
    # What may follow the inputs: nothing, the parameters as keywords, or the parameters in order.
    ways: list[tuple[tuple[Tensor, ...], dict[str, Tensor]]] = [((), {}), ((), named), (tuple(named.values()), {})]
    if named.keys() <= signature.parameters.keys():
        del ways[0]  # the function names them all, so it gets them even if it has defaults
    for after, keywords in ways:
        try:
            signature.bind(*range(inputs), *after, **keywords)
        except TypeError:
            continue
        return lambda *args: fn(*args, *after, **keywords)
    raise ExplorerTypeError(
        f"The function takes {signature}, which fits neither {inputs} inputs alone nor those followed by "
        f"{len(named)} parameters. Give the inputs as a tuple."
    )


def to_onnx(root: nn.Module, inputs: tuple[Any, ...]) -> "torch.onnx.ONNXProgram":
    """The module in eval mode as ONNX. Each module's `training` flag is restored afterwards."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ExplorerError("ONNX export needs onnx and onnxscript: pip install 'jupyter-torch-explorer[onnx]'.")
    module = members.unwrapped(root)
    modes = [(part, part.training) for _, part in members.walk(module) if hasattr(part, "training")]
    try:
        for part, _ in modes:
            part.training = False
        if script.is_scripted(module):
            return _script_to_onnx(module, inputs)
        return torch.onnx.export(module, inputs, dynamo=True, verbose=False)  # type: ignore[return-value]
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExplorerValueError(
            f"ONNX export of {script.type_name(module)} failed: {cause}\nCheck that the model runs on these inputs."
        ) from error
    finally:
        for part, training in modes:
            part.training = training


def _script_to_onnx(module: nn.Module, inputs: tuple[Any, ...]) -> "torch.onnx.ONNXProgram":
    import onnx
    from onnxscript import ir

    file: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(module, inputs, file, dynamo=False)
    return torch.onnx.ONNXProgram(ir.from_proto(onnx.load_from_string(file.getvalue())), None)
