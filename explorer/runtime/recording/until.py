"""What `until="nan"` watches: the loss and the gradient norm of each step, read with one synchronisation."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from explorer.graph.model import NonFinite, StepMetrics
from explorer.graph.progress import ProgressLine
from explorer.runtime._torch.dispatch import no_modes
from explorer.runtime._torch.distributed import local
from explorer.runtime._torch.tensors import address_of, counter_of
from explorer.runtime.core import distributed
from explorer.runtime.core.arguments import tensors_in
from explorer.runtime.core.operators import Operator
from explorer.runtime.recording.steps import EndedBackward

_LATEST_STEPS = 200  # the history holds each of these
_EARLIER_STEPS = 400  # at most this many are kept of all the steps before the latest
_MOST_UNREAD = 64  # measurements that may wait on the device
_COLLAPSED_SCALE = 2.0**-16  # below this, a GradScaler's scale is not to blame for gradients that are not finite
_FINITENESS_TESTS = ("aten.isnan.default", "aten.isinf.default", "aten._local_scalar_dense.default")


class _Reading(NamedTuple):
    """Numbers that are still on their devices."""

    loss: Tensor | None = None
    norm: Tensor | None = None
    scale: Tensor | None = None


class NanWatch:
    """Measures each backward pass as it ends, before any clipping, and keeps a history of bounded length."""

    def __init__(self, *, quiet: bool) -> None:
        self.found: NonFinite | None = None
        self.has_overflowed = False  # in this step, so that the GradScaler will skip it
        self.has_measured = False  # there has been a gradient or a loss
        self._unread: list[_Reading] = []
        self._leaves: dict[int, Tensor] = {}  # the tensors that got a gradient in this step, by id
        self._measured_gradients: set[tuple[int, int | None]] = set()  # their addresses and versions
        self._outputs: list[Tensor] = []  # for each output of the model, whether it holds a NaN
        self._tested: list[Tensor] = []  # numbers that the code has looked at since the last backward pass
        self._weights: dict[int, Tensor] = {}  # the leaves of the step before
        self._is_scaled = False
        self._loss: float | None = None
        self._norm: float | None = None
        self._histories: dict[str | None, _StepSamples] = {}
        self._progress = None if quiet else ProgressLine()

    @property
    def is_in_step(self) -> bool:
        """Whether a backward pass has run since the last step ended."""
        return bool(self._unread or self._leaves) or self._loss is not None

    def note_backward(self, backward: EndedBackward, *, can_wait: bool) -> None:
        """Measure a pass. `can_wait` says that `before_update` will be called before the weights are written."""
        self.has_measured, self._outputs, self._is_scaled = True, [], backward.scale is not None
        self._leaves, self._tested = self._leaves | backward.leaves, []
        self._measure(backward.loss, backward.scale)
        if not can_wait or self._is_scaled or len(self._unread) >= _MOST_UNREAD:
            self.read()

    def note_output(self, output: Any) -> None:
        """Watch what the model returns, as long as there has been no loss to watch."""
        if not self.has_measured:
            with no_modes(), torch.no_grad():
                floats = (each for each in tensors_in(output) if each.is_floating_point() and _is_dense(each))
                self._outputs += [local(each).isnan().any() for each in floats]

    def note_test(self, operator: Operator, args: Any) -> None:
        """Watch a differentiable number that the code looks at before backward, as in `if loss.isnan(): break`."""
        is_isfinite = operator.name == "aten.eq.Tensor" and args[0] is args[1]  # torch computes that from `x == x`
        is_test = is_isfinite or operator.name in _FINITENESS_TESTS
        if is_test and args[0].requires_grad and args[0].numel() == 1 and len(self._tested) < _MOST_UNREAD:
            with no_modes():
                self._tested.append(args[0].detach().clone())

    def before_update(self, parameters: Iterable[Tensor]) -> None:
        """Read the measurements. Gradients that have been clipped or set by hand since backward are measured again."""
        held = {id(each): each for each in parameters if each.grad is not None}
        if not self._is_scaled and not _gradient_versions(held.values()) <= self._measured_gradients:
            self.has_measured = True
            self._leaves |= held
            self._measure(None, None)
            self.read(last_is_repeat=True)
        self.read()

    def read(self, *, last_is_repeat: bool = False) -> None:
        """Fetch the numbers, and set `found` if one is not finite.

        With `last_is_repeat`, the last norm may be of clipped gradients, so the history keeps the norm before it.
        """
        readings, self._unread = self._unread, []
        numbers = iter(_fetch([each for reading in readings for each in reading if each is not None]))
        for reading in readings:
            loss, norm, scale = (None if each is None else next(numbers) for each in reading)
            if norm == math.inf:  # the squares of finite gradients may have overflowed
                [norm] = _fetch([_total_norm(self._gradients(), torch.float64)])
            if loss is not None and not math.isfinite(loss):
                self.found = self.found or "loss"
            elif norm is not None and not math.isfinite(norm):
                if scale is None or scale < _COLLAPSED_SCALE:
                    self.found = self.found or "gradients"
                self.has_overflowed = scale is not None
            if loss is not None:
                self._loss = loss + (self._loss or 0)  # the parts of an accumulated batch add up
            is_repeat = last_is_repeat and reading is readings[-1] and self._norm is not None
            if norm is not None and not is_repeat:
                self._norm = norm / (scale or 1)

    def read_outputs(self) -> None:
        """Set `found` if the model has returned a NaN. An infinity in the output is usually a mask."""
        outputs, self._outputs = self._outputs, []
        if any(_fetch(outputs)):
            self.found = self.found or "output"

    def read_tested(self) -> None:
        """Set `found` if the code has given up a forward pass after it saw a number that is not finite."""
        tested, self._tested = self._tested, []
        if not all(map(math.isfinite, _fetch(tested))):
            self.found = self.found or "loss"

    def has_bad_weights(self) -> bool:
        """Whether the last update, which no loss has followed, may have spoiled a weight."""
        return not math.isfinite(*_fetch([_total_norm(weight.detach() for weight in self._weights.values())]))

    def end_step(self, number: int, optimizer: str | None) -> None:
        """Add the step to the history, and get ready for the next."""
        loss, norm = (each if each is not None and math.isfinite(each) else None for each in (self._loss, self._norm))
        metrics = StepMetrics(number, loss, norm, optimizer)
        if loss is not None or norm is not None:
            self._histories.setdefault(optimizer, _StepSamples()).add(metrics)
        if self._progress:
            self._progress.show(_progress_text(metrics))
        self._weights = self._leaves or self._weights
        self.forget_step()

    def forget_step(self) -> None:
        """Start the step's measurements afresh."""
        self._leaves, self._measured_gradients, self._loss, self._norm = {}, set(), None, None
        self.has_overflowed = False

    def forget_history(self) -> None:
        """Drop the earlier steps, which were counted in another way."""
        self._histories = {}

    def forget_loss(self) -> None:
        """Let the next loss replace this one, as when an optimizer evaluates its closure again."""
        self._loss = None

    def close(self) -> tuple[StepMetrics, ...]:
        """Let go of all tensors, and give the history."""
        self._unread, self._outputs, self._tested, self._leaves, self._weights = [], [], [], {}, {}
        if self._progress:
            self._progress.close()
        kept = (each for series in self._histories.values() for each in (*series.earlier, *series.latest))
        return tuple(sorted(kept, key=lambda each: each.step))

    def _measure(self, loss: Tensor | None, scale: Tensor | None) -> None:
        with no_modes():
            copy = None if loss is None else loss.detach().clone()
        self._unread.append(_Reading(copy, _total_norm(self._gradients()), scale))
        self._measured_gradients = _gradient_versions(self._leaves.values())

    def _gradients(self) -> list[Tensor]:
        return [leaf.grad for leaf in self._leaves.values() if leaf.grad is not None]


