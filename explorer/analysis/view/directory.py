"""Finds boxes and tensors by the user's names for them."""

import difflib
from functools import cached_property

from explorer.analysis.view.box import Box
from explorer.analysis.view.hierarchy import Hierarchy

_MOST_COMPARED = 5000


class BoxNames:
    """The module paths and tensor names of a graph."""

    def __init__(self, tree: Hierarchy) -> None:
        self._tree = tree

    @cached_property
    def modules(self) -> dict[str, Box]:
        """The box of each module's first call. A module that ran no operator gets the box around its call."""
        found: dict[str, Box] = {}
        calls = [(index, call) for index, call in enumerate(self._tree.graph.calls) if call.kind == "module"]
        for index, call in sorted(calls, key=lambda entry: entry[1].method is not None):
            if call.module:
                found.setdefault(call.module, self._tree.of_call[index])
        containers: dict[str, Box] = {}  # a ModuleList is never called, so the box around its members stands for it
        for path, box in found.items():
            while (path := path.rpartition(".")[0]) and path not in found:
                around = containers.get(path) or box.parent or box
                while not around.holds(box) and around.parent is not None:
                    around = around.parent
                containers[path] = around
        return found | containers

    @cached_property
    def tensors(self) -> dict[str, int]:
        """The tensor behind each capture, parameter, buffer and variable."""
        graph = self._tree.graph
        named = {capture.name: capture.value for capture in graph.captures if capture.value is not None}
        for state in graph.states:
            named.update((name, first) for name in (state.name, *state.tied_to) for first in state.values[:1])
        return named | dict(graph.variables)

    def advice(self, name: str) -> str:
        """A sentence that suggests names close to an unknown one."""
        names = list(dict.fromkeys([*self.modules, *self.tensors, *(box.key for box in self._tree.root.children)]))
        near = [known for known in names if known.endswith(f".{name}")][:3]
        near = near or difflib.get_close_matches(name, names[:_MOST_COMPARED])
        if near:
            return f"Did you mean {' or '.join(f'`{known}`' for known in near)}?"
        return "`modules()` lists the modules that ran."
