"""The integrand as a function of an unbounded coordinate t: x itself, ln x, or the logit of x.

In t, a logarithm or a root at the boundary of the support is smooth.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import exprel, log_expit, logit
lazy import jax.numpy as jnp
lazy import torch

from approx.averages.integrand import Integrand
from approx.backends.validation import Floats
from approx.interpreters.demand import Mask
from approx.interpreters.exact import evaluate_exact
from approx.tracing.cache import resolve_trace

FLOAT64_EPSILON = 2.0**-52
TRUE_RTOL, UNDERFLOW_ATOL = 1e-14, 2.0**-1070
NEAR_ONE = 0.98
EXTRAPOLATION_RATIO = 64.0
"""The ratio of the distances to the boundary at which the growth of f is measured."""


class Support(NamedTuple):
    """`transform` maps t to x with the given array library, so that it can be traced."""

    transform: Callable[[Floats, ModuleType], Floats]
    inverse: Callable[[Floats], Floats]
    log_jacobian: Callable[[Floats], Floats]
    low: float
    high: float


def compute_sigmoid(t: Floats, library: ModuleType) -> Floats:
    return 1 / (1 + library.exp(-t))


REAL = Support(lambda t, library: t, lambda x: x, np.zeros_like, -math.inf, math.inf)
POSITIVE = Support(lambda t, library: library.exp(t), np.log, lambda t: t, 0, math.inf)
UNIT = Support(compute_sigmoid, logit, lambda t: log_expit(t) + log_expit(-t), 0, 1)
SUPPORTS = {"real": REAL, "positive": POSITIVE, "unit": UNIT}


@dataclass(frozen=True)
class LineIntegrand:
    """t ↦ f(support.transform(t))."""

    f: Integrand
    support: Support
    scan_key: Hashable = None
    """Distinguishes the lines of one f in its cache of scans."""
    scan_point_count: int = 4096
    is_exact: bool = False
    """Whether f is evaluated in exact arithmetic where floats overflow or cannot represent x."""

    def get_resolution(self, t: Floats) -> Floats:
        """The change in t that corresponds to one rounding error in t and in x."""
        if self.support.low < 0:
            return self.f.epsilon * abs(t)
        return FLOAT64_EPSILON * abs(t) + self.f.epsilon

    def compute_samples(self, t: Floats) -> Floats:
        samples = self.support.transform(t, np)
        if self.support.low < 0:
            return samples
        return samples.clip(self.f.floor, self.support.high * (1 - self.f.epsilon / 2))

    def evaluate(self, t: Floats) -> tuple[Floats, Floats]:
        """Return f, and its error from rounding x near the boundary of the support."""
        shape, t = t.shape, t.ravel()
        samples = self.compute_samples(t)
        values, errors = self.f(samples), np.zeros(len(t))
        if self.support.low == 0:
            errors = self._estimate_boundary_error(t, samples, values)
        if self.is_exact:
            rows = np.flatnonzero(~(errors <= TRUE_RTOL * abs(values)) | np.isinf(values))
            if len(rows):
                exact = self._evaluate_exactly(t[rows])
                is_resolved = ~np.isnan(exact)
                values[rows[is_resolved]], errors[rows[is_resolved]] = exact[is_resolved], 0
        return values.reshape(shape), errors.reshape(shape)

    def _evaluate_exactly(self, t: Floats) -> Floats:
        name = self.f.container.library
        library = torch if name == "torch" else jnp if name == "jax" else np
        trace = resolve_trace(
            lambda t: self.f.function(self.support.transform(t, library)),
            [self.f.container.convert(t)],
            reports_divergences=False,
        )
        return evaluate_exact(trace.graph, trace.inputs, TRUE_RTOL, UNDERFLOW_ATOL)[0].values

    def _estimate_boundary_error(self, t: Floats, samples: Floats, values: Floats) -> Floats:
        errors, spacing = np.zeros(len(t)), self.f.epsilon / 2

        def find_rows(mask: Mask) -> NDArray[np.intp]:
            return np.flatnonzero(mask.reshape(len(t), -1).any(1))

        boundaries = [(0.0, self.f.floor)]
        if self.support.high == 1:
            boundaries.append((1.0, -spacing))
            rows = find_rows(samples > NEAR_ONE)
            shifted = samples[rows] - 2 * spacing * (samples[rows] > NEAR_ONE)
            errors[rows] = abs(self.f(shifted) - values[rows])
        for boundary, distance in boundaries:
            is_clipped = samples == boundary + distance
            if len(rows := find_rows(is_clipped)):
                near, far = (
                    self.f(np.where(is_clipped[rows], boundary + distance * ratio, samples[rows]))
                    for ratio in (EXTRAPOLATION_RATIO, EXTRAPOLATION_RATIO**2)
                )
                depth = (abs(t[rows]) + math.log(abs(distance))).clip(0)
                errors[rows] += _extrapolate_change(values[rows], near, far, depth, self.f.epsilon)
        return errors


def _extrapolate_change(
    values: Floats, near: Floats, far: Floats, depth: Floats, epsilon: float
) -> Floats:
    """Bound the change of f over `depth` beyond the last float, assuming f′ = C·exp(rate·t)."""
    step = math.log(EXTRAPOLATION_RATIO)
    change = abs(values - near) - 4 * epsilon * abs(values)
    rate = np.log(abs(values - near) / abs(near - far)) / step
    derivative = change / (step * exprel(-rate * step))
    return np.where(change > 0, 2 * derivative * (1 + depth * exprel(rate * depth)), 0)
