"""Each enclosure must hold at every point of its box. Arb at 300 bits is the oracle."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from flint import arb, ctx
from hypothesis import given
from hypothesis import strategies as st

from approx.graph.composites import ELEMENTWISE_COMPOSITES
from approx.graph.dtypes import BOOLEAN_OPS
from approx.graph.nodes import Graph, apply, make_parameter
from approx.graph.primitives import ELEMENTWISE_ARITIES, PRIMITIVES, make_pi
from approx.interpreters.ball_arithmetic import UNRESOLVED
from approx.interpreters.balls import IDENTITY_OPS, evaluate_balls
from approx.interpreters.enclosures import (
    ENCLOSURE_RULES,
    Enclosure,
    enclose_variable,
    evaluate_enclosures,
)
from approx.interpreters.floats import ELEMENTWISE_FUNCTIONS, evaluate_floats
from approx.interpreters.intervals import Interval, enclose_balls
from approx.interpreters.scalars import LOWERING_RULES, ScalarBuilder, estimate_scalars, lower_graph
from approx.interpreters.taylor_models import TaylorModel, list_monomials
from approx.interpreters.taylor_series import COEFFICIENT_RTOL, compute_scaled_zeta
from approx.tracing.trace import trace_function

PRECISION = 300
pytestmark = pytest.mark.usefixtures("precise_arb")


@pytest.fixture
def precise_arb():
    with ctx.workprec(PRECISION), np.errstate(all="ignore"):
        yield


def draw_boxes(rng, count, max_exponent):
    """Of any sign, size and width. Many end at, or lie around, a small integer."""
    centers = rng.choice([-1, 1, 1, 1], count) * 10 ** np.where(
        rng.random(count) < 0.7, rng.uniform(-1, 1, count), rng.uniform(-1, 1, count) * max_exponent
    )
    widths = abs(centers) * 10 ** np.where(
        rng.random(count) < 0.7, rng.uniform(-2, 0.3, count), rng.uniform(-16, -2, count)
    )
    anchors = np.where(rng.random(count) < 0.3, rng.integers(-2, 3, count), centers)
    fractions = rng.choice([0, 1, 0.3], count)
    return Interval(anchors - fractions * widths, anchors + (1 - fractions) * widths)


def enclose_function(build, boxes, order, rng):
    """The enclosure of `build` on boxes, some in logarithmic coordinates, and its variables."""
    builder, dimension = ScalarBuilder(), len(boxes)
    parameters = tuple(make_parameter("x", (), "float64") for _ in boxes)
    scalars = tuple(builder.make_variable(str(axis)) for axis in range(dimension))
    inputs = [np.array(x, object) for x in scalars]
    (root,) = lower_graph(builder, Graph(parameters, (build(*parameters),)), inputs)
    variables = [
        enclose_variable(box, rng.random(len(box.low)) < 0.5, axis, dimension, order)
        for axis, box in enumerate(boxes)
    ]
    return evaluate_enclosures(Graph(scalars, (root.item(),)), variables)[0], variables


def evaluate_polynomial(model, index, coordinates):
    coefficients = model.coefficients[:, min(index, model.coefficients.shape[1] - 1)].tolist()
    terms = zip(coefficients, list_monomials(model.dimension, model.degree), strict=True)
    return sum(arb(c) * math.prod(coordinates[axis] for axis in axes) for c, axes in terms)


def find_coordinate(model, axis, index, value):
    """The t of a point, in a variable whose model is c + r·t or c·exp(r·t)."""
    if not model.degree or not (coefficient := model.coefficients[axis + 1, index]):
        return arb(0)
    center = arb(model.center[index])
    if model.degree_norms[2:, index].any():
        coordinate = (arb(value) / center).log() * center / coefficient
    else:
        coordinate = (arb(value) - center) / coefficient
    return coordinate.mid().max(-1).min(1)


def check_enclosure(build, dimension, order, rng, box_count=60, max_exponent=4):
    """Compare with Arb at corners and inner points. Return how many boxes had a useful model."""
    boxes = [draw_boxes(rng, box_count, max_exponent) for _ in range(dimension)]
    enclosure, variables = enclose_function(build, boxes, order, rng)
    tight = enclosure.compute_tight_range().broadcast(box_count)
    radii = np.broadcast_to(enclosure.model.radius, box_count)
    parameters = tuple(make_parameter("x", (box_count,), "float64") for _ in boxes)
    graph = Graph(parameters, (build(*parameters),))
    corners = list(itertools.product([0.0, 1.0], repeat=dimension))[:4]
    for fractions in [*corners, rng.random((dimension, box_count))]:
        points = [
            (box.low * (1 - fraction) + box.high * fraction).clip(box.low, box.high)
            for box, fraction in zip(boxes, fractions, strict=True)
        ]
        values = np.broadcast_to(evaluate_balls(graph, points, PRECISION)[0], box_count)
        for index in np.flatnonzero(tight.is_defined):
            value, location = values[index], [x[index] for x in points]
            if value is UNRESOLVED:
                continue
            assert value.is_finite(), f"{graph}\nat {location}"
            assert not value < tight.low[index], location
            assert not value > tight.high[index], location
            if np.isfinite(radii[index]):
                coordinates = [
                    find_coordinate(x.model, axis, index, location[axis])
                    for axis, x in enumerate(variables)
                ]
                gap = abs(value - evaluate_polynomial(enclosure.model, index, coordinates))
                assert not gap > radii[index], location
    return int(np.isfinite(radii).sum())


def test_tables_have_a_rule_for_each_primitive():
    assert LOWERING_RULES.keys() == PRIMITIVES
    assert ENCLOSURE_RULES.keys() >= ELEMENTWISE_ARITIES.keys() - {*IDENTITY_OPS, "subtract"}


BOOLEAN_OPERAND_COUNTS = {"select": 1, "logical_not": 1, "logical_and": 2, "logical_or": 2}


@pytest.mark.parametrize("op", ELEMENTWISE_ARITIES)
def test_primitive_encloses_arb(op, rng):
    def build(*operands):
        if op == "polygamma":
            return apply(op, apply("floor", operands[0]), operands[1])
        count = BOOLEAN_OPERAND_COUNTS.get(op, 0)
        return apply(op, *(x > 1 for x in operands[:count]), *operands[count:])

    arity = ELEMENTWISE_ARITIES[op]
    orders = (0, 1, 8) if arity == 1 else (0, 4)
    max_exponent = 1 if op in ("polygamma", "zeta", "betainc") else 2 if arity > 1 else 12
    assert sum(check_enclosure(build, arity, n, rng, 40, max_exponent) for n in orders) > 0


@pytest.mark.parametrize(
    "op", sorted(ELEMENTWISE_ARITIES.keys() & ENCLOSURE_RULES.keys() - BOOLEAN_OPS)
)
def test_primitive_is_undefined_where_scipy_gives_nan(op):
    """It does not rely on Arb to know a function's domain, or to propagate NaN."""
    values = [math.nan, -3, -1.5, -0.5, 0.5, 1.5, 3]
    columns = np.array(list(itertools.product(values, repeat=ELEMENTWISE_ARITIES[op]))).T
    is_nan = np.isnan(ELEMENTWISE_FUNCTIONS[op](*columns))
    result = ENCLOSURE_RULES[op](*map(Enclosure.from_point, columns))
    assert is_nan.any()
    assert columns.T[result.compute_tight_range().is_defined & is_nan].tolist() == []


