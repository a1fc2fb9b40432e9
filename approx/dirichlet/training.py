"""The public functions that evidential models are trained with."""

import math
import sys
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from torch import Tensor

from approx.backends.calls import Call
from approx.backends.containers import Options, RowValues, preserve_container_type
from approx.backends.conversion import is_tensor
from approx.backends.dispatch import evaluate, evaluate_alpha
from approx.backends.simd import arrays
from approx.backends.validation import Floats
from approx.dirichlet import families
from approx.dirichlet.losses import LOSSES, PENALTY
lazy from approx.backends.torch.weighted_sums import evaluate_small_batch


@preserve_container_type
def differential_entropy(alpha: ArrayLike, axis: int = -1, **options: Unpack[Options]) -> RowValues:
    """The entropy of the Dirichlet density itself.

    Parameters
    ----------
    alpha, axis, **options
        As for `bald`.

    Returns
    -------
    ndarray, Series or Tensor
        One value for each row, in the dtype that `bald` would return.

    Examples
    --------
    >>> print(f"{differential_entropy([1e8] + [1] * 9):.9f}")
    -156.786127506
    """
    call = Call(families.KL_TO_UNIFORM.name, ("differential_entropy",))
    return evaluate_alpha(call, alpha, axis, options)[0]


@preserve_container_type
def kl_divergence(
    alpha: ArrayLike, beta: ArrayLike = 1, axis: int = -1, **options: Unpack[Options]
) -> RowValues:
    """KL(Dir(α) ‖ Dir(β)), by default to the flat Dirichlet.

    Parameters
    ----------
    beta
        Positive parameters: one number, one for each class, or an array that broadcasts with α.
        They take α's dtype, and no `head`. A tensor gets a gradient too.
    alpha, axis, options
        As for `bald`. A zero α gives infinity.

    Returns
    -------
    ndarray, Series or Tensor
        One value for each row, in the dtype that `bald` would return.

    Examples
    --------
    >>> print(f"{kl_divergence([1e8] + [1] * 9):.9f}")
    143.984300025
    """
    if type(beta) in (int, float) and beta == 1:
        call = Call(families.KL_TO_UNIFORM.name, ("kl_divergence",))
        return evaluate_alpha(call, alpha, axis, options)[0]
    call = Call(families.KL_TO_OTHER.name, ("kl_divergence",))
    return evaluate(call, alpha, axis, beta, **options)[0]


@preserve_container_type
def evidential_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int = -1,
    *,
    head: str | None = "softplus+1",
    loss: str = "type-ii",
    kl_weight: float | Tensor = 0.0,
    dim: int | None = None,
    workers: int | None = None,
) -> RowValues:
    """The loss of each row for an evidential classifier. Take its mean to train.

    Parameters
    ----------
    logits, head
        The network's outputs, and how they become α. With `head=None` they are α already.
    labels
        Each row's true class y, from 0 to K − 1.
    loss
        `type-ii` is −ln(α_y/α₀). `expected-cross-entropy` and `expected-squared-error` are those
        losses' means over the Dirichlet.
    kl_weight
        A number or a tensor. It weighs the KL divergence to the flat Dirichlet, taken after α_y is
        set to 1, which penalises evidence for wrong classes.
    axis, dim, workers
        As for `bald`.

    Returns
    -------
    ndarray, Series or Tensor
        One value for each row, in the dtype that `bald` would return.

    Examples
    --------
    >>> evidential_loss([[2.0, 0.0], [2.0, 0.0]], [0, 1], head="relu+1", kl_weight=1).round(4)
    array([0.2877, 1.8182])
    """
    if loss not in LOSSES:
        raise ValueError(f"unknown loss {loss!r}; choose from {', '.join(LOSSES)}")
    factor = kl_weight if isinstance(kl_weight, (int, float, np.number)) else None
    call = Call(families.LOSSES.name, (loss,) if factor == 0 else (loss, PENALTY), head or "")
    has_defaults = (axis, dim) == (-1, None) and workers in (None, 1)
    if factor is not None and has_defaults and is_tensor(logits):
        factors = (1, factor)[: len(call.options)]
        if (total := evaluate_small_batch(call, factors, logits, labels)) is not None:
            return total
    fit, *penalty = evaluate(call, logits, axis, labels=labels, dim=dim, workers=workers)
    if factor == 0:
        return fit
    if factor is None:
        return fit + kl_weight * _mask_unused_infinities(penalty[0], kl_weight)
    return fit.add(penalty[0], alpha=factor) if is_tensor(fit) else fit + factor * penalty[0]


def _mask_unused_infinities(penalty: Any, kl_weight: float | Tensor) -> Any:
    """With weight 0, an infinite penalty must add 0 and not NaN."""
    is_unused = (penalty == math.inf) & (kl_weight == 0)
    if is_tensor(penalty):
        return penalty.masked_fill(is_unused, 0.0)
    return np.where(is_unused, 0.0, penalty)


def compute_loss_gradient(
    logits: Floats,
    labels: NDArray[np.number],
    weights: Floats,
    head: str,
    loss: str,
    kl_weight: float,
) -> NDArray[np.number]:
    """The gradient of Σ weight · `evidential_loss`, for a training loop that needs no autograd."""
    call = Call(families.LOSSES.name, (loss, PENALTY) if kl_weight else (loss,), head)
    weights = weights[..., None]
    inputs = logits, labels[..., None], weights * [1.0, kl_weight] if kl_weight else weights
    return arrays.compute_gradient(call, 0, sys.float_info.max, inputs, workers=1)
