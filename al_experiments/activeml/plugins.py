"""Our model and scores, for use in scikit-activeml's own loop."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from skactiveml.base import ClassFrequencyEstimator, SingleAnnotatorPoolQueryStrategy
from skactiveml.classifier import SklearnClassifier
from skactiveml.utils import MISSING_LABEL, check_equal_missing_label, check_type, is_labeled
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted, validate_data

import approx
from al_experiments.learners.bayesian_logistic import BayesianLogisticRegression
from al_experiments.runtime.randomness import Streams
from al_experiments.runtime.torch_state import configure_torch
from al_experiments.study.protocol import Protocol, load_protocol
from al_experiments.study.single_model import (
    SingleModel,
    get_default_schedule,
    get_evidential_family,
)
from analysis.remainder.ranking import select_top_batch

type Array = NDArray[Any]


class EvidentialClassifier(ClassFrequencyEstimator):  # type: ignore[misc]
    """The studies' evidential MLP, with the evidence as its class frequencies.

    The evidence is α minus the head's prior.

    Parameters
    ----------
    protocol
        The model's settings, as in `select`.
    classes, missing_label, cost_matrix, random_state
        As in scikit-activeml's classifiers.

    Examples
    --------
    >>> model = EvidentialClassifier(random_state=0).fit([[0.0], [1.0], [9.0]], [0, np.nan, 1])
    >>> model.predict([[9.0]]).tolist()
    [1.0]
    """

    def __init__(
        self,
        protocol: str | Path | Protocol | None = None,
        classes: ArrayLike | None = None,
        missing_label: object = MISSING_LABEL,
        cost_matrix: ArrayLike | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        super().__init__(0, classes, missing_label, cost_matrix, random_state)
        self.protocol = protocol

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train on the labelled rows, with each loss scaled by its `sample_weight`."""
        inputs, codes, raw_weights = self._validate_data(X, y, sample_weight)
        weights = np.ones(len(codes)) if raw_weights is None else raw_weights
        if len(invalid := weights[(codes >= 0) & ~(np.isfinite(weights) & (weights >= 0))]):
            raise ValueError(f"sample_weight must be finite and non-negative; got {invalid[0]}")
        labelled = np.flatnonzero((codes >= 0) & (weights > 0))
        protocol = load_protocol(self.protocol or Protocol(**get_default_schedule(len(labelled))))
        family, classes = get_evidential_family(protocol), len(self.classes_)
        self.class_prior_ = np.full(classes, approx.HEADS[protocol.head].prior)
        self.model_ = None
        if len(labelled):
            streams = Streams(self.random_state_.randint(2**31))
            normalized = (
                None if raw_weights is None else weights[labelled] / weights[labelled].mean()
            )
            with configure_torch():
                self.model_ = SingleModel(inputs, classes, protocol, family, streams)
                self.model_.fit(labelled, codes[labelled].astype(np.int64), normalized)
        return self

    def predict_freq(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the evidence for each row of `X` and each class."""
        check_is_fitted(self)
        inputs = validate_data(self, X, reset=False)
        if self.model_ is None:
            return np.zeros((len(inputs), len(self.classes_)))
        with configure_torch():
            return self.model_.predict_alpha(inputs) - self.class_prior_


class _ScoreSampling(SingleAnnotatorPoolQueryStrategy):  # type: ignore[misc]
    def query(
        self,
        X: ArrayLike,
        y: ArrayLike,
        clf: BaseEstimator | None = None,
        fit_clf: bool = True,
        candidates: ArrayLike | None = None,
        batch_size: int = 1,
        return_utilities: bool = False,
    ) -> NDArray[np.intp] | tuple[NDArray[np.intp], NDArray[np.float64]]:
        """Return the indices of the top candidates, as `UncertaintySampling.query` does.

        With no `clf`, the strategy fits its own model.
        """
        inputs, labels, candidates, batch_size, return_utilities = self._validate_data(
            X, y, candidates, batch_size, return_utilities
        )
        rows, positions = self._transform_candidates(candidates, inputs, labels)
        scores = self._compute_scores(inputs, labels, rows, clf, fit_clf or clf is None)
        # scikit-activeml's own `simple_batch` takes time and memory of the pool times the batch.
        picks = select_top_batch(scores, batch_size, self.random_state_.random(len(scores))).rows
        count = len(rows if positions is None else inputs)
        positions = np.arange(count) if positions is None else positions
        if not return_utilities:
            return positions[picks]
        utilities = np.full((batch_size, count), np.nan)
        utilities[:, positions] = scores
        for step, pick in enumerate(positions[picks], 1):
            utilities[step:, pick] = np.nan
        return positions[picks], utilities


class _DirichletSampling(_ScoreSampling):
    _score: ClassVar[Callable[..., Array]]

    def _compute_scores(
        self, inputs: Array, labels: Array, rows: Array, clf: BaseEstimator | None, fit: bool
    ) -> Array:
        if clf is None:
            if len(np.unique(labels[is_labeled(labels, self.missing_label_)])) < 2:
                return np.zeros(len(rows))
            seed = self.random_state_.randint(2**31)
            clf = EvidentialClassifier(missing_label=self.missing_label_, random_state=seed)
        check_type(clf, "clf", ClassFrequencyEstimator)
        check_equal_missing_label(clf.missing_label, self.missing_label_)
        model = clone(clf).fit(inputs, labels) if fit else clf
        if len(model.classes_) < 2:
            return np.zeros(len(rows))
        # Zero counts are not a valid α, but a trained head's outputs always are.
        is_alpha = model.class_prior_.any() or getattr(model, "model_", None) is not None
        return type(self)._score(model.predict_freq(rows) + (model.class_prior_ if is_alpha else 1))


class ExactBALD(_DirichletSampling):
    """The exact BALD score of α = class frequencies + class prior.

    `clf` is an `EvidentialClassifier` or any other `ClassFrequencyEstimator`, such as
    `ParzenWindowClassifier`. Where that has no class prior, the flat one is used.
    """

    _score = approx.bald


class EviBALD(_DirichletSampling):
    """As `ExactBALD`, with the paper's Taylor score."""

    _score = approx.taylor_bald


class InformationGain(_ScoreSampling):
    """The information gain of Bayesian logistic regression, for two classes.

    `clf` is a `BayesianLogisticRegression`, by itself or in a `SklearnClassifier`.
    """

    def _compute_scores(
        self, inputs: Array, labels: Array, rows: Array, clf: BaseEstimator | None, fit: bool
    ) -> Array:
        model = BayesianLogisticRegression() if clf is None else clf
        if isinstance(model, SklearnClassifier):
            model = model.estimator if fit else model.estimator_
        check_type(model, "clf", BayesianLogisticRegression)
        if fit:
            is_labelled = is_labeled(labels, self.missing_label_)
            if not is_labelled.any():
                return np.zeros(len(rows))
            # The gain is the same whichever class is called the first.
            codes = np.unique(labels[is_labelled], return_inverse=True)[1]
            model = clone(model).fit(inputs[is_labelled], codes)
        return model.information_gain(rows)
