import tracemalloc
from itertools import product

import mpmath
import numpy as np
import pytest
import torch
from flint import arb
from torch.nn import functional

from approx.graph.composites import ELEMENTWISE_COMPOSITES, substitute
from approx.graph.equivalence import is_same_computation
from approx.graph.nodes import Graph, apply, as_node, make_parameter
from approx.graph.primitives import ELEMENTWISE_ARITIES, PRIMITIVES, exp, log
from approx.interpreters.ball_arithmetic import UNRESOLVED
from approx.interpreters.balls import BALL_RULES, evaluate_balls
from approx.interpreters.demand import DEMAND_RULES
from approx.interpreters.derivatives import PARTIALS, PULLBACK_RULES, differentiate
from approx.interpreters.error_bounds import (
    ERROR_RULES,
    FUNCTION_ERRORS,
    evaluate_with_error_bounds,
)
from approx.interpreters.exact import evaluate_exact
from approx.interpreters.floats import FLOAT_RULES, evaluate_floats
from approx.interpreters.jets import JET_RULES, evaluate_jets, is_separable
from approx.testing import true_value
from approx.tracing.trace import trace_function

TABLES = [FLOAT_RULES, ERROR_RULES, BALL_RULES, DEMAND_RULES, PULLBACK_RULES, JET_RULES]


@pytest.mark.parametrize("table", TABLES)
def test_table_has_one_rule_for_each_primitive(table):
    assert table.keys() == PRIMITIVES


def build_graph(build, size):
    x = make_parameter("x", (size,), "float64")
    return Graph((x,), (build(x),))


def apply_to_last_operand(op, x):
    return apply(op, *[3] * (ELEMENTWISE_ARITIES[op] - 1), x)


MPMATH_FUNCTIONS = {
    "divide": lambda x: 3 / x,
    "power": lambda x: 3**x,
    "gammaln": mpmath.loggamma,
    "polygamma": lambda x: mpmath.psi(3, x),
    "zeta": lambda x: mpmath.zeta(3, x),
    "erfcinv": lambda x: mpmath.erfinv(1 - x),
    "gammainc": lambda x: mpmath.gammainc(3, 0, x, regularized=True),
    "gammaincc": lambda x: mpmath.gammainc(3, x, regularized=True),
    "betainc": lambda x: mpmath.betainc(3, 3, 0, x, regularized=True),
    "iv": lambda x: mpmath.besseli(3, x),
    "jv": lambda x: mpmath.besselj(3, x),
    "kv": lambda x: mpmath.besselk(3, x),
    "yv": lambda x: mpmath.bessely(3, x),
}


@pytest.mark.parametrize("op", PARTIALS)
def test_value_gradient_and_jet_match_mpmath(op):
    function = MPMATH_FUNCTIONS.get(op) or getattr(mpmath, op.replace("arc", "a"))
    x, order = np.array([0.4 + (op == "arccosh")]), 1 if op in ("kv", "yv") else 4
    expected = np.array(mpmath.taylor(function, x[0], order), float)
    graph = build_graph(lambda x: apply_to_last_operand(op, x), 1)
    assert evaluate_exact(graph, [x])[0].values == pytest.approx(expected[0], rel=1e-14)
    gradient = evaluate_exact(differentiate(graph), [x, np.ones(1)])[0].values
    assert gradient == pytest.approx(expected[1], rel=1e-13)
    (jet,) = evaluate_jets(graph, [x], [np.ones((1, 1))], order)
    np.testing.assert_allclose(jet.ravel(), expected, 1e-11, 1e-13)


@pytest.mark.parametrize("op", [*FUNCTION_ERRORS, "divide"])
@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: (x / 3 + 1) * 3 - 3])
def test_error_bound_encloses_the_true_value(op, prepare, rng):
    x = np.r_[rng.normal(size=100) * 10 ** rng.uniform(-8, 2, 100), rng.uniform(0, 3, 100)]
    graph = build_graph(lambda x: apply_to_last_operand(op, prepare(x)), len(x))
    (value, error), exact = evaluate_with_error_bounds(graph, [x])[0], evaluate_exact(graph, [x])[0]
    is_bounded = error < np.inf
    assert is_bounded.sum() > 30
    assert (abs(value[is_bounded] - exact.values[is_bounded]) <= error[is_bounded]).all()


@pytest.mark.parametrize("op", [x for x in PARTIALS if x != "power"])
def test_true_value_exists_only_within_the_librarys_domain(op):
    values = [np.nan, 0, 1, -1, 2, -2, 0.5, -0.5, 1.5]
    inputs = list(np.array(list(product(values, repeat=ELEMENTWISE_ARITIES[op]))).T)
    parameters = tuple(make_parameter("x", x.shape, "float64") for x in inputs)
    graph = Graph(parameters, (apply(op, *parameters),))
    (expected,), (exact,) = evaluate_floats(graph, inputs), evaluate_exact(graph, inputs)
    expected[np.isnan(inputs).any(0)] = np.nan
    assert not exact.is_unresolved.any()
    np.testing.assert_allclose(exact.values, expected, 1e-9, 1e-14)


