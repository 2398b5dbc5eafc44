"""`no_activation`, `last_step` and `scrambled_axes`: layers that are joined so that much of the model is of no use."""

from collections.abc import Iterator

from explorer.analysis.findings import wording
from explorer.analysis.findings.dataflow import Dataflow, Layer, tensors
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.graph.arguments import arguments
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.flow import expression_of, module_of

# The beginnings of the names of torch's classes that take one axis of their input for the channels or features.
_READS_ONE_AXIS = ("Conv1d", "Conv2d", "Conv3d", "Linear", "LSTM", "GRU", "RNN", "MultiheadAttention", "Transformer")
_RESHAPES = ("view", "unsafe_view", "reshape")


@check(
    FindingKind(
        "no_activation",
        "warning",
        "The layers that learn are all linear, with nothing between them. Low-rank factors do not count.",
        topic="loss",
        needs=("backward", "step", "check"),  # small test models are often linear on purpose
    )
)
def no_activation(facts: GraphFacts) -> Iterator[Report]:
    flow, graph = facts.flow, facts.graph
    for op in flow.first_per_expression(op for op in flow.named("addmm") if _is_last_of_several(facts, op)):
        chain = _chain(flow, op)[::-1]
        widths = [flow.sizes(layer.input)[-1] for layer in chain] + [flow.sizes(flow.output(op))[-1]]
        # A narrow middle is a low-rank factorisation, and an input with a gradient comes from an earlier layer.
        if min(widths[1:-1]) <= min(widths[0], widths[-1]) or flow.requires_grad(chain[0].input):
            continue
        message = (
            f"{wording.as_written(graph, chain[0].op)} feeds `{module_of(graph, chain[1].op)}` with nothing between "
            f"them, so the {len(chain)} layers of widths {' → '.join(map(str, widths))} can only learn what one linear "
            "layer can. Put an activation such as `nn.ReLU()` between them."
        )
        yield report_at(graph, chain[1].op, message, module_of(graph, chain[1].op))


def _chain(flow: Dataflow, op: int) -> list[Layer]:
    """A linear layer with a bias, and those of the same module that lead straight to it, last first."""
    chain: list[Layer] = []
    value, owner = flow.output(op), str(module_of(flow.graph, op)).rpartition(".")[0]
    while (layer := flow.layer(value)) and flow.name(layer.op) == "addmm":
        path, result = module_of(flow.graph, layer.op), flow.origin(value)
        is_sibling = bool(owner) and path is not None and path.rpartition(".")[0] == owner
        if not is_sibling or (chain and flow.consumers(result) != [chain[-1].op]):
            break
        chain.append(layer)
        value = layer.input
    return chain


def _is_last_of_several(facts: GraphFacts, op: int) -> bool:
    return op in facts.differentiated and len(_chain(facts.flow, op)) > 1 and not facts.flow.reaches_layer(op)


@check(
    FindingKind(
        "last_step",
        "warning",
        "Only the last step of a bidirectional RNN's output is used, where its reverse half has seen one element.",
        topic="loss",
        needs=("run",),
    )
)
def last_step(facts: GraphFacts) -> Iterator[Report]:
    flow, graph, found = facts.flow, facts.graph, {}
    for call in facts.module_calls:
        if call.name not in ("LSTM", "GRU", "RNN") or len(call.outputs) < 2:
            continue
        output, *states = tensors(call.outputs)
        time = _time_axis(flow, output, states[0])
        if time is None or any(map(flow.users, states)) or (op := _last_only(flow, output, time)) is None:
            continue
        steps = flow.sizes(output)[time]
        message = (
            f"{wording.as_written(graph, op)} takes the last of {steps} steps from the bidirectional `{call.module}`. "
            f"There its reverse direction has read 1 element of the {steps}. Use the final states of both directions: "
            "`torch.cat([h[-2], h[-1]], dim=-1)`."
        )
        found[op] = report_at(graph, op, message, call.module)
    yield from (found[op] for op in flow.first_per_expression(found))


def _time_axis(flow: Dataflow, output: int, state: int) -> int | None:
    """The axis of time in a batched RNN's output, if the RNN is bidirectional and ran several steps."""
    sizes, state_sizes = flow.sizes(output), flow.sizes(state)
    if len(sizes) != 3 or len(state_sizes) != 3 or not sizes[2] or sizes[2] != 2 * state_sizes[2]:
        return None
    strides = flow.graph.values[output].strides or (1, 0)
    # Where both have one size the strides tell, since `batch_first` only transposes the result.
    is_time_first = strides[0] >= strides[1] if sizes[0] == sizes[1] else sizes[1] == state_sizes[1]
    time = 0 if is_time_first else 1
    return time if sizes[time] > 1 else None


