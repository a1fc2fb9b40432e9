"""The primitives in float64 with a running bound on the error. It is infinite where unknown.

The bounds assume that NumPy and SciPy are as accurate as `FUNCTION_ERRORS` says, which a test
compares with Arb. They select the elements that need Arb, and are not a proof.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from approx.backends.validation import Floats
from approx.graph.dtypes import is_float_dtype
from approx.graph.nodes import Graph, Node, RealArray
from approx.graph.primitives import LAYOUT_OPS
from approx.interpreters.evaluation import interpret
from approx.interpreters.floats import ELEMENTWISE_FUNCTIONS, FLOAT_RULES, apply_float_rule

EPSILON, UNDERFLOW, MAX_EXACT_INTEGER = 2.0**-52, 2.0**-1020, 2.0**53

FUNCTION_ERRORS: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("sqrt", "exp", "expm1", "log", "log1p", "sinh", "cosh", "tanh"), (4, 0)),
    **dict.fromkeys(("arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"), (4, 0)),
    **dict.fromkeys(("sin", "cos", "tan", "power", "erf"), (4, 0)),
    **dict.fromkeys(("gammaln", "digamma"), (8, 8)),
    **dict.fromkeys(("gamma", "erfc", "erfinv", "erfcinv", "polygamma"), (1024, 0)),
}
"""The relative and the absolute error of each function, in units of `EPSILON`."""
POSITIVE_ONLY_OPS = ("gamma", "gammaln", "digamma", "polygamma")
"""They have poles at or below 0, and are convex or monotonic above."""


class Bounded(NamedTuple):
    """The true value is within `error` of `value`."""

    value: Floats
    error: Floats


def _bound_rounding(node: Node, value: Floats, magnitude: Floats | None = None) -> Floats:
    magnitude = abs(value) if magnitude is None else magnitude
    if is_float_dtype(node.dtype):
        return EPSILON * magnitude
    return np.where(abs(value) < MAX_EXACT_INTEGER, 0, EPSILON * magnitude)


def _bound_sum(node: Node, value: Floats, a: Bounded, b: Bounded) -> Floats:
    return a.error + b.error + _bound_rounding(node, value)


def _bound_product(node: Node, value: Floats, a: Bounded, b: Bounded) -> Floats:
    error = abs(a.value) * b.error + a.error * (abs(b.value) + b.error)
    error = error + _bound_rounding(node, value)
    if is_float_dtype(node.dtype):
        error = error + UNDERFLOW * ((abs(a.value) + a.error > 0) & (abs(b.value) + b.error > 0))
    if node.op == "multiply_no_nan":
        return np.where((a.value == 0) & (a.error == 0), 0, error)
    return error


def _bound_quotient(_node: Node, value: Floats, a: Bounded, b: Bounded) -> Floats:
    error = (a.error + abs(value) * b.error) / np.maximum(abs(b.value) - b.error, 0)
    return error + EPSILON * abs(value) + UNDERFLOW * (abs(a.value) + a.error > 0)


def _get_endpoints(x: Bounded) -> tuple[Floats, Floats]:
    radius = x.error + (x.error > 0) * (EPSILON * abs(x.value))
    return x.value - radius, x.value + radius


def _bound_function(node: Node, value: Floats, *operands: Bounded) -> Floats:
    """A monotonic or convex function deviates most at an endpoint."""
    function, (relative, absolute) = ELEMENTWISE_FUNCTIONS[node.op], FUNCTION_ERRORS[node.op]
    error = EPSILON * (relative * abs(value) + absolute) + UNDERFLOW
    values = [x.value for x in operands]
    for index, operand in enumerate(operands):
        if node.op in ("sin", "cos"):
            error = error + operand.error
        elif node.op == "digamma" and operand.error.any():
            # ψ′(x) ≤ 1/x + 1/x² costs far less than ψ at both endpoints.
            lower = operand.value - operand.error
            error = error + operand.error / lower * (1 + 1 / lower)
        elif operand.error.any():
            lower, upper = (
                abs(function(*values[:index], endpoint, *values[index + 1 :]) - value)
                for endpoint in _get_endpoints(operand)
            )
            error = error + len(operands) * np.maximum(lower, upper)
    if node.op in POSITIVE_ONLY_OPS:
        return np.where(operands[-1].value > operands[-1].error, error, np.inf)
    if node.op == "tan":
        # |cos x| is at most the distance to the nearest pole.
        lower, upper = _get_endpoints(operands[0])
        return np.where(abs(np.cos(operands[0].value)) > upper - lower, error, np.inf)
    if node.op == "power":
        base, exponent = operands
        has_pole = (abs(base.value) <= base.error) & (exponent.value <= exponent.error)
        return np.where(has_pole | (exponent.error * abs(np.log(base.value)) > 0.1), np.inf, error)
    return error


def _bound_comparison(_node: Node, _value: Floats, a: Bounded, b: Bounded) -> Floats:
    error = a.error + b.error
    return np.where((error == 0) | (abs(a.value - b.value) > 2 * error), 0, np.inf)


def _bound_extremum(_node: Node, value: Floats, a: Bounded, b: Bounded) -> Floats:
    is_decided = abs(a.value - b.value) > 2 * (a.error + b.error)
    return np.where(is_decided, np.where(value == a.value, a.error, b.error), a.error + b.error)


def _bound_select(
    _node: Node, _value: Floats, condition: Bounded, a: Bounded, b: Bounded
) -> Floats:
    return condition.error + np.where(condition.value, a.error, b.error)


def _bound_accumulation(node: Node, value: Floats, x: Bounded) -> Floats:
    term_count = x.value.size // max(value.size, 1)
    if node.op == "cumsum":
        term_count = x.value.shape[node.attributes["axis"]]
    magnitude = term_count / 2 * apply_float_rule(node, abs(x.value))
    return apply_float_rule(node, x.error) + _bound_rounding(node, value, magnitude)


def _bound_dot(node: Node, _value: Floats, a: Bounded, b: Bounded) -> Floats:
    term_count, b_magnitude = node.inputs[0].shape[-1], abs(b.value) + b.error
    error = (a.error + term_count * EPSILON * abs(a.value)) @ b_magnitude + abs(a.value) @ b.error
    return error + term_count * UNDERFLOW


def _bound_argsort(node: Node, value: Floats, x: Bounded) -> Floats:
    axis = node.attributes["axis"]
    gaps = np.diff(np.take_along_axis(x.value, value.astype(np.int64), axis), axis=axis)
    error = x.error.max(axis, keepdims=True, initial=0)
    return np.where((error == 0) | (gaps > 4 * error).all(axis, keepdims=True), 0, np.inf)


def _bound_scatter(node: Node, value: Floats, x: Bounded, indices: Bounded, new: Bounded) -> Floats:
    error = apply_float_rule(node, x.error, indices.value, new.error) + indices.error.sum()
    if node.op == "scatter":
        return error
    magnitude = apply_float_rule(node, abs(x.value), indices.value, abs(new.value))
    counts = apply_float_rule(node, np.zeros(node.shape), indices.value, np.ones(new.value.shape))
    return error + _bound_rounding(node, value, counts * magnitude)


def _bound_conversion(array: RealArray) -> Floats:
    values = np.asarray(array, np.float64)
    if array.dtype.kind in "fb" and array.itemsize <= 8:
        return np.zeros_like(values)
    is_exact = (abs(values) < MAX_EXACT_INTEGER) & (array.dtype.kind != "f")
    return np.where(is_exact, 0, EPSILON * abs(values))


ERROR_RULES: dict[str, Callable[..., ArrayLike]] = {
    **dict.fromkeys(FUNCTION_ERRORS, _bound_function),
    **dict.fromkeys(
        ("zeta", "gammainc", "gammaincc", "betainc", "iv", "kv", "jv", "yv"), lambda *_: np.inf
    ),
    **dict.fromkeys(
        ("negative", "absolute", "cast", "stop_gradient", "with_gradient_of", "logical_not"),
        lambda _node, _value, x, *_: x.error,
    ),
    **dict.fromkeys(
        LAYOUT_OPS, lambda node, _value, *parts: apply_float_rule(node, *(x.error for x in parts))
    ),
    **dict.fromkeys(("add", "subtract"), _bound_sum),
    **dict.fromkeys(("multiply", "multiply_no_nan"), _bound_product),
    **dict.fromkeys(("less", "less_equal", "equal"), _bound_comparison),
    **dict.fromkeys(("logical_and", "logical_or"), lambda _node, _value, a, b: a.error + b.error),
    **dict.fromkeys(("maximum", "minimum"), _bound_extremum),
    **dict.fromkeys(("reduce_sum", "cumsum"), _bound_accumulation),
    **dict.fromkeys(
        ("reduce_max", "reduce_min"),
        lambda node, _value, x: FLOAT_RULES["reduce_max"](node, x.error),
    ),
    **dict.fromkeys(("scatter", "scatter_add"), _bound_scatter),
    "constant": lambda node, _value: _bound_conversion(node.attributes["value"]),
    "pi": lambda _node, value: EPSILON * value,
    "divide": _bound_quotient,
    "floor": lambda _node, _value, x: np.where(np.equal(*np.floor(_get_endpoints(x))), 0, np.inf),
    "isnan": lambda _node, _value, x: np.where(x.error < np.inf, 0, np.inf),
    "select": _bound_select,
    "dot": _bound_dot,
    "argsort": _bound_argsort,
    "gather": lambda node, _value, x, indices: (
        apply_float_rule(node, x.error, indices.value) + indices.error
    ),
}
"""Each maps a node, its value and its bounded operands to the bound on that value's error."""


def _apply_rule(node: Node, *operands: Bounded) -> Bounded:
    value = apply_float_rule(node, *(x.value for x in operands))
    error = np.asarray(ERROR_RULES[node.op](node, value, *operands), np.float64)
    if error.shape != node.shape:
        error = np.broadcast_to(error, node.shape)
    # fmin turns NaN into infinity.
    return Bounded(value, np.asarray(np.fmin(error, np.inf)))


@np.errstate(all="ignore")
def evaluate_with_error_bounds(
    graph: Graph, inputs: Sequence[RealArray | Bounded]
) -> list[Bounded]:
    """Each output in float64, with a bound on its distance from the true value."""
    bounded = [
        x if isinstance(x, Bounded) else Bounded(np.asarray(x, np.float64), _bound_conversion(x))
        for x in inputs
    ]
    return interpret(graph, bounded, _apply_rule)
