"""Has Dynamo capture graphs for our backend, without disturbing the state of the user's own compilations."""

import collections
import re
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Literal, NamedTuple

import torch
from torch._C._dynamo import eval_frame

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_STEP = re.compile(r"\[(?:'([^']*)'|(-?\d+))\]|\.(\w+)")
_BRANCH = "Data-dependent branching"  # Dynamo gives its reasons only as text, and this is how one kind begins
_PLAIN_REASONS = {  # for the breaks that Dynamo names only by its own function
    "generic_jump": f"{_BRANCH}: the condition is a tensor's value",
    "step_unsupported": "Unsupported code, after which Dynamo cannot resume: the rest of the function runs eagerly",
    "comprehension_graph_break": "Unsupported code inside a comprehension, which runs eagerly",
}
RESUME_PREFIX = "torch_dynamo_resume_in_"  # of the function in which Dynamo goes on after a break


class Verdict(NamedTuple):
    """What Dynamo decided at a line: to end a graph, to give up on a function, or to compile one again."""

    kind: Literal["break", "skip", "recompile"]
    reason: str
    stack: list[tuple[str, int]]  # files and lines, outermost first
    graph: int | None = None  # the number of the graph that a break ended
    is_branch: bool = False  # the break is at an `if` or a loop's test on a tensor's value


def isolate(on_removal: Callable[[Callable[[], None]], object], on_verdict: Callable[[Verdict], None]) -> None:
    """Give Dynamo a fresh state, and register with `on_removal` the function that restores the old state.

    Otherwise the sizes that Dynamo sees during the trace would make the user's next compilation dynamic.
    """
    from torch._dynamo import config, convert_frame, pgo, utils

    sizes, metrics, counts = pgo._CODE_STATE, utils._compilation_metrics, convert_frame.FRAME_COMPILE_COUNTER.copy()
    ours: collections.deque[Any] = collections.deque()
    statistics = {name: counter.copy() for name, counter in utils.counters.items()}
    in_use = {id(code): _cache_size(code) for code in _codes_seen()}

    def forget() -> None:
        """Reset what Dynamo has stored on code objects, except where it has cached graphs of the user's.

        Older torch has one cache, so our graphs count towards the user's recompile limit. A crowded cache is reset
        too, since compiling again is better than reaching that limit.
        """
        for code in _codes_seen():
            before, size = in_use.get(id(code), 0), _cache_size(code)
            is_crowded = not _has_separate_caches() and size > max(before, config.recompile_limit // 2)
            if not before or is_crowded:
                eval_frame.reset_code(code)

    def restore() -> None:
        if utils._compilation_metrics is ours:
            forget()
            _treat_step_wrapper(eval_frame._FrameAction.DEFAULT)
            pgo._CODE_STATE, utils._compilation_metrics = sizes, metrics
            convert_frame.FRAME_COMPILE_COUNTER.clear()
            convert_frame.FRAME_COMPILE_COUNTER.update(counts)
            utils.counters.clear()
            utils.counters.update(statistics)
            for verdict in _verdicts(ours):
                on_verdict(verdict)

    on_removal(restore)
    utils._compilation_metrics, pgo._CODE_STATE = ours, collections.defaultdict(pgo.CodeState)
    forget()
    _treat_step_wrapper(eval_frame._FrameAction.SKIP)


def _treat_step_wrapper(action: Any) -> None:
    """The wrapper around an optimizer's `step` calls our hooks, which look for its frame. Dynamo would replace that.

    The `step` inside it is compiled either way.
    """
    wrapper = torch.optim.Optimizer.profile_hook_step(print)
    strategy = eval_frame._FrameExecStrategy(action, eval_frame._FrameAction.DEFAULT)
    eval_frame.set_code_exec_strategy(wrapper.__code__, strategy)


def _codes_seen() -> list[Any]:
    from torch._dynamo.convert_frame import input_codes

    return [code for ref in input_codes.seen if (code := ref()) is not None]


def _cache_size(code: CodeType) -> int:
    return len(eval_frame._debug_get_cache_entry_list(code))


def _has_separate_caches() -> bool:
    from torch._dynamo import eval_frame as wrappers

    return hasattr(wrappers, "_next_isolate_recompiles_id")


def cache_selector() -> Callable[[], object]:
    """A function that sends the running compiled call to our own cache, so that the user's limit is not used up.

    The call's wrapper puts the previous cache back. Older torch has only one cache, and this does nothing.
    """
    from torch._dynamo import eval_frame as wrappers

    if not _has_separate_caches():
        return lambda: None
    region = next(wrappers._next_isolate_recompiles_id)
    return lambda: eval_frame.set_eval_frame_isolate_recompiles_id(region)


def _verdicts(metrics: collections.deque[Any]) -> Iterator[Verdict]:
    compiled = set()
    for each in metrics:
        if each.co_filename is None or each.compile_id is None or each.is_runtime:
            continue
        function, start = str(each.compile_id).partition("/")[0], (each.co_filename, each.co_firstlineno)
        if each.fail_reason:
            where = (
                [(each.fail_user_frame_filename, each.fail_user_frame_lineno)] if each.fail_user_frame_lineno else []
            )
            yield Verdict("skip", _summary(each.fail_reason), [start, *where])
        elif each.recompile_reason and function in compiled:
            guard = re.sub(r"^\S+: |\s+#.*", "", each.recompile_reason.partition("\n")[0])
            yield Verdict("recompile", guard, [start])
        compiled.add(function)


def break_after(graph: torch.fx.GraphModule, number: int) -> Verdict | None:
    """The break that ended the graph of this number, if the graph did not reach the end of its function."""
    ended: Any = graph.compile_subgraph_reason
    if not ended.graph_break:
        return None
    stack, reason = [(frame.filename, frame.lineno) for frame in ended.user_stack or ()], _summary(ended.reason)
    return Verdict("break", reason, stack, number, is_branch=reason.startswith(_BRANCH))


def _summary(reason: str) -> str:
    """The headline and the explanation of one of Dynamo's long messages."""
    if plain := _PLAIN_REASONS.get(reason.partition(" ")[0]):
        return plain
    explanation = re.search(r"Explanation: (.*)", reason)
    headline = reason.strip().partition("\n")[0].rstrip(".")
    return f"{headline}: {explanation[1].strip()}" if explanation else headline


def frames_of(node: torch.fx.Node) -> list[tuple[str, int, str]]:
    """The file, line and function of each frame that made a node, outermost first."""
    return [(file, int(line), name) for file, line, name in _FRAME.findall(node.meta.get("stack_trace") or "")]


def modules_of(node: torch.fx.Node) -> list[tuple[str, str, type]]:
    """For each module call around a node, outermost first: its key, a path for `module_at`, and the class."""
    return [(key, path, cls) for key, (path, cls) in (node.meta.get("nn_module_stack") or {}).items()]


def module_at(path: str, variables: dict[str, Any], shared: dict[str, Any]) -> torch.nn.Module | None:
    """The module at a path such as `L['self'].layers.0`, given the compiled function's variables and globals."""
    found: Any = {"L": variables, "G": shared}.get(path[:1])
    for key, index, name in _STEP.findall(path[1:]):
        step = key or index or name
        if isinstance(found, list | tuple):
            found = found[int(step)] if step.lstrip("-").isdigit() and int(step) < len(found) else None
        elif isinstance(found, dict):
            found = found.get(int(index) if index else step)
        else:
            members = getattr(found, "__dict__", {})
            found = members.get("_modules", {}).get(step, members.get(step))
    return found if isinstance(found, torch.nn.Module) else None
