"""`Trace`: one run or program, with its tables, values and pictures.

pandas and the widget are imported where they are needed, so that recording starts without them.
"""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from explorer.analysis.caching import gc_paused
from explorer.analysis.lookup import find_value
from explorer.analysis.memory import saved_memory
from explorer.analysis.peak import peak_bytes
from explorer.analysis.view import View
from explorer.api.asserting import problems
from explorer.graph import file
from explorer.graph.errors import ExplorerError, ExplorerTypeError, ExplorerValueError
from explorer.graph.model import Graph
from explorer.runtime.core import statistics
from explorer.runtime.replay.influence import Influence
from explorer.runtime.replay.lazy import LazyTensor
from explorer.runtime.replay.live import LiveTrace
from explorer.runtime.replay.measuring import measure_by_replay

if TYPE_CHECKING:
    import graphviz
    import pandas as pd
    import torch

    from explorer.widget.trace import TraceWidget

_SAVED_ROWS = 100_000  # the most rows of a table that a saved file's viewer shows. `load` gives them all


class Trace:
    """What some PyTorch code did. `explorer.trace`, `%%trace` and `explorer.load` give one.

    >>> import explorer, torch
    >>> model, batch = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.ReLU()), torch.ones(3, 4)
    >>> with explorer.trace() as step:
    ...     loss = model(batch).sum()
    >>> step.modules()[["module", "type", "output_shapes", "parameters"]]
        module        type output_shapes  parameters
    0    model  Sequential     ((3, 2),)          10
    1  model.0      Linear     ((3, 2),)          10
    2  model.1        ReLU     ((3, 2),)           0
    >>> step.value("model.0")().shape
    torch.Size([3, 2])
    """

    def __init__(self, source: Graph | Callable[[], LiveTrace]) -> None:
        """`source` is a graph, or a function that finishes a recording when its results are first wanted."""
        self._source = source
        self._live: LiveTrace | None = None
        self._widget: TraceWidget | None = None

    @functools.cached_property
    def _view(self) -> View:
        if not isinstance(self._source, Graph):
            self._live = self._source()
            self._source = self._live.graph
        return View(self._source)

    @property
    def _graph(self) -> Graph:
        return self._view.graph  # while the view is alive, the analyses of its graph share their results

    @property
    def saved_bytes(self) -> int | None:
        """The most memory that autograd held for backward at once, apart from parameters and buffers."""
        return saved_memory(self._graph).peak

    @property
    def peak_bytes(self) -> int | None:
        """The most bytes of tensor storage alive at once, on the device that holds most.

        It is None for a program that was only read, a file of an earlier release, or a recording that stopped early.
        """
        return peak_bytes(self._graph)

    @property
    def flops(self) -> int:
        """The sum of the FLOPs that are known. `summary()` counts the operators without a formula."""
        return sum(op.flops or 0 for op in self._graph.ops)

    @property
    def selection(self) -> str | None:
        """The key of the box that is selected in the viewer. It can be set."""
        return self._widget.selection if self._widget else None

    @selection.setter
    def selection(self, key: str | None) -> None:
        self.show().selection = key

    def ops(self) -> "pd.DataFrame":
        """A row per operator, in running order."""
        from explorer.tables import trace

        return trace.ops(self._graph)

    def tensors(self) -> "pd.DataFrame":
        """A row per version of each tensor."""
        from explorer.tables import trace

        return trace.tensors(self._graph)

    def edges(self) -> "pd.DataFrame":
        """A row per use of a tensor by an operator."""
        from explorer.tables import trace

        return trace.edges(self._graph)

    def modules(self) -> "pd.DataFrame":
        """A row per forward call of a module."""
        from explorer.tables import trace

        return trace.modules(self._graph)

    def parameters(self) -> "pd.DataFrame":
        """A row per distinct parameter of the modules that ran. Tied weights count once."""
        from explorer.tables import trace

        return trace.states(self._graph, "parameter")

    def buffers(self) -> "pd.DataFrame":
        """A row per distinct buffer of the modules that ran."""
        from explorer.tables import trace

        return trace.states(self._graph, "buffer")

    def captures(self) -> "pd.DataFrame":
        """A row per thing that came from outside, in order of first use, with its status now."""
        from explorer.tables import trace

        return trace.captures(self._graph, self._live.statuses() if self._live else None)

    def exclusions(self) -> "pd.DataFrame":
        """A row per operand of each differentiable operator: whether its gradient needs it, and why."""
        from explorer.tables import gradients

        return gradients.exclusions(self._graph)

    def memory(self, device: "str | torch.device | None" = None) -> "pd.DataFrame":
        """A row per operator: the bytes alive once it has run, by role, on a device or else on the fullest one."""
        from explorer.tables import memory

        return memory.memory(self._graph, device)

    def at_peak(self, device: "str | torch.device | None" = None) -> "pd.DataFrame":
        """A row per storage alive at the peak, largest first. They add up to `peak_bytes`.

        >>> import explorer, torch
        >>> model, batch = torch.nn.Sequential(torch.nn.Linear(4, 100), torch.nn.ReLU()), torch.ones(50, 4)
        >>> with explorer.trace() as step, torch.no_grad():
        ...     _ = model(batch).sum()
        >>> step.peak_bytes, step.at_peak()[["name", "nbytes"]].values.tolist()[:2]
        (42800, [['the output of model.0', 20000], ['the output of model.1', 20000]])
        """
        from explorer.tables import memory

        return memory.at_peak(self._graph, device)

    def checkpoint_savings(self) -> "pd.DataFrame":
        """A row per module: what checkpointing it would free of the saved bytes and the peak, and add in FLOPs."""
        from explorer.tables import gradients

        return gradients.checkpoint_savings(self._graph)

    def lines(self) -> "pd.DataFrame":
        """A row per line of the user's code: its wall time with `time=True`, its operators, and its waits.

        >>> import explorer, torch
        >>> x = torch.ones(3)
        >>> with explorer.trace(time=True) as step:
        ...     numbers = x.tolist(), x.sum().item()
        >>> int(step.lines().syncs.sum())
        2
        """
        from explorer.tables import speed

        return speed.lines(self._graph)

    def graph_breaks(self) -> "pd.DataFrame":
        """A row per place where `torch.compile` ended a graph early, with the reason. It needs `compile=True`.

        >>> import explorer, torch
        >>> absolute = torch.compile(lambda x: x if x.sum() > 0 else -x)
        >>> with explorer.trace(compile=True) as step:
        ...     y = absolute(torch.ones(3))
        >>> step.graph_breaks().reason[0]
        "Data-dependent branching: the condition is a tensor's value"
        """
        from explorer.tables import speed

        return speed.graph_breaks(self._graph)

    def findings(self) -> "pd.DataFrame":
        """A row per problem, worst first. `summary()` says what was not checked."""
        from explorer.tables import gradients

        return gradients.findings(self._graph)

    def assert_clean(self, ignore: str | Iterable[str] = ()) -> None:
        """Raise `AssertionError` with the messages of all warnings and errors, but for the kinds in `ignore`.

        >>> import explorer, torch
        >>> model = torch.nn.Linear(4, 1)
        >>> with explorer.trace(check=True) as step:
        ...     model(torch.randn(8, 4)).square().mean().backward()
        >>> step.assert_clean(ignore=["hidden_capture"])
        """
        __tracebackhide__ = True  # pytest then shows the user's line
        if text := problems(self._graph, ignore):
            raise AssertionError(text)

    def value(self, key: int | str, *, call: int | None = None, output: int | None = None) -> LazyTensor:
        """What a tensor held then, from a kept copy or by running again just what it depends on.

        `key` is a tensor's id, a variable that the traced code assigned, or a module's path. `call` and `output`
        choose among a module's calls and the tensors that it returned, counting from 0.
        """
        live = self._require_live("Values")
        index = find_value(self._graph, key, call, output)
        return LazyTensor(lambda: live.value(index, key if isinstance(key, str) else None)[0])

    def replay(self, captures: Mapping[str, Any] | None = None, *, check: bool = True) -> dict[str, Any]:
        """The variables that the traced code assigned, computed again from today's captures or these replacements.

        It raises if a value that Python read on the way comes out differently, unless `check` is False.
        """
        return self._require_live("Replays").replay({} if captures is None else captures, check=check)

    def influence(
        self,
        source: int | str,
        target: int | str,
        *,
        dim: int | tuple[int, int],
        call: int | None = None,
        output: int | None = None,
    ) -> "pd.DataFrame":
        """How far each position of `target` (columns) moves when one position of `source` (rows) is changed.

        Both are keys as for `value`, and `call` and `output` choose the target. `dim` is a dimension of both, or a
        pair. 0 means no influence. Where it cannot be known the answer is `<NA>`, and `attrs["reason"]` says why.

        >>> import explorer, torch
        >>> x = torch.randn(3)
        >>> with explorer.trace() as step:
        ...     total = x.cumsum(0)
        >>> (step.influence("x", "total", dim=0) > 0).values.tolist()
        [[True, True, True], [False, True, True], [False, False, True]]
        """
        from explorer.tables.influence import influence

        live, graph = self._require_live("Experiments"), self._graph
        replays = Influence(live, find_value(graph, source, None, None), find_value(graph, target, call, output), dim)
        return influence(replays.rows(), replays.height, replays.width, replays.note)

    def snapshot(self) -> dict[str, Any]:
        """What the name of each by-reference capture leads to now. Names that are gone are left out."""
        return self._require_live("Snapshots").snapshot()

    def summary(self, key: str | None = None, *, depth: int | None = None) -> str:
        """The trace as text: totals, the tree of calls, and findings.

        `key` starts the tree at a box, named as for `show`. `depth` opens every box that many levels down, in place of
        just the main path.
        """
        from explorer.render.text import summary

        return _PrintedText(summary(self._view, key, depth))

    def show(self, key: str | None = None) -> "TraceWidget":
        """The trace's widget, with the box `key` selected. A module's path or a variable's name will do as a key."""
        if self._widget is None:
            from explorer.tables.tabs import tabs
            from explorer.widget.trace import TraceWidget

            view, live = self._view, self._live
            self._widget = TraceWidget(
                view,
                tables=tabs(view.graph, functools.partial(live.statuses, quick=True) if live else None),
                statuses=live.changes if live else None,
                value=live.value_or_current if live else None,
                measure=statistics.measure,
                replay=functools.partial(measure_by_replay, live) if live else None,
                replayer=functools.partial(Influence, live) if live else None,
            )
        if key is not None:
            self._widget.selection = key
        return self._widget

    def to_graphviz(self, *, labels: str | Iterable[str] = (), colour: str | None = None) -> "graphviz.Digraph":
        """The first view as a Graphviz graph that fits a slide.

        `labels` adds `settings`, `parameters` or `flops` to the boxes. `colour` names an amount, such as `flops`.
        """
        from explorer.render.picture import to_graphviz

        return to_graphviz(self._view, labels, colour)

    @gc_paused()
    def save(
        self,
        path: str | os.PathLike[str],
        *,
        source: bool = True,
        labels: str | Iterable[str] = (),
        colour: str | None = None,
    ) -> None:
        """Write `.explorer.json`, `.html`, `.svg`, `.png`, `.pdf` or `.dot`, by the suffix.

        No tensor's data is written. With `source=False`, no source text is either. `labels` and `colour` are for
        pictures, as in `to_graphviz`.
        """
        from explorer.render.export import export, trace_page
        from explorer.render.picture import to_graphviz
        from explorer.render.snapshot import pack_whole
        from explorer.tables.sheet import Sheet
        from explorer.tables.tabs import tabs

        path = os.path.expanduser(path)
        view = self._view if source else View(file.without_source(self._graph))
        tables = ((name, Sheet(table(), view).head(_SAVED_ROWS)) for name, table in tabs(view.graph).items())
        if (labels or colour) and path.lower().endswith((".json", ".html")):
            raise ExplorerValueError("labels and colour are for pictures. In the viewer, choose them in the toolbar.")
        if path.lower().endswith(".json"):
            file.write(path, view.graph, pack_whole(view, tables))
        else:
            export(path, lambda: trace_page(view, tables), lambda: to_graphviz(view, labels, colour))

    def __repr__(self) -> str:
        return self.summary()

    @gc_paused()
    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.show()._repr_mimebundle_(**options) if self._graph.ops or self._graph.failure else None

    def __reduce__(self) -> NoReturn:
        raise ExplorerTypeError('A trace cannot be pickled. Use `save("step.explorer.json")` and `explorer.load`.')

    def _require_live(self, what: str) -> LiveTrace:
        if self._graph.origin == "meta":
            raise ExplorerError(f"{what} need data, and this trace was made from shapes alone. Trace a real run.")
        if self._live is None:
            raise ExplorerError(f"{what} need the process that recorded the trace, and this one was read, not run.")
        return self._live


class _PrintedText(str):
    """A string that IPython shows as its lines, without quotes, when it is a cell's last expression."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
