"""Derivatives of the five scores with respect to α, in closed form.

H, E and I are each (Σ f(αₖ) − f(α₀))/α₀ for some f, so each has the derivative
(f′(αₖ) − f′(α₀) − score)/α₀. Notation is that of `approx.dirichlet.formulas`.
"""

from collections.abc import Callable, Mapping, Sequence

from approx.backends.rows import Condition, Real, Rows
from approx.dirichlet.concentration import NARROW_SINGLE_RANGE, Concentration, summarize_scaled_row
from approx.dirichlet.elementary import (
    compute_log1p_ratio,
    evaluate_polynomial,
    evaluate_polynomial_derivative,
    get_tables,
)
from approx.dirichlet.formulas import (
    Decomposition,
    add_reciprocal_scores,
    compute_scaled_scores,
    make_excess_quotient,
    unscale_scores,
)
from approx.dirichlet.polygamma import (
    compute_digamma_difference,
    compute_trigamma,
    compute_trigamma_difference,
)

DOMINANT_CLASS_MAX_REST = 0.1
SMALL_TOTAL = 1.0
"""Below this α₀, E is small, so I′ = H′ − E′ cancels less than g′(αₖ) − g′(α₀) − I does."""


def differentiate_scores(
    rows: Rows, weights: Mapping[str, Real]
) -> tuple[Condition, Callable[[Real], Real]]:
    """Return scale·αₖ ↦ ∂/∂αₖ of the named scores' weighted sum."""
    row = summarize_scaled_row(rows)
    scores = compute_scaled_scores(rows, row)
    inverse_total, t0 = row.scale / row.total, 1 / (row.total + 1)
    compute_excess_quotient = make_excess_quotient(rows, t0)
    total_gain_derivative, total_decay = compute_term_derivatives(rows, row.total)
    taylor_decrease = scores.taylor_bald * t0
    dominant_gain_gap, dominant_digamma_gap = compute_dominant_class_gaps(rows, row)
    differentiate_entropy = make_entropy_derivative(rows, row, "predictive_entropy" in weights)
    is_large = row.total >= SMALL_TOTAL

    def differentiate_each_score(alpha: Real) -> Decomposition[Real]:
        others, t = row.sum_other_classes(alpha), 1 / (alpha + 1)
        gain_derivative, decay = compute_term_derivatives(rows, alpha)
        gain_gap = gain_derivative - total_gain_derivative
        # The increase of (xψ(x + 1))′ from α to α₀, in terms that do not cancel.
        digamma_gap = (
            compute_log1p_ratio(rows, others, alpha + 1).value
            + others * t0 * (t * 1.5 + compute_excess_quotient(t))
            + (total_decay - decay)
        )
        is_dominant = (alpha > row.rest) & (row.rest < DOMINANT_CLASS_MAX_REST)
        gain_gap = dominant_gain_gap.where(is_dominant, gain_gap)
        digamma_gap = dominant_digamma_gap.where(is_dominant, digamma_gap)
        gradients = Decomposition(
            differentiate_entropy(alpha),
            digamma_gap - scores.expected_entropy,
            gain_gap - scores.bald,
            -taylor_decrease * (row.total / row.scale.clamp_min(1.0)),
            taylor_decrease - scores.remainder - gain_gap,
        )
        return unscale_scores(rows, row, gradients)

    def correct_small_totals(gradients: Decomposition[Real]) -> Decomposition[Real]:
        bald = gradients.predictive_entropy - gradients.expected_entropy
        return gradients._replace(
            bald=gradients.bald.where(is_large, bald),
            remainder=gradients.remainder.where(is_large, gradients.taylor_bald - bald),
        )

    def sum_weighted(gradients: Decomposition[Real]) -> Real:
        by_name = add_reciprocal_scores(gradients, rows.classes, -inverse_total)
        return sum(weight * by_name[name] for name, weight in weights.items()) * inverse_total

    def compute_gradient(alpha: Real) -> Real:
        return rows.choose_branch(
            is_large,
            lambda: [sum_weighted(differentiate_each_score(alpha))],
            lambda: [sum_weighted(correct_small_totals(differentiate_each_score(alpha)))],
        )[0]

    return row.is_valid_within(rows, NARROW_SINGLE_RANGE), compute_gradient


def make_entropy_derivative(
    rows: Rows, row: Concentration, includes_large_totals: bool
) -> Callable[[Real], Real]:
    """Return αₖ ↦ α₀ ∂H/∂αₖ = ln(α₀/αₖ) − H, which costs a pass over the classes.

    Both terms are near ln K in a nearly uniform row. With the largest α in place of α₀ in each
    logarithm, their difference is the same and both are near 0. Unless `includes_large_totals`,
    the result is arbitrary from α₀ = `SMALL_TOTAL` up.
    """
    _, maximum, _ = rows.split_maximum(row.scale)
    inverse_total = 1 / row.total

    def compute_log_gap(alpha: Real) -> Real:
        return compute_log1p_ratio(rows, maximum - alpha, alpha).value

    def compute_mean_log_gap() -> Sequence[Real]:
        return rows.sum(lambda alpha: [alpha * inverse_total * compute_log_gap(alpha)])

    (mean_log_gap,) = (
        compute_mean_log_gap()
        if includes_large_totals
        else rows.choose_branch(row.total >= SMALL_TOTAL, lambda: [maximum], compute_mean_log_gap)
    )
    return lambda alpha: compute_log_gap(alpha) - mean_log_gap


def compute_dominant_class_gaps(rows: Rows, row: Concentration) -> tuple[Real, Real]:
    """A dominant class's derivatives would cancel with those of α₀, so δ is factored out."""
    maximum, rest, total = row.total - row.rest, row.rest, row.total + 1
    decrease = maximum * compute_trigamma_difference(rows, maximum + 1, rest, total)
    digamma_gap = (
        compute_digamma_difference(rows, maximum + 1, rest, total)
        - decrease
        + rest * compute_trigamma(rows, total)
    )
    return compute_log1p_ratio(rows, rest, maximum).value - digamma_gap, digamma_gap


def compute_term_derivatives(rows: Rows, x: Real) -> tuple[Real, Real]:
    """g′(x) for g(x) = x(ψ(x + 1) − ln x), and the decay x(ψ′(x + 1) − t)."""
    t = 1 / (x + 1)
    s = t * t
    numerator, denominator = get_tables(rows).excess
    inverse = 1 / evaluate_polynomial(denominator, s)
    excess = evaluate_polynomial(numerator, s) * inverse
    numerator_derivative = evaluate_polynomial_derivative(numerator, s)
    derivative = numerator_derivative - excess * evaluate_polynomial_derivative(denominator, s)
    excess_decay = x * t * s * derivative * inverse * 2
    log = compute_log1p_ratio(rows, rows.make_constant(1.0), x)
    # Two forms of ln(1 + 1/x) − t. The first cancels at large x, the second at small x.
    logarithmic = (log.value - t).where(x < 1, (t - log.linearization_error) / x)
    return logarithmic - s * 0.5 - excess + excess_decay, x * s * 0.5 + excess_decay
