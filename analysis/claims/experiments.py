"""The Evi-BALD paper's experimental claims, judged on stored results."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pandas as pd

from analysis.claims.claim import Claim, Finding, Verdict, judge_claim
from analysis.claims.published import METHODS
from analysis.studies import collection, statistics
from analysis.studies.collection import Studies

ENSEMBLES = ["ensemble-bald", "ensemble-varr"]
NOT_REPRODUCED, MIN_TIMED_SEEDS = "not reproduced with our settings", 3


def list_claims(studies: Studies, origin: str) -> list[Claim]:
    """`origin` says where the results come from, and begins each piece of evidence."""
    on_timing = partial(bind_check, studies, collection.TIMING, origin)
    return [
        *list_accuracy_claims(studies, origin),
        Claim(
            "Ensembles train about five times as long.",
            "section 5.2",
            on_timing(check_training_ratio),
        ),
        Claim("Evi-BALD is the fastest BALD per round.", "Figure 3", on_timing(check_fastest)),
    ]


def list_accuracy_claims(studies: Studies, origin: str) -> list[Claim]:
    on_main = partial(bind_check, studies, collection.MAIN, origin)
    return [
        Claim("Evi-BALD leads the other six methods.", "Figure 1", on_main(check_evi_bald_leads)),
        Claim("Evi-BALD is above random sampling.", "Figure 1", on_main(check_beats_random)),
        Claim(
            "The ensemble's average beats its first member.",
            "Figure 2",
            on_main(check_ensemble_average),
        ),
        Claim("Dropout is the least stable.", "section 5.2", on_main(check_dropout_variance)),
    ]


def bind_check(
    studies: Studies, name: str, origin: str, check: Callable[[Studies], Finding]
) -> Callable[[], Finding]:
    def judge_if_run() -> Finding:
        present = set(studies[name].results.strategy) if name in studies else set()
        if missing := [method for method in METHODS if method not in present]:
            return Finding("untested", f"{origin}: no {name} runs of {', '.join(missing)}.")
        verdict, evidence = check(studies)
        return Finding(verdict, f"{origin}: {evidence}")

    return judge_if_run


def check_all_positive(differences: pd.DataFrame) -> Finding:
    """Holds if every column is shown to be above 0, and fails if any is shown to be below."""
    table = statistics.summarise_differences(differences)
    details = ", ".join(
        f"{row.strategy} {statistics.format_difference(row)}" for row in table.to_records()
    )
    if (table.verdict == "lower").any():
        return Finding("fails", details)
    if (table.verdict == "higher").all():
        return Finding("holds", details)
    undecided = 100 * table.detectable[table.verdict != "higher"]
    return Finding(
        "untested",
        f"{details}; no difference is shown for {len(undecided)}, where the runs could have "
        f"detected {undecided.min():.1f} to {undecided.max():.1f} points",
    )


def check_highest(strategy: str, values: pd.DataFrame) -> Finding:
    others = [name for name in METHODS if name != strategy]
    return check_all_positive(values[others].rsub(values[strategy], axis=0))


def check_evi_bald_leads(studies: Studies) -> Finding:
    """The paper's settings are unknown, so the claim fails only if it fails wherever it was run."""
    leads = {
        name: check_highest("evi-bald", statistics.pivot_by_seed(studies[name].results))
        for name in collection.build_conditions_table(studies).study
        if set(METHODS) <= set(studies[name].results.strategy)
    }
    verdict, summary = _combine_verdicts({name: lead.verdict for name, lead in leads.items()})
    details = " ".join(f"In {name}: {lead.evidence}." for name, lead in leads.items())
    measure = "Its area under the curve minus each other method's, in points with 95% intervals."
    return Finding(verdict, f"{summary}. {measure} {details}")


