import numpy as np
import pandas as pd
import pytest
import scipy.stats

from analysis import labels_to_reach, learning_curves, paired_differences, run_summaries
from analysis.studies.statistics import compute_detectable_effect, format_difference


@pytest.fixture
def results(rng):
    seed_effects = rng.normal(0, 0.05, 8)
    return pd.DataFrame(
        {
            "strategy": name,
            "seed": seed,
            "labels": labels,
            "accuracy": base + seed_effects[seed] + accuracy_gain + rng.normal(0, 0.005),
        }
        for name, accuracy_gain, seeds in (("random", 0, 8), ("better", 0.11, 6), ("same", 0, 8))
        for seed in range(seeds)
        for labels, base in ((10, 0.2), (20, 0.4), (50, 0.5))
    )


def test_area_is_weighted_by_label_count():
    run = pd.DataFrame(
        {"strategy": "a", "seed": 0, "labels": [10, 20, 50], "accuracy": [0.2, 0.4, 0.5]}
    )
    assert run_summaries(run).loc[0, ["area", "final"]].tolist() == pytest.approx([16.5 / 40, 0.5])


def test_differences_are_the_paired_t_test_on_shared_seeds(results):
    areas = run_summaries(results).set_index(["strategy", "seed"]).area
    test = scipy.stats.ttest_rel(areas["better"], areas["random"][:6])
    better, same = paired_differences(results).itertuples()
    assert (better.low, better.high) == pytest.approx(test.confidence_interval())
    assert (better.p, better.p_holm) == pytest.approx((test.pvalue, 2 * test.pvalue))
    assert (better.verdict, same.verdict) == ("higher", "no difference shown")
    deviation = (areas["better"] - areas["random"][:6]).std()
    assert better.detectable == pytest.approx(deviation * compute_detectable_effect(6))


def test_format_difference_gives_the_mean_and_margin_in_points():
    assert format_difference(pd.Series({"difference": 0.012, "high": 0.016})) == "+1.2 ± 0.4"


def test_detectable_effect_has_80_percent_power(rng):
    trials = rng.normal(compute_detectable_effect(6), 1, (20_000, 6))
    assert (scipy.stats.ttest_1samp(trials, 0, axis=1).pvalue < 0.05).mean() == pytest.approx(
        0.8, abs=0.012
    )


def test_one_seed_shows_no_difference(results):
    one_seed = results[results.seed == 0]
    assert set(paired_differences(one_seed).verdict) == {"no difference shown"}
    assert np.isnan(learning_curves(one_seed).low).all()


def test_labels_to_reach_returns_the_first_crossing(results):
    assert labels_to_reach(results)[["better", "random"]].tolist() == [20, 50]
    assert np.isnan(labels_to_reach(results, baseline="better")["random"])


@pytest.mark.parametrize(
    "statistic", [labels_to_reach, learning_curves, paired_differences, run_summaries]
)
def test_statistics_reject_duplicate_runs(results, statistic):
    with pytest.raises(ValueError, match="random with seed 0 has labels = 10 twice"):
        statistic(pd.concat([results, results]))


def test_baseline_comes_from_the_same_study(results):
    easier = results.assign(accuracy=results.accuracy + 0.2, study="b")
    table = paired_differences(pd.concat([results.assign(study="a"), easier]))
    assert table.strategy.tolist() == ["a: better", "a: same", "b: better", "b: same"]
    assert table.difference.tolist() == pytest.approx(
        2 * paired_differences(results).difference.tolist()
    )


@pytest.mark.parametrize(("name", "family"), [("dropout-bald", None), ("mine", "dropout")])
def test_baseline_uses_the_same_model_family(results, name, family):
    softmax = results[results.strategy == "better"]
    runs = pd.concat([results, softmax.assign(strategy=name, family=family)])
    with pytest.warns(UserWarning, match=f"random trains another model than {name}"):
        assert set(paired_differences(runs).baseline) == {"random"}
    runs = pd.concat([runs, softmax.assign(strategy="dropout-random")])
    row = paired_differences(runs).set_index("strategy").loc[name]
    assert (row.baseline, row.difference) == ("dropout-random", 0)
    assert labels_to_reach(runs)[name] == 50
    assert paired_differences(runs, "random").set_index("strategy").difference[name] > 0.1
