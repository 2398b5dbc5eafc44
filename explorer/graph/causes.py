"""Classifies torch's exceptions, which have no error codes. The message is read here once, and never by an analysis."""

import math
import re

from msgspec.structs import replace

from explorer.graph.model import Failure, FailureCause

_TORCH_RAISES = ("RuntimeError", "NotImplementedError", "ValueError", "IndexError", "AssertionError")
# The first match counts, since a message about an index or a dtype may mention a size too.
_PATTERNS: dict[FailureCause, str] = {
    "no_gradient": r"does not require grad and does not have a grad_fn",
    "freed_graph": r"backward through the graph a second time",
    "inplace": r"modified by an inplace operation",
    "index": r"out of bound|\bindex\b.*out of range|class values must be",
    "device": r"same device|two (?:different )?devices|on (?:the expected )?device|device type",
    "dtype": r"dtype|scalar ?type|input type|can't be cast|not implemented for '|must be (?:an? )?long",
    "shape": r"shape|size|dimension|broadcast|channels|\b\d-?D\b|(?:\d|number of) elements",
}
_OUT_OF_MEMORY = re.compile(r"out of memory|(?:can't|cannot) allocate memory|not enough memory|bad_alloc", re.I)
_REQUEST = re.compile(r"tried to allocate (\d+(?:\.\d+)?) ?([KMGTPE]?)", re.I)  # "1024 bytes", "2.00 GiB"
_SAVED_TENSOR = re.compile(r"\[[\w.]+ \[([\d, ]*)\]\]")  # as in "[torch.FloatTensor [4, 3]]"


def classified(failure: Failure) -> Failure:
    """A failure that torch raised, with its `cause` and what else its message tells."""
    is_host_out_of_memory = failure.type == "RuntimeError" and _OUT_OF_MEMORY.search(failure.message)
    if is_host_out_of_memory or failure.type == "OutOfMemoryError":
        return replace(failure, cause="out_of_memory", requested_bytes=_requested_bytes(failure.message))
    if failure.type not in _TORCH_RAISES:
        return failure
    cause = next((name for name, pattern in _PATTERNS.items() if re.search(pattern, failure.message, re.I)), None)
    saved = _SAVED_TENSOR.search(failure.message) if cause == "inplace" else None
    shape = tuple(map(int, re.findall(r"\d+", saved[1]))) if saved else None
    return replace(failure, cause=cause, saved_shape=shape)


def _requested_bytes(message: str) -> int | None:
    if not (request := _REQUEST.search(message)):
        return None
    number, prefix = request.groups()
    power = "KMGTPE".index(prefix.upper()) + 1 if prefix else 0
    return round(float(number) * math.pow(1024, power))
