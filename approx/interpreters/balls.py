"""The primitives on arrays of Arb balls, at one precision."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from flint import arb, arb_mat
from numpy.typing import NDArray

from approx.backends.validation import Floats
from approx.graph.indexing import Indices
from approx.graph.nodes import Graph, Node, RealArray, Shape
from approx.graph.primitives import ELEMENTWISE_ARITIES
from approx.interpreters.ball_arithmetic import (
    COMPILED_FUNCTIONS,
    DECISION_FUNCTIONS,
    INVALID,
    ONE,
    SCALAR_FUNCTIONS,
    UNRESOLVED,
    ZERO,
    BallArithmetic,
    Balls,
)
from approx.interpreters.deadline import check_deadline
from approx.interpreters.demand import Mask, propagate_demand
from approx.interpreters.evaluation import interpret
from approx.interpreters.floats import LAYOUT_RULES, apply_float_rule, to_indices

CHUNK_BIT_COUNT = 1 << 18
"""Elements times precision between two polls of the deadline."""
MIN_MATRIX_PRODUCT_SIZE = 1 << 12
MIN_RUN_SEARCH_SIZE = 128
"""From this size, a run of equal elements shares one ball, as in a row of equal α."""
SATURATING_OPS = ("tanh", "erf", "erfc", "expm1", "gammainc", "gammaincc", "betainc")
"""They approach an integer exponentially fast, with no small intermediate value to show it."""
STRICT_OPS = frozenset(
    {"add", "subtract", "multiply", "multiply_no_nan", "negative", "log", "sqrt"}
)
"""Their result is finite only if their operands are."""
IDENTITY_OPS = ("cast", "stop_gradient", "with_gradient_of")


def collect_array[T: np.generic](
    items: Iterable[object], shape: Shape, dtype: type[T]
) -> NDArray[T]:
    return np.fromiter(items, dtype, math.prod(shape)).reshape(shape)


def map_rows[T](function: Callable[[list[T]], list[T]], x: Balls, axis: int) -> Balls:
    """Apply `function` to each vector along `axis` of an object array."""
    rows = np.moveaxis(x, axis, -1)
    result = np.empty(rows.shape, object)
    for index in np.ndindex(rows.shape[:-1]):
        check_deadline()
        result[index] = function(rows[index].tolist())
    return np.moveaxis(result, -1, axis)


def _find_runs(columns: Sequence[NDArray[np.generic]]) -> tuple[Indices, Indices]:
    """The start and the length of each run of indices over which every column is constant."""
    is_start = np.ones(len(columns[0]) + 1, bool)
    is_start[1:-1] = functools.reduce(np.logical_or, (x[1:] != x[:-1] for x in columns))
    bounds = np.flatnonzero(is_start)
    return bounds[:-1], bounds[1:] - bounds[:-1]


def to_balls(array: RealArray | Balls, mask: Mask | None = None) -> Balls:
    """Exact balls for the elements that `mask` selects, and zeros for the others."""
    if array.dtype == object:
        return np.asarray(array, np.object_)
    if array.dtype.kind == "f" and array.itemsize > 8:
        array = array.astype(np.float64)
    if not array.ndim:
        return np.array(arb(array.item()), object)
    if mask is None and array.size < MIN_RUN_SEARCH_SIZE:
        return collect_array(map(arb, array.ravel().tolist()), array.shape, np.object_)
    if mask is None:
        starts, lengths = _find_runs([flat := array.ravel()])
        distinct = collect_array(map(arb, flat[starts].tolist()), starts.shape, np.object_)
        return distinct.repeat(lengths).reshape(array.shape)
    balls = np.full(array.shape, ZERO, object)
    balls[mask] = to_balls(array[mask])
    return balls


def to_floats(balls: Balls) -> Floats:
    """The float nearest to each midpoint; NaN for an unresolved ball."""
    values = (math.nan if x is UNRESOLVED else float(x) + 0.0 for x in balls.flat)
    return collect_array(values, balls.shape, np.float64)


def _are_finite(balls: Balls) -> bool:
    return all(map(arb.is_finite, balls.flat))


def _find_unresolved(balls: Balls) -> Mask:
    return collect_array((x is UNRESOLVED for x in balls.flat), balls.shape, np.bool_)


class BallInterpreter:
    """One evaluation of a graph. Elements outside `masks` are skipped, and hold arbitrary balls.

    Arb cannot prove that two inexact values are equal. If `detects_ties`, they count as equal when
    they agree to four times as many bits as the binary exponent of any value so far.
    """

    def __init__(self, precision: int, masks: dict[Node, Mask], detects_ties: bool) -> None:
        self.arithmetic, self.masks = BallArithmetic(precision), masks
        self.detects_ties, self.max_exponent = detects_ties, 0.0

    def apply_rule(self, node: Node, *operands: Balls) -> Balls:
        result = BALL_RULES[node.op](self, node, *operands)
        if self.detects_ties and node.op not in LAYOUT_RULES and node.op not in DECISION_FUNCTIONS:
            return self.snap_to_integers(result, node.op in SATURATING_OPS)
        return result

    def snap_to_integers(self, balls: Balls, is_saturating: bool = False) -> Balls:
        """Update `max_exponent`. If ties are then assumed, make a ball at an integer exact."""
        arithmetic, candidates = self.arithmetic, []
        for index, ball in enumerate(balls.flat):
            if ball.is_finite() and not ball.contains(ZERO):
                mantissa, exponent = ball.mid().man_exp()
                self.max_exponent = max(
                    self.max_exponent, abs(mantissa.bit_length() + int(exponent))
                )
            if ball.is_finite() and not ball.is_exact() and ball.contains_integer():
                candidates.append((index, ball))
                if ball.rel_one_accuracy_bits() > 2 * arithmetic.precision or (
                    is_saturating and not ball.contains(ZERO)
                ):
                    self.max_exponent = math.inf
        arithmetic.assumes_ties = 4 * self.max_exponent + 256 <= arithmetic.precision
        if not (candidates and arithmetic.assumes_ties):
            return balls
        snapped = balls.copy()
        for index, ball in candidates:
            if ball.rel_one_accuracy_bits() > arithmetic.precision // 2:
                integer = ball.unique_fmpz()
                snapped.flat[index] = ball if integer is None else arb(integer)
        return snapped

    def apply_elementwise(self, node: Node, *operands: Balls) -> Balls:
        mask, chunk_size = self.masks.get(node), CHUNK_BIT_COUNT // self.arithmetic.precision
        if mask is None and node.size <= chunk_size:
            return self._apply_to_runs(node.op, operands, node.shape)
        result = np.full(node.shape, ZERO, object)
        selected = np.arange(node.size) if mask is None else np.flatnonzero(mask)
        sources = [x if x.shape == node.shape else np.broadcast_to(x, node.shape) for x in operands]
        for start in range(0, len(selected), chunk_size):
            check_deadline()
            chunk = selected[start : start + chunk_size]
            parts = [x.flat[chunk] for x in sources]
            result.flat[chunk] = self._apply_to_runs(node.op, parts, chunk.shape)
        return result

    def _apply_to_runs(self, op: str, operands: Sequence[Balls], shape: tuple[int, ...]) -> Balls:
        if math.prod(shape) < MIN_RUN_SEARCH_SIZE:
            return self._apply_to_chunk(op, operands, shape)
        columns = [np.broadcast_to(x, shape).ravel() for x in operands]
        # The bytes of an object array are the identities of its balls.
        starts, lengths = _find_runs([np.frombuffer(x.tobytes(), np.intp) for x in columns])
        distinct = self._apply_to_chunk(op, [x[starts] for x in columns], starts.shape)
        return distinct.repeat(lengths).reshape(shape)

    def _apply_to_chunk(self, op: str, operands: Sequence[Balls], shape: tuple[int, ...]) -> Balls:
        arithmetic, result = self.arithmetic, np.empty(shape, object)
        if op in DECISION_FUNCTIONS:
            decide = partial(DECISION_FUNCTIONS[op], arithmetic)
            np.frompyfunc(decide, len(operands), 1)(*operands, result)
            return result
        if op in COMPILED_FUNCTIONS:
            arithmetic.call(COMPILED_FUNCTIONS[op], *operands, result)
        else:
            for index, scalars in enumerate(np.broadcast(*operands)):
                check_deadline()
                result.flat[index] = SCALAR_FUNCTIONS[op](arithmetic, *scalars)
        is_strict = op in STRICT_OPS
        if not (_are_finite(result) and (is_strict or all(map(_are_finite, operands)))):
            for index, (ball, *arguments) in enumerate(np.broadcast(result, *operands)):
                if not (ball.is_finite() and all(map(arb.is_finite, arguments))):
                    result.flat[index] = arithmetic.classify_result(op, arguments, ball)
        return result

    def classify_sums(
        self, result: Balls | arb, compute: Callable[..., Floats], *terms: Balls
    ) -> Balls:
        """Replace the results that are not finite, by running `compute` on the terms' signs."""
        result = np.asarray(result, object)
        if _are_finite(result):
            return result
        signs, unresolved_marks = [], []
        for balls in terms:
            values = ((x > 0) - (x < 0) if x.is_finite() else float(x) for x in balls.flat)
            signs.append(collect_array(values, balls.shape, np.float64))
            unresolved_marks.append(np.where(_find_unresolved(balls), np.nan, 0))
        limits, is_unresolved = np.asarray(compute(*signs)), np.isnan(compute(*unresolved_marks))
        for index, ball in enumerate(result.flat):
            if not ball.is_finite():
                is_limit = not (is_unresolved.flat[index] or np.isfinite(limits.flat[index]))
                result.flat[index] = arb(limits.flat[index]) if is_limit else UNRESOLVED
        return result

    def reduce_sum(self, node: Node, x: Balls) -> Balls:
        if not x.size:
            return np.full(node.shape, ZERO, object)
        axes, keepdims = node.attributes["axes"], node.attributes["keepdims"]
        total = self.arithmetic.call(np.add.reduce, x, axes, None, None, keepdims)
        return self.classify_sums(total, partial(apply_float_rule, node), x)

    def cumsum(self, node: Node, x: Balls) -> Balls:
        totals = self.arithmetic.call(np.add.accumulate, x, node.attributes["axis"])
        return self.classify_sums(totals, partial(apply_float_rule, node), x)

    def reduce_extremum(self, node: Node, x: Balls) -> Balls:
        choose = self.arithmetic.maximum if node.op == "reduce_max" else self.arithmetic.minimum
        for axis in node.attributes["axes"]:
            x = np.frompyfunc(choose, 2, 1).reduce(x, axis, keepdims=True)
        return x.reshape(node.shape)

    def dot(self, node: Node, a: Balls, b: Balls) -> Balls:
        result = np.full(node.shape, ZERO, object)
        if not (a.size and b.size):
            return result
        if a.shape[-2] * a.shape[-1] * b.shape[-1] < MIN_MATRIX_PRODUCT_SIZE:
            return self.classify_sums(self.arithmetic.call(np.matmul, a, b), np.matmul, a, b)
        left, right = (np.broadcast_to(x, node.shape[:-2] + x.shape[-2:]) for x in (a, b))
        for index in np.ndindex(node.shape[:-2]):
            check_deadline()
            factors = (arb_mat(x[index].tolist()) for x in (left, right))
            product = self.arithmetic.call(arb_mat.__mul__, *factors)
            result[index] = collect_array(product.entries(), node.shape[-2:], np.object_)
        if not (_are_finite(a) and _are_finite(b)):
            result = self.arithmetic.call(np.matmul, a, b)
        return self.classify_sums(result, np.matmul, a, b)

    def argsort(self, node: Node, x: Balls) -> Balls:
        return map_rows(self._argsort_row, x, node.attributes["axis"])

    def _argsort_row(self, row: list[arb]) -> list[arb]:
        decisions = []

        def compare_balls(a: arb, b: arb) -> int:
            decision = ONE if b.is_nan() and not a.is_nan() else self.arithmetic.less(a, b)
            decisions.append(decision)
            return -1 if decision is ONE else 0

        key = functools.cmp_to_key(compare_balls)
        order = sorted(range(len(row)), key=lambda index: key(row[index]))
        is_unresolved = any(decision is UNRESOLVED for decision in decisions)
        return [UNRESOLVED] * len(row) if is_unresolved else list(map(arb, order))

    def gather(self, node: Node, x: Balls, indices: Balls) -> Balls:
        positions, is_valid = to_indices(to_floats(indices), x.size)
        result = np.asarray(x.ravel()[positions], object)
        if not is_valid.all():
            result[~is_valid] = INVALID
            result[_find_unresolved(indices)] = UNRESOLVED
        return result

    def scatter(self, node: Node, x: Balls, indices: Balls, updates: Balls) -> Balls:
        (positions, is_valid), result = to_indices(to_floats(indices), x.size), x.flatten()
        if not is_valid.all():
            return np.full(x.shape, UNRESOLVED if _find_unresolved(indices).any() else INVALID)
        if node.op == "scatter":
            result[positions.ravel()] = updates.ravel()
            return result.reshape(x.shape)
        self.arithmetic.call(np.add.at, result, positions.ravel(), updates.ravel())
        return self.classify_sums(
            result.reshape(x.shape),
            lambda base, new: apply_float_rule(node, base, positions.astype(np.float64), new),
            x,
            updates,
        )


