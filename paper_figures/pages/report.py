"""The report of `evibald reproduce`, which separates this run's results from recorded ones."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import approx
from analysis.claims.ledger import Entry, sort_failures_first
from analysis.remainder.auditing import Audit
from analysis.remainder.extremes import worst_case
from analysis.remainder.pools import audit
from analysis.remainder.root_score import root_bald
from analysis.studies import collection, recorded, statistics
from analysis.studies.collection import Studies, Study
from approx.backends.validation import Floats
from approx.testing import FormulaCheck
from paper_figures.drawing.exhibit import Exhibit, render_exhibits
from paper_figures.drawing.names import get_display_name
from paper_figures.pages import findings
from paper_figures.pages.check_page import describe_failure, plot_errors
from paper_figures.pages.page import Part, Section, write_page
from paper_figures.remainder.audit_figures import plot_picks
from paper_figures.remainder.grid_figures import plot_peak_map, plot_standard_exhibits
from paper_figures.remainder.logit_maps import plot_logit_maps
from paper_figures.remainder.remainder_maps import plot_ratio_map
from paper_figures.studies import gallery, paper
from paper_figures.studies.logistic_figures import (
    PlanarRun,
    plot_gain_over_plane,
    plot_logistic_curves,
)
from paper_figures.studies.study_figures import plot_curves_exhibit

COMPUTED = "Computed by this run."
RECORDED = f"{recorded.ORIGIN}; not computed by this run."
SCORES = approx.taylor_bald, root_bald
PUBLISHED_SETTINGS = (
    "initial_labels",
    "rounds",
    "query_size",
    "epochs",
    "batch_size",
    "ensemble_size",
)

LEDGER_NOTE = (
    "BALD, Bayesian active learning by disagreement, scores a sample by the information that its "
    "label would give about a model. Li and Shi's Evi-BALD paper approximates that score, and "
    "Arnavaz et al.'s slides approximate it for logistic regression. These are their claims. "
    "Open one for its evidence."
)
DEFINITIONS = (
    "I is the exact BALD score of a Dirichlet with parameters α and total α₀. "
    "T = (K − 1)/(2(α₀ + 1)) is the paper's Taylor approximation, and T − I is the mean of "
    "the remainder R₃ that it omits."
)
MODELS_NOTE = (
    "These models differ only in their head, the function that turns logits into α. Each was "
    "trained on the labels that one Evi-BALD run had at its middle round."
)
LOGISTIC_NOTE = (
    "Arnavaz et al. pick the sample that most lowers the entropy of the Laplace posterior. Like "
    "Evi-BALD, they replace an exact information gain with a quadratic expansion."
)
CHECK_NOTE = (
    "A check runs unchanged code in exact arithmetic, and compares. Here it is given "
    "the entropy of torch's own Dirichlet distribution."
)
ROOT_SCORE_NOTE = (
    "root_bald is (Σ g(αₖ) − g(α₀))/α₀ with g(x) = √(x(x + 0.014)) / (2x + 0.38). The table has "
    "each score's extreme ratios to the exact one, and the share of the exact picks that it makes."
)
TABLE_NOTE = "Table 1. Our hardware is not the authors', so compare the ratios and not the seconds."


class StaticParts(NamedTuple):
    """The parts that need none of this run's studies, and so can be made while those run."""

    remainder: list[Part]
    check: list[Part]
    recorded: list[Part]
    logit_maps: Exhibit
    root_map: Exhibit
    score_ranges: pd.DataFrame
    recorded_findings: list[str]
    table1_files: Mapping[str, bytes]


def render_static_parts(record: Studies, check: FormulaCheck) -> StaticParts:
    times = paper.build_table1(gallery.get_timed_study(record).results)
    parts = StaticParts(
        [DEFINITIONS, *plot_standard_exhibits()],
        [CHECK_NOTE, f"{check.verdict}.", *describe_failure(check), plot_errors(check)],
        [*gallery.plot_study_exhibits(record), TABLE_NOTE, paper.stack_table1(times)],
        plot_logit_maps(),
        plot_peak_map("root_map", root_bald, (0.005, 0.05)),
        build_score_ranges(),
        findings.describe_recorded(record),
        paper.render_table1(times),
    )
    drawn = [*parts.remainder, *parts.check, *parts.recorded, parts.logit_maps, parts.root_map]
    render_exhibits(part for part in drawn if isinstance(part, Exhibit))
    return parts


