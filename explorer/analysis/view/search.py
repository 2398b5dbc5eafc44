"""Finds boxes by name, operator, shape or dtype."""

import re
from collections.abc import Callable
from heapq import merge
from itertools import islice

from explorer.analysis.view.box import Box
from explorer.analysis.view.hierarchy import Hierarchy
from explorer.graph.errors import ExplorerValueError
from explorer.graph.meta import meta_text
from explorer.graph.model import Graph

MAX_HITS = 200


class Index:
    """The searchable text of every box. Most boxes share theirs with many others, so each text is tried once."""

    def __init__(self, tree: Hierarchy) -> None:
        graph, self._boxes = tree.graph, tree.boxes
        looks = [hash((v.shape, v.dtype, v.device, v.stop_gradient, v.type, v.layout)) for v in graph.values]
        variables = {tensor: name for name, tensor in graph.variables}
        for tensor in variables:
            looks[tensor] = tensor
        alike: dict[tuple[object, ...], list[int]] = {}
        self._entries: list[tuple[str, list[int]]] = []
        for box in tree.boxes[1:]:
            name, tensors = _subject(graph, box)
            traits = (box.label, box.caption, name, *map(looks.__getitem__, tensors))
            if (indices := alike.get(traits)) is None:
                indices = alike[traits] = []
                results = (f"{variables.get(tensor, '')}\n{meta_text(graph.values[tensor])}" for tensor in tensors)
                self._entries.append(("\n".join((box.label, box.caption, name, *results)), indices))
            indices.append(box.index)

    def find(self, query: str) -> list[Box]:
        """The first boxes, in running order, that have all the words of `query` or that match a `/regex/`."""
        if not query.strip():
            return []
        matches = _matcher(query.strip())
        found = merge(*(indices for text, indices in self._entries if matches(text)))
        return [self._boxes[index] for index in islice(found, MAX_HITS)]


def _subject(graph: Graph, box: Box) -> tuple[str, tuple[int, ...]]:
    """A box's module path and operator, and the tensors that it gives."""
    name = ""
    tensors: tuple[int, ...] = () if box.value is None else (box.value,)
    if box.kind == "module" and box.call is not None:
        call = graph.calls[box.call]
        name, tensors = call.module or "", tuple(tensor for tensor in call.outputs if tensor is not None)
    if box.op is not None:
        op = graph.ops[box.op]
        return f"{name}\n{op.name}" if name else op.name, op.outputs
    return name, tensors


def _matcher(query: str) -> Callable[[str], object]:
    if len(query) > 2 and query[0] == query[-1] == "/":
        try:
            return re.compile(query[1:-1], re.IGNORECASE | re.MULTILINE).search
        except (re.error, OverflowError, RecursionError) as error:
            message = f"{query} is not a regular expression: {error}. Mend it, or drop the slashes to search for text."
            raise ExplorerValueError(message) from None
    words = _plain(query).split()
    return lambda text: all(map(_plain(text).__contains__, words))


def _plain(text: str) -> str:
    return text.casefold().replace(", ", ",")
