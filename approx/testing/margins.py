"""How far a traced predicate is from being false, as a real number that a search can descend."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from approx.backends.validation import Floats
from approx.graph.dtypes import is_float_dtype
from approx.graph.nodes import Graph, Node, RealArray, make_parameter
from approx.graph.primitives import LAYOUT_OPS
from approx.interpreters.error_bounds import evaluate_with_error_bounds
from approx.interpreters.floats import evaluate_floats

COMPARISON_SYMBOLS = {"less": "<", "less_equal": "<=", "equal": "=="}
CONNECTIVES = {
    "logical_and": ("minimum", "maximum"),
    "logical_or": ("maximum", "minimum"),
    "reduce_min": ("reduce_min", "reduce_max"),
    "reduce_max": ("reduce_max", "reduce_min"),
}
"""What each does to margins, and what its negation does to those of the negated operands."""
MEASURE_COUNT = 3


class Condition(NamedTuple):
    """A boolean node that is no connective, and the value that helps the predicate to be true."""

    node: Node
    expected: bool

    @property
    def is_comparison(self) -> bool:
        return self.node.op in COMPARISON_SYMBOLS and any(
            is_float_dtype(x.dtype) for x in self.node.inputs
        )

    def compute_margin(self, left: Floats, right: Floats) -> Floats:
        gap = -abs(right - left) if self.node.op == "equal" else right - left
        return gap if self.expected else -gap


class Margins:
    """A predicate as "and" and "or" of conditions, which are the least and the largest margin.

    Attributes
    ----------
    logic
        From a margin for each condition to a margin for each output of the predicate.
    terms
        Three outputs for each condition: itself and the two sides of its comparison.
    """

    def __init__(self, graph: Graph, rtol: float, atol: float) -> None:
        self.rtol, self.atol = rtol, atol
        self._margins: dict[Condition, Node] = {}
        self.conditions: list[Condition] = []
        roots = [Condition(x, True) for x in graph.outputs]
        self.is_decided_by_python = not any(x.is_varying for x in graph.outputs)
        if self.is_decided_by_python:
            # Python code, such as `np.allclose` or `and`, has decided it from its guards.
            guards = (x for x in graph.guards if x.node.dtype == "bool" and x.value.size == 1)
            roots += [Condition(x.node, bool(x.value.item())) for x in guards]
        outputs = tuple(map(self._build_margin, roots))
        self.logic = Graph(tuple(self._margins[x] for x in self.conditions), outputs)
        self.terms = graph.with_outputs(
            node
            for x in self.conditions
            for node in (x.node, *(x.node.inputs if x.is_comparison else [x.node] * 2))
        )

    @np.errstate(all="ignore")
    def measure_rows(self, inputs: Sequence[RealArray], row_count: int) -> Floats:
        """For each row, its margin relative to its float64 error, to its operands, and absolute.

        The predicate is certainly true where the first is above 1.
        """
        terms, by_condition = evaluate_with_error_bounds(self.terms, inputs), []
        for condition, truth, left, right in zip(
            self.conditions, terms[::3], terms[1::3], terms[2::3], strict=True
        ):
            is_met = (truth.value != 0) == condition.expected
            decided = np.where(truth.error == 0, np.where(is_met, np.inf, -np.inf), 0)
            measures = np.array([decided] * MEASURE_COUNT)
            if condition.is_comparison:
                size = np.maximum(abs(left.value), abs(right.value))
                margin = (
                    condition.compute_margin(left.value, right.value) + self.atol + self.rtol * size
                )
                scaled = np.array([margin / (left.error + right.error), margin / size, margin])
                measures = np.where(np.isfinite(margin) & ~np.isnan(scaled), scaled, measures)
            by_condition.append(measures)
        result = np.empty((MEASURE_COUNT, row_count))
        for index, margins in enumerate(zip(*by_condition, strict=True)):
            # If the predicate reduces over the batch, its conditions still have rows.
            for candidates in (evaluate_floats(self.logic, margins), margins):
                if rows := [
                    x.reshape(row_count, -1) for x in candidates if x.shape[:1] == (row_count,)
                ]:
                    break
            result[index] = np.hstack(rows).min(1, initial=np.inf) if rows else 0
        return result

    @np.errstate(all="ignore")
    def is_excused(self, terms: Sequence[Floats], constant_rtol: float = 0.0) -> bool:
        """Whether the predicate is true once each comparison is given the tolerance.

        `constant_rtol` is added against a constant such as `np.log(2)`, which has been rounded.
        """
        signs = []
        for condition, truth, left, right in zip(
            self.conditions, terms[::3], terms[1::3], terms[2::3], strict=True
        ):
            is_met = (truth != 0) == condition.expected
            if condition.is_comparison:
                slack = self.atol + self.rtol * np.maximum(abs(left), abs(right))
                for node, value in zip(condition.node.inputs, (left, right), strict=True):
                    is_rounded = np.frexp(value)[0] * 2**12 % 1 != 0
                    slack = slack + constant_rtol * abs(value) * (
                        is_rounded & (not node.is_varying)
                    )
                is_within_slack = condition.compute_margin(left, right) >= -slack
                is_met |= is_within_slack & (slack > 0) & (slack < np.inf)
            signs.append(np.where(is_met, 1.0, -1.0))
        return all((x > 0).all() for x in evaluate_floats(self.logic, signs))

    def _build_margin(self, condition: Condition) -> Node:
        if condition not in self._margins:
            self._margins[condition] = self._translate_condition(condition)
        return self._margins[condition]

    def _translate_condition(self, condition: Condition) -> Node:
        node, expected = condition
        operands = [Condition(x, expected) for x in node.operands]
        if operands and all(x.node.dtype == "bool" for x in operands):
            if node.definition is not None or node.op == "cast":
                return self._build_margin(operands[0])
            if node.op == "logical_not":
                return self._build_margin(operands[0]._replace(expected=not expected))
            if node.op in CONNECTIVES or node.op in LAYOUT_OPS:
                op = CONNECTIVES.get(node.op, (node.op, node.op))[not expected]
                inputs = tuple(map(self._build_margin, operands))
                return replace(node, op=op, inputs=inputs, dtype="float64")
        self.conditions.append(condition)
        return make_parameter("margin", node.shape, "float64")
