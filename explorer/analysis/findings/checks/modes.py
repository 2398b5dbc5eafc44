"""`wrong_mode` and `batch_norm`: layers that behave as in training while they are evaluated, and the reverse."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator

from explorer.analysis.findings import wording
from explorer.analysis.findings.dataflow import BATCH_NORMS, PRODUCTS, Dataflow, calls_around, tensors
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.analysis.findings.intent import Intent
from explorer.analysis.findings.losses import LOSS_NAMES
from explorer.graph.arguments import arguments
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.model import Call

_DROPOUTS = ("dropout", "native_dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
# On the CPU, attention with dropout runs the plain operators and none of these.
_ATTENTIONS = tuple(f"scaled_dot_product_{kernel}attention" for kernel in ("", "flash_", "efficient_", "cudnn_"))
_STATISTICS = ("mean", "std", "var", "sum", "min", "max", "linalg_vector_norm")
_FEWEST_DRAWS = 3  # two runs on one input are a test of whether it is deterministic, and more are a sample
_BATCH_NORM_TEXTS = {
    "frozen": "is frozen but in training mode, so each batch moves its running statistics by {momentum:.0%}, and what "
    "the frozen part computes drifts. Call `eval()` on the frozen part after each `train()`.",
    "zero_momentum": "has a momentum of 0. That stops its running statistics, but training still normalises by each "
    "batch's own, so evaluation will see other values than training did. To freeze it, call its `eval()`.",
    "one_sample": "is trained on a single sample, {meta}. It takes that sample's own mean away, which it will not do "
    "in evaluation. Use larger batches, or `nn.GroupNorm`; accumulating gradients does not help.",
}


@check(
    FindingKind(
        "wrong_mode",
        "warning",
        "Dropout or BatchNorm is in the other mode than the pass that it is part of.",
        topic="modes",
        needs=("run",),
        causes={
            "ignores_eval": "A function such as `F.dropout` acts as in training, inside a module in eval mode.",
            "not_registered": "`eval()` did not reach a layer that is made in `forward` or kept in a plain list.",
            "evaluated_in_training": "Predictions that train nothing are scored, and the model is in training mode.",
            "trained_in_eval": "All that learns is in eval mode, and has dropout or BatchNorm.",
        },
    )
)
def wrong_mode(facts: GraphFacts) -> Iterator[Report]:
    """One report for each expression that ignores `eval()`, and for each model that is in the wrong mode."""
    flow = facts.flow
    # By operator, a dropout's rate or None for BatchNorm. BatchNorm comes first, since it does lasting harm.
    active = dict.fromkeys(_training_norms(flow)) | _active_dropouts(flow)
    found: dict[object, Report] = {}  # by expression, or by model
    for op, rate in active.items():
        if flow.output(op) in facts.in_loss or not (modules := flow.modules_around(op)):
            continue
        is_in_eval = any(call.training is False for call in modules)
        key = flow.graph.ops[op].expression if is_in_eval else modules[-1].module
        if key in found and not found[key].is_benign:
            continue
        report = (_despite_eval if is_in_eval else _evaluated_in_training)(facts, op, modules, rate)
        if report and (key not in found or not report.is_benign):
            found[key] = report
    yield from found.values()
    yield from _trained_in_eval(facts)


def _active_dropouts(flow: Dataflow) -> dict[int, float]:
    """The operators that drop units, with their rates."""
    ops, found = flow.graph.ops, {}
    for op in flow.named("bernoulli", "cudnn_rnn", "lstm", "gru", *_DROPOUTS, *_ATTENTIONS):
        given, is_draw = arguments(ops[op]), flow.name(op) == "bernoulli"
        default = 0.5 if is_draw else 0  # an argument that has its default is not recorded
        rate = given.get("dropout_p", given.get("dropout", given.get("p", default)))
        if not isinstance(rate, int | float) or given.get("train") is False:
            continue
        if is_draw:  # on the CPU, dropout draws which units to keep, and scales the draw at once
            scalings = (user for user in flow.users(flow.output(op)) if ops[user].call == ops[op].call)
            rate = 1 - rate if any(flow.name(user) in ("div", "add") for user in scalings) else 0
        if rate > 0:
            found[op] = rate
    return found


def _training_norms(flow: Dataflow) -> list[int]:
    """The batch normalisations that have running statistics, and use the batch's."""
    graph = flow.graph
    return [
        op
        for op in flow.named(*BATCH_NORMS)
        if arguments(graph.ops[op]).get("training") and (mean := flow.operand(op, "running_mean")) is not None
        if flow.name(graph.values[mean].producer) != "repeat"  # instance normalisation repeats them for each sample
    ]


