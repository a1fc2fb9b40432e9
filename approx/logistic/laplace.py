"""The Laplace posterior of logistic regression under the prior N(0, I/precision)."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy.linalg import lapack

from approx.backends.containers import Reals
from approx.backends.simd.lanes import Lanes
from approx.backends.simd.pointwise import evaluate_pointwise
from approx.backends.threads import split_range
from approx.backends.validation import Floats
from approx.dirichlet.elementary import compute_log1p_ratio
from approx.logistic.quasi_newton import QuasiNewton

MAX_STEPS, MAX_HALVINGS = 300, 60
CONVERGENCE_RTOL = 1e-16
"""Newton's method stops when its predicted decrease is this fraction of the objective."""
SUBSAMPLE_RTOL, SUFFICIENT_DECREASE = 1e-2, 1e-4
MIN_QUASI_NEWTON_WORK = 1e6
"""Rows × features² below which a Hessian costs less than the further steps of L-BFGS."""
BLOCK_ELEMENTS = 1 << 16
SUBSAMPLE_STRIDE, MIN_SUBSAMPLE_ROWS, ROWS_PER_FEATURE, MAX_CONTRACTION = 8, 1000, 20, 0.6
EVIDENCE_MARGIN = 6


@dataclass(frozen=True)
class Posterior:
    """N(weights, A⁻¹), where A = RᵀR for the upper triangular `factor` R.

    With more features than rows, the data inform only their own span. `basis` then has
    orthonormal columns for it, R is in its coordinates, and outside it the prior applies.
    """

    weights: Floats
    factor: Floats
    prior_precision: float
    objective: float
    """M(w): minus the log likelihood, plus ½·precision·wᵀw."""
    basis: Floats | None = None

    @property
    def log_determinant(self) -> float:
        """The value of ln det A."""
        null_space_dimension = len(self.weights) - len(self.factor)
        span_log_determinant = 2 * np.log(np.abs(self.factor.diagonal())).sum()
        return float(span_log_determinant + null_space_dimension * math.log(self.prior_precision))

    @property
    def entropy(self) -> float:
        return (len(self.weights) * (1 + math.log(2 * math.pi)) - self.log_determinant) / 2

    @property
    def log_evidence(self) -> float:
        """Laplace's approximation of ln P(labels | inputs)."""
        prior = len(self.weights) * math.log(self.prior_precision)
        return (prior - self.log_determinant) / 2 - self.objective

    @cached_property
    def whitening(self) -> Floats:
        """W such that |xW|² is the variance of the logit at x, within the data's span."""
        inverse = lapack.dtrtri(self.factor)[0]
        return inverse if self.basis is None else self.basis @ inverse

    def covariance(self) -> Floats:
        projected = self.whitening @ self.whitening.T
        if self.basis is None:
            return projected
        return (
            projected + (np.eye(len(projected)) - self.basis @ self.basis.T) / self.prior_precision
        )

    def logit_moments(self, inputs: Reals) -> tuple[Floats, Floats]:
        """w·x and xᵀA⁻¹x for each row. Inputs one column short get a last feature of 1."""
        rows, columns = inputs.shape
        projection = np.column_stack([self.whitening, self.weights])
        offset = projection[columns:].sum(axis=0)
        means, variances = np.empty(rows), np.empty(rows)
        step = max(256, BLOCK_ELEMENTS // columns)
        for block in split_range(rows, step):
            projected = inputs[block] @ projection[:columns]
            projected += offset
            means[block] = projected[:, -1]
            variances[block] = np.einsum("ij,ij->i", projected[:, :-1], projected[:, :-1])
            if self.basis is not None:
                augmented = (
                    inputs[block] if columns == len(self.basis) else append_intercept(inputs[block])
                )
                outside = augmented - augmented @ self.basis @ self.basis.T
                variances[block] += np.einsum("ij,ij->i", outside, outside) / self.prior_precision
        return means, variances


def append_intercept(inputs: Reals) -> Floats:
    return np.column_stack([inputs, np.ones(len(inputs))])


def fit(
    inputs: Floats,
    targets: NDArray[np.integer | np.bool_],
    prior_precision: float,
    start: Floats | None = None,
    intercept: bool = False,
) -> Posterior:
    """The MAP weights for targets of 0 and 1, by Newton's method, and the curvature there.

    `intercept` adds an implicit last feature of 1, which avoids a copy of the inputs.

    Examples
    --------
    >>> posterior = fit(np.array([[-1.0], [1.0]]), np.array([0, 1]), 1.0)
    >>> print(f"{posterior.weights[0]:.9f} {posterior.factor[0, 0] ** 2:.9f}")
    0.674831614 1.447132760
    """
    rows, columns = inputs.shape
    features = columns + intercept
    if features > 2 * rows and features > 256:
        basis, triangle = np.linalg.qr(_scale_rows(inputs, np.ones(rows), features).T)
        projected = fit(
            triangle.T, targets, prior_precision, None if start is None else start @ basis
        )
        return replace(projected, weights=basis @ projected.weights, basis=basis)

    return _minimize_objective(inputs, 2.0 * targets - 1, prior_precision, start, features)


def _compute_row_terms(points: Any, margin: Lanes) -> Sequence[Lanes]:
    """A row's loss, the probability of the other label, and the loss's second derivative."""
    odds, one = (-abs(margin)).exp(), points.make_constant(1.0)
    negative_margin = points.make_constant(0.0).where(margin > 0, margin)
    loss = compute_log1p_ratio(points, odds, one).value - negative_margin
    larger_probability = 1 / (odds + 1)
    smaller_probability = odds * larger_probability
    return (
        loss,
        larger_probability.where(margin < 0, smaller_probability),
        larger_probability * smaller_probability,
    )


def _minimize_objective(
    inputs: Floats,
    signs: Floats,
    prior_precision: float,
    start: Floats | None,
    features: int,
    tolerance: float = CONVERGENCE_RTOL,
) -> Posterior:
    """Newton's method. On a large problem, L-BFGS reuses a Hessian while its steps shrink fast."""
    rows, columns = inputs.shape

    def evaluate_objective(weights: Floats) -> tuple[float, Floats]:
        margins = signs * (inputs @ weights[:columns] + weights[columns:].sum())
        terms = evaluate_pointwise(_compute_row_terms, 3, margins)
        return terms[0].sum() + prior_precision / 2 * weights @ weights, terms

    weights, curvature = np.zeros(features) if start is None else start, None
    min_subsample_rows = max(MIN_SUBSAMPLE_ROWS, ROWS_PER_FEATURE * features)
    if start is None and rows // SUBSAMPLE_STRIDE >= min_subsample_rows:
        # A subsample gives initial weights and a first Hessian.
        subsample_fit = _minimize_objective(
            np.ascontiguousarray(inputs[::SUBSAMPLE_STRIDE]),
            signs[::SUBSAMPLE_STRIDE],
            prior_precision / SUBSAMPLE_STRIDE,
            None,
            features,
            SUBSAMPLE_RTOL,
        )
        objective, terms = evaluate_objective(subsample_fit.weights)
        if objective < rows * math.log(2):
            weights = subsample_fit.weights
            curvature = QuasiNewton(subsample_fit.factor * math.sqrt(SUBSAMPLE_STRIDE))
    if curvature is None:
        objective, terms = evaluate_objective(weights)
    is_large, decrease = rows * features**2 > MIN_QUASI_NEWTON_WORK, math.inf
    for _ in range(MAX_STEPS):
        residuals = signs * terms[1]
        descent = (
            np.append(residuals @ inputs, residuals.sum())[:features] - prior_precision * weights
        )
        is_exact = True
        if curvature is not None and is_large:
            step = curvature.compute_step(weights, descent)
            is_exact = not tolerance * objective < descent @ step < decrease * MAX_CONTRACTION
        if is_exact:
            factor = _factor_hessian(inputs, np.sqrt(terms[2]), features, prior_precision)
            curvature = QuasiNewton(factor)
            step = curvature.compute_step(weights, descent)
        decrease = descent @ step
        if decrease <= tolerance * objective:
            return Posterior(weights + step, factor, prior_precision, objective)
        for _ in range(MAX_HALVINGS):
            trial, trial_terms = evaluate_objective(weights + step)
            # The last term accepts a step whose decrease is below the objective's rounding error.
            if trial <= objective - SUFFICIENT_DECREASE * decrease + 1e-13 * objective:
                break
            step, decrease = step / 2, decrease / 2
        if is_exact and trial >= objective and decrease <= 1e-20 * objective:
            break
        weights, objective, terms = weights + step, trial, trial_terms
    else:
        warnings.warn(f"the MAP fit did not converge in {MAX_STEPS} steps", stacklevel=3)
    return Posterior(weights, factor, prior_precision, objective)


def _scale_rows(inputs: Floats, factors: Floats, features: int) -> Floats:
    """Pad each row with ones to `features` columns, and multiply it by its factor."""
    weighted, columns = np.empty((len(inputs), features)), inputs.shape[1]
    np.multiply(inputs, factors[:, None], out=weighted[:, :columns])
    weighted[:, columns:] = factors[:, None]
    return weighted


def _factor_hessian(
    inputs: Floats, root_weights: Floats, features: int, prior_precision: float
) -> Floats:
    """R with RᵀR = Xᵀ diag(roots²) X + precision·I."""
    curvature = prior_precision * np.eye(features)
    step = max(min(2048, 4 * features), BLOCK_ELEMENTS // features)
    for block in split_range(len(inputs), step):
        weighted = _scale_rows(inputs[block], root_weights[block], features)
        curvature += weighted.T @ weighted
    # SciPy's Cholesky has a separate BLAS, whose threads would contend with NumPy's.
    with suppress(np.linalg.LinAlgError):
        factor = np.linalg.cholesky(curvature, upper=True)
        if (factor.diagonal() ** 2 > 1e-8 * curvature.diagonal()).all():
            return factor
    # Large collinear features round the prior away in the product; QR never forms it.
    stacked = np.vstack(
        [_scale_rows(inputs, root_weights, features), math.sqrt(prior_precision) * np.eye(features)]
    )
    return np.asarray(np.linalg.qr(stacked, "r"))


def fit_posterior_by_evidence(
    inputs: Floats, targets: NDArray[np.integer | np.bool_], intercept: bool = False
) -> Posterior:
    """Choose the prior precision by Type-II likelihood, within 10⁶ of the columns' mean squares.

    The evidence can have several peaks, so each decade is tried before the best is refined.
    """
    squares = np.append(np.einsum("ij,ij->j", inputs, inputs) / len(inputs), [1.0] * intercept)
    exponents = np.log10(squares[squares > 0] if squares.any() else [1.0]).clip(-30, 30).round()
    decades = range(
        int(exponents.max()) + EVIDENCE_MARGIN, int(exponents.min()) - EVIDENCE_MARGIN - 1, -1
    )
    fits: dict[float, Posterior] = {}

    def compute_loss(decade: float) -> float:
        nearest = min(fits, key=lambda tried: abs(tried - decade), default=None)
        start = None if nearest is None else fits[nearest].weights
        fits[decade] = fit(inputs, targets, 10.0**decade, start, intercept)
        return -fits[decade].log_evidence

    best = min(decades, key=compute_loss)
    bounds = max(best - 1, min(decades)), min(best + 1, max(decades))
    scipy.optimize.minimize_scalar(
        compute_loss, bounds=bounds, method="bounded", options={"xatol": 1e-4}
    )
    return max(fits.values(), key=lambda posterior: posterior.log_evidence)
