"""The evidential losses and their gradients, for the true class y. None has a term that cancels."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from approx.backends.rows import SINGLE, Condition, Real, Rows
from approx.dirichlet.concentration import NARROW_SINGLE_RANGE, Concentration, summarize_row
from approx.dirichlet.divergence import (
    ClassGradient,
    compute_kl_to_uniform,
    differentiate_kl_to_uniform,
)
from approx.dirichlet.elementary import compute_log1p_ratio
from approx.dirichlet.polygamma import (
    compute_digamma_difference,
    compute_trigamma,
    compute_trigamma_difference,
)

PENALTY = "misleading-evidence"


class LabelledRow(NamedTuple):
    """A row, the α of its true class, and the sum of the others."""

    row: Concentration
    label_alpha: Real
    others: Real


class Loss(NamedTuple):
    """The gradient is with respect to α. The compiler removes the field that is not used."""

    value: Real
    compute_gradient: ClassGradient


def build_type_ii_loss(rows: Rows, labelled: LabelledRow) -> Loss:
    """−ln(α_y/α₀), the negative log marginal likelihood."""
    row, label_alpha, others = labelled
    label_gradient, other_gradient = -others / row.total / label_alpha, 1 / row.total
    return Loss(
        compute_log1p_ratio(rows, others, label_alpha).value,
        lambda _: label_gradient.where(rows.is_label(), other_gradient),
    )


def build_cross_entropy_loss(rows: Rows, labelled: LabelledRow) -> Loss:
    """ψ(α₀) − ψ(α_y)."""
    row, label_alpha, others = labelled
    label_gradient = -compute_trigamma_difference(rows, label_alpha, others, row.total)
    other_gradient = compute_trigamma(rows, row.total)
    return Loss(
        compute_digamma_difference(rows, label_alpha, others, row.total),
        lambda _: label_gradient.where(rows.is_label(), other_gradient),
    )


def build_squared_error_loss(rows: Rows, labelled: LabelledRow) -> Loss:
    """Σ (yₖ − pₖ)² + pₖ(1 − pₖ)/(α₀ + 1)."""
    row, label_alpha, others = labelled
    inverse, t0 = 1 / row.total, 1 / (row.total + 1)
    label_probability, other_probability = label_alpha * inverse, others * inverse
    total_ratio = row.total * t0

    def compute_terms(alpha: Real) -> Sequence[Real]:
        p, q = alpha * inverse, row.sum_other_classes(alpha) * inverse
        return rows.make_constant(0.0).where(rows.is_label(), p * p), p * q

    other_squares, impurity = rows.sum(compute_terms)
    label_term = -(
        other_probability * other_probability
        + other_squares * total_ratio
        + t0 * label_probability * other_probability
    )

    def compute_gradient(alpha: Real) -> Real:
        # Two forms of pₖ − `other_squares`. The second cancels as pₖ → 1.
        difference = impurity - row.rest * inverse + label_probability * label_probability
        difference = difference.where(alpha > row.rest, alpha * inverse - other_squares)
        class_term = label_term.where(
            rows.is_label(),
            label_probability * t0
            + total_ratio * (label_probability * other_probability + difference),
        )
        return class_term * (inverse * 2) - impurity * t0 * t0

    return Loss(
        other_probability * other_probability + other_squares + impurity * t0, compute_gradient
    )


def build_kl_penalty(rows: Rows, labelled: LabelledRow) -> Loss:
    """The KL divergence to the flat Dirichlet, after the true class's α is set to 1."""
    total = labelled.others + 1

    def mask_label(value: Real, replacement: Real) -> Real:
        return replacement.where(rows.is_label(), value)

    return Loss(
        compute_kl_to_uniform(rows, labelled.row, total, mask_label),
        differentiate_kl_to_uniform(rows, total, mask_label),
    )


LOSSES: dict[str, Callable[[Rows, LabelledRow], Loss]] = {
    "type-ii": build_type_ii_loss,
    "expected-cross-entropy": build_cross_entropy_loss,
    "expected-squared-error": build_squared_error_loss,
}


def compute_losses(rows: Rows, *names: str) -> tuple[Condition, Sequence[Real]]:
    valid, losses = _build_losses(rows, names)
    return valid & (losses[-1].value >= 0), [loss.value for loss in losses]


def differentiate_losses(
    rows: Rows, weights: Mapping[str, Real]
) -> tuple[Condition, ClassGradient]:
    valid, losses = _build_losses(rows, tuple(weights))

    def apply_weight(weight: Real, gradient: Real) -> Real:
        if rows.precision == SINGLE:  # Its valid rows have finite gradients.
            return weight * gradient
        # A term with weight 0 contributes 0, also where it is infinite.
        is_unused = (abs(weight) < rows.precision.tiny) & ~(abs(gradient) < math.inf)
        return weight * rows.make_constant(0.0).where(is_unused, gradient)

    pairs = list(zip(weights.values(), losses, strict=True))
    return valid, lambda alpha: sum(
        apply_weight(weight, loss.compute_gradient(alpha)) for weight, loss in pairs
    )


def _build_losses(rows: Rows, names: Sequence[str]) -> tuple[Condition, list[Loss]]:
    row, zero = summarize_row(rows), rows.make_constant(0.0)
    label_alpha, others = rows.sum(
        lambda x: (x.where(rows.is_label(), 0.0), zero.where(rows.is_label(), x))
    )
    labelled = LabelledRow(row, label_alpha, others)
    # An invalid label leaves `label_alpha` at 0.
    valid = row.is_valid_within(rows, NARROW_SINGLE_RANGE) & (label_alpha >= rows.precision.tiny)
    return valid, [
        (build_kl_penalty if name == PENALTY else LOSSES[name])(rows, labelled) for name in names
    ]
