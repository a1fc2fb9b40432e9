"""Comparing strategies over seeds: curves, their areas, and paired differences."""

import math
import warnings
from typing import Protocol

import numpy as np
import pandas as pd
import scipy.optimize
import scipy.stats
from numpy.typing import NDArray

SIGNIFICANCE_LEVEL, POWER = 0.05, 0.8
CONTROLS = {"dropout": "dropout-random", "ensemble": "ensemble-random"}


class Difference(Protocol):
    """A row of `paired_differences`: a Series, a record or a named tuple."""

    difference: float
    low: float
    high: float
    verdict: str


def validate_runs(results: pd.DataFrame) -> pd.DataFrame:
    """Return `results`, or raise if a run would count twice.

    Across several studies, a strategy that occurs in more than one is named `study: strategy`.
    """
    if "study" in results:
        is_shared = results.groupby("strategy").study.transform("nunique") > 1
        qualified = results.study.astype(str) + ": " + results.strategy
        results = results.assign(strategy=np.where(is_shared, qualified, results.strategy))
    for step in results.columns.intersection(["round", "labels"]):
        if len(repeated := results[results.duplicated(["strategy", "seed", step])]):
            strategy, seed, value = repeated[["strategy", "seed", step]].iloc[0]
            raise ValueError(
                f"{strategy} with seed {seed} has {step} = {value} twice, so a run would count "
                "twice; to compare studies, pass them to load_results by name"
            )
    return results


def find_baselines(results: pd.DataFrame, baseline: str | None) -> dict[str, str]:
    """Map each strategy to its baseline, preferring the one in its own study.

    By default that is random sampling with the strategy's own kind of model.
    """
    runs = validate_runs(results).assign(name=results.strategy).drop_duplicates("strategy")
    names, baselines, mixed = set(runs.strategy), {}, []
    for run in runs.to_dict("records"):
        preferred = (
            [baseline] if baseline else [get_control(run["name"], run.get("family")), "random"]
        )
        candidates = [(x, name) for x in preferred for name in (f"{run.get('study')}: {x}", x)]
        if not (matches := [candidate for candidate in candidates if candidate[1] in names]):
            available = ", ".join(runs.strategy)
            raise ValueError(f"no runs of {preferred[0]!r} to compare with; there are {available}")
        baselines[run["strategy"]] = matches[0][1]
        mixed += [run["strategy"]] * (matches[0][0] != preferred[0])
    if mixed:
        warnings.warn(
            f"random trains another model than {', '.join(mixed)}, so a difference is not due to "
            "the picks alone; add dropout-random or ensemble-random to the study",
            stacklevel=3,
        )
    return baselines


def get_control(strategy: str, family: object = None) -> str:
    """Return the random control of a family. Before release 0.3, only the name gives it."""
    kind = family if isinstance(family, str) else strategy.partition("-")[0]
    return CONTROLS.get(kind, "random")


def compute_half_width(std: pd.Series, count: pd.Series) -> pd.Series:
    """Return half the width of Student's 95% interval for a mean; NaN for one seed."""
    return scipy.stats.t.ppf(1 - SIGNIFICANCE_LEVEL / 2, count - 1) * std / np.sqrt(count)


def learning_curves(results: pd.DataFrame, column: str = "accuracy") -> pd.DataFrame:
    """Average each strategy's learning curve over its seeds.

    Parameters
    ----------
    results
        A table from `load_results` or `run_study`.
    column
        The metric to average, such as `accuracy` or `log_loss`.

    Returns
    -------
    DataFrame
        For each `strategy` and count of `labels`: the `mean`, `std` and `count` over seeds, and the
        95% interval of the mean (`low`, `high`).

    Examples
    --------
    >>> from analysis import load_results
    >>> learning_curves(load_results("recorded:timing")).labels.head(3).tolist()
    [10, 74, 138]
    """
    groups = validate_runs(results).groupby(["strategy", "labels"])
    curves = groups[column].agg(["mean", "std", "count"])
    curves = curves[curves["count"] > 0]
    margin = compute_half_width(curves["std"], curves["count"])
    return curves.assign(low=curves["mean"] - margin, high=curves["mean"] + margin).reset_index()


def run_summaries(results: pd.DataFrame, column: str = "accuracy") -> pd.DataFrame:
    """Summarise the learning curve of each run.

    Parameters
    ----------
    results, column
        As in `learning_curves`.

    Returns
    -------
    DataFrame
        For each `strategy` and `seed`: the `final` value, and the `area` under the curve divided by
        the range of label counts.

    Examples
    --------
    >>> run = pd.DataFrame({"strategy": "a", "seed": 0, "labels": [1, 9], "accuracy": [0.5, 1]})
    >>> run_summaries(run).to_dict("records")
    [{'strategy': 'a', 'seed': 0, 'area': 0.75, 'final': 1.0}]
    """
    rows = validate_runs(results).sort_values("labels").reset_index(drop=True)
    keys = [rows.strategy, rows.seed]
    values, steps = rows[column].groupby(keys), rows.labels.groupby(keys).diff()
    trapezoids = steps * (rows[column] + values.shift()) / 2
    area = trapezoids.groupby(keys).sum(min_count=1) / steps.groupby(keys).sum()
    # A run of one round has no range to average over.
    final = values.last(skipna=False)
    area = area.where(values.size() > 1, final)
    return pd.DataFrame({"area": area, "final": final}).reset_index()


