"""Reads an fx GraphModule or an ExportedProgram."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from explorer.graph.model import Graph, Value
from explorer.readers import nodes, state
from explorer.readers.arguments import Ref, Unquoted, named
from explorer.readers.builder import ProgramBuilder
from explorer.readers.values import non_tensor
from explorer.runtime._torch.functions import FUNCTIONAL_MODULES
from explorer.runtime._torch.operators import HigherOrderOperator, OpOverload, OpOverloadPacket
from explorer.runtime.models.members import StateKind

_STATE_ROLES: dict[str, StateKind] = {"PARAMETER": "parameter", "BUFFER": "buffer"}  # by the name of an `InputKind`


def read_module(module: fx.GraphModule) -> Graph:
    """The graph of a GraphModule. It has shapes if tracing or `ShapeProp` left them on the nodes."""
    builder = ProgramBuilder(type(module).__name__, "fx")
    captured = state.add_all(builder, module)
    placeholders = module.graph.find_nodes(op="placeholder")
    inputs = [builder.capture(_placeholder_value(node), node.name, "input") for node in placeholders]
    return builder.finish(inputs, _add_graph(builder, captured, module, inputs))


def read_program(program: torch.export.ExportedProgram) -> Graph:
    """The graph of an ExportedProgram, in which parameters and buffers are the first inputs."""
    builder = ProgramBuilder(nodes.root_name(each for node in program.graph.nodes for each in _modules(node)), "export")
    tensors = {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    lifted = (
        state.NamedTensor(spec.target, _STATE_ROLES[spec.kind.name], tensors[spec.target])
        for spec in specs
        if spec.target and spec.kind.name in _STATE_ROLES
    )
    captured = state.add(builder, lifted)
    inputs, given = [], []  # all placeholders, and those that the user passes
    for spec, node in zip(specs, program.graph.find_nodes(op="placeholder"), strict=True):
        value = _placeholder_value(node)
        if spec.target in captured:
            inputs.append(captured[spec.target])
        elif spec.kind.name != "USER_INPUT":
            inputs.append(builder.capture(value, spec.target or node.name, "constant"))
        elif hasattr(spec.arg, "value"):  # Export has made this argument a constant.
            inputs.append(spec.arg.value)
        else:
            given.append(builder.capture(value, node.name, "input"))
            inputs.append(given[-1])
    outputs = zip(
        program.graph_signature.output_specs, _add_graph(builder, {}, program.graph_module, inputs), strict=True
    )
    return builder.finish(
        given, [output for spec, output in outputs if spec.kind.name in ("USER_OUTPUT", "LOSS_OUTPUT")]
    )


def _add_graph(
    builder: ProgramBuilder, captured: dict[str, Ref], module: fx.GraphModule, inputs: Sequence[Any]
) -> list[Any]:
    """Adds the nodes of a module's graph, and gives its outputs. `captured` has the tensor attributes by path."""
    made = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in module.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), made.__getitem__)
        if node.op == "output":
            return list(args[0]) if isinstance(args[0], list | tuple) else [args[0]]
        if node.op == "get_attr":
            made[node] = _attribute(builder, captured, module, node.target)
        elif node.target is operator.getitem and isinstance(args[0], list) and isinstance(args[1], int | slice):
            made[node] = args[0][args[1]]
        elif node.op != "placeholder":
            made[node] = _add_node(builder, captured, module, node, args, kwargs)
    return []


def _attribute(builder: ProgramBuilder, captured: dict[str, Ref], module: nn.Module, path: str) -> Any:
    found = operator.attrgetter(path)(module)
    if isinstance(found, fx.GraphModule):
        arity = len(found.graph.find_nodes(op="placeholder"))
        return nodes.Subgraph(path, arity, partial(_add_graph, builder, {}, found))
    if path not in captured and isinstance(found, Tensor):
        captured[path] = builder.capture(state.describe(found), path, "constant")
    return captured.get(path, Unquoted(path))


def _add_node(
    builder: ProgramBuilder, captured: dict[str, Ref], root: nn.Module, node: fx.Node, args: Any, kwargs: Any
) -> Any:
    """Adds a node that computes something, and gives its value, or a list of them if it returns several."""
    modules, name = _modules(node), _operator_name(node)
    schema = nodes.schema(name)
    arguments = named([argument.name for argument in schema.arguments] if schema else [], args)
    arguments += kwargs.items()
    if node.op == "call_module":
        path = str(node.target)
        leaf = root.get_submodule(path)
        name = f"nn.{type(leaf).__name__}"
        own = [key for key, _ in (*leaf.named_parameters(), *leaf.named_buffers())]
        arguments += [(key, captured[f"{path}.{key}"]) for key in own if f"{path}.{key}" in captured]
        if not modules or modules[-1].path != path:
            modules.append(nodes.ModuleStackEntry(node.name, path, _qualified(type(leaf))))
    example = _example(node)
    # `ShapeProp` describes one tensor by a named tuple, which has a `shape`.
    several = isinstance(example, list | tuple) and not hasattr(example, "shape") and type(example) is not torch.Size
    if several:
        item_names = {user.args[1]: user.name for user in node.users if _is_item(user)}
        values = [_value(item, item_names.get(at, f"{node.name}[{at}]")) for at, item in enumerate(example)]
        results = [values] if schema and len(schema.returns) == 1 else [[value] for value in values]
    else:
        results = [] if schema and not schema.returns else [[_value(example, node.name)]]
    source = nodes.ProgramNode(
        name, arguments, results, modules, node.stack_trace or "", node.meta.get("torch_fn") or ()
    )
    made = [item for items in nodes.add(builder, source) for item in items]
    return made if several else next(iter(made), None)


def _modules(node: fx.Node) -> list[nodes.ModuleStackEntry]:
    stack = node.meta.get("nn_module_stack", {})
    return [nodes.ModuleStackEntry(key, path, _qualified(kind)) for key, (path, kind) in stack.items()]


def _is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem and isinstance(node.args[1], int)


def _operator_name(node: fx.Node) -> str:
    target = node.target
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target)
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if isinstance(target, str):
        return f"Tensor.{target}"
    module = (getattr(target, "__module__", None) or "torch").lstrip("_")
    module = "F" if module in FUNCTIONAL_MODULES else module
    return f"{module}.{getattr(target, '__name__', node.name)}"


def _qualified(kind: type | str) -> str:
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"


def _example(node: fx.Node) -> Any:
    return next((node.meta[key] for key in ("val", "example_value", "tensor_meta") if key in node.meta), None)


def _placeholder_value(node: fx.Node) -> Value:
    return _value(_example(node), node.name, is_input=True)


def _value(example: Any, name: str, *, is_input: bool = False) -> Value:
    if not hasattr(example, "shape"):
        return non_tensor(None if example is None else type(example).__name__, name)
    shape = tuple(size if isinstance(size, int) else str(size) for size in example.shape)
    return Value(
        shape,
        str(example.dtype).removeprefix("torch."),
        not example.requires_grad if is_input else None,  # Export keeps this right only for inputs.
        str(example.device) if isinstance(example, Tensor) else None,
        name=name,
        layout=str(getattr(example, "layout", "strided")).removeprefix("torch."),
    )
