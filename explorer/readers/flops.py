"""FLOPs of a program's operators from their shapes, counted as `torch.utils.flop_counter` does.

Programs hold composites such as `linear`, which that counter only ever sees decomposed.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod

from explorer.graph.model import Value
from explorer.readers.values import known_sizes
from explorer.runtime.assembly.flops import attention

Sizes = tuple[int, ...]


def _product(left: int) -> Callable[[list[Sizes], Sizes], int]:
    return lambda inputs, output: 2 * prod(output) * inputs[left][-1]


def _convolution(inputs: list[Sizes], output: Sizes) -> int:
    return 2 * prod(output) * prod(inputs[1][1:])


def _transposed_convolution(inputs: list[Sizes], _: Sizes) -> int:
    return 2 * prod(inputs[0]) * prod(inputs[1][1:])


_FORMULAS: dict[str, Callable[[list[Sizes], Sizes], int]] = {
    **dict.fromkeys(("linear", "matmul", "mm", "bmm"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm"), _product(1)),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "convolution", "_convolution"), _convolution),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _transposed_convolution),
    "scaled_dot_product_attention": lambda inputs, _: attention(*inputs),
}


def count(name: str, inputs: Sequence[Value], outputs: Sequence[Value], arguments: Mapping[str, object]) -> int | None:
    """The FLOPs of an operator, or None if it has no formula or a size is not a number."""
    formula = _FORMULAS.get(name.removeprefix("aten.").partition(".")[0])
    if formula is None:
        return None
    if arguments.get("transposed"):
        formula = _transposed_convolution
    sizes = [known for value in (*inputs, *outputs[:1]) if (known := known_sizes(value)) is not None]
    return formula(sizes[:-1], sizes[-1]) if len(sizes) == len(inputs) + 1 else None
