"""The real values of many tensors of a trace, and how far they are from those of another trace."""

import functools
import itertools
import math
import random
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from explorer.graph.errors import ExplorerError
from explorer.graph.flow import written_through_alias
from explorer.graph.model import Stats
from explorer.runtime.core import statistics
from explorer.runtime.core.arguments import PLAIN_TENSORS
from explorer.runtime.core.sizes import MIB
from explorer.runtime.replay.live import LiveTrace

BUDGET = 2048 * MIB  # of host memory for each trace; of the tensors beyond it, only statistics are kept
_SAMPLE_SIZE = 96  # elements that are compared to choose the best order of a tensor's dimensions
_MAX_RANK = 5  # a tensor of more dimensions has too many orders to try them all
_MAX_SHAPES = 4  # of one tensor's reshapes and transposes


class ReplayedValues:
    """Tensors from one replay. `missing` says why some or all of them are not available."""

    def __init__(self, live: LiveTrace, wanted: Collection[int]) -> None:
        self._graph, self._wanted, self._bytes_left = live.graph, wanted, BUDGET
        self._tensors: dict[int, Tensor] = {}
        self._stats: dict[int, Stats | None] = {}
        self._samples: dict[tuple[int, ...], tuple[list[Tensor], Tensor]] = {}
        values, ops = self._graph.values, self._graph.ops
        self._last_write = {values[tensor].storage: at for at, op in enumerate(ops) for tensor in op.writes}
        self.missing: str | None = None
        try:
            # A plan holds its targets to the end, so only the versions that no operator returns are made targets.
            aliases = [tensor for tensor in wanted if written_through_alias(self._graph, tensor)]
            plan = live.plan(aliases, {op for tensor in wanted if (op := values[tensor].producer) is not None})
            leaves = live.leaves(plan)
            self._tensors = {leaf: each.detach() for leaf, each in leaves.items() if _is_plain(each)}
            live.run(plan, leaves, self._keep)
        except ExplorerError as error:
            self.missing = str(error)

    def stats(self, tensor: int) -> Stats | None:
        """A tensor's statistics, as recorded or else from its values."""
        if recorded := self._graph.values[tensor].stats:
            return recorded
        if tensor not in self._stats and tensor in self._tensors:
            self._stats[tensor] = statistics.measure(self._tensors[tensor])
        return self._stats.get(tensor)

    def error(
        self, ours: Sequence[int], other: "ReplayedValues", theirs: Sequence[int], *, any_order: bool = True
    ) -> float | None:
        """The relative error between two tensors, each given with its reshapes. None if either has no values.

        With `any_order`, the dimensions of each may be permuted, in the order that fits best.
        """
        (our_views, our_samples), (their_views, their_samples) = self._permutations(ours), other._permutations(theirs)
        if not (our_views and their_views):
            return None
        best = int(torch.cdist(our_samples, their_samples, p=1).argmin()) if any_order else 0
        row, column = divmod(best, len(their_views))
        error = relative_error(our_views[row], their_views[column])
        # In a tensor that is mostly zeros, the samples may favour a wrong order.
        return min(error, relative_error(our_views[0], their_views[0])) if best and error > 1e-3 else error

    def _keep(self, index: int, tensor: Tensor) -> None:
        tensor, value = tensor.dequantize() if tensor.is_quantized else tensor.detach(), self._graph.values[index]
        if index not in self._wanted or value.producer is None or not _is_plain(tensor):
            return
        is_copied = not tensor.is_cpu or self._last_write.get(value.storage, -1) > value.producer
        op = self._graph.ops[value.producer]
        if not is_copied and op.view and op.inputs[0] in self._tensors:  # a view of a kept tensor takes no memory
            self._tensors[index] = tensor
        elif tensor.nbytes <= self._bytes_left:
            self._bytes_left -= tensor.nbytes
            self._tensors[index] = tensor.to("cpu", copy=is_copied)
        else:
            self._stats[index] = value.stats or statistics.measure(tensor)
            self.missing = f"The tensors did not all fit in {BUDGET // MIB:,} MiB."

    def _permutations(self, shapes: Sequence[int]) -> tuple[list[Tensor], Tensor]:
        """A tensor in each order of its dimensions, the given one first, and some elements of each."""
        if (key := tuple(shapes)) not in self._samples:
            squeezed = (self._tensors[tensor].squeeze() for tensor in shapes if tensor in self._tensors)
            distinct: dict[object, Tensor] = {}
            for tensor in squeezed:
                distinct.setdefault((tensor.shape, tensor.stride()), tensor)
            views, samples = [], []
            for tensor in list(distinct.values())[:_MAX_SHAPES]:
                orders, positions = _sampled_positions(tuple(tensor.shape))
                views += [tensor.permute(order) for order in orders]
                indices = torch.unravel_index(positions, tensor.shape) if tensor.dim() else None
                taken = tensor.expand(positions.shape) if indices is None else tensor[indices]
                samples.append(_with_masks_as_inf(taken.cpu()).double().nan_to_num(0, 0, 0))
            self._samples[key] = views, torch.cat(samples) if samples else torch.empty(0)
        return self._samples[key]


def relative_error(ours: Tensor, theirs: Tensor) -> float:
    """The norm of the difference over the larger norm. Elements that are NaN or infinite in both count as equal.

    >>> round(relative_error(torch.tensor([3.0, 4.0, -math.inf]), torch.tensor([3.0, 3.0, -math.inf])), 3)
    0.2
    """
    squares = [0.0, 0.0, 0.0]
    for parts in zip(*(each.reshape(-1).split(statistics.CHUNK) for each in (ours, theirs)), strict=True):
        one, other = (part.cpu().double() for part in parts)
        norms = [float(each.dot(each)) for each in (one - other, one, other)]
        if not all(norm < 1e60 for norm in norms):  # there is a NaN, an infinity or a mask's lowest number
            one, other = (_with_masks_as_inf(part.cpu()).double() for part in parts)
            finite = one.isfinite()
            if not (finite == other.isfinite()).all() or not one[~finite].allclose(other[~finite], equal_nan=True):
                return math.inf
            one, other = one[finite], other[finite]
            norms = [float(each.dot(each)) for each in (one - other, one, other)]
        squares = [total + norm for total, norm in zip(squares, norms, strict=True)]
    return math.sqrt(squares[0] / max(squares[1:])) if squares[0] else 0.0


def _with_masks_as_inf(tensor: Tensor) -> Tensor:
    """Masks are filled with either -inf or the lowest number, which would drown every other element."""
    wide = tensor.double()
    return wide.masked_fill(wide < -1e30, -math.inf)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not (tensor.is_meta or tensor.is_quantized or tensor.is_complex())


@functools.lru_cache(maxsize=256)
def _sampled_positions(shape: tuple[int, ...]) -> tuple[list[tuple[int, ...]], Tensor]:
    """The orders of a shape's dimensions and, for each, where its sampled elements lie in the unpermuted tensor."""
    rank, numel = len(shape), math.prod(shape)
    orders = list(itertools.permutations(range(rank))) if rank <= _MAX_RANK else [tuple(range(rank))]
    sampled = torch.tensor(random.Random(0).choices(range(numel), k=_SAMPLE_SIZE), device="cpu")
    rows = []
    for order in orders:
        rest, position = sampled, torch.zeros_like(sampled)
        for dim in reversed(order):
            rest, position = rest // shape[dim], position + rest % shape[dim] * math.prod(shape[dim + 1 :])
        rows.append(position)
    return orders, torch.stack(rows)
