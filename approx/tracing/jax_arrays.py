"""JAX arrays of any dtype, without a change to JAX's global settings."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import jax
lazy import jax.numpy as jnp

from approx.backends.conversion import is_jax_array
from approx.graph.nodes import RealArray
from approx.tracing.structures import list_leaves


def get_default_dtype() -> str:
    """float32, unless the caller has enabled JAX's 64-bit mode."""
    return jnp.result_type(float).name


def match_precision(arguments: Any) -> AbstractContextManager[None]:
    """Enable 64-bit mode for this thread, if a JAX array among `arguments` needs it."""
    arrays = filter(is_jax_array, list_leaves(arguments))
    is_wide = any(x.dtype.name in ("float64", "int64") for x in arrays)
    return jax.enable_x64(True) if is_wide else nullcontext()


def make_jax_array(values: ArrayLike) -> jax.Array:
    """A copy in the same dtype, which JAX by default would narrow to 32 bits."""
    with jax.enable_x64(True):
        return jax.device_put(np.array(values))


@np.errstate(over="ignore")
def round_to_jax_dtype(values: RealArray, dtype: str) -> RealArray:
    """Round floats to `dtype`, and give integers the width that JAX pairs with that dtype.

    JAX reads a subnormal number as 0, except in float16, so none is returned.
    """
    if values.dtype.kind == "f":
        rounded = values.astype(jnp.dtype(dtype))
        tiny = np.finfo(np.float32 if dtype == "bfloat16" else dtype).tiny
        is_flushed = (abs(rounded) < tiny) & (dtype != "float16")
        return np.where(is_flushed, np.zeros_like(rounded), rounded)
    if values.dtype != np.int64 or "float64" in (dtype, get_default_dtype()):
        return values
    if ((narrowed := values.astype(np.int32)) != values).any():
        raise ValueError(
            f"integers up to {abs(values).max()} exceed JAX's int32; expected dtype='float64'"
        )
    return narrowed


def evaluate_with_gradients(
    function: Callable[..., list[jax.Array]],
    arguments: Sequence[object],
    make_cotangent: Callable[[tuple[int, ...], int], RealArray],
) -> list[jax.Array]:
    """The results, and then the gradient of their weighted sum for each float argument.

    `make_cotangent` maps the shape and the index of a result to its weights.
    """
    indices = [index for index, x in enumerate(arguments) if is_float_array(x)]

    def call_with(*variables: jax.Array) -> list[jax.Array]:
        replacements = dict(zip(indices, variables, strict=True))
        return function(*(replacements.get(index, x) for index, x in enumerate(arguments)))

    results, pull_back = jax.vjp(call_with, *(arguments[index] for index in indices))
    if not any(map(is_float_array, results)):
        dtypes = ", ".join(x.dtype.name for x in results)
        raise ValueError(f"fn must return a floating-point array with gradient=True; got {dtypes}")
    cotangents = [
        make_cotangent(x.shape, index).astype(x.dtype)
        if is_float_array(x)
        else np.zeros(x.shape, jax.dtypes.float0)
        for index, x in enumerate(results)
    ]
    return [*results, *pull_back(cotangents)]


def is_float_array(value: Any) -> bool:
    return is_jax_array(value) and jnp.issubdtype(value.dtype, jnp.floating)
