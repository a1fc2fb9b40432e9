"""Wrong and unstable code does not pass, and correct code does."""

import math
import time

import numpy as np
import pytest
import torch
from scipy import special
from torch.nn import functional

import approx
from approx.testing import (
    Integers,
    Logits,
    Probabilities,
    Reals,
    TraceError,
    check_formula,
    check_rounding,
    true_value,
)

QUICK = {"samples": 20, "classes": (2, 5)}
UNIT = Reals(1, 2)


@pytest.mark.parametrize(
    ("formula", "reference", "options"),
    [
        (lambda x: 1.02 * x**20, lambda x: x**20, {"rtol": 0.01}),
        (lambda x: 1.02 * x**12, lambda x: x**12, {"rtol": 0.01, "dtype": "float16"}),
        (lambda x: np.exp(300 * x) * (1 + 3e-10), lambda x: np.exp(300 * x), {}),
        (lambda x: 0 * x, lambda x: (x + 1e15 + 1) - 1000000000000001, {}),
        (lambda x: 0 * x, lambda x: (x + 100000000.1) - 100000000.1, {}),
        (lambda x: (x + 1e20) - 1e20, lambda x: 0 * x, {}),
        (lambda x: np.sin(x * 1e18), lambda x: np.cos(x * 1e18), {}),
        (lambda x: x * 3.14159, lambda x: x * math.pi, {}),
        (lambda x: x.sum(), lambda x: x.mean(), {}),
        (lambda x: x[0], lambda x: x.mean(), {}),
        (lambda x: x.var(), lambda x: x.var(ddof=1), {}),
        (lambda x: x - 1e-6 * x.mean(), lambda x: x - 1e-6 * x, {}),
        (lambda x: np.sort(x), lambda x: x, {}),
        (lambda x: x[:, None], lambda x: x, {}),
        (lambda x: x.sum(keepdims=True), np.sum, {}),
        (lambda x: x[:, None] * np.ones(2), lambda x: np.ones((2, 1)) * x, {}),
        (lambda x: {"a": x, "b": 2 * x}, lambda x: {"b": x, "a": 2 * x}, {}),
        (lambda x: np.where(x == 2, 0, x), lambda x: x, {}),
        (lambda x: np.where((x > 1.41) & (x < 1.4100001), 0, x), lambda x: x, {}),
        (lambda x: np.sqrt(x - 1.5) ** 2, lambda x: x - 1.5, {}),
        (lambda x: x > 1.5, lambda x: x > 1.6, {}),
        (lambda x: 1e-200 * x, lambda x: 2e-200 * x, {}),
        (lambda x: x + np.exp(-(((x - 1.37) * 1e8) ** 2)), lambda x: x, {}),
    ],
)
def test_check_formula_is_wrong_if_true_values_differ(formula, reference, options):
    assert check_formula(formula, reference, inputs=UNIT, **options).diagnosis == "wrong"


@pytest.mark.parametrize(
    ("formula", "reference", "inputs"),
    [
        (lambda x: np.log(x) / math.log(2), np.log2, Reals(0.1, 10)),
        (lambda x: 1 / -x, lambda x: -1 / x, Reals(-1, 1)),
        (lambda x: x * (1 / 3), lambda x: x / 3, Reals()),
        (lambda x: np.sin(x / 3 * 3), np.sin, Reals(-1e6, 1e6)),
        (lambda x: np.floor(x * 10 / 10), np.floor, Reals(0, 10)),
        (np.log1p, lambda x: np.log(1 + x), Reals(-1, 1)),
        (lambda p: p[:, 1:].sum(-1), lambda p: 1 - p[:, 0], "probabilities"),
        (lambda p: special.entr(p).sum(-1), lambda p: -(p * np.log(p)).sum(-1), "probabilities"),
        (lambda z: special.softmax(z, -1), lambda z: z.exp() / z.exp().sum(-1, True), "logits"),
        (lambda x: {"a": x, "b": 2 * x}, lambda x: {"b": x + x, "a": x}, Reals()),
    ],
)
def test_check_formula_passes_an_equivalent_stable_formula(formula, reference, inputs):
    check_formula(formula, reference, inputs=inputs, **QUICK).require()


