"""Our versions of the paper's Figures 1 to 3 and Table 1. No curve here is the authors'."""

import math

import pandas as pd

from analysis.claims.published import TABLE_1
from analysis.files.writing import encode_csv
from analysis.studies import collection, statistics
from paper_figures.drawing.colours import assign_colours, sort_strategies
from paper_figures.drawing.exhibit import (
    Exhibit,
    create_panels,
    create_subfigures,
    escape_mathtext,
    with_style,
)
from paper_figures.drawing.names import PAPER_NAMES, get_display_name
from paper_figures.studies.study_figures import (
    draw_curve,
    draw_differences,
    draw_mean_curves,
    format_seed_count,
    sort_by_strategy,
)

HEADINGS = {
    "strategy": "Method",
    "total": "Total (s)",
    "train": "Train (s)",
    "eval": "Eval (s)",
    "query": "Query (s)",
    "per_round": "Per round (s)",
    "total_ratio": "Total / Evi-BALD's",
    "train_ratio": "Train / Evi-BALD's",
}
PHASE_COLOURS = {"train": "#332288", "eval": "#DDCC77", "query": "#9F97C9"}


@with_style
def plot_method_comparison(results: pd.DataFrame) -> Exhibit:
    """Plot the curves of the paper's methods, above every strategy's difference from random."""
    runs = results[results.strategy.isin(PAPER_NAMES)]
    curves = statistics.learning_curves(runs)
    table = sort_by_strategy(statistics.paired_differences(results, "random"))
    table = table.sort_values("strategy", key=lambda x: ~x.isin(PAPER_NAMES), kind="stable")
    figure, parts = create_subfigures([2.3, 0.6 + 0.125 * len(table)])
    top, bottom = (part.subplots() for part in parts)
    draw_mean_curves(top, curves, {"evi-bald", "random"})
    top.legend(loc="lower right")
    draw_differences(bottom, table, assign_colours(results.strategy))
    if (paper_row_count := table.strategy.isin(PAPER_NAMES).sum()) < len(table):
        bottom.axhline(paper_row_count - 0.5, color="grey", linewidth=0.5, linestyle="dotted")
    bottom.set_xlabel("Mean accuracy difference (points)")
    top.set_title("(a) The paper's methods", loc="left")
    bottom.set_title("(b) Paired difference from Random", loc="left")
    difference = statistics.format_difference(table[table.strategy == "evi-bald"].iloc[0])
    caption = (
        f"Evi-BALD minus Random is {difference} points of accuracy, averaged over the curve. "
        f"(a) Means over {format_seed_count(runs)}, with 95% intervals for those two. "
        "(b) Differences paired by seed, with 95% intervals; a filled point is significant after "
        "Holm's correction. Any rows below the dotted line are not in the paper."
    )
    if table.strategy.isin(statistics.CONTROLS.values()).any():
        caption += (
            " Dropout and the ensembles train other models than Random does, so their baselines "
            "are the rows that end in “random”."
        )
    data = pd.concat([curves.assign(panel="a"), table.assign(panel="b")], ignore_index=True)
    return Exhibit("figure1", caption, figure, data.convert_dtypes())


@with_style
def plot_ensemble_ablation(results: pd.DataFrame) -> Exhibit:
    runs = results.dropna(subset="ensemble_accuracy")
    columns = {"first member": "accuracy", "ensemble average": "ensemble_accuracy"}
    curves = pd.concat(
        statistics.learning_curves(runs, column).assign(judged_by=name)
        for name, column in columns.items()
    )
    colours = assign_colours(runs.strategy)
    figure, panels = create_panels(
        len(colours), 0.5 + 1.3 * len(colours), stacked=True, sharex=True, sharey=True
    )
    for axes, (strategy, colour) in zip(panels, colours.items(), strict=True):
        for name, style in zip(columns, ("dashed", "solid"), strict=True):
            curve = curves[(curves.strategy == strategy) & (curves.judged_by == name)]
            line_colour = colour if style == "solid" else "#555555"
            draw_curve(axes, curve, line_colour, label=name.capitalize(), linestyle=style)
        axes.set(title=escape_mathtext(get_display_name(strategy)), ylabel="Accuracy (%)")
        axes.legend(loc="lower right", reverse=True)
    panels[-1].set_xlabel("Labelled samples")
    gain = (runs.ensemble_accuracy - runs.accuracy).mean() * 100
    caption = (
        f"Averaging the ensemble changes accuracy by {gain:+.1f} points over its first member. "
        f"Bands are 95% intervals over {format_seed_count(runs)}."
    )
    return Exhibit("figure2", caption, figure, curves)


