import numpy as np
import pytest
from hypothesis import given

import approx
from approx import reference, textbook
from approx.testing import REGIMES, alphas, check_formula


@pytest.mark.parametrize("quantity", approx.Decomposition._fields)
def test_check_formula_passes_our_scores_in_every_regime(quantity):
    result = check_formula(getattr(approx, quantity), quantity, 1e-13, samples=30)
    assert result.passed
    assert set(result.worst_errors) == set(REGIMES)


def test_check_formula_fails_textbook_bald_with_a_small_counterexample():
    result = check_formula(textbook.bald)
    case = result.counterexample
    assert not result.passed
    assert len(case.alpha) == 2
    assert all(value == float(f"{value:.1e}") for value in case.alpha)
    assert case.expected == reference.bald(case.alpha)
    assert case.actual == textbook.bald(np.array([case.alpha]))[0]
    assert "FAIL" in str(result)
    assert check_formula(textbook.bald, alpha_range=(0.1, 10)).passed


@pytest.mark.parametrize(
    "is_faulty",
    [
        lambda a: a.sum(1) < 1e-9,
        lambda a: a.min(1) > 1e10,
        lambda a: (a.sum(1) > 20) & (a.sum(1) < 30),
        lambda a: a.max(1) > 1e18 * np.sort(a)[:, -2],
        lambda a: (a.shape[1] == 100) & (a.min(1) > 1),
        lambda a: a.max(1) == a.min(1),
    ],
)
def test_check_formula_detects_a_relative_error_of_1e_6_in_one_regime(is_faulty):
    result = check_formula(lambda a: approx.bald(a) * (1 + 1e-6 * is_faulty(a)))
    assert is_faulty(np.array([result.counterexample.alpha]))


def raise_if_large(alpha):
    if alpha.max() > 1e5:
        raise OverflowError("too large")
    return approx.bald(alpha)


@pytest.mark.parametrize(
    ("function", "expected_text"),
    [
        (raise_if_large, "OverflowError: too large"),
        (lambda a: np.where(a.min(1) < 1e-6, np.nan, approx.bald(a)), "got      nan"),
        (lambda a: approx.bald(a).sum(), "got      shape () for input"),
    ],
)
def test_check_formula_reports_an_exception_a_nan_or_a_wrong_shape(function, expected_text):
    result = check_formula(function, samples=20)
    assert not result.passed
    assert expected_text in str(result)


def test_check_formula_applies_classes_dtype_and_alpha_range():
    def assert_options(alpha):
        assert (alpha.dtype, alpha.shape[1]) == (np.float32, 7)
        assert 2 <= alpha.min() <= alpha.max() <= 50
        return approx.bald(alpha)

    assert check_formula(assert_options, classes=7, dtype="float32", alpha_range=(2, 50)).passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantity": "mi"}, "other must be a function or one of .*'mi'"),
        ({"classes": 1}, "classes must be from 2 to 100,000; got 1"),
        ({"alpha_range": (0, 1)}, "alpha must be positive.*; got 0 to 1"),
        ({"dtype": int}, "dtype must be one of float64, .*; got <class 'int'>"),
        ({"rtol": np.nan}, "rtol must be finite and at least 0; got nan"),
        ({"samples": 0}, "samples must be at least 1; got 0"),
        ({"inputs": ["alpha", np.ones(2)]}, "inputs must be all example arrays, or all domains"),
        ({"inputs": "logits"}, "inputs must be alpha alone for other='bald'; got logits"),
    ],
)
def test_check_formula_names_an_invalid_option_and_its_value(options, message):
    with pytest.raises(ValueError, match=message):
        check_formula(approx.bald, **options)


@given(alphas("large", classes=4, alpha_range=(1, 1e6)))
def test_strategy_stays_within_its_regime(alpha):
    assert alpha.shape == (4,)
    assert 100 <= alpha.min() <= alpha.max() <= 1e6
