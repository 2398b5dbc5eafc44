"""A model as indented text."""

import contextlib
import inspect
import textwrap
from collections import defaultdict

from torch import nn
from torch.nn.parameter import is_lazy

from explorer.runtime.models import holdings, members, script


def dump(root: nn.Module, *, code: bool, attributes: bool, values: bool) -> str:
    """Each module with its parameters and buffers, and on request its code, its attributes and its tensors' values."""
    entries: dict[str, list[str]] = defaultdict(list)
    for kind in ("parameter", "buffer"):
        for held in holdings.held(root, kind):
            text = members.describe(held.tensor)
            if values and not is_lazy(held.tensor):
                text += f" = {held.tensor.data}"
            for name in held.names:
                path, _, own = name.rpartition(".")
                entries[path].append(f"{kind} {own}: {text}")
    for row in members.attributes(root) if attributes else ():
        entries[row.module].append(f"attribute {row.name.rpartition('.')[2]} = {row.value}")
    lines = []
    for path, module in members.by_path(root).items():
        indent = "  " * (path.count(".") + bool(path))
        lines.append(f"{indent}{path}{': ' if path else ''}{script.type_name(module)}")
        for entry in entries[path] + (_code(module) if code else []):
            lines.append(textwrap.indent(entry.rstrip(), f"{indent}  "))
    return "\n".join(lines)


def _code(module: nn.Module) -> list[str]:
    if script.is_scripted(module):
        return [method.code for method in script.methods(module).values()]
    if not type(module).forward.__module__.startswith("torch."):  # torch's own layers are documented elsewhere.
        with contextlib.suppress(OSError, TypeError):
            return [textwrap.dedent(inspect.getsource(type(module).forward))]
    return []
