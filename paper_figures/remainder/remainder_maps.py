"""Maps of an approximation's error over grids."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

import approx
from analysis.remainder.grids import grid
from analysis.remainder.pairs import PairLabels
from approx.backends.validation import Floats
from paper_figures.drawing.colours import BLUE, GREEN, RED
from paper_figures.drawing.exhibit import (
    Exhibit,
    create_figure,
    create_panels,
    escape_mathtext,
    format_percent,
    subsample_evenly,
    with_style,
)

TOLERANCES = (0.01, 0.05, 0.2)
ERROR_SCALE: dict[str, Any] = {"norm": LogNorm(1e-3, 10), "cmap": "YlGnBu", "rasterized": True}
ZERO_COLOUR = RED
LINEAR_RANGE_DIVISOR = 4
"""Errors below the smallest tolerance divided by this are interpolated linearly."""
CONTOUR_STYLES = ("solid", (0, (4, 1.5)), (0, (1, 1.2)), "dashdot")
"""One for each tolerance. Labels on the contours would collide where they lie close together."""
SIMPLEX_CORNERS = {"p₁": (0.96, -0.07), "p₂": (0.5, 0.93), "p₃": (0.04, -0.07)}
MIN_PROVED_RATIO = 0.86
"""The lower bound on T/I if every α ≥ 1."""
RATIO_POSITIONS = (0, 0.15, 1)
"""Of the smallest ratio, 1 and 100 on the colour bar."""
RATIO_COLOURS = LinearSegmentedColormap.from_list(
    "ratio", [(0, "#8073AC"), (0.15, "#F0F0F0"), (0.2, "#FDF0D5"), (0.5, "#FDCF8B"), (1, "#E8832A")]
)
POOL_COLOURS = (BLUE, GREEN, "black")
AXIS_LABELS = {
    "alpha_0": "Total α₀",
    "floor": "α of each of the other classes",
    "classes": "Classes K",
    "a": "a, the α of one class",
    "b": "b, the α of another",
}


@with_style
def plot_error_map(
    table: pd.DataFrame,
    x: str,
    y: str,
    tolerances: Sequence[float] = TOLERANCES,
    name: str = "error_map",
) -> Exhibit:
    """Draw the relative error over two axes, with a contour at each tolerance.

    Parameters
    ----------
    table
        The result of `analysis.map_error` or `analysis.grid`. Other axes must have one value.
    x, y
        The names of the two axes.
    tolerances
        The relative errors of the contours. The caption is about the first.
    name
        The stem of the exhibit's file names.

    Returns
    -------
    Exhibit
        Its attributes are the matplotlib `figure`, a `caption` and the `data`.
        Its method `save(directory)` writes the figure as PDF and PNG, and the data as CSV.

    Examples
    --------
    >>> from analysis import map_error
    >>> table = map_error(lambda x, y: x + y, np.hypot, x=[1, 100], y=[1, 2])
    >>> plot_error_map(table, "x", "y", [0.05]).caption
    'On this grid, the approximation is within 5% of hypot at 50% of the points shown.'
    """
    for parameter, column in {"x": x, "y": y}.items():
        if column not in table:
            raise ValueError(
                f"{parameter} is {column!r}; expected a column of table, one of {list(table)}"
            )
    if not (len(tolerances) and all(0 < tolerance < math.inf for tolerance in tolerances)):
        raise ValueError(f"tolerances is {tolerances!r}; expected one or more positive numbers")
    if len(table.drop_duplicates([x, y, "relative_error"])) > len(table.drop_duplicates([x, y])):
        raise ValueError(
            f"table has axes that vary besides {x} and {y}; expected one relative_error for each "
            "point of the map, so select one value of each other axis"
        )
    figure, (axes,) = create_panels(height=2.7)
    draw_legend(figure, draw_error_map(axes, table, x, y, tolerances), [axes], table, tolerances)
    return Exhibit(name, format_tolerance_caption(table, tolerances[0]), figure, table)


def draw_error_map(
    axes: Axes, table: pd.DataFrame, x: str, y: str, tolerances: Sequence[float]
) -> QuadMesh:
    """Draw the colours and contours, and return the mesh that `draw_legend` needs."""
    error, signed_error = _pivot_errors(table, x, y)
    xs, ys = error.columns.to_numpy(), error.index.to_numpy()
    mesh = axes.pcolormesh(xs, ys, error.clip(1e-300, 1e300), shading="gouraud", **ERROR_SCALE)
    axes.set(xscale=choose_scale(xs), yscale=choose_scale(ys))
    _draw_contours(axes, xs, ys, signed_error, tolerances)
    axis_labels = AXIS_LABELS if "alpha_0" in table else {}
    axes.set(
        xlabel=axis_labels.get(x, escape_mathtext(x)), ylabel=axis_labels.get(y, escape_mathtext(y))
    )
    return mesh


def choose_scale(values: Floats | pd.Series[float]) -> str:
    """Return `log` for positive values that span a factor over 20, and otherwise `linear`."""
    return "log" if values.min() > 0 and values.max() > 20 * values.min() else "linear"


def format_tolerance_caption(table: pd.DataFrame, tolerance: float) -> str:
    """State the fraction of the grid's points that meet `tolerance`."""
    labels, share = PairLabels.from_table(table), (table.relative_error <= tolerance).mean()
    caption = (
        f"{labels.approximation} is within {tolerance * 100:g}% of {labels.exact} at {share:.0%} "
        f"of the points shown.{format_unreliable_note(table)}"
    )
    if "classes" not in table:
        return f"On this grid, {caption}"
    counts = " to ".join(map(str, sorted({table.classes.min(), table.classes.max()})))
    return f"With K = {counts}, {caption}"


