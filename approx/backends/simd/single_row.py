"""`Rows` for a single row, whose runs of columns lie side by side in the SIMD lanes.

Each run is added up as in a batch, and the runs join in the same order, so the row gets the same
bits either way. What is one number for the row stands in every lane.
"""

import math
from collections.abc import Sequence
from functools import reduce

from llvmlite import ir
from numba.core import cgutils

from approx.backends.simd.lane_rows import RUNS, LaneRows
from approx.backends.simd.lanes import Lanes, Mask, Variable
from approx.backends.simd.matrix_tile import (
    INDEX,
    SINGLE_ROW_LANES,
    MatrixTile,
    emit_minimum,
    pack_vector,
)

INDICES = ir.VectorType(INDEX, SINGLE_ROW_LANES)


class SingleRowLanes(LaneRows):
    """A `column` here is that of the first lane, and each further lane is one run ahead."""

    parallel_run_count = SINGLE_ROW_LANES

    def split_maximum(self, scale: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        minimum, top, running_max = (Variable(self.make_constant(x)) for x in (math.inf, 0.0, 0.0))
        lanes = Lanes(self._builder, self._tile.floats(list(map(float, range(SINGLE_ROW_LANES)))))
        self._scale.set(scale)

        def find_running_maxima(start: ir.Value, stop: ir.Value) -> None:
            """A run starts from the largest α of all the runs before it."""
            peaks = Variable(self.make_constant(0.0))
            with cgutils.for_range(self._builder, stop, start) as loop:
                alpha = self._load_and_cache(loop.index, scale)
                minimum.set(minimum.get().clamp_max(alpha))
                peaks.set(peaks.get().clamp_min(alpha))
            for lane, peak in enumerate(peaks.get().broadcast_each_lane()):
                running_max.set(top.get().where(lanes >= lane, running_max.get()))
                top.set(top.get().clamp_min(peak))

        def get_smaller_value(column: ir.Value) -> Sequence[Lanes]:
            alpha, previous_max = self._load_cached(column), running_max.get()
            running_max.set(previous_max.clamp_min(alpha))
            return [previous_max.clamp_max(alpha)]

        (rest,) = self._sum_columns(get_smaller_value, find_running_maxima)
        return reduce(Lanes.clamp_max, minimum.get().broadcast_each_lane()), top.get(), rest

    def _load_column(self, tile: MatrixTile, column: ir.Value) -> Lanes:
        return tile.gather(self._get_lane_columns(column))

    def _store_column(self, tile: MatrixTile, column: ir.Value, lanes: Lanes) -> None:
        tile.scatter(self._get_lane_columns(column), lanes)

    def _get_column_index(self, column: ir.Value) -> Lanes:
        indices = pack_vector(self._builder, INDICES, self._get_lane_columns(column))
        return Lanes(self._builder, self._builder.sitofp(indices, self._tile.floats))

    def _add_term(self, run: Lanes, term: Lanes, column: ir.Value) -> Lanes:
        left = [self._builder.sub(self._tile.columns, column)] * SINGLE_ROW_LANES
        is_within = self._builder.icmp_signed(
            "<", INDICES(self._lane_offsets), pack_vector(self._builder, INDICES, left)
        )
        return (run + term).where(Mask(self._builder, is_within), run)

    def _get_subtotals(self, run: Lanes) -> list[Lanes]:
        return run.broadcast_each_lane()

    def _get_lane_columns(self, column: ir.Value) -> list[ir.Value]:
        """Lanes past the end repeat the last column, which only a sum would notice."""
        builder = self._builder
        last = builder.sub(self._tile.columns, INDEX(1))
        columns = [builder.add(column, INDEX(lead)) for lead in self._lane_offsets]
        return [emit_minimum(builder, x, last) for x in columns]

    @property
    def _lane_offsets(self) -> list[int]:
        return [lane * RUNS[self.precision] for lane in range(SINGLE_ROW_LANES)]
