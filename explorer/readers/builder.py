"""Builds a `Graph` from a program's nodes, whichever format they came in."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal, NamedTuple

import torch
from msgspec.structs import replace

from explorer.graph.model import Call, CallKind, Capture, GradMode, Graph, Op, Role, Site, State, Storage, Value
from explorer.readers import flops
from explorer.readers.sites import Frames

_TEXT_LIMIT = 200


@dataclass(frozen=True)
class Ref:
    """A value of the graph, where it appears among an operator's arguments."""

    id: int

    def __repr__(self) -> str:
        return "·"


class Text(str):
    """An argument that is already text, and so is shown without quotes."""

    def __repr__(self) -> str:
        return str(self)


class Scope(NamedTuple):
    """A call that is open. Consecutive operators whose scopes have equal keys share a call."""

    key: object
    kind: CallKind
    name: str
    module: str | None = None
    method: str | None = None


def refs(argument: Any) -> Iterator[Ref]:
    """The values in a nested argument, in order."""
    if isinstance(argument, Ref):
        yield argument
    elif isinstance(argument, slice):
        yield from refs((argument.start, argument.stop, argument.step))
    elif isinstance(argument, list | tuple | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from refs(item)


def non_tensor(type_name: str | None, name: str | None = None) -> Value:
    """A value of which at most the type is known."""
    return Value(None, None, None, None, name=name, type=type_name)


def element_count(value: Value) -> int | None:
    """The number of elements, if every dimension is a number."""
    sizes = [size for size in value.shape or () if isinstance(size, int)]
    return prod(sizes) if value.shape is not None and len(sizes) == len(value.shape) else None


class Builder:
    """Takes values and operators in program order, and tracks calls, aliases and writes."""

    def __init__(self, name: str, origin: str) -> None:
        self.grad_mode: GradMode = "on"
        self._name, self._origin = name, origin
        self._values: list[Value] = []
        self._ops: list[Op] = []
        self._calls = [Call("root", name, None, 0)]
        self._open = [(Scope(None, "root", name), 0)]
        self._floor = 1  # `within` leaves this many calls open
        self._sites: dict[Site, int] = {}
        self._captures: list[Capture] = []
        self._states: dict[int, State] = {}
        self._storages: list[Storage] = []
        self._writers: dict[int, list[int]] = {}  # by storage
        self._newer: dict[int, int] = {}

    @property
    def module(self) -> str:
        """The path of the innermost module call that is open."""
        return self._calls[self._open[-1][1]].module or ""

    def outside(self, value: Value, name: str, role: Role) -> Ref:
        """Add an input or a constant."""
        index = self._add(replace(value, name=name, role=role))
        self._captures.append(Capture(name, role, True, index))
        return Ref(index)

    def state(self, value: Value, names: Sequence[str], role: Literal["parameter", "buffer"]) -> Ref:
        """Add a parameter or a buffer, which has several names if it is tied."""
        ref = self.outside(value, names[0], role)
        value = self._values[ref.id]
        self._states[ref.id] = State(
            names[0],
            role,
            names[0].rpartition(".")[0] or None,
            value.shape,
            value.dtype or "unknown",
            value.device or "unknown",
            bool(value.stop_gradient),
            element_count(value),
            value.nbytes,
            tuple(names[1:]),
        )
        return ref

    def within(self, scopes: Sequence[Scope], frames: Frames) -> None:
        """Close and open calls so that the next operator is inside `scopes`, which go from the outermost in."""
        around = {scope.key for scope, _ in self._open[: self._floor]}
        depth = self._floor
        for scope in scopes:
            if scope.key in around:
                continue
            if depth >= len(self._open) or self._open[depth][0] != scope:
                del self._open[depth:]
                self._push(scope, frames)
            depth += 1
        del self._open[depth:]

    @contextlib.contextmanager
    def box(
        self, kind: CallKind, name: str, frames: Frames, module: str | None = None, method: str | None = None
    ) -> Iterator[None]:
        """A call inside the present one, which stays open until the block ends."""
        floor, depth = self._floor, len(self._open)
        self._push(Scope(object(), kind, name, module, method), frames)
        self._floor = depth + 1
        yield
        self._floor = floor
        del self._open[depth:]

    def op(
        self,
        name: str,
        arguments: Sequence[tuple[str, Any]],
        results: Sequence[Sequence[Value]],
        frames: Frames,
        schema: Any = None,
    ) -> list[list[Ref]]:
        """Add an operator. `results` has the values of each return, and `schema` tells what it views and writes."""
        index = len(self._ops)
        operands = [(key, self._current(ref.id)) for key, argument in arguments for ref in refs(argument)]
        written, shared = _effects(schema, operands)
        for storage in {self._values[value].storage for value in written}:
            self._writers.setdefault(storage or 0, []).append(index)
        made = [
            [self._result(value, index, shared.get(position), written) for value in values]
            for position, values in enumerate(results)
        ]
        unreturned = [self._current(value) for value in written if value not in self._newer]
        outputs = [value for values in made for value in values]
        around, view = self._calls[self._open[-1][1]].site, bool(shared) and not written
        read, returned = [self._values[v] for _, v in operands], [self._values[v] for v in outputs]
        self._ops.append(
            Op(
                name,
                self._open[-1][1],
                inputs=tuple(value for _, value in operands),
                operands=tuple(key for key, _ in operands),
                outputs=(*outputs, *unreturned),
                results=tuple(position for position, values in enumerate(made) for _ in values),
                writes=tuple(written),
                attributes=tuple((key, repr(arg)[:_TEXT_LIMIT]) for key, arg in arguments if _has_constant(arg)),
                grad_mode=self.grad_mode,
                site=self._site(frames.innermost) if frames.innermost else around,
                user_site=self._site(frames.user) if frames.user else around,
                view=view,
                flops=0 if view else flops.count(name, read, returned, dict(arguments)),
            )
        )
        return [[Ref(value) for value in values] for values in made]

    def finish(self, inputs: Any, outputs: Any) -> Graph:
        """The graph of a program with these nested inputs and outputs."""
        returned = [self._current(ref.id) for ref in refs(outputs)]
        calls = self._with_borders(returned)
        calls[0] = replace(calls[0], inputs=tuple(ref.id for ref in refs(inputs)), outputs=tuple(returned))
        names = ["output"] if len(returned) == 1 else [f"output[{index}]" for index in range(len(returned))]
        return Graph(
            self._name,
            tuple(calls),
            tuple(self._ops),
            tuple(self._values),
            tuple(self._storages),
            tuple(self._sites),
            states=tuple(replace(state, values=self._versions(first)) for first, state in self._states.items()),
            captures=tuple(self._captures),
            variables=tuple(zip(names, returned, strict=True)),
            origin=self._origin,
        )

    def _push(self, scope: Scope, frames: Frames) -> None:
        parent = self._open[-1][1]
        module = scope.module or self._calls[parent].module
        self._open.append((scope, len(self._calls)))
        site = self._site(frames.user) if frames.user else self._calls[parent].site
        self._calls.append(Call(scope.kind, scope.name, parent, len(self._ops), module, site=site, method=scope.method))

    def _site(self, site: Site | None) -> int | None:
        return None if site is None else self._sites.setdefault(site, len(self._sites))

    def _add(self, value: Value) -> int:
        count, dtype = element_count(value), vars(torch).get(value.dtype or "")
        if value.nbytes is None and count is not None and isinstance(dtype, torch.dtype) and value.layout == "strided":
            value = replace(value, nbytes=count * dtype.itemsize)
        if value.storage is None:
            value = replace(value, storage=len(self._storages))
            self._storages.append(Storage(value.nbytes))
        self._values.append(replace(value, version=len(self._writers.get(value.storage or 0, ()))))
        return len(self._values) - 1

    def _result(self, value: Value, producer: int, source: int | None, written: list[int]) -> int:
        if source is None:
            return self._add(replace(value, producer=producer))
        old = self._values[source]
        if source not in written or source in self._newer:
            return self._add(replace(value, producer=producer, storage=old.storage))
        if old.role in ("parameter", "buffer"):
            value = old
        self._newer[source] = self._add(replace(value, producer=producer, storage=old.storage, previous=source))
        return self._newer[source]

    def _current(self, index: int) -> int:
        """The version of a value that a reader sees now, made if its memory has been written since."""
        index = self._versions(index)[-1]
        value = self._values[index]
        writers = self._writers.get(value.storage or 0, [])
        if value.version < len(writers):
            self._newer[index] = self._add(replace(value, producer=writers[-1], previous=index))
        return self._newer.get(index, index)

    def _versions(self, first: int) -> tuple[int, ...]:
        versions = [first]
        while versions[-1] in self._newer:
            versions.append(self._newer[versions[-1]])
        return tuple(versions)

    def _with_borders(self, returned: list[int]) -> list[Call]:
        """The calls, each module's with the values that flow into and out of it."""
        chains = [{0}]
        for index, call in enumerate(self._calls[1:], 1):
            chains.append(chains[call.parent or 0] | {index})
        into: list[dict[int, None]] = [{} for _ in self._calls]
        out_of: list[dict[int, None]] = [{} for _ in self._calls]
        for reader, values in [*((op.call, op.inputs) for op in self._ops), (0, returned)]:
            for index in values:
                value = self._values[index]
                if value.role in ("input", "activation") and (value.dtype or value.type in (None, "Tensor")):
                    maker = 0 if value.producer is None else self._ops[value.producer].call
                    for crossed in chains[reader] ^ chains[maker]:
                        (into if crossed in chains[reader] else out_of)[crossed][index] = None
        return [
            replace(call, inputs=tuple(inputs), outputs=tuple(sorted(outputs))) if call.kind == "module" else call
            for call, inputs, outputs in zip(self._calls, into, out_of, strict=True)
        ]


def _effects(schema: Any, operands: list[tuple[str, int]]) -> tuple[list[int], dict[int, int]]:
    """The inputs that an operator writes, and for each of its returns the input whose memory it shares."""
    aliased = [argument for argument in getattr(schema, "arguments", ()) if argument.alias_info]
    written: dict[int, None] = {}
    shared = {}
    for argument in aliased:
        values = [value for key, value in operands if key == argument.name]
        if argument.alias_info.is_write:
            written.update(dict.fromkeys(values))
        for position, result in enumerate(schema.returns):
            # The elements of a returned list carry the annotation, which leaves the list's own set empty.
            if values and result.alias_info and result.alias_info.before_set <= argument.alias_info.before_set:
                shared[position] = values[0]
    return list(written), shared


def _has_constant(argument: Any) -> bool:
    if isinstance(argument, list | tuple) and argument:
        return any(map(_has_constant, argument))
    return not isinstance(argument, Ref)