@with_style
def plot_simplex_map(table: pd.DataFrame, tolerances: Sequence[float] = TOLERANCES) -> Exhibit:
    """A triangle for each of up to four values of α₀ in a `simplex` grid."""
    shown = subsample_evenly(table.alpha_0, 4)
    column_count, row_count = min(len(shown), 2), -(-len(shown) // 2)
    figure = create_figure(0.75 + (1.6 if column_count > 1 else 2.6) * row_count)
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(len(shown))]
    for axes, total in zip(panels, shown, strict=True):
        part = table[table.alpha_0 == total]
        error, signed_error = _pivot_errors(part, "p1", "p2")
        p1, p2 = np.meshgrid(error.columns, error.index)
        xs, ys = p1 + p2 / 2, p2 * math.sqrt(3) / 2
        mesh = axes.pcolormesh(xs, ys, error, shading="gouraud", **ERROR_SCALE)
        _draw_contours(axes, xs, ys, signed_error, tolerances)
        for corner, position in SIMPLEX_CORNERS.items():
            axes.text(*position, corner, ha="center", va="center")
        axes.text(0, 0.78, f"α₀ = {total:g}", va="center")
        axes.set(aspect="equal", xlim=(0, 1), ylim=(-0.12, 1))
        axes.set_axis_off()
    draw_legend(figure, mesh, panels, table, tolerances, location="bottom")
    labels, last = PairLabels.from_table(table), table[table.alpha_0 == shown[-1]]
    worst = last.iloc[last.relative_error.fillna(-1).argmax()]
    mean = ", ".join(f"{p:.3g}" for p in (worst.p1, worst.p2, 1 - worst.p1 - worst.p2))
    caption = (
        f"K = 3. At α₀ = {shown[-1]:g} the median error of {labels.approximation} is "
        f"{format_percent(last.relative_error.median())}, "
        f"and its maximum {format_percent(worst.relative_error)}, at p = ({mean})."
        f"{format_unreliable_note(table)}"
    )
    return Exhibit("simplex", caption, figure, table)


@with_style
def plot_ratio_map(pools: Mapping[str, Floats]) -> Exhibit:
    """T/I for one peak over a floor, beneath the α that models with different heads gave."""
    points = pd.concat(
        [_compute_coordinates(head, alpha) for head, alpha in pools.items()], ignore_index=True
    )
    classes = next(iter(pools.values())).shape[1]
    floors = np.geomspace(np.quantile(points.floor, 0.002).clip(1e-12, 1e-3), 100, 120)
    totals = np.geomspace(min(0.1, points.alpha_0.min()), max(1e4, points.alpha_0.max()), 120)
    table = grid("peak", classes=classes, floor=floors, alpha_0=totals)
    plane = _pivot_grid(table, "alpha_0", "floor", "ratio").apply(np.log10)
    min_ratio = min(table.ratio.min(), MIN_PROVED_RATIO)
    to_position = partial(np.interp, xp=np.log10([min_ratio, 1, 100]), fp=RATIO_POSITIONS)
    figure, (axes,) = create_panels(height=3.1)
    style = {"cmap": RATIO_COLOURS, "vmin": 0, "vmax": 1, "rasterized": True}
    mesh = axes.pcolormesh(
        plane.columns, plane.index, to_position(plane), shading="gouraud", **style
    )
    for (head, samples), colour in zip(
        points.groupby("head", sort=False), itertools.cycle(POOL_COLOURS)
    ):
        label = f"α = {head}: median T/I = {samples.ratio.median():.3g}"
        axes.scatter(
            samples.alpha_0, samples.floor, s=1.5, color=colour, lw=0, label=label, rasterized=True
        )
    axes.set(xscale="log", yscale="log", xlabel=AXIS_LABELS["alpha_0"], ylim=floors[[0, -1]])
    axes.set_ylabel("Median α of the other classes")
    figure.legend(loc="outside upper center", markerscale=4)
    ticks = [min_ratio, 1, 10, 100]
    bar = figure.colorbar(mesh, label="Taylor score / exact score, T/I", extend="max", aspect=28)
    bar.set_ticks(
        [to_position(math.log10(tick)) for tick in ticks],
        labels=[f"{round(tick, 2):g}" for tick in ticks],
    )
    caption = (
        "The small α determine the error, and the head determines the small α. Each dot is the "
        "output of a model for one unlabelled sample. The colour is T/I when all classes but the "
        "largest have the same α; its scale is logarithmic, and stretched below 1."
    )
    data = pd.concat([points, table[["alpha_0", "floor", "ratio"]].assign(head="(map)")])
    return Exhibit("ratio_map", caption, figure, data)


