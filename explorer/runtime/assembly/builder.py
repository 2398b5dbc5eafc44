"""Turns a finished recording into a `Graph`."""

import bisect
import math
from collections import defaultdict
from typing import Any

import numpy as np
from msgspec.structs import replace

from explorer.graph.causes import classified
from explorer.graph.file import encodable
from explorer.graph.model import Failure, Graph, Op, Rule, Storage
from explorer.graph.products import may_multiply
from explorer.runtime._torch.autograd import ACCUMULATE, is_opaque
from explorer.runtime.assembly import flops
from explorer.runtime.assembly.borders import infer_borders
from explorer.runtime.assembly.calls import CallTree
from explorer.runtime.assembly.findings import recording_findings
from explorer.runtime.assembly.memory import memory_facts
from explorer.runtime.assembly.optimizers import optimizers_of
from explorer.runtime.assembly.recipes import Recipe, recipes_of
from explorer.runtime.assembly.saves import saves_of
from explorer.runtime.assembly.steps import box_manual_updates, counts_optimizers, steps_of
from explorer.runtime.assembly.tensors import TensorTable
from explorer.runtime.assembly.timing import compilation_of, timing_of
from explorer.runtime.assembly.updates import divide_by_parameter
from explorer.runtime.assembly.waits import waits_of
from explorer.runtime.derivatives.function_rules import function_rule
from explorer.runtime.derivatives.rules import operator_rule
from explorer.runtime.recording.log import RecordingLog
from explorer.runtime.recording.records import OpRecord


