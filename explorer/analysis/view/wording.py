"""Shapes and names as people read them."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import takewhile

from explorer.graph.meta import meta_text
from explorer.graph.model import Graph, Shape, Value

TIMES = "\N{MULTIPLICATION SIGN}"
_LONG_PATH = 3


@lru_cache(maxsize=4096)
def clip(text: str, width: int = 40) -> str:
    """One line of at most `width` characters.

    >>> clip("for batch in loader:\\n    step(batch)", 16)
    'for batch in lo…'
    """
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 1] + "…"


def path_shortener(graph: Graph) -> Callable[[str], str]:
    """A function that writes `…model.head` for `trainer.model.base_model.model.head`, in any text.

    It shortens the start that all parameters' paths share, if wrappers have made that three or more names long.
    """
    paths = [module.split(".") for module in {state.module for state in graph.states} if module]
    steps = takewhile(lambda names: len(set(names)) == 1 and not names[0].isdigit(), zip(*paths, strict=False))
    shared = [names[0] for names in steps] if len(paths) > 1 else []
    if len(shared) < _LONG_PATH:
        return str
    pattern = re.compile(rf"(?<![\w.]){re.escape('.'.join(shared[:-1]))}\.(?={re.escape(shared[-1])}(?!\w))")
    return partial(pattern.sub, "…")


def plural(count: int, noun: str) -> str:
    """A count with its noun.

    >>> plural(1, "op"), plural(1200, "box")
    ('1 op', '1,200 boxes')
    """
    ending = "es" if noun.endswith("x") else "s"
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}{ending}"


@lru_cache(maxsize=4096)
def short_op(name: str) -> str:
    """An operator's name without its namespace and overload.

    >>> short_op("aten.addmm.default"), short_op("aten::relu")
    ('addmm', 'relu')
    """
    parts = name.replace("::", ".").split(".")
    return parts[1] if len(parts) > 1 else name


def tensor_text(value: Value) -> str:
    """`meta_text`, worked out once for all the tensors that share it."""
    kind = value.layout, value.type, value.placement
    return _tensor_text(value.shape, value.dtype, value.stop_gradient, value.device, *kind)


@lru_cache(maxsize=4096)
def _tensor_text(
    shape: Shape | None,
    dtype: str | None,
    stop_gradient: bool | None,
    device: str | None,
    layout: str,
    subclass: str | None,
    placement: str | None,
) -> str:
    return meta_text(Value(shape, dtype, stop_gradient, device, layout=layout, type=subclass, placement=placement))
