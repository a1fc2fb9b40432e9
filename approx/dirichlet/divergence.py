"""KL(α ‖ β), and for β = 1 also the differential entropy. docs/mathematics.md derives them.

KL is Σ B(βₖ, αₖ) − B(β₀, α₀), with B(b, a) = ln Γ(b) − ln Γ(a) − (b − a)ψ(a). The parts of B that
grow with α and β would cancel in that difference, so they are taken about the mean ratio ρ.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from approx.backends.rows import DOUBLE, SINGLE, Condition, Real, Rows
from approx.dirichlet.concentration import (
    NARROW_SINGLE_RANGE,
    SINGLE_RANGE,
    Concentration,
    summarize_row,
)
from approx.dirichlet.elementary import (
    compute_log_ratio,
    evaluate_rational,
    evaluate_rational_with_divided_difference,
    get_tables,
)
from approx.dirichlet.formulas import can_use_fast_path
from approx.dirichlet.polygamma import compute_scaled_trigamma_excess, compute_trigamma

MAX_CANCELLATION = 3.5
NEAR_UNIFORM_KL = {SINGLE: 2e-3, DOUBLE: 1e-7}
"""Below this, `GAUSS_RULE` is more accurate than Stirling's form."""
GAUSS_RULE = [((6 + x * math.sqrt(6)) / 10, (9 + x * math.sqrt(6)) / 36) for x in (-1, 1)]
"""Nodes and weights of the two-point rule for the weight t on [0, 1]."""

type ClassGradient = Callable[[Real], Real]
type ClassMask = Callable[[Real, Real], Real]
"""Within a term: (value, replacement) ↦ the replacement if this class's α counts as 1."""


def compute_uniform_divergences(rows: Rows, *names: str) -> tuple[Condition, Sequence[Real]]:
    """The entropy is −KL − ln Γ(K), in which both terms have one sign."""
    row = summarize_row(rows)
    value = compute_kl_to_uniform(rows, row, row.total)
    by_name = {
        "kl_divergence": value,
        "differential_entropy": -value - _compute_log_gamma(rows, rows.classes),
    }
    return row.is_valid_within(rows, SINGLE_RANGE) & (value >= 0), [by_name[name] for name in names]


def differentiate_uniform_divergences(
    rows: Rows, weights: Mapping[str, Real]
) -> tuple[Condition, ClassGradient]:
    row = summarize_row(rows)
    weight = sum(x if name == "kl_divergence" else -x for name, x in weights.items())
    compute_gradient = differentiate_kl_to_uniform(rows, row.total)
    valid = row.is_valid_within(rows, NARROW_SINGLE_RANGE)
    return valid, lambda alpha: weight * compute_gradient(alpha)


def compute_kl_to_uniform(
    rows: Rows, row: Concentration, total: Real, mask: ClassMask = lambda x, _: x
) -> Real:
    """KL(α ‖ 1). `total` is α₀ after `mask`."""
    one = rows.make_constant(1.0)
    (value,) = rows.choose_branch(
        can_use_fast_path(rows, row),
        lambda: [_compute_unshifted_kl(rows, total, mask)],
        lambda: [compute_kl(rows, lambda alpha: (mask(alpha, one), one), total, rows.classes)],
    )
    is_near_uniform = value < NEAR_UNIFORM_KL[rows.precision]
    return rows.choose_branch(
        ~is_near_uniform,
        lambda: [value],
        lambda: [_integrate_from_uniform(rows, mask).where(is_near_uniform, value)],
    )[0]


def _compute_unshifted_kl(rows: Rows, total: Real, mask: ClassMask) -> Real:
    """KL(α ‖ 1) for all αₖ ≥ 1, where Stirling's formula holds at αₖ itself.

    With ρ = K/α₀, the leading parts sum to Σ D(1, ραₖ), and the totals have none.
    """
    one, inverse_total = rows.make_constant(1.0), 1 / total
    ratio = rows.classes * inverse_total

    def compute_terms(alpha: Real) -> Sequence[Real]:
        alpha = mask(alpha, one)
        t, gap, matched = 1 / alpha, 1 - alpha, ratio * alpha
        leading = compute_log_ratio(rows, matched, one, matched - 1).linearization_error
        root_term = compute_log_ratio(rows, one, alpha).linearization_error
        tail = evaluate_rational(get_tables(rows).uniform_tail, t)
        return [(gap * t * gap * tail + root_term * 0.5) * t + leading]

    (parts,) = rows.sum(compute_terms)
    gap = rows.classes - total
    root_term = compute_log_ratio(rows, rows.classes, total).linearization_error
    tail = _compute_stirling_tail_quotient(rows, inverse_total, 1 / rows.classes)
    return (parts - (root_term * inverse_total * 0.5 + gap * tail)).clamp_min(0.0)


