"""A user's notebook: its content for Binder, and the packages that it imports. It is read and never run."""

import ast
import codecs
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import msgspec

from explorer.graph.errors import ExplorerValueError

_KERNEL = {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"}
# These come with the environment or with this package, and pinning them would only replace conda's builds.
_PROVIDED = {"explorer", "torch", "numpy", "pandas", "IPython", "ipywidgets"}


class _NotebookCell(msgspec.Struct):
    cell_type: str
    source: str | list[str]


class _Document(msgspec.Struct):
    cells: list[_NotebookCell]
    metadata: dict[str, object]


@dataclass(frozen=True)
class Notebook:
    path: Path
    content: bytes
    imports: frozenset[str]

    @property
    def name(self) -> str:
        """Its file name on Binder."""
        return name_on_binder(self.path)


def name_on_binder(path: Path) -> str:
    """A notebook's file name with the suffix in lower case, since Jupyter's server knows no other."""
    return f"{path.stem}.ipynb"


def read(path: Path) -> Notebook:
    """The notebook at `path`, set to the one kernel that Binder has."""
    if path.suffix.lower() != ".ipynb" or not path.is_file():
        raise ExplorerValueError(f"{path} is not a notebook. Name an existing .ipynb file.")
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)  # Jupyter cannot open a notebook that has one
    try:
        parsed = json.loads(content.decode())  # as Jupyter reads it, with NaN allowed in outputs
        document = msgspec.convert(parsed, _Document)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise ExplorerValueError(f"{path} is damaged or is no notebook ({error}). Save it again in Jupyter.") from None
    kernel = document.metadata.get("kernelspec")
    if isinstance(kernel, dict) and kernel.get("name") != _KERNEL["name"]:
        changed = parsed | {"metadata": document.metadata | {"kernelspec": _KERNEL}}
        content = f"{json.dumps(changed, indent=1, ensure_ascii=False)}\n".encode()
    cells = ("".join(cell.source) for cell in document.cells if cell.cell_type == "code")
    return Notebook(path, content, frozenset(name for cell in cells for name in _imports(cell)))


def requirements(notebooks: Iterable[Notebook]) -> tuple[dict[str, str], list[str]]:
    """The installed version of each package that is imported, and the imports that no index is known to have."""
    owners = metadata.packages_distributions()
    versions, unknown = {}, set()
    for notebook in notebooks:
        for name in notebook.imports - _PROVIDED - sys.stdlib_module_names:
            local = any((notebook.path.parent / file).is_file() for file in (f"{name}.py", f"{name}/__init__.py"))
            found = [] if local else [metadata.distribution(owner) for owner in owners.get(name, ())]
            public = {owner.name: owner.version for owner in found if _is_from_an_index(owner)}
            versions.update({owner: version.partition("+")[0] for owner, version in public.items()})
            if not public:
                unknown.add(name)
    return dict(sorted(versions.items())), sorted(unknown)


def _is_from_an_index(package: metadata.Distribution) -> bool:
    """Whether it is safe to install by name. A package from a folder or a URL may share its name with another on PyPI.

    conda's packages have a `direct_url.json` too, for the folder that they were built in, and do count.
    """
    return package.read_text("direct_url.json") is None or (package.read_text("INSTALLER") or "").strip() == "conda"


def _imports(cell: str) -> Iterator[str]:
    from IPython.core.inputtransformer2 import TransformerManager

    while cell.lstrip().startswith("%%"):  # the body of `%%trace` or `%%time` is Python too
        cell = cell.lstrip().partition("\n")[2]
    try:
        tree = ast.parse(TransformerManager().transform_cell(cell))
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name.partition(".")[0] for alias in names)
            case ast.ImportFrom(str(module), level=0):
                yield module.partition(".")[0]
