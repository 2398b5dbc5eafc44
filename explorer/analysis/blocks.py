"""Finds a model's repeated blocks, and a glob for each set of them."""

import re
from collections import defaultdict

from torch import nn

_NUMBER = re.compile(r"\d+(?=[.\]]|$)")  # at the end of a name: `h.3`, `blocks[3]`, `down3`


def groups(types: dict[str, str]) -> dict[str, str]:
    """From each module's class by its path, a glob that covers the same module in every block.

    >>> groups({"net.0": "Block", "net.1": "Block", "net.2": "Linear"})
    {'net.0': 'net.[0-1]', 'net.1': 'net.[0-1]', 'net.2': 'net.2'}
    """
    parents = {module[:at] for module in types for at, letter in enumerate(module) if letter == "."}
    # By the start of a path, such as `h.`: the class of the module that each number after that start leads to.
    members: defaultdict[str, dict[str, str]] = defaultdict(dict)
    # By such a start and a class: the numbers of the modules that are blocks, and not single layers of torch's.
    blocks: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for module, name in types.items():
        for number in _NUMBER.finditer(module):
            if module[number.end() :] in ("", "]"):
                start = module[: number.start()]
                members[start][number[0]] = name
                if module in parents or (start.endswith(".") and not hasattr(nn, name)):
                    blocks[start, name].add(number[0])
    globs = {start: _globs(start, classes, blocks) for start, classes in members.items()}

    def replaced(number: re.Match[str]) -> str:
        start = number.string[: number.start()]
        if start in globs:
            return globs[start].get(number[0], number[0])
        # The numbered member is never called itself, as a ModuleList inside a ModuleList is not.
        return "*" if start.endswith((".", "[")) else number[0]

    return {module: _NUMBER.sub(replaced, module) for module in types}


def _globs(start: str, classes: dict[str, str], blocks: dict[tuple[str, str], set[str]]) -> dict[str, str]:
    """What stands for each number in one container."""
    if start.endswith((".", "[")) and len(set(classes.values())) == 1:
        return dict.fromkeys(classes, "*")
    globs: dict[str, str] = {}
    for name in set(classes.values()):
        if len(peers := sorted(blocks.get((start, name), ()), key=int)) < 2:
            continue
        if len(peers[-1]) > 1:  # no glob can pick among such numbers, so it takes in the other members too
            return dict.fromkeys(classes, "*" if start.endswith((".", "[")) else "[0-9]*")
        is_run = int(peers[-1]) - int(peers[0]) + 1 == len(peers)
        globs |= dict.fromkeys(peers, f"[{peers[0]}-{peers[-1]}]" if is_run else f"[{''.join(peers)}]")
    return globs
