"""A repair: the errors before and after, and the new source."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from paper_figures.drawing.colours import BLUE, RED
from paper_figures.drawing.exhibit import Exhibit, create_panels, with_style
from paper_figures.pages import error_scatter
from paper_figures.pages.page import Listing, Part, Section, write_page
lazy from approx.testing import FormulaRepair

COLOURS = {"original": RED, "repaired": BLUE}


def write_repair_page(directory: Path, repair: FormulaRepair) -> Path:
    sections = [Section("Source", [Listing(repair.source.splitlines())])] if repair.source else []
    if repair.before.trials:
        errors = {"Before": repair.before.worst_errors, "After": repair.after.worst_errors}
        table = pd.DataFrame(errors).map("{:.1e}".format, na_action="ignore").fillna("")
        parts: list[Part] = [plot_repair_errors(repair), table.reset_index(names="Regime")]
        sections.insert(0, Section("Errors", parts))
    return write_page(directory, f"Repair of {repair.before.name}", repair.summary, sections)


@with_style
def plot_repair_errors(repair: FormulaRepair) -> Exhibit:
    checks = {"original": repair.before}
    if repair.after is not repair.before:
        checks["repaired"] = repair.after
    trials = [trial for check in checks.values() for trial in check.trials]
    data = error_scatter.tabulate_trials(replace(repair.before, trials=trials))
    data["function"] = [name for name, check in checks.items() for _ in check.trials]
    x_column = error_scatter.find_explanatory_column(
        data[data.function == "original"].drop(columns="function")
    )
    rtol = repair.before.rtol
    figure, (axes,) = create_panels()
    colours = {name: COLOURS[name] for name in checks}
    error_scatter.draw_trials(axes, data, x_column, colours, "function", rtol)
    counts = [
        f"the {name} function on {(errors > rtol).sum():,} of {len(errors):,}"
        for name, errors in data.groupby("function").error
    ]
    figure.legend(loc="outside upper center", ncols=3, markerscale=2.5)
    caption = (
        f"The error exceeds {rtol:g} for {' and for '.join(counts)} inputs. "
        + error_scatter.CLIPPING_NOTE
    )
    return Exhibit("repair_errors", caption, figure, data)
