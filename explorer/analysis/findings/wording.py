"""How findings name operators, tensors and lines."""

from explorer.graph.meta import shape_text
from explorer.graph.model import Finding, Graph, Severity

_SPOKEN = {"_local_scalar_dense": "item", "_to_copy": "to"}


def user_site(graph: Graph, op: int) -> int | None:
    """The user's own line, or else the innermost one outside torch."""
    record = graph.ops[op]
    return record.site if record.user_site is None else record.user_site


def module_of(graph: Graph, op: int) -> str | None:
    """The path of the module that an operator ran in."""
    return graph.calls[graph.ops[op].call].module


def at_line(graph: Graph, site: int | None) -> str:
    """A line in parentheses, to follow what happened there."""
    return "" if site is None else f" ({graph.sites[site]})"


def operator(graph: Graph, op: int) -> str:
    """As in "`addmm` in `model.head` (cell 4, line 7)"."""
    parts = graph.ops[op].name.split(".")
    return _placed(graph, op, _SPOKEN.get(parts[1], parts[1]) if parts[0] == "aten" else graph.ops[op].name)


def written(graph: Graph, op: int) -> str:
    """The call that the user wrote for an operator: "`model.head` (cell 4, line 7)", "`.data` in `model` (…)"."""
    call = graph.calls[graph.ops[op].call]
    if call.kind == "module":
        return f"`{call.module}`{at_line(graph, user_site(graph, op))}"
    return _placed(graph, op, call.name) if call.kind == "call" else operator(graph, op)


def _placed(graph: Graph, op: int, name: str) -> str:
    module = module_of(graph, op)
    return f"`{name}`" + (f" in `{module}`" if module else "") + at_line(graph, user_site(graph, op))


def meta(graph: Graph, value: int) -> str:
    """As in "float32[8, 128]"."""
    record = graph.values[value]
    return f"{record.dtype}{shape_text(record.shape)}"


def source(graph: Graph, value: int, consumer: int | None = None) -> str:
    """Where a tensor came from, looking through the views and casts that the call `consumer` made of it."""
    record = graph.values[value]
    while record.producer is not None and record.role not in ("parameter", "buffer"):
        op = graph.ops[record.producer]
        incidental = op.internal or (op.call == consumer and (op.view or op.name == "aten._to_copy.default"))
        if not (incidental and op.inputs):
            return written(graph, record.producer)
        record = graph.values[op.inputs[0]]
    return f"`{record.name}`" if record.name else "outside the trace"


def about(
    graph: Graph, op: int, kind: str, severity: Severity, message: str, subject: str | None, cause: str | None = None
) -> Finding:
    """A finding that points at an operator, its module and the user's line."""
    return Finding(kind, severity, message, subject, cause, op, module_of(graph, op), user_site(graph, op))