@pytest.mark.parametrize(("op", "order"), [("zeta", 2), ("zeta", 3), ("polygamma", 1)])
def test_zeta_and_polygamma_reflect_a_large_negative_argument(op, order):
    x, s = np.array([0.25 - 1e12]), order + (op == "polygamma")
    expected = float(mpmath.zeta(s, 0.25) + (-1) ** s * mpmath.zeta(s, 0.75))
    graph = build_graph(lambda x: apply(op, order, x), 1)
    assert evaluate_exact(graph, [x])[0].values == pytest.approx(expected, rel=1e-12)
    assert evaluate_floats(graph, [x])[0] == pytest.approx(expected, rel=1e-12)


LABELS = torch.tensor([2, 0, 1, 2])


def update_views(x):
    result = x.clone()
    result[1:, 0] = x[:3, 1].square()
    result.t()[2].mul_(3)
    return result.index_put((LABELS,), x.sin(), accumulate=True)


DIFFERENTIABLE_FUNCTIONS = [
    update_views,
    lambda x: functional.cross_entropy(x, LABELS, reduction="none") + x.cumsum(0).amax(1),
    lambda x: x.sort(0).values * x.cumprod(1) + x.median() + x.quantile(0.3) + x.var(0),
    lambda x: functional.layer_norm(x, (3,)) + functional.batch_norm(x, None, None, training=True),
    lambda x: functional.conv1d(x[None], x.reshape(2, 2, 3)[..., :2], padding=1, groups=2),
    lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    lambda x: torch.linalg.cholesky(x.T @ x + torch.eye(3)) + (x.T @ x).logdet() + x[:3].inverse(),
    lambda x: torch.atan2(x, x.flip(0)) + x % 0.7 + torch.cat([x, x.exp()], 1)[:, ::2],
]


@pytest.mark.parametrize("function", DIFFERENTIABLE_FUNCTIONS)
def test_gradient_and_jet_match_autograd(function, rng):
    x = torch.tensor(rng.normal(size=(4, 3)), requires_grad=True)
    result = function(x)
    cotangent, direction = rng.normal(size=result.shape), rng.normal(size=(4, 3, 1))
    (expected,) = torch.autograd.grad(result, x, torch.tensor(cotangent))
    trace = trace_function(function, [x])
    gradient = evaluate_exact(differentiate(trace.graph), [*trace.inputs, cotangent], 1e-12, 1e-14)
    np.testing.assert_allclose(gradient[0].values, expected, 1e-9, 1e-12)
    (jet,) = evaluate_jets(trace.graph, trace.inputs, [direction], 1)
    directional_derivative = (expected.numpy() * direction[..., 0]).sum()
    assert (jet[1, ..., 0] * cotangent).sum() == pytest.approx(directional_derivative, rel=1e-9)


@pytest.mark.parametrize("function", DIFFERENTIABLE_FUNCTIONS)
def test_masked_evaluation_gives_the_selected_elements(function, rng):
    trace = trace_function(function, [torch.tensor(rng.normal(size=(4, 3)))])
    (expected,) = evaluate_floats(trace.graph, trace.inputs)
    mask = rng.random(expected.shape) < 0.4
    values = evaluate_exact(trace.graph, trace.inputs, masks=[mask])[0].values
    np.testing.assert_allclose(values[mask], expected[mask], 1e-9, 1e-12)


def test_true_value_is_unchanged_by_runs_of_equal_elements():
    x, y = np.repeat([2.0, np.nan, 2, 3], 50), np.repeat([1.0, 5], [130, 70])
    np.testing.assert_allclose(true_value(lambda x, y: np.log(x + 1) * y, x, y), np.log(x + 1) * y)


def test_evaluate_exact_distinguishes_invalid_from_unresolved():
    exact = evaluate_exact(
        build_graph(lambda x: apply("sin", exp(x)) + log(x), 3), [np.array([-1, 1e6, 1])]
    )[0]
    assert np.isnan(exact.values).tolist() == [True, True, False]
    assert exact.is_unresolved.tolist() == [False, True, False]


def test_comparison_of_overlapping_balls_is_unresolved():
    box = np.array([arb(0, 1), arb(2, 1)], object)
    (result,) = evaluate_balls(build_graph(lambda x: x > 0, 2), [box], 64)
    assert (result[0] is UNRESOLVED, result[1]) == (True, 1)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x * np.log(x) / 2).sum(-1) * 3, True),
        (lambda x: x[:, 0] ** 2 - x[:, 1], True),
        (lambda x: x.sum(-1) ** 2, False),
        (lambda x: x[:, 0] * x[:, 1], False),
    ],
)
def test_is_separable_is_true_only_without_mixed_derivatives(function, expected):
    assert is_separable(trace_function(function, [np.ones((2, 3))]).graph) == expected


def test_substitute_updates_the_definition_of_a_composite():
    x = make_parameter("x", (), "float64")
    softplus = ELEMENTWISE_COMPOSITES["softplus"]
    rebuilt = Graph((x,), tuple(substitute([softplus(x)], {x: -x})))
    assert is_same_computation(rebuilt, Graph((x,), (softplus(-x),)))
    assert not is_same_computation(rebuilt, Graph((x,), (softplus(x),)))
    assert not is_same_computation(Graph((x,), (x + as_node(1),)), Graph((x,), (x + 2,)))


def test_true_value_memory_does_not_grow_with_the_scalar_operation_count():
    weight, x = np.ones((200, 200)) + np.eye(200), np.ones((200, 200))
    tracemalloc.start()
    try:
        assert (true_value(lambda x: x @ weight, x) == 201).all()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * 200**3
