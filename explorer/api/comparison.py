"""Two traces, aligned by structure or by value."""

import functools
import os
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from explorer.analysis.comparison import Diff, ValueDiff
from explorer.analysis.view import View
from explorer.api.trace import Trace
from explorer.graph.errors import ExplorerError, ExplorerTypeError, ExplorerValueError
from explorer.graph.file import without_source
from explorer.graph.view import Difference
from explorer.render.differences import NO_STATS, SHORT_LIST, listed, value_report, verdict
from explorer.render.text import headline
from explorer.runtime.replay.distances import ReplayedValues
from explorer.runtime.replay.live import LiveTrace

if TYPE_CHECKING:
    import pandas as pd

    from explorer.widget.comparison import ComparisonWidget


class Comparison:
    """What differs between two traces. `explorer.compare` makes one, and has an example."""

    def __init__(self, views: tuple[View, View], make_diff: Callable[[View, View], Diff | ValueDiff]) -> None:
        self._make_diff = make_diff
        self._diff = make_diff(*views)

    def table(self) -> "pd.DataFrame":
        """A row per call that was `added`, `removed` or `changed`. Columns that end in `_a` and `_b` give each side.

        By value, a row per tensor that both compute, with its `error` and `tolerance`.
        """
        from explorer.tables.comparison import differences, errors

        return errors(self._diff) if isinstance(self._diff, ValueDiff) else differences(self._diff)

    @property
    def first_divergence(self) -> Difference | None:
        """The first call whose numbers differ, or None: its `label`, its `left` and `right` keys, and a `note`.

        Where an added or removed call is the cause, it is that call, and one key is None. By structure, it
        warns if either trace has no statistics.
        """
        if isinstance(self._diff, Diff) and self._diff.statistics is None:
            warnings.warn(NO_STATS, stacklevel=2)
        return self._diff.divergence

    def show(self) -> "ComparisonWidget":
        """A widget of the two graphs side by side, with differences coloured and the selection linked."""
        from explorer.widget.comparison import ComparisonWidget

        return ComparisonWidget(self._diff, _title(self._diff), repr(self))

    def save(self, path: str | os.PathLike[str], *, source: bool = True) -> None:
        """Writes the side-by-side view as an offline `.html` page, or as `.svg`, `.png`, `.pdf` or `.dot`.

        With `source=False`, no source text is written.
        """
        from explorer.render.export import SUFFIXES, export, page
        from explorer.render.picture import side_by_side
        from explorer.render.snapshot import contrast

        if Path(path).suffix.lower() not in SUFFIXES:
            forms = ", ".join(SUFFIXES)
            raise ExplorerValueError(
                f"A comparison is saved as {forms}, not as `{Path(path).name}`. See also `table()`."
            )
        diff = self._diff
        if not source:  # keys and labels quote the source too, so the traces are compared again without it
            diff = self._make_diff(*(View(without_source(view.graph)) for view in diff.views))
        export(
            os.path.expanduser(path),
            lambda: page(contrast(diff, budget=None), _title(diff)),
            lambda: side_by_side(contrast(diff, budget=0)),
        )

    def __repr__(self) -> str:
        diff = self._diff
        if isinstance(diff, ValueDiff):
            return "\n".join([f"{_title(diff)}, by value", *value_report(diff)])
        found, changes = listed(diff), Counter(row.difference.change for row in diff.rows)
        counts = ", ".join(f"{count:,} {change}" for change, count in changes.items())
        lines = [f"{_title(diff)}: {counts or 'the same structure'}"]
        lines += [f"{side}: {headline(view)}" for side, view in zip("ab", diff.views, strict=True)]
        lines += [f"  {one.change:8}{one.label}  {one.note}".rstrip() for one in found[:SHORT_LIST]]
        if len(diff.rows) > SHORT_LIST:
            lines.append(f"  `table()` lists all {len(diff.rows):,}.")
        return "\n".join([*lines, verdict(diff)])

    def _repr_mimebundle_(self, **options: object) -> object:
        return self.show()._repr_mimebundle_(**options)


def _title(diff: Diff | ValueDiff) -> str:
    return " and ".join(view.node("").label for view in diff.views)


def compare(
    a: Trace, b: Trace, by: Literal["structure", "value"] = "structure", *, rtol: float | None = None
) -> Comparison:
    """Aligns two traces by structure, so that one inserted layer is one difference, or by their tensors' values.

    `by="value"` is for a port or a rewrite: names and grouping do not matter. `rtol` is the relative error that
    counts as equal. By default it is 1e-6 by structure, and suits the dtype by value.

    >>> import explorer, torch
    >>> model, batch = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)), torch.ones(3, 4)
    >>> with explorer.trace() as before:
    ...     _ = model(batch)
    >>> _ = model.insert(1, torch.nn.ReLU())
    >>> with explorer.trace() as after:
    ...     _ = model(batch)
    >>> explorer.compare(before, after).table()[["change", "name", "type"]]
      change     name  type
    0  added  model.1  ReLU
    >>> explorer.compare(after, after, by="value").first_divergence is None
    True
    """
    for given in (a, b):
        if not isinstance(given, Trace):
            advice = "Open a file with `explorer.load`, or record one with `explorer.trace`."
            raise ExplorerTypeError(f"compare takes two traces, not a {type(given).__name__}. {advice}")
    if rtol is not None and not (isinstance(rtol, int | float) and rtol >= 0):
        raise ExplorerValueError(f"rtol must be a number from 0 up, not {rtol!r}.")
    way = by.strip().lower() if isinstance(by, str) else by
    if way not in ("structure", "value"):
        raise ExplorerValueError(f'by must be "structure" or "value", not {by!r}.')
    views = a._view, b._view  # this finishes the recordings, which sets `_live`
    if way == "structure":
        return Comparison(views, functools.partial(Diff, rtol=rtol))
    lives = [each._live if each._graph.origin == "run" else None for each in (a, b)]
    return Comparison(views, functools.partial(_by_value, lives=lives, rtol=rtol))


def _by_value(left: View, right: View, lives: list[LiveTrace | None], rtol: float | None) -> ValueDiff:
    views = left, right
    diff = ValueDiff(*views, [functools.partial(ReplayedValues, live) if live else None for live in lives], rtol)
    for side, view, is_known, missing in zip("ab", views, diff.match.is_known, diff.match.missing, strict=True):
        if is_known:
            continue
        refusal = f"Trace {side} cannot be compared by value:"
        if view.graph.origin != "run" or not any(op.phase == "forward" for op in view.graph.ops):
            raise ExplorerError(
                f"{refusal} it computed nothing on real data. Trace a real run, or compare by structure."
            )
        reason = f" {missing}" if missing else ""
        raise ExplorerError(
            f"{refusal} its result has neither values nor statistics.{reason} Record it with `stats=True`."
        )
    return diff
