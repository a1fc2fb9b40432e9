"""Digamma and trigamma in the forms that the divergence and the losses need.

Each takes α, the rest δ of its row and α₀ = α + δ, and does not cancel as δ → 0.
"""

from approx.backends.rows import Real, Rows
from approx.dirichlet.elementary import (
    compute_log1p_ratio,
    evaluate_rational,
    evaluate_rational_with_divided_difference,
    get_tables,
)
from approx.dirichlet.formulas import make_excess_quotient


def compute_digamma_difference(rows: Rows, alpha: Real, others: Real, total: Real) -> Real:
    """ψ(α₀) − ψ(α)."""
    t, t0 = 1 / (alpha + 1), 1 / (total + 1)
    drop = others * t0 * (t * 0.5 + make_excess_quotient(rows, t0)(t))
    return compute_log1p_ratio(rows, others, alpha + 1).value + drop + others / total / alpha


def compute_trigamma_difference(rows: Rows, alpha: Real, others: Real, total: Real) -> Real:
    """ψ′(α) − ψ′(α₀), from ψ′(x) = 1/x² + t + t²/2 + t³T(t²) with t = 1/(x + 1)."""
    t, t0 = 1 / (alpha + 1), 1 / (total + 1)
    tail, divided_difference = evaluate_rational_with_divided_difference(
        get_tables(rows).trigamma, t * t
    )
    cubic = (t * (t + t0) + t0 * t0) * tail + t0 * t0 * t0 * (t + t0) * divided_difference(t0 * t0)
    pole_term = others / total / alpha * (1 / alpha + 1 / total)
    return pole_term + others * t0 * t * ((t + t0) * 0.5 + cubic + 1)


def compute_trigamma(rows: Rows, x: Real) -> Real:
    return (compute_scaled_trigamma_excess(rows, x) + 1) / x


def compute_scaled_trigamma_excess(rows: Rows, x: Real) -> Real:
    """xψ′(x) − 1, which is positive and falls like 1/2x."""
    t = 1 / (x + 1)
    return t * (1 / x + x * t * (t * evaluate_rational(get_tables(rows).trigamma, t * t) + 0.5))
