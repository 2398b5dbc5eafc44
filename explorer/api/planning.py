"""`plan_memory`: the largest size that fits in memory, with and without checkpointing."""

import contextlib
import numbers
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from explorer.analysis.amounts import bytes_text
from explorer.analysis.caching import GraphCache
from explorer.analysis.checkpoints import checkpoint_savings
from explorer.analysis.fitting import Fit, SizeSearch
from explorer.analysis.peak_report import lower_bounds, what_takes_the_room
from explorer.graph.errors import ExplorerTypeError, ExplorerValueError
from explorer.graph.meta import MetaInfo, evaluate
from explorer.graph.model import Graph
from explorer.graph.progress import ProgressLine
from explorer.runtime.fake.nesting import map_leaves

if TYPE_CHECKING:
    import pandas as pd

_AMOUNT = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgtp])(i?))?(?:b|bytes?)?")
_FIRST_SIZES = (2, 32, 224)  # tried in turn until the code runs, since an image may be too small for its convolutions
_MOST_PLANS = 3
_LEAST_SHARE = 0.1  # of the saved bytes, for checkpointing to be worth a plan
_COLUMNS = ("checkpoint", "peak_bytes", "flops_added", "note")


class _PlanRow(NamedTuple):
    """A row of the result. The column of `size` is named after the dimension."""

    checkpoint: str | None
    size: int | None = None
    peak_bytes: int | None = None
    flops_added: int | None = None
    note: str | None = None


def plan_memory(fn: Callable[..., Any], /, *args: Any, memory: int | float | str, **kwargs: Any) -> "pd.DataFrame":
    """The largest size of a named dimension at which `fn(*args, **kwargs)` fits in `memory`, such as "24GiB".

    The arguments are as for `trace_meta`, with one name among the MetaInfos' dimensions. The first row is for the code
    as it is, and each other one for checkpointing the repeated blocks that its glob names. A training step is planned
    with its optimizer's state. The size is 0 if nothing fits, and `note` then says what takes the room.

    >>> import explorer, torch
    >>> with torch.device("meta"):
    ...     blocks = [torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()) for _ in range(8)]
    ...     model = torch.nn.Sequential(*blocks, torch.nn.Linear(512, 10))
    >>> batch = explorer.MetaInfo(("batch", 256, 512), torch.float32, True)
    >>> plans = explorer.plan_memory(lambda x: model(x).sum().backward(), batch, memory="1GiB")
    >>> plans[["checkpoint", "batch"]]
        checkpoint  batch
    0         <NA>    112
    1  model.[0-7]    184
    """
    from explorer.runtime.fake.checkpointing import CheckpointedRuns  # brings sympy, which `import explorer` should not
    from explorer.tables.frame import frame

    if not callable(fn):
        raise ExplorerTypeError(f"plan_memory takes a function or a module first, not a {type(fn).__name__}.")
    limit, name = _bytes_of(memory), _named_dimension((args, kwargs))
    runs, search, progress = CheckpointedRuns(fn, sys._getframe(1)), SizeSearch(limit, name), ProgressLine()
    caches: list[GraphCache] = []  # holding the latest graph's cache keeps its analyses from being done twice

    def fit(glob: str | None, paths: list[str], first_sizes: tuple[int, ...]) -> Fit:
        def run(size: int) -> Graph:
            plan = f" with {glob} checkpointed" if glob else ""
            progress.show(f"plan_memory: {progress.seconds:.0f} s so far, trying {name}={size:,}{plan}")
            sized_args, sized_kwargs = map_leaves(lambda leaf: _with_size(leaf, size), (args, kwargs))
            graph = runs.run(sized_args, sized_kwargs, paths)
            caches[:] = [GraphCache(graph)]
            return graph

        return search.largest(run, *_first_run(run, first_sizes))

    with contextlib.closing(progress):
        plain = fit(None, [], _FIRST_SIZES)
        rows = [_plan_row(None, plain, plain, name, limit)]
        for glob, paths in _checkpoint_choices(plain.graph).items():
            try:
                rows.append(_plan_row(glob, fit(glob, paths, (max(plain.graph_size, 2),)), plain, name, limit))
            except Exception as error:
                rows.append(_PlanRow(glob, note=f"With these modules checkpointed the code raises {error!r}."))
    if not any(row.size for row in rows):
        print(rows[0].note, file=sys.stderr)  # a DataFrame shows only the start of a long text
    columns = {"checkpoint": "string", name: "Int64", "peak_bytes": "Int64", "flops_added": "Int64", "note": "string"}
    return frame(columns, rows)


