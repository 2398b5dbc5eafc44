"""Follows tensors through the source of an autograd.Function, without running any of it.

Whatever is handed to code that cannot be followed has escaped, and counts as needed. Where even that would not be
safe, the walk ends in `Doubt`.
"""

import ast
import builtins
import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from explorer.runtime.gradients import source_facts as facts
from explorer.runtime.gradients.source_values import (
    NOTHING,
    OUTSIDE,
    Abstract,
    Context,
    Doubt,
    Held,
    Known,
    is_container,
    join,
    only,
    origins,
)

_MAX_DEPTH = 16
_MAX_ROUNDS = 8
_MAX_STEPS = 100_000
_CTX_FLAGS = ("needs_input_grad", "mark_dirty", "mark_non_differentiable", "set_materialize_grads", "save_for_forward")
_REFLECTION = ("locals", "vars", "eval", "exec", "_getframe", "currentframe")


@dataclass
class Walk:
    """What one pass, forward or backward, does with its tensors."""

    saved: Abstract | None = None  # `ctx.saved_tensors`
    attributes: dict[str, Abstract] = field(default_factory=dict)
    escaped: set[Hashable] = field(default_factory=lambda: {OUTSIDE})
    read: set[Hashable] = field(default_factory=set)
    records: bool = False  # it may build an autograd graph of its own, which keeps whatever it reads
    steps: int = 0
    _active: dict[Hashable, Abstract | None] = field(default_factory=dict)
    _syntax: dict[CodeType, ast.FunctionDef] = field(default_factory=dict)

    def call(self, function: Any, args: Sequence[Abstract], kwargs: dict[str, Abstract]) -> Abstract:
        """Walk a Python function. A recursive call gives what the function is so far known to return."""
        self.records |= facts.may_enable_grad(function)
        function = facts.undecorated(function)
        variables = _bind(function, args, kwargs)
        key = (function, *variables.values())
        if key in self._active:
            self._active[key] = result = self._active[key] or NOTHING
            return result
        if len(self._active) >= _MAX_DEPTH:
            raise Doubt(f"the calls of `{function.__name__}` nest too deeply")
        code = function.__code__
        if code not in self._syntax:
            self._syntax[code] = facts.syntax(code)
        self._active[key] = None
        try:
            for _ in range(_MAX_ROUNDS):
                result = _Frame(self, function, variables).run(self._syntax[code])
                assumed = self._active[key]
                if assumed is None or join(assumed, result) == assumed:
                    return result
                self._active[key] = join(assumed, result)
        finally:
            del self._active[key]
        raise Doubt(f"the recursion of `{function.__name__}` does not settle")


def _bind(function: FunctionType, args: Sequence[Abstract], kwargs: dict[str, Abstract]) -> dict[str, Abstract]:
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:
        raise Doubt(f"the arguments of `{function.__name__}` cannot be matched") from None
    variables: dict[str, Abstract] = {}
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            variables[name] = Held(origins(*given.get(name, {}).values()), container=True)
        else:
            default = () if parameter.kind is parameter.VAR_POSITIONAL else Known(parameter.default)
            variables[name] = given.get(name, default)
    return variables


