"""What an operator's schema says, worked out once per operator."""

from collections.abc import Callable
from typing import Any

import torch

from explorer.runtime._torch.operators import entry_point_of, schema_of
from explorer.runtime.core import distributed
from explorer.runtime.core.arguments import tensors_in

# Questions about a tensor, which only subclasses route through the dispatcher. They compute nothing.
_QUERIES = frozenset({
    "size", "sym_size", "stride", "sym_stride", "storage_offset", "sym_storage_offset", "numel", "sym_numel", "dim",
    "is_contiguous", "sym_is_contiguous", "is_strides_like_format", "is_non_overlapping_and_dense",
    "_has_compatible_shallow_copy_type", "is_same_size", "is_pinned", "record_stream",
})  # fmt: skip
_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
_COLLECTIVES = frozenset({"c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd"})

# Operators that update running statistics without saying so, and the flag under which they do. While it is set,
# their results do not depend on those statistics.
_RUNNING_STATISTICS = {
    "native_batch_norm": "training",
    "_native_batch_norm_legit": "training",
    "_batch_norm_impl_index": "training",
    "batch_norm": "training",
    "cudnn_batch_norm": "training",
    "miopen_batch_norm": "training",
    "instance_norm": "use_input_stats",
}
STATISTICS = ("running_mean", "running_var")
# Other arguments that kernels write without saying so.
_UNDECLARED_WRITES = {"_cudnn_rnn": ("dropout_state",), "miopen_rnn": ("dropout_state",)}
# The position of an operator's first result that is only a workspace for its backward. Statistics of these would
# mislead: they are partly uninitialised or, like memory-efficient attention's logsumexp, padded with infinities.
_FIRST_WORKSPACE = {
    "_scaled_dot_product_efficient_attention": 1,
    "_scaled_dot_product_flash_attention": 1,
    "_scaled_dot_product_cudnn_attention": 1,
    "_efficient_attention_forward": 1,
    "_flash_attention_forward": 1,
    "_cudnn_attention_forward": 1,
    "_ctc_loss": 1,
    "cudnn_batch_norm": 3,
    "_cudnn_rnn": 3,
    "mkldnn_rnn_layer": 3,
}


class Operator:
    """The facts about one operator overload that recording and replay need."""

    def __init__(self, func: Any) -> None:
        schema = schema_of(func)
        arguments = schema.arguments if schema else []
        namespace, _, base = schema.name.partition("::") if schema else ("higher_order", "", func.name())
        aten = base if namespace == "aten" else ""
        tags = getattr(func, "tags", ())

        self.func = func
        self.run: Callable[..., Any] = entry_point_of(func) if schema else func
        self.name: str = str(func) if schema else f"{namespace}.{base}"
        self.arguments: tuple[str, ...] = tuple(argument.name for argument in arguments)
        self.single_return = schema is not None and len(schema.returns) == 1
        self.ignored = namespace in ("prim", "profiler") or aten in _QUERIES
        self.collective = namespace in _COLLECTIVES
        self.random = torch.Tag.nondeterministic_seeded in tags
        self.dynamic = torch.Tag.dynamic_output_shape in tags
        # It may return a view. Some, such as `to` and `reshape`, may copy instead.
        self.view = bool(getattr(func, "is_view", False)) or aten == "_unsafe_view"
        self.detach = aten == "detach"
        # `.numpy()` is no operator, but issues `detach` last or, in inference mode, `resolve_neg`.
        self.precedes_numpy = aten in ("detach", "resolve_neg")
        self.constant = aten in ("lift_fresh", "lift_fresh_copy")
        self.adopts_storage = aten == "set_" and "Storage" in self.name
        # It builds a sparse tensor that shares its arguments' memory.
        self.wraps_sparse = aten.lstrip("_").startswith("sparse_") and "_tensor" in aten
        self.uninitialised = aten in _UNINITIALISED
        self.factory = aten.endswith("_like") or aten.startswith("new_")  # it reads only its input's shape
        self.first_workspace = _FIRST_WORKSPACE.get(aten)
        self.training_flag = _RUNNING_STATISTICS.get(aten)

        written = [argument for argument in arguments if argument.alias_info and argument.alias_info.is_write]
        undeclared = distributed.written_arguments(func) if schema else ()
        self.written = frozenset(argument.name for argument in written).union(
            undeclared, _UNDECLARED_WRITES.get(aten, ())
        )
        self.writes_first = bool(written) and written[0].name == arguments[0].name
        self.writes = bool(self.written or self.training_flag)
        self.writes_only_first = self.writes_first and len(self.written) == 1 and not self.training_flag  # as `add_`
        # Under any dispatch mode torch stops counting writes to these lists, which would hide an autograd error.
        self.uncounted = tuple(
            argument.name
            for argument in written
            if aten and isinstance(argument.type, torch.ListType) and (aten.startswith("_foreach_") or argument.is_out)
        )

    def bind(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name."""
        names = self.arguments or [f"args[{position}]" for position in range(len(args))]
        return dict(zip(names, args, strict=False)) | kwargs

    def ignores_statistics(self, bound: dict[str, Any]) -> bool:
        """Whether this call normalises by the batch's own statistics, and not by the running ones it is given."""
        # cuDNN's backward has no flag, since autograd uses it in training alone.
        return bool(bound.get(self.training_flag or "train", self.name == "aten.cudnn_batch_norm_backward.default"))

    def written_arguments(self, bound: dict[str, Any]) -> frozenset[str]:
        """The names of the arguments that this call overwrites."""
        if self.training_flag and bound.get(self.training_flag):
            return self.written.union(STATISTICS)
        return self.written

    def written_tensors(self, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """The tensors that this call overwrites."""
        if self.writes_only_first and args:
            return tensors_in(args[0])
        bound = self.bind(args, kwargs)
        return [tensor for name in self.written_arguments(bound) for tensor in tensors_in(bound.get(name))]


# By id, because an overload's own hash is a Python method. Each entry keeps its overload alive.
OPERATORS: dict[int, Operator] = {}


def describe(func: Any) -> Operator:
    """The facts about `func`."""
    if id(func) not in OPERATORS:
        OPERATORS[id(func)] = Operator(func)
    return OPERATORS[id(func)]