def test_check_formula_rejects_an_extra_axis_for_an_example_of_one_row():
    result = check_formula(lambda a: approx.bald(a)[:, None], inputs=np.ones((1, 3)))
    assert result.counterexample.problem == "shape (1, 1) for input of shape (1, 3); expected (1,)"


def test_check_formula_accepts_squeeze_on_a_batch_of_one_row():
    assert check_formula(lambda a: approx.bald(a).squeeze(), classes=2, samples=1).passed


def test_check_formula_reports_the_unscaled_relative_error():
    result = check_formula(lambda x: 1.15 * x**20, lambda x: x**20, 0.01, inputs=UNIT)
    assert result.counterexample.error == pytest.approx(0.15)
    assert max(result.worst_errors.values()) == pytest.approx(0.15)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: np.maximum(1 - np.cos(x), 0) / x**2,
        lambda x: np.nan_to_num((1 - np.cos(x)) / (1 - np.cos(2 * x))),
        lambda x: np.sort(np.stack([np.cos(x) - 1, 0 * x], -1))[:, 0] / x**2,
        lambda x: np.stack([np.cos(x), np.cos(x / 2)], -1).argmax(-1),
        lambda x: (np.cos(x) < 1) * 1.0,
        lambda x: np.sign(1 - np.cos(x)),
        lambda x: np.floor(np.cos(x)),
        lambda x: np.cos(x).astype(int),
        lambda x: x if (np.cos(x) < 1).all() else 0 * x,
        lambda x: x[np.cos(x) < 1].sum(),
        lambda x: torch.cos(x).lt(1).sum(),
        lambda x: x if torch.equal(x.cos(), torch.ones_like(x)) else -x,
    ],
)
def test_check_rounding_fails_a_decision_on_a_rounded_value(formula):
    assert check_rounding(formula, inputs=Reals(1e-12, 1e-9), samples=5).diagnosis == "unstable"


def test_check_rounding_notes_a_divergent_branch_with_the_same_value():
    result = check_rounding(
        lambda x: x if (1 + x == 1).all() else x * 1, inputs=Reals(1e-30, 1e-20)
    )
    assert result.passed
    assert "another branch" in result.notes[0]


def test_check_rounding_is_undecided_on_a_loop_that_only_rounding_ends():
    def sum_series(x):
        total, term = 0 * x, x
        while (total + term != total).any():
            total, term = total + term, term / 4
        return total

    assert check_rounding(sum_series, inputs=[np.ones(1)], samples=1).diagnosis == "undecided"


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda x: x / 3 * 3 == x, True),
        (lambda x: np.tanh(x * 1e3) < 1, True),
        (lambda x: 1 + np.exp(-1e3 * x) > 1, True),
        (lambda x: np.floor(np.log(np.exp(x))), 2),
        (lambda x: np.sqrt(x / 3 - x / 3), 0),
    ],
)
def test_true_value_distinguishes_exact_ties_from_near_ties(formula, expected):
    assert true_value(formula, np.array([2.0])) == expected


