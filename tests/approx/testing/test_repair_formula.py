import inspect
import json
import math
import re
import time
import warnings

import mpmath
import numpy as np
import pytest
import torch
from scipy import special

from approx import textbook
from approx.testing import Reals, repair_formula
from approx.testing.check import CheckOptions
from approx.testing.repair_verification import verify_repair

UNIT = Reals(-1, 1)


def test_repair_is_standalone_source_with_the_users_names():
    def compute_spread(scores, axis=-1):
        """One pass."""
        average = scores.mean(axis)
        return (scores**2).mean(axis) - average**2

    repair = repair_formula(compute_spread, inputs=Reals(1e3, 1e6, per_class=True), classes=3)
    assert repair.status == "repaired"
    assert repair.error_after <= 1e-10 < repair.error_before
    assert "average = " in repair.source
    assert "# Two passes" in repair.source
    assert "approx" not in repair.source
    namespace = {}
    exec(repair.source, namespace)
    assert inspect.signature(namespace["compute_spread"]) == inspect.signature(compute_spread)
    assert namespace["compute_spread"](1e6 + np.arange(5) / 8) == 2 / 64
    with pytest.raises(ValueError, match="requires axis=-1"):
        repair.function(np.ones((2, 2)), 0)
    assert json.loads(json.dumps(repair.to_dict(), allow_nan=False))["passed"]


def test_repair_returns_a_stable_function_unchanged():
    def compute_log(x):
        return np.log1p(x)

    repair = repair_formula(compute_log, inputs=Reals(0, 10))
    assert (repair.status, repair.passed, repair.function) == ("stable", True, compute_log)
    assert repair.source == "import numpy as np\n\n\ndef compute_log(x):\n    return np.log1p(x)\n"


def test_source_of_a_stable_function_has_the_functions_that_it_calls():
    weights = np.array([2.0, np.inf])

    def scale_value(x):
        return x * weights[0]

    def compute_log(x):
        return np.log1p(scale_value(x))

    exec(repair_formula(compute_log, inputs=Reals(0, 10)).source, namespace := {})
    assert namespace["compute_log"](1.0) == np.log1p(2.0)


def test_repair_keeps_annotations_and_defaults():
    def compute_log(
        x: torch.Tensor, dtype: torch.dtype = torch.float64, cap=math.inf
    ) -> torch.Tensor:
        return torch.log(1 + x.to(dtype))

    repair = repair_formula(compute_log, inputs=Reals(0, 1))
    assert repair.status == "repaired"
    assert inspect.signature(repair.function) == inspect.signature(compute_log)
    with pytest.raises(ValueError, match=r"requires dtype=torch\.float64"):
        repair.function(torch.ones(1), torch.float32)


def test_repair_quotes_an_annotation_that_cannot_be_imported():
    def compute_log(x: Undefined):  # noqa: F821
        return np.log(1 + x)

    assert 'def compute_log(x: "Undefined"):' in repair_formula(compute_log, inputs=UNIT).source


def test_repair_allows_a_parameter_named_like_a_module():
    softplus = repair_formula(lambda F: torch.log(1 + F.exp()), inputs=Reals(-800, 800))
    entropy = repair_formula(lambda special: special * np.log(special), inputs=Reals(0, 1))
    assert softplus.function(F=torch.tensor(800.0)) == 800
    assert entropy.function(special=0.0) == 0


@pytest.mark.parametrize("library", [np, torch])
def test_logarithm_of_a_cumulative_sum_is_repaired(library):
    repair = repair_formula(
        lambda z: library.log(library.exp(z).cumsum(-1)), inputs="logits", classes=3, samples=10
    )
    logits = library.asarray([1000, 1000], dtype=library.float64)
    assert repair.function(logits).tolist() == pytest.approx([1000, 1000 + math.log(2)])


def test_kl_of_nearly_equal_softmaxes_is_repaired_with_descriptive_names():
    def compute_kl(z, w):
        p, q = special.softmax(z, -1), special.softmax(w, -1)
        return (p * np.log(p / q)).sum(-1)

    inputs = [Reals(-1e-3, 1e-3, per_class=True)] * 2
    repair = repair_formula(compute_kl, inputs=inputs, classes=3, samples=10)
    assert repair.function(np.zeros(2), np.array([0, 1e-9])) == pytest.approx(1e-18 / 8, abs=0)
    assert not re.search(r"_\d = ", repair.source)


