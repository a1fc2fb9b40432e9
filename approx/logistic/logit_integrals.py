"""Gaussian averages of the sigmoid and of its entropy, by the trapezoid rule.

The integrands are analytic within π of the real axis, so a step of ½ leaves an error near
exp(−4π²) ≈ 1e-17. The mean is at most 0, so that the probability is the small one and keeps its
digits. A narrow Gaussian has nodes about its mean; a wide one uses a table of fixed logits.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from approx.backends.calls import Call
from approx.backends.simd.lanes import Lanes, Variable
from approx.backends.simd.pointwise import Points, evaluate_pointwise
from approx.backends.threads import map_in_threads, split_range
from approx.backends.trace_hook import trace_hook
from approx.backends.validation import Floats
from approx.dirichlet.elementary import compute_log_ratio, evaluate_polynomial

STEP, CUTOFF = 0.5, 9.0
"""The Gaussian is cut `CUTOFF` standard deviations out."""
MAX_NARROW_VARIANCE = 1.0
POINTS_PER_TASK = 1 << 14

_WEIGHTS = special.softmax(-(np.arange(-CUTOFF, CUTOFF + STEP, STEP) ** 2) / 2)
MIDDLE_WEIGHT, *OUTER_WEIGHTS = _WEIGHTS[len(_WEIGHTS) // 2 :].tolist()
EXPM1_SERIES = [1 / math.factorial(power) for power in range(16, 0, -1)]

# The sigmoid underflows below the table, and is 1 above it.
MIN_LOGIT, MAX_LOGIT, BLOCK_NODE_COUNT = -745.0, 40.0, 16
_LOGITS = np.arange(MIN_LOGIT, MAX_LOGIT, BLOCK_NODE_COUNT * STEP)[:, None] + STEP * np.arange(
    BLOCK_NODE_COUNT
)
_LOG_P, _LOG_Q = special.log_expit(_LOGITS), special.log_expit(-_LOGITS)
_ENTROPIES = -np.exp(_LOG_P) * _LOG_P - np.exp(_LOG_Q) * _LOG_Q
# The normal distribution function has an exact Gaussian average, and σ − Φ decays in both tails.
NODE_BLOCKS = np.hstack([_LOGITS[:, :1], np.exp(_LOG_P) - special.ndtr(_LOGITS), _ENTROPIES])
"""For each block of nodes: its first logit, then σ − Φ at each node, then the entropy at each."""


def integrate_logit(mean: Floats, variance: Floats, *, with_information: bool) -> Floats:
    """The mutual information, or else the mean probability, at each broadcast pair."""
    if handler := trace_hook.handler:
        call = Call("logistic", ("information" if with_information else "probability",))
        compute = partial(_integrate, with_information)
        return handler(call, lambda *inputs: [compute(*inputs)], [mean, variance])[0]
    return _integrate(with_information, mean, variance)


def _integrate(with_information: bool, mean: Floats, variance: Floats) -> Floats:
    means, variances = np.broadcast_arrays(mean, variance)
    results = np.empty(means.shape)
    flat = means.ravel(), variances.ravel(), results.ravel()

    def fill_block(part: slice) -> None:
        mean, variance, result = (x[part] for x in flat)
        is_narrow = variance <= MAX_NARROW_VARIANCE
        if len(rows := np.flatnonzero(is_narrow)):
            formula = (
                _integrate_narrow_information if with_information else _integrate_narrow_probability
            )
            result[rows] = evaluate_pointwise(formula, 1, mean[rows], np.sqrt(variance[rows]))[0]
        if len(rows := np.flatnonzero(~is_narrow)):
            result[rows] = _integrate_wide(mean[rows], variance[rows], with_information)

    map_in_threads(fill_block, split_range(results.size, POINTS_PER_TASK))
    return results[()]


@contextmanager
def _iterate_node_pairs(
    points: Points, odds: Lanes, std: Lanes
) -> Iterator[tuple[Lanes, Lanes, Lanes]]:
    """A weight, and σ(logit)/σ(mean) − 1 at its node on either side, with no difference formed."""
    first = std * STEP * evaluate_polynomial(EXPM1_SERIES, std * STEP)
    expm1 = Variable(first)
    with points.iterate_rows(np.array(OUTER_WEIGHTS)[:, None]) as read:
        growth = expm1.get()
        yield read(0), growth / (1 + odds + odds * growth), -growth / (1 + odds + growth)
        expm1.set(growth + first + growth * first)


def _average_relative_change(points: Points, odds: Lanes, std: Lanes) -> Lanes:
    total = Variable(points.make_constant(0))
    with _iterate_node_pairs(points, odds, std) as (weight, above, below):
        total.set(total.get() + weight * (above + below))
    return total.get()


def _integrate_narrow_probability(points: Points, mean: Lanes, std: Lanes) -> list[Lanes]:
    odds = mean.exp()
    return [odds / (1 + odds) * (1 + _average_relative_change(points, odds, std))]


def _integrate_narrow_information(points: Any, mean: Lanes, std: Lanes) -> list[Lanes]:
    """I as the mean of KL(σ ‖ p), whose terms are positive, where H(p) − E[H] would cancel."""
    odds, one = mean.exp(), points.make_constant(1)
    mean_change = _average_relative_change(points, odds, std)
    p, inverse_scale = odds / (1 + odds) * (1 + mean_change), 1 / (1 + mean_change)
    mean_odds = p / (1 - p)

    def compute_divergence(change: Lanes) -> Lanes:
        deviation = (change - mean_change) * inverse_scale
        rare, common = (
            compute_log_ratio(points, one, 1 + u, -u).linearization_error
            for u in (deviation, -deviation * mean_odds)
        )
        return p * rare + (1 - p) * common

    total = Variable(MIDDLE_WEIGHT * compute_divergence(points.make_constant(0)))
    with _iterate_node_pairs(points, odds, std) as (weight, above, below):
        total.set(total.get() + weight * (compute_divergence(above) + compute_divergence(below)))
    return [total.get()]


def _integrate_wide(mean: Floats, variance: Floats, with_information: bool) -> Floats:
    excess, expected = evaluate_pointwise(_sum_wide_terms, 2, mean, np.sqrt(variance))
    p = np.maximum(special.ndtr(mean / np.sqrt(1 + variance)) + excess, 0)
    if not with_information:
        return p
    return np.maximum(-p * np.log(p + (p == 0)) - (1 - p) * np.log1p(-p) - expected, 0)


def _sum_wide_terms(points: Points, mean: Lanes, std: Lanes) -> list[Lanes]:
    """The averages of σ − Φ and of the entropy. Each lane takes only the blocks that it needs."""
    # In the tail σ ≈ eˣ, which moves the weight of the integrand up by the variance.
    low, high = mean - (CUTOFF * std).clamp_max(MAX_LOGIT), mean + (std + CUTOFF) * std
    inverse = 1 / std
    stride = STEP * inverse
    ratio_factor = (-stride * stride).exp()
    sums = [Variable(points.make_constant(0)) for _ in range(2)]
    with points.iterate_rows(NODE_BLOCKS) as read:
        is_needed = (read(0) + BLOCK_NODE_COUNT * STEP > low) & (high >= read(0))
        with points.branch_if_any(is_needed):
            # Neighbouring Gaussian weights have ratios in geometric progression. Each block
            # restarts it, so that rounding errors cannot accumulate.
            z_score = ((read(0) - mean) * inverse).where(is_needed, 0)
            weight = (-0.5 * z_score * z_score).exp().where(is_needed, 0)
            ratio = (-stride * (z_score + 0.5 * stride)).exp()
            for node in range(BLOCK_NODE_COUNT):
                for table, total in enumerate(sums):
                    total.set(total.get() + weight * read(1 + table * BLOCK_NODE_COUNT + node))
                weight, ratio = weight * ratio, ratio * ratio_factor
    return [total.get() * stride * (2 * math.pi) ** -0.5 for total in sums]
