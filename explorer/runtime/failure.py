"""Where the traced code's exception came from, and the tensors that were in play."""

import ast
from types import FrameType, TracebackType
from typing import Any

import msgspec
import torch

from explorer.runtime.arguments import tensors_in
from explorer.runtime.frames import Mark, variables_of
from explorer.runtime.identity import untransformed
from explorer.runtime.paths import attributes_of
from explorer.runtime.recorder import Recorder
from explorer.runtime.source import PACKAGE, dotted, source_of


class Raised(msgspec.Struct):
    """A `Failure` in the making."""

    type: str
    message: str
    op: int | None = None
    mark: Mark | None = None
    instruction: int = -1
    operands: tuple[int, ...] = ()  # what the failing expression mentions
    given: dict[Mark, tuple[int, ...]] = {}  # the arguments of the modules that it came through


def _entries(traceback: TracebackType | None) -> list[TracebackType]:
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def _is_ours(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_filename.startswith(PACKAGE + "runtime")


def hide_our_frames(error: BaseException) -> None:
    """Take the recorder's frames out of a traceback. An interrupt can land in any of them."""
    entries = [entry for entry in _entries(error.__traceback__) if not _is_ours(entry)]
    for entry, following in zip(entries, [*entries[1:], None], strict=False):
        entry.tb_next = following


def locate_failure(raised: Raised, recorder: Recorder, error: BaseException, traceback: TracebackType | None) -> None:
    """Fill in where the exception that ended a recording came from."""
    recorder.settle()
    causes = {id(error), id(error.__cause__)}
    if recorder.raised and recorder.raised[1] in causes and recorder.raised[0] == len(recorder.events) - 1:
        raised.op = recorder.raised[0]
    trail = []
    for entry in _entries(traceback):
        if _is_ours(entry):
            break
        trail.append((entry.tb_frame, entry.tb_lasti))
    marked = recorder.stack.follow(trail)
    if not marked or recorder.truncated:
        return

    def values(structure: Any, mark: Mark) -> tuple[int, ...]:
        return tuple(recorder.use(untransformed(tensor), mark).id for tensor in tensors_in(structure))

    for frame, mark, _ in marked:
        if mark.code.kind == "module":
            variables = variables_of(frame)
            raised.given[mark] = values((variables.get("args"), variables.get("kwargs")), mark)
    _, raised.mark, raised.instruction = marked[-1]
    if raised.op is None:  # many checks are made before the first operator, in Python or in a composite
        written = [step for step in marked if step[1].code.origin != "torch"] or marked
        frame, mark, instruction = written[-1]
        raised.operands = values(_mentioned(frame, instruction), mark)


def _mentioned(frame: FrameType, instruction: int) -> list[torch.Tensor]:
    """The tensors that an instruction's expression names, from left to right."""
    node = source_of(frame.f_code).expression(instruction).node
    variables = {**frame.f_globals, **variables_of(frame)}
    names = [part for part in ast.walk(node) if isinstance(part, ast.expr) and dotted(part)] if node else []
    found: dict[int, torch.Tensor] = {}
    for part in sorted(names, key=lambda part: (part.lineno, part.col_offset)):
        first, *rest = (dotted(part) or "").split(".")
        value = variables.get(first)
        for name in rest:
            stored = attributes_of(value)
            value = {**stored.get("_buffers", {}), **stored.get("_parameters", {}), **stored}.get(name)
        found |= {id(tensor): tensor for tensor in tensors_in(value, 1)[:8]}
    return list(found.values())
