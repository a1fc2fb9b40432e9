"""The learners, by the name that a protocol's `learner` gives."""

from al_experiments.learners import logistic_learner, networks

LEARNERS = {"mlp": networks.KIND, "logistic": logistic_learner.KIND}
DEFAULT_LEARNER = "mlp"
