"""Proving that an approximation is within a tolerance at every point of a domain."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from approx import logistic, textbook
from approx.interpreters.deadline import DeadlineExceeded
from approx.proofs.bounds import Bound, Tolerance
from approx.proofs.domains import Domain, Parameter
from approx.proofs.prover import Partition, Prover
from approx.testing.check import validate_tolerances
from approx.testing.function_under_test import get_function_name
from approx.testing.inputs.arguments import (
    Alpha,
    Argument,
    Integers,
    Labels,
    Logits,
    Reals,
    parse_arguments,
    parse_class_counts,
)
from approx.testing.proof_results import BoundCounterexample, Measure, Proof, Status
from approx.testing.timeouts import DEFAULT_TIMEOUT, describe_expiry, enforce_timeout
from approx.tracing.trace import get_parameter_names

type FunctionOrName = str | Callable[..., object]
type Domains = Argument | str | Sequence[Argument | str] | Mapping[str, Argument | str]

DEFAULT_LOGIT_LIMIT = 100.0
STALLED_NOTE = (
    "Splitting stopped before the timeout. The bound may be met with equality there, as at a zero "
    "of the exact value, or a formula may be singular; try a larger atol or a smaller domain."
)


def prove_bound(
    approximation: FunctionOrName,
    exact: FunctionOrName,
    *,
    inputs: Domains = "alpha",
    classes: int | Sequence[int] = 2,
    rtol: float = 0.0,
    atol: float = 0.0,
    alpha_range: tuple[float, float] = (1.0, 1e6),
    timeout: float = DEFAULT_TIMEOUT,
    progress: Callable[[float], None] | None = None,
) -> Proof:
    """Decide whether `|approximation − exact| ≤ atol + rtol·|exact|` throughout a domain.

    The statement is about exact arithmetic on real numbers; `check_rounding` tests the floats. It
    is false at a point where either function has no finite value.

    Parameters
    ----------
    approximation, exact
        NumPy, SciPy, torch or JAX functions that give one value for each row, or the names of
        ours, such as `"taylor_bald"`. They are called on batches of one row.
    inputs
        For each argument an `Alpha`, `Reals`, `Integers`, `Logits` or `Labels`, or its name. A list
        is passed by position, and a dict by keyword. `Logits()` is within ±100.
    classes
        K, or several values of it.
    rtol, atol
        The errors allowed. Where `exact` has a zero, a proof needs an `atol`.
    alpha_range
        The range of the input `"alpha"`.
    timeout
        In seconds. A bound that is neither proved nor refuted by then is `undecided`.
    progress
        Is called with the fraction of the domain that is proved so far.

    Returns
    -------
    Proof
        Its `error_bounds` enclose the largest relative error, or absolute error if `rtol` is 0.

    Raises
    ------
    TraceError
        If a function has no `true_value`.

    Examples
    --------
    >>> def pade(x):
    ...     return 2 * x / (2 + x)
    >>> prove_bound(pade, np.log1p, inputs=Reals(0.01, 1), rtol=0.04).status
    'proved'
    >>> print(prove_bound(pade, np.log1p, inputs=Reals(0.01, 1), rtol=0.03).counterexample)
    At x = 1.0, the approximation is 0.6666666667 and the exact value 0.6931471806.
    """
    validate_tolerances(rtol, atol)
    tolerance, end = Tolerance(float(rtol), float(atol)), time.monotonic() + timeout
    functions = [_resolve_formula(approximation), _resolve_formula(exact)]
    domains = _build_domains(inputs, classes, alpha_range, functions)
    statement = _state_bound(functions, tolerance, domains)
    if isinstance(inputs, Mapping):
        functions = [_bind_keywords(function, list(inputs)) for function in functions]
    provers: list[Prover] = []
    has_expired = False
    for index, domain in enumerate(domains):
        report = progress and partial(_report_progress, progress, index, len(domains))
        remaining = max(end - time.monotonic(), 1e-9) if index else timeout
        try:
            with enforce_timeout(remaining), np.errstate(all="ignore"):
                bound = Bound.trace(functions[0], functions[1], domain, tolerance)
                provers.append(Prover(bound, report))
                provers[-1].run()
        except DeadlineExceeded:
            has_expired = True
            break
    partitions = [x.get_partition() for x in provers]
    partitions += map(Partition.from_domain, domains[len(provers) :])
    expiry = describe_expiry(timeout) if has_expired else None
    return _make_proof(statement, tolerance, [x.bound for x in provers], partitions, expiry)


def _report_progress(
    progress: Callable[[float], None], index: int, count: int, fraction: float
) -> None:
    progress((index + fraction) / count)


def _resolve_formula(formula: FunctionOrName) -> Callable[..., object]:
    if callable(formula):
        return formula
    if formula in textbook.QUANTITIES:
        return getattr(textbook, formula)
    if formula in ("logistic.information_gain", "logistic.moderated"):
        return getattr(logistic, formula.partition(".")[2])
    is_integral = formula in ("logistic.bald", "logistic.predictive")
    raise ValueError(
        f"approximation and exact must be functions, or among {', '.join(textbook.QUANTITIES)}, "
        "logistic.information_gain, logistic.moderated; got "
        f"{'the numerical integral' if is_integral else 'the unknown quantity'} {formula!r}"
    )


def _bind_keywords(function: Callable[..., object], names: Sequence[str]) -> Callable[..., object]:
    if isinstance(function, np.ufunc) or not any(get_parameter_names(function, [""])):
        return function
    return lambda *values: function(**dict(zip(names, values, strict=True)))


def _build_domains(
    inputs: Domains,
    classes: int | Sequence[int],
    alpha_range: tuple[float, float],
    functions: Sequence[Callable[..., object]],
) -> list[Domain]:
    """One for each K, or a single one if no argument has classes."""
    listed = list(inputs.values()) if isinstance(inputs, Mapping) else inputs
    arguments = parse_arguments(listed, alpha_range)
    names = [x.name + str(index + 1) * (len(arguments) > 1) for index, x in enumerate(arguments)]
    for function in reversed(functions):
        names = get_parameter_names(function, names)
    names = list(inputs) if isinstance(inputs, Mapping) else names
    counts = sorted(set(parse_class_counts(classes)))
    return [
        Domain(
            [_make_parameter(*pair, count) for pair in zip(names, arguments, strict=True)], count
        )
        for count in (counts if any(x.has_classes for x in arguments) else [1])
    ]


def _make_parameter(name: str, argument: Argument, class_count: int) -> Parameter:
    match argument:
        case Alpha(low, high):
            if not 0 < low <= high < math.inf:
                raise ValueError(
                    f"alpha must have a positive, finite and ordered range; got {low} to {high}"
                )
            return Parameter(name, low, high, is_per_class=True)
        case Reals(low, high, per_class):
            return Parameter(name, low, high, per_class, isinstance(argument, Integers))
        case Logits(limit):
            limit = limit or DEFAULT_LOGIT_LIMIT
            return Parameter(name, -limit, limit, is_per_class=True)
        case Labels(one_hot=False):
            return Parameter(name, 0, class_count - 1, is_integer=True)
    raise ValueError(
        f"inputs has {argument!r}, whose elements must sum to 1, and a proof needs a range for "
        "each element; take Reals(low, high, per_class=True), and normalise it in the function"
    )


def _state_bound(
    functions: Sequence[Callable[..., object]], tolerance: Tolerance, domains: Sequence[Domain]
) -> str:
    approximation, exact = (
        default if (name := get_function_name(function)) == "<lambda>" else name
        for function, default in zip(functions, ("approximation", "exact"), strict=True)
    )
    rtol, atol = map(_format_number, tolerance)
    terms = [atol] * bool(tolerance.atol) + [f"{rtol}·|{exact}|"] * bool(tolerance.rtol)
    ranges = [
        f"{'each ' * x.is_per_class}{'integer ' * x.is_integer}{x.name} in "
        f"[{_format_number(x.low)}, {_format_number(x.high)}]"
        for x in domains[-1].parameters
    ]
    if domains[0].class_count > 1:
        ranges.insert(0, f"K = {', '.join(str(x.class_count) for x in domains)}")
    return f"|{approximation} − {exact}| ≤ {' + '.join(terms) or 0} for {' and '.join(ranges)}"


def _format_number(value: float) -> str:
    """With all the digits that it needs."""
    return f"{value:g}" if float(f"{value:g}") == value else repr(float(value))


def _make_proof(
    statement: str,
    tolerance: Tolerance,
    bounds: Sequence[Bound],
    partitions: Sequence[Partition],
    expiry: str | None,
) -> Proof:
    counterexample = None
    if violations := [(x.violation, x.domain) for x in bounds if x.violation]:
        (point, *values), domain = max(violations, key=lambda pair: pair[0].rank)
        rows = zip(domain.parameters, domain.build_arguments(point), strict=True)
        counterexample = BoundCounterexample({x.name: row[0].tolist() for x, row in rows}, *values)
    status: Status = "proved" if all(x.is_proved for x in partitions) else "undecided"
    status = "refuted" if counterexample else status
    notes = (expiry or STALLED_NOTE,) if status == "undecided" else ()
    error_bounds = (
        max((x.attained_error for x in bounds), default=0.0),
        max(x.max_error for x in partitions),
    )
    measure: Measure = "relative" if tolerance.rtol else "absolute"
    return Proof(statement, status, measure, error_bounds, counterexample, notes, tuple(partitions))
