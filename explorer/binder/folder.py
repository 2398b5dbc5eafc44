"""A folder of notebooks with a repo2docker configuration."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from explorer.binder import notebook, wheel
from explorer.graph.errors import ExplorerValueError
from explorer.graph.file import write_atomically

_CONDA = ("python=3.12", "pytorch-cpu>=2.11", "jupyterlab>=4.4", "pip")
_BUILT_AGAINST_TORCH = ("torchaudio", "torchvision")  # taken from conda, since pip would add a torch with CUDA


def write(paths: Sequence[Path], folder: Path) -> list[str]:
    """Write the notebooks and `binder/` into `folder`, and return notes on what the user must still do.

    Everything is read and checked first. A file that is there already and differs is kept.
    """
    notebooks: dict[str, notebook.Notebook] = {}
    for read in map(notebook.read, paths):
        first = notebooks.setdefault(read.name, read).path
        if not first.samefile(read.path):
            raise ExplorerValueError(f"{first} and {read.path} would have the same name in {folder}. Rename one.")
    if folder.exists() and not folder.is_dir():
        raise ExplorerValueError(f"{folder} is a file. Name a folder to write into.")
    if (folder / ".binder").exists():
        raise ExplorerValueError(
            f"{folder} has a .binder folder, and Binder refuses two. Remove it or write elsewhere."
        )
    versions, unknown = notebook.requirements(notebooks.values())
    wheel_name, wheel_content = wheel.pack()
    conda = [name for name in versions if name in _BUILT_AGAINST_TORCH]
    pip = [f"{name}=={version}" for name, version in versions.items() if name not in conda]
    files = {name: read.content for name, read in notebooks.items()} | {
        "binder/environment.yml": environment(conda, pip).encode(),
        "binder/postBuild": post_build(f"binder/{wheel.STEM}-*.whl").encode(),
        "binder/workspace.json": workspace(next(iter(notebooks))).encode(),
    }

    notes = [
        f"`{name}` is imported and was not installed from an index. "
        f"Copy it into {folder}, or add its package to binder/environment.yml."
        for name in unknown
    ]
    (folder / "binder").mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = folder / name
        if not path.exists():
            write_atomically(path, content)
        elif path.read_bytes() != content:
            is_original = name in notebooks and path.samefile(notebooks[name].path)
            notes.append(
                f"{path} has a BOM or asks for a kernel that Binder lacks. Save it again with the `python3` kernel."
                if is_original
                else f"kept {path}, which differs from what would be written. Delete it to have it renewed."
            )
    (folder / "binder/postBuild").chmod(0o755)
    write_atomically(folder / "binder" / wheel_name, wheel_content)
    for other in (folder / "binder").glob(f"{wheel.STEM}-*.whl"):
        if other.name != wheel_name:
            other.unlink()
    return notes


def environment(conda: Iterable[str], pip: Sequence[str] = ()) -> str:
    """environment.yml, with these packages besides Python, torch and JupyterLab."""
    lines = ["channels:", "  - conda-forge", "  - nodefaults", "dependencies:"]
    lines += [f"  - {name}" for name in (*_CONDA, *conda)]
    if pip:
        lines += ["  - pip:", *(f"      - {name}" for name in pip)]
    return "\n".join(lines) + "\n"


def post_build(source: str) -> str:
    """The script that installs this package from `source`, and sets what JupyterLab opens."""
    return (
        "#!/bin/bash\nset -euo pipefail\n"
        f"python -m pip install --no-cache-dir {source}\n"
        "jupyter lab workspaces import binder/workspace.json\n"
    )


def workspace(path: str) -> str:
    """JupyterLab's default workspace, with one notebook open beside the file browser."""
    tab = f"notebook:{path}"
    layout = {
        "main": {"dock": {"type": "tab-area", "currentIndex": 0, "widgets": [tab]}, "current": tab},
        "left": {"collapsed": False, "current": "filebrowser", "widgets": ["filebrowser"]},
    }
    data = {"layout-restorer:data": layout, tab: {"data": {"path": path, "factory": "Notebook"}}}
    return json.dumps({"data": data, "metadata": {"id": "default"}}, indent=2) + "\n"
