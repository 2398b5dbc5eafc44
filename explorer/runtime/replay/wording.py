"""How the errors of `value` and `replay` name operators and tensors."""

from explorer.graph.model import Graph, Op


def op_text(graph: Graph, op: Op) -> str:
    """An operator, by the call that the user wrote and its line."""
    site = op.site if op.user_site is None else op.user_site
    name = f"`{graph.calls[op.call].name}`"
    return name if site is None else f"{name} ({graph.sites[site]})"


def value_text(graph: Graph, index: int, key: str | None = None) -> str:
    """A tensor, at the start of a sentence. A tensor may have several names, and the user asked by `key`."""
    if key is not None:
        return f"The output of `{key}`" if _is_output_of(graph, index, key) else f"`{key}`"
    value = graph.values[index]
    if value.name:
        return f"`{value.name}`"
    if module := _returned_by(graph, index):
        return f"The output of `{module}`"
    if value.producer is None:
        return f"Tensor {index}"
    return f"The result of {op_text(graph, graph.ops[value.producer])}"


def keep_glob(graph: Graph, index: int, key: str | None = None) -> str:
    """An argument for `--keep` that covers a tensor. A path with `<` in it is only a description."""
    if key is not None and "<" not in key and _is_output_of(graph, index, key):
        return key
    producer = graph.values[index].producer
    name = graph.values[index].name
    for state in graph.states:
        if state.module and "<" not in state.module and (name == f"{state.name}.grad" or index in state.values[:1]):
            return state.module
    if producer is None or graph.ops[producer].phase == "optimizer":
        return "*"
    module = graph.calls[graph.ops[producer].call].module
    return "*" if module is None or "<" in module else module


def _is_output_of(graph: Graph, index: int, module: str) -> bool:
    return any(call.kind == "module" and call.module == module and index in call.outputs for call in graph.calls)


def _returned_by(graph: Graph, index: int) -> str | None:
    """The innermost module that gave a tensor back."""
    calls = (call for call in reversed(graph.calls) if call.kind == "module" and index not in call.inputs)
    return next((call.module for call in calls if index in call.outputs), None)
