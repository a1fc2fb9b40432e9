"""The Taylor-model interpreter: an enclosure of each scalar of a graph, on many boxes at once.

The model keeps the correlation between terms that cancel. The interval beside it is narrower on
wide boxes, and at kinks and the ends of a function's domain. Each improves the other.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce

import numpy as np
from flint import arb

from approx.backends.validation import Floats
from approx.graph.nodes import Graph, Node, apply, make_parameter
from approx.interpreters.ball_arithmetic import COMPILED_FUNCTIONS
from approx.interpreters.balls import evaluate_balls
from approx.interpreters.demand import Mask
from approx.interpreters.evaluation import interpret
from approx.interpreters.floats import ELEMENTWISE_FUNCTIONS
from approx.interpreters.intervals import (
    ARB_PRECISION,
    SMALLEST_NORMAL,
    Interval,
    enclose_balls,
    enclose_values,
)
from approx.interpreters.taylor_models import TaylorModel, round_up
from approx.interpreters.taylor_series import (
    MAX_ZETA_EXPONENT,
    SERIES,
    apply_series,
    expand_zeta,
    integrate_derivative,
)

INCREASING_OPS = (
    *("exp", "expm1", "log", "log1p", "sqrt", "sinh", "tanh", "erf", "erfinv"),
    *("arcsin", "arctan", "arcsinh", "arccosh", "arctanh"),
)
DECREASING_OPS = ("arccos", "erfc", "erfcinv")
"""These and `INCREASING_OPS` are monotonic on a domain that is one interval."""
RANGES = {
    **dict.fromkeys(("exp", "sqrt", "arccos", "arccosh"), (0.0, math.inf)),
    **dict.fromkeys(("sin", "cos", "tanh", "erf"), (-1.0, 1.0)),
    "expm1": (-1.0, math.inf),
    "erfc": (0.0, 2.0),
}
MAX_RADIUS_FRACTION = 0.1
"""Where a model's radius is more than this fraction of its variation, Arb bounds the range too."""


@dataclass(frozen=True)
class Enclosure:
    """Two statements about the same value. Each has one element for each box, or one for all."""

    model: TaylorModel
    interval: Interval

    @staticmethod
    def from_interval(interval: Interval) -> Enclosure:
        return Enclosure(TaylorModel.from_interval(interval), interval)

    @staticmethod
    def from_point(value: float | Floats) -> Enclosure:
        return Enclosure.from_interval(Interval.from_point(value))

    @staticmethod
    def from_model(model: TaylorModel) -> Enclosure:
        return Enclosure(model, model.compute_range())

    @staticmethod
    def combine(model: TaylorModel, interval: Interval) -> Enclosure:
        interval = interval.intersect(model.compute_range())
        is_too_wide = ~(2 * model.radius < interval.high - interval.low)
        if is_too_wide.any():
            model = model.replace_where(is_too_wide, TaylorModel.from_interval(interval))
        return Enclosure(model, interval)

    @cached_property
    def reciprocal(self) -> Enclosure:
        return _lift_rules(partial(apply_series, SERIES["reciprocal"]), Interval.reciprocal, self)

    def compute_tight_range(self) -> Interval:
        return self.interval.intersect(self.model.compute_tight_range())

    def __neg__(self) -> Enclosure:
        return Enclosure(-self.model, -self.interval)

    def __add__(self, other: Enclosure) -> Enclosure:
        return _lift_rules(TaylorModel.__add__, Interval.__add__, self, other)

    def __sub__(self, other: Enclosure) -> Enclosure:
        return self + -other

    def __mul__(self, other: Enclosure) -> Enclosure:
        return _lift_rules(TaylorModel.__mul__, Interval.__mul__, self, other)

    def __truediv__(self, other: Enclosure) -> Enclosure:
        return self * other.reciprocal

    def __abs__(self) -> Enclosure:
        return _compute_maximum(self, -self).narrow(abs(self.interval))

    def narrow(self, interval: Interval) -> Enclosure:
        return Enclosure.combine(self.model, self.interval.intersect(interval))


def _lift_rules(
    model_rule: Callable[..., TaylorModel],
    interval_rule: Callable[..., Interval],
    *operands: Enclosure,
) -> Enclosure:
    interval = interval_rule(*(x.interval for x in operands))
    if not any(x.model.degree for x in operands):
        return Enclosure.from_interval(interval)
    return Enclosure.combine(model_rule(*(x.model for x in operands)), interval)


