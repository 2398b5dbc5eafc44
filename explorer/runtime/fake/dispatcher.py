"""Runs operators under torch's FakeTensorMode, and makes sure that none runs on a real tensor or writes to one."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from explorer.graph.errors import ExplorerError
from explorer.graph.meta import MetaInfo
from explorer.runtime._torch import autograd, fake_tensors, pytree
from explorer.runtime._torch.dispatch import no_modes, no_torch_dispatch, no_torch_function
from explorer.runtime._torch.fake_tensors import DATA_DEPENDENT_ERRORS, is_real
from explorer.runtime._torch.symbols import NEEDS_DATA, SymbolicSizes
from explorer.runtime._torch.tensors import gradient_hooks
from explorer.runtime.core.arguments import tensors_in
from explorer.runtime.core.operators import Operator, describe
from explorer.runtime.fake.assertions import passing_answer
from explorer.runtime.fake.constants import ConstantPropagator

# torch's fake implementations of these operators mishandle a negative `dim`, so it is made positive.
_NEED_POSITIVE_DIM = frozenset({torch.ops.aten.unique_consecutive.default, torch.ops.aten.unique_dim.default})
# The real kernels refuse operands of different dtypes, but the fake implementations do not check that.
_ONE_DTYPE = frozenset(
    getattr(torch.ops.aten, name).default
    for name in ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "convolution")
)


def is_present(device: torch.device) -> bool:
    """Whether this machine has a device. A fake tensor on a missing device can abort the process."""
    if device.type in ("cpu", "meta"):
        return True
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    same = accelerator is not None and accelerator.type == device.type
    return same and (device.index or 0) < torch.accelerator.device_count()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Turns off all function and dispatch modes, for our own work on tensors."""
    with no_torch_function(), no_modes():
        yield


