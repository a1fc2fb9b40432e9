"""Recognising the call of a JAX function that the graph has as one node."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from approx.graph.composites import COMPOSITES
from approx.graph.nodes import Node
from approx.tracing.elementwise_rules import ELEMENTWISE_RULES
from approx.tracing.jax_rules import AXIS_FUNCTIONS, ELEMENTWISE_FUNCTIONS

JAX_DIRECTORY = str(Path(jax.__file__).parent / "_")[:-1]
BODY_PARAMETERS = {
    **dict.fromkeys(("jit", "remat", "remat2", "checkpoint", "composite"), "jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "closed_call", "call"), "call_jaxpr"),
}
"""For each primitive that only calls a jaxpr, the parameter that holds it."""
SHAPE_PRIMITIVES = ("broadcast_in_dim", "reshape", "squeeze", "convert_element_type")


def get_body(equation: JaxprEqn) -> Jaxpr | None:
    return equation.params.get(BODY_PARAMETERS.get(equation.primitive.name, ""))


def is_library_body(body: Jaxpr) -> bool:
    return (body.debug_info.func_filename or "").startswith(JAX_DIRECTORY)


def _walk_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for nested in jaxprs_in_params(equation.params):
            yield from _walk_equations(nested)


@functools.lru_cache(256)
def _list_operations(jaxpr: Jaxpr) -> list[str]:
    """The primitives, without those that depend only on shapes, `vmap` and nesting."""
    names = (equation.primitive.name for equation in _walk_equations(jaxpr))
    return [name for name in names if name not in (*SHAPE_PRIMITIVES, *BODY_PARAMETERS)]


@functools.cache
def _list_function_operations(
    function: Callable[..., object], arity: int, dtype: np.dtype[np.generic]
) -> list[str]:
    arguments = [jax.ShapeDtypeStruct((2,), dtype)] * arity
    try:
        return _list_operations(jax.make_jaxpr(lambda *x: function(*x))(*arguments))
    except TypeError:
        return []  # The function rejects this dtype.


def translate_library_call(body: Jaxpr, operands: Sequence[Node]) -> Node | None:
    """The node for a call of one of JAX's own functions, or None if the table lacks it.

    A name is not enough: options change the body, and its derivative keeps the name. So the
    body must also have the same primitives as a plain call.
    """
    if not is_library_body(body) or len(body.outvars) != 1:
        return None
    result: Any = body.outvars[0].aval

    def is_call_of(name: str, function: Callable[..., object], arity: int) -> bool:
        return (
            name in body.debug_info.func_name
            and arity == len(operands)
            and all(x.dtype == result.dtype.name for x in operands)
            and _list_operations(body) == _list_function_operations(function, arity, result.dtype)
        )

    # Under `vmap`, an operand of a lower rank is not aligned with the last axes.
    if all(x.ndim in (0, result.ndim) for x in operands):
        for name, (function, arity) in ELEMENTWISE_FUNCTIONS.items():
            if is_call_of(name, function, arity):
                return ELEMENTWISE_RULES[name](*operands)
    for name, function in AXIS_FUNCTIONS.items():
        if is_call_of(name, function, 1):
            (total,) = (x for x in _walk_equations(body) if x.primitive.name == "reduce_sum")
            is_kept = name == "logsumexp" and result.ndim == operands[0].ndim
            options = {"keepdims": True} if is_kept else {}
            return COMPOSITES[name](*operands, axes=total.params["axes"], **options)
    return None
