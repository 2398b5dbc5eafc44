"""Runs recorded operators again, on the side."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from explorer.graph.errors import ExplorerError
from explorer.graph.flow import written_through_alias
from explorer.graph.model import Graph, Op
from explorer.runtime._torch.dispatch import no_autocast
from explorer.runtime.assembly.recipes import Recipe
from explorer.runtime.core.arguments import split_keywords, tensors_in, unflatten_args
from explorer.runtime.core.copies import copy_of
from explorer.runtime.core.operators import STATISTICS
from explorer.runtime.core.tensors import shape_of
from explorer.runtime.replay.wording import op_text, value_text

Observer = Callable[[int, torch.Tensor], None]  # is shown each value as it is made, and must not write


class ReplayPlan:
    """The operators that must run to compute `values` and to run `ops`.

    Its `leaves` are the tensors that must be supplied: captures, and any `given` values, at which the search stops.
    """

    def __init__(
        self,
        graph: Graph,
        recipes: list[Recipe],
        values: Iterable[int],
        ops: Iterable[int] = (),
        given: Collection[int] = (),
    ) -> None:
        self.graph, self.recipes, self.given = graph, recipes, given
        self.targets = set(values)
        self.ops = set(ops)
        self.values: set[int] = set()
        waiting = [*self.targets, *(value for op in self.ops for value in graph.ops[op].inputs)]
        while waiting:
            index = waiting.pop()
            if index in self.values:
                continue
            self.values.add(index)
            value = graph.values[index]
            if value.producer is None or index in given:
                continue
            if value.previous is not None:
                waiting += (value.previous, *graph.ops[value.producer].writes)
            if value.producer not in self.ops:
                self.ops.add(value.producer)
                op = graph.ops[value.producer]
                waiting += set(op.inputs).difference(self._unread_statistics(value.producer))
        self.leaves = sorted(index for index in self.values if graph.values[index].producer is None or index in given)

    def _unread_statistics(self, index: int) -> list[int]:
        """The running statistics among an operator's inputs, if it normalises by the batch's statistics instead."""
        op, recipe = self.graph.ops[index], self.recipes[index]
        if STATISTICS[0] not in op.operands:
            return []
        arguments = recipe.operator.bind(*split_keywords(list(recipe.template), recipe.keywords))
        if not recipe.operator.ignores_statistics(arguments):
            return []
        return [value for value, name in zip(op.inputs, op.operands, strict=True) if name in STATISTICS]

    def written_storages(self) -> set[int | None]:
        """The storages that running the plan would overwrite."""
        return {self.graph.values[value].storage for op in self.ops for value in self.graph.ops[op].writes}

    def run(
        self,
        leaves: Mapping[int, torch.Tensor],
        random: Mapping[int, tuple[torch.Generator, torch.Tensor]],
        check: Callable[[int, Any], None] | None,
        observe: Observer | None = None,
    ) -> dict[int, torch.Tensor]:
        """The targets' tensors. The run may write to `leaves`. `check` is shown each operator's result."""
        graph, tensors = self.graph, dict(leaves)
        self._refuse_sparse_aliases()
        aliases = self._aliases_by_op()
        uses: Counter[int | None] = Counter(self.targets)
        uses.update(value for op in self.ops for value in graph.ops[op].inputs)
        uses.update(graph.values[alias].previous for after_op in aliases.values() for alias in after_op)
        with _replay_settings():
            for index in sorted(self.ops):
                op = graph.ops[index]
                inputs = [tensors[value] if value in tensors else self._dummy(value) for value in op.inputs]
                result = self._run_op(index, inputs, random.get(index))
                if check is not None:
                    check(index, result)
                self._store_outputs(op, inputs, result, tensors)
                for value in aliases.get(index, ()):
                    tensors[value] = self._alias(value, tensors)
                if observe is not None:
                    for value in (*op.outputs, *aliases.get(index, ())):
                        observe(value, tensors[value])
                # Each tensor is dropped after its last use, so that a replay needs no more memory than the run did.
                uses.subtract(op.inputs)
                for value in (*op.inputs, *op.outputs):
                    if uses[value] <= 0:
                        tensors.pop(value, None)
        return {index: tensors[index] for index in self.targets}

    def _aliases_by_op(self) -> dict[int, list[int]]:
        """The versions that exist because another view was written, by the operator after which each can be made."""
        aliases: dict[int, list[int]] = {}
        exists_after: dict[int | None, int] = {}
        for index in sorted(self.values):
            value = self.graph.values[index]
            if value.producer is None or index in self.given:
                exists_after[index] = -1
            elif written_through_alias(self.graph, index):
                exists_after[index] = max(value.producer, exists_after[value.previous])
                aliases.setdefault(exists_after[index], []).append(index)
            else:
                exists_after[index] = value.producer
        return aliases

    def _store_outputs(self, op: Op, inputs: list[torch.Tensor], result: Any, tensors: dict[int, torch.Tensor]) -> None:
        returned = [tensor.detach() if tensor.grad_fn else tensor for tensor in tensors_in(result)]
        for position, value in enumerate(op.outputs):
            if value in self.given and value in tensors:  # the operator ran for another of its results
                continue
            if position < len(returned):
                tensors[value] = returned[position]
            else:  # an input that was written and not returned
                tensors[value] = inputs[op.inputs.index(self.graph.values[value].previous)]

    def _refuse_sparse_aliases(self) -> None:
        """Raise after a write to a sparse tensor's indices or values. No storage shows that they share memory."""
        graph, values = self.graph, self.graph.values
        sharing = [
            index
            for index in self.ops
            if self.recipes[index].operator.wraps_sparse
            or (graph.ops[index].view and "sparse" in values[graph.ops[index].inputs[0]].layout)
        ]
        if not sharing:
            return
        last_writer = {values[value].storage: index for index, op in enumerate(graph.ops) for value in op.writes}
        for index in sharing:
            for value in (*graph.ops[index].inputs, *graph.ops[index].outputs):
                if (writer := last_writer.get(values[value].storage, -1)) > index:
                    problem = "wrote memory that a sparse tensor shares, which cannot be followed"
                    raise ExplorerError(f"{op_text(graph, graph.ops[writer])} {problem}. Use --keep.")

    def _dummy(self, index: int) -> torch.Tensor:
        """A tensor in place of running statistics that the operator does not read."""
        value: Any = self.graph.values[index]
        return torch.ones(value.shape, dtype=getattr(torch, value.dtype), device=value.device)

    def _alias(self, index: int, tensors: dict[int, torch.Tensor]) -> torch.Tensor:
        """A version that no operator returned, as a view of the previous version's memory."""
        value: Any = self.graph.values[index]
        earlier: Any = self.graph.values[value.previous]
        tensor = tensors[value.previous]
        if all(getattr(value, field) == getattr(earlier, field) for field in ("shape", "strides", "offset", "dtype")):
            return tensor
        if value.strides is None or value.type or earlier.type:
            problem = "was made from another tensor without an operator, so it cannot be remade"
            raise ExplorerError(f"{value_text(self.graph, index)} {problem}.")
        remade = tensor.new_empty(0, dtype=getattr(torch, value.dtype))
        return remade.set_(tensor.untyped_storage(), value.offset, value.shape, value.strides)

    def _run_op(
        self, index: int, inputs: list[torch.Tensor], random: tuple[torch.Generator, torch.Tensor] | None
    ) -> Any:
        op, recipe = self.graph.ops[index], self.recipes[index]
        if recipe.operator.collective:
            raise ExplorerError(
                f"{op_text(self.graph, op)} needs the other ranks, so it cannot be run again. Use --keep."
            )
        if recipe.operator.random and random is None and any(self.graph.values[v].device != "meta" for v in op.outputs):
            raise ExplorerError(
                f"{op_text(self.graph, op)} drew random numbers that cannot be drawn again. Use --keep."
            )
        try:
            args, kwargs = split_keywords(unflatten_args(recipe.template, iter(inputs)), recipe.keywords)
        except LookupError as missing:
            message = f"{op_text(self.graph, op)} took an argument that a trace does not keep ({missing}). Use --keep."
            raise ExplorerError(message) from None
        torch.set_default_dtype(recipe.default_dtype)
        with contextlib.ExitStack() as context:
            # Some kernels choose their method by grad mode.
            context.enter_context(torch.set_grad_enabled(op.grad_mode == "on"))
            if random is not None:
                context.callback(random[0].set_state, random[0].get_state())
                random[0].set_state(random[1])
            try:
                return recipe.operator.func(*args, **kwargs)
            except Exception as error:
                raise ExplorerError(f"{op_text(self.graph, op)} failed when run again: {error}") from error


