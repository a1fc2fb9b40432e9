"""Run a kernel over a NumPy array of any shape, layout and dtype, on several threads."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from approx.backends.calls import Call
from approx.backends.rows import DOUBLE, SINGLE, Precision
from approx.backends.simd.kernels import (
    Kernel,
    KernelLayout,
    Matrices,
    compile_gradient_kernel,
    compile_value_kernel,
)
from approx.backends.threads import CORES, map_in_threads
from approx.backends.validation import unravel_row_index

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

TILE_BITS = 1024
"""Two AVX-512 registers, so that each hides the other's latency. LLVM splits them as needed."""
MAX_TILE_WIDTH = TILE_BITS // SINGLE.bits
MIN_TILE_ROWS, MAX_SHORT_ROW_LENGTH = 10, 32

# Sizes in elements. Less work than this does not repay starting a thread.
MIN_ELEMENTS_PER_WORKER = 1 << 19
# Pieces that need converting stay in cache; others are as large as lets Ctrl-C through.
COPIED_CHUNK_SIZE, DIRECT_CHUNK_SIZE = 1 << 16, 1 << 23


def get_working_dtype(dtype: np.dtype[np.number]) -> np.dtype[np.number]:
    return FLOAT32 if dtype.type is np.float32 else FLOAT64


def resolve_worker_count(workers: int | None) -> int:
    """Read `workers` as SciPy does: negative counts wrap round from the number of cores."""
    if workers is None:
        return CORES
    count = operator.index(workers)
    if count == 0 or count < -CORES:
        raise ValueError(f"workers must be positive, or from -{CORES} to -1; got {workers}")
    return count if count > 0 else CORES + 1 + count


def compute_values(
    call: Call, inputs: Sequence[NDArray[np.number]], workers: int
) -> NDArray[np.number]:
    """Return the results for classes on the last axis, stacked on a new first axis."""
    alpha, outputs = inputs[0], len(call.options)
    if len(inputs) == 1 and (results := evaluate_small_input(call, alpha)) is not None:
        return results
    results = np.empty((outputs, *alpha.shape[:-1]), get_working_dtype(alpha.dtype))
    run_over_rows(
        call, partial(compile_value_kernel, call), inputs, results.reshape(outputs, -1).T, workers
    )
    return results


def evaluate_small_input(call: Call, alpha: NDArray[np.number]) -> NDArray[np.number] | None:
    """`compute_values` for a row or a small matrix of valid floats, and None for all else.

    For these, the general route would take longer than the kernel.
    """
    if alpha.ndim == 1 and len(alpha) > 1:
        if (kernel := _get_small_input_kernel(call, dtype := alpha.dtype, True)) is None:
            return None
        results = np.empty(len(call.options), dtype)
        return None if kernel((alpha[None], results[None])) else results
    if alpha.ndim == 2 and alpha.shape[1] > 1 and alpha.size < COPIED_CHUNK_SIZE:
        if (kernel := _get_small_input_kernel(call, alpha.dtype, is_row_wise(alpha))) is None:
            return None
        results = np.empty((len(call.options), len(alpha)), alpha.dtype)
        return None if kernel((alpha, results.T)) else results
    return None


@cache
def _get_small_input_kernel(
    call: Call, dtype: np.dtype[np.number], row_wise: bool
) -> Callable[[Matrices], bool] | None:
    if dtype not in (FLOAT32, FLOAT64):
        return None
    return compile_value_kernel(call, choose_layout(call, dtype, 2, row_wise)).entry_point


def is_row_wise(matrix: NDArray[np.number]) -> bool:
    """Whether to spread each row over the lanes, which gives the same results as a tile of rows.

    A few short rows leave most of a tile unused, but that costs less than compiling another kernel.
    """
    return len(matrix) < MIN_TILE_ROWS and matrix.shape[1] > MAX_SHORT_ROW_LENGTH


def choose_layout(
    call: Call, dtype: np.dtype[np.number], matrix_count: int, row_wise: bool
) -> KernelLayout:
    precision = _choose_precision(call, dtype)
    return KernelLayout(dtype, matrix_count, precision, _choose_tile_width(row_wise, precision))


def _choose_precision(call: Call, dtype: np.dtype[np.number]) -> Precision:
    return SINGLE if dtype == FLOAT32 and call.family.supports_float32 else DOUBLE


