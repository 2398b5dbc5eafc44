"""`discarded_result`: an operator that is called as if it worked in place."""

import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType

from explorer.graph.findings import Report, report_at
from explorer.graph.flow import enclosing_calls
from explorer.graph.model import Graph, Op
from explorer.runtime.recording.log import RecordingLog
from explorer.runtime.recording.records import FrameRecord, OpRecord, enclosing_frames

_MOST_OPERATORS = 8  # more than any single function or activation of torch's runs
# Nobody takes these to work in place. They are run to warm up, to wait for a device or to print.
_NEVER_IN_PLACE = re.compile(r"aten\.(?:detach|empty|resolve_|alias|clone|\w*mm\.|matmul|linear|conv|\w+_like|_scaled)")
_UPDATES = re.compile(r"aten\.(?:clamp|add\.|sub\.|masked_fill)")


def discarded_results(log: RecordingLog, graph: Graph) -> Iterator[Report]:
    """A report for each statement that only computes a new form of a tensor, whose old form is then used."""
    is_dropped: dict[int | None, bool] = {None: False}  # by expression
    candidates: dict[int, list[Op]] = {}
    for index, op in enumerate(graph.ops):
        if op.expression not in is_dropped and op.phase == "forward":
            place = _users_instruction(log.ops[index])
            is_dropped[op.expression] = place is not None and place[1] in _dropping_instructions(place[0].code.code)
            if is_dropped[op.expression] and (run := _single_function(log, graph, index)):
                candidates[index] = run
    for index, run in candidates.items():
        if advice := _advice(graph, run, index, is_dropped):
            call, site = graph.calls[run[0].call], run[0].user_site
            name, line = call.module if call.kind == "module" else call.name, f" ({graph.sites[site or 0]})"
            message = (
                f"`{name}`{line} returns a new tensor, which is thrown away, and the code goes on with the unchanged "
                f"one. {advice}"
            )
            yield report_at(graph, index, message, run[-1].name)


def _single_function(log: RecordingLog, graph: Graph, first: int) -> list[Op]:
    """The operators of the expression that begins at `first`, if it is one of torch's functions and writes nothing."""
    place, run = _users_instruction(log.ops[first]), []
    for index in range(first, min(first + _MOST_OPERATORS, len(graph.ops))):
        if _users_instruction(log.ops[index]) != place:
            break
        if not graph.ops[index].internal:
            run.append(graph.ops[index])
    made = {value for op in run for value in op.outputs}
    is_single = all(op.call == run[0].call and op.site == op.user_site and made.issuperset(op.writes) for op in run)
    return run if run and is_single and run[-1].outputs and not _NEVER_IN_PLACE.match(run[-1].name) else []


def _advice(graph: Graph, run: list[Op], first: int, is_dropped: dict[int | None, bool]) -> str | None:
    """What to do, if the code goes on with the tensor that these operators were given."""
    values, made = graph.values, {value for op in run for value in op.outputs}
    given = [values[value] for op in run for value in op.inputs if value not in made]
    if not given or (values[run[-1].outputs[0]].shape == () and given[0].shape != ()):  # nobody reduces in place
        return None
    storage, weights = given[0].storage, {value.storage for value in values if value.role == "parameter"}
    if storage in weights:
        return "Use the in-place form, under `no_grad`." if _UPDATES.match(run[-1].name) else None
    if any(value.storage in weights for value in given):  # a layer whose result is dropped is `no_gradient`
        return None
    later = (op for op in graph.ops[first:] if op.expression != run[0].expression and not op.internal)
    users = [op for op in later if op.phase != "backward" and any(values[x].storage == storage for x in op.inputs)]
    if any(
        op.name == run[-1].name and op.attributes == run[-1].attributes for op in users[:1]
    ):  # the line only tried it out
        return None
    returned = (x for call in enclosing_calls(graph.calls, run[0].call) for x in graph.calls[call].outputs)
    roots = (x for call in graph.calls if call.action == "backward" and call.start > first for x in call.inputs)
    is_result = any(x is not None and values[x] is given[0] for x in (*returned, *roots))
    is_used = any(not is_dropped.get(op.expression) or graph.calls[op.call].module for op in users)
    return "Assign the result." if is_used or is_result else None


def _users_instruction(record: OpRecord) -> tuple[FrameRecord, int] | None:
    """The innermost frame of the user's code, and its instruction."""
    frame = next((frame for frame in enclosing_frames(record.frame) if frame.code.origin == "user"), None)
    return None if frame is None else (frame, record.instruction_in(frame) or 0)


@functools.lru_cache(maxsize=256)
def _dropping_instructions(code: CodeType) -> frozenset[int]:
    """The offsets of the instructions, with their caches, that `POP_TOP` follows. `PRECALL` may do a call's work."""
    steps, offsets = list(dis.get_instructions(code)), set[int]()
    for at, step in enumerate(steps):
        if step.opname == "POP_TOP" and at > 1 and steps[at - 1].opname.startswith(("CALL", "BINARY_OP", "UNARY")):
            first = steps[at - 2] if steps[at - 2].opname == "PRECALL" else steps[at - 1]
            offsets.update(range(first.offset, step.offset))
    return frozenset(offsets)