@contextlib.contextmanager
def _replay_settings() -> Iterator[None]:
    """Turns autocast off, since its casts are among the recorded operators, and restores the default dtype."""
    dtype = torch.get_default_dtype()
    try:
        with no_autocast(), torch.inference_mode(False):
            yield
    finally:
        torch.set_default_dtype(dtype)


def private_copies(graph: Graph, tensors: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """Copies of tensors that shared one storage when traced, which share a new storage in the same way."""
    values: dict[int, Any] = {index: graph.values[index] for index in tensors}
    if len(tensors) == 1 or any(v.strides is None or v.type or 0 in v.shape for v in values.values()):
        return {index: copy_of(tensor) for index, tensor in tensors.items()}
    if rewritten := [index for index, value in values.items() if value.previous is not None]:
        name = graph.values[values[rewritten[0]].previous].name
        raise ExplorerError(
            f"`{name}` was written both by operators and without one, so it cannot be followed. Use --keep."
        )
    size = graph.storages[next(iter(values.values())).storage].nbytes or 0
    storage = torch.empty(size, dtype=torch.uint8, device=next(iter(tensors.values())).device).untyped_storage()
    copies = {}
    for index, tensor in reversed(list(tensors.items())):  # a later capture may have been copied after a write
        value = values[index]
        copies[index] = tensor.new_empty(0).set_(storage, value.offset, value.shape, value.strides)
        distinct = tuple(slice(None) if stride else slice(1) for stride in value.strides)  # `copy_` refuses overlap
        copies[index][distinct].copy_(tensor[distinct])
    return copies


def same_shapes(graph: Graph, op: Op, result: Any) -> bool:
    """Whether an operator gave the shapes that it gave when traced."""
    return all(shape_of(t) == graph.values[v].shape for t, v in zip(tensors_in(result), op.outputs, strict=False))
