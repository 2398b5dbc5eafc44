"""How an experiment changes a tensor, and how it tells a result that moved from one that was only rounded."""

import re
from collections.abc import Collection

import torch

from explorer.graph.flow import parents
from explorer.runtime.replay.plan import ReplayPlan

# Operators that make every result's rounding depend on every element, where the exact result does not.
_SPREADS_ROUNDING = re.compile(r"fft|aten\.(a?max\.|a?min\.|(mean|sum)\.default|index_add|scatter_add|_?cdist|_euclid)")


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy whose elements do not overlap, with the dimensions in the same order in memory."""
    return torch.empty_like(tensor).copy_(tensor.detach())


def fixed_noise(like: torch.Tensor) -> torch.Tensor:
    """Numbers between -1 and 1, the same each time, from a generator that is not the user's."""
    drawn = torch.rand(like.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return (2 * drawn - 1).to(like.device)


def other_values(tensor: torch.Tensor, *, opposite: bool = False) -> torch.Tensor:
    """Another value for each element, of a kind that the code can take. `opposite` moves each the other way."""
    if tensor.dtype == torch.bool:
        return ~tensor
    if tensor.is_complex():
        return torch.view_as_complex(other_values(torch.view_as_real(tensor.resolve_conj()), opposite=opposite))
    return _other_floats(tensor, opposite) if tensor.is_floating_point() else _other_integers(tensor, opposite)


def _other_floats(tensor: torch.Tensor, opposite: bool) -> torch.Tensor:
    """Each number goes far up or down, to pass a ReLU or win a maximum. Signs and probabilities stay valid."""
    numbers = tensor.to(torch.float64 if tensor.dtype == torch.float64 else torch.float32).nan_to_num(0, 0, 0)
    low, high = map(float, numbers.aminmax())
    # Each number moves at least halfway to a floor or a ceiling that lies outside the present range.
    span, largest = (high - low) or abs(high) or 1.0, torch.finfo(tensor.dtype).max
    floor = low / 2 if low >= 0 else max(low - span / 2, -largest)
    ceiling = (high + 1) / 2 if 0 <= low <= high <= 1 else min(high + span / 2, largest)
    drawn = -fixed_noise(tensor) if opposite else fixed_noise(tensor)
    ends = torch.full_like(numbers, ceiling).masked_fill_(drawn < 0, floor)
    ends = ends.where(ends != numbers, floor + ceiling - ends)
    share = 0.5 + drawn.abs() / 2
    return (numbers * (1 - share) + ends * share).to(tensor.dtype)


def _other_integers(tensor: torch.Tensor, opposite: bool) -> torch.Tensor:
    """Each number becomes another that occurs, so an id stays valid. The lowest is avoided, as it is often padding."""
    present = tensor.unique()
    if len(present) == 1:
        return tensor - 1 if present > 0 else tensor + 1
    present = present[1:] if len(present) > 2 else present
    places = torch.searchsorted(present, tensor.contiguous(), right=not opposite) - int(opposite)
    return torch.take(present, places % len(present))


def changed_at(tensor: torch.Tensor, where: torch.Tensor, other: torch.Tensor | None = None) -> torch.Tensor:
    """A dense copy with other values at `where`, which broadcasts to the tensor."""
    other = other_values(tensor) if other is None else other
    return torch.empty_like(tensor).copy_(torch.where(where.to(tensor.device), other, tensor.detach()))


def along(line: torch.Tensor, dim: int, ndim: int) -> torch.Tensor:
    """A vector, shaped to broadcast along one dimension of a tensor."""
    return line.reshape([-1 if each == dim else 1 for each in range(ndim)])


def downstream(plan: ReplayPlan, sources: Collection[int]) -> set[int]:
    """The sources, and the values of a plan that are computed from them."""
    graph, found = plan.graph, set(sources)
    for value in sorted(plan.values.difference(plan.leaves), key=lambda value: (graph.values[value].producer, value)):
        if not found.isdisjoint(parents(graph, value)):
            found.add(value)
    return found


def spreads_rounding(plan: ReplayPlan, values: Collection[int]) -> bool:
    """Whether an element of these values may be rounded differently when others change. Most kernels never do so."""
    makers = {plan.graph.values[value].producer for value in values}
    operators = {plan.recipes[index].operator for index in makers.intersection(plan.ops) if index is not None}
    on_gpu = any(plan.graph.values[value].device != "cpu" for value in values)  # cuDNN may convolve by a transform
    return any(op.dynamic or _SPREADS_ROUNDING.search(op.name) or (on_gpu and "conv" in op.name) for op in operators)


def resolution(plan: ReplayPlan, values: Collection[int], roundings: int) -> float:
    """The relative difference that is taken for rounding, in results that were computed through `values`.

    A few roundings of half precision would hide real moves, so they are allowed for only where they can occur.
    """
    dtypes = {plan.graph.values[value].dtype for value in values}
    coarse = next((name for name in ("bfloat16", "float16") if name in dtypes), None)
    if coarse and spreads_rounding(plan, values):
        return 4 * torch.finfo(getattr(torch, coarse)).eps
    is_double = "float64" in dtypes and not (coarse or dtypes & {"float32", "complex64"})
    return roundings * torch.finfo(torch.float64 if is_double else torch.float32).eps


def distance(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """How far each element moved. It is NaN where either is NaN."""
    if before.is_complex():
        return (after - before).abs()
    is_wide = before.dtype in (torch.float64, torch.int64, torch.int32) and before.device.type != "mps"
    dtype = torch.float64 if is_wide else torch.float32
    return (after.to(dtype) - before.to(dtype)).abs_().masked_fill_(after == before, 0)


def magnitudes(tensor: torch.Tensor) -> torch.Tensor:
    """The scale of each element's rounding error: its own size plus that of a typical element. 0 for integers."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.zeros((), device=tensor.device)
    sizes = distance(torch.zeros_like(tensor), tensor).nan_to_num_(0, 0)
    sample = sizes.flatten()[:: 1 + sizes.numel() // 1021]
    sample = sample[(sample > 0) & (sample < 1e4 * sample.mean().clamp(max=1e4))]  # larger numbers are masks
    return sizes + sample.median() if len(sample) else sizes
