"""Functions of a Taylor model, by their power series at its center, with certified remainders.

Arb gives the value at the center. The other coefficients have closed forms, and a geometric series
bounds all those that are left out. Where it diverges, as near a pole, the radius is not finite.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from flint import arb, fmpq

from approx.backends.validation import Floats
from approx.interpreters.ball_arithmetic import COMPILED_FUNCTIONS
from approx.interpreters.intervals import Interval, enclose_values
from approx.interpreters.taylor_models import UNIT_ROUNDOFF, TaylorModel, round_up

COEFFICIENT_RTOL = 1024 * UNIT_ROUNDOFF
"""It covers the roundings in every formula below, of which the zeta function's has under 500."""
MAX_ZETA_EXPONENT = 20
ZETA_SHIFT, BERNOULLI_COUNT = 16, 9


class ScaledSeries(NamedTuple):
    """f(c + scale·v) = value + amplitude·Σ factors[k − 1]·vᵏ, for k from 1 to the order + 1.

    Attributes
    ----------
    amplitude
        It has one row for all k, or a row for each.
    factors
        A row for each k, right to `COEFFICIENT_RTOL`.
    growth
        Each later term's coefficient is at most this many times the bound on the one before.
    """

    value: Interval
    amplitude: Interval
    factors: Floats
    scale: Floats
    growth: float


def apply_series(expand: Callable[[Floats, int], ScaledSeries], x: TaylorModel) -> TaylorModel:
    """`expand` maps the centers and the order to the series."""
    value, amplitude, factors, scale, growth = expand(x.center, x.order)
    offset = x.remove_center() * TaylorModel.from_interval(Interval.from_point(scale).reciprocal())
    max_offset = offset.deviation
    middle, amplitude_radius = amplitude.to_ball()
    coefficients = middle * factors
    errors = round_up(amplitude_radius * abs(factors) + COEFFICIENT_RTOL * abs(coefficients))
    convergence = 1 - round_up(growth * max_offset)
    remainder = round_up((abs(coefficients[-1]) + errors[-1]) / convergence)
    remainder = np.where(convergence > 0, remainder, np.inf)
    for error in errors[-2::-1]:
        remainder = round_up(remainder * max_offset + error)
    center, radius = value.to_ball()
    polynomial = offset.evaluate_polynomial([center, *coefficients[:-1]])
    return polynomial.widen(remainder * max_offset + radius)


def _enclose_function(op: str, points: Floats) -> Interval:
    return enclose_values(COMPILED_FUNCTIONS[op], points)


def _tabulate_factors(factor: Callable[[int], float | Fraction], order: int) -> Floats:
    return np.array([[float(factor(k))] for k in range(1, order + 2)])


@cache
def _tabulate_binomials(exponent: float, order: int) -> Floats:
    return _tabulate_factors(
        lambda k: math.prod((Fraction(exponent) - j) / (j + 1) for j in range(k)), order
    )


def _expand_exponential(op: str, center: Floats, order: int) -> ScaledSeries:
    exponential = _enclose_function("exp", center)
    value = exponential if op == "exp" else _enclose_function(op, center)
    factors = _tabulate_factors(lambda k: 1 / math.factorial(k), order)
    return ScaledSeries(value, exponential, factors, np.ones(1), 1 / (order + 2))


def _expand_logarithm(op: str, center: Floats, order: int) -> ScaledSeries:
    factors = _tabulate_factors(lambda k: -((-1) ** k) / k, order)
    scale = center + 1 if op == "log1p" else center
    return ScaledSeries(_enclose_function(op, center), Interval.from_point(1), factors, scale, 1)


def _expand_reciprocal(center: Floats, order: int) -> ScaledSeries:
    value = Interval.from_point(center).reciprocal()
    return ScaledSeries(value, value, _tabulate_binomials(-1, order), center, 1)


def _expand_sqrt(center: Floats, order: int) -> ScaledSeries:
    value = _enclose_function("sqrt", center)
    return ScaledSeries(value, value, _tabulate_binomials(0.5, order), center, 1)


def _expand_sinusoid(phase: int, center: Floats, order: int) -> ScaledSeries:
    """The derivative of sin of order `phase`. The last amplitude bounds all later derivatives."""
    sine, cosine = _enclose_function("sin", center), _enclose_function("cos", center)
    cycle, ones = [sine, cosine, -sine, -cosine], np.ones(len(center))
    rows = [*(cycle[(phase + k) % 4] for k in range(1, order + 1)), Interval(-ones, ones)]
    amplitude = Interval(np.array([x.low for x in rows]), np.array([x.high for x in rows]))
    factors = _tabulate_factors(lambda k: 1 / math.factorial(k), order)
    return ScaledSeries(cycle[phase], amplitude, factors, np.ones(1), 1 / (order + 2))