class FakeDispatcher:
    """Makes fake tensors, and runs operators on them."""

    def __init__(
        self,
        available_device: Callable[[torch.device], torch.device],
        meta_device: torch.device,
        *,
        draws_for_real: bool,
    ) -> None:
        """`available_device` maps a requested device to one that exists. Real meta tensors are faked on `meta_device`.

        With `draws_for_real`, a random one-element tensor gets a real value, so that a layer can decide whether to run.
        """
        self.sizes = SymbolicSizes(passing_answer)
        self.mode = fake_tensors.new_mode(self._handle)
        self.available_device, self.meta_device = available_device, meta_device
        self._closed = False
        self._constants = ConstantPropagator(draws_for_real)
        self._converted: dict[int, tuple[Tensor, Tensor]] = {}  # the real one is kept so its id stays unique
        self._storages: MutableMapping[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._is_dispatching = False

    def close(self) -> None:
        """Let go of all real tensors, and refuse any further work."""
        self._closed = True
        self._converted.clear()
        self._storages.clear()

    def make(self, meta: MetaInfo) -> Tensor:
        """A contiguous tensor of this description."""
        with unobserved():
            shape = [self.sizes.size(dim) for dim in meta.shape]
            with self.mode:
                tensor = torch.empty(shape, dtype=meta.dtype, device=meta.device)
            return tensor.requires_grad_(not meta.stop_gradient)

    def to_fake(self, real: Tensor, *, read: bool = True) -> Tensor:
        """The fake tensor for a real one. With `read`, a one-element CPU tensor keeps its value as a constant."""
        if id(real) not in self._converted:
            with unobserved(), torch.inference_mode(real.is_inference()), torch.enable_grad():
                self._converted[id(real)] = real, self._convert(real, read)
        return self._converted[id(real)][1]

    def _convert(self, real: Tensor, read: bool) -> Tensor:
        if real.is_quantized or real.is_nested or real.is_mkldnn:
            kind = "quantized" if real.is_quantized else "nested" if real.is_nested else "mkldnn"
            raise ExplorerError(f"torch cannot work out shapes for a {kind} tensor. Run this code for real.")
        fake = self._fake_like(real, self._storages)
        if read and real.is_cpu and not real.requires_grad and real.layout == torch.strided:
            fills_storage = real.untyped_storage().nbytes() == real.element_size()
            if fills_storage and real.numel() == 1:
                self._constants.set_values(fake, real)
        fake.requires_grad_(real.requires_grad)
        if not real.is_leaf:
            with self.mode:
                return fake.clone()
        vars(fake).update({name: value for name, value in vars(real).items() if not hasattr(fake, name)})
        fake_tensors.copy_parameter_flag(real, fake)
        if real.grad is not None and is_real(real.grad):
            if real.grad.dtype != real.dtype:
                fake.grad_dtype = real.grad_dtype
            # The fake gradient stays out of `_converted`, so that `zero_grad` frees it as it would a real gradient.
            known = self._converted.get(id(real.grad))
            fake.grad = known[1] if known else self._convert(real.grad, read)
        if real.requires_grad:
            for register, hooks in gradient_hooks(real).items():
                for hook in (hooks or {}).values():
                    getattr(fake, register)(hook)
        return fake

    def _fake_like(self, real: Tensor, storages: MutableMapping[int, torch.UntypedStorage]) -> Tensor:
        return fake_tensors.fake_like(real, self.mode, self.meta_device if real.is_meta else real.device, storages)

    def _fake_constant(self, real: Tensor) -> Tensor:
        with no_torch_dispatch():
            fake = self._fake_like(real, {})
        self._constants.set_values(fake, real)
        return fake

    def _handle(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._closed:
            raise ExplorerError(
                "This tensor has no data: it was made from shapes alone, and something has cached it since. "
                "Clear that cache, or restart the kernel."
            )
        if func in _ONE_DTYPE and len(dtypes := {str(tensor.dtype) for tensor in tensors_in(args)}) > 1:
            raise RuntimeError(f"`{func}` needs operands of the same dtype, but got {' and '.join(sorted(dtypes))}")
        if self._is_dispatching:  # called by the fake implementation of another operator
            return self.mode.dispatch(func, types, *self._with_fake_tensors(args, kwargs))
        self._is_dispatching = True
        try:
            with no_torch_function():
                return self._dispatch(describe(func), types, args, kwargs)
        except DATA_DEPENDENT_ERRORS:
            raise ExplorerError(f"The result of `{func}` {NEEDS_DATA}") from None
        except fake_tensors.UnsupportedOperatorException as error:
            advice = "Run this code for real, or add a rule with torch.library.register_fake."
            raise ExplorerError(f"torch has no rule for the shapes of `{error.func}`. {advice}") from None
        finally:
            self._is_dispatching = False
            fake_tensors.clear_memo(self.mode)

    def _dispatch(self, operator: Operator, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.constant and is_real(args[0]):
            return self._fake_constant(args[0])
        _refuse_real_writes(operator, args, kwargs)
        args, kwargs = self._with_fake_tensors(args, kwargs)
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": self.available_device(kwargs["device"])}
        if operator.func in _NEED_POSITIVE_DIM:
            args, kwargs = _positive_dim(operator.bind(args, kwargs))
        is_propagated = bool(operator.arguments) and not operator.ignored
        if is_propagated and (real := self._constants.read(operator, args, kwargs)) is not NotImplemented:
            return pytree.tree_map_only(Tensor, self._fake_constant, real)
        try:
            result = self.mode.dispatch(operator.func, types, args, kwargs)
        except DATA_DEPENDENT_ERRORS:
            if self.mode.shape_env is not None:
                raise
            self.mode.shape_env = self.sizes  # only now, since a ShapeEnv slows every later operator
            result = self.mode.dispatch(operator.func, types, args, kwargs)
        if result is NotImplemented:  # a wrapper subclass handles it, and a nested tensor needs symbolic sizes
            self.mode.shape_env = self.sizes
        elif is_propagated:
            self._constants.propagate(operator, args, kwargs, result)
        return result

    def _with_fake_tensors(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if any(map(is_real, tensors_in((args, kwargs)))):
            return pytree.tree_map_only(is_real, self.to_fake, (args, kwargs))  # type: ignore[no-any-return]
        return args, kwargs


def _positive_dim(bound: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    tensor, dim = bound.pop("self"), bound.get("dim")
    if dim is not None and -tensor.dim() <= dim < 0:
        bound["dim"] = dim + tensor.dim()
    return (tensor,), bound


def _refuse_real_writes(operator: Operator, args: Any, kwargs: dict[str, Any]) -> None:
    """Stop an operator that would write to a real tensor or to its gradient.

    A Function or TorchScript passes tensors on without the function mode seeing them. By now autograd has the real
    tensor, and would change its version or `.grad` even if the operator ran on a fake one.
    """
    leaf = getattr(autograd.current_node(), "variable", None)  # whose `.grad` an AccumulateGrad node is setting
    written = [] if leaf is None else [leaf]
    if operator.written:
        bound = operator.bind(args, kwargs)
        written += [tensor for name in operator.written for tensor in tensors_in(bound.get(name))]
    for tensor in filter(is_real, written):
        what = "the gradient of " if tensor is leaf else ""
        raise ExplorerError(
            f"Stopped before writing to {what}a real {MetaInfo.from_tensor(tensor)} tensor. No variable of the code "
            "leads to it, so it could not be given a stand-in. Put it in a variable or pass it as an argument."
        )
