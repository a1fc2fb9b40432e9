"""One class's share of BALD. Here a row is that class's probability in each draw.

The entropy of the mean less the mean entropy would cancel. With m the mean, the same difference is
the mean of p ln(p/m) − p + m, of which no term is negative.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from approx.backends.calls import Family, Index
from approx.backends.containers import Reals
from approx.backends.rows import Condition, Real, Rows
from approx.dirichlet.concentration import summarize_row
from approx.dirichlet.elementary import compute_log_ratio
from approx.dirichlet.heads import apply_head

GAP, MEAN, MAX_PROBABILITY = "jensen_gap", "mean_probability", 1.001


def compute_gap_and_mean(rows: Rows, *names: str) -> tuple[Condition, Sequence[Real]]:
    valid, mean, has_spread = _compute_mean(rows)
    total, residual = rows.sum(
        lambda p: [compute_log_ratio(rows, mean, p).linearization_error, mean - p]
    )
    # An error ε in the mean adds ε²/2m to the gap, which matters if the draws are nearly equal.
    mean_error = residual / rows.classes
    correction = mean_error / mean.clamp_min(rows.precision.tiny) * mean_error * 0.5
    gap = (total / rows.classes - correction).clamp_min(0.0)
    return valid, [gap.where(has_spread, 0.0) if name == GAP else mean for name in names]


def differentiate_gap_and_mean(
    rows: Rows, weights: Mapping[str, Real]
) -> tuple[Condition, Callable[[Real], Real]]:
    valid, mean, _ = _compute_mean(rows)

    def compute_gradient(p: Real) -> Real:
        gradients = {GAP: compute_log_ratio(rows, p, mean).value, MEAN: 1.0}
        return sum(weight * gradients[name] for name, weight in weights.items()) / rows.classes

    return valid, compute_gradient


def normalize_row(rows: Rows) -> tuple[Condition, Callable[[Real], Real]]:
    """For a row of α from the head `exp`. With no shift of the logits, nothing is rounded first."""
    row = summarize_row(rows)
    inverse = 1 / row.total
    return row.valid & (row.total > 1e-30), lambda alpha: alpha * inverse


def _compute_mean(rows: Rows) -> tuple[Condition, Real, Condition]:
    minimum, top, rest = rows.split_maximum(rows.make_constant(1.0))
    mean = (top + rest) / rows.classes
    return (minimum >= 0) & (top < MAX_PROBABILITY) & (mean >= 0), mean, top > minimum


def _raise_probability_error(_row: Index, _head: str, parts: Sequence[Reals]) -> NoReturn:
    value = parts[0][((parts[0] >= 0) & (parts[0] < MAX_PROBABILITY)).argmin()]
    raise ValueError(
        f"a probability in draws is {value}, but must be from 0 to 1; if these are logits, say so"
    )


DRAWS = Family(
    "draws",
    compute_gap_and_mean,
    _raise_probability_error,
    apply_head,
    (differentiate_gap_and_mean,),
)
