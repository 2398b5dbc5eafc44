"""The node of the hierarchy, from which levels, details and comparisons are all derived."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Literal

import msgspec

from explorer.graph.model import Phase
from explorer.graph.view import NodeKind

FOLDS: frozenset[NodeKind] = frozenset({"repeat", "group", "range", "plumbing"})
_PRIMITIVE_PARTS, _KIND = frozenset({"op", "plumbing"}), attrgetter("kind")
FoldContent = Literal["masks", "training_steps"]


class Box(msgspec.Struct, eq=False):
    """A call, an operator, a tensor at the graph's edge, or a fold of several boxes."""

    kind: NodeKind
    label: str
    caption: str = ""
    phase: Phase = "forward"
    moment: float = 0  # orders the box among its siblings
    site: int | None = None
    call: int | None = None
    op: int | None = None  # the one drawn operator of a leaf
    size: int = 0  # how many drawn operators are inside
    structure: int = 0  # a hash that structurally equal boxes share
    children: "Sequence[Box]" = ()
    reads: tuple[int, ...] = ()  # the tensors that a leaf without an operator takes
    value: int | None = None  # the tensor that an input, an output or a gap stands for
    hidden: tuple[int, ...] = ()  # autograd's own detaches, which count in this box but are not drawn
    content: FoldContent | None = None  # what a fold holds, if that changes how it is drawn or named
    iteration: int | None = None  # which pass of a loop it is, counted from 1
    # Set once the tree is complete. A box and its descendants are `Hierarchy.boxes[index:end]`.
    parent: "Box | None" = None
    key: str = ""
    index: int = 0
    end: int = 0

    def __repr__(self) -> str:
        return f"<{self.kind} {self.key or self.label!r}>"

    @property
    def is_primitive(self) -> bool:
        """Whether opening it would show only how torch implements one call."""
        return self.kind not in FOLDS and _PRIMITIVE_PARTS.issuperset(map(_KIND, self.children))

    @property
    def name(self) -> str:
        """Its label, qualified where it is only a number: `layers.3` for the `3` of a Sequential."""
        if self.kind == "module" and self.label.isdigit():
            for outer in self.lineage():
                if outer is not self and outer.kind == "module":
                    return f"{outer.name}.{self.label}"
        return self.label

    @property
    def innermost_iteration(self) -> int | None:
        """The pass of the innermost loop that it is, or lies in."""
        return next((box.iteration for box in self.lineage() if box.iteration), None)

    @property
    def phase_start(self) -> "Box | None":
        """The call that began the backward or the update that this box is in. None in a forward pass."""
        outside_forward = [box for box in self.lineage() if box.phase != "forward" and box.kind not in FOLDS]
        return outside_forward[-1] if outside_forward else None

    def holds(self, other: "Box") -> bool:
        """Whether `other` is this box or lies inside it."""
        return self.index <= other.index < self.end

    def lineage(self) -> Iterator["Box"]:
        """This box and those around it, innermost first, without the root."""
        box = self
        while box.parent is not None:
            yield box
            box = box.parent

    def ancestors(self) -> list["Box"]:
        """The boxes around this one, outermost first, without the root."""
        return list(self.lineage())[:0:-1]


def enclose(
    kind: NodeKind, label: str, children: list[Box], caption: str = "", content: FoldContent | None = None
) -> Box:
    """A fold around some consecutive siblings."""
    first = children[0]
    return Box(
        kind,
        label,
        caption,
        first.phase,
        first.moment,
        first.site,
        children=children,
        structure=hash((kind, *[child.structure for child in children])),
        size=sum([child.size for child in children]),
        content=content,
    )