def _is_sampled(facts: GraphFacts, model: Call) -> bool:
    """Whether a model ran on one input again and again, or on many copies of it, as for Monte Carlo dropout."""
    flow = facts.flow
    behind = (each for value in tensors(model.inputs) for each in flow.copies_behind(value))
    is_tiled = any(flow.name(op) in ("repeat", "expand") for op in flow.producers(behind))
    return is_tiled or facts.shared(_count_runs)[_run_key(facts, model)] >= _FEWEST_DRAWS


def _count_runs(facts: GraphFacts) -> Counter[object]:
    return Counter(_run_key(facts, call) for call in facts.module_calls)


def _run_key(facts: GraphFacts, call: Call) -> object:
    """Equal for the calls of one module on the same tensors, with no backward pass between them."""
    inputs = (facts.graph.values[value] for value in tensors(call.inputs))
    return call.module, facts.pass_of(call.start), *((each.storage, each.offset, each.version) for each in inputs)


def _is_scored(flow: Dataflow, model: Call, uses: list[int]) -> bool:
    """Whether the model returns a loss, or one of the `uses` of its results compares them with data."""
    if any(flow.name(op) in LOSS_NAMES for op in (*map(flow.maker, tensors(model.outputs)), *uses)):
        return True
    compared = (flow.graph.ops[op].inputs for op in uses if flow.name(op) in ("eq", "ne", "sub"))
    return any(len(inputs) == 2 and not flow.predicted.issuperset(inputs) for inputs in compared)


def _effect(rate: float | None) -> str:
    if rate is None:
        return "normalises by the batch's own statistics and moves its running ones"
    return f"drops {rate:.0%} of the units"


def _despite_eval(facts: GraphFacts, op: int, modules: list[Call], rate: float | None) -> Report | None:
    """A report for an operator that acts as in training, although one of the `modules` around it is in eval mode."""
    graph, inner = facts.graph, modules[0]
    outer = next(call for call in modules if call.training is False)
    if inner is outer:
        cause = "ignores_eval"
        advice = (
            "It does not know the module's mode: pass `training=self.training`, or for attention "
            "`dropout_p=p if self.training else 0.0`."
        )
    elif not _is_registered(inner, outer):
        cause = "not_registered"
        advice = "`eval()` does not reach it. Make it in `__init__`, as an attribute or in an `nn.ModuleList`."
    else:  # a registered layer is in training mode only if it was put there
        return None
    message = f"{wording.as_written(graph, op)} {_effect(rate)} although `{outer.module}` is in eval mode. {advice}"
    is_meant = facts.flow.is_in_library(op) or (rate is not None and _is_sampled(facts, modules[-1]))
    return report_at(graph, op, message, inner.module, cause, is_benign=is_meant)


def _is_registered(inner: Call, outer: Call) -> bool:
    """The path of a module in a plain list has `[0]` in it, and that of a module made in `forward` has `<Dropout>`."""
    return {"<", "["}.isdisjoint(str(inner.module).removeprefix(str(outer.module)))


