"""What the inspector says that backward keeps for a box, and what it does not need."""

import re
from functools import lru_cache
from itertools import accumulate, islice

from explorer.analysis.exclusions import Operand, operands
from explorer.analysis.memory import Span, saved_spans, state_storages
from explorer.analysis.saves import held
from explorer.analysis.storage_names import storage_key, storage_names
from explorer.analysis.view.box import Box
from explorer.analysis.view.hierarchy import Hierarchy
from explorer.analysis.view.wording import tensor_text
from explorer.graph.model import Record, Save
from explorer.graph.view import TensorInfo

_split_at_arguments = lru_cache(maxsize=1024)(re.compile(r"`(\w+)`").split)


class BackwardRows(Record, frozen=True):
    """The first rows of three of the inspector's lists, and the full length of each."""

    kept: tuple[TensorInfo, ...] = ()  # at the box's own peak
    also_kept: tuple[TensorInfo, ...] = ()
    not_needed: tuple[TensorInfo, ...] = ()  # the operands that no gradient reads
    lengths: tuple[int, int, int] = (0, 0, 0)


_NO_ROWS = BackwardRows()


class BackwardLists:
    """Lists each storage once, so that the `kept` ones add up to the box's saved bytes."""

    def __init__(self, tree: Hierarchy) -> None:
        graph = self._graph = tree.graph
        self._tree, self._names, self._states = tree, storage_names(graph), state_storages(graph)
        self._rows: dict[tuple[int, int, str], TensorInfo] = {}
        self._sites = list(map(str, graph.sites))
        self._save_of: dict[tuple[int, int], Save] = {}  # by operator and storage
        for save in held(graph).saves:
            self._save_of.setdefault((save.op, storage_key(graph, save.value)), save)
        self._saves = tree.by_position(list(self._save_of), [op for op, _ in self._save_of])
        spans = [span for span in saved_spans(graph) or () if span.nbytes]
        self._spans = tree.by_position(spans, [span.op for span in spans])
        self._operands = tree.by_position(operands(graph), [operand.op for operand in operands(graph)])

    def of(self, box: Box, most: int) -> BackwardRows:
        """A box's lists, each cut after `most` rows."""
        saves, found = self._saves.between(box.index, box.end), self._operands.between(box.index, box.end)
        if not (saves or found):
            return _NO_ROWS
        if not saves:
            unused = self._unused(box, found, set())
            return BackwardRows(not_needed=self._operand_rows(unused[:most]), lengths=(0, 0, len(unused)))
        spans = self._spans.between(box.index, box.end)
        kept, charged = {span.storage: span.op for span in _at_peak(spans)}, {span.storage for span in spans}
        also_kept: dict[int, int] = {}
        for op, storage in saves:
            if storage not in kept:
                also_kept.setdefault(storage, op)
        also_kept_rows = [
            self._saved_row(op, storage, self._why_uncounted(op, storage, storage in charged))
            for storage, op in islice(also_kept.items(), most)
        ]
        unused = self._unused(box, found, {*kept, *also_kept})
        return BackwardRows(
            tuple([self._saved_row(op, storage) for storage, op in islice(kept.items(), most)]),
            tuple(also_kept_rows),
            self._operand_rows(unused[:most]),
            (len(kept), len(also_kept), len(unused)),
        )

    def _unused(self, box: Box, found: list[Operand], saved: set[int]) -> list[Operand]:
        """One operand for each storage that the box's gradients neither read nor save."""
        ops = self._graph.ops
        # Views never need anything, so they are listed only for a box that has no other operators.
        working = [operand for operand in found if not ops[operand.op].view]
        if not working and all(ops[op].view for op in self._tree.ops.between(box.index, box.end)):
            working = found
        needed = saved.union([operand.storage for operand in working if operand.needed is not False])
        return list({operand.storage: operand for operand in working if operand.storage not in needed}.values())

    def _operand_rows(self, unused: list[Operand]) -> tuple[TensorInfo, ...]:
        return tuple([self._row(operand.op, operand.value) for operand in unused])

    def _saved_row(self, op: int, storage: int, extra_note: str = "") -> TensorInfo:
        return self._row(op, self._save_of[op, storage].value, extra_note)

    def _row(self, op: int, tensor: int, extra_note: str = "") -> TensorInfo:
        """A tensor as an operator's gradient sees it, with the size of the whole storage, the reason and the line."""
        if (row := self._rows.get((op, tensor, extra_note))) is None:
            graph, value = self._graph, self._graph.values[tensor]
            name = self._names.of_value(tensor, op)
            nbytes = value.nbytes if value.storage is None else graph.storages[value.storage].nbytes
            notes = self._reason(op, tensor), extra_note, "" if name.site is None else self._sites[name.site]
            text, note = name.text.replace("`", ""), " · ".join(filter(None, notes))
            row = TensorInfo(tensor, text, tensor_text(value), value.role, nbytes, value.stats, note=note)
            self._rows[op, tensor, extra_note] = row
        return row

    def _why_uncounted(self, op: int, storage: int, is_charged: bool) -> str:
        """Why a storage that a box keeps is left out of the box's saved bytes."""
        if storage in self._states:
            return "a part of the model"
        if self._graph.ops[op].phase == "recompute":
            return "recomputed"
        return "held at another time" if is_charged else "counted where it was first saved"

    def _reason(self, op: int, tensor: int) -> str:
        """The operand's reason, with the tensors' names in place of those of the operator's arguments."""
        storage, operand = storage_key(self._graph, tensor), None
        for candidate in self._operands.at(self._tree.of_op[op].index):  # the first that was saved, or else the first
            if candidate.storage == storage and (operand is None or (candidate.saved and not operand.saved)):
                operand = candidate
        if operand is None or (not operand.saved and (op, storage) in self._save_of):  # as by a checkpoint
            return "saved for backward"
        if operand.call is not None or "`" not in operand.reason:  # a Function's arguments have the user's names
            return operand.reason
        given = dict(zip(self._graph.ops[op].operands, self._graph.ops[op].inputs, strict=True))
        parts = _split_at_arguments(operand.reason).copy()
        parts[1::2] = [
            self._names.of_value(given[name], op).text if name in given else "a constant" for name in parts[1::2]
        ]
        return "".join(parts)


def _at_peak(spans: list[Span]) -> list[Span]:
    """The spans that are held when their sum is highest, largest first."""
    if len(spans) < 2:
        return spans
    changes = sorted([change for span in spans for change in ((span.start, span.nbytes), (span.end, -span.nbytes))])
    totals = list(accumulate([nbytes for _, nbytes in changes]))
    moment = changes[totals.index(max(totals))][0]
    return sorted([span for span in spans if span.start <= moment < span.end], key=lambda span: -span.nbytes)
