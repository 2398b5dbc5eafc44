"""What autograd saves, counted by its own hooks in an untraced run."""

import torch
from torch import nn


def hooked_bytes(model, forward):
    """The size of the distinct storages that `forward()` saves, without the model's parameters and buffers."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    for tensor in (*model.parameters(), *model.buffers()):
        storages.pop(tensor.untyped_storage()._cdata, None)
    return sum(storage.nbytes() for storage in storages.values())


def mlp(blocks=2, width=32):
    def block():
        return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    return nn.Sequential(*(block() for _ in range(blocks)))
