"""The first pass over a row of α: its total, its validity and its guard against overflow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from approx.backends.rows import SINGLE, Condition, Real, Rows

# Rows whose α₀ lies outside these are scaled by a power of two, so that neither it nor 1/α₀
# overflows. In that range each score is constant, or proportional to α₀ or to 1/α₀.
MIN_UNSCALED_TOTAL, UPSCALE_FACTOR = 2.0**-500, 2.0**400
MAX_UNSCALED_TOTAL, DOWNSCALE_FACTOR = 2.0**1020, 2.0**-64
SINGLE_RANGE, NARROW_SINGLE_RANGE = 1e15, 1e9
"""Within this factor of 1, float32 can hold a product of two numbers, or of four."""


class Concentration(NamedTuple):
    """`total` is the sum of scale·α, and `rest` that sum without the largest class.

    `scale` is 1 except near overflow and underflow.
    """

    scale: Real
    minimum: Real
    rest: Real
    total: Real
    valid: Condition

    def sum_other_classes(self, alpha: Real) -> Real:
        """δ = α₀ − α. A class that has most of α₀ could cancel it, so its δ is `rest`."""
        return self.rest.where(alpha > self.rest, self.total - alpha)

    def is_valid_within(self, rows: Rows, magnitude_limit: float) -> Condition:
        """For formulas that float32 computes only if every α is within this factor of 1."""
        if rows.precision != SINGLE:
            return self.valid
        return self.valid & (self.minimum > 1 / magnitude_limit) & (self.total < magnitude_limit)


def summarize_row(rows: Rows) -> Concentration:
    one = rows.make_constant(1.0)
    minimum, maximum, rest = rows.split_maximum(one)
    return _build_concentration(rows, one, minimum, rest, maximum + rest)


def summarize_scaled_row(rows: Rows) -> Concentration:
    row = summarize_row(rows)
    if rows.precision == SINGLE:
        return row

    def rescale_row() -> Sequence[Real]:
        scale = row.scale.where(row.total < MAX_UNSCALED_TOTAL, DOWNSCALE_FACTOR)
        scale = scale.where(row.total > MIN_UNSCALED_TOTAL, UPSCALE_FACTOR)
        _, maximum, rest = rows.split_maximum(scale)
        return scale, rest, maximum + rest

    is_in_range = (row.total > MIN_UNSCALED_TOTAL) & (row.total < MAX_UNSCALED_TOTAL)
    scale, rest, total = rows.choose_branch(
        is_in_range, lambda: (row.scale, row.rest, row.total), rescale_row
    )
    return _build_concentration(rows, scale, row.minimum, rest, total)


def _build_concentration(
    rows: Rows, scale: Real, minimum: Real, rest: Real, total: Real
) -> Concentration:
    # A NaN reaches the total, and fails any comparison.
    if rows.precision == SINGLE:
        is_in_range = (rest > 1 / SINGLE_RANGE) & (total < SINGLE_RANGE)
    else:
        is_in_range = (total > 0) & (total < math.inf)
    return Concentration(scale, minimum, rest, total, (minimum >= 0) & is_in_range)
