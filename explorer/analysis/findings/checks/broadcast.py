"""`broadcast`: a loss or a metric that compares `[N]` with `[N, 1]`, and so every prediction with every target.

The `[N, N]` result is called a table here.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from explorer.analysis.findings import wording
from explorer.analysis.findings.dataflow import Dataflow
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.flow import enclosing_calls
from explorer.graph.model import Graph

_ELEMENTWISE = ("add", "sub", "rsub", "mul", "div", "pow", "maximum", "minimum", "xlogy", "where", "lerp", "addcmul",
                "addcdiv", "mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "l1_loss", "eq", "ne",
                "isclose", "logical_and", "bitwise_and")  # fmt: skip
_TESTS = ("eq", "ne", "isclose", "logical_and", "bitwise_and")
# With these, each row picks its partners in the table, as a nearest-neighbour or contrastive loss does.
_MATCHES = ("min", "max", "amin", "amax", "logsumexp", "softmax", "log_softmax", "topk", "sort")


class _Operands(NamedTuple):
    """The `[N]` and `[N, 1]` operands of an elementwise operator, or its `[N, H, W]` and `[N, 1, H, W]` operands."""

    flat: int
    column: int


@check(
    FindingKind(
        "broadcast",
        "warning",
        "An elementwise operator in a loss or a metric turns `[N]` and `[N, 1]` into `[N, N]`.",
        topic="loss",
        needs=("run",),
    )
)
def broadcast(facts: GraphFacts) -> Iterator[Report]:
    """One report for each expression that makes a table."""
    graph, flow = facts.graph, facts.flow
    suspects = {op: operands for op in flow.named(*_ELEMENTWISE) if (operands := _flat_and_column(flow, op))}
    if not suspects:
        return
    in_loss = _summed_into_loss(facts, suspects)
    roles: dict[int, str] = {}
    for op, operands in suspects.items():
        # A table of which labels are equal is how a metric-learning loss chooses its pairs.
        is_loss = flow.output(op) in in_loss and flow.name(op) not in _TESTS
        if (is_loss or _is_metric(facts, op, operands)) and not _is_only_averaged(flow, op):
            roles[op] = "loss" if is_loss else "metric"
    later_terms = _later_terms(flow, roles)
    for op in flow.first_per_expression(op for op in roles if op not in later_terms):
        flat, column = suspects[op]
        shape = graph.values[flat].shape or ()
        axis, table = (
            (-1, [*shape, shape[-1]]) if graph.values[column].shape == (*shape, 1) else (1, [shape[0], *shape])
        )
        message = (
            f"{wording.operator(graph, op)} broadcasts {wording.meta(graph, flat)} from "
            f"{wording.source(graph, flat)} against {wording.meta(graph, column)} from {wording.source(graph, column)} "
            f"to {table}, so the {roles[op]} pairs every row with every other. Give both one shape, with "
            f"`squeeze({axis})` or `unsqueeze({axis})`."
        )
        yield report_at(graph, op, message, graph.ops[op].name)


def _is_only_averaged(flow: Dataflow, op: int) -> bool:
    """Whether a table of sums is only added to, scaled and averaged. Its mean is then that of the sums row by row."""
    ops = flow.graph.ops

    def is_linear(each: int) -> bool:
        is_scaling = flow.name(each) in ("mul", "div") and len(ops[each].inputs) == 1
        return is_scaling or flow.name(each) in ("add", "sub", "neg")

    ends = (each for each in flow.following(ops[op].outputs, is_linear) if not is_linear(each))
    return is_linear(op) and all(flow.name(each) == "mean" and flow.numel(flow.output(each)) == 1 for each in ends)


def _is_metric(facts: GraphFacts, op: int, operands: _Operands) -> bool:
    """Whether a prediction is compared with data, and the whole table is summed with nothing else mixed in."""
    flow, graph, name = facts.flow, facts.graph, facts.flow.name(op)
    predictions = flow.predicted.intersection(operands)
    if len(predictions) == 2 or flow.output(op) in facts.in_loss:
        return False
    if not predictions:  # the predictions may come from before the trace, so only a plain comparison counts
        is_unsqueezed = flow.name(graph.values[operands.column].producer) == "unsqueeze"
        if is_unsqueezed or not (name in ("eq", "ne", "sub") or name.endswith("loss")):
            return False

    def is_total(each: int) -> bool:
        return bool(graph.ops[each].outputs) and not graph.values[flow.output(each)].shape

    def keeps_table(each: int) -> bool:
        return not is_total(each) and all(flow.numel(x) == flow.numel(flow.output(op)) for x in graph.ops[each].outputs)

    users = flow.following(graph.ops[op].outputs, keeps_table)
    is_alone = all(len(graph.ops[each].inputs) == 1 and (keeps_table(each) or is_total(each)) for each in users)
    return is_total(op) or (is_alone and any(map(is_total, users)))


def _later_terms(flow: Dataflow, suspects: Collection[int]) -> set[int]:
    """The suspects whose table is combined with that of an earlier suspect, which makes them the same mistake."""
    values = flow.graph.values
    first_suspect = {flow.output(op): op for op in suspects}  # by table
    later: set[int] = set()
    for index in flow.forward_ops:
        op = flow.graph.ops[index]
        if not op.outputs:
            continue
        tables = (x for x in (*op.inputs, op.outputs[0]) if values[x].shape == values[op.outputs[0]].shape)
        if combined := {first_suspect[table] for table in tables if table in first_suspect}:
            first_suspect[op.outputs[0]] = min(combined)
            later |= combined - {min(combined)}
    return later


def _flat_and_column(flow: Dataflow, op: int) -> _Operands | None:
    """The operands of an elementwise operator that make a table, unless that is evidently meant."""
    graph, record = flow.graph, flow.graph.ops[op]
    is_in_place = record.name.split(".")[1].endswith("_")
    if len(record.inputs) < 2 or is_in_place:
        return None
    given = (_before_expanding(graph, op, value) for value in record.inputs)
    by_shape = {graph.values[value].shape: value for value in given}
    for shape, flat in by_shape.items():
        if not shape or shape[0] == 1:
            continue
        column = by_shape.get((*shape, 1)) if len(set(shape)) == 1 else None
        if column is not None and not _is_deliberate(graph, op, flat, column):
            return _Operands(flat, column)
        column = by_shape.get((shape[0], 1, *shape[1:])) if len(shape) > 1 else None
        if column is not None and _has_stray_channel(flow, flat, column):
            return _Operands(flat, column)
    return None


def _before_expanding(graph: Graph, op: int, value: int) -> int:
    """An operand as the user passed it, since torch's losses expand theirs first."""
    if (producer := graph.values[value].producer) is None:
        return value
    maker = graph.ops[producer]
    if maker.name == "aten.broadcast_tensors.default":  # in inference mode
        return maker.inputs[maker.outputs.index(value)]
    return maker.inputs[0] if maker.name == "aten.expand.default" and maker.call == graph.ops[op].call else value


