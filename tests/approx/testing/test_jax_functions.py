import jax
import jax.numpy as jnp
import numpy as np
import pytest

from approx.repair.jax_evaluation import JaxEvaluator
from approx.repair.patterns import instantiate_pattern, parse_pattern
from approx.repair.terms import intern_term
from approx.testing import (
    Integers,
    Labels,
    Logits,
    Reals,
    check_formula,
    check_property,
    check_rounding,
    prove_bound,
    repair_formula,
)
from approx.tracing.containers import Container


def gap(x):
    return jnp.sqrt(x + 1) - jnp.sqrt(x)


def define_softplus(compute_value, tangent_factor):
    softplus = jax.custom_jvp(compute_value)

    @softplus.defjvp
    def compute_tangent(primals, tangents):
        return softplus(*primals), tangents[0] * jax.nn.sigmoid(tangent_factor * primals[0])

    return softplus


def run_counterexample(result, function):
    exec(result.counterexample.code, {"jax": jax, "jnp": jnp, "pytest": pytest} | function)


@pytest.mark.parametrize(("dtype", "expected"), [(None, "float32"), ("float64", "float64")])
def test_check_rounding_finds_the_line_inside_jit_and_vmap(dtype, expected):
    function = jax.jit(jax.vmap(gap))
    result = check_rounding(function, dtype, inputs=Reals(0, 1e15))
    assert (result.diagnosis, result.dtype) == ("unstable", expected)
    assert (result.culprit.line, result.culprit.operation) == (
        gap.__code__.co_firstlineno + 1,
        "sub",
    )
    with pytest.raises(AssertionError):
        run_counterexample(result, {"gap": function})
    run_counterexample(result, {"gap": lambda x: 1 / (jnp.sqrt(x + 1) + jnp.sqrt(x))})
    assert not jax.config.jax_enable_x64


def test_check_rounding_defaults_to_float64_in_64_bit_mode():
    with jax.enable_x64(True):
        assert check_rounding(jnp.exp, inputs=Reals(0, 1), samples=5).dtype == "float64"


def test_float64_check_does_not_warn_about_truncation(recwarn):
    assert check_rounding(lambda x: jnp.astype(x, x.dtype), "float64", inputs=Reals(0, 1))
    assert not recwarn


def test_check_rounding_takes_a_bfloat16_example():
    result = check_rounding(lambda x: (x + 1) - 1, inputs=jnp.full(3, 1e-3, jnp.bfloat16))
    assert (result.diagnosis, result.dtype) == ("unstable", "bfloat16")


def test_check_rounding_draws_no_subnormal_input():
    assert check_rounding(jnp.log, inputs=Reals(1e-44, 1))


def test_check_rounding_excuses_flushing_only_near_the_smallest_numbers():
    def compute_sum(x):
        return jnp.exp(x) + jnp.exp(x)

    assert check_rounding(compute_sum, inputs=Reals(-89, -60))
    result = check_rounding(lambda x: compute_sum(x) * 1e30, inputs=Reals(-89, -60))
    assert result.culprit.kind == "underflow"


def test_check_rounding_refuses_integers_that_int32_would_wrap():
    result = check_rounding(jnp.sqrt, inputs=Integers(0, 10**12))
    assert not result.passed
    assert "int32" in str(result)
    assert check_rounding(jnp.sqrt, "float64", inputs=Integers(0, 10**12))


def test_check_rounding_compares_custom_jvp_with_the_true_derivative():
    options = {"inputs": Reals(-20, 20), "gradient": True}
    assert check_rounding(define_softplus(jax.nn.softplus, 1), **options)
    wrong = define_softplus(jax.nn.softplus, 2)
    result = check_rounding(wrong, **options)
    assert result.diagnosis == "wrong"
    assert "tangent_factor" in result.culprit.source
    with pytest.raises(AssertionError):
        run_counterexample(result, {"softplus": wrong})


def test_check_rounding_finds_the_nan_gradient_of_where():
    def compute_root(x):
        return jnp.where(x > 0, jnp.sqrt(x), 0)

    result = check_rounding(compute_root, inputs=Reals(-2, -1), gradient=True)
    assert result.counterexample.expected == 0
    assert np.isnan(result.counterexample.actual)


def test_check_formula_compares_jax_with_numpy():
    assert check_formula(jnp.log1p, np.log1p, inputs=Reals(0, 9), samples=10)
    assert check_formula(jnp.log1p, np.expm1, inputs=Reals(0, 9), samples=10).diagnosis == "wrong"


def test_check_property_attributes_a_violation_to_rounding():
    assert check_property(lambda x: gap(x) > 0, inputs=Reals(0, 1e15)).diagnosis == "unstable"


@pytest.mark.parametrize(("rtol", "expected"), [(1e-3, True), (5e-4, False)])
def test_prove_bound_decides_on_jax_functions(rtol, expected):
    series = jax.vmap(lambda x: x - jnp.pow(x, 3) / 6)
    proof = prove_bound(series, jax.jit(jnp.sin), inputs=Reals(0.01, 0.5), rtol=rtol)
    assert (proof.status == "proved", proof.status == "refuted") == (expected, not expected)


def test_repair_formula_emits_jax_source_with_the_literals_as_written():
    def compute_scaled_gap(x, mode="plain"):
        return gap(x) * 0.1

    repair = repair_formula(jax.jit(compute_scaled_gap), inputs=Reals(0, 1e15))
    assert repair.status == "repaired"
    assert "jnp.sqrt" in repair.source
    assert "0.1 " in repair.source
    result = repair.function(jnp.array([1e12]), mode="plain")
    assert result.item() == pytest.approx(5e-8, rel=1e-6, abs=0)


def test_repair_formula_generalizes_one_hot_under_vmap():
    def compute_loss(z, label):
        return -(jnp.log(jax.nn.softmax(z)) * jax.nn.one_hot(label, len(z))).sum()

    inputs = [Logits(), Labels()]
    repair = repair_formula(jax.vmap(compute_loss), inputs=inputs, classes=3, atol=1e-5)
    assert repair.status == "repaired"
    assert repair.function(jnp.array([[0.0, 0, 0, 150]]), jnp.array([1])).item() == 150


def test_repair_formula_drops_custom_jvp_only_if_it_is_the_true_derivative():
    def repair(tangent_factor, gradient):
        function = define_softplus(lambda x: jnp.log(1 + jnp.exp(x)), tangent_factor)
        return repair_formula(function, inputs=Reals(-200, 200), gradient=gradient)

    assert jax.grad(repair(1, True).function)(100.0) == 1
    for refused in (repair(2, True), repair(1, False)):
        assert refused.status == "failed"
        assert "custom derivative" in refused.notes[0]


def test_search_gradients_equal_those_of_jax():
    values = np.array([[0.5, 2.0, 3.0]])
    parameter = intern_term("parameter", (), "a", values.shape)
    term = instantiate_pattern(
        parse_pattern("log(a / sum(a)) * a ** 2"), {"a": parameter, "axes": (-1,)}
    )
    x = Container("float32", "jax").convert(values)
    (actual,) = JaxEvaluator({"a": x}, "jax", 1e-7).compute_gradients([term], [values])
    expected = jax.grad(lambda a: (jnp.log(a / a.sum()) * a**2 * values).sum())(x)
    np.testing.assert_allclose(actual, expected, 1e-5)