def check_beats_random(studies: Studies) -> Finding:
    table = collection.build_conditions_table(studies).set_index("study")
    verdicts = table.verdict.map({"higher": "holds", "lower": "fails"}).fillna("untested")
    verdict, summary = _combine_verdicts(dict(zip(table.index, verdicts, strict=True)))
    details = ", ".join(
        f"{row.study} {statistics.format_difference(row)}" for row in table.to_records()
    )
    return Finding(verdict, f"{summary}. Its area minus random's, in points: {details}.")


def _combine_verdicts(verdicts: Mapping[str, str]) -> tuple[Verdict, str]:
    holding = [name for name, verdict in verdicts.items() if verdict == "holds"]
    if len(holding) == len(verdicts):
        return "holds", "it holds in each study"
    if holding:
        return "conditional", f"it holds only in {', '.join(holding)}; elsewhere {NOT_REPRODUCED}"
    undecided = [name for name, verdict in verdicts.items() if verdict != "fails"]
    if not undecided:
        return "fails", NOT_REPRODUCED
    failing = len(verdicts) - len(undecided)
    rest = f"no difference is shown in {', '.join(undecided)}"
    return (
        "untested",
        f"{NOT_REPRODUCED}: it fails in {failing} of {len(verdicts)} studies, and {rest}",
    )


def check_ensemble_average(studies: Studies) -> Finding:
    results = studies[collection.MAIN].results
    average, first = (
        statistics.pivot_by_seed(results, column=column)[ENSEMBLES]
        for column in ("ensemble_accuracy", "accuracy")
    )
    verdict, details = check_all_positive(average - first)
    return Finding(verdict, f"the average's area minus the first member's, in points: {details}.")


def _tabulate_seconds(studies: Studies, column: str) -> pd.DataFrame:
    """Seconds, with a row for each seed that ran every method."""
    seeds = studies[collection.TIMING].results.groupby("seed")
    seconds = pd.DataFrame([collection.compute_mean_times(runs)[column] for _, runs in seeds])
    return seconds.dropna(subset=list(METHODS))


def _judge_seeds(each_seed: pd.Series[bool], measured: str) -> Finding:
    evidence = f"run alone on {len(each_seed)} seeds, {measured}"
    if len(each_seed) < MIN_TIMED_SEEDS or each_seed.nunique() > 1:
        return Finding(
            "untested", f"{evidence} A verdict needs {MIN_TIMED_SEEDS} seeds that agree."
        )
    return judge_claim(each_seed.all(), evidence)


def check_training_ratio(studies: Studies) -> Finding:
    train = _tabulate_seconds(studies, "train")
    ratios = train[ENSEMBLES].div(train["evi-bald"], axis=0)
    span = f"{ratios.to_numpy().min():.1f} to {ratios.to_numpy().max():.1f}"
    is_about_five = (ratios.ge(4) & ratios.le(6)).all(axis=1)
    return _judge_seeds(is_about_five, f"they train {span} times as long.")


def check_fastest(studies: Studies) -> Finding:
    seconds = _tabulate_seconds(studies, "per_round")
    means = seconds.filter(like="bald").mean()
    details = ", ".join(f"{name} {value:.2f}" for name, value in means.items())
    return _judge_seeds(
        seconds["evi-bald"] < seconds[["dropout-bald", "ensemble-bald"]].min(axis=1),
        f"the seconds per round are {details}. The paper has no exact-bald.",
    )


def check_dropout_variance(studies: Studies) -> Finding:
    results = studies[collection.MAIN].results
    peers = results.groupby(["strategy", "labels"]).accuracy
    count = peers.transform("count")
    squares = (results.accuracy - peers.transform("mean")) ** 2 * count / (count - 1)
    scatter = squares.groupby([results.seed, results.strategy]).mean().apply(np.sqrt).unstack()
    verdict, details = check_highest("dropout-bald", scatter)
    summary = f"{NOT_REPRODUCED}. This is " * (verdict == "fails")
    measure = "a run's scatter about its strategy's mean curve, dropout's minus each other method's"
    return Finding(verdict, f"{summary}{measure}: {details}.")
