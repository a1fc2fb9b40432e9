"""Batch selection from one score per sample: top-k, proportional sampling, or coverage."""

from collections.abc import Callable, Set
from typing import Literal, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from al_experiments.acquisition import coverage
from al_experiments.acquisition.coverage_space import compute_directions
from al_experiments.data.arrays import align_rows, check_inputs, convert_to_array
from al_experiments.data.scaling import Scaling
from al_experiments.runtime.torch_state import configure_torch
from al_experiments.runtime.validation import Count, Seed, require_choice, validate_value
from analysis.remainder.ranking import Batch, select_top_batch
from approx.backends.threads import CORES

type Method = Literal["top", "power", "coverage"]
METHODS = get_args(Method.__value__)
type Space = tuple[Tensor, NDArray[np.intp]]
"""A unit vector for every row, and the indices of the unlabelled rows."""


def pick_batch(
    scores: ArrayLike,
    batch_size: int,
    method: Method = "coverage",
    *,
    features: ArrayLike | None = None,
    labelled: ArrayLike = (),
    seed: int = 0,
) -> NDArray[np.intp]:
    """Choose the rows to label next, given scores from your own model.

    Parameters
    ----------
    scores
        One for each row, higher for more useful. Those of labelled rows are ignored.
    batch_size
        The number of picks; all of the pool if it is smaller.
    method
        "top" takes the highest scores, and "power" draws in proportion to them. "coverage" takes
        rows that resemble many high-scoring rows, but not each other or the labelled ones.
    features
        For "coverage": inputs or embeddings, one row for each score. They need no scaling.
    labelled
        The rows that have a label already, as indices or as a mask.
    seed
        Fixes the random draws and the breaking of ties.

    Returns
    -------
    ndarray
        Row indices, in the order of picking.

    Examples
    --------
    >>> twins = [[0.0, 1.0], [0.0, 1.0], [1.0, 0.0]]
    >>> pick_batch([0.9, 0.8, 0.5], 2, "top")
    array([0, 1])
    >>> int(pick_batch([0.9, 0.8, 0.5], 2, features=twins)[1])
    2
    """
    require_choice("method", method, METHODS)
    validate_value("batch_size", batch_size, Count)
    rng = np.random.default_rng(validate_value("seed", seed, Seed))
    values = validate_scores(array := convert_to_array(scores), len(array))
    is_labelled = _convert_to_mask(align_rows(scores, labelled, "scores and labelled"), len(values))
    _require_finite(np.where(is_labelled, 0, values))
    unlabelled = np.flatnonzero(~is_labelled)
    if not (size := min(batch_size, len(unlabelled))):
        return unlabelled

    def get_space() -> Space:
        matched = align_rows(scores, features, "scores and features")
        return _project_unscaled(matched, len(values)), unlabelled

    with configure_torch(threads=CORES):
        return unlabelled[choose_batch(method, values[unlabelled], size, rng, get_space).rows]


def choose_batch(
    method: Method,
    scores: NDArray[np.float64],
    size: int,
    rng: np.random.Generator,
    get_space: Callable[[], Space],
) -> Batch:
    """Return indices into `scores`, which are those of the unlabelled rows."""
    tie_breaks = rng.random(len(scores))
    if method == "top":
        return select_top_batch(scores, size, tie_breaks)
    weights = _compute_weights(scores)
    if method == "power":
        # The top k of weight / Exp(1) are a weighted sample without replacement.
        return select_top_batch(weights / rng.exponential(size=len(scores)), size, tie_breaks)
    points, unlabelled = get_space()
    labelled = points[np.delete(np.arange(len(points)), unlabelled)]
    return Batch(
        coverage.maximise_coverage(points[unlabelled], labelled, weights, size, rng), ties=0
    )


def validate_scores(raw: object, count: int) -> NDArray[np.float64]:
    """Return `count` scores in float64. They may be NaN or infinite."""
    scores = np.asarray(convert_to_array(raw), np.float64)
    if scores.shape != (count,):
        raise ValueError(f"expected one score for each of {count} samples; got {scores.shape}")
    return scores


def _convert_to_mask(labelled: object, count: int) -> NDArray[np.bool_]:
    values = convert_to_array(list(labelled) if isinstance(labelled, Set) else labelled).ravel()
    # With over two rows, one entry of 0 or 1 per row cannot be a list of distinct indices.
    is_mask = values.dtype == bool or (count > 2 and np.isin(values, (0, 1)).all())
    if len(values) == count and is_mask:
        return values.astype(bool)
    if len(values) and not (
        values.dtype.kind in "iu" and 0 <= values.min() <= values.max() < count
    ):
        raise ValueError(
            f"labelled must be positions from 0 to {count - 1}, or a mask of {count} entries; "
            f"got {values}"
        )
    return np.bincount(values.astype(np.intp), minlength=count) > 0


def _compute_weights(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """Scale scores to [0, 1]. If any is negative, the minimum is first subtracted from all."""
    _require_finite(scores)
    weights = scores - min(0, scores.min())
    return weights / weights.max() if weights.any() else np.ones_like(weights)


def _require_finite(scores: NDArray[np.float64]) -> None:
    if not (is_finite := np.isfinite(scores)).all():
        row = is_finite.argmin()
        raise ValueError(f"the score of row {row} is {scores[row]}; expected a finite number")


def _project_unscaled(features: ArrayLike | None, count: int) -> Tensor:
    if features is None or len(inputs := check_inputs(features)) != count:
        raise ValueError(f"coverage needs features, with a row for each of the {count} scores")
    return compute_directions(
        torch.from_numpy(Scaling.from_inputs(inputs).standardise(inputs, "float32")),
        inputs.shape[1:],
    )
