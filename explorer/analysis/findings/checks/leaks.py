"""What a prediction must not depend on, or must. The experiments are in `runtime/replay/experiments/leaks`."""

from collections.abc import Iterator, Mapping

from explorer.analysis.findings import wording
from explorer.analysis.findings.facts import GraphFacts, check
from explorer.graph.findings import FindingKind, Report, report_at
from explorer.graph.flow import expression_of
from explorer.graph.model import Graph

# For each cause: its meaning for the manual, and the message.
_Causes = Mapping[str, tuple[str, str]]

_MIXED = "Changing some examples of {input} moves the predictions of others, by up to {move:.2g}."
_SEQUENCE_FIRST = "Pass `batch_first=True` if it is one of torch's layers, or swap the batch and time before it."
_BATCH: _Causes = {
    "reshape": (
        "A `view` or `reshape` stands where `transpose` or `permute` was meant.",
        f"{{op}} turns {{before}} into {{after}}, which deals one example's numbers out to several. {_MIXED} They "
        "first meet in {meeting}. To swap dimensions, use `transpose` or `permute`.",
    ),
    "tiling": (
        "Masks are repeated in another order than the examples' heads.",
        "{op} repeats the batch as a whole, so {meeting} applies one example's mask to another, which moves its "
        "prediction by up to {move:.2g}. Use `repeat_interleave(n, dim=0)`.",
    ),
    "attention": ("Attention runs along the batch.", f"{{op}} attends across the batch. {_MIXED} {_SEQUENCE_FIRST}"),
    "recurrence": ("An RNN runs along the batch.", f"{{op}} reads the batch as a sequence. {_MIXED} {_SEQUENCE_FIRST}"),
    "softmax": (
        "A softmax runs along the batch.",
        f"{{op}} normalises across the batch. {_MIXED} Give it the dimension of the classes or positions, as `dim=-1`.",
    ),
    "statistic": (
        "A mean, maximum or norm covers the batch, and no running statistic is kept.",
        f"{{op}} reduces across the batch. {_MIXED} Give it a `dim` that leaves the batch out. If the batch's "
        "statistics are meant, use a `BatchNorm` layer.",
    ),
    "layer": (
        "A layer takes the batch for its channels or features.",
        f"{{op}} takes the batch for its channels or features. {_MIXED} Check the order of its input's dimensions.",
    ),
    "order": (
        "Predictions and targets are flattened in different orders.",
        "At {op}, {share:.0%} of the targets tried are paired with a prediction from another example of {input}. Put "
        "the batch and time in the same order in both, with `transpose`, before you flatten them.",
    ),
    "sorted": (
        "The model sorts its batch and does not restore the order.",
        "{op} reorders the examples of {input}, so predictions are scored against the targets of others. Undo it "
        "with `[order.argsort()]`, or pack with `enforce_sorted=False` and do not sort.",
    ),
    "positions": (
        "A positional encoding numbers the examples of the batch, and not their positions.",
        "{op} gives each example of {input} its own row of a table, and the same row to all its positions, so "
        "attention is not told their order. Slice the table by the sequence's length, and add it along that dimension.",
    ),
    "layout": (
        "Information only: a layer runs along the first dimension, which may be time or the batch.",
        "{op} runs along dimension {dim:.0f} of {input}, which is right if that is time. If it is the batch, the "
        "examples are mixed: pass `batch_first=True`, or transpose the input.",
    ),
    "standardised": (
        "Information only: hidden features are standardised over the batch by hand, with no running statistics.",
        "{op} standardises each feature over the batch, so a prediction depends on the other examples, in evaluation "
        "too. `nn.BatchNorm1d` keeps running statistics for that. For layer normalisation, use `dim=-1`.",
    ),
}
_AHEAD = (
    "{op} lets the model read the targets that it is to predict: changing {input} from position {position:.0f} on "
    "moves {share:.0%} of the predictions that come before it, by up to {move:.2g}."
)
_FUTURE: _Causes = {
    "attention": (
        "A causal mask is missing or wrong.",
        f"{_AHEAD} Give it a causal mask, which hides every later position before the softmax.",
    ),
    "recurrence": ("An RNN is bidirectional.", f"{_AHEAD} Run it forward only, with `bidirectional=False`."),
    "convolution": (
        "A convolution is padded on both sides.",
        f"{_AHEAD} Pad on the left only, by `(kernel_size - 1) * dilation`.",
    ),
    "reshape": (
        "A `view` or `reshape` stands where `transpose` was meant, as around attention heads.",
        f"{_AHEAD} It turns {{before}} into {{after}}, which deals one position's numbers out to several. To swap "
        "dimensions, use `transpose` or `permute`.",
    ),
    "softmax": ("Masked scores are normalised over the queries.", f"{_AHEAD} Normalise over the keys, with `dim=-1`."),
    "selection": (
        "A decoder is fed the token that it is to predict.",
        f"{_AHEAD} Take the position before the target.",
    ),
    "other": ("Anything else carries later positions back.", f"{_AHEAD} Make each position use only those up to it."),
    "unshifted": (
        "A causal model's targets are its own input, not shifted.",
        "{op} scores each position of a causal model against the token that it was given, so copying is enough: "
        "position {position:.0f} of {input} is its own target. Predict `tokens[:, 1:]` from `tokens[:, :-1]`.",
    ),
}
_PADDED = "Changing only the {padded:.0f} padded positions of {input} moves the predictions for the real ones."
_PADDING: _Causes = {
    "attention": (
        "Attention has no padding mask, or a wrong one.",
        f"{{op}} attends to padding. {_PADDED} Hide the padding before the softmax: `key_padding_mask` is True at the "
        "padding, and `attention_mask` is 0 there.",
    ),
    "recurrence": (
        "An RNN's last state or backward direction runs over padding.",
        f"{{op}} runs over padding. {_PADDED} Use `pack_padded_sequence`.",
    ),
    "pooling": (
        "A mean or maximum covers padding.",
        f"{{op}} includes padding. {_PADDED} Leave it out, as in `(x * real).sum(1) / real.sum(1)`, or fill it "
        "with `-inf` before a maximum.",
    ),
    "last": (
        "The last position is read, where shorter examples have padding.",
        f"{{op}} picks a position that is padding in shorter examples. {_PADDED} Pick each one's at `length - 1`.",
    ),
    "layer": (
        "A convolution or a linear layer reads positions that the mask marks.",
        f"{{op}} reads padding. {_PADDED} Set the padding to zero before it.",
    ),
}
_IGNORED: _Causes = {
    "unused": (
        "The prediction is computed from weights alone.",
        "The prediction comes from weights alone: the model's input never reaches {op}. Check which variable each "
        "layer is given.",
    ),
    "attention": (
        "Attention runs along the batch, so a class token never sees its example.",
        "{op} attends across the batch, so the position that is read never sees its own example: the prediction stays "
        f"the same when all of {{input}} is changed. {_SEQUENCE_FIRST}",
    ),
    "lost": (
        "An operator gives the same result whatever the input. Weights that start at zero are not reported.",
        "The prediction stays the same when all of {input} is changed. The change gets as far as {op}, whose result "
        "does not move. Check what that is given, and the dimension that it works on.",
    ),
}
_LABELS: _Causes = {
    "given": (
        "The labels go into the model. A margin that makes the task harder is not reported.",
        "The labels, {input}, enter the model at {op}: other labels move {share:.0%} of the predictions. They will "
        "not be there when it is used, so leave them out of its input.",
    ),
    "window": (
        "The last step of a window equals its target.",
        "The last step of {input} equals the targets, and {op} reads it. End each window one step earlier.",
    ),
    "unmasked": (
        "A masked language model is shown the tokens that it is to fill in.",
        "{op} scores the model on tokens that are still in {input}, so copying is enough. Replace them with the mask "
        "token in the input.",
    ),
    "column": (
        "A column of the features equals the labels.",
        "Column {column:.0f} of {input} equals the labels, and {op} reads it: changing it moves {share:.0%} of the "
        "predictions. Drop that column from the features.",
    ),
}


