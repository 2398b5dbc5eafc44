"""`%%trace`, `%trace` and `%explore`.

A cell magic is a function call, inside which top-level `await` cannot work and errors gain frames. So a cell that
starts with `%%trace` never becomes one: it is rewritten into a `with` block, which IPython runs as any other cell.
"""

import argparse
import ast
import inspect
import keyword
import os
import re
import shlex
import sys
from traceback import walk_stack
from types import CodeType, TracebackType
from typing import Any, NoReturn

import msgspec
import torch
from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display

from explorer.api import model_display, options
from explorer.api.model import Model
from explorer.api.recording import load as load_file
from explorer.api.trace import Trace
from explorer.graph.errors import ExplorerError
from explorer.graph.model import UNNAMED_CELL
from explorer.readers import programs
from explorer.runtime.core import notebook
from explorer.runtime.core.paths import Path
from explorer.runtime.recording.installation import interrupt_safe_exit
from explorer.widget import cells

_HEADER = re.compile(r"%%trace(?:\s+(.*))?", re.DOTALL)
_LEADING_OPTIONS = re.compile(r"""(?:--(?:keep|step|until|max-ops)[= ]\s*(?:'[^']*'|"[^"]*"|\S+)\s*|--[a-z]\S*\s*)*""")
_THIS_MODULE = "__import__('explorer.magics').magics"  # reaches this module without binding a name in the notebook

# IPython shows a cell's last expression only if it is at the top level. So the rewritten cell passes its value to
# `hold` inside the `with` block, and ends with a call of `release` after it.
_results: list[Any] = []
hold = _results.append


def release() -> Any:
    """The last expression's value, or None if the cell was stopped before it."""
    return _results.pop() if _results else None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")


class TracedCell:
    """Records a cell, names the trace and shows it."""

    def __init__(self, line: str, reads: object) -> None:
        """`reads` are the `Path`s of the variables that the cell reads, as plain lists that fit in its source."""
        parser = _Parser("%%trace", add_help=False, allow_abbrev=False)
        parser.add_argument("name", nargs="?")
        options.add_options(parser)
        try:
            self._args = parser.parse_args(shlex.split(line, comments=True))
            name = self._args.name
            if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
                parser.error(f"the trace's name must be a variable name, not {name!r}")
            if isinstance(taken := notebook.shell().user_ns.get(name), torch.nn.Module | torch.Tensor):
                parser.error(f"the trace would replace `{name}`, a {type(taken).__name__}. Give it another name")
            self._recording = options.start(self._args, name or UNNAMED_CELL, msgspec.convert(reads, list[Path]))
        except ValueError as error:
            parser.error(str(error))

    # `interrupt_safe_exit` needs `_is_entered` and `_abandon`.
    @property
    def _is_entered(self) -> bool:
        return self._recording._is_entered

    def _abandon(self) -> None:
        self._recording._abandon()

    def __enter__(self) -> None:
        try:
            self._trace = self._recording.__enter__()
        except ExplorerError as error:
            raise UsageError(str(error)) from None

    @interrupt_safe_exit
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        was_stopped = self._recording.__exit__(kind, error, traceback)
        if self._args.name:
            notebook.shell().user_ns[self._args.name] = self._trace
        if self._args.quiet:
            return was_stopped
        try:
            display(self._trace)
        except Exception as fault:  # a fault in the display must not replace the cell's own result or error
            print(f"The cell ran, but its trace cannot be shown: {fault!r}", file=sys.stderr)
        return was_stopped


