from dataclasses import replace

import numpy as np
import pytest

from analysis import DrawsAudit, audit


@pytest.mark.parametrize(("overlap", "start"), [(0.9, "The best"), (0.8, "Score the draws")])
def test_advice_names_the_best_surrogate_and_accepts_it_by_its_overlap(overlap, start, rng):
    base = audit(rng.normal(size=(5, 30, 3)), 10, logits=True).taylor
    worse = replace(base, batch_overlap=1.0, information_lost=0.2)
    best = replace(base, batch_overlap=overlap, information_lost=0.1)
    advice = DrawsAudit(worse, best, worse).advice
    assert advice.startswith(start)
    assert f"its Taylor score, which shares {overlap:.0%}" in advice


def test_fitted_score_equals_bald_for_one_hot_and_for_identical_draws():
    draws = np.array([[[1, 0], [0.3, 0.7]], [[0, 1], [0.3, 0.7]]])
    scores = audit(draws, 1).dirichlet.scores
    assert scores.approximation.tolist() == pytest.approx([np.log(2), 0])
    assert scores.exact.tolist() == pytest.approx([np.log(2), 0])
