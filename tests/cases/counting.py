"""A mode that lists the operators that run under it."""

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Operators(TorchDispatchMode):
    """`names` are the operators in order, and `largest` the most bytes that one of them allocated."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.append(str(func))
        if not func.is_view and not func._schema.is_mutable:
            self.largest = max([self.largest, *(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(result))])
        return result
