"""The page for a formula check: its errors, and the faulty line."""

import itertools
import linecache
from pathlib import Path

import pandas as pd

from paper_figures.drawing.colours import EXTENDED_PALETTE
from paper_figures.drawing.exhibit import Exhibit, create_panels, with_style
from paper_figures.pages import error_scatter
from paper_figures.pages.page import Listing, Part, Section, write_page
lazy from approx.testing import Culprit, FormulaCheck

CONTEXT_LINE_COUNT = 6


def write_check_page(directory: Path, result: FormulaCheck) -> Path:
    worst = [(regime, f"{error:.1e}") for regime, error in result.worst_errors.items()]
    regimes = pd.DataFrame(worst, columns=["Regime", "Worst error"])
    sections = [Section("Errors", [plot_errors(result), regimes])] if result.trials else []
    if parts := describe_failure(result):
        sections.insert(0, Section("What fails", parts))
    return write_page(
        directory, f"Check of {result.name}", [result.verdict, *result.notes], sections
    )


def describe_failure(result: FormulaCheck) -> list[Part]:
    parts: list[Part] = []
    if culprit := result.culprit:
        parts += [
            f"In {Path(culprit.file).name}, line {culprit.line}: {culprit.description}.",
            _list_source(culprit),
        ]
        parts += [f"Try {culprit.cure}.".replace("`", "")] * bool(culprit.cure)
    if case := result.counterexample:
        outcome = case.problem or f"{case.actual:.7g}"
        parts += [
            f"On this input it gives {outcome}, where {case.expected:.7g} is expected.",
            Listing(case.code.splitlines()),
        ]
    return parts


@with_style
def plot_errors(result: FormulaCheck) -> Exhibit:
    trials = error_scatter.tabulate_trials(result)
    x_column = error_scatter.find_explanatory_column(trials)
    figure, (axes,) = create_panels(height=2.6)
    colours = dict(zip(trials.regime.unique(), itertools.cycle(EXTENDED_PALETTE)))
    error_scatter.draw_trials(axes, trials, x_column, colours, "regime", result.rtol)
    figure.legend(loc="outside lower center", ncols=4, markerscale=2.5)
    caption = (
        f"The error exceeds the tolerance on {(trials.error > result.rtol).sum():,} of "
        f"{len(trials):,} inputs. Each colour is a regime, or family of inputs. "
        + error_scatter.CLIPPING_NOTE
    )
    return Exhibit("errors", caption, figure, trials)


def _list_source(culprit: Culprit) -> Listing:
    first = max(culprit.line - CONTEXT_LINE_COUNT, 1)
    lines = linecache.getlines(culprit.file)[first - 1 : culprit.line + CONTEXT_LINE_COUNT]
    return Listing([line.rstrip() for line in lines], culprit.line - first)
