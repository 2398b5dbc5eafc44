"""`error`: the exception that ended the traced code, explained by where its operands came from."""

from collections.abc import Iterator

from explorer.analysis.findings import out_of_memory, wording
from explorer.analysis.findings.checks.loss_terms import without_create_graph
from explorer.analysis.findings.checks.missing_gradients import NO_GRADIENT, no_gradient
from explorer.analysis.findings.cuts import NoGradientCause
from explorer.analysis.findings.dataflow import calls_around, tensors
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.grouping import together
from explorer.analysis.saves import held
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.flow import module_of, user_site
from explorer.graph.model import Failure, FailureCause, Graph, Save, Shape

_ADVICE: dict[FailureCause, str] = {
    "device": " Move one of them with `.to(device)`.",
    "dtype": " Convert one of them with `.to(dtype)`.",
    "shape": " Make their shapes agree.",
    "index": " Check the range of the indices.",
}
_ATTENTION_INPUTS = {"query": "embed_dim", "key": "kdim", "value": "vdim"}  # each with the argument that sizes it
_MOST_OPERANDS = 4
_NOT_CUTS: tuple[NoGradientCause, ...] = ("frozen", "unused", "not_in_loss")
_CAUSES: dict[FailureCause, str] = {
    "shape": "The operands' shapes do not fit. The message says where each came from.",
    "dtype": "Likewise their dtypes.",
    "device": "Likewise their devices.",
    "index": "An index is out of range.",
    "inplace": "A saved tensor was overwritten. The message gives the lines that saved it and that overwrote it.",
    "out_of_memory": "An allocation failed. The message gives what was alive, and the change that would free most.",
    "freed_graph": "Backward ran a second time through one graph.",
    "no_gradient": "Backward was refused, because the loss requires no gradient. The message gives the cut.",
}


@check(
    FindingKind("error", "error", "The code raised. Your own `raise` has no `cause`.", topic="failure", causes=_CAUSES)
)
def error(facts: GraphFacts) -> Iterator[Report]:
    graph, failure = facts.graph, facts.graph.failure
    if failure is None:
        return
    if failure.cause == "inplace" and (report := _overwritten(graph, failure)):
        yield report
        return
    op = failure.forward_op if failure.op is None else failure.op
    site = failure.site if failure.op is None else user_site(graph, failure.op)
    subject = failure.type if op is None else graph.ops[op].name
    yield Report(_message(facts, failure), subject, failure.cause, op, graph.calls[failure.call].module, site)


def _message(facts: GraphFacts, failure: Failure) -> str:
    graph, flow, cause = facts.graph, facts.flow, failure.cause
    if cause == "out_of_memory":
        return f"{_culprit(graph, failure)} {out_of_memory.explained(graph, failure)}"
    headline = failure.message.strip().partition("\n")[0].rstrip(".")
    raised = f"{_culprit(graph, failure)} raised {failure.type}{': ' if headline else ''}{headline}."
    if facts.backward_refused:
        return raised + _why_refused(facts)
    if cause is not None and cause in _ADVICE and (operands := _operands(graph, failure)):
        lead = _linear_mismatch(graph, failure) or raised
        advice = _advice(facts, failure, cause, len(operands))
        return _attention_mismatch(facts, failure) or f"{lead} {'; '.join(operands)}.{advice}"
    if (
        failure.op is not None
        and flow.name(failure.op) == "binary_cross_entropy"
        and flow.layer(flow.input(failure.op))
    ):
        source = wording.source(graph, flow.origin(flow.input(failure.op)))
        return (
            f"{raised} It expects probabilities, and got logits from {source}. Use `binary_cross_entropy_with_logits`."
        )
    return raised


