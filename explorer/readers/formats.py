"""Tells what a file is from its content, and refuses what holds no graph. Nothing is unpickled."""

import zipfile
import zlib
from pathlib import Path
from typing import Literal

from explorer.graph.errors import ExplorerValueError

FileFormat = Literal["trace", "pt2", "torchscript"]
FORMAT_NAMES: dict[FileFormat, str] = {
    "trace": "a saved trace (.explorer.json)",
    "torchscript": "a TorchScript archive",
    "pt2": "a torch.export archive (.pt2)",
}
*_FIRST_NAMES, _LAST_NAME = FORMAT_NAMES.values()
ANY_FORMAT = f"{', '.join(_FIRST_NAMES)} or {_LAST_NAME}"

MAX_UNPACKED = 128 << 20  # bytes of graph and code in an archive; weights do not count
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError, RuntimeError, ValueError)

_HEAD = 1 << 20
_OPENS = f"{ANY_FORMAT[0].upper()}{ANY_FORMAT[1:]} can be opened."
_USE_WEIGHTS = "It holds no graph. Load it into your model, then use explorer.Model(model) or trace a run."


def identify(path: Path) -> FileFormat:
    """The format of a file that holds a graph. For any other file, raise an error that says what the file is."""
    head = _head(path)
    if head.startswith(b"PK"):  # a zip archive
        try:
            with zipfile.ZipFile(path) as archive:
                return _identify_archive(path, archive)
        except ExplorerValueError:
            raise
        except ZIP_ERRORS as error:
            raise damaged(path, error) from error
    if head[4:9] == b"\0\0\0\0{":  # the 64-bit length of a JSON header, then the header
        raise ExplorerValueError(f"{path} is a state dict in the safetensors format. {_USE_WEIGHTS}")
    if head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5"):  # pickle's PROTO opcode, and a version
        raise _pickle_error(path, head)
    if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b""):  # JSON, after any byte order mark
        return "trace"
    if head[:1] == b"\x08" and head[2:3] in (
        b"\x12",
        b"\x3a",
    ):  # protobuf: `ir_version`, then the producer or the graph
        raise ExplorerValueError(f"{path} looks like an ONNX model, which Netron can show. {_OPENS}")
    raise ExplorerValueError(f"{path} is in no format that holds a graph. {_OPENS}")


def graph_members(archive: zipfile.ZipFile) -> list[str]:
    """The serialised programs in a `.pt2` archive, the default one first."""
    names = [
        name
        for name in archive.namelist()
        if name.endswith("serialized_exported_program.json")
        or (name.split("/")[-2:-1] == ["models"] and name.endswith(".json"))
    ]
    return sorted(names, key=lambda name: not name.endswith("/model.json"))


def damaged(path: Path, cause: object) -> ExplorerValueError:
    """The error for an archive that cannot be read."""
    return ExplorerValueError(f"{path} is a truncated or damaged archive ({cause}). Download or save it again.")


def _head(path: Path) -> bytes:
    try:
        if not path.is_file():
            problem = "is not a file" if path.exists() else "does not exist"
            raise ExplorerValueError(f"{path} {problem}. Check the path. {_OPENS}")
        with path.open("rb") as file:
            head = file.read(_HEAD)
    except OSError as error:
        raise ExplorerValueError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    if not head:
        raise ExplorerValueError(f"{path} is empty. Download or save it again.")
    return head


def _identify_archive(path: Path, archive: zipfile.ZipFile) -> FileFormat:
    members = archive.infolist()
    inside = {member.filename.partition("/")[2]: member for member in members}
    # torch stores weights uncompressed, so what grows on unpacking is graph, code or a zip bomb.
    growth = sum(member.file_size for member in members) - path.stat().st_size
    described = sum(member.file_size for member in members if member.filename.endswith((".json", ".py", ".pkl")))
    holds_graph = graph_members(archive) or "constants.pkl" in inside
    if (size := max(growth, described if holds_graph else 0)) > MAX_UNPACKED:
        raise ExplorerValueError(
            f"{path} is too large: besides weights, the archive unpacks to {size >> 20:,} MiB, and the limit is "
            f"{MAX_UNPACKED >> 20} MiB. Export a part of the model, or trace a run."
        )
    if ".data/extern_modules" in inside:  # first, since a package can hold files of any name
        raise ExplorerValueError(
            f"{path} is a torch.package archive. It holds code and pickles but no graph, and loading it would run "
            "that code. If you trust it, load the model with torch.package.PackageImporter, then use "
            "explorer.Model(model) or trace a run."
        )
    if graph_members(archive):
        return "pt2"
    if "constants.pkl" in inside and "data.pkl" in inside:
        return "torchscript"
    if "data.pkl" in inside:
        with archive.open(inside["data.pkl"]) as file:
            raise _pickle_error(path, file.read(_HEAD))
    if "archive_format" in inside:
        raise ExplorerValueError(f"{path} is a .pt2 package without a graph. Save the program with torch.export.save.")
    raise ExplorerValueError(f"{path} is a zip archive that torch did not write. {_OPENS}")


def _pickle_error(path: Path, head: bytes) -> ExplorerValueError:
    if b"_parameters" in head and (b"_forward_hooks" in head or b"_buffers" in head):
        return ExplorerValueError(
            f"{path} is a pickled model. It holds no graph, and loading it would run its code. If you trust it, use "
            "explorer.Model(torch.load(path, weights_only=False)) or trace a run."
        )
    if b"_rebuild_" in head:
        return ExplorerValueError(f"{path} is a state dict or another checkpoint of tensors. {_USE_WEIGHTS}")
    return ExplorerValueError(f"{path} is a pickle, which is never loaded because it can run code. {_OPENS}")
