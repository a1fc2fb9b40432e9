"""The five scores, rearranged so that little cancels. docs/mathematics.md derives them.

With t = 1/(x + 1), write ψ(x + 1) = ln(x + 1) − t/2 − w(x). The excess w is positive, falls like
t²/12, and is one rational function on all of x ≥ 0. With δₖ = α₀ − αₖ, the lead aₖ = δₖt₀ and
the drop Δₖ = aₖtₖ/2 + w(αₖ) − w(α₀) ≥ 0,

    E = Σ pₖ [ln(1 + δₖ/(αₖ + 1)) + Δₖ]     every term is positive
    I = Σ pₖ [ln(1 + aₖ/αₖ) − Δₖ]           Δₖ is at most half of the logarithm
    H = E + I

These hold in every regime. Rows with all αₖ ≥ 1 take a fast path that needs no logarithm for
I and R. A caller that keeps only some scores pays only for those: the compiler drops the rest.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from approx.backends.rows import DOUBLE, SINGLE, Condition, Real, Rows
from approx.dirichlet.concentration import UPSCALE_FACTOR, Concentration, summarize_scaled_row
from approx.dirichlet.elementary import (
    compute_log1p_ratio,
    evaluate_rational,
    evaluate_rational_with_divided_difference,
    get_tables,
)

# The deficit is fitted from the minimum up, and its powers of x overflow above the maximum.
FAST_PATH_MIN_ALPHA, FAST_PATH_MAX_TOTALS = 1.0, {SINGLE: 1e9, DOUBLE: 1e30}


class Decomposition[Score](NamedTuple):
    """The five scores, in nats, each named as the function that computes it alone."""

    predictive_entropy: Score
    expected_entropy: Score
    bald: Score
    taylor_bald: Score
    remainder: Score


def compute_scores(rows: Rows, *names: str) -> tuple[Condition, Sequence[Real]]:
    row = summarize_scaled_row(rows)
    scores = unscale_scores(rows, row, compute_scaled_scores(rows, row))
    by_name = add_reciprocal_scores(scores, rows.classes, row.scale / row.total)
    valid = row.valid
    if rows.precision == SINGLE and "remainder" in names:
        # Above the fast path's range, R of a row with no small α loses a digit.
        valid = valid & (row.total < FAST_PATH_MAX_TOTALS[SINGLE])
    return valid, [by_name[name] for name in names]


def add_reciprocal_scores(
    scores: Decomposition[Real], classes: Real, inverse_total: Real
) -> dict[str, Real]:
    """Add the three scores that need only 1/α₀.

    They are linear, so their derivatives follow in the same way.

    I is under half of the expected pairwise KL, so the difference does not cancel.
    """
    epkl = (classes - 1) * inverse_total
    reciprocal_scores = {
        "epkl": epkl,
        "reverse_mutual_information": epkl - scores.bald,
        "vacuity": classes * inverse_total,
    }
    return dict(zip(scores._fields, scores, strict=True)) | reciprocal_scores


def can_use_fast_path(rows: Rows, row: Concentration) -> Condition:
    return (row.minimum >= FAST_PATH_MIN_ALPHA) & (row.total < FAST_PATH_MAX_TOTALS[rows.precision])


def compute_scaled_scores(rows: Rows, row: Concentration) -> Decomposition[Real]:
    taylor = (rows.classes - 1) * 0.5 / (row.total + 1)
    return Decomposition(
        *rows.choose_branch(
            can_use_fast_path(rows, row),
            lambda: compute_scores_from_deficits(rows, row, taylor),
            lambda: compute_general_scores(rows, row, taylor),
        )
    )


def unscale_scores(
    rows: Rows, row: Concentration, scores: Decomposition[Real]
) -> Decomposition[Real]:
    """E is proportional to a tiny α₀, and I, T and R to the inverse of a huge one."""
    downscale = row.scale.clamp_max(1.0)
    return Decomposition(
        scores.predictive_entropy,
        scores.expected_entropy * rows.make_constant(1 / UPSCALE_FACTOR).where(row.scale > 1, 1.0),
        scores.bald * downscale,
        scores.taylor_bald * downscale,
        scores.remainder * downscale,
    )


def compute_general_scores(rows: Rows, row: Concentration, taylor: Real) -> Decomposition[Real]:
    """The general formulas, for any valid row."""
    inverse_total, t0 = 1 / row.total, 1 / (row.total + 1)
    compute_excess_quotient = make_excess_quotient(rows, t0)

    def compute_terms(alpha: Real) -> Sequence[Real]:
        others, t = row.sum_other_classes(alpha), 1 / (alpha + 1)
        lead = others * t0
        excess = compute_excess_quotient(t)
        drop = lead * (t * 0.5 + excess)
        gain = compute_log1p_ratio(rows, lead, alpha)
        return (
            # Weighted by p, since α times a tiny term could underflow.
            alpha * inverse_total * (compute_log1p_ratio(rows, others, alpha + 1).value + drop),
            alpha * (gain.value - drop),
            # α₀T = Σ aₖ/2 is taken out term by term, so R keeps its digits where R ≪ T.
            gain.linearization_error + lead * (alpha * excess - t * 0.5),
        )

    expected, bald, remainder = rows.sum(compute_terms)
    # Only subnormal terms can round to the wrong side of zero.
    bald = (bald * inverse_total).clamp_min(0.0)
    return Decomposition(expected + bald, expected, bald, taylor, remainder * inverse_total)


def make_excess_quotient(rows: Rows, t0: Real) -> Callable[[Real], Real]:
    """Return tₖ ↦ (w(αₖ) − w(α₀)) / aₖ, so that the drop keeps its digits however small δₖ is."""
    _, divided_difference = evaluate_rational_with_divided_difference(
        get_tables(rows).excess, t0 * t0
    )

    def compute_excess_quotient(t: Real) -> Real:
        s = t * t
        return (t * t0 + s) * divided_difference(s)

    return compute_excess_quotient


def compute_scores_from_deficits(
    rows: Rows, row: Concentration, taylor: Real
) -> Decomposition[Real]:
    """For all αₖ ≥ 1: α₀I = (K − 1)/2 − D and α₀R = D − T, where D = Σ d(αₖ) − d(α₀).

    D is under a third of (K − 1)/2 and I under a third of H, so neither difference cancels.
    """
    inverse_total = 1 / row.total

    def compute_terms(alpha: Real) -> Sequence[Real]:
        surprisal = compute_log1p_ratio(rows, row.sum_other_classes(alpha), alpha).value
        return alpha * surprisal, evaluate_rational(get_tables(rows).deficit, alpha)

    surprisals, deficits = rows.sum(compute_terms)
    predictive = surprisals * inverse_total
    net_deficit = deficits - evaluate_rational(get_tables(rows).deficit, row.total)
    bald = ((rows.classes - 1) * 0.5 - net_deficit) * inverse_total
    remainder = (net_deficit - taylor) * inverse_total
    return Decomposition(predictive, predictive - bald, bald, taylor, remainder)