ZERO, HALF, ONE, TWO = map(Enclosure.from_point, (0.0, 0.5, 1.0, 2.0))
PI = Enclosure.from_interval(Interval(np.array([math.pi]), np.nextafter([math.pi], 4)))


def enclose_variable(
    box: Interval, is_logarithmic: Mask, axis: int, dimension: int, order: int
) -> Enclosure:
    """The variable as c + r·t, or where `is_logarithmic` as c·exp(r·t), for t in [−1, 1]."""
    if not order:
        return Enclosure.from_interval(box)
    center, radius = box.to_ball()
    model = TaylorModel.from_axis(axis, radius, dimension, order) + TaylorModel.from_point(center)
    near, far = abs(box).low, box.magnitude
    is_logarithmic = is_logarithmic & (near > 1e-150) & (far < 1e150)
    if is_logarithmic.any():
        middle = np.sqrt(near * far).clip(near, far)
        # ln(b/a) ≤ (b − a)/√(ab), for 0 < a ≤ b.
        up, down = ((b - a) / np.sqrt(a * b) for a, b in ((middle, far), (near, middle)))
        exponent = TaylorModel.from_axis(axis, round_up(np.maximum(up, down)), dimension, order)
        scale = TaylorModel.from_point(np.copysign(middle, center))
        model = model.replace_where(is_logarithmic, apply_series(SERIES["exp"], exponent) * scale)
    return Enclosure.combine(model, box)


def _make_boolean(is_true: Mask, is_false: Mask) -> Enclosure:
    return Enclosure.from_interval(Interval(np.where(is_true, 1.0, 0), np.where(is_false, 0, 1.0)))


def _decide_truth(x: Enclosure) -> tuple[Mask, Mask]:
    """Where it is certainly not 0, and where it is certainly 0."""
    return abs(x.interval).low > 0, x.interval.magnitude == 0


def _compare_enclosures(op: str, a: Enclosure, b: Enclosure) -> Enclosure:
    gap = (b - a).interval
    if op == "less":
        return _make_boolean(gap.low > 0, gap.high <= 0)
    if op == "less_equal":
        return _make_boolean(gap.low >= 0, gap.high < 0)
    return _make_boolean(gap.magnitude == 0, abs(gap).low > 0)


def _select_enclosure(is_first: Mask, is_second: Mask, a: Enclosure, b: Enclosure) -> Enclosure:
    """Where neither mask is set, the value may be `a` at some points and `b` at others."""
    is_mixed = ~(is_first | is_second)
    model = a.model.replace_where(is_second, b.model)
    interval = a.interval.replace_where(is_second, b.interval)
    if is_mixed.any():
        half_gap = ((a - b) * HALF).interval.magnitude
        model = model.replace_where(is_mixed, ((a + b) * HALF).model.widen(half_gap))
        interval = interval.replace_where(is_mixed, a.interval.hull(b.interval))
    return Enclosure.combine(model, interval)


def _compute_maximum(a: Enclosure, b: Enclosure) -> Enclosure:
    gap = (a - b).interval
    return _select_enclosure(gap.low >= 0, gap.high <= 0, a, b).narrow(
        a.interval.maximum(b.interval)
    )


def _compute_square(x: Enclosure) -> Enclosure:
    return _lift_rules(lambda model: model * model, Interval.square, x)


def _compute_floor(x: Enclosure) -> Enclosure:
    return Enclosure.from_interval(Interval(np.floor(x.interval.low), np.floor(x.interval.high)))


def _multiply_no_nan(weight: Enclosure, x: Enclosure) -> Enclosure:
    _, is_zero = _decide_truth(weight)
    return _select_enclosure(is_zero, ~is_zero, ZERO, weight * x)


def _extend_to_zero(
    function: Callable[[Enclosure], Enclosure], x: Enclosure, is_monotonic: Mask
) -> Enclosure:
    """`function(x)`, with its limit of 0 on the boxes that start at 0 and are `is_monotonic`."""
    result = function(x)
    if (is_at_zero := (x.interval.low == 0) & is_monotonic).any():
        at_top = function(Enclosure.from_point(np.maximum(x.interval.high, SMALLEST_NORMAL)))
        return result.narrow(at_top.interval.hull(ZERO.interval).restrict(is_at_zero))
    return result


def _compute_x_log_x(x: Enclosure) -> Enclosure:
    """It decreases up to 1/e."""
    return _extend_to_zero(lambda y: y * _apply_function("log", y), x, x.interval.high < 0.36)


