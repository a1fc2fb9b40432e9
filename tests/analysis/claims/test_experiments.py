"""Experimental verdicts follow the results, in either direction."""

import re

import numpy as np
import pandas as pd
import pytest

from analysis.claims import experiments, ledger
from analysis.claims.published import METHODS
from analysis.studies import collection
from analysis.studies.collection import Study
from analysis.studies.statistics import compute_detectable_effect


def create_study(
    accuracy_gain=0.0, *, dropout_noise=0.01, ensemble_gain=0.02, ensemble_seconds=5.0, **settings
):
    generator = np.random.default_rng(0)
    results = pd.DataFrame(
        {"strategy": name, "seed": seed, "round": step, "labels": 10 + step}
        for name in METHODS
        for seed in range(8)
        for step in range(10)
    )
    is_ensemble = results.strategy.str.startswith("ensemble")
    noise = generator.normal(0, np.where(results.strategy == "dropout-bald", dropout_noise, 0.01))
    accuracy = 0.3 + noise + accuracy_gain * (results.strategy == "evi-bald")
    results = results.assign(
        accuracy=accuracy,
        ensemble_accuracy=(accuracy + ensemble_gain).where(is_ensemble),
        train_seconds=np.where(is_ensemble, ensemble_seconds, 1.0),
        eval_seconds=0.0,
        query_seconds=1.0 * (results.strategy == "dropout-bald"),
    )
    return Study(results, {"head": "softplus+1", **settings}, {})


def judge_studies(**studies):
    entries = ledger.verify(experiments.list_claims(studies, "Made up"))
    assert not any(entry.is_broken for entry in entries)
    return [entry.verdict for entry in entries]


def test_claims_hold_on_supporting_results():
    runs = create_study(0.1, dropout_noise=0.05)
    assert judge_studies(paper=runs, timing=runs) == ["holds"] * 6


def test_claims_fail_on_contrary_results():
    runs = create_study(-0.1, dropout_noise=0.001, ensemble_gain=-0.02, ensemble_seconds=0.5)
    assert judge_studies(paper=runs, timing=runs) == ["fails"] * 6


def test_claims_are_untested_on_noise_or_missing_runs():
    assert judge_studies(paper=create_study(ensemble_gain=0)) == ["untested"] * 6


@pytest.mark.parametrize(
    ("accuracy_gain", "verdict"), [(0.1, "conditional"), (0, "untested"), (-0.1, "fails")]
)
def test_best_setting_affects_the_verdict(accuracy_gain, verdict):
    assert (
        judge_studies(paper=create_study(-0.1), best=create_study(accuracy_gain, head="exp"))[0]
        == verdict
    )


def test_sweep_compares_within_each_cell():
    table = collection.build_sweep_table(
        {"sweep-0": create_study(0.1), "sweep-1": create_study(-0.2, head="exp")}
    )
    rows = table[table.strategy == "evi-bald"]
    assert rows.setting.tolist() == ["defaults", "head = exp"]
    assert rows.difference.tolist() == pytest.approx([0.1, -0.2], abs=0.01)
    np.testing.assert_allclose(table.area - table.random_area, table.difference)


def test_conditional_verdict_names_the_study():
    few = create_study(0.1, candidates=500)
    few = few._replace(results=few.results.query("strategy in ('evi-bald', 'random')"))
    studies = {"paper": create_study(-0.1), "candidates-500": few}
    leads, above, *_ = ledger.verify(experiments.list_claims(studies, "Made up"))
    assert (leads.verdict, above.verdict) == ("fails", "conditional")
    assert "not reproduced with our settings" in leads.evidence
    assert "holds only in candidates-500" in above.evidence


def test_timing_claims_are_untested_with_two_seeds():
    runs = create_study()
    two = runs._replace(results=runs.results.query("seed < 2"))
    assert judge_studies(paper=runs, timing=two)[-2:] == ["untested"] * 2


def test_training_ratio_claim_fails_if_either_ensemble_is_far_from_five():
    runs = create_study()
    seconds = runs.results.strategy.map({"ensemble-bald": 3.0, "ensemble-varr": 7.0}).fillna(1.0)
    uneven = runs._replace(results=runs.results.assign(train_seconds=seconds))
    assert judge_studies(paper=runs, timing=uneven)[-2] == "fails"


def test_timing_claim_is_untested_if_one_seed_disagrees():
    runs = create_study()
    is_fast = (runs.results.seed == 3) & runs.results.strategy.str.startswith("ensemble")
    seconds = runs.results.train_seconds.mask(is_fast, 2.0)
    mixed = runs._replace(results=runs.results.assign(train_seconds=seconds))
    assert judge_studies(paper=runs, timing=mixed)[-2] == "untested"


def test_dropout_scatter_is_unbiased_for_any_seed_count():
    results = create_study(dropout_noise=0.05).results
    results = results[(results.strategy != "dropout-bald") | (results.seed < 3)]
    evidence = experiments.check_dropout_variance({"paper": Study(results, {}, {})}).evidence
    points = float(re.search(r"evi-bald \+([\d.]+)", evidence)[1])
    assert points == pytest.approx(100 * (0.05 - 0.01), abs=1)


def test_untested_claim_reports_the_detectable_difference_in_points():
    differences = pd.DataFrame({"random": [-0.01, 0.01] * 3}).rename_axis(columns="strategy")
    expected = 100 * differences.random.std() * compute_detectable_effect(6)
    assert f"detected {expected:.1f} to" in experiments.check_all_positive(differences).evidence
