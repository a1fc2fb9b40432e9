"""From the graph of one run to a term that holds for any batch size and K."""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple, NoReturn

import numpy as np

from approx.backends.validation import Floats
from approx.graph.composites import ELEMENTWISE_COMPOSITES
from approx.graph.dtypes import is_float_dtype
from approx.graph.indexing import enumerate_elements
from approx.graph.nodes import Node, sort_topologically
from approx.graph.primitives import ELEMENTWISE_ARITIES, slice_axis
from approx.interpreters.floats import evaluate_floats
from approx.interpreters.source_code import Library, can_format
from approx.repair.layouts import (
    AxisLayout,
    UnsupportedError,
    align_layouts,
    expand_key,
    index_layout,
    make_natural_layout,
    materialize_layout,
    move_axes,
    reshape_layout,
)
from approx.repair.lengths import LengthAnalysis
from approx.repair.patterns import PI, instantiate_pattern, parse_pattern
from approx.repair.terms import (
    AXIS_OPS,
    CONDITION_OPS,
    REDUCTIONS,
    Term,
    as_term,
    intern_term,
    make_size,
    make_term,
)

MAX_LITERAL_SIZE = 64
SPELLINGS = {
    "entr": "-xlogy(a, a)",
    "rel_entr": "xlogy(a, a / where(a == 0, 1, b))",
    "betaln": "gammaln(a) + gammaln(b) - gammaln(a + b)",
    "multiply_no_nan": "where(a == 0, 0, a * b)",
}
"""Operations that are written in terms of others, for which there are rules."""
PART_COMBINERS = {"reduce_sum": "add", "mean": "add", "reduce_all": "logical_and"}
TYPE_PRESERVING_OPS = ("select", "index", "transpose")


class Stack(NamedTuple):
    """A concatenation of single columns, which are kept apart for as long as possible."""

    parts: list[AxisLayout]
    axis: int


