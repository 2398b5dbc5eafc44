"""Checksums of tensors' memory. They reveal the writes that torch's version counters miss.

Those are writes through `.data`, NumPy or a storage, and those of fused optimizers and batch normalisation. A checksum
is computed on the tensor's own device and stays there until it is compared, so taking one never synchronises.
"""

import ctypes
import sys

import msgspec
import torch
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_intdigest

from explorer.runtime._torch.dispatch import no_torch_dispatch
from explorer.runtime._torch.tensors import SPARSE_PARTS, has_torch_dispatch
from explorer.runtime.core.arguments import PLAIN_TENSORS
from explorer.runtime.core.paths import attributes_of
from explorer.runtime.core.sizes import MIB, span_of

SAMPLE_BYTES = 64 * 1024
MAX_BYTES = 256 * MIB  # of one tensor, which may be a whole data set that the code only indexes
_PIECES = 64  # memory over the limit is read in this many evenly spaced pieces
_CHUNK = 1 << 20  # words that a device multiplies at once, which bounds its scratch memory at 16 MiB
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)

_Bytes = ctypes.c_char * (sys.maxsize // 2)  # one type for memory of any size, since making a type is slow

Checksum = int | Tensor


class Fingerprint(msgspec.Struct, gc=False):
    """A checksum for each dense part of a tensor."""

    sample: tuple[Checksum, ...]  # of at most SAMPLE_BYTES, for checks that must be quick
    whole: tuple[Checksum, ...] | None = None  # None where the sample covers everything, or is all that was wanted


class Fingerprinter:
    """Takes fingerprints and compares them. It holds scratch memory on devices, so let go of it soon."""

    def __init__(self) -> None:
        self._weights: dict[torch.device, Tensor] = {}

    def take(
        self, tensor: Tensor | torch.UntypedStorage, *, whole: bool = True, memory: range | None = None
    ) -> Fingerprint | None:
        """A tensor's fingerprint, or None if its memory cannot be read. `memory` is its `memory_of`, if known."""
        if memory and isinstance(tensor, Tensor) and tensor.is_cpu:  # a shortcut for the usual case
            start, size = memory.start, len(memory)
            sample: tuple[Checksum, ...] = (hash_memory(start, size, SAMPLE_BYTES),)
            return Fingerprint(
                sample, (hash_memory(start, size, MAX_BYTES),) if whole and size > SAMPLE_BYTES else None
            )
        try:
            spans = list(map(_span, _dense_parts(tensor))) if isinstance(tensor, Tensor) else [(tensor, 0, len(tensor))]
            sample = tuple(self._checksum(*span, SAMPLE_BYTES) for span in spans)
            if whole and any(size > SAMPLE_BYTES for _, _, size in spans):
                return Fingerprint(sample, tuple(self._checksum(*span, MAX_BYTES) for span in spans))
        except (RuntimeError, TypeError):  # NotImplementedError is a RuntimeError
            return None
        return Fingerprint(sample)

    def differs(self, tensor: Tensor | torch.UntypedStorage, then: Fingerprint | None, *, whole: bool) -> bool:
        """Whether a tensor is known to hold other data than it did. This reads from its device."""
        if then is None or (now := self.take(tensor, whole=whole and then.whole is not None)) is None:
            return False
        earlier, later = (then.whole, now.whole) if then.whole and now.whole else (then.sample, now.sample)
        with no_torch_dispatch():
            return len(earlier) != len(later) or not all(map(_equal, earlier, later))

    def _checksum(self, storage: torch.UntypedStorage, start: int, size: int, limit: int) -> Checksum:
        """The checksum of `size` bytes of a storage, of which at most `limit` are read."""
        if not size:
            return 0
        if storage.device.type == "meta" or not (address := storage.data_ptr()):
            raise RuntimeError("The storage has no memory.")
        if storage.device.type == "cpu":
            return hash_memory(address + start, size, limit)
        if storage.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("The checksum would become a part of the CUDA graph.")
        with no_torch_dispatch():
            return self.weighted_sums(storage, start, size, limit)

    def weighted_sums(self, storage: torch.UntypedStorage, start: int, size: int, limit: int) -> Tensor:
        """A checksum made of torch's own operators: the sum of each chunk's words, each times a weight of its own."""
        dtype = torch.uint8 if start % 4 or size % 4 else torch.int32
        width, device = dtype.itemsize, storage.device
        words = torch.empty(0, dtype=dtype, device=device).set_(storage, start // width, (size // width,), (1,))
        if size > limit:
            piece = limit // _PIECES // width
            words = words.as_strided((_PIECES, piece), ((len(words) - piece) // (_PIECES - 1), 1))
        rows = [words.flatten()] if size <= limit or words.numel() <= _CHUNK else words.unbind()
        if device not in self._weights:
            self._weights[device] = _odd_weights(device)
        weights = self._weights[device]
        sums = [(chunk * weights[: len(chunk)]).sum() for row in rows for chunk in row.split(_CHUNK)]
        return sums[0] if len(sums) == 1 else torch.stack(sums)


def memory_of(tensor: Tensor) -> range | None:
    """The addresses from a plain dense tensor's first byte to its last. None for any other tensor."""
    if type(tensor) not in PLAIN_TENSORS or tensor.layout is not torch.strided or tensor.is_meta:
        return None
    try:
        storage, start, size = _span(tensor)
        address = storage.data_ptr()
        return range(address + start, address + start + size) if address else None
    except RuntimeError:
        return None


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold the data of a sparse tensor or a wrapper subclass; otherwise the tensor itself."""
    if type(tensor) not in PLAIN_TENSORS and has_torch_dispatch(tensor):
        inner = [part for part in attributes_of(tensor).values() if isinstance(part, Tensor)]
        return [dense for part in inner for dense in _dense_parts(part)] or [tensor]
    if tensor.layout is torch.strided:
        return [tensor]
    with no_torch_dispatch(), torch.no_grad():
        return [part(tensor) for part in SPARSE_PARTS.get(tensor.layout, [Tensor.to_dense])]


def _span(tensor: Tensor) -> tuple[torch.UntypedStorage, int, int]:
    """A dense tensor's storage, and the offset and length in bytes of the tensor's part of it."""
    if type(tensor) not in PLAIN_TENSORS and has_torch_dispatch(tensor):
        raise TypeError("A wrapper has no memory of its own.")
    storage = tensor.untyped_storage()
    if tensor.is_nested:
        return storage, 0, storage.nbytes()
    start = int(tensor.storage_offset()) * tensor.itemsize
    size = tensor.nbytes if tensor.is_contiguous() else span_of(tensor) * tensor.itemsize
    return storage, start, max(0, min(size, storage.nbytes() - start))  # sharding shrinks storages under their tensors


def bytes_at(address: int, size: int) -> memoryview:
    """The host's memory, without a copy. Unlike `Tensor.numpy`, this leaves a storage resizable."""
    return memoryview(_Bytes.from_address(address))[:size]


def hash_memory(address: int, size: int, limit: int = MAX_BYTES) -> int:
    """The checksum of `size` bytes of the host's memory, of which at most `limit` are read."""
    view = bytes_at(address, size)
    if size <= limit:
        return xxh3_64_intdigest(view)
    piece, digest = limit // _PIECES, xxh3_64()
    step = (size - piece) // (_PIECES - 1)
    for start in range(0, _PIECES * step, step):
        digest.update(view[start : start + piece])
    return digest.intdigest()


def _odd_weights(device: torch.device) -> Tensor:
    """Scrambled, so that moving data about changes a sum, and odd, so that changing any one word does."""
    weights = torch.arange(1, _CHUNK + 1, device=device)
    for mixer in _MIXERS:
        weights.mul_(mixer).bitwise_xor_(weights >> 29)
    return weights.bitwise_or_(1)


def _equal(a: Checksum, b: Checksum) -> bool:
    if isinstance(a, Tensor):
        return isinstance(b, Tensor) and torch.equal(a, b)
    return isinstance(b, int) and a == b
