"""The audit of a pool in memory, whether it holds α or draws."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from analysis.remainder.auditing import audit_scores
from analysis.remainder.draws_audit import audit_draws
from analysis.remainder.pairs import Formula, Pair
from approx.backends.conversion import copy_to_host
from approx.backends.validation import as_real_array


def audit(
    alpha: ArrayLike,
    batch_size: int = 64,
    *,
    seed: int = 0,
    approximation: Formula = "taylor_bald",
    exact: Formula = "bald",
    order: int = 2,
    logits: bool = False,
    method: str = "moments",
) -> Any:
    """Compare T with I on a pool of shape (samples, classes), in float64.

    Parameters
    ----------
    alpha
        The pool. A DataFrame's index names the worst rows. An array of shape
        (draws, samples, classes) holds an ensemble's probabilities.
    batch_size
        A value above the pool's size takes the whole pool.
    seed
        Breaks ties, identically for both scores.
    approximation, exact, order
        Another pair, as in `grid`.
    logits, method
        For draws: whether they are logits, and how Dirichlets are fitted to them.

    Returns
    -------
    Audit or DrawsAudit
        The latter for draws.

    Examples
    --------
    >>> result = audit([[1, 1], [1.9, 0.01], [5, 5], [20, 30]], batch_size=1)
    >>> result.batch_overlap, round(result.information_lost, 3)
    (0.0, 0.172)
    """
    index = alpha.index if isinstance(alpha, pd.DataFrame) else None
    pool = as_real_array(copy_to_host(alpha))
    pair = Pair.from_formulas(approximation, exact, order)
    if pool.ndim == 3 and pool.size and pair.labels.is_default:
        return audit_draws(pool, batch_size, seed, logits, method)
    if pool.ndim != 2 or len(pool) == 0 or logits:
        raise ValueError(
            f"alpha must have the shape (samples, classes); got {pool.shape}. Only draws may be "
            "`logits`, and they have the shape (draws, samples, classes) and no other pair"
        )
    # Scores rounded to float32 would tie where the samples differ.
    pool = pool.astype(np.float64, copy=False)
    ids = None if index is None else pd.DataFrame({"index": index.map(str)})
    return audit_scores(
        pair.compare(pool), pair.labels, pool.shape[1], batch_size, seed=seed, ids=ids
    )
