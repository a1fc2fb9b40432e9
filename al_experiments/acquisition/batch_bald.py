"""BatchBALD (Kirsch et al., 2019): greedy maximisation of the batch's mutual information."""

import numpy as np
from scipy.special import entr

import approx
from al_experiments.acquisition.pool import Pool
from al_experiments.learners.predictions import Positions
from approx.backends.conversion import copy_to_host
from approx.backends.threads import split_range
from approx.backends.validation import Floats

MAX_OUTCOMES, BLOCK_ELEMENTS, MAX_STORED_ELEMENTS = 1000, 1 << 18, 1 << 24
MIN_ENTROPY = 0.01
"""In nats, of the posterior over the draws. Below it, the remaining picks are random."""


def pick_batch_bald(pool: Pool, size: int) -> Positions:
    """Search only the top BALD scores of a large pool, since they bound each label's gain."""
    inputs, rows = pool.samples.inputs, np.arange(len(pool))

    def predict_draws(part: Positions | slice) -> Floats:
        return copy_to_host(pool.model.predict(inputs[pool.unlabelled[part]], None).raw)

    capacity = max(size, MAX_STORED_ELEMENTS // (pool.model.draws * pool.model.classes))
    step = max(1, min(capacity // 8, MAX_STORED_ELEMENTS // inputs.shape[1]))
    if len(pool) > capacity:
        scores = [
            approx.draws.bald(predict_draws(part), workers=1)
            for part in split_range(len(pool), step)
        ]
        rows = np.argsort(-np.concatenate(scores), kind="stable")[:capacity]
    searched = np.hstack([predict_draws(rows[part]) for part in split_range(len(rows), step)])
    return rows[maximise_joint_information(searched, size, pool.rng)]


def maximise_joint_information(draws: Floats, size: int, rng: np.random.Generator) -> Positions:
    """Pick greedily, with a probability and a posterior for each joint label outcome."""
    count, samples, classes = draws.shape
    _, expected_entropy, gains = approx.draws.decompose(draws, workers=1)
    weights, posteriors = np.ones(1), np.full((1, count), 1 / count)
    order, picks = rng.permutation(samples), list[int]()
    while len(picks) < size and weights @ entr(posteriors).sum(1) > MIN_ENTROPY:
        # Gains decrease as the batch grows, so stale gains below the best need no update.
        order = order[np.argsort(-gains[order], kind="stable")]
        step, best = BLOCK_ELEMENTS // (len(weights) * classes) + 1, -np.inf
        for start in range(0, len(order), step):
            if gains[order[start]] <= best:
                break
            rows = order[start : start + step]
            predictions = posteriors @ draws[:, rows].reshape(count, -1)
            predictions = predictions.reshape(-1, len(rows), classes)
            entropy = weights @ approx.predictive_entropy(predictions, workers=1)
            gains[rows] = entropy - expected_entropy[rows]
            best = max(best, gains[rows].max())
        picks.append(order[gains[order].argmax()])
        order = order[order != picks[-1]]
        weights, posteriors = _condition_on_label(weights, posteriors, draws[:, picks[-1]], rng)
    return np.array([*picks, *rng.choice(order, size - len(picks), replace=False)], np.intp)


def _condition_on_label(
    weights: Floats, posteriors: Floats, likelihoods: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Extend the outcomes by one label. Above `MAX_OUTCOMES`, take a stratified sample."""
    evidence = posteriors @ likelihoods
    weights = (weights[:, None] * evidence).ravel()
    if len(weights) > MAX_OUTCOMES:
        totals = np.cumsum(weights)
        # With one shared offset, equally weighted outcomes would all draw the same label quantile.
        offsets = rng.random(MAX_OUTCOMES)
        thresholds = (np.arange(MAX_OUTCOMES) + offsets) / MAX_OUTCOMES * totals[-1]
        weights = np.bincount(np.searchsorted(totals, thresholds)) / MAX_OUTCOMES
    kept = np.flatnonzero(weights)
    old, labels = np.divmod(kept, likelihoods.shape[1])
    return weights[kept], posteriors[old] * likelihoods.T[labels] / evidence[old, labels, None]