def _compute_power(base: Enclosure, exponent: Enclosure) -> Enclosure:
    def raise_positive(x: Enclosure) -> Enclosure:
        return _apply_function("exp", exponent * _apply_function("log", x))

    return _extend_to_zero(raise_positive, base, exponent.interval.low > 0)


def _enclose_monotonic(op: str, x: Interval) -> Interval:
    """The function is defined on the interval if it is at both ends."""
    ends = []
    for end in (x.low, x.high):
        # The limit at an unbounded end is an integer, ±π/2 or ±∞, or NaN outside the domain.
        limit = ELEMENTWISE_FUNCTIONS[op](end)
        at_infinity = Interval(np.nextafter(limit, -np.inf), np.nextafter(limit, np.inf))
        ends.append(
            enclose_values(COMPILED_FUNCTIONS[op], end).replace_where(np.isinf(end), at_infinity)
        )
    return ends[0].hull(ends[1])


def _enclose_in_arb(op: str, *operands: Interval) -> Interval:
    """Arb's own enclosure, which is wide on wide intervals, and not finite near a singularity."""
    is_bounded = np.all([np.isfinite(x.to_ball()[1]) for x in operands], 0)
    balls = [np.asarray(np.frompyfunc(arb, 2, 1)(*x[is_bounded].to_ball())) for x in operands]
    parameters = tuple(make_parameter("x", x.shape, "float64") for x in balls)
    (values,) = evaluate_balls(Graph(parameters, (apply(op, *parameters),)), balls, ARB_PRECISION)
    result, first = _scatter_interval(is_bounded, enclose_balls(values)), operands[0]
    # Arb continues these two analytically, beyond the domains that SciPy and torch give them.
    if op == "polygamma":
        return result.restrict((first.low == first.high) & (first.low >= 0) & (first.low % 1 == 0))
    return result.restrict(first.low > 1) if op == "zeta" else result


def _scatter_interval(mask: Mask, selected: Interval) -> Interval:
    low, high = np.full((2, len(mask)), np.nan)
    low[mask], high[mask] = selected.low, selected.high
    return Interval(low, high)


def _build_model(op: str, x: Enclosure, parameters: Sequence[Enclosure]) -> TaylorModel | None:
    if not x.model.degree:
        return None
    if op in SERIES:
        return apply_series(SERIES[op], x.model)
    if op in DERIVATIVES:
        derivative = DERIVATIVES[op]
        return integrate_derivative(
            op, lambda y: derivative(Enclosure.from_model(y)).model, x.model
        )
    if op == "gamma":
        logarithm = Enclosure.from_model(apply_series(SERIES["gammaln"], x.model))
        return _apply_function("exp", logarithm).model
    if op == "zeta":
        ends = np.unique([parameters[0].interval.low, parameters[0].interval.high])
        if len(ends) == 1 and ends[0] in range(2, MAX_ZETA_EXPONENT + 1):
            return apply_series(partial(expand_zeta, int(ends[0])), x.model)
    return None


def _apply_function(op: str, *operands: Enclosure) -> Enclosure:
    """A special function, whose last operand is its argument and the others its parameters."""
    x = operands[-1]
    (box_count,) = np.broadcast_shapes(*(y.interval.low.shape for y in operands))
    needs_arb = np.ones(box_count, bool)
    if model := _build_model(op, x, operands[:-1]):
        # At 0 and ±1 many functions have an exact value, which may be the end of another's domain.
        is_special = np.isin(abs(np.array([x.interval.low, x.interval.high])), (0, 1)).any(0)
        needs_arb &= is_special | ~(model.radius < MAX_RADIUS_FRACTION * model.variation)
    selected = [y.interval.broadcast(box_count)[needs_arb] for y in operands]
    enclose = _enclose_monotonic if op in INCREASING_OPS + DECREASING_OPS else _enclose_in_arb
    interval = _scatter_interval(
        needs_arb, enclose(op, *selected) if needs_arb.any() else selected[0]
    )
    if op in RANGES:
        is_defined = x.interval.is_defined if op in ("sin", "cos") else interval.is_defined
        interval = interval.intersect(Interval(*np.array(RANGES[op])[:, None]).restrict(is_defined))
    return Enclosure.combine(model, interval) if model else Enclosure.from_interval(interval)


def _compute_cosh(x: Enclosure) -> Enclosure:
    return (_apply_function("exp", x) + _apply_function("exp", -x)) * HALF


