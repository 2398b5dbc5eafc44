"""From code and an instruction to a file, a line and the words that the user wrote."""

import ast
import contextlib
import dis
import functools
import itertools
import linecache
import os
import re
import sysconfig
import textwrap
import tokenize
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Literal, NamedTuple

import torch

from explorer.graph.model import Site
from explorer.runtime.core import notebook

Origin = Literal["torch", "machinery", "library", "user"]

_TORCH = os.path.dirname(torch.__file__) + os.sep
PACKAGE = str(Path(__file__).parents[2]) + os.sep
RUNTIME = PACKAGE + "runtime"  # frames here are the recorder's own
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_SHELLS = re.compile(r"(IPython|ipykernel|tornado|traitlets|decorator|google[/\\]colab)\b")
_HOME = re.compile(r"^(?:/home|/Users|[A-Za-z]:\\Users)[/\\][^/\\]+")
_SYMBOLS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
    ast.MatMult: "@", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>",
    ast.USub: "-", ast.UAdd: "+", ast.Invert: "~", ast.Not: "not", ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<",
    ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.In: "in", ast.NotIn: "not in",
}  # fmt: skip
_LOOPING = {"GET_ITER": "iter", "FOR_ITER": "next"}
_LONGEST, _MOST_LINES = 200, 12
_VARIABLE_ACCESS = re.compile(r"(LOAD|STORE)_(NAME|GLOBAL|DEREF|FAST|FAST_CHECK|FAST_BORROW)")
_WORD = re.compile(rb"[\w\x80-\xff]+")


@functools.cache
def origin_of(filename: str) -> Origin:
    """Whose code a file holds."""
    if filename.startswith(_TORCH) or filename.startswith("<eval_with_key>"):
        return "torch"
    if filename.startswith((PACKAGE, "<frozen ", "<decorator-gen-")):
        return "machinery"
    if installed := _INSTALLED.match(filename):
        return "machinery" if _SHELLS.match(filename, installed.end()) else "library"
    return "machinery" if filename.startswith(_STANDARD) else "user"


def short_name(filename: str) -> str:
    """A file's name as tables show it: a cell's number, or a path that gives no home folder away."""
    if (cell := notebook.cell_number(filename)) is not None:
        return f"cell {cell}"
    home = os.path.expanduser("~").rstrip(os.sep)
    filename = _INSTALLED.sub("", filename).removeprefix(_STANDARD)
    if home and filename.startswith(home + os.sep):
        return "~" + filename[len(home) :]
    return _HOME.sub("~", filename)


def site_at(filename: str, line: int) -> Site:
    """A line of a file for which there is no code to compare the text with."""
    lines = linecache.getlines(filename)[line - 1 : line - 1 + _MOST_LINES]
    return Site(short_name(filename), line, _continued(lines) if lines else "")


class Expression(NamedTuple):
    """What one instruction evaluates."""

    site: Site | None
    node: ast.AST | None  # None without source
    label: str | None  # F.gelu, @, x.view
    attributes: frozenset[str] = frozenset()  # all that it mentions


