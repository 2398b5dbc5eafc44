"""Plain tensors with `requires_grad`, which no module or optimizer lists, described as if they were parameters."""

from explorer.graph.model import Graph, State


def plain_leaves(graph: Graph, *, stepped: bool) -> list[State]:
    """The leaves that a variable holds. `gradient` is unknown (None) for a leaf that the traced code itself made.

    `stepped` says whether any update ran. Without one, `in_optimizer` is unknown too.
    """
    with_history = {capture.name for capture in graph.captures if capture.has_history}
    captured = [(capture.name, capture.value) for capture in graph.captures if capture.by_ref]
    versions: dict[str, list[int]] = {}
    for name, index in (*captured, *graph.variables):
        if index is not None and name not in with_history and _is_leaf(graph, index):
            versions.setdefault(name, []).append(index)
    if not versions:
        return []
    gradients: dict[str | None, int] = {}
    for index, value in enumerate(graph.values):
        if value.role == "gradient":
            gradients[value.name] = index
        elif value.name in versions and value.previous == versions[value.name][-1]:
            versions[value.name].append(index)

    def state(name: str, values: list[int]) -> State:
        first = graph.values[values[0]]
        return State(
            name=name,
            role="parameter",
            module=None,
            shape=first.shape,
            dtype=first.dtype or "",
            device=first.device or "",
            stop_gradient=False,
            numel=None,
            nbytes=first.nbytes,
            values=tuple(values),
            gradient=gradients.get(f"{name}.grad"),
            in_optimizer=False if stepped else None,
        )

    return [state(name, values) for name, values in versions.items()]


def _is_leaf(graph: Graph, index: int) -> bool:
    value = graph.values[index]
    if value.stop_gradient is not False or value.role not in ("input", "activation"):
        return False
    op = None if value.producer is None else graph.ops[value.producer]
    return op is None or (op.node is None and op.grad_mode == "on" and not (op.view or op.writes))