def _bytes_of(memory: object) -> int:
    """A GB is 1000³ bytes, and a GiB 1024³.

    >>> _bytes_of("24GB"), _bytes_of(" 1.5 kib "), _bytes_of(24e9)
    (24000000000, 1536, 24000000000)
    """
    problem = f"memory must be a number of bytes above 0, or a size such as '24GiB' or '500 MB', not {memory!r}."
    if isinstance(memory, bool) or not isinstance(memory, str | numbers.Real):
        raise ExplorerTypeError(problem)
    text = re.sub(r"_|,(?=\d{3}\b)", "", str(memory).strip().lower())
    if not (match := _AMOUNT.fullmatch(text)):
        raise ExplorerValueError(problem)
    number, prefix, is_binary = match.groups()
    power = "kmgtp".index(prefix) + 1 if prefix else 0
    amount: float = float(number) * (1024 if is_binary else 1000) ** power
    if not 1 <= amount < 2**63:
        raise ExplorerValueError(problem)
    return round(amount)


def _named_dimension(arguments: Any) -> str:
    """The one name that the MetaInfos among the arguments have in their shapes."""
    names: dict[str, int] = {}

    def note(leaf: Any) -> Any:
        for dim in leaf.shape if isinstance(leaf, MetaInfo) else ():
            if dim is None:
                raise ExplorerValueError(f"plan_memory needs a number or a name for each dimension of {leaf}.")
            evaluate(dim, lambda name: names.setdefault(name, 1000))  # only to collect the names in a formula
        return leaf

    map_leaves(note, arguments)
    if len(names) != 1:
        found = f"{' and '.join(map(repr, names))}. Give numbers for all but one" if names else "none"
        raise ExplorerValueError(
            "plan_memory needs exactly one named dimension, as in MetaInfo(('batch', 128), torch.float32, True), "
            f"and got {found}."
        )
    if (name := next(iter(names))) in _COLUMNS:
        raise ExplorerValueError(f"The result has a column {name!r} already. Give the dimension another name.")
    return name


def _with_size(leaf: Any, size: int) -> Any:
    if not isinstance(leaf, MetaInfo):
        return leaf
    shape = [evaluate(dim or 0, lambda name: size) for dim in leaf.shape]
    return MetaInfo(shape, leaf.dtype, leaf.stop_gradient, leaf.device)


def _first_run(run: Callable[[int], Graph], sizes: tuple[int, ...]) -> tuple[int, Graph]:
    """The first of these sizes at which the code runs, and its graph."""
    for size in sizes[:-1]:
        with contextlib.suppress(Exception):
            return size, run(size)
    return sizes[-1], run(sizes[-1])


def _checkpoint_choices(graph: Graph) -> dict[str, list[str]]:
    """The modules of each set of repeated blocks that is worth checkpointing, by its glob."""
    members: defaultdict[str, list[str]] = defaultdict(list)
    for row in checkpoint_savings(graph):
        if (row.group_share_freed or 0) >= _LEAST_SHARE:
            members[row.group].append(row.module)
    return dict([(glob, paths) for glob, paths in members.items() if len(paths) > 1][:_MOST_PLANS])


def _plan_row(glob: str | None, fit: Fit, plain: Fit, name: str, limit: int) -> _PlanRow:
    """`fit` is the search's result with the modules `glob` checkpointed, and `plain` is its result without."""
    if not fit.size:
        needs = f"Not even {name}={fit.graph_size} fits in {bytes_text(limit)}: it needs {bytes_text(fit.peak)}."
        return _PlanRow(glob, size=0, note=f"{needs} {what_takes_the_room(fit.graph)}")

    def flops(graph: Graph, phase: str) -> int:
        return sum(op.flops or 0 for op in graph.ops if op.phase == phase)

    # The code may have checkpoints of its own, whose share of the forward pass is no part of the plan's cost.
    own = flops(plain.graph, "recompute") * flops(fit.graph, "forward") // (flops(plain.graph, "forward") or 1)
    notes = [f"The limit is not memory: {name}={fit.size + 1} raises {fit.error!r}."] if fit.error else []
    notes += lower_bounds(fit.graph)
    return _PlanRow(glob, fit.size, fit.peak, flops(fit.graph, "recompute") - own, " ".join(notes) or None)
