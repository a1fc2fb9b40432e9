"""Arrays of intervals with float64 endpoints, rounded outwards.

An interval states that a value is a finite real number between its endpoints. An infinite endpoint
means that no bound is known. NaN at both ends means that the value may be infinite or undefined.

Only correctly rounded IEEE 754 operations and Arb are trusted, and no function of libm. Exact
results stay exact where that is cheap to detect, so that `sqrt(1 - x * x)` is defined at x = 1.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from flint import arb
from numpy.typing import ArrayLike, NDArray

from approx.backends.validation import Floats
from approx.interpreters.ball_arithmetic import BallArithmetic, Balls
from approx.interpreters.demand import Mask

LARGEST, SMALLEST_NORMAL = sys.float_info.max, sys.float_info.min
ARB_PRECISION = 64


@dataclass(frozen=True, slots=True)
class Interval:
    """Arithmetic needs `np.errstate(all="ignore")`.

    Examples
    --------
    >>> third = Interval.from_point(1) / Interval.from_point(3)
    >>> bool(third.low < 1 / 3 < third.high)
    True
    """

    low: Floats
    high: Floats

    @staticmethod
    def from_point(value: ArrayLike) -> Interval:
        point = np.atleast_1d(np.asarray(value, np.float64))
        return Interval(point, point).restrict(np.isfinite(point))

    @staticmethod
    def from_ball(center: Floats, radius: Floats) -> Interval:
        ball = Interval(_add_down(center, -radius), -_add_down(-center, -radius))
        return ball.restrict(np.isfinite(center) & np.isfinite(radius))

    @property
    def is_defined(self) -> Mask:
        return self.low <= self.high

    @property
    def magnitude(self) -> Floats:
        return np.maximum(-self.low, self.high)

    def to_ball(self) -> tuple[Floats, Floats]:
        """A center and a radius. The radius is not finite unless the interval is bounded."""
        center = self.low / 2 + self.high / 2
        return center, -np.minimum(_add_down(center, -self.high), _add_down(self.low, -center))

    def broadcast(self, count: int) -> Interval:
        return Interval(np.broadcast_to(self.low, count), np.broadcast_to(self.high, count))

    def restrict(self, is_defined: Mask) -> Interval:
        return Interval(*(np.where(is_defined, end, np.nan) for end in (self.low, self.high)))

    def replace_where(self, mask: Mask, other: Interval) -> Interval:
        return Interval(np.where(mask, other.low, self.low), np.where(mask, other.high, self.high))

    def intersect(self, other: Interval) -> Interval:
        """Both must enclose the same value, so it is defined if either says so."""
        return Interval(np.fmax(self.low, other.low), np.fmin(self.high, other.high))

    def hull(self, other: Interval) -> Interval:
        return Interval(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    def maximum(self, other: Interval) -> Interval:
        return Interval(np.maximum(self.low, other.low), np.maximum(self.high, other.high))

    def reciprocal(self) -> Interval:
        ends = np.array([self.high, self.low])
        is_exact = _has_short_mantissa(ends, 52) & (abs(ends) > SMALLEST_NORMAL)
        low, high = _round_outwards(1 / ends, is_exact)
        return Interval(low[0], high[1]).restrict((self.low > 0) | (self.high < 0))

    def square(self) -> Interval:
        product = abs(self) * abs(self)
        return Interval(np.maximum(product.low, 0), product.high)

    def __getitem__(self, key: slice | Mask | NDArray[np.intp]) -> Interval:
        return Interval(self.low[key], self.high[key])

    def __neg__(self) -> Interval:
        return Interval(-self.high, -self.low)

    def __abs__(self) -> Interval:
        return Interval(np.maximum(np.maximum(self.low, -self.high), 0), self.magnitude)

    def __add__(self, other: Interval) -> Interval:
        return Interval(_add_down(self.low, other.low), -_add_down(-self.high, -other.high))

    def __sub__(self, other: Interval) -> Interval:
        return self + -other

    def __mul__(self, other: Interval) -> Interval:
        a, b = np.array([[self.low], [self.high]]), np.array([other.low, other.high])
        has_zero = (a == 0) | (b == 0)
        products = np.where(has_zero, 0, a * b)
        is_short = _has_short_mantissa(a, 27) & _has_short_mantissa(b, 27)
        is_normal = (abs(products) > SMALLEST_NORMAL) & (abs(products) < LARGEST)
        low, high = _round_outwards(products, has_zero | (is_short & is_normal))
        product = Interval(low.min((0, 1)), high.max((0, 1)))
        return product.restrict(self.is_defined & other.is_defined)

    def __truediv__(self, other: Interval) -> Interval:
        return self * other.reciprocal()


def _add_down(a: Floats, b: Floats) -> Floats:
    """Round a + b towards −∞. Knuth's two-sum gives the error, or NaN after an overflow."""
    total = a + b
    b_part = total - a
    error = (a - (total - b_part)) + (b - b_part)
    return np.where(error >= 0, total, np.nextafter(total, -np.inf))


def _has_short_mantissa(values: Floats, zero_bit_count: int) -> Mask:
    return values.view(np.int64) & ((1 << zero_bit_count) - 1) == 0


def _round_outwards(values: Floats, is_exact: Mask) -> tuple[Floats, Floats]:
    low, high = np.nextafter(values, -np.inf), np.nextafter(values, np.inf)
    return np.where(is_exact, values, low), np.where(is_exact, values, high)


def enclose_balls(balls: Balls) -> Interval:
    """The interval around each Arb ball of a vector, or NaN for one that is not finite."""
    # At 53 bits Arb rounds each end outwards to a float, except beyond the normal range.
    low, high = (
        np.array(BallArithmetic(53).call(list, map(float, map(end, balls))), np.float64)
        for end in (arb.lower, arb.upper)
    )
    is_finite = np.fromiter(map(arb.is_finite, balls), bool, len(balls))
    for index in np.flatnonzero(np.minimum(abs(low), abs(high)) <= SMALLEST_NORMAL):
        if abs(low[index]) <= SMALLEST_NORMAL:
            low[index] = 0 if balls[index] >= 0 else -2 * SMALLEST_NORMAL
        if abs(high[index]) <= SMALLEST_NORMAL:
            high[index] = 0 if balls[index] <= 0 else 2 * SMALLEST_NORMAL
    return Interval(np.minimum(low, LARGEST), np.maximum(high, -LARGEST)).restrict(is_finite)


def enclose_values(function: Callable[[Balls], Balls], points: Floats) -> Interval:
    """Apply a compiled Arb function to each point. Neighbouring boxes share many points."""
    distinct, indices = np.unique(points, return_inverse=True)
    balls = np.fromiter(map(arb, distinct.tolist()), object, len(distinct))
    values = enclose_balls(BallArithmetic(ARB_PRECISION).call(function, balls))
    # Arb's arcsin of NaN is a number.
    return values.restrict(np.isfinite(distinct))[indices]