class _Frame:
    """One call of one function. Code that may not run adds to what a variable stands for, and never replaces it."""

    def __init__(self, walk: Walk, function: FunctionType, variables: dict[str, Abstract]) -> None:
        self.walk, self.function = walk, function
        self.variables: dict[str, Abstract] = {}
        self.arguments = variables
        self.shared: set[str] = set()  # names that other code can read
        self.certain = True
        self.result: Abstract | None = None

    def run(self, definition: ast.FunctionDef) -> Abstract:
        for node in (node for statement in definition.body for node in ast.walk(statement)):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                self.shared |= {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
            elif isinstance(node, ast.Global | ast.Nonlocal):
                self.shared |= set(node.names)
            elif isinstance(node, ast.Yield | ast.YieldFrom | ast.Await | ast.Match | ast.ClassDef):
                raise Doubt(f"`{definition.name}` uses `{type(node).__name__.lower()}`")
        for name, value in self.arguments.items():
            self.assign(ast.Name(name), value)
        self.block(definition.body)
        return NOTHING if self.result is None else self.result

    def use(self, *values: Abstract) -> frozenset[Hashable]:
        found = origins(*values)
        self.walk.read |= found
        return found

    def escape(self, *values: Abstract) -> None:
        self.walk.escaped |= self.use(*values)

    @contextlib.contextmanager
    def maybe(self) -> Iterator[None]:
        certain, self.certain = self.certain, False
        yield
        self.certain = certain

    def repeat(self, body: Callable[[], object]) -> None:
        with self.maybe():
            for _ in range(_MAX_ROUNDS):
                before = dict(self.variables), dict(self.walk.attributes)
                body()
                if before == (self.variables, self.walk.attributes):
                    return
        raise Doubt(f"a loop in `{self.function.__name__}` does not settle")

    def block(self, nodes: Sequence[ast.AST]) -> None:
        for node in nodes:
            self.statement(node)

    def statement(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                result = self.value(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target=target, value=optional) if optional:
                self.assign(target, self.value(optional))
            case ast.AugAssign(target=target, value=value):
                old, new = self.value(target), self.value(value)
                self.use(old, new)
                if is_container(old) or is_container(new):
                    self.escape(new)  # the list may have other names
                self.assign(target, Held(origins(old), is_container(old)))
            case ast.Return(value=optional):
                self.result = join(self.result, self.value(optional) if optional else NOTHING)
            case ast.Expr(value=ast.Call() as call):
                self.call(call, discarded=True)
            case ast.For(target=target, iter=items) | ast.comprehension(target=target, iter=items):
                member = self.member(self.value(items))
                rest = [*node.body, *node.orelse] if isinstance(node, ast.For) else node.ifs
                self.repeat(lambda: self.iteration(target, member, rest))
            case ast.While():
                self.repeat(lambda: self.block([node.test, *node.body, *node.orelse]))
            case ast.withitem(context_expr=value, optional_vars=optional):
                result = self.value(value)
                if optional:
                    self.assign(optional, result)
            case ast.FunctionDef(name=name):
                self.assign(ast.Name(name), only(OUTSIDE))
            case ast.Raise(exc=optional) if optional:
                self.escape(self.value(optional))
            case ast.Delete() | ast.AnnAssign():
                pass
            case ast.expr():
                self.use(self.value(node))
            case _:
                with self.maybe():
                    self.block(list(ast.iter_child_nodes(node)))

    def iteration(self, target: ast.expr, member: Abstract, body: Sequence[ast.AST]) -> None:
        self.assign(target, member)
        self.block(body)

    def member(self, items: Abstract) -> Abstract:
        if isinstance(items, tuple) and items:
            return functools.reduce(join, items)
        return Held(origins(items), is_container(items))

    def assign(self, target: ast.expr, value: Abstract) -> None:
        match target:
            case ast.Name(id=name):
                if name in self.shared:
                    self.escape(value)
                self.variables[name] = value if self.certain else join(self.variables.get(name), value)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                self.unpack(targets, value)
            case ast.Starred(value=inner):
                self.assign(inner, Held(origins(value), container=True))
            case ast.Attribute(value=owner, attr=name) if isinstance(self.value(owner), Context):
                if name in ("to_save", "__dict__"):
                    raise Doubt(f"it sets `ctx.{name}`")
                self.walk.attributes[name] = join(self.walk.attributes.get(name), value)
            case _:
                self.escape(value)
                self.use(self.value(target))

    def unpack(self, targets: list[ast.expr], value: Abstract) -> None:
        parts = [self.member(value)] * len(targets)
        if isinstance(value, tuple):
            star = next((index for index, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
            if star is None and len(value) == len(targets):
                parts = list(value)
            elif star is not None and len(value) >= len(targets) - 1:
                end = len(value) - (len(targets) - star - 1)
                parts = [*value[:star], value[star:end], *value[end:]]
        for target, part in zip(targets, parts, strict=True):
            self.assign(target, part)

    def value(self, node: ast.expr) -> Abstract:
        self.walk.steps += 1
        if self.walk.steps > _MAX_STEPS:
            raise Doubt("it is too long to follow")
        match node:
            case ast.Constant(value=constant):
                return Known(constant)
            case ast.Name(id=name):
                return self.lookup(name)
            case ast.Attribute(value=owner, attr=name):
                return self.attribute(self.value(owner), name)
            case ast.Subscript(value=owner, slice=index):
                return self.item(self.value(owner), index)
            case ast.Tuple(elts=members):
                return self.sequence(members)
            case ast.Call():
                return self.call(node)
            case ast.NamedExpr(target=target, value=value):
                with self.maybe():
                    self.assign(target, result := self.value(value))
                return result
            case ast.IfExp(test=test, body=body, orelse=orelse):
                self.use(self.value(test))
                return join(self.value(body), self.value(orelse))
            case ast.Lambda():
                return only(OUTSIDE)
        return self.combination(node)

    def combination(self, node: ast.expr) -> Abstract:
        """An operator, a display or a comprehension."""
        for loop in getattr(node, "generators", ()):
            self.statement(loop)
        parts = [self.value(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        if isinstance(node, ast.Compare) and all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
            return NOTHING
        found = self.use(*parts)
        computed = isinstance(node, ast.BinOp | ast.Compare | ast.JoinedStr) or (
            isinstance(node, ast.UnaryOp) and not isinstance(node.op, ast.UAdd)
        )
        if computed and not any(map(is_container, parts)):
            return only(node)
        return Held(found | {node}, container=True)

    def sequence(self, nodes: Sequence[ast.expr]) -> Abstract:
        members: list[Abstract] = []
        counted = True
        for node in nodes:
            value = self.value(node.value if isinstance(node, ast.Starred) else node)
            if isinstance(node, ast.Starred) and isinstance(value, tuple):
                members += value
            else:
                members.append(value)
                counted = counted and not isinstance(node, ast.Starred)
        return tuple(members) if counted else Held(origins(*members), container=True)

    def lookup(self, name: str) -> Abstract:
        code = self.function.__code__
        if name in self.variables:
            return self.variables[name]
        if name in code.co_freevars and self.function.__closure__:
            with contextlib.suppress(ValueError):  # an empty cell
                return Known(self.function.__closure__[code.co_freevars.index(name)].cell_contents)
        elif name not in code.co_varnames + code.co_cellvars:
            for scope in (self.function.__globals__, vars(builtins)):
                if name in scope:
                    return Known(scope[name])
        return only(OUTSIDE)

    def attribute(self, owner: Abstract, name: str) -> Abstract:
        if isinstance(owner, Context):
            if name in ("saved_tensors", "saved_variables"):
                return self.walk.saved or ()
            if name not in self.walk.attributes and name not in _CTX_FLAGS:
                raise Doubt(f"it reads `ctx.{name}`, which it was not seen to set")
            return self.walk.attributes.get(name, NOTHING)
        if isinstance(owner, Known) and issubclass(type(owner.value), ModuleType | type):
            with contextlib.suppress(AttributeError):
                found = inspect.getattr_static(owner.value, name)
                return Known(found.__func__ if type(found) is staticmethod else found)
        return NOTHING if name in facts.METADATA else Held(origins(owner), is_container(owner))

    def item(self, owner: Abstract, index: ast.expr) -> Abstract:
        if isinstance(owner, tuple):
            with contextlib.suppress(ValueError, TypeError, IndexError):
                if not isinstance(index, ast.Slice):
                    return owner[int(ast.literal_eval(index))]
                bounds: list[Any] = [part and ast.literal_eval(part) for part in (index.lower, index.upper, index.step)]
                return owner[slice(*bounds)]
        self.use(self.value(index))
        return Held(origins(owner), is_container(owner))

    def call(self, node: ast.Call, discarded: bool = False) -> Abstract:
        args = self.sequence(node.args)
        kwargs = {keyword.arg or "**": self.value(keyword.value) for keyword in node.keywords}
        if kwargs.get("**") == Held(container=True):
            del kwargs["**"]
        owner = self.value(node.func.value) if isinstance(node.func, ast.Attribute) else None
        name = node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", "")
        self.walk.records |= name in ("enable_grad", "set_grad_enabled")
        if name in _REFLECTION:
            raise Doubt(f"it calls `{name}`")
        if isinstance(owner, Context) and name == "save_for_backward":
            self.walk.saved = join(self.walk.saved, args)
            return NOTHING
        if isinstance(owner, Context) and name in _CTX_FLAGS:
            return NOTHING
        callee = self.value(node.func) if owner is None else self.attribute(owner, name)
        if isinstance(args, tuple) and "**" not in kwargs:
            if isinstance(owner, Held) and OUTSIDE not in owner.origins and hasattr(torch.Tensor, name):
                return self.torch_call(node, name, [owner, *args], kwargs, discarded)
            if isinstance(callee, Known):
                result = self.known_call(node, callee.value, args, kwargs, discarded)
                if result is not None:
                    return result
        everything = (NOTHING if isinstance(owner, Context | None) else owner, callee, args, *kwargs.values())
        self.escape(*everything)
        return Held(origins(*everything) | {OUTSIDE}, container=True)

    def known_call(
        self, node: ast.Call, function: Any, args: Sequence[Abstract], kwargs: dict[str, Abstract], discarded: bool
    ) -> Abstract | None:
        if function is len or function is isinstance:
            return NOTHING
        if facts.in_torch(facts.undecorated(function) if type(function) is FunctionType else function):
            if type(function) is FunctionType and "inplace" in function.__code__.co_varnames[: len(args)]:
                kwargs = {**kwargs, "inplace": NOTHING}
            return self.torch_call(node, function.__name__, args, kwargs, discarded)
        if type(function) is FunctionType:
            # A helper that cannot be followed puts only its own arguments in doubt, unless `ctx` is among them.
            try:
                return self.walk.call(function, args, kwargs)
            except Doubt:
                if any(isinstance(value, Context) for value in (*args, *kwargs.values())):
                    raise
        return None

    def torch_call(
        self, node: ast.Call, name: str, args: Sequence[Abstract], kwargs: dict[str, Abstract], discarded: bool
    ) -> Abstract:
        if name in facts.METADATA:
            return NOTHING
        operands = [value for index, value in enumerate(args) if index != facts.TEMPLATE.get(name)]
        found = self.use(*operands, *kwargs.values())
        in_place = name.endswith("_") or "out" in kwargs or "inplace" in kwargs
        if name == "set_" or (discarded and not in_place):  # called for an effect that is not a write
            self.walk.escaped |= found
        if facts.makes_new_memory(name) and not in_place:
            return only(node)
        listed = name.endswith(("split", "chunk", "unbind")) or (bool(args) and is_container(args[0]))
        return Held(found | {node}, container=listed)
