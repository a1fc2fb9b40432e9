"""The errors that a check found, against the input that best explains them."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from approx.backends.validation import Floats
from paper_figures.drawing.exhibit import escape_mathtext, format_power_of_ten
lazy from approx.testing import FormulaCheck

MIN_ERROR, MAX_ERROR = 1e-18, 10.0
CLIPPING_NOTE = (
    f"Errors outside {MIN_ERROR:g} to {MAX_ERROR:g} are drawn at those limits. An error that the "
    "rounding of the inputs explains counts as 0."
)
RESULT_COLUMNS = ["regime", "error"]
BIN_COUNT = 12
MAX_LINEAR_DECADES, MAX_LINEAR_EXPONENT = 2, 100


@np.errstate(over="ignore")
def tabulate_trials(check: FormulaCheck) -> pd.DataFrame:
    """Return each trial's regime and error, and a column for each summary of its inputs."""
    trials = pd.DataFrame(check.trials)
    ranges = np.array(trials.ranges.tolist()).transpose(1, 2, 0)
    inputs = {}
    for name, (low, high) in zip(check.parameter_names, ranges, strict=True):
        if (low == high).all():
            inputs[f"Input {name}"] = low
        else:
            inputs |= {f"Largest {name}": high, f"Smallest {name}": low}
            if low.min() < 0:
                # Functions of logits often depend only on their differences.
                inputs[f"Largest − smallest {name}"] = np.nan_to_num(high - low)
    return trials[RESULT_COLUMNS].assign(**inputs)


def find_explanatory_column(trials: pd.DataFrame) -> str:
    """Return the input column whose quantiles explain the most variance of the log error."""
    log_errors = np.log(trials.error.clip(MIN_ERROR, MAX_ERROR))

    def measure_explained_variance(column: str) -> float:
        bins = (trials[column].rank(pct=True).fillna(0) * BIN_COUNT).round()
        return float(log_errors.groupby(bins).transform("mean").var(ddof=0))

    return max(trials.columns.drop(RESULT_COLUMNS), key=measure_explained_variance)


def draw_trials(
    axes: Axes,
    trials: pd.DataFrame,
    x_column: str,
    colours: Mapping[str, str],
    by: str,
    rtol: float,
) -> None:
    """Plot error against the column `x_column`, with a colour for each value of the column `by`."""
    positions = _scale_x_axis(axes, trials[x_column].to_numpy())
    errors = trials.error.clip(MIN_ERROR, MAX_ERROR).to_numpy()
    for label, colour in colours.items():
        rows = (trials[by] == label).to_numpy()
        x, y = positions[rows], errors[rows]
        axes.scatter(x, y, s=3, color=colour, label=label, alpha=0.7, lw=0, rasterized=True)
    axes.axhline(max(rtol, MIN_ERROR), color="black", linestyle="--", lw=0.7, label="tolerance")
    axes.set(yscale="log", xlabel=escape_mathtext(x_column), ylabel="Relative error")


def _scale_x_axis(axes: Axes, values: Floats) -> Floats:
    """Return the positions of `values`, which are logarithmic if they span many magnitudes.

    matplotlib's `log` and `symlog` scales overflow near the limits of float64.
    """
    exponents = np.log10(abs(values), where=values != 0, out=np.full(values.shape, np.nan))
    if not values.any() or np.nanmax(exponents) < min(
        np.nanquantile(exponents, 0.1) + MAX_LINEAR_DECADES, MAX_LINEAR_EXPONENT
    ):
        return values
    low, high = math.floor(np.nanmin(exponents)), math.ceil(np.nanmax(exponents))
    signs = np.unique(np.sign(values)).tolist()
    is_two_sided = {-1, 1} <= set(signs)
    # The gap between 0 and the smallest magnitude keeps their labels apart.
    origin = low - max(high - low, 1) / (2 if is_two_sided else 6)
    labelled = (
        np.linspace(low, high, 3).round()
        if is_two_sided
        else MaxNLocator(6, integer=True).tick_values(low, high)
    )
    ticks = {0.0: "0"} if 0 in signs else {}
    for sign in filter(None, signs):
        for exponent in labelled:
            if low <= exponent <= high:
                label = "−" * (sign < 0) + format_power_of_ten(round(exponent))
                ticks[sign * (exponent - origin)] = label
    axes.set_xticks(list(ticks), ticks.values())
    return np.nan_to_num(np.sign(values) * (exponents - origin))
