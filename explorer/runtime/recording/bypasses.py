"""Data that moves without an operator, so that the dispatch mode does not see it.

`torch.tensor([a, b])`, `tolist`, `apply_` and DLPack read and write tensors directly. Values and replay would be
silently wrong past them, so the recorder notes the signs of each.
"""

import ast
import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from explorer.runtime.core.paths import follow, stored_attribute
from explorer.runtime.core.scope import variables_of
from explorer.runtime.core.source import source_of
from explorer.runtime.recording.records import Bypass

_READERS = frozenset({"tolist"})
_WRITERS = frozenset({"apply_", "map_", "map2_", "from_dlpack", "to_dlpack"})  # DLPack shares writable memory
_BYPASSING = _READERS | _WRITERS
_MOST_NESTED = 16  # members of a list or dict that are searched for nested tensors
# These attributes and functions read either no data, or read it by an operator whose result a replay compares.
_NO_DATA = frozenset(
    {"shape", "ndim", "dtype", "device", "size", "dim", "numel", "item", "len", "int", "float", "bool"}
)


def bypasses_in(code: CodeType) -> Iterator[Bypass]:
    """The bypasses in a function, and in the comprehensions and lambdas inside it."""
    if not _BYPASSING.isdisjoint(code.co_names):
        steps = list(dis.get_instructions(code))
        for index, step in enumerate(steps):
            if not (step.opcode in dis.hasname and step.opname.startswith("LOAD") and step.argval in _BYPASSING):
                continue
            if step.argval in _WRITERS:
                yield Bypass(step.argval, True, code, step.offset)
            else:  # a replay follows what becomes of the call's result
                call = next((later for later in steps[index:] if later.opname.startswith("CALL")), step)
                yield Bypass(step.argval, False, code, call.offset)
    for constant in code.co_consts:
        if type(constant) is CodeType and constant.co_name.startswith("<"):
            yield from bypasses_in(constant)


def is_built_from_tensors(frame: FrameType, instruction: int, last_operator: int | None) -> bool:
    """Whether the tensor that `frame` builds at `instruction`, as by `torch.tensor`, may hold other tensors' numbers.

    `last_operator` is the instruction that ran the previous operator, if that was in this frame.
    """
    source = source_of(frame.f_code)
    match source.expression(instruction).node:
        case ast.Call(args=args, keywords=keywords):
            data = [*args, *(keyword.value for keyword in keywords if keyword.arg in ("data", "obj"))]
        case ast.Subscript(slice=index):  # a tensor that is the index itself is passed on as a tensor
            data = [node for node in ast.walk(index) if isinstance(node, ast.List | ast.ListComp)]
        case _:
            return _loads_a_tensor(frame, instruction)
    ran_inside = last_operator is not None and _is_part_of(source.position(last_operator), source.position(instruction))
    if ran_inside and any(map(_has_call, data)):  # a call among the arguments has just run an operator
        return True
    variables = variables_of(frame)
    return any(_holds_tensor(value) for node in data for value in _values_read(node, variables, frame.f_globals))


def _loads_a_tensor(frame: FrameType, instruction: int) -> bool:
    """For code without source: whether a call's arguments load a tensor variable, other than for its shape."""
    source, variables = source_of(frame.f_code), variables_of(frame)
    if "CALL" not in dis.opname[frame.f_code.co_code[instruction]]:
        return False
    return any(
        _holds_tensor(variables.get(name, frame.f_globals.get(name)))
        for offset, names in _variables_loaded(frame.f_code)
        if offset < instruction and _is_part_of(source.position(offset), source.position(instruction))
        for name in names
    )


@functools.lru_cache(maxsize=64)
def _variables_loaded(code: CodeType) -> list[tuple[int, tuple[str, ...]]]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return [
        (step.offset, step.argval if isinstance(step.argval, tuple) else (step.argval,))
        for step, following in itertools.pairwise(steps)
        if step.opname.startswith(("LOAD_NAME", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF"))
        if not (following.opcode in dis.hasname and following.argval in _NO_DATA)
    ]


def _is_part_of(inner: tuple[int | None, ...], outer: tuple[int | None, ...]) -> bool:
    """Whether one span of source lies inside another. Each is its first line, last line, first and last column."""
    return inner != outer and _start(outer) <= _start(inner) and _end(inner) <= _end(outer)


def _start(position: tuple[int | None, ...]) -> tuple[int, int]:
    return position[0] or 0, position[2] or 0


def _end(position: tuple[int | None, ...]) -> tuple[int, int]:
    return position[1] or 0, position[3] or 0


def _is_no_data(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(attr=name) | ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
            return name in _NO_DATA
    return False


def _has_call(node: ast.AST) -> bool:
    return not _is_no_data(node) and (isinstance(node, ast.Call) or any(map(_has_call, ast.iter_child_nodes(node))))


def _values_read(node: ast.AST, variables: dict[str, Any], global_variables: dict[str, Any]) -> Iterator[Any]:
    """The objects whose data an expression may read, as far as they can be had without running any code."""
    if _is_no_data(node):
        return
    if isinstance(node, ast.Name):
        yield variables[node.id] if node.id in variables else global_variables.get(node.id)
    elif isinstance(node, ast.Attribute):
        for owner in _values_read(node.value, variables, global_variables):
            is_method = issubclass(type(owner), torch.Tensor | list | dict)
            yield owner if is_method else stored_attribute(owner, node.attr)
    elif isinstance(node, ast.Subscript):
        index = node.slice
        keys = (
            [index.value] if isinstance(index, ast.Constant) else list(_values_read(index, variables, global_variables))
        )
        is_exact = isinstance(index, ast.Constant | ast.Name) and type(keys[0]) in (int, str)
        for owner in _values_read(node.value, variables, global_variables):
            try:
                yield follow(owner, "item", keys[0]) if is_exact else owner
            except (LookupError, AttributeError, TypeError):  # no plain container, such as a tensor
                yield owner
    else:
        for child in ast.iter_child_nodes(node):
            yield from _values_read(child, variables, global_variables)


def _holds_tensor(value: Any, depth: int = 3) -> bool:
    if issubclass(type(value), torch.Tensor):
        return True
    if not depth or type(value) not in (list, tuple, dict):
        return False
    members = value.values() if type(value) is dict else value
    kinds = set(map(type, itertools.islice(members, 256)))
    if any(issubclass(kind, torch.Tensor) for kind in kinds):
        return True
    is_nested = not kinds.isdisjoint((list, tuple, dict))
    return is_nested and any(_holds_tensor(member, depth - 1) for member in itertools.islice(members, _MOST_NESTED))
