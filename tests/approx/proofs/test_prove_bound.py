import json
import math
import time

import numpy as np
import pytest
import torch
from scipy import special

import approx
from analysis.remainder.root_score import root_bald
from approx import reference, textbook
from approx.testing import (
    Alpha,
    Integers,
    Labels,
    Logits,
    Probabilities,
    Reals,
    TraceError,
    prove_bound,
    true_value,
)

UNIT = Reals(0, 1)


def compute_zero(x, *_):
    return 0 * x


def make_spike(center, width):
    return lambda x: np.exp(-(((x - center) / (center * width)) ** 2))


@pytest.mark.parametrize(
    ("approximation", "rtol", "classes", "largest"),
    [
        ("taylor_bald", 0.19, 2, 0.18264),
        (root_bald, 0.005, 1000, 0.002554),
    ],
)
def test_prove_bound_proves_the_documented_bounds(approximation, rtol, classes, largest):
    proof = prove_bound(approximation, "bald", inputs=Alpha(1, 1e6), classes=classes, rtol=rtol)
    low, high = proof.error_bounds
    assert (proof.status, proof.proved_share, proof.open_regions) == ("proved", 1, [])
    assert low == pytest.approx(largest, rel=1e-3)
    assert low <= high <= rtol
    assert proof.partitions[0].is_reduced == (classes > 2)


@pytest.mark.parametrize("classes", [2, 50])
def test_prove_bound_refutes_a_bound_just_below_the_largest_error(classes):
    largest = abs(
        reference.taylor_bald(row := [*[1] * (classes - 1), 100]) / reference.bald(row) - 1
    )
    options = {"inputs": Alpha(1, 100), "classes": classes, "rtol": float(largest) * (1 - 1e-9)}
    proof = prove_bound(textbook.taylor_bald, "bald", **options)
    case = proof.counterexample
    assert proof.status == "refuted"
    assert case.exact == pytest.approx(reference.bald(case.alpha), rel=1e-15)
    assert abs(case.approximation / case.exact - 1) > options["rtol"]
    assert largest <= proof.error_bounds[1] <= 1.03 * largest


@pytest.mark.parametrize("width", [1e-9, 1e-13])
@pytest.mark.parametrize("shape", ["gaussian", "lorentzian", "tent", "step"])
def test_prove_bound_finds_a_spike_in_one_variable(shape, width):
    center = 37.123456789

    def compute_spiked(x):
        distance = (x - center) / (center * width)
        bump = {
            "gaussian": np.exp(-(distance**2)),
            "lorentzian": 1 / (1 + distance**2),
            "tent": np.maximum(1 - abs(distance), 0),
            "step": np.where(abs(distance) < 1, 1.0, 0.0),
        }[shape]
        return np.log1p(x) * (1 + 0.5 * bump)

    proof = prove_bound(compute_spiked, np.log1p, inputs=Reals(1, 1e6), rtol=0.4)
    assert proof.status == "refuted"
    assert proof.counterexample.inputs["x"] == pytest.approx(center, rel=width)


def test_prove_bound_finds_a_spike_at_an_unsorted_row():
    center = (410, 37)

    def compute_spiked(alpha):
        first, second = (make_spike(x, 1e-9)(alpha[:, k]) for k, x in enumerate(center))
        return textbook.taylor_bald(alpha) * (1 + 0.5 * first * second)

    proof = prove_bound(compute_spiked, "bald", inputs=Alpha(10, 1000), rtol=0.19)
    assert proof.counterexample.alpha == pytest.approx(center, rel=1e-8)


SPIKES = {
    "each class": lambda alpha: make_spike(37.1, 1e-9)(alpha).sum(-1),
    "total": lambda alpha: make_spike(371.1, 1e-9)(alpha.sum(-1)),
    "all classes but one": lambda alpha: make_spike(37.1, 1e-9)(alpha[:, 1:]).sum(-1),
}


def prove_with_spike(name, height, **options):
    def compute_spiked(alpha):
        return textbook.taylor_bald(alpha) * (1 + height * SPIKES[name](alpha))

    return prove_bound(
        compute_spiked, "bald", inputs=Alpha(1, 100), classes=10, rtol=0.19, **options
    )


@pytest.mark.parametrize("name", SPIKES)
def test_prove_bound_does_not_prove_a_spike_among_many_classes(name):
    assert prove_with_spike(name, 1, timeout=2).status != "proved"


@pytest.mark.parametrize("name", ["each class", "total"])
def test_prove_bound_proves_a_spike_that_stays_within_the_bound(name):
    """The control for the test above, which a prover that always times out would also pass."""
    assert prove_with_spike(name, 1e-3).status == "proved"


