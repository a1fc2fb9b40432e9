"""The elementwise operations, under the names that NumPy, SciPy and torch give them."""

import math
from collections.abc import Callable
from functools import partial

from approx.graph.composites import ELEMENTWISE_COMPOSITES
from approx.graph.nodes import Node, Operand, apply, as_node
from approx.graph.primitives import ELEMENTWISE_ARITIES, cast, select

type TranslationRule = Callable[..., Node | None]
"""Builds the node for a library operation, or returns None for a variant that it does not know."""
type OperatorRule = Callable[..., Node | tuple[Node | None, ...] | None]
"""A `TranslationRule` of a torch operator, which may have several outputs."""

ALIASES = {
    "negative": "neg",
    "absolute": "abs fabs",
    "multiply": "mul",
    "power": "pow float_power",
    "less": "lt",
    "less_equal": "le",
    "equal": "eq",
    "not_equal": "ne",
    "sign": "sgn",
    "trunc": "fix",
    "sigmoid": "expit",
    "log_sigmoid": "log_expit",
    "gammaln": "lgamma",
    "zeta": "_zeta",
    "digamma": "psi",
    "gammainc": "igamma",
    "gammaincc": "igammac",
    "deg2rad": "radians",
    "rad2deg": "degrees",
    "arctan2": "atan2",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: f"bessel_{name}" for name in ("j0", "j1", "y0", "y1")},
    **{name: f"modified_bessel_{name}" for name in ("i0", "i1", "k0", "k1")},
    **{f"{name}e": f"scaled_modified_bessel_{name}" for name in ("k0", "k1")},
}


def _define_logical(op: str, is_bitwise: bool) -> TranslationRule:
    def rule(*operands: Operand) -> Node | None:
        nodes = list(map(as_node, operands))
        if is_bitwise and any(node.dtype != "bool" for node in nodes):
            return None
        return _BUILDERS[op](*(cast(node, "bool") for node in nodes))

    return rule


_BUILDERS: dict[str, TranslationRule] = {
    **{op: partial(apply, op) for op in ELEMENTWISE_ARITIES},
    **ELEMENTWISE_COMPOSITES,
}
ELEMENTWISE_RULES: dict[str, TranslationRule] = {
    **_BUILDERS,
    **{alias: _BUILDERS[op] for op, aliases in ALIASES.items() for alias in aliases.split()},
    **{
        f"{prefix}_{name}": _define_logical(f"logical_{name}", prefix == "bitwise")
        for prefix in ("logical", "bitwise")
        for name in ("and", "or", "xor", "not")
    },
    **dict.fromkeys(("greater", "gt"), lambda a, b: as_node(a) > b),
    **dict.fromkeys(("greater_equal", "ge"), lambda a, b: as_node(a) >= b),
    **dict.fromkeys(("positive", "conjugate"), as_node),
    "invert": _define_logical("logical_not", is_bitwise=True),
    "loggamma": lambda x: select(as_node(x) < 0, math.nan, apply("gammaln", x)),
    "boxcox1p": lambda x, power: _BUILDERS["boxcox"](1 + x, power),
    "powm1": lambda x, y: x**y - 1,
    "betaincc": lambda a, b, x: apply("betainc", b, a, 1 - x),
    "chdtr": lambda k, x: apply("gammainc", k / 2, x / 2),
    "chdtrc": lambda k, x: apply("gammaincc", k / 2, x / 2),
    "signbit": lambda x: x < 0,
    "ldexp": lambda x, exponent: x * 2.0 ** as_node(exponent),
}
