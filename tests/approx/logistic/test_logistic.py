import itertools
import math

import numpy as np
import pytest
from flint import acb, arb, ctx
from hypothesis import given
from hypothesis import strategies as st

from approx import logistic
from approx.logistic import laplace, logit_integrals

means = st.floats(-30, 30)
variances = st.floats(-8, 4).map(lambda exponent: 10**exponent)


def integrate_reference(mean, variance):
    """E[σ] and the mutual information by Arb's rigorous quadrature, over ±16 deviations."""
    with ctx.workprec(128):
        spread = arb(variance).sqrt()

        def average(function):
            def integrand(z, analytic):
                return (
                    function(
                        1 / (1 + (-mean - spread * z).exp()),
                        1 / (1 + (mean + spread * z).exp()),
                        analytic,
                    )
                    * (-z * z / 2).exp()
                )

            return (
                acb.integral(integrand, -16, 16, rel_tol=2.0**-90, abs_tol=2.0**-130).real
                / (2 * arb.pi()).sqrt()
            )

        p, q = average(lambda p, q, _: p), average(lambda p, q, _: q)
        expected = average(lambda p, q, analytic: -p * p.log(analytic) - q * q.log(analytic))
        information = -p * p.log() - q * q.log() - expected
    assert information.rad() < 1e-13 * abs(information.mid())
    return float(p), float(information)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (logistic.information_gain, [0.111571775657, 0.175319401082, 1.62904826901]),
        (logistic.bald, [0.0937089613544, 0.1765997095, 0.564790160325]),
        (logistic.moderated, [0.5, 0.77684469453, 0.5]),
        (logistic.predictive, [0.5, 0.775200245397, 0.5]),
    ],
)
def test_scores_match_known_values(function, values):
    np.testing.assert_allclose(function([0, 2, 0], [1, 4, 100]), values, rtol=1e-11)


def assert_matches_quadrature(mean, variance):
    ours = logistic.predictive(mean, variance), logistic.bald(mean, variance)
    np.testing.assert_allclose(ours, integrate_reference(mean, variance), rtol=1e-11)


@given(means, variances)
def test_scores_match_quadrature(mean, variance):
    assert_matches_quadrature(mean, variance)


def test_scores_match_quadrature_at_domain_corners_and_regime_boundaries():
    switches = (logit_integrals.MAX_NARROW_VARIANCE, 1e-12)
    sides = [switch * side for switch in switches for side in (0.999, 1.001)]
    for mean, variance in itertools.product((-30, -1, 0, 30), (1e-8, 30, 1e4, *sides)):
        if variance > 1e-9 or abs(mean) < 30:
            assert_matches_quadrature(mean, variance)


@given(st.floats(allow_nan=False, allow_infinity=False), st.floats(0, allow_infinity=False))
def test_any_valid_input_gives_a_probability_and_an_information(mean, variance):
    assert (
        0 <= logistic.bald(mean, variance) == logistic.bald(-mean, variance) <= math.log(2) + 1e-15
    )
    for function in (logistic.predictive, logistic.moderated):
        assert function(mean, variance) + function(-mean, variance) == pytest.approx(1, abs=1e-14)
    assert 0 <= logistic.information_gain(mean, variance) < math.inf


@given(means, variances)
def test_information_grows_with_variance(mean, variance):
    assert logistic.bald(mean, variance) < logistic.bald(mean, variance * 1.01)


def test_scores_reach_their_limits_at_saturation_and_zero_variance():
    tail = math.exp(-200)
    assert logistic.information_gain(200, 4) == pytest.approx(2 * tail, rel=1e-14, abs=0)
    assert logistic.bald(200, 4) == pytest.approx(2 * tail * math.exp(2), rel=1e-10, abs=0)
    assert (
        logistic.predictive(-200, 0)
        == logistic.moderated(-200, 0)
        == pytest.approx(tail, rel=1e-14, abs=0)
    )
    assert logistic.bald(1, 0) == logistic.information_gain(1, 0) == 0


def test_bald_broadcasts_and_matches_row_by_row_results(rng):
    mean, variance = rng.normal(0, 5, (150, 1)), rng.lognormal(0, 2, 100)
    np.testing.assert_array_equal(
        logistic.bald(mean, variance), [logistic.bald(m, variance) for m in mean]
    )
    assert logistic.bald([], 1).shape == (0,)


@pytest.mark.parametrize("name", ["bald", "predictive", "moderated", "information_gain"])
@pytest.mark.parametrize(("mean", "variance"), [([0, np.nan], 1), (0, [1, -1]), (0, [1, np.inf])])
def test_invalid_mean_or_variance_is_rejected(name, mean, variance):
    with pytest.raises(ValueError, match=r"must be finite.* at index 1"):
        getattr(logistic, name)(mean, variance)


def test_logit_variance_uses_the_inverse_of_the_precision_matrix():
    factor = np.linalg.cholesky([[2.0, 1], [1, 3]]).T
    posterior = laplace.Posterior(np.zeros(2), factor, 1.0, 0.0)
    assert posterior.logit_moments(np.array([[1.0, 0]]))[1] == pytest.approx([0.6])


def test_point_score_is_independent_of_other_points(rng):
    mean, variance = rng.normal(0, 200, 100), 10 ** rng.uniform(-3, 3, 100)
    for function in (logistic.bald, logistic.predictive):
        assert function(mean, variance).tolist() == list(map(function, mean, variance, strict=True))


@pytest.mark.parametrize("variance", [0.5, 4, 100])
def test_predictive_is_lognormal_in_the_far_tail(variance):
    assert logistic.predictive(-600, variance) == pytest.approx(
        math.exp(-600 + variance / 2), rel=1e-11, abs=0
    )
