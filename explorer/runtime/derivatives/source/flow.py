"""Interprets the statements and expressions of a function, and of the helpers that it calls."""

import ast
import builtins
import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from explorer.runtime._torch.functions import has_grad_mode_decorator
from explorer.runtime.derivatives.source import facts
from explorer.runtime.derivatives.source.effects import Effects
from explorer.runtime.derivatives.source.values import (
    GLOBALS,
    NOTHING,
    AbstractValue,
    Aliases,
    Constant,
    FunctionContext,
    UnsupportedSource,
    alias_of,
    is_container,
    join,
    member_of,
    origins,
    part_of,
    unpacked,
)

_MAX_DEPTH = 16
_MAX_ROUNDS = 8
_MAX_STEPS = 100_000
_REFLECTION = ("locals", "vars", "eval", "exec", "_getframe", "currentframe")


class Interpreter:
    """Interprets one pass, forward or backward, and tracks the calls that are in progress."""

    def __init__(self, effects: Effects) -> None:
        self.effects = effects
        self.steps = 0
        self._active: dict[Hashable, AbstractValue | None] = {}  # the result so far of each recursive call
        self._syntax: dict[CodeType, ast.FunctionDef] = {}

    def call(self, function: Any, args: Sequence[AbstractValue], kwargs: dict[str, AbstractValue]) -> AbstractValue:
        """Interpret a call of a Python function. Recursion is iterated until the result stops changing."""
        self.effects.builds_graph |= has_grad_mode_decorator(function)
        function = facts.undecorated(function)
        variables = _bind(function, args, kwargs)
        key = (function, *variables.values())
        if key in self._active:
            self._active[key] = result = self._active[key] or NOTHING
            return result
        if len(self._active) >= _MAX_DEPTH:
            raise UnsupportedSource(f"the calls of `{function.__name__}` nest too deeply")
        code = function.__code__
        if code not in self._syntax:
            self._syntax[code] = facts.definition_of(code)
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
        raise UnsupportedSource(f"the recursion of `{function.__name__}` does not settle")


def _bind(
    function: FunctionType, args: Sequence[AbstractValue], kwargs: dict[str, AbstractValue]
) -> dict[str, AbstractValue]:
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:
        raise UnsupportedSource(f"the arguments of `{function.__name__}` cannot be matched") from None
    variables: dict[str, AbstractValue] = {}
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            variables[name] = Aliases(origins(*given.get(name, {}).values()), container=True)
        else:
            default = () if parameter.kind is parameter.VAR_POSITIONAL else Constant(parameter.default)
            variables[name] = given.get(name, default)
    return variables


