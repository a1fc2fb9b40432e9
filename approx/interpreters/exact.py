"""True values.

They come from float64 where its error bound is narrow enough, and from Arb at rising precision
for the elements that still need it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from flint import arb

from approx.backends.validation import Floats
from approx.graph.nodes import Graph, RealArray
from approx.interpreters.ball_arithmetic import UNRESOLVED, BallArithmetic, Balls
from approx.interpreters.balls import evaluate_balls
from approx.interpreters.demand import Mask
from approx.interpreters.error_bounds import evaluate_with_error_bounds

PRECISIONS = (128, 384, 1280, 2304, 9216)
"""In bits. A true zero is resolved at the third, and any sum of float64 values at the fourth."""
MIN_TIE_PRECISION = 1280
MIN_FLOAT64_RTOL = 1e-14
"""No error bound in float64 meets a smaller `rtol`, so it is not computed."""
MIDPOINT_ACCURACY_BITS = 1000
"""A value this close to the midpoint of two floats is taken to be on it, and either is nearest."""


class ExactValues(NamedTuple):
    """`values` is NaN where no true value exists, and where `is_unresolved`: precision ran out."""

    values: Floats
    is_unresolved: Mask


@np.errstate(all="ignore")
def evaluate_exact(
    graph: Graph,
    inputs: Sequence[RealArray],
    rtol: float = 0.0,
    atol: float | Sequence[float | RealArray] = 0.0,
    masks: Sequence[Mask] | None = None,
) -> list[ExactValues]:
    """The true value of each output, within `atol + rtol·|value|`; by default correctly rounded.

    Parameters
    ----------
    graph
        Its guards are not checked; `resolve_trace` does that.
    inputs
        One NumPy array for each parameter.
    rtol, atol
        `atol` may have one array for each output.
    masks
        For each output, the elements to compute. The others are arbitrary.

    Examples
    --------
    >>> from approx.graph.nodes import apply, make_parameter
    >>> x = make_parameter("x", (1,), "float64")
    >>> evaluate_exact(Graph((x,), (apply("log", 1 + x),)), [np.array([1e-20])])[0].values
    array([1.e-20])
    """
    atols = [float(atol)] * len(graph.outputs) if isinstance(atol, float | int) else atol
    results = [
        ExactValues(
            np.empty(x.shape), np.ones(x.shape, bool) if masks is None else np.array(masks[n])
        )
        for n, x in enumerate(graph.outputs)
    ]
    if rtol >= MIN_FLOAT64_RTOL:
        bounded = evaluate_with_error_bounds(graph, inputs)
        for (values, is_pending), (value, error), output_atol in zip(
            results, bounded, atols, strict=True
        ):
            values[...] = value
            is_pending &= ~((error <= output_atol + rtol * abs(value)) & (error < np.inf))
    is_partial = masks is not None or rtol >= MIN_FLOAT64_RTOL
    for precision in PRECISIONS:
        pending = [result.is_unresolved for result in results]
        if is_partial and not any(mask.any() for mask in pending):
            return results
        masks = pending if is_partial else None
        enclosures = evaluate_balls(graph, inputs, precision, masks, precision >= MIN_TIE_PRECISION)
        is_partial, is_complete = True, True
        for result, balls, output_atol in zip(results, enclosures, atols, strict=True):
            is_complete &= _store_resolved(result, balls, precision, rtol, output_atol)
        if is_complete:
            return results
    for values, is_unresolved in results:
        values[is_unresolved] = np.nan
    return results


def _store_resolved(
    result: ExactValues, enclosures: Balls, precision: int, rtol: float, atol: float | RealArray
) -> bool:
    """Store the midpoint of each pending ball, and return whether all were narrow enough."""
    is_pending = result.is_unresolved
    balls = enclosures[is_pending].tolist()
    values = list(map(float, balls))
    if rtol or not isinstance(atol, float) or atol:
        radii = np.array([float(ball.rad()) for ball in balls])
        tolerance = np.broadcast_to(atol, is_pending.shape)[is_pending]
        is_narrow = (radii <= tolerance + rtol * np.abs(values)) & (radii < np.inf)
        is_resolved = [
            (narrow and (abs(value) < np.inf or ball.rel_accuracy_bits() > 0)) or _is_final(ball)
            for ball, value, narrow in zip(balls, values, is_narrow.tolist(), strict=True)
        ]
    else:
        lower, upper = (map(float, map(end, balls)) for end in (arb.lower, arb.upper))
        endpoints = BallArithmetic(precision).call(list, zip(lower, upper, strict=True))
        is_resolved = [
            low == high or _is_final(ball)
            for ball, (low, high) in zip(balls, endpoints, strict=True)
        ]
    # Adding 0 turns the −0 of a tiny midpoint into 0.
    result.values[is_pending] = np.add(values, 0.0)
    is_pending[is_pending.copy()] = np.logical_not(is_resolved)
    return all(is_resolved)


def _is_final(ball: arb) -> bool:
    if not ball.is_finite():
        return ball is not UNRESOLVED
    return ball.rel_accuracy_bits() > MIDPOINT_ACCURACY_BITS
