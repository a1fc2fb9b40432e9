"""The options for a user's function and its domain, in `check`, `repair` and `prove`."""

from typing import Annotated, Any

from typer import Argument, Option

from evibald.terminal import split_commas
lazy from approx.testing.inputs import arguments
lazy from approx.tracing.containers import FORMATS, parse_dtype

FormulaName = Annotated[
    str,
    Argument(metavar="FILE.py:FUNCTION", help="Or module:function; in NumPy, SciPy, torch or JAX."),
]
Inputs = Annotated[
    str,
    Option(
        help="Its arguments: alpha, logits, probabilities, labels, one-hot, reals, integers, "
        "or a range such as 0:100."
    ),
]
RelativeTolerance = Annotated[
    float | None, Option(help="Allowed error; 1e-10, or 1e-5 in float32.")
]
AbsoluteTolerance = Annotated[float, Option(help="Allowed absolute error.")]
MinAlpha = Annotated[float | None, Option(help="The smallest alpha to try; 1e-12.")]
MaxAlpha = Annotated[float | None, Option(help="The largest alpha to try; 1e12.")]
Classes = Annotated[str, Option(help="The values of K to try; 2,3,4,5,10,100,2000.")]
DtypeName = Annotated[str | None, Option(help="float64, float32, float16 or bfloat16.")]
Seed = Annotated[int, Option(min=0, help="Seeds the random inputs.")]


def parse_domain(
    inputs: str, min_alpha: float | None, max_alpha: float | None, classes: str, dtype: str | None
) -> dict[str, Any]:
    """The domain's flags, as keyword arguments of a check or a repair."""
    low, high = FORMATS[parse_dtype(dtype)[0] or "float64"].alpha_range
    low, high = low if min_alpha is None else min_alpha, high if max_alpha is None else max_alpha
    return {
        "inputs": parse_inputs(inputs),
        "alpha_range": (low, high),
        "classes": parse_classes(classes) or None,
        "dtype": dtype,
    }


def parse_classes(text: str) -> list[int]:
    """Parse `--classes`, such as `2,10`."""
    if not all(map(str.isdecimal, split_commas(text))):
        raise ValueError(f"--classes must be integers, as in 2,10; got {text}")
    return [int(count) for count in split_commas(text)]


def parse_inputs(text: str) -> list[arguments.Argument | str]:
    """Parse `--inputs`, such as `alpha,one-hot,0:1`."""
    return [_parse_input(item) for item in split_commas(text)]


def _parse_input(text: str) -> arguments.Argument | str:
    if ":" not in text:
        return arguments.Labels(one_hot=True) if text == "one-hot" else text
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        raise ValueError(
            f"a range in --inputs must be two numbers, as in 0:1; got {text}"
        ) from None
    return arguments.Reals(low, high)
