"""Observing changes nothing."""

import copy
import gc
import signal
import subprocess
import sys
import threading
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import explorer
from explorer.runtime.core import copies, tensors
from tests.cases.counting import Operators
from tests.cases.models import MODELS, llama
from tests.cases.outcomes import check, data, outcome
from tests.cases.programs import CASES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def twice(build, context):
    torch.manual_seed(0)
    program = build()
    return outcome(*program, context), outcome(*program)


def same_as_untraced(build, **options):
    expected = twice(build, None)
    assert twice(build, explorer.trace(**options)) == expected
    return expected[0]


@pytest.mark.parametrize("options", [{}, {"stats": True, "keep": "*", "time": True}], ids=["plain", "measured"])
@pytest.mark.parametrize("name", CASES)
def test_awkward_programs(name, options):
    twice(CASES[name], None)  # TorchScript optimises a class's code during its first calls in a process
    assert same_as_untraced(CASES[name], **options)["error"] is None
    assert len(check().ops()) > 0


def training(make, optimizer=torch.optim.AdamW, **options):
    def build():
        model, inputs = make()
        stepper = optimizer(model.parameters(), lr=0.01, **options)

        def step(inputs):
            loss = model(**inputs).loss
            loss.backward()
            stepper.step()
            return loss.detach()

        return step, (inputs,), {}

    return build


@pytest.mark.parametrize("name", MODELS)
def test_training_steps_of_real_architectures(name):
    assert same_as_untraced(training(MODELS[name]))["gradients"]
    assert set(check().ops().phase) == {"forward", "backward", "optimizer"}


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_batched_optimizers(options):
    same_as_untraced(training(MODELS["resnet"], **options))
    assert check().parameters().updated_tensor.notna().all()


def test_generation_with_a_cache():
    def build():
        model, inputs = llama()
        return model.eval().generate, (inputs["input_ids"],), {"max_new_tokens": 4, "do_sample": True}

    assert same_as_untraced(build)["error"] is None
    modules = check().modules()
    assert list(modules[modules.type == "LlamaForCausalLM"].method) == ["generate"] + ["forward"] * 4
    assert "unobserved" not in set(explorer.last().findings().kind)


def test_packed_lstm():
    def build():
        lstm = nn.LSTM(3, 5, num_layers=2, dropout=0.5, bidirectional=True)

        def run(x):
            return lstm(nn.utils.rnn.pack_padded_sequence(x, [4, 2]))[0].data, lstm(x)[0]

        return run, (torch.randn(4, 2, 3),), {}

    assert same_as_untraced(build)["gradients"]
    assert (check().parameters().uses > 0).all()


