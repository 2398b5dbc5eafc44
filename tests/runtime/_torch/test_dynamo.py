import contextlib

import torch
from torch import nn

from explorer.runtime._torch import compiler, dynamo


@contextlib.contextmanager
def captured():
    graphs, verdicts, stance = [], [], compiler.Stance()
    with contextlib.ExitStack() as stack:
        compiler.run_eagerly(stance, stack.callback)
        dynamo.isolate(stack.callback, verdicts.append)
        stance.capture(lambda graph, inputs: graphs.append(graph) or graph, dynamo.cache_selector())
        yield graphs, verdicts


def test_a_graph_tells_its_break_and_its_nodes_their_frames_and_modules():
    model = nn.Sequential(nn.ReLU())

    def function(x):
        x = model(x)
        torch._dynamo.graph_break()
        return x + 1

    with captured() as (graphs, _):
        torch.compile(function, backend="eager")(torch.ones(2))
    first, start = dynamo.break_after(graphs[0], 1), function.__code__.co_firstlineno
    assert first.stack == [(__file__, start + 2)] and "graph_break()" in first.reason
    assert not first.is_branch and dynamo.break_after(graphs[1], 2) is None
    relu, add = (next(node for node in graph.graph.nodes if node.op == "call_function") for graph in graphs)
    assert dynamo.frames_of(relu)[0] == (__file__, start + 1, "function")
    assert dynamo.frames_of(add)[0][2].startswith(dynamo.RESUME_PREFIX)
    _, path, cls = dynamo.modules_of(relu)[-1]
    assert cls is nn.ReLU and dynamo.module_at(path, {"model": model}, {}) is model[0]


def test_a_branch_on_a_tensor_is_told_from_other_breaks():
    with captured() as (graphs, _):
        torch.compile(lambda x: x + 1 if x.sum() > 0 else x, backend="eager")(torch.ones(2))
    assert dynamo.break_after(graphs[0], 1).is_branch


def test_recompilations_and_skipped_functions_are_reported():
    def looping(x):
        for _ in range(2):
            x = x + 1
            if x.sum() > 0:
                x = x * 2
        return x

    with captured() as (_, verdicts):
        compiled = torch.compile(lambda x: x + 1, backend="eager")
        compiled(torch.ones(2)), compiled(torch.ones(2, dtype=torch.int64))
        torch.compile(looping, backend="eager")(torch.ones(2))
    assert [verdict.kind for verdict in verdicts] == ["recompile", "skip"]
    assert "dtype mismatch" in verdicts[0].reason and verdicts[1].stack[0][0] == __file__


def test_dynamo_stays_out_of_a_function_that_is_never_compiled():
    def ours(x):
        return x + 1

    compiler.never_compile(ours)
    with captured() as (graphs, _):
        torch.compile(ours, backend="eager")(torch.ones(2))
    assert not graphs
    assert compiler.is_compiler_file(torch._dynamo.convert_frame.__file__)
