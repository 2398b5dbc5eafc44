"""Notices writes to host memory that something outside torch can reach, such as a NumPy array over a tensor."""

import torch

from explorer.runtime.core.fingerprints import hash_memory
from explorer.runtime.core.tensors import StorageRecord, TensorRecord

_PAGE = 16 * 1024  # bytes under one checksum, so that using a row of a large tensor reads little more than that row
_MOST_PAGES = 256  # read at one use; of a larger tensor, they are evenly spaced
_MOST_COPIED_PAGES = 4096  # read once, of a tensor that has just been copied anyway

Pages = dict[int, int]  # checksums, by the page's number in its storage


class WriteWatcher:
    """Keeps checksums of such memory, and compares them whenever an operator uses it."""

    def __init__(self) -> None:
        self.checksums: dict[int, Pages] = {}  # of the watched storages
        self.watches_all = False  # set once the user's code mentions a function that writes directly, such as `apply_`
        self._exempt: set[int] = set()
        # For each storage that was written unseen: the next tensor id at that time. Earlier records are outdated.
        self._outdated: dict[int, int] = {}
        self._when_detached: Pages = {}

    def exempt(self, storage: StorageRecord) -> None:
        """Never watch the storage of a named capture, which has a fingerprint of its own."""
        self._exempt.add(storage.id)

    def end_exemption(self, capture: TensorRecord, is_borrowed: bool) -> None:
        """Treat a named capture like any other tensor. It is being overwritten, so its fingerprint no longer helps."""
        self._exempt.discard(capture.storage.id)
        self.note_capture(capture, is_borrowed)

    def distrust(self, storage: StorageRecord, next_id: int) -> None:
        """Assume that a storage has been written, if it has no checksum or fingerprint that could tell."""
        if storage.id not in self._exempt and storage.id not in self.checksums:
            self.checksums[storage.id], self._outdated[storage.id] = {}, next_id

    def note_capture(self, tensor: TensorRecord, is_borrowed: bool) -> None:
        """Watch a capture if code outside torch could write to it, as when its memory `is_borrowed` from NumPy."""
        if is_borrowed or self.watches_all:
            self._add(tensor.storage, _read(tensor, _MOST_COPIED_PAGES))

    def note_detached(self, tensor: TensorRecord) -> None:
        """Take checksums now, in case this detach is the start of `.numpy()`. By the next operator it is too late."""
        self._when_detached = {} if tensor.storage.id in self._exempt else _read(tensor)

    def note_shared_with_numpy(self, storage: StorageRecord) -> None:
        """Watch the tensor that was detached last, since that detach was the start of `.numpy()`."""
        self._add(storage, self._when_detached)

    def accept_writes(self, tensors: list[TensorRecord]) -> None:
        """Renew the checksums of tensors that an operator has made or written."""
        for tensor in tensors:
            if (known := self.checksums.get(tensor.storage.id)) is not None:
                known.update(_read(tensor, only=known))
            elif self.watches_all and tensor.storage.made:
                self._add(tensor.storage, _read(tensor))

    def was_written(self, tensor: TensorRecord, next_id: int, *, reads_data: bool) -> bool:
        """Whether something other than an operator has written a watched tensor's memory. A view reads no data."""
        storage, known = tensor.storage, self.checksums[tensor.storage.id]
        if reads_data and any(known.get(page, now) != now for page, now in _read(tensor).items()):
            known.update(_read(tensor, only=known))
            self._outdated[storage.id] = next_id
        # An in-place operator keeps part of the previous version's data, so its output is outdated if that is.
        oldest = tensor.id if tensor.producer is None or tensor.previous is None else tensor.previous
        return oldest < self._outdated.get(storage.id, 0)

    def _add(self, storage: StorageRecord, pages: Pages) -> None:
        """Watch more pages. Those that are watched already keep their checksum, which may reveal a write."""
        if pages:
            known = self.checksums.setdefault(storage.id, {})
            known.update({page: checksum for page, checksum in pages.items() if page not in known})


def _read(tensor: TensorRecord, most: int = _MOST_PAGES, only: Pages | None = None) -> Pages:
    """The checksums of the pages that a tensor reaches over: at most `most` of them, or all that are in `only`."""
    storage, geometry = tensor.storage.ref(), tensor.geometry
    if tensor.storage.device != "cpu" or type(storage) is not torch.UntypedStorage or geometry.special:
        return {}
    if storage.device.type != "cpu" or 0 in geometry.shape or not (address := storage.data_ptr()):
        return {}
    size, width = storage.nbytes(), geometry.dtype.itemsize
    reach = sum((length - 1) * stride for length, stride in zip(geometry.shape, geometry.strides, strict=True)) + 1
    first, end = geometry.offset * width // _PAGE, -(-min(size, (geometry.offset + reach) * width) // _PAGE)
    # Spacing by powers of two makes a sparser sample a part of a denser one.
    step = 1 if only is not None else 1 << ((end - first - 1) // most).bit_length()
    pages = [page for page in range(first + -first % step, end, step) if only is None or page in only]
    return {page: hash_memory(address + page * _PAGE, min(_PAGE, size - page * _PAGE)) for page in pages}
