"""Public plots and tables of a study's curves, differences and accuracies."""

import re
from collections.abc import Container, Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
lazy from matplotlib import pyplot

from analysis.studies import statistics
from paper_figures.drawing.colours import assign_colours, sort_strategies
from paper_figures.drawing.exhibit import Exhibit, create_panels, escape_mathtext, with_style
from paper_figures.drawing.names import DISPLAY_NAMES, get_display_name

LINE_STYLES: dict[str, Any] = {
    **dict.fromkeys(("random", *statistics.CONTROLS.values()), "dashed"),
    **dict.fromkeys(("exact-bald", "exact-bald-coverage", "mutual-information"), (0, (1, 1))),
}


def plot_learning_curves(
    results: pd.DataFrame,
    ax: Axes | None = None,
    *,
    column: str = "accuracy",
    colours: Mapping[str, str] | None = None,
    names: Mapping[str, str] | None = None,
    legend: bool = True,
) -> Axes:
    """Draw each strategy's mean curve over the seeds, with its 95% interval as a band.

    Parameters
    ----------
    results
        From `analysis.load_results` or `run_study`.
    ax
        By default pyplot's current axes. Fonts, sizes and line widths follow the caller's settings.
    column
        `accuracy`, which is shown in percent, `log_loss` or any other.
    colours
        Colours by strategy name, which override the defaults.
    names
        Labels by strategy name. By default a strategy is labelled with its name in `results`.
    legend
        Whether to add a legend.

    Returns
    -------
    Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from analysis import load_results
    >>> from matplotlib.figure import Figure
    >>> plot_learning_curves(load_results("recorded:timing"), Figure().subplots()).get_ylabel()
    'Accuracy (%)'
    """
    axes, curves = ax or pyplot.gca(), statistics.learning_curves(results, column)
    label, scale = _get_axis_format(column)
    for strategy, colour in (assign_colours(curves.strategy) | dict(colours or {})).items():
        if len(curve := curves[curves.strategy == strategy]):
            name = escape_mathtext((names or {}).get(strategy, strategy))
            style = LINE_STYLES.get(strategy, "solid")
            draw_curve(axes, curve, colour, scale, label=name, linestyle=style)
    axes.set(xlabel="Labelled samples", ylabel=label)
    if legend:
        axes.legend()
    return axes


def plot_paired_differences(
    results: pd.DataFrame,
    ax: Axes | None = None,
    *,
    baseline: str | None = None,
    metric: str = "area",
    column: str = "accuracy",
    colours: Mapping[str, str] | None = None,
    names: Mapping[str, str] | None = None,
) -> Axes:
    """Draw each strategy's difference from the baseline, paired by seed, with its 95% interval.

    A filled point is significant after Holm's correction.

    Parameters
    ----------
    results, ax, column, colours, names
        As in `plot_learning_curves`.
    baseline, metric
        As in `analysis.paired_differences`.

    Returns
    -------
    Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from analysis import load_results
    >>> from matplotlib.figure import Figure
    >>> plot_paired_differences(load_results("recorded:paper"), Figure().subplots()).get_xlabel()
    'Difference from random (accuracy points)'
    """
    axes = ax or pyplot.gca()
    table = sort_by_strategy(statistics.paired_differences(results, baseline, metric, column))
    _, scale = _get_axis_format(column)
    palette = assign_colours(table.strategy) | dict(colours or {})
    draw_differences(axes, table, palette, names or {}, scale)
    unit = "accuracy points" if scale == 100 else column
    axes.set_xlabel(escape_mathtext(f"Difference from {baseline or 'random'} ({unit})"))
    return axes


