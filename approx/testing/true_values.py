"""The value that a function would have in exact arithmetic."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
lazy import torch

from approx.backends.conversion import is_tensor
from approx.backends.validation import Floats
from approx.graph.dtypes import is_float_dtype
from approx.graph.nodes import Node
from approx.interpreters.exact import PRECISIONS, ExactValues, evaluate_exact
from approx.interpreters.source_code import Library
from approx.tracing.cache import resolve_trace
from approx.tracing.containers import detect_library, probe_function
from approx.tracing.jax_arrays import make_jax_array
from approx.tracing.recorder import UnresolvedError
from approx.tracing.structures import list_leaves, map_leaves


def true_value(fn: Callable[..., object], *inputs: object) -> Any:
    """What an unchanged NumPy, SciPy, torch or JAX function would give in exact arithmetic.

    The function is traced, and its operations are repeated in Arb's ball arithmetic with more bits
    until the nearest float64 is certain. Comparisons and branches are decided on exact values. The
    inputs, and constants such as `0.1` or `math.log(2)`, count as the floats that they are.

    Parameters
    ----------
    fn
        The function.
    *inputs
        Its arguments: arrays, tensors or numbers, alone or in tuples, dicts or dataclasses.

    Returns
    -------
    ndarray or Tensor
        Floats in float64, in the structure that `fn` returns. NaN where no value exists, as at 0/0.
        A JAX function gets NumPy arrays, since JAX by default has no float64.

    Raises
    ------
    TraceError
        With the file and line, if the function uses an unknown operation, if a value leaves the
        trace, as through `.item()` or `math.lgamma`, or if 9,216 bits do not resolve the result.

    Examples
    --------
    >>> def naive(x):
    ...     return np.log(1 + x)
    >>> float(naive(1e-20)), float(true_value(naive, 1e-20))
    (0.0, 1e-20)
    """
    arguments = list(map(_convert_table, inputs))
    if any(map(is_tensor, list_leaves(arguments))):
        arguments = _convert_arrays(arguments, "torch")
    resolve = partial(resolve_trace, fn, arguments, prepare=partial(_match_library, fn))
    trace = resolve(reports_divergences=False)
    outputs = evaluate_exact(trace.graph, trace.inputs)
    if trace.is_cached and any(np.isnan(output.values).any() for output in outputs):
        # The function may reject these inputs.
        trace = resolve(uses_cache=False)
        outputs = evaluate_exact(trace.graph, trace.inputs)
    return trace.unflatten(
        list(map(_convert_output, outputs, trace.graph.outputs, trace.results, strict=False))
    )


def _convert_output(exact: ExactValues, node: Node, result: object) -> object:
    if exact.is_unresolved.any():
        problem = f"the true value is still unresolved at the limit of {PRECISIONS[-1]:,} bits"
        raise UnresolvedError(problem, node.source_location)
    if not isinstance(result, np.ndarray | np.generic) and not is_tensor(result):
        return result
    values = exact.values
    if not is_float_dtype(node.dtype) and _fits_dtype(values, node.dtype):
        values = values.astype(node.dtype)
    return torch.from_numpy(values).to(result.device) if is_tensor(result) else values[()]


def _fits_dtype(values: Floats, dtype: str) -> bool:
    if dtype == "bool":
        return not np.isnan(values).any()
    return bool(((np.iinfo(dtype).min <= values) & (values < np.iinfo(dtype).max + 1)).all())


def _convert_table(value: object) -> object:
    """A pandas object, or a list of numbers, as an array."""
    is_numbers = type(value) is list and all(np.isscalar(x) for x in list_leaves(value))
    return np.asarray(value) if is_numbers or hasattr(value, "to_numpy") else value


def _convert_arrays(arguments: Sequence[object], library: Library) -> list[object]:
    def convert_leaf(leaf: object) -> Any:
        if not isinstance(leaf, np.ndarray | np.floating | float):
            return leaf
        return make_jax_array(leaf) if library == "jax" else torch.tensor(np.array(leaf))

    return map_leaves(convert_leaf, list(arguments))


def _match_library(fn: Callable[..., object], arguments: Sequence[object]) -> Sequence[object]:
    """NumPy arrays become tensors or JAX arrays if the function needs them."""
    if detect_library(arguments):
        return arguments
    try:
        library = detect_library(probe_function(fn, arguments))
    except TypeError, AttributeError:
        candidates: list[Library] = ["torch", "jax"] if "jax" in sys.modules else ["torch"]
        for candidate in candidates:
            with suppress(Exception):
                result = probe_function(fn, converted := _convert_arrays(arguments, candidate))
                if detect_library(result) in (None, candidate):
                    return converted
        raise
    return _convert_arrays(arguments, library) if library else arguments
