"""What the code does with a value that Python read from a tensor, as far as its source shows."""

import ast
from collections.abc import Collection, Iterator, Sequence
from types import CodeType
from typing import Literal

from explorer.runtime.core.source import source_of

ReadUse = Literal["logged", "decides", "unknown"]

# Calls that turn a value into another Python value, or store it in a list or a log.
_HARMLESS = frozenset({
    "print", "float", "int", "str", "repr", "round", "abs", "min", "max", "sum", "len", "format", "item", "numpy",
    "tolist", "cpu", "detach", "append", "extend", "write", "log", "debug", "info", "warning", "add_scalar",
    "set_description", "set_postfix", "plot", "hist", "imshow",
})  # fmt: skip


def use_of(
    code: CodeType, instruction: int, results: Collection[str] = (), block_line: int = 0, shared: Collection[str] = ()
) -> ReadUse:
    """Follow the value of an instruction through the variables of its function.

    It `decides` if it reaches a test or one of the variables in `results`, and is `logged` if it provably goes nowhere
    but into Python variables and logs. For the traced block itself, `block_line` is the line of its `with`, and
    `shared` are the variables that other functions may read.
    """
    source = source_of(code)
    around = source.statements_around(instruction)
    if not around:
        return "unknown"
    statements = _statements_to_follow(code, around, block_line)
    _, last_line, _, last_column = source.position(instruction)
    expressions = (node for node in _own_nodes(around[-1]) if isinstance(node, ast.expr))
    read = next((n for n in expressions if (n.end_lineno, n.end_col_offset) == (last_line, last_column)), None)
    declared = {name for node in statements if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    visible_outside = {*declared, *shared}
    tainted: set[str] = set()  # the variables that the value has reached
    while True:  # a loop may carry the value back to an earlier statement
        count, may_escape = len(tainted), read is None
        for statement in statements:
            carrying = [node for node in _own_nodes(statement) if _carries(node, read, tainted)]
            if not carrying and statement is not around[-1]:
                continue
            if not isinstance(statement, ast.Expr | ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return):
                return "decides"
            tainted.update(_receivers(statement))
            if any(isinstance(node, ast.IfExp | ast.BoolOp) for node in carrying) or not tainted.isdisjoint(results):
                return "decides"
            calls = (node.func for node in carrying if isinstance(node, ast.Call))
            may_escape |= _escapes(statement, is_block=block_line > 0) or not tainted.isdisjoint(visible_outside)
            may_escape |= any(_last_name(call) not in _HARMLESS for call in calls)
        if len(tainted) == count:
            return "unknown" if may_escape else "logged"


def _statements_to_follow(code: CodeType, around: Sequence[ast.stmt], block_line: int) -> list[ast.stmt]:
    """All statements of the traced `with` block, or else of the innermost function among those `around` a read."""
    if blocks := [node for node in around if isinstance(node, ast.With) and node.lineno == block_line]:
        return [node for node in ast.walk(blocks[0]) if isinstance(node, ast.stmt)]
    functions = [node for node in around if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    inside = ast.walk(functions[-1]) if functions else source_of(code).statements()
    return [node for node in inside if isinstance(node, ast.stmt) and node not in functions]


def _escapes(statement: ast.stmt, *, is_block: bool) -> bool:
    """Whether a statement leaves its value where other code may find it. In the traced block, `append` only logs."""
    targets = _targets(statement, appends=not is_block)
    return isinstance(statement, ast.Return) or any(not isinstance(each, ast.Name | ast.Tuple) for each in targets)


def _targets(statement: ast.stmt, *, appends: bool) -> list[ast.AST]:
    """What a statement stores into. With `appends`, that includes `some.append`."""
    targets: list[ast.AST] = [*getattr(statement, "targets", ()), *filter(None, [getattr(statement, "target", None)])]
    for node in ast.walk(statement):
        if isinstance(node, ast.NamedExpr):
            targets.append(node.target)
        elif appends and isinstance(node, ast.Attribute) and node.attr in ("append", "extend"):
            targets.append(node)
    return targets


def _own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """A statement's nodes, without those of the statements inside it."""
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
            yield from ast.walk(child)


def _carries(node: ast.AST, read: ast.AST | None, names: set[str]) -> bool:
    return any(part is read or (isinstance(part, ast.Name) and part.id in names) for part in ast.walk(node))


def _last_name(function: ast.expr) -> str | None:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", None)


def _receivers(statement: ast.stmt) -> Iterator[str]:
    """The variables that a statement stores into."""
    for target in _targets(statement, appends=True):
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        yield from (node.id for node in ast.walk(target) if isinstance(node, ast.Name))
