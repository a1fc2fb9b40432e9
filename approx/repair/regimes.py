"""Joining two candidates by a threshold, with a safe input for each branch."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from approx.backends.validation import Floats
from approx.repair.objective import FAILURE_PENALTY, Objective, compute_losses
from approx.repair.ranges import Ranges
from approx.repair.terms import (
    AXIS_OPS,
    CONDITION_OPS,
    Term,
    list_subterms,
    make_term,
    replace_subterms,
)

SAFE_VALUES = (1, 2, Fraction(1, 2), -1, 0, Fraction(-1, 2), Fraction(1, 4), 10)
MAX_FEATURE_COUNT, MAX_SINGLE_LEAF_COUNT, MIN_COUNTED_ERROR = 16, 4, 0.4


def make_select(operands: Sequence[Term], objective: Objective) -> Term:
    """`where`, with neither branch infinite or NaN where the other is selected."""
    condition, first, second = operands
    shared = set(list_subterms(first)) & set(list_subterms(second))
    branches = (
        _protect_branch(branch, condition, is_first, shared, objective)
        for branch, is_first in ((first, True), (second, False))
    )
    return make_term("select", condition, *branches)


def _protect_branch(
    branch: Term, condition: Term, is_first: bool, shared: set[Term], objective: Objective
) -> Term:
    if objective.is_finite(branch):
        return branch

    def is_interior(term: Term) -> bool:
        is_rowwise = term.op in AXIS_OPS and not condition.varies_along(term.attribute)
        is_inner = term not in shared or term.op in CONDITION_OPS
        return is_inner and term.op != "cast" and (term.is_elementwise or is_rowwise)

    leaves = [x for x in list_subterms(branch, is_interior) if x.is_array and not is_interior(x)]
    leaves = [x for x in leaves if x.op not in CONDITION_OPS and x is not branch]

    def guard_leaves(values: dict[Term, Fraction | int]) -> Term:
        guarded = {
            leaf: make_term("select", condition, *(leaf, value)[:: 1 if is_first else -1])
            for leaf, value in values.items()
        }
        return replace_subterms(branch, guarded)

    choices = [
        {leaf: value} for leaf in leaves[:MAX_SINGLE_LEAF_COUNT] for value in SAFE_VALUES[:3]
    ]
    choices += [dict.fromkeys(leaves, value) for value in SAFE_VALUES]
    choices += [{x: n + 1 for n, x in enumerate(ordered)} for ordered in (leaves, leaves[::-1])]
    # If none is finite, the cause may be a case in which the branch is selected.
    fallback = guard_leaves(dict.fromkeys(leaves, 1))
    return next(filter(objective.is_finite, map(guard_leaves, choices)), fallback)


def _find_difference(first: Term, second: Term) -> tuple[Term, Term]:
    """The smallest pair of subterms in which the two differ."""
    left, other = first, second
    while len({(x.op, x.attribute, len(x.inputs)) for x in (left, other)}) == 1:
        pairs = [x for x in zip(left.inputs, other.inputs, strict=True) if x[0] is not x[1]]
        if len(pairs) != 1 or pairs[0][0].shape != pairs[0][1].shape:
            break
        if pairs[0][0].op in CONDITION_OPS or replace_subterms(first, dict(pairs)) is not second:
            break
        ((left, other),) = pairs
    return left, other


def _choose_round_number(low: float, high: float) -> Fraction:
    """A number with few digits in (low, high], near the middle."""
    sign, (small, large) = math.copysign(1, high), sorted((abs(low), abs(high)))
    middle = sign * math.sqrt(max(small, large / 1e8)) * math.sqrt(large)
    powers = [f"{sign:g}e{round(math.log10(abs(middle)))}"]
    texts = [*powers, *(f"{middle:.{digits}e}" for digits in range(17))]
    return Fraction(next((x for x in texts if low < float(x) <= high), high))


def _fit_threshold(
    values: Floats, below: Floats, above: Floats
) -> tuple[float, str, Fraction] | None:
    """The least total of `below` under a threshold and `above` over it, and the comparison."""
    if not np.isfinite(values).all():
        return None
    order = np.argsort(values)
    values, totals = values[order], above.sum() + np.cumsum((below - above)[order])[:-1]
    totals[values[:-1] == values[1:]] = np.inf
    if not np.isfinite(totals).any():
        return None
    # Within two bits of the best, the differences are noise.
    best, is_worse = totals.argmin(), np.isfinite(totals) & (totals > totals.min() + 2)
    worse = np.r_[-1, np.flatnonzero(is_worse), len(totals)]
    plateau = np.arange(worse[worse < best].max() + 1, worse[worse > best].min())
    first, last = plateau[np.isfinite(totals[plateau])][[0, -1]]
    low, high = values[first], values[last + 1]
    if low <= 0 <= high:
        return totals[best], "less" if low < 0 else "less_equal", Fraction(0)
    return totals[best], "less", _choose_round_number(low, high)


def _list_features(parts: Sequence[Term], hints: Sequence[Term]) -> list[Term]:
    subterms = [x for part in parts for x in list_subterms(part)]
    arguments = [
        operand
        for x in subterms
        if x.is_elementwise and x.op not in ("add", "subtract", "multiply", "negative", "cast")
        for operand in x.inputs
    ]
    parameters = [x for x in subterms if x.op == "parameter"]
    candidates = [*hints, *parameters, *sorted(arguments, key=lambda x: x.sort_key)]
    features = (x for x in candidates if x.is_array and x.op not in CONDITION_OPS)
    return list(dict.fromkeys(features))[:MAX_FEATURE_COUNT]


def join_by_regime(
    terms: tuple[Term, Term],
    errors: tuple[Floats, Floats],
    hints: Sequence[Term],
    objective: Objective,
    ranges: Ranges,
) -> Iterator[tuple[Term, Term]]:
    """Terms that select between two equal ones, each with a condition that fits their errors."""
    parts = _find_difference(*terms)
    # Errors near the tolerance count too, so that a threshold keeps its distance from failures.
    losses = [
        compute_losses(x) + FAILURE_PENALTY * (x.clip(MIN_COUNTED_ERROR, 1) - MIN_COUNTED_ERROR)
        for x in errors
    ]

    def is_signed(feature: Term) -> bool:
        return not ranges.is_non_negative(feature)

    fits: list[tuple[int, int, tuple[str, Fraction], Term, Term, int]] = []
    for feature in _list_features(parts, hints):
        for signed in (abs(feature), feature) if is_signed(feature) else (feature,):
            for measured in _summarize_cases(signed, objective):
                if (values := objective.evaluate_cases(measured)) is None:
                    continue
                for order in (1, -1):
                    if fit := _fit_threshold(values, *losses[::order]):
                        # A symmetric condition is preferred, since failures are seldom one-sided.
                        loss = fit[0] - FAILURE_PENALTY * (signed is not feature)
                        fits.append((round(loss / 4), len(fits), fit[1:], signed, measured, order))
    for _, _, (op, threshold), signed, measured, order in sorted(fits)[:3]:
        is_elementwise = signed.shape == parts[0].shape and signed is not measured
        for feature in (measured, signed) if is_elementwise else (measured,):
            condition = make_term(op, feature, threshold)
            select = make_select([condition, *parts[::order]], objective)
            yield replace_subterms(terms[0], {parts[0]: select}), condition


def _summarize_cases(feature: Term, objective: Objective) -> list[Term]:
    """The feature as one number for each case."""
    if objective.evaluate_cases(feature) is not None:
        return [feature]
    is_rowwise = any(len(batch.expected) > 1 for batch in objective.batches)
    axes = tuple(range(1 - len(feature.shape), 0)) if is_rowwise else None
    return [make_term(op, feature, attribute=axes) for op in ("reduce_max", "reduce_min")]
