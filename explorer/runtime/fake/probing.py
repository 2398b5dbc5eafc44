"""Infers shapes for functions that refuse symbolic sizes, such as `lstm`.

The function is tried on several concrete sizes, and a formula is fitted to the sizes of its results.
"""

import random
from typing import Any, NamedTuple

import torch

from explorer.graph.meta import MetaInfo
from explorer.graph.model import Dim
from explorer.runtime._torch import pytree
from explorer.runtime._torch.tensors import has_symbolic_sizes
from explorer.runtime.fake.dispatcher import FakeDispatcher

_SIZES = (2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 23, 32, 47)
_STEPWISE = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})  # they loop over a size, so large trials are slow
_DIVISORS = range(1, 17)
_FEWEST_TRIALS = 5  # that must succeed before a formula is trusted


class _Trial(NamedTuple):
    """One call with a number for each named dimension."""

    numbers: dict[Any, int]
    outputs: list[Any]  # the leaves of the result
    spec: Any  # the result's pytree spec

    @property
    def signature(self) -> Any:
        """All about the result but its sizes."""
        kinds = [(part.dim(), part.dtype) if isinstance(part, torch.Tensor) else repr(part) for part in self.outputs]
        return self.spec, kinds


def infer_by_trial(dispatcher: FakeDispatcher, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a call with named sizes, or NotImplemented if the trials do not agree on its structure."""
    leaves, spec = pytree.tree_flatten((args, kwargs))
    sizes = [size for leaf in leaves for size in _sizes_in(leaf)]
    variables = {dispatcher.sizes.dim(size): size for size in sizes if not isinstance(dispatcher.sizes.dim(size), int)}
    name = getattr(func, "__name__", "_")
    has_side_effect = name.endswith("_") or "out" in kwargs or name in ("backward", "grad")
    if not variables or None in variables or has_side_effect:
        return NotImplemented
    # A rule may change where a size passes one of the call's other numbers, so two trials lie beyond them all.
    beyond = 0 if name in _STEPWISE else 2 * max((size for size in sizes if type(size) is int), default=0)
    trials: list[_Trial] = []
    for numbers in _numbers_to_try(list(variables), beyond):
        args, kwargs = pytree.tree_unflatten([_concrete(dispatcher, leaf, numbers) for leaf in leaves], spec)
        try:
            trials.append(_Trial(numbers, *pytree.tree_flatten(func(*args, **kwargs))))
        except (RuntimeError, ValueError, IndexError):  # such as a size below a kernel's
            continue
        if trials[-1].signature != trials[0].signature:
            return NotImplemented
    if len(trials) < _FEWEST_TRIALS:
        return NotImplemented
    results = []
    for seen in zip(*(trial.outputs for trial in trials), strict=True):
        if isinstance(seen[0], torch.Tensor):
            axes = zip(*(tensor.shape for tensor in seen), strict=True)
            shape = [_fit(dispatcher, variables, trials, axis) for axis in axes]
            blank = torch.empty(shape, dtype=seen[0].dtype, device=seen[0].device)
            results.append(blank.requires_grad_(seen[0].requires_grad).clone())
        else:
            results.append(seen[0])
    return pytree.tree_unflatten(results, trials[0].spec)


def _numbers_to_try(dims: list[Dim], beyond: int) -> list[dict[Dim, int]]:
    """A number for each dimension in each trial. They vary independently, so that their effects can be told apart."""
    shuffler = random.Random(0)
    small = zip(*(shuffler.sample(_SIZES, len(_SIZES)) for _ in dims), strict=True)
    large = [beyond + 48 + 7 * at for at in range(len(dims))]
    larger = [2 * size + 1 for size in reversed(large)]
    return [dict(zip(dims, row, strict=True)) for row in (*small, large, larger)]


def _sizes_in(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape
    if isinstance(leaf, torch.Size):
        return leaf
    return [leaf] if isinstance(leaf, int | torch.SymInt) else []


def _concrete(dispatcher: FakeDispatcher, leaf: Any, numbers: dict[Any, int]) -> Any:
    """An argument with these numbers in place of its named sizes."""
    sizes = [numbers.get(dim, dim) for dim in map(dispatcher.sizes.dim, _sizes_in(leaf))]
    if isinstance(leaf, torch.Tensor) and has_symbolic_sizes(leaf):
        return dispatcher.make(MetaInfo(sizes, leaf.dtype, not leaf.requires_grad, leaf.device))
    if isinstance(leaf, torch.SymInt):
        return sizes[0]
    return tuple(sizes) if isinstance(leaf, torch.Size) else leaf


def _fit(dispatcher: FakeDispatcher, variables: dict[Any, Any], trials: list[_Trial], seen: tuple[Any, ...]) -> Any:
    """The size `(a*variable + b) // c` that gives the size `seen` in each trial, or else an unknown size."""
    if not all(type(size) is int for size in seen):
        return dispatcher.sizes.at_least(0)
    if len(set(seen)) == 1:
        return seen[0]
    for divisor in _DIVISORS:
        for dim, variable in variables.items():
            points = sorted(zip((trial.numbers[dim] for trial in trials), seen, strict=True))
            factor = round(divisor * (points[-1][1] - points[0][1]) / (points[-1][0] - points[0][0]))
            offsets = [divisor * size - factor * given for given, size in points]
            if max(offsets) - min(offsets) == divisor - 1:  # exactly one `b` fits
                return (factor * variable + max(offsets)) // divisor
    return dispatcher.sizes.at_least(0)
