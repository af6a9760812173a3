"""Follow the reference's operators, to learn what each weight does and what depends on it."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from parity import trees
from parity.capture.inputs import Feed
from parity.capture.masks import Padding, is_mask
from parity.frameworks.adapter import Arguments
from parity.matching.attention import PRODUCTS, SCALING, AttentionWatcher, Flow
from parity.matching.closeness import Activation
from parity.matching.experts import Side, is_named_expert
from parity.matching.fusion import Slices
from parity.matching.names import Role, vector_role
from parity.matching.roles import is_wide
from parity.matching.shapes import squeezed
from parity.matching.uses import Landmark, Piece, Survey, Use, union
from parity.migration.operations import Part, Squeeze, Transpose
from parity.migration.sources import Term
from parity.records import Array, Entry, Moments, Node, Shape

if TYPE_CHECKING:
    from parity.frameworks.torch_side import TorchAdapter

_ROWS_OUT = {"linear", "lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell"}
_ROWS_OUT |= {"multi_head_attention_forward"}
_GROUPED = {"grouped_mm", "grouped_mm_fallback"}
_UNORIENTED = {"einsum", "tensordot", "bilinear", *_GROUPED}
_MULTIPLYING = PRODUCTS | _ROWS_OUT | _UNORIENTED
_LAYERS = {"linear", "layer_norm", "rms_norm", "group_norm"}
_SLICING = {"getitem", "split", "chunk", "unbind", "narrow", "select", "tensor_split"}
_COPYING = {"clone", "contiguous", "detach", "dropout", "float", "reshape", "to", "type_as"}
_LIKE = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
"""They read only the type or shape of their second tensor."""
_ADDING = {"add", "radd", "iadd"}
_MOST_ALIKE = 4


def survey(reference: TorchAdapter, feed: Feed, padding: Padding, experts: Side) -> Survey:
    arguments = feed.for_model(reference)
    tracer = _Tracer(reference, padding, arguments, experts)
    with reference.operators(tracer.operator, attributes=True):
        result = reference.run(arguments, tracer)
    return tracer.finish(result)


def _multiplies(name: str) -> bool:
    return name.startswith("conv") or name in _MULTIPLYING


def _has_outputs_last(name: str, view: Any, is_last: bool) -> bool:
    """In the weight's memory. ``is_last``: it is the product's last operand."""
    outputs = -1 if name != "linear" and is_last != (name == "rmatmul") else -2
    return bool(view.stride()[outputs] == 1 and view.shape[outputs] > 1)


def _of_experts(
    name: str, sample: Entry, role: Role | None, view: Any, is_last: bool, result: Any
) -> tuple[Term, Shape, bool]:
    """As `_Tracer._term`, for an operator that may have one expert's weight, some, or all."""
    term, shape = Term(sample.name), sample.shape
    if role != "matrix" or len(shape) != 2 or view.ndim < 2:
        return term, shape, True
    oriented = name in PRODUCTS | _GROUPED | {"linear"}
    is_turned = result.shape[-1:] == shape[1:] != shape[:1]
    if _has_outputs_last(name, view, is_last) if oriented else is_turned:
        return term.then(Transpose()), shape[::-1], oriented
    return term, shape, oriented