@pytest.mark.parametrize(
    ("formula", "domain", "points"),
    [
        ("(x - m.sin(x)) / x**3", UNIT, [1e-200, -3e-5, 0.19, 0.21, 0.9]),
        ("m.log(1 + m.exp(x))", Reals(-800, 800), [-700, -40, 0, 790]),
        ("m.sqrt(x * x + x) - x", Reals(0, 1e15), [0, 1e-9, 7, 1e15]),
    ],
)
def test_repair_agrees_with_mpmath_and_emits_no_warning(formula, domain, points):
    repair = repair_formula(eval(f"lambda x: {formula}", {"m": np}), inputs=domain, rtol=1e-13)
    assert repair.status == "repaired"
    with mpmath.workdps(700):
        expected = [float(eval(formula, {"m": mpmath, "x": mpmath.mpf(x)})) for x in points]
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(repair.function(np.array(points, float)), expected, 1e-13)


def test_textbook_bald_is_repaired_for_class_counts_that_were_not_tried():
    repair = repair_formula(textbook.bald, classes=[2, 3], samples=10)
    alpha = [1e12, 1e-9, 3e-11, 1e-12, 2e-10]
    with mpmath.workdps(80):
        total = mpmath.fsum(alpha)
        gaps = [mpmath.digamma(mpmath.mpf(x) + 1) - mpmath.log(x) for x in (*alpha, total)]
        expected = mpmath.fdot(alpha, gaps[:-1]) / total - gaps[-1]
    assert repair.passed
    assert repair.function(np.array(alpha)) == pytest.approx(float(expected), rel=1e-11, abs=0)


def test_dirichlet_kl_is_repaired_at_both_ends_in_float32():
    def compute_kl(alpha):
        pair = map(torch.distributions.Dirichlet, (alpha, torch.ones_like(alpha)))
        return torch.distributions.kl_divergence(*pair)

    repair = repair_formula(compute_kl, torch.float32, classes=3, samples=10)
    actual = repair.function(torch.tensor([[1, 1e8, 1], [1, 1, 1]]))
    assert repair.passed
    assert actual.dtype == torch.float32
    assert actual.tolist() == [pytest.approx(34.1482, rel=1e-5), 0]


def test_repair_gives_an_unselected_branch_a_safe_input():
    def compute_root(x):
        return torch.where(x > 0, torch.sqrt(x), 0)

    repair = repair_formula(compute_root, gradient=True, inputs=UNIT, assume=lambda x: x != 0)
    x = torch.tensor([-1.0, 0.25], requires_grad=True)
    repair.function(x).sum().backward()
    assert repair.status == "repaired"
    assert x.grad.tolist() == [0, 1]


def test_labels_and_a_batch_mean_are_repaired_for_any_shape():
    def compute_loss(logits, labels):
        weights = torch.exp(logits)
        probabilities = weights / weights.sum(-1, keepdim=True)
        return -torch.log(probabilities[torch.arange(len(labels)), labels]).mean()

    repair = repair_formula(compute_loss, inputs=["logits", "labels"], classes=3, samples=10)
    logits = torch.tensor([[1000.0, 950, 0, 0]] * 2, dtype=torch.float64)
    assert repair.passed
    assert repair.function(logits, torch.tensor([0, 0])) == pytest.approx(math.exp(-50), abs=0)


def test_repair_generalizes_the_lengths_of_examples():
    def compute_variance(x):
        return (x**2).sum(-1) / x.shape[-1] - (x.sum(-1) / x.shape[-1]) ** 2

    repair = repair_formula(compute_variance, inputs=[1e6 + np.arange(16).reshape(4, 4) / 7])
    assert repair.passed
    assert repair.function(1e6 + np.arange(9.0)[None]) == pytest.approx([60 / 9])


@pytest.mark.parametrize(
    ("reduce", "shape"),
    [(np.mean, (1, 3)), (lambda x: x.sum(0), (1, 3)), (lambda x: x.sum(-1), (3,)), (np.sum, (3,))],
)
def test_repair_from_one_example_row_is_right_for_a_batch(reduce, shape):
    repair = repair_formula(lambda x: reduce(np.log(1 + x)), inputs=[np.full(shape, 1e-12)])
    batch = np.arange(8.0).reshape(2, 4)
    assert repair.status == "repaired"
    np.testing.assert_allclose(repair.function(batch), reduce(np.log1p(batch)), strict=True)


def test_repair_with_a_positive_axis_rejects_another_rank():
    repair = repair_formula(lambda x: np.log(1 + x).sum(1), inputs=[np.full((2, 3), 1e-12)])
    with pytest.raises(ValueError, match=r"x\.ndim must be 2"):
        repair.function(np.ones((2, 3, 4)))


