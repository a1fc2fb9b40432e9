import itertools
import json
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import approx
from approx.testing import check_training_step
from approx.testing.training_step.bisection import find_minimal_subset


def list_sources(result):
    return [culprit.source for culprit in result.culprits]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_step_check_reports_the_error_of_an_independent_reference(model, batch, dtype):
    model, batch = model.to(dtype), batch.to(dtype)
    result = check_training_step(lambda: model(batch).square().mean(), model)

    def compute_gradient(inputs):
        gradients = torch.autograd.grad(model(inputs).square().mean(), list(model.parameters()))
        return torch.cat([gradient.flatten() for gradient in gradients]).double()

    actual = compute_gradient(batch)
    model.double()
    expected = compute_gradient(batch.double())
    assert (result.passed, result.run_count, result.culprits) == (True, 3, ())
    assert result.gradient_error == pytest.approx((actual - expected).norm() / expected.norm())
    assert list(result.parameters) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    result.require()


@pytest.mark.parametrize(
    "add_noise",
    [
        nn.Dropout(0.5),
        lambda x: torch.native_dropout(x, 0.5, True)[0],
        lambda x: x + torch.randn_like(x),
        lambda x: functional.gumbel_softmax(x.float()),
        lambda x: torch.distributions.Dirichlet(x.float().exp()).rsample(),
        lambda x: x[torch.randperm(32)[:9]] * np.random.rand(),  # noqa: NPY002
        lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.3),
        lambda x: checkpoint(lambda y: functional.dropout(y).exp(), x, use_reentrant=False),
    ],
)
def test_reference_uses_the_same_random_draws(model, batch, add_noise):
    @torch.autocast("cpu", torch.bfloat16)
    def closure():
        return add_noise(model(batch)).square().mean()

    result = check_training_step(closure, model)
    result.require()
    assert 0 < result.gradient_error < 0.03


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(8, 8),
        lambda: nn.TransformerEncoderLayer(8, 2, 16),
        lambda: nn.BatchNorm1d(8),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    ],
)
def test_step_check_passes_standard_layers_in_float32(layer, batch):
    model = layer()
    check_training_step(lambda: model(batch)[0].exp().mean(), model).require()


def test_step_check_keeps_a_converted_copy_apart_from_its_source(model, batch):
    def closure():
        outputs = model(batch).bfloat16()
        return (outputs.float().add_(5) + outputs).square().mean()

    check_training_step(closure, model).require()


def test_step_check_passes_a_loss_with_our_kernels(model, batch):
    check_training_step(lambda: approx.bald(model(batch).exp() + 1).mean(), model).require()


def test_step_check_passes_a_loss_that_is_zero_by_construction(model, batch):
    rewards = torch.randn(32)

    def closure():
        scores = model(batch)[:, 0]
        return ((scores - scores.detach()).exp() * (rewards - rewards.mean())).mean()

    check_training_step(closure, model).require()


def test_step_check_locates_both_lines_of_a_cancellation(model, batch):
    @torch.autocast("cpu", torch.bfloat16)
    def closure():
        outputs = model(batch)
        shifted = outputs + 300
        centred = shifted - 300
        return (centred - 1).square().mean()

    result = check_training_step(closure, model, rtol=0.02)
    assert list_sources(result) == ["shifted = outputs + 300", "centred = shifted - 300"]
    assert (result.diagnosis, result.sufficient_dtype) == ("unstable", "float32")
    assert result.remaining_error < 0.02 < result.gradient_error
    assert result.run_count <= 30
    with pytest.raises(AssertionError, match=r"test_verdicts.py:\d+\n +shifted ="):
        result.require()


@pytest.mark.parametrize(
    ("compute_loss", "exception"),
    [
        (lambda y: (y + 20).exp().sum().log(), "overflow in the forward pass"),
        (lambda y: (y * 100).softmax(1).log().mean(), "underflow to zero in the forward pass"),
        (lambda y: (y.relu() / (y.relu() + 1e-9) + y).mean(), "NaN in the forward pass"),
        (lambda y: (y.float() * 1e-9).mean(), "underflow to zero in the backward pass"),
        (lambda y: (y * 1e-3).float().sum() * 1e5, "overflow in the backward pass"),
    ],
)
def test_step_check_names_each_exception_with_its_pass(model, batch, compute_loss, exception):
    closure = torch.autocast("cpu", torch.float16)(lambda: compute_loss(model(batch)))
    result = check_training_step(closure, model)
    assert not result.passed
    assert exception in str(result)
    json.dumps(result.to_dict(), allow_nan=False)


def test_culprit_names_its_module_and_needs_float64(batch):
    class Offset(nn.Module):
        def forward(self, values):
            return (values + 1e8) - 1e8

    model = nn.Sequential(nn.Linear(8, 4), Offset())
    result = check_training_step(lambda: model(batch).exp().mean(), model)
    (culprit,) = result.culprits
    assert (culprit.file, culprit.line) == (__file__, Offset.forward.__code__.co_firstlineno + 1)
    assert (culprit.module, result.sufficient_dtype) == ("1", "float64")


def test_step_check_locates_a_fault_in_a_custom_backward_pass(model, batch):
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(context, values):
            return values.clone()

        @staticmethod
        def backward(context, gradient):
            return (gradient + 1e6) - 1e6

    result = check_training_step(lambda: Identity.apply(model(batch)).mean(), model)
    assert list_sources(result) == ["return (gradient + 1e6) - 1e6"]


