"""What fx graphs and their `.pt2` form have in common: module stacks, and operators that take subgraphs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from explorer.graph.model import CallKind, Value
from explorer.readers.arguments import Arguments
from explorer.readers.builder import ProgramBuilder
from explorer.readers.calls import OpenCall
from explorer.readers.sites import from_stack_trace
from explorer.runtime._torch.operators import find_schema

_CONTROL_FLOW: dict[str, tuple[CallKind, tuple[str, ...]]] = {
    "higher_order.cond": ("if", ("then", "else")),
    "higher_order.while_loop": ("loop", ("condition", "body")),
    "higher_order.map_impl": ("loop", ("body",)),
    "higher_order.scan": ("loop", ("body",)),
    "higher_order.associative_scan": ("loop", ("body",)),
}
# Export puts the nodes that it adds itself, such as checks of dynamic sizes, in a module of this name.
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"
_GRAD_WRAPPER = "higher_order.wrap_with_set_grad_enabled"
_WRAPPERS = (_GRAD_WRAPPER, "higher_order.wrap_with_autocast", "higher_order.invoke_subgraph", "higher_order.wrap")


@dataclass(frozen=True)
class Subgraph:
    """An argument that is a graph. `read` adds its nodes on the given inputs, and gives its outputs."""

    name: str
    arity: int
    read: Callable[[Sequence[Any]], list[Any]]

    def __repr__(self) -> str:
        return self.name


class ModuleStackEntry(NamedTuple):
    """One module call in a node's `nn_module_stack`."""

    key: str  # differs between two calls of one module
    path: str
    type: str  # the class's qualified name


class ProgramNode(NamedTuple):
    """A node that computes something."""

    op: str
    arguments: Arguments
    results: list[list[Value]]
    modules: Iterable[ModuleStackEntry]  # outermost first
    stack_trace: str
    torch_fn: Sequence[str]  # a key for the call that the user wrote, and its qualified name; may be empty


def add(builder: ProgramBuilder, node: ProgramNode) -> list[list[Any]]:
    """Add a node inside its module calls, and give the values for each of `node.results`."""
    sites = from_stack_trace(node.stack_trace)
    modules = [module for module in node.modules if module.path and module.path != _NO_MODULE]
    scopes = [OpenCall(module.key, "module", module.type.rpartition(".")[2], module.path) for module in modules]
    graphs = [argument for _, argument in node.arguments if isinstance(argument, Subgraph)]
    if not graphs or (node.op not in _CONTROL_FLOW and node.op not in _WRAPPERS):
        is_in_torch_layer = modules and modules[-1].type.startswith("torch.nn.modules.")
        builder.calls.within(scopes if is_in_torch_layer else [*scopes, _written_call(node)], sites)
        return builder.op(node.op, node.arguments, node.results, sites, schema(node.op))
    builder.calls.within(scopes, sites)
    # A higher-order operator takes any condition, then its subgraphs, then their operands.
    first = next(at for at, (_, argument) in enumerate(node.arguments) if isinstance(argument, Subgraph))
    operands = [
        item
        for _, argument in node.arguments[first + len(graphs) :]
        for item in (argument if isinstance(argument, list | tuple) else [argument])
    ]
    if node.op in _WRAPPERS:
        return _unwrap(builder, node, graphs[0], operands)
    kind, parts = _CONTROL_FLOW[node.op]
    arguments = [("condition", argument) for _, argument in node.arguments[:first]]
    with builder.calls.box(kind, node.op.rpartition(".")[2], sites):
        for part, graph in zip(parts, graphs, strict=True):
            with builder.calls.box("call", part, sites):
                arguments.append((part, graph.read(operands[: graph.arity])))
        with builder.calls.box("call", "result", sites):
            return builder.op(node.op, arguments, node.results, sites)


def root_name(modules: Iterable[ModuleStackEntry]) -> str:
    """The class of an exported program's outermost module, which is the entry with an empty path."""
    return next((module.type.rpartition(".")[2] for module in modules if not module.path), "program")


def _written_call(node: ProgramNode) -> OpenCall:
    """The call that the user wrote, which a decomposed program shares among several operators."""
    if len(node.torch_fn) == 2 and not node.torch_fn[1].startswith("OpOverload"):
        return OpenCall(node.torch_fn[0], "call", node.torch_fn[1].rpartition(".")[2].replace("__", ""))
    return OpenCall(object(), "call", node.op.split(".")[1] if node.op.count(".") == 2 else node.op)


def _unwrap(builder: ProgramBuilder, node: ProgramNode, graph: Subgraph, operands: list[Any]) -> list[list[Any]]:
    """Read the body of a `with` block or a region in place."""
    outer = builder.grad_mode
    if node.op == _GRAD_WRAPPER:
        builder.grad_mode = "on" if node.arguments[0][1] else "no_grad"
    outputs = iter(graph.read(operands[len(operands) - graph.arity :]))
    builder.grad_mode = outer
    return [[next(outputs, None) for _ in values] for values in node.results]


def schema(op: str) -> Any:
    """The schema of an operator such as `aten.add.Tensor`, if this process knows it. Nothing is imported."""
    parts = op.split(".")
    if len(parts) != 3 or not all(part.isidentifier() for part in parts):
        return None
    try:
        return find_schema(f"{parts[0]}::{parts[1]}", "" if parts[2] == "default" else parts[2])
    except RuntimeError:
        return None
