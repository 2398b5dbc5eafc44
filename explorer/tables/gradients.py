"""The tables about backward: exclusions, checkpoint savings and findings."""

from collections.abc import Iterable
from operator import attrgetter

import pandas as pd

from explorer.analysis import checkpoints
from explorer.analysis.exclusions import condition, operands
from explorer.analysis.findings import findings as all_findings
from explorer.graph.flow import step_of
from explorer.graph.model import Graph, Rule
from explorer.tables.frame import Column, columns_of, frame, frame_of
from explorer.tables.trace import file_and_line


def exclusions(graph: Graph) -> pd.DataFrame:
    """A row for each operand of each differentiable operator or Function call."""
    return frame_of(exclusion_columns(graph))


def exclusion_columns(graph: Graph, count: int | None = None) -> dict[str, Column]:
    """The columns of `exclusions`, or their first `count` cells."""
    columns = {
        "op_id": "Int64", "op": "string", "module": "string", "side": "string", "index": "Int64", "argument": "string",
        "tensor": "Int64", "needed": "boolean", "saved": "boolean", "nbytes": "Int64", "reason": "string",
    }  # fmt: skip
    rows = (
        (
            row.op, row.name, graph.calls[graph.ops[row.op].call].module, row.side, row.index, row.argument,
            row.value, row.needed, row.saved, row.nbytes, row.reason,
        )
        for row in operands(graph)[:count]
    )  # fmt: skip
    return columns_of(columns, rows)


def checkpoint_savings(graph: Graph) -> pd.DataFrame:
    """A row for each module, with what checkpointing it would save and cost."""
    columns = {
        "module": "string", "bytes_freed": "Int64", "flops_added": "Int64", "group_share_freed": "Float64",
        "group": "string", "type": "string", "flops_added_reentrant": "Int64", "peak_change": "Int64",
        "group_peak_change": "Int64",
    }  # fmt: skip
    return frame(columns, map(attrgetter(*columns), checkpoints.checkpoint_savings(graph)))


def findings(graph: Graph) -> pd.DataFrame:
    """A row for each problem, worst first."""
    columns = dict.fromkeys(["kind", "severity", "subject", "cause"], "string")
    columns |= {"op_id": "Int64", "module": "string", "file": "string", "line": "Int64", "message": "string"}
    columns["step"] = "Int64"
    only_step = graph.steps[0].number if len(graph.steps) == 1 else None
    rows = (
        (
            item.kind, item.severity, item.subject, item.cause, item.op, item.module,
            *file_and_line(graph, item.site), item.message,
            only_step if item.op is None else step_of(graph, item.op),
        )
        for item in all_findings(graph)
    )  # fmt: skip
    return frame(columns, rows)


def exclusion_table(
    operators: Iterable[tuple[str, Rule | None, tuple[frozenset[int], frozenset[int]] | None]],
) -> pd.DataFrame:
    """A row for each operator, from its name, its rule, and its unused inputs and outputs."""
    columns = {"op": "string", "differentiable": "boolean", "unused_inputs": "object", "unused_outputs": "object"}
    return frame(
        columns | {"needs": "string"},
        (
            (name, bool(rule.differentiable), *(tuple(sorted(side)) for side in unused), _needs(rule))
            if rule and unused
            else (name, None, None, None, None)
            for name, rule, unused in operators
        ),
    )


def _needs(rule: Rule) -> str:
    names = {"input": dict(rule.inputs), "output": dict(rule.outputs)}
    return "; ".join(f"`{names[need.side][need.index]}`{condition(need)}" for need in rule.needs) or "nothing"
