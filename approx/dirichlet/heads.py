"""Output heads: how an evidential network's logits become α."""

import math
from typing import NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike
lazy import torch
lazy from torch import Tensor

from approx.backends.calls import HeadOutput
from approx.backends.conversion import is_tensor
from approx.backends.rows import Real, Rows
from approx.backends.threads import map_in_threads, split_range
from approx.backends.validation import Floats, as_real_array
from approx.dirichlet.elementary import compute_log1p_ratio, evaluate_polynomial
lazy from approx.backends.torch.devices import convert_to_float64

BLOCK_ELEMENTS = 1 << 16
EXPM1_SERIES, EXPM1_SERIES_RADIUS = [1 / math.factorial(n) for n in range(9, 0, -1)], 1 / 16
"""(eˣ − 1)/x, highest power first, to float64 accuracy within the radius."""


class Head(NamedTuple):
    """α = activation(logit) + prior, where the prior is 0 or 1."""

    activation: str
    prior: float


HEADS = {
    "softplus+1": Head("softplus", 1.0),
    "relu+1": Head("relu", 1.0),
    "exp+1": Head("exp", 1.0),
    "exp": Head("exp", 0.0),
    "softplus": Head("softplus", 0.0),
}


def get_head(head: str) -> Head:
    """Look up a name in `HEADS`, and raise if it is unknown."""
    if head not in HEADS:
        raise ValueError(f"unknown head {head!r}; choose from {', '.join(HEADS)}")
    return HEADS[head]


def apply_head(rows: Rows, head: str, logit: Real) -> HeadOutput:
    """Apply the head within a kernel. A NaN stays a NaN."""
    activation, prior = get_head(head)
    zero, one, is_negative = rows.make_constant(0.0), rows.make_constant(1.0), logit < 0
    if activation == "exp":
        value = derivative = logit.exp()
    elif activation == "relu":
        value, derivative = zero.where(is_negative, logit), one.where(logit > 0, zero)
    else:
        # Without abs, whose derivative of 0 at 0 would spoil second derivatives there.
        small = logit.where(is_negative, -logit).exp()
        value = zero.where(is_negative, logit) + compute_log1p_ratio(rows, small, one).value
        derivative = small.where(is_negative, one) / (small + 1)
    if prior:
        return HeadOutput(value + prior, derivative, value)
    evidence = value - 1
    if activation == "exp":
        is_small = abs(logit) < EXPM1_SERIES_RADIUS
        series = logit * evaluate_polynomial(EXPM1_SERIES, logit.where(is_small, 0.0))
        evidence = series.where(is_small, evidence)
    return HeadOutput(value, derivative, evidence)


@overload
def to_alpha(logits: Tensor, head: str = ...) -> Tensor: ...
@overload
def to_alpha(logits: ArrayLike, head: str = ...) -> Floats: ...
def to_alpha(logits: ArrayLike, head: str = "softplus+1") -> Tensor | Floats:
    """Turn an array or tensor of logits into α, in float64.

    In float32, adding 1 rounds small evidence away and ties samples that really differ. On a
    device that has no float64, such as Apple's MPS, α is on the CPU.

    Parameters
    ----------
    logits : array_like or Tensor
        The outputs of a network.
    head : str
        One of `HEADS`.

    Returns
    -------
    ndarray or Tensor
        α in float64, in the shape of `logits`.

    Examples
    --------
    >>> to_alpha([-2.0, 0.0, 3.0], "relu+1")
    array([1., 1., 4.])
    """
    activation, prior = get_head(head)
    if is_tensor(logits):
        tensor = convert_to_float64(logits)
        if activation == "softplus":
            # From 40 on, softplus is the identity in float64.
            return torch.nn.functional.softplus(tensor, threshold=40) + prior
        return (tensor.exp() if activation == "exp" else tensor.clip(min=0)) + prior
    array = as_real_array(logits).astype(np.float64, copy=False)
    # An infinite or NaN α is rejected with its row when it is scored.
    with np.errstate(over="ignore", invalid="ignore"):
        if activation == "softplus":
            return _compute_softplus(array, prior)
        return (np.exp(array) if activation == "exp" else array.clip(min=0)) + prior


def _compute_softplus(logits: Floats, prior: float) -> Floats:
    """NumPy vectorises `exp` and `log1p`, but not `logaddexp`, and blocks stay in cache."""
    flat, alpha = logits.reshape(-1), np.empty(logits.size)

    def fill_block(block: slice) -> None:
        alpha[block] = np.log1p(np.exp(-np.abs(flat[block]))) + np.maximum(flat[block], 0) + prior

    map_in_threads(fill_block, split_range(logits.size, BLOCK_ELEMENTS))
    return alpha.reshape(logits.shape)[()]