def _has_stray_channel(flow: Dataflow, flat: int, column: int) -> bool:
    """Whether a prediction meets data, and the axis of size 1 was not added for it, as it is in `a[:, None] - b`."""
    is_added = len(flow.sizes(flow.origin(column))) == len(flow.sizes(flat))
    makers = flow.producers(flow.copies_behind(column))
    if is_added or "unsqueeze" in map(flow.name, makers) or flow.is_weight(flat) or flow.is_weight(column):
        return False
    return len(flow.predicted & {flat, column}) == 1


def _is_deliberate(graph: Graph, op: int, flat: int, column: int) -> bool:
    """Whether a tensor meets its own column, or the same function unsqueezed one of two predictions."""
    one, other = graph.values[flat], graph.values[column]
    if one.storage == other.storage:
        return True
    if one.stop_gradient or other.stop_gradient or other.producer is None:
        return False
    unsqueezed = graph.ops[other.producer].name == "aten.unsqueeze.default"
    return unsqueezed and _enclosing_function(graph, other.producer) == _enclosing_function(graph, op)


def _enclosing_function(graph: Graph, op: int) -> int:
    """The call of the function or module whose code has the expression that ran an operator."""
    around = enclosing_calls(graph.calls, graph.calls[graph.ops[op].call].parent or 0)
    return next(call for call in around if graph.calls[call].kind != "statement")


def _summed_into_loss(facts: GraphFacts, suspects: Collection[int]) -> set[int]:
    """The tensors that reach a loss without passing a parameter or being combined with an intended `[N, N]` matrix."""
    graph, flow, values = facts.graph, facts.flow, facts.graph.values
    from_tables: set[int] = set()
    for index in flow.forward_ops:
        if index in suspects or not from_tables.isdisjoint(graph.ops[index].inputs):
            from_tables.update(graph.ops[index].outputs)
    weights = {index for index, value in enumerate(values) if value.role == "parameter" and value.shape}
    for op in graph.ops:
        if op.view and op.inputs and (op.inputs[0] in weights or values[op.inputs[0]].role == "parameter"):
            weights.update(op.outputs)
    # Before any backward, a loss is a single number that takes a gradient.
    found = set(facts.losses or filter(flow.requires_grad, facts.scalars))
    for index in reversed(flow.forward_ops):
        op = graph.ops[index]
        if found.isdisjoint(op.outputs) or not weights.isdisjoint(op.inputs):
            continue
        if flow.name(index) in _MATCHES and len(op.inputs) == 1 and flow.dim(index) is not None:
            continue
        intended = {values[_before_expanding(graph, index, x)].shape for x in op.inputs if x not in from_tables}
        found.update(x for x in op.inputs if values[x].shape not in intended or len(values[x].shape or ()) < 2)
    return found
