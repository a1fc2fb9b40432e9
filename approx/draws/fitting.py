"""Fit a Dirichlet to a set of draws, by maximum likelihood or by moments."""

from typing import Any

import numpy as np
from scipy import special

from approx.backends.containers import Reals
from approx.backends.conversion import copy_to_host, is_tensor
from approx.backends.simd.lanes import Lanes
from approx.backends.simd.pointwise import evaluate_pointwise
from approx.backends.validation import Floats
from approx.dirichlet.polygamma import compute_trigamma
from approx.draws.arranging import arrange_draws, require_normalized

METHODS = ("likelihood", "moments")
MAX_ITERATIONS, CONVERGENCE_TOLERANCE, BLOCK_ELEMENTS = 200, 1e-7, 1 << 20
MAX_NEWTON_CONCENTRATION = 1e5
"""From this α₀ on, Newton's steps would be lost in rounding."""


def fit_dirichlet(
    draws: Any,
    draw_axis: int = 0,
    axis: int = -1,
    *,
    logits: bool = False,
    method: str = "likelihood",
    dim: int | None = None,
) -> Any:
    """Fit α to each sample's draws. The result is in float64, with the classes last.

    Where the draws all agree, α is infinite. A tensor gives a tensor, with no gradient.

    Parameters
    ----------
    method
        `likelihood` maximises the likelihood, and needs every probability to be positive.
        `moments` matches the mean and the sum of the variances.
    draws, draw_axis, axis, logits, dim
        As for `bald`.

    Returns
    -------
    ndarray or Tensor
        α in float64, of shape (samples, classes).

    Examples
    --------
    >>> fit_dirichlet([[0.25, 0.75], [0.75, 0.25]], method="moments")
    array([1.5, 1.5])
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r}")
    values, shape = arrange_draws(copy_to_host(draws), draw_axis, axis, dim)
    values = np.asarray(values)
    fit = _fit_by_moments if method == "moments" else _fit_by_likelihood
    blocks = np.array_split(values, values.size // BLOCK_ELEMENTS + 1, 1)
    with np.errstate(all="ignore"):
        alpha = np.concatenate([fit(compute_log_probabilities(block, logits)) for block in blocks])
    alpha = alpha.reshape(*shape, values.shape[-1])
    return draws.detach().double().new_tensor(alpha) if is_tensor(draws) else alpha


def compute_log_probabilities(draws: Reals, is_logits: bool) -> Floats:
    """Return normalised log-probabilities in float64, from logits or probabilities."""
    values = draws.astype(np.float64)
    with np.errstate(all="ignore"):
        if not is_logits:
            require_normalized(values.sum(-1))
        logs = values if is_logits else np.log(values)
        logs -= logs.max(-1, keepdims=True)
        # Summed without the largest, so that the logarithm of a dominant class keeps its digits.
        is_other = np.arange(logs.shape[-1]) != logs.argmax(-1)[..., None]
        logs -= np.log1p((np.exp(logs) * is_other).sum(-1, keepdims=True))
    if (is_invalid := np.isnan(logs).any(-1)).any():
        expected = "logits with a finite maximum" if is_logits else "non-negative probabilities"
        raise ValueError(f"draws must hold {expected}, and no NaN; got {draws[is_invalid][0]}")
    return logs


def _fit_by_moments(logs: Floats) -> Floats:
    """α₀ = Σ E[p(1 − p)] / Σ Var p. 1 − p comes from ln p, to stay accurate as p nears 1."""
    p, q = np.exp(logs), -np.expm1(logs)
    small = np.where(p.mean(0) > 0.5, q, p)
    spread = (small - small[0]).var(0).sum(-1, keepdims=True)
    total = (p * q).mean(0).sum(-1, keepdims=True) / spread
    return np.where(spread > 0, p.mean(0) * total, np.inf)


def _fit_by_likelihood(logs: Floats) -> Floats:
    """Solve ψ(αₖ) − ψ(α₀) = E ln pₖ."""
    if np.isinf(logs).any():
        raise ValueError(
            "method 'likelihood' needs positive probabilities, but draws has a 0; pass logits, or "
            "method='moments'"
        )
    shifts = logs - logs[0]
    mean_logs, centred = logs[0] + shifts.mean(0), shifts - shifts.mean(0)
    # 1 − Σ exp(E ln pₖ), as a sum of terms that are not negative.
    near = np.exp(mean_logs) * (np.expm1(centred) - centred).mean(0)
    far = np.exp(logs).mean(0) - np.exp(mean_logs)
    deficit = np.where(abs(centred).max(0) < 1, near, far).sum(-1, keepdims=True)
    total = (logs.shape[-1] - 1) / 2 / deficit
    alpha = _invert_digamma(special.digamma(total) + mean_logs)
    uses_newton, uses_fixed_point = (
        total[:, 0] < MAX_NEWTON_CONCENTRATION,
        (total[:, 0] >= MAX_NEWTON_CONCENTRATION) & np.isfinite(total[:, 0]),
    )
    alpha[uses_newton] = _solve_by_newton(alpha[uses_newton], mean_logs[uses_newton])
    alpha[uses_fixed_point] = _solve_by_fixed_point(
        alpha[uses_fixed_point], mean_logs[uses_fixed_point], deficit[uses_fixed_point]
    )
    return np.where(np.isfinite(total), alpha, np.inf)


def _solve_by_newton(alpha: Floats, mean_logs: Floats) -> Floats:
    """A step takes O(K), since the Hessian is a diagonal plus a constant."""
    active = np.arange(len(alpha))
    for _ in range(MAX_ITERATIONS):
        current, sums = alpha[active], alpha[active].sum(-1, keepdims=True)
        gradients, inverse = (
            special.digamma(sums) - special.digamma(current) + mean_logs[active],
            1 / _compute_trigamma(current),
        )
        curvature = 1 / _compute_trigamma(sums) - inverse.sum(-1, keepdims=True)
        steps = (
            (gradients + (gradients * inverse).sum(-1, keepdims=True) / curvature)
            * inverse
            / current
        )
        alpha[active] = current * (1 + steps / np.maximum(1, -2 * steps.min(-1, keepdims=True)))
        if not len(active := active[abs(steps).max(-1) > CONVERGENCE_TOLERANCE]):
            return alpha
    raise ValueError(
        f"method 'likelihood' did not converge in {MAX_ITERATIONS} iterations; use method='moments'"
    )


def _solve_by_fixed_point(alpha: Floats, mean_logs: Floats, deficit: Floats) -> Floats:
    """With m(x) = x − exp ψ(x), the equations sum to exp ψ(α₀) · deficit = Σ m(αₖ) − m(α₀)."""

    def compute_offset(x: Floats) -> Floats:
        return np.where(x > 1e4, 0.5 - 1 / (24 * x), x - np.exp(special.digamma(x)))

    active = np.arange(len(alpha))
    for _ in range(MAX_ITERATIONS):
        current = alpha[active]
        scale = (
            compute_offset(current).sum(-1, keepdims=True)
            - compute_offset(current.sum(-1, keepdims=True))
        ) / deficit[active]
        alpha[active] = _invert_digamma(np.log(scale) + mean_logs[active])
        if not len(
            active := active[abs(alpha[active] / current - 1).max(-1) > CONVERGENCE_TOLERANCE]
        ):
            break
    return alpha


def _invert_digamma(value: Floats) -> Floats:
    """Newton's method, from Minka's starting point."""
    x = np.where(value > -2.22, np.exp(value) + 0.5, -1 / (value + np.euler_gamma))
    for _ in range(5):
        x -= (special.digamma(x) - value) / _compute_trigamma(x)
    return x


def _compute_trigamma(x: Floats) -> Floats:
    """SciPy's would take most of a fit's time."""
    return evaluate_pointwise(_emit_trigamma, 1, x.ravel()).reshape(x.shape)


def _emit_trigamma(points: Any, x: Lanes) -> list[Lanes]:
    return [compute_trigamma(points, x)]
