"""Where on a grid an approximation meets a tolerance."""

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from analysis.remainder.error_maps import Axes
from analysis.remainder.grids import ShapeArgument, compute_grid, resolve_axes, split_grid
from analysis.remainder.pairs import Formula, Pair
from analysis.remainder.shapes import Shape

LIMIT_ALPHA = 1e60
"""Here T/I equals its limit in float64."""
MAX_LISTED_INTERVALS = 3


def tolerance_region(
    shape: ShapeArgument = None,
    tolerance: float = 0.05,
    *,
    approximation: Formula = "taylor_bald",
    exact: Formula = "bald",
    order: int = 2,
    **axes: ArrayLike,
) -> pd.DataFrame:
    r"""Find where the relative error is within `tolerance`, along each line of a grid.

    Parameters
    ----------
    tolerance
        The largest acceptable relative error.
    shape, approximation, exact, order, **axes
        As in `grid`. The lines run along `alpha_0` or, if that is no axis, along the last axis.

    Returns
    -------
    DataFrame
        For each value of the other axes: `share_met` of the line's points; `first_met` and
        `last_met`, their least and greatest α₀; `met_from`, the α₀ from which it always holds,
        or NaN; `limit_error`, the error as α₀ → ∞; and a `verdict` as a sentence. For functions
        of named parameters, the last axis that varies replaces α₀, and the two columns about
        the limit are omitted.

    Examples
    --------
    >>> region = tolerance_region("peak", 0.05, classes=10, floor=[1, 10])
    >>> print(*region.verdict, sep="\n")
    no alpha_0 is large enough: the error tends to 18.3%
    met from alpha_0 = 100
    """
    pair = Pair.from_formulas(approximation, exact, order)
    chunks = generate_regions(pair, *resolve_axes(pair, shape, axes), tolerance)
    return concatenate_regions(region for _, region in chunks)


def generate_regions(
    pair: Pair, shape: Shape | None, axes: Axes, tolerance: float
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Yield the grid in chunks of complete lines, each with the region of its lines."""
    if not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be a positive fraction, such as 0.05; got {tolerance}")
    line_axis = choose_line_axis(shape, axes)
    keys = [name for name in axes if name != line_axis]
    for chunk in split_grid(shape, axes, line_axis):
        table = compute_grid(pair, shape, chunk)
        if shape is None:
            region = _find_intervals(table, keys, line_axis, tolerance)
        else:
            limits = compute_grid(pair, shape, chunk | {line_axis: np.array([LIMIT_ALPHA])})
            region = _find_thresholds(table, limits, keys or ["classes"], tolerance)
        counts = _group_by_line(table.relative_error.isna(), table, region.index.names).sum()
        region["verdict"] += [f"; {count} points are unreliable" * (count > 0) for count in counts]
        yield table, region


def choose_line_axis(shape: Shape | None, axes: Axes) -> str:
    """Return `alpha_0` or else the last axis; with no shape, the last axis that varies."""
    if shape is None:
        return max(reversed(axes), key=lambda name: len(axes[name]) > 1)
    return "alpha_0" if "alpha_0" in axes else list(axes)[-1]


def concatenate_regions(regions: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Join the regions of a grid's chunks, sorted by the other axes."""
    region = pd.concat(regions).sort_index()
    # An axis that repeats a value may have it in two chunks.
    return region[~region.index.duplicated()].reset_index(drop=region.index.names == [None])


def _group_by_line(values: pd.Series[Any], table: pd.DataFrame, keys: Iterable[Hashable]) -> Any:
    """Group by line. A grid with no other axis is one line."""
    return values.groupby([table[key] for key in keys if key] or np.zeros(len(table)))


def _summarise_lines(
    table: pd.DataFrame, keys: list[str], line_axis: str, tolerance: float
) -> pd.DataFrame:
    is_met = table.relative_error <= tolerance
    met = _group_by_line(table[line_axis].where(is_met), table, keys)
    share = _group_by_line(is_met, table, keys).mean()
    return pd.DataFrame({"share_met": share, "first_met": met.min(), "last_met": met.max()})


def _find_intervals(
    table: pd.DataFrame, keys: list[str], line_axis: str, tolerance: float
) -> pd.DataFrame:
    def format_intervals(errors: pd.Series[float]) -> str:
        positions = table[line_axis].to_numpy()[errors.index]
        order = positions.argsort()
        changes = np.diff(errors.to_numpy()[order] <= tolerance, prepend=False, append=False)
        bounds = positions[order][np.flatnonzero(changes).reshape(-1, 2) - np.arange(2)]
        if len(bounds) > MAX_LISTED_INTERVALS:
            return f"met in {len(bounds)} separate intervals of {line_axis}"
        intervals = [" to ".join(f"{x:.4g}" for x in np.unique(ends)) for ends in bounds]
        return f"met for {line_axis} = {' and '.join(intervals)}" if intervals else "not met"

    region = _summarise_lines(table, keys, line_axis, tolerance)
    return region.assign(
        verdict=_group_by_line(table.relative_error, table, keys).agg(format_intervals)
    )


def _find_thresholds(
    table: pd.DataFrame, limits: pd.DataFrame, keys: list[str], tolerance: float
) -> pd.DataFrame:
    region, errors = _summarise_lines(table, keys, "alpha_0", tolerance), table.relative_error
    last_failure = _group_by_line(table.alpha_0.where(errors > tolerance, -np.inf), table, keys)
    is_final = (errors <= tolerance) & (table.alpha_0 > last_failure.transform("max"))
    region["met_from"] = _group_by_line(table.alpha_0.where(is_final), table, keys).min()
    region["limit_error"] = limits.groupby(keys).relative_error.first()
    region["met_from"] = region.met_from.where(region.limit_error <= tolerance)
    region["verdict"] = [_format_verdict(line, tolerance) for line in region.itertuples()]
    return region


def _format_verdict(line: Any, tolerance: float) -> str:
    interval = f"between {line.first_met:.4g} and {line.last_met:.4g}"
    if math.isnan(line.limit_error):
        met = f"met {interval}" if line.share_met else "not met"
        return f"{met} on this grid; the limit has no reliable value"
    if line.limit_error > tolerance:
        verdict = f"no alpha_0 is large enough: the error tends to {line.limit_error:.1%}"
    elif math.isnan(line.met_from):
        verdict = "met permanently only beyond this grid"
    else:
        return f"met from alpha_0 = {line.met_from:.4g}"
    return verdict + f"; met temporarily {interval}" * (line.share_met > 0)
