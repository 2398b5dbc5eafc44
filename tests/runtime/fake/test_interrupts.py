"""An interrupt while a trace from shapes starts or ends leaves nothing installed."""

import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import optimizer

import explorer
from explorer.api.recording import Recording
from explorer.runtime.fake import sandbox
from explorer.runtime.recording.options import checked_options
from explorer.runtime.recording.session import running_session

# The files that install something or take it off.
FILES = {
    str(Path(explorer.__file__).parent / name)
    for name in (
        "api/recording.py",
        "runtime/recording/undo.py",
        *(f"runtime/fake/{name}.py" for name in ("tracing", "sandbox", "rollback", "inference")),
        *(f"runtime/_torch/{name}.py" for name in ("fake_tensors", "io", "script", "settings")),
    )
}


def is_lock_free():
    free = []
    thread = threading.Thread(target=lambda: free.append(sandbox._lock.acquire(False) and not sandbox._lock.release()))
    thread.start()
    thread.join()
    return free[0]


def installed():
    return (
        {name: len(hooks) for name, hooks in vars(nn.modules.module).items() if name.startswith("_global") and hooks},
        len(optimizer._global_optimizer_pre_hooks),
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        torch.serialization._check_save_filelike,
        running_session(),
        is_lock_free(),
    )


def cell(model, x):
    with Recording(checked_options(), meta=True):
        model(x)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # an interrupt in a finalizer
@pytest.mark.parametrize("entry", [cell, explorer.trace_meta, explorer.infer_meta])
def test_an_interrupt_at_any_call_or_return(entry):
    model, x = nn.Identity(), torch.ones(1)
    model.weight = weight = nn.Parameter(torch.ones(1))

    def run(at):
        """The places that were reached. Python runs signal handlers as functions start and as calls end."""
        places = {}

        def interrupt(frame, event, argument):
            if event in ("call", "c_return") and frame.f_code.co_filename in FILES:
                places[place := (frame.f_code, frame.f_lasti)] = None
                if place == at:
                    raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            entry(model, x)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        return places

    entry(model, x)
    before, interrupted = installed(), 0
    for at in run(None):
        interrupted += at in run(at)
        assert installed() == before and model.weight is weight, at
    assert interrupted > 100
