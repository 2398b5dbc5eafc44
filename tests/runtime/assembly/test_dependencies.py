"""Random programs with views and mutation: the graph's dependencies against what perturbing an input changes."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import explorer
from tests.cases.outcomes import check

INPUTS = 3
WHOLE = {  # each reads or writes all of a tensor's memory, and no write forgets what was there
    "add": lambda a, b: a + b,
    "transpose": lambda a, b: a.T,
    "detach": lambda a, b: a.detach(),
    "reshape": lambda a, b: a.unsqueeze(0).squeeze(0),
    "clone": lambda a, b: a.clone(),
    "add_": lambda a, b: a.add_(b.clone()),
    "foreach": lambda a, b: torch._foreach_add_([a], [b.clone()]) and a,
    "out": lambda a, b: torch.add(a, b.clone(), out=a),
}
PARTIAL = {
    "row": lambda a, b: a[0].expand(2, 2).clone(),
    "set_row": lambda a, b: (a[1].copy_(b[0].clone()), a)[1],
    "diagonal": lambda a, b: (a.diagonal().mul_(b[1].clone()), a)[1],
    "zero_": lambda a, b: a.zero_(),
}


def programs(steps):
    return st.lists(
        st.tuples(st.sampled_from(list(steps.values())), st.integers(0, 20), st.integers(0, 20)), max_size=12
    )


def run(program, inputs):
    pool = list(inputs)
    for step, a, b in program:
        result = step(pool[a % len(pool)], pool[b % len(pool)])
        pool.append(result if isinstance(result, torch.Tensor) else pool[a % len(pool)])
    return [tensor.sum() for tensor in pool]


def fresh(perturbed=None):
    return [torch.tensor([[2.0, 3], [5, 7]]).double() * (index + 1) + (index == perturbed) for index in range(INPUTS)]


def dependencies(program):
    """For each result: the inputs that the graph says it depends on, and those that really change it."""
    inputs = fresh()
    with explorer.trace(keep="*") as kept:
        results = run(program, inputs)
    tensors, edges = check(kept).tensors(), kept.edges()
    reaches = {}
    for edge in edges.itertuples():
        sources = {tensors.name[edge.tensor]} if edge.source not in reaches else reaches[edge.source]
        reaches.setdefault(edge.target, set()).update(sources)
    perturbed = [run(program, fresh(index)) for index in range(INPUTS)]
    for position, result in enumerate(results):
        op = tensors[tensors.name == f"results[{position}]"].producer.item()
        yield reaches[op], {f"inputs[{index}]" for index in range(INPUTS) if perturbed[index][position] != result}
    assert kept.replay({f"inputs[{index}]": tensor for index, tensor in enumerate(fresh(0))})["results"] == perturbed[0]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(programs(WHOLE))
def test_dependencies_are_exact_when_whole_tensors_are_written(program):
    for claimed, real in dependencies(program):
        assert claimed == real


@settings(max_examples=60, derandomize=True, deadline=None)
@given(programs(WHOLE | PARTIAL))
def test_no_dependency_is_missed(program):
    for claimed, real in dependencies(program):
        assert claimed >= real
