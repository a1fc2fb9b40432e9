import numpy as np
import pytest
from scipy.special import softmax
from skactiveml.pool import batch_bald
from skactiveml.pool._badge import _d_2
from torch import nn

from al_experiments import Strategy, run_study, select
from al_experiments.acquisition import batch_bald as batch_bald_module
from al_experiments.acquisition.badge import sample_kmeans_plus_plus
from al_experiments.acquisition.batch_bald import maximise_joint_information
from analysis import load_settings


def test_badge_matches_scikit_activeml(rng):
    p, embeddings = rng.dirichlet(np.ones(4), 300), rng.normal(size=(300, 9))
    gradients = ((p - np.eye(4)[p.argmax(1)])[:, :, None] * embeddings[:, None]).reshape(300, -1)
    picks, distances = [_d_2(gradients, []).argmax()], np.full(300, np.inf)
    state = np.random.default_rng(1)
    for _ in range(19):
        distances = _d_2(gradients, picks[-1:], distances)
        picks.append(state.choice(300, p=distances / distances.sum()))
    assert (
        sample_kmeans_plus_plus(p, embeddings, np.random.default_rng(1).random(19)).tolist()
        == picks
    )


def test_batch_bald_matches_scikit_activeml(rng):
    draws = softmax(rng.normal(0, 1.5, (12, 2000, 3)), -1)
    expected = np.nanargmax(batch_bald(draws.copy(), 6, n_MC_samples=1000), 1)
    assert maximise_joint_information(draws, 6, rng).tolist() == expected.tolist()


def test_picks_are_distinct_when_all_gains_are_zero(rng):
    assert (
        len(set(sample_kmeans_plus_plus(np.full((9, 2), 0.5), np.ones((9, 3)), rng.random(8)))) == 9
    )
    assert (
        len(set(maximise_joint_information(softmax(rng.normal(0, 9, (4, 50, 5)), -1), 50, rng)))
        == 50
    )


def test_study_limits_the_pool_to_the_candidate_count(tmp_path):
    sizes = []

    def pick_first(pool, size):
        sizes.append((len(pool), len(pool.labelled_features)))
        return np.arange(size)

    strategies = ["badge", "batch-bald", "margin-coverage", Strategy("first", pick=pick_first)]
    design = {"seeds": 1, "rounds": 2, "epochs": 2, "query_size": 5, "workers": 1}
    results = run_study("digits", out=tmp_path, strategies=strategies, candidates=30, **design)
    assert sizes[-2:] == [(30, 10), (30, 15)]
    assert results.groupby("strategy").labels.max().tolist() == [20] * 4
    assert load_settings(tmp_path)["settings"]["candidates"] == 30
    with pytest.raises(ValueError, match="candidates"):
        run_study("digits", out=tmp_path, strategies=strategies, **design)


def build_alpha_dropout_model(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 30), nn.AlphaDropout(0.3), nn.Linear(30, classes))


@pytest.mark.parametrize("model", [None, build_alpha_dropout_model])
def test_batch_bald_uses_one_dropout_mask_per_pass(blobs, model, monkeypatch):
    seen = []
    monkeypatch.setattr(
        batch_bald_module, "maximise_joint_information", lambda x, *_: seen.append(x) or [0]
    )
    duplicates = np.tile(blobs.train_inputs[:20], (151, 1))
    select(
        duplicates,
        [*blobs.train_labels[:20], *[None] * 3000],
        1,
        strategy="batch-bald",
        model=model,
    )
    np.testing.assert_allclose(seen[0][:, :20], seen[0][:, -20:], atol=1e-5)
    assert seen[0].std(axis=0).max() > 1e-3


def test_batch_bald_on_top_candidates_equals_the_full_search(blobs, monkeypatch):
    labels = [*blobs.train_labels[:6], *[None] * 194]
    expected = select(blobs.train_inputs, labels, 2, strategy="batch-bald")
    monkeypatch.setattr(batch_bald_module, "MAX_STORED_ELEMENTS", 20 * 3 * 50)
    assert select(blobs.train_inputs, labels, 2, strategy="batch-bald").equals(expected)


@pytest.mark.parametrize("label_count", [5, 12])
def test_sampled_label_outcomes_preserve_the_prior_over_draws(rng, label_count):
    weights, posteriors = np.ones(1), np.full((1, 6), 1 / 6)
    for likelihoods in rng.dirichlet(np.ones(4), (label_count, 6)):
        weights, posteriors = batch_bald_module._condition_on_label(
            weights, posteriors, likelihoods, rng
        )
    assert len(weights) <= batch_bald_module.MAX_OUTCOMES
    assert weights.sum() == pytest.approx(1)
    np.testing.assert_allclose(weights @ posteriors, 1 / 6, atol=0.02)
