"""torch's special functions that are neither a primitive nor a composite."""

import math
from collections.abc import Callable

from approx.graph.nodes import Node, Operand, as_node
from approx.graph.primitives import equal, floor, log, make_pi, select, sin
from approx.tracing.elementwise_rules import OperatorRule

type Recurrence = Callable[[Node, int, Node, Node], Node]
"""From x, n, and the polynomials of degrees n and n − 1, to that of degree n + 1."""
MAX_DEGREE = 32


def _step_chebyshev(x: Node, _degree: int, current: Node, previous: Node) -> Node:
    return 2 * x * current - previous


POLYNOMIALS: dict[str, tuple[Callable[[Node], Node], Recurrence]] = {
    "chebyshev_polynomial_t": (lambda x: x, _step_chebyshev),
    "chebyshev_polynomial_u": (lambda x: 2 * x, _step_chebyshev),
    "chebyshev_polynomial_v": (lambda x: 2 * x - 1, _step_chebyshev),
    "chebyshev_polynomial_w": (lambda x: 2 * x + 1, _step_chebyshev),
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, n, p, q: 2 * (x * p - n * q)),
    "hermite_polynomial_he": (lambda x: x, lambda x, n, p, q: x * p - n * q),
    "laguerre_polynomial_l": (
        lambda x: 1 - x,
        lambda x, n, p, q: ((2 * n + 1 - x) * p - n * q) / (n + 1),
    ),
    "legendre_polynomial_p": (
        lambda x: x,
        lambda x, n, p, q: ((2 * n + 1) * x * p - n * q) / (n + 1),
    ),
}
"""The polynomial of degree 1, and the recurrence."""


def _define_polynomial(name: str, is_shifted: bool) -> Callable[[Operand, Operand], Node]:
    first, step = POLYNOMIALS[name]

    def rule(argument: Operand, degree: Operand) -> Node:
        """The degree is truncated. An array of degrees has no value above `MAX_DEGREE`."""
        x = 2 * as_node(argument) - 1 if is_shifted else as_node(argument)
        last_degree = int(degree) if isinstance(degree, int | float) else MAX_DEGREE
        previous, current, degrees = as_node(1), first(x), as_node(degree)
        result = select(degrees <= -1, 0, select(degrees < 1, 1, current))
        for n in range(1, last_degree):
            previous, current = current, step(x, n, current, previous)
            result = select(degrees >= n + 1, current, result)
        return select(degrees >= max(last_degree, 1) + 1, math.nan, result)

    return rule


def _split_exponent(x: Node) -> tuple[Node, Node]:
    is_regular = (abs(x) > 0) & (abs(x) < math.inf)
    exponent = select(is_regular, floor(log(abs(x)) / log(2)) + 1, 0)
    return x / 2.0**exponent, exponent


SPECIAL_RULES: dict[str, OperatorRule] = {
    **{name: _define_polynomial(name, is_shifted=False) for name in POLYNOMIALS},
    **{f"shifted_{name}": _define_polynomial(name, True) for name in POLYNOMIALS if "cheb" in name},
    "spherical_bessel_j0": lambda x: select(equal(x, 0), 1, sin(x) / x),
    "angle": lambda x: select(x < 0, make_pi(), select(x >= 0, 0, x)),
    "frexp": _split_exponent,
}