class _Frame:
    """One call of one function. An assignment that may not run is joined with the variable's earlier value."""

    def __init__(self, interpreter: Interpreter, function: FunctionType, variables: dict[str, AbstractValue]) -> None:
        self.interpreter, self.effects, self.function = interpreter, interpreter.effects, function
        self.variables: dict[str, AbstractValue] = {}
        self.arguments = variables
        self.shared_names: set[str] = set()  # globals, and the variables that an inner function can read
        self.is_certain = True  # whether the present statement is sure to run
        self.result: AbstractValue | None = None

    def run(self, definition: ast.FunctionDef) -> AbstractValue:
        for node in (node for statement in definition.body for node in ast.walk(statement)):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                self.shared_names |= {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
            elif isinstance(node, ast.Global | ast.Nonlocal):
                self.shared_names |= set(node.names)
            elif isinstance(node, ast.Yield | ast.YieldFrom | ast.Await | ast.Match | ast.ClassDef):
                raise UnsupportedSource(f"`{definition.name}` uses `{type(node).__name__.lower()}`")
        for name, value in self.arguments.items():
            self.assign(ast.Name(name), value)
        self.execute_all(definition.body)
        return NOTHING if self.result is None else self.result

    @contextlib.contextmanager
    def conditionally(self) -> Iterator[None]:
        """Interpret statements that may not run."""
        certain, self.is_certain = self.is_certain, False
        yield
        self.is_certain = certain

    def repeat(self, body: Callable[[], object]) -> None:
        """Interpret a loop's body until the variables stop changing."""
        with self.conditionally():
            for _ in range(_MAX_ROUNDS):
                before = dict(self.variables), dict(self.effects.attributes)
                body()
                if before == (self.variables, self.effects.attributes):
                    return
        raise UnsupportedSource(f"a loop in `{self.function.__name__}` does not settle")

    def execute_all(self, nodes: Sequence[ast.AST]) -> None:
        for node in nodes:
            self.execute(node)

    def execute(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                result = self.evaluate(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target=target, value=optional) if optional:
                self.assign(target, self.evaluate(optional))
            case ast.AugAssign(target=target, value=value):
                old, new = self.evaluate(target), self.evaluate(value)
                self.effects.use(old, new)
                if is_container(old) or is_container(new):
                    self.effects.escape(new)  # the list may have other names
                self.assign(target, part_of(old))
            case ast.Return(value=optional):
                self.result = join(self.result, self.evaluate(optional) if optional else NOTHING)
            case ast.Expr(value=ast.Call() as call):
                self.call(call, discarded=True)
            case ast.For(target=target, iter=items) | ast.comprehension(target=target, iter=items):
                member = member_of(self.evaluate(items))
                rest = [*node.body, *node.orelse] if isinstance(node, ast.For) else node.ifs
                self.repeat(lambda: self.run_iteration(target, member, rest))
            case ast.While():
                self.repeat(lambda: self.execute_all([node.test, *node.body, *node.orelse]))
            case ast.withitem(context_expr=value, optional_vars=optional):
                result = self.evaluate(value)
                if optional:
                    self.assign(optional, result)
            case ast.FunctionDef(name=name):
                self.assign(ast.Name(name), alias_of(GLOBALS))
            case ast.Raise(exc=optional) if optional:
                self.effects.escape(self.evaluate(optional))
            case ast.Delete() | ast.AnnAssign():
                pass
            case ast.expr():
                self.effects.use(self.evaluate(node))
            case _:
                with self.conditionally():
                    self.execute_all(list(ast.iter_child_nodes(node)))

    def run_iteration(self, target: ast.expr, member: AbstractValue, body: Sequence[ast.AST]) -> None:
        self.assign(target, member)
        self.execute_all(body)

    def assign(self, target: ast.expr, value: AbstractValue) -> None:
        match target:
            case ast.Name(id=name):
                if name in self.shared_names:
                    self.effects.escape(value)
                self.variables[name] = value if self.is_certain else join(self.variables.get(name), value)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                star = next((index for index, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
                for each, part in zip(targets, unpacked(value, len(targets), star), strict=True):
                    self.assign(each, part)
            case ast.Starred(value=inner):
                self.assign(inner, Aliases(origins(value), container=True))
            case ast.Attribute(value=owner, attr=name) if isinstance(self.evaluate(owner), FunctionContext):
                self.effects.set_on_ctx(name, value)
            case _:
                self.effects.escape(value)
                self.effects.use(self.evaluate(target))

    def evaluate(self, node: ast.expr) -> AbstractValue:
        self.interpreter.steps += 1
        if self.interpreter.steps > _MAX_STEPS:
            raise UnsupportedSource("it is too long to follow")
        match node:
            case ast.Constant(value=constant):
                return Constant(constant)
            case ast.Name(id=name):
                return self.lookup(name)
            case ast.Attribute(value=owner, attr=name):
                return self.get_attribute(self.evaluate(owner), name)
            case ast.Subscript(value=owner, slice=index):
                return self.get_item(self.evaluate(owner), index)
            case ast.Tuple(elts=members):
                return self.evaluate_sequence(members)
            case ast.Call():
                return self.call(node)
            case ast.NamedExpr(target=target, value=value):
                with self.conditionally():
                    self.assign(target, result := self.evaluate(value))
                return result
            case ast.IfExp(test=test, body=body, orelse=orelse):
                self.effects.use(self.evaluate(test))
                return join(self.evaluate(body), self.evaluate(orelse))
            case ast.Lambda():
                return alias_of(GLOBALS)
        return self.evaluate_compound(node)

    def evaluate_compound(self, node: ast.expr) -> AbstractValue:
        """An operator, a comprehension, or a list, set or dict that is written out."""
        for loop in getattr(node, "generators", ()):
            self.execute(loop)
        parts = [self.evaluate(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        if isinstance(node, ast.Compare) and all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
            return NOTHING
        found = self.effects.use(*parts)
        computed = isinstance(node, ast.BinOp | ast.Compare | ast.JoinedStr) or (
            isinstance(node, ast.UnaryOp) and not isinstance(node.op, ast.UAdd)
        )
        if computed and not any(map(is_container, parts)):
            return alias_of(node)
        return Aliases(found | {node}, container=True)

    def evaluate_sequence(self, nodes: Sequence[ast.expr]) -> AbstractValue:
        members: list[AbstractValue] = []
        has_known_length = True
        for node in nodes:
            value = self.evaluate(node.value if isinstance(node, ast.Starred) else node)
            if isinstance(node, ast.Starred) and isinstance(value, tuple):
                members += value
            else:
                members.append(value)
                has_known_length &= not isinstance(node, ast.Starred)
        return tuple(members) if has_known_length else Aliases(origins(*members), container=True)

    def lookup(self, name: str) -> AbstractValue:
        code = self.function.__code__
        if name in self.variables:
            return self.variables[name]
        if name in code.co_freevars and self.function.__closure__:
            with contextlib.suppress(ValueError):  # an empty cell
                return Constant(self.function.__closure__[code.co_freevars.index(name)].cell_contents)
        elif name not in code.co_varnames + code.co_cellvars:
            for scope in (self.function.__globals__, vars(builtins)):
                if name in scope:
                    return Constant(scope[name])
        return alias_of(GLOBALS)

    def get_attribute(self, owner: AbstractValue, name: str) -> AbstractValue:
        if isinstance(owner, FunctionContext):
            return self.effects.get_on_ctx(name)
        if isinstance(owner, Constant) and issubclass(type(owner.value), ModuleType | type):
            with contextlib.suppress(AttributeError):
                found = inspect.getattr_static(owner.value, name)
                return Constant(found.__func__ if type(found) is staticmethod else found)
        return NOTHING if name in facts.METADATA_NAMES else part_of(owner)

    def get_item(self, owner: AbstractValue, index: ast.expr) -> AbstractValue:
        if isinstance(owner, tuple):
            with contextlib.suppress(ValueError, TypeError, IndexError):
                if not isinstance(index, ast.Slice):
                    return owner[int(ast.literal_eval(index))]
                bounds: list[Any] = [part and ast.literal_eval(part) for part in (index.lower, index.upper, index.step)]
                return owner[slice(*bounds)]
        self.effects.use(self.evaluate(index))
        return part_of(owner)

    def call(self, node: ast.Call, discarded: bool = False) -> AbstractValue:
        args = self.evaluate_sequence(node.args)
        kwargs = {keyword.arg or "**": self.evaluate(keyword.value) for keyword in node.keywords}
        if kwargs.get("**") == Aliases(container=True):  # `**kwargs` that holds no tensor
            del kwargs["**"]
        owner = self.evaluate(node.func.value) if isinstance(node.func, ast.Attribute) else None
        name = node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", "")
        self.effects.builds_graph |= name in ("enable_grad", "set_grad_enabled")
        if name in _REFLECTION:
            raise UnsupportedSource(f"it calls `{name}`")
        if isinstance(owner, FunctionContext) and self.effects.call_on_ctx(name, args):
            return NOTHING
        callee = self.evaluate(node.func) if owner is None else self.get_attribute(owner, name)
        if isinstance(args, tuple) and "**" not in kwargs:
            if isinstance(owner, Aliases) and GLOBALS not in owner.origins and hasattr(torch.Tensor, name):
                return self.effects.call_torch(node, name, [owner, *args], kwargs, discarded)
            if isinstance(callee, Constant):
                result = self.call_known_function(node, callee.value, args, kwargs, discarded)
                if result is not None:
                    return result
        everything = (NOTHING if isinstance(owner, FunctionContext | None) else owner, callee, args, *kwargs.values())
        self.effects.escape(*everything)
        return Aliases(origins(*everything) | {GLOBALS}, container=True)

    def call_known_function(
        self,
        node: ast.Call,
        function: Any,
        args: Sequence[AbstractValue],
        kwargs: dict[str, AbstractValue],
        discarded: bool,
    ) -> AbstractValue | None:
        """The result of a function that is known by identity, or None if it cannot be followed."""
        if function is len or function is isinstance:
            return NOTHING
        if facts.in_torch(facts.undecorated(function) if type(function) is FunctionType else function):
            if type(function) is FunctionType and "inplace" in function.__code__.co_varnames[: len(args)]:
                kwargs = {**kwargs, "inplace": NOTHING}
            return self.effects.call_torch(node, function.__name__, args, kwargs, discarded)
        if type(function) is FunctionType:
            # If a helper cannot be interpreted, its arguments escape. If it was given `ctx`, the analysis must stop.
            try:
                return self.interpreter.call(function, args, kwargs)
            except UnsupportedSource:
                if any(isinstance(value, FunctionContext) for value in (*args, *kwargs.values())):
                    raise
        return None
