"""Writing a study's directory: one writer at a time, atomic files, and no overwritten results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock

from analysis.studies import stored
from analysis.studies.stored import (
    CUSTOM_COMPONENTS,
    MANIFEST,
    RUNS,
    DataDescription,
    Manifest,
    RunRecord,
)


@contextmanager
def open_study(
    directory: Path, settings: dict[str, object], data: DataDescription
) -> Iterator[list[RunRecord]]:
    """Lock `directory`, create or validate its manifest, and yield its stored runs."""
    directory.mkdir(parents=True, exist_ok=True)
    # The system releases this lock when its holder dies, however that happens.
    try:
        lock = filelock.FileLock(directory / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another study is writing to {directory}; wait for it to end") from None
    with lock:
        path, runs = directory / MANIFEST, []
        if path.exists():
            manifest, runs = stored.read_manifest(directory), stored.read_runs(directory)
            if runs:
                _require_same_study(directory, _resolve_precision(manifest, runs), settings, data)
            else:
                # No run has finished, as after a failure, so the settings may change.
                path.unlink()
        elif any((directory / RUNS).glob("*")):
            raise ValueError(f"{directory} has {RUNS}/ but no {MANIFEST}; choose another directory")
        if not runs:
            new = Manifest(format_version=stored.FORMAT_VERSION, settings=settings, data=data)
            stored.write_document(path, Manifest, new)
        yield runs


def save_run(directory: Path, run: RunRecord) -> None:
    path = stored.get_run_path(directory, run["strategy"], run["seed"])
    stored.write_document(path, RunRecord, run)


def describe_code_change(stored_fingerprint: stored.Fingerprint | None) -> str:
    if isinstance(stored_fingerprint, list):
        return "was stored by evibald 0.3 or earlier, with no digest of its code to compare"
    return "differs in its code, or in a value that it references"


def _resolve_precision(manifest: Manifest, runs: Sequence[RunRecord]) -> Manifest:
    """Releases up to 0.3.0 stored `auto`, and the resolved precision only in each run."""
    if manifest["settings"].get("precision") != "auto":
        return manifest
    precisions = {run.get("environment", {}).get("precision", "auto") for run in runs}
    settings = manifest["settings"] | {"precision": " and ".join(sorted(precisions))}
    return {**manifest, "settings": settings}


def _require_same_study(
    directory: Path, manifest: Manifest, settings: Mapping[str, object], data: DataDescription
) -> None:
    differences = []
    for name in {**manifest["settings"], **settings}:
        stored_value, value = manifest["settings"].get(name), settings.get(name)
        if stored_value != value and name in CUSTOM_COMPONENTS:
            differences.append(
                f"the {name.removeprefix('own_')} {describe_code_change(stored_value)}"
            )
        elif stored_value != value:
            differences.append(f"{name} is {stored_value!r} there and {value!r} here")
    if manifest["data"]["sha256"] != data["sha256"]:
        differences.append(
            f"the data's checksum differs from that of its {manifest['data']['name']}"
        )
    if differences:
        reasons = "; ".join(differences)
        raise ValueError(
            f"{directory} holds a study with other settings: {reasons}. Use a new directory"
        )
