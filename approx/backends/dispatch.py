"""Evaluate a call: validate the arguments, choose the backend, and run it."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import torch

from approx.backends.arguments import get_shared_index, prepare_inputs, resolve_class_axis
from approx.backends.calls import Call
from approx.backends.containers import Options
from approx.backends.conversion import is_dask_array, is_tensor
from approx.backends.simd import arrays
from approx.backends.trace_hook import trace_hook
from approx.backends.validation import as_real_array, is_instance
lazy from approx.backends.torch import tensors


def evaluate_alpha(
    call: Call, alpha: ArrayLike, axis: int, options: Options
) -> Sequence[Any] | NDArray[Any]:
    """`evaluate` for α alone, with a fast path for a small array and default options."""
    results = None
    if type(alpha) is np.ndarray and axis == -1 and not (options or trace_hook.handler):
        results = arrays.evaluate_small_input(call, alpha)
    return evaluate(call, alpha, axis, **options) if results is None else results


def evaluate(
    call: Call,
    alpha: ArrayLike,
    axis: int = -1,
    second: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    *,
    head: str | None = None,
    dim: int | None = None,
    workers: int | None = None,
) -> Sequence[Any] | NDArray[Any]:
    """Return the call's results, with the class axis removed.

    A `second` input broadcasts to the shape of α, and `labels` has that of the results.
    """
    axis, call = resolve_class_axis(axis, dim), call._replace(head=head) if head else call
    thread_count = arrays.resolve_worker_count(workers)
    is_frame = is_instance(alpha, "pandas", "DataFrame")
    index = get_shared_index(alpha, axis, second, labels) if is_frame else None
    results = _run_backend(call, prepare_inputs(alpha, axis, second, labels), thread_count)
    if not is_frame:
        return results
    return [
        sys.modules["pandas"].Series(values, index, name=option.partition(":")[0], copy=False)
        for option, values in zip(call.options, results, strict=True)
    ]


def _run_backend(
    call: Call, inputs: Sequence[Any], thread_count: int
) -> Sequence[Any] | NDArray[Any]:
    if is_dask_array(inputs[0]):
        return _evaluate_lazily(call, inputs)
    backend = tensors if is_tensor(inputs[0]) else arrays
    is_compiling = backend is not arrays and torch.compiler.is_compiling()
    if is_compiling or not trace_hook.handler:
        return backend.compute_values(call, inputs, thread_count)
    return trace_hook.handler(
        call, lambda *x: list(backend.compute_values(call, x, thread_count)), inputs
    )


def _evaluate_lazily(call: Call, inputs: Sequence[Any]) -> list[Any]:
    """Dask has a thread pool, so each chunk gets one thread."""
    first = inputs[0].rechunk({-1: -1})
    rest = [x.rechunk((*first.chunks[:-1], -1)) for x in inputs[1:]]
    meta = np.empty((0,) * first.ndim, arrays.get_working_dtype(first.dtype))
    chunks = (*first.chunks[:-1], (len(call.options),))
    stacked = first.map_blocks(partial(_evaluate_chunk, call), *rest, chunks=chunks, meta=meta)
    return [stacked[..., index] for index in range(len(call.options))]


def _evaluate_chunk(call: Call, *inputs: NDArray[Any]) -> NDArray[Any]:
    return np.moveaxis(arrays.compute_values(call, list(map(as_real_array, inputs)), 1), 0, -1)