BALL_RULES: dict[str, Callable[..., Balls]] = {
    **dict.fromkeys(ELEMENTWISE_ARITIES, BallInterpreter.apply_elementwise),
    **dict.fromkeys(IDENTITY_OPS, lambda _interpreter, _node, x, *_: x),
    **dict.fromkeys(LAYOUT_RULES, lambda _interpreter, node, *x: LAYOUT_RULES[node.op](node, *x)),
    **dict.fromkeys(("reduce_max", "reduce_min"), BallInterpreter.reduce_extremum),
    **dict.fromkeys(("scatter", "scatter_add"), BallInterpreter.scatter),
    **{op: getattr(BallInterpreter, op) for op in ("reduce_sum", "cumsum", "dot", "argsort")},
    "gather": BallInterpreter.gather,
    "constant": lambda _interpreter, node: to_balls(node.attributes["value"]),
    "pi": lambda interpreter, _node: np.array(interpreter.arithmetic.call(arb.pi), object),
}


@np.errstate(all="ignore")
def evaluate_balls(
    graph: Graph,
    inputs: Sequence[RealArray | Balls],
    precision: int,
    output_masks: Sequence[Mask] | None = None,
    detects_ties: bool = False,
) -> list[Balls]:
    """Enclosures of the outputs, or of their elements in `output_masks`, at `precision` bits.

    They are rigorous unless `detects_ties`; see `BallInterpreter`. An input may hold balls.
    """
    masks = {} if output_masks is None else propagate_demand(graph, output_masks)
    masks = {node: mask for node, mask in masks.items() if not mask.all()}
    interpreter = BallInterpreter(precision, masks, detects_ties)
    balls = [
        to_balls(x, masks.get(parameter))
        for parameter, x in zip(graph.parameters, inputs, strict=True)
    ]
    for x in balls if detects_ties else ():
        interpreter.snap_to_integers(x)
    return interpret(graph, balls, interpreter.apply_rule)
