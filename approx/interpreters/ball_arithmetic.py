"""Elementwise functions of Arb balls: a midpoint and a radius that enclose the true value.

Besides finite balls there are the two infinities, `INVALID`, where no true value exists, and
`UNRESOLVED`, where the precision was too low to tell anything.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from flint import acb, arb, ctx
from numpy.typing import NDArray

from approx.interpreters.floats import ELEMENTWISE_FUNCTIONS, MIN_DIRECT_ARGUMENT

type Balls = NDArray[np.object_]

ZERO, ONE, INVALID, UNRESOLVED = arb(0), arb(1), arb.nan(), arb(0, math.inf)
MAX_SHAPE_PARAMETER = 1e7
"""Above it, Arb can take minutes for one incomplete gamma, incomplete beta or Bessel function."""

# Compiled callables that copy Arb's precision to and from `_saved`.
_saved, _context, _name, _first = [0], repeat(ctx), repeat("prec"), repeat(0)
_save_precision: Callable[[], None] = map(
    _saved.__setitem__, _first, map(getattr, _context, _name, strict=False), strict=False
).__next__
_restore_precision: Callable[[], None] = map(
    setattr, _context, _name, map(_saved.__getitem__, _first), strict=False
).__next__


@dataclass(slots=True)
class BallArithmetic:
    """A working precision in bits. If `assumes_ties`, balls that overlap count as equal."""

    precision: int
    assumes_ties: bool = False
    _set_precision: Callable[[], None] = field(init=False)

    def __post_init__(self) -> None:
        self._set_precision = partial(setattr, ctx, "prec", self.precision)

    def call(self, function: Callable[..., object], *arguments: object) -> Any:
        """Call compiled code at this precision.

        Arb's precision is one variable for the whole process. Setting it, the call and restoring
        it run inside one `map`, with no bytecode between them, so no other thread can see it.
        """
        steps: tuple[Callable[[], object], ...] = (
            _save_precision,
            self._set_precision,
            partial(function, *arguments),
            _restore_precision,
        )
        previous = ctx.prec
        try:
            return list(map(operator.call, steps))[2]
        except Exception:
            ctx.prec = previous
            raise

    def is_tie(self, a: arb, b: arb) -> bool:
        if a is b:
            return a is not UNRESOLVED and not a.is_nan()
        if not (self.assumes_ties and a.is_finite() and b.is_finite()):
            return False
        return min(a.rel_one_accuracy_bits(), b.rel_one_accuracy_bits()) > self.precision // 2

    def less(self, a: arb, b: arb) -> arb:
        if a < b:
            return ONE
        return ZERO if a >= b or a.is_nan() or b.is_nan() or self.is_tie(a, b) else UNRESOLVED

    def less_equal(self, a: arb, b: arb) -> arb:
        if a > b or a.is_nan() or b.is_nan():
            return ZERO
        return ONE if a <= b or self.is_tie(a, b) else UNRESOLVED

    def equal(self, a: arb, b: arb) -> arb:
        if a < b or a > b or a.is_nan() or b.is_nan():
            return ZERO
        return ONE if a == b or self.is_tie(a, b) else UNRESOLVED

    def maximum(self, a: arb, b: arb) -> arb:
        return a if a >= b else b if b >= a else self._merge_overlapping(arb.max, a, b)

    def minimum(self, a: arb, b: arb) -> arb:
        return a if a <= b else b if b <= a else self._merge_overlapping(arb.min, a, b)

    def select(self, condition: arb, a: arb, b: arb) -> arb:
        if condition is not UNRESOLVED:
            return b if condition.is_zero() else a
        return self.call(arb.union, a, b) if a.is_finite() and b.is_finite() else UNRESOLVED

    def gammaincc(self, a: arb, x: arb) -> arb:
        if not (a > 0 and x > 0 and a.is_finite() and x.is_finite()):
            return INVALID
        if a > MAX_SHAPE_PARAMETER and 0.1 < float(x) / float(a) < 10:
            return UNRESOLVED
        return self.call(partial(arb.gamma_upper, regularized=1), x, a)

    def gammainc(self, a: arb, x: arb) -> arb:
        """Near x = a Arb's lower function takes seconds, and its upper one does not."""
        if a > 0 and x > 0 and float(x) < max(float(a) / 10, 10):
            return self.call(partial(arb.gamma_lower, regularized=1), x, a)
        return self.call(operator.sub, ONE, self.gammaincc(a, x))

    def betainc(self, a: arb, b: arb, x: arb) -> arb:
        if not (a > 0 and b > 0 and x > 0 and x < 1):
            return INVALID
        if max(float(a), float(b)) > MAX_SHAPE_PARAMETER / 100:
            return UNRESOLVED
        return self.call(partial(arb.beta_lower, regularized=1), x, a, b)

    def polygamma(self, order: arb, x: arb) -> arb:
        """Arb continues it to any order, where SciPy and torch have no value."""
        if not (order >= 0 and order.is_integer()):
            return INVALID
        if x < MIN_DIRECT_ARGUMENT and x.is_finite():
            return self._reflect_argument(partial(self.polygamma, order), x, float(order) + 1)
        return self.call(acb.polygamma, acb(x), acb(order)).real

    def zeta(self, s: arb, x: arb) -> arb:
        """Arb continues it to s < 1, and its real function has no value at x < 0."""
        if not s > 1 or (x < 0 and not s.is_integer()):
            return INVALID
        if x < 0 and x.is_finite():
            return self._reflect_argument(partial(self.zeta, s), x, float(s))
        return self.call(arb.zeta, s, x)

    def _reflect_argument(self, function: Callable[[arb], arb], x: arb, exponent: float) -> arb:
        """F(x) + (−1)ˢ F(1 − x) has period 1, for F(x) = ζ(s, x) and so for polygamma."""
        subtract = partial(self.call, operator.sub)
        fraction = subtract(x, self.call(arb.floor, x))
        if not (fraction > 0 and fraction < 1):
            return INVALID
        correction = subtract(function(subtract(ONE, fraction)), function(subtract(ONE, x)))
        return self.call(
            operator.sub if exponent % 2 else operator.add, function(fraction), correction
        )

    def compute_bessel(self, order: arb, x: arb, *, kind: str) -> arb:
        if not x.is_finite():
            return INVALID
        is_slow = abs(float(order)) > MAX_SHAPE_PARAMETER / 1000
        return UNRESOLVED if is_slow else self.call(getattr(arb, f"bessel_{kind}"), x, order)

    def _merge_overlapping(self, function: Callable[[arb, arb], arb], a: arb, b: arb) -> arb:
        if a.is_nan() or b.is_nan():
            return INVALID
        if self.is_tie(a, b):
            return a
        return self.call(function, a, b) if a.is_finite() and b.is_finite() else UNRESOLVED

    def classify_result(self, op: str, operands: Sequence[arb], result: arb) -> arb:
        """Arb gives NaN for limits, poles, domain errors and low precision alike. Tell which."""
        if op == "multiply_no_nan" and operands[0].is_zero():
            return ZERO
        if any(map(arb.is_nan, operands)):
            return ONE if op == "power" and (operands[0] == 1 or operands[1] == 0) else INVALID
        if any(x is UNRESOLVED for x in operands):
            return UNRESOLVED
        if result.is_finite() and result.rel_one_accuracy_bits() > 20:
            return result
        if all(map(arb.is_finite, operands)):
            if op in OUTSIDE_DOMAIN and OUTSIDE_DOMAIN[op](*operands):
                return INVALID
            if op == "gammaln" and operands[0] < 0 and not operands[0].is_integer():
                return _mark_unresolved(self.call(acb.lgamma, acb(operands[0])).real)
            if op == "power" and operands[1] > 0 and operands[1].is_integer():
                largest = self.call(arb.abs_upper, operands[0])
                return _mark_unresolved(arb(0, self.call(operator.pow, largest, operands[1])))
            if not (op in IS_SINGULAR and IS_SINGULAR[op](*operands)):
                return UNRESOLVED
        return _take_limit(op, operands)


