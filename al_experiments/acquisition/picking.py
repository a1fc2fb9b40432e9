"""The `Strategy` record, and its application to a pool."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from al_experiments.acquisition import batches
from al_experiments.acquisition.pool import Pool
from al_experiments.data.arrays import convert_to_array
from al_experiments.learners.predictions import Positions
from approx.backends.conversion import copy_to_host
from approx.backends.validation import Floats


class Strategy(NamedTuple):
    """How to choose samples: by a `score` of each, by a function to `pick` them, or at random.

    Attributes
    ----------
    name
        Lower-case letters, digits, hyphens and underscores.
    score
        Returns one score per sample of the pool. For an evidential model it is given α, a
        float64 array of shape (samples, classes); for dropout and ensembles, a float64 tensor of
        probabilities of shape (draws, samples, classes); for a logistic model, the pair of the
        logits' means and variances.
    family
        The model: "evidential", "dropout", "ensemble" or "logistic". By default it is the first
        of these that the protocol's learner has.
    audited
        Whether each round records an audit of the pool's α.
    batch
        How scores become a batch: "top", "power" or "coverage", as in `pick_batch`.
    pick
        Instead of a score: `pick(pool, size)` returns `size` positions within the `Pool`.
    by_blocks
        Whether the score may be called on blocks of the pool, which bounds the memory. That is
        valid if a sample's score depends on no other sample.
    """

    name: str
    score: Callable[[Any], ArrayLike] | None = None
    family: str | None = None
    audited: bool = False
    batch: batches.Method = "top"
    pick: Callable[[Pool, int], ArrayLike] | None = None
    by_blocks: bool = False

    @property
    def needs_model(self) -> bool:
        """Whether a model must be trained before picking. Random picks and `coverage` need none."""
        return self.score is not None or self.pick is not None


class Picks(NamedTuple):
    """Indices into the pool, in the order of picking. `scores` and `ties` need a score function."""

    positions: Positions
    scores: Floats | None = None
    ties: int | None = None


def acquire_batch(strategy: Strategy, pool: Pool, size: int) -> Picks:
    """Apply the strategy's `pick`, or else its batch method to its scores."""
    if strategy.pick is not None:
        return Picks(_validate_positions(strategy.pick(pool, size), len(pool), size, strategy.name))
    scores = score_pool(strategy, pool)

    def get_space() -> batches.Space:
        return pool.samples.directions, pool.unlabelled

    positions, ties = batches.choose_batch(strategy.batch, scores, size, pool.rng, get_space)
    return Picks(positions) if strategy.score is None else Picks(positions, scores[positions], ties)


def score_pool(strategy: Strategy, pool: Pool) -> Floats:
    """Return one score for each unlabelled row, or zeros if the strategy has no score."""
    if strategy.score is None:
        return np.zeros(len(pool))
    parts = pool.prediction_blocks() if strategy.by_blocks else [pool.prediction]
    scores = [np.atleast_1d(convert_to_array(strategy.score(part.raw))) for part in parts]
    return batches.validate_scores(np.concatenate(scores), len(pool))


def _validate_positions(picked: object, count: int, size: int, name: str) -> Positions:
    positions = np.asarray(copy_to_host(picked))
    if positions.shape != (size,) or positions.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must pick {size} integer positions in the pool; it returned the shape "
            f"{positions.shape} and dtype {positions.dtype}"
        )
    if len(outside := positions[(positions < 0) | (positions >= count)]):
        raise ValueError(f"{name} picked {outside[0]}, out of the pool's range of 0 to {count - 1}")
    distinct, counts = np.unique(positions, return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"{name} repeats a pick: position {distinct[counts.argmax()]} is there more than once"
        )
    return positions.astype(np.intp)