class _Tracer:
    def __init__(
        self, reference: TorchAdapter, padding: Padding, arguments: Arguments, experts: Side
    ) -> None:
        self._crews = experts.crews
        self._shared: dict[Term, Use] = {}
        self._given = trees.leaves(arguments, reference.tensor_type)
        self._reference = reference
        self._padding = padding
        self._survey = Survey()
        self._flows: dict[int, tuple[weakref.ref[Any], Flow]] = {}
        self._open: list[tuple[list[Activation], dict[Term, Use]]] = []
        self._slices: dict[Use, Slices] = {}
        self._attention = AttentionWatcher(self._survey)
        self._activations_by_kind: dict[tuple[int, Shape], list[Activation]] = defaultdict(list)
        self._valued = 0
        for entry, tensor in reference.entries.items():
            self._set(tensor, Flow(weight=experts.sample(entry)))

    def enter(self, node: Node, arguments: Arguments) -> Arguments:
        with self._reference.unheard():
            given = self._tensors(arguments) if node.weights or node.weighted_below else []
            self._open.append((self._activations(given), {}))
        return arguments

    def leave(self, node: Node, result: Any) -> Any:
        self._open.pop()
        return result

    def abandon(self) -> None:
        self._open.pop()

    def operator(self, name: str, arguments: list[Any], result: Any) -> None:
        results = self._tensors(arguments[0] if name == "setitem" else result)
        if not results or not self._open:
            return
        tensors = self._tensors(arguments)[: 1 if name in _LIKE else None]
        flows = [self._flow(tensor) for tensor in tensors]
        if flows and flows[0].weight and (len(flows) == 1 or self._picks_experts(tensors)):
            for tensor in results:
                self._set(tensor, flows[0])
            return
        flow = Flow(
            union(flow.upstream for flow in flows),
            union(flow.nearest for flow in flows),
            flows[0].origin if len(flows) == 1 else None,
            max((flow.head for flow in flows), default=0),
            union(flow.behind for flow in flows),
            bool(flows) and all(flow.weight or flow.is_static for flow in flows),
        )
        computed = {} if flow.is_static or not _multiplies(name) else self._computed(tensors)
        if computed or any(flow.weight for flow in flows):
            self._use(name, tensors, flow, results[0], computed)
        self._attention.operator(name, tensors, flows, flow)
        for tensor in results:
            if flow.origin and len(flows) == 1:
                self._watch_reshaping(name, tensor, *flow.origin)
            moved = len(tensors) == 1 and (
                (name in _COPYING and tensor.dtype == tensors[0].dtype)
                or self._reference.rearranges(tensors[0], tensor)
            )
            if tensor.is_floating_point() and tensor.numel() > 1 and flow.upstream and not moved:
                moments = Moments.of(self._reference.to_numpy(tensor))
                scored = flow.nearest * bool(flow.head)
                landmark = Landmark(moments, flow.upstream, flow.behind, scored)
                self._survey.add(tensor.numel(), landmark)
            self._set(tensor, replace(flow))

    def finish(self, result: Any) -> Survey:
        for slot, tensor in trees.leaves(result, self._reference.tensor_type):
            self._valued |= self._flow(tensor).nearest
            self._survey.outputs += [
                (slot and slot[-1], found) for found in self._activations([tensor])
            ]
        count = 0
        for use in self._survey.uses:
            valued = bool(use.bit & self._valued)
            parts = self._slices[use].parts() if use in self._slices else []
            if parts and use.attention and not valued:
                rows = use.shape[0] * parts[0].span // parts[0].of
                if parts[0].groups != 1 or rows % use.attention.head:
                    parts = []  # the halves of each head, which rotary positions turn
            for given in use.inputs if use.attention and use.role != "matrix" else ():
                given.turns = True
            use.groups = parts[0].groups if parts else 1
            cuts = [
                (use.term.then(part), (use.shape[0] * part.span // part.of, *use.shape[1:]))
                for part in parts
            ] or [(use.term, use.shape)]
            for place, (term, shape) in enumerate(cuts):
                turns = bool(use.attention) and not (valued and place == len(cuts) - 1)
                use.pieces.append(Piece(use, term, shape, 1 << count, place, turns))
                count += 1
        return self._survey

    def _picks_experts(self, tensors: list[Any]) -> bool:
        """Whether the operator only indexes a stack."""
        entry = self._flow(tensors[0]).weight
        is_stack = entry and entry.name in self._crews and self._crews[entry.name].is_stack
        return bool(is_stack) and not any(t.is_floating_point() for t in tensors[1:])

    def _learnt_input(self, name: str, tensors: list[Any]) -> Any | None:
        """A layer's input that is made of weights alone, such as a whole table or latents."""
        if not (name.startswith("conv") or name in _LAYERS):
            return None
        given, *own = (self._flow(tensor).weight for tensor in tensors)
        owners = {entry.owners[0] for entry in own if entry}
        return tensors[0] if owners and not (given and given.owners[0] in owners) else None

    def _computed(self, tensors: list[Any]) -> dict[Use, Any]:
        """The matrices that were made of several weights, by the weight that gave its shape."""
        found = {}
        for tensor in tensors:
            flow = self._flow(tensor)
            uses = self._survey.uses_in(flow.upstream * (flow.is_static and tensor.ndim > 1))
            if alike := [use for use in uses if use.entry.shape == tuple(tensor.shape)]:
                found[max(alike, key=lambda use: use.entry.trainable)] = tensor
        return found

    def _promote(self, matrix: Use, tensor: Any, upstream: int, inputs: list[Activation]) -> None:
        """What a computed matrix is made of acts here, and not where it was put together."""
        for use in self._survey.uses_in(self._flow(tensor).upstream):
            if not use.inputs:
                use.upstream |= upstream & ~self._flow(tensor).upstream
                use.inputs, use.oriented = inputs, False
                is_gain = use.entry.trainable and len(squeezed(use.shape)) < 2
                use.role = "matrix" if use is matrix else "gain" if is_gain else use.role

    def _use(
        self, name: str, tensors: list[Any], flow: Flow, result: Any, computed: dict[Use, Any]
    ) -> None:
        weights = [(tensor, entry) for tensor in tensors if (entry := self._flow(tensor).weight)]
        made_up = set(map(id, computed.values()))
        others = [t for t in tensors if not self._flow(t).weight and id(t) not in made_up]
        upstream = union(self._flow(tensor).upstream for tensor in others)
        for slot, ids in self._given if name == "embedding" and others else ():
            if self._reference.place_in(others[0], ids):
                self._survey.tables[slot] = weights[0][1].shape[0]
        convolves, multiplies = name.startswith("conv"), _multiplies(name)
        is_shared = bool(weights) and all(entry.name in self._crews for _, entry in weights)
        has_inputs = not (flow.is_static or is_shared)
        inputs = self._activations(others) if has_inputs else []
        learnt = self._learnt_input(name, tensors) if flow.is_static and not is_shared else None
        if learnt is not None:
            inputs = [self._kept(self._reference.to_numpy(learnt), upstream)]
        for activation in inputs if convolves or name == "batch_norm" else ():
            activation.channels_last = False
        for given, _ in reversed(self._open) if has_inputs else ():
            if len(given) == 1 and given[0].upstream == upstream and given[0] not in inputs:
                inputs.append(given[0])
        uses = list(computed)
        for matrix, tensor in computed.items():
            self._promote(matrix, tensor, upstream, inputs)
        for tensor, entry in weights:
            if entry.name in self._crews:
                role = self._role(name, entry, is_wide(entry) and multiplies, uses)
                is_last = tensor is tensors[-1] or name in _GROUPED
                term, shape, oriented = _of_experts(name, entry, role, tensor, is_last, result)
                made = self._shared
                if term in made and made[term].bit & upstream and not is_named_expert(entry):
                    self._survey.serial.add(entry.name)
            else:
                role = self._role(name, entry, tensor.ndim > 1 and multiplies, uses)
                role = "table" if tensor is learnt and is_wide(entry) else role
                term, shape, oriented = self._term(name, entry, role, tensor, tensor is tensors[-1])
                made = self._open[-1][1]
            if term not in made:
                bit = 1 << len(self._survey.uses)
                own = [] if tensor is learnt else inputs
                made[term] = Use(entry, term, shape, role, bit, upstream, own, oriented)
                made[term].is_shared = made is self._shared
                self._survey.uses.append(made[term])
            uses.append(made[term])
        bits = union(use.bit for use in uses)
        matrices = [use for use in uses if use.role == "matrix"]
        flow.behind |= upstream * bool(matrices)
        flow.upstream |= bits
        if matrices:
            self._valued |= flow.nearest
            flow.nearest, flow.head = union(use.bit for use in matrices), 0
        elif name in _ADDING and others and (origin := self._flow(others[0]).origin):
            matrices = (
                [origin[0]] if origin[1] is others[0] or (is_shared and origin[0].is_shared) else []
            )
        biases = [use for use in uses if use.role == "bias"]
        for matrix, bias in zip(matrices, biases, strict=False):
            if squeezed(bias.shape) == squeezed(matrix.shape[:1]):
                is_cut = any(isinstance(step, Part) for step in matrix.term.steps)
                whole = Term(bias.entry.name) if is_cut else bias.term
                self._survey.biases[matrix.entry.name] = whole
                bias.follows = True
        flow.nearest |= union(use.bit for use in uses if not use.follows)
        is_column = is_shared and result.ndim > 2 and result.shape[-1] == 1
        axis = 1 if convolves else -2 if is_column else -1
        if len(matrices) == 1 and result.ndim and result.shape[axis] == matrices[0].shape[0]:
            flow.origin = (matrices[0], result, axis)

    @staticmethod
    def _role(name: str, entry: Entry, multiplies: bool, earlier: list[Use]) -> Role | None:
        if multiplies:
            return "matrix"
        if len(squeezed(entry.shape)) > 1 and name not in _ROWS_OUT and "norm" not in name:
            return "table"
        if name in _ADDING or any(use.role in ("matrix", "gain") for use in earlier):
            return vector_role(entry.name) if "norm" in name else "bias"
        if name in SCALING:
            return "gain"
        return vector_role(entry.name) or (
            "gain" if "norm" in name else "bias" if name in PRODUCTS else None
        )

    def _term(
        self, name: str, entry: Entry, role: Role | None, view: Any, is_last: bool
    ) -> tuple[Term, Shape, bool]:
        """The rows that the operator got, with outputs first, and whether that much is sure."""
        term, shape = Term(entry.name), entry.shape
        place = self._reference.place_in(view, self._reference.entries[entry])
        if not place or not shape or role not in ("matrix", "bias"):
            return term, shape, role != "matrix" or name not in PRODUCTS | _UNORIENTED
        offset, strides = place
        row = entry.size // shape[0]
        extent = 1 + sum((n - 1) * stride for n, stride in zip(view.shape, strides, strict=True))
        if extent == view.numel() < entry.size and not (offset % row or extent % row):
            start, rows = offset // row, extent // row
            unit = math.gcd(start, rows, shape[0])
            term, shape = (
                term.then(Part(start // unit, shape[0] // unit, rows // unit)),
                (rows, *shape[1:]),
            )
            if rows == 1 and len(shape) > view.ndim:
                term, shape = term.then(Squeeze((0,))), shape[1:]
        if role == "matrix" and len(shape) == 2 and name in PRODUCTS | {"linear"}:
            is_turned = _has_outputs_last(name, view, is_last)
            return (term.then(Transpose()), shape[::-1], True) if is_turned else (term, shape, True)
        return term, shape, name not in _UNORIENTED

    def _watch_reshaping(self, name: str, tensor: Any, use: Use, whole: Any, axis: int) -> None:
        if name in _SLICING and whole.numel():
            if use not in self._slices:
                self._slices[use] = Slices.of(self._reference.to_numpy(whole), axis)
            self._slices[use].add(self._reference.to_numpy(tensor))
        elif tensor.ndim > 2 and tensor.numel() == whole.numel() and tensor.shape[-1]:
            use.lengths |= {*tensor.shape[2:], use.shape[0] // tensor.shape[-1]}

    def _activations(self, tensors: list[Any]) -> list[Activation]:
        found = []
        for tensor in tensors:
            flow = self._flow(tensor)
            if not flow.activation and not flow.weight and tensor.is_floating_point():
                array = self._reference.to_numpy(tensor)
                if array.size and not is_mask(array):
                    flow.activation = self._kept(array, flow.upstream)
                    self._set(tensor, flow)
            found += [flow.activation] if flow.activation else []
        return found

    def _kept(self, array: Array, upstream: int) -> Activation:
        """Once for branches that each flatten, cast or detach the same tensor."""
        alike = self._activations_by_kind[upstream, array.shape]
        for known in alike[-_MOST_ALIKE:]:
            if known.array.flat[-1] == array.flat[-1] and np.array_equal(known.array, array):
                return known
        alike.append(Activation(array.copy(), self._padding.hidden(array.shape), upstream))
        return alike[-1]

    def _tensors(self, tree: Any) -> list[Any]:
        return [tensor for _, tensor in trees.leaves(tree, self._reference.tensor_type)]

    def _flow(self, tensor: Any) -> Flow:
        known, flow = self._flows.get(id(tensor), (None, None))
        return flow if flow and known and known() is tensor else Flow()

    def _set(self, tensor: Any, flow: Flow) -> None:
        key = id(tensor)
        self._flows[key] = (weakref.ref(tensor, lambda _: self._flows.pop(key, None)), flow)