def _mark_unresolved(ball: arb) -> arb:
    return ball if ball.is_finite() else UNRESOLVED


def _take_limit(op: str, operands: Sequence[arb]) -> arb:
    """The convention of floating point at an infinity or a singular point, such as ln 0 = −∞."""
    is_sign_known = all(x.is_exact() or not x.contains(ZERO) for x in operands)
    if not (is_sign_known or op in ("add", "subtract")):
        return UNRESOLVED
    value = float(ELEMENTWISE_FUNCTIONS[op](*map(clamp_to_float, operands)))
    return arb(value) if math.isnan(value) or abs(value) in (0, 1, 2, math.inf) else UNRESOLVED


def clamp_to_float(ball: arb) -> np.float64:
    """A float that is 0 or infinite only if the ball is."""
    value = float(ball)
    if ball.is_finite() and not ball.is_zero():
        value = math.copysign(min(max(abs(value), 1e-300), 1e300), -1 if ball < 0 else 1)
    return np.float64(value)


def _is_pole_of_gamma(*operands: arb) -> bool:
    return operands[-1] <= 0 and operands[-1].is_integer()


OUTSIDE_DOMAIN: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(("log", "sqrt"), lambda x: x < 0),
    **dict.fromkeys(("arcsin", "arccos", "arctanh", "erfinv"), lambda x: x < -1 or x > 1),
    **dict.fromkeys(("gammainc", "gammaincc"), lambda a, x: a < 0 or x < 0),
    **dict.fromkeys(("iv", "jv"), lambda order, x: x < 0 and not order.contains_integer()),
    **dict.fromkeys(("kv", "yv"), lambda _, x: x < 0),
    "log1p": lambda x: x < -1,
    "arccosh": lambda x: x < 1,
    "erfcinv": lambda x: x < 0 or x > 2,
    "power": lambda base, exponent: base < 0 and not exponent.contains_integer(),
    "zeta": lambda s, x: s < 1 or (x < 0 and not (s.contains_integer() or x.contains_integer())),
    "polygamma": lambda order, _: order < 0 or not order.contains_integer(),
    "betainc": lambda a, b, x: a < 0 or b < 0 or x < 0 or x > 1,
}
IS_SINGULAR: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(
        ("log", "divide", "iv", "jv", "kv", "yv"), lambda *operands: operands[-1].is_zero()
    ),
    **dict.fromkeys(("arctanh", "erfinv"), lambda x: x in (1, -1)),
    **dict.fromkeys(("gamma", "gammaln", "digamma", "polygamma"), _is_pole_of_gamma),
    **dict.fromkeys(("gammainc", "gammaincc"), lambda a, x: a.is_zero() or x.is_zero()),
    "log1p": lambda x: x == -1,
    "erfcinv": lambda x: x in (0, 2),
    "power": lambda base, _: base.is_zero(),
    "zeta": lambda s, x: s == 1 or _is_pole_of_gamma(x),
    "betainc": lambda a, b, x: a.is_zero() or b.is_zero() or x in (0, 1),
}