def _advice(facts: GraphFacts, failure: Failure, cause: FailureCause, operand_count: int) -> str:
    """The change to make. Shapes need not be equal to fit, so the advice depends on what the operands are."""
    flow, graph = facts.flow, facts.graph
    given = tensors(graph.calls[failure.call].inputs if failure.op is None else graph.ops[failure.op].inputs)
    if cause == "index" and flow.name(failure.op).startswith("nll_loss"):
        classes = flow.sizes(given[0])[:2][-1]  # the scores are [classes] or [batch, classes, ...]
        return (
            f" Labels must be from 0 to {classes - 1}. Number them so, give the last layer more outputs, or pass a "
            "number that marks unlabelled data as `ignore_index`."
        )
    if cause == "shape":
        if any(map(flow.is_weight, given)):
            return " Build the layer for this input, or change the input to fit the layer."
        # Without an operator, torch's own test failed, and that may concern a layer's settings or a mask.
        is_unclear = failure.op is None and graph.calls[failure.call].module is not None
        if is_unclear or len({graph.values[value].shape for value in given}) == 1:
            return ""
    return _ADVICE[cause] if operand_count > 1 else ""


def _attention_mismatch(facts: GraphFacts, failure: Failure) -> str:
    """The message for a `MultiheadAttention` that got the wrong number of features. Empty for any other failure."""
    graph = facts.graph
    calls = calls_around(graph, failure.call)
    call = next((call for call in calls if call.kind == "module"), None)
    if call is None or failure.cause != "shape":
        return ""
    shapes = {state.name.rpartition(".")[2]: state.shape for state in graph.states if state.module == call.module}
    given = tensors(call.inputs)
    for value, (role, argument) in zip(given, _ATTENTION_INPUTS.items(), strict=False):
        weight, sizes = shapes.get("in_proj_weight") or shapes.get(f"{role[0]}_proj_weight"), graph.values[value].shape
        if weight and sizes and weight[-1] != sizes[-1]:
            return (
                f"`{call.module}`{wording.at_line(graph, failure.site)} expects {weight[-1]} features in its {role} "
                f"and got {sizes[-1]}: {wording.meta(graph, value)} from {wording.source(graph, value)}. Build it with "
                f"`{argument}={sizes[-1]}`, or project the {role} to {weight[-1]} features."
            )
    return ""


def _culprit(graph: Graph, failure: Failure) -> str:
    """What raised, with its line: an operator, a gradient formula, a module or a function."""
    if failure.op is not None:
        return wording.operator(graph, failure.op)
    if failure.forward_op is not None:
        return f"The gradient of {wording.operator(graph, failure.forward_op)}"
    call = graph.calls[failure.call]
    if call.is_raise:
        call = graph.calls[call.parent or 0]
    name = None
    if call.kind == "module":
        name = call.module
    elif call.kind == "function" and call.phase == "backward":
        name = f"{call.name}.backward"
    elif call.kind in ("call", "function"):
        name = call.name
    return (f"`{name}`" if name else "The code") + wording.at_line(graph, failure.site)


def _why_refused(facts: GraphFacts) -> str:
    """A sentence on what cut the loss off from the parameters, if that is known."""
    graph, missing = facts.graph, [NO_GRADIENT.finding(report) for report in no_gradient(facts)]
    if cut := [item for item in missing if item.cause not in _NOT_CUTS]:
        return f" {together(graph, cut)[0].message}"
    if term := next(without_create_graph(facts), None):
        return f" {term.message}"
    if {item.cause for item in missing if item.op is not None} == {"frozen"}:
        return (
            " Every parameter that the loss depends on is frozen. Call `requires_grad_()` on those that should learn."
        )
    return ""


