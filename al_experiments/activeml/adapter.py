"""scikit-activeml's pool strategies, for use in our studies and in `select`."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from skactiveml import pool as strategies
from skactiveml.base import ClassFrequencyEstimator, SingleAnnotatorPoolQueryStrategy
from sklearn.base import clone

from al_experiments.acquisition.picking import Strategy
from al_experiments.acquisition.pool import Pool, TrainedModel
from al_experiments.learners.predictions import Dirichlet, Draws
from al_experiments.runtime.validation import require_choice
from approx.backends.conversion import copy_to_host

MODEL_ARGUMENTS = ("clf", "estimator", "ensemble", "discriminator")
READS_EMBEDDINGS = {
    strategies.Badge: "predict_proba",
    strategies.Clue: "predict_proba",
    strategies.ContrastiveAL: "predict_proba",
    strategies.DropQuery: "predict",
}
"""These take the last hidden layer as a second result of that method."""

type Output = NDArray[np.number] | tuple[NDArray[np.number], NDArray[np.floating]]


def as_strategy(
    query_strategy: SingleAnnotatorPoolQueryStrategy,
    name: str | None = None,
    *,
    family: str | None = None,
    on: Literal["features", "embeddings"] = "features",
    **query_arguments: object,
) -> Strategy:
    """Wrap a scikit-activeml pool strategy as a `Strategy`.

    Parameters
    ----------
    query_strategy
        Its `random_state` is replaced by one that follows the run's seed and round.
    name
        By default its class's, as in `core-set`.
    family
        As in `Strategy`. One that needs a committee gets an ensemble by default.
    on
        What it is given as X. Embeddings are for a strategy that is not given the study's model.
    **query_arguments
        Passed to its `query`. Unless they name a model, such as `clf`, it gets the study's.

    Returns
    -------
    Strategy
        For `run_study` or `select`. It calls `query_strategy.query` for each batch.

    Examples
    --------
    >>> as_strategy(strategies.CoreSet(), on="embeddings").name
    'core-set'
    """
    if not isinstance(query_strategy, SingleAnnotatorPoolQueryStrategy):
        raise ValueError(
            f"query_strategy must be a pool strategy of scikit-activeml; got {query_strategy!r}"
        )
    require_choice("on", on, ("features", "embeddings"))
    inner = getattr(query_strategy, "query_strategy", query_strategy)
    unbound = inspect.signature(inner.query).parameters.keys() - query_arguments.keys()
    if "reg" in unbound:
        raise ValueError(f"{type(inner).__name__} is for regression, and studies classify")
    argument = next((name for name in MODEL_ARGUMENTS if name in unbound), None)
    if argument and on == "embeddings":
        raise ValueError(f"the study's model takes features; pass a {argument} of your own")
    default_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "-", type(inner).__name__).lower()
    pick = partial(
        _query_batch,
        query_strategy,
        argument,
        READS_EMBEDDINGS.get(type(inner)),
        on,
        query_arguments,
    )
    default_family = "ensemble" if argument == "ensemble" else None
    return Strategy(name or default_name, family=family or default_family, pick=pick)


def _query_batch(
    query_strategy: SingleAnnotatorPoolQueryStrategy,
    argument: str | None,
    with_embeddings: str | None,
    on: str,
    query_arguments: dict[str, object],
    pool: Pool,
    size: int,
) -> ArrayLike:
    # The pool comes first, so that an index into X is a position in it.
    inputs = np.vstack([getattr(pool, on), getattr(pool, f"labelled_{on}")])
    labels = np.concatenate([np.full(len(pool), np.nan), pool.labels])
    seed, arguments = int(pool.rng.integers(2**31)), dict(query_arguments)
    if argument is not None:
        classes = np.arange(pool.model.classes)
        model = partial(
            _StudyModel, lambda: pool, with_embeddings, classes=classes, random_state=seed
        )
        members = [model(member).use_trained_model() for member in range(pool.model.draws)]
        arguments[argument] = members if argument == "ensemble" else model(None).use_trained_model()
        inner = getattr(query_strategy, "query_strategy", query_strategy)
        # These must do the training themselves.
        if not isinstance(inner, strategies.DiscriminativeAL | strategies.ExpectedErrorReduction):
            arguments.setdefault(f"fit_{argument}", False)
    strategy = clone(query_strategy)
    seeds = {name: seed for name in strategy.get_params() if name.endswith("random_state")}
    return strategy.set_params(**seeds).query(inputs, labels, batch_size=size, **arguments)


class _StudyModel(ClassFrequencyEstimator):  # type: ignore[misc]
    """A run's model as a classifier. `get_pool` is a function, which cloning does not copy."""

    def __init__(
        self,
        get_pool: Callable[[], Pool],
        with_embeddings: str | None,
        member: int | None,
        classes: ArrayLike | None = None,
        missing_label: object = np.nan,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        super().__init__(0, classes, missing_label, None, random_state)
        self.get_pool, self.with_embeddings, self.member = get_pool, with_embeddings, member

    def use_trained_model(self) -> Self:
        """Use the run's trained model, without fitting again."""
        pool = self.get_pool()
        self._validate_data(pool.labelled_features, pool.labels)
        self.model_: TrainedModel = pool.model
        return self

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        if sample_weight is not None:
            raise ValueError(
                "a study's model takes no sample_weight; pass a classifier of your own"
            )
        inputs, codes, _ = self._validate_data(X, y)
        is_labelled = codes >= 0
        self.model_ = self.get_pool().model.retrain(
            self._convert_rows(inputs[is_labelled]), codes[is_labelled].astype(np.int64)
        )
        return self

    def predict_freq(self, X: ArrayLike) -> NDArray[np.float64]:
        prediction = self.model_.predict(self._convert_rows(X), 0)
        if not isinstance(prediction, Dirichlet):
            raise ValueError(
                f"class frequencies need an evidential model; got {type(prediction).__name__}"
            )
        return prediction.alpha - prediction.prior

    def predict_proba(self, X: ArrayLike) -> Output:
        return self._attach_embeddings("predict_proba", self._predict_probabilities(X), X)

    def predict(self, X: ArrayLike) -> Output:
        return self._attach_embeddings(
            "predict", self.classes_[self._predict_probabilities(X).argmax(1)], X
        )

    def _predict_probabilities(self, X: ArrayLike) -> NDArray[np.float64]:
        prediction = self.model_.predict(self._convert_rows(X), 0)
        if self.member is None:
            outputs = prediction.probabilities
        elif isinstance(prediction, Draws):
            outputs = copy_to_host(prediction.draws[self.member])
        else:
            raise ValueError(
                f"a committee needs the family ensemble or dropout; got {type(prediction).__name__}"
            )
        # A discriminator has two classes, however many outputs the model has.
        probabilities = outputs[:, : len(self.classes_)]
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def _attach_embeddings(self, method: str, result: NDArray[np.number], X: ArrayLike) -> Output:
        if method != self.with_embeddings:
            return result
        return result, copy_to_host(self.model_.embed(self._convert_rows(X)))

    def _convert_rows(self, X: ArrayLike) -> torch.Tensor:
        return torch.tensor(np.asarray(X)).to(self.get_pool().samples.inputs)
