import math

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import approx
from approx import reference
from approx.backends.rows import DOUBLE
from approx.dirichlet import concentration, formulas
from approx.testing import alphas
from benchmarks.scaled_error import compute_scaled_error

rows = alphas(alpha_range=(1e-100, 1e100))
ROUNDING = 4e-15


@given(rows)
def test_bald_is_at_most_the_entropy_which_is_at_most_log_k(alpha):
    scores = approx.decompose(alpha)
    assert 0 <= scores.bald <= scores.predictive_entropy <= math.log(len(alpha)) * (1 + ROUNDING)


@given(rows, st.randoms())
def test_scores_are_invariant_to_class_permutation(alpha, random):
    shuffled = np.array(random.sample(list(alpha), len(alpha)))
    scores = approx.decompose(alpha)
    for name, value in approx.decompose(shuffled)._asdict().items():
        assert compute_scaled_error(name, value, scores, alpha) <= (
            4e-14 if name == "remainder" else ROUNDING
        )


@given(rows, st.floats(1.01, 1e6))
def test_scaling_up_lowers_information_and_keeps_entropy(alpha, factor):
    before, after = approx.decompose(alpha), approx.decompose(alpha * factor)
    assert after.bald <= before.bald * (1 + ROUNDING)
    assert after.bald < before.bald or alpha.sum() < 1e-6
    assert after.predictive_entropy == pytest.approx(before.predictive_entropy, rel=ROUNDING, abs=0)


@given(alphas(classes=(3, 4, 10), alpha_range=(1e-100, 1e100)))
def test_merging_two_classes_never_raises_information(alpha):
    merged = [alpha[0] + alpha[1], *alpha[2:]]
    assert approx.bald(merged) <= approx.bald(alpha) * (1 + ROUNDING)


@given(alphas(classes=2, alpha_range=(1e-12, 1e12)))
def test_two_class_scores_match_the_beta_formulas(alpha):
    with mpmath.workdps(80):
        a, b = map(mpmath.mpf, alpha)
        mean, psi = a / (a + b), mpmath.digamma
        expected = psi(a + b + 1) - mean * psi(a + 1) - (1 - mean) * psi(b + 1)
        variance = a * b / ((a + b) ** 2 * (a + b + 1))
        truth = float(expected), float(variance / (2 * mean * (1 - mean)))
    np.testing.assert_allclose(
        (approx.expected_entropy(alpha), approx.taylor_bald(alpha)), truth, ROUNDING
    )


@given(rows)
def test_decomposition_satisfies_its_identities(alpha):
    entropy, expected, bald, taylor, remainder = approx.decompose(alpha)
    assert abs(taylor - remainder - bald) <= ROUNDING * (taylor + bald)
    assert abs(entropy - expected - bald) <= ROUNDING * entropy


@given(alphas(alpha_range=(1e-3, 1e3)))
def test_scores_reach_their_limits_at_extreme_totals(alpha):
    p, classes = alpha / alpha.sum(), len(alpha)
    diffuse, sharp = approx.decompose(p * 1e-40), approx.decompose(p * 1e40)
    assert diffuse.bald == pytest.approx(diffuse.predictive_entropy, rel=ROUNDING, abs=0)
    assert diffuse.expected_entropy / 1e-40 == pytest.approx(math.pi**2 / 6 * (1 - p @ p), rel=1e-8)
    assert sharp.bald == pytest.approx(sharp.taylor_bald, rel=ROUNDING, abs=0)
    terms = (np.sum(1 / p) - 1) / 12, (classes - 1) / 2
    assert sharp.remainder * 1e80 == pytest.approx(terms[0] - terms[1], abs=1e-13 * sum(terms))


SWITCHES = {
    "fast path minimum": lambda x, other: [x * formulas.FAST_PATH_MIN_ALPHA, 1 + other],
    "fast path maximum": lambda x, other: [x * formulas.FAST_PATH_MAX_TOTALS[DOUBLE], 1 + other],
    "upscaling": lambda x, other: [
        x * concentration.MIN_UNSCALED_TOTAL,
        concentration.MIN_UNSCALED_TOTAL / (2 + other),
    ],
    "downscaling": lambda x, other: [
        x * concentration.MAX_UNSCALED_TOTAL,
        concentration.MAX_UNSCALED_TOTAL / (2 + other),
    ],
    "largest class": lambda x, other: [x * other, other, other / 3],
    "exponent of the logarithm": lambda x, other: [other * 1e-30, x * other * 0.5e-30],
}


@pytest.mark.parametrize("switch", SWITCHES)
@given(other=st.floats(1e-3, 1e3))
def test_scores_are_continuous_at_regime_boundaries(switch, other):
    sides = np.array([SWITCHES[switch](x, other) for x in (1 - 2**-52, 1, 1 + 2**-52)])
    truth = reference.decompose(sides[1])
    for name, values in approx.decompose(sides)._asdict().items():
        assert compute_scaled_error(name, values, truth, sides).max() <= (
            2e-14 if name == "remainder" else ROUNDING
        )


@pytest.mark.parametrize("alpha", [(1, 1), (0.3, 0.8, 2.5), (40, 1.5, 0.5, 7)])
def test_expected_entropy_matches_quadrature_over_beta_marginals(alpha):
    def integrate_marginal(a, b):
        weight = lambda x: x ** (a - 1) * (1 - x) ** (b - 1) / mpmath.beta(a, b)  # noqa: E731
        return mpmath.quad(lambda x: -x * mpmath.log(x) * weight(x), [0, 0.5, 1])

    with mpmath.workdps(30):
        total = sum(map(mpmath.mpf, alpha))
        integral = sum(integrate_marginal(mpmath.mpf(a), total - a) for a in alpha)
    assert approx.expected_entropy(alpha) == pytest.approx(float(integral), rel=ROUNDING, abs=0)


@pytest.mark.parametrize("alpha", [(1, 1), (0.5, 2, 5), (1.5,) * 10])
def test_monte_carlo_matches_bald_and_differs_from_taylor_bald(alpha, rng):
    draws = rng.dirichlet(alpha, 400_000)
    divergences = (draws * np.log(draws * sum(alpha) / alpha)).sum(axis=1)
    standard_error = divergences.std(ddof=1) / math.sqrt(len(draws))
    assert abs(divergences.mean() - approx.bald(alpha)) < 4 * standard_error
    assert abs(divergences.mean() - approx.taylor_bald(alpha)) > 8 * standard_error
