"""A model's predictions, independent of how it was trained.

Each kind has `probabilities`, the mean over its uncertainty, of shape (samples, classes). Its `raw`
form is what a strategy's score is given.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from scipy.special import expit
from torch import Tensor

from approx import logistic
from approx.backends.validation import Floats

type Positions = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Dirichlet:
    """An evidential model's `alpha`, of shape (samples, classes): its evidence plus `prior`."""

    alpha: Floats
    prior: float = 0.0

    @property
    def raw(self) -> Floats:
        return self.alpha

    @property
    def probabilities(self) -> Floats:
        return self.alpha / self.alpha.sum(axis=1, keepdims=True)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Floats:
        return np.array(self.alpha, dtype, copy=copy)

    def take(self, rows: Positions) -> Self:
        return replace(self, alpha=self.alpha[rows])

    def concatenate(self, others: Sequence[Self]) -> Self:
        return replace(self, alpha=np.concatenate([part.alpha for part in (self, *others)]))


@dataclass(frozen=True, eq=False)
class Draws:
    """Probabilities from each member or dropout pass: a tensor of (draws, samples, classes)."""

    draws: Tensor

    @property
    def raw(self) -> Tensor:
        return self.draws

    @property
    def probabilities(self) -> Floats:
        return self.draws.mean(0).numpy(force=True)

    def take(self, rows: Positions) -> Self:
        return replace(
            self, draws=self.draws.index_select(1, self.draws.new_tensor(rows, dtype=torch.int64))
        )

    def concatenate(self, others: Sequence[Self]) -> Self:
        return replace(self, draws=torch.cat([part.draws for part in (self, *others)], 1))


@dataclass(frozen=True, eq=False)
class GaussianLogit:
    """The `mean` and `variance` of each sample's logit for the second of two classes."""

    mean: Floats
    variance: Floats

    @property
    def raw(self) -> tuple[Floats, Floats]:
        return self.mean, self.variance

    @property
    def probabilities(self) -> Floats:
        return expit(np.outer(logistic.moderated_logit(*self.raw), [-1, 1]))

    def take(self, rows: Positions) -> Self:
        return replace(self, mean=self.mean[rows], variance=self.variance[rows])

    def concatenate(self, others: Sequence[Self]) -> Self:
        mean, variance = np.hstack([part.raw for part in (self, *others)])
        return replace(self, mean=mean, variance=variance)


type Prediction = Dirichlet | Draws | GaussianLogit
