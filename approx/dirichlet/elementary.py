"""Branch-free polynomials and logarithms, for lanes and tensors alike."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from approx.backends.rows import Condition, Real, Rows
from approx.dirichlet.coefficients import COEFFICIENTS_BY_BITS

type Polynomial = tuple[float, ...]
"""Coefficients, highest power first."""
type Rational = tuple[Polynomial, Polynomial]


class Tables(NamedTuple):
    """The first three are in s = 1/y², for y ≥ 1."""

    excess: Rational
    """w = ln y − 1/(2y) − ψ(y)."""
    stirling: Rational
    """y(ln Γ(y) − (y − ½) ln y + y − ½ ln 2π)."""
    trigamma: Rational
    """y³(ψ′(y) − 1/y − 1/(2y²))."""
    deficit: Rational
    """d(x) = ½ − x(ψ(x + 1) − ln x), for x ≥ 1."""
    uniform_tail: Rational
    """(B(1, x) − D(1, x) − ½S(1, x)) / (1 − t)² in t = 1/x, for x ≥ 1. See `divergence`."""
    atanh_tail: Polynomial
    """2 atanh(v) ≈ 2v + v³ P(v²), for |v| ≤ 0.201."""


TABLES = {bits: Tables(*fields) for bits, fields in COEFFICIENTS_BY_BITS.items()}


def get_tables(rows: Rows) -> Tables:
    return TABLES[rows.precision.bits]


def compute_horner_steps(coefficients: Sequence[Real], x: Real) -> list[Real]:
    """Every partial result of Horner's rule, highest power first.

    The last is P(x). The others are the coefficients of (P(y) − P(x)) / (y − x) in y.
    """
    steps = [coefficients[0]]
    for coefficient in coefficients[1:]:
        steps.append(steps[-1] * x + coefficient)
    return steps


def evaluate_polynomial(coefficients: Sequence[Real], x: Real) -> Real:
    """Horner's rule. A long polynomial is split into even and odd powers, to halve the latency."""
    if len(coefficients) < 6:
        return compute_horner_steps(coefficients, x)[-1]
    square, ascending = x * x, coefficients[::-1]
    even, odd = (compute_horner_steps(ascending[parity::2][::-1], square)[-1] for parity in (0, 1))
    return odd * x + even


def evaluate_polynomial_derivative(coefficients: Sequence[Real], x: Real) -> Real:
    return evaluate_polynomial(compute_horner_steps(coefficients, x)[:-1], x)


def evaluate_rational(table: Rational, x: Real) -> Real:
    return evaluate_polynomial(table[0], x) / evaluate_polynomial(table[1], x)


def evaluate_rational_with_divided_difference(
    table: Rational, start: Real
) -> tuple[Real, Callable[[Real], Real]]:
    """R(start), and x ↦ (R(x) − R(start)) / (x − start), which does not cancel as x → start.

    With R = N/D, the polynomial N − R(start)·D has the root `start`, which is divided out once.
    """
    *upper, numerator = compute_horner_steps(table[0], start)
    *lower, denominator = compute_horner_steps(table[1], start)
    value = numerator / denominator
    quotient = [n - value * d for n, d in zip(upper, lower, strict=True)]
    return value, lambda x: evaluate_polynomial(quotient, x) / evaluate_polynomial(table[1], x)


class Logarithm(NamedTuple):
    value: Real
    """ln(1 + a/b)."""
    linearization_error: Real
    """a − b ln(1 + a/b), which is never negative, and about a²/2b for small a."""


def compute_log1p_ratio(rows: Rows, a: Real, b: Real) -> Logarithm:
    """ln(1 + a/b) for a, b ≥ 0, to full relative accuracy and with one division.

    With c = b·2ᵉ near a + b, it is e ln 2 + 2 atanh(v), where v = (a + b − c) / (a + b + c).
    The quotient a/b is never formed, so it cannot overflow. A zero b counts as the smallest
    normal number, which gives b ln b its limit of 0.
    """
    b = b.clamp_min(rows.precision.tiny)
    upper = a + b
    exponent, aligned = rows.align_exponent(b, upper)
    return _compute_logarithm(
        rows, a, b, exponent, exponent > 0, (b - aligned + a) / (upper + aligned)
    )


def compute_log_ratio(rows: Rows, upper: Real, b: Real, a: Real | None = None) -> Logarithm:
    """The same for a = upper − b of either sign, which the caller may know to more digits."""
    difference = upper - b if a is None else a
    upper, b = upper.clamp_min(rows.precision.tiny), b.clamp_min(rows.precision.tiny)
    exponent, aligned = rows.align_exponent(b, upper)
    is_far = abs(exponent) > 0
    residual = upper - aligned if a is None else (upper - aligned).where(is_far, a)
    return _compute_logarithm(rows, difference, b, exponent, is_far, residual / (upper + aligned))


def _compute_logarithm(
    rows: Rows, a: Real, b: Real, exponent: Real, is_far: Condition, v: Real
) -> Logarithm:
    square = v * v
    tail = square * evaluate_polynomial(get_tables(rows).atanh_tail, square)
    value = exponent * math.log(2) + v * (tail + 2)
    # Where e = 0, a − 2bv is exactly av, which removes the cancellation.
    return Logarithm(value, (a - b * value).where(is_far, v * (a - b * tail)))
