"""Certified values: `approx.testing.true_value` of the formulas in `approx.textbook`.

Each is correctly rounded to float64. They share no formula with the kernels, and are about ten
thousand times slower.

>>> from approx import reference
>>> float(reference.bald([1, 1]))
0.19314718055994531
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from flint import arb, ctx
from numpy.typing import ArrayLike

from approx import textbook
from approx.backends.validation import Floats, as_real_array, validate_alpha
from approx.dirichlet.expansion import validate_order
from approx.dirichlet.formulas import Decomposition
from approx.interpreters.balls import evaluate_balls
from approx.testing.true_values import true_value
from approx.tracing.cache import resolve_trace

PRECISIONS = tuple(128 << doublings for doublings in range(8))
"""The precisions that `certify` tries, in bits. The last is enough for any sum of float64s."""


def balls(alpha: Iterable[float]) -> Decomposition[arb]:
    """Enclosures of the five scores of one row, at Arb's current precision."""
    trace = resolve_trace(textbook.decompose, [np.fromiter(alpha, np.float64)])
    return Decomposition(*(x.item() for x in evaluate_balls(trace.graph, trace.inputs, ctx.prec)))


def taylor_term_balls(alpha: Sequence[float], order: int) -> list[arb]:
    """Enclosures of the Taylor terms of orders 2 to `order`, from the Beta raw moments."""
    if min(alpha) <= 0:
        raise ValueError(f"terms past the second order need every alpha > 0; got {min(alpha)}")
    total = sum(map(arb, alpha))
    terms = [arb(0)] * (order - 1)
    for value, count in Counter(alpha).items():
        p = value / total
        raw = [arb(1)]
        for i in range(order):
            raw.append(raw[-1] * (arb(value) + i) / (total + i))
        for j in range(2, order + 1):
            central = sum(math.comb(j, i) * raw[i] * (-p) ** (j - i) for i in range(j + 1))
            terms[j - 2] += count * (-1) ** j * central / (j * (j - 1) * p ** (j - 1))
    return terms


def certify(enclose: Callable[[], Sequence[arb]]) -> list[float]:
    """The float64 nearest to each of the numbers that `enclose` encloses."""
    for precision in PRECISIONS:
        with ctx.workprec(precision):
            enclosures = enclose()
            ends = [(float(ball.lower()), float(ball.upper())) for ball in enclosures]
        if all(lower == upper for lower, upper in ends):
            return [upper for _, upper in ends]
    # The ends never agree at the midpoint of two floats, and either float is nearest.
    if all(math.nextafter(lower, upper) == upper for lower, upper in ends):
        return [float(ball.mid()) for ball in enclosures]
    raise ValueError(f"no value is certain at {precision:,} bits: this is a pole, or undefined")


def _evaluate_exactly(definition: Callable[..., Floats], axis: int, *inputs: ArrayLike) -> Floats:
    values = true_value(definition, *(validate_alpha(x, axis) for x in inputs))
    if np.isnan(values).any():
        raise ValueError(f"{definition.__name__} has a pole at 0; every parameter must be positive")
    return values


def decompose(alpha: ArrayLike, axis: int = -1) -> Decomposition[Floats]:
    """The five scores, each correctly rounded to float64."""
    return true_value(textbook.decompose, validate_alpha(alpha, axis))


def taylor_bald(alpha: ArrayLike, axis: int = -1, *, order: int = 2) -> Floats:
    """T = (K − 1) / (2(α₀ + 1)), or the Taylor sum up to a higher order."""
    if validate_order(order) == 2:
        return decompose(alpha, axis).taylor_bald

    def enclose_sum(row: list[float]) -> list[arb]:
        return [sum(taylor_term_balls(row, order), arb(0))]

    array = validate_alpha(alpha, axis)
    rows = array.reshape(-1, array.shape[-1]).tolist()
    return np.reshape([certify(partial(enclose_sum, row)) for row in rows], array.shape[:-1])[()]


def kl_divergence(alpha: ArrayLike, beta: ArrayLike = 1, axis: int = -1) -> Floats:
    """KL(Dir(α) ‖ Dir(β)), for positive α, and β that broadcasts with it."""
    inputs = np.broadcast_arrays(as_real_array(alpha), as_real_array(beta))
    return _evaluate_exactly(textbook.kl_divergence, axis, *inputs)


def _make_reference(definition: Callable[..., Floats]) -> Callable[..., Floats]:
    def evaluate_rows(alpha: ArrayLike, axis: int = -1) -> Floats:
        return _evaluate_exactly(definition, axis, alpha)

    for attribute in ("__name__", "__qualname__", "__doc__"):
        setattr(evaluate_rows, attribute, getattr(definition, attribute))
    return evaluate_rows


predictive_entropy = _make_reference(textbook.predictive_entropy)
expected_entropy = _make_reference(textbook.expected_entropy)
bald = _make_reference(textbook.bald)
remainder = _make_reference(textbook.remainder)
epkl = _make_reference(textbook.epkl)
reverse_mutual_information = _make_reference(textbook.reverse_mutual_information)
vacuity = _make_reference(textbook.vacuity)
differential_entropy = _make_reference(textbook.differential_entropy)

QUANTITIES = {name: globals()[name] for name in textbook.QUANTITIES}
"""The functions above that `approx.testing.check_formula` accepts by name."""
