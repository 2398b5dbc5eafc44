"""Names a storage in the user's terms, such as "the input of `model.h.3.mlp.c_fc`"."""

import re
from functools import cached_property

from explorer.analysis.arrays import arrays_of
from explorer.analysis.caching import per_graph
from explorer.analysis.lifetimes import Lifetime
from explorer.analysis.saves import held
from explorer.graph.flow import module_of, user_site
from explorer.graph.model import Call, Graph, Record

_NO_CALL = Call("root", "", None, 0)  # takes and returns nothing
_FUNCTIONAL = re.compile(r"^(torch\.)?nn\.functional\.")
# What a layer or function makes besides its result: a part of the operator's name, the first such output, its name.
_BY_PRODUCTS = (
    ("log_softmax", 0, "the log-probabilities"),
    ("softmax", 0, "the softmax"),
    ("bernoulli", 0, "the dropout mask"),
    ("native_dropout", 1, "the dropout mask"),
    ("_norm", 1, "the statistics"),
    ("with_indices", 1, "the indices"),
    ("scaled_dot_product", 1, "the statistics"),
)


class StorageName(Record, frozen=True):
    """A name with code in backticks, the module that it mentions, and the user's line."""

    text: str
    module: str | None = None
    site: int | None = None


def storage_key(graph: Graph, value: int) -> int:
    """A tensor's storage. One that has none, such as a sparse one, gets a negative number of its own."""
    return ~value if (storage := graph.values[value].storage) is None else storage


class StorageNames:
    """Looks names up by storage, since a module and the operators inside it see different views of one."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._module_calls = [_NO_CALL]  # for each call, the innermost module call around it, unless in backward
        for call in graph.calls[1:]:
            if call.kind != "module":
                self._module_calls.append(self._module_calls[call.parent or 0])
            else:
                self._module_calls.append(call if call.phase in ("forward", "recompute") else _NO_CALL)
        self.savers = {graph.values[save.value].storage: save.op for save in reversed(held(graph).saves)}
        self._first = arrays_of(graph).first_values
        self._given_names = {value.storage: value.name for value in reversed(graph.values) if value.name}
        self._modules = {state.name: state.module for state in graph.states}

    def of(self, span: Lifetime, *, by_variable: bool = True) -> StorageName:
        """The name of a storage, whether or not an operator used it."""
        if span.value is None or (span.name and span.role in ("parameter", "buffer", "optimizer_state", "gradient")):
            name = span.name or ""
            owner = name.partition(".state[")[2].partition("]")[0] or name.removesuffix(".grad")
            site = user_site(self._graph, span.start) if span.is_made else None
            return StorageName(f"`{name}`", self._modules.get(owner), site)
        return self.of_value(span.value, by_variable=by_variable)

    def of_value(self, value: int, reader: int | None = None, *, by_variable: bool = True) -> StorageName:
        """The name of a tensor's storage as operator `reader` knows it, by default the first to save it."""
        graph, storage = self._graph, storage_key(self._graph, value)
        first = self._first.get(storage, value)
        producer, name = graph.values[first].producer, self._given_names.get(storage) or graph.values[value].name
        if name and not name.startswith("<") and (by_variable or producer is None):
            if producer is None:
                return StorageName(f"`{name}`", self._modules.get(name))
            return StorageName(f"`{name}`", module_of(graph, producer), user_site(graph, producer))
        reader = self.savers.get(storage) if reader is None else reader
        if reader is not None and self._is_among(storage, (call := self._module_call(reader)).inputs):
            return StorageName(f"the input of `{call.module}`", *self._module_and_site(reader))
        if producer is not None and self._is_among(storage, (call := self._module_call(producer)).outputs):
            return StorageName(f"the output of `{call.module}`", *self._module_and_site(producer))
        if producer is not None:
            return StorageName(self._result_of(producer, first), *self._module_and_site(producer))
        if taker := self._first_takers.get(storage):
            return StorageName(f"the input of `{taker.module}`", taker.module, taker.site)
        return StorageName("a tensor from outside that has no name")

    def _result_of(self, producer: int, value: int) -> str:
        graph = self._graph
        op, module = graph.ops[producer], module_of(graph, producer)
        if op.phase == "optimizer":
            return "a temporary of the optimizer" + (f" for `{module}`" if module else "")
        if op.name == "aten._to_copy.default" and op.phase != "backward":
            source, copy = graph.values[op.inputs[0]], graph.values[op.outputs[0]]
            if source.role == "parameter" and source.name:
                return f"the {copy.dtype if copy.dtype != source.dtype else copy.device} copy of `{source.name}`"
        call = graph.calls[graph.ops[producer if op.forward_op is None else op.forward_op].call]
        if call.kind in ("call", "function"):
            maker = f"`{_FUNCTIONAL.sub('F.', call.name)}`" + (f" in `{module}`" if module else "")
        else:
            maker = f"`{module}`" if module else f"`{op.name.split('.')[1]}`"
        if op.phase == "backward":
            is_seed = op.node is None and op.forward_op is None and not module
            return "the gradient of the loss" if is_seed else f"a gradient in the backward of {maker}"
        # On the CPU, dropout allocates its mask with one operator and fills it with the next.
        count = 2 if "empty" in op.name else 1
        names = " ".join(each.name for each in graph.ops[producer : producer + count])
        position = op.outputs.index(value) if value in op.outputs else 0
        for part, start, words in _BY_PRODUCTS:
            if part in names and position >= start and not call.name.endswith("softmax"):
                return f"{words} of {maker}"
        return f"a tensor inside {maker}" if call.kind == "module" else f"a result of {maker}"

    def _module_call(self, op: int) -> Call:
        return self._module_calls[self._graph.ops[op].call]

    def _is_among(self, storage: int, values: tuple[int | None, ...]) -> bool:
        for value in values:  # noqa: SIM110, since `any` takes several times as long
            if value is not None and storage_key(self._graph, value) == storage:
                return True
        return False

    @cached_property
    def _first_takers(self) -> dict[int, Call]:
        """By storage, the first module call that was given it."""
        calls = [call for call in reversed(self._graph.calls) if call.kind == "module" and call.phase != "backward"]
        return {storage_key(self._graph, value): call for call in calls for value in call.inputs if value is not None}

    def _module_and_site(self, op: int) -> tuple[str | None, int | None]:
        return module_of(self._graph, op), user_site(self._graph, op)


@per_graph
def storage_names(graph: Graph) -> StorageNames:
    """The names of a graph's storages."""
    return StorageNames(graph)