def _evaluated_in_training(facts: GraphFacts, op: int, modules: list[Call], rate: float | None) -> Report | None:
    """A report for an operator that acts as in training, in a pass whose results are evaluated."""
    flow, model = facts.flow, modules[-1]
    graph, has_gradients = facts.graph, facts.graph.ops[op].grad_mode not in ("no_grad", "inference")
    if model.training is None or graph.is_truncated or graph.failure or (has_gradients and not facts.step_calls):
        return None  # with gradients on, this may be the first half of a training step
    uses = flow.following(tensors(model.outputs), lambda each: flow.name(each) not in PRODUCTS)
    is_scored = _is_scored(flow, model, uses)
    if has_gradients:
        is_evaluation = is_scored and any(flow.name(each) in ("eq", "ne") for each in uses)  # an accuracy
    elif rate is None:  # a pass whose results are dropped is how running statistics are estimated afresh
        is_evaluation = is_scored or (bool(uses) and not facts.backward_ops)
    else:
        is_evaluation = is_scored and not _is_sampled(facts, model)
    if not is_evaluation:
        return None
    sizes = flow.sizes(flow.input(op)) if rate is None else ()
    batch = f", with a batch of {sizes[0]}" if sizes else ""
    message = (
        f"`{model.module}`{wording.at_line(graph, model.site)} is evaluated in training mode, so "
        f"`{modules[0].module}` {_effect(rate)}{batch}. "
        f"Call `{model.module}.eval()` first, and `train()` before training goes on."
    )
    # A GAN's pictures are often drawn in training mode.
    is_meant = not is_scored and (_is_generator(flow, model) or _is_summarised(flow, model))
    line = flow.calling_site(model, op)
    return Report(message, model.module, "evaluated_in_training", op, modules[0].module, line, is_meant)


def _is_summarised(flow: Dataflow, model: Call) -> bool:
    """Whether the code only takes statistics of the whole result, as when it looks at a new model's activations."""
    readers = [op for value in tensors(model.outputs) for op in flow.consumers(value)]
    return bool(readers) and all(flow.name(op) in _STATISTICS and flow.dim(op) is None for op in readers)


def _is_generator(flow: Dataflow, model: Call) -> bool:
    """Whether a model turns one vector for each example into something larger, as a GAN's generator does."""
    given, made = tensors(model.inputs), tensors(model.outputs)
    is_vector = bool(given) and set(flow.sizes(given[0])[2:]) <= {1}
    return is_vector and any(flow.numel(value) > flow.numel(given[0]) for value in made)


def _trained_in_eval(facts: GraphFacts) -> Iterator[Report]:
    """Some layers in eval mode are a way to freeze them, so only a step with no layer in training mode counts."""
    flow, graph = facts.flow, facts.graph
    if not facts.step_calls or all(call.training is not False for call in facts.module_calls):
        return
    learning = {state.module for state in facts.parameters if state.in_optimizer and state.gradient is not None}
    norms = {graph.ops[op].call for op in flow.named(*BATCH_NORMS) if flow.operand(op, "running_mean") is not None}
    was_training: set[str | None] = set()
    for calls in _trained_calls_by_pass(facts):
        layers = [graph.calls[index] for index in calls]
        if any(layer.training is not False for layer in layers):
            was_training.update(layer.module for layer in layers if layer.training)
            continue
        if not _is_next_backward_applied(facts, layers[0].start):
            continue
        for index, layer in zip(calls, layers, strict=True):
            model = [call for call in calls_around(graph, index) if call.kind == "module"][-1]
            learns = (f"{module}.".startswith(f"{model.module}.") for module in learning)
            if (layer.dropout or index in norms) and any(learns):
                yield _trained_in_eval_report(flow, model, layer, was_training=layer.module in was_training)
                return


def _trained_calls_by_pass(facts: GraphFacts) -> list[list[int]]:
    """For each forward pass, the calls of the modules whose results get a gradient from a loss."""
    by_pass: dict[int, list[int]] = defaultdict(list)
    for index, call in enumerate(facts.graph.calls):
        if call.kind == "module" and call.phase == "forward":
            in_loss = facts.in_loss.intersection(tensors(call.outputs))
            if any(map(facts.flow.requires_grad, in_loss)):
                by_pass[bisect.bisect_left(facts.backward_ops, call.start)].append(index)
    return list(by_pass.values())


def _is_next_backward_applied(facts: GraphFacts, moment: int) -> bool:
    """A pass that no optimizer applies is for an input's gradient, as in an attack, or for a measure of the weights."""
    passes = facts.gradient_log.passes
    at = bisect.bisect_right(passes, moment, key=lambda each: each.call.start)
    return at < len(passes) and any(gradient.where("apply") for gradient in passes[at].reached.values())


