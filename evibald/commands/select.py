"""`select` and `embed`: the samples to label next, and the features that they are chosen by."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option
lazy import numpy as np
lazy import pandas as pd
lazy import pyarrow as pa

from evibald.commands import options
from evibald.terminal import print_note, show_spinner
from evibald.user_code import get_script_path, load_function
lazy from al_experiments import Protocol, load_protocol, selection
lazy from al_experiments.acquisition.strategies import RECOMMENDED, resolve_strategy
lazy from al_experiments.data.pretrained.image_files import load_rgb_image
lazy from al_experiments.learners.interface import CustomComponents
lazy from al_experiments.study.labelling_progress import format_class_counts
lazy from al_experiments.study.protocol import read_explicit_settings
lazy from analysis.files import output, writing
lazy from analysis.files.labels import UNLABELLED
lazy from approx.backends.threads import split_range
lazy from evibald.samples import SampleRequest, read_samples
lazy from evibald.tables import require_table_output, write_tables
lazy from paper_figures.pages.contact_sheet import THUMBNAIL_SIDE, Card, write_contact_sheet

CHUNK_ROW_COUNT = 1 << 14


@options.add_reading_options
def select(
    source: options.Source,
    reading: options.Reading,
    label: options.Label = None,
    labels: options.Labels = None,
    text: options.Text = None,
    batch_size: Annotated[int, Option(min=1, help="How many samples you will label.")] = 64,
    strategy: Annotated[
        str | None,
        Option(metavar="NAME", help="As in a study; by default the one that measured best."),
    ] = None,
    protocol: Annotated[
        str | None, Option(metavar="FILE", help="A TOML file of the model's settings.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same rows.")] = 0,
    out: options.OutTable = None,
    page: Annotated[
        Path | None, Option(metavar="FILE", help="Write a web page of the picks, with guesses.")
    ] = None,
    accuracy: Annotated[bool, Option(help="Whether to cross-validate on the labels.")] = True,
    unlabelled: options.Unlabelled = None,
    assignments: options.Assignments = None,
    model: options.Model = None,
    features: options.Features = None,
    device: options.Device = "auto",
) -> None:
    """Print the images, or the rows of a table, to label next, as CSV.

    Fill in their labels, in the table or in the batch that you then pass to --labels, and run it
    again. Your files are never changed.
    """

    def load_settings(label_count: int) -> Protocol:
        return load_protocol(
            protocol or selection.get_default_protocol(strategy_name, label_count), **overrides
        )

    # Options and output paths are checked before any embedding, which may take an hour.
    strategy_name, custom_model = strategy or RECOMMENDED, load_function(model) if model else None
    overrides = options.parse_settings(assignments)
    names = [*overrides, *read_explicit_settings(protocol)]
    settings = load_settings(0)
    resolved = resolve_strategy(strategy_name, settings.learner)
    selection.require_effective(names, settings, resolved, CustomComponents(custom_model))
    reading = replace(reading, label=label, text=text, unlabelled=options.join_markers(unlabelled))
    request = SampleRequest(source, reading, labels or (), features, device, (out, page))
    inputs = [*request.list_inputs(), *map(Path, filter(None, [protocol]))]
    inputs += [get_script_path(model)] if model else []
    require_table_output(out, inputs, is_editable=True)
    if page is not None:
        output.require_valid_output(page, inputs, is_editable=True)
        if page.suffix.lower() not in (".html", ".htm") and not output.is_special_file(page):
            raise ValueError(f"--page {page} has no known suffix; expected .html")
    samples = read_samples(request)
    remarks = [] if accuracy else [format_class_counts(samples.classes)]
    with show_spinner("Training and choosing"):
        picks = selection.select(
            samples.features,
            samples.classes,
            batch_size,
            strategy=strategy_name,
            protocol=load_settings(int((samples.classes.codes != UNLABELLED).sum())),
            seed=seed,
            model=custom_model,
            guesses=True,
            note=remarks.append if accuracy else None,
            copy=False,
        )
    for remark in (samples.summary, *remarks):
        print_note(remark)
    id_table = samples.build_id_table(picks.pop("row").to_numpy(), writing.escapes_formulas(out))
    if page is not None:
        _write_page(page, id_table, picks, samples.directory, remarks)
    # Without ids, labels typed into the batch could not be joined to the table.
    has_ids = bool(reading.ids or samples.directory)
    batch = _build_batch(id_table, picks, [samples.label_name] * has_ids)
    if out is None:
        write_tables([batch], None)
    else:
        writing.get_table_writer(out)([batch], content := io.BytesIO())
        output.write_editable_file(out, content.getvalue())


@options.add_reading_options
def embed(
    source: options.Source,
    out: Annotated[Path, Option(help="The Parquet file to write.")],
    reading: options.Reading,
    text: options.Text = None,
    label: options.Label = None,
    labels: options.Labels = None,
    unlabelled: options.Unlabelled = None,
    features: options.Features = None,
    device: options.Device = "auto",
) -> None:
    """Write pretrained features of a directory of images, or of a table's text, as Parquet."""
    if writing.get_table_writer(out) is not writing.write_parquet:
        raise ValueError(
            f"features are written as Parquet, so --out must end in .parquet; got {out}"
        )
    if not (text or Path(source).is_dir()):
        raise ValueError(f"{source} is not a directory of images; for a table, name its --text")
    reading = replace(reading, label=label, text=text, unlabelled=options.join_markers(unlabelled))
    request = SampleRequest(source, reading, labels or (), features, device, (out,))
    require_table_output(out, request.list_inputs())
    samples = read_samples(request)
    (rows, width), codes = samples.features.shape, samples.classes.codes
    table = samples.build_id_table(np.arange(rows), False)
    if label or labels:
        spellings = pa.array(samples.classes.format_names(), pa.string())
        table = table.append_column(
            samples.label_name, spellings.take(pa.array(codes, mask=codes < 0))
        )
    vectors = pa.FixedSizeListArray.from_arrays(samples.features.ravel(), width)
    table = table.append_column("embedding", vectors)
    writing.save_tables((table[block] for block in split_range(rows, CHUNK_ROW_COUNT)), out)
    print_note(f"{samples.summary}; wrote {width:,} features for each to {out}")


def _build_batch(id_table: pa.Table, picks: pd.DataFrame, label_names: list[str]) -> pa.Table:
    """The ids, the scores, the prediction, and last an empty column for each of `label_names`."""
    scores = writing.convert_to_arrow(picks.rename(columns={"guess": "predicted_label"}))
    columns = id_table.columns + [pa.nulls(len(id_table), pa.string())] * len(label_names)
    # The user's columns come first here, so that they keep their names.
    names = id_table.column_names + label_names + scores.column_names
    batch = writing.rename_duplicate_columns(pa.table(columns + scores.columns, names))
    label_indices = range(id_table.num_columns, len(columns))
    return batch.select(sorted(range(batch.num_columns), key=label_indices.__contains__))


def _write_page(
    page: Path, id_table: pa.Table, picks: pd.DataFrame, directory: Path | None, remarks: list[str]
) -> None:
    names = zip(*(column.to_pylist() for column in id_table.columns), strict=True)
    cards = (
        Card(
            name,
            guess,
            probability,
            load_rgb_image(directory / name[0], THUMBNAIL_SIDE) if directory else None,
        )
        for name, guess, probability in zip(names, picks.guess, picks.probability, strict=True)
    )
    write_contact_sheet(page, cards, remarks)