@pytest.mark.parametrize("classes", [3, 7])
@pytest.mark.parametrize("seed", range(3))
def test_relaxation_never_proves_less_than_a_sampled_error(seed, classes):
    generator = np.random.default_rng(seed)
    a, b, c = generator.uniform(0.5, 3, 3)

    def formula(x):
        total = x.sum(-1, keepdims=True)
        return (np.sin(a * x + b * total / classes) * c + x / (total + 30)).sum(-1)

    largest = abs(formula(generator.uniform(-2, 3, (20_000, classes)))).max()
    options = {"inputs": Reals(-2, 3, per_class=True), "classes": classes, "timeout": 0.5}
    proof = prove_bound(formula, lambda x: 0 * x.sum(-1), atol=largest * (1 - 1e-9), **options)
    assert proof.status != "proved"
    assert proof.error_bounds[1] >= largest


def compute_taylor_in_a_loop(alpha):
    return (alpha.shape[1] - 1) / 2 / (sum(alpha[:, k] for k in range(alpha.shape[1])) + 1)


def compute_bald_in_torch(alpha):
    p = torch.distributions.Dirichlet(alpha).mean
    total = (alpha - 1).sum(-1, keepdim=True) + alpha.shape[-1]
    terms = p * (torch.digamma(alpha + 1) - torch.digamma(total + 1) - p.log())
    return terms @ torch.ones(alpha.shape[-1], dtype=alpha.dtype)


def test_prove_bound_recognizes_class_sums_in_any_form():
    options = {"inputs": Alpha(1, 100), "classes": 20, "rtol": 0.19}
    proof = prove_bound(compute_taylor_in_a_loop, compute_bald_in_torch, **options)
    assert proof.status == "proved"
    assert proof.partitions[0].is_reduced


def test_prove_bound_uses_symmetry_only_if_both_formulas_have_it():
    def compute_difference(x):
        return x[:, 0] - x[:, 2]

    options = {"inputs": Reals(0, 1, per_class=True), "classes": 3, "atol": 0.5}
    symmetric = prove_bound(lambda x: x.max(-1) / 4, lambda x: x.min(-1) / 4, **options)
    assert symmetric.status == "proved"
    assert symmetric.partitions[0].sorted_columns == (0, 1, 2)
    # It is 0 wherever x is sorted.
    proof = prove_bound(
        lambda x: np.maximum(compute_difference(x), 0), lambda x: 0 * x[:, 0], **options
    )
    assert proof.status == "refuted"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 1e-30 / (x - 0.3),
        lambda x: 1e-30 / (3 * x - 1),
        lambda x: 0 * np.tan(2 * x),
        lambda x: 0 * special.digamma(x - 1.5),
        lambda x: 0 * special.gamma(x - 1.5),
        lambda x: 0 * np.log(x),
        lambda x: 0 * np.arcsin(np.log(-x)),
        lambda x: 0 * np.sqrt(abs(x - 0.3) - 1e-12),
        lambda x: (y := 1 / (x - 0.3)) - y,
        lambda x: np.where(x == 0.3, 2.0, 0.0),
        lambda x: np.where(abs(x - 0.3) < 1e-12, np.inf, 0.0),
    ],
)
def test_prove_bound_does_not_prove_a_singular_point(function):
    assert prove_bound(function, compute_zero, inputs=UNIT, atol=1, timeout=2).status != "proved"


def test_prove_bound_refutes_at_an_undefined_point():
    proof = prove_bound(lambda x: np.sin(x) / x, lambda x: 1 + 0 * x, inputs=Reals(-1, 1), atol=1)
    assert proof.counterexample.inputs == {"x": 0}
    assert "the approximation is undefined" in str(proof)


@pytest.mark.parametrize(
    ("approximation", "exact", "inputs", "largest"),
    [
        (lambda x: np.maximum(x, 0), special.softplus, Reals(-50, 60), math.log(2)),
        (lambda x: np.sqrt(1 - x * x), lambda x: 1 - x * x, Reals(-1, 1), 0.25),
        (special.entr, compute_zero, UNIT, 1 / math.e),
        (lambda x: x**0.25, np.sqrt, UNIT, 0.25),
        (np.floor, lambda x: x - 0.5, Reals(-3, 3), 0.5),
        (torch.nn.functional.gelu, torch.relu, Reals(-9, 9), 0.16997120747990),
        (lambda x, y: np.logaddexp(x, y), np.maximum, [Reals(-3, 3)] * 2, math.log(2)),
        (
            lambda n: np.log(n + 1),
            lambda n: special.digamma(n + 1),
            Integers(0, 10**9),
            0.5772156649,
        ),
        (lambda z: z.max(-1), lambda z: special.logsumexp(z, -1), Logits(3), math.log(2)),
        (
            lambda x, label: np.take_along_axis(x, label[:, None], -1)[:, 0],
            lambda x, label: x[:, 0],
            [Reals(0, 1, per_class=True), Labels()],
            1,
        ),
    ],
)
def test_prove_bound_changes_status_at_the_largest_error(approximation, exact, inputs, largest):
    for factor, status in ((1.01, "proved"), (0.999999, "refuted")):
        proof = prove_bound(approximation, exact, inputs=inputs, atol=factor * largest)
        assert proof.status == status
        assert proof.error_bounds[0] <= largest * (1 + 1e-9)
        assert proof.error_bounds[1] >= largest * (1 - 1e-9)


