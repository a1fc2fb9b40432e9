"""Each test runs on Numba, on the GPU's code as plain CPU operations, and on a GPU if present."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from flint import arb

import approx
from approx import reference
from approx.backends.calls import Call
from approx.backends.rows import DOUBLE
from approx.backends.torch import tensor_rows
from approx.testing.inputs.regimes import restrict_regimes
from benchmarks.scaled_error import compute_scaled_error

NAMES = approx.Decomposition._fields


def sample_alpha(rng, classes, rows, magnitude_limit, dtype=np.float64):
    regimes = restrict_regimes(1 / magnitude_limit, magnitude_limit, dtype).values()
    return np.concatenate([r.alpha(rng.random((rows, classes + 1)), dtype) for r in regimes])


@pytest.mark.parametrize(
    ("dtype", "magnitude_limit", "tolerance"), [("f8", 1e100, 1e-14), ("f4", 1e30, 1e-6)]
)
@pytest.mark.parametrize("classes", [3, 1000])
def test_scores_match_certified_values(device, dtype, magnitude_limit, tolerance, classes, rng):
    alpha = sample_alpha(rng, classes, 200 if classes == 3 else 1, magnitude_limit, dtype)
    tensor, truth = torch.tensor(alpha, device=device), reference.decompose(alpha)
    for name, values in approx.decompose(tensor)._asdict().items():
        assert (values.device, values.dtype) == (tensor.device, tensor.dtype)
        allowed = max(tolerance, 1e-13) if name == "remainder" else tolerance
        assert compute_scaled_error(name, values.cpu().numpy(), truth, alpha).max() <= allowed


def compute_certified_gradient(row):
    """Central differences with a step of 2⁻²⁰⁰, which only ball arithmetic can take."""

    def enclose_gradients():
        gradients = []
        for k, value in enumerate(row):
            step = arb(value) * arb(2) ** -200
            sides = (
                [arb(x) + sign * step * (j == k) for j, x in enumerate(row)] for sign in (1, -1)
            )
            above, below = (compute_textbook_balls(side) for side in sides)
            gradients += [(a - b) / (2 * step) for a, b in zip(above, below, strict=True)]
        return gradients

    return np.reshape(reference.certify(enclose_gradients), (len(row), 5)).T


def compute_textbook_balls(alpha):
    total = sum(alpha)
    entropy = -sum(a / total * (a / total).log() for a in alpha)
    expected = sum(a / total * ((total + 1).digamma() - (a + 1).digamma()) for a in alpha)
    taylor = (len(alpha) - 1) / (2 * (total + 1))
    return entropy, expected, entropy - expected, taylor, taylor - entropy + expected


@pytest.mark.parametrize("magnitude_limit", [1e3, 1e60])
def test_gradients_match_certified_differences(device, magnitude_limit, rng):
    alpha = sample_alpha(rng, 3, 8, magnitude_limit)
    truth = np.array([compute_certified_gradient(row) for row in alpha.tolist()])
    leaf = torch.tensor(alpha, device=device, requires_grad=True)
    scores, total = reference.decompose(alpha), alpha.sum(axis=1)
    # Near equal α the gradient vanishes, and its terms are of the size of the score over α₀.
    cancelling = np.abs(scores) / total
    cancelling[4] += scores.taylor_bald / (total + 1) / total
    cancelling[3] = 0
    for index, score in enumerate(approx.decompose(leaf)):
        (gradient,) = torch.autograd.grad(score.sum(), leaf, retain_graph=True)
        scale = np.maximum(np.abs(truth[:, index]).max(axis=1), cancelling[index])
        assert (np.abs(gradient.cpu().numpy() - truth[:, index]).max(axis=1) <= 1e-12 * scale).all()


def test_gradients_of_a_weighted_loss_on_any_axis(device, rng):
    leaf = torch.tensor(rng.lognormal(size=(6, 3, 4)), device=device, requires_grad=True)

    def loss(alpha):
        scores = approx.decompose(alpha, axis=1)
        return scores.bald * scores.expected_entropy + approx.taylor_bald(alpha, 1, order=4)

    assert torch.autograd.gradcheck(loss, leaf, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_zero_alpha_gives_finite_gradients(device, dtype):
    small = max(1e-306, 2 * torch.finfo(dtype).tiny)
    leaf = torch.tensor([[0, 2, 1], [0, small, small]], dtype=dtype, device=device)
    approx.bald(leaf.requires_grad_()).sum().backward()
    assert leaf.grad.isfinite().all()
    assert (leaf.grad[:, 0] > 100).all()


def test_loss_scaling_still_sees_an_overflow(device):
    leaf = torch.tensor([1e-3, 1e-2], dtype=torch.float16, device=device, requires_grad=True)
    (approx.bald(leaf) * 2**16).backward()
    assert leaf.grad.isinf().any()


SCORES = [
    approx.bald,
    partial(approx.taylor_bald, order=4),
    lambda alpha: approx.remainder_bounds(alpha).upper,
]


@pytest.mark.parametrize("function", SCORES)
@pytest.mark.parametrize("alpha", [[2.0, 3, 5], [4.0, 4, 1]])
def test_first_derivatives_of_every_result(device, function, alpha):
    leaf = torch.tensor(alpha, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(function, leaf, atol=1e-8)


def test_alpha_leaves_a_device_without_float64():
    class WithoutFloat64(torch.Tensor):
        def double(self):
            raise TypeError("this device has no float64")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    alpha = approx.to_alpha(torch.tensor([-30.0, 2]).as_subclass(WithoutFloat64))
    assert alpha.tolist() == approx.to_alpha([-30.0, 2]).tolist()


FUSED_ON_THE_CPU = """
import contextlib, functools, os, torch, approx
from approx.backends.torch import fusion
fusion.FUSED_DEVICES = {"cpu"}
torch.compile = functools.partial(torch.compile, backend=os.environ.get("BACKEND", "inductor"))
for mode in (contextlib.nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")):
    for rows in (5, 1, 9, 2):
        with mode():
            alpha = torch.rand(rows, 3, dtype=torch.float64)
            assert abs(approx.taylor_bald(alpha) - 1 / (alpha.sum(1) + 1)).max() < 1e-15
"""


@pytest.mark.parametrize(
    "environment", [{"TORCH_COMPILE_DISABLE": "1"}, {"BACKEND": "eager"}, {"CXX": "no-compiler"}]
)
def test_the_fused_path_in_any_mode_and_without_a_compiler(environment, tmp_path):
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", FUSED_ON_THE_CPU]
    subprocess.run(command, env=os.environ | environment | cache, check=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int64])
def test_narrow_and_integer_dtypes_are_promoted(device, dtype):
    result = approx.bald(torch.tensor([[4096, 8192, 3]], dtype=dtype, device=device))
    assert result.dtype == (torch.float64 if dtype == torch.int64 else torch.float32)
    assert result.item() == pytest.approx(approx.bald([4096, 8192, 3]), rel=1e-6)


def test_shapes_bounds_and_errors(device):
    alpha = torch.ones(2, 4, 3, device=device)
    assert approx.bald(alpha[0, 0]).shape == ()
    assert approx.bald(alpha[:0]).shape == (0, 4)
    lower, upper = approx.remainder_bounds(alpha)
    assert ((lower < approx.remainder(alpha)) & (approx.remainder(alpha) < upper)).all()
    for bad in (-1, torch.nan, torch.inf):
        alpha[1, 2, 1] = bad
        with pytest.raises(ValueError, match=r"row \(1, 2\), class 1"):
            approx.bald(alpha)


def test_gpu_code_traces_as_one_graph(rng):
    """torch.compile must see no break; the `eager` backend checks that without a compiler."""
    logits, call = torch.tensor(rng.normal(size=(5, 3))), Call("scores", ("bald",), "softplus")
    forward = torch.compile(tensor_rows.compute_tensor_values, fullgraph=True, backend="eager")
    backward = torch.compile(tensor_rows.compute_tensor_gradient, fullgraph=True, backend="eager")
    values = approx.bald(leaf := logits.clone().requires_grad_(), head="softplus")
    values.sum().backward()
    torch.testing.assert_close(forward(call, DOUBLE, logits)[1][:, 0], values)
    torch.testing.assert_close(
        backward(call, 0, 1e300, DOUBLE, logits, torch.ones(5, 1))[1], leaf.grad
    )
