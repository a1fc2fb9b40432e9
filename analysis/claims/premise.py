"""The paper's premise, tried on a small ensemble that is trained for the purpose."""

import warnings

import numpy as np
lazy from sklearn.datasets import load_digits
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.neural_network import MLPClassifier

from analysis.claims.claim import ClaimList, Finding, judge_cases
from analysis.remainder.auditing import MIN_OVERLAP
from analysis.remainder.pools import audit
from approx.backends.validation import Floats

MEMBER_COUNT, LABEL_COUNT, BATCH_SIZE = 10, 200, 64
CLAIMS = ClaimList()


def train_digits_ensemble() -> Floats:
    """The probabilities that networks from different seeds give the unlabelled digits."""
    images, labels = load_digits(return_X_y=True)
    networks = (
        MLPClassifier((32,), learning_rate_init=0.01, max_iter=100, random_state=seed)
        for seed in range(MEMBER_COUNT)
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted = [
            network.fit(images[:LABEL_COUNT] / 16, labels[:LABEL_COUNT]) for network in networks
        ]
    return np.stack([network.predict_proba(images[LABEL_COUNT:] / 16) for network in fitted])


@CLAIMS.register(
    "A Dirichlet's Taylor score can replace the BALD of an ensemble's draws.",
    "the method's premise",
)
def check_dirichlet_fit() -> Finding:
    draws = train_digits_ensemble()
    audits = {
        method: audit(draws, BATCH_SIZE, method=method) for method in ("moments", "likelihood")
    }
    sentences = [
        f"Fitted by {method}, its exact score shares {fit.dirichlet.batch_overlap:.0%} and "
        f"its Taylor score {fit.taylor.batch_overlap:.0%}."
        for method, fit in audits.items()
    ]
    return judge_cases(
        max(fit.taylor.batch_overlap for fit in audits.values()) >= MIN_OVERLAP,
        max(fit.dirichlet.batch_overlap for fit in audits.values()) >= MIN_OVERLAP,
        f"{MEMBER_COUNT} networks learnt from {LABEL_COUNT} digits, and a Dirichlet was fitted to "
        f"their outputs for each other digit. A surrogate should share {MIN_OVERLAP:.0%} of "
        f"the ensemble's top {BATCH_SIZE} by BALD. {' '.join(sentences)} The draws' own variance "
        f"term shares {audits['moments'].variance.batch_overlap:.0%}.",
        conditional="It does with the exact score, but not with the Taylor score.",
        fails="It does not for this one ensemble.",
    )
