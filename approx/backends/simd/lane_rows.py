"""`Rows` for the processor: a tile of rows at a time, one in each SIMD lane.

Vectorising across rows serves every K and every stride with one loop, and a row's result
never depends on its neighbours.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from approx.backends.calls import Call
from approx.backends.rows import DOUBLE, SINGLE
from approx.backends.simd.lanes import Lanes, Mask, Variable, broadcast_constant
from approx.backends.simd.matrix_tile import INDEX, MatrixTile, emit_minimum, pack_vector

CACHED_COLUMN_COUNT = 2048
"""Gathering a column costs a load per lane, so the first pass leaves this many on the stack."""

RUNS = {SINGLE: 4, DOUBLE: 16}
"""Terms added plainly before their subtotal joins the compensated sum."""


class LaneRows:
    """Emits the loops over the classes of a tile."""

    parallel_run_count = 1

    def __init__(self, call: Call, tile: MatrixTile, second: MatrixTile | None = None) -> None:
        self._call, self._tile, self._second, self._builder = call, tile, second, tile.builder
        self.classes = self._convert_index(tile.columns)
        self.precision, self.is_single = self.classes.precision, tile.is_single
        self._cached_alpha, self._cached_derivatives, self._cached_evidence = (
            cgutils.alloca_once(self._builder, tile.floats, size=CACHED_COLUMN_COUNT)
            for _ in range(3)
        )
        self._scale = Variable(self.make_constant(1.0))
        self._column = INDEX(0)
        self._label = None if second is None else second.load(INDEX(0))

    def make_constant(self, number: float) -> Lanes:
        return Lanes(self._builder, broadcast_constant(self._tile.floats, number))

    def align_exponent(self, x: Lanes, target: Lanes) -> tuple[Lanes, Lanes]:
        return x.align_exponent(target)

    def split_maximum(self, scale: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        minimum, top = Variable(self.make_constant(math.inf)), Variable(self.make_constant(0.0))
        self._scale.set(scale)

        def get_smaller_value(column: ir.Value) -> Sequence[Lanes]:
            alpha, running_max = self._load_and_cache(column, scale), top.get()
            minimum.set(minimum.get().clamp_max(alpha))
            top.set(running_max.clamp_min(alpha))
            return [running_max.clamp_max(alpha)]

        (rest,) = self._sum_columns(get_smaller_value)
        return minimum.get(), top.get(), rest

    def sum(self, compute_terms: Callable[[Lanes], Sequence[Lanes]]) -> Sequence[Lanes]:
        return self._sum_columns(
            lambda column: compute_terms(self._load_cached(column)), self._gather_if_wide
        )

    def get_second_input(self) -> Lanes:
        assert self._second is not None
        return self._load_column(self._second, self._column)

    def is_label(self) -> Mask:
        assert self._label is not None
        position = self._get_column_index(self._column)
        return (self._label >= position) & (position >= self._label)

    def head_derivative(self) -> Lanes:
        """Within a term: the derivative of α by its logit."""
        return Lanes(
            self._builder,
            self._builder.load(self._get_cache_address(self._cached_derivatives, self._column)),
        )

    def get_evidence(self) -> Lanes:
        slot = self._get_cache_address(
            self._cached_evidence if self._call.head else self._cached_alpha, self._column
        )
        value = Lanes(self._builder, self._builder.load(slot))
        return value if self._call.head else value - 1

    def map_into(self, target: MatrixTile, function: Callable[[Lanes], Lanes]) -> None:
        with self._iterate_runs() as (start, stop):
            self._gather_if_wide(start, stop)
            with cgutils.for_range(self._builder, stop, start) as loop:
                self._store_column(target, loop.index, function(self._load_cached(loop.index)))

    def choose_branch(
        self,
        condition: Mask,
        fast_path: Callable[[], Sequence[Lanes]],
        general_path: Callable[[], Sequence[Lanes]],
    ) -> Sequence[Lanes]:
        with self._builder.if_then(condition.any()):
            results = [Variable(value) for value in fast_path()]
        with self._builder.if_then((~condition).any()):
            for result, value in zip(results, general_path(), strict=True):
                result.set(result.get().where(condition, value))
        return [result.get() for result in results]

    def _sum_columns(
        self,
        compute_terms: Callable[[ir.Value], Sequence[Lanes]],
        before_run: Callable[[ir.Value, ir.Value], None] = lambda start, stop: None,
    ) -> Sequence[Lanes]:
        builder, zero = self._builder, self.make_constant(0.0)
        before_loop, sums = builder.block, []
        with self._iterate_runs() as (start, stop):
            before_run(start, stop)
            with cgutils.for_range(builder, stop, start) as loop:
                for term in compute_terms(loop.index):
                    # How many sums there are is only known once the loop's body is traced.
                    with builder.goto_block(before_loop):
                        run, total, error = Variable(zero), Variable(zero), Variable(zero)
                    run.set(self._add_term(run.get(), term, loop.index))
                    sums.append((run, total, error))
            for run, total, error in sums:
                for subtotal in self._get_subtotals(run.get()):
                    # Dekker's sum: inexact only if the run exceeds the total, which then doubles.
                    updated = total.get() + subtotal
                    error.set(error.get() + (total.get() - updated + subtotal))
                    total.set(updated)
                run.set(zero)
        # An infinite sum has a meaningless error.
        return [
            (total.get() + error.get()).where(abs(error.get()) < math.inf, total.get())
            for _, total, error in sums
        ]

    @contextmanager
    def _iterate_runs(self) -> Iterator[tuple[ir.Value, ir.Value]]:
        builder, columns = self._builder, self._tile.columns
        run = RUNS[self.precision]
        step = INDEX(run * self.parallel_run_count)
        with cgutils.for_range_slice(builder, INDEX(0), columns, step) as (start, _):
            yield start, emit_minimum(builder, builder.add(start, INDEX(run)), columns)

    def _load_and_cache(self, column: ir.Value, scale: Lanes) -> Lanes:
        alpha, derivative, evidence = self._call.apply_head(
            self, self._load_column(self._tile, column)
        )
        alpha *= scale
        self._builder.store(alpha.value, self._get_cache_address(self._cached_alpha, column))
        if self._call.head:
            self._builder.store(
                derivative.value, self._get_cache_address(self._cached_derivatives, column)
            )
            self._builder.store(
                evidence.value, self._get_cache_address(self._cached_evidence, column)
            )
        return alpha

    def _gather_if_wide(self, start: ir.Value, stop: ir.Value) -> None:
        builder = self._builder
        is_wide = builder.icmp_signed(">", self._tile.columns, INDEX(CACHED_COLUMN_COUNT))
        with builder.if_then(is_wide), cgutils.for_range(builder, stop, start) as loop:
            self._load_and_cache(loop.index, self._scale.get())

    def _load_cached(self, column: ir.Value) -> Lanes:
        self._column = column
        self._tile.prefetch_next(column)
        return Lanes(
            self._builder, self._builder.load(self._get_cache_address(self._cached_alpha, column))
        )

    def _get_cache_address(self, cache: ir.Value, column: ir.Value) -> ir.Value:
        return self._builder.gep(cache, [self._builder.urem(column, INDEX(CACHED_COLUMN_COUNT))])

    def _load_column(self, tile: MatrixTile, column: ir.Value) -> Lanes:
        return tile.load(column)

    def _store_column(self, tile: MatrixTile, column: ir.Value, lanes: Lanes) -> None:
        tile.store(column, lanes)

    def _get_column_index(self, column: ir.Value) -> Lanes:
        return self._convert_index(column)

    def _add_term(self, run: Lanes, term: Lanes, column: ir.Value) -> Lanes:
        return run + term

    def _get_subtotals(self, run: Lanes) -> list[Lanes]:
        return [run]

    def _convert_index(self, index: ir.Value) -> Lanes:
        floats = self._tile.floats
        number = self._builder.sitofp(index, floats.element)
        return Lanes(self._builder, pack_vector(self._builder, floats, [number] * floats.count))
