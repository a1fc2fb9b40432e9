"""The true values of a graph on a sample, and how they respond to its inputs and constants.

Values are matrices with a row for each case and a column for each element of the outputs. A case is
one row of the sample if the function is rowwise, and otherwise the whole sample.
"""

import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from approx.backends.validation import Floats
from approx.graph.composites import isinf, sign, substitute
from approx.graph.dtypes import is_float_dtype
from approx.graph.nodes import Graph, Node, RealArray, TraceError, as_node
from approx.graph.primitives import equal, reduce_sum, select, with_gradient_of
from approx.interpreters.demand import Mask
from approx.interpreters.derivatives import differentiate
from approx.interpreters.error_bounds import Bounded, evaluate_with_error_bounds
from approx.interpreters.exact import ExactValues, evaluate_exact

MASK_LOGIT, LIMIT_EXPONENT = 1e4, -1200
"""A limit is taken with this in place of infinity, and at a distance of 2 to this power."""
LIMIT_RTOL = 1e-10
"""The values from different directions must agree this closely to count as one limit."""
MAX_CONSTANT_GROUPS = 8
KERNEL_RTOL, KERNEL_STEP = 1e-10, 1e-6
"""The documented accuracy of `approx.logistic`, and the relative step of its forward difference."""
_derivative_graphs: weakref.WeakKeyDictionary[Graph, Graph | None] = weakref.WeakKeyDictionary()


