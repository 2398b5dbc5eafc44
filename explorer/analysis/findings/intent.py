"""Signs that a parameter was not meant to get a gradient in this step."""

import functools
import itertools
import re

from explorer.analysis.findings.cuts import NoGradientCause
from explorer.analysis.findings.dataflow import tensors
from explorer.analysis.findings.facts import GraphFacts
from explorer.graph.flow import module_of
from explorer.graph.model import Call, State

_AVERAGING_OPS = re.compile(r"aten\.(?:_foreach_|index_)?(?:add|lerp)_?\.")
_SELECTING_OPS = re.compile(r"aten\.(?:_local_scalar_dense|nonzero|topk|_unique2)\.")


def _with_parents(module: str | None) -> list[str]:
    """A module's path and those above it, outermost first."""
    return list(itertools.accumulate(module.split("."), "{}.{}".format)) if module else []


def _is_numbered(module: str) -> bool:
    """Whether a module is an entry of a `ModuleList` or a `Sequential`."""
    return module.rpartition(".")[2].isdigit()


class Intent:
    """Judges whether a parameter that got no gradient was left out on purpose."""

    def __init__(self, facts: GraphFacts) -> None:
        self._facts, self._graph = facts, facts.graph

    def is_outside_training(self, state: State) -> bool:
        """Whether the parameter's model never ran on it: it was only copied or averaged, or got other weights."""
        if state.module is None or state.in_optimizer:
            return False
        use = self._facts.first_use(state)
        if use is None and not self._functional_modules.isdisjoint(_with_parents(state.module)):
            return True
        user = None if use is None else module_of(self._graph, use)
        return self._active_modules.isdisjoint((*_with_parents(state.module), user))

    def is_unselected_expert(self, state: State) -> bool:
        """Whether the parameter is in a list or dict of modules, from which the code chose other entries."""
        paths = _with_parents(state.module)
        # The innermost module around the parameter that ran, and the modules between the two.
        owner = next((path for path in reversed(paths) if path in self._called_modules), None)
        below = paths if owner is None else paths[paths.index(owner) + 1 :]
        if owner in self._selecting_modules and any(map(_is_numbered, below)):  # a router chose
            return True
        for container, entry in itertools.pairwise(below):
            chosen = [path for path in self._called_modules if path.rpartition(".")[0] == container]
            is_alike = any(path + state.name.removeprefix(entry) in self._names for path in chosen)
            is_chosen_by_name = len(chosen) == 1 and not _is_numbered(entry)
            if is_alike and (owner is None or is_chosen_by_name):  # without an owner, the training loop chose
                return True
        return False

    def is_deliberate(self, state: State, cause: NoGradientCause) -> bool:
        """Whether the `cause` that kept a gradient from a parameter is evidently deliberate."""
        if state.in_optimizer is False or self.is_averaged(state):  # the other half of a GAN, a target network
            return True
        if cause == "unused":  # a library's layer may have weights for an optional input, such as a mask token
            return state.module in self._library_modules
        if cause == "not_in_loss":  # a model that only ran with gradients off computes a metric
            return self._used_with_gradients.isdisjoint(state.values)
        return cause == "no_grad" and not state.in_optimizer and self._is_teacher(state)

    def is_averaged(self, state: State) -> bool:
        """Whether the code updates a parameter with a moving average, as for a momentum encoder or a codebook."""
        versions = [self._graph.values[value] for value in state.values]
        is_new = not versions or versions[0].producer is not None  # made in the trace, so a sum only initialised it
        return not is_new and any(version.storage in self._averaged_storages for version in versions)

    def _is_teacher(self, state: State) -> bool:
        """Whether a parameter is in a separate model whose results are no input of any trained module."""
        models = self._called_modules.intersection(_with_parents(state.module))
        is_apart = bool(models and self._trained_modules) and models.isdisjoint(self._trained_modules)
        return is_apart and not self.feeds_training(state)

    def feeds_training(self, state: State) -> bool:
        """Whether the input of a module that learns was computed from a parameter."""
        return not self._trained_inputs.isdisjoint(state.values)

    @functools.cached_property
    def _library_modules(self) -> set[str]:
        ops = filter(self._facts.flow.is_in_library, range(len(self._graph.ops)))
        return {module for op in ops if (module := module_of(self._graph, op))}

    @functools.cached_property
    def _names(self) -> set[str]:
        return {state.name for state in self._graph.states}

    @functools.cached_property
    def _used_with_gradients(self) -> set[int]:
        return {value for op in self._graph.ops if op.grad_mode in ("on", "function") for value in op.inputs}

    @functools.cached_property
    def _calls(self) -> list[Call]:
        return [call for call in self._facts.module_calls if call.phase == "forward"]

    @functools.cached_property
    def _called_modules(self) -> set[str]:
        return {call.module for call in self._calls if call.module}

    @functools.cached_property
    def _trained_modules(self) -> set[str]:
        """The modules in which some parameter got a gradient."""
        return {
            path for state in self._graph.states if state.gradient is not None for path in _with_parents(state.module)
        }

    @functools.cached_property
    def _active_modules(self) -> set[str]:
        """The modules that ran their `forward` or got a gradient. A call such as `update_parameters` is no run."""
        ran = {path for call in self._calls if call.method is None for path in _with_parents(call.module)}
        return self._called_modules & (ran | self._trained_modules)

    @functools.cached_property
    def _functional_modules(self) -> set[str | None]:
        return {call.module for call in self._calls if call.action == "functional_call"}

    @functools.cached_property
    def _selecting_modules(self) -> set[str]:
        """The modules that choose by their data, as the router of a mixture of experts does."""
        choices = (op for op in self._facts.flow.forward_ops if _SELECTING_OPS.match(self._graph.ops[op].name))
        return {module for index in choices if (module := module_of(self._graph, index))}

    @functools.cached_property
    def _averaged_storages(self) -> set[int | None]:
        """The storages that hold a sum of tensors, or a copy of such a sum."""
        values = self._graph.values
        found: set[int | None] = set()
        for op in self._graph.ops:
            copies = op.name == "aten.copy_.default" and values[op.inputs[-1]].storage in found
            if op.phase == "forward" and len(op.inputs) > 1 and (copies or _AVERAGING_OPS.match(op.name)):
                found.update(values[value].storage for value in op.outputs)
        return found - {None}

    @functools.cached_property
    def _trained_inputs(self) -> set[int]:
        """The tensors that the inputs of the trained modules were computed from."""
        inputs = (value for call in self._calls if call.module in self._trained_modules for value in call.inputs)
        return self._facts.flow.ancestors(tensors(inputs))
