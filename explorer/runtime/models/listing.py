"""A model as indented text."""

import contextlib
import inspect
import textwrap
from collections import defaultdict

from torch import nn
from torch.nn.parameter import is_lazy

from explorer.runtime._torch import script
from explorer.runtime.models import members


def dump(root: nn.Module, *, code: bool, attributes: bool, values: bool) -> str:
    """Each module with its parameters and buffers, and on request its code, its attributes and its tensors' values."""
    entries: dict[str, list[str]] = defaultdict(list)
    for kind in members.STATE_KINDS:
        for entry in members.state(root, kind):
            text = members.describe(entry.tensor)
            if values and not is_lazy(entry.tensor):
                text += f" = {entry.tensor.data}"
            for name in entry.names:
                path, _, own = name.rpartition(".")
                entries[path].append(f"{kind} {own}: {text}")
    for row in members.attributes(root) if attributes else ():
        entries[row.module].append(f"attribute {row.name.rpartition('.')[2]} = {row.value}")
    lines = []
    for path, module in members.by_path(root).items():
        indent, label = "  " * members.depth_of(path), f"{path}: " if path else ""
        lines.append(f"{indent}{label}{script.type_name(module)}")
        for text in entries[path] + (_code(module) if code else []):
            lines.append(textwrap.indent(text.rstrip(), f"{indent}  "))
    return "\n".join(lines)


def _code(module: nn.Module) -> list[str]:
    if script.is_scripted(module):
        return [method.code for method in script.methods(module).values()]
    if not type(module).forward.__module__.startswith("torch."):  # torch's own layers are documented elsewhere.
        with contextlib.suppress(OSError, TypeError):
            return [textwrap.dedent(inspect.getsource(type(module).forward))]
    return []
