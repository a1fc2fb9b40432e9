"""`check`: a user's formula."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from evibald.commands import check_options
from evibald.commands.options import AsJson
from evibald.terminal import print_note, print_result, show_spinner
from evibald.user_code import load_function, load_function_or_name
lazy from approx import testing
lazy from paper_figures.pages.check_page import write_check_page


def check(
    function: check_options.FormulaName,
    against: Annotated[
        str | None,
        Option(
            "--against",
            "--quantity",
            help="What it should equal: a function, or a name in approx. By default bald, if it "
            "is a function of alpha.",
        ),
    ] = None,
    rounding: Annotated[
        bool, Option("--rounding", help="Compare it with its own true value.")
    ] = False,
    gradient: Annotated[
        bool, Option("--gradient", help="As --rounding, with its gradient.")
    ] = False,
    inputs: check_options.Inputs = "alpha",
    rtol: check_options.RelativeTolerance = None,
    atol: check_options.AbsoluteTolerance = 0.0,
    min_alpha: check_options.MinAlpha = None,
    max_alpha: check_options.MaxAlpha = None,
    classes: check_options.Classes = "",
    dtype: check_options.DtypeName = None,
    seed: check_options.Seed = 0,
    timeout: Annotated[float, Option(help="Seconds after which the check is undecided.")] = 60.0,
    as_json: AsJson = False,
    out: Annotated[
        Path | None, Option(help="A directory for a page of the errors and the line at fault.")
    ] = None,
) -> None:
    """Test a NumPy, SciPy, torch or JAX formula, and find the line at which it fails.

    Exits with 1 if it fails.
    """
    if against and (rounding or gradient):
        raise ValueError(
            "--against compares with another formula, and --rounding or --gradient with "
            "itself; give one"
        )
    options = check_options.parse_domain(inputs, min_alpha, max_alpha, classes, dtype)
    options |= {"rtol": rtol, "atol": atol, "seed": seed, "timeout": timeout}
    formula = load_function(function)
    other = against and load_function_or_name(against)
    with show_spinner("Checking"):
        if other or not (rounding or gradient or inputs != "alpha"):
            result = testing.check_formula(formula, other or "bald", **options)
        else:
            result = testing.check_rounding(formula, gradient=gradient, **options)
    if result.diagnosis == "wrong" and not other:
        print_note(
            "It was compared with bald. If it computes something else, add --rounding or --against."
        )
    print_result(result, as_json)
    if result.diagnosis == "unstable" or (gradient and result.diagnosis == "wrong"):
        flags = {
            "--inputs": None if inputs == "alpha" else inputs,
            "--rtol": rtol,
            "--atol": atol or None,
            "--min-alpha": min_alpha,
            "--max-alpha": max_alpha,
            "--classes": classes or None,
            "--dtype": dtype,
        }
        flag_arguments = [str(x) for pair in flags.items() if pair[1] is not None for x in pair]
        command = ["evibald", "repair", function, *flag_arguments, *["--gradient"] * gradient]
        print_note(f"To generate a stable version, run: {shlex.join(command)}")
    if out is not None:
        print_note(f"wrote {write_check_page(out, result)}")
    raise Exit(0 if result.passed else 1)