COMPILED_FUNCTIONS: dict[str, np.ufunc] = {
    **{op: getattr(np, op) for op in ("add", "subtract", "multiply", "divide", "power")},
    **{
        op: np.frompyfunc(getattr(arb, op.replace("arc", "a")), 1, 1)
        for op in (
            *("sqrt", "exp", "expm1", "log", "log1p", "floor", "gamma", "digamma"),
            *("sin", "cos", "tan", "arcsin", "arccos", "arctan"),
            *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
            *("erf", "erfc", "erfinv", "erfcinv"),
        )
    },
    "negative": np.negative,
    "absolute": np.absolute,
    "multiply_no_nan": np.multiply,
    "gammaln": np.frompyfunc(arb.lgamma, 1, 1),
}
"""They run no bytecode, so that `BallArithmetic.call` can apply them to a whole array."""


SCALAR_FUNCTIONS: dict[str, Callable[..., arb]] = {
    **{
        op: getattr(BallArithmetic, op)
        for op in ("gammainc", "gammaincc", "betainc", "polygamma", "zeta")
    },
    **{f"{kind}v": partial(BallArithmetic.compute_bessel, kind=kind) for kind in "ikjy"},
}
DECISION_FUNCTIONS: dict[str, Callable[..., arb]] = {
    **{
        op: getattr(BallArithmetic, op)
        for op in ("less", "less_equal", "equal", "maximum", "minimum", "select")
    },
    "isnan": lambda _, x: ONE if x.is_nan() else UNRESOLVED if x is UNRESOLVED else ZERO,
    "logical_not": lambda _, x: x if x is UNRESOLVED else ONE if x.is_zero() else ZERO,
    "logical_and": lambda _, a, b: ZERO if b.is_zero() else b if a == 1 else a,
    "logical_or": lambda _, a, b: ONE if b == 1 else b if a.is_zero() else a,
}
"""Their results need no `classify_result`."""
