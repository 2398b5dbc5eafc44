"""Where the traced code's exception came from, and the tensors that were in play."""

import ast
import inspect
from types import FrameType, TracebackType

import torch

from explorer.runtime._torch.frames import node_running_in
from explorer.runtime.core.arguments import tensors_in
from explorer.runtime.core.paths import stored_attribute
from explorer.runtime.core.scope import variables_of
from explorer.runtime.core.source import RUNTIME, dotted, origin_of, source_of
from explorer.runtime.recording.frames import FrameTracker
from explorer.runtime.recording.inputs import InputTracker
from explorer.runtime.recording.records import ErrorRecord, FrameRecord, OpRecord


def _traceback_entries(traceback: TracebackType | None) -> list[TracebackType]:
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def _is_ours(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_filename.startswith(RUNTIME)


def hide_our_frames(error: BaseException) -> None:
    """Take the recorder's frames out of a traceback. An interrupt can land in any of them."""
    entries = [entry for entry in _traceback_entries(error.__traceback__) if not _is_ours(entry)]
    for entry, following in zip(entries, [*entries[1:], None], strict=False):
        entry.tb_next = following


def locate_failure(
    error: ErrorRecord, traceback: TracebackType | None, ops: list[OpRecord], frames: FrameTracker, inputs: InputTracker
) -> None:
    """Fill in the frame that an exception came from, and the tensors that were in play there."""
    trail: list[tuple[FrameType, int]] = []
    for entry in _traceback_entries(traceback):
        if not _is_ours(entry):
            trail.append((entry.tb_frame, entry.tb_lasti))
        elif any(origin_of(frame.f_code.co_filename) != "machinery" for frame, _ in trail):
            break  # from here on the recorder was running. Our frames above the user's code only launch a script
    followed = frames.follow(trail)
    for frame, record, instruction in followed:
        error.frame, error.instruction = record, instruction
        if (node := node_running_in(frame)) is not None:
            error.node = node
        if record.code.kind == "module":
            variables = variables_of(frame)
            error.module_inputs[record] = inputs.ids_in((variables.get("args"), variables.get("kwargs")), record)
    if error.op is not None or not followed:
        return
    # No operator raised: torch makes many checks before any operator runs. The operands are then found in the source.
    last = max((index for index, (_, record, _) in enumerate(followed) if record.code.origin != "torch"), default=0)
    frame, record, instruction = followed[last]
    if last + 1 < len(followed):  # one of torch's Python functions, whose own arguments are at hand
        callee = followed[last + 1][0]
        variables = variables_of(callee)
        error.operands = inputs.ids_in([variables.get(name) for name in _parameters(callee)], record)
        return
    for operand in _operands(source_of(frame.f_code).expression(instruction).node):
        named = _tensors_named(frame, operand)
        error.operands += inputs.ids_in(named, record) if named else _result_of(ops, record, instruction, operand)


def _parameters(frame: FrameType) -> list[str]:
    arguments = inspect.getargs(frame.f_code)
    return [*arguments.args, *filter(None, (arguments.varargs, arguments.varkw))]


def _operands(node: ast.AST | None) -> list[ast.expr]:
    """The expressions whose values a call or an operator is given."""
    match node:
        case ast.Call(func=function, args=args, keywords=keywords):
            receiver = [function.value] if isinstance(function, ast.Attribute) else []
            given = [*receiver, *args, *(keyword.value for keyword in keywords)]
        case ast.BinOp() | ast.Compare() | ast.Subscript() | ast.AugAssign():
            given = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        case _:
            given = []
    return [part for each in given for part in (each.elts if isinstance(each, ast.List | ast.Tuple) else [each])]


def _tensors_named(frame: FrameType, operand: ast.expr) -> list[torch.Tensor]:
    """The tensors that an operand is, if it is a name or a chain of attributes."""
    first, *rest = (dotted(operand) or "").split(".")
    value = {**frame.f_globals, **variables_of(frame)}.get(first)
    for name in rest:
        value = stored_attribute(value, name)
    return tensors_in(value, 1)[:8]


def _result_of(ops: list[OpRecord], frame: FrameRecord, failing: int, operand: ast.expr) -> tuple[int, ...]:
    """The result of the last operator that the expression `operand` ran before the failing instruction."""
    source, wanted = source_of(frame.code.code), ast.dump(operand)
    for op in reversed(ops):
        if (instruction := op.instruction_in(frame)) is None or instruction > failing:
            break
        node = source.expression(instruction).node
        if node is not None and ast.dump(node) == wanted and not op.details.internal:
            return op.outputs[:1]
    return ()
