"""Checking that a predicate is true on all inputs, in floating point and in exact arithmetic."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from approx.interpreters.deadline import DeadlineExceeded
from approx.testing.check import CheckOptions, Inputs
from approx.testing.function_under_test import get_function_name
from approx.testing.predicates import Predicate
from approx.testing.property_results import PropertyCheck
from approx.testing.property_search import PropertySearch
from approx.testing.results import Diagnosis
from approx.testing.timeouts import DEFAULT_TIMEOUT, describe_expiry, enforce_timeout
from approx.tracing.containers import DType


def check_property(
    predicate: Callable[..., object],
    dtype: DType = None,
    *,
    inputs: Inputs = "alpha",
    assume: Callable[..., object] | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    alpha_range: tuple[float, float] | None = None,
    classes: int | Sequence[int] | None = None,
    samples: int = 50,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
) -> PropertyCheck:
    """Search for inputs on which `predicate` is false. A pass is evidence, and no proof.

    The search descends on the margin of the predicate's comparisons, such as `b - a` for `a <= b`,
    so it finds violations that random inputs would miss.

    Parameters
    ----------
    predicate
        A NumPy, SciPy, torch or JAX function that returns booleans, for each row or for the batch.
    rtol, atol
        A comparison of a and b may be off by `atol + rtol·max(|a|, |b|)`; by default, not at all.
        They do not apply where Python code decides the result, as in `np.allclose`.
    dtype, inputs, assume, alpha_range, classes, samples, seed, timeout
        As for `check_rounding`. By default K is 2, 3, 4, 5, 10 and 100.

    Returns
    -------
    PropertyCheck
        `unstable` if it is false only in floating point, and `wrong` if in exact arithmetic.

    Raises
    ------
    TraceError
        If the predicate has no `true_value`.

    Examples
    --------
    >>> from approx.textbook import bald
    >>> check_property(lambda alpha: bald(alpha) >= 0, classes=2).diagnosis
    'unstable'
    >>> check_property(lambda alpha: bald(alpha) <= 0.5, classes=2).diagnosis
    'wrong'
    """
    options = CheckOptions(
        inputs, dtype, rtol, atol, alpha_range, classes, assume, samples, seed, timeout
    )
    result, search = PropertyCheck(get_function_name(predicate), "float64", "undecided"), None
    try:
        with enforce_timeout(timeout):
            function, space = options.prepare(predicate)
            result = replace(result, dtype=function.container.dtype)
            search = PropertySearch(
                Predicate(function, rtol or 0.0, atol), space, np.random.default_rng(seed)
            )
            search.explore_space(samples)
            search.shrink()
            return search.report(result, explains=True)
    except DeadlineExceeded:
        result = search.report(result, explains=False) if search else result
        diagnosis: Diagnosis = "wrong" if result.diagnosis == "wrong" else "undecided"
        notes = (*result.notes, describe_expiry(timeout))
        return replace(result, diagnosis=diagnosis, notes=notes)
