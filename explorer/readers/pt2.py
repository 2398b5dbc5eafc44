"""Reads the JSON inside a `.pt2` archive. Its pickles are never opened, and nothing that it names is imported."""

import ast
import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from explorer.graph.model import Dim, Graph, Role, Value
from explorer.readers import nodes
from explorer.readers.arguments import Ref, Unquoted
from explorer.readers.builder import ProgramBuilder
from explorer.readers.values import non_tensor

SCHEMA_MAJOR = 8

Json = dict[str, Any]

# The format's own numbering, from torch/_export/serde/schema.py.
DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn",
    30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip
LAYOUTS = dict(
    enumerate(("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc", "_mkldnn", "strided"), 1)
)
_MEMORY_FORMATS = dict(enumerate(("contiguous_format", "channels_last", "channels_last_3d", "preserve_format"), 1))
_SYMBOLS = {"sym_int_values": "SymInt", "sym_float_values": "SymFloat", "sym_bool_values": "SymBool"}
_INFIX = {"Add": " + ", "Mul": "*", "Pow": "**", "FloorDiv": "//"}
_MODULE_CALL = re.compile(r"([^,;]*),([^,;]*),([^;]*)")


def read(program: Json, files: dict[str, str]) -> Graph:
    """The graph of a serialised ExportedProgram. `files` maps each weight to its file; tied weights share one."""
    graph, signature = program["graph_module"]["graph"], program["graph_module"]["signature"]
    builder = ProgramBuilder(nodes.root_name(each for node in graph["nodes"] for each in _modules(node)), "export")
    specs = [_union_member(spec) for spec in signature["input_specs"]]
    inputs: list[Any] = _add_states(builder, graph, specs, files)
    for at, ((kind, spec), argument) in enumerate(zip(specs, graph["inputs"], strict=True)):
        if inputs[at] is not None:
            continue
        for name in _value_names(argument):
            role: Role = "input" if kind == "user_input" else "constant"
            inputs[at] = builder.capture(_value(graph, name, is_input=True), spec.get(f"{kind}_name", name), role)
    given = [ref for ref, (kind, _) in zip(inputs, specs, strict=True) if kind == "user_input"]
    outputs = zip(signature["output_specs"], _add_graph(builder, graph, inputs), strict=True)
    return builder.finish(
        given, [out for spec, out in outputs if _union_member(spec)[0] in ("user_output", "loss_output")]
    )


def _add_states(
    builder: ProgramBuilder, graph: Json, specs: list[tuple[str, Any]], files: dict[str, str]
) -> list[Ref | None]:
    """Add the parameters and buffers. Gives a `Ref` for each such input, and None for the others."""
    tied: dict[object, list[int]] = {}
    for at, (kind, spec) in enumerate(specs):
        if kind in ("parameter", "buffer"):
            meta = graph["tensor_values"][spec["arg"]["name"]]
            view = str([meta["sizes"], meta["strides"], meta["storage_offset"]])
            tied.setdefault((kind, files.get(spec[f"{kind}_name"], at), view), []).append(at)
    found: dict[int, Ref] = {}
    for positions in tied.values():
        kind, spec = specs[positions[0]]
        value = _value(graph, spec["arg"]["name"], is_input=True)
        names = [specs[at][1][f"{kind}_name"] for at in positions]
        found |= dict.fromkeys(positions, builder.state(value, names, "buffer" if kind == "buffer" else "parameter"))
    return [found.get(at) for at in range(len(specs))]


def _add_graph(builder: ProgramBuilder, graph: Json, inputs: Sequence[Any]) -> list[Any]:
    """Adds a graph's nodes, and gives its outputs."""
    made = {
        name: item for argument, item in zip(graph["inputs"], inputs, strict=True) for name in _value_names(argument)
    }

    def subgraph(body: Json) -> nodes.Subgraph:
        return nodes.Subgraph(body["name"], len(body["graph"]["inputs"]), partial(_add_graph, builder, body["graph"]))

    for node in graph["nodes"]:
        names = [found for output in node["outputs"] if (found := _value_names(output))]
        arguments = [
            (given["name"] or f"arg{at}", _argument(given["arg"], made.__getitem__, subgraph))
            for at, given in enumerate(node["inputs"])
        ]
        source = nodes.ProgramNode(
            node["target"].lstrip("_").removeprefix("torch.ops."),
            arguments,
            [[_value(graph, name) for name in result] for result in names],
            _modules(node),
            node["metadata"].get("stack_trace", ""),
            node["metadata"].get("torch_fn", "").split(";"),
        )
        for result, items in zip(names, nodes.add(builder, source), strict=True):
            made.update(zip(result, items, strict=True))
    return [_argument(output, made.__getitem__, subgraph) for output in graph["outputs"]]


