from functools import partial

import dask.array
import numpy as np
import pandas as pd
import pytest
import torch

import approx
from approx import reference
from approx.dirichlet.losses import LOSSES
from approx.testing import Logits, check_formula, check_rounding

QUICK = {"classes": (2, 3, 10), "samples": 20}
each_format = pytest.mark.parametrize(
    "limits",
    [
        {"dtype": "float64", "rtol": 1e-13, "alpha_range": (1e-100, 1e100)},
        {"dtype": "float32", "rtol": 1e-6, "alpha_range": (1e-15, 1e15)},
    ],
    ids=["float64", "float32"],
)
NAMES = ["epkl", "reverse_mutual_information", "vacuity", "differential_entropy", "kl_divergence"]


@each_format
@pytest.mark.parametrize("name", NAMES)
def test_divergences_meet_the_error_bound(name, limits):
    check_formula(getattr(approx, name), name, **limits, **QUICK).require()


@each_format
def test_kl_meets_the_error_bound_for_any_beta(limits):
    check_rounding(approx.kl_divergence, inputs=["alpha"] * 2, **limits, **QUICK).require()


@each_format
@pytest.mark.parametrize("loss", LOSSES)
def test_losses_meet_the_error_bound(loss, limits):
    function = partial(
        approx.evidential_loss, head=None, loss=loss, kl_weight=int(loss == "type-ii")
    )
    check_rounding(function, inputs=["alpha", "labels"], **limits, **QUICK).require()


@pytest.mark.parametrize(
    ("alpha", "beta"),
    [
        ([1, 1e-27], [3e82, 1e-100]),
        ([1e80, 5], [3e80, 5]),
        ([1e-3, 1e-20], [2e-3, 1e-20]),
        ([7e60] * 3, [1e40] * 3),
    ],
)
def test_kl_is_accurate_with_a_shared_dominant_class(alpha, beta):
    assert approx.kl_divergence(alpha, beta) == pytest.approx(
        reference.kl_divergence(alpha, beta), rel=1e-13, abs=0
    )
    assert approx.kl_divergence(alpha, alpha) == 0


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-14), (np.float32, 1e-6)])
@pytest.mark.parametrize("classes", [2, 3, 100])
def test_kl_to_uniform_keeps_its_relative_accuracy_for_alpha_above_one(classes, dtype, rtol, rng):
    scales = np.geomspace(1, 1e6, 40)[:, None]
    alpha = (1 + scales * rng.uniform(0.5, 2, (40, classes))).astype(dtype)
    np.testing.assert_allclose(approx.kl_divergence(alpha), reference.kl_divergence(alpha), rtol)


def test_kl_is_accurate_for_one_large_float32_alpha():
    alpha = torch.tensor([1e8] + [1] * 9, requires_grad=True)
    (value := approx.kl_divergence(alpha)).backward()
    assert (value.item(), alpha.grad[0].item()) == pytest.approx((143.9843, 9e-8), rel=1e-6)


def test_losses_match_their_defining_expectations():
    definitions = {
        "expected-cross-entropy": lambda mu: -np.log(mu[:, 1]),
        "expected-squared-error": lambda mu: ((mu - [0, 1, 0]) ** 2).sum(-1),
    }
    loss = partial(approx.evidential_loss, [2, 3, 5], 1, head=None)
    for name, f in definitions.items():
        assert loss(loss=name) == pytest.approx(approx.expectation(f)([2, 3, 5]), rel=1e-9)
    assert loss(kl_weight=2) == pytest.approx(2 * reference.kl_divergence([2, 1, 5]) - np.log(0.3))


@pytest.mark.parametrize("head", approx.HEADS)
def test_heads_match_explicit_alpha(head, rng):
    for dtype, limit, rtol in (("float32", 100, 1e-6), ("float64", 200, 1e-14)):
        function = partial(approx.expected_entropy, head=head)
        check_rounding(function, dtype, inputs=Logits(limit), rtol=rtol, **QUICK).require()
    wide = rng.normal(0, 3, (3, 2500))
    np.testing.assert_allclose(
        approx.bald(wide, head=head), approx.bald(approx.to_alpha(wide, head)), 1e-14
    )


def test_logit_gradients_are_accurate_for_a_dominant_class():
    function = partial(approx.bald, head="exp")
    check_rounding(function, gradient=True, inputs=Logits(40), rtol=1e-11, **QUICK).require()


def test_training_functions_handle_limits_and_reject_invalid_input():
    assert approx.kl_divergence([0, 1]) == -approx.differential_entropy([0, 1]) == np.inf
    assert approx.bald([1e305, 1]) == pytest.approx(reference.bald([1e305, 1]), rel=1e-14, abs=0)
    refusals = {
        "label is 2; it must be an integer from 0 to 1": lambda: approx.evidential_loss(
            torch.ones(1, 2), [2]
        ),
        "label is 0.5; it must be an integer": lambda: approx.evidential_loss([1, 2], 0.5),
        "one class number for each row": lambda: approx.evidential_loss(np.ones((2, 2)), np.eye(2)),
        "beta is 0": lambda: approx.kl_divergence([1, 2], [1, 0]),
        "logit 800.0 gives no finite": lambda: approx.bald(np.float32([800, 0]), head="exp"),
        "logit nan": lambda: approx.bald([np.nan, 0], head="relu+1"),
        "unknown head": lambda: approx.bald([1, 2], head="tanh"),
        "another name": lambda: approx.bald(np.ones((2, 2)), 0, dim=1),
        "indexed differently": lambda: approx.evidential_loss(
            pd.DataFrame(np.eye(2)), pd.Series([0, 1], [1, 0])
        ),
    }
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_beta_follows_the_class_axis(rng):
    alpha, beta = rng.lognormal(size=(3, 3)), [1, 2, 3]
    np.testing.assert_allclose(
        approx.kl_divergence(alpha.T, beta, dim=0), reference.kl_divergence(alpha, beta), 1e-13
    )


def test_a_dask_array_stays_lazy(rng):
    logits, labels = rng.normal(size=(4, 9)), rng.integers(4, size=9)
    lazy = dask.array.from_array(logits, (2, 5))
    assert approx.bald(lazy, 0).shape == (9,)  # Computing it would refuse the negative values.
    divergence = approx.kl_divergence(abs(lazy), [1, 2, 3, 4], 0).compute()
    np.testing.assert_array_equal(divergence, approx.kl_divergence(abs(logits), [1, 2, 3, 4], 0))
    actual = approx.evidential_loss(lazy, labels, 0, kl_weight=2).compute()
    np.testing.assert_array_equal(actual, approx.evidential_loss(logits, labels, 0, kl_weight=2))
