"""What the inspector lists for one box."""

from functools import cached_property

from msgspec.structs import replace

from explorer.analysis.arrays import NO_ID, arrays_of, where
from explorer.analysis.view.backward import BackwardLists
from explorer.analysis.view.box import FOLDS, Box
from explorer.analysis.view.hierarchy import Hierarchy
from explorer.analysis.view.nodes import StateIndex
from explorer.analysis.view.states import StateInfos
from explorer.analysis.view.wiring import STATE_ROLES, Wire, Wiring, user_level
from explorer.analysis.view.wording import clip, tensor_text
from explorer.graph.model import Capture, Site
from explorer.graph.view import Details, Link, Node, Notice, TensorInfo

MAX_LISTED = 12
_MAX_LINKS = 6
_UNNAMED = FOLDS | {"statement"}  # the kinds of box that a link passes over
_GRAD_CONTEXTS = {"no_grad": "no_grad", "inference": "inference_mode"}
_LISTS = ("inputs", "outputs", "parameters", "captures", "kept", "also_kept", "not_needed", "notices")  # of `Details`


def path_to(box: Box) -> tuple[Link, ...]:
    """Links to the boxes around a box, outermost first, without the root."""
    return tuple(Link(outer.key, outer.label) for outer in box.ancestors())


class Inspector:
    """Gathers the tensors, source lines and links of any box, in time linear in its size."""

    def __init__(self, tree: Hierarchy, wiring: Wiring, states: StateIndex) -> None:
        graph = self._graph = tree.graph
        self._tree, self._wiring, self._state_index = tree, wiring, states
        self._states = {tensor for state in graph.states for tensor in state.values}
        # In order of first use, except that a model's many parameters, and then unnamed tensors, come last.
        captures = sorted(graph.captures, key=lambda capture: (not capture.by_ref, capture.role in STATE_ROLES))
        self._all_captures = captures
        self._capture_ranks = {capture.value: at for at, capture in enumerate(captures) if capture.value is not None}
        self._captures_read = wiring.uses_of(list(self._capture_ranks))
        self._tensor_rows: dict[int, TensorInfo] = {}  # without links or a note
        self._state_rows = StateInfos(tree, wiring)
        self._paths: dict[Box | None, tuple[Link, ...]] = {}  # by the parent of the box
        self._links: dict[Box, Link] = {}
        self._links_to_calls: dict[Box, Link] = {}  # by leaf

    def details(self, box: Box, node: Node, notices: list[Notice]) -> Details:
        """Everything about a box."""
        module, states = self._tree.module_of(box), list(self._state_index.of(box))
        inputs, outputs, captures = self._inputs(box), self._outputs(box), self._captures(box)
        backward = self._backward.of(box, MAX_LISTED)
        lengths = len(inputs), len(outputs), len(states), len(captures), *backward.lengths, len(notices)
        if box.parent not in self._paths:
            self._paths[box.parent] = path_to(box)
        return Details(
            node,
            self._paths[box.parent],
            module,
            inputs=tuple([self._input(box, module, wire) for wire in inputs[:MAX_LISTED]]),
            outputs=tuple([self._output(box, module, tensor) for tensor in outputs[:MAX_LISTED]]),
            parameters=self._state_infos(box, states) if states else (),
            captures=tuple(map(self._capture, captures[:MAX_LISTED])) if captures else (),
            kept=backward.kept,
            also_kept=backward.also_kept,
            not_needed=backward.not_needed,
            attributes=self._attributes(box),
            sites=self._sites(box),
            counterpart=self._counterpart(box),
            notices=tuple(notices[:MAX_LISTED]),
            omitted=_omitted(lengths) if max(lengths) > MAX_LISTED else (),
        )

    def listed_outputs(self, box: Box) -> list[int]:
        """The tensors in a box's `Details.outputs`."""
        return self._outputs(box)[:MAX_LISTED]

    def listed_states(self, box: Box) -> tuple[TensorInfo, ...]:
        """A box's `Details.parameters`."""
        return self._state_infos(box, list(self._state_index.of(box)))

    def _state_infos(self, box: Box, states: list[int]) -> tuple[TensorInfo, ...]:
        start = min(self._tree.ops.between(box.index, box.end), default=int(box.moment))
        return tuple([self._state_rows.row(state, box, start) for state in states[:MAX_LISTED]])

    def _tensor(self, tensor: int, name: str | None, links: tuple[Link, ...] = (), note: str = "") -> TensorInfo:
        """A tensor's row. `name` replaces its usual one."""
        if (row := self._tensor_rows.get(tensor)) is None:
            value, usual = self._graph.values[tensor], self._wiring.name(tensor)
            is_variable = tensor in self._wiring.variables
            row = self._tensor_rows[tensor] = TensorInfo(
                tensor, usual, tensor_text(value), value.role, value.nbytes, value.stats, is_variable=is_variable
            )
        if name:
            return replace(row, name=name, links=links, note=note, is_variable=False)
        return replace(row, links=links, note=note)

    def _link(self, box: Box) -> Link:
        if (link := self._links.get(box)) is None:
            link = self._links[box] = Link(box.key, box.name if box.phase == "forward" else f"{box.name} ({box.phase})")
        return link

    def _link_from(self, box: Box, leaf: Box) -> Link:
        """A link to the neighbour of `box` that holds a leaf or, for a leaf of another phase, to the leaf's call."""
        if leaf.phase != box.phase:
            if (link := self._links_to_calls.get(leaf)) is None:
                link = self._links_to_calls[leaf] = self._link(user_level(leaf))
            return link
        neighbour = outer = leaf
        while outer.parent is not None and not outer.index <= box.index < outer.end:
            if outer.kind not in _UNNAMED:
                neighbour = outer
            outer = outer.parent
        return self._links.get(neighbour) or self._link(neighbour)

    def _inputs(self, box: Box) -> list[Wire]:
        """One wire for each tensor that comes in, a module's arguments first. Its parameters are listed apart."""
        if box.kind == "root":
            inputs = (inner for inner in self._tree.without_ops if inner.kind == "input")
            return [Wire(inner, box, inner.value, "data") for inner in inputs if inner.value is not None]
        incoming: dict[int, Wire] = {}
        if box.call is not None and box.phase == "forward":
            for tensor in self._graph.calls[box.call].inputs:
                if tensor is not None:
                    incoming[tensor] = Wire(self._wiring.makers[tensor], box, tensor, "data")
        for wire in self._wiring.entering.at(box.index):
            if wire.tensor not in incoming and (wire.tensor not in self._states or box.kind == "op"):
                incoming[wire.tensor] = wire
        wires = list(incoming.values())
        return sorted(wires, key=lambda wire: wire.kind == "saved") if len(wires) > 1 else wires

    def _input(self, box: Box, module: str | None, wire: Wire) -> TensorInfo:
        links = () if wire.source is None else (self._link_from(box, wire.source),)
        note: str = "" if wire.kind == "data" else wire.kind
        if wire.argument and wire.target is box:
            note = f"as {wire.argument}, {note}" if note else f"as {wire.argument}"
        return self._tensor(wire.tensor, self._qualified_name(box, module, wire.tensor), links, note)

    def _qualified_name(self, box: Box, module: str | None, tensor: int) -> str | None:
        """A name such as `cat in h.3.attn` for an unnamed tensor that a submodule made, as a cache's entries are."""
        maker = self._wiring.makers[tensor]
        if not module or maker is None or maker is box or maker.phase != "forward":
            return None
        made_in = self._tree.module_of(maker)
        if not (made_in and made_in.startswith(f"{module}.")) or self._wiring.given_name(tensor):
            return None
        return f"{self._wiring.name(tensor)} in {made_in.removeprefix(f'{module}.')}"

    def _outputs(self, box: Box) -> list[int]:
        """What a box returned, what is read beyond it or left in a variable, or failing those its last result.

        A box of the backward pass also gives the gradients that it left in parameters, whether or not they are read.
        Only an optimizer's boxes give the weights that were updated.
        """
        graph = self._graph
        if box.value is not None:
            return [box.value]
        gradients = self._state_rows.gradients_inside(box) if box.phase == "backward" else []
        if box.kind == "op" and box.op is not None:
            return list(dict.fromkeys([*graph.ops[box.op].outputs, *gradients]))
        outgoing = self._wiring.leaving.at(box.index)
        if gradients:  # they come first, unless they would push the box's other results off the list
            others = sorted(set(outgoing).difference(gradients))
            return [*gradients, *others] if len(gradients) + len(others) <= MAX_LISTED else [*others, *gradients]
        if box.call is not None and box.phase == "forward":
            outgoing = [tensor for tensor in graph.calls[box.call].outputs if tensor is not None] + outgoing
        ops, values = self._tree.ops.between(box.index, box.end), graph.values
        if box.phase == "optimizer":
            updated = {
                values[at].storage: at for op in ops for at in graph.ops[op].outputs if values[at].role == "parameter"
            }
            outgoing = [*updated.values(), *outgoing]
        else:  # a whole step's last result is its loss, and not the weight that happened to be updated last
            outgoing = [tensor for tensor in outgoing if not self._is_from_update(tensor)]
        if outgoing:
            return list(dict.fromkeys(outgoing))
        for op in sorted(ops, reverse=True):
            if box.phase in (graph.ops[op].phase, "optimizer"):
                return list(dict.fromkeys(graph.ops[op].outputs))
        return []

    def _is_from_update(self, tensor: int) -> bool:
        producer = self._graph.values[tensor].producer
        return producer is not None and self._graph.ops[producer].phase == "optimizer"

    def _output(self, box: Box, module: str | None, tensor: int) -> TensorInfo:
        links: list[Link] = []
        for wire in self._wiring.readers.at(tensor):
            if box.index <= wire.target.index < box.end:
                continue
            if (link := self._link_from(box, wire.target)) not in links:
                links.append(link)
                if len(links) == _MAX_LINKS:
                    break
        return self._tensor(tensor, self._qualified_name(box, module, tensor), tuple(links))

    def _captures(self, box: Box) -> list[Capture]:
        if box.kind == "root":
            return self._all_captures
        if box.kind == "input" and box.value is not None:
            return [self._all_captures[self._capture_ranks[box.value]]]
        if not (used := self._captures_read.between(box.index, box.end)):
            return []
        return [self._all_captures[rank] for rank in sorted({self._capture_ranks[tensor] for tensor in used})]

    def _capture(self, capture: Capture) -> TensorInfo:
        note = "" if capture.by_ref else "has no name"
        if capture.defined_in:
            note = f"defined in {capture.defined_in}"
        if capture.value is None:
            return TensorInfo(None, capture.name, capture.text or "", capture.role, note=note)
        return self._tensor(capture.value, capture.name, note=note)

    @cached_property
    def _backward(self) -> BackwardLists:
        return BackwardLists(self._tree)

    def _attributes(self, box: Box) -> tuple[tuple[str, str], ...]:
        if box.op is None:
            return ()
        op = self._graph.ops[box.op]
        found = [("operator", op.name), ("op id", str(box.op))]
        if op.node:
            found.append(("autograd node", op.node))
        if op.phase == "forward" and op.grad_mode in _GRAD_CONTEXTS:
            found.append(("under", _GRAD_CONTEXTS[op.grad_mode]))
        for name, text in op.attributes:
            found.append((name, clip(text, 200)))
        return tuple(found)

    def _sites(self, box: Box) -> tuple[Site, ...]:
        graph, last = self._graph, self._tree.boxes[box.end - 1]
        site, user_site = box.site, None
        if last.op is not None and box.kind != "root":
            op = graph.ops[last.op]
            if op.forward_op is not None and box.kind == "op":
                op = graph.ops[op.forward_op]  # backward shows the line of the forward operator
                site = op.site
            if op.user_site != site and box.is_primitive:
                user_site = op.user_site
        return tuple([graph.sites[each] for each in (site, user_site) if each is not None])

    @cached_property
    def _first_backward_calls(self) -> dict[int | None, int]:
        """By forward call."""
        calls = self._graph.calls
        return {calls[at].forward_call: at for at in reversed(range(len(calls))) if calls[at].phase == "backward"}

    @cached_property
    def _first_backward_ops(self) -> dict[int, int]:
        """By forward operator."""
        arrays = arrays_of(self._graph)
        ops = where((arrays.forward_op != NO_ID) & ~arrays.internal)[::-1]
        return dict(zip(arrays.forward_op[ops].tolist(), ops, strict=True))

    def _counterpart(self, box: Box) -> Link | None:
        """A link from a box of forward to its box in backward, or the other way round."""
        graph, tree, is_backward = self._graph, self._tree, box.phase == "backward"
        if box.call is not None:
            call = graph.calls[box.call].forward_call if is_backward else self._first_backward_calls.get(box.call)
            if call is not None and tree.of_call[call].kind != "root":
                return self._link(tree.of_call[call])
        if box.op is not None:
            op = graph.ops[box.op].forward_op if is_backward else self._first_backward_ops.get(box.op)
            return None if op is None else self._link(tree.of_op[op])
        return None


def _omitted(lengths: tuple[int, ...]) -> tuple[tuple[str, int], ...]:
    """`Details.omitted`, from the full length of each of `_LISTS`."""
    return tuple(
        (name, length - MAX_LISTED) for name, length in zip(_LISTS, lengths, strict=True) if length > MAX_LISTED
    )
