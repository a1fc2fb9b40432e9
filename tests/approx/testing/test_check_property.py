import json

import numpy as np
import pytest
import torch

from approx import textbook
from approx.testing import Reals, check_property, true_value

SMALL = Reals(1e-20, 1)


@pytest.mark.parametrize(
    "predicate",
    [
        lambda alpha: textbook.bald(alpha) >= 0,
        lambda alpha: (textbook.bald(2 * alpha) <= textbook.bald(alpha)).all(),
    ],
    ids=["sign", "monotonicity"],
)
def test_check_property_reports_a_rare_rounding_failure_as_unstable(predicate):
    result = check_property(predicate, classes=2)
    alpha = np.array([result.counterexample.alpha])
    assert result.diagnosis == "unstable"
    assert not predicate(alpha)
    assert true_value(predicate, alpha)
    assert result.culprit.operation == "subtract"
    assert "digamma(total + 1) - digamma(alpha + 1)" in result.culprit.source


def test_check_property_passes_a_true_predicate():
    result = check_property(lambda alpha: textbook.taylor_bald(alpha) >= 0, classes=[2, 10])
    result.require()
    assert (result.diagnosis, result.counterexample, result.culprit) == ("correct", None, None)


@pytest.mark.parametrize(
    "predicate",
    [
        lambda x, y: abs(x - 37.123) + abs(y - 410.7) > 1e-3,
        lambda x, y: ~((abs(x - 37.123) < 1e-3) & (abs(y - 410.7) < 1e-3)),
        lambda x, y: bool((np.hypot(x - 37.123, y - 410.7) > 1e-3).all()),
    ],
    ids=["comparison", "negated conjunction", "Python boolean"],
)
def test_check_property_finds_a_violation_on_a_trillionth_of_the_domain(predicate):
    result = check_property(predicate, inputs=[Reals(0, 1000)] * 2)
    assert (result.diagnosis, result.culprit) == ("wrong", None)
    assert result.counterexample.inputs == pytest.approx({"x": 37.123, "y": 410.7}, abs=1e-3)


def test_check_property_is_wrong_if_only_rounding_makes_it_true():
    assert check_property(lambda x: x + 1e-30 <= x, inputs=Reals(1, 2)).diagnosis == "wrong"


def test_check_property_shrinks_a_counterexample_that_its_code_reproduces():
    def predicate(alpha):
        return textbook.bald(alpha) <= 0.5

    result = check_property(predicate, classes=[2, 3])
    assert len(result.counterexample.alpha) == 2
    assert all(float(f"{x:.0e}") == x for x in result.counterexample.alpha)
    *setup, call = result.counterexample.code.splitlines()
    exec("\n".join(setup), namespace := {"np": np, "predicate": predicate})
    assert not eval(call, namespace)
    with pytest.raises(AssertionError, match="wrong: false in exact arithmetic"):
        result.require()
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["passed"] is False


@pytest.mark.parametrize(("rtol", "diagnosis"), [(0, "unstable"), (1e-14, "correct")])
def test_check_property_applies_rtol_to_an_equality(rtol, diagnosis):
    def is_symmetric(x):
        return x.sum(-1) == x[:, ::-1].sum(-1)

    result = check_property(is_symmetric, inputs=Reals(1, 9, per_class=True), classes=3, rtol=rtol)
    assert result.diagnosis == diagnosis


@pytest.mark.parametrize(("atol", "diagnosis"), [(0.09, "wrong"), (0.11, "correct")])
def test_check_property_applies_atol_to_a_negated_comparison(atol, diagnosis):
    assert (
        check_property(lambda x: ~(x > 0.9), inputs=Reals(0, 1), atol=atol).diagnosis == diagnosis
    )


def test_check_property_excuses_a_rounded_constant():
    bound = float(np.log(2))
    assert true_value(lambda x: np.log(x) <= bound, np.array([2.0])) == [False]
    assert check_property(lambda x: np.log(x) <= bound, inputs=Reals(1, 2)).diagnosis == "correct"


@pytest.mark.parametrize(
    ("predicate", "options", "operation"),
    [
        (lambda x: np.log(1 + x) > 0, {"inputs": np.array([1.0, 1e-20])}, "log"),
        (lambda x: np.allclose(np.log(1 + x), np.log1p(x), atol=0), {"inputs": SMALL}, "log"),
        (lambda x: np.isfinite(np.log1p(np.exp(x))), {"inputs": Reals(0, 1000)}, "exp"),
        (lambda x: torch.log(1 + x) > 0, {"inputs": Reals(1e-9, 1), "dtype": torch.float32}, "log"),
    ],
)
def test_check_property_names_the_operation_before_the_comparison(predicate, options, operation):
    result = check_property(predicate, **options)
    assert (result.diagnosis, result.culprit.operation) == ("unstable", operation)


def raise_if_large(x):
    if (x > 0.9).any():
        raise ValueError("x is too large")
    return x >= 0


@pytest.mark.parametrize(
    ("predicate", "options", "note"),
    [
        (lambda x: x > 0, {"assume": lambda x: x > 2}, "No input satisfied"),
        (lambda x: x > 0, {"timeout": 1e-9}, "timeout"),
        (raise_if_large, {}, "x is too large"),
    ],
)
def test_check_property_is_undecided_without_evidence(predicate, options, note):
    result = check_property(predicate, inputs=SMALL, **options)
    assert (result.diagnosis, result.passed) == ("undecided", False)
    assert note in str(result)


def test_check_property_skips_rows_that_assume_excludes():
    assert check_property(lambda x: x * x <= x, inputs=Reals(0, 5), assume=lambda x: x <= 1)


def test_check_property_rejects_a_predicate_that_returns_numbers():
    with pytest.raises(ValueError, match="must return booleans"):
        check_property(textbook.bald)
