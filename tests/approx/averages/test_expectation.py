import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import betainc, digamma, entr, poch

import approx
from approx import reference
from approx.testing import check_formula


def compute_entropy(mu):
    return entr(mu).sum(-1)


def compute_bhattacharyya(alpha):
    return poch(alpha[:, 0], 0.5) * poch(alpha[:, 1], 0.5) / alpha.sum(-1)


def compute_mean_log(alpha):
    return (digamma(alpha) - digamma(alpha.sum(-1, keepdims=True))).sum(-1)


SMOOTH = {
    "entropy": (compute_entropy, reference.expected_entropy),
    "log": (lambda mu: torch.log(mu).sum(-1), compute_mean_log),
    "root": (lambda mu: np.sqrt(mu[..., 0] * mu[..., 1]), compute_bhattacharyya),
}


@pytest.mark.parametrize("classes", [2, 3, 4])
@pytest.mark.parametrize("name", SMOOTH)
def test_quadrature_reaches_its_tolerance_and_bounds_its_error(name, classes, rng):
    f, closed_form = SMOOTH[name]
    corners = [[0.05] * classes, [1e6] * classes, [1e6] + [0.05] * (classes - 1)]
    alpha = np.vstack([corners, 10 ** rng.uniform(-1.3, 6, (12, classes))])
    value, error = approx.expectation(f).with_error(alpha)
    exact = closed_form(alpha)
    # SciPy's poch has eleven digits.
    assert (abs(value - exact) <= error + 2e-11 * abs(exact) * (name == "root")).all()
    assert (error <= 1e-9 * abs(exact)).all()


@pytest.mark.parametrize(
    ("f", "alpha", "exact"),
    [
        (lambda mu: 1.0 * (mu[:, 0] < 0.3), [2, 3, 1], betainc(2, 4, 0.3)),
        (lambda mu: mu.max(-1), [1, 1, 1], 11 / 18),
        (lambda mu: 1 / mu[:, 0], [1.2, 3], 3.2 / 0.2),
        (lambda mu: np.log(mu[:, 0]), [1e-4, 3], digamma(1e-4) - digamma(3.0001)),
        (lambda mu: (1 - mu[:, 0]) ** 0.1, [2, 0.05], poch(0.05, 0.1) / poch(2.05, 0.1)),
    ],
)
def test_with_error_bounds_an_integral_that_misses_the_tolerance(f, alpha, exact):
    value, error = approx.expectation(f).with_error(alpha)
    assert abs(value - exact) <= error < np.inf


@pytest.mark.parametrize("classes", [2, 3, 4, 6])
@pytest.mark.parametrize("width", [1e-2, 1e-6])
def test_with_error_bounds_a_narrow_window(classes, width):
    def compute_window(mu):
        return 1.0 + ((mu[:, -1] > 0.41) & (mu[:, -1] < 0.41 + width))

    value, error = approx.expectation(compute_window).with_error([2] * classes)
    expected = 1 + np.diff(betainc(2, 2 * classes - 2, [0.41, 0.41 + width]))
    assert abs(value - expected) <= error < (1e-10 if classes == 2 else 1e-2)


@pytest.mark.parametrize(
    ("f", "alpha"),
    [
        (lambda mu: mu[:, 0] ** 20, [1] * 100),
        (lambda mu: 1.0 * (mu[:, 0] > 0.9), [1] * 10),
        (lambda mu: 1 / mu[:, 0], [1] * 6),
        (lambda mu: 1 / mu[:, 0], [0.9, 2, 3]),
        (lambda mu: np.log(mu[:, 0]), [1e-3, 1, 1]),
        (compute_entropy, [1e-7] * 6),
    ],
)
def test_expectation_raises_if_rare_samples_dominate(f, alpha):
    with pytest.raises(approx.IntegrationError):
        approx.expectation(f, draws=4096)(alpha)


def test_expectation_of_a_logarithm_is_accurate_where_the_probability_underflows():
    value = approx.expectation(lambda mu: np.log(mu[:, 0]))([1e-3, 1])
    assert value == pytest.approx(-1000, rel=1e-10)


@pytest.mark.parametrize("name", SMOOTH)
def test_sampling_bounds_its_error(name, rng):
    f, closed_form = SMOOTH[name]
    alpha = 10 ** rng.uniform(-1.3, 3, (20, 7))
    value, error = approx.expectation(f, draws=2048).with_error(alpha)
    expected = closed_form(alpha)
    assert (abs(np.nan_to_num(value) - expected) <= error).all()
    assert np.median(error / abs(expected)) < 0.01


def test_per_class_integrates_sums_and_rejects_products(rng):
    alpha, weights = 10 ** rng.uniform(-1.3, 6, (2, 300)), np.arange(300)
    np.testing.assert_allclose(
        approx.expectation(compute_entropy, per_class=True)(alpha),
        reference.expected_entropy(alpha),
        1e-9,
    )
    weighted = approx.expectation(lambda mu: (mu * weights).sum(-1), per_class=True)
    np.testing.assert_allclose(weighted(alpha), alpha @ weights / alpha.sum(1), 1e-9)
    dominant = approx.expectation(lambda mu: (mu**2 * [0, 1, 2]).sum(-1), per_class=True)
    assert dominant([1e6, 1, 1]) == pytest.approx(6 / 1000002 / 1000003, rel=1e-9, abs=0)
    with pytest.raises(ValueError, match="a sum"):
        approx.expectation(lambda mu: mu.prod(-1), per_class=True)([1, 2, 3])


def test_expectation_keeps_containers_and_rejects_invalid_input():
    mean = approx.expectation(compute_entropy)
    assert mean(torch.ones(2, 1, 2)).shape == (2, 1)
    assert mean(pd.DataFrame([[1, 1]], ["x"])).to_dict() == {"x": pytest.approx(0.5)}
    with pytest.raises(approx.InvalidAlphaError, match="row 1, class 0"):
        mean([[1, 1], [0, 1]])
    with pytest.raises(ValueError, match="one value for each"):
        approx.expectation(np.sum)([1, 1])


def test_check_formula_compares_with_an_expectation():
    definition, options = approx.expectation(compute_entropy), {"classes": [2, 3]}
    check_formula(approx.expected_entropy, definition, **options).require()
    assert check_formula(approx.predictive_entropy, definition, **options).diagnosis == "wrong"
    perturbed = check_formula(
        lambda a: approx.expected_entropy(a) * (1 + 1e-7), definition, **options
    )
    assert perturbed.diagnosis == "wrong"


def test_check_formula_is_undecided_if_the_integral_is_inaccurate():
    result = check_formula(
        approx.expected_entropy, approx.expectation(compute_entropy, draws=512), classes=6
    )
    assert result.diagnosis == "undecided"
    assert "too large to tell" in result.notes[-1]
