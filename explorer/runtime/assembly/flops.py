"""Floating-point operations, by torch's own formulas and more. Only products count.

A fused kernel counts what the layers that it stands for would. A product that has no formula is unknown.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import flop_counter

from explorer.runtime._torch.dispatch import no_modes
from explorer.runtime._torch.operators import has_kernel
from explorer.runtime.core.arguments import split_keywords, unflatten_args
from explorer.runtime.core.operators import Operator
from explorer.runtime.core.tensors import Geometry

KnownShape = Sequence[int]


def _attention(query: KnownShape, key: KnownShape, value: KnownShape, *others: KnownShape) -> int:
    """Two matrix products: `query @ key.T` and `weights @ value`. Grouped keys count once for each query head."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_backward(
    gradient: KnownShape, query: KnownShape, key: KnownShape, value: KnownShape, *others: KnownShape
) -> int:
    """Backward recomputes `query @ key.T`, and then needs two products for each of forward's two."""
    return 2 * math.prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])


def _recurrence(sequence: KnownShape, weights: Sequence[KnownShape], *args: Any, **kwargs: Any) -> int:
    """Each weight matrix multiplies one vector for each step of each sequence."""
    return 2 * math.prod(sequence[:-1]) * sum(math.prod(weight) for weight in weights if len(weight) == 2)


def _recurrence_backward(sequence: KnownShape, weights: Sequence[KnownShape], *args: Any, **kwargs: Any) -> int:
    """Once for the vectors' gradients and, if the last entry of the mask asks for it, once for the weights'."""
    return _recurrence(sequence, weights) * (1 + bool(args[-1][-1]))


def _trilinear(*args: Any, **kwargs: Any) -> int:
    """`nn.Bilinear`: a multiplication and an addition for each combination of the three operands' indices."""
    shapes = [list(shape) for shape in args[:3]]
    for shape, added in zip(shapes, args[3:6], strict=True):
        for dim in added:
            shape.insert(dim, 1)
    return 2 * math.prod(max(sizes) for sizes in zip(*shapes, strict=True))


def _product(left: KnownShape, right: KnownShape, *others: KnownShape) -> int:
    """Each element of `left` meets one row of `right`, which may be a vector."""
    return 2 * math.prod(left) * (right[-1] if len(right) > 1 else 1)


def _grouped_product(left: KnownShape, right: KnownShape, *others: KnownShape) -> int:
    """The groups divide a dimension of a two-dimensional operand between them, so each part is multiplied once."""
    return _product(left if len(right) == 3 else left[-2:], right)


def _multi_head_attention(query: KnownShape, key: KnownShape, value: KnownShape, *others: KnownShape) -> int:
    """Four square projections around attention, whose cost does not depend on the number of heads."""
    return 2 * query[-1] * sum(map(math.prod, (query, key, value, query))) + _attention(query, key, value)


def _encoder_layer(source: KnownShape, *others: KnownShape) -> int:
    """Self-attention, and the two linear layers whose weights are the third and fourth matrices."""
    matrices = [shape for shape in others if len(shape) == 2]
    return _multi_head_attention(source, source, source) + _recurrence(source, matrices[2:4])


_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
_ADDING = ("addmv", "addmv_", "addbmm", "addbmm_", "addmm_", "baddbmm_")
# Formulas that take the shapes of the tensor operands, by the operator's name without its overload. torch's own
# formula for attention takes only four dimensions, and in older versions no grouped keys.
_BY_SHAPES: dict[str, Callable[..., int]] = {
    **{f"aten._scaled_dot_product_{kernel}": _attention for kernel in _KERNELS},
    **{f"aten._scaled_dot_product_{kernel}_backward": _attention_backward for kernel in _KERNELS},
    **{f"aten.{name}": lambda added, left, right: _product(left, right) for name in _ADDING},
    **dict.fromkeys(("aten.mv", "aten.dot", "aten.vdot", "aten._int_mm"), _product),
    "aten._addmm_activation": lambda added, left, right: _product(left, right),
    "aten.scaled_dot_product_attention": _attention,
    "higher_order.flex_attention": _attention,
    "higher_order.flex_attention_backward": lambda *shapes: _attention_backward((), *shapes),
    "aten._native_multi_head_attention": _multi_head_attention,
    "aten._transformer_encoder_layer_fwd": _encoder_layer,
    "aten.mkldnn_rnn_layer": lambda sequence, *weights: _recurrence(sequence, weights[:2]),
    "aten.mkldnn_rnn_layer_backward": lambda sequence, *weights: 2 * _recurrence(sequence, weights[:2]),
    "aten._grouped_mm": _grouped_product,
    "aten._scaled_grouped_mm": _grouped_product,
    "transformers.grouped_mm_fallback": _grouped_product,
    "transformers.grouped_mm_fallback_backward": lambda *shapes: 2 * _grouped_product(*shapes),
}
# Formulas that take all the arguments, with a shape for each tensor, as torch's do.
_BY_ARGUMENTS: dict[str, Callable[..., int]] = {
    "aten._cudnn_rnn": _recurrence,
    "aten._cudnn_rnn_backward": _recurrence_backward,
    "aten._trilinear": _trilinear,
}


