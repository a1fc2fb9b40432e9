"""An approximation's error on the product of named axes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from analysis.remainder.pairs import Comparison, Formula, Pair, PairLabels, concatenate_comparisons
from approx.backends.threads import split_range

MAX_POINTS, BLOCK_POINTS = 20_000_000, 1 << 18
RESULT_COLUMNS = ("exact", "approximation", "remainder", "relative_error")

type Axes = dict[str, NDArray[Any]]


def map_error(approximation: Formula, exact: Formula, **axes: ArrayLike) -> pd.DataFrame:
    """Evaluate an approximation and its exact quantity on every combination of the axes.

    Parameters
    ----------
    approximation, exact
        Each a vectorised NumPy or torch function, an `expectation`, an `expand`, or a name in
        `approx.logistic` such as `"logistic.bald"`. Each receives the axes by keyword. A function
        is evaluated in exact arithmetic if it can be traced.
    **axes
        The values of each parameter.

    Returns
    -------
    DataFrame
        The axes, `exact`, `approximation`, `remainder` (approximation − exact) and
        `relative_error` (`abs(remainder / exact)`). The last two are NaN where a function is
        undefined or numerically unreliable.

    Examples
    --------
    >>> table = map_error("logistic.moderated", "logistic.predictive", mean=[-4, 2], variance=4)
    >>> table.round(3)
       mean  variance  exact  approximation  remainder  relative_error
    0  -4.0       4.0  0.068          0.076      0.009           0.126
    1   2.0       4.0  0.775          0.777      0.002           0.002
    """
    return compute_error_map(Pair.from_formulas(approximation, exact), parse_axes(axes))


def compute_error_map(pair: Pair, axes: Axes) -> pd.DataFrame:
    """As `map_error`, for a resolved pair and validated axes."""
    points = {name: values.ravel() for name, values in build_mesh(axes).items()}
    blocks = [
        pair.compare_arguments([values[block] for values in points.values()], list(points))
        for block in split_range(math.prod(map(len, axes.values())), BLOCK_POINTS)
    ]
    return tabulate_errors(points, concatenate_comparisons(blocks), pair.labels)


def parse_axes(axes: Mapping[str, ArrayLike]) -> Axes:
    """Validate each axis, and convert it to a float64 vector."""
    parsed = {name: np.atleast_1d(np.asarray(axis, np.float64)) for name, axis in axes.items()}
    if not parsed:
        raise ValueError("no axes were given; expected at least one axis, as in mean=[0, 1]")
    for name, values in parsed.items():
        if name in RESULT_COLUMNS:
            raise ValueError(f"the axis {name} has the name of a result column; rename it")
        if values.ndim != 1 or len(values) == 0 or not np.isfinite(values).all():
            raise ValueError(f"the axis {name} must be one or more finite numbers; got {values}")
    if (size := math.prod(map(len, parsed.values()))) > MAX_POINTS:
        raise ValueError(f"the grid has {size:,} points; the limit is {MAX_POINTS:,}")
    return parsed


def build_mesh(axes: Axes) -> Axes:
    """Broadcast views of the axes, of which the last varies fastest."""
    return dict(zip(axes, np.meshgrid(*axes.values(), indexing="ij", copy=False), strict=True))


@np.errstate(all="ignore")
def tabulate_errors(points: Axes, comparison: Comparison, labels: PairLabels) -> pd.DataFrame:
    """Return `points` with `RESULT_COLUMNS`. The errors of an unreliable point are NaN."""
    exact, approximation, is_reliable = comparison
    remainder = np.where(is_reliable, approximation - exact, np.nan)
    relative_error = np.where(remainder == 0, 0, abs(remainder / exact))
    results = zip(RESULT_COLUMNS, (exact, approximation, remainder, relative_error), strict=True)
    table = pd.DataFrame(points | dict(results), copy=False)
    table.attrs["labels"] = tuple(labels)
    return table