def latex_table(results: pd.DataFrame, labels: list[int] | None = None) -> str:
    """Format accuracies in percent, with 95% intervals, as a LaTeX table.

    Parameters
    ----------
    results
        As in `plot_learning_curves`.
    labels
        The label counts that get a column; by default four along the curve. A last column has the
        mean over the whole curve.

    Returns
    -------
    str
        A `tabular` environment, which needs the package `booktabs`.

    Examples
    --------
    >>> from analysis import load_results
    >>> latex_table(load_results("recorded:paper"), labels=[74]).splitlines()[2].split(" & ")[:2]
    ['Strategy', '74 labels']
    """
    curves = statistics.learning_curves(results)
    counts = curves.labels.drop_duplicates().sort_values().tolist()
    if missing := set(labels or ()) - set(counts):
        raise ValueError(
            f"labels contains {min(missing)}; expected the label count of a round, one of {counts}"
        )
    strategy_count = curves.strategy.nunique()
    shared = [n for n in counts if (curves.labels == n).sum() == strategy_count] or counts
    shown = labels or sorted({shared[(len(shared) - 1) * quarter // 4] for quarter in (1, 2, 3, 4)})
    columns = {f"{n} labels": curves[curves.labels == n].set_index("strategy") for n in shown}
    areas = statistics.run_summaries(results).assign(labels=0)
    columns["Whole curve"] = statistics.learning_curves(areas, "area").set_index("strategy")
    cells = {name: part.apply(_format_interval, axis=1) for name, part in columns.items()}
    table = pd.DataFrame(cells).loc[sort_strategies(curves.strategy)]
    table = table.rename_axis(columns="Strategy", index=None)
    styler = table.style.format(na_rep="--").format_index(escape="latex")
    latex = styler.to_latex(hrules=True, column_format="l" + "r" * len(cells))
    # The preceding line break or rule would take a leading [ or * as its argument.
    return re.sub(r"(?m)^(?=[ \t]*[\[*])", "{}", latex)


def draw_curve(
    axes: Axes,
    curve: pd.DataFrame,
    colour: str,
    scale: float = 100,
    has_band: bool = True,
    **style: Any,
) -> None:
    """Draw one strategy's rows of `statistics.learning_curves`, multiplied by `scale`."""
    axes.plot(curve.labels, scale * curve["mean"], color=colour, **style)
    if has_band:
        low, high = scale * curve.low, scale * curve.high
        axes.fill_between(curve.labels, low, high, color=colour, alpha=0.15, lw=0)


def draw_interval(
    axes: Axes,
    row: statistics.Difference,
    height: float,
    colour: str,
    marker: str = "o",
    scale: float = 100,
) -> None:
    """Draw a difference with its interval at y = `height`. A significant one is filled."""
    face = axes.get_facecolor() if row.verdict == "no difference shown" else colour
    axes.plot([scale * row.low, scale * row.high], [height] * 2, color=colour)
    axes.plot(scale * row.difference, height, marker, color=colour, markerfacecolor=face)


def draw_differences(
    axes: Axes,
    table: pd.DataFrame,
    colours: Mapping[str, str],
    names: Mapping[str, str] = DISPLAY_NAMES,
    scale: float = 100,
) -> None:
    """Draw the rows of `statistics.paired_differences` from the top, in the table's order."""
    for height, row in enumerate(table.to_records()):
        draw_interval(axes, row, height, colours[row.strategy], scale=scale)
    axes.axvline(0, color="grey", linewidth=0.7, zorder=1)
    axes.set_yticks(range(len(table)), [escape_mathtext(names.get(x, x)) for x in table.strategy])
    axes.set_ylim(len(table) - 0.5, -0.5)


def draw_mean_curves(axes: Axes, curves: pd.DataFrame, banded: Container[str]) -> None:
    """Draw accuracy curves. Only those in `banded` get a band, since many would overlap."""
    for strategy, colour in assign_colours(curves.strategy).items():
        draw_curve(
            axes,
            curves[curves.strategy == strategy],
            colour,
            has_band=strategy in banded,
            label=escape_mathtext(get_display_name(strategy)),
            linestyle=LINE_STYLES.get(strategy, "solid"),
            zorder=3 if strategy in banded else 2,
        )
    axes.set(xlabel="Labelled samples", ylabel="Accuracy (%)")
    axes.locator_params(axis="x", integer=True)


def sort_by_strategy(table: pd.DataFrame) -> pd.DataFrame:
    """Sort a table with one row per strategy into the order of the legends."""
    return table.set_index("strategy").loc[sort_strategies(table.strategy)].reset_index()


def format_seed_count(results: pd.DataFrame) -> str:
    """Format the strategies' numbers of seeds, as in `6 to 20 seeds`."""
    counts = results.groupby("strategy").seed.nunique()
    span = " to ".join(map(str, sorted({counts.min(), counts.max()})))
    return f"{span} seed{'s' * int(counts.max() > 1)}"


@with_style
def plot_curves_exhibit(results: pd.DataFrame, name: str = "learning_curves") -> Exhibit:
    """Plot every learning curve, with bands for the highest and the lowest."""
    curves = statistics.learning_curves(results)
    areas = statistics.run_summaries(results).groupby("strategy").area.mean()
    best, worst = str(areas.idxmax()), str(areas.idxmin())
    figure, (axes,) = create_panels(height=2.3 + 0.07 * len(areas))
    draw_mean_curves(axes, curves, {best, worst})
    figure.legend(loc="outside lower center", ncols=2)
    caption = (
        f"{get_display_name(best)} has the highest mean curve ({areas.max():.1%} on average) and "
        f"{get_display_name(worst)} the lowest ({areas.min():.1%}). Their bands are 95% intervals "
        f"over {format_seed_count(results[results.strategy.isin([best, worst])])}."
    )
    return Exhibit(name, caption, figure, curves)


def _get_axis_format(column: str) -> tuple[str, float]:
    """Return the axis label and the scale factor for `column`."""
    if column.endswith("accuracy"):
        return "Accuracy (%)", 100
    return "Log-loss (nats)" if column.endswith("log_loss") else escape_mathtext(column), 1


def _format_interval(row: pd.Series[float]) -> str:
    margin = "" if pd.isna(row.high) else rf" \pm {100 * (row.high - row['mean']):.1f}"
    return f"${100 * row['mean']:.1f}{margin}$"
