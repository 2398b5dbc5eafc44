"""What one pass of a Function, forward or backward, does with its tensors."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from explorer.runtime.derivatives.source import facts
from explorer.runtime.derivatives.source.values import (
    GLOBALS,
    NOTHING,
    AbstractValue,
    Aliases,
    UnsupportedSource,
    alias_of,
    is_container,
    join,
    origins,
)

# These members of `ctx` keep no tensor for backward.
_CTX_FLAGS = ("needs_input_grad", "mark_dirty", "mark_non_differentiable", "set_materialize_grads", "save_for_forward")


@dataclass
class Effects:
    """What is on `ctx`, and the origins of the tensors that were read or that escaped."""

    saved: AbstractValue | None = None  # `ctx.saved_tensors`
    attributes: dict[str, AbstractValue] = field(default_factory=dict)
    escaped: set[Hashable] = field(default_factory=lambda: {GLOBALS})
    read: set[Hashable] = field(default_factory=set)
    builds_graph: bool = False  # it may build an autograd graph of its own, which keeps whatever it reads

    def use(self, *values: AbstractValue) -> frozenset[Hashable]:
        """Note that the data of these values is read, and give their origins."""
        found = origins(*values)
        self.read |= found
        return found

    def escape(self, *values: AbstractValue) -> None:
        """Note that these values go where they cannot be followed."""
        self.escaped |= self.use(*values)

    def get_on_ctx(self, name: str) -> AbstractValue:
        """`ctx.name`."""
        if name in ("saved_tensors", "saved_variables"):
            return self.saved or ()
        if name not in self.attributes and name not in _CTX_FLAGS:
            raise UnsupportedSource(f"it reads `ctx.{name}`, which it was not seen to set")
        return self.attributes.get(name, NOTHING)

    def set_on_ctx(self, name: str, value: AbstractValue) -> None:
        """`ctx.name = value`."""
        if name in ("to_save", "__dict__"):
            raise UnsupportedSource(f"it sets `ctx.{name}`")
        self.attributes[name] = join(self.attributes.get(name), value)

    def call_on_ctx(self, name: str, args: AbstractValue) -> bool:
        """`ctx.name(*args)`. False if that is not one of torch's own methods."""
        if name == "save_for_backward":
            self.saved = join(self.saved, args)
        return name == "save_for_backward" or name in _CTX_FLAGS

    def call_torch(
        self,
        origin: Hashable,
        name: str,
        args: Sequence[AbstractValue],
        kwargs: dict[str, AbstractValue],
        discarded: bool,
    ) -> AbstractValue:
        """A call of one of torch's functions or tensor methods. `origin` stands for any memory that it allocates."""
        if name in facts.METADATA_NAMES:
            return NOTHING
        operands = [value for index, value in enumerate(args) if index != facts.TEMPLATE_OPERANDS.get(name)]
        found = self.use(*operands, *kwargs.values())
        in_place = name.endswith("_") or "out" in kwargs or "inplace" in kwargs
        if name == "set_" or (discarded and not in_place):  # it has some side effect, and may keep its operands
            self.escaped |= found
        if facts.makes_new_memory(name) and not in_place:
            return alias_of(origin)
        is_list = name.endswith(("split", "chunk", "unbind")) or (bool(args) and is_container(args[0]))
        return Aliases(found | {origin}, container=is_list)