def _modules(node: Json) -> list[nodes.ModuleStackEntry]:
    calls = node["metadata"].get("nn_module_stack", "").split(";")
    return [nodes.ModuleStackEntry(*found.groups()) for call in calls if (found := _MODULE_CALL.fullmatch(call))]


def _union_member(union: Json) -> tuple[str, Any]:
    """The tag and content of a union, which the format writes as an object with a single key."""
    (member,) = union.items()
    return member


def _value_names(argument: Json) -> list[str]:
    names: list[str] = []
    _argument(argument, names.append, lambda _: None)
    return names


def _argument(argument: Any, named: Callable[[str], Any], subgraph: Callable[[Json], Any]) -> Any:
    """An argument as Python values, with `named(name)` for each value of the graph."""
    if isinstance(argument, list):
        return [_argument(item, named, subgraph) for item in argument]
    if not isinstance(argument, dict):
        return argument
    if "name" in argument:
        return named(argument["name"])
    tag, content = _union_member(argument)
    special: dict[str, Callable[[Any], Any]] = {"as_name": named, "as_graph": subgraph, **_CONSTANTS}
    if tag == "as_string_to_argument":
        return {key: _argument(item, named, subgraph) for key, item in content.items()}
    return special[tag](content) if tag in special else _argument(content, named, subgraph)


def _device(device: Json) -> str:
    return f"{device['type']}" + ("" if device.get("index") is None else f":{device['index']}")


_CONSTANTS: dict[str, Callable[[Any], Any]] = {
    "as_none": lambda _: None,
    "as_float": float,  # Infinity and NaN are strings.
    "as_complex": lambda number: complex(float(number["real"]), float(number["imag"])),
    "as_device": lambda device: Unquoted(_device(device)),
    "as_scalar_type": lambda number: Unquoted(f"torch.{DTYPES.get(number, number)}"),
    "as_layout": lambda number: Unquoted(f"torch.{LAYOUTS.get(number, number)}"),
    "as_memory_format": lambda number: Unquoted(f"torch.{_MEMORY_FORMATS.get(number, number)}"),
}


def _value(graph: Json, name: str, *, is_input: bool = False) -> Value:
    meta = graph["tensor_values"].get(name)
    if meta is None:
        return non_tensor(next((kind for key, kind in _SYMBOLS.items() if name in graph.get(key, ())), None), name)
    shape, layout = tuple(map(_size, meta["sizes"])), LAYOUTS.get(meta["layout"], "unknown")
    value = Value(shape, DTYPES.get(meta["dtype"]), None, _device(meta["device"]), name=name, layout=layout)
    # Export keeps `requires_grad` right only for inputs.
    return replace(value, stop_gradient=not meta["requires_grad"]) if is_input else value


def _size(size: Json) -> Dim:
    return int(size["as_int"]) if "as_int" in size else _formula(size["as_expr"]["expr_str"])


@lru_cache(maxsize=1024)
def _formula(text: str) -> Dim:
    """A size from sympy's `srepr`, such as `Mul(Integer(2), Symbol('s0'))`. sympy's own parser would evaluate it."""
    try:
        formula = _infix(ast.parse(text, mode="eval").body, outermost=True) if len(text) < 2000 else None
    except (SyntaxError, ValueError, IndexError, MemoryError):
        return None
    return int(formula) if formula and formula.isdecimal() else formula


def _infix(node: ast.expr, outermost: bool = False) -> str:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        return str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)
    name = node.func.id
    parts = [_infix(argument, name == "Add" or name not in _INFIX) for argument in node.args]
    if name in ("Symbol", "Integer"):
        return parts[0]
    if name not in _INFIX:
        return f"{name}({', '.join(parts)})"
    text = _INFIX[name].join(parts).replace("+ -", "- ")
    return text if outermost else f"({text})"
