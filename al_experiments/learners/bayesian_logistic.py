"""Bayesian logistic regression as a scikit-learn classifier."""

import math
import numbers
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, log_expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from approx import logistic
from approx.logistic import laplace


class BayesianLogisticRegression(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Binary logistic regression with a Gaussian prior and a Laplace posterior.

    Parameters
    ----------
    prior_precision : float or "evidence"
        The prior is N(0, I/prior_precision). "evidence" chooses it by Type-II likelihood.
    fit_intercept : bool
        The intercept shares the prior, so the fit exists even with one class.

    Attributes
    ----------
    coef_, intercept_
        The MAP weights, shaped as in scikit-learn's `LogisticRegression`.
    posterior_ : approx.logistic.laplace.Posterior
        Its weights and `covariance()` end with the intercept.
    prior_precision_, entropy_, log_evidence_
        The prior that was used, the posterior's entropy, and ln P(labels | inputs).

    Examples
    --------
    >>> model = BayesianLogisticRegression(fit_intercept=False).fit([[-1], [1]], [0, 1])
    >>> model.information_gain([[1]]).round(9)
    array([0.071829])
    """

    def __init__(self, prior_precision: float | str = 1.0, fit_intercept: bool = True) -> None:
        self.prior_precision = prior_precision
        self.fit_intercept = fit_intercept

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Fit the posterior. `classes` is needed if `y` has one class, other than 0 or 1."""
        precision = self.prior_precision
        is_number = isinstance(precision, numbers.Real) and 0 < float(precision) < math.inf
        if not (is_number or precision == "evidence"):
            raise ValueError(f"prior_precision must be positive or 'evidence'; got {precision!r}")
        inputs, labels = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(labels)
        self.classes_ = _resolve_classes(labels, classes)
        targets, intercept = labels == self.classes_[1], bool(self.fit_intercept)
        if is_number:
            self.posterior_ = laplace.fit(inputs, targets, float(precision), intercept=intercept)
        else:
            self.posterior_ = laplace.fit_posterior_by_evidence(inputs, targets, intercept)
        weights = self.posterior_.weights
        self.coef_ = weights[None, : self.n_features_in_]
        self.intercept_ = weights[-1:] if self.fit_intercept else np.zeros(1)
        self.prior_precision_ = self.posterior_.prior_precision
        self.entropy_, self.log_evidence_ = self.posterior_.entropy, self.posterior_.log_evidence
        return self

    def logit_moments(self, X: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The mean and variance of each row's logit, as `approx.logistic` takes them."""
        check_is_fitted(self)
        dtypes = [np.float64, np.float32]
        inputs = validate_data(self, X, reset=False, dtype=dtypes, ensure_all_finite=False)
        with np.errstate(invalid="ignore", over="ignore"):
            means, variances = self.posterior_.logit_moments(inputs)
        # Any bad input reaches its variance, so this spares a pass over the whole matrix.
        if not (is_finite := np.isfinite(variances)).all():
            raise ValueError(
                f"row {is_finite.argmin()} of X holds NaN, infinity or too large a value"
            )
        return means, variances

    def information_gain(self, X: ArrayLike) -> NDArray[np.float64]:
        """½ ln(1 + m), the entropy that labelling each row would take from the posterior."""
        return logistic.information_gain(*self.logit_moments(X))

    def decision_function(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the moderated logit of each row."""
        return logistic.moderated_logit(*self.logit_moments(X))

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the moderated probabilities of both classes."""
        return expit(np.outer(self.decision_function(X), [-1, 1]))

    def predict_log_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the logarithms of the moderated probabilities."""
        return log_expit(np.outer(self.decision_function(X), [-1, 1]))

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the more probable class of each row."""
        is_second = self.decision_function(X) > 0
        return self.classes_[is_second.astype(int)]


def _resolve_classes(labels: NDArray[Any], declared: ArrayLike | None) -> NDArray[Any]:
    classes = np.unique(labels if declared is None else declared)
    if len(classes) > 2:
        raise ValueError(f"Only binary classification is supported; got {len(classes)} classes")
    if len(classes) == 1 and classes[0] in (0, 1):
        return np.array([0, 1], classes.dtype)
    if len(classes) < 2 or not np.isin(labels, classes).all():
        raise ValueError(
            f"y has only one class, or labels outside classes={classes}: {np.unique(labels)}; "
            "name both with classes="
        )
    return classes
