"""The graph says what happened."""

import copy
import ctypes
import math
import sys
import threading

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import explorer
from tests.cases.models import gpt2
from tests.cases.outcomes import check
from tests.cases.programs import CASES


def traced(name):
    model, args, kwargs = CASES[name]()
    with explorer.trace() as trace:
        model(*args, **kwargs)
    return check(trace)


def upstream(trace, op):
    """The operators that one depends on."""
    edges, found, waiting = trace.edges().dropna(), set(), [op]
    while waiting:
        new = set(edges[edges.target == waiting.pop()].source) - found
        found |= new
        waiting += new
    return found


def op_id(trace, name):
    ops = trace.ops()
    return ops.index[ops.op == name].item()


def test_calls_lines_and_modules():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.ones(2, 4)
    with explorer.trace() as trace:
        line = sys._getframe().f_lineno
        y = F.gelu(model(x))
        z = (y @ x.T).sum()
        z += y[0, 0]
    ops = check(trace).ops()
    assert list(dict.fromkeys(ops.call)) == ["Linear", "ReLU", "F.gelu", ".T", "@", ".sum", "y[…]", "+="]
    assert list(ops.module.dropna().unique()) == ["model.0", "model.1"]
    assert list(ops.line.unique()) == [line + 1, line + 2, line + 3]
    assert ops.file.str.endswith("test_graph.py").all()
    assert trace.tensors().query("name == 'y'")[["shape", "dtype", "stop_gradient"]].values.tolist() == [
        [(2, 4), "float32", False]
    ]


def test_a_library_line_comes_with_the_users_own():
    model, inputs = gpt2()
    with explorer.trace() as trace:
        line = sys._getframe().f_lineno + 1
        model(**inputs)
    ops = check(trace).ops()
    assert ops.file.str.startswith("transformers/").all()
    assert set(ops.user_line) == {line}


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("module_shared_between_parents", ["", ".0", ".0.0", ".0.1", ".1", ".1.0", ".1.1", ".2", ".2.0", ".2.1"]),
        ("modules_with_len_eq_getattr", ["", ".0", ".0.inner", ".1", ".1.inner"]),
        ("caught_error_in_submodule", ["", ".preferred", ".preferred.0", ".preferred.1", ".backup"]),
        ("scripted_and_traced_children", ["", ".0", ".1", ".2"]),
        ("long_unrolled_loop", [""] + [".cell"] * 300),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_module_paths(name, paths):
    assert list(traced(name).modules().module) == [f"model{path}" for path in paths]


def test_modules_entered_in_other_ways():
    class Tree(nn.Module):
        def __init__(self):
            super().__init__()
            self.leaf = nn.Linear(2, 2)
            self.twice = nn.Sequential(self.leaf, nn.Tanh(), self.leaf)

        def forward(self, x, depth=1):
            return self(x, depth - 1) + self.forward(x, 0) if depth else x * 2

        def encode(self, x):
            return self.twice(self.leaf.forward(x))

    tree, x = Tree(), torch.ones(3, 2)
    with explorer.trace() as trace:
        tree(x)
        code = tree.encode(x)
        nn.ReLU()(code)
    modules = check(trace).modules()
    assert modules[["module", "method", "depth"]].values.tolist() == [
        ["tree", "forward", 0],
        ["tree", "forward", 1],
        ["tree", "forward", 1],
        ["tree", "encode", 0],
        ["tree.leaf", "forward", 1],
        ["tree.twice", "forward", 1],
        ["tree.twice.0", "forward", 2],
        ["tree.twice.1", "forward", 2],
        ["tree.twice.2", "forward", 2],
        ["ReLU", "forward", 0],
    ]
    assert set(modules.output_shapes) == set(modules.input_shapes) == {((3, 2),)}
    assert torch.equal(trace.value("tree.leaf")(), tree.leaf(x))


def test_a_model_built_by_the_traced_code():
    with explorer.trace() as trace:
        net = nn.Sequential(nn.Linear(2, 3))
        optimizer = torch.optim.SGD(net.parameters(), lr=1)
        net(torch.ones(2)).sum().backward()
        optimizer.step()
    assert list(check(trace).modules().module) == ["net", "net.0"]
    parameters = trace.parameters()
    assert parameters[["name", "uses"]].values.tolist()[0][0] == "net.0.weight"
    assert parameters.gradient.notna().all()
    assert trace.captures().empty