SPECIAL_CASES = {
    "square": lambda x: x * x,
    "odd power": lambda x: x**7,
    "negative power": lambda x: x**-2,
    "zeroth power": lambda x: x**0,
    "root": lambda x: x**0.5,
    "real power": lambda x: x**0.3,
    "negative real power": lambda x: x**-1.5,
    "own difference": lambda x: apply("log", x) - apply("log", x),
    "pi": lambda x: x * make_pi(),
    "large integer": lambda x: x * 0 + (2**53 + 1) - 2**53,
    "comparison with infinity": lambda x: apply("log", x) < math.inf,
    "maximum with infinity": lambda x: apply("maximum", x, -math.inf),
    "unused infinity": lambda x: apply("select", x > 1, x, math.inf),
    "circle": lambda x: apply("sqrt", 1 - x * x),
    **{f"polygamma {n}": lambda x, n=n: apply("polygamma", n, x) for n in (0, 1, 2, 18)},
    **{
        name: ELEMENTWISE_COMPOSITES[name]
        for name in ("entr", "sigmoid", "softplus", "sign", "rint", "exprel", "cbrt", "ndtr")
    },
}


@pytest.mark.parametrize("name", SPECIAL_CASES)
def test_simplified_operation_encloses_arb(name, rng):
    assert sum(check_enclosure(SPECIAL_CASES[name], 1, order, rng) for order in (0, 8)) > 0


@pytest.mark.parametrize("op", ["exp", "log", "sqrt", "digamma", "gammaln", "tanh", "arctan"])
def test_function_encloses_arb_near_overflow_and_underflow(op, rng):
    assert check_enclosure(lambda x: apply(op, x * x) / x, 1, 8, rng, 150, 307) > 0


UNARY_OPS = [
    op for op in ENCLOSURE_RULES if ELEMENTWISE_ARITIES.get(op) == 1 and "logical" not in op
]
BINARY_OPS = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "power"]


def draw_expression(rng, depth):
    if not depth:
        index, constant = rng.integers(3), rng.normal()
        return lambda *x: x[index] if index < 2 else x[0] * constant + x[1]
    op = rng.choice(UNARY_OPS if rng.random() < 0.4 else BINARY_OPS)
    operands = [draw_expression(rng, depth - 1) for _ in range(ELEMENTWISE_ARITIES[op])]
    return lambda *x: apply(str(op), *(operand(*x) for operand in operands))


