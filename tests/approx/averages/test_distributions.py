import math

import mpmath
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special

import approx
from approx import Density, Distribution, IntegrationError, expand, expectation

MEANS_AND_VARIANCES = np.meshgrid([-10, -0.7, 0, 0.3, 3], np.geomspace(1e-8, 1e4, 7))
SHAPES = np.meshgrid(*[[0.05, 0.7, 3, 1e3, 1e6]] * 2)
LAPLACE = Distribution(
    parameters={"location": "real", "width": "positive"},
    mean=lambda location, width: location,
    central_moment=lambda n, location, width: (n % 2 == 0) * math.factorial(n) * width**n,
    quadrature=Density(lambda x, location, width: -abs(x - location) / width),
)
STUDENT = Distribution(
    parameters={"df": "positive"},
    mean=lambda df: 0,
    central_moment=lambda n, df: np.where(df > 2, df / (df - 2), np.inf),
    quadrature=Density(lambda x, df: -(df + 1) / 2 * np.log1p(x**2 / df)),
)


def compute_mean_absolute(m, v):
    return mpmath.sqrt(2 * v / mpmath.pi) * mpmath.exp(-m * m / 2 / v) + m * mpmath.erf(
        m / mpmath.sqrt(2 * v)
    )


def compute_mean_spike(m, v, width=1e-4):
    total = v + mpmath.mpf(width) ** 2
    return 1 + mpmath.exp(-((m - 1.7) ** 2) / 2 / total) * width / mpmath.sqrt(total)


def compute_window_probability(m, v, end=0.411):
    return mpmath.ncdf(end, m, mpmath.sqrt(v)) - mpmath.ncdf(0.41, m, mpmath.sqrt(v))


def compute_mean_log(a, b):
    return mpmath.psi(0, a) - mpmath.psi(0, a + b)


