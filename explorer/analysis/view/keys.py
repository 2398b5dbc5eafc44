"""Names each box by a key that a re-run gives it again.

| box | key |
|---|---|
| a module's first forward call, and its second | `model.h.3`, `model.h.3#2` |
| another of its methods | `model.generate` |
| its backward | `model.h.3@backward` |
| an input | `batch` |
| another call or an operator | `model.h.3/F.gelu`, under the key of the call around it |
| a fold | `model.h.0@repeat`, after its first child |

Folds and statements are left out of their contents' keys, because an edit elsewhere can make or dissolve them.
"""

from explorer.analysis.view.box import FOLDS, Box
from explorer.graph.model import Graph


def assign_keys(graph: Graph, root: Box, modules: list[Box]) -> dict[str, Box]:
    """Sets the key of every box, and gives the boxes by key. The boxes of `modules` choose their keys first."""
    by_key = {"": root}
    folds: list[Box] = []
    uses: dict[str, int] = {}

    def claim(box: Box, wanted: str) -> None:
        key = wanted
        while by_key.setdefault(key, box) is not box:  # a loop, because the user's own name may end in `#2`
            number = uses[wanted] = uses.get(wanted, 1) + 1
            key = f"{wanted}#{number}"
        box.key = key

    def claim_inside(box: Box, prefix: str) -> None:
        for child in box.children:
            if child.kind in FOLDS:
                folds.append(child)
            elif not child.key:
                claim(child, prefix + child.label)
            if child.children:
                claim_inside(child, prefix if child.kind in FOLDS or child.kind == "statement" else f"{child.key}/")

    for box in modules:
        call = graph.calls[box.call or 0]
        path = f"{call.module or box.label}.{call.method}" if call.method else call.module or box.label
        claim(box, path if box.phase == "forward" else f"{path}@{box.phase}")
    claim_inside(root, "")
    for box in reversed(folds):  # inner ones first
        claim(box, f"{box.children[0].key}@{box.kind}")
    return by_key
