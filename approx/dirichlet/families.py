"""Each formula with its gradients, and with the error for a row that is invalid for it."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from approx.backends.calls import Family, Index
from approx.backends.validation import InvalidAlphaError, find_valid_rows, raise_invalid_alpha
from approx.dirichlet import divergence, losses, two_dirichlets
from approx.dirichlet.expansion import bound_remainder, compute_taylor_series
from approx.dirichlet.formulas import compute_scores
from approx.dirichlet.gradients import differentiate_scores
from approx.dirichlet.heads import apply_head, to_alpha


def _check_alpha(row: Index, head: str, values: NDArray[Any]) -> None:
    alpha = to_alpha(values, head) if head else values
    if find_valid_rows(alpha[None])[0]:
        return
    if not head:
        raise_invalid_alpha(row, alpha)
    column = int(np.isfinite(alpha).argmin())
    kind = "finite" if alpha.any() else "positive"
    raise InvalidAlphaError(
        row, f"the logit {values[column]} gives no {kind} alpha with the head {head}", column
    )


def _raise_alpha_error(row: Index, head: str, row_inputs: Sequence[NDArray[Any]]) -> NoReturn:
    _check_alpha(row, head, row_inputs[0])
    raise InvalidAlphaError(row, "the sum of alpha overflows; it must be finite in float64")


def _raise_beta_error(row: Index, head: str, row_inputs: Sequence[NDArray[Any]]) -> NoReturn:
    if (is_invalid := ~((row_inputs[1] > 0) & (row_inputs[1] < np.inf))).any():
        column = int(is_invalid.argmax())
        raise InvalidAlphaError(
            row, f"beta is {row_inputs[1][column]}; it must be finite and positive", column
        )
    _raise_alpha_error(row, head, row_inputs)


def _raise_label_error(row: Index, head: str, row_inputs: Sequence[NDArray[Any]]) -> NoReturn:
    logits, (label,) = row_inputs[:2]
    if label not in range(len(logits)):
        raise ValueError(
            f"row {row}: the label is {label:g}; it must be an integer from 0 to {len(logits) - 1}"
        )
    _check_alpha(row, head, logits)
    raise InvalidAlphaError(
        row,
        f"the logit {logits[int(label)]} of the true class, or the row's sum, is out of the "
        f"range of the head {head}",
        int(label),
    )


SCORES = Family("scores", compute_scores, _raise_alpha_error, apply_head, (differentiate_scores,))
SERIES = Family(
    "series", compute_taylor_series, _raise_alpha_error, apply_head, supports_float32=False
)
BOUNDS = Family("bounds", bound_remainder, _raise_alpha_error, apply_head, supports_float32=False)
KL_TO_UNIFORM = Family(
    "to flat",
    divergence.compute_uniform_divergences,
    _raise_alpha_error,
    apply_head,
    (divergence.differentiate_uniform_divergences,),
)
KL_TO_OTHER = Family(
    "to other",
    two_dirichlets.compute_kl_divergence,
    _raise_beta_error,
    apply_head,
    (two_dirichlets.differentiate_by_alpha, two_dirichlets.differentiate_by_beta),
    supports_float32=False,
)
LOSSES = Family(
    "losses", losses.compute_losses, _raise_label_error, apply_head, (losses.differentiate_losses,)
)
