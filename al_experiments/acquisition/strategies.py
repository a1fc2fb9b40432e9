"""The built-in strategies, and validation of custom ones."""

import re
from functools import cache

import approx
from al_experiments.acquisition import scores
from al_experiments.acquisition.badge import pick_badge
from al_experiments.acquisition.batch_bald import pick_batch_bald
from al_experiments.acquisition.batches import METHODS
from al_experiments.acquisition.picking import Strategy
from al_experiments.learners.kinds import DEFAULT_LEARNER, LEARNERS
from al_experiments.learners.predictions import Dirichlet
from al_experiments.runtime.validation import require_choice

BASE_STRATEGIES = (
    Strategy("evi-bald", approx.taylor_bald, "evidential", audited=True),
    Strategy("exact-bald", approx.bald, "evidential", audited=True),
    Strategy("entropy", approx.predictive_entropy, "evidential"),
    Strategy("margin", scores.score_margin, "evidential"),
    Strategy("information-gain", scores.score_information_gain, "logistic"),
    Strategy("mutual-information", scores.score_mutual_information, "logistic"),
    Strategy("boundary", scores.score_boundary_distance, "logistic"),
    Strategy("random"),
    Strategy("dropout-bald", scores.score_sample_bald, "dropout"),
    Strategy("ensemble-bald", scores.score_sample_bald, "ensemble"),
    Strategy("ensemble-varr", scores.score_variation_ratio, "ensemble"),
    # Each kind of model has its own control, so that a difference is due to the picks alone.
    Strategy("dropout-random", family="dropout"),
    Strategy("ensemble-random", family="ensemble"),
)
BATCH_STRATEGIES = (
    Strategy("badge", family="evidential", pick=pick_badge),
    Strategy("batch-bald", family="dropout", pick=pick_batch_bald),
)
"""These are not in the paper, and so not in a study by default."""
RECOMMENDED = "margin-coverage"


@cache
def get_base_strategies(learner: str) -> dict[str, Strategy]:
    """Return the base strategies whose family has a prediction type of `learner`."""
    families = LEARNERS[learner].families
    predictions = {
        name: kind for other in LEARNERS.values() for name, kind in other.families.items()
    }
    compatible = {}
    for row in BASE_STRATEGIES:
        matches = [
            f for f in families if row.family is None or families[f] is predictions[row.family]
        ]
        if matches:
            family = row.family if row.family in matches else matches[0]
            compatible[row.name] = row._replace(family=family, by_blocks=True)
    return compatible


STRATEGIES = get_base_strategies(DEFAULT_LEARNER)


@cache
def get_built_in_strategies(learner: str) -> dict[str, Strategy]:
    """Return each score alone, with `-power` and with `-coverage`, and `coverage` with no score."""
    base = get_base_strategies(learner)
    variants = [base["random"]._replace(name="coverage", batch="coverage")] + [
        strategy._replace(name=f"{strategy.name}-{batch}", batch=batch, audited=False)
        for strategy in base.values()
        for batch in ("power", "coverage")
        if strategy.score is not None
    ]
    variants += [row for row in BATCH_STRATEGIES if row.family in LEARNERS[learner].families]
    return base | {strategy.name: strategy for strategy in variants}


def find_learner(strategy: str | Strategy) -> str:
    """Return the first learner that supports `strategy`."""
    for name, kind in LEARNERS.items():
        if isinstance(strategy, Strategy) and strategy.family in kind.families:
            return name
        if isinstance(strategy, str) and strategy in get_built_in_strategies(name):
            return name
    return DEFAULT_LEARNER


def resolve_strategy(strategy: str | Strategy, learner: str) -> Strategy:
    """Look up a name, or validate a custom strategy. The result has its `family` set."""
    if not isinstance(strategy, Strategy):
        known = get_built_in_strategies(learner)
        if not isinstance(strategy, str) or strategy not in known:
            names = ", ".join(x for x in known if not x.endswith(("-power", "-coverage")))
            raise ValueError(
                f"unknown strategy {strategy!r}; choose from {names}, or a "
                "score's name followed by -power or -coverage"
            )
        return known[strategy]
    families = LEARNERS[learner].families
    family = strategy.family or next(iter(families))
    require_choice("family", family, families)
    require_choice("batch", strategy.batch, METHODS)
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", strategy.name):
        raise ValueError(f"name a strategy with a-z, 0-9, - and _; got {strategy.name!r}")
    parts = strategy.score, strategy.pick
    if not all(part is None or callable(part) for part in parts):
        raise ValueError(f"the score or pick of {strategy.name} must be a function; got {parts}")
    if strategy.pick is not None and (strategy.score is not None or strategy.batch != "top"):
        raise ValueError(f"{strategy.name} has a pick function, so it takes no score or batch")
    if strategy.audited and families[family] is not Dirichlet:
        raise ValueError(f"an audit needs alpha, which the family {family} does not give")
    return strategy._replace(family=family)