def test_repair_generalizes_a_class_count_inside_a_library_function():
    inputs = Reals(0, 1, per_class=True)
    repair = repair_formula(lambda x: np.exp(x.var(-1, ddof=1)) - 1, inputs=inputs, classes=3)
    assert repair.status == "repaired"
    assert repair.function(np.arange(5.0)[None]) == pytest.approx([math.expm1(2.5)])


def test_repair_of_a_loop_over_classes_rejects_another_class_count():
    def add_logs(x):
        return sum(np.log(1 + x[:, k]) for k in range(x.shape[1]))

    repair = repair_formula(add_logs, inputs=Reals(0, 1, per_class=True), classes=2)
    assert repair.passed
    with pytest.raises(ValueError, match=r"x.shape\[-1\] must be 2"):
        repair.function(np.ones((4, 3)))


def test_repair_keeps_a_narrow_feature():
    def compute_spike(x):
        return x - np.sin(x) + np.where(abs(x - 0.01) < 1e-11, 1.0, 0.0)

    repair = repair_formula(compute_spike, inputs=UNIT)
    assert repair.status == "repaired"
    assert repair.function(np.array([0.01]))[0] == pytest.approx(1 + 1e-6 / 6)


def test_repair_fails_on_a_python_branch_that_no_sample_takes():
    def compute_log(x):
        return x * 0 if (x == 0.123456).any() else np.log(1 + x)

    repair = repair_formula(compute_log, inputs=Reals(0, 1))
    assert (repair.status, repair.passed, repair.function) == ("failed", False, compute_log)
    assert "Python code depends here" in repair.notes[0]


def test_partial_repair_names_the_failing_part_and_does_not_pass():
    def compute_pair(x):
        return np.log(1 + 1 / (x * x)), special.i0(1 / x**0.25) - 1

    repair = repair_formula(compute_pair, inputs=Reals(1, 1e14), timeout=20)
    assert (repair.status, repair.passed) == ("partial", False)
    assert repair.failing_regimes
    assert "It still fails" in str(repair)


def test_repair_is_undecided_after_the_timeout():
    repair = repair_formula(textbook.bald, timeout=0.01)
    assert (repair.status, repair.passed, repair.function) == ("undecided", False, textbook.bald)


def verify_candidate(original, candidate, gradient=False):
    options = CheckOptions(
        inputs=Reals(1e-12, 10), dtype=None, rtol=None, atol=0, alpha_range=None, classes=None,
        assume=None, samples=50, seed=0, timeout=60, gradient=gradient,
    )  # fmt: skip
    function, _ = options.prepare(original)
    return verify_repair(function, candidate, options, [], time.monotonic() + 60)


@pytest.mark.parametrize(
    "candidate",
    [
        lambda x: np.expm1(x) / (x + 1e-20),
        lambda x: special.exprel(np.maximum(x, 1e-8)),
        lambda x: special.exprel(x) * (1 + 3e-10),
        lambda x: special.exprel(x)[..., None],
        lambda x: np.where(x < 2.001e-10, 1, special.exprel(x)),
        lambda x: np.where(abs(x - 3) < 1e-9, 0, special.exprel(x)),
    ],
    ids=["epsilon", "clamp", "scale", "shape", "threshold", "spike"],
)
def test_verification_rejects_a_stable_function_that_differs(candidate):
    assert not verify_candidate(lambda x: (np.exp(x) - 1) / x, candidate).passed


def test_repaired_difference_of_tangents_does_not_round_the_sum_of_the_angles():
    inputs = [Reals(-1e6, 1e6)] * 2
    repair = repair_formula(lambda x, y: np.tan(x + y) - np.tan(x), inputs=inputs, rtol=1e-13)
    x, y = 1.5707, 999_999.3
    with mpmath.workdps(50):
        expected = float(mpmath.tan(mpmath.mpf(x) + y) - mpmath.tan(x))
    assert repair.passed
    assert repair.function(x, y) == pytest.approx(expected, rel=1e-13)


def test_verification_accepts_an_equal_function():
    assert verify_candidate(lambda x: (np.exp(x) - 1) / x, special.exprel).passed


def test_verification_rejects_an_equal_value_with_another_gradient():
    def detach_factor(x):
        return torch.expm1(x) * x.detach()

    verification = verify_candidate(lambda x: (x.exp() - 1) * x, detach_factor, gradient=True)
    assert verification.rounding.passed
    assert not verification.passed
