from fractions import Fraction

import numpy as np
import pytest

from approx.graph.primitives import ELEMENTWISE_ARITIES
from approx.interpreters.exact import evaluate_exact
from approx.interpreters.source_code import can_format, format_operation, tidy_expression
from approx.repair.evaluation import FloatEvaluator, lower_terms
from approx.repair.jax_evaluation import JaxEvaluator
from approx.repair.normal_form import NormalForm, simplify_term
from approx.repair.patterns import instantiate_pattern, parse_pattern
from approx.repair.ranges import Ranges
from approx.repair.rewriting import apply_rule, release_holds
from approx.repair.rules import ALL_RULES, RewriteRule
from approx.repair.series import VARIABLE, NoSeriesError, expand_series
from approx.repair.subroutines import SUBROUTINES
from approx.repair.terms import intern_term, list_subterms
from approx.tracing.containers import Container

SHAPE = (12, 3)
VARIABLES = {name: intern_term("parameter", (), name, SHAPE) for name in "abc"}


def parse_term(text, **bindings):
    return instantiate_pattern(parse_pattern(text), {**VARIABLES, "axes": (-1,), **bindings})


def compute_exact(terms, inputs):
    outputs = evaluate_exact(lower_terms(terms, inputs), list(inputs.values()), 1e-18, 1e-300)
    return [output.values for output in outputs]


def count_disagreements(rule):
    """Among the points where both sides exist: how many differ, and how many there are."""
    generator, inputs = np.random.default_rng(0), {}
    for name in VARIABLES:
        signs = 1 if name in rule.non_negative else generator.choice([-1, 1, 1, 1], SHAPE)
        inputs[name] = signs * 10 ** generator.uniform(-1.5, 0.8, SHAPE)
    if "take_along_axis" in rule.left:
        inputs["b"] = generator.integers(3, size=SHAPE)
    ranges = Ranges({name: (x.min(), x.max()) for name, x in inputs.items()}, frozenset())
    right = release_holds(apply_rule(rule, {**VARIABLES, "axes": (-1,)}, ranges))
    expected, actual = compute_exact([parse_term(rule.left), right], inputs)
    is_defined = np.isfinite(expected) & np.isfinite(actual)
    return (is_defined & ~np.isclose(actual, expected, 1e-14, 0)).sum(), is_defined.sum()


@pytest.mark.parametrize("rule", ALL_RULES, ids=lambda rule: f"{rule.left} = {rule.right}")
def test_rule_holds_on_exact_values(rule):
    disagreement_count, point_count = count_disagreements(rule)
    assert disagreement_count == 0
    assert point_count >= 3


@pytest.mark.parametrize(
    "rule", [RewriteRule("sqrt(a ** 2)", "a"), RewriteRule("log(1 + a)", "log1p(a + 1e-12)")]
)
def test_false_rule_fails_the_property_test(rule):
    assert count_disagreements(rule)[0] > 0


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("name", SUBROUTINES)
def test_subroutine_matches_its_definition(name, library):
    generator = np.random.default_rng(1)
    a, b = 10 ** generator.uniform(-9, 9, (2, 40, 3))
    calls = {
        "log_near_one": ("log_near_one(1 + a, a)", a),
        "divergence_term": ("divergence_term(a, b)", b * (1 + a)),
        "log_one_minus_exp": ("log_one_minus_exp(-a)", a.clip(max=600)),
        "log_sum_exp_shifted": ("log_sum_exp_shifted(a - max(a))", a.clip(max=30).round(1)),
        **{x: (f"{x}(a)", a.clip(max=600)) for x in ("expm1_minus_x", "expm1_over_x")},
        **{x: (f"{x}(a, b)", a) for x in ("digamma_difference", "digamma_remainder_difference")},
        **{x: (f"{x}(a, a * b)", a) for x in ("log_gamma_tail", "digamma_increment")},
    }
    text, a = calls.get(name, (f"{name}(a)", a))
    term, inputs, container = parse_term(text), {"a": a, "b": b}, Container("float64", library)
    arguments = {key: container.convert(x) for key, x in inputs.items()}
    evaluator = (JaxEvaluator if library == "jax" else FloatEvaluator)(arguments, library, 1e-15)
    np.testing.assert_allclose(evaluator.evaluate(term), compute_exact([term], inputs)[0], 2e-11)