class Lifter:
    """Converts the nodes of one trace, each when it is first needed.

    On a vector, `x.sum()` and `x.sum(-1)` have one graph; `reduces_last_axis` chooses the second.
    """

    def __init__(self, lengths: LengthAnalysis, library: Library, reduces_last_axis: bool) -> None:
        self.reduces_last_axis = reduces_last_axis
        self.lengths, self.library, self.graph = lengths, library, lengths.trace.graph
        self.parameters = {
            x: intern_term("parameter", (), x.attributes["name"], x.shape)
            for x in self.graph.parameters
        }
        floats = [x.attributes["name"] for x in self.parameters if is_float_dtype(x.dtype)]
        self.float_type = floats[0] if floats else "float64"
        self.integers = {term for x, term in self.parameters.items() if not is_float_dtype(x.dtype)}
        self.lifted: dict[Node, AxisLayout | Stack] = {}

    def get_size(self, length: int) -> Term:
        return make_size(self.parameters.values(), length) or as_term(length)

    def lift_value(self, node: Node) -> AxisLayout | Stack:
        if node not in self.lifted:
            self.lifted[node] = self._convert_node(node)
        return self.lifted[node]

    def lift_layout(self, node: Node) -> AxisLayout:
        value = self.lift_value(node)
        return self._concatenate_parts(node, value) if isinstance(value, Stack) else value

    def lift_array(self, node: Node) -> Term:
        """A term of the node's own shape."""
        return materialize_layout(self.lift_layout(node), node.shape)

    def _concatenate_parts(self, node: Node, stack: Stack) -> AxisLayout:
        shape = list(node.shape)
        shape[stack.axis] = 1
        parts = [materialize_layout(x, tuple(shape)) for x in stack.parts]
        term = make_term("concatenate", *parts, attribute=(stack.axis,), shape=node.shape)
        return make_natural_layout(term)

    def _convert_node(self, node: Node) -> AxisLayout | Stack:
        op, inputs = node.op, node.inputs
        if op == "equal" and self._is_one_hot(*inputs):
            operands = self.lift_array(inputs[0]), self.get_size(node.shape[-1])
            return make_natural_layout(make_term("one_hot", *operands, shape=node.shape))
        if op in ELEMENTWISE_ARITIES or op in ELEMENTWISE_COMPOSITES:
            return self._convert_elementwise(node)
        if op in AXIS_OPS and not node.attributes.get("descending"):
            return self._convert_reduction(node)
        match op:
            case "parameter":
                return make_natural_layout(self.parameters[node])
            case "constant":
                return make_natural_layout(self._convert_constant(node))
            case "pi":
                return AxisLayout(as_term(PI), ())
            case "reshape":
                return reshape_layout(self.lift_layout(inputs[0]), inputs[0].shape, node.shape)
            case "broadcast":
                term, axes = self.lift_layout(inputs[0])
                return AxisLayout(term, (None,) * (node.ndim - len(axes)) + axes)
            case "index":
                return self._convert_index(node)
            case "concatenate" if node.shape[node.attributes["axis"]] == len(inputs):
                return Stack(list(map(self.lift_layout, inputs)), node.attributes["axis"])
            case "concatenate" | "dot" | "transpose":
                axes = node.attributes.get("permutation") or (node.attributes.get("axis"),)
                arrays = map(self.lift_array, inputs)
                return make_natural_layout(make_term(op, *arrays, attribute=axes, shape=node.shape))
            case "take_along_axis":
                axis = node.attributes["axis"] % node.ndim - node.ndim
                arrays = map(self.lift_array, inputs)
                term = make_term(op, *arrays, attribute=(axis,), shape=node.shape)
                return make_natural_layout(term)
            case "gather" | "scatter" if layout := self._recognize_indexing(node):
                return layout
        return self._lift_definition(node)

    def _lift_definition(self, node: Node) -> AxisLayout | Stack:
        if node.definition is None:
            _raise_unsupported(node)
        return self.lift_value(node.definition)

    def _convert_constant(self, node: Node) -> Term:
        value = node.attributes["value"]
        if term := self.lengths.generalize_constant(node, self.get_size):
            return term
        if value.size == 1:
            # JAX has rounded each literal already, and rounds the shortest decimal alike.
            is_rounded = self.library == "jax" and value.dtype == np.float32
            number = float(str(value.flat[0]) if is_rounded else value.item())
            return (
                intern_term("constant", (), math.nan, ()) if number != number else as_term(number)
            )
        if value.size > MAX_LITERAL_SIZE or not np.isfinite(value).all():
            raise UnsupportedError(
                f"{node.source_location}: a constant has shape {value.shape}; expected at most "
                f"{MAX_LITERAL_SIZE} finite elements. Pass it as an argument"
            )
        literal = make_term("array", attribute=_to_tuples(value.astype(float)), shape=value.shape)
        return make_term("cast", literal, attribute=self.float_type)

    def _is_float(self, term: Term) -> bool:
        if term.op in TYPE_PRESERVING_OPS:
            return all(map(self._is_float, term.inputs[term.op == "select" :]))
        return not (term in self.integers or term.op in CONDITION_OPS)

    def _to_float(self, term: Term) -> Term:
        return term if self._is_float(term) else make_term("cast", term, attribute=self.float_type)

    def _make_elementwise(self, node: Node, operands: list[Term]) -> Term:
        op = node.op
        if op == "cast":
            return self._to_float(operands[0]) if is_float_dtype(node.dtype) else operands[0]
        if op == "select":
            condition, a, b = operands
            if not self._is_condition(condition):
                condition = make_term("not_equal", condition, 0)
            if not (a.is_array or b.is_array):
                return make_term(op, condition, self._to_float(condition) * a, b)
            if is_float_dtype(node.dtype):
                a, b = self._to_float(a), self._to_float(b)
            return make_term(op, condition, a, b)
        if op.startswith("logical") and (constants := [x for x in operands if not x.is_array]):
            is_absorbing = bool(constants[0].number) == (op == "logical_or")
            if len(constants) < len(operands):
                return constants[0] if is_absorbing else next(x for x in operands if x.is_array)
        if op not in CONDITION_OPS:
            operands = list(map(self._to_float, operands))
        if op in SPELLINGS:
            bindings = dict(zip("ab", operands, strict=False))
            return instantiate_pattern(parse_pattern(SPELLINGS[op]), bindings)
        return make_term(op, *operands)

    def _is_condition(self, term: Term) -> bool:
        if term.op == "index":
            return self._is_condition(term.inputs[0])
        return term.op in CONDITION_OPS or term.number is not None

    def _convert_elementwise(self, node: Node) -> AxisLayout | Stack:
        if node.op == "with_gradient_of" and not node.inputs[1].is_varying:
            return self.lift_value(node.inputs[0])
        if not (can_format(node.op, self.library) or node.op in SPELLINGS):
            return self._lift_definition(node)

        def combine_operands(layouts: list[AxisLayout]) -> AxisLayout:
            terms, axes = align_layouts(layouts, node.shape)
            term = self._make_elementwise(node, terms)
            return AxisLayout(
                term, tuple(x if x and term.varies_along([x]) else None for x in axes)
            )

        values = list(map(self.lift_value, node.inputs))
        if stack := next((x for x in values if isinstance(x, Stack)), None):
            columns = [_split_columns(x, stack) for x in values]
            if all(columns):
                return Stack(
                    [combine_operands(list(x)) for x in zip(*columns, strict=True)], stack.axis
                )
        return combine_operands(list(map(self.lift_layout, node.inputs)))

    def _convert_index(self, node: Node) -> AxisLayout:
        (operand,), value = node.inputs, self.lift_value(node.inputs[0])
        key = expand_key(node.attributes["key"], operand.ndim)
        if (
            isinstance(value, Stack)
            and None not in key
            and isinstance(index := key[value.axis], int)
        ):
            return index_layout(value.parts[index], key)
        return index_layout(self.lift_layout(operand), key)

    def _convert_reduction(self, node: Node) -> AxisLayout:
        op, (operand,) = node.op, node.inputs
        axes = node.attributes.get("axes", (node.attributes.get("axis"),))
        axes = tuple(axis % operand.ndim - operand.ndim for axis in axes)
        value, kept_shape = self.lift_value(operand), list(operand.shape)
        for axis in axes if op in REDUCTIONS else ():
            kept_shape[axis] = 1
        if isinstance(value, Stack) and axes == (value.axis,) and op in PART_COMBINERS:
            terms, term_axes = align_layouts(value.parts, tuple(kept_shape))
            term = functools.reduce(functools.partial(make_term, PART_COMBINERS[op]), terms)
            layout = AxisLayout(term / len(terms) if op == "mean" else term, term_axes)
            return reshape_layout(layout, tuple(kept_shape), node.shape)
        term, term_axes = self.lift_layout(operand)
        term = term if op in CONDITION_OPS else self._to_float(term)
        varying = tuple(filter(None, (term_axes[axis] for axis in axes)))
        repeats = [operand.shape[x] for x in axes if operand.shape[x] > 1 and not term_axes[x]]
        is_idempotent = op in ("mean", "reduce_max", "reduce_min", "reduce_all", "reduce_any")
        if not is_idempotent and op != "reduce_sum" and (repeats or not varying):
            _raise_unsupported(node)
        if varying:
            has_axes = node.shape or (self.reduces_last_axis and operand.ndim == 1)
            term = make_term(op, term, attribute=varying if has_axes else None)
        if op == "reduce_sum":
            term = math.prod(map(self.get_size, repeats), start=term)
        kept_axes = tuple(x if n > 1 else None for x, n in zip(term_axes, kept_shape, strict=True))
        return reshape_layout(AxisLayout(term, kept_axes), tuple(kept_shape), node.shape)

    def _evaluate_node(self, node: Node) -> Floats:
        return evaluate_floats(self.graph.with_outputs([node]), self.lengths.trace.inputs)[0]

    def _is_one_hot(self, labels: Node, classes: Node) -> bool:
        """Whether they are `labels[..., None]` and `arange(K)`."""
        if labels.shape[-1:] != (1,) or not labels.is_varying or classes.is_varying:
            return False
        is_row = classes.size > 1 and classes.shape[-1] == classes.size
        return is_row and bool((self._evaluate_node(classes) == np.arange(classes.size)).all())

    def _recognize_indexing(self, node: Node) -> AxisLayout | None:
        """A copy, a column, a one-hot encoding or the labelled class, by its traced values."""
        source, index_node = node.inputs[:2]
        indices = self._evaluate_node(index_node).ravel()
        if node.op == "gather" and not index_node.is_varying:
            return self._recognize_copy(node, source, indices)
        used = [x for x in sort_topologically([index_node]) if x.op == "parameter"]
        if len(used) != 1 or used[0].ndim != 1 or is_float_dtype(used[0].dtype):
            return None
        labels, row_count = self._evaluate_node(used[0]), used[0].size
        column = move_axes(make_natural_layout(self.parameters[used[0]]), (-2,))
        shape = (row_count, class_count := node.size // row_count)
        if all(x is used[0] for x in sort_topologically([node]) if x.op == "parameter"):
            one_hot = np.eye(class_count)[labels.astype(np.int64) % class_count]
            if np.array_equal(self._evaluate_node(node).ravel(), one_hot.ravel()):
                term = make_term("one_hot", column, self.get_size(class_count), shape=shape)
                return reshape_layout(AxisLayout(term, (-2, -1)), shape, node.shape)
        elif node.op == "gather" and source.ndim == 2:
            labelled = np.arange(row_count) * source.shape[1] + labels
            if np.array_equal(indices, labelled):
                array = self.lift_array(source)
                term = make_term("take_along_axis", array, column, attribute=(-1,), shape=shape)
                return reshape_layout(make_natural_layout(term), shape, node.shape)
        return None

    def _recognize_copy(self, node: Node, source: Node, indices: Floats) -> AxisLayout | None:
        start = 0
        for part in source.inputs if source.op == "concatenate" and source.ndim == 1 else [source]:
            if np.array_equal(indices, np.arange(start, start + part.size)):
                part = part.inputs[0] if part.op == "reshape" else part
                return reshape_layout(self.lift_layout(part), part.shape, node.shape)
            start += part.size
        source = source.inputs[0] if source.op == "reshape" else source
        numbered = enumerate_elements(source.shape)
        for axis, position in enumerate(np.unravel_index(int(indices[0]), source.shape)):
            column = slice_axis(source, axis, int(position))
            if np.array_equal(indices, numbered.take(position, axis).ravel()):
                return reshape_layout(self.lift_layout(column), column.shape, node.shape)
        return None


def _split_columns(value: AxisLayout | Stack, stack: Stack) -> list[AxisLayout]:
    """The operand of each part of `stack`; empty if the value is not made of the same columns."""
    if isinstance(value, Stack):
        return value.parts if value.axis == stack.axis else []
    is_varying = -stack.axis <= len(value.axes) and value.axes[stack.axis]
    return [] if is_varying else [value] * len(stack.parts)


def _raise_unsupported(node: Node) -> NoReturn:
    location = node.source_location
    raise UnsupportedError(f"{location}: no source can be written for {location.operation}")


def _to_tuples(array: Floats) -> Hashable:
    return tuple(map(_to_tuples, array)) if array.ndim else float(array)
