"""How findings name operators, tensors and lines."""

from explorer.graph.flow import module_of, user_site
from explorer.graph.meta import shape_text
from explorer.graph.model import Graph

_PUBLIC_NAMES = {"_local_scalar_dense": "item", "_to_copy": "to"}
SAMPLED = "{op} draws with gradients off. Use `rsample()` if the distribution has it, or else train through `log_prob`."


def at_line(graph: Graph, site: int | None) -> str:
    """As in " (cell 4, line 7)". Empty if the line is not known."""
    return "" if site is None else f" ({graph.sites[site]})"


def at_op(graph: Graph, op: int) -> str:
    """`at_line` for the user's line that ran an operator."""
    return at_line(graph, user_site(graph, op))


def times(count: int) -> str:
    """As in "once" or "12 times"."""
    return "once" if count == 1 else f"{count:,} times"


def operator(graph: Graph, op: int) -> str:
    """As in "`addmm` in `model.head` (cell 4, line 7)"."""
    name = graph.ops[op].name
    if name.startswith("aten."):
        name = name.split(".")[1]
    return _with_location(graph, op, _PUBLIC_NAMES.get(name, name))


def as_written(graph: Graph, op: int) -> str:
    """The call that the user wrote for an operator: "`model.head` (cell 4, line 7)", "`.data` in `model` (…)"."""
    call = graph.calls[graph.ops[op].call]
    if call.kind == "module":
        return f"`{call.module}`{at_op(graph, op)}"
    return _with_location(graph, op, call.name) if call.kind == "call" else operator(graph, op)


def is_sample(graph: Graph, op: int) -> bool:
    """Whether an operator is part of a distribution's `sample()`, whose `no_grad` the user cannot remove."""
    return graph.calls[graph.ops[op].call].samples and graph.ops[op].grad_mode == "no_grad"


def _with_location(graph: Graph, op: int, name: str) -> str:
    module = module_of(graph, op)
    return f"`{name}`" + (f" in `{module}`" if module else "") + at_op(graph, op)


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
            return as_written(graph, record.producer)
        record = graph.values[op.inputs[0]]
    return f"`{record.name}`" if record.name else "outside the trace"
