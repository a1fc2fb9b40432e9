"""The normal, Gamma and Beta distributions, and the quadrature of a user's density."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from approx.averages.adaptive import integrate_line
from approx.averages.coordinates import POSITIVE, REAL, SUPPORTS, UNIT, LineIntegrand, Support
from approx.averages.integrand import Integrals, Integrand
from approx.averages.panels import NODES, compute_nodes
from approx.averages.record import Distribution, Options, Quadrature
from approx.averages.weights import Weight
from approx.backends.validation import Floats


@dataclass(frozen=True)
class Density:
    """The quadrature of a scalar `Distribution`, from its density.

    The density must have one mode, or modes that are about as wide as its standard deviation.

    Parameters
    ----------
    log_density
        `log_density(x, *parameters)`, up to a constant. It must broadcast.
    support
        `"real"`, `"positive"`, or `"unit"` for 0 < x < 1.

    Examples
    --------
    >>> exponential = Density(lambda x, rate: -rate * x, support="positive")
    """

    log_density: Callable[..., Floats]
    support: str = "real"

    def __post_init__(self) -> None:
        if self.support not in SUPPORTS:
            raise ValueError(f"support must be one of {', '.join(SUPPORTS)}; got {self.support!r}")

    @np.errstate(all="ignore")
    def __call__(
        self, f: Integrand, distribution: Distribution, parameters: Sequence[Floats], _: Options
    ) -> Integrals:
        support = SUPPORTS[self.support]

        def compute_log_weight(offset: Floats, center: Floats, *coefficients: Floats) -> Floats:
            *parameters, normaliser = coefficients
            x = support.transform(center + offset, np)
            logs = self.log_density(x, *parameters) + support.log_jacobian(center + offset)
            return np.where((support.low < x) & (x < support.high), logs - normaliser, np.nan)

        center = support.inverse(distribution.compute_mean(parameters))
        normaliser = compute_log_weight(np.zeros(1), center, *parameters, np.zeros(1))
        if (is_invalid := ~np.isfinite(normaliser)).any():
            raise ValueError(
                f"mean must lie in support={self.support!r}, where log_density is finite; got "
                f"{distribution.compute_mean(parameters)[is_invalid.argmax()]}"
            )
        deviation = distribution.compute_deviation(parameters)
        scale = np.nan_to_num(deviation / np.exp(support.log_jacobian(center)), nan=1, posinf=1)
        weight = Weight(center, scale, compute_log_weight, [center, *parameters, normaliser])
        return integrate_line(LineIntegrand(f, support), weight)


def _build_quadrature(support: Support, build_weight: Callable[..., Weight]) -> Quadrature:
    def integrate(
        f: Integrand, distribution: Distribution, parameters: Sequence[Floats], options: Options
    ) -> Integrals:
        return integrate_line(LineIntegrand(f, support), build_weight(*parameters))

    return integrate


def _build_normal_weight(mean: Floats, variance: Floats) -> Weight:
    deviation = np.sqrt(variance)
    inverse = 1 / deviation.clip(1e-300)
    return Weight(
        mean, deviation, lambda offset, inverse: -0.5 * (offset * inverse) ** 2, [inverse]
    )


def _build_gamma_weight(shape: Floats, rate: Floats) -> Weight:
    def compute_log_weight(offset: Floats, shape: Floats) -> Floats:
        return shape * (offset - np.expm1(offset))

    def compute_on_panels(offsets: Floats, radii: Floats, shape: Floats) -> Floats:
        """expm1(start + d) = expm1(start) + exp(start)·expm1(d), and few radii are distinct."""
        starts, (distinct, inverse) = offsets - radii, np.unique(radii, return_inverse=True)
        growth = np.expm1(np.outer(distinct, 1 + NODES)).take(inverse, 0)
        growth *= (shape * np.exp(starts))[:, None]
        logs = compute_nodes(shape * (offsets - np.expm1(starts)), shape * radii)
        return np.subtract(logs, growth, out=logs)

    center, scale = _compute_log_ratio(shape, rate), 1 / np.sqrt(shape + 1)
    return Weight(center, scale, compute_log_weight, [shape], compute_on_panels)


def build_beta_weight(a: Floats, b: Floats) -> Weight:
    def compute_log_weight(offset: Floats, sign: Floats, smaller: Floats, total: Floats) -> Floats:
        # Mirrored so that p ≤ ½. Then ln(1 − p + p·eᵗ) is accurate near 0, and cannot overflow.
        t = sign * offset
        clipped = np.minimum(t, 500)
        return smaller * t - total * (np.log1p(smaller / total * np.expm1(clipped)) + (t - clipped))

    return Weight(
        _compute_log_ratio(a, b),
        np.sqrt(1 / (a + 1) + 1 / (b + 1)),
        compute_log_weight,
        [np.where(a <= b, 1.0, -1.0), np.minimum(a, b), a + b],
    )


def _compute_log_ratio(numerator: Floats, denominator: Floats) -> Floats:
    """ln(numerator/denominator), with neither overflow nor cancellation."""
    (a, a_exponent), (b, b_exponent) = np.frexp(numerator), np.frexp(denominator)
    return np.log(a / b) + math.log(2) * (a_exponent - b_exponent)


def compute_normal_moment(order: int, *parameters: Floats) -> Floats:
    """The moment of the standard normal distribution."""
    return np.array(0.0 if order % 2 else math.prod(range(1, order, 2)), np.float64)


def _compute_gamma_moment(order: int, shape: Floats, rate: Floats) -> Floats:
    """At rate 1, mₙ₊₁ = n(mₙ + shape·mₙ₋₁)."""
    previous, moment = np.ones_like(shape), np.zeros_like(shape)
    for n in range(1, order):
        following = n * (moment / np.sqrt(shape + 1) + previous * shape / (shape + 1))
        previous, moment = moment, following
    return moment


def compute_beta_scale(a: Floats, b: Floats) -> Floats:
    """The standard deviation, or the scale of the exponential tail if that is larger."""
    total = a + b
    return np.maximum(np.sqrt(a / total) * np.sqrt(b / total) / np.sqrt(total + 1), 1 / (total + 1))


def compute_beta_moment(order: int, a: Floats, b: Floats) -> Floats:
    """With p = a/(a + b) and q = 1 − p, (a + b + n)·mₙ₊₁ = n(pq·mₙ₋₁ + (q − p)·mₙ)."""
    total, scale = a + b, compute_beta_scale(a, b)
    spread, skew = a / total * (b / total) / scale, (b - a) / total
    previous, moment = np.ones_like(total), np.zeros_like(total)
    for n in range(1, order):
        previous, moment = moment, n * (spread * previous + skew * moment) / ((total + n) * scale)
    return moment


NORMAL = Distribution(
    parameters={"mean": "real", "variance": "non-negative"},
    mean=lambda mean, variance: mean,
    central_moment=compute_normal_moment,
    quadrature=_build_quadrature(REAL, _build_normal_weight),
    scale=lambda mean, variance: np.sqrt(variance),
)
GAMMA = Distribution(
    parameters={"shape": "positive", "rate": "positive"},
    mean=lambda shape, rate: shape / rate,
    central_moment=_compute_gamma_moment,
    quadrature=_build_quadrature(POSITIVE, _build_gamma_weight),
    scale=lambda shape, rate: np.sqrt(shape + 1) / rate,
)
BETA = Distribution(
    parameters={"a": "positive", "b": "positive"},
    mean=lambda a, b: a / (a + b),
    central_moment=compute_beta_moment,
    quadrature=_build_quadrature(UNIT, build_beta_weight),
    scale=compute_beta_scale,
)
