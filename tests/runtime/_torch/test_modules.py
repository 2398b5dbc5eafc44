import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.nn.modules import module
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from explorer.runtime._torch import modules


def test_registries_and_persistence():
    model = nn.Sequential(layer := nn.BatchNorm1d(2))
    layer.register_buffer("scratch", torch.ones(1), persistent=False)
    assert modules.registered(model, "module") == {"0": layer}
    assert list(modules.registered(layer, "parameter")) == ["weight", "bias"]
    persistent = [name for name in modules.registered(layer, "buffer") if modules.is_persistent(layer, name)]
    assert ["weight", "bias", *persistent] == list(layer.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("is_traced", [False, True])
def test_all_registries_at_once(is_traced):
    layer = nn.BatchNorm1d(2).eval()
    layer.add_module("child", nn.ReLU())
    read = torch.jit.trace(layer, torch.ones(3, 2)) if is_traced else layer
    names = [[name for name, _ in members.items()] for members in modules.all_registered(read)]
    assert names == [["weight", "bias"], ["running_mean", "running_var", "num_batches_tracked"], ["child"]]
    assert set(modules.REGISTRIES.values()) < modules.MODULE_TABLES and "training" not in modules.MODULE_TABLES


def test_the_names_that_wrappers_give_their_child():
    assert list(modules.registered(checkpoint_wrapper(nn.ReLU()), "module")) == [modules.WRAPPED_CHILDREN[0]]
    assert modules.WRAPPED_CHILDREN[1] == FSDP_WRAPPED_MODULE
    assert list(modules.registered(torch.compile(nn.ReLU(), backend="eager"), "module")) == [modules.COMPILED_CHILD]
    (layer := nn.Identity()).compile(backend="eager")
    assert vars(layer).keys() <= modules.BOOKKEEPING | modules.COMPILE_ATTRIBUTES


def test_a_global_hook_comes_off_without_its_handle():
    calls = []

    def hook(*arguments):
        calls.append(arguments)

    def run():
        model = nn.Sequential(nn.Linear(1, 1))
        model(torch.ones(1))
        torch.optim.SGD(model.parameters()).step()

    module.register_module_forward_hook(hook, with_kwargs=True)
    module.register_module_forward_pre_hook(hook)
    module.register_module_module_registration_hook(hook)
    register_optimizer_step_pre_hook(hook)
    register_optimizer_step_post_hook(hook)
    run()
    modules.remove_global_hook(hook)
    run()
    assert len(calls) == 7 and not module._global_forward_hooks_with_kwargs
