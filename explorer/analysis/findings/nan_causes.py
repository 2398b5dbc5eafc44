"""Why an operator made a NaN or an infinity, where the statistics of its inputs leave no doubt."""

from explorer.analysis.findings.dataflow import base_name
from explorer.graph.arguments import arguments
from explorer.graph.flow import numel
from explorer.graph.model import Graph, Op, Stats

_FLOAT16_ZERO = 2.0**-25  # float16 rounds all below this to 0
_FLOAT16_MAX = 65_504
_REDUCTION_MEAN = 1  # how ATen encodes `reduction="mean"`
# The operand at whose zeros an operator is infinite.
_POLES = {"div": "other", "addcdiv": "tensor2", "log": "self", "reciprocal": "self", "rsqrt": "self"}
_NEVER_NEGATIVE = ("log", "log2", "log10", "sqrt", "rsqrt")
_KEEP_ZEROS = ("sqrt", "mul", "div")


def named_cause(graph: Graph, op: Op, value: int) -> str | None:
    """The cause and its cure, for an operator that made the bad `value` from finite inputs."""
    return (
        _lost_eps(graph, op)
        or _ctc_too_short(graph, op, value)
        or _too_few_elements(graph, op, value)
        or _float16_overflow(graph, op, value)
    )


def _base(op: Op) -> str:
    """As in `div`, for `aten.div_.Tensor` and `aten._foreach_div.List`."""
    return base_name(op.name).removeprefix("foreach_")


def _operands(graph: Graph, op: Op, name: str | None) -> list[tuple[int, Stats]]:
    """The tensors that an operator got as the argument `name`, with their statistics."""
    given = (value for operand, value in zip(op.operands, op.inputs, strict=True) if operand == name)
    return [(value, stats) for value in given if (stats := graph.values[value].stats)]


def _lost_eps(graph: Graph, op: Op) -> str | None:
    zeros = [index for index, stats in _operands(graph, op, _POLES.get(_base(op))) if stats.zeros]
    eps = _eps_behind(graph, zeros[0]) if zeros else None
    if eps is None:
        return None
    if op.phase != "optimizer":
        return f"The {eps:g} that should keep its input from 0 underflows to 0 in float16. Use 1e-4, or float32 here."
    return _lost_in_update(graph, eps)


def lost_eps_in_update(graph: Graph) -> str | None:
    """A message if an optimizer's `eps` is too small for float16. This needs no statistics."""
    divisors = (
        value
        for op in graph.ops
        if op.phase == "optimizer"
        for operand, value in zip(op.operands, op.inputs, strict=True)
        if operand == _POLES.get(_base(op))
    )
    eps = next(filter(None, (_eps_behind(graph, value) for value in divisors)), None)
    return None if eps is None else _lost_in_update(graph, eps)


def _lost_in_update(graph: Graph, eps: float) -> str:
    owner = f"{graph.optimizers[0].type}'s" if len({each.type for each in graph.optimizers}) == 1 else "The update's"
    return (
        f"{owner} `eps` of {eps:g} underflows to 0 in float16, so the update divides by zero. "
        "Keep the weights in float32 and use `torch.autocast`, or use bfloat16."
    )


def _eps_behind(graph: Graph, value: int) -> float | None:
    """The constant that was meant to keep a float16 tensor from zero, and is too small for that."""
    while graph.values[value].dtype == "float16" and (producer := graph.values[value].producer) is not None:
        op = graph.ops[producer]
        if _base(op) in ("add", "clamp", "clamp_min"):
            given = (arguments(op).get(name) for name in ("other", "scalar", "min"))
            return next((each for each in given if isinstance(each, float) and 0 < each <= _FLOAT16_ZERO), None)
        if not (op.view or _base(op) in _KEEP_ZEROS):
            break
        value = op.inputs[0]
    return None


def _ctc_too_short(graph: Graph, op: Op, value: int) -> str | None:
    stats = graph.values[value].stats
    if _base(op) not in ("ctc_loss", "cudnn_ctc_loss") or stats is None or stats.nans:
        return None
    lengths = [arguments(op).get(name) for name in ("input_lengths", "target_lengths")]
    detail = "once a blank is counted between repeated labels"
    if isinstance(lengths[0], tuple) and isinstance(lengths[1], tuple):
        for sample, (frames, labels) in enumerate(zip(lengths[0], lengths[1], strict=False)):
            if isinstance(frames, int) and isinstance(labels, int) and labels > frames:
                detail = f"as in sample {sample}, with {labels} labels for {frames} frames"
                break
    return (
        f"A CTC loss is infinite when a target is longer than its input, {detail}. "
        "Give it more frames or leave such samples out, as `zero_infinity=True` does."
    )


def _too_few_elements(graph: Graph, op: Op, value: int) -> str | None:
    name, shape = _base(op), graph.values[op.inputs[0]].shape if op.inputs else None
    if shape is not None and 0 in shape:
        return "Its input is empty, and the mean of nothing is NaN. Skip the empty case."
    if name.startswith("nll_loss") and name.endswith("forward"):
        total = graph.values[op.outputs[-1]].stats
        if total and total.zeros and arguments(op).get("reduction") == _REDUCTION_MEAN:
            return (
                "No target counts, since each is `ignore_index` or has weight 0. Skip such batches, or fix the labels."
            )
    if name in ("std", "var", "std_mean", "var_mean") and numel(graph, op.inputs[0]) == numel(graph, value) != 0:
        return "The sample variance of a single element is NaN. Give it more than one, or pass `correction=0`."
    return None


def outside_domain(graph: Graph, op: Op) -> str | None:
    """What is wrong with the range of an operator's input. The cure depends on where that came from."""
    name, given = _base(op), _operands(graph, op, "self")
    low, high = (given[0][1].min or 0, given[0][1].max or 0) if len(given) == 1 else (0, 0)
    if name in _NEVER_NEGATIVE and low < 0:
        return f"`{name}` of a negative number is NaN."
    if name in ("acos", "asin", "atanh") and max(-low, high) > 1:
        return f"`{name}` is NaN outside -1 to 1, which rounding alone can leave. Clamp its input to just inside that."
    if any(stats.zeros for _, stats in _operands(graph, op, _POLES.get(name))):
        return "The logarithm of 0 is infinite." if name == "log" else "It divides by zero."
    return None


def _float16_overflow(graph: Graph, op: Op, value: int) -> str | None:
    record = graph.values[value]
    overflows = _base(op) in ("to_copy", "add", "sub", "mul", "sum", "exp", "mm", "bmm", "addmm", "convolution")
    exponent = arguments(op).get("exponent")
    overflows |= _base(op) == "pow" and isinstance(exponent, int | float) and exponent > 1
    if record.dtype == "float16" and record.stats and record.stats.infs and overflows:
        return f"The result overflows float16, which ends at {_FLOAT16_MAX:,}. Use bfloat16, or float32 for this step."
    return None
