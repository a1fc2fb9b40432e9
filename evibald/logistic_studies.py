"""The logistic studies, which `verify` and `reproduce` rerun since each takes only seconds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from al_experiments import PROTOCOLS, Protocol, load_data, run_study
from al_experiments.data.scaling import prepare_data
from analysis import labelled_rows
from analysis.claims.slides import MATCHED, MISMATCHED
from analysis.studies import collection
from approx.logistic import laplace
lazy from paper_figures.studies.logistic_figures import PlanarRun

DATA_SETS = (MATCHED, MISMATCHED, "breast-cancer", "digits-0-1")
PLOTTED_ROUND = 18


def run_logistic_study(directory: Path, name: str, protocol: Protocol) -> None:
    """Run in this process, since the study is too short to repay starting workers."""
    run_study(name, protocol, out=directory / name, workers=1)


def run_logistic_studies(
    directory: Path,
    names: Sequence[str],
    strategies: Sequence[str],
    progress: Callable[[float], None],
) -> collection.Studies:
    protocol = replace(PROTOCOLS["logistic"], strategies=tuple(strategies))
    for completed_count, name in enumerate(names, 1):
        run_logistic_study(directory, name, protocol)
        progress(completed_count / len(names))
    return load_logistic_studies(directory, names)


def load_logistic_studies(directory: Path, names: Sequence[str]) -> collection.Studies:
    return {name: collection.load_study(directory / name) for name in names}


def load_planar_run(directory: Path, name: str) -> PlanarRun:
    """Return an information-gain run's pool, picks and posterior at `PLOTTED_ROUND`."""
    data = prepare_data(load_data(name), 0, "float64")
    picked = labelled_rows(directory / name, "information-gain", 0, PLOTTED_ROUND)
    inputs = laplace.append_intercept(data.pool[picked])
    prior_precision = float(PROTOCOLS["logistic"].prior_precision)
    posterior = laplace.fit(inputs, data.pool_labels[picked], prior_precision)
    return PlanarRun(data.pool, data.pool_labels, picked, posterior)
