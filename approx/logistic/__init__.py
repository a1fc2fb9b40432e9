"""Scores for logistic regression, whose logit is Gaussian with a given mean and variance.

Each function broadcasts over its two arguments and works in float64. Variance 0 is the limit.
A negative variance, or a NaN or an infinity in either, raises a ValueError.
"""

from approx.logistic.scores import bald, information_gain, moderated, moderated_logit, predictive

__all__ = ["bald", "information_gain", "moderated", "moderated_logit", "predictive"]
