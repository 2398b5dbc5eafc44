"""Opens any file that holds a graph."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import msgspec
from torch import nn

from explorer.graph import file
from explorer.graph.errors import ExplorerTypeError, ExplorerValueError
from explorer.graph.findings import PROGRAMS, Report
from explorer.graph.lint import lint
from explorer.graph.model import Graph
from explorer.readers import formats, pt2, torchscript
from explorer.runtime._torch import script

PathLike = str | os.PathLike[str]


def read(path: PathLike, *, trust: bool = False) -> Graph:
    """The graph in a saved trace, a `.pt2` archive or, if it is trusted, a TorchScript archive."""
    path = as_path(path)
    kind = formats.identify(path)
    if kind == "trace":
        return file.read(path)
    if kind == "pt2":
        return _read_pt2(path)
    module = load_module(path, trust=trust)
    methods = list(script.methods(module))
    return torchscript.read(module, methods[0] if methods and "forward" not in methods else "forward")


def load_module(path: PathLike, *, trust: bool) -> nn.Module:
    """The module in a TorchScript archive."""
    path = as_path(path)
    kind = formats.identify(path)
    if kind != "torchscript":
        what = "JSON" if kind == "trace" else formats.FORMAT_NAMES[kind]
        raise ExplorerValueError(f"{path} is {what}, not TorchScript. See its graph with explorer.load(path).")
    if trust is not True:
        raise ExplorerValueError(
            f"{path} is a TorchScript archive, and loading one can run code that it holds. If you trust its source, "
            "pass trust=True (--trust)."
        )
    return script.load(path)


def as_path(path: PathLike) -> Path:
    """A `Path` with `~` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise ExplorerTypeError(f"Give the path of a file, not a {type(path).__name__}.")
    return Path(os.path.expanduser(path))


def _read_pt2(path: Path) -> Graph:
    try:
        with zipfile.ZipFile(path) as archive:
            first, *others = formats.graph_members(archive)
            program = json.loads(archive.read(first))
            table = f"/data/weights/{Path(first).stem}_weights_config.json"
            weights = [json.loads(archive.read(name)) for name in archive.namelist() if name.endswith(table)]
    except formats.ZIP_ERRORS as error:
        raise formats.damaged(path, error) from error
    try:
        files = {name: entry["path_name"] for listed in weights for name, entry in listed["config"].items()}
        # The reader copies values from the file unchecked, so validate the graph's types and references.
        graph = msgspec.convert(msgspec.to_builtins(pt2.read(program, files)), Graph)
        lint(graph)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise _unreadable(path, program, error) from error
    if not others:
        return graph
    message = f"The archive holds {len(others) + 1} programs, and this is `{Path(first).stem}`."
    return msgspec.structs.replace(graph, findings=(PROGRAMS.finding(Report(message)),))


def _unreadable(path: Path, program: Any, error: Exception) -> ExplorerValueError:
    version = program.get("schema_version") if isinstance(program, dict) else None
    major = version.get("major") if isinstance(version, dict) else None
    if isinstance(major, int) and major != pt2.SCHEMA_MAJOR:
        return ExplorerValueError(
            f"{path} uses version {major} of torch.export's format, and version {pt2.SCHEMA_MAJOR} can be read. "
            "Export it again with this torch, or upgrade this package."
        )
    return formats.damaged(path, f"its graph is not valid: {type(error).__name__} {str(error)[:200]}")
