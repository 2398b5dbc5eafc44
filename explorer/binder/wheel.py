"""A wheel of this package, packed from its installed files. The package is on no index, and its source may be gone."""

import base64
import csv
import hashlib
import io
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from explorer.graph.errors import ExplorerError

DISTRIBUTION = "jupyter-torch-explorer"
STEM = DISTRIBUTION.replace("-", "_")
_EXTENSION = f"share/jupyter/labextensions/{DISTRIBUTION}"
_PACKAGE = Path(__file__).parents[1]
_TAGS = f"Wheel-Version: 1.0\nGenerator: {DISTRIBUTION}\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def pack() -> tuple[str, bytes]:
    """The wheel's file name and content. Equal installations give equal bytes, so git sees no change."""
    try:
        installed = metadata.distribution(DISTRIBUTION)
    except metadata.PackageNotFoundError:
        raise ExplorerError(f"{DISTRIBUTION} is not installed, so it cannot be packed. Install it with pip.") from None
    name = f"{STEM}-{installed.version}"
    files = dict(_files(_PACKAGE, "explorer"))
    files.update(_files(_extension(installed), f"{name}.data/data/{_EXTENSION}"))
    for part in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if (text := installed.read_text(part)) is not None:
            files[f"{name}.dist-info/{part}"] = text.encode()
    files[f"{name}.dist-info/WHEEL"] = _TAGS.encode()
    record = f"{name}.dist-info/RECORD"
    files[record] = _record(files, record)

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, data in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return f"{name}-py3-none-any.whl", content.getvalue()


def _extension(installed: metadata.Distribution) -> Path:
    for file in installed.files or ():
        if file.as_posix().endswith(f"{_EXTENSION}/package.json") and (path := Path(file.locate())).is_file():
            return path.parent
    raise ExplorerError(f"The JupyterLab extension is missing from this installation. Reinstall {DISTRIBUTION}.")


def _files(folder: Path, prefix: str) -> Iterator[tuple[str, bytes]]:
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in relative.parts):
            yield f"{prefix}/{relative.as_posix()}", path.read_bytes()


def _record(files: dict[str, bytes], own_path: str) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for path, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        writer.writerow((path, f"sha256={digest}", len(data)))
    writer.writerow((own_path, "", ""))
    return text.getvalue().encode()
