"""The backend for `compile=True`: it runs Dynamo's graphs eagerly, and notes which operators belong to which.

A graph is flat, and the recorder learns lines and modules from the stack. So each node is run from inside stand-ins
for the frames that Dynamo traced it in: functions that have the same file, lines and `self`, and do nothing
but call the next stand-in or node.
"""

import ast
import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from explorer.runtime._torch import dynamo
from explorer.runtime._torch.compiler import Stance, is_dynamo_code
from explorer.runtime.core.scope import variables_of
from explorer.runtime.recording.installation import Installation
from explorer.runtime.recording.log import CompileLog
from explorer.runtime.recording.mode import RecordingMode
from explorer.runtime.recording.records import GRAPH_FRAME


class _TracedFrame(NamedTuple):
    """One frame that Dynamo traced."""

    file: str
    name: str
    call_key: str = ""  # tells two calls of one module apart
    module: str | None = None  # a path for `dynamo.module_at`


class _PlacedNode(NamedTuple):
    """A node as seen from one frame."""

    node: Node
    line: int  # in that frame
    below: list[tuple[_TracedFrame, int]]  # the frames between there and the node, outermost first, with their lines


class _StandIn(NamedTuple):
    """The code that stands in for a frame, and what each of its statements runs."""

    code: CodeType
    module: str | None
    parts: list["_StandIn | Node"]


class GraphCapture:
    """A Dynamo backend. Dynamo caches by backend, so each recording makes a new one and captures anew."""

    def __init__(self, mode: RecordingMode) -> None:
        self.log = CompileLog()
        self._mode = mode

    def start(self, stance: Stance, installation: Installation) -> None:
        """Capture until the installation is removed."""
        dynamo.isolate(installation.on_removal, self.log.verdicts.append)
        stance.capture(self, dynamo.cache_selector())

    def __call__(self, graph: GraphModule, example_inputs: Any) -> Callable[..., Any]:
        self.log.graph_count += 1
        number, runner = self.log.graph_count, _GraphRunner(graph)
        if verdict := dynamo.break_after(graph, number):
            self.log.verdicts.append(verdict)

        def run(*args: Any) -> Any:
            recorder = self._mode.recorder
            start = len(recorder.ops) if recorder else 0
            try:
                return runner.run(args, sys._getframe(1))
            finally:
                if recorder is not None:
                    recorder.measured.graph_runs.append((number, range(start, len(recorder.ops))))

        return run


class _GraphRunner:
    """Runs the nodes of an fx graph, each from inside the stand-ins for its frames."""

    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph
        nodes = list(graph.graph.nodes)
        self._inputs, self._output = [node for node in nodes if node.op == "placeholder"], nodes[-1]
        self._last_uses = {used: node for node in nodes for used in node.all_input_nodes}
        body = [node for node in nodes[:-1] if node.op != "placeholder"]
        self._parts = _group_by_frame([_PlacedNode(node, 0, _stack(node)) for node in body])

    def run(self, args: tuple[Any, ...], caller: FrameType) -> Any:
        """Run the graph for the compiled function, which is `caller` or above it."""
        while is_dynamo_code(caller.f_code) and caller.f_back:
            caller = caller.f_back
        module_at = functools.partial(dynamo.module_at, variables=variables_of(caller), shared=caller.f_globals)
        values = dict(zip(self._inputs, args, strict=True))
        for part, _ in self._parts:
            self._run_part(part, values, module_at)
        return map_arg(self._output.args[0], values.__getitem__)

    def _run_part(self, part: _StandIn | Node, values: dict[Node, Any], module_at: Callable[[str], Any]) -> None:
        if isinstance(part, _StandIn):
            steps = [functools.partial(self._run_part, inner, values, module_at) for inner in part.parts]
            FunctionType(part.code, {})(part.module and module_at(part.module), steps)
            return
        args, kwargs = map_arg(part.args, values.__getitem__), map_arg(part.kwargs, values.__getitem__)
        target: Any = part.target
        if part.op == "call_method":
            target, args = getattr(args[0], target), args[1:]
        elif part.op != "call_function":
            target = operator.attrgetter(target)(self._graph)
        result = target if part.op == "get_attr" else target(*args, **kwargs)
        if part.users:
            values[part] = result
        for used in part.all_input_nodes:
            if self._last_uses[used] is part:
                del values[used]


def _stack(node: Node) -> list[tuple[_TracedFrame, int]]:
    """The frames around a node, each with its line. Dynamo lists modules apart, and leaves out torch's own frames."""
    frames, stack = dynamo.frames_of(node), []
    if frames:
        file, line, _ = frames.pop(0)
        stack.append((_TracedFrame(file, GRAPH_FRAME), line))
    for call, path, cls in dynamo.modules_of(node):
        code = getattr(inspect.unwrap(getattr(cls, "forward", cls)), "__code__", None)
        own = (code.co_filename, code.co_name) if code else None
        at = next((index for index, (file, _, name) in enumerate(frames) if (file, name) == own), None)
        if at is None:  # one of torch's own modules
            stack.append((_TracedFrame(torch.nn.__file__, "forward", call, path), 1))
        else:
            stack += [(_TracedFrame(file, name), line) for file, line, name in frames[:at]]
            stack.append((_TracedFrame(frames[at][0], "forward", call, path), frames[at][1]))
            del frames[: at + 1]
    return stack + [(_TracedFrame(file, name), line) for file, line, name in frames]


def _group_by_frame(nodes: list[_PlacedNode]) -> list[tuple[_StandIn | Node, int]]:
    """What one frame runs, each with its line. Consecutive nodes in the same inner frame become one stand-in."""

    def line_and_callee(placed: _PlacedNode) -> tuple[int, _TracedFrame | None]:
        return placed.line, placed.below[0][0] if placed.below else None

    parts: list[tuple[_StandIn | Node, int]] = []
    for (line, callee), group in itertools.groupby(nodes, line_and_callee):
        if callee is None:
            parts += [(placed.node, line) for placed in group]
        else:
            inner = _group_by_frame([_PlacedNode(node, below[0][1], below[1:]) for node, _, below in group])
            code = _stand_in_code(callee.file, callee.name, tuple(at for _, at in inner))
            parts.append((_StandIn(code, callee.module, [part for part, _ in inner]), line))
    return parts


@functools.lru_cache(maxsize=256)
def _stand_in_code(file: str, name: str, lines: tuple[int, ...]) -> CodeType:
    """The code of a function of `self` and `steps` that calls each step from the next of these lines."""
    # A call whose result is not assigned would look like a tensor that the user threw away.
    tree: Any = ast.parse("def f(self, steps):\n" + "".join(f" _ = steps[{at}]()\n" for at in range(len(lines))))
    for part, line in [(tree, lines[0]), *zip(tree.body[0].body, lines, strict=True)]:
        for node in ast.walk(part):
            vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    code = next(each for each in compile(tree, file, "exec").co_consts if isinstance(each, CodeType))
    return code.replace(co_name=name, co_qualname=name)