def _packet_name(name: str) -> str:
    return ".".join(name.split(".")[:2])


def count_by_name(name: str, inputs: Sequence[KnownShape], output: KnownShape, *, transposed: bool) -> int | None:
    """The FLOPs of a product in a program that is read and not run. `inputs` are the shapes of its operands.

    Programs hold composites such as `linear`, for which torch has no formula because it counts their parts.
    """
    match name.removeprefix("aten.").partition(".")[0]:
        case "linear" | "matmul" | "mm" | "bmm":
            return 2 * math.prod(output) * inputs[0][-1]
        case "addmm" | "baddbmm":
            return 2 * math.prod(output) * inputs[1][-1]
        case "conv1d" | "conv2d" | "conv3d" | "convolution" | "_convolution":
            return 2 * math.prod(inputs[0] if transposed else output) * math.prod(inputs[1][1:])
        case "conv_transpose1d" | "conv_transpose2d" | "conv_transpose3d":
            return 2 * math.prod(inputs[0]) * math.prod(inputs[1][1:])
    with contextlib.suppress(LookupError, TypeError):  # no formula, or a file with other operands than torch's
        return _BY_SHAPES[_packet_name(name)](*inputs)
    return None


def count(
    operator: Operator,
    template: tuple[Any, ...],
    keywords: tuple[str, ...],
    inputs: Sequence[Geometry],
    outputs: Sequence[Geometry],
    results: tuple[int, ...],
) -> int | None:
    """The FLOPs of one recorded call of an operator that `may_multiply`."""
    name = _packet_name(operator.name)
    formula = _BY_ARGUMENTS.get(name) or flop_counter.flop_registry.get(getattr(operator.func, "overloadpacket", None))
    is_composite = bool(operator.arguments) and has_kernel(operator.func, "CompositeImplicitAutograd")
    try:
        if outputs and name in _BY_SHAPES:
            return sum(_BY_SHAPES[name](*shapes) for shapes in _shapes_by_member(inputs))
        if not (outputs and (formula or is_composite)) or any(geometry.strides is None for geometry in inputs):
            return None
        # A formula that torch wrapped takes shapes, like ours. Others want tensors.
        if formula is not None and (name in _BY_ARGUMENTS or hasattr(formula, "__wrapped__")):
            shapes = dict(zip(results, (geometry.shape for geometry in outputs), strict=False))
            shape = shapes[0] if operator.single_return else [shapes.get(index) for index in range(max(shapes) + 1)]
            args, kwargs = split_keywords(unflatten_args(template, (geometry.shape for geometry in inputs)), keywords)
            return int(getattr(formula, "__wrapped__", formula)(*args, out_shape=shape, **kwargs))
        # Under inference mode a composite arrives whole, and only running it shows its parts.
        with no_modes(), flop_counter.FlopCounterMode(display=False) as counter:
            stand_ins = (torch.empty_strided(g.shape, g.strides, dtype=g.dtype, device="meta") for g in inputs)
            args, kwargs = split_keywords(unflatten_args(template, stand_ins), keywords)
            operator.func(*args, **kwargs)
        return counter.get_total_flops() or count_by_name(
            name, [g.shape for g in inputs], outputs[0].shape, transposed=False
        )
    except Exception:  # a formula may refuse any shape
        return None


def _shapes_by_member(inputs: Sequence[Geometry]) -> Iterator[tuple[KnownShape, ...]]:
    """The operands' shapes: once, or once for each member of the nested tensors among them. Sparse ones have none."""
    members = [each.special.members if each.special else () for each in inputs]
    if any(each.strides is None and not own for each, own in zip(inputs, members, strict=True)):
        raise LookupError("the work depends on the data")
    for index in range(max(map(len, members)) or 1):
        yield tuple(own[index] if own else each.shape for each, own in zip(inputs, members, strict=True))
