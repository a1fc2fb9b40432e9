"""Reshape draws to (draws, samples, classes), validate them, and convert logits by blocks."""

import math
from functools import partial
from typing import Any

import numpy as np

from approx.backends.arguments import resolve_class_axis
from approx.backends.calls import Call
from approx.backends.containers import Reals
from approx.backends.conversion import is_dask_array, is_tensor, move_axis
from approx.backends.simd import arrays
from approx.backends.simd.kernels import compile_map_kernel
from approx.backends.validation import InvalidAlphaError, as_real_array
from approx.dirichlet.families import SCORES
from approx.draws import formulas

SUM_TOLERANCE = 0.02
"""Probabilities printed to two places, or held in bfloat16, may miss 1 by about this much."""
EXPONENTIAL = Call(SCORES.name, (), "exp")


def arrange_draws(
    draws: Any, draw_axis: int, axis: int, dim: int | None
) -> tuple[Any, tuple[int, ...]]:
    """Return the reshaped draws, and the shape of a result."""
    draws = draws if is_tensor(draws) or is_dask_array(draws) else as_real_array(draws)
    axis = resolve_class_axis(axis, dim)
    if draws.ndim < 2 or (draw_axis - axis) % draws.ndim == 0:
        raise ValueError(
            "draw_axis and axis must be two different axes of draws; got "
            f"{draw_axis} and {axis} for the shape {tuple(draws.shape)}"
        )
    draws = move_axis(draws, (draw_axis, axis), (0, -1))
    count, *shape, classes = draws.shape
    if count < 2 or classes < 2:
        raise ValueError(
            f"draws must have at least 2 draws and 2 classes; got {count} and {classes}"
        )
    return draws.reshape(count, math.prod(shape), classes), tuple(shape)


def require_normalized(sums: Reals) -> None:
    if sums.size and not abs(sums - 1).max() <= SUM_TOLERANCE:
        worst = sums.flat[abs(sums - 1).argmax()]
        raise ValueError(
            f"a sample's probabilities in draws sum to {worst:.4g}, but must sum to 1; check "
            "draw_axis and axis, or say that these are logits"
        )


def compute_class_major_softmax(logits: Reals) -> Reals:
    """Probabilities as (draws, classes, samples), in which the kernels read and write at once."""
    count, samples, classes = logits.shape
    results = np.empty((count, classes, samples), arrays.get_working_dtype(logits.dtype))
    fill_block = partial(
        arrays.run_over_rows,
        EXPONENTIAL,
        partial(compile_map_kernel, EXPONENTIAL, formulas.normalize_row),
        workers=1,
    )
    for draw, result in zip(logits, results, strict=True):
        try:
            fill_block([draw], result.T)
        except InvalidAlphaError:
            tops = draw.max(1, keepdims=True).astype(np.float64)
            if not np.isfinite(tops).all():
                raise ValueError(
                    "the largest logit of each row of draws must be finite; got "
                    f"{tops[~np.isfinite(tops)][0]}"
                ) from None
            fill_block([draw - tops], result.T)
    return results
