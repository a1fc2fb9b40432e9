import numpy as np
import pytest
from scipy import special

import approx
from approx.testing import Reals, check_formula

CASES = {
    "normal": (special.ndtr, lambda mean, variance: special.ndtr(mean / np.sqrt(1 + variance))),
    "gamma": (np.log, lambda shape, rate: special.digamma(shape) - np.log(rate)),
    "beta": (np.square, lambda a, b: a * (a + 1) / (a + b) / (a + b + 1)),
    "multivariate_normal": (
        lambda z: z[:, 0] * z[:, 1],
        lambda mean, covariance: mean[:, 0] * mean[:, 1] + covariance[:, 0, 1],
    ),
}


@pytest.mark.parametrize("distribution", CASES)
def test_check_formula_accepts_a_closed_form_and_rejects_a_perturbed_one(distribution):
    f, closed_form = CASES[distribution]
    definition = approx.expectation(f, distribution)
    options = {"classes": [2, 3], "samples": 100}
    check_formula(closed_form, definition, **options).require()
    result = check_formula(lambda a, b: closed_form(a, b) * (1 + 1e-6), definition, **options)
    assert result.diagnosis == "wrong"


def test_check_formula_applies_rtol_to_an_approximation():
    definition, inputs = approx.expectation(special.expit, "normal"), [Reals(0, 5), Reals(0, 10)]

    def compute_moderated(mean, variance):
        return special.expit(mean / np.sqrt(1 + np.pi * variance / 8))

    assert check_formula(compute_moderated, definition, 0.02, inputs=inputs).passed
    assert check_formula(compute_moderated, definition, 0.002, inputs=inputs).diagnosis == "wrong"


def test_check_formula_does_not_pass_if_the_expectation_does_not_exist():
    result = check_formula(
        lambda mean, variance: np.log(mean),
        approx.expectation(np.log, "normal"),
        inputs=[Reals(0.1, 0.9), Reals(1, 2)],
        samples=10,
    )
    assert (result.diagnosis, result.counterexample) == ("undecided", None)


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_check_formula_keeps_the_batch_shape_of_examples(shape):
    f, closed_form = CASES["normal"]
    definition = approx.expectation(f, "normal")
    check_formula(closed_form, definition, inputs=[np.full(shape, 0.5)] * 2).require()
