"""Which operands the backward of a Python autograd.Function reads, worked out from its source."""

import inspect
from collections.abc import Hashable
from typing import Any

from torch.autograd import Function

from explorer.graph.model import Need, Rule
from explorer.runtime.derivatives.source.effects import Effects
from explorer.runtime.derivatives.source.facts import undecorated
from explorer.runtime.derivatives.source.flow import Interpreter
from explorer.runtime.derivatives.source.values import (
    CONTEXT,
    NOTHING,
    AbstractValue,
    Aliases,
    UnsupportedSource,
    alias_of,
    origins,
)


def function_rule(cls: type[Function]) -> Rule | None:
    """What the Function's backward reads, or None if even its arguments are unknown.

    Nothing is cached, because a notebook may redefine a helper function without redefining the class.
    """
    try:
        parameters = list(inspect.signature(cls.forward).parameters.values())
    except (AttributeError, TypeError, ValueError):
        return None
    if not _overrides(cls, "forward"):
        return None
    parameters = parameters if _overrides(cls, "setup_context") else parameters[1:]
    names = tuple(item.name for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD))
    try:
        if any(item.kind is item.VAR_POSITIONAL for item in parameters):
            raise UnsupportedSource("`forward` takes any number of arguments")
        return _rule_from_source(cls, names)
    except (UnsupportedSource, RecursionError) as error:
        needs = (*(Need("input", index) for index in range(len(names))), Need("output", 0))
        return Rule(tuple(enumerate(names)), ((0, "result"),), needs, names, doubt=str(error))


def _rule_from_source(cls: type[Function], names: tuple[str, ...]) -> Rule:
    inputs = tuple(alias_of(("input", index)) for index in range(len(names)))
    forward = Effects()
    interpreter = Interpreter(forward)
    if _overrides(cls, "setup_context"):
        result = interpreter.call(cls.forward, inputs, {})
        interpreter.call(cls.setup_context, [CONTEXT, inputs, result], {})
    else:
        result = interpreter.call(cls.forward, [CONTEXT, *inputs], {})

    # Backward is interpreted with a name in place of each thing on `ctx`, which shows which of them it reads.
    kept = {f"ctx.{name}": value for name, value in forward.attributes.items()}
    backward = Effects(attributes={name: alias_of(f"ctx.{name}") for name in forward.attributes})
    if isinstance(forward.saved, tuple):
        slots = {f"saved_tensors[{index}]": value for index, value in enumerate(forward.saved)}
        kept |= slots
        backward.saved = tuple(map(alias_of, slots))
    elif forward.saved is not None:  # the number or order of the saved tensors is known only at run time
        kept["saved_tensors"] = forward.saved
        backward.saved = Aliases(frozenset(["saved_tensors"]), container=True)
    read = _read_by_backward(cls, backward)

    needed = forward.escaped | origins(*(value for name, value in kept.items() if name in read))
    if forward.builds_graph:
        needed |= forward.read
    if _overrides(cls, "jvp"):  # what is on `ctx` may be there for forward mode
        read |= {name for name in kept if name.startswith("ctx.")}
    outputs = result if isinstance(result, tuple) else (result,)
    return Rule(
        inputs=tuple(enumerate(names)),
        outputs=tuple((index, f"result{index}" if len(outputs) > 1 else "result") for index in range(len(outputs))),
        needs=(
            *(Need("input", index) for index, value in enumerate(inputs) if origins(value) & needed),
            *(Need("output", index) for index, value in enumerate(outputs) if origins(value) & needed),
        ),
        differentiable=names,
        unread=tuple(name for name in kept if name not in read),
    )


def _read_by_backward(cls: type[Function], effects: Effects) -> set[Hashable]:
    method = next((name for name in ("backward", "vjp") if _overrides(cls, name)), None)
    if method is None:
        return set()
    function = getattr(cls, method)
    gradients: list[AbstractValue] = [
        NOTHING
        for item in list(inspect.signature(undecorated(function)).parameters.values())[1:]
        if item.kind not in (item.KEYWORD_ONLY, item.VAR_KEYWORD)
    ]
    result = Interpreter(effects).call(function, [CONTEXT, *gradients], {})
    return effects.read | origins(result)


def _overrides(cls: Any, method: str) -> bool:
    return getattr(cls, method, None) is not getattr(Function, method)
