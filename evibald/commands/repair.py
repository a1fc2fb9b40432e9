"""`repair`: a stable version of a user's formula."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from evibald.commands import check_options
from evibald.commands.options import AsJson
from evibald.terminal import print_note, print_result, show_spinner
from evibald.user_code import get_script_path, load_function
lazy from analysis.files.output import require_valid_output, write_editable_file
lazy from approx import testing
lazy from paper_figures.pages.repair_page import write_repair_page


def repair(
    function: check_options.FormulaName,
    gradient: Annotated[bool, Option("--gradient", help="Repair its gradient too.")] = False,
    inputs: check_options.Inputs = "alpha",
    rtol: check_options.RelativeTolerance = None,
    atol: check_options.AbsoluteTolerance = 0.0,
    min_alpha: check_options.MinAlpha = None,
    max_alpha: check_options.MaxAlpha = None,
    classes: check_options.Classes = "",
    dtype: check_options.DtypeName = None,
    seed: check_options.Seed = 0,
    timeout: Annotated[float, Option(help="In seconds.")] = 120.0,
    as_json: AsJson = False,
    out: Annotated[
        Path | None, Option(help="A new file for the source, which is written if it passes.")
    ] = None,
    page: Annotated[
        Path | None, Option(help="A directory for a page of the errors before and after.")
    ] = None,
) -> None:
    """Write a verified, numerically stable version of a NumPy, SciPy, torch or JAX formula.

    Your file is never edited. Exits with 1 unless the result passes.
    """
    options = check_options.parse_domain(inputs, min_alpha, max_alpha, classes, dtype)
    for path in filter(None, (out, page)):
        require_valid_output(path, [get_script_path(function)], is_editable=path is out)
    formula = load_function(function)
    with show_spinner("Repairing"):
        result = testing.repair_formula(
            formula, gradient=gradient, rtol=rtol, atol=atol, seed=seed, timeout=timeout, **options
        )
    print_result(result, as_json)
    if out is not None and result.passed and result.source:
        write_editable_file(out, result.source.encode())
        print_note(f"wrote {out}")
    elif out is not None:
        print_note(f"{out} was not written, since there is no verified source")
    if page is not None:
        print_note(f"wrote {write_repair_page(page, result)}")
    raise Exit(0 if result.passed else 1)