def _gradient_versions(leaves: Iterable[Tensor]) -> set[tuple[int, int | None]]:
    return {(address_of(leaf.grad), counter_of(leaf.grad)) for leaf in leaves if leaf.grad is not None}


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta


def _total_norm(tensors: Iterable[Tensor], dtype: torch.dtype | None = None) -> Tensor | None:
    """The 2-norm of all the tensors together. The norms of DTensors are reduced, so all ranks agree."""
    with no_modes(), torch.no_grad():
        dense = (each.coalesce().values() if each.is_sparse else each for each in tensors if not each.is_meta)
        norms: list[Any] = [_norm_of_one(each, dtype) for each in dense]
        sharded = [norm for norm in norms if distributed.is_dtensor(norm)]
        norms = [norm for norm in norms if not distributed.is_dtensor(norm)] + [norm.full_tensor() for norm in sharded]
        return torch.stack([norm.to(norms[0].device) for norm in norms]).norm() if norms else None


def _norm_of_one(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if tensor.is_complex():
        tensor = tensor.abs()
    elif not _is_dense(tensor):
        tensor = tensor.values()
    if dtype is not None and tensor.device.type == "mps":  # MPS has no float64
        tensor = tensor.cpu()
    dtype = dtype or torch.promote_types(tensor.dtype, torch.float32)
    if type(tensor) is Tensor and tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous():
        return tensor.view(-1).dot(tensor.view(-1)).sqrt()  # on the CPU, several times faster than `vector_norm`
    return torch.linalg.vector_norm(tensor, dtype=dtype)  # type: ignore[no-any-return]


def _fetch(numbers: Sequence[Tensor | None]) -> list[float]:
    """The numbers on the host, for the price of one synchronisation. None, the norm of no tensors, becomes 0."""
    with no_modes(), torch.no_grad():
        tensors = [torch.zeros(()) if each is None else local(each).real.reshape(()) for each in numbers]
        device = next((each.device for each in tensors if not each.is_cpu), None)
        return torch.stack([each.to(device) for each in tensors]).tolist() if tensors else []


class _StepSamples:
    """One optimizer's steps. Of each equal stretch of the earlier steps, the one with the largest norm is kept."""

    def __init__(self) -> None:
        self.earlier: list[StepMetrics] = []
        self.latest: deque[StepMetrics] = deque()
        self._stretch = 1  # in steps

    def add(self, metrics: StepMetrics) -> None:
        self.latest.append(metrics)
        if len(self.latest) > _LATEST_STEPS:
            self._keep(self.latest.popleft())
        if len(self.earlier) > _EARLIER_STEPS:
            old, self.earlier, self._stretch = self.earlier, [], self._stretch * 2
            for each in old:
                self._keep(each)

    def _keep(self, metrics: StepMetrics) -> None:
        last = self.earlier[-1] if self.earlier else None
        if last is None or last.step // self._stretch != metrics.step // self._stretch:
            self.earlier.append(metrics)
        elif (metrics.gradient_norm or 0) > (last.gradient_norm or 0):
            self.earlier[-1] = metrics


def _progress_text(metrics: StepMetrics) -> str:
    numbers = {"loss": metrics.loss, "gradient norm": metrics.gradient_norm}
    known = "".join(f", {name} {number:.4g}" for name, number in numbers.items() if number is not None)
    return f"explorer: no NaN up to step {metrics.step:,}{known}"