def write_report(
    directory: Path,
    study: Study,
    pools: Mapping[str, Floats],
    ledger: Sequence[Entry],
    record: Studies,
    logistic: Studies,
    planes: Mapping[str, PlanarRun],
    static: StaticParts,
) -> Path:
    """`pools` holds, for each head, the α that a model with that head gave the unlabelled pool."""
    data = study.data["name"]
    audits = {head: audit(alpha, study.settings["query_size"]) for head, alpha in pools.items()}
    opening = [
        findings.describe_ledger(ledger),
        findings.describe_remainder(study.data["classes"]),
        *static.recorded_findings,
        findings.describe_difference(study, f"In this run, on {data}"),
        findings.describe_picks(audits, data),
        findings.describe_logistic(logistic),
    ]
    scatter = plot_picks({f"α = {head}": result for head, result in audits.items()})
    outputs: list[Part] = [MODELS_NOTE, plot_ratio_map(pools), scatter, build_advice_table(audits)]
    scores = add_pick_overlaps(static.score_ranges, pools, study.settings["query_size"])
    regression: list[Part] = [
        LOGISTIC_NOTE,
        static.logit_maps,
        plot_gain_over_plane(planes),
        plot_logistic_curves(logistic),
    ]
    sections = [
        Section("The claims", [LEDGER_NOTE, sort_failures_first(ledger)], "Judged by this run."),
        Section("Where the remainder matters", static.remainder, COMPUTED),
        Section("A formula checked", static.check, COMPUTED),
        Section(f"A model's own outputs on {data}", outputs, COMPUTED),
        Section("A closer score", [ROOT_SCORE_NOTE, scores, static.root_map], COMPUTED),
        Section(f"Active learning on {data}", build_study_parts(study), COMPUTED),
        Section("The paper's experiment", static.recorded, RECORDED),
        Section("Bayesian logistic regression", regression, COMPUTED),
        Section("Settings", [build_settings_table(study, record[collection.MAIN])]),
    ]
    return write_page(
        directory, "Evi-BALD and its remainder", opening, sections, static.table1_files
    )


def build_score_ranges() -> pd.DataFrame:
    rows = []
    for score in SCORES:
        row = {"Score": getattr(score, "__name__", "")}
        for min_alpha in (1, 0.01):
            lowest, highest = worst_case(score, alpha_range=(min_alpha, 1e9))
            row[f"α ≥ {min_alpha}"] = f"{lowest.ratio:.3f} to {highest.ratio:.3f}"
        rows.append(row)
    return pd.DataFrame(rows)


def add_pick_overlaps(
    table: pd.DataFrame, pools: Mapping[str, Floats], batch_size: int
) -> pd.DataFrame:
    overlaps = {
        f"Picks, {head}": [
            f"{audit(alpha, batch_size, approximation=score).batch_overlap:.0%}" for score in SCORES
        ]
        for head, alpha in pools.items()
    }
    return table.assign(**overlaps)


def build_advice_table(audits: Mapping[str, Audit]) -> pd.DataFrame:
    rows = [(head, a.ratio_median, a.kendall_tau, a.advice) for head, a in audits.items()]
    return pd.DataFrame(rows, columns=["Head", "Median T/I", "Kendall's τ", "Advice"]).round(3)


def build_study_parts(study: Study) -> list[Part]:
    differences = statistics.paired_differences(study.results)
    points = differences[["difference", "low", "high", "detectable"]] * 100
    signed = points.map("{:+.2f}".format)
    table = {
        "Strategy": differences.strategy.map(get_display_name),
        "Difference from random (points)": signed.difference,
        "95% interval": signed.low + " to " + signed.high,
        "Holm's p": differences.p_holm.map("{:.2g}".format),
        "Detectable (points)": points.detectable.map("{:.2f}".format),
        "Verdict": differences.verdict,
    }
    return [plot_curves_exhibit(study.results), pd.DataFrame(table)]


def build_settings_table(study: Study, record: Study) -> pd.DataFrame:
    rows = [
        (
            name,
            str(study.settings[name]),
            str(value),
            "the paper's" if name in PUBLISHED_SETTINGS else "ours",
        )
        for name, value in record.settings.items()
        if value is not None
    ]
    return pd.DataFrame(rows, columns=["Setting", "This run", "Recorded", "The recorded one is"])