@cache
def _tabulate_euler_maclaurin(last_exponent: int) -> Floats:
    """B₂ₘ/(2m)!·s(s + 1)…(s + 2m − 2), with a row for each m from 1, and s from 2."""

    def compute_factor(m: int, s: int) -> float:
        bernoulli = Fraction(str(fmpq.bernoulli(2 * m)))
        return float(bernoulli * math.perm(s + 2 * m - 2, 2 * m - 1) / math.factorial(2 * m))

    exponents = range(2, last_exponent + 1)
    return np.array(
        [[[compute_factor(m, s)] for s in exponents] for m in range(1, BERNOULLI_COUNT + 1)]
    )


def compute_scaled_zeta(x: Floats, last_exponent: int) -> Floats:
    """xˢ·ζ(s, x) = Σ (x/(x + j))ˢ, for s from 2. It is at least 1, and decreases with s.

    The Euler–Maclaurin formula sums the terms from `ZETA_SHIFT` on, and its error is below its
    last term. The result is NaN unless that is negligible and the corrections cancel little.
    """
    shifted = x + np.arange(ZETA_SHIFT + 1)[:, None]
    ratios = x / shifted
    powers, heads, weights = ratios.copy(), [], []
    for _ in range(last_exponent - 1):
        powers *= ratios
        heads.append(powers[:-1].sum(0))
        weights.append(powers[-1].copy())
    inverse = 1 / shifted[-1]
    odd_powers = np.cumprod([inverse, *[inverse * inverse] * (BERNOULLI_COUNT - 1)], 0)
    corrections = _tabulate_euler_maclaurin(last_exponent) * odd_powers[:, None] * weights
    integral = shifted[-1] / np.arange(1, last_exponent)[:, None]
    result = heads + weights * (integral + 0.5) + corrections.sum(0)
    is_accurate = abs(corrections[-1]) < UNIT_ROUNDOFF * result
    return np.where((x > 0) & is_accurate & (abs(corrections).sum(0) < result / 4), result, np.nan)


def _expand_gammaln(center: Floats, order: int) -> ScaledSeries:
    linear = _enclose_function("digamma", center) * Interval.from_point(center)
    ones = np.ones((order, len(center)))
    amplitude = Interval(np.vstack([linear.low, ones]), np.vstack([linear.high, ones]))
    higher = _tabulate_factors(lambda k: (-1) ** k / k, order)[1:] * compute_scaled_zeta(
        center, order + 1
    )
    return ScaledSeries(
        _enclose_function("gammaln", center), amplitude, np.vstack([ones[0], higher]), center, 1
    )


def _expand_digamma(center: Floats, order: int) -> ScaledSeries:
    factors = -_tabulate_binomials(-1, order) * compute_scaled_zeta(center, order + 2)
    amplitude = Interval.from_point(center).reciprocal()
    return ScaledSeries(_enclose_function("digamma", center), amplitude, factors, center, 1)


def expand_zeta(exponent: int, center: Floats, order: int) -> ScaledSeries:
    """Hurwitz's ζ(exponent, x), for an exponent from 2 to `MAX_ZETA_EXPONENT`."""
    is_positive = center > 0
    zeta: np.ufunc = np.frompyfunc(partial(arb.zeta, arb(exponent)), 1, 1)
    value = enclose_values(zeta, np.where(is_positive, center, 1)).restrict(is_positive)
    scaled = compute_scaled_zeta(center, exponent + order + 1)[exponent - 2 :]
    factors = _tabulate_binomials(-exponent, order) * scaled[1:] / scaled[0]
    return ScaledSeries(value, value, factors, center, (exponent + order + 1) / (order + 2))


SERIES: dict[str, Callable[[Floats, int], ScaledSeries]] = {
    **{op: partial(_expand_exponential, op) for op in ("exp", "expm1")},
    **{op: partial(_expand_logarithm, op) for op in ("log", "log1p")},
    **{op: partial(_expand_sinusoid, phase) for phase, op in enumerate(("sin", "cos"))},
    "reciprocal": _expand_reciprocal,
    "sqrt": _expand_sqrt,
    "gammaln": _expand_gammaln,
    "digamma": _expand_digamma,
}


def integrate_derivative(
    op: str, derivative: Callable[[TaylorModel], TaylorModel], x: TaylorModel
) -> TaylorModel:
    """Apply `op`, by integrating a model in one variable of its derivative on the range of `x`."""
    max_offset = x.deviation
    integrand = derivative(
        TaylorModel.from_axis(0, max_offset, 1, x.order) + TaylorModel.from_point(x.center)
    )
    # The integral from the center to center + reach·v, over reach, is a polynomial in v.
    terms = integrand.coefficients / np.arange(1, integrand.degree + 2)[:, None]
    inverse = TaylorModel.from_interval(Interval.from_point(max_offset).reciprocal())
    integral = (x.remove_center() * inverse).evaluate_polynomial([np.zeros(1), *terms])
    integral = integral.widen(integrand.radius + UNIT_ROUNDOFF * integrand.norm)
    value = TaylorModel.from_interval(_enclose_function(op, x.center))
    return integral * TaylorModel.from_point(max_offset) + value