@with_style
def plot_time_per_round(results: pd.DataFrame) -> Exhibit:
    times = collection.compute_mean_times(results).loc[sort_strategies(results.strategy)]
    scale = times.per_round / times.total
    parts, seconds = times[list(PHASE_COLOURS)].mul(scale, axis=0), times.per_round
    by_run = results.groupby(["strategy", "seed"])[list(collection.SECONDS)].sum().sum(axis=1)
    totals = by_run.groupby("strategy")
    margin = statistics.compute_half_width(totals.std(), totals.count())[times.index] * scale
    figure, (axes,) = create_panels(height=0.7 + 0.19 * len(times))
    rows, starts = range(len(times)), parts.cumsum(axis=1) - parts
    for phase, colour in PHASE_COLOURS.items():
        axes.barh(rows, parts[phase], 0.7, starts[phase], color=colour, label=phase.capitalize())
    axes.errorbar(seconds, rows, xerr=margin, fmt="none", color="black", linewidth=0.7, capsize=1.5)
    ends = seconds + margin.fillna(0)
    digit_count = max(0, 2 - math.floor(math.log10(seconds.max() or 1)))
    for row, end, value in zip(rows, ends, seconds, strict=True):
        axes.annotate(
            f"{value:.{digit_count}f}", (end, row), (3, 0), textcoords="offset points", va="center"
        )
    axes.set_yticks(rows, [escape_mathtext(get_display_name(x)) for x in times.index])
    axes.set(xlabel="Time per round (s)", xlim=(0, ends.max() * 1.2), ylim=(len(times) - 0.5, -0.5))
    figure.legend(loc="outside upper right", ncols=3)
    caption = (
        f"{get_display_name(seconds.idxmax())} takes the longest per round: "
        f"{seconds.max() / seconds.min():.1f} times as long as "
        f"{get_display_name(seconds.idxmin())}. Error bars are 95% intervals of the total, over "
        f"{format_seed_count(results)}."
    )
    data = parts.assign(per_round=seconds, low=seconds - margin, high=seconds + margin)
    return Exhibit("figure3", caption, figure, data.reset_index())


def build_table1(results: pd.DataFrame) -> pd.DataFrame:
    """Join our timings to the paper's. The hardware differs, so only ratios are comparable."""

    def add_ratios(times: pd.DataFrame) -> pd.DataFrame:
        base = times.reindex(["evi-bald"]).iloc[0]
        return times.assign(
            total_ratio=times.total / base.total, train_ratio=times.train / base.train
        )

    times = collection.compute_mean_times(results).loc[sort_strategies(results.strategy)]
    measured = add_ratios(times)
    published = add_ratios(TABLE_1).add_prefix("paper_")
    return measured.join(published).rename_axis("strategy").reset_index()


def stack_table1(table: pd.DataFrame) -> pd.DataFrame:
    """Reshape the table for display, with the paper's rows below ours."""
    indexed = table.set_index("strategy")
    published = indexed.filter(like="paper_").dropna()
    published = published.rename(columns=lambda name: name.removeprefix("paper_"))
    both = pd.concat({"ours": indexed[published.columns], "paper": published}, names=["Run by"])
    return both.round(2).rename(index=get_display_name).reset_index().rename(columns=HEADINGS)


def render_table1(table: pd.DataFrame) -> dict[str, bytes]:
    latex = stack_table1(table).to_latex(index=False, escape=True, float_format="%.2f", na_rep="--")
    return {"table1.csv": encode_csv(table), "table1.tex": latex.encode()}
