"""The `.explorer.json` format: a graph, and the levels that a viewer without Python draws from it."""

import codecs
import json
import os
import secrets
import stat
from pathlib import Path

import msgspec
from msgspec.structs import replace

from explorer.graph.errors import ExplorerError, ExplorerValueError
from explorer.graph.lint import lint
from explorer.graph.model import Graph, Site
from explorer.graph.upgrade import upgraded

FORMAT = "explorer"
VERSION = 1
MINOR_VERSION = 3  # counts additions of optional fields, which older releases ignore
SUFFIX = ".explorer.json"
LARGEST = 512 * 2**20


class _FileHeader(msgspec.Struct):
    """The fields that every version has. Reading them first distinguishes a newer file from a damaged one."""

    format: object = None
    version: object = None
    minor_version: object = 0
    graph: msgspec.Raw = msgspec.Raw(b"null")


def write(path: str | os.PathLike[str], graph: Graph, view: str) -> None:
    """Save a graph, and its packed `Snapshot`."""
    header = {"format": FORMAT, "version": VERSION, "minor_version": MINOR_VERSION}
    content = msgspec.json.encode(header | {"graph": graph, "view": view})
    if len(content) > LARGEST:
        raise ExplorerError(f"{_too_large(path, len(content))} Trace less, as with --step or --max-ops.")
    write_atomically(path, content)


def read(path: str | os.PathLike[str]) -> Graph:
    """Load a graph, and check it."""
    try:
        if (size := os.path.getsize(path)) > LARGEST:
            raise ExplorerValueError(_too_large(path, size))
        content = Path(path).read_bytes()
    except OSError as error:
        raise ExplorerError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            content = content.decode("utf-16").encode()
        header = msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8), type=_FileHeader)
        if header.format != FORMAT or type(header.version) is not int or header.version < 1:
            raise ExplorerValueError("it is JSON, but not a trace that `Trace.save` wrote.")
        if header.version > VERSION:
            raise ExplorerValueError(
                f"it has format version {header.version}, and this release reads up to {VERSION}. "
                "Upgrade jupyter-torch-explorer."
            )
        graph = msgspec.json.decode(header.graph, type=Graph)
        lint(graph)
    except ExplorerError as error:
        raise ExplorerValueError(f"Cannot open {path}: {error}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ExplorerValueError(f"Cannot open {path}: it is damaged or not a trace ({error}).") from None
    return upgraded(graph, header.minor_version if isinstance(header.minor_version, int) else 0)


def _too_large(path: str | os.PathLike[str], size: int) -> str:
    return f"{path} is too large: {size / 2**20:,.0f} MiB, and the limit is {LARGEST // 2**20} MiB."


def without_source(graph: Graph) -> Graph:
    """The graph without the text of any line, statement or Python value. Files, line numbers and names stay."""
    sites = tuple(Site(site.file, site.line) for site in graph.sites)
    calls = tuple(
        replace(call, name="statement" if call.site is None else f"line {sites[call.site].line}")
        if call.kind == "statement"
        else call
        for call in graph.calls
    )
    captures = tuple(replace(capture, text=None) for capture in graph.captures)
    return replace(graph, sites=sites, calls=calls, captures=captures)


def encodable(graph: Graph) -> Graph:
    """The graph with `?` for what UTF-8 cannot encode. Python has such characters in undecodable file names."""
    try:
        msgspec.json.encode(graph)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(graph), ensure_ascii=False).encode(errors="replace")
        return msgspec.convert(json.loads(text), Graph)
    return graph


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write to a temporary file and rename it, so that a failure leaves the old file intact."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".explorer-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            partial.chmod(stat.S_IMODE(target.stat().st_mode))
        partial.replace(target)
    except OSError as error:
        raise ExplorerError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if partial.exists():
            partial.unlink()
