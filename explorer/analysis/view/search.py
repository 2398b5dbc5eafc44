"""Finds boxes by name, operator, shape or dtype. The viewer's search.ts does the same for the boxes that it holds."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from heapq import merge
from itertools import islice

from explorer.analysis.view.box import Box
from explorer.analysis.view.details import Inspector
from explorer.analysis.view.hierarchy import Hierarchy
from explorer.analysis.view.states import GRADIENT_LINK
from explorer.analysis.view.wording import tensor_text
from explorer.graph.errors import ExplorerValueError
from explorer.graph.view import SearchTable

MAX_HITS = 200

_SearchText = tuple[str, str]  # the text of a box, and the path of the module that it is or lies in


class SearchIndex:
    """The searchable text of every box. Most boxes share their text with others, so each text is tried once."""

    def __init__(self, tree: Hierarchy, inspector: Inspector) -> None:
        graph, self._boxes = tree.graph, tree.boxes
        variables = {tensor: name for name, tensor in reversed(graph.variables)}
        self._boxes_with: defaultdict[_SearchText, list[int]] = defaultdict(list)  # their positions
        for box in tree.boxes[1:]:
            module, is_module = tree.module_of(box) or "", box.kind == "module"
            texts = [box.label, box.caption, module if is_module else ""]
            if box.op is not None:
                texts.append(graph.ops[box.op].name)
            if is_module:
                texts += _own_states(box, module, inspector)
            for tensor in inspector.listed_outputs(box) if is_module or not box.children else ():
                texts += variables.get(tensor, ""), tensor_text(graph.values[tensor])
            self._boxes_with["\n".join(filter(None, texts)), module].append(box.index)

    def find(self, query: str) -> list[Box]:
        """The first boxes, in running order, that have all the words of `query` or that match a `/regex/`.

        All words but one may be in the path of the module around the box, so `h.5 softmax` finds that block's.
        """
        if not query.strip():
            return []
        matches = _matcher(query.strip())
        found = merge(*(positions for entry, positions in self._boxes_with.items() if matches(*entry)))
        return [self._boxes[index] for index in islice(found, MAX_HITS)]

    def table(self, opened: Container[str]) -> SearchTable:
        """The index in a form that a page can search, for the children of the boxes whose keys are in `opened`."""
        boxes: list[Box] = []
        parents: list[int] = []
        iterations: list[int] = []
        positions = {0: -1}  # by the box's index
        for box in self._boxes:
            if box.parent is not None and box.parent.key in opened:
                positions[box.index] = len(boxes)
                boxes.append(box)
                parents.append(parent := positions[box.parent.index])
                iterations.append(box.iteration or (iterations[parent] if parent >= 0 else 0))
        entries = {index: entry for entry, indices in self._boxes_with.items() for index in indices}
        strings: dict[str, int] = {}

        def column(texts: Iterable[str]) -> tuple[int, ...]:
            return tuple([strings.setdefault(text, len(strings)) for text in texts])

        return SearchTable(
            keys=tuple([box.key for box in boxes]),
            parents=tuple(parents),
            iterations=tuple(iterations),
            labels=column(box.label for box in boxes),
            captions=column(box.caption for box in boxes),
            texts=column(entries[box.index][0] for box in boxes),
            modules=column(entries[box.index][1] for box in boxes),
            strings=tuple(strings),
        )


def _own_states(box: Box, module: str, inspector: Inspector) -> list[str]:
    """The names of a module's own parameters and buffers or, in backward, of the gradients that they got."""
    rows = [row for row in inspector.listed_states(box) if row.name.rpartition(".")[0] == module]
    if box.phase != "backward":
        return [row.name for row in rows]
    return [f"{row.name}.grad" for row in rows if any(link.label == GRADIENT_LINK for link in row.links)]


def _matcher(query: str) -> Callable[[str, str], object]:
    if len(query) > 2 and query[0] == query[-1] == "/":
        try:
            pattern = re.compile(query[1:-1], re.IGNORECASE | re.MULTILINE)
        except (re.error, OverflowError, RecursionError) as error:
            message = f"{query} is not a regular expression: {error}. Mend it, or drop the slashes to search for text."
            raise ExplorerValueError(message) from None
        return lambda text, _: pattern.search(text)
    words = [_word(word).search for word in _plain(query).split()]

    def matches(text: str, module: str) -> bool:
        text = _plain(text)
        elsewhere = [word for word in words if not word(text)]
        return len(elsewhere) < len(words) and all(word(module.lower()) for word in elsewhere)

    return matches


def _word(word: str) -> re.Pattern[str]:
    """`h[5]` also finds `h.5`, and neither finds `h.50`."""
    forms = [word, re.sub(r"(?<=[a-z0-9_\]])\[([0-9]+)\]", r".\1", word)]
    endings = ["(?![0-9])" if re.search(r"\.[0-9]+$", form) else "" for form in forms]
    return re.compile("|".join(re.escape(form) + ending for form, ending in zip(forms, endings, strict=True)))


def _plain(text: str) -> str:
    return text.lower().replace(", ", ",")
