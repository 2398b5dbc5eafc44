"""Every use of a tensor by an operator. These are the rows of `edges()`, and what the viewer's lines are made from."""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from explorer.analysis.arrays import NO_ID, Ids, arrays_of, object_array
from explorer.graph.flow import written_through_alias
from explorer.graph.model import Graph


class TensorUses(NamedTuple):
    """Arrays with an entry for each use, in running order."""

    source: Ids  # the operator that made the tensor
    target: Ids  # the operator that uses it
    tensor: Ids
    argument: NDArray[Any]  # the name of the target's argument
    kind: NDArray[Any]  # an `EdgeKind`


def tensor_uses(graph: Graph) -> TensorUses:
    """All the uses in a graph.

    Reading a tensor after a write through one of its aliases is two uses: one from the writer (`alias`), and one
    from the operator that first made the tensor (`data`). In backward, a use of a forward tensor is `saved`.
    """
    arrays = arrays_of(graph)
    ops, given = arrays.inputs
    originals = _before_alias_writes(graph)[given]
    input_of_use = np.arange(len(given)).repeat(np.where(originals == given, 1, 2))
    is_alias = np.diff(input_of_use, append=NO_ID) == 0  # the first of an input's two uses
    target, tensor = ops[input_of_use], np.where(is_alias, given[input_of_use], originals[input_of_use])

    is_from_forward = (arrays.role != "gradient") & ~arrays.made_by(arrays.phase == "backward")
    kind = object_array(["data"] * len(tensor))
    kind[(arrays.forward_op[target] != NO_ID) & is_from_forward[tensor]] = "saved"
    kind[is_alias] = "alias"
    arguments = object_array(list(chain.from_iterable([op.operands for op in graph.ops])))
    return TensorUses(arrays.producer[tensor], target, tensor, arguments[input_of_use], kind)


def _before_alias_writes(graph: Graph) -> Ids:
    """For each tensor, the latest version up to it that no write through an alias made."""
    originals = np.arange(len(graph.values))
    for index, value in enumerate(graph.values):
        if value.previous is not None and written_through_alias(graph, index):
            originals[index] = originals[value.previous]
    return originals
