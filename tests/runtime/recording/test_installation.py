"""Nothing stays installed: not after an interrupt, and not in a forked process."""

import pickle
import sys
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.optim import optimizer
from torch.utils.data import DataLoader, Dataset

import explorer
from explorer.runtime.recording.session import running_session
from tests.cases.outcomes import check


def installed():
    hooks = {name: len(held) for name, held in vars(nn.modules.module).items() if name.startswith("_global") and held}
    return (
        hooks,
        len(optimizer._global_optimizer_post_hooks),
        torch._C._len_torch_dispatch_stack(),
        torch._C._is_torch_function_enabled(),
        torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        repr(eval_frame._stance),
        repr(warnings.filters),
        sys._getframe(1).f_trace,
        sys.getrecursionlimit(),
        running_session() is None,
    )


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # an interrupt in a finalizer
@pytest.mark.parametrize("options", [{}, {"step": 2}])
def test_an_interrupt_at_any_call_or_return(options):
    model, x = nn.Linear(1, 1, bias=False), torch.ones(1)
    stepper = torch.optim.SGD(model.parameters())

    def run(at):
        """Whether each place was reached. Python runs signal handlers as functions start and as calls end."""
        places = {} if at is None else {at: False}

        def interrupt(frame, event, argument):
            # A run that looks for one place notes few others, since the recorder searches `places` for tensors.
            if event in ("call", "c_return") and (at is None or frame.f_code is at[0]):
                places[place := (frame.f_code, frame.f_lasti, frame.f_back.f_lasti)] = True
                if place == at:
                    raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            with explorer.trace(**options):
                stepper.step()
                model(x)
                stepper.step()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
            torch.set_grad_enabled(True)  # torch's own optimizer is not safe against this
        return places

    run(None)
    before, interrupted = installed(), 0
    for at in run(None):
        interrupted += run(at)[at]
        assert installed() == before, at
    run((None, 0, 0))  # no place, so this run is left alone
    assert interrupted > 300 and len(check().ops())


@pytest.mark.parametrize("undo_step", ["remove_mode", "remove_global_hook", "_restore_recursion_limit"])
def test_a_timeout_in_an_undo_step(undo_step):
    """Unlike Ctrl-C, a timeout is an ordinary exception, so it looks like a failure of the step."""

    def time_out(frame, event, argument):
        if event == "call" and frame.f_code.co_name == undo_step:
            raise TimeoutError  # this also removes the profile function

    before = installed()
    try:
        with pytest.raises(TimeoutError), explorer.trace():
            sys.setprofile(time_out)
    finally:
        sys.setprofile(None)
    assert installed() == before


@pytest.mark.parametrize("options", [{}, {"step": 1}, {"step": 5}, {"max_ops": 1}])
def test_nothing_stays_installed(options):
    model, x = nn.Linear(2, 2), torch.ones(2)
    before, pickled = installed(), pickle.dumps((vars(model), vars(x)))
    with pytest.raises(KeyError), explorer.trace(**options):
        model(x)
        raise KeyError
    assert installed() == before
    assert len(pickle.dumps((vars(model), vars(x)))) == len(pickled)


class Installed(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return repr(installed())


def test_a_forked_worker_does_not_record():
    loader = DataLoader(Installed(), batch_size=None, num_workers=1, multiprocessing_context="fork")
    untraced = list(loader)
    with explorer.trace() as trace:
        traced = list(loader)
        torch.ones(1)
    assert traced == untraced
    assert check(trace).ops().op.iloc[-1] == "aten.ones.default"


def test_modules_nest_as_deeply_as_without_a_trace():
    def runs(model):
        try:
            return model(x) is not None
        except RecursionError:
            return False

    model, x, depth = nn.Tanh(), torch.ones(1), 0
    while runs(deeper := nn.Sequential(model)):
        model, depth = deeper, depth + 1
    with explorer.trace() as trace:
        y = model(x)
    assert depth > 200 and len(check(trace).modules()) == depth + 1
    assert torch.equal(trace.value("y")(), y) and "model" in trace.summary()
    assert trace.show()._repr_mimebundle_()