def _choose_tile_width(row_wise: bool, precision: Precision) -> int:
    return 1 if row_wise else TILE_BITS // precision.bits


def compute_gradient(
    call: Call,
    input_index: int,
    gradient_limit: float,
    inputs: Sequence[NDArray[np.number]],
    workers: int,
) -> NDArray[np.number]:
    """The gradient with respect to one input. The last of `inputs` has the results' weights."""
    results = np.empty(inputs[0].shape, inputs[0].dtype)
    get_kernel = partial(compile_gradient_kernel, call, input_index, gradient_limit)
    run_over_rows(call, get_kernel, inputs, results.reshape(-1, results.shape[-1]), workers)
    return results


def run_over_rows(
    call: Call,
    get_kernel: Callable[[KernelLayout], Kernel],
    inputs: Sequence[NDArray[np.number]],
    results: NDArray[np.number],
    workers: int,
) -> None:
    """Call the kernel on pieces of the first input, each with the matching rows of the others."""
    alpha, dtype = inputs[0], results.dtype
    classes, batch_shape = alpha.shape[-1], alpha.shape[:-1]
    others = [_as_matrix(x, dtype) for x in inputs[1:]] + [results]
    precision = _choose_precision(call, dtype)
    is_direct = alpha.dtype == dtype and (alpha.ndim == 2 or alpha.flags.c_contiguous)
    if is_direct or alpha.ndim == 1:
        alpha = alpha.reshape(-1, classes)

    def run_kernel(start: int, matrices: Matrices) -> None:
        if (row := fill_and_find_invalid(get_kernel, matrices, precision)) is not None:
            call.family.raise_row_error(
                unravel_row_index(start + row, batch_shape), call.head, [x[row] for x in matrices]
            )

    def run_chunk(chunk: tuple[int, NDArray[np.number]]) -> None:
        start, block = chunk
        rows = _as_matrix(block, dtype)
        run_kernel(start, (rows, *(matrix[start : start + len(rows)] for matrix in others)))

    if is_direct and alpha.size < MIN_ELEMENTS_PER_WORKER:
        run_kernel(0, (alpha, *others))
        return
    workers = max(1, min(workers, alpha.size // MIN_ELEMENTS_PER_WORKER))
    chunk_size = min(DIRECT_CHUNK_SIZE, alpha.size / workers) if is_direct else COPIED_CHUNK_SIZE
    chunks = split_rows(alpha, 0, math.ceil(chunk_size / classes / MAX_TILE_WIDTH) * MAX_TILE_WIDTH)
    map_in_threads(run_chunk, chunks, workers)


def _as_matrix(array: NDArray[np.number], dtype: np.dtype[np.number]) -> NDArray[np.number]:
    return array.reshape(-1, array.shape[-1]).astype(dtype, copy=False)


def fill_and_find_invalid(
    get_kernel: Callable[[KernelLayout], Kernel], matrices: Matrices, precision: Precision
) -> int | None:
    """Fill the last matrix. Rows outside the range of float32 are recomputed in float64."""
    results = matrices[-1]
    width = _choose_tile_width(is_row_wise(matrices[0]), precision)
    kernel = get_kernel(KernelLayout(results.dtype, len(matrices), precision, width))
    if not kernel.entry_point(matrices):
        return None
    failed = np.flatnonzero(np.isnan(results[:, 0]))
    if precision == DOUBLE:
        return int(failed[0])
    retried = tuple(matrix[failed] for matrix in matrices)
    row = fill_and_find_invalid(get_kernel, retried, DOUBLE)
    results[failed] = retried[-1]
    return None if row is None else int(failed[row])


def split_rows(
    alpha: NDArray[np.number], start: int, limit: int
) -> Iterator[tuple[int, NDArray[np.number]]]:
    """Yield views of at most `limit` consecutive rows, each with its first row's flat position."""
    if alpha.size == 0:
        return
    rows_per_item = math.prod(alpha.shape[1:-1])
    if rows_per_item > limit:
        for index, item in enumerate(alpha):
            yield from split_rows(item, start + index * rows_per_item, limit)
    else:
        step = limit // rows_per_item
        for index in range(0, len(alpha), step):
            yield start + index * rows_per_item, alpha[index : index + step]
