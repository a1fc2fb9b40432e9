"""`check-step`: a user's training step."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

from typer import Argument, Exit, Option

from evibald.commands.options import AsJson
from evibald.terminal import show_spinner
from evibald.user_code import load_function
lazy from approx import testing


def check_step(
    function: Annotated[
        str,
        Argument(
            metavar="FILE.py:FUNCTION",
            help="Takes no arguments and returns (closure, model); closure() returns the loss.",
        ),
    ],
    rtol: Annotated[
        float | None, Option(help="Allowed relative error; the default follows the step's dtypes.")
    ] = None,
    repair: Annotated[
        bool, Option("--repair", help="Also repair each culprit that is a small formula.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compare a training step with float64, and find the lines that need more precision.

    Exits with 1 if it fails or is undecided.
    """
    # Standard output holds only the report, whatever the user's code prints.
    with redirect_stdout(sys.stderr), show_spinner("Checking"):
        create_step = load_function(function)
        try:
            match create_step():
                case (closure, model):
                    result = testing.check_training_step(closure, model, rtol=rtol)
                case other:
                    raise TypeError(f"expected (closure, model); got {type(other).__name__}")
            repairs = [formula.repair() for formula in result.formulas if repair]
        except Exception as error:
            raise ValueError(f"could not check {function}: {error!r}") from error
    if as_json:
        print(json.dumps(result.to_dict() | {"repairs": [x.to_dict() for x in repairs]}, indent=2))
    else:
        print(result, *repairs, sep="\n\n")
        if result.formulas and not repair:
            print("\nPass --repair to make that call.")
    raise Exit(0 if result.passed else 1)
