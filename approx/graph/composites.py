"""Composites: operations that a library rounds as a unit, each with its definition.

A definition is the mathematical one, since exact arithmetic neither overflows nor cancels. Its
positional arguments are the node's inputs, and its keyword arguments the node's attributes.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from approx.graph.nodes import Node, Operand, apply, as_node, sort_topologically
from approx.graph.primitives import (
    cast,
    equal,
    erfc,
    exp,
    expm1,
    floor,
    gamma,
    gammaln,
    isnan,
    log,
    log1p,
    make_pi,
    maximum,
    minimum,
    multiply_no_nan,
    normalize_axes,
    select,
    sin,
    sqrt,
)

COMPOSITES: dict[str, Callable[..., Node]] = {}
"""The builder of each composite, by the name of its operation."""


def composite(define: Callable[..., Node], name: str | None = None) -> Callable[..., Node]:
    """Register `define` as the definition of an operation, and return that operation's builder."""
    op = name or define.__name__

    @functools.wraps(define)
    def build_node(*operands: Operand, **attributes: Any) -> Node:
        inputs = tuple(map(as_node, operands))
        if "axes" in attributes:
            attributes["axes"] = normalize_axes(inputs[0], attributes["axes"])
        result = define(*inputs, **attributes)
        return Node(op, inputs, attributes, result.shape, result.dtype, definition=result)

    COMPOSITES[op] = build_node
    return build_node


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Rebuild `roots` with each key of `replacements` replaced by a node of the same shape."""
    rebuilt = dict(replacements)
    for node in sort_topologically(roots, expand_composites=True):
        if node not in rebuilt and any(x in rebuilt for x in node.operands):
            rebuilt[node] = replace(
                node,
                inputs=tuple(rebuilt.get(x, x) for x in node.inputs),
                definition=None if node.definition is None else rebuilt[node.definition],
            )
    return [rebuilt.get(root, root) for root in roots]


@composite
def sigmoid(x: Node) -> Node:
    return 1 / (1 + exp(-x))


@composite
def softplus(x: Node) -> Node:
    return log1p(exp(x))


@composite
def logaddexp(a: Node, b: Node) -> Node:
    return log(exp(a) + exp(b))


@composite
def ndtr(x: Node) -> Node:
    return erfc(-x / sqrt(2)) / 2


@composite
def xlogy(x: Node, y: Node) -> Node:
    return select(isnan(y), y, multiply_no_nan(x, log(y)))


@composite
def rel_entr(x: Node, y: Node) -> Node:
    value = select((x < 0) | (y < 0), math.inf, multiply_no_nan(x, log(x / y)))
    return select(isnan(x) | isnan(y), math.nan, value)


@composite
def isinf(x: Node) -> Node:
    return equal(abs(x), math.inf)


@composite
def sign(x: Node) -> Node:
    return select(x > 0, 1, select(x < 0, -1, select(isnan(x), x, 0)))


@composite
def trunc(x: Node) -> Node:
    return select(x < 0, -floor(-x), floor(x))


@composite
def rint(x: Node) -> Node:
    nearest = floor(shifted := x + 0.5)
    return select(equal(nearest, shifted), 2 * floor(nearest / 2), nearest)


@composite
def remainder(a: Node, b: Node) -> Node:
    return a - multiply_no_nan(floor(a / b), b)


@composite
def arctan2(y: Node, x: Node) -> Node:
    half_turn = select(y < 0, -1, 1) * make_pi()
    steep_angle = half_turn / 2 - apply("arctan", x / y)
    shallow_angle = apply("arctan", y / x) + select(x < 0, half_turn, 0)
    return select(equal(x, 0), select(equal(y, 0), 0, steep_angle), shallow_angle)


@composite
def nan_to_num(x: Node, nan: Node, positive_infinity: Node, negative_infinity: Node) -> Node:
    bounded = select(isinf(x), select(x > 0, positive_infinity, negative_infinity), x)
    return select(isnan(x), nan, bounded)


def clip(x: Node, low: Operand | None = None, high: Operand | None = None) -> Node:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _reciprocal_gamma(x: Node) -> Node:
    return select((x <= 0) & equal(x, floor(x)), 0, 1 / gamma(x))


def _scale_bessel(order: Operand, x: Node) -> Node:
    return apply("iv", order, x) * exp(-abs(x))


ELEMENTWISE_DEFINITIONS: dict[str, Callable[..., Node]] = {
    "not_equal": lambda a, b: ~equal(a, b),
    "logical_xor": lambda a, b: ~equal(cast(a, "bool"), cast(b, "bool")),
    "isfinite": lambda x: abs(x) < math.inf,
    "ceil": lambda x: -floor(-x),
    "floor_divide": lambda a, b: floor(a / b),
    "fmod": lambda a, b: a - multiply_no_nan(trunc(a / b), b),
    "heaviside": lambda x, at_zero: select(equal(x, 0), at_zero, maximum(sign(x), 0)),
    "copysign": lambda a, b: select(b < 0, -abs(a), abs(a)),
    "fmax": lambda a, b: select(isnan(a), b, select(isnan(b), a, maximum(a, b))),
    "fmin": lambda a, b: select(isnan(a), b, select(isnan(b), a, minimum(a, b))),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "cbrt": lambda x: sign(x) * abs(x) ** (as_node(1) / 3),
    "hypot": lambda a, b: select(isinf(a) | isinf(b), math.inf, sqrt(a * a + b * b)),
    "exp2": lambda x: 2**x,
    "exp10": lambda x: 10**x,
    "exprel": lambda x: select(equal(x, 0), 1 + x / 2, expm1(x) / x),
    "log2": lambda x: log(x) / log(2),
    "log10": lambda x: log(x) / log(10),
    "logaddexp2": lambda a, b: log(2**a + 2**b) / log(2),
    "log_sigmoid": lambda x: -softplus(-x),
    "logit": lambda p: log(p / (1 - p)),
    "cosm1": lambda x: -2 * (half_sine := sin(x / 2)) * half_sine,
    "sinc": lambda x: select(equal(x, 0), 1, sin(angle := make_pi() * x) / angle),
    "deg2rad": lambda x: x * make_pi() / 180,
    "rad2deg": lambda x: x * 180 / make_pi(),
    "xlog1py": lambda x, y: select(isnan(y), y, multiply_no_nan(x, log1p(y))),
    "entr": lambda x: select(x < 0, -math.inf, -multiply_no_nan(x, log(x))),
    "kl_div": lambda x, y: rel_entr(x, y) - x + y,
    "boxcox": lambda x, power: select(equal(power, 0), log(x), expm1(power * log(x)) / power),
    "rgamma": _reciprocal_gamma,
    "gammasgn": lambda x: sign(gamma(x)),
    "poch": lambda x, n: gamma(x + n) * _reciprocal_gamma(x),
    "binom": lambda n, k: gamma(n + 1) * _reciprocal_gamma(k + 1) * _reciprocal_gamma(n - k + 1),
    "beta": lambda a, b: gamma(a) * gamma(b) * _reciprocal_gamma(a + b),
    "betaln": lambda a, b: gammaln(a) + gammaln(b) - gammaln(a + b),
    "erfcx": lambda x: exp(x * x) * erfc(x),
    "log_ndtr": lambda x: log(ndtr(x)),
    "ndtri": lambda p: -sqrt(2) * apply("erfcinv", 2 * p),
    "ive": _scale_bessel,
    "kve": lambda order, x: apply("kv", order, x) * exp(x),
    "i0": lambda x: apply("iv", 0, x),
    "i1": lambda x: apply("iv", 1, x),
    "i0e": lambda x: _scale_bessel(0, x),
    "i1e": lambda x: _scale_bessel(1, x),
    "k0": lambda x: apply("kv", 0, x),
    "k1": lambda x: apply("kv", 1, x),
    "k0e": lambda x: apply("kv", 0, x) * exp(x),
    "k1e": lambda x: apply("kv", 1, x) * exp(x),
    "j0": lambda x: apply("jv", 0, x),
    "j1": lambda x: apply("jv", 1, x),
    "y0": lambda x: apply("yv", 0, x),
    "y1": lambda x: apply("yv", 1, x),
}
for _name, _define in ELEMENTWISE_DEFINITIONS.items():
    composite(_define, _name)

ELEMENTWISE_COMPOSITES = dict(COMPOSITES)
"""The composites of this module. Other modules register those that act along axes."""