def _compute_rsqrt(x: Enclosure) -> Enclosure:
    return _apply_function("sqrt", x).reciprocal


def _differentiate_erf(x: Enclosure) -> Enclosure:
    return TWO * _compute_rsqrt(PI) * _apply_function("exp", -_compute_square(x))


DERIVATIVES: dict[str, Callable[[Enclosure], Enclosure]] = {
    "sinh": _compute_cosh,
    "tanh": lambda x: _compute_square(_compute_cosh(x).reciprocal),
    "arcsin": lambda x: _compute_rsqrt(ONE - _compute_square(x)),
    "arccos": lambda x: -_compute_rsqrt(ONE - _compute_square(x)),
    "arctan": lambda x: (ONE + _compute_square(x)).reciprocal,
    "arcsinh": lambda x: _compute_rsqrt(ONE + _compute_square(x)),
    "arccosh": lambda x: _compute_rsqrt(_compute_square(x) - ONE),
    "arctanh": lambda x: (ONE - _compute_square(x)).reciprocal,
    "erf": _differentiate_erf,
    "erfc": lambda x: -_differentiate_erf(x),
}
"""These functions get their models by integration."""


def _apply_logic(op: str, a: Enclosure, b: Enclosure) -> Enclosure:
    (a_true, a_false), (b_true, b_false) = _decide_truth(a), _decide_truth(b)
    if op == "logical_and":
        return _make_boolean(a_true & b_true, a_false | b_false)
    return _make_boolean(a_true | b_true, a_false & b_false)


ENCLOSURE_RULES: dict[str, Callable[..., Enclosure]] = {
    **{
        op: partial(_apply_function, op)
        for op in (
            *(*INCREASING_OPS, *DECREASING_OPS, "sin", "cos", "gamma", "gammaln", "digamma"),
            *("polygamma", "zeta", "gammainc", "gammaincc", "betainc", "iv", "kv", "jv", "yv"),
        )
    },
    **{op: partial(_compare_enclosures, op) for op in ("less", "less_equal", "equal")},
    **{op: partial(_apply_logic, op) for op in ("logical_and", "logical_or")},
    "logical_not": lambda x: _make_boolean(*reversed(_decide_truth(x))),
    "isnan": lambda x: _make_boolean(np.zeros(x.interval.low.shape, bool), x.interval.is_defined),
    "select": lambda condition, a, b: _select_enclosure(*_decide_truth(condition), a, b),
    "add": lambda *terms: reduce(Enclosure.__add__, terms),
    "maximum": lambda *terms: reduce(_compute_maximum, terms),
    "minimum": lambda *terms: -reduce(_compute_maximum, (-x for x in terms)),
    "negative": Enclosure.__neg__,
    "absolute": Enclosure.__abs__,
    "multiply": Enclosure.__mul__,
    "divide": Enclosure.__truediv__,
    "multiply_no_nan": _multiply_no_nan,
    "square": _compute_square,
    "x_log_x": _compute_x_log_x,
    "power": _compute_power,
    "floor": _compute_floor,
    "cosh": _compute_cosh,
    "tan": lambda x: _apply_function("sin", x) / _apply_function("cos", x),
    "pi": lambda: PI,
}
"""A rule for each operation that `lower_graph` leaves."""


def _apply_rule(node: Node, *operands: Enclosure) -> Enclosure:
    if node.op == "constant":
        return Enclosure.from_point(node.attributes["value"])
    return ENCLOSURE_RULES[node.op](*operands)


@np.errstate(all="ignore")
def evaluate_enclosures(graph: Graph, inputs: Sequence[Enclosure]) -> list[Enclosure]:
    """Enclose the outputs of a graph of scalars, on the boxes that `inputs` describe.

    Examples
    --------
    Intervals alone would give ±0.5 for this difference, which is 0.

    >>> from approx.interpreters.scalars import ScalarBuilder
    >>> builder = ScalarBuilder()
    >>> x = builder.make_variable("x")
    >>> gap = builder.apply("subtract", builder.apply("log", builder.apply("exp", x)), x)
    >>> box = Interval(np.array([0.0]), np.array([0.5]))
    >>> variable = enclose_variable(box, np.array([False]), axis=0, dimension=1, order=8)
    >>> bool(evaluate_enclosures(Graph((x,), (gap,)), [variable])[0].interval.magnitude < 1e-4)
    True
    """
    return interpret(graph, inputs, _apply_rule)
