"""A directory of studies, whose names (`paper`, `timing`, `sweep-*`, `batches*`) give roles."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from analysis.files.ordering import get_natural_sort_key
from analysis.studies import statistics
from analysis.studies.diagnosis import Diagnosis, read_diagnosis
from analysis.studies.recorded import TITLES, extract_recorded_studies
from analysis.studies.results import load_results, load_settings
from analysis.studies.stored import CUSTOM_COMPONENTS, MANIFEST

MAIN, TIMING, SWEEP, CANDIDATES, BATCHES = "paper", "timing", "sweep-", "candidates-", "batches"
SECONDS = {"train_seconds": "train", "eval_seconds": "eval", "query_seconds": "query"}


class Study(NamedTuple):
    results: pd.DataFrame
    settings: Mapping[str, Any]
    data: Mapping[str, Any]
    diagnosis: Diagnosis | None = None
    title: str = ""
    """The label in figures, if the study's name is not one."""


type Studies = Mapping[str, Study]


def load_study(directory: Path, title: str = "") -> Study:
    manifest, results = load_settings(directory), load_results(directory)
    return Study(results, manifest["settings"], manifest["data"], read_diagnosis(directory), title)


def load_studies(directory: str | Path) -> Studies:
    """Load each subdirectory's study that has finished runs, or a single one as `paper`."""
    root = Path(directory)
    directories = [path.parent for path in sorted(root.glob(f"*/{MANIFEST}"))]
    if (root / MANIFEST).exists() or not directories:
        studies = {MAIN: load_study(root, load_settings(root)["data"]["name"])}
    else:
        studies = {path.name: load_study(path) for path in directories}
    finished = {name: study for name, study in studies.items() if len(study.results)}
    if not finished:
        raise ValueError(f"{directory} has no finished run yet")
    return finished


@cache
def load_recorded_studies() -> Studies:
    directories = extract_recorded_studies()
    return {name: load_study(path, TITLES.get(name, "")) for name, path in directories.items()}


def get_main_study(studies: Studies) -> Study:
    return studies.get(MAIN) or next(iter(studies.values()))


def get_title(studies: Studies, name: str) -> str:
    return studies[name].title or name


def get_sweep_cells(studies: Studies) -> Studies:
    return {name: study for name, study in studies.items() if name.startswith(SWEEP)}


def find_changed_settings(study: Study, base: Study) -> dict[str, object]:
    return {k: v for k, v in study.settings.items() if v != base.settings.get(k)}


def has_comparison(study: Study) -> bool:
    names = set(study.results.strategy)
    return "random" in names and bool(names - {"random", *statistics.CONTROLS.values()})


def describe_changes(study: Study, base: Study) -> str:
    changes = find_changed_settings(study, base)
    described = (
        f"own {CUSTOM_COMPONENTS[k]}" if k in CUSTOM_COMPONENTS else f"{k} = {v}"
        for k, v in changes.items()
    )
    return ", ".join(described) or "defaults"


def build_sweep_table(studies: Studies) -> pd.DataFrame:
    """Tabulate each cell's and strategy's area, and its difference from random in that cell.

    Cells are described against the first, and those with nothing to compare are left out.
    Holm's correction runs over the whole table.
    """
    base = next(iter(get_sweep_cells(studies).values()))
    cells = {name: cell for name, cell in get_sweep_cells(studies).items() if has_comparison(cell)}
    areas = pd.concat(
        {name: statistics.pivot_by_seed(cell.results) for name, cell in cells.items()},
        axis=1,
        names=["study", "strategy"],
    )
    random = areas.xs("random", axis=1, level="strategy")
    others = areas.drop(columns="random", level="strategy")
    table = statistics.summarise_differences(others.sub(random, level="study"))
    return table.assign(
        setting=[describe_changes(cells[name], base) for name in table.study],
        area=others.mean().to_numpy(),
        random_area=table.study.map(random.mean()),
    )


def build_conditions_table(studies: Studies) -> pd.DataFrame:
    """Tabulate Evi-BALD minus random for each standalone study, with Holm's correction."""
    differences = {}
    for name in sorted(studies, key=lambda x: (not x.startswith(MAIN), get_natural_sort_key(x))):
        study = studies[name]
        has_both = {"evi-bald", "random"} <= set(study.results.strategy)
        if has_both and not name.startswith((SWEEP, TIMING, BATCHES)):
            areas = statistics.pivot_by_seed(study.results)
            differences[name] = areas["evi-bald"] - areas["random"]
    if not differences:
        return pd.DataFrame()
    return statistics.summarise_differences(pd.DataFrame(differences).rename_axis(columns="study"))


def compute_mean_times(results: pd.DataFrame) -> pd.DataFrame:
    """Return the mean seconds of a run for each strategy, in the columns of the paper's Table 1."""
    groups = statistics.validate_runs(results).groupby(["strategy", "seed"])
    runs = groups[list(SECONDS)].sum().rename(columns=SECONDS)
    table = runs.groupby("strategy").mean()
    table.insert(0, "total", table.sum(axis=1))
    return table.assign(per_round=table.total / max(1, results["round"].max()))
