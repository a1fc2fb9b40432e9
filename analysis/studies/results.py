"""Stored studies as tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.studies import stored
from analysis.studies.recorded import RECORDED, extract_recorded_studies

LEADING_COLUMNS = ["strategy", "seed", "round", "labels", "accuracy"]
StudyPath = str | Path


def load_settings(folder: StudyPath) -> dict[str, Any]:
    """Read the settings of a stored study.

    Parameters
    ----------
    folder
        A study's directory, or a recorded study as `recorded:NAME`.

    Returns
    -------
    dict
        The study's `settings`, and the name, sizes and checksum of its `data`.

    Examples
    --------
    >>> load_settings("recorded:paper")["settings"]["query_size"]
    64
    """
    return dict(stored.read_manifest(_resolve_path(folder)))


def load_results(folder: StudyPath | Mapping[str, StudyPath] | Sequence[StudyPath]) -> pd.DataFrame:
    """Load a table with one row for each round of each finished run.

    Parameters
    ----------
    folder
        A study's directory, or a recorded study as `recorded:NAME`. For several studies, a dict by
        name, or a list, which names them by their directories. The names are the column `study`.

    Returns
    -------
    DataFrame
        The columns begin with `strategy`, `seed`, `round` (0 is before any query), `labels` and
        `accuracy` (0 to 1). A metric that a strategy does not record is NaN.

    Examples
    --------
    >>> both = load_results({"64": "recorded:paper", "32": "recorded:paper-32"})
    >>> both.groupby("study").labels.max().to_dict()
    {'32': 650, '64': 1290}
    """
    if isinstance(folder, StudyPath):
        return _load_study_results(_resolve_path(folder))
    named = folder if isinstance(folder, Mapping) else {_resolve_path(f).name: f for f in folder}
    if len(named) < max(len(folder), 1):
        raise ValueError(
            f"folder is {folder!r}; expected at least one study, and a dict if two share a name"
        )
    tables = [
        _load_study_results(_resolve_path(path)).assign(study=name) for name, path in named.items()
    ]
    return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)


def labelled_rows(folder: StudyPath, strategy: str, seed: int, round_index: int) -> list[int]:
    """Return the training rows that a run's model was trained on in one round.

    Parameters
    ----------
    folder
        A study's directory, or a recorded study as `recorded:NAME`.
    strategy, seed
        The run.
    round_index
        The round; 0 is before any query.

    Returns
    -------
    list of int
        Row indices, in the order in which they were labelled.

    Examples
    --------
    >>> len(labelled_rows("recorded:paper", "random", seed=0, round_index=1))
    74
    """
    path = stored.get_run_path(_resolve_path(folder), strategy, seed)
    run = stored.read_document(path, stored.RunRecord)
    if not 0 <= round_index < len(run["rounds"]):
        raise ValueError(
            f"round_index must be from 0 to {len(run['rounds']) - 1}; got {round_index}"
        )
    picks = [row for record in run["rounds"][:round_index] for row in record["picks"]]
    return [*run["first_labels"], *picks]


def _resolve_path(path: StudyPath) -> Path:
    if not (isinstance(path, str) and path.startswith(RECORDED)):
        return Path(path).absolute()
    directories, name = extract_recorded_studies(), path.removeprefix(RECORDED)
    if name not in directories:
        raise ValueError(f"no recorded study {name!r}; choose from {', '.join(directories)}")
    return directories[name]


def _load_study_results(directory: Path) -> pd.DataFrame:
    stored.read_manifest(directory)
    records = [
        {"strategy": run["strategy"], "seed": run["seed"], **record, "family": run.get("family")}
        for run in stored.read_runs(directory)
        for record in run["rounds"]
    ]
    if not records:
        return pd.DataFrame(columns=LEADING_COLUMNS)
    table = pd.json_normalize(records, sep="_").sort_values(["strategy", "seed", "round"])
    return table.reset_index(drop=True)
