"""Follows tensors through the forward passes: what made them, what used them, and along which axis."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, get_args

from explorer.graph import flow
from explorer.graph.arguments import arguments
from explorer.graph.model import Call, Graph, Op, Phase

# The operators that apply a layer's weights. Under inference mode, composites such as `linear` arrive whole.
PRODUCTS = frozenset({"addmm", "mm", "bmm", "baddbmm", "mv", "addmv", "linear", "matmul", "einsum", "convolution",
                      "conv1d", "conv2d", "conv3d", "embedding", "mkldnn_rnn_layer", "cudnn_rnn"})  # fmt: skip
STEPWISE = frozenset({"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"})  # their derivative is 0 everywhere
BATCH_NORMS = ("native_batch_norm", "native_batch_norm_legit", "batch_norm", "cudnn_batch_norm", "miopen_batch_norm",
               "batch_norm_impl_index", "batch_norm_with_update")  # fmt: skip
ITEM_OPS = ("aten._local_scalar_dense.default", "aten.item.default")  # what `.item()` and `float()` run
_COPIES = frozenset({"to_copy", "to", "clone", "contiguous", "unsafe_view", "reshape"})


@functools.cache
def base_name(name: str) -> str:
    """As in `softmax` for `aten._softmax.default`. An in-place operator loses its underscore: `add_` is `add`."""
    return name.split(".")[1].strip("_") if name.startswith("aten.") else name


def tensors(values: Iterable[int | None]) -> list[int]:
    """The tensors among a call's inputs or outputs, in which None stands for anything else."""
    return [value for value in values if value is not None]


def calls_around(graph: Graph, call: int | None) -> Iterator[Call]:
    """The records of a call and of the calls around it, innermost first."""
    return (graph.calls[index] for index in flow.enclosing_calls(graph.calls, call))


def _is_copy(op: Op) -> bool:
    return bool(op.inputs) and (op.view or base_name(op.name) in _COPIES)


class Layer(NamedTuple):
    """One run of a linear or convolutional layer."""

    op: int
    input: int
    axis: int  # the axis of the output that holds the features