def _integrate_from_uniform(rows: Rows, mask: ClassMask) -> Real:
    """KL(1 + e ‖ 1) = ∫₀¹ t [Σ eₖ² ψ′(1 + teₖ) − e₀² ψ′(K + te₀)] dt, for small evidence e.

    Stirling's form cancels to first order in e, and α itself has rounded e away.
    """

    def integrate_term(evidence: Real, start: Real) -> Real:
        terms = (w * compute_trigamma(rows, evidence * t + start) for t, w in GAUSS_RULE)
        return evidence * evidence * sum(terms)

    def compute_terms(_alpha: Real) -> Sequence[Real]:
        # The clamp keeps rows finite that are far from uniform, and so discard this result.
        evidence = mask(rows.get_evidence(), rows.make_constant(0.0)).clamp_min(-0.5).clamp_max(0.5)
        return evidence, integrate_term(evidence, rows.make_constant(1.0))

    total_evidence, class_terms = rows.sum(compute_terms)
    return class_terms - integrate_term(total_evidence, rows.classes)


def differentiate_kl_to_uniform(
    rows: Rows, total: Real, mask: ClassMask = lambda x, _: x
) -> ClassGradient:
    """α ↦ eψ′(α) − e₀ψ′(α₀), with the evidence e = α − 1 and its sum e₀."""
    zero = rows.make_constant(0.0)
    (total_evidence,) = rows.sum(lambda _: [mask(rows.get_evidence(), zero)])
    # With much evidence both terms tend to 1, which is then subtracted from each analytically.
    is_large = total_evidence > rows.classes

    def compute_term(alpha: Real, evidence: Real, prior: Real) -> Real:
        excess = compute_scaled_trigamma_excess(rows, alpha)
        return (evidence * excess + (-prior).where(is_large, evidence)) / alpha

    total_term = compute_term(total, total_evidence, rows.classes)
    return lambda alpha: mask(
        compute_term(alpha, rows.get_evidence(), rows.make_constant(1.0)) - total_term, zero
    )


def compute_kl(
    rows: Rows, get_parameters: Callable[[Real], tuple[Real, Real]], total: Real, beta_total: Real
) -> Real:
    """KL(α ‖ β), or NaN where float32 would lose more than two bits.

    `get_parameters` gives a class's α and β.
    """
    ratio = (beta_total + rows.classes) / (total + rows.classes)
    (parts,) = rows.sum(lambda alpha: [compute_bregman(rows, *get_parameters(alpha), ratio)])
    log_ratio = compute_log_ratio(rows, ratio, rows.make_constant(1.0), ratio - 1)
    ratio_term = (rows.classes - 1) * log_ratio.linearization_error
    value = (parts - compute_bregman(rows, total, beta_total, ratio) - ratio_term).clamp_min(0.0)
    if rows.precision == SINGLE:
        return value.where(parts < value * MAX_CANCELLATION + 3, math.nan)
    return value.where(parts < math.inf, math.inf)


def differentiate_kl(rows: Rows, total: Real, beta_total: Real) -> Callable[[Real, Real], Real]:
    """(α, β) ↦ (α − β)ψ′(α) − (α₀ − β₀)ψ′(α₀), without the 1 that each term tends to."""

    def compute_term(a: Real, b: Real) -> Real:
        return ((a - b) * compute_scaled_trigamma_excess(rows, a) - b) / a

    total_term = compute_term(total, beta_total)
    return lambda alpha, beta: compute_term(alpha, beta) - total_term


def compute_bregman(rows: Rows, a: Real, b: Real, ratio: Real, gap: Real | None = None) -> Real:
    """B(b, a) by Stirling's formula at a + 1 and b + 1, with its leading part taken about ρ.

    At ρ = 1 it is B itself. The caller may know the `gap`, b − a, to more digits.
    """
    t, beta_t, matched = 1 / (a + 1), 1 / (b + 1), ratio * (a + 1)
    if gap is None:
        gap, mismatch = b - a, matched - (b + 1)
        # The square of a rounding error, times a huge b, could exceed all other terms.
        rounding_error = matched * 2.0 ** (2 - rows.precision.fraction_bits)
        mismatch = mismatch.where(abs(mismatch) > rounding_error, 0.0)
    else:
        mismatch = -gap
    leading = compute_log_ratio(rows, matched, b + 1, mismatch).linearization_error
    root_term = compute_log_ratio(rows, b + 1, a + 1, gap).linearization_error * t * 0.5
    pole_term = compute_log_ratio(rows, b, a, gap).linearization_error / a
    return gap * _compute_stirling_tail_quotient(rows, t, beta_t) + root_term + pole_term + leading


def _compute_stirling_tail_quotient(rows: Rows, t: Real, beta_t: Real) -> Real:
    """The contribution of Stirling's tail to B(1/beta_t, 1/t), divided by 1/beta_t − 1/t."""
    tail, divided_difference = evaluate_rational_with_divided_difference(
        get_tables(rows).stirling, beta_t * beta_t
    )
    secant_term = t * beta_t * (tail + t * (t + beta_t) * divided_difference(t * t))
    return evaluate_rational(get_tables(rows).excess, t * t) - secant_term


def _compute_log_gamma(rows: Rows, count: Real) -> Real:
    """Return ln Γ(count), for an integer from 2 up. At 2 it is exactly 0."""
    log, t = compute_log_ratio(rows, count, rows.make_constant(1.0), count - 1).value, 1 / count
    tail = t * evaluate_rational(get_tables(rows).stirling, t * t)
    stirling = (count - 0.5) * log - count + (tail + math.log(2 * math.pi) / 2)
    return stirling.where(count > 3, (count - 2) * math.log(2))
