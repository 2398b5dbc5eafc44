"""The tree of calls around a program's operators."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from explorer.graph.model import Call, CallKind, Op, Site, Value
from explorer.readers.sites import NodeSites


class OpenCall(NamedTuple):
    """A call around the next operator. Consecutive operators share a call if its key is the same for both."""

    key: object
    kind: CallKind
    name: str
    module: str | None = None
    method: str | None = None


class ProgramCalls:
    """The calls so far, and which of them are open."""

    def __init__(self, name: str, ops: Sequence[Op]) -> None:
        """`ops` is the builder's own list of operators, which grows as the program is read."""
        self.site_ids: dict[Site, int] = {}
        self._ops = ops
        self._calls = [Call("root", name, None, 0)]
        self._open = [(OpenCall(None, "root", name), 0)]
        self._held_open = (
            1  # how many of the open calls belong to a `box` block or the root, so `within` may not close them
        )

    @property
    def innermost(self) -> int:
        """The call that the next operator is in."""
        return self._open[-1][1]

    @property
    def module(self) -> str:
        """The path of the innermost module call that is open."""
        return self._calls[self.innermost].module or ""

    def site(self, site: Site | None) -> int | None:
        """The id of a site. For None, the id of the site from which the innermost call was made."""
        if site is None:
            return self._calls[self.innermost].site
        return self.site_ids.setdefault(site, len(self.site_ids))

    def within(self, scopes: Sequence[OpenCall], sites: NodeSites) -> None:
        """Close and open calls so that the next operator is inside `scopes`, which go from the outermost in."""
        around = {scope.key for scope, _ in self._open[: self._held_open]}
        depth = self._held_open
        for scope in scopes:
            if scope.key in around:
                continue
            if depth >= len(self._open) or self._open[depth][0] != scope:
                del self._open[depth:]
                self._push(scope, sites)
            depth += 1
        del self._open[depth:]

    @contextlib.contextmanager
    def box(
        self, kind: CallKind, name: str, sites: NodeSites, module: str | None = None, method: str | None = None
    ) -> Iterator[None]:
        """Opens a call inside the innermost call, which stays open until the block ends."""
        held_open, depth = self._held_open, len(self._open)
        self._push(OpenCall(object(), kind, name, module, method), sites)
        self._held_open = depth + 1
        yield
        self._held_open = held_open
        del self._open[depth:]

    def finish(self, values: Sequence[Value], given: Sequence[int], returned: Sequence[int]) -> tuple[Call, ...]:
        """All calls. The root and each module's call get the values that flow into and out of them."""
        enclosing = [{0}]  # for each call, itself and the calls around it
        for index, call in enumerate(self._calls[1:], 1):
            enclosing.append(enclosing[call.parent or 0] | {index})
        into: list[dict[int, None]] = [{} for _ in self._calls]  # dicts serve as ordered sets
        out_of: list[dict[int, None]] = [{} for _ in self._calls]
        for reader, read in [*((op.call, op.inputs) for op in self._ops), (0, returned)]:
            for index in read:
                value = values[index]
                may_be_tensor = value.dtype or value.type in (None, "Tensor")
                if value.role in ("input", "activation") and may_be_tensor:
                    producer = 0 if value.producer is None else self._ops[value.producer].call
                    for entered in enclosing[reader] - enclosing[producer]:
                        into[entered][index] = None
                    for left in enclosing[producer] - enclosing[reader]:
                        out_of[left][index] = None
        calls = [replace(self._calls[0], inputs=tuple(given), outputs=tuple(returned)), *self._calls[1:]]
        for index, call in enumerate(calls):
            if call.kind == "module":
                # Programs do not store the order of a module's results. The main one is usually computed last.
                outputs = sorted(out_of[index], key=lambda value: (-(values[value].producer or 0), value))
                calls[index] = replace(call, inputs=tuple(into[index]), outputs=tuple(outputs))
        return tuple(calls)

    def _push(self, scope: OpenCall, sites: NodeSites) -> None:
        module, site = scope.module or self.module or None, self.site(sites.user)
        call = Call(scope.kind, scope.name, self.innermost, len(self._ops), module, site=site, method=scope.method)
        self._open.append((scope, len(self._calls)))
        self._calls.append(call)
