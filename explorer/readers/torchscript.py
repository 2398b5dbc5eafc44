"""Reads a TorchScript graph, without running it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from explorer.graph.model import Graph, Value
from explorer.readers import state
from explorer.readers.arguments import Arguments, Ref, Unquoted, named, refs
from explorer.readers.builder import ProgramBuilder
from explorer.readers.sites import NodeSites, from_source_range
from explorer.readers.values import non_tensor
from explorer.runtime._torch import quantization, script
from explorer.runtime._torch.modules import registered
from explorer.runtime._torch.operators import parse_schema
from explorer.runtime.models import members

_CONTROL_ARGUMENTS = {"prim.If": ["condition"], "prim.Loop": ["max_trips", "condition"]}
_UNSET = object()  # a member that still has the value that the module came with


def read(program: Any, method: str = "forward") -> Graph:
    """The graph of a TorchScript function, or of a module's method. Values have the ids that `ir()` shows."""
    graph = script.flatten(program, method)
    parameters = list(graph.inputs())
    if script.is_function(program):
        reader = _ScriptReader(ProgramBuilder(program.name, "torchscript"))
    else:
        reader = _ScriptReader(ProgramBuilder(script.type_name(program), "torchscript"))
        reader.add_self(program, parameters.pop(0))
    inputs = [
        reader.builder.capture(_value(given), given.debugName().partition(".")[0], "input") for given in parameters
    ]
    reader.bind(parameters, inputs)
    return reader.builder.finish(inputs, reader.block(graph))


