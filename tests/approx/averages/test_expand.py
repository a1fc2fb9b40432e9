import mpmath
import numpy as np
import pytest
import torch
from scipy.special import entr, polygamma, zeta

import approx
from approx import reference
from approx.testing import TraceError


def compute_entropy(mu):
    return entr(mu).sum(-1)


def compute_non_separable_entropy(mu):
    return torch.log(torch.exp(-(mu * mu.log()).sum(-1) / 100)) * 100


@pytest.mark.parametrize("order", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("f", [compute_entropy, compute_non_separable_entropy])
def test_expansion_of_the_entropy_is_the_papers_series(f, order, rng):
    for classes in (2, 3, 5):
        alpha = 10 ** rng.uniform(-0.5, 2, (4, classes)) * [[1], [1], [1e6], [1e15]]
        series, taylor = approx.expand(f, order), reference.taylor_bald(alpha, order=order)
        np.testing.assert_allclose(-series.correction(alpha), taylor, 1e-11)
        np.testing.assert_allclose(series(alpha), approx.predictive_entropy(alpha) - taylor, 1e-10)


@pytest.mark.parametrize("f", [compute_entropy, compute_non_separable_entropy])
def test_correction_matches_taylor_bald_for_thousands_of_classes(f, rng):
    alpha = 10 ** rng.uniform(-2, 9, 2000)
    assert -approx.expand(f).correction(alpha) == pytest.approx(
        approx.taylor_bald(alpha), rel=1e-11, abs=0
    )


def test_expansion_of_a_polynomial_is_exact_at_its_degree(rng):
    a, b, c, d = (alpha := 10 ** rng.uniform(-1, 2, (4, 5)))
    series = approx.expand(lambda mu: mu[:, 0] ** 3 * mu[:, 1] ** 2 * mu[:, 2], 6)
    rising = np.prod([a + b + c + d + n for n in range(6)], 0)
    np.testing.assert_allclose(
        series(alpha.T), a * (a + 1) * (a + 2) * b * (b + 1) * c / rising, 1e-11
    )


@pytest.mark.parametrize(
    "f",
    [
        lambda mu: abs(mu - 0.5).sum(-1),
        lambda mu: mu.max(-1),
        lambda mu: np.sort(mu)[:, 0],
        lambda mu: np.where(mu[:, 0] > 0.5, mu[:, 0], 0),
        lambda mu: 1.0 * (mu[:, 0] >= 0.5),
        lambda mu: torch.relu(mu[:, 0] - 0.5) ** 2,
        lambda mu: np.sqrt(((mu - 0.5) ** 2).sum(-1)),
        lambda mu: abs(mu[:, 0] - 0.5) ** 1.5,
        lambda mu: 1 / (mu[:, 0] - 0.5),
    ],
)
def test_expansion_raises_where_f_is_not_smooth_at_the_mean(f):
    series = approx.expand(f)
    assert np.isfinite(series([3, 1]))
    with pytest.raises(ValueError, match=r"no Taylor expansion of order 2 at alpha = \[1.0, 1.0\]"):
        series([[3, 1], [1, 1]])


def test_expansion_is_correct_at_a_removable_kink():
    series = approx.expand(lambda mu: (abs(mu - 0.5) ** 2).sum(-1))
    assert series([1, 1]) == pytest.approx(1 / 6, rel=1e-12)


@pytest.mark.parametrize("largest", [1e30, 1e100, 1e250])
def test_correction_is_accurate_at_a_dominant_class(largest):
    alpha = [largest, 1, 0.5]
    assert -approx.expand(compute_entropy, 12).correction(alpha) == pytest.approx(
        reference.taylor_bald(alpha, order=12), rel=1e-10, abs=0
    )


def test_expansion_raises_where_rounding_the_mean_changes_the_terms():
    with pytest.raises(ValueError, match="rounding"):
        approx.expand(lambda mu: np.log(1 - mu[:, 0]))([1e14, 1])


def test_expansion_of_trigamma_matches_mpmath():
    series = approx.expand(lambda mu: polygamma(1, mu + 1).sum(-1), 2)
    terms = [
        mpmath.psi(1, p + 1) + mpmath.psi(3, p + 1) * p * (1 - p) / 22 for p in (0.2, 0.3, 0.5)
    ]
    assert series([2, 3, 5]) == pytest.approx(float(sum(terms)), 1e-13)


def test_expand_rejects_unsupported_functions():
    with pytest.raises(TraceError, match="cannot be expanded"):
        approx.expand(lambda mu: zeta(mu + 2, mu).sum(-1))([1, 2])
    with pytest.raises(ValueError, match="mixed derivatives"):
        approx.expand(compute_non_separable_entropy, 6)(np.ones(1000))
    with pytest.raises(TraceError, match="leaves the trace through float"):
        approx.expand(lambda mu: mu[:, 0] * float(mu.max()))([1, 2])
