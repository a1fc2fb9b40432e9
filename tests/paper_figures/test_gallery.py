import shutil
from importlib import resources
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from al_experiments import STRATEGIES, Dataset, run_study
from analysis import paired_differences
from analysis.claims.published import TABLE_1
from analysis.studies.collection import (
    build_conditions_table,
    build_sweep_table,
    find_changed_settings,
    get_sweep_cells,
    load_recorded_studies,
    load_studies,
)
from evibald import cli
from paper_figures.drawing.names import PAPER_NAMES, get_display_name
from paper_figures.studies import comparisons, paper


def test_recorded_studies_are_complete_and_under_5_mb():
    studies = load_recorded_studies()
    seeds = studies["paper"].results.groupby("strategy").seed.nunique()
    expected = {name: 6 if "ensemble" in name else 20 for name in STRATEGIES}
    assert seeds.to_dict() == expected | {"badge": 6, "batch-bald": 6}
    assert set(studies["timing"].results.groupby("strategy").seed.nunique()) == {3}
    assert [len(cell.results) for cell in get_sweep_cells(studies).values()] == [3 * 4 * 21] * 16
    assert {
        "paper-32",
        "best",
        "cnn",
        "features",
        "candidates-500",
        "fashion-mnist",
    } < studies.keys()
    batches = studies["batches"].results.groupby("strategy").seed.nunique()
    assert set(batches.drop(["dropout-random", "ensemble-random"])) == {20}
    assert len((resources.files("analysis.studies") / "recorded.tar.xz").read_bytes()) < 5e6


def test_best_study_uses_the_sweep_winner_on_new_seeds():
    studies = load_recorded_studies()
    cells = build_sweep_table(studies).query("strategy == 'evi-bald'").set_index("study")
    chosen, best = studies[cells.area.idxmax()], studies["best"]
    assert find_changed_settings(best, chosen) == {"validation_size": 0}
    assert set(best.results.seed).isdisjoint(chosen.results.seed)


@pytest.mark.filterwarnings("error:random trains another model")
def test_figures_command_plots_the_recorded_studies(tmp_path):
    assert cli.run_command(["figures", "--out", str(tmp_path)]) == 0
    for name in (
        "figure1",
        "figure2",
        "figure3",
        "differences",
        "sweep",
        "agreement",
        "conditions",
        "diagnosis",
        "batch_curves",
    ):
        assert {path.suffix for path in tmp_path.glob(f"{name}.*")} == {".pdf", ".png", ".csv"}
    results = load_recorded_studies()["paper"].results
    curve = pd.read_csv(tmp_path / "figure1.csv").query("strategy == 'margin' and labels == 1290")
    final = results.query("strategy == 'margin' and round == 20").accuracy
    assert curve["mean"].item() == pytest.approx(final.mean())
    table = pd.read_csv(tmp_path / "table1.csv", index_col="strategy")
    assert table.paper_total.dropna().to_dict() == TABLE_1.total.to_dict()
    assert table.total_ratio["evi-bald"] == 1


def test_figures_command_plots_a_sweep_and_its_diagnosis(tmp_path):
    design = {
        "strategies": ["evi-bald", "exact-bald", "random"],
        "seeds": 2,
        "rounds": 2,
        "epochs": 3,
    }
    for index, head in enumerate(("softplus+1", "exp")):
        out = tmp_path / "in" / f"sweep-{index}"
        run_study("digits", out=out, head=head, validation_size=99, workers=1, **design)
    figures = ["figures", str(tmp_path / "in"), "--out", str(tmp_path), "--data"]
    assert cli.run_command([*figures, "digits-0-1"]) == 2
    assert cli.run_command([*figures, "digits"]) == 0
    assert set(pd.read_csv(tmp_path / "diagnosis.csv").strategy) == {"evi-bald", "random"}
    assert set(pd.read_csv(tmp_path / "sweep.csv").setting) == {"defaults", "head = exp"}
    assert set(pd.read_csv(tmp_path / "agreement.csv")["head"]) == {"softplus+1", "exp"}


def test_figures_command_skips_plots_without_data(tmp_path):
    source = shutil.copytree(
        Path(__file__).parents[1] / "al_experiments/study/format_1", tmp_path / "in"
    )
    (source / "runs" / "evi-bald.0.json").unlink()
    assert cli.run_command(["figures", str(source), "--out", str(tmp_path)]) == 0
    assert sorted(path.stem for path in tmp_path.glob("*.png")) == ["figure1", "figure2", "figure3"]


def test_table1_escapes_names_for_latex():
    results = load_recorded_studies()["timing"].results.replace({"strategy": {"margin": "a_b%"}})
    assert rb"a\_b\%" in paper.render_table1(paper.build_table1(results))["table1.tex"]


def test_figures_command_accepts_dollar_names_and_sweeps_without_random(tmp_path):
    data = Dataset.from_arrays(np.eye(20), [0, 1] * 10, name="$a^$")
    for name, strategies in (("$_$", ["boundary", "random"]), ("sweep-0", ["boundary"])):
        run_study(data, "logistic", out=tmp_path / name, strategies=strategies, seeds=2, rounds=2)
    assert cli.run_command(["figures", str(tmp_path), "--out", str(tmp_path / "out")]) == 0
    assert set(pd.read_csv(tmp_path / "out/differences.csv").study) == {"$_$"}
    for directory, title in ((tmp_path, r"\$_\$"), (tmp_path / "$_$", r"\$a^\$")):
        (axes,) = comparisons.plot_differences(load_studies(directory)).figure.axes
        assert axes.get_title("left") == title


def test_recorded_studies_are_labelled_by_title_and_not_by_directory_name():
    studies = load_recorded_studies()
    (conditions,) = comparisons.plot_conditions(
        studies, build_conditions_table(studies)
    ).figure.axes
    labels = [label.get_text() for label in conditions.get_yticklabels()]
    assert labels[:2] == ["CIFAR-10, the paper's protocol", "32 labels per round"]
    labels += [axes.get_title("left") for axes in comparisons.plot_differences(studies).figure.axes]
    assert all(labels)
    assert studies.keys().isdisjoint(labels)


def test_figure1_shows_the_papers_methods_above_all_differences_from_random():
    results = load_recorded_studies()["paper"].results
    curves, differences = paper.plot_method_comparison(results).figure.axes
    assert [line.get_label() for line in curves.lines] == list(PAPER_NAMES.values())
    assert len(curves.collections) == 2
    names = [label.get_text() for label in differences.get_yticklabels()]
    points = [line.get_xdata()[0] for line in differences.lines if line.get_marker() == "o"]
    table = paired_differences(results, "random")
    expected = dict(zip(table.strategy.map(get_display_name), 100 * table.difference, strict=True))
    assert "Ensemble, random" in expected
    assert dict(zip(names, points, strict=True)) == pytest.approx(expected)


def test_figure3_legend_matches_its_bars_and_error_bars_are_t_intervals():
    results = load_recorded_studies()["timing"].results
    figure = paper.plot_time_per_round(results).figure
    *phases, error_bars = figure.axes[0].containers
    for handle, bars in zip(figure.legends[0].legend_handles, phases, strict=True):
        assert {bar.get_facecolor() for bar in bars} == {handle.get_facecolor()}
    runs = results.query("strategy == 'evi-bald'").set_index("seed").filter(like="_seconds")
    per_round = runs.sum(axis=1).groupby("seed").sum() / 20
    expected = scipy.stats.ttest_1samp(per_round, 0).confidence_interval()
    assert error_bars.lines[2][0].get_segments()[0][:, 0] == pytest.approx(expected)