def test_step_check_fails_a_gradient_that_underflows_in_its_parameter(model, batch):
    model, batch = model.half(), batch.half()
    result = check_training_step(lambda: model(batch).float().mean() * 1e-9, model)
    assert (result.diagnosis, result.gradient_error, result.culprits) == ("unstable", 1, ())
    assert "parameter" in result.notes[0]


def test_step_check_fails_a_wrong_loss_with_a_correct_gradient(model, batch):
    result = check_training_step(lambda: (model(batch).mean() + 1e8) - 1e8, model)
    assert (result.passed, result.loss_error) == (False, 1)
    assert result.gradient_error < 1e-6


def test_step_check_measures_an_accumulation_into_an_external_tensor(model, batch):
    total = torch.full((), 4096, dtype=torch.bfloat16)
    result = check_training_step(lambda: model(batch).mean() * (total.add_(8) - 4064), model)
    assert result.gradient_error == pytest.approx(8 / 40)


def test_step_check_locates_a_clamp_that_depends_on_the_dtype(model, batch):
    def closure():
        probabilities = (model(batch) - 9).bfloat16().sigmoid()
        epsilon = torch.finfo(probabilities.dtype).eps
        return probabilities.clamp(min=epsilon).log().mean()

    assert "finfo" in list_sources(check_training_step(closure, model))[0]


def test_step_check_takes_its_dtype_from_a_frozen_encoder(model, batch):
    encoder = nn.Linear(8, 8).bfloat16().requires_grad_(False)
    result = check_training_step(lambda: model(encoder(batch.bfloat16()).float()).var(), model)
    assert (result.passed, result.dtype) == (True, "bfloat16")


@pytest.mark.parametrize("activate", [torch.relu, functional.relu6, functional.leaky_relu])
def test_step_check_excuses_a_branch_that_rounding_decides(activate):
    model = nn.ParameterList([torch.tensor([1.0001, 2, 3])])
    result = check_training_step(lambda: activate(model[0].bfloat16() - 1).sum(), model)
    assert (result.passed, result.run_count) == (True, 5)
    assert "Without that, the gradient error is 0.5" in result.notes[0]


def test_step_check_excuses_a_pooling_tie_from_rounding():
    model = nn.ParameterList([torch.tensor([[[1, 1.0001], [0, 0]]])])
    result = check_training_step(lambda: functional.max_pool2d(model[0].bfloat16(), 2).sum(), model)
    assert (result.passed, result.gradient_error, result.run_count) == (True, 0, 5)


def test_step_check_fails_an_underflowed_branch_despite_an_outlier():
    model = nn.ParameterList([torch.tensor([1e-9, 2e-9, 3e-9, 100])])
    assert check_training_step(lambda: model[0].half().relu().sum(), model).diagnosis == "unstable"


def test_step_check_ignores_the_dtype_of_an_unused_value(model, batch):
    def closure():
        outputs = model(batch)
        outputs.bfloat16().max()
        return ((outputs + 1e5) - 1e5).square().mean()

    result = check_training_step(closure, model)
    assert (result.passed, result.dtype) == (False, "float32")


@pytest.mark.parametrize(
    ("compute_loss", "reason"),
    [
        (lambda y, counter=itertools.count(): y[next(counter)].sum(), "not deterministic"),  # noqa: B008
        (lambda y: (((y + 1e30) - 1e30).square() + y).mean(), "not accurate enough"),
        (lambda y: (((y * 1e-20).exp() - 1) * 1e20 + y).mean(), "not accurate enough"),
        (lambda y: (y - 10).sqrt().mean(), "in float64 too"),
        (lambda y: (y * 0).sum(), "gradient is 0"),
        (lambda y: y.type("torch.HalfTensor").mean(), "cannot be promoted"),
        (lambda y: functional.rrelu(y, training=True).mean(), "cannot be replayed"),
        (lambda y: (y * y.detach().view(torch.int32).sign()).mean(), "reinterprets bits"),
    ],
)
def test_step_check_is_undecided_if_the_reference_is_unreliable(model, batch, compute_loss, reason):
    result = check_training_step(lambda: compute_loss(model(batch)), model)
    assert (result.diagnosis, bool(result)) == ("undecided", False)
    assert reason in result.notes[0]
    assert math.isnan(result.gradient_error)


@pytest.mark.parametrize(
    ("compute_loss", "message"),
    [
        (lambda y: y, r"shape \(32, 4\)"),
        (lambda y: y.mean().item(), "returned float"),
        (lambda y: y.mean().detach(), "requires_grad=False"),
        (lambda y: y.mean().backward(), "called backward"),
        (lambda y: torch.ones((), requires_grad=True), "no parameter of model"),
    ],
)
def test_step_check_rejects_an_invalid_closure(model, batch, compute_loss, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_training_step(lambda: compute_loss(model(batch)), model)


@pytest.mark.parametrize("rtol", [0, -1, 1, math.nan, math.inf])
def test_step_check_rejects_an_invalid_rtol(model, batch, rtol):
    with pytest.raises(ValueError, match="rtol must be"):
        check_training_step(lambda: model(batch).mean(), model, rtol=rtol)


@pytest.mark.parametrize("max_trial_count", [0, 3, 100])
def test_bisection_returns_a_sufficient_subset_within_its_limit(max_trial_count):
    for size in (1, 2, 3):
        for expected in map(set, itertools.combinations(range(9), size)):
            trials = []

            def is_sufficient(subset, expected=expected, trials=trials):
                trials.append(subset)
                return expected <= set(subset)

            subset, is_minimal = find_minimal_subset(range(9), is_sufficient, max_trial_count)
            assert len(trials) <= max_trial_count
            assert set(subset) == expected if is_minimal else set(subset) >= expected
            assert is_minimal or max_trial_count < 100
