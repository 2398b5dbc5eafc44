"""What autograd saves, counted by its own hooks in an untraced run."""

import weakref

import torch
from torch import nn


class Packed:
    """Lives as long as autograd holds the tensor."""

    def __init__(self, tensor):
        self.tensor = tensor.detach()


def hooked_bytes(model, forward):
    """The peak size of the distinct storages that `forward()` has saved, without the model's own."""
    own = {tensor.untyped_storage()._cdata for tensor in (*model.parameters(), *model.buffers())}
    alive, peak = weakref.WeakSet(), 0

    def pack(tensor):
        nonlocal peak
        alive.add(packed := Packed(tensor))
        storages = {storage._cdata: storage.nbytes() for storage in (each.tensor.untyped_storage() for each in alive)}
        peak = max(peak, sum(size for address, size in storages.items() if address not in own))
        return packed

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed.tensor):
        forward()
    return peak


def mlp(blocks=2, width=32):
    def block():
        return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    return nn.Sequential(*(block() for _ in range(blocks)))
