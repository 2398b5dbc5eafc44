"""Which operands the gradient of an operator reads. Formulas are matched to overloads as torchgen matches them."""

import functools
from collections.abc import Iterator
from typing import Any, Literal

import torch

from explorer.graph.errors import ExplorerTypeError, ExplorerValueError
from explorer.graph.model import Need, Rule
from explorer.runtime._torch.formulas import YamlEntry, entries, formulas
from explorer.runtime._torch.operators import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    find_schema,
    has_kernel,
    is_dispatched,
    schema_of,
)

Schema = torch.FunctionSchema

# The differentiable arguments of the operators whose autograd kernels are written by hand. They keep no tensor.
_HAND_WRITTEN = {"copy_": ("self", "src"), "_fw_primal": ("self",), "_make_dual": ("primal",)}


@functools.lru_cache(maxsize=8192)
def operator_rule(op: OpOverload) -> Rule | None:
    """What the gradient of `op` reads, or None for a composite, custom or higher-order operator."""
    if not isinstance(op, OpOverload) or op.namespace != "aten" or not has_own_gradient(op):
        return None
    try:
        return _rule_from_formulas(schema_of(op))
    except (OSError, ValueError, LookupError, RuntimeError):
        return None  # this torch lacks the formulas, or has changed their syntax


def has_own_gradient(op: OpOverload) -> bool:
    """Whether autograd treats `op` as one step. A composite is differentiated through what it happens to call."""
    return has_kernel(op, "Autograd") and not has_kernel(op, "CompositeImplicitAutograd")


def overwritten_outputs(op: OpOverload) -> dict[int, int]:
    """For each return that is an argument written in place, the position of that argument."""
    schema = schema_of(op)
    written = {
        frozenset(argument.alias_info.before_set): position
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    }
    aliases = {
        position: frozenset(result.alias_info.before_set)
        for position, result in enumerate(schema.returns)
        if result.alias_info
    }
    return {position: written[alias] for position, alias in aliases.items() if alias in written}


def find_overload(op: object) -> OpOverload | None:
    """The overload that `op` is or names, or None for a higher-order operator."""
    found = _by_name(op) if isinstance(op, str) else op
    if isinstance(found, OpOverloadPacket):
        overloads = found.overloads()
        if "default" not in overloads or not is_dispatched(found.default):
            names = [name for name in overloads if is_dispatched(getattr(found, name))]
            choices = ", ".join(f"{found}.{name}" for name in names or overloads)
            raise ExplorerValueError(f"`{found}` has no default overload. Name one of {choices}.")
        found = found.default
    if isinstance(found, HigherOrderOperator):
        return None
    if not isinstance(found, OpOverload):
        raise ExplorerTypeError(
            f"Expected an operator overload such as torch.ops.aten.mul.Tensor, its name, or an autograd.Function "
            f"class, and got a {type(op).__name__}. A trace's ops() table names the overloads that a call runs."
        )
    return found


def _by_name(name: str) -> Any:
    parts = name.removeprefix("torch.ops.").replace("::", ".").split(".")
    for path in (["aten", *parts], parts):
        try:
            found = functools.reduce(getattr, path, torch.ops)
        except (AttributeError, RuntimeError):
            continue
        if isinstance(found, OpOverload | OpOverloadPacket | HigherOrderOperator):
            return found
    raise ExplorerValueError(
        f"torch has no operator named {name!r}. Names look like 'aten.mul.Tensor'; exclusion_table() lists them."
    )


def _rule_from_formulas(schema: Schema) -> Rule:
    inputs = tuple((index, item.name) for index, item in enumerate(schema.arguments) if _is_tensor(item))
    results = _result_names(schema)
    outputs = tuple((index, results[index]) for index, item in enumerate(schema.returns) if _is_tensor(item))
    name = schema.name.removeprefix("aten::")
    has_out = any(argument.is_out for argument in schema.arguments)
    match = None if has_out else _matching_entry(name, schema)
    if match is None:
        return Rule(inputs, outputs, differentiable=_HAND_WRITTEN.get(name, ()))
    entry, reference = match
    # A foreach operator borrows the formula of an operator whose arguments may have other names.
    renamed = {theirs.name: ours.name for theirs, ours in zip(reference.arguments, schema.arguments, strict=False)}
    # The node of a foreach operator that returns a list always saves every list that its formula mentions.
    keeps_all = name.startswith("_foreach_") and bool(schema.returns)
    found = formulas(entry, set(renamed), metadata=keeps_all and reference is not schema)
    targets = {renamed[target] for formula in found for target in formula.targets}
    differentiable = tuple(argument for _, argument in inputs if argument in targets)

    def need(side: Literal["input", "output"], index: int, word: str) -> Iterator[Need]:
        """The need for the operand that the formulas call `word`, if any of them reads it."""
        readers = {renamed[target] for formula in found for target in formula.reads.get(word, ())}
        if readers:
            only_for = tuple(argument for argument in differentiable if argument in readers)
            yield Need(side, index, () if keeps_all or only_for == differentiable else only_for)

    needs = [item for index, _ in inputs for item in need("input", index, reference.arguments[index].name)]
    words = dict(enumerate(_result_names(reference)))  # a functional variant has more results than its reference
    needs += [item for index, _ in outputs for item in need("output", index, words.get(index, ""))]
    if not schema.returns and any(need("output", 0, "result")):  # an in-place foreach leaves its result in `self`
        needs = [Need("input", 0), *(item for item in needs if item.index != 0)]
    return Rule(inputs, outputs, tuple(needs), differentiable)


def _matching_entry(name: str, schema: Schema) -> tuple[YamlEntry, Schema] | None:
    """The `derivatives.yaml` entry for `schema`, with the schema that it is written for, which may be a variant's."""
    index = entries()
    for entry in index.get(name, ()):
        if entry.overload == schema.overload_name:
            return entry, schema
    base = name.removesuffix("_functional").removesuffix("_")
    foreach = base.startswith("_foreach_")
    if foreach:
        base = base.removeprefix("_foreach_")
        names = [base, "zero_"] if name == "_foreach_zero_" else [base]
    else:
        names = [base] if name.endswith("_") else [base, base + "_", base.removesuffix("_copy")]
    for entry in (entry for candidate in names for entry in index.get(candidate, ())):
        reference = find_schema(f"aten::{entry.name}", entry.overload)
        is_match = _is_foreach_of(schema, reference) if foreach else _signature(schema) == _signature(reference)
        if is_match:
            return entry, reference
    return None


def _signature(schema: Schema) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in schema.arguments]


def _is_foreach_of(foreach: Schema, reference: Schema) -> bool:
    """Whether `foreach` applies `reference` to the members of its lists. It may leave out `alpha`."""
    ours, theirs = foreach.arguments, reference.arguments
    if len(theirs) > len(ours) and theirs[-1].name == "alpha":
        theirs = theirs[:-1]
    return len(ours) == len(theirs) and all(
        str(a.type) in (str(b.type), f"List[{b.type}]") for a, b in zip(ours, theirs, strict=True)
    )


def _is_tensor(argument: torch.Argument) -> bool:
    return "Tensor" in str(argument.type)


def _result_names(schema: Schema) -> list[str]:
    single = len(schema.returns) == 1
    return [item.name or ("result" if single else f"result{index}") for index, item in enumerate(schema.returns)]