class Source:
    """One function's source, as far as it can be found. A file that no longer matches the bytecode is ignored."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self._positions = list(code.co_positions())
        self._found = linecache.getlines(code.co_filename)
        self._file = short_name(code.co_filename)
        self._lines_before = 0  # in its cell, if `%%time` ran only a part of that
        self._expressions: dict[int, Expression] = {}
        self._statements: dict[int, tuple[Site, str] | None] = {}

    @functools.cached_property
    def _text(self) -> "_Text":
        for cell, lines_before, lines in notebook.timed_code(self.code.co_filename):
            if (text := _align(self.code, lines)).lines and len(lines) >= max(at[0] or 0 for at in self._positions):
                self._file, self._lines_before = f"cell {cell}", lines_before
                return text
        return _align(self.code, self._found)

    def expression(self, instruction: int) -> Expression:
        """The expression that an instruction belongs to."""
        if instruction not in self._expressions:
            self._expressions[instruction] = self._read(instruction)
        return self._expressions[instruction]

    def statement(self, instruction: int) -> tuple[Site, str] | None:
        """The first line and the text of the innermost statement around an instruction."""
        if instruction not in self._statements:
            line, found = self.position(instruction)[0], None
            if line is not None:
                around = self.statements_around(instruction)
                site = self.site(around[-1].lineno if around else line)
                text = ast.unparse(around[-1]).partition("\n")[0][:_LONGEST] if around else f"line {line}"
                found = site, text
            self._statements[instruction] = found
        return self._statements[instruction]

    def statements(self) -> list[ast.stmt]:
        """The statements of the function's file, each after those around it."""
        return _statements(tuple(self._text.lines))

    def statements_around(self, instruction: int) -> list[ast.stmt]:
        """The statements that contain an instruction, outermost first."""
        line, _, column, _ = self.position(instruction)
        at = line or 0, column or 0
        return [
            node
            for node in self.statements()
            if (node.lineno, node.col_offset) <= at < (node.end_lineno or 0, node.end_col_offset or 0)
        ]

    def with_statement(self, instruction: int) -> ast.With | None:
        """The `with` statement whose context manager an instruction enters."""
        around = self.statements_around(instruction)
        return around[-1] if around and isinstance(around[-1], ast.With) else None

    @functools.cached_property
    def globals_read(self) -> tuple[str, ...]:
        """The global names that the function loads."""
        loads = (step.argval for step in dis.get_instructions(self.code) if step.opname == "LOAD_GLOBAL")
        return tuple(dict.fromkeys(loads))

    @functools.cached_property
    def _name_uses(self) -> list[tuple[int, str, bool]]:
        named = (*dis.hasname, *dis.haslocal, *dis.hasfree)
        return [
            (step.offset, name, step.opname.startswith("STORE") and (position == 0 or "LOAD" not in step.opname))
            for step in dis.get_instructions(self.code)
            if step.opcode in named and not step.opname.endswith(("_ATTR", "_METHOD"))
            for position, name in enumerate(step.argval if isinstance(step.argval, tuple) else (step.argval,))
        ]

    def keeps_locals(self) -> bool:
        """Whether the function assigns the result of `locals()` to something."""
        steps = [step for step in dis.get_instructions(self.code) if step.opname not in ("PRECALL", "CALL")]
        return any(a.argval == "locals" and b.opname.startswith("STORE") for a, b in itertools.pairwise(steps))

    def names_after(self, instruction: int) -> dict[str, bool]:
        """The variables that the code mentions from an instruction on, and whether each is bound before it is read."""
        names: dict[str, bool] = {}
        for offset, name, stored in self._name_uses:
            if offset >= instruction:
                names.setdefault(name, stored)
        return names

    def position(self, instruction: int) -> tuple[int | None, int | None, int | None, int | None]:
        """An instruction's first and last line, and its first and last column in the source."""
        first, last, start, end = self._positions[instruction // 2] if instruction >= 0 else (None, None, None, None)
        if start is None or end is None:
            return first, last, None, None
        return first, last, start + self._text.indent, end + self._text.indent

    def site(self, line: int) -> Site:
        """One of the function's lines."""
        lines = self._text.lines
        text = _continued(lines[line - 1 : line - 1 + _MOST_LINES]) if 0 < line <= len(lines) else ""
        return Site(self._file, self._lines_before + line, text)

    def _read(self, instruction: int) -> Expression:
        first, last, start, end = self.position(instruction)
        if first is None:
            return Expression(None, None, None)
        node = None
        if last is not None and start is not None and end is not None and first not in self._text.misplaced:
            node = _parse(_cut(self._text.lines, first, last, start, end))
        operation = dis.opname[self.code.co_code[instruction]]
        label = _loop_label(_LOOPING[operation], node) if operation in _LOOPING else _label(node)
        if isinstance(node, ast.Subscript) and operation.startswith("STORE"):
            label = f"{label} ="
        attributes = (part.attr for part in ast.walk(node or ast.Pass()) if isinstance(part, ast.Attribute))
        return Expression(self.site(first), node, label, frozenset(attributes))


@functools.lru_cache(maxsize=2048)
def _source(code: CodeType, identity: int) -> Source:
    return Source(code)


def source_of(code: CodeType) -> Source:
    """A function's source. Code objects compare equal across files, so the cache goes by identity too."""
    return _source(code, id(code))


class _Text(NamedTuple):
    """The lines of a function's file, and how the code's positions apply to them."""

    lines: list[str]
    indent: int = 0  # columns that were taken off before compiling, as marimo does with a cell
    misplaced: frozenset[int] = frozenset()  # lines whose columns cannot be used


def _align(code: CodeType, lines: list[str]) -> _Text:
    """Match a file's text with compiled code. It has no lines if the file was edited since, or is not the source."""
    steps = list(dis.get_instructions(code)) if lines else []
    # Python 3.11 gives wrong columns inside some f-strings, which says nothing about the rest of the function.
    formats = (step.positions for step in steps if step.opname == "FORMAT_VALUE" and step.positions)
    f_strings = {line for at in formats for line in range(at.lineno or 0, (at.end_lineno or 0) + 1)}
    used = (lines[line - 1] for _, _, line in code.co_lines() if line and line <= len(lines))
    deepest = max((len(line) - len(line.lstrip()) for line in used), default=0)
    for indent in range(deepest + 1):
        misplaced = set()
        for line in _disagreements(steps, lines, indent):
            if line not in f_strings:
                break
            misplaced.add(line)
        else:
            return _Text(lines, indent, frozenset(misplaced))
    return _Text([])


def _disagreements(steps: list[dis.Instruction], lines: list[str], indent: int) -> Iterator[int]:
    """The lines that do not hold the variable, attribute, operator or number that an instruction places there.

    Code that the compiler or a tool such as pytest has added borrows the position of other code. It is
    known by a width that is not its name's, or by sharing its position with the instruction before.
    """
    before = None
    for step in steps:
        at, previous = step.positions, before
        if step.opname not in ("EXTENDED_ARG", "PUSH_NULL"):
            before = at
        if not at or not at.lineno or not at.end_lineno or at.col_offset is None or not at.end_col_offset:
            continue
        start, end, name = at.col_offset + indent, at.end_col_offset + indent, step.argval
        if _VARIABLE_ACCESS.fullmatch(step.opname):
            fits = at.lineno == at.end_lineno and end - start == len(name.encode())
            is_added = not fits or at == previous or not name.isidentifier() or name.startswith("__")
            agrees = is_added or _is_name_at(lines, at.end_lineno, end, name)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            is_added = previous is None or previous[1::2] == at[1::2]  # a method's call may move the start
            agrees = is_added or _is_name_at(lines, at.end_lineno, end, name)
        elif step.opname == "BINARY_OP" and step.argrepr != "[]" and at != previous:
            agrees = _label(_parse(_cut(lines, at.lineno, at.end_lineno, start, end))) == step.argrepr
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(name) in (int, float) and at != previous:
            text = _cut(lines, at.lineno, at.end_lineno, start, end)
            agrees = not text.replace(".", "", 1).isdecimal() or float(text) == float(str(name))
        else:
            continue
        if not agrees:
            yield at.end_lineno


def _is_name_at(lines: list[str], line: int, end: int, name: str) -> bool:
    """Whether the whole word that ends at a column is `name`, before Python normalised it or made it private."""
    words = _WORD.finditer(lines[line - 1].encode() if line <= len(lines) else b"")
    word = next((unicodedata.normalize("NFKC", found[0].decode()) for found in words if found.end() == end), "")
    return word == name or (word.startswith("__") and name.endswith(word))


def _continued(lines: list[str]) -> str:
    """The first of these lines, and the further ones that it takes to close the brackets that it opens."""
    depth, count = 0, 1
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(iter([lines[0].lstrip(), *lines[1:], ""]).__next__):
            if token.type == tokenize.OP:
                depth += (token.string in "([{") - (token.string in ")]}")
            count = token.start[0]
            if depth <= 0 and token.type in (tokenize.NL, tokenize.NEWLINE):
                break
    return "\n".join(line[:_LONGEST] for line in textwrap.dedent("".join(lines[:count])).strip().split("\n"))


def _cut(lines: list[str], first: int, last: int, start: int, end: int) -> str:
    """The text between two places. Columns count bytes."""
    *upper, lowest = [line.encode() for line in lines[first - 1 : last]] or [b""]
    return b"".join([*upper, lowest[:end]])[start:].decode(errors="replace")


def _parse(text: str) -> ast.AST | None:
    for candidate in (f"({text}\n)", text) if text else ():
        try:
            node = ast.parse(candidate).body[0]
        except (SyntaxError, ValueError, IndexError):
            continue
        return node.value if isinstance(node, ast.Expr) else node
    return None


@functools.lru_cache(maxsize=16)
def _statements(lines: tuple[str, ...]) -> list[ast.stmt]:
    """A file's statements, each after those around it."""
    try:
        return [node for node in ast.walk(ast.parse("".join(lines))) if isinstance(node, ast.stmt)]
    except (SyntaxError, ValueError):
        return []


def dotted(node: ast.AST | None) -> str | None:
    """The text of a name or a chain of attributes on one."""
    if isinstance(node, ast.Attribute):
        base = dotted(node.value)
        return base and f"{base}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _loop_label(builtin: str, node: ast.AST | None) -> str:
    """What a `for` does to its iterable: `next(loader)`, also where that is `enumerate(tqdm(loader))`."""
    iterable = node.iter if isinstance(node, ast.For) else node
    while isinstance(iterable, ast.Call) and iterable.args:
        iterable = iterable.args[0]
    return f"{builtin}({dotted(iterable) or '…'})"


def _label(node: ast.AST | None) -> str | None:
    match node:
        case ast.Call(func=ast.Attribute() | ast.Name() as function):
            return dotted(function) or _label(function)
        case ast.Call(func=ast.Call() as maker) if _label(maker) != "getattr":  # `vmap(f)(x)`
            return _label(maker)
        case ast.Attribute(attr=name):
            return f".{name}"
        case ast.BinOp(op=symbol) | ast.UnaryOp(op=symbol) | ast.Compare(ops=[symbol, *_]):
            return _SYMBOLS.get(type(symbol))
        case ast.AugAssign(op=symbol):
            return f"{_SYMBOLS[type(symbol)]}="
        case ast.Subscript(value=base):
            return f"{dotted(base) or ''}[…]"
    return None