def pivot_by_seed(
    results: pd.DataFrame, metric: str = "area", column: str = "accuracy"
) -> pd.DataFrame:
    """Tabulate the `area` or `final` values, with a row per seed and a column per strategy."""
    if metric not in ("area", "final"):
        raise ValueError(f"unknown metric {metric!r}; choose from area, final")
    return run_summaries(results, column).pivot(index="seed", columns="strategy", values=metric)


def paired_differences(
    results: pd.DataFrame,
    baseline: str | None = None,
    metric: str = "area",
    column: str = "accuracy",
) -> pd.DataFrame:
    """Compare each strategy with its baseline, on the seeds that they share.

    Parameters
    ----------
    results, column
        As in `learning_curves`.
    baseline
        By default, random sampling with each strategy's own kind of model: `random`,
        `dropout-random` or `ensemble-random`.
    metric
        `area`, for the mean over the curve, or `final`.

    Returns
    -------
    DataFrame
        `difference` with its 95% interval (`low`, `high`); `p` of the paired t-test and `p_holm`,
        corrected over the rows; `detectable`, the true difference that this many seeds would find
        four times in five at the uncorrected level; and a `verdict` that follows `p_holm`.
        `baseline` names what the row is compared with.

    Examples
    --------
    >>> from analysis import load_results
    >>> table = paired_differences(load_results("recorded:paper")).set_index("strategy")
    >>> table.baseline["dropout-bald"]
    'dropout-random'
    """
    values = pivot_by_seed(results, metric, column)
    baselines = find_baselines(results, baseline)
    compared = values[[name for name in values.columns if baselines[name] != name]]
    used = [baselines[name] for name in compared.columns]
    return summarise_differences(compared - values[used].to_numpy()).assign(baseline=used)


def compare_with_random(
    results: pd.DataFrame, strategy: str, column: str = "accuracy"
) -> pd.Series:
    """Return one strategy's row of `paired_differences`."""
    table = paired_differences(results, column=column)
    return table[table.strategy == strategy].iloc[0]


def summarise_differences(differences: pd.DataFrame) -> pd.DataFrame:
    """`paired_differences` for a table with one row per seed and one column per comparison."""
    seeds, mean, std = differences.count(), differences.mean(), differences.std()
    margin = compute_half_width(std, seeds)
    # Identical runs give 0/0, which is no evidence of a difference.
    statistic = (mean / std * np.sqrt(seeds)).abs().fillna(0)
    p = np.where(seeds > 1, 2 * scipy.stats.t.sf(statistic, seeds - 1), 1.0)
    table = pd.DataFrame(
        {
            "seeds": seeds,
            "difference": mean,
            "low": mean - margin,
            "high": mean + margin,
            "p": p,
            "p_holm": adjust_holm(p),
            "detectable": std * seeds.map(compute_detectable_effect),
        }
    )
    direction = np.where(mean > 0, "higher", "lower")
    table["verdict"] = np.where(table.p_holm < SIGNIFICANCE_LEVEL, direction, "no difference shown")
    return table.reset_index()


def format_difference(row: Difference) -> str:
    """Format a row of `paired_differences` in percentage points, as in "+1.2 ± 0.4"."""
    return f"{100 * row.difference:+.1f} ± {100 * (row.high - row.difference):.1f}"


def adjust_holm(p: NDArray[np.float64]) -> NDArray[np.float64]:
    """Apply Holm's step-down correction to the p-values `p`.

    >>> adjust_holm(np.array([0.04, 0.01, 0.03]))
    array([0.06, 0.03, 0.06])
    """
    order = np.argsort(p)
    adjusted = np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return adjusted.clip(max=1)


def compute_detectable_effect(seeds: int) -> float:
    """Return the smallest mean difference, in standard deviations, detected with `POWER`."""
    if seeds < 2:
        return math.nan
    critical = scipy.stats.t.ppf(1 - SIGNIFICANCE_LEVEL / 2, seeds - 1)
    shift = scipy.optimize.brentq(
        lambda x: scipy.stats.nct.sf(critical, seeds - 1, x) - POWER, 0, 20
    )
    return float(shift / math.sqrt(seeds))


def labels_to_reach(results: pd.DataFrame, baseline: str | None = None) -> pd.Series:
    """Count the labels that each strategy needs to match its baseline's final accuracy.

    Parameters
    ----------
    results, baseline
        As in `paired_differences`. Only the seeds shared with the baseline are compared.

    Returns
    -------
    Series
        By strategy, the first label count at which the mean curve reaches that accuracy, or NaN.

    Examples
    --------
    >>> runs = {"strategy": ["a", "a", "random", "random"], "seed": 0, "labels": [1, 9, 1, 9]}
    >>> labels_to_reach(pd.DataFrame(runs | {"accuracy": [0.8, 0.9, 0.5, 0.7]})).to_dict()
    {'a': 1.0, 'random': 9.0}
    """
    runs = validate_runs(results)
    accuracy = runs.pivot(index=["strategy", "seed"], columns="labels", values="accuracy")
    baselines = find_baselines(results, baseline)
    needed = {}
    for strategy in accuracy.index.unique("strategy"):
        control = accuracy.loc[baselines[strategy]]
        paired, reference = accuracy.loc[strategy].align(control, "inner", axis=0)
        curve = paired.mean()
        needed[strategy] = curve.index[curve >= reference.mean().ffill().iloc[-1]].min()
    return pd.Series(needed, name="labels_to_reach", dtype=float).rename_axis("strategy")
