"""Top-k selection, with ties counted and broken at random."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Batch(NamedTuple):
    rows: NDArray[np.intp]
    """Indices of the picks, best first."""
    ties: int
    """Rows that share the last pick's score, if some of them were left out; otherwise 0."""


def select_top_batch(
    scores: NDArray[np.floating], size: int, tie_breaks: NDArray[np.float64]
) -> Batch:
    """The `size` highest scores; among equals, those with the lowest random `tie_breaks`."""
    if np.isnan(scores).any():
        raise ValueError(f"the score of row {np.isnan(scores).argmax()} is NaN; expected a number")
    threshold = np.partition(scores, -size)[-size]
    above, tied = np.flatnonzero(scores > threshold), np.flatnonzero(scores == threshold)
    remaining_count = size - len(above)
    rows = np.concatenate(
        [above, tied[np.argpartition(tie_breaks[tied], remaining_count - 1)[:remaining_count]]]
    )
    return Batch(
        rows[np.lexsort((tie_breaks[rows], -scores[rows]))],
        len(tied) * (len(tied) > remaining_count),
    )
