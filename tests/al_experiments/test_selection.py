import numpy as np
import pandas as pd
import pytest
import torch

import approx
from al_experiments import Protocol, Strategy, select
from al_experiments.acquisition.strategies import get_built_in_strategies
from al_experiments.learners import interface
from al_experiments.selection import get_default_protocol


@pytest.fixture
def half_labelled(blobs):
    names = np.array(["ant", "bee", "cat"], object)[blobs.train_labels]
    names[30:] = None
    return blobs.train_inputs, names


@pytest.mark.parametrize(
    "strategy", ["random", "evi-bald", "entropy-power", "dropout-bald", "ensemble-varr-coverage"]
)
def test_select_returns_distinct_unlabelled_rows_fixed_by_the_seed(half_labelled, strategy):
    picks = select(*half_labelled, 12, strategy=strategy)
    assert picks.row.nunique() == 12
    assert picks.row.min() >= 30
    pd.testing.assert_frame_equal(picks, select(*half_labelled, 12, strategy=strategy))
    assert picks.row.tolist() != select(*half_labelled, 12, strategy=strategy, seed=1).row.tolist()


@pytest.mark.parametrize("learner", ["mlp", "logistic"])
def test_select_supports_every_built_in_strategy(blobs, learner):
    labels = np.where(np.arange(200) < 12, blobs.train_labels == 0, np.nan)
    protocol = Protocol(epochs=1) if learner == "mlp" else "logistic"
    for name in get_built_in_strategies(learner):
        rows = select(blobs.train_inputs, labels, 3, strategy=name, protocol=protocol).row
        assert len(set(rows) - set(range(12))) == 3, name


def test_select_reports_the_scores_of_the_picked_rows(half_labelled):
    seen = []
    spy = Strategy("spy", lambda alpha: seen.append(alpha) or approx.bald(alpha))
    picks = select(*half_labelled, 5, strategy=spy)
    exact = approx.bald(seen[0])
    assert picks.row.tolist() == (30 + np.argsort(-exact)[:5]).tolist()
    assert picks.score.tolist() == picks.bald.tolist() == exact[picks.row - 30].tolist()


@pytest.mark.parametrize("strategy", ["margin", "boundary"])
def test_select_learns_from_unscaled_and_constant_columns(strategy):
    x = np.linspace(-1, 1, 201)
    features = np.column_stack([1e9 + 1e3 * x, np.full(201, 7.0), 1e-9 * x])
    labels = np.where(abs(x) > 0.8, x > 0, np.nan)
    assert abs(x[select(features, labels, 5, strategy=strategy).row]).max() < 0.2


@pytest.mark.parametrize("known", [0, 1])
def test_cold_start_covers_every_class(blobs, known):
    labels = ["ant"] * known + [None] * (200 - known)
    with pytest.warns(UserWarning, match="two classes"):
        picks = select(blobs.train_inputs, labels, 9)
    assert set(blobs.train_labels[picks.row]) == {0, 1, 2}
    assert picks.score.isna().all()


@pytest.mark.parametrize("left", [0, 1, 3])
def test_select_returns_all_of_a_small_pool(blobs, left):
    labels = pd.Series(blobs.train_labels, dtype="Int64").mask(np.arange(200) < left)
    with pytest.warns(UserWarning, match=f"the pool: {left}" if left else "every row has a label"):
        picks = select(blobs.train_inputs, labels, 10, protocol=Protocol(epochs=1))
    assert sorted(picks.row) == list(range(left))


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["cat", "Cat", None], {}, "case or spacing"),
        (["a b", "a  b", None], {}, "case or spacing"),
        (["cat", "cat.", None], {}, "case or spacing"),
        (["cat", "?", ""], {}, "could be a class .* or no label"),
        (["cat", None], {}, "3 rows need one label"),
        ([0, 1, None], {"strategy": "margin-cover"}, "unknown strategy"),
        ([0, 1, None], {"seed": -1}, "seed"),
    ],
)
def test_select_rejects_invalid_arguments(labels, options, message):
    with pytest.raises(ValueError, match=message):
        select(np.eye(3), labels, 1, **options)


@pytest.mark.filterwarnings("ignore:.*encoded the categories")
@pytest.mark.parametrize("container", [list, torch.tensor, np.ma.masked_invalid, pd.Categorical])
def test_select_accepts_label_containers_and_mixed_columns(container):
    features = pd.DataFrame({"size": [1.0, 2.0, 3.0, 4.0], "is_red": [True, False, True, True]})
    assert sorted(select(features, container([0, np.nan, 1, np.nan]), 2).row) == [1, 3]


def test_default_schedule_shortens_for_many_labels():
    assert get_default_protocol("margin", 1290) == Protocol()
    many = get_default_protocol("margin", 50_000)
    assert (many.batch_size, many.epochs) == (512, 5)


@pytest.mark.parametrize("strategy", ["margin-coverage", "ensemble-bald", "boundary"])
def test_blockwise_scoring_equals_scoring_at_once(blobs, monkeypatch, strategy):
    labels = np.where(np.arange(200) % 10 == 0, blobs.train_labels == 0, np.nan)
    expected = select(blobs.train_inputs, labels, 8, strategy=strategy)
    monkeypatch.setattr(interface, "BLOCK_ELEMENTS", 100)
    in_blocks = select(blobs.train_inputs, labels, 8, strategy=strategy)
    pd.testing.assert_frame_equal(in_blocks, expected, rtol=1e-4)


def test_score_receives_blocks_only_with_by_blocks(half_labelled, monkeypatch):
    monkeypatch.setattr(interface, "BLOCK_ELEMENTS", 599)
    sizes = []
    spy = Strategy("spy", lambda alpha: sizes.append(len(alpha)) or alpha[:, 0])
    select(*half_labelled, strategy=spy)
    select(*half_labelled, strategy=spy._replace(by_blocks=True))
    assert (sizes[0], sum(sizes[1:]), max(sizes[1:])) == (170, 170, 24)


def test_custom_pick_receives_the_pool_attributes(half_labelled):
    def pick_first(pool, size):
        assert pool.features.shape == (len(pool), 6) == (170, 6)
        assert (pool.embeddings.shape, pool.labelled_embeddings.shape) == ((170, 128), (30, 128))
        assert pool.labels.tolist() == [0, 1, 2] * 10
        assert (pool.prediction.probabilities.argmax(1) == np.arange(170) % 3).mean() > 0.8
        return range(size)

    picks = select(*half_labelled, 3, strategy=Strategy("first", pick=pick_first))
    assert picks.row.tolist() == [30, 31, 32]
    assert picks.bald.notna().all()


@pytest.mark.parametrize(
    ("picked", "message"),
    [
        ([0, 0, 1], "repeats a pick: position 0"),
        ([0, 1], r"must pick 3 .* shape \(2,\)"),
        ([0, 1, 170], "picked 170, out of the pool's range of 0 to 169"),
        ([0, 1, -1], "picked -1"),
        ([0.0, 1.0, 2.5], "integer positions"),
        (None, "must pick 3"),
    ],
)
def test_select_rejects_invalid_custom_picks(half_labelled, picked, message):
    with pytest.raises(ValueError, match=message):
        select(*half_labelled, 3, strategy=Strategy("bad", pick=lambda pool, size: picked))
