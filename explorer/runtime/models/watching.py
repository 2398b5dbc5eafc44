"""Gradient norms and update sizes over the steps of a training loop."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from explorer.graph.inventory import HistoryRow
from explorer.runtime._torch.distributed import local
from explorer.runtime.core import statistics
from explorer.runtime.models import inventory, members

_UNKNOWN = -1.0  # Marks a missing norm. NaN cannot, since a real norm may be NaN.


class _DeviceNorms(NamedTuple):
    """What one step measured on one device."""

    step: int
    names: tuple[str, ...]
    norms: Tensor  # three for each parameter: of its gradient, of its previous value, and of its change


class Watcher:
    """Keeps a copy of the trainable parameters, and the norms of the last `limit` steps on their device."""

    def __init__(self, root: nn.Module, limit: int) -> None:
        self._root = root
        self._steps: deque[list[_DeviceNorms]] = deque(maxlen=limit)
        self._count = 0
        self._names: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._before = {name: _dense(tensor).clone() for name, tensor in self._parameters() if tensor.requires_grad}

    def _parameters(self) -> list[tuple[str, Tensor]]:
        found = members.state(self._root, "parameter")
        return [
            (entry.names[0], entry.tensor) for entry in found if not (is_lazy(entry.tensor) or entry.tensor.is_meta)
        ]

    def step(self) -> bool:
        """Note the present gradients, and the change since the last step. Nothing synchronises.

        The result is False if there are trainable parameters and none has a gradient.
        """
        parameters = self._parameters()
        by_device: dict[torch.device, dict[str, list[Tensor]]] = defaultdict(dict)
        with torch.no_grad():
            for name, parameter in parameters:
                by_device[parameter.device][name] = self._measure(name, parameter)
        self._count += 1
        steps = []
        for group in by_device.values():
            names = self._names.setdefault(tuple(group), tuple(group))  # All steps share one tuple of names.
            norms = torch.stack([norm for three in group.values() for norm in three])
            steps.append(_DeviceNorms(self._count, names, norms))
        self._steps.append(steps)
        return not self._before or any(inventory.gradient_of(parameter) is not None for _, parameter in parameters)

    def _measure(self, name: str, parameter: Tensor) -> list[Tensor]:
        unknown = torch.full((), _UNKNOWN, dtype=statistics.widest(parameter.device), device=parameter.device)
        gradient = inventory.gradient_of(parameter)
        norms = [unknown if gradient is None else statistics.norm(gradient).to(unknown), unknown, unknown]
        before = self._before.pop(name, None)
        if not parameter.requires_grad:
            return norms
        now = _dense(parameter)
        if before is None or before.shape != now.shape:
            self._before[name] = now.clone()
            return norms
        before = before.to(now)  # The model may have been moved or cast.
        norms[1] = statistics.norm(before)
        norms[2] = statistics.norm(before.sub_(now))
        self._before[name] = before.copy_(now)
        return norms

    def rows(self, last: int | None = None) -> list[HistoryRow]:
        """A row for each parameter at each step kept, or the `last` of them, with one transfer per device."""
        steps = list(self._steps)[-last:] if last else self._steps
        kept = [measured for devices in steps for measured in devices]
        rows = []
        for measured, norms in zip(kept, statistics.fetch([each.norms for each in kept]), strict=True):
            numbers = iter(norms or ())
            for name, gradient, weight, change in zip(measured.names, numbers, numbers, numbers, strict=True):
                ratio = None if weight in (_UNKNOWN, 0) else change / weight
                norm = None if gradient == _UNKNOWN else gradient
                finite = None if norm is None else math.isfinite(norm)
                rows.append(HistoryRow(measured.step, name, norm, ratio, finite))
        return rows


def _dense(parameter: Tensor) -> Tensor:
    return local(parameter).detach().to_dense()
