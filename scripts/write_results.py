"""Rewrite the tables and figures of docs/results.md from the record.

A table follows a comment with its key in `TABLES` and its arguments, such as
<!-- differences paper -->.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from analysis.studies import collection, statistics
from paper_figures.drawing.colours import sort_strategies
from paper_figures.drawing.names import get_display_name
from paper_figures.studies import gallery, paper

DOCS = Path(__file__).parents[1] / "docs"
MARKED_TABLE = re.compile(r"^(<!-- ([\w -]+) -->\n)(?:\n(?:\|.*\n)+)?", re.M)


def format_starred(row: statistics.Difference) -> str:
    star = r"\*" * (row.verdict != "no difference shown")
    return statistics.format_difference(row).replace("-", "−") + star


def format_markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def tabulate_differences(name: str) -> str:
    results = collection.load_recorded_studies()[name].results
    area, final = (
        statistics.paired_differences(results, metric=metric).set_index("strategy")
        for metric in ("area", "final")
    )
    labels = statistics.labels_to_reach(results)
    rows = (
        [
            f"`{strategy}`",
            area.seeds[strategy],
            format_starred(area.loc[strategy]),
            f"{100 * area.detectable[strategy]:.1f}",
            format_starred(final.loc[strategy]),
            "not reached" if pd.isna(labels[strategy]) else f"{labels[strategy]:,.0f}",
        ]
        for strategy in sort_strategies(area.index)
    )
    header = ["Strategy", "Seeds", "Over the curve", "Detectable", "Last round"]
    return format_markdown([*header, "Labels to match"], rows)


def tabulate_conditions() -> str:
    studies = collection.load_recorded_studies()
    rows = []
    for row in collection.build_conditions_table(studies).itertuples():
        final = statistics.pivot_by_seed(studies[row.study].results, "final")["random"].mean()
        title = studies[row.study].title
        rows.append([f"`{row.study}`", title, row.seeds, f"{100 * final:.1f}", format_starred(row)])
    return format_markdown(
        ["Study", "Setting", "Seeds", "Random's final accuracy (%)", "Evi-BALD − random"], rows
    )


def tabulate_mean_of_rounds(name: str) -> str:
    """Weight all rounds equally, as dal-toolbox does; the area halves the first and last."""
    results = collection.load_recorded_studies()[name].results
    means = results.pivot_table("accuracy", "seed", "strategy")
    baselines = statistics.find_baselines(results, None)
    names = means.mean().sort_values(ascending=False).index
    deltas = pd.DataFrame({x: means[x] - means[baselines[x]] for x in names if baselines[x] != x})
    table = statistics.summarise_differences(deltas.rename_axis(columns="strategy"))
    cells = {row.strategy: format_starred(row) for row in table.itertuples()}
    rows = ([f"`{x}`", f"{100 * means[x].mean():.1f}", cells.get(x, "")] for x in names)
    return format_markdown(["Strategy", "Mean accuracy (%)", "Difference from its control"], rows)


def tabulate_times() -> str:
    results = collection.load_recorded_studies()[collection.TIMING].results
    table = paper.build_table1(results).set_index("strategy").rename(index=get_display_name)
    columns = table[["per_round", "paper_per_round", "train_ratio", "paper_train_ratio"]]
    cells = columns.map("{:.2f}".format, na_action="ignore").fillna("")
    header = ["Method", "Seconds per round", "In the paper", "Training ratio", "In the paper"]
    return format_markdown(header, cells.itertuples())


TABLES = {
    "differences": tabulate_differences,
    "conditions": tabulate_conditions,
    "mean_of_rounds": tabulate_mean_of_rounds,
    "times": tabulate_times,
}


def insert_tables(page: str) -> str:
    def render_table(match: re.Match[str]) -> str:
        name, *arguments = match[2].split()
        return f"{match[1]}\n{TABLES[name](*arguments)}"

    return MARKED_TABLE.sub(render_table, page)


if __name__ == "__main__":
    text = insert_tables((DOCS / "results.md").read_text(encoding="utf-8"))
    (DOCS / "results.md").write_text(text, encoding="utf-8")
    for exhibit in gallery.plot_study_exhibits(collection.load_recorded_studies()):
        if f"({exhibit.name}.png)" in text:
            (DOCS / f"{exhibit.name}.png").write_bytes(exhibit.png)
