import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from al_experiments import Strategy, pick_batch, run_study
from al_experiments.acquisition import coverage
from al_experiments.acquisition.batches import METHODS
from al_experiments.acquisition.coverage_space import compute_directions


def generate_clusters(rng, sizes):
    members = np.repeat(np.arange(len(sizes)), sizes)
    noise = rng.normal(0, 0.1, (len(members), len(sizes)))
    return 10 * np.eye(len(sizes))[members] + noise, members


def test_power_draws_in_proportion_and_without_replacement():
    scores = np.array([1.0, 2.0, 5.0, 0.0])
    draws = np.array([pick_batch(scores, 4, "power", seed=seed) for seed in range(4000)])
    assert np.bincount(draws[:, 0], minlength=4) / 4000 == pytest.approx(scores / 8, abs=0.025)
    assert (draws[draws[:, 0] == 2, 1] == 1).mean() == pytest.approx(2 / 3, abs=0.03)
    assert (draws[:, 3] == 3).all()


def test_coverage_picks_every_cluster_where_top_picks_one(rng):
    features, members = generate_clusters(rng, [50] * 6)
    scores = 1 + 0.1 * (members == 0)
    assert set(members[pick_batch(scores, 6, "top")]) == {0}
    assert set(members[pick_batch(scores, 6, features=features)]) == set(range(6))


def test_coverage_prefers_high_scores_and_avoids_labelled_clusters(rng):
    features, members = generate_clusters(rng, [50] * 4)
    scores = np.array([0.1, 1.0, 0.1, 0.6])[members]
    assert members[pick_batch(scores, 2, features=features)].tolist() == [1, 3]
    assert members[pick_batch(scores, 1, features=features, labelled=[60])].tolist() == [3]


def test_coverage_skips_an_outlier(rng):
    features, members = generate_clusters(rng, [100, 100, 1])
    assert set(members[pick_batch(1.0 + (members == 2), 2, features=features)]) == {0, 1}


def test_lazy_greedy_equals_exhaustive_greedy(rng):
    gains = torch.from_numpy(rng.random((300, 200)) ** 8)
    reached, expected = torch.zeros(200), []
    for _ in range(40):
        expected.append(int(gains.maximum(reached).sum(1).argmax()))
        reached = reached.maximum(gains[expected[-1]])
    assert coverage._pick_greedily(gains, 40) == expected


def test_coverage_of_a_subsampled_pool_picks_every_cluster(rng, monkeypatch):
    for name, value in {
        "MAX_REFERENCES": 200,
        "MAX_CANDIDATES": 100,
        "PICKS_PER_SAMPLE": 3,
    }.items():
        monkeypatch.setattr(coverage, name, value)
    features, members = generate_clusters(rng, [200] * 8)
    assert set(members[pick_batch(np.ones(1600), 8, features=features)]) == set(range(8))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scores", [np.zeros(9), -np.arange(9.0), 1e300 * np.arange(9.0)])
@pytest.mark.parametrize(
    "features", [np.ones((9, 3)), np.arange(9)[:, None], np.eye(9) > 0, np.zeros((9, 16, 16))]
)
def test_pick_batch_returns_each_unlabelled_row_once(method, scores, features):
    picks = pick_batch(scores, 20, method, features=features, labelled=[0, 2])
    assert sorted(picks) == [1, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [(1, 20, 20), (3, 32, 32), (3, 40, 64)])
def test_directions_cluster_images_by_texture_regardless_of_phase(rng, shape, device):
    phases, is_upright = rng.uniform(0, 2 * np.pi, (200, 1, 1, 1)), np.arange(200) % 2 == 0
    _, down, across = np.indices(shape)
    images = np.sin(np.where(is_upright[:, None, None, None], across, down) * 0.7 + phases)
    rows = torch.tensor(images, dtype=torch.float32, device=device).flatten(1)

    def measure_class_distance(sample_shape):
        points = compute_directions(rows, sample_shape).cpu()
        return (points[is_upright].mean(0) - points[~is_upright].mean(0)).norm()

    # Taken as a table, the images of either kind average to nothing.
    assert measure_class_distance(shape) > 2 * measure_class_distance(rows.shape[1:])


