"""`score` and `audit`: commands on a user's file of α."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option
lazy import pyarrow as pa

from evibald.commands import options
from evibald.terminal import print_note, print_result, show_progress
lazy from analysis.files.reading import ReadOptions
lazy from analysis.remainder.draws_audit import load_draws
lazy from analysis.remainder.pools import audit as audit_pool
lazy from analysis.remainder.scoring import Source, audit_file, score_file
lazy from evibald.tables import get_source_name, open_input, require_table_output, write_tables
lazy from paper_figures.pages.page import write_audit_page

File = Annotated[
    str,
    Argument(
        metavar="FILE",
        help="Text, .xlsx, JSON Lines, Parquet, Feather or arrays; - for standard input.",
    ),
]
Kind = Annotated[
    str, Option("--from", metavar="KIND", help="alpha, evidence (alpha - 1) or logits.")
]
Head = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="For logits: softplus+1, relu+1, exp+1, exp or softplus.",
        parser=lambda name: name.replace(" ", ""),
    ),
]


@options.add_reading_options
def score(
    file: File,
    reading: options.Reading,
    out: options.OutTable = None,
    kind: Kind = "alpha",
    head: Head = None,
) -> None:
    """Print the five scores of each row of a file, as CSV."""

    def generate_tables(source: Source) -> Iterator[pa.Table]:
        row_count = 0
        for scored in score_file(source):
            yield scored.table()
            advance(row_count := row_count + len(scored.block.values))

    require_table_output(out)
    bar = show_progress("Scoring", has_total=False, is_shown=out is not None)
    with open_input(file, out) as path, bar as advance:
        write_tables(generate_tables(Source(path, reading, kind, head, print_note)), out)


@options.add_reading_options
def audit(
    file: File,
    reading: options.Reading,
    batch_size: Annotated[int, Option(min=1, help="How many rows you would label.")] = 64,
    as_json: options.AsJson = False,
    out: Annotated[Path | None, Option(help="Write a page with plots to this directory.")] = None,
    seed: Annotated[int, Option(min=0, help="Breaks ties.")] = 0,
    kind: Kind = "alpha",
    head: Head = None,
    approximation: options.Approximation = "taylor_bald",
    exact: options.Exact = "bald",
    order: options.Order = 2,
) -> None:
    """Tell whether the Taylor score, or your approximation, would pick other rows.

    For an ensemble, give an .npy file of (draws, samples, classes) --from draws or draw-logits.
    """
    if kind in ("draws", "draw-logits"):
        if out or head or not options.load_pair(approximation, exact, order).labels.is_default:
            raise ValueError(f"--from {kind} takes no --out, --head or other pair")
        if reading != ReadOptions():
            raise ValueError(f"--from {kind} takes no options for reading a table")
        with open_input(file) as path:
            draws, is_logits = load_draws(path), kind == "draw-logits"
            print_result(audit_pool(draws, batch_size, seed=seed, logits=is_logits), as_json)
        return
    with open_input(file, out) as path, show_progress("Reading", has_total=False) as advance:
        source = Source(path, reading, kind, head, print_note)
        pair = options.load_pair(approximation, exact, order)
        result = audit_file(source, pair, batch_size, seed, advance)
    if out is not None:
        print_note(f"wrote {write_audit_page(out, result, Path(get_source_name(file)).name)}")
    print_result(result, as_json)