def make_random_term(generator, depth):
    if not depth:
        return parse_term(str(generator.choice(["a", "b", "c", "a", "1", "0.5"])))
    forms = ["x + y", "x - y", "x * y", "x / (y + 7)", "x ** 2 - y", "sqrt(abs(x)) * y"]
    forms += ["sum(x + a) - y", "mean(x * b + a) * y", "log(a / b) * x"]
    operands = {name: make_random_term(generator, depth - 1) for name in "xy"}
    return parse_term(str(generator.choice(forms)), **operands)


@pytest.mark.parametrize("seed", range(25))
def test_normal_forms_keep_the_value_at_another_class_count(seed):
    generator = np.random.default_rng(seed)
    term = make_random_term(generator, 2) + parse_term("a")
    ranges = Ranges(dict.fromkeys("abc", (1, 2)), frozenset())
    forms = [
        NormalForm(ranges).normalize_term(term),
        NormalForm(ranges, splits_logs=True).normalize_term(term, distributes=True),
        NormalForm(ranges).combine_fractions(term),
        simplify_term(term, ranges),
    ]
    inputs = {name: generator.uniform(1, 2, (2, 5)) for name in "abc"}
    expected, *actual = np.broadcast_arrays(*compute_exact([term, *forms], inputs))
    np.testing.assert_allclose(actual, [expected] * len(forms), 1e-14)


def test_simplify_term_turns_a_complement_into_a_sum_of_other_classes():
    ranges = Ranges({"a": (1, 2)}, frozenset())
    simplified = simplify_term(parse_term("1 - a / sum(a)"), ranges)
    assert simplified is parse_term("sum_other_classes(a) / sum(a)")


@pytest.mark.parametrize("seed", range(25))
def test_interval_contains_every_value(seed):
    generator = np.random.default_rng(seed)
    terms = [x for x in list_subterms(make_random_term(generator, 3)) if x.is_array]
    bounds = {"a": (0.1, 3), "b": (0.5, 9), "c": (-4, 2)}
    inputs = {name: generator.uniform(*item, SHAPE) for name, item in bounds.items()}
    ranges, evaluator = Ranges(bounds, frozenset()), FloatEvaluator(inputs, "numpy", 1e-15)
    for term in terms:
        (low, high), values = ranges.get_interval(term), evaluator.evaluate(term)
        assert low - 1e-9 <= values.min() <= values.max() <= high + 1e-9


@pytest.mark.parametrize(
    ("text", "point", "valuation", "expected", "signs"),
    [
        ("1 / a - 1 / tan(a)", 0, 1, [1 / 3, 0, 1 / 45], (1, -1)),
        ("log(a) / (a - 1)", 1, 0, [1, -1 / 2, 1 / 3], (1, -1)),
        ("sqrt(a + 1) - sqrt(a)", np.inf, Fraction(1, 2), [1 / 2, -1 / 8, 1 / 16], (1,)),
        ("sqrt(a ** 2 + 1) - a", np.inf, 1, [1 / 2, 0, -1 / 8], (1,)),
    ],
)
def test_series_has_the_known_coefficients(text, point, valuation, expected, signs):
    expansion = expand_series(parse_term(text, a=VARIABLE), point)
    assert (expansion.series.valuation, expansion.signs) == (valuation, signs)
    assert list(map(float, expansion.series.coefficients[:3])) == pytest.approx(expected)


def test_series_does_not_reach_a_narrow_feature():
    bump = parse_term("a - sin(a) + 1e-30 / (1 + 1e18 * (a - 0.01) ** 2)", a=VARIABLE)
    assert expand_series(bump, 0).radius < 0.01
    with pytest.raises(NoSeriesError):
        expand_series(parse_term("a - sin(a) + where(a == 0.01, 1, 0)", a=VARIABLE), 0)


def test_every_elementwise_primitive_has_numpy_source():
    missing = {op for op in ELEMENTWISE_ARITIES if not can_format(op, "numpy")}
    assert missing == {"multiply_no_nan", "with_gradient_of"}


def test_source_keeps_the_order_of_operations():
    expression = format_operation("power", ["-a", "2"], [True, False], None, "numpy")
    assert tidy_expression(expression) == "(-a) ** 2"
    expression = format_operation("subtract", ["a ** 2", "b - c"], [True, True], None, "torch")
    assert tidy_expression(expression) == "a**2 - (b - c)"


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_zeta_series_returns_for_a_large_negative_point(library):
    container = Container("float64", library)
    arguments = {
        "a": container.convert(np.array([0.5 - 1e15])),
        "b": container.convert(np.zeros(1)),
    }
    evaluator = FloatEvaluator(arguments, library, 1e-12)
    with np.errstate(all="ignore"):
        assert evaluator.evaluate(parse_term("digamma_increment(a, b)")).tolist() == [0]