def stack_columns[T: np.generic](arrays: Sequence[NDArray[T]], case_count: int) -> NDArray[T]:
    return np.hstack([np.reshape(x, (case_count, np.size(x) // case_count)) for x in arrays])


@dataclass(frozen=True)
class GraphEvaluation:
    """Values are computed to within `atol + rtol·|value|`."""

    graph: Graph
    inputs: Sequence[RealArray]
    case_count: int
    rtol: float
    atol: float

    def split_columns[T: np.generic](self, matrix: NDArray[T]) -> list[NDArray[T]]:
        outputs = self.graph.outputs
        ends = np.cumsum([x.size // self.case_count for x in outputs])[:-1]
        parts = np.split(matrix, ends, axis=1)
        return [part.reshape(x.shape) for part, x in zip(parts, outputs, strict=True)]

    def compute_values(self, mask: Mask | None = None, atol: Floats | None = None) -> ExactValues:
        outputs = evaluate_exact(
            self.graph,
            self.inputs,
            self.rtol,
            self.atol if atol is None else self.split_columns(atol),
            None if mask is None else self.split_columns(mask),
        )
        return ExactValues(*(stack_columns(x, self.case_count) for x in zip(*outputs, strict=True)))

    def substitute(self, replacements: Mapping[Node, Node]) -> GraphEvaluation:
        outputs = substitute(self.graph.outputs, replacements)
        return replace(self, graph=self.graph.with_outputs(outputs))

    @np.errstate(all="ignore")
    def run_kernels(self) -> GraphEvaluation:
        """Replace each of our quadratures by its result at the true values of its operands.

        The result is a constant with a known error, and has the gradient of a forward difference.
        """
        node = next((x for x in self.graph.nodes if "kernel" in x.attributes), None)
        if node is None:
            return self
        exact = evaluate_exact(self.graph.with_outputs(node.inputs), self.inputs)
        operands, kernel = [x.values for x in exact], node.attributes["kernel"]
        (values,), tangent = kernel(*operands), as_node(0.0)
        for index, (operand, x) in enumerate(zip(node.inputs, operands, strict=True)):
            (moved,) = kernel(*operands[:index], x * (1 + KERNEL_STEP), *operands[index + 1 :])
            tangent += operand * np.nan_to_num((moved - values) / (x * KERNEL_STEP))
        attributes = {"value": np.asarray(values), "relative_error": KERNEL_RTOL}
        constant = Node("constant", (), attributes, node.shape, node.dtype)
        return self.substitute({node: with_gradient_of(constant, tangent)}).run_kernels()

    def normalize_probabilities(self, is_probability: Sequence[bool]) -> GraphEvaluation:
        """Rounded probabilities do not sum to exactly 1, which an identity may rely on."""
        pairs = zip(self.graph.parameters, is_probability, strict=True)
        return self.substitute(
            {x: x / reduce_sum(x, -1, True) for x, selected in pairs if selected}
        )

    def compute_limits(self, mask: Mask) -> Floats:
        """The values next to the inputs, for indeterminate forms such as 0·ln 0 and 0/0.

        They are NaN where the function has no value there either.
        """
        limits = np.full(mask.shape, np.nan)
        for nearby in self._list_neighbours():
            limits[mask] = nearby.compute_values(mask).values[mask]
            if not (mask := mask & np.isnan(limits)).any():
                break
        return limits

    def compute_unique_limits(self, mask: Mask) -> Floats:
        """The finite limits that do not depend on the direction, and NaN for the others."""
        if not (mask.any() and all(np.isfinite(x).all() for x in self.inputs)):
            return np.full(mask.shape, np.nan)
        neighbours = replace(self, rtol=LIMIT_RTOL / 100, atol=0.0)._list_neighbours()
        values = np.array([x.compute_values(mask).values for x in neighbours])
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        is_unique = (np.isfinite(values).sum(0) > 1) & (high - low <= LIMIT_RTOL * abs(low))
        return np.where(mask & is_unique & np.isfinite(high), low, np.nan)

    def compare_nearby_signs(self, mask: Mask, values: Floats) -> Floats:
        """1 where a result has the sign of `values` on some side, and −1 where it has on none.

        NaN if no side is finite. Exact arithmetic has no −0, so the sign at a pole means nothing.
        """
        if not mask.any():
            return np.full(mask.shape, np.nan)
        signs = (select(isinf(x), math.nan, sign(x)) for x in self.graph.outputs)
        neighbours = replace(self, graph=self.graph.with_outputs(signs))._list_neighbours()
        agreements = np.array([x.compute_values(mask).values * np.sign(values) for x in neighbours])
        return np.where(mask, np.fmax.reduce(agreements), np.nan)

    def _list_neighbours(self) -> Iterator[GraphEvaluation]:
        """With only the zeros moved; then all inputs, in two opposite directions and a third."""
        distance = as_node(2) ** LIMIT_EXPONENT
        inputs = [
            np.nan_to_num(x, nan=np.nan, posinf=MASK_LOGIT, neginf=-MASK_LOGIT) for x in self.inputs
        ]
        variables = [x for x in self.graph.parameters if is_float_dtype(x.dtype)]
        for shift, scale, seed in ((1, 0, 0), (1, -1, 1), (-1, 1, 1), (1, 1, 2)):
            generator = np.random.default_rng(seed)
            replacements = {
                x: x
                + (shift * equal(x, 0) + scale * x) * generator.uniform(1, 2, x.shape) * distance
                for x in variables
            }
            yield replace(self.substitute(replacements), inputs=inputs)

    def compute_sensitivities(self, mask: Mask, precision: Floats) -> Floats:
        """Σ |x ∂f/∂x| to within `precision`, for the one element f of each case in `mask`."""
        if self.graph not in _derivative_graphs:
            try:
                _derivative_graphs[self.graph] = self._build_sensitivity_graph()
            except TraceError:
                _derivative_graphs[self.graph] = None
        if (graph := _derivative_graphs[self.graph]) is None:
            return np.zeros(self.case_count)

        def repeat_by_case[T: np.generic](by_case: NDArray[T]) -> list[NDArray[T]]:
            return [
                np.repeat(by_case, x.size // len(by_case)).reshape(x.shape) for x in graph.outputs
            ]

        term_count = sum(x.size for x in graph.outputs) // self.case_count
        inputs = [*self.inputs, *self.split_columns(mask.astype(np.float64))]
        terms = evaluate_exact(
            graph, inputs, 1e-2, repeat_by_case(precision / term_count), repeat_by_case(mask.any(1))
        )
        magnitudes = stack_columns([abs(term.values) for term in terms], self.case_count)
        return np.nan_to_num(magnitudes, nan=0, posinf=0).sum(1) * mask.any(1)

    def _build_sensitivity_graph(self) -> Graph:
        derivative = differentiate(self.graph)
        pairs = zip(self.graph.parameters, derivative.outputs, strict=True)
        return derivative.with_outputs(x * gradient for x, gradient in pairs)

    def find_discontinuities(self, relative_size: float, zero_size: float) -> Mask:
        """The elements that a perturbation of the inputs moves by no known bound.

        They include each one for which it changes a decision.
        """
        inputs = [
            Bounded(np.asarray(x, float), self._compute_offsets(x, 1, relative_size, zero_size))
            for x in self.inputs
        ]
        errors = [x.error for x in evaluate_with_error_bounds(self.graph, inputs)]
        return stack_columns(errors, self.case_count) == np.inf

    @staticmethod
    def _compute_offsets(
        x: RealArray, signs: RealArray | int, relative_size: float, zero_size: float
    ) -> Floats:
        if x.dtype.kind != "f":
            return np.zeros(x.shape)
        magnitude = np.nan_to_num(np.abs(x, dtype=float), nan=0, posinf=0)
        return np.asarray(signs * np.where(x == 0, zero_size, relative_size * magnitude))

    def measure_response(
        self,
        values: Floats,
        mask: Mask,
        signs: Sequence[RealArray | int],
        sizes: tuple[float, float],
        precision: Floats,
    ) -> Floats:
        """How far the elements in `mask` move from `values`, when each input moves both ways."""
        response = np.zeros(mask.shape)
        for direction in (1, -1):
            pairs = zip(self.inputs, signs, strict=True)
            inputs = [
                _add_at_most(x, self._compute_offsets(x, direction * factors, *sizes))
                for x, factors in pairs
            ]
            moved = replace(self, inputs=inputs).compute_values(mask, precision).values
            response = np.fmax(response, np.nan_to_num(abs(moved - values), posinf=0))
        return np.where(mask, response, 0)

    def measure_constant_rounding(self, mask: Mask, precision: Floats) -> Floats:
        """How far the rounding of constants such as `math.log(2)` may have moved the values."""
        constants = [node for node, _, _ in self.graph.schedule if node.op == "constant"]
        errors = {node: error for node in constants if (error := _bound_constant_error(node)).any()}
        total = np.zeros(mask.shape)
        if not errors:
            return total
        # Equal constants were rounded alike.
        magnitudes = np.unique(
            np.concatenate([abs(x.attributes["value"][e > 0]) for x, e in errors.items()])
        )
        for group in range(min(len(magnitudes), MAX_CONSTANT_GROUPS)):
            members = magnitudes[group::MAX_CONSTANT_GROUPS]
            replacements = {
                node: node + node * (error * np.isin(abs(node.attributes["value"]), members))
                for node, error in errors.items()
            }
            moved = substitute(self.graph.outputs, replacements)
            differences = map(Node.__sub__, moved, self.graph.outputs, strict=False)
            evaluation = replace(self, graph=self.graph.with_outputs(differences), rtol=1e-2)
            total += np.nan_to_num(abs(evaluation.compute_values(mask, precision).values), posinf=0)
        return np.where(mask, total, 0)


def _add_at_most(x: RealArray, offsets: Floats) -> Floats:
    """`x + offsets`, rounded toward `x`, since an offset may be only a few ulps."""
    moved = x + offsets
    return np.where(abs(moved - x) > abs(offsets), np.nextafter(moved, x), moved)


def _bound_constant_error(node: Node) -> Floats:
    """Relative. A constant counts as rounded if it is no integer and uses most of its bits."""
    if "relative_error" in node.attributes or not is_float_dtype(node.dtype):
        return np.full(node.shape, node.attributes.get("relative_error", 0.0))
    values = node.attributes["value"].astype(np.float64)
    bit_count = 24 if node.dtype == "float32" else 53
    is_long = np.frexp(values)[0] * 2.0 ** (bit_count - 8) % 1 > 0
    return np.where(is_long & (values % 1 > 0), 2.0 ** (2 - bit_count), 0)
