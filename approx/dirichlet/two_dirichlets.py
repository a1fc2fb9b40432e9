"""KL(α ‖ β) for any β, which is the second input, and its gradients by both.

Unlike the flat Dirichlet, β may have the same dominant class as α. That class's terms and the
totals' would then cancel, so their difference is written with the small rests as factors.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from approx.backends.rows import Condition, Real, Rows
from approx.dirichlet.concentration import Concentration, summarize_row
from approx.dirichlet.divergence import ClassGradient, compute_bregman, compute_kl, differentiate_kl
from approx.dirichlet.polygamma import (
    compute_digamma_difference,
    compute_trigamma,
    compute_trigamma_difference,
)


class BetaSummary(NamedTuple):
    """β of the class that has most of α₀, or 0 if none has, and the sum of the others."""

    dominant: Real
    rest: Real
    total: Real


def compute_kl_divergence(rows: Rows, _name: str) -> tuple[Condition, Sequence[Real]]:
    valid, row, beta = _summarize_inputs(rows)

    def compute_general() -> Sequence[Real]:
        return [
            compute_kl(rows, lambda alpha: (alpha, rows.get_second_input()), row.total, beta.total)
        ]

    def compute_dominant() -> Sequence[Real]:
        value = _compute_kl_with_dominant_class(rows, row, beta)
        return [value.where(is_dominant, compute_general()[0])]

    # The general form's error is proportional to `distance`, and the other's to `rest_ratio`².
    (distance,) = rows.sum(
        lambda alpha: [abs(alpha - rows.get_second_input()) / rows.get_second_input()]
    )
    rest_ratio = row.rest / row.total
    is_shared = (row.rest < 1) & (beta.dominant > beta.rest)
    is_dominant = is_shared & (row.minimum > 0) & (distance > rest_ratio * rest_ratio)
    (value,) = rows.choose_branch(~is_dominant, compute_general, compute_dominant)
    # The two totals are summed in different orders, so α = β would not give exactly 0.
    return valid, rows.choose_branch(
        ~(distance > 0), lambda: [rows.make_constant(0.0)], lambda: [value]
    )


def differentiate_by_alpha(
    rows: Rows, weights: Mapping[str, Real]
) -> tuple[Condition, ClassGradient]:
    valid, row, beta = _summarize_inputs(rows)
    compute_general_gradient = differentiate_kl(rows, row.total, beta.total)
    dominant = row.total - row.rest
    difference = compute_trigamma_difference(rows, dominant, row.rest, row.total)
    total_term = (beta.rest - row.rest) * compute_trigamma(rows, row.total)
    dominant_gradient = (dominant - beta.dominant) * difference + total_term
    is_shared = (beta.dominant > beta.rest) & (row.rest < beta.dominant + 1)

    def compute_gradient(alpha: Real) -> Real:
        general = compute_general_gradient(alpha, rows.get_second_input())
        is_dominant = (alpha > row.rest) & is_shared
        return weights["kl_divergence"] * dominant_gradient.where(is_dominant, general)

    return valid, compute_gradient


def differentiate_by_beta(
    rows: Rows, weights: Mapping[str, Real]
) -> tuple[Condition, ClassGradient]:
    valid, row, beta = _summarize_inputs(rows)

    def mask_dominant_beta(_alpha: Real) -> Sequence[Real]:
        class_beta = rows.get_second_input()
        return [rows.make_constant(0.0).where(class_beta > beta.total * 0.75, class_beta)]

    (minor_total,) = rows.sum(mask_dominant_beta)

    def compute_gradient(alpha: Real) -> Real:
        class_beta = rows.get_second_input()
        others = minor_total.where(class_beta > beta.total * 0.75, beta.total - class_beta)
        digamma_difference = compute_digamma_difference(
            rows, alpha, row.sum_other_classes(alpha), row.total
        )
        return weights["kl_divergence"] * (
            digamma_difference - compute_digamma_difference(rows, class_beta, others, beta.total)
        )

    return valid, compute_gradient


def _compute_kl_with_dominant_class(rows: Rows, row: Concentration, beta: BetaSummary) -> Real:
    zero, one = rows.make_constant(0.0), rows.make_constant(1.0)
    # `dominant` is selected, since α₀ minus the rest would be rounded.
    others, dominant = rows.sum(
        lambda alpha: [
            zero.where(
                alpha > row.rest, compute_bregman(rows, alpha, rows.get_second_input(), one)
            ),
            alpha.where(alpha > row.rest, zero),
        ]
    )
    low, high = row.total.clamp_max(beta.total), row.total.clamp_min(beta.total)
    total_gap = (beta.dominant - dominant) + (beta.rest - row.rest)
    digamma_difference = compute_digamma_difference(rows, low, abs(total_gap), high)
    signed_difference = digamma_difference.where(total_gap > 0, -digamma_difference)
    dominant_difference = compute_digamma_difference(rows, dominant, row.rest, row.total)
    linear_terms = (beta.dominant - dominant) * dominant_difference - beta.rest * signed_difference
    beta_term = compute_bregman(rows, beta.total, beta.dominant, one, -beta.rest)
    alpha_term = compute_bregman(rows, row.total, dominant, one, -row.rest)
    return (others + linear_terms + (beta_term - alpha_term)).clamp_min(0.0)


def _summarize_inputs(rows: Rows) -> tuple[Condition, Concentration, BetaSummary]:
    row = summarize_row(rows)

    def compute_terms(alpha: Real) -> Sequence[Real]:
        beta, is_dominant = rows.get_second_input(), alpha > row.rest
        beta = beta.where(beta > 0, math.nan)
        return beta.where(is_dominant, 0.0), rows.make_constant(0.0).where(is_dominant, beta)

    dominant, rest = rows.sum(compute_terms)
    total = dominant + rest
    return row.valid & (total < math.inf), row, BetaSummary(dominant, rest, total)
