"""What the user's functions use apart from their arguments: globals, Python values, and calls such as `tolist`."""

import ast
import contextlib
import functools
import sys
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType

import torch

from explorer.runtime._torch.tensors import address_of
from explorer.runtime.core import notebook, search
from explorer.runtime.core.arguments import tensors_in
from explorer.runtime.core.paths import Path, text_of
from explorer.runtime.core.scope import resolve, variables_of
from explorer.runtime.core.settings import SCALARS, summary_at, summary_of
from explorer.runtime.core.source import origin_of, source_of
from explorer.runtime.core.tensors import TensorTracker
from explorer.runtime.recording.bypasses import bypasses_in
from explorer.runtime.recording.log import CodeLog
from explorer.runtime.recording.names import NameIndex
from explorer.runtime.recording.records import Bypass, CodeRecord, Scalar
from explorer.runtime.recording.watcher import WriteWatcher


class CodeScanner:
    """Reads the bytecode of each of the user's functions once, at the first operator inside it."""

    def __init__(self, names: NameIndex, tensors: TensorTracker, watcher: WriteWatcher) -> None:
        self.log = CodeLog()
        self._names, self._tensors, self._watcher = names, tensors, watcher
        self._scanned: set[int] = set()

    def scan_block(self) -> None:
        """Look at the traced block itself, before it runs."""
        names, scope = self._names, self._names.scope
        source = source_of(scope.code)
        if (block := source.with_statement(names.first_instruction)) is None:
            self.note_scalars((path for path, _ in names.variables(names.read_first)), are_captures=False)
            lines, mentioned = range(scope.line, sys.maxsize), list(names.mentioned)
        else:
            self.note_scalars(_paths_read(block), are_captures=False)
            lines = range(block.lineno, (block.end_lineno or block.lineno) + 1)
            mentioned = [node.id for node in ast.walk(block) if isinstance(node, ast.Name)]
        inside = [
            each for each in bypasses_in(scope.code) if source_of(each.code).position(each.instruction)[0] in lines
        ]
        self._note_bypasses(inside, names.variables(dict.fromkeys(mentioned)))

    def scan_function(self, code: CodeRecord, frame: FrameType) -> None:
        """Index the globals that one of the user's functions reads, before it can rebind them."""
        names = self._names
        if frame.f_code.co_name == "<module>" and names.scope.is_launcher:
            names.move_to(frame)
        if frame.f_code.co_name == "<module>" and frame.f_code is names.scope.code:
            code.kind = "root"
        roots = search.globals_read(frame, names.scope.globals)
        found = names.index(roots, search.VISITS)
        bypasses = self._new_bypasses(frame.f_code)
        self._note_bypasses(bypasses, roots)
        if any(bypass.writes for bypass in bypasses):  # it may have written its variables before its first operator
            for record in filter(None, map(self._tensors.last_seen, tensors_in(variables_of(frame), 2))):
                self._watcher.distrust(record.storage, len(self._tensors.records))
        is_home = frame.f_globals is names.scope.globals
        is_cell = is_home and names.scope.is_cell
        # Outside a cell, what looks like the code's own variable may only be assigned after the block.
        self.note_scalars((path for path, _ in roots if not (is_cell and names.is_rebound(path))), are_captures=is_cell)
        if is_home:
            self.log.global_tensors[code] = _tensors_among(found, with_modules=code.has_self)
        if is_cell:
            scalars = (self.log.scalars.get(text_of(path)) for path, _ in roots)
            self.log.scalars_read[code] = [text_of(each.path) for each in scalars if each and each.is_capture]

    def note_scalars(self, paths: Iterable[Path], *, are_captures: bool) -> None:
        """Note the numbers, strings and booleans that these paths lead to, and a summary of any other value."""
        found = {}
        for path in paths:
            with contextlib.suppress(LookupError):
                found[path] = resolve(path, self._names.scope)
        containers = {path.parent for path in found}  # if the code reads `cfg.lr`, the rest of `cfg` does not matter
        for path, value in found.items():
            name = text_of(path)
            if issubclass(type(value), SCALARS):
                earlier = self.log.scalars.get(name)
                if earlier is None or (are_captures and not earlier.is_capture):
                    self.log.scalars[name] = Scalar(path, value, are_captures)
            elif path not in containers and name not in self.log.objects:
                self.log.objects[name] = path, summary_of(value)

    def finish(self) -> None:
        """Note how the code left the scalars, and forget the objects that it changed itself."""
        scope = self._names.scope
        self.log.scalars_at_end = {name: summary_at(each.path, scope) for name, each in self.log.scalars.items()}
        self.log.objects = {
            name: each for name, each in self.log.objects.items() if summary_at(each[0], scope) == each[1]
        }

    def _new_bypasses(self, code: CodeType) -> list[Bypass]:
        if id(code) in self._scanned:
            return []
        self._scanned.add(id(code))
        return list(bypasses_in(code))

    def _note_bypasses(self, found: list[Bypass], variables: Iterable[search.Found]) -> None:
        """Note the bypasses `found`, and those in any of the user's functions among `variables`.

        Such a function may run no operator, and would then never be scanned.
        """
        self.log.bypasses += found
        for _, function in variables:
            if type(function) is FunctionType and origin_of(function.__code__.co_filename) == "user":
                self.log.bypasses += self._new_bypasses(function.__code__)
        self._watcher.watches_all = any(bypass.writes for bypass in self.log.bypasses)


@functools.lru_cache(maxsize=64)
def _paths_read(block: ast.With) -> tuple[Path, ...]:
    return notebook.paths_read(ast.Module(block.body, []))


def _tensors_among(found: list[search.Found], *, with_modules: bool) -> dict[int, Path]:
    """The paths to tensors by their address. A module's first parameter stands for the module."""
    paths = {address_of(tensor): path for path, tensor in found if issubclass(type(tensor), torch.Tensor)}
    for path, module in found if with_modules else ():
        first = issubclass(type(module), torch.nn.Module) and next(torch.nn.Module.named_parameters(module), None)
        if first:
            paths[address_of(first[1])] = path
    return paths