class _ScriptReader:
    """Adds nodes in order, and maps each TorchScript value to a Ref or a constant."""

    def __init__(self, builder: ProgramBuilder) -> None:
        self.builder = builder
        self._made: dict[int, Any] = {}  # a Ref or a constant, by the TorchScript value's id
        self._members: dict[str, Any] = {}  # the Ref of each of the module's tensors, by its qualified name
        # What the code has assigned to each member. There are several possibilities after an `if`.
        self._assigned: dict[str, list[Any]] = {}
        self._modules: dict[int, tuple[str, Any]] = {}  # a submodule's path and object, by the TorchScript value's id

    def add_self(self, module: nn.Module, value: Any) -> None:
        """Add the tensors of the module that `value`, a method's `self`, stands for."""
        self._members = state.add_all(self.builder, module)
        self._modules[value.unique()] = ("", module)
        self.bind([value], [Unquoted("self")])

    def bind(self, values: Any, arguments: list[Any]) -> None:
        self._made.update(zip((value.unique() for value in values), arguments, strict=True))

    def block(self, block: Any) -> list[Any]:
        """Add the nodes of a graph, a branch or a loop's body. Gives its outputs."""
        self._add_until_leave(iter(list(block.nodes())))
        return self._resolve(block.outputs())

    def _resolve(self, values: Any) -> list[Any]:
        return [self._made[value.unique()] for value in values]

    def _add_until_leave(self, nodes: Iterator[Any]) -> None:
        """`script.flatten` inlines each method call between an ENTER and a LEAVE marker. Adds one call's nodes."""
        for node in nodes:
            if node.kind() == script.LEAVE:
                return
            if node.kind() == script.ENTER:
                with self._call_box(node):
                    self._add_until_leave(nodes)
            elif not self._bind_without_operator(node):
                self._add_operator(node, from_source_range(node.sourceRange()))

    def _call_box(self, marker: Any) -> contextlib.AbstractContextManager[None]:
        sites, path, method = from_source_range(marker.sourceRange()), marker.s("path"), marker.s("method")
        if path == self.builder.calls.module:
            return self.builder.calls.box("call", method, sites)
        # Tracing makes `forward1` for a module's second call.
        other = None if method.rstrip("0123456789") == "forward" else method
        return self.builder.calls.box("module", marker.s("type"), sites, path, other)

    def _bind_without_operator(self, node: Any) -> bool:
        """Bind a constant or a look-up of a module's member without adding an operator. False for other nodes."""
        kind = node.kind()
        if kind == "prim::Constant":
            argument = self._constant(node.output())
        elif kind == "prim::ListConstruct" and self._is_constant_list(node):
            argument = self._resolve(node.inputs())
        elif kind == "prim::GetAttr" and node.input().unique() in self._modules:
            argument = self._member(node)
        else:
            if kind == "prim::SetAttr" and (owner := self._modules.get(node.inputsAt(0).unique())):
                self._assigned[members.join(owner[0], node.s("name"))] = [self._made[node.inputsAt(1).unique()]]
            return False
        self.bind(node.outputs(), [argument])
        return True

    def _is_constant_list(self, node: Any) -> bool:
        filled_later = any(_is_mutating(use.user) for use in node.output().uses())
        return node.inputsSize() > 0 and not any(refs(self._resolve(node.inputs()))) and not filled_later

    def _constant(self, value: Any) -> Any:
        constant: Any = Unquoted(value.type())
        with contextlib.suppress(RuntimeError):  # Functions and objects have no Python value.
            constant = value.toIValue()
        return self._as_argument(constant, f"%{value.debugName()}")

    def _as_argument(self, constant: Any, name: str) -> Any:
        """A Python value as an operator's argument. Each tensor in it becomes a capture."""
        if isinstance(constant, Tensor):
            if name not in self._members:
                self._members[name] = self.builder.capture(state.describe(constant), name, "constant")
            return self._members[name]
        if isinstance(constant, list | tuple):
            return [self._as_argument(item, f"{name}[{at}]") for at, item in enumerate(constant)]
        plain = isinstance(constant, int | float | complex | str | torch.device | None)
        return constant if plain else Unquoted(name)

    def _member(self, node: Any) -> Any:
        """The value of a `prim::GetAttr`. After a branch that may have assigned it, a list of the possible values."""
        qualified = members.join(self._modules[node.input().unique()][0], node.s("name"))
        options = [
            self._initial_member(node) if each is _UNSET else each for each in self._assigned.get(qualified, [_UNSET])
        ]
        return options[0] if len(options) == 1 else options

    def _initial_member(self, node: Any) -> Any:
        (path, module), name = self._modules[node.input().unique()], node.s("name")
        qualified = members.join(path, name)
        if name in (children := registered(module, "module")):
            self._modules[node.output().unique()] = qualified, children[name]
            return Unquoted(qualified)
        if qualified in self._members:
            return self._members[qualified]
        value = script.attributes(module).get(name)
        # An LSTM reads its weights from a list, in which they are the same tensors.
        own = {id(tensor): key for key, tensor in registered(module, "parameter").items()}
        if isinstance(value, list) and value and all(id(item) in own for item in value):
            return [self._as_argument(item, members.join(path, own[id(item)])) for item in value]
        if quantization.is_packed(value):
            owner = quantization.owner_path(path)
            return [self._members[members.join(owner, key)] for key, _ in members.packed_weights(module)]
        return self._as_argument(value, qualified)

    def _add_operator(self, node: Any, sites: NodeSites) -> None:
        kind, schema = node.kind().replace("::", "."), _schema(node)
        names = [argument.name for argument in schema.arguments] if schema else _CONTROL_ARGUMENTS.get(kind, [])
        arguments = named(names, self._resolve(node.inputs()))
        arguments += [(key, node.s(key)) for key in node.attributeNames() if node.kindOf(key) == "s"]
        if kind == "prim.If":
            made = self._add_branches(node, arguments, sites)
        elif any(True for _ in node.blocks()):
            made = self._add_body(node, kind, arguments, sites)
        else:
            name = f"{kind}.{schema.overload_name or 'default'}" if schema else kind
            # An operator inside one of torch's own layers has no source line, and gets no box of its own.
            call = kind.partition(".")[2] if sites.innermost else None
            made = self._add(call, name, arguments, node.outputs(), sites, schema)
        self.bind(node.outputs(), made)

    def _add_branches(self, node: Any, arguments: Arguments, sites: NodeSites) -> list[Ref]:
        with self.builder.calls.box("if", "If", sites):
            before, written, assigned = self._assigned, {}, {}
            for part, block in zip(("then", "else"), node.blocks(), strict=True):
                self._assigned = dict(before)
                box = self._optional_box(part if any(True for _ in block.nodes()) else None, sites)
                with box, self.builder.branch() as written[part]:
                    arguments.append((part, list(map(self.builder.current, self.block(block)))))
                assigned[part] = self._assigned
            self._assigned = _merge_assignments(*assigned.values())
            made = self._add("result", "prim.If", arguments, node.outputs(), sites)
            self.builder.merge(written)
            return made

    def _add_body(self, node: Any, kind: str, arguments: Arguments, sites: NodeSites) -> list[Ref]:
        """A loop, or another node with a block, such as `with`."""
        with self.builder.calls.box("loop" if kind == "prim.Loop" else "call", kind.rpartition(".")[2], sites):
            carried = [value for block in node.blocks() for value in block.inputs()]
            self.bind(carried, self._add("start", kind, arguments, carried, sites))
            ends = [("body", self.block(block)) for block in node.blocks()]
            return self._add("result", "prim.Return", ends, node.outputs(), sites)

    def _add(
        self, call: str | None, name: str, arguments: Arguments, outputs: Any, sites: NodeSites, schema: Any = None
    ) -> list[Ref]:
        with self._optional_box(call, sites):
            made = self.builder.op(name, arguments, [[_value(output)] for output in outputs], sites, schema)
        return [ref for (ref,) in made]

    def _optional_box(self, call: str | None, sites: NodeSites) -> contextlib.AbstractContextManager[None]:
        return self.builder.calls.box("call", call, sites) if call else contextlib.nullcontext()


def _merge_assignments(then: dict[str, list[Any]], otherwise: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """What each member may have been set to, after one of two branches."""
    options = {name: (*then.get(name, [_UNSET]), *otherwise.get(name, [_UNSET])) for name in then | otherwise}
    return {name: list({id(each): each for each in found}.values()) for name, found in options.items()}


def _schema(node: Any) -> Any:
    try:
        return parse_schema(node.schema())
    except RuntimeError:  # "(no schema)"
        return None


def _is_mutating(node: Any) -> bool:
    schema = _schema(node)
    return schema is not None and bool(schema.is_mutable)


def _value(value: Any) -> Value:
    kind, name = value.type(), f"%{value.debugName()}"
    if kind.kind() != "TensorType" or kind.dtype() is None:
        return non_tensor(str(kind), name)
    sizes, device = kind.varyingSizes(), kind.device()
    return Value(
        None if sizes is None else tuple(sizes),
        str(kind.dtype()).removeprefix("torch."),
        not kind.requires_grad(),
        None if device is None else str(device),
        name=name,
    )
