"""The public surface. Users' programs depend on it, so it may grow and must not shrink."""

import argparse
import inspect
import re

import pytest
import torch
from torch import nn

import explorer
from explorer.api import options
from explorer.cli import main

FUNCTIONS = """
    compare(a, b, *, rtol=1e-06)
    exclusion_table()
    exclusions(op)
    infer_meta(fn, /, *args, **kwargs)
    last()
    load(path, *, trust=False)
    trace(*, stats=False, keep=(), time=False, step=None, captures=None, max_ops=1000000)
    trace_meta(fn, /, *args, **kwargs)
    LazyTensor(create)
    MetaInfo(shape, dtype, stop_gradient, device='cpu')
    Model(module, optimizer=None)
"""
MEMBERS = {
    "Trace": """
        buffers(); captures(); checkpoint_savings(); edges(); exclusions(); findings(); modules(); ops()
        parameters(); tensors(); flops; graph; saved_bytes; selection
        value(key, *, call=None, output=None); replay(captures=None, *, check=True); snapshot()
        summary(); show(key=None); to_graphviz(); save(path, *, source=True)
    """,
    "Model": """
        module; optimizer; parameters(*, stats=False); buffers(*, stats=False); attributes(); modules(); children()
        methods(); memory(); exclusions(*inputs, **keywords); watch(history=1000); history()
        set_parameters(values); with_parameters(values); clone(); train(mode=True); eval()
        freeze(glob='*'); unfreeze(glob='*'); run(method, /, *args, **kwargs)
        load(path, requires_grad=None, *, trust=False); save(path)
        from_function(fn, inputs, parameters=None)
        define(source); dump(*, code=True, attributes=True, values=False)
        ir(method='forward'); graph(method='forward'); onnx(*inputs)
    """,
    "Watch": "step(); history()",
    "Comparison": "table(); first_divergence; show(); save(path)",
    "Exclusions": "unused_inputs; unused_outputs",
    "MetaInfo": "shape; dtype; stop_gradient; device; from_tensor(tensor); to_input_spec(sizes=None)",
    "LazyTensor": "get(dtype=None)",
}
STATE = "name shape dtype device numel nbytes stop_gradient tied_to uses"
COLUMNS = {
    "Trace.ops": "op call phase module file line inputs outputs forward_op flops seconds",
    "Trace.tensors": "name role producer shape dtype stop_gradient device nbytes",
    "Trace.edges": "source target tensor argument kind",
    "Trace.modules": "module type input_shapes output_shapes parameters flops saved_bytes seconds",
    "Trace.parameters": STATE,
    "Trace.buffers": STATE,
    "Trace.captures": "name role by_ref defined_in status",
    "Trace.exclusions": "op_id op module side index argument needed saved nbytes reason",
    "Trace.checkpoint_savings": "module bytes_freed flops_added flops_added_reentrant",
    "Trace.findings": "kind severity subject cause op_id module file line message",
    "Model.parameters": f"{STATE} module training has_grad grad_bytes in_optimizer optimizer_bytes lr",
    "Model.buffers": f"{STATE} module training persistent",
    "Model.attributes": "name module type value",
    "Model.modules": "module name type depth training parameters trainable nbytes tied_to",
    "Model.children": "module name type depth training parameters trainable nbytes tied_to",
    "Model.methods": "name signature scripted",
    "Model.memory": "device dtype parameter_bytes buffer_bytes grad_bytes optimizer_bytes nbytes",
    "Watch.history": "step name grad_norm update_ratio grad_finite",
}
RECORDING = "--stats --keep --time --meta --step --max-ops --quiet"
COMMANDS = {
    "run": f"--output --no-source {RECORDING}",
    "show": "--trust",
    "export": "--output --no-source --trust",
    "exclusions": "--format",
    "binder": "--output",
}


def entries(text):
    return sorted(entry.strip() for entry in re.split(r"[;\n]", text) if entry.strip())


def described(owner, name):
    """`name(parameters)` without annotations, or the bare name of an attribute."""
    member = getattr(owner, name)
    if not (inspect.isroutine(member) or inspect.isclass(member)):
        return name
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(member).parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def public(owner):
    return [name for name in dir(owner) if not name.startswith("_")]


@pytest.fixture(scope="module", params=["full", "empty"])
def examples(request):
    """One of each class, by its name. The empty ones have tables without rows."""
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) if request.param == "full" else nn.Identity()
    batch = torch.ones(3, 2)
    with explorer.trace() as step:
        if request.param == "full":
            net(batch).sum().backward()
    model = explorer.Model(net)
    made = [step, model, model.watch(), explorer.compare(step, step), explorer.exclusions("aten.mm.default")]
    made += [explorer.MetaInfo((2,), torch.float32, True), explorer.LazyTensor(lambda: batch)]
    return {type(each).__name__: each for each in made}


def test_the_packages_names_and_signatures():
    names = [name for name in public(explorer) if not inspect.ismodule(getattr(explorer, name))]
    assert names == sorted([*explorer.__all__, "load_ipython_extension", "unload_ipython_extension"])
    called = set(explorer.__all__) - {"ExplorerError", "Trace"}
    assert sorted(described(explorer, name) for name in called) == entries(FUNCTIONS)
    assert issubclass(explorer.ExplorerError, Exception) and inspect.isclass(explorer.Trace)


@pytest.mark.parametrize("name", explorer.__all__)
def test_a_public_name_has_an_example(name):
    assert ">>>" in getattr(explorer, name).__doc__


@pytest.mark.filterwarnings("ignore:Statistics were not compared")
@pytest.mark.parametrize("kind", MEMBERS)
def test_members_and_their_signatures(kind, examples):
    assert sorted(described(examples[kind], name) for name in public(examples[kind])) == entries(MEMBERS[kind])


@pytest.mark.parametrize("table", COLUMNS)
def test_a_table_keeps_its_columns(table, examples):
    kind, method = table.split(".")
    assert set(COLUMNS[table].split()) <= set(getattr(examples[kind], method)().columns)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    flags = set(re.findall(r"--[a-z][a-z-]*", capsys.readouterr().out))
    assert flags == {"--help", *COMMANDS[command].split()}


def test_the_magics_and_their_flags():
    from explorer.magics import ExplorerMagics

    assert {kind: sorted(names) for kind, names in ExplorerMagics.magics.items()} == {
        "line": ["explore", "trace"],
        "cell": ["trace"],
    }
    parser = argparse.ArgumentParser(add_help=False)
    options.add_options(parser)
    for text in (parser.format_usage(), ExplorerMagics.trace.__doc__):
        assert set(re.findall(r"--[a-z-]+", text)) == set(RECORDING.split())
