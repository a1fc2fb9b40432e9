"""An approximation's error along one axis, and the Taylor score's against its order."""

import numpy as np
import pandas as pd

import approx
from analysis.remainder import shapes
from analysis.remainder.pairs import PairLabels
from approx.backends.dispatch import evaluate_alpha
from approx.dirichlet.scores import create_series_call
from paper_figures.drawing.colours import PALETTE
from paper_figures.drawing.exhibit import (
    Exhibit,
    create_panels,
    escape_mathtext,
    format_percent,
    subsample_evenly,
    with_style,
)
from paper_figures.remainder.remainder_maps import (
    choose_scale,
    format_tolerance_caption,
    format_unreliable_note,
)

ORDERS = range(2, 21)


@with_style
def plot_error_against_total(table: pd.DataFrame) -> Exhibit:
    """From a `peak` or `uniform` grid: a panel for each of up to three K, a line per floor."""
    has_floor, labels = "floor" in table, PairLabels.from_table(table)
    table = table[table.classes.isin(subsample_evenly(table.classes, 3))]
    if has_floor:
        table = table[table.floor.isin(subsample_evenly(table.floor, len(PALETTE)))]
    count = table.classes.nunique()
    figure, panels = create_panels(count, 1.1 + 1.2 * count, stacked=True, sharex=True, sharey=True)
    colours = dict(zip(np.unique(table.floor) if has_floor else [0], PALETTE, strict=False))
    lines = []
    for axes, (classes, panel) in zip(panels, table.groupby("classes"), strict=True):
        for floor, unsorted in panel.groupby("floor") if has_floor else [(0, panel)]:
            line = unsorted.sort_values("alpha_0").iloc[:: max(1, len(unsorted) // 400)]
            label = f"floor {floor:.4g}" if has_floor else "uniform α"
            axes.loglog(line.alpha_0, line.relative_error, color=colours[floor], label=label)
            if labels.is_default:
                line = _add_error_bounds(line)
                axes.fill_between(
                    line.alpha_0,
                    line.least_error,
                    line.most_error,
                    color=colours[floor],
                    alpha=0.2,
                    lw=0,
                )
            lines.append(line)
        axes.set_title(f"K = {classes}")
    panels[-1].set_xlabel("Total α₀")
    panels[count // 2].set_ylabel(escape_mathtext(labels.error_label))
    limits = table.relative_error.quantile(0.02) / 3, table.relative_error.max() * 5
    panels[0].set_ylim(*np.clip(limits, [1e-7, 1e-6], [0.1, 1e100]))
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=3 if len(colours) > 4 else 2,
    )
    shown = pd.concat(lines)
    ends = pd.concat([line.dropna().iloc[-1:] for line in lines]).relative_error
    span = " to ".join(dict.fromkeys(map(format_percent, (ends.min(), ends.max()))))
    caption = (
        f"At the largest α₀ of each line, the relative error of {labels.approximation} is {span}. "
        + (
            "Bands follow from the proven bounds on R₃; any dips are where R₃ changes sign."
            if labels.is_default
            else f"Any dips are where it crosses {labels.exact}."
        )
        + " The floor is the α of every class but the largest." * has_floor
        + format_unreliable_note(table)
    )
    return Exhibit("error_against_total", caption, figure, shown)


@with_style
def plot_error_curve(table: pd.DataFrame, x: str, tolerance: float) -> Exhibit:
    """The relative error along the only axis of a grid that varies."""
    figure, (axes,) = create_panels()
    line = table.sort_values(x)
    # Near a zero of the remainder, the error would stretch the axis over many decades.
    axes.plot(line[x], line.relative_error.clip(tolerance * 1e-6))
    axes.axhline(tolerance, color="black", linewidth=0.7, label="tolerance")
    axes.set(xscale=choose_scale(line[x]), xlabel=escape_mathtext(x), yscale="log")
    axes.set_ylabel(escape_mathtext(PairLabels.from_table(table).error_label))
    figure.legend(loc="outside lower center")
    return Exhibit("error_curve", format_tolerance_caption(table, tolerance), figure, table)


@with_style
def plot_error_against_order(classes: int = 10) -> Exhibit:
    levels = np.array([0.5, 1, 3, 10, 30])
    alpha = np.repeat(levels[:, None], classes, axis=1)
    sums = evaluate_alpha(create_series_call(ORDERS), alpha, -1, {})
    errors = dict(zip(ORDERS, abs(sums / approx.bald(alpha) - 1), strict=True))
    wide = pd.DataFrame(errors, index=pd.Index(levels, name="alpha")).rename_axis(columns="order")
    figure, (axes,) = create_panels()
    for level, line in wide.iterrows():
        axes.semilogy(line.index, line, marker="o", markersize=2, label=f"every α = {level:g}")
    axes.set(xlabel="Last order kept", ylabel="Relative error", xticks=ORDERS[::2])
    figure.legend(loc="outside lower center", ncols=3)
    caption = (
        f"K = {classes}. More terms help only while α is large relative to the order. "
        f"At every α = 1, order 2 is off by {errors[2][1]:.1%}, and order 6 by {errors[6][1]:.0%}."
    )
    data = wide.melt(value_name="relative_error", ignore_index=False).reset_index()
    return Exhibit("error_against_order", caption, figure, data)


def _add_error_bounds(line: pd.DataFrame) -> pd.DataFrame:
    classes, totals = int(line.classes.iloc[0]), line.alpha_0.to_numpy()
    if "floor" in line:
        alpha = shapes.build_peak(classes, line.floor.to_numpy(), totals)
    else:
        alpha = shapes.build_uniform(classes, totals)
    lower, upper = approx.remainder_bounds(alpha)
    return line.assign(
        least_error=np.maximum(0, np.maximum(lower, -upper)) / line.bald,
        most_error=np.maximum(upper, -lower) / line.bald,
    )
