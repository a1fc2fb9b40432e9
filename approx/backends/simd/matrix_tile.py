"""Loads and stores between SIMD lanes and consecutive rows of a strided matrix."""

from llvmlite import ir
from numba.core import cgutils

from approx.backends.rows import SINGLE, Precision
from approx.backends.simd.lanes import Lanes

INDEX, INT32 = ir.IntType(64), ir.IntType(32)
CACHE_LINE_BYTES = 64
PREFETCH_LEAD_BYTES, COLUMN_PREFETCH_LEAD_BYTES = 1024, 256
"""Beyond the next tile: in a row-major matrix, and in each column of a column-major one."""
SINGLE_ROW_LANES = 8


class MatrixTile:
    """Emits the code that reads and writes `width` consecutive rows, one in each lane.

    A single row stands in every lane, so that the lanes can share out its columns. In a matrix of
    fewer than `width` rows, the spare lanes repeat the last row.
    """

    def __init__(
        self,
        builder: ir.IRBuilder,
        matrix: cgutils.Structure,
        width: int,
        precision: Precision,
    ) -> None:
        self.builder, self._data = builder, matrix.data
        self.row_count, self.columns = cgutils.unpack_tuple(builder, matrix.shape)
        self._row_stride, self._column_stride = cgutils.unpack_tuple(builder, matrix.strides)
        self.is_single_row = width == 1
        rows = [0] * SINGLE_ROW_LANES if self.is_single_row else range(width)
        self.floats = ir.VectorType(
            ir.FloatType() if precision == SINGLE else ir.DoubleType(), len(rows)
        )
        self._stored_type = ir.VectorType(matrix.data.type.pointee, len(rows))
        self.is_single = self._stored_type.element == ir.FloatType()
        self._itemsize = 4 if self.is_single else 8
        last_row = builder.sub(self.row_count, INDEX(1))
        self._lane_offsets = [
            builder.mul(emit_minimum(builder, INDEX(row), last_row), self._row_stride)
            for row in rows
        ]
        self._is_contiguous = builder.and_(
            builder.icmp_signed("==", self._row_stride, INDEX(self._itemsize)),
            builder.icmp_signed(">=", self.row_count, INDEX(width)),
        )

    def seek_row(self, first_row: ir.Value) -> None:
        """Move the tile. All else is the same for every tile, and is computed before the loop."""
        offset = self.builder.mul(first_row, self._row_stride)
        self._start = cgutils.pointer_add(self.builder, self._data, offset)

    def load(self, column: ir.Value) -> Lanes:
        if self.is_single_row:
            return self.gather([column] * SINGLE_ROW_LANES)
        builder, stored = self.builder, self._stored_type
        with builder.if_else(self._is_contiguous) as (contiguous, strided):
            with contiguous:
                contiguous_vector = builder.load(
                    builder.bitcast(self._get_addresses(column)[0], stored.as_pointer()), align=1
                )
                first_block = builder.block
            with strided:
                packed = self._read_addresses(self._get_addresses(column))
                second_block = builder.block
        vector = builder.phi(stored)
        vector.add_incoming(contiguous_vector, first_block)
        vector.add_incoming(packed, second_block)
        return Lanes(builder, builder.fpext(vector, self.floats))

    def store(self, column: ir.Value, lanes: Lanes) -> None:
        if self.is_single_row:
            self.scatter([column], lanes)
            return
        builder, addresses = self.builder, self._get_addresses(column)
        vector = builder.fptrunc(lanes.value, self._stored_type)
        with builder.if_else(self._is_contiguous) as (contiguous, strided):
            with contiguous:
                builder.store(
                    vector, builder.bitcast(addresses[0], vector.type.as_pointer()), align=1
                )
            with strided:
                for lane, address in enumerate(addresses):
                    builder.store(builder.extract_element(vector, INT32(lane)), address)

    def gather(self, columns: list[ir.Value]) -> Lanes:
        """Of a single row: another column in each lane."""
        vector = self._read_addresses([self._get_address(column) for column in columns])
        return Lanes(self.builder, self.builder.fpext(vector, self.floats))

    def scatter(self, columns: list[ir.Value], lanes: Lanes) -> None:
        vector = self.builder.fptrunc(lanes.value, self._stored_type)
        for lane, column in enumerate(columns):
            self.builder.store(
                self.builder.extract_element(vector, INT32(lane)), self._get_address(column)
            )

    def prefetch_next(self, column: ir.Value) -> None:
        """Interleaved rows defeat the hardware's prefetcher: fetch the next tile, bit by bit."""
        if self.is_single_row:
            return
        builder, column_bytes = self.builder, self._itemsize * self.floats.count
        by_columns = builder.icmp_signed(">", self._column_stride, INDEX(column_bytes))
        step = builder.select(by_columns, self._column_stride, INDEX(column_bytes))
        lead = builder.select(
            by_columns, INDEX(COLUMN_PREFETCH_LEAD_BYTES), INDEX(PREFETCH_LEAD_BYTES)
        )
        next_tile = builder.add(builder.mul(self._row_stride, INDEX(self.floats.count)), lead)
        offset = builder.add(next_tile, builder.mul(column, step))
        start = cgutils.pointer_add(builder, self._start, offset, cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
        prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        for_reading, into_every_cache, as_data = INT32(0), INT32(3), INT32(1)
        for line in range(0, column_bytes, CACHE_LINE_BYTES):
            address = cgutils.pointer_add(builder, start, line)
            builder.call(prefetch, [address, for_reading, into_every_cache, as_data])

    def _read_addresses(self, addresses: list[ir.Value]) -> ir.Value:
        """An array need not be aligned, as a field of a record is not."""
        numbers = [self.builder.load(address, align=1) for address in addresses]
        return pack_vector(self.builder, self._stored_type, numbers)

    def _get_address(self, column: ir.Value) -> ir.Value:
        offset = self.builder.mul(column, self._column_stride)
        return cgutils.pointer_add(self.builder, self._start, offset)

    def _get_addresses(self, column: ir.Value) -> list[ir.Value]:
        head = self._get_address(column)
        return [cgutils.pointer_add(self.builder, head, lane) for lane in self._lane_offsets]


def emit_minimum(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", left, right), left, right)


def pack_vector(
    builder: ir.IRBuilder, vector_type: ir.VectorType, numbers: list[ir.Value]
) -> ir.Value:
    vector = ir.Constant(vector_type, None)
    for lane, number in enumerate(numbers):
        vector = builder.insert_element(vector, number, INT32(lane))
    return vector