class Dataflow:
    """Questions about the forward operators. Only `ancestors` goes on through backward or into an updated weight.

    An `op` is an index into `Graph.ops`, and a `value` an index into `Graph.values`.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    # Finding operators

    @functools.cached_property
    def forward_ops(self) -> list[int]:
        """The operators of the forward passes."""
        return self.in_phase("forward")

    def in_phase(self, phase: Phase, *names: str) -> list[int]:
        """The operators of a phase, in running order. If base names are given, only those of these names."""
        by_name = self._ops_by_phase[phase].items()
        return sorted(itertools.chain(*(ops for name, ops in by_name if not names or base_name(name) in names)))

    def named(self, *names: str) -> list[int]:
        """The forward operators of these base names that gave a result, in running order."""
        return [op for op in self.in_phase("forward", *names) if self.graph.ops[op].outputs]

    @functools.cached_property
    def _ops_by_phase(self) -> dict[Phase, dict[str, list[int]]]:
        found: dict[Phase, dict[str, list[int]]] = {phase: defaultdict(list) for phase in get_args(Phase)}
        for index, op in enumerate(self.graph.ops):
            found[op.phase][op.name].append(index)
        return found

    def first_per_expression(self, ops: Iterable[int]) -> list[int]:
        """The first of these operators for each expression in the user's code, so that a loop is reported once."""
        first: dict[object, int] = {}
        for op in ops:
            first.setdefault(flow.expression_of(self.graph, op), op)
        return list(first.values())

    # One operator

    def name(self, op: int | None) -> str:
        """An operator's base name, or "" for None."""
        return "" if op is None else base_name(self.graph.ops[op].name)

    def input(self, op: int) -> int:
        """An operator's first input."""
        return self.graph.ops[op].inputs[0]

    def output(self, op: int) -> int:
        """An operator's first output."""
        return self.graph.ops[op].outputs[0]

    def operand(self, op: int, name: str) -> int | None:
        """The tensor that an operator got as the argument `name`."""
        record = self.graph.ops[op]
        return record.inputs[record.operands.index(name)] if name in record.operands else None

    def dim(self, op: int) -> int | None:
        """The axis of its first input that an operator runs along, counted from 0. None unless there is exactly one."""
        dim, rank = arguments(self.graph.ops[op]).get("dim"), len(self.sizes(self.input(op)))
        if isinstance(dim, tuple) and len(dim) == 1:
            dim = dim[0]
        return dim % rank if isinstance(dim, int) and rank else None

    def is_copy(self, op: int) -> bool:
        """Whether an operator only views, copies or casts its first input."""
        return _is_copy(self.graph.ops[op])

    def modules_around(self, op: int) -> list[Call]:
        """The calls of the modules that an operator ran in, innermost first."""
        return [call for call in calls_around(self.graph, self.graph.ops[op].call) if call.kind == "module"]

    def is_in_library(self, op: int) -> bool:
        """Whether an installed package other than torch ran an operator."""
        return self.graph.ops[op].site != self.graph.ops[op].user_site

    def calling_site(self, model: Call, op: int) -> int | None:
        """The line that called a model or, if a library called it, the user's line that ran the operator."""
        is_users = model.site is not None and self.graph.sites[model.site].file in self._user_files
        return model.site if is_users else flow.user_site(self.graph, op)

    @functools.cached_property
    def _user_files(self) -> set[str]:
        sites = {op.user_site for op in self.graph.ops}
        return {self.graph.sites[site].file for site in sites if site is not None}

    # One tensor

    def sizes(self, value: int) -> tuple[int, ...]:
        """A tensor's shape, with 0 for each size that is not a known number."""
        return flow.sizes(self.graph, value)

    def numel(self, value: int) -> int:
        """How many elements a tensor has, or 0 if that is not known."""
        return flow.numel(self.graph, value)

    def is_float(self, value: int) -> bool:
        """Whether a tensor has a floating-point dtype."""
        return "float" in (self.graph.values[value].dtype or "")

    def requires_grad(self, value: int) -> bool:
        """Whether a tensor is known to require a gradient."""
        return self.graph.values[value].stop_gradient is False

    def storages(self, values: Iterable[int]) -> set[int]:
        """The storages of these tensors, where they are known."""
        records = self.graph.values
        return {storage for value in values if (storage := records[value].storage) is not None}

    # Looking back from a tensor

    def copies_behind(self, value: int) -> Iterator[int]:
        """A tensor, then the tensor that it is a view or a copy of, and so on."""
        return flow.copies_behind(self.graph, value, _is_copy)

    def origin(self, value: int) -> int:
        """The first tensor that held these numbers, before any view or copy."""
        return list(self.copies_behind(value))[-1]

    def maker(self, value: int) -> int | None:
        """The operator that computed a tensor's numbers, before any view or copy."""
        return self.graph.values[self.origin(value)].producer

    def axis_at_origin(self, value: int, axis: int) -> int | None:
        """The axis of `origin(value)` that became this axis of `value`. None if a view merged or split it."""
        values = self.graph.values
        for after, before in itertools.pairwise(self.copies_behind(value)):
            new, old = values[after], values[before]
            if new.storage != old.storage and new.shape == old.shape:  # a copy keeps the axes
                continue
            # In a view, an axis is recognised by its size and its stride.
            key = self.sizes(after)[axis], new.strides and new.strides[axis]
            candidates = list(zip(self.sizes(before), old.strides or (), strict=False))
            if key not in candidates:
                return None
            axis = candidates.index(key)
        return axis

    def is_weight(self, value: int) -> bool:
        """Whether a tensor is a parameter, or a view or a cast of a parameter."""
        return any(self.graph.values[each].role == "parameter" for each in self.copies_behind(value))

    def layer(self, value: int) -> Layer | None:
        """The layer that computed a tensor's numbers, before any view or copy."""
        op = self.maker(value)
        if op is None:
            return None
        name, inputs = self.name(op), self.graph.ops[op].inputs
        last = len(self.sizes(self.origin(value))) - 1
        if name == "add" and len(inputs) == 2 and self.is_weight(inputs[1]) and len(self.sizes(inputs[1])) == 1:
            product = self.layer(inputs[0])  # `linear` adds the bias separately if its input is not contiguous
            return product and product._replace(axis=last)
        if name in ("addmm", "mm") and self.is_weight(inputs[-1]):
            return Layer(op, inputs[-2], last)
        if name in ("linear", "convolution", "conv1d", "conv2d", "conv3d") and self.is_weight(inputs[1]):
            return Layer(op, inputs[0], last if name == "linear" else 1)
        return None

    def producers(self, values: Iterable[int]) -> list[int]:
        """The operators that made these tensors, in running order."""
        return sorted({op for value in values if (op := self.graph.values[value].producer) is not None})

    def sources(self, values: Iterable[int], through: Callable[[int], bool] | None = None) -> set[int]:
        """These tensors, and all that their forward pass computed them from. See `flow.forward_sources`."""
        return flow.forward_sources(self.graph, values, through)

    def ancestors(self, values: Iterable[int]) -> set[int]:
        """The tensors that these were computed from. Unlike `sources`, this goes on through updates and backward."""

        def parents(value: int) -> Iterable[int]:
            record = self.graph.values[value]
            if record.producer is None:
                return ()
            if flow.written_through_alias(self.graph, value):
                return self.alias_sources(value)
            op = self.graph.ops[record.producer]
            return op.inputs if flow.reads_data(op.name) else ()

        return flow.reachable(itertools.chain.from_iterable(map(parents, values)), parents)

    # Looking ahead from a tensor

    def users(self, value: int) -> list[int]:
        """The operators that read a tensor's data."""
        return self._users.get(value, [])

    def consumers(self, value: int) -> list[int]:
        """The operators that compute something from a tensor, or from a view or a copy of it."""
        return [op for op in self.following([value], self.is_copy) if not self.is_copy(op)]

    def following(self, values: Iterable[int], through: Callable[[int], bool] | None = None) -> list[int]:
        """The operators that depend on these tensors. The search ends at an operator for which `through` is false."""

        def users_of(given: Iterable[int]) -> list[int]:
            return [op for value in given for op in self.users(value)]

        def next_ops(op: int) -> list[int]:
            return users_of(self._results(op)) if through is None or through(op) else []

        return sorted(flow.reachable(users_of(values), next_ops))

    def reaches_layer(self, op: int) -> bool:
        """Whether an operator's results go on into a layer or a matrix product."""
        later = self.following(self.graph.ops[op].outputs, lambda user: self.name(user) not in PRODUCTS)
        return not PRODUCTS.isdisjoint(map(self.name, later))

    @functools.cached_property
    def predicted(self) -> set[int]:
        """The tensors that were computed from a parameter, or from another tensor that requires a gradient."""
        values = enumerate(self.graph.values)
        weights = [index for index, value in values if value.role == "parameter" or value.stop_gradient is False]
        return {*weights, *(value for op in self.following(weights) for value in self._results(op))}

    # Writes through another view of the same storage

    @functools.cached_property
    def aliases(self) -> dict[int, list[int]]:
        """For each in-place operator, the new versions of the other views of the storage that it wrote."""
        found: dict[int, list[int]] = {}
        for index, value in enumerate(self.graph.values):
            if value.previous is not None and flow.written_through_alias(self.graph, index):
                found.setdefault(value.producer or 0, []).append(index)
        return found

    def alias_sources(self, alias: int) -> list[int]:
        """Where the numbers of one of the `aliases` come from: its old version, and the view that was written."""
        values, record = self.graph.values, self.graph.values[alias]
        if record.previous is None or record.producer is None:
            return []
        outputs = self.graph.ops[record.producer].outputs
        return [record.previous, *(value for value in outputs if values[value].storage == record.storage)]

    def _results(self, op: int) -> list[int]:
        """An operator's outputs and the aliases that it changed, without parameters and buffers."""
        made = (*self.graph.ops[op].outputs, *self.aliases.get(op, ()))
        return [value for value in made if self.graph.values[value].role not in ("parameter", "buffer")]

    @functools.cached_property
    def _users(self) -> dict[int, list[int]]:
        ops, found = self.graph.ops, defaultdict(list)
        for index in self.forward_ops:
            op = ops[index]
            if flow.reads_data(op.name) and not op.internal:
                for value in op.inputs:
                    found[value].append(index)
        # A write through a view keeps the rest of the old tensor, so the writer counts as a user of the old version.
        for writer, aliases in self.aliases.items():
            if ops[writer].phase == "forward" and flow.reads_data(ops[writer].name):
                for alias in aliases:
                    found[self.graph.values[alias].previous or 0].append(writer)
        return found
