"""A layer's settings, such as a convolution's kernel and stride, as its operators were given them."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from explorer.analysis.view.wording import TIMES, short_op
from explorer.graph.arguments import Argument, arguments
from explorer.graph.model import Graph, Op, Shape

# The arguments worth showing, each with its word and the value that goes without saying.
_WINDOW = {"kernel_size": ("kernel", None), "stride": ("stride", 1), "padding": ("padding", 0)}
_WINDOW |= {"dilation": ("dilation", 1), "groups": ("groups", 1)}


def layer_settings(graph: Graph, ops: Iterable[int]) -> str:
    """The settings of the first of a layer's operators that has any, as in `3 → 64, kernel 3, padding 1`."""
    for index in ops:
        op = graph.ops[index]
        shapes = tuple([graph.values[tensor].shape or () for tensor in op.inputs])
        if text := _settings_text(op.name, op.attributes, op.operands, shapes):
            return text
    return ""


@lru_cache(maxsize=4096)
def _settings_text(
    name: str, attributes: tuple[tuple[str, str], ...], operands: tuple[str, ...], shapes: tuple[Shape, ...]
) -> str:
    given = arguments(Op(name, 0, attributes=attributes))
    return ", ".join(_settings(short_op(name), given, dict(zip(operands, shapes, strict=True))))


def _settings(name: str, given: dict[str, Argument], shapes: dict[str, Shape]) -> Iterator[str]:
    weight = shapes.get("weight") or shapes.get("mat2", ())[::-1]
    if "conv" in name and len(weight) > 2:
        groups = given.get("groups", 1)
        grouped = weight[1] * groups if isinstance(weight[1], int) and isinstance(groups, int) else weight[1]
        yield f"{weight[0]} → {grouped}" if given.get("transposed") else f"{grouped} → {weight[0]}"
        given["kernel_size"] = weight[2:]
    elif name in ("addmm", "mm", "linear", "embedding") and len(weight) == 2:
        yield f"{weight[0]} {TIMES} {weight[1]}" if name == "embedding" else f"{weight[1]} → {weight[0]}"
    elif isinstance(rate := given.get("p"), float) and ("dropout" in name or name == "bernoulli_"):
        yield f"p {1 - rate if name == 'bernoulli_' else rate:.3g}"  # bernoulli_ draws what is kept
    if "kernel_size" in given:
        for argument, (word, usual) in _WINDOW.items():
            if (size := _size(given.get(argument))) not in (None, usual):
                yield f"{word} {size}"


def _size(argument: Argument) -> Argument:
    """One number if it is the same along every dimension."""
    if not isinstance(argument, tuple):
        return argument
    return TIMES.join(map(str, argument)) if len(set(argument)) > 1 else next(iter(argument), None)
