"""The summary's lines on wall time and on compiled graphs."""

from explorer.analysis.amounts import seconds_text
from explorer.analysis.compilation import breaks
from explorer.analysis.lines import PARTS, lines, wall_parts
from explorer.analysis.view.wording import clip, plural
from explorer.graph.model import Graph

_MOST_LINES, _LEAST_SHARE = 5, 0.03
_SHORT = 250e-6  # seconds per operator, with its Python. Below this, recording visibly inflates the times


def wall_time_lines(graph: Graph) -> list[str]:
    """Where the wall time went, and the costliest lines."""
    parts = wall_parts(graph)
    if graph.timing is None or not (total := sum(parts.values())):
        return []
    shares = ", ".join(f"{PARTS[part]} {seconds_text(time)} ({time / total:.0%})" for part, time in parts.items())
    text = [f"Wall time: {shares}. Recording added {seconds_text(graph.timing.overhead)}, which is left out."]
    timed = [(line.time.wall, line) for line in lines(graph) if line.time and line.time.wall > _LEAST_SHARE * total]
    for seconds, line in sorted(timed, key=lambda entry: -entry[0])[:_MOST_LINES]:
        place = f"{clip(line.source or '', 60)}  ({line.site})".lstrip() if line.site else "outside your code"
        text.append(f"{seconds_text(seconds):>9} {seconds / total:4.0%}  {place}")
    if total / 4 < parts.get("python", 0) + parts.get("operators", 0) < _SHORT * len(graph.ops):
        text.append("Operators this small, and the Python around them, run slower when traced, so both read high.")
    if graph.timing.is_sampled:
        text.append("A profiler was running, so lines were only sampled, and waits such as `.tolist()` were not seen.")
    return text


def compilation_lines(graph: Graph) -> list[str]:
    """How much of the forward work Dynamo captured."""
    if not (graph.compilation and graph.compilation.graphs):
        return []
    forward = [op.graph is not None for op in graph.ops if op.phase == "forward"]
    return [
        f"Dynamo captured {plural(graph.compilation.graphs, 'graph')} with {plural(len(breaks(graph)), 'break')}. "
        f"{sum(forward):,} of {plural(len(forward), 'forward op')} ran in a graph."
    ]