def define_function(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(context, gradient):
            return backward(gradient, *context.saved_tensors)

    return Custom.apply


def scale_gradient_by_hook(x):
    y = x * x
    if y.requires_grad:
        y.register_hook(lambda gradient: 2 * gradient)
    return y + 1


@pytest.mark.parametrize(
    "function",
    [
        define_function(torch.square, lambda g, x: 2 * x),
        define_function(torch.square, lambda g, x: 2 * x * g.abs()),
        define_function(torch.square, lambda g, x: 2 * x * g.mean()),
        define_function(torch.square, lambda g, x: 2 * x * g * (1 + 1e-6)),
        define_function(torch.square, lambda g, x: None),
        define_function(lambda x: x.square().sum(), lambda g, x: 2 * x),
        define_function(lambda x: x.detach().exp(), lambda g, x: 0 * g),
        define_function(torch.square, lambda g, x: 2 * x * g.clamp(-1, 1)),
        define_function(lambda x: x.clamp(max=1.5), lambda g, x: g * (x < 1.500001)),
        scale_gradient_by_hook,
        lambda x: torch.where(x > 1.5, (x - 1.5).sqrt(), 0),
        lambda x: (x - 1).clamp(min=0) + (-(x - 1).abs()).exp().log1p(),
    ],
)
def test_check_rounding_reports_an_incorrect_backward_pass_as_wrong(function):
    assert check_rounding(function, gradient=True, inputs=UNIT, samples=5).diagnosis == "wrong"


def compute_log_gamma_in_numpy(x):
    return torch.from_numpy(special.gammaln(x.detach().numpy()))


@pytest.mark.parametrize("forward", [torch.lgamma, compute_log_gamma_in_numpy])
@pytest.mark.parametrize(
    ("derivative", "expected"),
    [
        (special.digamma, "correct"),
        (lambda x: special.digamma(np.asarray(x) + 1e-6), "wrong"),
        (lambda x: special.digamma(x + 1e12 - 1e12), "unstable"),
    ],
)
def test_check_rounding_traces_a_backward_pass_in_numpy(forward, derivative, expected):
    from_numpy = torch.from_numpy
    function = define_function(forward, lambda g, x: g * torch.as_tensor(derivative(x.numpy())))
    result = check_rounding(lambda x: function(2 * x), gradient=True, inputs=UNIT, samples=3)
    assert (result.diagnosis, torch.from_numpy) == (expected, from_numpy)


def test_true_value_rejects_a_write_into_memory_shared_with_numpy():
    def double_in_numpy(x):
        result = x.clone()
        result.numpy()[:] *= 2
        return result

    with pytest.raises(TraceError, match=r"result\.numpy\(\)\[:\] \*= 2"):
        true_value(define_function(double_in_numpy, None), torch.ones(2))


@pytest.mark.parametrize("function", [np.tan, lambda x: special.jv(0, x)])
@pytest.mark.parametrize(("epsilon_count", "expected"), [(2, "correct"), (6, "unstable")])
def test_check_rounding_gives_a_smooth_function_no_jump_allowance(
    function, epsilon_count, expected
):
    # In float32, adding and subtracting the offset changes this x by epsilon_count epsilons.
    x = np.float32([1024 * (1 + epsilon_count * 2.0**-23)])
    offset = np.float32(2**14)
    result = check_rounding(
        lambda y: function(y + offset - offset), inputs=[x], assume=lambda y: (y == x).all()
    )
    assert result.diagnosis == expected


@pytest.mark.parametrize(
    ("formula", "reference", "expected"),
    [
        (lambda x: np.where(x > 710, -np.inf, np.exp(x)), np.exp, "wrong"),
        (lambda x: np.where(x == 0, np.inf, np.log(x)), np.log, "unstable"),
        (lambda x: 1 / -(x * x), lambda x: -1 / (x * x), "correct"),
        (lambda x: np.where(x == 0, 0, np.tanh(x) / x), lambda x: np.tanh(x) / x, "wrong"),
        (lambda x: np.where(x == 0, 1, np.tanh(x) / x), lambda x: np.tanh(x) / x, "correct"),
        (lambda x: x.sum() / max(len(x), 2), np.mean, "wrong"),
    ],
    ids=["overflow sign", "pole sign", "negative zero", "wrong limit", "right limit", "one row"],
)
def test_check_formula_judges_an_edge_case_by_its_limit(formula, reference, expected):
    assert (
        check_formula(formula, reference, inputs=Reals(0, 1000), samples=20).diagnosis == expected
    )


def scale_without_gradient(x):
    with torch.no_grad():
        scale = x.exp()
    return x * scale


@pytest.mark.parametrize(
    "function",
    [
        define_function(torch.square, lambda g, x: 2 * x * g),
        define_function(lambda x: x.detach().exp(), lambda g, x: g * x.exp()),
        lambda x: x * x.detach(),
        lambda x: x * x.data,
        lambda x: x + (x.round() - x).detach(),
        lambda x: x * define_function(torch.square, lambda g, x: 2 * x * g)(x.detach()),
        scale_without_gradient,
        lambda x: x.relu() + x.abs() + x.clamp(-1, 1),
        lambda x: x.max(-1).values,
        lambda x: x.sort().values.square(),
        lambda x: x.mul_(2),
    ],
)
def test_check_rounding_passes_a_correct_or_detached_gradient(function):
    inputs = Reals(-2, 2, per_class=True)
    check_rounding(function, gradient=True, inputs=inputs, classes=3, samples=5).require()


def test_check_formula_is_undecided_on_a_failure_with_an_untraceable_reference():
    def reference(x):
        return np.array([math.log(1 + value) for value in x])

    assert check_formula(np.log1p, reference, inputs=Reals(0, 1)).diagnosis == "undecided"
    shared_error = check_formula(lambda x: np.log(1 + x), reference, inputs=Reals(0, 1))
    assert shared_error.diagnosis == "undecided"


@pytest.mark.parametrize(
    "options",
    [
        {"inputs": Reals(-2, -1)},
        {"inputs": UNIT, "assume": lambda x: x > 3},
        {"inputs": [-np.ones(2)]},
        {"inputs": [np.array([1.0, 2.0, -1.0])]},
    ],
)
def test_check_rounding_is_undecided_without_evidence(options):
    assert check_rounding(np.log, **options).diagnosis == "undecided"


@pytest.mark.parametrize(("scale", "expected"), [(1e-60, "undecided"), (1e60, "wrong")])
def test_check_formula_does_not_pass_outside_the_range_of_the_dtype(scale, expected):
    options = {"inputs": UNIT, "dtype": "float32"}
    assert (
        check_formula(lambda x: x * scale, lambda x: x * 2 * scale, **options).diagnosis == expected
    )


def test_check_rounding_uses_the_random_draws_of_the_trace():
    generator = np.random.default_rng(0)
    check_rounding(lambda x: x + generator.uniform(size=x.shape), inputs=UNIT, samples=2).require()
    check_rounding(lambda x: functional.dropout(x, 0.5), inputs=UNIT, samples=2).require()


def test_check_rounding_skips_a_perturbed_example_that_raises():
    def compute_log_probability(counts):
        return torch.distributions.Poisson(2.5).log_prob(counts)

    check_rounding(compute_log_probability, inputs=torch.tensor([0.0, 3.0]), samples=3).require()


def test_check_rounding_keeps_the_dtype_of_each_example():
    def multiply(narrow, wide):
        assert (narrow.dtype, wide.dtype) == (torch.float16, torch.float32)
        return narrow * wide

    check_rounding(multiply, inputs=[torch.ones(3).half(), torch.full((3,), 1e6)]).require()


def loop_forever(x):
    while True:
        pass


@pytest.mark.parametrize("function", [loop_forever, lambda x: time.sleep(0.05) or x])
def test_check_rounding_is_undecided_after_the_timeout(function):
    result = check_rounding(function, inputs=UNIT, timeout=0.1)
    assert (result.diagnosis, result.passed) == ("undecided", False)
    assert "timeout" in result.notes[-1]


@pytest.mark.parametrize(
    ("formula", "inputs", "expected"),
    [
        (lambda p: -(p * np.log(p)).sum(-1), "probabilities", "multiply gives NaN"),
        (lambda p: ((1 - p) * np.log1p(-p)).sum(-1), "probabilities", "multiply gives NaN"),
        (lambda z: np.log(np.exp(z).sum(-1)), "logits", "exp overflows"),
        (lambda p: np.log(p.prod(-1)), Reals(0.4, 0.6, per_class=True), "multiply underflows"),
        (lambda x: np.sin(x) / x, Reals(-1, 1), "divide gives NaN"),
        (lambda n: n * n * n / 2, Integers(1, 10**7), "multiply overflows"),
        (lambda x: x.mean() ** 2 - (x * x).mean(), Reals(1e8, 1e8 + 1), "subtract loses 1"),
        (lambda z: (z.softmax(-1) * z).sum(-1), torch.tensor([[1, -math.inf]]), "mul gives NaN"),
    ],
)
def test_check_rounding_names_the_operation_and_kind_of_a_major_fault(formula, inputs, expected):
    result = check_rounding(formula, inputs=inputs)
    assert (result.diagnosis, result.severity) == ("unstable", "major")
    assert result.culprit.description.startswith(expected)
    assert result.culprit.line == formula.__code__.co_firstlineno


def test_check_rounding_draws_no_zero_if_least_is_positive():
    check_rounding(lambda p: p * np.log(p), inputs=Probabilities(1e-6), **QUICK).require()


def test_check_rounding_passes_with_its_passing_atol():
    options = {"dtype": torch.float32, "inputs": ["logits", "labels"], **QUICK}
    result = check_rounding(functional.cross_entropy, **options)
    assert result.severity == "minor"
    check_rounding(functional.cross_entropy, atol=result.passing_atol, **options).require()


@pytest.mark.parametrize(
    ("faulty", "fixed", "options"),
    [
        (lambda rate: np.exp(rate) - 1, np.expm1, {"inputs": Reals(-1, 1)}),
        (lambda rate: -rate * np.log(rate), special.entr, {"inputs": "probabilities"}),
        (
            lambda rate: rate.exp().log1p(),
            functional.softplus,
            {"inputs": "logits", "dtype": "float32"},
        ),
        (
            lambda rate: rate.exp().sum(-1).log(),
            lambda z: z.logsumexp(-1),
            {"inputs": Logits(), "gradient": True},
        ),
        (
            lambda rate: (rate**2).mean() - rate.mean() ** 2,
            np.var,
            {"inputs": Reals(1e3, 1001), "dtype": "float32"},
        ),
        (lambda rate: rate.sum(), np.mean, {"inputs": UNIT, "other": np.mean}),
    ],
)
def test_generated_test_fails_before_a_fix_and_passes_after(faulty, fixed, options):
    result = (check_formula if "other" in options else check_rounding)(faulty, **options)
    assert list(result.counterexample.inputs) == ["rate"]
    with np.errstate(all="ignore"), pytest.raises(AssertionError):
        exec(result.counterexample.code, {**globals(), "fn": faulty})
    exec(result.counterexample.code, {**globals(), "fn": fixed})


def test_check_rounding_applies_assume_to_every_row():
    def divide(n, k):
        assert (k < n).all()
        return k / n

    inputs = [Integers(1, 100), Integers(1, 100)]
    check_rounding(divide, inputs=inputs, assume=lambda n, k: k < n).require()
    check_rounding(divide, inputs=inputs, assume=lambda n, k: k > 0 and k < n, samples=2).require()


def test_check_rounding_tries_examples_unchanged_and_then_perturbed():
    example, calls = np.array([[0.25, 0.75, 0.0]], np.float32), []
    result = check_rounding(
        lambda p: calls.append(np.asarray(p).copy()) or p * 2, inputs=example, samples=4
    )
    assert (result.passed, result.dtype) == (True, "float32")
    assert np.array_equal(calls[0], example)
    assert len({x.tobytes() for x in calls}) == 5
    assert all(x[0, 2] == 0 and abs(x.sum() - 1) < 1e-6 for x in calls)


@pytest.mark.parametrize(
    ("formula", "reference", "diagnosis"),
    [
        (approx.logistic.bald, approx.logistic.bald, "correct"),
        (approx.logistic.information_gain, approx.logistic.bald, "wrong"),
        (approx.logistic.moderated, lambda m, s: approx.logistic.predictive(m, s * s), "wrong"),
    ],
)
def test_check_formula_decides_against_a_logistic_integral(formula, reference, diagnosis):
    inputs = [Reals(-10, 10), Reals(0.01, 10)]
    assert check_formula(formula, reference, inputs=inputs).diagnosis == diagnosis
