import io
import re
from collections import Counter

import pytest
import torch
from torch import nn

from explorer.graph.errors import ExplorerError
from explorer.graph.flow import enclosing_calls
from explorer.graph.lint import lint
from explorer.readers import programs, torchscript
from explorer.runtime._torch import script
from explorer.tables.trace import edges
from tests.cases import jit
from tests.cases.models import MODELS

pytestmark = pytest.mark.filterwarnings("ignore")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.gain = 3

    def forward(self, x):
        return self.linear(self.linear(x)).relu_() * self.gain


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.unused = nn.Parameter(torch.ones(1))
        self.last = nn.Identity()

    def forward(self, x, repeats: int = 2):
        x = self.blocks[0](x)
        for _ in range(repeats):
            if x.sum() > 0:  # noqa: SIM108
                x = self.blocks[1](x)
            else:
                x = torch.cat([x, x])
        return self.last(x)


def read(module, method="forward"):
    graph = torchscript.read(module, method)
    lint(graph)
    return graph


def reloaded(module):
    return jit.load(io.BytesIO(script.serialise(module)))


def around(graph, op):
    return [graph.calls[call].name for call in enclosing_calls(graph.calls, op.call)][-2::-1]


@pytest.mark.parametrize("prepare", [jit.script, reloaded])
def test_modules_and_control_flow_are_boxes(prepare):
    graph = read(prepare(Branching()))
    linears = [op for op in graph.ops if op.name == "aten.linear.default"]
    assert [graph.calls[op.call].module for op in linears] == ["blocks.0.linear"] * 2 + ["blocks.1.linear"] * 2
    assert len({op.call for op in linears}) == 4
    assert around(graph, linears[2]) == ["Loop", "If", "then", "Block", "Linear"]
    assert around(graph, next(op for op in graph.ops if op.name == "aten.cat.default")) == ["Loop", "If", "else", "cat"]
    control = {op.name: around(graph, op) for op in graph.ops if op.name in ("prim.If", "prim.Loop", "prim.Return")}
    assert control == {
        "prim.Loop": ["Loop", "start"],
        "prim.If": ["Loop", "If", "result"],
        "prim.Return": ["Loop", "result"],
    }
    assert {call.kind for call in graph.calls} == {"root", "module", "loop", "if", "call"}
    assert graph.calls[-1].module == "last"
    assert [graph.values[value].name for value in linears[0].inputs] == [
        "x",
        "blocks.0.linear.weight",
        "blocks.0.linear.bias",
    ]
    assert [(graph.values[v].name, graph.values[v].type) for v in graph.calls[0].inputs] == [
        ("x", "Tensor"),
        ("repeats", "int"),
    ]
    assert graph.ops[graph.values[graph.calls[0].outputs[0]].producer].name == "prim.Return"
    assert graph.sites[linears[0].site].text.startswith("return self.linear(")
    product = next(op for op in graph.ops if op.name == "aten.mul.Scalar")
    assert product.attributes == (("other", "3"),)
    site = graph.sites[product.site]
    assert (site.file, site.text) == ("test_torchscript.py", "return self.linear(self.linear(x)).relu_() * self.gain")


def test_value_ids_are_those_of_the_text():
    module = jit.script(Branching())
    graph, text = read(module), script.ir(module, "forward")
    assert "explorer" not in re.sub("#.*", "", text)
    for op in graph.ops:
        if op.name.startswith("aten."):
            name = re.escape(graph.values[op.outputs[0]].name)
            assert re.search(rf"{name} : .* = aten::{op.name.split('.')[1]}\(", text)


def traced(name):
    model, inputs = MODELS[name]()

    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model.eval()

        def forward(self, x):
            return self.model(x).logits

    return jit.trace(Logits(), next(iter(inputs.values())), check_trace=False)


PROGRAMS = {
    "resnet": lambda: traced("resnet"),
    "bert": lambda: reloaded(traced("bert")),
    "encoder": lambda: jit.script(nn.TransformerEncoderLayer(8, 2, 16)),
    "lstm": lambda: jit.script(nn.LSTM(2, 2)),
    "frozen": lambda: jit.freeze(jit.script(Block().eval())),
    "quantized": lambda: jit.script(torch.ao.quantization.quantize_dynamic(Block())),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_operators_are_those_of_torchs_own_inlining(name):
    module = PROGRAMS[name]()
    method = next(method for method in script.methods(module) if method.startswith("forward"))
    graph = read(module, method)
    text = re.sub("#.*", "", str(module._c._get_method(method).inlined_graph))
    expected = Counter(re.findall(r"= (?:aten|quantized)::(\w+)", text))
    found = Counter(op.name.split(".")[1] for op in graph.ops if not op.name.startswith("prim."))
    assert found >= expected and expected
    used = {value for op in graph.ops for value in op.inputs}
    assert all(state.values[0] in used for state in graph.states if state.role == "parameter")


def test_a_traced_module_has_shapes():
    graph = read(jit.trace(Block(), torch.ones(5, 4)))
    assert graph.values[graph.calls[0].outputs[0]].shape == (5, 4)
    assert graph.ops[0].flops == 2 * 5 * 4 * 4


def test_a_reader_depends_on_a_write_through_a_view():
    @jit.script
    def update(x):
        x[0].add_(1)
        return x * 2

    graph = programs.read(update)
    lint(graph)
    uses = edges(graph).fillna({"source": -1}).itertuples()
    assert [(use.source, use.kind) for use in uses if use.target == 2] == [(1, "alias"), (-1, "data")]


def test_an_unknown_method_lists_the_known():
    with pytest.raises(ExplorerError, match=r"Block has no compiled method 'encode'. It has: forward"):
        read(jit.script(Block()), "encode")


def test_a_rebound_buffer_is_read_from_its_assignment():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1))

        def forward(self, x):
            self.total = self.total + x
            return self.total * 2

    graph = read(jit.script(Total()))
    assert graph.ops[-1].inputs == graph.ops[0].outputs


def sources(graph, name):
    """The operators, or the outside tensors, that feed the first operator of this name."""
    op = next(op for op in graph.ops if op.name.split(".")[1] == name)
    values = (graph.values[value] for value in op.inputs)
    return {value.name if value.producer is None else graph.ops[value.producer].name.split(".")[1] for value in values}


def test_a_branch_does_not_see_the_other_branchs_write():
    graph = read(jit.script(nn.Sequential(nn.Linear(2, 2), nn.ReLU())))
    assert sources(graph, "relu_") == sources(graph, "relu") == {"linear"}
    assert sources(graph, "If") == {"relu_", "relu"}


class Writing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(2))
        self.register_buffer("last", torch.zeros(2))

    def forward(self, x, flag: bool):
        row = x[0]
        if flag:
            if x.is_cpu:
                x.neg_()
            self.count.add_(1)
            self.last = x.exp()
        else:
            self.count.mul_(row.sin() - self.last)
        return row.cos(), self.count.tan(), self.last.tanh()


def test_what_follows_a_branch_sees_the_writes_of_both():
    graph = read(jit.script(Writing()))
    lint(graph)
    assert (sources(graph, "exp"), sources(graph, "sin")) == ({"If"}, {"select"})
    assert (sources(graph, "sub"), sources(graph, "mul_")) == ({"sin", "last"}, {"count", "sub"})
    assert sources(graph, "cos") == sources(graph, "tan") == {"If"}
    assert sources(graph, "tanh") == {"exp", "last"}
    assert len(graph.states[0].values) == 4
