"""The rows of a comparison by value, and the rows for the weights' gradients."""

import math
from typing import NamedTuple

from explorer.analysis.comparison.forward_pass import ForwardPass, ForwardTensor
from explorer.analysis.comparison.pairing import Basis, Pairing
from explorer.analysis.view.box import Box
from explorer.graph.model import Phase

_GRADIENT_FACTOR = 10  # on the tolerance: a gradient has been through the network twice, and its sums cancel more


class MatchedRow(NamedTuple):
    """A tensor that both traces have, and the boxes that made it."""

    boxes: tuple[Box, Box]
    names: tuple[str, str]
    tensors: tuple[int, int]
    error: float
    tolerance: float
    basis: Basis
    phase: Phase = "forward"

    @property
    def agrees(self) -> bool:
        """Whether rounding explains the error."""
        return self.error <= self.tolerance


def gradient_rows(pairing: Pairing) -> list[MatchedRow]:
    """A row for the gradient of each weight matrix that both traces have, in the order of backward."""
    left, right = pairing.passes
    ours, theirs = weight_gradients(left), weight_gradients(right)
    coarsest = max((each.tolerance for each in (*left.results, *right.results)), default=0)
    tolerance = coarsest * _GRADIENT_FACTOR if pairing.rtol is None else pairing.rtol
    rows = []
    for weight, gradient in sorted(ours.items(), key=lambda item: item[1]):
        partners = [each for each in pairing.equals.get(weight, ()) if each in theirs]
        if len(partners) != 1 or not pairing.is_informative(weight):
            continue
        their_gradient = theirs[partners[0]]
        error, basis = pairing.measure([gradient], [their_gradient])
        if not math.isnan(error):
            names = f"{left.name(weight)}.grad", f"{right.name(partners[0])}.grad"
            boxes = left.side.producing_call(gradient), right.side.producing_call(their_gradient)
            rows.append(MatchedRow(boxes, names, (gradient, their_gradient), error, tolerance, basis, "backward"))
    return rows


def weight_gradients(forward: ForwardPass) -> dict[ForwardTensor, int]:
    """The gradient that backward left for each weight matrix.

    Vectors are left out, since their gradient can be rounding noise alone, as for a bias before a norm.
    """
    return {
        forward.by_id[state.values[0]]: state.gradient
        for state in forward.graph.states
        if state.gradient is not None
        and state.values
        and state.values[0] in forward.by_id
        and len(state.shape or ()) > 1
    }


def error_text(error: float, tolerance: float) -> str:
    """An error beside its tolerance.

    >>> error_text(0.5, 1e-05), error_text(0, 0.25)
    ('error 5.0e-1, tolerance 1.0e-5', 'error 0, tolerance 2.5e-1')
    """
    if math.isinf(error):
        return "NaNs or infinities differ"
    return f"error {_scientific(error)}, tolerance {_scientific(tolerance)}"


def _scientific(number: float) -> str:
    return f"{number:.1e}".replace("e-0", "e-").replace("e+0", "e+") if number else "0"