def _wrap_in_with(line: str, body: list[ast.stmt], shows_assignment: bool = False) -> ast.Module:
    """`body` inside a `with TracedCell(...)`, followed by the value of its last expression."""
    reads = notebook.paths_read(ast.Module(body, []))
    header = f"with {_THIS_MODULE}.TracedCell({line!r}, {msgspec.to_builtins(reads)!r})"
    block, result = ast.parse(f"{header}: {_THIS_MODULE}.hold()\n{_THIS_MODULE}.release()").body
    for node in (*ast.walk(block), *ast.walk(result)):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
    assert isinstance(block, ast.With)
    futures = [node for node in body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    hold_call: Any = block.body[0]
    block.body = [node for node in body if node not in futures] or [ast.Pass()]
    match block.body[-1]:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AugAssign(target=ast.Name(id=name)) if shows_assignment:
            block.body.append(ast.Expr(ast.Name(name, ast.Load())))
    after: list[ast.stmt] = []
    if isinstance(last := block.body[-1], ast.Expr):
        hold_call.value.args = [last.value]
        block.body[-1] = hold_call
        after = [result]
    return ast.fix_missing_locations(ast.Module([*futures, block, *after], []))


@magics_class
class ExplorerMagics(Magics):
    """The magics, and the two rewriting steps behind `%%trace`."""

    shell: Any

    def mark_cell(self, lines: list[str]) -> list[str]:
        """Turn the `%%trace` line into a string, so that the cell is Python and its lines keep their numbers."""
        if not lines or not _HEADER.fullmatch(lines[0].rstrip()):
            return lines
        body = self._as_python("".join(lines[1:]))
        if all(line.strip()[:1] in ("", "#") for line in lines[1:]):
            body += "pass\n"  # `visit` leaves a cell alone that is only a string
        return [f"{lines[0].rstrip()!r}\n", *body.splitlines(keepends=True)]

    def visit(self, cell: Any) -> Any:
        """Put the rest of a marked cell inside a `with` block."""
        match cell.body:
            case [ast.Expr(ast.Constant(str(header))), *body] if body and (found := _HEADER.fullmatch(header)):
                body = self.visit(ast.Module(body, [])).body
                return _wrap_in_with(found[1] or "", body, self.shell.ast_node_interactivity == "last_expr_or_assign")
        return cell

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def trace(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
        """Run a cell or a statement once, unchanged, and show what it did as a graph.

            %%trace [name] [options]
            %trace [options] statement

        name         keep the Trace in this variable; `explorer.last()` gives it too
        --check      look for mistakes, with statistics and experiments
        --stats      record each tensor's range, mean and NaN count
        --keep GLOB  copy the tensors of matching modules to the host
        --time       time each line and operator, and count waits
        --compile    show where torch.compile breaks and recompiles
        --meta       trace from shapes alone, and change nothing
        --step N     record only step N, or with A-B those steps
        --stop       end the cell after them
        --until nan  stop at the first step whose loss or gradients are not finite, and show it
        --max-ops N  stop recording after N operators
        --quiet      show nothing
        """
        lines_before = 1
        if cell is None:
            flags = _LEADING_OPTIONS.match(line.strip())
            assert flags is not None
            line, cell = flags[0], line.strip()[flags.end() :]
            if not cell:
                raise UsageError("%trace needs a statement, as in `%trace model(batch)`. For a cell, use %%trace.")
            if _begins_with_a_name(cell):
                raise UsageError("%trace takes no name. Use `%%trace name` on a cell, or `explorer.last()` afterwards.")
            lines_before = self._calling_line() - 1
        try:
            *statements, last = self._compile(line, "\n" * lines_before + self._as_python(cell))
            for code in statements:
                eval(code, self.shell.user_global_ns, local_ns)
            return eval(last, self.shell.user_global_ns, local_ns)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # hides this frame
            raise

    @no_var_expand
    @needs_local_scope
    @line_magic
    def explore(self, line: str, local_ns: dict[str, Any] | None = None) -> Any:
        """Show a model without running it, or a trace, an exported program or a file.

        %explore model-or-trace-or-path [--trust]
        """
        text, trust = re.subn(r"(?:^|\s)--trust(?=\s|$)", "", line)
        if not (text := text.strip()):
            raise UsageError("%explore needs a model, a trace or a file, as in `%explore model`.")
        try:
            is_file = os.path.isfile(os.path.expanduser(text)) and not text.isidentifier()
            subject = text if is_file else eval(text, self.shell.user_global_ns, local_ns)
        except (NameError, SyntaxError, AttributeError) as error:
            if not os.path.isfile(text):
                raise UsageError(f"`{text}` is no file, and as Python it gives: {error}") from None
            subject = text
        try:
            display(_explorable(subject, bool(trust)))
        except ExplorerError as error:
            raise UsageError(str(error)) from None

    def _calling_line(self) -> int:
        """The line of the notebook that called a magic. How many frames lie between depends on IPython's version."""
        frames = walk_stack(sys._getframe())
        return next((line for frame, line in frames if frame.f_globals is self.shell.user_global_ns), 1)

    def _as_python(self, source: str) -> str:
        """Applies IPython's transformations. It restores the leading blank lines that they drop, for line numbers."""
        blank = len(source) - len(source.lstrip())
        return "\n" * source[:blank].count("\n") + str(self.shell.input_transformer_manager.transform_cell(source))

    def _compile(self, line: str, source: str) -> list[CodeType]:
        """The traced source as code objects to run in order. The last one gives the value to show."""
        filename, flags = notebook.register_part(source), ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        *statements, last = _wrap_in_with(line, self.shell.transform_ast(ast.parse(source, filename)).body).body
        codes = [compile(ast.Module(statements, []), filename, "exec", flags)]
        if isinstance(last, ast.Expr):
            codes.append(compile(ast.Expression(last.value), filename, "eval", flags))
        else:
            codes.append(compile(ast.Module([last], []), filename, "exec", flags))
        if any(code.co_flags & inspect.CO_COROUTINE for code in codes):
            raise UsageError("`await` works only in a cell whose first line is %%trace.")
        return codes


def _begins_with_a_name(statement: str) -> bool:
    """Whether it looks like `name model(x)`. Two words side by side are not Python, unless one is a keyword."""
    words = re.match(r"([^\W\d]\w*)\s+([^\W\d]\w*)", statement)
    return words is not None and not any(keyword.iskeyword(word) or word == "type" for word in words.groups())


def _explorable(subject: object, trust: bool) -> object:
    if isinstance(subject, str | os.PathLike):
        return load_file(subject, trust=trust)
    if isinstance(subject, Trace | Model):
        return subject
    if not isinstance(subject, torch.jit.ScriptModule) and (graph := programs.read(subject)) is not None:
        return Trace(graph)
    if isinstance(subject, torch.nn.Module):
        return Model(subject)
    if (widget := model_display.state_dict_widget(subject)) is not None:
        return widget
    given = type(subject).__name__
    raise UsageError(f"%explore shows a model, a state dict, a trace, an exported program or a file, not a {given}.")


def load(shell: Any) -> None:
    """Add the magics to a shell, once."""
    unload(shell)
    magics = ExplorerMagics(shell)
    shell.register_magics(magics)
    shell.input_transformers_cleanup.append(magics.mark_cell)
    shell.ast_transformers.append(magics)
    cells.listen(shell)  # before any trace, so that its links can find the cells that defined its captures


def unload(shell: Any) -> None:
    """Remove the magics from a shell."""
    if (magics := shell.magics_manager.registry.pop("ExplorerMagics", None)) is not None:
        shell.input_transformers_cleanup.remove(magics.mark_cell)
        shell.ast_transformers.remove(magics)
        cells.stop_listening(shell)
        for kind, name in (("line", "trace"), ("cell", "trace"), ("line", "explore")):
            shell.magics_manager.magics[kind].pop(name, None)
