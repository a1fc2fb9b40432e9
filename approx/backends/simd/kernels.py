"""Compile formulas to Numba kernels, each on first use.

Kernels are serial and release the GIL. Numba's own thread pools are avoided: one kills forked
children and resets torch's thread count, the other is not thread-safe.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, Protocol

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numpy.typing import NDArray

from approx.backends.calls import Call, clamp_gradient_at_zero
from approx.backends.compiling import compile_function
from approx.backends.rows import SINGLE, Condition, Precision, Real, Rows
from approx.backends.simd.compiler import VectorCodeCompiler
from approx.backends.simd.lane_rows import LaneRows
from approx.backends.simd.lanes import Mask
from approx.backends.simd.matrix_tile import INDEX, MatrixTile, emit_minimum
from approx.backends.simd.single_row import SingleRowLanes

type ClassFormula = Callable[[Rows], tuple[Condition, Callable[[Real], Real]]]
type Matrices = tuple[NDArray[np.number], ...]


class Kernel(Protocol):
    def entry_point(self, matrices: Matrices, /) -> bool:
        """Fills the last matrix, with NaN for an invalid row, and returns whether there was one.

        The matrices must have the kernel's dtype, and the same number of rows.
        """


class KernelLayout(NamedTuple):
    """How a kernel's matrices are stored, how many there are, and how it computes."""

    dtype: np.dtype[np.number]
    matrices: int
    precision: Precision
    width: int


@cache
def compile_value_kernel(call: Call, layout: KernelLayout) -> Kernel:
    """A kernel of (*inputs, results), which all have one row per sample."""

    def emit_tile(*tiles: MatrixTile) -> Mask:
        valid, values = call.family.formula(_create_rows(call, *tiles[:-1]), *call.options)
        for column, value in enumerate(values):
            tiles[-1].store(INDEX(column), value.where(valid, math.nan))
        return valid

    return compile_row_loop(emit_tile, layout, f"{call}")


@cache
def compile_gradient_kernel(
    call: Call, input_index: int, gradient_limit: float, layout: KernelLayout
) -> Kernel:
    """A kernel of (*inputs, weights, derivatives), with a column of weights for each option."""

    def emit_tile(*tiles: MatrixTile) -> Mask:
        *inputs, weights, gradients = tiles
        rows = _create_rows(call, *inputs)
        by_name = {name: weights.load(INDEX(column)) for column, name in enumerate(call.options)}
        valid, compute_gradient = call.family.gradients[input_index](rows, by_name)

        def compute_input_gradient(alpha: Real) -> Real:
            value = (
                compute_gradient(alpha)
                if layout.precision == SINGLE
                else clamp_gradient_at_zero(compute_gradient(alpha), alpha, gradient_limit)
            )
            return (
                value * rows.head_derivative() if call.head and input_index == 0 else value
            ).where(valid, math.nan)

        rows.map_into(gradients, compute_input_gradient)
        return valid

    return compile_row_loop(emit_tile, layout, f"{call}{input_index} {gradient_limit}")


@cache
def compile_map_kernel(call: Call, function: ClassFormula, layout: KernelLayout) -> Kernel:
    """A kernel of (input, results), for a function of `Rows` that gives a result for each class."""

    def emit_tile(source: MatrixTile, results: MatrixTile) -> Mask:
        valid, compute_class_value = function(rows := _create_rows(call, source))
        rows.map_into(results, lambda alpha: compute_class_value(alpha).where(valid, math.nan))
        return valid

    return compile_row_loop(emit_tile, layout, f"{call}{function.__module__}.{function.__name__}")


def _create_rows(call: Call, *inputs: MatrixTile) -> LaneRows:
    return (SingleRowLanes if inputs[0].is_single_row else LaneRows)(call, *inputs)


def compile_row_loop(emit_tile: Callable[..., Mask], layout: KernelLayout, variant: str) -> Kernel:
    """Loop over tiles; `emit_tile` writes the code for one, and says which rows are valid.

    `variant` must name all that `emit_tile` captures.
    """
    # Arrays of any layout convert to this type, so one kernel serves them all.
    matrix, width = types.Array(numba.from_dtype(layout.dtype), 2, "A", readonly=True), layout.width

    def generate_code(
        context: BaseContext,
        builder: ir.IRBuilder,
        _signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        arrays = [
            context.make_array(matrix)(context, builder, array)
            for array in cgutils.unpack_tuple(builder, arguments[0])
        ]
        tiles = [MatrixTile(builder, array, width, layout.precision) for array in arrays]
        row_count = tiles[0].row_count
        last_tile = builder.sub(row_count, emit_minimum(builder, row_count, INDEX(width)))
        has_failed = cgutils.alloca_once_value(builder, cgutils.false_bit)
        with cgutils.for_range_slice(builder, INDEX(0), row_count, INDEX(width)) as (start, _):
            for tile in tiles:
                # The last tile overlaps its neighbour, so that the end needs no code of its own.
                tile.seek_row(emit_minimum(builder, start, last_tile))
            has_invalid_row = (~emit_tile(*tiles)).any()
            builder.store(builder.or_(builder.load(has_failed), has_invalid_row), has_failed)
        return builder.load(has_failed)

    @intrinsic  # type: ignore[untyped-decorator]
    def process_tiles(
        _context: object, arrays: types.Type
    ) -> tuple[Signature, Callable[..., ir.Value]]:
        return types.boolean(arrays), generate_code

    def run_over_rows(arrays: Matrices) -> bool:
        return process_tiles(arrays)

    return compile_function(
        run_over_rows,
        (types.UniTuple(matrix, layout.matrices),),
        f"{emit_tile.__qualname__}{variant}{layout}",
        pipeline_class=VectorCodeCompiler,
    )