def test_random_expressions_enclose_arb(rng):
    orders = [1, 2, 4, 6] * 8
    assert sum(check_enclosure(draw_expression(rng, 3), 2, n, rng, 30, 2) for n in orders) > 100


def test_model_cancels_terms_that_intervals_cannot(rng):
    def build(x):
        return apply("digamma", x + 1) - apply("digamma", x) - 1 / x

    box = Interval(np.array([1000.0]), np.array([1100.0]))
    assert enclose_function(build, [box], 8, rng)[0].interval.magnitude < 1e-11
    assert enclose_function(build, [box], 0, rng)[0].interval.magnitude > 0.05


@pytest.mark.parametrize("order", [1, 4])
def test_polynomial_arithmetic_bounds_its_rounding(order, rng):
    """The operands are exact and no term is truncated, so the radius is all rounding."""
    count = len(list_monomials(2, order))
    a, b = (
        TaylorModel(rng.normal(size=(count, 100)), np.zeros(100), 2, order, 2 * order) for _ in "ab"
    )
    for result, combine in ((a * b, arb.__mul__), (a + b, arb.__add__)):
        tight = result.compute_tight_range()
        for index, corner in itertools.product(range(100), [(1, 1), (-1, 1)]):
            value = combine(*(evaluate_polynomial(x, index, corner) for x in (a, b)))
            assert abs(value - evaluate_polynomial(result, index, corner)) <= result.radius[index]
            assert value >= tight.low[index]
            assert value <= tight.high[index]


def test_scaled_zeta_is_within_a_quarter_of_the_coefficient_tolerance(rng):
    x = 10 ** np.r_[rng.uniform(-2, 3, 30), -300, -20, 20, 300]
    for exponent, row in enumerate(compute_scaled_zeta(x, 29), 2):
        for point, value in zip(x.tolist(), row.tolist(), strict=True):
            expected = arb(exponent).zeta(point) * arb(point) ** exponent
            assert abs(value / expected - 1) < COEFFICIENT_RTOL / 4


FLOATS = st.floats(allow_nan=False, allow_infinity=False)


@given(FLOATS, FLOATS)
def test_interval_arithmetic_encloses_rationals(a, b):
    x, y, p, q = Interval.from_point(a), Interval.from_point(b), Fraction(a), Fraction(b)
    cases = [(x + y, p + q), (x - y, p - q), (x * y, p * q), (x.square(), p * p)]
    for interval, expected in cases + ([(x / y, p / q)] if b else []):
        assert interval.low.item() <= expected <= interval.high.item()
    center, radius = (Fraction(part.item()) for part in x.hull(y).to_ball())
    assert max(abs(p - center), abs(q - center)) <= radius


@pytest.mark.parametrize("exponent", [-5000, -1080, -1050, -1022, -1021, 0, 1023, 1026, 5000])
@pytest.mark.parametrize("sign", [-1, 1])
def test_enclose_balls_rounds_outwards(exponent, sign):
    ball = sign * arb(2) ** exponent * 2 / 3
    interval = enclose_balls(np.array([ball], object))
    assert ball > interval.low.item()
    assert ball < interval.high.item()


def add_at_largest(x):
    result = np.zeros_like(x)
    np.put_along_axis(result, x.argmax(-1)[:, None], x[:, :1], -1)
    return result


ARRAY_FUNCTIONS = [
    lambda x: np.sort(x, -1),
    lambda x: np.argsort(np.floor(x), -1, kind="stable"),
    lambda x: np.cumsum(x, -1) + x.max(0) - x.min(-1, keepdims=True),
    lambda x: x @ x.T @ np.arange(6.0).reshape(2, 3),
    lambda x: np.concatenate([x[:, ::-1], x[:, [0, 0, 2]]]).reshape(3, 4).sum((0, 1)),
    lambda x: np.take_along_axis(x * x, x.argmin(-1)[:, None], -1),
    lambda x: np.median(x, -1) + np.prod(x, -1),
    add_at_largest,
]


@pytest.mark.parametrize("function", ARRAY_FUNCTIONS)
def test_lower_graph_keeps_the_values(function, rng):
    graph, builder = trace_function(function, [rng.normal(size=(2, 3))]).graph, ScalarBuilder()
    variables = tuple(builder.make_variable(str(index)) for index in range(6))
    (scalars,) = lower_graph(builder, graph, [np.array(variables, object).reshape(2, 3)])
    lowered = Graph(variables, tuple(builder.rebuild(scalars.ravel().tolist(), {})))
    for x in rng.normal(size=(5, 2, 3)):
        actual = np.ravel(estimate_scalars(lowered, list(x.reshape(6, 1))))
        np.testing.assert_allclose(actual, evaluate_floats(graph, [x])[0].ravel(), 1e-12, 1e-12)