CLOSED_FORMS = {
    "normal cosine": (
        lambda z: 2 + np.cos(z),
        lambda m, v: 2 + mpmath.cos(m) * mpmath.exp(-v / 2),
    ),
    "normal probit": (special.ndtr, lambda m, v: mpmath.ncdf(m / mpmath.sqrt(1 + v))),
    "normal kink": (lambda z: z.abs(), compute_mean_absolute),
    "normal spike": (lambda z: 1 + np.exp(-(((z - 1.7) / 1e-4) ** 2) / 2), compute_mean_spike),
    "normal window": (
        lambda z: 1.0 + ((z > 0.41) & (z < 0.411)),
        lambda m, v: 1 + compute_window_probability(m, v),
    ),
    "normal narrow window": (
        lambda z: 1 + 1e3 * ((z > 0.41) & (z < 0.41 + 1e-8)),
        lambda m, v: 1 + 1e3 * compute_window_probability(m, v, 0.41 + 1e-8),
    ),
    "normal narrow spike": (
        lambda z: 1 + torch.exp(-(((z - 1.7) / 1e-7) ** 2) / 2),
        lambda m, v: compute_mean_spike(m, v, 1e-7),
    ),
    "gamma log": (lambda x: np.log(x) - 30, lambda a, b: mpmath.psi(0, a) - mpmath.log(b) - 30),
    "gamma power": (lambda x: x**12, lambda a, b: mpmath.rf(a, 12) / b**12),
    "gamma root": (torch.sqrt, lambda a, b: mpmath.rf(a, 0.5) / mpmath.sqrt(b)),
    "beta log": (np.log, compute_mean_log),
    "beta log of complement": (lambda x: np.log1p(-x), lambda a, b: compute_mean_log(b, a)),
    "beta product": (lambda x: x * (1 - x), lambda a, b: a * b / (a + b) / (a + b + 1)),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_expectation_is_within_1e_10_and_within_its_error(name):
    (f, closed_form), distribution = CLOSED_FORMS[name], name.split()[0]
    parameters = MEANS_AND_VARIANCES if distribution == "normal" else SHAPES
    with mpmath.workdps(40):
        expected = np.vectorize(lambda *x: float(closed_form(*map(mpmath.mpf, x))))(*parameters)
    value, error = expectation(f, distribution).with_error(*parameters)
    np.testing.assert_allclose(value, expected, rtol=1e-10)
    assert (abs(value - expected) <= error).all()
    assert (error <= 1e-9 * abs(expected)).all()


@pytest.mark.parametrize("sigmoid", [special.expit, lambda z: np.exp(z) / (1 + np.exp(z))])
def test_expectation_of_sigmoid_matches_predictive_even_if_f_overflows(sigmoid):
    np.testing.assert_allclose(
        expectation(sigmoid, "normal")(*MEANS_AND_VARIANCES),
        approx.logistic.predictive(*MEANS_AND_VARIANCES),
        rtol=1e-12,
    )


@pytest.mark.parametrize(
    ("f", "distribution", "parameters", "expected"),
    [
        (np.exp, "normal", (0, 400), math.exp(200)),
        (lambda z: 1.0 * (z > 20), "normal", (0, 1), special.ndtr(-20)),
        (lambda z: 1.0 * (z > 36.8), "normal", (0, 1), special.ndtr(-36.8)),
        (lambda z: z.clip(0), "normal", (-10, 1e-4), 0),
        (lambda z: np.log(abs(z - 1)), "normal", (1, 1), -(np.euler_gamma + math.log(2)) / 2),
        (special.expit, "normal", (1, 0), special.expit(1)),
        (lambda x: 1 / x, "gamma", (1.1, 1), 1 / (1.1 - 1)),
        (np.exp, "gamma", (2, 1.125), 81),
        (lambda x: 1 / (1 - x), "beta", (1, 1.25), 5),
        (np.square, "beta", (1e40, 1e40), 0.25),
        (lambda x: np.exp(x / 4), LAPLACE, (0.3, 2), math.exp(0.075) / 0.75),
        (np.square, STUDENT, (3,), 3),
        (lambda x: 1 / (1 + x**2), STUDENT, (1,), 0.5),
    ],
)
def test_expectation_handles_tails_and_singularities(f, distribution, parameters, expected):
    value, error = expectation(f, distribution).with_error(*parameters)
    assert abs(value - expected) <= error <= 1e-9 * abs(expected) + 1e-279


@pytest.mark.parametrize(
    ("f", "distribution", "parameters"),
    [
        (lambda z: 1 / z, "normal", (0, 1)),
        (lambda z: 1 / (z - 0.3), "normal", (5, 1)),
        (np.log, "normal", (1, 1)),
        (lambda z: np.exp(z * z / 2), "normal", (0, 1)),
        (lambda x: 1 / x, "gamma", (1, 1)),
        (lambda x: np.exp(x - 100), "gamma", (1, 1)),
        (lambda x: 1 / (1 - x), "beta", (1, 0.9)),
        (lambda x: x, STUDENT, (1,)),
        (lambda z: 1 / z[:, 0], "multivariate_normal", ([0.5, 0], np.eye(2))),
        (lambda z: np.exp((z**2).sum(-1)), "multivariate_normal", (np.zeros(6), np.eye(6))),
    ],
)
def test_expectation_that_does_not_exist_raises(f, distribution, parameters):
    with pytest.raises(IntegrationError, match="does not exist"):
        expectation(f, distribution)(*parameters)


def test_with_error_covers_the_rounding_of_a_float32_result():
    definition = expectation(lambda z: special.expit(z.astype(np.float32)), "normal")
    value, error = definition.with_error(*MEANS_AND_VARIANCES)
    expected = approx.logistic.predictive(*MEANS_AND_VARIANCES)
    assert (abs(value - expected) <= error).all()
    assert (error < 1e-4 * expected).all()


def test_with_error_marks_only_the_failed_integrals():
    value, error = expectation(np.log, "normal").with_error([1, 100], 1)
    assert np.isnan(value).tolist() == np.isinf(error).tolist() == [True, False]
    with pytest.raises(IntegrationError, match=r"E\[log\] at mean = 1.0, variance = 1.0"):
        expectation(np.log, "normal")([100, 1], 1)


def test_expectation_that_converges_slowly_raises_with_its_estimate():
    with pytest.raises(IntegrationError, match=r"the estimate is 0\.418"):
        expectation(lambda z: np.sin(1 / z), "normal")(1, 1)


@pytest.mark.parametrize(("dimension", "rank"), [(1, 1), (2, 2), (3, 1), (4, 4), (3, 0), (8, 8)])
def test_expectation_matches_the_multivariate_normal_generating_function(dimension, rank, rng):
    mean, factor = rng.normal(size=(2, dimension)), rng.normal(size=(dimension, rank)) / dimension
    covariance = factor @ factor.T
    expected = np.exp(mean.sum(1) + covariance.sum() / 2)
    definition = expectation(lambda z: np.exp(z.sum(-1)), "multivariate_normal")
    value, error = definition.with_error(mean=mean, covariance=covariance)
    assert (abs(value - expected) <= error).all()
    assert (error <= (1e-9 if rank <= 4 else 1e-2) * expected).all()


def test_with_error_bounds_a_kink_and_a_narrow_window_in_two_dimensions():
    for f, expected in [
        (lambda z: z.max(-1), 1 / math.sqrt(math.pi)),
        (lambda z: 1.0 + (abs(z[:, 0] - 0.415) < 0.005), 1 + np.diff(special.ndtr([0.41, 0.42]))),
    ]:
        value, error = expectation(f, "multivariate_normal").with_error([0, 0], np.eye(2))
        assert abs(value - expected) <= error < 1e-3


def test_expectation_and_expand_give_one_result_for_each_component_of_f():
    mean, covariance = [[1, 0], [0, 0]], [[2, 0.5], [0.5, 3]]
    p = approx.logistic.predictive([1, 0], 4)
    value = expectation(lambda z: z.softmax(-1), "multivariate_normal")(mean, covariance)
    np.testing.assert_allclose(value, np.column_stack([p, 1 - p]), rtol=1e-10)
    outer = expand(lambda z: z[:, :, None] * z[:, None], distribution="multivariate_normal")
    np.testing.assert_allclose(outer.correction(mean, covariance), [covariance] * 2, rtol=1e-12)


@pytest.mark.parametrize(
    ("distribution", "parameters"),
    [
        ("normal", ([-2, 0, 3], [[0], [0.5]])),
        ("gamma", ([0.05, 2, 1e6], 3)),
        ("beta", ([0.05, 2, 1e6], 3)),
        (LAPLACE, ([0, 1], 2)),
    ],
)
def test_expansion_of_a_polynomial_equals_its_expectation(distribution, parameters):
    def compute_polynomial(x):
        return x**6 + x**5 + 1

    np.testing.assert_allclose(
        expand(compute_polynomial, 6, distribution)(*parameters),
        expectation(compute_polynomial, distribution)(*parameters),
        rtol=1e-11,
    )


def test_expansion_uses_the_mixed_moments_of_a_multivariate_normal(rng):
    factor = rng.normal(size=(5, 5))
    c = factor @ factor.T
    series = expand(lambda z: z[:, :4].prod(-1) + z[:, 0] * z[:, 1], 4, "multivariate_normal")
    isserlis = c[0, 1] * c[2, 3] + c[0, 2] * c[1, 3] + c[0, 3] * c[1, 2]
    assert series(np.zeros(5), c) == pytest.approx(isserlis + c[0, 1], rel=1e-11)


def test_expectation_broadcasts_parameters_and_keeps_their_container():
    mean = expectation(lambda z: z, "normal")
    assert mean(variance=np.ones((3, 1)), mean=[1, 2]).shape == (3, 2)
    assert mean(1, torch.ones(2)).tolist() == pytest.approx([1, 1])
    assert mean(pd.Series([4], ["x"]), 1).to_dict() == {"x": pytest.approx(4)}
    assert mean([], 1).shape == (0,)


@pytest.mark.parametrize(
    ("distribution", "parameters", "message"),
    [
        ("cauchy", (), "one of dirichlet, normal"),
        ("normal", (0, [1, -1]), "variance must be finite and non-negative; got -1.0 at index 1"),
        ("normal", (np.nan, 1), "mean must be finite"),
        ("gamma", ([1, 2], [1, 2, 3]), "must broadcast"),
        ("multivariate_normal", ([0, 0], [[1, 2], [2, 1]]), "positive semi-definite"),
        ("multivariate_normal", ([0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
        ("multivariate_normal", ([0, 0], [1, 1]), r"the shape \(..., d, d\)"),
        ("multivariate_normal", ([0], np.eye(2)), "same dimension"),
    ],
)
def test_expectation_names_an_invalid_parameter(distribution, parameters, message):
    with pytest.raises(ValueError, match=message):
        expectation(np.exp, distribution)(*parameters)