def format_unreliable_note(table: pd.DataFrame) -> str:
    """Return a sentence to append to a caption, or nothing if every point is reliable."""
    count = table.relative_error.isna().sum()
    return f" At {count:,} points, which are left blank, a formula is unreliable." * bool(count)


def _compute_coordinates(head: str, alpha: Floats) -> pd.DataFrame:
    scores = approx.decompose(alpha)
    return pd.DataFrame(
        {
            "head": head,
            "alpha_0": alpha.sum(axis=1),
            "floor": np.median(np.sort(alpha)[:, :-1], axis=1),
            "ratio": scores.taylor_bald / scores.bald,
        }
    )


def _pivot_grid(table: pd.DataFrame, x: str, y: str, value: str) -> pd.DataFrame:
    plane = table.drop_duplicates([x, y]).pivot(index=y, columns=x, values=value)
    if min(plane.shape) < 2:
        raise ValueError(
            f"the grid has {plane.shape[1]} × {plane.shape[0]} values of {x} and {y}; "
            "expected at least two values of each for a map"
        )
    return plane


def _pivot_errors(table: pd.DataFrame, x: str, y: str) -> tuple[pd.DataFrame, Floats]:
    """Return the relative error on the plane, and its values with the remainder's sign."""
    error, remainder = (_pivot_grid(table, x, y, name) for name in ("relative_error", "remainder"))
    return error, np.copysign(error.to_numpy(), remainder.to_numpy())


def _draw_contours(
    axes: Axes, xs: Floats, ys: Floats, signed: Floats, tolerances: Sequence[float]
) -> None:
    """Errors decay as powers, so they are interpolated on logarithmic scales."""
    axes.autoscale_view()
    axes.set_autoscale_on(False)
    coordinates = axes.xaxis.get_transform().transform(xs), axes.yaxis.get_transform().transform(ys)
    unit = min(tolerances) / LINEAR_RANGE_DIVISOR
    transformed = np.arcsinh(np.clip(signed, -1e100, 1e100) / unit)
    draw = partial(
        axes.contour, *coordinates, transformed, transform=axes.transLimits + axes.transAxes
    )
    for tolerance, style in _assign_contour_styles(tolerances).items():
        level = math.asinh(tolerance / unit)
        draw([-level, level], colors="black", linewidths=0.7, linestyles=[style])
    draw([0], colors=ZERO_COLOUR, linewidths=0.9)


def _assign_contour_styles(tolerances: Sequence[float]) -> dict[float, Any]:
    return dict(zip(sorted(set(tolerances)), itertools.cycle(CONTOUR_STYLES)))


def draw_legend(
    figure: Figure,
    mesh: QuadMesh,
    panels: Iterable[Axes],
    table: pd.DataFrame,
    tolerances: Sequence[float],
    title: str = "",
    location: str = "right",
) -> None:
    """Add the colour bar of the maps in `panels`, and a legend of their contours."""
    title = title or escape_mathtext(PairLabels.from_table(table).error_label)
    formatter = FuncFormatter(lambda value, _: format_percent(value))
    figure.colorbar(
        mesh,
        ax=list(panels),
        label=title,
        extend="both",
        location=location,
        format=formatter,
        aspect=28,
    )
    handles = [
        Line2D([], [], color="black", linewidth=0.7, linestyle=style, label=format_percent(level))
        for level, style in _assign_contour_styles(tolerances).items()
    ]
    if table.remainder.min() < 0 < table.remainder.max():
        handles.append(Line2D([], [], color=ZERO_COLOUR, linewidth=0.9, label="no error"))
    figure.legend(handles=handles, loc="outside upper center", ncols=4)
