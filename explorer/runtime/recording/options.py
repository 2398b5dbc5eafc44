"""What a recording can be asked to do."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from explorer.graph.errors import ExplorerTypeError, ExplorerValueError

MAX_OPS = 1_000_000


@dataclass(frozen=True)
class Options:
    """The arguments of `explorer.trace`, checked."""

    stats: bool
    keep: tuple[str, ...]
    time: bool
    step: range | None
    captures: Mapping[str, Callable[[], Any]]
    max_ops: int
    check: bool
    compile: bool
    stop: bool
    until: Literal["nan"] | None
    quiet: bool  # show no progress


def checked_options(
    *,
    stats: bool = False,
    keep: str | Iterable[str] = (),
    time: bool = False,
    step: int | range | None = None,
    captures: Mapping[str, Callable[[], Any]] | None = None,
    max_ops: int = MAX_OPS,
    check: bool = False,
    compile: bool = False,
    stop: bool = False,
    until: str | None = None,
    quiet: bool = False,
) -> Options:
    """The arguments of `explorer.trace` as `Options`, or an error that names the wrong argument."""
    globs = tuple(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else (keep,)
    if not all(isinstance(glob, str) for glob in globs):
        raise ExplorerTypeError(f"keep takes module paths or globs, such as ['model.h.*'], not {_brief(keep)}.")
    if type(max_ops) is not int or max_ops < 1:
        raise ExplorerValueError(f"max_ops must be a whole number from 1 up, not {_brief(max_ops)}.")
    steps = range(step, step + 1) if type(step) is int else step
    if steps is not None and not (type(steps) is range and steps and steps.start >= 1 and steps.step == 1):
        raise ExplorerValueError(
            f"step must be a whole number from 1 up, or consecutive ones such as range(3, 6), not {_brief(step)}."
        )
    if until is not None and not (isinstance(until, str) and until.strip().lower() == "nan"):
        raise ExplorerValueError(f"until must be the string 'nan', not {_brief(until)}.")
    if until and steps:
        raise ExplorerValueError("until and step both choose the step to record. Leave one of them out.")
    if stop and not (steps or until):
        raise ExplorerValueError(
            "stop ends the code after the recorded steps, so it needs step, as in --step 3 --stop."
        )
    if not isinstance(captures, Mapping | None):
        raise ExplorerTypeError(f"captures must map names to callables, not be {_brief(captures)}.")
    for name, getter in (captures or {}).items():
        if not isinstance(name, str) or not callable(getter):
            raise ExplorerTypeError(
                f"captures[{name!r}] must be a callable under a string name, such as {{'mask': lambda: mask}}."
            )
    return Options(
        stats=bool(stats or check),
        keep=globs,
        time=bool(time),
        step=steps,
        captures=dict(captures or {}),
        max_ops=max_ops,
        check=bool(check),
        compile=bool(compile),
        stop=bool(stop),
        until="nan" if until else None,
        quiet=bool(quiet),
    )


def _brief(argument: object) -> str:
    return repr(argument) if isinstance(argument, int | float | str | range | None) else f"a {type(argument).__name__}"
