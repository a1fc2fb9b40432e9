"""What a strategy can access when it picks, which excludes the pool's labels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from al_experiments.acquisition.coverage_space import compute_directions
from al_experiments.learners.interface import split_prediction_rows
from al_experiments.learners.predictions import Positions, Prediction
from approx.backends.conversion import copy_to_host


@dataclass(frozen=True, eq=False)
class Samples:
    """Standardised flat rows, labelled or not, with values cached across rounds."""

    inputs: Tensor
    sample_shape: tuple[int, ...]

    @cached_property
    def directions(self) -> Tensor:
        """The unit vectors on which coverage measures similarity."""
        return compute_directions(self.inputs, self.sample_shape)


class TrainedModel(NamedTuple):
    """One run's model in one round."""

    predict: Callable[[Tensor, int | None], Prediction]
    """As `Learner.predict`."""
    embed: Callable[[Tensor], Tensor]
    retrain: Callable[[Tensor, NDArray[np.int64]], TrainedModel]
    """Fits a new model of the same kind to other rows and labels."""
    classes: int
    draws: int


@dataclass(frozen=True, eq=False)
class Pool:
    """The unlabelled samples. Each array is computed on first access.

    Attributes
    ----------
    labels : ndarray
        The classes of the labelled samples, counted from 0.
    rng : numpy.random.Generator
        Fixed by the seed and the round.
    """

    samples: Samples
    model: TrainedModel
    labelled: Positions
    labels: NDArray[np.int64]
    rng: np.random.Generator

    def __len__(self) -> int:
        return len(self.unlabelled)

    @cached_property
    def unlabelled(self) -> Positions:
        """The row of each of the pool's samples among all samples, in ascending order."""
        return np.delete(np.arange(len(self.samples.inputs)), self.labelled)

    @cached_property
    def prediction(self) -> Prediction:
        """The model's `Dirichlet`, `Draws` or `GaussianLogit` for each sample of the pool."""
        first, *later = self._predict_blocks()
        return first.concatenate(later) if later else first  # type: ignore[arg-type]

    @cached_property
    def features(self) -> NDArray[np.floating]:
        """The pool's standardised inputs, as flat rows."""
        return copy_to_host(self.samples.inputs[self.unlabelled])

    @cached_property
    def labelled_features(self) -> NDArray[np.floating]:
        """The `features` of the labelled samples."""
        return copy_to_host(self.samples.inputs[self.labelled])

    @cached_property
    def embeddings(self) -> NDArray[np.floating]:
        """The model's last hidden layer for the pool. In an ensemble it is the first member's."""
        return copy_to_host(self.model.embed(self.samples.inputs))[self.unlabelled]

    @cached_property
    def labelled_embeddings(self) -> NDArray[np.floating]:
        """The `embeddings` of the labelled samples."""
        return copy_to_host(self.model.embed(self.samples.inputs[self.labelled]))

    def prediction_blocks(self) -> Iterator[Prediction]:
        """Yield predictions for consecutive blocks of the pool, to bound the memory."""
        return iter([self.prediction]) if self._is_materialised() else self._predict_blocks()

    def predict_positions(self, positions: Positions) -> Prediction:
        """Predict for some positions in the pool, without storing a large pool's prediction."""
        if self._is_materialised():
            return self.prediction.take(positions)
        return self.model.predict(self.samples.inputs[self.unlabelled[positions]], 0)

    def _is_materialised(self) -> bool:
        return "prediction" in vars(self) or len(self._get_blocks()) == 1

    def _get_blocks(self) -> list[slice]:
        return split_prediction_rows(
            len(self.samples.inputs), self.model.draws * self.model.classes
        )

    def _predict_blocks(self) -> Iterator[Prediction]:
        """Predicting the labelled rows too is cheaper than a gather."""
        for index, block in enumerate(self._get_blocks()):
            first, last = np.searchsorted(self.unlabelled, (block.start, block.stop))
            if last > first:
                prediction = self.model.predict(self.samples.inputs[block], index)
                yield prediction.take(self.unlabelled[first:last] - block.start)