def test_a_subclass_sees_the_same_torch_function_calls():
    def run(context):
        calls = []

        class Logged(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                calls.append(func.__name__)
                return super().__torch_function__(func, types, args, kwargs)

        model, x = nn.Linear(3, 3), torch.ones(2, 3).as_subclass(Logged)
        with context:
            (model(x).relu() * x).sum().backward()
        return calls, type(model.weight.grad)

    assert run(explorer.trace()) == run(warnings.catch_warnings())
    assert "Logged" in set(check().tensors().type.dropna())


@pytest.mark.parametrize(
    "write",
    [
        lambda w: torch.optim.SGD([w], lr=1, foreach=True).step(),
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: torch.unbind_copy(torch.ones(1, 3), out=[w]),
    ],
)
def test_writes_to_lists_still_break_backward(write):
    w = torch.ones(3, requires_grad=True)
    w.grad = torch.ones(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"), explorer.trace():
        loss = (w * w).sum()
        with torch.no_grad():
            write(w)
        loss.backward()


def test_compiled_code_stays_compiled_and_does_not_warn():
    counter = CompileCounter()
    runs = []

    def backend(graph, inputs):
        compiled = counter(graph, inputs)
        return lambda *args: (runs.append(1), compiled(*args))[1]

    model, x = torch.compile(nn.Linear(3, 3), backend=backend, fullgraph=True), torch.ones(3)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with explorer.trace() as trace:
            model(x)
        assert runs == []
        model(x)
        with explorer.trace():
            model(x)
        model(x)
    assert (len(runs), counter.frame_count) == (2, 1)
    assert list(trace.findings().kind) == ["compiled"]


def test_cond_is_differentiated():
    def build():
        fn, (x,), _ = CASES["cond_operator"]()
        return fn, (x.requires_grad_(),), {}

    assert same_as_untraced(build)["gradients"]
    assert "higher_order.cond" in set(check().ops().op)


@pytest.mark.parametrize(("name", "options"), [("gpt2", {}), ("resnet", {"keep": "*"})])
def test_a_mode_of_the_users_sees_no_operator_of_ours(name, options):
    def count(context):
        torch.manual_seed(0)
        step, args, _ = training(MODELS[name])()
        step(*args)
        with Operators() as operators, context:
            step(*args)
        return [name for name in operators.names if not name.startswith("profiler")]

    untraced = count(warnings.catch_warnings())
    assert count(explorer.trace(**options)) == untraced == list(explorer.last().ops().op)


def test_make_fx_does_not_pick_up_our_operators():
    model, x = nn.Linear(2, 2), torch.ones(2)
    with explorer.trace(keep="*", stats=True):
        traced = make_fx(model)(x)
    assert traced.code == make_fx(model)(x).code


def test_a_hooked_modules_tensors_are_let_go():
    model = nn.Tanh()
    model.register_forward_hook(lambda *arguments: None)
    with explorer.trace():
        storage = weakref.ref(model(torch.ones(2)).untyped_storage())
        torch.ones(1)
        assert storage() is None


def test_by_default_no_operator_is_our_own_but_copies(monkeypatch):
    monkeypatch.setattr(copies.Copies, "keep_storage", lambda *arguments: None)
    monkeypatch.setattr(copies, "no_modes", warnings.catch_warnings)
    step, args, _ = training(MODELS["resnet"])()
    with Operators() as operators, explorer.trace() as trace:
        step(*args)
    constants = int((~trace.captures().by_ref).sum())
    assert len([name for name in operators.names if not name.startswith("profiler")]) == len(trace.ops()) + constants


def test_tensors_can_be_swapped_and_models_copied_meanwhile():
    model, x, other = nn.Linear(2, 2), torch.ones(2), torch.zeros(2)
    with explorer.trace():
        doubled = x * 2
        torch.utils.swap_tensors(x, other)
        twin = copy.deepcopy(model)
        y = twin(x + doubled)
    torch.utils.swap_tensors(x, other)
    assert torch.equal(y, model(torch.full((2,), 2.0)))
    assert list(check().modules().module) == ["twin"]


def test_a_deleted_local_is_freed_at_once():
    class Frees(nn.Module):
        def work(self, x):
            big = x * 2
            result = big + 1
            storage = weakref.ref(big.untyped_storage())
            del big
            return result, storage() is None

    model, x = Frees(), torch.ones(3)
    with explorer.trace():
        _, freed = model.work(x)
    assert freed


@pytest.mark.parametrize("looked_at", [False, True])
def test_the_trace_keeps_no_model_or_activation_alive(looked_at):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.ones(2, 3)
    optimizer = torch.optim.Adam(model.parameters())
    with explorer.trace() as trace:
        y = checkpoint(model, x, use_reentrant=False)
        y.sum().backward()
        optimizer.step()
    if looked_at:
        trace.captures(), trace.summary()
    state = optimizer.state[model[0].weight]["exp_avg"]
    alive = [weakref.ref(t.untyped_storage()) for t in (x, y, model[0].weight, model[0].weight.grad, state)]
    alive += [weakref.ref(model), weakref.ref(optimizer)]
    del model, x, y, optimizer, state
    gc.collect()
    assert [ref() for ref in alive] == [None] * 7
    assert set(trace.captures().query("by_ref").status) == {"gone"}


def test_a_very_deep_graph_is_freed_without_crashing():
    code = """if True:
        import explorer, threading, torch
        def work():
            step = total = torch.ones(1, requires_grad=True)
            with explorer.trace():
                for _ in range(20_000):
                    total = total + step
                total.backward()
            del total
            print(int(step.grad))
        threading.stack_size(2**21)
        threading.Thread(target=work).start()
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "20001\n"


def test_a_debugger_still_hears_every_line():
    def work(x):
        y = x + 1
        return y * 2

    def lines(context):
        heard = []

        def tracer(frame, event, argument):
            if frame.f_code is work.__code__:
                heard.append((event, frame.f_lineno))
                return tracer

        x, earlier = torch.ones(1), sys.gettrace()
        with context:
            sys.settrace(tracer)
            work(x)
            sys.settrace(earlier)
        return heard

    assert lines(explorer.trace()) == lines(warnings.catch_warnings())
    assert list(check().ops().call) == ["+", "*"]


def test_a_fault_of_the_recorder_becomes_a_finding(monkeypatch):
    original = tensors.TensorTracker.add_output

    def faulty(self, tensor, *args):
        if tensor.dim() == 0:
            raise ZeroDivisionError("planted")
        return original(self, tensor, *args)

    monkeypatch.setattr(tensors.TensorTracker, "add_output", faulty)
    x = torch.ones(3, requires_grad=True)
    with explorer.trace() as trace:
        F.softplus(x).sum().backward()
    assert data(x.grad) == data(torch.autograd.grad(F.softplus(x).sum(), x)[0])
    findings = trace.findings()
    assert "planted" in findings[findings.kind == "recorder_error"].message.item()


def test_nested_traces_are_refused_before_anything_runs():
    ran = []
    with explorer.trace() as outer:
        with pytest.raises(explorer.ExplorerError, match="cannot be nested"), explorer.trace():
            ran.append(True)
        with pytest.raises(explorer.ExplorerError, match="still being recorded"):
            outer.ops()
        torch.ones(1)
    assert not ran
    assert list(outer.ops().op) == ["aten.ones.default"]


def test_backward_on_another_thread_keeps_its_place():
    """Past a depth of nested backward passes autograd moves to a pool thread, as it always does for a GPU."""
    threads = set()

    class Deeper(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, depth):
            ctx.depth = depth
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            threads.add(threading.get_ident())
            if ctx.depth:
                with torch.enable_grad():
                    Deeper.apply(torch.ones((), requires_grad=True), ctx.depth - 1).backward()
            return grad * 1, None

    with explorer.trace() as trace:
        Deeper.apply(torch.ones((), requires_grad=True), 64).backward()
    assert len(threads) > 1
    ops = check(trace).ops()
    assert (ops.op == "aten.mul.Tensor").sum() == 130
    assert (ops.phase == "forward").sum() == 2


@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt])
@pytest.mark.parametrize("method", ["find", "add_write"])
def test_a_signal_that_lands_in_the_recorder_reaches_the_user(method, error, monkeypatch):
    def handler(number, frame):
        raise error

    def interrupted(*args):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)

    x, earlier = torch.ones(2), signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(error), explorer.trace() as trace:
            monkeypatch.setattr(tensors.TensorTracker, method, interrupted)
            x.add_(1)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert check(trace).findings().kind.item() == "error"


def test_measuring_a_tensor_whose_memory_was_released():
    x = torch.ones(10**6)
    x.untyped_storage().resize_(0)
    with explorer.trace(stats=True, keep="*") as trace:
        x.view(-1, 2)
    assert check(trace).tensors()["mean"].isna().all()
