import subprocess

import numpy as np
import pytest
import torch
from torch import nn

from explorer.api.model import Model
from explorer.graph.errors import ExplorerError
from tests.cases import jit

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))


@pytest.mark.parametrize(("requires_grad", "frozen"), [(None, 2), (False, 6), (True, 0)])
def test_save_and_load(tmp_path, requires_grad, frozen):
    model, x = Model(network()).eval().freeze("0.*"), torch.randn(5, 3)
    model.save(tmp_path / "net.pt")
    loaded = Model.load(tmp_path / "net.pt", requires_grad=requires_grad, trust=True)
    assert torch.equal(loaded.run("forward", x), model.module(x))
    assert loaded.parameters().stop_gradient.sum() == frozen
    with pytest.raises(ExplorerError, match=r"can run code.*trust=True"):
        Model.load(tmp_path / "net.pt")


def test_a_failed_save_leaves_the_old_file(tmp_path):
    class Dynamic(nn.Module):
        def forward(self, *anything):
            return anything

    (tmp_path / "net.pt").write_text("old")
    with pytest.raises(ExplorerError, match=r"cannot compile Dynamic. Trace it with Model.from_function"):
        Model(Dynamic()).save(tmp_path / "net.pt")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


WEIGHT, LAYER = torch.ones(3, 2, requires_grad=True), nn.Sequential(nn.Linear(3, 2, bias=False))


@pytest.mark.parametrize(
    ("fn", "parameters", "name"),
    [
        (lambda x: x @ WEIGHT, {"w": WEIGHT}, "w"),
        (lambda x: x @ WEIGHT, [WEIGHT], "parameter_0"),
        (lambda x, w: x @ w, {"w": WEIGHT}, "w"),
        (lambda x, w: x @ w, {"deep.weight": WEIGHT}, "deep.weight"),
        (lambda *args: args[0] @ WEIGHT, [WEIGHT], "parameter_0"),
        (torch.matmul, [WEIGHT], "parameter_0"),
        (lambda x: LAYER(x), LAYER, "0.weight"),
        (LAYER, None, "0.weight"),
    ],
)
def test_a_traced_function_owns_its_parameters(tmp_path, fn, parameters, name):
    Model.from_function(fn, torch.ones(3), parameters).save(tmp_path / "fn.pt")
    model = Model.load(tmp_path / "fn.pt", trust=True)
    assert model.parameters().name.tolist() == [name]
    model.set_parameters([torch.full(model.parameters()["shape"][0], 5.0)])
    assert model.run("forward", torch.ones(3)).tolist() == [15, 15]


@pytest.mark.parametrize("prepare", [lambda net: net, jit.script])
def test_a_function_of_a_module_keeps_its_children_and_buffers(prepare):
    net, x = network().eval(), torch.randn(5, 3)
    net[0] = prepare(net[0])
    model = Model.from_function(lambda left, right: net(left) + net(right), (x, x + 1), net)
    assert list(model.module.state_dict()) == list(net.state_dict())
    assert torch.equal(model.run("forward", x + 2, x), net(x + 2) + net(x))
    trace = model.graph()
    assert trace.modules().module.tolist() == ["0", "1", "2", "3"] * 2
    assert trace.captures().query("role == 'input'").name.tolist() == ["left", "right"]


def test_from_function_explains_what_does_not_fit():
    with pytest.raises(ExplorerError, match=r"takes \(x, y\), which fits neither 1 inputs"):
        Model.from_function(lambda x, y: x + y, torch.ones(1))
    with pytest.raises(ExplorerError, match="Parameter 'w' is a float"):
        Model.from_function(torch.relu, torch.ones(1), {"w": 1.0})


SOURCE = """
    def pick(self, table: Dict[str, List[Tensor]], at: Tuple[str, int]) -> Tuple[Tensor, List[int]]:
        return F.relu(self.forward(table[at[0]][at[1]])), [at[1]]
"""


@pytest.mark.parametrize("compile_it", [jit.script, lambda net: jit.trace(net, torch.ones(3))])
def test_define_adds_a_method_that_takes_nested_values(compile_it):
    original = Model(compile_it(nn.Linear(3, 2)))
    model, x = original.clone().define(SOURCE), torch.randn(3)
    result, rest = model.run("pick", {"a": [x]}, ("a", 0))
    assert torch.equal(result, original.module(x).relu()) and rest == [0]
    assert model.methods().name.tolist() == ["forward", "pick"]
    assert original.methods().name.tolist() == ["forward"]
    assert "aten::relu" in model.ir("pick")
    with pytest.raises(ExplorerError, match=r"(?s)cannot add this source.*undefined value nothing"):
        model.define("def broken(self):\n    return nothing")


def test_define_needs_torchscript():
    with pytest.raises(ExplorerError, match="Linear is an eager module"):
        Model(nn.Linear(1, 1)).define(SOURCE)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(1, 1), 77

    def forward(self, x):
        return self.layer(x) * self.gain


@pytest.mark.parametrize("prepare", [lambda net: net, jit.script])
@pytest.mark.parametrize(
    ("switch", "text"), [("code", "def forward"), ("attributes", "gain = 77"), ("values", "0.125")]
)
def test_dump_switches(capsys, prepare, switch, text):
    model = Model(prepare(Scaled())).set_parameters({"layer.bias": [0.125]})
    for shown in (True, False):
        model.dump(**{switch: shown})
        assert (text in capsys.readouterr().out) == shown


@pytest.mark.parametrize("prepare", [lambda net: net, jit.script])
def test_onnx_agrees_with_onnxruntime_and_changes_nothing(tmp_path, prepare):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = Model(prepare(network())), torch.randn(5, 3)
    next(model.module.children()).eval()
    before = model.modules(), model.buffers(stats=True)
    program = model.onnx(x)
    assert model.modules().equals(before[0]) and model.buffers(stats=True).equals(before[1])
    assert "Gemm" in str(program)
    program.save(tmp_path / "net.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose(found, model.eval().run("forward", x).detach(), atol=1e-5)


def test_an_archive_opens_without_the_classes_that_made_it(tmp_path, warm_python):
    (tmp_path / "make.py").write_text("""
import enum, torch
from torch.jit._script import script
class Colour(enum.Enum):
    RED = 1
class Painter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.colour, self.layer = Colour.RED, torch.nn.Linear(1, 1)
    def forward(self, x):
        return self.layer(x) * self.colour.value
script(Painter()).save("painter.pt")
""")
    subprocess.run([*warm_python, "make.py"], cwd=tmp_path, check=True)
    model = Model.load(tmp_path / "painter.pt", trust=True)
    assert "Colour" in model.attributes().set_index("name").type["colour"]
    assert model.graph().parameters().uses.tolist() == [1, 1]
