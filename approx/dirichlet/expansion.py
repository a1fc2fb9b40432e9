"""Beyond second order: further terms of the Taylor series, and bounds on the remainder.

Both are derived in docs/mathematics.md.
"""

import math
import operator
from collections.abc import Sequence

from approx.backends.rows import Condition, Real, Rows
from approx.dirichlet.concentration import summarize_scaled_row
from approx.dirichlet.elementary import compute_log1p_ratio

MAX_ORDER = 100


def validate_order(order: int) -> int:
    if not 2 <= (integer_order := operator.index(order)) <= MAX_ORDER:
        raise ValueError(f"order must be from 2 to {MAX_ORDER}; got {order}")
    return integer_order


def compute_taylor_series(rows: Rows, *options: str) -> tuple[Condition, Sequence[Real]]:
    """Σₖ Σⱼ τⱼ with τⱼ = (−1)ʲ μⱼ / (j(j − 1) pʲ⁻¹), μⱼ being a Beta central moment.

    The moments' recurrence adds numbers of one sign, where expanding E[(x − p)ʲ] would cancel.
    """
    row = summarize_scaled_row(rows)
    orders = [int(option.removeprefix("taylor_bald:")) for option in options]
    inverse_total = 1 / row.total
    variance_factor = row.scale.clamp_max(1.0) * 0.5 / (row.total + 1)

    def compute_terms(scaled: Real) -> Sequence[Real]:
        alpha = scaled / row.scale
        p, q = scaled * inverse_total, row.sum_other_classes(scaled) * inverse_total
        previous, term = rows.make_constant(0.0), q * variance_factor
        sums = [term]
        for j in range(2, max(orders)):
            mixture = (p - q) * term * (j / (j + 1)) + q * previous * ((j - 2) / (j + 1))
            previous, term = term, mixture / abs(alpha + p * j) * (j - 1)
            # Once a term overflows it outweighs all earlier ones, whatever their sign.
            sums.append((sums[-1] + term).where((term > -math.inf) & (term < math.inf), term))
        return [sums[order - 2] for order in orders]

    return row.valid, rows.sum(compute_terms)


def bound_remainder(rows: Rows, *sides: str) -> tuple[Condition, Sequence[Real]]:
    """Bound α₀R = Σ d(αₖ) − d(α₀) − T through bounds on d, and R = T − I through 0 ≤ I ≤ ln K.

    Each bound moves outwards by `slack` times the size of its terms, to cover rounding, and
    by `floor`, to cover underflow.
    """
    slack, floor = (2.0**-22, 2.0**-148) if rows.is_single else (2.0**-44, rows.precision.tiny)
    row = summarize_scaled_row(rows)
    total = row.total / row.scale
    taylor = row.scale.clamp_max(1.0) * (rows.classes - 1) * 0.5 / (row.total + 1)
    low_sum, high_sum = rows.sum(lambda scaled: bound_deficit(scaled / row.scale))
    low_total, high_total = bound_deficit(total)
    margin = (high_sum + taylor) * slack
    log_classes = compute_log1p_ratio(rows, rows.classes - 1, rows.make_constant(1.0)).value

    lower = ((low_sum - high_total).clamp_min(0.0) - taylor - margin) / row.total * row.scale
    upper = (high_sum - low_total - taylor + margin) / row.total * row.scale
    lower = lower.clamp_min(taylor * (1 - slack) - log_classes * (1 + slack))
    upper = upper.clamp_max(taylor * (1 + slack))
    return row.valid, [lower - floor if side == "lower" else upper + floor for side in sides]


def bound_deficit(x: Real) -> tuple[Real, Real]:
    """1/(12x + 6/(5x)) ≤ d(x) ≤ min(½, 1/(12x))."""
    return 1 / (x * 12 + 1.2 / x), 1 / (x * 12).clamp_min(2.0)