def test_coverage_is_invariant_to_column_scale(rng):
    features, scores = rng.normal(size=(200, 5)), rng.random(200)
    rescaled = features * 2.0 ** np.array([-40, 0, 40, 3, 9])
    expected = pick_batch(scores, 10, features=features)
    assert (pick_batch(torch.tensor(scores), 10, features=rescaled) == expected).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scores": [0.2, np.nan, 0.5], "labelled": [0]}, "row 1 is nan"),
        ({"scores": [[1, 2], [3, 4], [5, 6]]}, "one score for each"),
        ({"batch_size": 0}, "batch_size"),
        ({"method": "best"}, "unknown method"),
        ({"features": None}, "needs features"),
        ({"features": [[1], [np.inf], [2]]}, "sample 1 holds"),
    ],
)
def test_pick_batch_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        pick_batch(**{"scores": [1, 2, 3], "batch_size": 1, "features": np.eye(3)} | arguments)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_study_runs_each_batch_method_with_distinct_picks(blobs, tmp_path, device):
    custom = Strategy("own", lambda alpha: -alpha.max(axis=1), batch="coverage")
    names = ["coverage", "margin", "margin-power", "margin-coverage", "dropout-bald-coverage"]
    settings = {"seeds": 1, "rounds": 2, "query_size": 8, "epochs": 2, "workers": 1}
    results = run_study(blobs, out=tmp_path, strategies=[custom, *names], device=device, **settings)
    picks = results.groupby("strategy").picks.sum().map(frozenset)
    assert picks.map(len).tolist() == [16] * 6
    assert picks.nunique() == 6
    with pytest.raises(ValueError, match="another function"):
        run_study(blobs, out=tmp_path, strategies=[custom._replace(batch="power")], **settings)


@pytest.mark.parametrize(
    "labelled",
    [[1, 4], {1, 4}, np.argwhere([0, 1, 0, 0, 1]), [0, 1, 0, 0, 1], torch.arange(5) % 3 == 1],
)
def test_pick_batch_accepts_labelled_indices_or_a_mask(labelled):
    assert pick_batch(np.arange(5.0), 5, "top", labelled=labelled).tolist() == [3, 2, 0]


@pytest.mark.parametrize("labelled", [[5], [-1], [1.5], [True, False], ["a"]])
def test_pick_batch_rejects_invalid_labelled_indices(labelled):
    with pytest.raises(ValueError, match="positions from 0 to 4, or a mask of 5"):
        pick_batch(np.arange(5.0), 2, "top", labelled=labelled)


@pytest.mark.parametrize(
    "container",
    [
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x, dtype=torch.bfloat16),
        lambda x: pd.Series(list(x)),
        pytest.param(lambda x: torch.tensor(x, device="cuda"), marks=pytest.mark.gpu),
    ],
)
def test_pick_batch_gives_equal_picks_for_tensors_and_arrays(container, rng):
    # Small integers are exact in bfloat16.
    scores, features = (rng.integers(99, size=shape).astype(float) for shape in (60, (60, 4)))
    expected = pick_batch(scores, 5, features=features)
    assert list(pick_batch(container(scores), 5, features=container(features))) == list(expected)


def test_masked_scores_and_sparse_features_are_refused():
    with pytest.raises(ValueError, match="the score of row 1 is nan"):
        pick_batch(np.ma.masked_greater([1.0, 9.0, 2.0], 5), 1, "top")
    with pytest.raises(ValueError, match="got a sparse dia_array; make it dense"):
        pick_batch([1, 2], 1, features=scipy.sparse.eye_array(2))


def test_mean_shift_moves_a_pick_to_the_cluster_centre(monkeypatch):
    # The greedy search has only a few candidates, of which hardly any is central.
    monkeypatch.setattr(coverage, "MAX_CANDIDATES", 4)
    angles = np.linspace(-0.5, 0.5, 1001)
    points = torch.tensor(np.column_stack([np.cos(angles), np.sin(angles)]))
    for seed in range(5):
        (pick,) = coverage.maximise_coverage(
            points, points[:0], np.ones(1001), 1, np.random.default_rng(seed)
        )
        assert abs(angles[pick]) < 2e-3


def test_pick_batch_aligns_series_by_index():
    scores = pd.Series([3.0, 2, 1], list("abc"))
    labelled = pd.Series([False, False, True], list("cba"))
    assert pick_batch(scores, 3, "top", labelled=labelled).tolist() == [1, 2]