class Assembly:
    """The graph of a recording, and a recipe for each of its operators."""

    def __init__(self, log: RecordingLog, name: str, origin: str = "run") -> None:
        self.recipes = recipes_of(log.ops)
        self._log = log
        self._tree = CallTree(name)
        self._ops: list[Op] = []
        self._flops: dict[Any, int | None] = {}
        self._last_inside: dict[int, tuple[int, int]] = {}  # by a Function's sequence_nr: its last op, its call
        self._forward: list[tuple[int, int]] = []  # autograd's sequence_nr and the id of each op outside backward

        self._add_ops()
        failure = self._failure()
        table = TensorTable(log, self._ops)
        infer_borders(self._tree, self._ops, self._log.returns, table)
        storages = self._storages()
        # Beside an optimizer, a write to the weights by hand is as a rule a passing change, as in adversarial training.
        manual_ends = (
            []
            if log.steps or counts_optimizers(log)
            else box_manual_updates(self._tree, self._ops, table.values, storages)
        )
        divide_by_parameter(self._tree, self._ops, table, log.owners)
        optimizers = optimizers_of(log, self._tree)
        compilation = compilation_of(log, self._tree, self._ops)
        waits, timing = waits_of(log, self._tree, self._ops), timing_of(log, self._tree)
        self.graph = Graph(
            name=name,
            calls=tuple(self._tree.calls),
            ops=tuple(self._ops),
            values=table.values,
            storages=storages,
            sites=tuple(self._tree.sites),
            saves=saves_of(log, self._tree, self._ops, {nr: op for nr, (op, _) in self._last_inside.items()}),
            states=table.states,
            captures=table.captures,
            gaps=tuple(gap for gap in log.captures.gaps if gap.op < len(self._ops)),
            variables=table.variables,
            rules=self._rules(),
            failure=failure,
            origin=origin,
            waits=waits,
            timing=timing,
            compilation=compilation,
            memory=memory_facts(log, table.gradient_storages, is_real=origin == "run"),
            optimizers=optimizers,
            checked=log.options.check,
            steps=steps_of(log, self._tree.calls, self._ops, table.states, manual_ends),
            history=log.loop.history,
        )
        self.graph = encodable(replace(self.graph, findings=tuple(recording_findings(log, self.graph))))

    def _add_ops(self) -> None:
        tree, returns = self._tree, defaultdict(list)
        for returned in self._log.returns:
            returns[returned.moment].append(returned)
        steps = {step.moment: step for step in self._log.steps}
        for moment, record in enumerate([*self._log.ops, None]):
            tree.moment = moment
            if moment in steps and not (self._ops and self._ops[-1].phase == "optimizer"):
                tree.add_idle_step(steps[moment])
            for returned in returns.get(moment, ()):
                call = tree.context_of(returned.frame).call
                tree.calls[call] = replace(tree.calls[call], inputs=returned.inputs, outputs=returned.outputs)
            if record is not None:
                self._ops.append(self._op(moment, record))
        for call, function_call in tree.function_calls.items():
            outputs = tuple(map(function_call.outputs.get, range(max(function_call.outputs, default=-1) + 1)))
            tree.calls[call] = replace(tree.calls[call], outputs=outputs)

    def _op(self, index: int, record: OpRecord) -> Op:
        tree, operator, details = self._tree, record.operator, record.details
        recipe, tensors = self.recipes[index], self._log.tensors
        if not record.outputs:  # it raised, or an interrupt came before its results were all noted
            details = replace(details, results=(), writes=(), internal=False)
        forward_op = self._differentiated_op(record) if record.running or tree.differentiating is not None else None
        call, context = tree.locate(record.frame, record.instruction, operator.name)
        phase = "backward" if record.running and context.phase == "forward" else context.phase
        if phase != "backward":
            self._forward.append((record.sequence_nr, index))
        if self._log.autograd.function_calls and (record.grad_mode == "function" or record.node is None):
            self._note_function(index, call)
        results = (0,) if details.results is None else details.results
        view = operator.view and bool(record.outputs) and tensors[record.outputs[0]].storage.writer != index
        site = self._ops[forward_op] if forward_op is not None and record.frame.code.kind == "engine" else context
        return Op(
            name=operator.name,
            call=call,
            inputs=record.inputs,
            operands=recipe.operands,
            outputs=record.outputs,
            results=results,
            writes=details.writes,
            attributes=recipe.attributes + details.attributes,
            phase=phase,
            grad_mode=record.grad_mode,
            site=site.site,
            user_site=site.user_site,
            node=record.running.name if record.running and phase == "backward" else record.node,
            forward_op=forward_op if phase == "backward" else None,
            view=view,
            internal=details.internal,
            opaque=record.node is not None and is_opaque(record.node),
            flops=self._count_flops(record, recipe, results) if may_multiply(operator.name) and not view else 0,
            seconds=self._log.measures.seconds.get(index),
            expression=site.expression,
            backward_site=None if site is context else context.user_site,
            read=details.read if type(details.read) is float and math.isfinite(details.read) else None,
        )

    def _differentiated_op(self, record: OpRecord) -> int | None:
        """The operator whose gradient this one helps to compute. Tells the tree which call to mirror."""
        key, tree = record.running, self._tree
        if key is not None and key.name == ACCUMULATE:
            return None  # it stays with the call that has just produced the gradient
        op = tree.differentiating = None
        if key is None:
            return None
        if key.sequence_nr in self._last_inside and key not in self._log.autograd.made_by:
            op, tree.differentiating = self._last_inside[key.sequence_nr]
            return op
        op = self._log.autograd.made_by.get(key)
        if op is None and self._forward and self._forward[0][0] <= key.sequence_nr < self._forward[-1][0] + 2:
            # A node made after its operators, as TorchScript's are, or remade for a view whose base was written.
            op = self._forward[max(bisect.bisect_left(self._forward, (key.sequence_nr + 1, 0)) - 1, 0)][1]
        if op is not None:
            tree.differentiating = self._ops[op].call
        return op

    def _note_function(self, op: int, call: int | None) -> None:
        """Note an operator as the latest inside each `autograd.Function` call around it."""
        while call is not None:
            function_call = self._tree.function_calls.get(call)
            if function_call is not None and function_call.function is not None:
                self._last_inside[function_call.sequence_nr] = op, call
            call = self._tree.calls[call].parent

    def _count_flops(self, record: OpRecord, recipe: Recipe, results: tuple[int, ...]) -> int | None:
        tensors = self._log.tensors
        inputs = [tensors[value].geometry for value in record.inputs]
        key = id(recipe), *map(id, inputs), bool(results)
        if key not in self._flops:
            outputs = [tensors[value].geometry for value in record.outputs]
            self._flops[key] = flops.count(record.operator, recipe.template, recipe.keywords, inputs, outputs, results)
        return self._flops[key]

    def _failure(self) -> Failure | None:
        raised, tree = self._log.error, self._tree
        if raised is None:
            return None
        call, site, forward_op = 0, None, None
        if raised.op is not None:
            op = self._ops[raised.op]
            call, site, forward_op = op.call, op.site, op.forward_op
        elif raised.frame is not None:
            tree.differentiating = self._last_inside[raised.node][1] if raised.node in self._last_inside else None
            call, context = tree.locate(raised.frame, raised.instruction, None, at_raise=raised.is_raise_statement)
            site = context.site
            if not tree.calls[call].inputs:
                tree.calls[call] = replace(tree.calls[call], inputs=raised.operands)
        for frame, inputs in raised.module_inputs.items():
            module = tree.context_of(frame).call
            tree.calls[module] = replace(tree.calls[module], inputs=inputs)
        failure = Failure(raised.type, raised.message, call, raised.op, site, forward_op)
        return failure if raised.is_raise_statement and raised.type != "OutOfMemoryError" else classified(failure)

    def _storages(self) -> tuple[Storage, ...]:
        counts = [record.freed for record in self._log.ops]  # how many storages had been freed before each operator
        moments = np.searchsorted(counts, np.arange(len(self._log.freed)), side="right").tolist()
        freed = dict(zip(self._log.freed, moments, strict=True))
        return tuple([Storage(storage.nbytes, freed.get(storage.id)) for storage in self._log.storages])

    def _rules(self) -> tuple[tuple[str, Rule], ...]:
        operators = dict.fromkeys(recipe.operator for recipe in self.recipes)
        rules = {operator.name: operator_rule(operator.func) for operator in operators if operator.arguments}
        functions: dict[str, set[Any]] = defaultdict(set)
        for call, function_call in self._tree.function_calls.items():
            if function_call.function is not None:
                functions[self._tree.calls[call].name].add(function_call.function)
        for name, classes in functions.items():  # two classes of one name share no rule
            rules[name] = function_rule(classes.pop()) if len(classes) == 1 else None
        return tuple((name, rule) for name, rule in rules.items() if rule is not None)
