"""What a running IPython shell knows about its cells. Without one, nothing is known and nothing is imported."""

import ast
import functools
import linecache
import re
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from explorer.runtime.core.paths import Path

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MAGIC_PREFIX = re.compile(r"\A\s*%%.*|^([ \t]*)%(?:time|trace)(?: +--\S+)* +", re.MULTILINE)
_TIMED = re.compile(r"^%%time\b.*\n(?:[ \t]*\n)*((?s:.*))|%time +(.*)", re.MULTILINE)
_parts: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()  # by shell and file name


def shell() -> Any:
    """The running shell, or None."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def cell_number(filename: str) -> int | None:
    """The execution count of the cell that was compiled under `filename`."""
    running = shell()
    if running is None:
        return None
    if not hasattr(running.compile, "format_code_name"):
        return _number_in_ipython_7(running, filename)
    if not (described := running.compile.format_code_name(filename)):
        return None
    number = int(described[1][3:-1])
    # IPython 9 gives the next cell's number to the inside of `%%capture`.
    previous = "".join(running.history_manager.input_hist_raw[number - 1 : number])
    if previous.lstrip().startswith("%%capture") and not _has_text(running, number, filename):
        return number - _has_text(running, number - 1, filename)
    return number


def _number_in_ipython_7(running: Any, filename: str) -> int | None:
    """IPython 7 does not map files to cells, and a kernel names each file after its text. Search the cells for that."""
    if filename not in getattr(linecache, "_ipython_cache", ()):
        return None
    if numbered := re.match(r"<ipython-input-(\d+)-", filename):
        return int(numbered[1])
    part_of = _parts.get(running, {}).get(filename)
    later = range(len(running.history_manager.input_hist_raw) - 1, part_of or 0, -1)
    return next((number for number in later if _has_text(running, number, filename)), part_of)


def _has_text(running: Any, number: int, filename: str) -> bool:
    """Whether a cell, or the cell that its `%%capture` ran, is what was compiled under `filename`."""
    history = running.history_manager
    if not 0 < number < len(history.input_hist_raw):
        return False
    header, _, body = history.input_hist_raw[number].lstrip().partition("\n")
    text = running.transform_cell(body) if header.startswith("%%capture") else history.input_hist_parsed[number]
    return bool(text.rstrip().splitlines() == "".join(linecache.getlines(filename)).rstrip().splitlines())


class TimedCode(NamedTuple):
    """The part of a cell that `%time` or `%%time` ran."""

    cell: int
    lines_before: int
    lines: list[str]


def timed_code(filename: str) -> Iterator[TimedCode]:
    """What code with this file name may have been compiled from, latest first. IPython keeps no source for it."""
    if filename not in ("<timed exec>", "<timed eval>") or (running := shell()) is None:
        return
    for number, cell in reversed(list(enumerate(running.history_manager.input_hist_raw))):
        for found in _TIMED.finditer(cell):
            part = found.lastindex or 0
            lines = running.transform_cell(found[part]).splitlines(keepends=True)
            yield TimedCode(number, cell.count("\n", 0, found.start(part)), lines)


def register_part(source: str) -> str:
    """The file name under which to compile a part of the running cell, so that its text and its cell can be found."""
    running = shell()
    number = running_cell(running.user_global_ns) or 0
    filename: str = running.compile.cache(source, number)
    _parts.setdefault(running, {})[filename] = number
    return filename


def names_bound_to(thing: object) -> set[str]:
    """The notebook's variables that are bound to an object, apart from IPython's own for past outputs."""
    names = running.user_ns.items() if (running := shell()) else ()
    return {name for name, value in names if value is thing and not name.startswith("_")}


def running_cell(namespace: dict[str, Any]) -> int | None:
    """The number of the latest cell, if `namespace` is the notebook's."""
    running = shell()
    return len(running.history_manager.input_hist_raw) - 1 if running and running.user_global_ns is namespace else None


def last_binding(name: str, cell: int, line: int) -> int | None:
    """The number of the last cell to bind `name` before `line` of `cell`."""
    running = shell()
    history = running.history_manager.input_hist_raw
    for number in range(min(cell, len(history) - 1), 0, -1):
        if name in history[number]:
            bound = _bindings(running, history[number]).get(name)
            if bound is not None and (number < cell or bound < line):
                return number
    return None


@functools.lru_cache(maxsize=512)
def _bindings(running: Any, cell: str) -> dict[str, int]:
    """The first line on which a cell binds each name."""
    try:
        tree = ast.parse(running.transform_cell(_MAGIC_PREFIX.sub(lambda found: found[1] or "", cell)))
    except (SyntaxError, ValueError):
        return {}
    return {name: line for name, line, stored in reversed(list(name_uses(tree))) if stored}


def name_uses(node: ast.AST) -> Iterator[tuple[str, int, bool]]:
    """Each load and store of a name in a cell's own scope, in the order they happen: (name, line, is a store)."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Name(id=name):
            yield name, node.lineno, not isinstance(node.ctx, ast.Load)
        case ast.alias():
            yield (node.asname or node.name).partition(".")[0], node.lineno, True
        case ast.AugAssign(target=ast.Name(id=name)):
            yield name, node.lineno, False
            children.reverse()
        case ast.Assign() | ast.AnnAssign() | ast.NamedExpr():
            children.reverse()
        case ast.For() | ast.AsyncFor():
            children[:2] = node.iter, node.target
        case ast.Lambda():
            children = []
    if isinstance(node, _SCOPES):
        yield node.name, node.lineno, True
        return
    uses = [use for child in children for use in name_uses(child)]
    if isinstance(node, _COMPREHENSIONS):
        own = {name for loop in node.generators for name, _, _ in name_uses(loop.target)}
        uses = [use for use in uses if use[0] not in own]
    yield from uses


def paths_read(cell: ast.AST) -> tuple[Path, ...]:
    """The paths to what a cell reads from the notebook: variables, and parts of them such as `cfg.lr`."""
    first_uses: dict[str, bool] = {}
    for name, _, stored in name_uses(cell):
        first_uses.setdefault(name, stored)

    def path(node: ast.AST) -> Path | None:
        match node:
            case ast.Name(id=name) if first_uses.get(name) is False:
                return Path(None, "variable", name)
            case ast.Attribute(value=owner, attr=key, ctx=ast.Load()) if parent := path(owner):
                return Path(parent, "attribute", key)
            case ast.Subscript(owner, ast.Constant(str() | int() as key), ast.Load()) if parent := path(owner):
                return Path(parent, "item", key)
        return None

    nodes = sorted((node for node in ast.walk(cell) if isinstance(node, ast.expr)), key=_start_of)
    return tuple(dict.fromkeys(filter(None, map(path, nodes))))


def _start_of(node: ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset
