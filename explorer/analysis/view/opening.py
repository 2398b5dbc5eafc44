"""Chooses the first view: the problem if there is one, and otherwise the main module with one repeated block."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from explorer.analysis.arrays import arrays_of
from explorer.analysis.view.box import Box
from explorer.analysis.view.hierarchy import Hierarchy
from explorer.analysis.view.wiring import user_level
from explorer.graph.findings import is_nan_stop
from explorer.graph.view import Node, Notice

_FEW_PARTS = 4  # in a block with fewer children, the main one is opened too
_MOST = 0.8  # the share of a block's operators that makes a child its main one
_MAX_SHOWN = 28  # boxes; about what stays readable in a notebook's output
_TOO_FEW = 8  # boxes; a view this small says too little, so it may grow to twice `_MAX_SHOWN`


class FirstView(NamedTuple):
    """The boxes to open, outermost first, the box to centre on, and the box to select."""

    open: list[Box]
    focus: Box | None
    selection: Box | None = None


def first_view(tree: Hierarchy, notices: Sequence[Notice], node: Callable[[Box], Node]) -> FirstView:
    """The view of the call that holds the worst problem or, without a problem, of the main module."""
    problem = _worst_problem(tree, notices)
    if problem is None or problem is tree.root:
        return main_view(tree, tree.root, node)
    call = user_level(problem)
    # A bare `raise` took no tensors, so select the module around it, whose inputs show the shapes.
    informative = (box for box in call.lineage() if box.reads or (box.size and (box is call or box.kind == "module")))
    return FirstView(call.ancestors(), call, next(informative, call))


def _worst_problem(tree: Hierarchy, notices: Sequence[Notice]) -> Box | None:
    """The box of the NaN that stopped the code, or else of the exception, or else of the worst warning."""
    placed = [(notice, tree.by_key[notice.key]) for notice in notices if notice.key]
    nans = [box for notice, box in placed if notice.kind == "non_finite"]
    if nans and any(map(is_nan_stop, tree.graph.findings)):
        return nans[0]
    return tree.failed or next((box for notice, box in placed if notice.severity != "info"), None)


def main_view(tree: Hierarchy, start: Box, node: Callable[[Box], Node]) -> FirstView:
    """The view along the main path inside `start`. It centres on the repeated block or inner loop, if there is one."""
    opened: list[Box] = []
    block: Box | None = None
    box, shown = start, len(start.children)
    trains = bool((arrays_of(tree.graph).phase == "backward").any())
    while (inner := _main_child(tree, box, node, trains)) is not None:
        # An open repeat shows one member, so it is only worth opening together with that member.
        path = [inner]
        while path[-1].kind == "repeat":
            path.append(path[-1].children[0])
        around, box = box, path[-1]
        most = _MAX_SHOWN if shown > _TOO_FEW else 2 * _MAX_SHOWN
        shown += len(box.children) - 1
        if around.call is not None and tree.graph.calls[around.call].in_library and around.kind == "call":
            shown = len(box.children)  # a framework's own work is no reason to stop short of the model
        if _is_torchs_own(tree, box) or box.kind in ("range", "plumbing") or (opened and shown > most):
            break
        if len(path) > 1 and _holds_layers(tree, path[-2]):
            block = inner
        elif block is not None and not _hides_layers(block, around, box):
            break
        is_inner_loop = len(path) > 1 and block is not inner and any(above.kind == "module" for above in opened)
        opened += path
        if is_inner_loop:  # as in `generate`: open one iteration, but not the model inside it
            return FirstView(opened, inner)
    return FirstView(opened, block)


def _is_torchs_own(tree: Hierarchy, box: Box) -> bool:
    """Whether opening a box would show only how torch implements a layer or a function, as a GRU's loop does."""
    if box.is_primitive or box.kind not in ("module", "call", "if", "loop"):
        return box.is_primitive
    inside = tree.inside(box)[1:]
    if any(part.kind == "module" for part in inside):
        return False
    # An operator's site is its innermost line outside torch, so in torch's own code it is the caller's, or none.
    sites = {tree.graph.ops[part.op].site for part in inside if part.op is not None}
    if box.kind in ("if", "loop"):
        return bool(tree.graph.sites) and sites == {None}
    return bool(tree.graph.sites) and len(sites - {None}) <= 1 and (box.site is None or sites <= {None, box.site})


def _hides_layers(block: Box, around: Box, part: Box) -> bool:
    """Whether a block is little more than a wrapper around this part, as a residual connection is."""
    is_most = around.parent is block and part.size > _MOST * around.size
    return is_most and len(around.children) < _FEW_PARTS and any(child.kind == "module" for child in part.children)


def _holds_layers(tree: Hierarchy, repeat: Box) -> bool:
    """Whether a repeat's members are a model's blocks, rather than passes of a loop that calls one module again."""
    first, last = repeat.children[0], repeat.children[-1]
    return first.kind == "module" and tree.module_of(first) != tree.module_of(last)


def _has_forward(box: Box) -> bool:
    """Whether a box is part of the forward pass, or is an optimizer's step that runs it in a closure."""
    return box.phase == "forward" or (box.phase == "optimizer" and any(c.phase == "forward" for c in box.children))


def _main_child(tree: Hierarchy, box: Box, node: Callable[[Box], Node], trains: bool) -> Box | None:
    """The largest part of the forward pass. Trained modules come before frozen ones, and modules before other code."""
    whole = node(box)

    def weight(child: Box) -> tuple[bool, bool, bool, float]:
        part = node(child)
        has_modules = any(inner.kind == "module" and inner.phase == "forward" for inner in tree.inside(child))
        share = part.ops / (whole.ops or 1) + (part.flops or 0) / (whole.flops or 1)
        return trains and has_modules and part.gradient == "flows", not _is_torchs_own(tree, child), has_modules, share

    candidates = [child for child in box.children if child.children and _has_forward(child)]
    return max(candidates, key=weight, default=None)
