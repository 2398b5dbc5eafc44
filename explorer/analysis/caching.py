"""Two ways to save time on large graphs: sharing results between analyses, and pausing the garbage collector."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

from explorer.graph.model import Graph

_Parameters = ParamSpec("_Parameters")
_Returned = TypeVar("_Returned")


class GraphCache:
    """While this object is alive, each `per_graph` function runs only once for `graph`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph  # keeps the graph's id from being reused
        self.results: dict[object, Any] = {}
        _caches[id(graph)] = self


_caches: weakref.WeakValueDictionary[int, GraphCache] = weakref.WeakValueDictionary()


def per_graph(
    analyse: Callable[Concatenate[Graph, _Parameters], _Returned],
) -> Callable[Concatenate[Graph, _Parameters], _Returned]:
    """Keeps the result in the graph's `GraphCache`, if it has one. Callers must not change the result."""

    @functools.wraps(analyse)
    def cached(graph: Graph, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Returned:
        cache, key = _caches.get(id(graph)), (analyse, *args, *kwargs.items())
        results: dict[object, _Returned] = {} if cache is None else cache.results
        if key not in results:
            results[key] = analyse(graph, *args, **kwargs)
        return results[key]

    return cached


@contextmanager
def gc_paused() -> Iterator[None]:
    """For code that makes many long-lived objects, which would set off full collections that find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
