"""Where the values of two traces diverge, whatever their structure."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property

from explorer.analysis.comparison.compared_trace import ComparedTrace
from explorer.analysis.comparison.forward_pass import ForwardPass, ForwardTensor, upstream
from explorer.analysis.comparison.matched_rows import MatchedRow, error_text, gradient_rows, weight_gradients
from explorer.analysis.comparison.pairing import Pairing, TensorPair, TensorValues
from explorer.analysis.comparison.summary import BoxSummary, argument_changes
from explorer.analysis.view.box import FOLDS, Box
from explorer.analysis.view.wiring import user_level
from explorer.analysis.view.wording import short_op
from explorer.graph.meta import shape_text
from explorer.graph.view import Difference

ValueLoader = Callable[[Collection[int]], TensorValues]  # replays a live trace, and keeps the tensors with these ids
_UNRELATED = 0.3  # a relative error that no dtype explains
_LAYER_SIZE = 16  # a module of at most this many operators is named in place of the call inside it


class ValueMatch:
    """Two traces diverge if their results differ. They do so where the work begins that never agrees again.

    A trace without a loader is judged by its statistics. The attributes that are lists have an entry for each side.
    """

    def __init__(
        self, sides: Sequence[ComparedTrace], loaders: Sequence[ValueLoader | None], rtol: float | None
    ) -> None:
        self.sides, self._passes = sides, [ForwardPass(side) for side in sides]
        values = [
            load({*forward.by_id, *weight_gradients(forward).values()}) if load else None
            for load, forward in zip(loaders, self._passes, strict=True)
        ]
        self._pairing = pairing = Pairing(self._passes, values, rtol)
        self.is_live = [each is not None for each in values]
        self.missing = [each and each.missing for each in values]  # why a live trace gave no values, or not all
        # Whether the last result has values or statistics. Without them, nothing can be concluded.
        self.is_known = [bool(forward.results) and forward.results[-1] in pairing.stats for forward in self._passes]
        self.unmatched = [self._unmatched_results(forward) for forward in self._passes]

        results = self._differing_results() if all(self.is_known) else ([], [])
        if not any(results) and pairing.small_faults:  # the results agree only because they dilute this fault
            fault = pairing.small_faults[0]
            pairing.drop_agreement(fault)
            results = [fault.left], [fault.right]
        # The differing results, and all that they were computed from since the last agreement.
        self.differing = [upstream(own, pairing.equals) for own in results]

        self.origins: list[ForwardTensor | None] = [None, None]  # the tensors at which the divergence begins
        self.last_agreement: MatchedRow | None = None
        if any(self.differing):
            self.first: Difference | None = self._locate(results)
        else:
            self.first = self._reordered_result() or self._first_differing_gradient()

    @cached_property
    def rows(self) -> list[MatchedRow]:
        """The tensors that both traces compute, in the left trace's order, and then the parameters' gradients."""
        pairs = (pair for pair in self._pairing.pairs.values() if self._is_shown(pair))
        return [*map(self._row, pairs), *self._gradient_rows]

    @property
    def has_agreement(self) -> bool:
        """Whether the two traces compute any tensor in common."""
        return any(row.agrees for row in self.rows)

    def is_cause(self, which: int, box: Box) -> bool:
        """Whether the traces diverge in this box, or the box makes an earlier tensor that a differing result needs."""
        forward, origin = self._passes[which], self.origins[which]
        if origin is None:
            return False
        at = self.box(which, origin)
        ops = (forward.graph.ops[op] for op in forward.side.operators(box))
        made = (forward.by_id[each] for op in ops if not op.view for each in op.outputs if each in forward.by_id)
        is_earlier = box.index < at.index and any(each in self.differing[which] and each.is_computed for each in made)
        return is_earlier or box.holds(at) or at.holds(box)

    def box(self, which: int, tensor: ForwardTensor) -> Box:
        """The call that made a tensor, or the box of an input."""
        tree = self.sides[which].tree
        if tensor.op is not None:
            return user_level(tree.of_op[tensor.op])
        inputs = (box for box in tree.boxes if box.kind == "input" and box.value in tensor.ids)
        first_reader = self.sides[which].readers.get(tensor.ids[0], [0])[0]
        return next(inputs, None) or user_level(tree.of_op[first_reader])

    def line(self, which: int) -> str | None:
        """The line of code at which one trace diverges from the other."""
        origin, graph = self.origins[which], self.sides[which].graph
        site = None if origin is None or origin.op is None else graph.ops[origin.op].site
        return None if site is None else str(graph.sites[site])

    def _is_shown(self, pair: TensorPair) -> bool:
        """Whether a pair gets a row. Weights, masks and indices do not, nor does a difference that vanishes later."""
        one = pair.left
        if one.op is None or not (one.outputs or (one.is_computed and one.is_read)):
            return False
        if pair.agrees:
            return bool(one.outputs) or self._pairing.is_informative(one)
        return one in self.differing[0]

    def _unmatched_results(self, forward: ForwardPass) -> list[ForwardTensor]:
        """The results that agree with no tensor of the other trace, and do not lead to a tensor that agrees."""
        pairing = self._pairing
        agreeing = (tensor for tensor in forward.tensors if tensor in pairing.equals and pairing.is_informative(tensor))
        cleared = upstream(agreeing)
        # A model that returns only its loss hides a small fault, so the output of a layer counts as a result too.
        layers = {each for pair in pairing.pairs.values() if pair.same_weights for each in (pair.left, pair.right)}
        results = (tensor for tensor in forward.tensors if tensor.outputs or tensor in layers)
        return [
            each for each in results if each in pairing.stats and each not in pairing.equals and each not in cleared
        ]

    def _differing_results(self) -> tuple[list[ForwardTensor], list[ForwardTensor]]:
        """The results that show a divergence. A result that only one trace computes, such as a loss, does not."""
        ours, theirs = self.unmatched
        # Unmatched results of equal size are taken to be the same quantity.
        if sizes := {tensor.numel for tensor in ours} & {tensor.numel for tensor in theirs}:
            return [each for each in ours if each.numel in sizes], [each for each in theirs if each.numel in sizes]
        # So are final results in variables of the same name.
        named = {each.variable: each for each in self._passes[1].results if each.variable and not each.is_read}
        for one in self._passes[0].results:
            other = named.get(one.variable or "")
            if other and not one.is_read and (one in ours or other in theirs):
                return [one], [other]
        # If one trace's main result is a result of the other too, the other trace merely goes on further.
        for forward in self._passes:
            equals = self._pairing.equals.get(_main_result(forward), ())
            if any(other.outputs for other in equals) or (equals and forward.graph.is_truncated):
                return [], []
        return ours, theirs

    def _locate(self, results: Sequence[list[ForwardTensor]]) -> Difference:
        """Finds where the differing results begin to differ, and sets `origins` and `last_agreement`."""
        seen = self._first_differing_pair(results)
        # On each side, the tensors between the last agreement and the first difference that could be measured.
        regions = [upstream(ends, self._pairing.equals) for ends in (([seen.left], [seen.right]) if seen else results)]
        if inputs := self._differing_inputs(regions):
            self.origins = [inputs.left, inputs.right]
            return _changed(self._row(inputs), self._error_note(inputs))
        self.origins = [self._origin(which, region) for which, region in enumerate(regions)]
        self.last_agreement = self._agreement_before_origin()
        if seen and (plain := self._side_without_extra_steps(regions)) is not None:
            self.origins[plain] = None
        one, other = (self._blamed_box(which, region) for which, region in enumerate(regions))

        errors = []
        if seen:
            row = self._row(seen)
            places = zip((one, other), row.boxes, strict=True)
            is_there = any(box and (box.holds(made) or made.holds(box)) for box, made in places)
            errors.append(self._error_note(seen) + ("" if is_there else f" (seen at {row.names[0]})"))
        left, right = self.sides
        if one and other:
            return Difference("changed", left.name(one), one.key, other.key, "; ".join([*errors, *self._causes()]))
        if one:
            return Difference("removed", left.name(one), one.key, None, "; ".join(["only a has it", *errors]))
        label, key = right.name(other or right.tree.root), other.key if other else None
        return Difference("added", label, None, key, "; ".join(["only b has it", *errors]))

    def _first_differing_pair(self, results: Sequence[list[ForwardTensor]]) -> TensorPair | None:
        """The first quantity that both traces compute and that differs. At the latest, that is the last result."""
        pairs, (ours, theirs) = self._pairing.pairs, self.differing
        differing = (pair for pair in pairs.values() if pair.left in ours and pair.right in theirs)
        first = next((pair for pair in differing if pair.left.is_computed), None)
        if not all(results):
            return first
        one = results[0][-1]
        other = next((each for each in reversed(results[1]) if each.numel == one.numel), results[1][-1])
        last = self._pairing.pair(one, other)
        if not last.agrees and one.numel == other.numel:
            pairs.setdefault(one, last)  # so that the table has a row for the results
        return first or last

    def _differing_inputs(self, regions: list[set[ForwardTensor]]) -> TensorPair | None:
        ours, theirs = (
            [
                each
                for each in forward.tensors
                if each in region and each in self._pairing.stats and _is_input(forward, each)
            ]
            for forward, region in zip(self._passes, regions, strict=True)
        )
        if len(ours) == len(theirs) == 1:
            return self._pairing.pair(ours[0], theirs[0])
        alike = {(tensor.numel, tensor.is_float): tensor for tensor in reversed(theirs)}
        for one in ours:
            if other := alike.get((one.numel, one.is_float)):
                return self._pairing.pair(one, other)
        return None

    def _origin(self, which: int, region: set[ForwardTensor]) -> ForwardTensor | None:
        """The first tensor of a region. Masks and slices come last, since the other trace may do without them."""
        forward = self._passes[which]
        made = [tensor for tensor in forward.tensors if tensor in region and tensor.op is not None]
        return min(made, key=lambda each: (not each.is_computed, forward.graph.ops[each.op or 0].view), default=None)

    def _blamed_box(self, which: int, region: set[ForwardTensor]) -> Box | None:
        """The call that made a side's origin, or the layer around that call if all that the layer computes differs."""
        if (origin := self.origins[which]) is None:
            return None
        forward, box = self._passes[which], self.box(which, origin)
        layer = next((each for each in box.lineage() if each is not box and each.kind not in FOLDS), None)
        if box.kind == "module" or layer is None or not _is_innermost_module(layer):
            return box
        differing = self.differing[which] if layer.size <= _LAYER_SIZE else region
        for op in forward.side.operators(layer):
            for index in forward.graph.ops[op].outputs[:1]:
                tensor = forward.by_id.get(index)
                if tensor and tensor.op == op and tensor not in differing:
                    return box
        return layer

    def _agreement_before_origin(self) -> MatchedRow | None:
        """The latest agreeing tensor that the first differing call reads, directly or through a slice."""
        equals, origin = self._pairing.equals, self.origins[0] or self.origins[1]
        sources = (source for tensor in upstream([origin] if origin else [], equals) for source in tensor.sources)
        agreeing = [each for each in sources if each in equals and not each.is_weight]
        last = max(agreeing, key=lambda each: (each.is_computed, each.ids[0]), default=None)
        if last is None:
            return None
        left = last if self.origins[0] else equals[last][0]
        return self._row(self._pairing.pairs[left])

    def _side_without_extra_steps(self, regions: list[set[ForwardTensor]]) -> int | None:
        """If one side runs some extra operators and then the same ones as the other side, that other side."""
        ours, theirs = (
            [
                self._summary(at, each)
                for each in forward.tensors
                if each in regions[at] and _is_arithmetic(forward, each)
            ]
            for at, forward in enumerate(self._passes)
        )
        pairs = zip(reversed(ours), reversed(theirs), strict=False)
        is_alike = all(a.operators == b.operators and not any(argument_changes(a, b)) for a, b in pairs)
        if not is_alike or len(ours) == len(theirs):
            return None
        return 0 if len(ours) < len(theirs) else 1

    def _summary(self, which: int, tensor: ForwardTensor) -> BoxSummary:
        side, op = self.sides[which], tensor.op or 0
        return BoxSummary(operators=(short_op(side.graph.ops[op].name),), arguments=(side.arguments(op),))

    def _causes(self) -> Iterator[str]:
        """What differs between the two calls at which the traces diverge, in words."""
        one, other = self.origins
        assert one and other
        ours, theirs = self._summary(0, one), self._summary(1, other)
        changed = list(argument_changes(ours, theirs)) if ours.operators == theirs.operators else []
        yield from changed
        equals = self._pairing.equals
        their_sizes = {each.numel for each in other.sources if each not in equals and each.op is None}
        for source in one.sources:
            if source.op is None and source not in equals and source.numel in their_sizes:
                yield f"{self._passes[0].name(source)} differs too"
                return
        given = [each for each in one.sources if each.is_computed]
        is_equal = self._pairing.reads_equal_tensors(given, other)
        if one.op_name == other.op_name and not changed and is_equal and len(given) > 1:
            yield self._transposed_weight(one, other) or "both read the same numbers, perhaps in another order"

    def _transposed_weight(self, one: ForwardTensor, other: ForwardTensor) -> str | None:
        """Names a weight that the same operator reads transposed in one of the traces."""
        left, right = self._passes
        operands = left.graph.ops[one.op or 0].inputs, right.graph.ops[other.op or 0].inputs
        for ours, theirs in zip(*operands, strict=False):
            is_same = left.by_id[ours].is_weight and right.by_id[theirs] in self._pairing.equals.get(
                left.by_id[ours], ()
            )
            if is_same and self._pairing.measure([ours], [theirs], any_order=False)[0] > _UNRELATED:
                return f"{right.name(right.by_id[theirs])} is transposed in b"
        return None

    def _error_note(self, pair: TensorPair) -> str:
        if pair.left.numel != pair.right.numel:
            shapes = (
                forward.graph.values[each.ids[-1]].shape
                for forward, each in zip(self._passes, (pair.left, pair.right), strict=True)
            )
            return "shape " + " to ".join(map(shape_text, shapes))
        return error_text(pair.error, pair.tolerance)

    def _reordered_result(self) -> Difference | None:
        """A difference if the main results have one shape and the same numbers, but in another order."""
        if not all(self.is_known) or not (pair := self._pairing.pairs.get(_main_result(self._passes[0]))):
            return None
        ours, theirs = max(pair.left.outputs), max(pair.right.outputs or pair.right.ids)
        if not pair.agrees or self.sides[0].graph.values[ours].shape != self.sides[1].graph.values[theirs].shape:
            return None
        error, _ = self._pairing.measure([ours], [theirs], any_order=False)
        if not (pair.right.outputs and error > 2 * pair.tolerance):
            return None
        self.last_agreement = self._row(pair)
        one, other = self.sides[0].producing_call(ours), self.sides[1].producing_call(theirs)
        note = f"the same numbers in another order, {error_text(error, pair.tolerance)}"
        return Difference("changed", self.sides[0].name(one), one.key, other.key, note)

    def _first_differing_gradient(self) -> Difference | None:
        row = next((row for row in self._gradient_rows if not row.agrees), None)
        if row is None:
            return None
        self.last_agreement = next((each for each in reversed(self.rows[: self.rows.index(row)]) if each.agrees), None)
        return _changed(row, error_text(row.error, row.tolerance))

    @cached_property
    def _gradient_rows(self) -> list[MatchedRow]:
        return [] if any(self.unmatched) else gradient_rows(self._pairing)  # other losses give other gradients

    def _layer_or_call(self, which: int, tensor: ForwardTensor) -> Box:
        """The layer that returned a tensor, or else the call that made it."""
        forward, box = self._passes[which], self.box(which, tensor)
        layer = next((each for each in box.lineage() if each.kind == "module"), None)
        if layer and tensor.op is not None and layer.size <= _LAYER_SIZE:
            returned = forward.graph.calls[layer.call or 0].outputs
            if not set(returned).isdisjoint(tensor.ids) and _is_innermost_module(layer):
                return layer
        return box

    def _row(self, pair: TensorPair) -> MatchedRow:
        boxes = self._layer_or_call(0, pair.left), self._layer_or_call(1, pair.right)
        names = self.sides[0].name(boxes[0]), self.sides[1].name(boxes[1])
        return MatchedRow(boxes, names, (pair.left.ids[0], pair.right.ids[0]), pair.error, pair.tolerance, pair.basis)


def _changed(row: MatchedRow, note: str) -> Difference:
    return Difference("changed", row.names[0], row.boxes[0].key, row.boxes[1].key, note)


def _is_innermost_module(box: Box) -> bool:
    return box.kind == "module" and all(inner.kind != "module" for inner in box.children)


def _main_result(forward: ForwardPass) -> ForwardTensor:
    """The last result that has several floats, such as the logits before a loss, or else the nearest to that."""
    return max(reversed(forward.results), key=lambda tensor: (tensor.is_float, tensor.numel > 1))


def _is_arithmetic(forward: ForwardPass, tensor: ForwardTensor) -> bool:
    return tensor.is_computed and tensor.op is not None and not forward.graph.ops[tensor.op].view


def _is_input(forward: ForwardPass, tensor: ForwardTensor) -> bool:
    return tensor.op is None and forward.graph.values[tensor.ids[0]].role == "input"