def _operands(graph: Graph, failure: Failure) -> list[str]:
    """Each operand and its origin. A check that fails before any operator runs leaves only the call's inputs."""
    call = graph.calls[failure.call]
    if failure.op is not None:
        op = graph.ops[failure.op]
        named = [(f"`{name}`", value) for name, value in zip(op.operands, op.inputs, strict=True)]
    elif failure.type in ("RuntimeError", "ValueError", "AssertionError"):
        named = [(f"Input {index}", value) for index, value in enumerate(call.inputs) if value is not None]
    else:
        named = []
    has_several_devices = len({graph.values[value].device for _, value in named}) > 1
    texts = []
    for name, value in named[:_MOST_OPERANDS]:
        device = f" on {graph.values[value].device}" if has_several_devices else ""
        texts.append(
            f"{name} is {wording.meta(graph, value)}{device} from {wording.source(graph, value, failure.call)}"
        )
    if len(named) > _MOST_OPERANDS:
        texts.append(f"{len(named) - _MOST_OPERANDS} more operands follow")
    return texts


def _linear_mismatch(graph: Graph, failure: Failure) -> str:
    """The message for a linear layer that got the wrong number of features. Empty for any other failure."""
    if failure.op is None or failure.cause != "shape":
        return ""
    op = graph.ops[failure.op]
    module = graph.calls[op.call].module
    if op.name not in ("aten.addmm.default", "aten.mm.default") or module is None:
        return ""
    given, weight = (graph.values[value] for value in op.inputs[-2:])
    transposed = () if weight.producer is None else graph.ops[weight.producer].inputs  # `linear` takes `weight.t()`
    stored = graph.values[transposed[0]] if transposed else weight
    if stored.role != "parameter" or not given.shape or not weight.shape or given.shape[-1] == weight.shape[0]:
        return ""
    if given.producer is not None and (module_of(graph, given.producer) or "").startswith(f"{module}."):
        return ""  # the operand comes from one of the module's own layers, so it is not the module's input
    source = wording.source(graph, op.inputs[-2], op.call)
    return f"`{module}` expects {weight.shape[0]} features and got {given.shape[-1]} from {source}."


def _overwritten(graph: Graph, failure: Failure) -> Report | None:
    """Finds the saved tensor whose version check failed, and the first later write to its storage."""
    writers: dict[int | None, list[int]] = {}  # by storage
    for index, op in enumerate(graph.ops):
        for value in op.writes:
            writers.setdefault(graph.values[value].storage, []).append(index)

    def likelihood(save: Save) -> tuple[bool, bool, bool, int]:
        same_shape = graph.values[save.value].shape == failure.saved_shape
        return save.op == failure.forward_op, save.released is None, same_shape, save.op

    # Of equally likely saves the latest is chosen, since backward unpacks it first.
    overwritten = [
        save for save in held(graph).saves if writers.get(graph.values[save.value].storage, [-1])[-1] > save.op
    ]
    if not overwritten:
        return _overwritten_from_outside(graph, failure.saved_shape)
    save = max(overwritten, key=likelihood)
    writer = next(index for index in writers[graph.values[save.value].storage] if index > save.op)
    name = graph.values[save.value].name
    advice = (
        "Call `backward()` before the optimizer steps, or compute the loss again after it."
        if graph.ops[writer].phase == "optimizer"
        else "Write that step out of place, or `clone()` the tensor first."
    )
    tensor = f"`{name}`, {wording.meta(graph, save.value)}," if name else wording.meta(graph, save.value)
    message = (
        f"{wording.operator(graph, save.op)} saved {tensor} for backward, and {wording.operator(graph, writer)} "
        f"overwrote it. {advice}"
    )
    return report_at(graph, writer, message, graph.ops[writer].name, "inplace")


def _overwritten_from_outside(graph: Graph, shape: Shape | None) -> Report | None:
    """Finds the write to a tensor that was saved for backward before the trace began."""
    for index, op in enumerate(graph.ops):
        for value in op.writes if op.phase != "backward" else ():
            if graph.values[value].producer is None and graph.values[value].shape == shape:
                message = (
                    f"{wording.source(graph, value)} was saved for backward before this trace, and "
                    f"{wording.operator(graph, index)} overwrote it. Write that step out of place."
                )
                return report_at(graph, index, message, op.name, "inplace")
    return None
