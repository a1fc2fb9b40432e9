"""All figures for which a set of studies has data."""

import pandas as pd

from analysis.studies import collection, statistics
from analysis.studies.collection import Studies
from paper_figures.drawing.exhibit import Exhibit
from paper_figures.studies import comparisons, paper
from paper_figures.studies.diagnosis_figure import plot_picked_images
from paper_figures.studies.logistic_figures import plot_logistic_curves
from paper_figures.studies.study_figures import plot_curves_exhibit


def get_timed_study(studies: Studies) -> collection.Study:
    return studies.get(collection.TIMING) or collection.get_main_study(studies)


def plot_study_exhibits(studies: Studies) -> list[Exhibit]:
    main = collection.get_main_study(studies)
    results = main.results[~main.results.strategy.isin(statistics.CONTROLS.values())]
    results = results if len(results) else main.results
    if {"evi-bald", "random"} <= set(results.strategy):
        exhibits = [paper.plot_method_comparison(main.results)]
    else:
        exhibits = [plot_curves_exhibit(results, "figure1")]
    if main.settings.get("learner") == "logistic":
        exhibits.append(plot_logistic_curves({main.data["name"]: main}))
    if "ensemble_accuracy" in results.dropna(axis=1, how="all"):
        exhibits.append(paper.plot_ensemble_ablation(results))
    exhibits.append(paper.plot_time_per_round(get_timed_study(studies).results))
    if len(table := collection.build_conditions_table(studies)) > 1:
        exhibits.append(comparisons.plot_conditions(studies, table))
    if main.diagnosis is not None:
        exhibits.append(plot_picked_images(main.diagnosis))
    comparable = comparisons.select_comparable(studies)
    batches = {k: study for k, study in comparable.items() if k.startswith(collection.BATCHES)}
    if others := {k: study for k, study in comparable.items() if k not in batches}:
        exhibits.append(comparisons.plot_differences(others))
    if any(map(collection.has_comparison, collection.get_sweep_cells(studies).values())):
        exhibits.append(comparisons.plot_sweep(studies))
    if comparisons.OVERLAP_COLUMN in results:
        exhibits.append(comparisons.plot_agreement(studies))
    if batches:
        batch_results = next(iter(batches.values())).results
        exhibits.append(plot_curves_exhibit(_select_coverage_pairs(batch_results), "batch_curves"))
        exhibits.append(comparisons.plot_differences(batches, "batch_differences"))
    return exhibits


def _select_coverage_pairs(results: pd.DataFrame) -> pd.DataFrame:
    """Select the runs of random, and of each score with and without coverage."""
    covering = {name for name in results.strategy if name.endswith("-coverage")}
    base_scores = {name.removesuffix("-coverage") for name in covering}
    return results[results.strategy.isin({"random", *covering, *base_scores})]