def test_tied_unused_and_lazy_parameters():
    tied = traced("integer_tokens_tied_weights")
    assert tied.parameters().iloc[0][["name", "tied_to", "uses"]].tolist() == ["model.0.weight", "model.2.weight", 2]
    assert tied.parameters().numel.sum() == tied.modules().parameters[0] == 52
    idle = traced("parameter_containers_partly_used").parameters()
    assert list(idle[idle.uses == 0].name) == ["model.heads.idle.weight", "model.heads.idle.bias"]
    lazy = traced("lazy_modules_first_call").parameters().set_index("name")
    assert lazy["shape"]["model.body.3.weight"] == (2, 12)
    assert lazy["shape"]["model.spare.weight"] is pd.NA


@pytest.mark.parametrize(
    ("write", "writer"),
    [
        (lambda base: base.add_(1), "aten.add_.Tensor"),
        (lambda base: base[1:].view(-1).mul_(2), "aten.mul_.Tensor"),
        (lambda base: base.data.neg_(), "aten.neg_.default"),
        (lambda base: torch.exp(torch.ones(2), out=base[0]), "aten.exp.out"),
        (lambda base: torch._foreach_sqrt_([base[1]]), "aten._foreach_sqrt_.default"),
        (
            lambda base: F.batch_norm(torch.eye(2), base[0], torch.ones(2), training=True),
            "aten.native_batch_norm.default",
        ),
    ],
)
def test_readers_of_any_alias_depend_on_the_writer(write, writer):
    base = torch.ones(2, 2)
    outside_alias = base.T
    with explorer.trace() as trace:
        view = base.flatten()
        base.amin()
        write(base)
        base.sum(), view.prod(), outside_alias.max()
    written = op_id(check(trace), writer)
    assert written not in upstream(trace, op_id(trace, "aten.amin.default"))
    for reader in ("aten.sum.default", "aten.prod.default", "aten.max.default"):
        assert written in upstream(trace, op_id(trace, reader))
    assert list(trace.tensors().query("name == 'base'").version) == [0, 1]
    assert "alias" in set(trace.edges().kind)
    assert trace._graph.gaps == ()


def test_backward_links_to_forward():
    model, inputs = gpt2()
    optimizer = torch.optim.AdamW(model.parameters())
    with explorer.trace() as trace:
        model(**inputs).loss.backward()
        optimizer.step()
    ops, tensors = check(trace).ops(), trace.tensors()
    backward = ops[(ops.phase == "backward") & ops.node.notna() & (ops.node != "AccumulateGrad")]
    forward = ops.loc[backward.forward_op]
    assert list(forward.node) == list(backward.node)
    assert list(forward.module.fillna("")) == list(backward.module.fillna(""))
    for row in trace.parameters().itertuples():
        gradient, updated = tensors.loc[row.gradient], tensors.loc[row.updated_tensor]
        assert (gradient["name"], gradient["role"], gradient["shape"]) == (f"{row.name}.grad", "gradient", row.shape)
        assert ops.loc[updated.producer, ["phase", "module"]].tolist() == ["optimizer", row.module]
    last = trace.parameters().iloc[-1]
    assert tensors.producer[last.gradient] in upstream(trace, tensors.producer[last.updated_tensor])


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_has_its_own_phase(reentrant):
    block, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.ones(2, 3, requires_grad=True)
    with explorer.trace() as trace:
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    ops = check(trace).ops()
    assert ops[ops.op == "aten.tanh.default"][["phase", "module"]].values.tolist() == [
        ["forward", "block.1"],
        ["recompute", "block.1"],
    ]
    derivative = ops.loc[op_id(trace, "aten.tanh_backward.default")]
    assert (derivative.phase, derivative.module, ops.op[derivative.forward_op]) == (
        "backward",
        "block.1",
        "aten.tanh.default",
    )


def test_functions_are_boxes_under_their_own_name():
    model, (x,), _ = CASES["custom_autograd_functions"]()
    with explorer.trace() as trace:
        model(x).sum().backward()
    graph = check(trace)._graph
    functions = [(call.name, call.phase) for call in graph.calls if call.kind == "function"]
    assert functions == [
        ("RoundThrough", "forward"),
        ("ReverseGrad", "forward"),
        ("ReverseGrad", "backward"),
        ("RoundThrough", "backward"),
    ]
    first = next(call for call in graph.calls if call.kind == "function")
    assert graph.values[first.inputs[0]].name == "model.weight"
    assert graph.values[first.outputs[0]].stop_gradient is False
    assert [(s.name, graph.values[s.value].dtype) for s in graph.saves if s.call] == [("saved_tensors[0]", "bool")]


class Unchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class SavesItsOutput(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Inherits(SavesItsOutput):
    pass


class Wrapped(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(self, x):
        self.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(self, grad):
        return 2 * grad * self.saved_tensors[0]


def test_a_forward_that_is_called_without_apply_is_a_plain_function():
    x = torch.ones(2, requires_grad=True)
    with explorer.trace() as trace:
        y = SavesItsOutput.forward(x)
    assert y.grad_fn.name() == "ExpBackward0"
    assert "function" not in {call.kind for call in check(trace)._graph.calls}


@pytest.mark.parametrize("function", [Unchanged, SavesItsOutput, Inherits, Wrapped])
def test_a_function_is_found_however_it_is_written(function):
    x = torch.ones(2, requires_grad=True)
    with explorer.trace() as trace:
        y = x
        for _ in range(2):
            y = function.apply(y)
        saved = len(y.grad_fn.saved_tensors)
        y.sum().backward()
    graph = check(trace)._graph
    calls = [call for call in graph.calls if call.kind == "function"]
    assert [(call.name, call.phase) for call in calls] == [
        (function.__name__, phase) for phase in ("forward", "forward", "backward", "backward")
    ]
    assert graph.values[calls[0].inputs[0]].name == "x"
    assert calls[0].outputs == calls[1].inputs
    assert len(graph.saves) == 2 * saved
    assert not any(graph.values[call.outputs[0]].stop_gradient for call in calls[:2])


def test_a_closure_is_not_the_optimizers_work():
    model, x = nn.Linear(2, 1), torch.ones(3, 2)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def closure():
        loss = model(x).square().sum()
        loss.backward()
        return loss

    with explorer.trace() as trace:
        optimizer.step(closure)
    ops = check(trace).ops()
    assert set(ops[ops.call == ".square"].phase) == {"forward", "backward"}
    assert set(ops[ops.op == "aten.cat.default"].phase) == {"optimizer"}


def in_thread(function, *args):
    results = []
    worker = threading.Thread(target=lambda: results.append(function(*args)))
    worker.start()
    worker.join()
    return results[0], worker


def raw_kernel(x):
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out, None


@pytest.mark.parametrize(
    ("detour", "cause"),
    [
        (lambda h: in_thread(nn.ReLU(), h), "thread"),
        (lambda h: in_thread(torch.sin, h), "thread"),
        (lambda h: in_thread(torch.sin, h.detach()), "thread"),
        (lambda h: in_thread(torch.sin_, h.detach()), "thread"),
        (lambda h: (torch.from_numpy(np.sin(h.detach().numpy())), None), "numpy"),
        (lambda h: (torch.tensor(h.detach().numpy() * 2), None), "numpy"),
        (lambda h: (torch.tensor(h.tolist()), None), "python"),
        (raw_kernel, "kernel"),
    ],
)
def test_what_cannot_be_seen_is_a_marked_gap(detour, cause):
    x = torch.rand(3, requires_grad=True)
    with explorer.trace() as trace:
        back, _ = detour(x * 2)
        y = back + 1
    findings = check(trace).findings()
    assert list(findings[findings.kind == "unobserved"].cause) == [cause]
    assert "earlier_graph" not in set(findings.kind)
    assert list(trace.tensors().gap.dropna()) == [cause]
    assert torch.equal(trace.value("y")(), y)


def test_constants_are_no_gap():
    model, array = nn.Linear(2, 2), np.ones(2, dtype="float32")
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    with explorer.trace() as trace:
        y = model(torch.from_numpy(array)) * torch.tensor([1.0, 2.0])
        y.detach().numpy()
        F.dropout(y + torch.tensor(3.0) + torch.empty(2).fill_(1)).sum().backward()
        optimizer.step()
    assert check(trace).findings().empty


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("sparse_input_and_buffer", "layout", {"strided", "sparse_coo", "sparse_csr"}),
        ("jagged_nested_tensor", "layout", {"strided", "jagged"}),
        ("transformer_encoder_fast_path", "layout", {"strided", "nested"}),
        ("wrapper_subclass_with_dispatch", "type", {"Boxed"}),
        ("autocast_region", "dtype", {"float32", "bfloat16"}),
        ("meta_device_model", "device", {"meta"}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unusual_tensors(name, column, expected):
    trace = traced(name)
    assert set(trace.tensors()[column].dropna()) == expected
    assert trace.captures().by_ref.all()


@pytest.mark.parametrize(
    ("failing", "call", "shapes"),
    [
        (lambda model, x: model(x), "Linear", [(2, 3)]),
        (lambda model, x: x @ x, "@", [(2, 3), (2, 3)]),
        (lambda model, x: x.reshape(7), "x.reshape", [(2, 3)]),
        (lambda model, x: F.cross_entropy(x, x[0].long()), "F.cross_entropy", [(2, 3)]),
        (lambda model, x: F.cross_entropy(x.T, x[:, 0].long()), "F.cross_entropy", [(3, 2), (2,)]),
        (lambda model, x: x[:1].sin().reshape(x.shape), ".reshape", [(1, 3)]),
        (lambda model, x: nn.BatchNorm2d(3)(x), "BatchNorm2d", [(2, 3)]),
    ],
)
def test_a_failure_is_located_with_its_shapes(failing, call, shapes):
    model, x = nn.Sequential(nn.Tanh(), nn.Linear(5, 1)), torch.ones(2, 3)
    with pytest.raises((RuntimeError, ValueError)) as raised, explorer.trace() as trace:
        failing(model, x)
    graph = check(trace)._graph
    failed = graph.calls[graph.failure.call]
    given = failed.inputs or graph.ops[graph.failure.op].inputs
    assert (failed.name, graph.failure.message) == (call, str(raised.value))
    assert [graph.values[value].shape for value in given][: len(shapes)] == shapes
    assert not any("explorer/runtime" in str(entry.path) for entry in raised.traceback)
    assert explorer.last() is trace


def test_swapping_data_or_viewing_another_dtype_is_no_gap():
    model, x = nn.Linear(2, 2), torch.ones(2)
    with explorer.trace() as trace:
        for _ in range(2):
            model(x).sum().backward()
            model.weight.data = model.weight.data - model.weight.grad
        model.double()(x.double())
        y = (x + 1).mul_(2)
        y.view(torch.int32).add_(1)
        z = y * 1
    assert check(trace)._graph.gaps == ()
    assert torch.equal(trace.value("z")(), z)


def test_a_model_that_dies_before_the_trace_ends():
    def main():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        optimizer = torch.optim.Adam(model[0].parameters())
        model(torch.ones(2)).backward()
        optimizer.step()

    with explorer.trace() as trace:
        main()
    assert list(check(trace).parameters().updated_tensor.notna()) == [True, True, False, False]
    assert set(trace.findings().subject) == {"model.1.weight", "model.1.bias"}
    assert "optimizer_state" in set(trace.tensors().role)


@pytest.mark.parametrize("built_before", [False, True])
def test_a_converted_model_that_dies_before_the_trace_ends(built_before):
    models = [nn.Sequential(nn.Linear(2, 2))] if built_before else []

    def main():
        model = models.pop() if built_before else nn.Sequential(nn.Linear(2, 2))
        model(torch.ones(2))
        model.double()(torch.ones(2).double())

    with explorer.trace() as trace:
        main()
    assert list(check(trace).parameters().dtype) == ["float64"] * 2


@pytest.mark.parametrize("loss_scale", [1.0, math.inf])
def test_a_grad_scalers_step_is_one_call(loss_scale):
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with explorer.trace() as trace:
        scaler.scale(model(torch.ones(2)) * loss_scale).backward()
        line = sys._getframe().f_lineno + 1
        scaler.step(optimizer)
    ops = check(trace).ops().query(f"line == {line}")
    assert set(zip(ops.call, ops.phase, strict=True)) == {("scaler.step()", "optimizer")}
    assert trace.summary().count("scaler.step") == 1


def test_a_step_inside_backward_is_no_gradient():
    model = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with explorer.trace(keep="*") as trace:
        model(torch.ones(2)).backward()
    row = check(trace).parameters().iloc[0]
    assert torch.equal(trace.value(row.gradient)(), model.weight.grad)
    assert torch.equal(trace.value(row.updated_tensor)(), model.weight)


def test_loops_and_transforms_go_by_the_users_words():
    loader = torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2)
    with explorer.trace() as trace:
        for _, batch in enumerate(loader):
            torch.vmap(torch.sin)(batch)
    assert set(check(trace).ops().call) == {"enumerate", "next(loader)", "torch.vmap"}


def test_another_optimizers_parameters_and_a_copied_model_raise_no_warning():
    generator, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizers = [torch.optim.SGD(model.parameters(), lr=1) for model in (generator, critic)]
    first = optimizers[0]
    with explorer.trace() as trace:
        critic(generator(torch.ones(2))).backward()
        first.step()
    assert trace.findings().empty
    with explorer.trace() as trace:
        twin = copy.deepcopy(critic)
        twin(torch.ones(2)).backward()
    assert trace.findings().empty


def test_forward_mode_with_every_measure():
    x = torch.tensor([1.0, 2.0])
    with explorer.trace(stats=True, keep="*") as trace:
        hessian = torch.func.hessian(lambda x: (x * torch.tensor([1.0, 3.0])).pow(2).sum())(x)
    assert hessian.tolist() == [[2, 0], [0, 18]]
    check(trace)