def test_prove_bound_rewrites_only_the_logsumexp_of_scipy():
    def compute_naive(z):
        return np.log(np.exp(z).sum(-1, keepdims=True))

    def compute_wrong(z):
        naive, largest = compute_naive(z), z.max(-1, keepdims=True)
        return np.where(np.isfinite(largest), largest, naive)

    assert prove_bound(compute_wrong, compute_naive, inputs=Logits(3), atol=0.1).status == "refuted"


def test_prove_bound_traces_every_python_branch():
    def make_piecewise(height):
        def compute_piecewise(x):
            if x < 1e-3:
                return x - x * x / 2
            if abs(x - 0.3) < 1e-10:
                return np.log1p(x) + height
            return np.log(1 + x)

        return compute_piecewise

    assert prove_bound(make_piecewise(0), np.log1p, inputs=UNIT, atol=1e-9).status == "proved"
    proof = prove_bound(make_piecewise(1e-8), np.log1p, inputs=UNIT, atol=1e-9)
    assert proof.counterexample.inputs["x"] == pytest.approx(0.3, abs=1e-10)


def test_prove_bound_refutes_where_a_function_raises():
    def raise_if_large(x):
        if x > 0.9:
            raise ValueError("x is too large")
        return x

    assert (
        prove_bound(raise_if_large, lambda x: x, inputs=UNIT, atol=1).counterexample.inputs["x"]
        > 0.9
    )


def test_prove_bound_refutes_an_error_below_rounding():
    assert (
        prove_bound(lambda x: x + 1e-25, lambda x: x, inputs=Reals(1, 2), atol=1e-26).status
        == "refuted"
    )
    assert (
        prove_bound(lambda x: (x + 1e20) - 1e20, compute_zero, inputs=Reals(1, 2), atol=0.5).status
        == "refuted"
    )


def test_prove_bound_is_undecided_at_an_equality_and_locates_it():
    proof = prove_bound(np.sin, lambda x: x, inputs=Reals(-1, 1), rtol=0.2)
    ((low, high),) = proof.open_regions[0].values()
    assert proof.status == "undecided"
    assert -1e-9 < low <= 0 <= high < 1e-9
    assert 0.999 < proof.proved_share < 1
    with pytest.raises(AssertionError, match="The rest lies within x in"):
        proof.require()
    assert prove_bound(np.sin, lambda x: x, inputs=Reals(-1, 1), rtol=0.2, atol=1e-30)


def test_proved_share_counts_symmetric_boxes():
    inputs = Reals(0, 1, per_class=True)
    proof = prove_bound(lambda x: x.sum(-1), lambda x: 0 * x.sum(-1), inputs=inputs, atol=0.5)
    assert proof.proved_share == pytest.approx(1 / 8, abs=0.005)


def test_prove_bound_is_undecided_after_the_timeout():
    def never_returns(x):
        while True:
            time.sleep(0.01)

    for function in (never_returns, root_bald):
        proof = prove_bound(function, "bald", classes=[2, 3], rtol=0.005, timeout=0.05)
        assert (proof.status, len(proof.partitions)) == ("undecided", 2)
        assert "timeout of 0.05 s" in str(proof)


def test_prove_bound_passes_a_dict_of_inputs_by_keyword():
    inputs = {"variance": Reals(0, 1), "mean": Reals(-2, 2)}
    proof = prove_bound(
        lambda mean, variance: special.expit(mean), "logistic.moderated", inputs=inputs, atol=0.01
    )
    case = proof.counterexample
    assert case.exact == pytest.approx(approx.logistic.moderated(**case.inputs))
    assert case.approximation == true_value(special.expit, case.inputs["mean"])
    assert json.loads(json.dumps(proof.to_dict(), allow_nan=False))["status"] == "refuted"


@pytest.mark.parametrize(
    ("approximation", "options", "message"),
    [
        ("bold", {}, "unknown quantity 'bold'"),
        ("logistic.bald", {}, "numerical integral"),
        ("bald", {"rtol": -1}, "rtol must be finite"),
        ("bald", {"atol": math.nan}, "atol must be finite"),
        ("bald", {"timeout": 0}, "timeout must be a positive"),
        ("bald", {"inputs": Alpha(0, 1)}, "alpha must have a positive"),
        ("bald", {"inputs": Probabilities()}, "must sum to 1"),
        ("bald", {"inputs": np.ones(3)}, "inputs must be domains"),
        ("bald", {"classes": 1}, "classes must be from 2"),
        (np.log, {}, "one value for each row"),
        (lambda alpha: (torch.rand_like(alpha) * alpha).sum(-1), {}, "deterministic"),
    ],
)
def test_prove_bound_rejects_invalid_arguments(approximation, options, message):
    with pytest.raises(ValueError, match=message):
        prove_bound(approximation, "bald", **options)


def test_prove_bound_rejects_a_value_that_leaves_the_trace():
    with pytest.raises(TraceError, match="leaves the trace"):
        prove_bound(lambda x: x * math.sin(x[0]), compute_zero, inputs=UNIT, atol=1)
