"""A histogram and a small heat map of a tensor of any size. The browser never gets more of a tensor's data."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch

from explorer.graph.errors import ExplorerValueError
from explorer.graph.messages import Provenance, ValueSlice
from explorer.graph.model import Stats

SIDE = 64  # the most rows or columns in a picture
BINS = 40
PIECE = 1 << 20  # elements converted at a time, which bounds the scratch memory

Element = tuple[int, int, Any]  # its row, its column, and its value as a NumPy scalar

Measurer = Callable[[torch.Tensor], Stats | None]  # given by `api`, since a widget may not import `runtime`


@torch.no_grad()
def look_at(
    tensor: torch.Tensor, provenance: Provenance, index: Sequence[int] = (), *, measure: Measurer
) -> ValueSlice:
    """The statistics and histogram of `tensor`, and its last two dimensions at `index`, downsampled."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_meta:
        raise ExplorerValueError("This tensor is on the meta device, so it has a shape and no data.")
    try:
        plain, notes = _readable(tensor.detach())
        position = _clamped_index(index, plain.shape[:-2])
        stored = plain.values() if plain.is_sparse else plain
        unstored = plain.numel() - stored.numel()
        peaks, step = _peaks(plain, position)
        if (stats := measure(plain)) is None:
            raise TypeError("it has no statistics")
        histogram = _histogram(stored, unstored, stats)
    except (RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ExplorerValueError(
            f"torch cannot read this {dtype} tensor as numbers ({cause}). Use `trace.value(id)` to get it as it is."
        ) from error
    cells = tuple(tuple(_json_number(element) for _, _, element in row) for row in peaks)
    elements = tuple(tuple((down, across, str(element).strip("()")) for down, across, element in row) for row in peaks)
    note = "; ".join(notes)
    return ValueSlice(provenance, tuple(plain.shape), dtype, stats, histogram, position, cells, step, note, elements)


def _readable(tensor: torch.Tensor) -> tuple[torch.Tensor, list[str]]:
    """The same numbers as a strided or coalesced COO tensor, and notes for the user on each conversion."""
    notes = []
    if hasattr(tensor, "to_local"):  # gathering a distributed tensor would wait for the other ranks
        tensor = tensor.to_local()
        notes.append("this rank's part")
    if tensor.is_nested:
        tensor = tensor.to_padded_tensor(0.0)
        notes.append("padded with zeros")
    if tensor.is_quantized:
        tensor = tensor.dequantize()
        notes.append("dequantized")
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce()
    if tensor.is_complex() and tensor.numel() > 1:  # a single number is shown as it is
        notes.append("magnitudes")
    return tensor, notes


def _clamped_index(index: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
    padded = [*index, *[0] * len(sizes)]
    return tuple(max(0, min(at, size - 1)) for at, size in zip(padded, sizes, strict=False))


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """All the elements, as flat float64 pieces on the host."""
    if tensor.numel() > PIECE:
        for half in tensor.chunk(2, dim=tensor.shape.index(max(tensor.shape))):
            yield from _pieces(half)
    else:
        yield _as_float64(tensor).flatten()


def _as_float64(tensor: torch.Tensor) -> torch.Tensor:
    host = tensor.cpu()
    return host.to(torch.complex128).abs() if host.is_complex() else host.double()


def _histogram(stored: torch.Tensor, unstored: int, stats: Stats) -> tuple[int, ...]:
    if stats.min is None or stats.max is None:
        return ()
    if stats.min == stats.max:
        return (stored.numel() + unstored - stats.nans - stats.infs,)
    shares = torch.arange(1, BINS, dtype=torch.float64, device="cpu") / BINS
    borders = stats.min * (1 - shares) + stats.max * shares  # max - min may overflow
    counts = torch.zeros(BINS, dtype=torch.int64, device="cpu")
    counts[int(torch.bucketize(0.0, borders, right=True))] += unstored
    for piece in _pieces(stored):
        counts += torch.bucketize(piece[piece.isfinite()], borders, right=True).bincount(minlength=BINS)
    return tuple(counts.tolist())


def _peaks(tensor: torch.Tensor, position: tuple[int, ...]) -> tuple[list[list[Element]], tuple[int, int]]:
    """The first element of largest magnitude in each block, and the blocks' size. A mean would hide one outlier."""
    if tensor.numel() == 0:
        return [], (1, 1)
    matrix = tensor[position] if position else tensor
    while matrix.dim() < 2:
        matrix = matrix.unsqueeze(0)
    height, width = matrix.shape
    down, across = math.ceil(height / SIDE), math.ceil(width / SIDE)
    tops, lefts = range(0, height, down), range(0, width, across)
    zero = _to_numpy(torch.zeros(1, dtype=matrix.dtype, device="cpu"))[0]
    # A block of a sparse tensor that has no entries keeps this zero.
    peaks: list[Element] = [(top, left, zero) for top in tops for left in lefts]
    largest = torch.zeros(len(peaks), dtype=torch.float64, device="cpu")
    for piece in _indexed_pieces(matrix):
        rows, columns, numbers = (part.flatten() for part in torch.broadcast_tensors(*piece))
        blocks = rows // down * len(lefts) + columns // across
        # NaN outranks inf, which becomes the largest float.
        sizes = _as_float64(numbers).abs().nan_to_num(nan=math.inf)
        before, largest = largest, largest.scatter_reduce(0, blocks, sizes, "amax")
        # Where this piece has raised a block's maximum, take its first element of that size.
        found = ((sizes == largest[blocks]) & (sizes > before[blocks])).nonzero()[:, 0].numpy()
        changed, firsts = np.unique(blocks.numpy()[found], return_index=True)
        exact = _to_numpy(numbers)
        for block, at in zip(changed, found[firsts], strict=True):
            peaks[block] = int(rows[at]), int(columns[at]), exact[at]
    return [peaks[at : at + len(lefts)] for at in range(0, len(peaks), len(lefts))], (down, across)


def _to_numpy(host: torch.Tensor) -> "np.ndarray[Any, Any]":
    """The same numbers, none rounded. NumPy prints a number with the fewest digits that identify it in its dtype."""
    if host.is_complex() or host.is_floating_point():
        narrowest = torch.complex64 if host.is_complex() else torch.float32  # NumPy lacks bfloat16 and float8
        host = host.to(narrowest) if host.dtype.itemsize < narrowest.itemsize else host
    return host.numpy(force=True)


def _indexed_pieces(matrix: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Pieces of a matrix as rows, columns and numbers on the host, which broadcast together."""
    if matrix.is_sparse:
        entries = matrix.coalesce().cpu()
        indices, numbers = entries.indices(), entries.values()
        if entries.dense_dim():  # each stored entry is a whole row, or the whole matrix
            columns = torch.arange(matrix.shape[1], device="cpu")
            rows = indices[0] if entries.sparse_dim() else torch.arange(matrix.shape[0], device="cpu")
            if numbers.numel():
                yield rows[:, None], columns, numbers
        else:
            yield indices[0], indices[1], numbers
        return
    height, width = matrix.shape
    band = max(1, PIECE // width)
    for top in range(0, height, band):
        for left in range(0, width, PIECE):
            piece = matrix[top : top + band, left : left + PIECE].cpu()
            rows, columns = (torch.arange(size, device="cpu") for size in piece.shape)
            yield top + rows[:, None], left + columns, piece


def _json_number(element: Any) -> float | Literal["nan", "inf", "-inf"]:
    if isinstance(element, np.complexfloating):
        element = abs(element.astype(np.complex128))
    number = float(str(element) if isinstance(element, np.floating) else element)  # float32's 0.1 stays short
    if math.isnan(number):
        return "nan"
    if math.isinf(number):
        return "inf" if number > 0 else "-inf"
    return number
