"""Experiments look at real tensors, or replay with changed ones, when a trace with `check=True` ends.

Each file here registers its own with `@experiment`. They leave plain `Observation`s in the graph, which the checks in
`analysis/findings/checks/` judge, so a saved trace keeps its findings.
"""

import importlib
import math
import pkgutil
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from explorer.graph.errors import ExplorerError
from explorer.graph.model import Observation
from explorer.runtime.replay.live import LiveTrace

_Experiment = Callable[[LiveTrace], Iterable[Observation]]
_experiments: list[_Experiment] = []


def experiment(function: _Experiment) -> _Experiment:
    """Registers an experiment. If it raises, an observation under the function's name says why it was skipped."""
    _experiments.append(function)
    return function


def run_experiments(live: LiveTrace) -> None:
    """Adds the observations of every experiment to the trace's graph."""
    skip_experiments(live)  # this stands if the user interrupts the experiments
    observations = tuple(_finite(each) for function in _experiments for each in _attempt(function, live))
    live.graph = replace(live.graph, observations=observations)


def skip_experiments(live: LiveTrace) -> LiveTrace:
    """Notes that an interrupt kept the experiments from running, so that their checks do not count as passed."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    reason = "The run was interrupted before the experiments were made."
    skipped = tuple(Observation(function.__name__, skipped=reason) for function in _experiments)
    live.graph = replace(live.graph, observations=skipped)
    return live


def _attempt(function: _Experiment, live: LiveTrace) -> Iterator[Observation]:
    try:
        yield from function(live)
    except ExplorerError as refusal:
        yield Observation(function.__name__, skipped=str(refusal))
    except Exception as fault:  # it must not take the place of the traced code's own result or error
        yield Observation(function.__name__, skipped=f"The experiment failed with {fault!r}.")


def _finite(observation: Observation) -> Observation:
    """JSON has no NaN or infinity."""
    numbers = [(name, None if x is None or not math.isfinite(x) else float(x)) for name, x in observation.numbers]
    return replace(observation, numbers=tuple(numbers))
