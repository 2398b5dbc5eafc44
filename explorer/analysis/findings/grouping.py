"""Merges the findings of parameters that share a cause, so that a person reads one message."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from explorer.analysis.findings.cuts import FREEZING_CAUSES
from explorer.graph.findings import KINDS
from explorer.graph.model import Finding, Graph

_MOST_NAMES = 3


def effects_of(found: Iterable[Finding]) -> set[str]:
    """The kinds that would only repeat what one of these warnings explains."""
    causes = {item.kind for item in found if item.severity != "info"} & KINDS.keys()
    return {effect for kind in causes for effect in KINDS[kind].explains}


def together(graph: Graph, found: Iterable[Finding]) -> list[Finding]:
    """The findings, with each group merged into one."""
    return [joined(graph, group) for group in grouped(found)]


def grouped(found: Iterable[Finding]) -> list[list[Finding]]:
    """The findings in groups. Findings about parameters are grouped by kind, severity, cause and line."""
    groups: dict[object, list[Finding]] = {}
    for index, item in enumerate(found):
        site = None if item.cause in FREEZING_CAUSES else item.site  # a frozen model's layers are on many lines
        is_per_parameter = item.kind in KINDS and KINDS[item.kind].per_parameter
        key = (item.kind, item.severity, item.cause, site) if is_per_parameter else index
        groups.setdefault(key, []).append(item)
    return list(groups.values())


def joined(graph: Graph, group: list[Finding]) -> Finding:
    """The first finding of a group, with a message that names all the group's parameters."""
    first = group[0]
    if len(group) == 1:
        return first
    names = [str(item.subject) for item in group]
    text = _listing(names) if len(names) <= _MOST_NAMES else f"{_listing(_globs(graph, names))} ({len(names)} tensors)"
    return replace(first, message=first.message.replace(f"`{first.subject}`", text, 1))


def _globs(graph: Graph, names: list[str]) -> list[str]:
    """The names, with `model.encoder.*` for a module all of whose parameters are among them."""
    chosen = set(names)
    others = sorted(state.name for state in graph.states if state.role == "parameter" and state.name not in chosen)

    def is_whole(prefix: str) -> bool:
        """Whether no other parameter's name starts with the prefix."""
        at = bisect_left(others, prefix)
        return at == len(others) or not others[at].startswith(prefix)

    def widest(name: str) -> str:
        prefixes = (name[: end + 1] for end, letter in enumerate(name) if letter == ".")
        return next(filter(is_whole, prefixes), name)

    prefixes = [widest(name) for name in names]
    sizes = Counter(prefixes)
    globs = (f"{prefix}*" if sizes[prefix] > 1 else name for name, prefix in zip(names, prefixes, strict=True))
    return list(dict.fromkeys(globs))


def _listing(names: list[str]) -> str:
    """As in "`a`, `b`, `z` and others". The last name is kept, since a model's head comes last."""
    words = [f"`{name}`" for name in names]
    if len(words) > _MOST_NAMES:
        words = [*words[: _MOST_NAMES - 1], words[-1], "others"]
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
