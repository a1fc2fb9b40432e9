"""Checking a formula against another, and telling a wrong one from an unstable one."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from approx.averages.dirichlet import ALPHA_RANGE, QUADRATURE_CLASSES
from approx.averages.integration import Expectation
from approx.testing.check import Check, CheckOptions, Inputs
from approx.testing.function_under_test import get_function_name
from approx.testing.inputs.arguments import CLASSES
from approx.testing.inputs.distribution_parameters import list_default_domains
from approx.testing.oracles import select_oracle
from approx.testing.results import FormulaCheck
from approx.testing.timeouts import DEFAULT_TIMEOUT
from approx.tracing.containers import DType

INTEGRAL_RTOL = 1e-8


def check_formula(
    fn: Callable[..., object],
    other: str | Callable[..., object] = "bald",
    rtol: float | None = None,
    *,
    quantity: str | None = None,
    atol: float = 0.0,
    inputs: Inputs = "alpha",
    assume: Callable[..., object] | None = None,
    alpha_range: tuple[float, float] | None = None,
    classes: int | Sequence[int] | None = None,
    dtype: DType = None,
    samples: int = 200,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
) -> FormulaCheck:
    """Compare `fn` with one of our quantities, or with the true value of another function.

    Parameters
    ----------
    fn
        A NumPy, SciPy, torch or JAX function. A NaN or an exception is a finding.
    other, quantity
        A function of the same arguments, or a name in `approx`, such as `bald`. With an
        `expectation`, the defaults are its distribution's parameters, and an `rtol` of 1e-8.
    rtol, atol, inputs, assume, alpha_range, classes, dtype, samples, seed, timeout
        As in `check_rounding`. For the remainder, `rtol` is relative to `|R| + T/(α₀ + 1)`.

    Returns
    -------
    FormulaCheck
        It is `wrong` if the two true values differ by more than `atol + rtol·|reference|`, and
        `unstable` if only the floats of `fn` do. A function that cannot be traced is compared by
        its floats, and a failure is then `undecided`.

    Examples
    --------
    >>> def variance(alpha):
    ...     p, total = alpha[:, 0] / alpha.sum(-1), alpha.sum(-1)
    ...     return p * (alpha[:, 1:].sum(-1) / total) / (total + 1)
    >>> check_formula(lambda alpha: variance(alpha) * 1.01, variance, classes=2).diagnosis
    'wrong'
    """
    other, min_rtol = quantity or other, 0.0
    if isinstance(other, Expectation):
        alpha_range, min_rtol = alpha_range or ALPHA_RANGE, INTEGRAL_RTOL
        if isinstance(inputs, str) and inputs == "alpha":
            inputs = list_default_domains(other.distribution)
        if classes is None:
            classes = CLASSES if other.options.per_class else QUADRATURE_CLASSES
    options = CheckOptions(
        inputs, dtype, rtol, atol, alpha_range, classes, assume, samples, seed, timeout
    )
    name = other if isinstance(other, str) else get_function_name(other)
    check = Check(replace(options, min_rtol=min_rtol), get_function_name(fn), name)
    return check.run(fn, lambda _, space: select_oracle(other, space))
