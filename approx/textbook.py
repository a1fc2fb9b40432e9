"""The scores as they are usually written, with SciPy or torch: the baseline for comparisons.

These lose digits to cancellation. Use the functions of `approx` for real work. The classes are on
the last axis, and p = α/α₀.
"""

from types import ModuleType

import numpy as np
import scipy.special
lazy import torch
lazy from torch import Tensor

from approx.backends.containers import Reals
from approx.backends.conversion import is_tensor
from approx.dirichlet.formulas import Decomposition
from approx.dirichlet.heads import HEADS

QUANTITIES = (
    *Decomposition._fields,
    "epkl",
    "reverse_mutual_information",
    "vacuity",
    "differential_entropy",
    "kl_divergence",
)
"""The functions of α that a check or a proof accepts by name."""


def _get_special(alpha: object) -> ModuleType:
    return torch.special if is_tensor(alpha) else scipy.special


def _get_library(alpha: object) -> ModuleType:
    return torch if is_tensor(alpha) else np


def _compute_mean_and_total[Array: (Reals, Tensor)](alpha: Array) -> tuple[Array, Array]:
    total = alpha.sum(-1)[..., None]
    return alpha / total, total


def _compute_expected_entropy[Array: (Reals, Tensor)](
    alpha: Array, p: Array, total: Array
) -> Array:
    digamma = _get_special(alpha).digamma
    return (p * (digamma(total + 1) - digamma(alpha + 1))).sum(-1)


def predictive_entropy[Array: (Reals, Tensor)](alpha: Array) -> Array:
    """H = −Σ pₖ ln pₖ."""
    return _get_special(alpha).entr(_compute_mean_and_total(alpha)[0]).sum(-1)


def expected_entropy[Array: (Reals, Tensor)](alpha: Array) -> Array:
    """E = Σ pₖ (ψ(α₀ + 1) − ψ(αₖ + 1))."""
    return _compute_expected_entropy(alpha, *_compute_mean_and_total(alpha))


def bald[Array: (Reals, Tensor)](alpha: Array) -> Array:
    """I = H − E."""
    p, total = _compute_mean_and_total(alpha)
    return _get_special(alpha).entr(p).sum(-1) - _compute_expected_entropy(alpha, p, total)


def taylor_bald[Array: (Reals, Tensor)](alpha: Array) -> Array:
    """T = (K − 1) / (2(α₀ + 1))."""
    return (alpha.shape[-1] - 1) / (2 * (alpha.sum(-1) + 1))


def remainder[Array: (Reals, Tensor)](alpha: Array) -> Array:
    """R = T − I."""
    return decompose(alpha).remainder


def decompose[Array: (Reals, Tensor)](alpha: Array) -> Decomposition[Array]:
    """H, E, I, T and R."""
    p, total = _compute_mean_and_total(alpha)
    predictive = _get_special(alpha).entr(p).sum(-1)
    expected = _compute_expected_entropy(alpha, p, total)
    information, taylor = predictive - expected, (alpha.shape[-1] - 1) / (2 * (total[..., 0] + 1))
    return Decomposition(predictive, expected, information, taylor, taylor - information)


def epkl[Array: (Reals, Tensor)](alpha: Array) -> Array:
    """(K − 1)/α₀."""
    return (alpha.shape[-1] - 1) / alpha.sum(-1)


def reverse_mutual_information[Array: (Reals, Tensor)](alpha: Array) -> Array:
    """(K − 1)/α₀ − I."""
    return epkl(alpha) - bald(alpha)


def vacuity[Array: (Reals, Tensor)](alpha: Array) -> Array:
    """K/α₀."""
    return alpha.shape[-1] / alpha.sum(-1)


def _compute_log_beta[Array: (Reals, Tensor)](alpha: Array) -> Array:
    gammaln = _get_special(alpha).gammaln
    return gammaln(alpha).sum(-1) - gammaln(alpha.sum(-1))


def _compute_mean_logs[Array: (Reals, Tensor)](alpha: Array) -> Array:
    digamma = _get_special(alpha).digamma
    return digamma(alpha) - digamma(alpha.sum(-1)[..., None])


def differential_entropy[Array: (Reals, Tensor)](alpha: Array) -> Array:
    """−E[ln Dir(μ; α)] = ln B(α) − Σ (αₖ − 1)(ψ(αₖ) − ψ(α₀))."""
    return _compute_log_beta(alpha) - ((alpha - 1) * _compute_mean_logs(alpha)).sum(-1)


def kl_divergence[Array: (Reals, Tensor)](alpha: Array, beta: Array | None = None) -> Array:
    """KL = ln B(β) − ln B(α) + Σ (αₖ − βₖ)(ψ(αₖ) − ψ(α₀)). By default β is all ones."""
    prior = _get_library(alpha).ones_like(alpha) if beta is None else beta
    log_ratio = _compute_log_beta(prior) - _compute_log_beta(alpha)
    return log_ratio + ((alpha - prior) * _compute_mean_logs(alpha)).sum(-1)


def to_alpha[Array: (Reals, Tensor)](logits: Array, head: str) -> Array:
    """Apply one of `approx.HEADS`, in the dtype of `logits`."""
    library, (activation, prior) = _get_library(logits), HEADS[head]
    if activation == "softplus":
        return library.logaddexp(logits, library.zeros_like(logits)) + prior
    return (library.exp(logits) if activation == "exp" else logits * (logits > 0)) + prior


def _encode_one_hot[Array: (Reals, Tensor)](alpha: Array, labels: Array) -> Array:
    library = _get_library(alpha)
    return labels == library.ones_like(alpha, dtype=library.int64).cumsum(-1) - 1


def type_ii[Array: (Reals, Tensor)](alpha: Array, labels: Array) -> Array:
    """−ln(α_y/α₀). Each loss takes the labels y with a last axis of length 1."""
    return _get_library(alpha).log(alpha.sum(-1) / (alpha * _encode_one_hot(alpha, labels)).sum(-1))


def expected_cross_entropy[Array: (Reals, Tensor)](alpha: Array, labels: Array) -> Array:
    """ψ(α₀) − ψ(α_y)."""
    return -(_compute_mean_logs(alpha) * _encode_one_hot(alpha, labels)).sum(-1)


def expected_squared_error[Array: (Reals, Tensor)](alpha: Array, labels: Array) -> Array:
    """Σ (yₖ − pₖ)² + pₖ(1 − pₖ)/(α₀ + 1), with y one-hot."""
    p, total = _compute_mean_and_total(alpha)
    return ((_encode_one_hot(alpha, labels) * 1 - p) ** 2 + p * (1 - p) / (total + 1)).sum(-1)


def misleading_evidence[Array: (Reals, Tensor)](alpha: Array, labels: Array) -> Array:
    """The KL divergence to the flat Dirichlet, after α_y is set to 1."""
    return kl_divergence(_get_library(alpha).where(_encode_one_hot(alpha, labels), 1, alpha))


def jensen_gap[Array: (Reals, Tensor)](draws: Array) -> Array:
    """One class's term of BALD, from its probability in each draw."""
    return _get_special(draws).entr(draws.mean(-1)) - _get_special(draws).entr(draws).mean(-1)
