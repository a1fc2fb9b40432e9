"""Longer Taylor sums, the bounds, and each statement of docs/mathematics.md."""

import math

import numpy as np
import pytest
from flint import arb
from hypothesis import given
from hypothesis import strategies as st

import approx
from approx import reference
from approx.dirichlet.concentration import MAX_UNSCALED_TOTAL
from approx.testing import alphas


def ratio(alpha):
    return approx.taylor_bald(alpha) / approx.bald(alpha)


@given(alphas(classes=(2, 3, 10), alpha_range=(1e-6, 1e100)), st.sampled_from([3, 4, 7, 20]))
def test_series_matches_raw_moments(alpha, order):
    terms = reference.certify(
        lambda: [
            function(reference.taylor_term_balls(alpha.tolist(), order))
            for function in (sum, lambda balls: sum(map(abs, balls)))
        ]
    )
    assert abs(approx.taylor_bald(alpha, order=order) - terms[0]) <= 1e-13 * terms[1]


@pytest.mark.parametrize("small", [1e-100, 0.0, -0.0])
def test_overflow_is_infinite_with_the_last_terms_sign(small):
    assert approx.taylor_bald([small, 1, small], order=20) == math.inf
    assert approx.taylor_bald([small, 1, small], order=19) == -math.inf


@pytest.mark.parametrize("order", [1, 101, 2.5])
def test_taylor_bald_rejects_invalid_order(order):
    with pytest.raises((ValueError, TypeError), match=r"order|integer"):
        approx.taylor_bald([1, 2], order=order)


@given(
    alphas(alpha_range=(1e-300, 1e307))
    | alphas()
    | alphas(dtype=np.float32, alpha_range=(1e-37, 1e37))
)
def test_bounds_hold_in_floating_point(alpha):
    lower, upper = approx.remainder_bounds(alpha)
    assert float(lower) <= reference.remainder(alpha) <= float(upper)
    # Rows that are rescaled against overflow have no guarantee on R's own digits.
    if float(alpha.max()) < MAX_UNSCALED_TOTAL:
        assert lower <= approx.remainder(alpha) <= upper
    assert np.isfinite([lower, upper]).all()


@given(alphas("evidential", alpha_range=(1, 1e12)))
def test_bounds_tighten_as_all_alpha_grow(alpha):
    lower, upper = approx.remainder_bounds(alpha)
    assert (upper - lower) / approx.taylor_bald(alpha) <= 0.06 / alpha.min() ** 3 + 1e-12


@given(alphas())
def test_remainder_satisfies_simple_bounds(alpha):
    total, remainder = alpha.sum(), approx.remainder(alpha)
    c = (len(alpha) - 1) / (2 * total * (total + 1))
    assert -c < remainder < np.minimum(0.5, 1 / (12 * alpha)).sum() / total - c
    assert abs(remainder) < len(alpha) / (2 * total)


@pytest.mark.parametrize("classes", [2, 5, 10])
def test_uniform_alpha_reaches_its_limit(classes):
    scaled = approx.remainder([1e20 / classes] * classes) * 1e40
    assert scaled == pytest.approx((classes - 1) * (classes - 5) / 12, abs=1e-13)


def test_taylor_relative_error_depends_on_the_small_alphas():
    assert ratio([1e18, 1, 1]) == pytest.approx(1 / (2 * (1 - np.euler_gamma)), rel=1e-14)
    assert ratio([1e6] + [0.01] * 9) == pytest.approx(12.4, abs=0.05)
    assert approx.taylor_bald([0.01] * 4) > math.log(4)


@given(alphas(alpha_range=(1, 1e100)))
def test_ratio_is_bounded_above_a_floor_of_one(alpha):
    assert 0.8628 < ratio(alpha) < 1.18264


@pytest.mark.parametrize("classes", range(2, 7))
def test_ball_arithmetic_proves_the_lower_bound_for_small_totals(classes):
    """The computer-assisted step: T/I > 0.8628 for uniform α with K ≤ α₀ ≤ 6.3."""

    def g(x):
        return x * ((x + 1).digamma() - x.log())

    def holds_on(low, high, depth=0):
        # g rises, so α₀I ≤ K·g(high/K) − g(low) on the whole interval.
        most = classes * g(high / classes) - g(low)
        if (classes - 1) * low / (2 * (low + 1)) > arb("0.8628") * most:
            return True
        middle = ((low + high) / 2).mid()
        return depth < 20 and holds_on(low, middle, depth + 1) and holds_on(middle, high, depth + 1)

    assert holds_on(arb(classes), arb(6.3))


def test_taylor_score_ranks_as_vacuity(rng):
    alpha = rng.lognormal(size=(500, 4))
    assert (np.argsort(approx.taylor_bald(alpha)) == np.argsort(4 / alpha.sum(axis=1))).all()


def test_series_diverges_unless_both_means_are_a_half():
    def error(alpha, order):
        return abs(approx.taylor_bald(alpha, order=order) / approx.bald(alpha) - 1)

    assert [error([1] * 10, n) for n in (2, 3, 6)] == pytest.approx([0.095, 0.39, 2.6], rel=0.01)
    assert error([3, 4], 100) > 100 * error([3, 4], 10)
    assert error([3, 3], 100) < error([3, 3], 10) / 100
