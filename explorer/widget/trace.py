"""The widget of a trace."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import graphviz
import msgspec
import pandas as pd
import torch
import traitlets
from msgspec.structs import replace

from explorer.analysis.caching import gc_paused
from explorer.analysis.view import View
from explorer.graph import messages
from explorer.graph.errors import ExplorerError, ExplorerValueError
from explorer.graph.model import Graph, Status
from explorer.graph.view import Stale
from explorer.render import picture, text
from explorer.render.export import CHART_TABLES
from explorer.render.snapshot import pack, snapshot
from explorer.tables.sheet import LongTable, Sheet
from explorer.widget import cells, influence
from explorer.widget.bad_values import first_bad_value
from explorer.widget.base import Widget
from explorer.widget.budget import heads, pack_tables
from explorer.widget.colouring import overlay
from explorer.widget.values import Measurer, look_at

TABLE_SHARE = 0.3  # of the output's bytes
TABLE_ROWS = 1000  # the kernel serves the rest


class TraceWidget(Widget):
    """A trace's graph, as an ipywidget.

    `selection` is the key of the selected box, or None; it can also be set to a module's path or a variable's name.
    `colouring` is a pandas Series indexed by operator id or module path, or None.

    >>> import explorer, torch
    >>> model, batch = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.ReLU()), torch.ones(3, 4)
    >>> with explorer.trace() as step:
    ...     _ = model(batch)
    >>> widget = TraceWidget(View(step._graph), tables={"ops": step.ops})
    >>> widget.observe(lambda change: print(change.new), "selection")
    >>> widget.selection = "model.1"
    model.1
    >>> widget.colouring = step.ops()["flops"]
    """

    _kind = "trace"
    selection = traitlets.Unicode(None, allow_none=True).tag(sync=True)
    colouring = traitlets.Any(None)
    _stale: "traitlets.Dict[str, Any]" = traitlets.Dict().tag(sync=True)
    _statuses_to_save = traitlets.Unicode().tag(sync=True)  # for `Output.statuses`
    _overlay = traitlets.Any(None).tag(sync=True)

    def __init__(
        self,
        view: View,
        *,
        tables: Mapping[str, Callable[[], pd.DataFrame | LongTable]],
        statuses: Callable[[], Mapping[Any, Status | Literal["updated"]]] | None = None,
        value: Callable[[int], tuple[torch.Tensor, messages.Provenance]] | None = None,
        measure: Measurer = lambda tensor: None,
        replay: Callable[[], tuple[Graph, str | None]] | None = None,
        replayer: influence.Replayer | None = None,
    ) -> None:
        self._view, self._tables, self._statuses, self._read_value = view, tables, statuses, value
        self._measure, self._replay, self._replayer = measure, replay, replayer
        self._sheets: dict[str, Sheet] = {}
        self._snapshot: str | None = None
        overview = view.overview()
        super().__init__(overview.root.label, text.summary(view), view.graph.name, selection=overview.selection)

    @traitlets.validate("selection")
    def _locate(self, proposal: Any) -> str | None:
        return None if proposal.value is None else self._view.locate(proposal.value)

    @traitlets.observe("selection")
    def _drop_snapshot(self, change: object) -> None:
        self._snapshot = None  # the cached snapshot opens on the old selection

    @traitlets.validate("colouring")
    def _colour(self, proposal: Any) -> Any:
        if proposal.value is not None:
            self._overlay = msgspec.to_builtins(overlay(self._view, proposal.value))
        return proposal.value

    @traitlets.observe("colouring")
    def _uncolour(self, change: Any) -> None:
        if change.new is None:  # traitlets does not validate an assignment of None
            self._overlay = None

    def _catch_up(self) -> None:
        """Mark the captures that are no longer what was traced, by value id or, for a Python value, by name."""
        if self._statuses is None:
            return
        stale = {
            str(capture): msgspec.to_builtins(self._staleness(capture, status))
            for capture, status in self._statuses().items()
            if status != "same"
        }
        if stale != self._stale:
            self._sheets.pop("captures", None)
            self._snapshot = None
            with self.hold_sync():
                self._stale = stale
                # While no output shows the widget there is none to update, and the next one will have them.
                self._statuses_to_save = pack_tables((), self._stale_records()) if self._cells else ""

    def _stale_records(self) -> tuple[tuple[str, Stale], ...]:
        return tuple(msgspec.convert(self._stale, dict[str, Stale]).items())

    def _staleness(self, capture: int | str, status: Literal["mutated", "rebound", "gone", "updated"]) -> Stale:
        if status == "updated":
            return Stale("updated")
        name = capture if isinstance(capture, str) else self._view.graph.values[capture].name
        return Stale(status, name or "")

    def _digraph(self) -> graphviz.Digraph:
        return picture.to_graphviz(self._view)

    @gc_paused()
    def _packed(self, budget: int) -> str:
        sheets = {name: self._sheet(name) for name in self._tables}
        tables = heads(sheets, int(budget * TABLE_SHARE), TABLE_ROWS, whole=CHART_TABLES)
        graph, stale = self._view.graph, self._stale_records()
        places = [*(site.file for site in graph.sites), *(capture.defined_in for capture in graph.captures)]
        runs = cells.runs(places) if self._statuses else ()  # a loaded trace's cells ran in another kernel
        budget -= len(pack_tables((), stale)) + len(msgspec.json.encode(runs))
        taken = snapshot(self._view, budget=budget, tables=tables, at=self.selection)
        self._snapshot = pack(replace(taken, stale=stale, cells=runs))
        return self._snapshot

    def _content(self) -> str:
        return self._snapshot or super()._content()

    def _sheet(self, name: str) -> Sheet:
        if name not in self._tables:
            raise ExplorerValueError(f"There is no table `{name}`. The tables are {', '.join(self._tables)}.")
        if (sheet := self._sheets.get(name)) is None:
            sheet = self._sheets[name] = Sheet(self._tables[name](), self._view)
        return sheet

    def _reply(self, request: messages.Request) -> object:
        match request:
            case messages.LevelRequest():
                return self._view.level(request.key)
            case messages.DetailsRequest():
                return self._view.details(request.key)
            case messages.SearchRequest():
                return self._view.search(request.query)
            case messages.RelatedRequest():
                return self._view.related(request.key, request.direction)
            case messages.TableRequest():
                return self._sheet(request.name).page(request)
            case messages.BadValueRequest():
                if self._replay is None:
                    raise ExplorerError("This trace was not recorded in this process, so it cannot be run again.")
                return first_bad_value(self._view, *self._replay())
            case messages.InfluenceChoicesRequest():
                return influence.choices(self._view, request.key, request.target)
            case messages.InfluenceRequest():
                if self._replayer is None:
                    raise ExplorerError("This trace was not recorded in this process, so it cannot be run again.")
                return influence.rows(self._replayer, request)
            case messages.ValueRequest():
                if self._read_value is None:
                    raise ExplorerError("This trace holds no values, because it was not recorded in this process.")
                return look_at(*self._read_value(request.id), request.index, measure=self._measure)
