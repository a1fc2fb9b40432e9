"""The scale on which the errors of our scores count."""

import numpy as np
from numpy.typing import NDArray

from approx.backends.validation import Floats
from approx.dirichlet.formulas import Decomposition


def compute_scaled_error(
    quantity: str, values: Floats, truth: Decomposition[Floats], alpha: NDArray[np.floating]
) -> Floats:
    """Relative error, with a NaN counted as infinitely wrong.

    R has true zeros, so its error is relative to |R| + T/(α₀ + 1). A value too small for the
    dtype of α is measured against the smallest normal number.
    """
    exact = getattr(truth, quantity)
    scale = np.abs(exact)
    with np.errstate(over="ignore", invalid="ignore"):
        if quantity == "remainder":
            scale = scale + truth.taylor_bald / (alpha.sum(-1, dtype=np.float64) + 1)
        error = np.abs(values - exact) / np.maximum(scale, np.finfo(alpha.dtype).tiny)
    return np.where(np.isnan(error), np.inf, error)
