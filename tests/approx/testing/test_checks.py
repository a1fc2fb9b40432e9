import inspect
import json
import math

import numpy as np
import pytest
import torch
from scipy.special import expit, gammaln

import approx
from approx import textbook
from approx.testing import Reals, TraceError, check_formula, check_rounding
from benchmarks import planted_faults

QUICK = {"classes": (2, 5), "samples": 20}


def entropy(alpha):
    return torch.distributions.Dirichlet(alpha).entropy()


@pytest.mark.parametrize("fault", planted_faults.FAULTS, ids=lambda fault: fault.faulty.__name__)
def test_check_formula_gives_the_diagnosis_and_line_of_a_planted_fault(fault):
    result = fault.check(fault.faulty, **QUICK)
    # These two faults first change a value on the line after their own.
    offset = fault.faulty.__name__ in ("spread_by_raw_moments", "charbonnier_without_root")
    assert (result.diagnosis, result.culprit.line) == (fault.diagnosis, fault.line + offset)
    check_rounding(fault.correct, inputs=fault.inputs, **QUICK).require()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, None])
def test_check_rounding_locates_an_unstable_line_in_torch(dtype):
    result = check_rounding(entropy, dtype, **QUICK)
    assert result.diagnosis == "unstable"
    lines, first_line = inspect.getsourcelines(torch.distributions.Dirichlet.entropy)
    assert result.culprit.file.endswith("dirichlet.py")
    assert result.culprit.line - first_line in range(len(lines))
    assert result.culprit.operation == "sub"
    assert result.culprit.digits_lost > 1
    assert result.culprit.source in str(result)
    with pytest.raises(AssertionError):
        exec(result.counterexample.code, globals().copy())
    with pytest.raises(AssertionError, match="loses"):
        result.require()
    assert (
        json.loads(json.dumps(result.to_dict(), allow_nan=False))["culprit"]["line"]
        == result.culprit.line
    )


def test_regression_test_passes_for_the_fixed_formula():
    result = check_rounding(lambda x: np.exp(x) - 1, inputs=Reals(-1, 1))
    exec(result.counterexample.code, {**globals(), "fn": np.expm1})
    with pytest.raises(AssertionError):
        exec(result.counterexample.code, {**globals(), "fn": lambda x: 1.5 * np.expm1(x)})


def test_check_rounding_excuses_an_ill_conditioned_result_with_a_note():
    result = check_rounding(lambda x: np.log(x * 3), inputs=Reals(1 / 3, 1))
    assert result.passed
    assert "excused" in result.notes[0]


def test_culprit_is_not_an_error_that_the_result_ignores():
    def formula(x):
        negligible = (1 + x * 1e-30) - 1
        cancelled = 1 - expit(x)
        return cancelled + negligible * 1e-90

    assert "cancelled =" in check_rounding(formula, inputs=Reals(1, 60)).culprit.source


def test_check_rounding_fails_a_nan_gradient_of_a_correct_value():
    def formula(x):
        return torch.where(x > 30, x, torch.log1p(torch.exp(x)))

    assert check_rounding(formula, inputs=Reals(-30, 1000)).passed
    result = check_rounding(formula, gradient=True, inputs=Reals(-30, 1000))
    assert math.isnan(result.counterexample.actual)
    assert "grad" in result.counterexample.result


def test_check_rounding_passes_our_kernel_and_suggests_it_as_a_cure():
    check_rounding(approx.bald, **QUICK).require()
    check_rounding(approx.bald, torch.float32, gradient=True, **QUICK).require()
    alpha = torch.full((1, 3), 1e-8, requires_grad=True)
    (gradient,) = torch.autograd.grad(approx.bald(alpha), alpha)
    assert gradient.tolist() == [pytest.approx([-(np.pi**2) / 9] * 3, rel=1e-5)]
    result = check_formula(textbook.bald, **QUICK)
    assert result.diagnosis == "unstable"
    assert "approx.bald" in result.culprit.cure


def test_culprit_is_found_in_a_mean_over_the_batch():
    def compute_naive_loss(logits, labels):
        probabilities = logits.softmax(-1)
        return torch.nn.functional.nll_loss(probabilities.log(), labels)

    options = {"inputs": ["logits", "labels"], "dtype": torch.float32, **QUICK}
    culprit = check_rounding(compute_naive_loss, **options).culprit
    assert (culprit.source, culprit.kind) == ("probabilities = logits.softmax(-1)", "underflow")


def test_check_rounding_raises_where_check_formula_compares_floats():
    def compute_with_math(alpha):
        return np.array([math.lgamma(row[0] + 2.5) for row in alpha])

    check_formula(compute_with_math, lambda alpha: gammaln(alpha[:, 0] + 2.5), **QUICK).require()
    result = check_formula(compute_with_math, "bald", **QUICK)
    assert result.diagnosis == "undecided"
    assert "math" in result.notes[0]
    with pytest.raises(TraceError, match=r"leaves the trace.*\n.*math\.lgamma"):
        check_rounding(compute_with_math, **QUICK)


def test_check_formula_bounds_the_absolute_error_by_atol():
    def compute_shifted_bald(alpha):
        return approx.bald(alpha) + 1e-9

    assert check_formula(compute_shifted_bald, atol=2e-9, **QUICK).passed
    assert check_formula(compute_shifted_bald, atol=5e-10, **QUICK).diagnosis == "wrong"
