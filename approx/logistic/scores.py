"""The scores of a Gaussian logit, exact and approximate."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit

from approx.backends.validation import Floats, as_real_array
from approx.logistic.logit_integrals import integrate_logit


def information_gain(mean: ArrayLike, variance: ArrayLike) -> Floats:
    """½ ln(1 + σ(μ)σ(−μ)v): the decrease in the Laplace posterior's entropy, by Arnavaz et al.

    Parameters
    ----------
    mean, variance : array_like
        The moments of the Gaussian logit, which broadcast.

    Returns
    -------
    ndarray
        Values in float64, in the broadcast shape.

    Examples
    --------
    >>> information_gain([0, 2], [1, 4]).round(6)
    array([0.111572, 0.175319])
    """
    mean, variance = _validate_moments(mean, variance)
    odds = np.exp(-np.abs(mean))
    return 0.5 * np.log1p(odds / (1 + odds) ** 2 * variance)


def bald(mean: ArrayLike, variance: ArrayLike) -> Floats:
    """The exact mutual information of the label and the logit, in nats.

    Parameters
    ----------
    mean, variance : array_like
        The moments of the Gaussian logit, which broadcast.

    Returns
    -------
    ndarray
        Values in float64, in the broadcast shape.

    Examples
    --------
    >>> bald([0, 2], [1, 4]).round(6)
    array([0.093709, 0.1766  ])
    """
    mean, variance = _validate_moments(mean, variance)
    return integrate_logit(-np.abs(mean), variance, with_information=True)


def moderated(mean: ArrayLike, variance: ArrayLike) -> Floats:
    """σ(μ/√(1 + πv/8)): MacKay's approximation of `predictive`.

    Parameters
    ----------
    mean, variance : array_like
        The moments of the Gaussian logit, which broadcast.

    Returns
    -------
    ndarray
        Values in float64, in the broadcast shape.

    Examples
    --------
    >>> print(f"{moderated(2, 4):.6f}")
    0.776845
    """
    return expit(moderated_logit(mean, variance))


def moderated_logit(mean: ArrayLike, variance: ArrayLike) -> Floats:
    """The logit of `moderated`, from which either class's probability keeps its digits.

    Parameters
    ----------
    mean, variance : array_like
        The moments of the Gaussian logit, which broadcast.

    Returns
    -------
    ndarray
        μ/√(1 + πv/8) in float64, in the broadcast shape.

    Examples
    --------
    >>> print(moderated_logit(2, 0))
    2.0
    """
    mean, variance = _validate_moments(mean, variance)
    return mean / np.sqrt(1 + np.pi / 8 * variance)


def predictive(mean: ArrayLike, variance: ArrayLike) -> Floats:
    """The exact E[σ(logit)]. For 1 − E[σ] to full precision, negate the mean.

    Parameters
    ----------
    mean, variance : array_like
        The moments of the Gaussian logit, which broadcast.

    Returns
    -------
    ndarray
        Values in float64, in the broadcast shape.

    Examples
    --------
    >>> print(f"{predictive(2, 4):.6f}")
    0.775200
    """
    mean, variance = _validate_moments(mean, variance)
    smaller_probability = integrate_logit(-np.abs(mean), variance, with_information=False)
    return np.where(mean > 0, 1 - smaller_probability, smaller_probability)[()]


def _validate_moments(mean: ArrayLike, variance: ArrayLike) -> tuple[Floats, Floats]:
    means, variances = (as_real_array(x).astype(np.float64, copy=False) for x in (mean, variance))
    _require_valid(np.isfinite(means), means, "mean must be finite")
    is_valid = (variances >= 0) & (variances < np.inf)
    _require_valid(is_valid, variances, "variance must be finite and non-negative")
    return means, variances


def _require_valid(is_valid: NDArray[np.bool_], values: Floats, rule: str) -> None:
    if not is_valid.all():
        index = np.unravel_index(is_valid.argmin(), values.shape)
        location = f" at index {', '.join(map(str, index))}" if index else ""
        raise ValueError(f"{rule}; got {values[index]}{location}")
