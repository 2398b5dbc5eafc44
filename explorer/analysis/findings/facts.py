"""What a check is given (`GraphFacts`), and the decorator that registers it (`check`)."""

import bisect
import functools
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar, cast

from explorer.analysis.findings.dataflow import Dataflow, tensors
from explorer.analysis.findings.gradient_log import GradientLog
from explorer.analysis.findings.leaves import plain_leaves
from explorer.analysis.saves import was_run
from explorer.graph.findings import CheckRegistry, Requirement
from explorer.graph.model import Call, Graph, Observation, State, Update

_T = TypeVar("_T")


class GraphFacts:
    """Facts about one graph that several checks share, each computed on first use.

    A trace can have 100,000 operators, so a check should start from these lists or from `flow.named`, and go through
    all of `graph.ops` only once it has a suspect.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.flow = Dataflow(graph)
        self._shared: dict[object, Any] = {}

    def shared(self, derive: Callable[["GraphFacts"], _T]) -> _T:
        """`derive(self)`, computed once for all the checks that ask. Do not change the result."""
        if derive not in self._shared:
            self._shared[derive] = derive(self)
        return cast(_T, self._shared[derive])

    def meets(self, requirement: Requirement) -> bool:
        """Whether the trace has what a check needs."""
        graph = self.graph
        match requirement:
            case "run":
                return was_run(graph)
            case "backward":
                return was_run(graph) and self.has_complete_backward
            case "step":
                return bool(self.step_calls)
            case "optimizer":
                return not graph.is_truncated and bool(self.updates)
            case "two_backwards":
                return len(self.backward_calls) >= 2
            case "two_updates":
                per_line = Counter(update.site for update in self.updates)
                return max(per_line.values(), default=0) >= 2
            case "three_updates":
                return len(self.updates) >= 3
            case "three_steps":
                return len(graph.steps) >= 3
            case "statistics":
                return self._has_statistics
            case "check":
                return graph.checked

    def observed(self, name: str) -> list[Observation]:
        """The observations of that name, from the experiments that could be made."""
        return [each for each in self.graph.observations if each.name == name and each.skipped is None]

    @functools.cached_property
    def _has_statistics(self) -> bool:
        return any(map(operator.attrgetter("stats"), self.graph.values))

    # Calls

    @functools.cached_property
    def module_calls(self) -> list[Call]:
        """The calls of modules, with their mirrors in backward."""
        return [call for call in self.graph.calls if call.kind == "module"]

    @functools.cached_property
    def backward_calls(self) -> list[Call]:
        """The calls that started a backward pass from the user's code."""
        calls = self.graph.calls
        return [call for call in calls if call.phase == "backward" and calls[call.parent or 0].phase != "backward"]

    @functools.cached_property
    def step_calls(self) -> list[Call]:
        """The calls of an optimizer's `step`, and the hand-written updates."""
        return [call for call in self.graph.calls if call.action == "step"]

    @functools.cached_property
    def updates(self) -> list[Update]:
        """The steps of all `torch.optim` optimizers, in running order."""
        return sorted((update for each in self.graph.optimizers for update in each.updates), key=lambda each: each.end)

    @functools.cached_property
    def scale_calls(self) -> list[Call]:
        """The calls of `GradScaler.scale`."""
        return [call for call in self.graph.calls if call.action == "scale"]

    # Backward

    @functools.cached_property
    def backward_ops(self) -> list[int]:
        """The operators of the backward passes."""
        return self.flow.in_phase("backward")

    def pass_of(self, op: int) -> int:
        """A number that two forward operators share if no backward pass ran between them."""
        return bisect.bisect(self.backward_ops, op)

    @functools.cached_property
    def differentiated(self) -> set[int]:
        """The forward operators for which backward ran an operator. Some, such as `add`, need none."""
        return {op for index in self.backward_ops if (op := self.graph.ops[index].forward_op) is not None}

    @functools.cached_property
    def gradient_log(self) -> GradientLog:
        """The history of each `.grad`. It is the most expensive fact, so a check should first rule out what it can."""
        return GradientLog(self.graph, self.backward_calls)

    @functools.cached_property
    def is_plain_loop(self) -> bool:
        """Whether there is one optimizer, and each backward pass is followed at once by a step that does some work."""
        ops, steps = self.graph.ops, self.step_calls
        if len(self.graph.optimizers) != 1 or not len(self.updates) == len(steps) == len(self.backward_calls):
            return False
        borders = ([op.phase for op in ops[step.start - 1 : step.start + 1]] for step in steps)
        return all(phases == ["backward", "optimizer"] for phases in borders)

    @functools.cached_property
    def gradients_read(self) -> set[int]:
        """The results of backward that a forward operator read, or that backward was called on in turn."""
        ops, values = self.graph.ops, self.graph.values
        read = self.losses.union(*[ops[op].inputs for op in self.flow.forward_ops])
        return {value for value in read if (op := values[value].producer) is not None and ops[op].phase == "backward"}

    @property
    def backward_refused(self) -> bool:
        """Whether backward failed because the loss does not require a gradient."""
        return self.graph.failure is not None and self.graph.failure.cause == "no_gradient"

    @property
    def has_complete_backward(self) -> bool:
        """Whether backward was recorded to its end, or was refused. Only then is a missing gradient a fact."""
        has_ended = bool(self.backward_calls) and self.graph.failure is None
        return not self.graph.is_truncated and (has_ended or self.backward_refused)

    @functools.cached_property
    def has_partial_backward(self) -> bool:
        """Whether `autograd.grad` or `backward(inputs=...)` ran, which skip the parameters not asked for."""
        return any(call.action != "backward" for call in self.backward_calls)

    @functools.cached_property
    def has_only_partial_backward(self) -> bool:
        """Whether every backward pass was `autograd.grad` or `backward(inputs=...)`, as for a saliency map."""
        return not self.backward_refused and all(call.action != "backward" for call in self.backward_calls)

    # Losses

    @functools.cached_property
    def losses(self) -> set[int]:
        """The tensors that backward was called on. If it was refused, the last scalar that forward computed."""
        roots = {value for call in self.backward_calls for value in tensors(call.inputs)}
        return roots or set(self.scalars[-1:] if self.backward_refused else ())

    @functools.cached_property
    def in_loss(self) -> set[int]:
        """The tensors that some loss was computed from, whether or not a gradient can get back to them."""
        return self.flow.sources(self.losses)

    @functools.cached_property
    def scalars(self) -> list[int]:
        """The single floating-point numbers that forward computed, in running order."""
        ops, values = self.graph.ops, self.graph.values
        made = [value for op in self.flow.forward_ops for value in ops[op].outputs if values[value].shape in ((), (1,))]
        return list(filter(self.flow.is_float, made))

    # Parameters

    @functools.cached_property
    def parameters(self) -> list[State]:
        """The parameters, and then the other leaf tensors that require a gradient."""
        return [*(state for state in self.graph.states if state.role == "parameter"), *self.leaves.values()]

    @functools.cached_property
    def parameter_of(self) -> dict[int, State]:
        """The parameter that a tensor is a version of."""
        return {value: state for state in self.parameters for value in state.values}

    @functools.cached_property
    def leaves(self) -> dict[str, State]:
        """By name, the leaf tensors that are no parameters, require a gradient and were used before backward."""
        end = self.backward_calls[-1].start if self.backward_calls else len(self.graph.ops)
        found = plain_leaves(self.graph, stepped=bool(self.step_calls))
        return {leaf.name: leaf for leaf in found if (use := self.first_use(leaf)) is not None and use < end}

    def first_use(self, state: State) -> int | None:
        """The first operator to read a parameter, other than to initialise it."""
        return min((self._first_uses[value] for value in state.values if value in self._first_uses), default=None)

    @functools.cached_property
    def _first_uses(self) -> dict[int, int]:
        ops = reversed(list(enumerate(self.graph.ops)))
        return {value: index for index, op in ops for value in op.inputs if value not in op.writes}


CHECKS = CheckRegistry[GraphFacts]()
check = CHECKS.register