def _register(name: str, summary: str, causes: _Causes) -> None:
    """Declares a kind whose findings are the observations `name.cause`, put into words."""
    meanings = {cause: meaning for cause, (meaning, _) in causes.items()}

    @check(FindingKind(name, "warning", summary, "leaks", ("check",), meanings, observations=("leaks",)))
    def leak(facts: GraphFacts) -> Iterator[Report]:
        graph, reported = facts.graph, set()
        for cause, (_, template) in causes.items():
            for seen in facts.observed(f"{name}.{cause}"):
                if seen.op is not None and (expression := expression_of(graph, seen.op)) not in reported:
                    reported.add(expression)
                    numbers = {key: float("inf") if number is None else number for key, number in seen.numbers}
                    message = template.format(**numbers, **_names(graph, seen.op, seen.values))
                    is_benign = cause in ("layout", "standardised")
                    yield report_at(graph, seen.op, message, graph.ops[seen.op].name, cause, is_benign=is_benign)


def _names(graph: Graph, op: int, values: tuple[int, ...]) -> dict[str, str]:
    """How a message names the operator, its tensors, the changed input and the operator where the examples meet."""
    record, names = graph.ops[op], {"op": wording.as_written(graph, op)}
    if record.inputs and record.outputs:
        names |= {"before": wording.meta(graph, record.inputs[0]), "after": wording.meta(graph, record.outputs[0])}
    if values:
        variables = (name for name, value in graph.variables if value == values[0])
        name = graph.values[values[0]].name or next(variables, None)
        is_named = name and "<" not in name  # a tensor without a variable has a description in angle brackets
        names["input"] = f"`{name}`" if is_named else f"the {wording.meta(graph, values[0])} input"
    if len(values) > 1 and (meeting := graph.values[values[1]].producer) is not None:
        names["meeting"] = wording.as_written(graph, meeting)
    return names


_register("batch_leak", "One example's prediction depends on another example of the batch.", _BATCH)
_register(
    "future_leak", "In a loss over the next position, a prediction depends on its target or on later ones.", _FUTURE
)
_register("padding_leak", "Padded or masked positions change the predictions for real ones.", _PADDING)
_register("ignored_input", "The prediction does not depend on the input.", _IGNORED)
_register("label_leak", "The prediction depends on the labels.", _LABELS)
