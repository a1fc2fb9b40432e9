"""Figures of differences from random, the sweep, and the agreement of the two scores."""

import itertools

import numpy as np
import pandas as pd

from analysis.studies import collection, statistics
from analysis.studies.collection import Studies
from paper_figures.drawing.colours import STRATEGY_COLOURS, assign_colours, sort_strategies
from paper_figures.drawing.exhibit import Exhibit, create_panels, escape_mathtext, with_style
from paper_figures.drawing.names import get_display_name
from paper_figures.studies.study_figures import draw_differences, draw_interval, sort_by_strategy

OVERLAP_COLUMN = "audit_batch_overlap"
DIFFERENCE_LABEL = "Difference from random (accuracy points)"


def select_comparable(studies: Studies) -> Studies:
    """Select studies with a strategy and its control, except those with a separate figure."""
    return {
        name: study
        for name, study in sorted(
            studies.items(), key=lambda item: not item[0].startswith(collection.MAIN)
        )
        if not name.startswith((collection.SWEEP, collection.TIMING, collection.CANDIDATES))
        and collection.has_comparison(study)
    }


def build_difference_table(studies: Studies) -> pd.DataFrame:
    tables = []
    for name, study in select_comparable(studies).items():
        label_counts = statistics.labels_to_reach(study.results)
        for metric in ("area", "final"):
            differences = statistics.paired_differences(study.results, metric=metric)
            tables.append(
                differences.join(label_counts, "strategy").assign(study=name, metric=metric)
            )
    return pd.concat(tables)


@with_style
def plot_differences(studies: Studies, name: str = "differences") -> Exhibit:
    table = build_difference_table(studies)
    by_study = dict(list(table.groupby("study", sort=False)))
    areas, colours = table[table.metric == "area"], assign_colours(table.strategy)
    sizes = [len(rows) / 2 for rows in by_study.values()]
    figure, panels = create_panels(
        len(sizes),
        0.6 + 0.135 * len(areas) + 0.24 * len(sizes),
        stacked=True,
        sharex=True,
        height_ratios=sizes,
    )
    for axes, (study, rows) in zip(panels, by_study.items(), strict=True):
        area, final = (sort_by_strategy(rows[rows.metric == x]) for x in ("area", "final"))
        draw_differences(axes, area, colours)
        axes.plot(100 * final.difference, range(len(final)), "k|", label="Last round")
        axes.set_title(escape_mathtext(collection.get_title(studies, str(study))), loc="left")
    panels[-1].plot([], [], "ko-", label="Mean over the curve")
    figure.legend(*panels[-1].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.supxlabel(DIFFERENCE_LABEL)
    counts = areas.verdict.value_counts()
    caption = (
        f"Over the whole curve, {counts.get('higher', 0)} of {len(areas)} comparisons are above "
        f"random with the same model, and {counts.get('lower', 0)} below. Lines are 95% intervals, "
        "paired by seed; a filled point is significant after Holm's correction within its panel."
    )
    return Exhibit(name, caption, figure, table)


@with_style
def plot_conditions(studies: Studies, table: pd.DataFrame) -> Exhibit:
    """Plot the `table` that `collection.build_conditions_table` gives for `studies`."""
    titles = {name: collection.get_title(studies, name) for name in table.study}
    figure, (axes,) = create_panels(height=0.5 + 0.16 * len(table))
    colours = dict.fromkeys(titles, STRATEGY_COLOURS["evi-bald"])
    draw_differences(axes, table.assign(strategy=table.study), colours, titles)
    figure.supxlabel("Evi-BALD − Random (accuracy points)")
    counts = table.verdict.value_counts()
    caption = (
        f"Over the whole curve, Evi-BALD is above random in {counts.get('higher', 0)} of "
        f"{len(table)} studies and below it in {counts.get('lower', 0)}. Lines are paired 95% "
        "intervals, with a filled point if significant after Holm's correction."
    )
    return Exhibit("conditions", caption, figure, table)


@with_style
def plot_sweep(studies: Studies) -> Exhibit:
    table = collection.build_sweep_table(studies)
    cells, colours = table.drop_duplicates("study"), assign_colours(["random", *table.strategy])
    heights = {name: height for height, name in enumerate(cells.study)}
    figure, (left, right) = create_panels(2, height=0.8 + 0.25 * len(cells), sharey=True)
    left.plot(
        100 * cells.random_area,
        range(len(cells)),
        "|",
        color=colours["random"],
        markersize=9,
        label="Random",
    )
    strategies = table.groupby("strategy")
    offsets = np.linspace(-0.45, 0.45, len(strategies) + 2)[1:-1]
    for (strategy, rows), offset, marker in zip(strategies, offsets, itertools.cycle("osD^v")):
        positions = rows.study.map(heights) + offset
        left.plot(
            100 * rows.area,
            positions,
            marker,
            color=colours[str(strategy)],
            label=escape_mathtext(get_display_name(strategy)),
        )
        for row, height in zip(rows.to_records(), positions, strict=True):
            draw_interval(right, row, height, colours[str(strategy)], marker)
    right.axvline(0, color="black", linewidth=0.7)
    left.set_yticks(range(len(cells)), cells.setting.map(_format_setting), fontsize=6.5)
    left.set(xlabel="Validation\naccuracy (%)", ylim=(len(cells) - 0.5, -0.5))
    right.set_xlabel("Difference from\nRandom (points)")
    figure.legend(loc="outside lower center", ncols=3)
    first = sort_strategies(table.strategy)[0]
    rows = table[table.strategy == first]
    caption = (
        f"{get_display_name(first)} averages above Random in {(rows.difference > 0).sum()} of "
        f"{len(rows)} settings. Accuracy is the mean over the learning curve. "
        "Lines are paired 95% intervals, with a filled point if significant after "
        "Holm's correction over the whole sweep."
    )
    return Exhibit("sweep", caption, figure, table)


@with_style
def plot_agreement(studies: Studies) -> Exhibit:
    """Plot batch overlap for the sweep cells that differ only in head, or the main study."""
    cells = [c for c in collection.get_sweep_cells(studies).values() if OVERLAP_COLUMN in c.results]
    cells = cells or [collection.get_main_study(studies)]
    by_head = [
        cell for cell in cells if set(collection.find_changed_settings(cell, cells[0])) <= {"head"}
    ]
    audited = pd.concat(cell.results.assign(head=cell.settings["head"]) for cell in by_head)
    overlap = audited.dropna(subset=OVERLAP_COLUMN).groupby(["head", "round"], sort=False)
    curves = overlap.audit_batch_overlap.mean().reset_index()
    figure, (axes,) = create_panels()
    for (head, curve), marker in zip(curves.groupby("head", sort=False), "osD^v", strict=False):
        axes.plot(
            curve["round"],
            100 * curve.audit_batch_overlap,
            marker=marker,
            markersize=2.5,
            label=f"α = {head}",
        )
    axes.set(xlabel="Round", ylabel="Picks shared by T and I (%)", ylim=(-3, 103))
    axes.locator_params(axis="x", integer=True)
    figure.legend(loc="outside lower center", ncols=3)
    means = curves.groupby("head", sort=False).audit_batch_overlap.mean()
    summary = ", ".join(f"{share:.0%} with {head}" for head, share in means.items())
    caption = f"On the same pool, the Taylor and exact scores share on average {summary}."
    return Exhibit("agreement", caption, figure, curves)


def _format_setting(setting: str) -> str:
    """Put each changed setting on its own line, in words."""
    words = setting.replace("_", " ").replace("kl ", "KL ").replace("loss = expected-", "expected ")
    return escape_mathtext(words).replace(", ", ",\n")