def _last_only(flow: Dataflow, output: int, time: int) -> int | None:
    """The operator that selects the last step, if nothing else reads the output and both halves of it are kept."""
    ops, sizes = flow.graph.ops, flow.sizes(output)

    def keeps_all(op: int) -> bool:  # `[:, -1, :]` may slice the other axes whole
        return flow.name(op) in ("slice", "alias") and flow.sizes(flow.output(op)) == flow.sizes(flow.input(op))

    picks = [op for op in flow.following([output], keeps_all) if not keeps_all(op)]
    if len(picks) != 1 or flow.name(picks[0]) != "select" or flow.dim(picks[0]) != time:
        return None
    op = picks[0]
    is_split = any(flow.name(user) == "slice" and not keeps_all(user) for user in flow.users(flow.output(op)))
    return op if arguments(ops[op]).get("index") in (-1, sizes[time] - 1) and not is_split else None


@check(
    FindingKind(
        "scrambled_axes",
        "warning",
        "A `view` or `reshape` stands for a `permute`: of the channels before a layer, or of attention's heads.",
        topic="loss",
        needs=("run",),
    )
)
def scrambled_axes(facts: GraphFacts) -> Iterator[Report]:
    flow, graph = facts.flow, facts.graph
    found = dict(_scrambled_channels(facts)) | dict(_scrambled_heads(flow))
    leaks = (*facts.observed("future_leak.reshape"), *facts.observed("batch_leak.reshape"))
    reported = {expression_of(graph, seen.op) for seen in leaks if seen.op is not None}
    yield from (found[op] for op in flow.first_per_expression(found) if expression_of(graph, op) not in reported)


def _scrambled_channels(facts: GraphFacts) -> Iterator[tuple[int, Report]]:
    """The reshapes before a layer that give it the sizes which a `permute` of the channels would."""
    graph, flow = facts.graph, facts.flow
    reshapes = set(flow.named(*_RESHAPES))
    for call in facts.module_calls:
        given = call.inputs[0] if call.inputs else None
        op = None if given is None else graph.values[given].producer
        if given is None or op is None or op not in reshapes or not call.name.startswith(_READS_ONE_AXIS):
            continue
        before = flow.input(op)
        order = _channels_moved(flow.sizes(before), flow.sizes(given))
        if order and not flow.is_in_library(op):
            message = (
                f"{wording.as_written(graph, op)} turns {wording.meta(graph, before)} into "
                f"{wording.meta(graph, given)} for `{call.module}`. That changes the sizes and moves no data, so "
                f"channels and positions are mixed up. Use `permute{order}`."
            )
            yield op, report_at(graph, op, message, call.module)


def _scrambled_heads(flow: Dataflow) -> Iterator[tuple[int, Report]]:
    """The reshapes that join attention's heads while the positions still lie between them and their features."""
    graph = flow.graph
    for op in flow.named(*_RESHAPES):
        before, after = flow.input(op), flow.output(op)
        old, new = flow.sizes(before), flow.sizes(after)
        # [..., positions, features] becomes [batch, positions, heads * features].
        if len(old) < 3 or len(new) != 3 or not (old[-2] == new[-2] > 1 and 1 < old[-1] < new[-1]):
            continue
        has_positions_there = flow.axis_at_origin(before, len(old) - 2) == len(flow.sizes(flow.origin(before))) - 2
        if has_positions_there and _is_attention(flow, flow.maker(before)) and not flow.is_in_library(op):
            heads = new[-1] // old[-1]
            message = (
                f"{wording.as_written(graph, op)} turns attention's result {wording.meta(graph, before)} into "
                f"{wording.meta(graph, after)}. That moves no data, so a row holds one head at {heads} positions, and "
                f"not {heads} heads at one. Apply `transpose(1, 2)` to [batch, heads, positions, features] first."
            )
            yield op, report_at(graph, op, message, module_of(graph, op))


def _is_attention(flow: Dataflow, op: int | None) -> bool:
    """Whether an operator is torch's fused attention, or weighs values by a softmax that dropout may have thinned."""
    if op is None or flow.name(op) not in ("bmm", "matmul"):
        return "scaled_dot_product" in flow.name(op)

    def keeps_weights(each: int) -> bool:
        return flow.is_copy(each) or flow.name(each) in ("mul", "dropout", "native_dropout")

    weights = flow.sources(flow.graph.ops[op].inputs[:1], keeps_weights)
    return any(flow.name(each) in ("softmax", "safe_softmax") for each in flow.producers(weights))


def _channels_moved(old: tuple[int, ...], new: tuple[int, ...]) -> tuple[int, ...] | None:
    """The permutation between channels first and last that gives the new sizes, if it would move any data."""
    last = len(old) - 1
    if last < 2 or [size for size in old if size != 1] == [size for size in new if size != 1]:
        return None
    orders = (0, last, *range(1, last)), (0, *range(2, last + 1), 1)
    return next((order for order in orders if tuple(old[axis] for axis in order) == new), None)
