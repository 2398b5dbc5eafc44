"""The wall time of each line, and what Dynamo decided, as the graph's records."""

import ast
import dis
import linecache
from collections import defaultdict
from types import CodeType

from msgspec.structs import replace

from explorer.graph.model import Compilation, CompilerEvent, LineTime, Op, Timing
from explorer.runtime.assembly.calls import CallTree
from explorer.runtime.core.scope import Scope
from explorer.runtime.core.source import origin_of, site_at, source_of
from explorer.runtime.recording.log import RecordingLog

_FIELDS = {"loader": "data", "iterator": "data", "import": "importing", "compile": "compiling", "operator": "operators"}
_NEGLIGIBLE = 1e-3  # seconds on the `with` line itself, which only starts and ends the recording


def timing_of(log: RecordingLog, tree: CallTree) -> Timing | None:
    """The lines' times. It also gives the calls in `tree` theirs."""
    if (wall := log.measures.wall) is None:
        return None
    for frame, call in tree.opened.items():
        if frame in wall.calls:
            tree.calls[call] = replace(tree.calls[call], wall_seconds=wall.calls[frame])
    scope, is_script = log.scope, wall.first_instruction < 0  # `explorer run` traces all of it
    block = source_of(scope.code).with_statement(wall.first_instruction)
    codes = {key: code for key, code in wall.codes.items() if not _is_generated(code, scope.code)}
    lines: dict[int | None, LineTime] = {}
    # A function comes after the code around it, since that also has the line of its `def`.
    for code in sorted(codes.values(), key=lambda code: code.co_qualname.count(".") + (code is not scope.code)):
        for line in _block_lines(scope, block) if code is scope.code and not is_script else _body_lines(code):
            if (site := source_of(code).site(line)).text:
                index, text = tree.site_id(site), linecache.getline(code.co_filename, line)
                known = lines.get(index, LineTime(index, len(text) - len(text.lstrip())))
                is_named = code is not scope.code and not code.co_name.startswith("<")
                lines[index] = (
                    replace(known, function=code.co_qualname.rpartition("<locals>.")[2]) if is_named else known
                )
    amounts: dict[int | None, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for place, seconds in wall.seconds.items():
        running = [(codes[key], at) for key, at in place.lines if key in codes and not _is_starting(codes[key], at)]
        sites = [tree.expression_at(*each)[0] for each in running] or [None]
        amounts[sites[0]][_FIELDS.get(place.activity, "python")] += seconds
        for site_id in set(sites):
            amounts[site_id]["total"] += seconds
    overhead = wall.overhead
    if scope.is_cell or (block is not None and block.body[0].lineno > block.lineno):
        header = tree.sites.get(source_of(scope.code).site(block.lineno if block else 1), -1)
        if header in amounts and amounts[header]["python"] == amounts[header]["total"]:
            overhead += amounts.pop(header)["python"] if amounts[header]["total"] < _NEGLIGIBLE else 0
    for site_id, parts in amounts.items():
        lines[site_id] = replace(lines.get(site_id, LineTime(site_id)), **parts)
    return Timing(tuple(lines.values()), overhead, wall.is_sampled)


def _is_generated(code: CodeType, traced: CodeType) -> bool:
    """Whether `exec` made the code from a string, as for a dataclass. Its time goes to the line that called it."""
    file = code.co_filename
    return file.startswith("<") and file != traced.co_filename and not source_of(code).site(code.co_firstlineno).text


def _is_starting(code: CodeType, instruction: int) -> bool:
    """Whether a function has yet to reach its first statement, so that its frame is still on the line of the `def`."""
    return instruction <= 2 * code.co_code[::2].index(dis.opmap["RESUME"])


def _body_lines(code: CodeType) -> list[int]:
    """The lines of a function's statements, also those that took no time."""
    return sorted({line for _, end, line in code.co_lines() if line and not _is_starting(code, end - 2)})


def _block_lines(scope: Scope, block: ast.With | None) -> list[int]:
    """The lines of the traced block or cell."""
    if block is None:
        return [line for line in _body_lines(scope.code) if scope.is_cell and line > 1]
    return [line for line in _body_lines(scope.code) if block.body[0].lineno <= line <= (block.end_lineno or 0)]


def compilation_of(log: RecordingLog, tree: CallTree, ops: list[Op]) -> Compilation | None:
    """What Dynamo decided. It also gives each of `ops` its graph, which backward takes over from forward."""
    if log.compiled is None:
        return None
    for number, inside in log.measures.graph_runs:
        for index in inside:
            ops[index] = replace(ops[index], graph=number)
    for index, op in enumerate(ops):
        if op.forward_op is not None and ops[op.forward_op].graph is not None:
            ops[index] = replace(op, graph=ops[op.forward_op].graph)
    events = []
    branch_sites: dict[int | None, int] = {}  # by graph: the line of the `if` on a tensor that ended it
    for verdict in log.compiled.verdicts:
        own = [place for place in verdict.stack if origin_of(place[0]) in ("user", "library")] or verdict.stack
        site = tree.site_id(site_at(*own[-1])) if own else None
        events.append(CompilerEvent(verdict.kind, verdict.reason, site, verdict.graph))
        if verdict.is_branch and site is not None:
            branch_sites[verdict.graph] = site
    _correct_sites_of_conditions(log, branch_sites, ops)
    return Compilation(log.compiled.graph_count, tuple(events))


def _correct_sites_of_conditions(log: RecordingLog, sites: dict[int | None, int], ops: list[Op]) -> None:
    """Give the operator that reads a tensor for an `if` that line. torch 2.11's rewritten bytecode has a wrong one."""
    for number, inside in log.measures.graph_runs:
        if (site := sites.get(number)) is not None and inside.stop < len(ops):
            op = ops[inside.stop]
            if op.name in ("aten._local_scalar_dense.default", "aten.is_nonzero.default"):
                ops[inside.stop] = replace(op, site=site, user_site=site if op.user_site == op.site else op.user_site)
