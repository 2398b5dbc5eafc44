"""Reads a TorchScript graph, without running it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from explorer.graph.model import Graph, Value
from explorer.readers import state
from explorer.readers.builder import Builder, Text, non_tensor, refs
from explorer.readers.sites import Frames, from_source_range
from explorer.runtime.models import members, script


def read(program: Any, method: str = "forward") -> Graph:
    """The graph of a TorchScript function, or of a module's method. Values have the ids that `ir()` shows."""
    graph = script.flatten(program, method)
    parameters = list(graph.inputs())
    if script.is_function(program):
        reader = _Reader(Builder(program.name, "torchscript"))
    else:
        reader = _Reader(Builder(script.type_name(program), "torchscript"))
        reader.own(program, parameters.pop(0))
    inputs = [
        reader.builder.outside(_value(given), given.debugName().partition(".")[0], "input") for given in parameters
    ]
    reader.bind(parameters, inputs)
    return reader.builder.finish(inputs, reader.block(graph))


class _Reader:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._made: dict[int, Any] = {}  # a Ref or a constant, by value id
        self._members: dict[str, Any] = {}  # likewise, by name
        self._modules: dict[int, tuple[str, nn.Module]] = {}

    def own(self, module: nn.Module, value: Any) -> None:
        self._members = state.add_all(self.builder, module)
        self._modules[value.unique()] = ("", module)
        self.bind([value], [Text("self")])

    def bind(self, values: Any, meanings: list[Any]) -> None:
        self._made.update(zip((value.unique() for value in values), meanings, strict=True))

    def block(self, block: Any) -> list[Any]:
        self._until_leave(iter(list(block.nodes())))
        return self._meanings(block.outputs())

    def _meanings(self, values: Any) -> list[Any]:
        return [self._made[value.unique()] for value in values]

    def _until_leave(self, nodes: Iterator[Any]) -> None:
        for node in nodes:
            if node.kind() == script.LEAVE:
                return
            if node.kind() == script.ENTER:
                with self._called(node):
                    self._until_leave(nodes)
            elif not self._fold(node):
                self._operator(node, from_source_range(node.sourceRange()))

    def _called(self, marker: Any) -> contextlib.AbstractContextManager[None]:
        frames, path, method = from_source_range(marker.sourceRange()), marker.s("path"), marker.s("method")
        if path == self.builder.module:
            return self.builder.box("call", method, frames)
        # Tracing makes `forward1` for a module's second call.
        other = None if method.rstrip("0123456789") == "forward" else method
        return self.builder.box("module", marker.s("type"), frames, path, other)

    def _fold(self, node: Any) -> bool:
        """Treat constants and the look-up of a module's members as values, not as work."""
        kind = node.kind()
        if kind == "prim::Constant":
            meaning = self._constant(node.output())
        elif kind == "prim::ListConstruct" and self._is_constant_list(node):
            meaning = self._meanings(node.inputs())
        elif kind == "prim::GetAttr" and node.input().unique() in self._modules:
            meaning = self._member(node)
        else:
            if kind == "prim::SetAttr" and (owner := self._modules.get(node.inputsAt(0).unique())):
                self._members[members.join(owner[0], node.s("name"))] = self._made[node.inputsAt(1).unique()]
            return False
        self.bind(node.outputs(), [meaning])
        return True

    def _is_constant_list(self, node: Any) -> bool:
        filled_later = any(_writes(use.user) for use in node.output().uses())
        return node.inputsSize() > 0 and not any(refs(self._meanings(node.inputs()))) and not filled_later

    def _constant(self, value: Any) -> Any:
        constant: Any = Text(value.type())
        with contextlib.suppress(RuntimeError):  # Functions and objects have no Python value.
            constant = value.toIValue()
        return self._captured(constant, f"%{value.debugName()}")

    def _captured(self, constant: Any, name: str) -> Any:
        if isinstance(constant, Tensor):
            if name not in self._members:
                self._members[name] = self.builder.outside(state.describe(constant), name, "constant")
            return self._members[name]
        if isinstance(constant, list | tuple):
            return [self._captured(item, f"{name}[{at}]") for at, item in enumerate(constant)]
        plain = isinstance(constant, int | float | complex | str | torch.device | None)
        return constant if plain else Text(name)

    def _member(self, node: Any) -> Any:
        (path, module), name = self._modules[node.input().unique()], node.s("name")
        if name in module._modules:
            self._modules[node.output().unique()] = (members.join(path, name), module._modules[name])  # type: ignore[assignment]
            return Text(members.join(path, name))
        if members.join(path, name) in self._members:
            return self._members[members.join(path, name)]
        value = script.attributes(module).get(name)
        # An LSTM reads its weights from a list, in which they are the same tensors.
        own = {id(tensor): key for key, tensor in module._parameters.items()}
        if isinstance(value, list) and value and all(id(item) in own for item in value):
            return [self._captured(item, members.join(path, own[id(item)])) for item in value]
        packed = [members.join(path, key) for key, _ in members.packed_weights(module)] if "packed" in name else []
        weights = [
            self._members[key] for key in (n.replace("._packed_params", "") for n in packed) if key in self._members
        ]
        return weights or self._captured(value, members.join(path, name))

    def _operator(self, node: Any, frames: Frames) -> None:
        kind, blocks = node.kind().replace("::", "."), list(node.blocks())
        inputs, results = self._meanings(node.inputs()), [[_value(output)] for output in node.outputs()]
        schema = _schema(node)
        names = [argument.name for argument in schema.arguments] if schema else _CONTROL_ARGUMENTS.get(kind, [])
        arguments = [(names[at] if at < len(names) else f"arg{at}", item) for at, item in enumerate(inputs)]
        arguments += [(key, node.s(key)) for key in node.attributeNames() if node.kindOf(key) == "s"]
        if kind == "prim.If":
            with self.builder.box("if", "If", frames):
                for part, block in zip(("then", "else"), blocks, strict=True):
                    empty = next(block.nodes(), None) is None
                    with contextlib.nullcontext() if empty else self.builder.box("call", part, frames):
                        arguments.append((part, self.block(block)))
                made = self.builder.op(kind, arguments, results, frames)
        elif blocks:
            with self.builder.box("loop" if kind == "prim.Loop" else "call", kind.rpartition(".")[2], frames):
                carried = [value for block in blocks for value in block.inputs()]
                entered = self.builder.op(kind, arguments, [[_value(value)] for value in carried], frames)
                self.bind(carried, [ref for (ref,) in entered])
                ends = [("body", self.block(block)) for block in blocks]
                made = self.builder.op("prim.Return", ends, results, frames)
        else:
            name = f"{kind}.{schema.overload_name or 'default'}" if schema else kind
            written = frames.innermost is not None  # and not by torch, inside one of its own layers
            with self.builder.box("call", kind.partition(".")[2], frames) if written else contextlib.nullcontext():
                made = self.builder.op(name, arguments, results, frames, schema)
        self.bind(node.outputs(), [ref for (ref,) in made])


_CONTROL_ARGUMENTS = {"prim.If": ["condition"], "prim.Loop": ["max_trips", "condition"]}


def _schema(node: Any) -> Any:
    try:
        return torch._C.parse_schema(node.schema())
    except RuntimeError:  # "(no schema)"
        return None


def _writes(node: Any) -> bool:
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
