"""The input of `select` and `embed`: a table of features or text, or a directory of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from al_experiments.data.encoding import encode_features
from al_experiments.data.pretrained import embedding, image_files, models
from al_experiments.runtime.hardware import choose_device
from analysis.files import label_files
from analysis.files.label_files import DEFAULT_LABEL, LabelEntry
from analysis.files.labelled_table import LabelledTable, read_labelled_table
from analysis.files.labels import UNLABELLED, Classes, require_no_pool_marker
from analysis.files.reading import ReadOptions
from evibald.tables import get_source_name, open_input
from evibald.terminal import print_note, show_progress


@dataclass(frozen=True)
class SampleRequest:
    source: str
    reading: ReadOptions
    label_files: Sequence[Path]
    features: str | None
    device: str
    outputs: tuple[Path | None, ...]
    """The files that will be written, none of which may be an input."""

    def list_inputs(self) -> list[Path]:
        """Every path that is read, except a directory of images, which may hold other files."""
        files = [Path(self.source)] * Path(self.source).is_file()
        return [*files, *self.label_files, *map(Path, filter(None, [self.features]))]


@dataclass(frozen=True)
class InputSamples:
    features: NDArray[np.floating]
    classes: Classes
    label_name: str
    build_id_table: Callable[[NDArray[np.intp], bool], pa.Table]
    """Given rows and whether the output escapes formulas, the columns that identify them."""
    summary: str
    directory: Path | None = None
    """What the column `path` is relative to, if the samples are images."""


def read_samples(request: SampleRequest) -> InputSamples:
    directory, reading = Path(request.source), request.reading
    choose_device(request.device, remote=False)
    has_labels = bool(reading.label or request.label_files)
    if reading.unlabelled is not None and not has_labels:
        raise ValueError("--unlabelled has no effect without --label or --labels")
    # A table too may be a directory, of Parquet parts.
    if directory.is_dir() and (
        not (reading.text or reading.ids or (reading.label and not request.label_files))
        or image_files.find_images(directory)[0]
    ):
        return _read_images(directory, request)
    if not reading.text and (request.features or request.device.startswith("cuda")):
        raise ValueError("--features and a CUDA --device apply only to images, or with --text")
    if not (has_labels or reading.text):
        raise ValueError(
            f"{request.source} is not a directory of images; name its --label or --text column, "
            "or a file of --labels, which may be empty"
        )
    if request.label_files and not reading.ids:
        raise ValueError("--labels needs --id, the columns on which it is joined to the table")
    return _read_table(request)


def _read_table(request: SampleRequest) -> InputSamples:
    reading, has_files = request.reading, bool(request.label_files)
    if has_files:
        reading = replace(reading, label=reading.label or DEFAULT_LABEL)
    bar = show_progress("Reading", has_total=False)
    with open_input(request.source, *request.outputs) as path, bar as advance:
        table = read_labelled_table(
            path, reading, advance, compact=True, is_label_optional=has_files
        )
        if reading.unlabelled is None:
            require_no_pool_marker(table.classes)
        if not len(table.row_numbers):
            raise ValueError("it has no rows; expected at least one sample")
    label_name = next(iter(table.labels.column_names), DEFAULT_LABEL)
    classes, summary = table.classes, table.summary
    if has_files:
        classes, remarks = _join_table_labels(table, label_name, request)
        summary = "; ".join([summary, *remarks])
    # Without its numbers, so that only the encoded ones stay in memory.
    metadata = replace(table, numbers=np.empty(0))

    def build_id_table(rows: NDArray[np.intp], is_escaped: bool) -> pa.Table:
        id_table = metadata.build_id_table(rows, print_note, is_escaped)
        if not reading.text or reading.text in id_table.column_names:
            return id_table
        return id_table.append_column(
            reading.text, pa.array([metadata.texts[i] for i in rows], pa.string())
        )

    if not reading.text:
        return InputSamples(encode_features(table), classes, label_name, build_id_table, summary)
    with show_progress("Features") as advance:
        model = request.features or models.TEXT_MODEL
        features = embedding.embed_texts(
            table.texts, model, device=request.device, progress=advance
        )
    return InputSamples(features, classes, label_name, build_id_table, summary)


def _join_table_labels(
    table: LabelledTable, label_name: str, request: SampleRequest
) -> tuple[Classes, list[str]]:
    # The other reading options describe the source table.
    options = ReadOptions(label=label_name, unlabelled=request.reading.unlabelled)
    entries, remarks = _read_label_files(request, table.ids.column_names, options)
    raw_labels = zip(table.labels.column(0).to_pylist(), table.classes.codes, strict=True)
    classes = label_files.join_labels(
        ["" if code == UNLABELLED else label for label, code in raw_labels],
        entries,
        label_files.index_ids(table.ids),
        lambda row: f"{get_source_name(request.source)}, {table.unit} {table.row_numbers[row]}",
    )
    return classes, remarks


def _read_label_files(
    request: SampleRequest, id_names: Sequence[str], options: ReadOptions
) -> tuple[list[LabelEntry], list[str]]:
    entries, remarks = [], []
    for file in map(str, request.label_files):
        with open_input(file, *request.outputs) as path:
            entries += (file_entries := label_files.read_label_file(path, file, id_names, options))
        count = len({entry.key for entry in file_entries})
        remarks.append(f"{count:,} label{'s' * (count != 1)} from {file}")
    return entries, remarks


def _read_images(directory: Path, request: SampleRequest) -> InputSamples:
    reading = request.reading
    if reading.text or reading.ids or reading.columns:
        raise ValueError("--text, --id and --columns are for a table, and not an image directory")
    if reading != ReadOptions() and not request.label_files:
        raise ValueError("for an image directory, reading options apply only to --labels")
    names, other_count = image_files.find_images(directory)
    entries, remarks = _read_label_files(request, ["path"], reading)
    classes = label_files.join_labels(
        [""] * len(names), entries, image_files.index_paths(directory, names), names.__getitem__
    )
    with show_progress("Features") as advance:
        model = request.features or models.IMAGE_MODEL
        paths, features = embedding.embed_files(directory, names, model, request.device, advance)
    skipped = f"; skipped {other_count:,} other file{'s' * (other_count > 1)}" * bool(other_count)
    readable = set(paths)
    codes = classes.codes[[name in readable for name in names]]
    column = pa.table({"path": paths})
    return InputSamples(
        features,
        _drop_unused_classes(codes, classes),
        reading.label or DEFAULT_LABEL,
        lambda rows, _: column.take(rows),
        "; ".join([f"read {len(paths):,} images{skipped}", *remarks]),
        directory,
    )


def _drop_unused_classes(codes: NDArray[np.int64], classes: Classes) -> Classes:
    """A class is unused if all its images are unreadable."""
    used = np.unique(codes[codes != UNLABELLED])
    renumbered = np.where(codes == UNLABELLED, UNLABELLED, np.searchsorted(used, codes))
    return Classes(renumbered, classes.names[used])
