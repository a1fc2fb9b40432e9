"""Kernels for a function of a few numbers, with one point in each lane, and loops over tables."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import numpy as np
from numba.core import cgutils

from approx.backends.rows import DOUBLE
from approx.backends.simd.kernels import Kernel, KernelLayout, compile_row_loop
from approx.backends.simd.lanes import Lanes, Mask, broadcast_constant
from approx.backends.simd.matrix_tile import INDEX, MatrixTile, pack_vector
from approx.backends.validation import Floats

WIDTH = 16


class Points:
    """As much of `Rows` as the elementary functions need, and loops."""

    precision = DOUBLE

    def __init__(self, tile: MatrixTile) -> None:
        self._builder, self._floats = tile.builder, tile.floats

    def make_constant(self, number: float) -> Lanes:
        return Lanes(self._builder, broadcast_constant(self._floats, number))

    def align_exponent(self, x: Lanes, target: Lanes) -> tuple[Lanes, Lanes]:
        return x.align_exponent(target)

    def branch_if_any(self, condition: Mask) -> AbstractContextManager[object]:
        return self._builder.if_then(condition.any())

    @contextmanager
    def iterate_rows(self, table: Floats) -> Iterator[Callable[[int], Lanes]]:
        """Loop over the table's rows, and yield the reader of a column, the same in every lane."""
        builder, module = self._builder, self._builder.module
        content = cgutils.make_bytearray(table.tobytes())
        data = cgutils.global_constant(module, module.get_unique_name("table"), content)
        data.align = table.itemsize
        numbers = builder.bitcast(data, self._floats.element.as_pointer())
        with cgutils.for_range(builder, INDEX(len(table))) as loop:
            start = builder.mul(loop.index, INDEX(table.shape[1]))

            def read_column(column: int) -> Lanes:
                number = builder.load(builder.gep(numbers, [builder.add(start, INDEX(column))]))
                return Lanes(builder, pack_vector(builder, self._floats, [number] * WIDTH))

            yield read_column


def evaluate_pointwise(
    function: Callable[..., Sequence[Lanes]], outputs: int, *inputs: Floats
) -> Floats:
    """`function(points, *lanes)` for flat inputs, with its results stacked on a first axis."""
    count = len(inputs[0])
    columns = np.zeros((len(inputs) + outputs, max(count, WIDTH)))
    for column, values in zip(columns, inputs, strict=False):
        column[:count] = values
    _compile_kernel(function, len(inputs)).entry_point((columns.T,))
    return columns[len(inputs) :, :count]


@cache
def _compile_kernel(function: Callable[..., Sequence[Lanes]], inputs: int) -> Kernel:
    def emit_tile(tile: MatrixTile) -> Mask:
        results = function(points := Points(tile), *(tile.load(INDEX(i)) for i in range(inputs)))
        for column, result in enumerate(results, inputs):
            tile.store(INDEX(column), result)
        return points.make_constant(1) > 0

    layout = KernelLayout(np.dtype(np.float64), 1, DOUBLE, WIDTH)
    return compile_row_loop(emit_tile, layout, f"{function.__module__}.{function.__name__}")