def _trained_in_eval_report(flow: Dataflow, model: Call, layer: Call, *, was_training: bool) -> Report:
    op = min(layer.start, len(flow.graph.ops) - 1)
    if layer.dropout:
        effect = f"drops nothing, in place of {layer.dropout:.0%}"
    else:
        effect = "uses its running statistics and never updates them"
    message = (
        f"`{model.module}`{wording.at_line(flow.graph, model.site)} is trained in eval mode, so `{layer.module}` "
        f"{effect}. Call `{model.module}.train()` before training, and again after each evaluation."
    )
    # Libraries load pretrained models in eval mode, and these are often tuned so.
    is_meant = flow.is_in_library(op) and not was_training
    return Report(message, model.module, "trained_in_eval", op, layer.module, flow.calling_site(model, op), is_meant)


@check(
    FindingKind(
        "batch_norm",
        "warning",
        "A BatchNorm that is part of a training step does not do what its settings suggest.",
        topic="modes",
        needs=("backward",),
        causes={
            "frozen": "It and all before it are frozen, but in training mode, so its running statistics still move.",
            "zero_momentum": "Its momentum is 0, so training uses the batch's statistics and evaluation the old ones.",
            "one_sample": "Every batch that it is trained on has one sample. This is `info` for a single batch.",
        },
    )
)
def batch_norm(facts: GraphFacts) -> Iterator[Report]:
    """One report for each cause in each model."""
    flow, graph = facts.flow, facts.graph
    by_layer: dict[int | None, list[int]] = defaultdict(list)
    for op in _training_norms(flow):
        if flow.output(op) in facts.in_loss and flow.modules_around(op):
            by_layer[graph.values[flow.operand(op, "running_mean") or 0].storage].append(op)
    found: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    for ops in by_layer.values():
        if all(_momentum(flow, op) == 0 for op in ops):
            cause = "zero_momentum"
        elif all(_is_frozen(facts, op) for op in ops):
            cause = "frozen"
        elif all(flow.sizes(flow.input(op))[:1] == (1,) for op in ops):
            cause = "one_sample"
        else:
            continue
        found[cause, flow.modules_around(ops[0])[-1].module].append(ops[0])
    for (cause, _), (op, *others) in found.items():
        modules = flow.modules_around(op)
        layer, line = modules[0], flow.calling_site(modules[-1], op)
        more = f" (like {len(others)} more BatchNorm layer{'s' if len(others) > 1 else ''})" if others else ""
        why = _BATCH_NORM_TEXTS[cause].format(momentum=_momentum(flow, op), meta=wording.meta(graph, flow.input(op)))
        message = f"`{layer.module}`{wording.at_line(graph, line)}{more} {why}"
        is_once = cause == "one_sample" and [op] in by_layer.values()  # a test of shapes, or an epoch's last batch
        yield Report(message, layer.module, cause, op, layer.module, line, is_once)


def _momentum(flow: Dataflow, op: int) -> float | None:
    given = arguments(flow.graph.ops[op])
    momentum = given.get("momentum", given.get("exponential_average_factor"))
    return momentum if isinstance(momentum, int | float) else None


def _is_frozen(facts: GraphFacts, op: int) -> bool:
    """Whether a BatchNorm is in a frozen backbone. A GAN's generator and a moving average do not count."""
    flow, intent = facts.flow, facts.shared(Intent)
    state = facts.parameter_of.get(flow.operand(op, "weight") or -1)
    if state is None or facts.graph.ops[op].grad_mode == "function" or flow.requires_grad(flow.output(op)):
        return False
    if state.gradient is not None or state.in_other_optimizer or intent.is_averaged(state):
        return False
    if _momentum(flow, op) is None or len(state.values) > 1 or not facts.step_calls:
        return False
    model = flow.modules_around(op)[-1]
    gets_noise = any(flow.name(flow.maker(value)) in ("randn", "normal") for value in tensors(model.inputs))
    if gets_noise and _is_generator(flow, model):
        return False
    # A teacher's moving average may be taken between steps, so one step does not show that there is none.
    return intent.feeds_training(state) or len(facts.step_calls) > 1
